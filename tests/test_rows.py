"""Per-row counts and drift in tables of any size, against dicts and lists."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
import switches
import torch
import zoo
from torch import nn

import recviz

pytestmark = [
    pytest.mark.usefixtures("loops"),
    pytest.mark.filterwarnings("error::recviz.RecvizWarning"),
]


def vast(rows):
    """A real table whose rows all share one row's memory."""
    return nn.Embedding.from_pretrained(torch.ones(1, 2).expand(rows, 2))


@pytest.mark.parametrize("memory", ["1GB", "64KB"])
@pytest.mark.parametrize(
    ("rows", "apart"),
    [(300, 1), (4096, 1), (10**5, 32), (10**6, 1), (10**12, 2**15), (2**40, 2**25)],
)
def test_counts_equal_a_counter(rows, apart, memory):
    """Ids a power of two apart are the worst for a hash table."""
    rng, model, oracle, outside = np.random.default_rng(rows), vast(rows), Counter(), 0
    tracker = recviz.track(model, memory=memory)
    for turn in range(25):
        ids = rng.integers(0, 6000, rng.integers(0, 800)) * apart % rows
        oracle.update(ids.tolist())
        if turn % 7 == 3:
            ids, outside = np.append(ids, [-3, rows, rows + 2]), outside + 3
        with suppress(IndexError):
            model(torch.from_numpy(ids))
        if turn == 4:
            tracker.reset()
            oracle, outside = Counter(), 0
        if turn % 3:
            continue
        run = tracker.snapshot()
        line, counts = run.tables().row(0, named=True), zoo.counts_of(run, "embedding")
        assert (line["lookups"], line["out_of_range"]) == (oracle.total(), outside)
        assert line["exact"] == (line["row_sample"] == 1) and counts.keys() <= oracle.keys()
        every = np.array(list(oracle), np.int64)
        kept = every[switches.in_row_sample(every, line["row_sample"])].tolist()
        assert [counts[row] for row in kept] == [oracle[row] for row in kept]
        assert run.rows("embedding")["row"].to_list() == sorted(counts)
    assert line["exact"] == (memory == "1GB" or rows == 300)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_and_earlier_snapshots_keep_their_values_as_more_are_touched(dtype, monkeypatch):
    switches.never_copy_tables(monkeypatch)
    model = nn.Embedding(400_000, 3, dtype=dtype)
    before, order = model.weight.detach().clone(), torch.randperm(400_000)
    tracker, counts, seen = recviz.track(model), torch.zeros(400_000, dtype=torch.int64), []
    for length in (10, 20_000, 50_000, 50_001, 400_000):
        model(order[:length])
        model.weight.data[order[:length]] += 1
        counts[order[:length]] += 1
        seen.append((tracker.snapshot(), counts.clone(), model.weight.detach().clone()))
    for run, counts, weights in seen:
        rows = run.rows("embedding")
        np.testing.assert_array_equal(rows["row"], counts.nonzero().flatten())
        np.testing.assert_array_equal(rows["count"], counts[counts > 0])
        zoo.assert_drift(run, "embedding", before, weights)


@pytest.mark.parametrize("odd", [0, 2**31 - 1, 2**31, 2**32 + 5, -1, -(2**63)])
def test_ids_are_counted_as_they_were_at_the_call(odd):
    model, ids = vast(2**33), torch.randint(0, 100, (20_000,))[::2]
    ids[-1] = odd
    wanted = Counter(row for row in ids.tolist() if row >= 0)
    with recviz.track(model) as tracker:
        with suppress(IndexError):
            model(ids)
        ids.fill_(7)
    run = tracker.snapshot()
    assert zoo.counts_of(run, "embedding") == wanted
    assert run.tables()["out_of_range"].item() == (odd < 0)


def test_narrow_and_wide_ids_are_counted_together():
    far = 2**32 + 5
    model = vast(far + 1)
    with recviz.track(model, manual_steps=True) as tracker:
        for row in (5, far, 5):
            model(torch.full((5000,), row))
    counted = tracker.snapshot().rows("embedding").select("row", "count")
    assert counted.rows() == [(5, 10_000), (far, 5000)]
