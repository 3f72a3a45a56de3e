"""The thread that counts: it may fall behind or be absent, and never holds up an exit."""

import subprocess
import sys
import threading
import time
from collections import Counter

import polars as pl
import pytest
import switches
import torch
import torchrec
import zoo
from shell import eventually
from torch import nn

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")


def python(script, folder):
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_ids_are_counted_off_the_training_thread(monkeypatch):
    by_thread = Counter()
    model, ids = nn.Embedding(1000, 2), torch.randint(0, 1000, (200_000,))
    switches.before_counting(monkeypatch, lambda n: by_thread.update({threading.get_ident(): n}))
    with recviz.track(model):
        for step in range(1, 11):
            model(ids)
            eventually(lambda step=step: by_thread.total() == step * len(ids))
    assert threading.get_ident() not in by_thread


def test_when_the_worker_falls_behind_the_hook_waits_and_nothing_is_lost(monkeypatch):
    counted, backlog = [], []
    switches.before_counting(monkeypatch, lambda ids: (time.sleep(0.02), counted.append(ids)))
    model, fed = nn.Embedding(1000, 2), (torch.rand(300, 5000) ** 3 * 1000).long()
    tracker = recviz.track(model, memory="8MB", manual_steps=True)
    for calls, ids in enumerate(fed, 1):
        model(ids)
        backlog.append(calls * len(ids) - sum(counted))
    assert max(backlog) * 8 < 8e6 / 16
    assert zoo.counts_of(tracker.snapshot(), "embedding") == Counter(fed.flatten().tolist())


def test_with_no_thread_to_be_had_the_hook_counts(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    model, fed = nn.Embedding(1000, 2), torch.randint(0, 1000, (50, 5000))
    with recviz.track(model, memory="8MB") as tracker:
        for ids in fed:
            model(ids)
            model.weight.data[:, 0] += 1
    run = tracker.snapshot()
    assert zoo.counts_of(run, "embedding") == Counter(fed.flatten().tolist())
    assert run.drift()["p50"].to_list() == pytest.approx(run.drift()["step"] + 1)


def test_a_batch_may_be_overwritten_as_soon_as_its_call_returns(monkeypatch):
    switches.before_counting(monkeypatch, lambda ids: time.sleep(0.01))
    model, ids = nn.EmbeddingBag(50, 2), torch.zeros(150_000, dtype=torch.long)
    with recviz.track(model) as tracker:
        for row in range(20):
            model(ids.fill_(row), torch.tensor([0, 10]))
    assert zoo.counts_of(tracker.snapshot(), "embedding") == dict.fromkeys(range(20), len(ids))


def test_snapshots_from_another_thread_are_each_exact_for_their_steps():
    model, ids, runs = nn.Embedding(1000, 2), torch.arange(1000).repeat(50), []
    tracker = recviz.track(model)
    model(ids)
    looker = threading.Thread(target=lambda: runs.extend(tracker.snapshot() for _ in range(10)))
    looker.start()
    while looker.is_alive():
        model(ids)
    assert len(runs) == 10
    for run in runs:
        assert run.rows("embedding")["count"].to_list() == [50 * run.steps] * 1000


@pytest.mark.parametrize("log_dir", [None, "log"])
def test_a_script_that_ends_while_the_worker_is_busy_exits_cleanly(log_dir, tmp_path):
    script = f"""
import atexit, threading
atexit.register(lambda: print([thread.name for thread in threading.enumerate()]))
import torch, recviz
model = torch.nn.Embedding(2_000_000, 2)
tracker = recviz.track(model, log_dir={log_dir!r})
for _ in range(9):
    model(torch.randint(0, 2_000_000, (1_000_000,)))
"""
    assert python(script, tmp_path) == "['MainThread']\n"
    assert log_dir is None or recviz.load(tmp_path / log_dir).tables()["lookups"][0] == 9_000_000


@pytest.mark.parametrize("memory", ["1GB", "6MB"])
def test_a_large_batch_is_counted_on_several_threads(memory, compiled, monkeypatch):
    switches.give_cores(monkeypatch, 4)
    tables = zoo.configs()
    for table in tables:
        table.num_embeddings = 200_000
    model = zoo.Net(torchrec.EmbeddingBagCollection(tables))
    fed = (torch.rand(3, 3, 400_000) ** 5 * 200_000).long()
    with recviz.track(model, memory=memory) as tracker, torch.no_grad():
        for ids in fed:
            lengths = torch.full((3,), 400_000)
            model(torchrec.KeyedJaggedTensor(list(zoo.LIMITS), ids.flatten(), lengths=lengths))
    run = tracker.snapshot()
    assert run.tables()["exact"].all() == (memory == "1GB")
    for table, features in zoo.FEATURES.items():
        own = fed[:, [list(zoo.LIMITS).index(feature) for feature in features]]
        rows = run.rows(table).filter(pl.col("count_from").is_null())
        truth = own.flatten().bincount(minlength=200_000)
        assert rows["count"].to_list() == truth[rows["row"].to_list()].tolist()
        assert rows["row"][:20].to_list() == list(range(20))
        assert memory != "1GB" or rows["count"].sum() == own.numel()
