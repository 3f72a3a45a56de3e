"""Streaming from and to models on two ranks. All checks share one launch."""

import re
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import ranks
import switches
import torch
import torch.distributed as dist
import zoo
from test_delta_ranks import CASES, build
from test_stream import assert_identical, differing, furthest, sent
from torchrec import EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan

from recviz.deploy import Publisher, StreamError, Subscriber


def unsharded(name):
    return zoo.build("ec" if "-ec-" in name else "ebc")


def streams(name, memory, directory):
    """Each rank keeps an unsharded replica of its own, and half of a sharded one."""
    trainer, replica = build(name), unsharded(name)
    other = "ec-table" if "-ec-" in name else "ebc-data" if "row" in name else "ebc-column"
    sharded = build(f"sharded-{other}")
    subscribers = [Subscriber(case.model, directory) for case in (replica, sharded)]
    publisher = Publisher(trainer.model, directory, memory=memory)
    reports = [publisher.publish(full=True)]
    assert [subscriber.poll() for subscriber in subscribers] == [1, 1]
    for batch, k in zip(zoo.batches(4, dist.get_rank(), size=4), [None, 3, 2, None], strict=True):
        loss = trainer.forward(batch)
        publisher.publish(top_k=0)
        subscribers[0].poll()
        trainer.update(loss)
        wanted = furthest(trainer, replica, k)
        reports.append(publisher.publish(top_k=k))
        assert sent(reports[-1], wanted) == wanted
        assert [subscriber.poll() for subscriber in subscribers] == [1, 2]
        left = differing(trainer.weights(), replica.weights())
        assert reports[-1].owed == len(zoo.flat(left.values()))
        assert_identical(replica, sharded)
    assert_identical(trainer, replica)
    assert len(list(directory.iterdir())) == 9
    return reports


def resumes_with_another_sharding(directory):
    first, second, replica = build("sharded-ebc-row"), build("sharded-ebc-column"), build("ddp")
    Publisher(first.model, directory).publish(full=True)
    Subscriber(second.model, directory).poll()
    publisher = Publisher(second.model, directory)
    assert publisher.publish().rows == 0
    second.step(zoo.batches(1, dist.get_rank(), size=4)[0])
    report = publisher.publish()
    assert Subscriber(replica.model, directory).poll() == 3
    assert_identical(second, replica)
    return report


def moves_little_at_once(directory):
    """The growth of this rank's peak memory, and its largest message, for a table of 64 MB."""

    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000

    def noting(real):
        def call(*args, **options):
            sizes.extend(each.nbytes for each in args if isinstance(each, torch.Tensor))
            return real(*args, **options)

        return call

    def make():
        table = EmbeddingConfig(250_000, 64, "item", feature_names=["item"])
        model = torch.nn.ModuleDict({"all": EmbeddingCollection([table], torch.device("meta"))})
        plan = construct_module_sharding_plan(model["all"], {"item": row_wise()}, device_type="cpu")
        return DistributedModelParallel(model, device=zoo.CPU, plan=ShardingPlan({"all": plan}))

    trainer, replica, sizes = make(), make(), []
    publisher = Publisher(trainer, directory, memory="1MB")
    with pytest.MonkeyPatch.context() as patch:
        for module, name in product((dist, dist.distributed_c10d), ("broadcast", "all_gather")):
            patch.setattr(module, name, noting(getattr(module, name)))
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's own peak.
        before = status("VmRSS")
        publisher.publish(full=True)
        growth = status("VmHWM") - before
        assert Subscriber(replica, directory).poll() == 1
    shards = (
        m.state_dict()["all.embeddings.item.weight"].local_tensor() for m in (trainer, replica)
    )
    assert torch.equal(*shards)
    return growth, max(sizes)


def errors_reach_every_rank(directory):
    rank = dist.get_rank()
    trainer, replica = build("sharded-ebc-row"), build("sharded-ebc-data")
    with pytest.raises((ValueError, StreamError), match="not a size"):
        Publisher(trainer.model, directory, memory="lots" if rank else "1GB")
    Publisher(trainer.model, directory / "start").publish(full=True)
    Subscriber(replica.model, directory / "start").poll()
    publisher = Publisher(trainer.model, directory)
    subscriber = Subscriber(replica.model, directory)
    trainer.step(zoo.batches(1, rank, size=4)[0])
    with pytest.raises(ValueError, match="different arguments"):
        publisher.publish(top_k=rank)

    def fail(*args):
        raise OSError("out of order")

    for victim, target in [(0, "os.fsync"), (1, "torch.searchsorted")]:
        with pytest.MonkeyPatch.context() as patch:
            if rank == victim:
                patch.setattr(target, fail)
            with pytest.raises(OSError if rank == victim else StreamError, match="out of order"):
                publisher.publish()
    report = publisher.publish()

    # One rank's copy of a row that the update does not carry goes astray.
    weight = replica.model.state_dict()["sparse.embedding_bags.tag.weight"]
    weight.data[-1] += rank
    before = replica.weights()
    with pytest.raises(StreamError, match="does not hold the weights"):
        subscriber.poll()
    assert not any(differing(before, replica.weights()).values())
    publisher.publish(full=True)
    assert subscriber.poll() == 2
    assert_identical(trainer, replica)
    return report


def only_rank_0_takes_part_for_an_unwrapped_model(directory):
    model = build("ddp").model.module
    return Publisher(model, directory).publish(full=True).rows if dist.get_rank() == 0 else None


def sharded_managed_collisions_are_refused(directory):
    model = build("sharded-managed").model
    with pytest.raises(ValueError, match=r"'user' cannot be streamed: its managed-collision map"):
        Publisher(model, directory)
    with pytest.raises(ValueError, match="'item' cannot be streamed"):
        Publisher(model, directory, skip=["user"])


CHECKS = {
    **{
        f"{name}-{memory}": partial(streams, name, memory)
        for name in CASES
        for memory in ("1GB", 0)
    },
    "resumes": resumes_with_another_sharding,
    "errors": errors_reach_every_rank,
    "managed": sharded_managed_collisions_are_refused,
}


def work(folder):
    checks = CHECKS | {"unwrapped": only_rank_0_takes_part_for_an_unwrapped_model}
    with pytest.MonkeyPatch.context() as patch:
        switches.pass_small_blocks(patch)
        small = ranks.each({name: partial(check, folder / name) for name, check in checks.items()})
    return small | ranks.each({"large": partial(moves_little_at_once, folder / "large")})


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return ranks.run(work, tmp_path_factory.mktemp("streams"))


@pytest.mark.parametrize("name", CHECKS)
def test_both_ranks_pass_and_get_the_same_reports(results, name):
    first, second = ranks.outcome(results, name)
    assert first == second


def test_an_unwrapped_model_needs_no_other_rank(results):
    assert ranks.outcome(results, "unwrapped") == [sum(zoo.ROWS.values()), None]


def test_a_full_update_takes_one_copy_on_rank_0_and_moves_in_blocks(results):
    (first, message), (second, _) = ranks.outcome(results, "large")
    # Each has its own half, and rank 0 the whole. Another whole copy would not fit in either bound.
    assert first < 32 + 64 + 60 and second < 32 + 60 and 0 < message <= 1 << 22
