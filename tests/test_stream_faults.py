"""Damaged streams, failing disks, killed writers and the frozen format. Needs no TorchRec."""

import copy
import errno
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from recviz import RecvizWarning
from recviz.deploy import Publisher, StreamError, Subscriber, compact

SAMPLE = Path(__file__).parent / "samples/stream-v1"


def build(step=0, rows=12):
    """The model after so many steps. Its values are exact in every dtype."""
    model = nn.ModuleDict({"a": nn.Embedding(rows, 4), "b": nn.Embedding(5, 3).half()})
    for table in model.values():
        table.weight.data.copy_(torch.arange(table.weight.numel()).view_as(table.weight) / 4)
    for _ in range(step):
        advance(model)
    return model


def step_of(model):
    return int(model["a"].weight.data[0, 0])


def advance(model):
    step, a, b = step_of(model) + 1, model["a"].weight.data, model["b"].weight.data
    a[0, 0] = step
    a[1 + step % 7 :: 7] -= step
    b[step % 5] = -(step % 100)


def same(one, other):
    return all(map(torch.equal, one.parameters(), other.parameters()))


def stream(directory, steps):
    model = build()
    publisher = Publisher(model, directory)
    paths = []
    for _ in range(steps):
        advance(model)
        paths.append(publisher.publish().path)
    return model, publisher, paths


def rewrite(path, **changes):
    with safe_open(path, "pt") as file:
        fields = json.loads(file.metadata()["recviz"]) | changes
        metadata = file.metadata() | {"recviz": json.dumps(fields)}
    save_file({key: t.clone() for key, t in load_file(path).items()}, path, metadata)


def from_another_stream(path):
    other = stream(path.parent / "other", 4)[2]
    shutil.copy(other[0].with_name(path.name), path)


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


DAMAGE = {
    "missing": (Path.unlink, "is missing"),
    "empty": (lambda p: p.write_bytes(b""), "truncated"),
    "cut in its header": (lambda p: p.write_bytes(p.read_bytes()[:40]), "truncated"),
    "cut in its rows": (lambda p: p.write_bytes(p.read_bytes()[:-3]), "truncated"),
    "flipped": (flip_last_bit, "corrupted"),
    "a pickle": (lambda p: torch.save(torch.ones(3), p), "safetensors header"),
    "other tensors": (lambda p: save_file({"x": torch.ones(3)}, p), "is foreign"),
    "another stream": (from_another_stream, "is foreign"),
    "misnamed": (lambda p: shutil.copy(min(p.parent.glob("*1.safetensors")), p), "misnamed"),
    "newer": (lambda p: rewrite(p, version=3), "version 3.*Upgrade recviz"),
}


@pytest.mark.parametrize(
    ("damage", "index"), [(d, i) for d in DAMAGE for i in (2, 3) if (d, i) != ("missing", 3)]
)
def test_damage_is_named_and_leaves_the_replica_unchanged(damage, index, tmp_path):
    model, publisher, paths = stream(tmp_path, 1)
    replica = build()
    subscriber = Subscriber(replica, tmp_path)
    assert subscriber.poll() == 1
    for _ in range(3):
        advance(model)
        paths.append(publisher.publish().path)
    (spoil, message), path = DAMAGE[damage], paths[index]
    original = path.read_bytes()
    spoil(path)
    for reader in (subscriber, Subscriber(replica, tmp_path)):
        with pytest.raises(StreamError, match=f"{path.name}.*{message}"):
            reader.poll()
        assert same(replica, build(1))
    files = sorted(tmp_path.iterdir())
    with pytest.raises(StreamError, match=path.name):
        compact(tmp_path)
    assert sorted(tmp_path.iterdir()) == files
    path.write_bytes(original)
    assert subscriber.poll() == 3
    assert same(replica, model)


def test_every_flipped_byte_is_noticed_or_harmless(tmp_path):
    model, _, (path,) = stream(tmp_path, 1)
    original, start, replica = path.read_bytes(), build(), build()
    subscriber = Subscriber(replica, tmp_path)
    for at in range(len(original)):
        path.write_bytes(original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :])
        try:
            subscriber.poll()
        except StreamError:
            assert same(replica, start)
        else:
            assert same(replica, model)
            replica = build()
            subscriber = Subscriber(replica, tmp_path)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("index", [1, 2])
@pytest.mark.parametrize("damage", ["empty", "flipped", "other tensors"])
def test_a_full_update_mends_damage(damage, index, restart, tmp_path):
    model, publisher, paths = stream(tmp_path, 3)
    DAMAGE[damage][0](paths[index])
    (Publisher(model, tmp_path) if restart else publisher).publish(full=True)
    replica = build()
    assert Subscriber(replica, tmp_path).poll() == 4
    assert same(replica, model)
    assert compact(tmp_path) == 3


