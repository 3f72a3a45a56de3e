"""Streams of whole models: dense layers, threads that serve meanwhile, and what a poll reads."""

import copy
import gc
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
import zoo
from safetensors.torch import load_file
from test_compress import skewed
from test_stream_faults import SAMPLE, advance, build, same
from torch import nn

from recviz import RecvizWarning
from recviz.deploy import Publisher, StreamError, Subscriber, compact, compress, shrink


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.out = nn.Embedding(50, 4), nn.Linear(4, 50)
        self.out.weight = self.item.weight
        self.norm, self.frozen = nn.BatchNorm1d(4), nn.Linear(4, 4).requires_grad_(False)
        self.image = nn.Conv2d(4, 4, 2).to(memory_format=torch.channels_last)
        self.scale, self.wide = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.rand(70_000, 4))
        self.register_buffer("seen", torch.zeros(50, dtype=torch.bool))
        self.register_buffer("empty", torch.zeros(0))

    def forward(self, ids):
        if self.training:
            self.seen[ids] = True
        rows = self.frozen(self.norm(self.item(ids) + self.wide[ids]))
        rows = self.image(rows[:, :, None, None].expand(-1, -1, 2, 2)).flatten(1)
        return self.out(rows) * self.scale + self.seen


def train(model, ids=(3, 7, 7, 20)):
    model.train().zero_grad()
    model(torch.tensor(ids)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def answers(model):
    return model.eval()(torch.arange(50))


def keys(report):
    return {key.rsplit(".", 1)[0] for key in load_file(report.path)}


@pytest.mark.parametrize("top_k", [None, 50])
def test_the_replica_answers_as_the_trainer_and_only_what_changed_is_sent(top_k, tmp_path, loops):
    model = Tower()
    replica, late = copy.deepcopy(model), copy.deepcopy(model)
    publisher, subscriber = Publisher(model, tmp_path), Subscriber(replica, tmp_path)
    for _ in range(3):
        train(model)
        report = publisher.publish(top_k)
        assert subscriber.poll() == 1 and torch.equal(answers(replica), answers(model))
    assert {"scale", "norm.running_mean"} < keys(report) and report.rows == 50
    assert not {"frozen.weight", "seen", "out.weight"} & keys(report)
    assert load_file(report.path)["wide.ids"].tolist() == [3, 7, 20]
    assert not keys(publisher.publish())
    compact(tmp_path)
    assert Subscriber(late, tmp_path).poll() == 4 and torch.equal(answers(late), answers(model))


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("name", zoo.TRAINED)
def test_every_kind_of_model(name, tmp_path):
    trainer, replica = zoo.build(name), zoo.build(name)
    publisher = Publisher(trainer.model, tmp_path)
    for batch in zoo.batches(3):
        trainer.step(batch)
    publisher.publish()
    trainer.model.eval(), replica.model.eval()
    before = replica.forward(batch)
    Subscriber(replica.model, tmp_path).poll()
    assert before != replica.forward(batch) == trainer.forward(batch)


def test_skip_leaves_parts_out_and_a_replica_is_told_what_it_does_not_get(tmp_path):
    model = Tower()
    replica, other = copy.deepcopy(model), copy.deepcopy(model)
    publisher = Publisher(model, tmp_path, skip=["norm", "image.bias"])
    train(model)
    assert not [key for key in keys(publisher.publish()) if "norm" in key or key == "image.bias"]
    with pytest.warns(RecvizWarning, match="lacks 'norm.weight'"):
        Subscriber(replica, tmp_path).poll()
    Subscriber(other, tmp_path, skip=["norm", "image", "scale"]).poll()
    assert other.scale == 1 != replica.scale == model.scale
    with pytest.raises(KeyError, match="Did you mean 'scale'"):
        Publisher(model, tmp_path, skip="scales")


def test_what_cannot_be_streamed_is_named(tmp_path):
    model = Tower()
    model.register_buffer("graph", torch.eye(3).to_sparse())
    with pytest.warns(RecvizWarning, match="'graph' is not in ordinary tensors"):
        Publisher(model, tmp_path)
    model.lazy = nn.LazyLinear(2)
    with pytest.raises(ValueError, match=r"'lazy.weight' cannot be streamed.*skip="):
        Publisher(model, tmp_path)


def test_dense_layers_that_the_replica_changes_or_loads_itself_are_put_right(tmp_path):
    model = Tower()
    replica = copy.deepcopy(model)
    replica.out.bias.data.zero_()
    publisher, subscriber = Publisher(model, tmp_path), Subscriber(replica, tmp_path)
    for number in (1, 2, 3):
        train(model)
        report = publisher.publish()
        assert subscriber.poll() == 1 and torch.equal(answers(replica), answers(model))
        replica.norm.running_mean += number
        if number > 1:
            report.path.with_name(f"{number - 1:012d}.safetensors").unlink()


def with_head(step=0):
    model = build(step)
    model["head"] = nn.Linear(2, 2)
    nn.init.constant_(model["head"].weight, step), nn.init.zeros_(model["head"].bias)
    return model


def test_a_stream_of_version_1_opens_and_goes_on_with_dense_layers(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    subscriber = Subscriber(replica := with_head(), tmp_path)
    with pytest.warns(RecvizWarning, match="lacks 'head.weight'"):
        assert subscriber.poll() == 4
    publisher = Publisher(model := with_head(4), tmp_path)
    assert keys(publisher.publish()) == {"head.weight", "head.bias"}
    advance(model)
    publisher.publish()
    assert subscriber.poll() == 2 and same(replica, model)
    assert compact(tmp_path) == 4
    assert Subscriber(late := with_head(), tmp_path).poll() == 6 and same(late, model)


def test_the_frozen_sample_of_version_2_still_applies():
    """Two updates, of which the second has no dense tensor. Never write it again."""
    replica, wanted = with_head(), with_head(1)
    advance(wanted)
    assert Subscriber(replica, Path(__file__).parent / "samples/stream-v2").poll() == 2
    assert same(replica, wanted) and (replica["head"].weight == 1).all()


def test_compressed_and_shrunk_replicas_are_told_what_to_do(tmp_path):
    table = nn.Embedding(1000, 8)
    small = compress(table, *skewed(table), size=0.1).model
    for served in (small, *(shrink(zoo.ebc().model, {}, shard=shard) for shard in (False, True))):
        with pytest.raises(ValueError, match=r"Stream into a float replica.*`compress`"):
            Subscriber(served, tmp_path)


class Slow(nn.Module):
    """Every value that it has is the number of the last update."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Embedding(2000, 8), nn.Embedding(2000, 8)
        self.bias = nn.Parameter(torch.zeros(1))
        self.set(0)

    def set(self, value):
        for parameter in self.parameters():
            parameter.data.fill_(value)

    def score(self, ids, pause=lambda: time.sleep(0.001)):
        first = self.first(ids)
        pause()
        return torch.cat([first.flatten(), self.second(ids).flatten(), self.bias])

    def forward(self, ids, *pause):
        return self.score(ids, *pause)


@pytest.mark.parametrize("how", ["call", "method", "compiled"])
def test_each_call_sees_one_update_whole(how, tmp_path):
    model, replica, seen, done = Slow(), Slow(), [], threading.Event()
    publisher, subscriber = Publisher(model, tmp_path), Subscriber(replica, tmp_path)
    ids, compiled = torch.arange(2000), torch.compile(replica, backend="eager")
    compiled(ids) if how == "compiled" else None

    def serve():
        while not done.is_set():
            if how == "method":
                with subscriber.reading():
                    values = torch.cat([replica.score(ids), replica(ids), replica.score(ids)])
            else:
                values = (replica if how == "call" else compiled)(ids)
            seen.append(values.unique().tolist())

    servers = [threading.Thread(target=serve) for _ in range(2)]
    for server in servers:
        server.start()
    try:
        for number in range(1, 31):
            model.set(number)
            publisher.publish()
            assert subscriber.poll() == 1
    finally:
        done.set()
        for server in servers:
            server.join()
    assert all(len(values) == 1 for values in seen) and len(set(map(tuple, seen))) > 3


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_call_that_was_cut_short_holds_up_no_poll(error, tmp_path):
    model, replica = Slow(), Slow()
    publisher, subscriber = Publisher(model, tmp_path), Subscriber(replica, tmp_path)

    def fail():
        raise error

    with pytest.raises(error):
        replica(torch.arange(3), fail)
    model.set(1)
    publisher.publish()
    (poller := threading.Thread(target=subscriber.poll, daemon=True)).start()
    poller.join(30)
    assert subscriber.number == 1 and replica(torch.arange(3)).unique().tolist() == [1]


def test_a_subscriber_leaves_no_hooks_on_copies_or_once_it_is_gone(tmp_path):
    subscriber = Subscriber(replica := Slow(), tmp_path)
    assert replica._forward_pre_hooks and not copy.deepcopy(replica)._forward_pre_hooks
    del subscriber
    gc.collect()
    assert not replica._forward_pre_hooks and not replica._forward_hooks


def test_a_poll_reads_only_its_rows_and_still_finds_most_other_writes(tmp_path):
    model = nn.Embedding(300_001, 8)
    replica, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    publisher, subscriber = Publisher(model, tmp_path), Subscriber(replica, tmp_path)

    def update(row, **options):
        model.weight.data[row] += 1
        publisher.publish()
        return subscriber.poll(**options)

    true = replica.weight.data[9].clone()
    replica.weight.data[9] = 0
    assert update(1) == update(2) == 1
    for attempt in (lambda: subscriber.poll(verify=True), lambda: update(3)):
        with pytest.raises(StreamError, match="was changed since"):
            attempt()
    replica.weight.data[9] = true
    assert subscriber.poll() == 1 and subscriber.poll(verify=True) == 0
    replica.load_state_dict(start)
    assert update(4) == 4 and torch.equal(replica.weight, model.weight)
    replica.weight.data.copy_(start["weight"])
    assert update(4) == 5 and torch.equal(replica.weight, model.weight)
