"""Streaming real models of every kind. The oracle is a diff of whole tables."""

import copy
import gc
import random
import weakref

import pytest
import torch
import zoo
from common import bytes_held
from safetensors.torch import load_file
from torch import nn

import recviz
from recviz.deploy import Publisher, StreamError, Subscriber, compact

pytestmark = pytest.mark.usefixtures("one_rank")


def bits(values):
    return values.contiguous().view(torch.uint8)


def differing(ours, theirs):
    return {
        name: (bits(ours[name]) != bits(theirs[name])).any(dim=1).nonzero().flatten().tolist()
        for name in ours
    }


def assert_identical(trainer, replica):
    assert not any(differing(trainer.weights(), replica.weights()).values())


def sent(report, names):
    tensors = load_file(report.path)
    return {
        name: tensors.get(
            f"{name}.ids", torch.arange(len(tensors.get(f"{name}.rows", ())))
        ).tolist()
        for name in names
    }


def furthest(trainer, replica, k):
    ours, theirs = trainer.weights(), replica.weights()
    chosen = {}
    for name, rows in differing(ours, theirs).items():
        distances = (ours[name].double() - theirs[name].double()).norm(dim=1).tolist()
        chosen[name] = sorted(sorted(rows, key=distances.__getitem__, reverse=True)[:k])
    return chosen


def pair(name, directory, **options):
    trainer, replica = zoo.build(name), zoo.build(name)
    publisher = Publisher(trainer.model, directory, **options)
    return trainer, replica, publisher, Subscriber(replica.model, directory)


@pytest.mark.parametrize("memory", ["1GB", 0])
@pytest.mark.parametrize("name", [name for name in zoo.TRAINED if "managed" not in name])
def test_sends_exactly_the_changed_or_the_furthest_rows(name, memory, tmp_path):
    trainer, replica, publisher, subscriber = pair(name, tmp_path, memory=memory)
    assert subscriber.poll() == 0
    for number, (batch, k) in enumerate(zip(zoo.batches(5), [None, 2, 0, 3, None], strict=True), 1):
        trainer.step(batch)
        wanted = furthest(trainer, replica, k)
        report = publisher.publish(top_k=k)
        assert sent(report, wanted) == wanted
        assert (subscriber.poll(), subscriber.poll(), subscriber.number) == (1, 0, number)
        left = differing(trainer.weights(), replica.weights())
        assert report.owed == len(zoo.flat(left.values()))
        assert (report.number, report.rows) == (number, len(zoo.flat(wanted.values())))
    assert_identical(trainer, replica)
    assert report.rows > 0
    assert report.bytes == report.path.stat().st_size
    dense = 4 + 48 * ("processed" in name)
    assert report.full_bytes == sum(table.nbytes for table in trainer.weights().values()) + dense
    assert report.saving == 1 - report.bytes / report.full_bytes


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("sharded-ebc-column", "ebc"),
        ("sharded-ebc-row", "fused"),
        ("sharded-ebc-data", "sharded-ebc-table"),
        ("ebc", "sharded-ebc-column"),
        ("ebc", "sharded-ebc-data"),
        ("sharded-ec-row", "ec"),
        ("sharded-feature-processed", "feature-processed"),
    ],
)
def test_a_replica_of_another_kind_joins_by_a_full_update(source, target, tmp_path):
    trainer, replica = zoo.build(source), zoo.build(target)
    replica.step(zoo.batches(1, seed=9)[0])
    publisher, subscriber = Publisher(trainer.model, tmp_path), Subscriber(replica.model, tmp_path)
    publisher.publish()
    with pytest.raises(StreamError, match=r"other weights.*publish\(full=True\)"):
        subscriber.poll()
    assert publisher.publish(full=True).rows == sum(map(len, trainer.weights().values()))
    assert subscriber.poll() == 2
    for batch in zoo.batches(2):
        trainer.step(batch)
        publisher.publish()
    assert subscriber.poll() == 2
    assert_identical(trainer, replica)
    torch.testing.assert_close(trainer.forward(batch), replica.forward(batch))