def test_a_replica_that_was_changed_is_refused_and_one_that_was_reloaded_is_found(tmp_path):
    model, publisher, _ = stream(tmp_path, 3)
    replica = build(2)
    subscriber = Subscriber(replica, tmp_path)
    assert (subscriber.poll(), Subscriber(replica, tmp_path).poll()) == (1, 0)
    replica["a"].weight.data[0, 0] = 3
    replica["a"].weight.data[1, 1] += 1
    tampered = copy.deepcopy(replica)
    advance(model)
    publisher.publish()
    with pytest.raises(StreamError, match=r"in 'a': .*publish\(full=True\)"):
        subscriber.poll()
    assert same(replica, tampered)
    replica.load_state_dict(build(1).state_dict())
    assert subscriber.poll() == 3
    assert same(replica, model)


def test_a_stream_that_was_restarted_or_went_back_is_not_taken_for_quiet(tmp_path):
    _, _, paths = stream(tmp_path, 2)
    subscriber = Subscriber(build(), tmp_path)
    subscriber.poll()
    paths[1].unlink()
    with pytest.raises(StreamError, match="gone back"):
        subscriber.poll()
    paths[0].unlink()
    stream(tmp_path, 2)
    with pytest.raises(StreamError, match=r"foreign.*new Subscriber"):
        subscriber.poll()


def test_a_subscriber_may_come_first_and_hold_only_some_tables(tmp_path):
    with torch.inference_mode():
        replica = nn.ModuleDict({"b": build()["b"]})
    subscriber = Subscriber(replica, tmp_path / "later")
    with pytest.warns(RecvizWarning, match="no directory"):
        assert subscriber.poll() == 0
    model, _, _ = stream(tmp_path / "later", 2)
    assert subscriber.poll() == 2
    assert same(replica["b"], model["b"])


def test_another_model_is_refused(tmp_path):
    model, publisher, _ = stream(tmp_path, 1)
    with pytest.raises(StreamError, match="'a' is 13 × 4 float32 in the replica and 12 × 4"):
        Subscriber(build(rows=13), tmp_path).poll()
    with pytest.raises(StreamError, match=r"'embedding' is not in.*skip="):
        Subscriber(nn.Embedding(12, 4), tmp_path).poll()
    with pytest.raises(StreamError, match="another model's stream: 'b' is 5 × 3 float16 there"):
        Publisher(build().float(), tmp_path)
    model.float()
    with pytest.raises(StreamError, match="resized, cast or sharded"):
        publisher.publish()


def test_a_table_that_was_replaced_is_still_followed(tmp_path):
    model, replica = build(), build()
    publisher = Publisher(model, tmp_path, memory=0)
    model["a"] = build(2)["a"]
    publisher.publish()
    Subscriber(replica, tmp_path).poll()
    assert same(replica, model)


@pytest.mark.parametrize("options", [{"top_k": -1}, {"top_k": 0.5}, {"top_k": 1, "full": True}])
def test_bad_arguments_write_nothing(options, tmp_path):
    with pytest.raises(ValueError, match="top_k"):
        Publisher(build(), tmp_path).publish(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("when", ["first", "resumed", "compacted", "racing"])
def test_a_second_publisher_is_detected(when, links, tmp_path, monkeypatch):
    def unsupported(*paths):
        raise OSError(errno.ENOTSUP, "no hard links")

    def race(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        publisher.publish()

    if not links:
        monkeypatch.setattr(os, "link", unsupported)
    model, publisher, _ = stream(tmp_path, 0 if when == "first" else 1)
    second, fsync = Publisher(build(5), tmp_path), os.fsync
    advance(model)
    if when == "racing":
        monkeypatch.setattr(os, "fsync", race)
    else:
        publisher.publish()
    if when == "compacted":
        publisher.publish()
        compact(tmp_path)
    for _ in range(2):
        with pytest.raises(StreamError, match="not written by this Publisher"):
            second.publish()
    replica = build()
    Subscriber(replica, tmp_path).poll()
    assert same(replica, model)


def fail_at(patch, target, error):
    """Raise just before or just after one file operation; each has two numbers."""
    moments = count()

    def wrap(operation):
        def wrapped(*args, **kwargs):
            if next(moments) == target:
                raise error
            result = operation(*args, **kwargs)
            if next(moments) == target:
                raise error
            return result

        return wrapped

    for name in ("fsync", "link", "replace", "open", "scandir"):
        patch.setattr(os, name, wrap(getattr(os, name)))
    for name in ("open", "unlink"):
        patch.setattr(Path, name, wrap(getattr(Path, name)))
    return moments


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("work", ["publish", "publish, then restart", "compact"])
def test_a_failure_at_any_file_operation_loses_nothing(work, error, tmp_path):
    for target in count():
        directory = tmp_path / str(target)
        model, publisher, _ = stream(directory, 3)
        advance(model)
        with pytest.MonkeyPatch.context() as patch:
            moments = fail_at(patch, target, error)
            try:
                compact(directory) if work == "compact" else publisher.publish()
            except type(error) as raised:
                assert raised is error
        if next(moments) <= target:
            break
        replicas = [build(step) for step in range(4)]
        subscribers = [Subscriber(replica, directory) for replica in replicas]
        for replica, subscriber in zip(replicas[::2], subscribers[::2], strict=True):
            subscriber.poll()
            assert subscriber.number in (3, 4) and same(replica, build(subscriber.number))
        if "restart" in work:
            publisher = Publisher(model, directory)
        advance(model)
        publisher.publish()
        compact(directory, keep=1)
        for replica, subscriber in zip(replicas, subscribers, strict=True):
            subscriber.poll()
            assert same(replica, model)
    assert target > 12


def test_a_compaction_in_the_middle_of_a_poll(tmp_path):
    real = Path.open
    for target in range(1, 10):
        directory, opened = tmp_path / str(target), count(1)
        model, replica = stream(directory, 4)[0], build()

        def interrupted(path, *args, opened=opened, target=target):
            if next(opened) == target:
                assert compact(path.parent) == 3
            return real(path, *args)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, "open", interrupted)
            assert Subscriber(replica, directory).poll() == 4
        assert same(replica, model) and len(list(directory.iterdir())) == 1


def kill_publishers(directory):
    """Forks, so that each victim starts at once. This process reads while they write."""
    torch.set_num_threads(1)
    rng, rows = random.Random(0), 3000
    replica, truth = build(rows=rows), build(rows=rows)
    subscriber = Subscriber(replica, directory)
    Publisher(truth, directory).publish()
    for _ in range(25):
        checkpoint = build(step_of(truth) + rng.choice([-2, 0, 0, 2]), rows)
        ready, started = os.pipe()
        child = os.fork()
        if not child:
            try:
                publisher = Publisher(checkpoint, directory)
                os.write(started, b".")
                for step in range(10_000):
                    advance(checkpoint)
                    publisher.publish()
                    if step % 3 == 2:
                        compact(directory, keep=step % 2)
            finally:
                os._exit(1)
        try:
            os.close(started)
            os.read(ready, 1)
            subscriber.poll()
            time.sleep(rng.random() * 0.04)
            subscriber.poll()
        finally:
            os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        subscriber.poll()
        truth, late = build(step_of(replica), rows), build(rows=rows)
        assert Subscriber(late, directory).poll() == subscriber.number
        assert same(replica, truth) and same(late, truth)
    Publisher(truth, directory).publish()
    compact(directory)
    assert subscriber.number > 1 and len(os.listdir(directory)) == 1
    assert not {"torchrec", "fbgemm_gpu", "polars"} & set(sys.modules)


def test_publishers_killed_at_random_moments(tmp_path):
    script = f"import sys, {Path(__file__).stem} as t; t.kill_publishers(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parent, check=True)


def test_the_frozen_sample_still_applies(tmp_path):
    """Updates 1 and 2 compacted, 3 ordinary and 4 full. Never write it again."""
    for last in (2, 3, 4):
        shutil.copy(SAMPLE / f"{last:012d}.safetensors", tmp_path)
        replica = build() if last < 4 else build(9)
        assert Subscriber(replica, tmp_path).poll() == last
        assert same(replica, build(last))
    assert Publisher(replica, tmp_path).publish().rows == 0


def test_the_format_is_as_documented(tmp_path, loops):
    def table_checksum(weight):
        width = weight.shape[1] * weight.element_size()
        data = b"".join(row.numpy().tobytes() + bytes(-width % 8) for row in weight.data)
        total = 0
        for i in range(len(data) // 8):
            x = int.from_bytes(data[8 * i : 8 * i + 8], "little")
            x ^= (i + 1) * 0x9E3779B97F4A7C15 % 2**64
            x = (x ^ x >> 32) * 0xBF58476D1CE4E5B9 % 2**64
            x = (x ^ x >> 32) * 0x94D049BB133111EB % 2**64
            total += x ^ x >> 32
        return f"{total % 2**64:016x}"

    model, _, (path,) = stream(tmp_path, 1)
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), load_file(path)
    assert sorted(tensors) == ["a.ids", "a.rows", "b.ids", "b.rows"]
    data = b"".join(tensors[key].numpy().tobytes() for key in sorted(tensors))
    assert metadata["sha256"] == hashlib.sha256(metadata["recviz"].encode() + data).hexdigest()
    for name, table in json.loads(metadata["recviz"])["tables"].items():
        assert table["before"] == table_checksum(build()[name].weight)
        assert table["after"] == table_checksum(model[name].weight)