@pytest.mark.parametrize(
    ("source", "target"),
    [("managed-ebc",) * 2, ("managed-ec",) * 2, ("sharded-managed", "managed-ebc")],
)
def test_managed_collisions_keep_their_map_from_ids_to_rows(source, target, tmp_path):
    trainer, replica = zoo.build(source), zoo.build(target)
    publisher, subscriber = Publisher(trainer.model, tmp_path), Subscriber(replica.model, tmp_path)
    publisher.publish(full=True)
    replica.model.eval()
    for batch in zoo.batches(6):
        trainer.step(batch)
        publisher.publish(top_k=1)
        subscriber.poll()
        replica.forward(batch)
    trainer.model.eval()
    trainer.forward(batch)
    assert replica.looked_up[-1] == trainer.looked_up[-1]
    assert len(set(replica.looked_up[-1]["iid"][0] + replica.looked_up[-1]["seen"][0])) > 2
    publisher.publish()
    subscriber.poll()
    assert_identical(trainer, replica)


@pytest.mark.parametrize("memory", ["1GB", 0])
@pytest.mark.parametrize("name", ["embedding", "ebc", "fused", "sharded-ebc-column"])
def test_a_publish_within_a_step_loses_nothing(name, memory, tmp_path):
    trainer, replica, publisher, subscriber = pair(name, tmp_path, memory=memory)
    for batch in zoo.batches(2):
        loss = trainer.forward(batch)
        assert publisher.publish().rows == 0
        loss.backward()
        publisher.publish(top_k=1)
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
        assert publisher.publish(top_k=1000).rows > 0
        assert subscriber.poll() == 3
        assert_identical(trainer, replica)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {}),
        (torch.optim.AdamW, {}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.SGD, {"weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("memory", ["1GB", 0])
def test_rows_that_move_without_a_lookup(kind, options, memory, tmp_path):
    trainer, replica, publisher, subscriber = pair("ebc", tmp_path, memory=memory)
    trainer.optimizer = kind(trainer.model.parameters(), lr=0.01, **options)
    for step, batch in enumerate(zoo.batches(3)):
        trainer.step(batch)
        if memory:
            wanted = furthest(trainer, replica, 4)
            assert sent(publisher.publish(top_k=4), wanted) == wanted
        elif step:
            with pytest.raises(StreamError, match=r"moved without a lookup.*Raise `memory`"):
                publisher.publish(top_k=4)
        publisher.publish()
        subscriber.poll()
        assert_identical(trainer, replica)


def test_a_replica_with_max_norm_may_serve_between_polls(tmp_path):
    trainer, replica = (zoo.plain(nn.Embedding, max_norm=1.0) for _ in range(2))
    replica.model.load_state_dict(trainer.model.state_dict())
    publisher, subscriber = Publisher(trainer.model, tmp_path), Subscriber(replica.model, tmp_path)
    for batch, request in zip(zoo.batches(3), zoo.batches(3, seed=1), strict=True):
        trainer.step(batch)
        replica.forward(request)
        publisher.publish()
        assert subscriber.poll() == 1
        assert_identical(trainer, replica)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [1, 3, 8])
def test_any_change_of_bits_is_sent(dtype, dim, tmp_path):
    model = nn.Embedding(70_000, dim, dtype=dtype)
    weight = model.weight.data
    weight[1] = 0.0
    replica = copy.deepcopy(model)
    publisher = Publisher(model, tmp_path)
    weight[1], weight[2] = -0.0, float("nan")
    weight[[3, 4]] = weight[[4, 3]]
    weight[5] = -weight[5]
    bits(weight)[-1, 0] ^= 1
    assert sent(publisher.publish(top_k=1), ["embedding"]) == {"embedding": [2]}
    assert sent(publisher.publish(), ["embedding"]) == {"embedding": [1, 3, 4, 5, 69_999]}
    assert publisher.publish().rows == 0
    assert Subscriber(replica, tmp_path).poll() == 3
    assert torch.equal(bits(replica.weight.data), bits(weight))


@pytest.mark.parametrize("seed", range(6))
def test_random_histories(seed, tmp_path):
    """Restarts, rollbacks, compactions and late readers, against a list of every state."""
    rng = random.Random(seed)
    trainer = zoo.build("bag")
    replicas = [zoo.build("bag") for _ in range(3)]
    subscribers = [Subscriber(replica.model, tmp_path) for replica in replicas]
    publisher, batches = Publisher(trainer.model, tmp_path), iter(zoo.batches(99, seed))
    held, checkpoints = trainer.weights(), [copy.deepcopy(trainer.model.state_dict())]
    publisher.publish()
    number = 1
    for _ in range(60):
        action = rng.choice(["step", "publish", "poll"] * 3 + ["restart", "reopen", "compact"])
        which = rng.randrange(3)
        if action == "step":
            trainer.step(next(batches))
            checkpoints.append(copy.deepcopy(trainer.model.state_dict()))
        elif action == "publish":
            options = rng.choice([{}, {}, {"top_k": 2}, {"top_k": 2}, {"full": True}])
            report, number, now = publisher.publish(**options), number + 1, trainer.weights()
            for name, rows in sent(report, held).items():
                held[name][rows] = now[name][rows]
            assert report.number == number
            assert report.owed == len(zoo.flat(differing(now, held).values()))
            assert "top_k" in options or not report.owed
        elif action == "poll":
            subscribers[which].poll()
            assert subscribers[which].number == number
            assert not any(differing(held, replicas[which].weights()).values())
        elif action == "restart":
            trainer.model.load_state_dict(rng.choice(checkpoints))
            publisher = Publisher(trainer.model, tmp_path) if which else publisher
        elif action == "reopen":
            replicas[which].model.load_state_dict(checkpoints[0]) if rng.random() < 0.3 else None
            subscribers[which] = Subscriber(replicas[which].model, tmp_path)
        else:
            files = len(list(tmp_path.iterdir()))
            left = min(files, which + 1)
            assert compact(tmp_path, keep=which) == files - left
            assert len(list(tmp_path.iterdir())) == left


@pytest.mark.parametrize("memory", ["1GB", 0])
@pytest.mark.parametrize("name", ["embedding-sparse", "fused"])
def test_publishing_changes_neither_training_nor_random_state(name, memory, tmp_path):
    alone, trainer = zoo.build(name), zoo.build(name)
    states = torch.get_rng_state(), random.getstate()
    with (
        recviz.track(trainer.model),
        Publisher(trainer.model, tmp_path, memory=memory) as publisher,
    ):
        for batch in zoo.batches(3):
            loss = trainer.forward(batch)
            with torch.inference_mode():
                publisher.publish(top_k=2)
            trainer.update(loss)
            publisher.publish(top_k=2)
            assert loss.item() == alone.step(batch)
    assert_identical(trainer, alone)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


def test_detaching_removes_hooks_and_frees_the_model(tmp_path):
    model = nn.Embedding(9, 2)
    with Publisher(model, tmp_path, memory=0) as publisher:
        assert model._forward_pre_hooks
    assert not model._forward_pre_hooks and not model._forward_hooks
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    with pytest.raises(RuntimeError, match="detached"):
        publisher.publish()


def test_memory_goes_to_the_smallest_tables(tmp_path):
    # The small table's name is a dotted part of the large one's.
    inner = nn.ModuleDict({"t": nn.Embedding(10_000, 32)})
    model = nn.ModuleDict({"t": nn.Embedding(10, 32), "large": inner})
    publisher = Publisher(model, tmp_path, memory="100KB")
    assert bytes_held(publisher) < 100_000 + 8 * 10_010
    inner["t"](torch.tensor([7, 7, 8])).sum().backward()
    torch.optim.SGD(inner.parameters(), lr=1).step()
    model["t"].weight.data[3] += 1
    assert sent(publisher.publish(top_k=1), ["t", "large.t"]) == {"t": [3], "large.t": [7]}


@pytest.mark.parametrize("name", zoo.SERVED)
@pytest.mark.parametrize("kind", [Publisher, Subscriber])
def test_quantized_tables_are_refused(kind, name, tmp_path):
    with pytest.raises(ValueError, match=r"quantized.*float replica.*skip="):
        kind(zoo.build(name).model, tmp_path)


def test_skip_mends_tables_that_cannot_be_streamed(tmp_path):
    def build():
        odd = nn.utils.parametrizations.weight_norm(nn.Embedding(4, 2))
        return nn.ModuleDict({"plain": nn.Embedding(4, 2), "odd": odd, "dense": nn.Linear(2, 2)})

    model, replica = build(), build()
    with pytest.raises(ValueError, match=r"'odd' cannot be streamed: its weight is computed"):
        Publisher(model, tmp_path)
    with pytest.raises(ValueError, match="meta device"):
        Publisher(nn.Embedding(4, 2, device="meta"), tmp_path)
    Publisher(model, tmp_path, skip=["odd"]).publish(full=True)
    assert Subscriber(replica, tmp_path, skip="odd").poll() == 1
    assert torch.equal(replica["plain"].weight, model["plain"].weight)
    assert torch.equal(replica["dense"].weight, model["dense"].weight)
