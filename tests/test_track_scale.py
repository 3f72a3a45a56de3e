"""Large tables, long runs and short memory; and the summaries that keep frames bounded."""

from collections import Counter

import numpy as np
import pytest
import torch
import zoo
from common import bytes_held
from torch import nn

import recviz
from recviz._hashing import in_sample
from recviz.capture._baseline import FirstValues
from recviz.capture._rows import RowStore
from recviz.run import _views

pytestmark = [
    pytest.mark.usefixtures("loops"),
    pytest.mark.filterwarnings("error::recviz.RecvizWarning"),
]


def vast(rows, dim=2):
    """A real table whose rows all share one row's memory."""
    return nn.Embedding.from_pretrained(torch.ones(1, dim).expand(rows, dim))


@pytest.mark.parametrize("seed", range(6))
def test_a_row_store_equals_a_dict(seed):
    rng = np.random.default_rng(seed)
    rows = [300, 4096, 10**5, 2**40][seed % 4]
    store = RowStore(rows, {"n": torch.empty(0, dtype=torch.int64)}, direct_rows=seed * 100)
    oracle = Counter()
    for turn in range(25):
        ids = torch.from_numpy(
            rng.integers(0, 3000, rng.integers(0, 400)) * 2 ** int(seed * 5) % rows
        )
        slots = store.admit(ids).slots
        held = slots[slots >= 0]
        store["n"].index_add_(0, held, torch.ones(len(held), dtype=torch.int64))
        oracle.update(ids.tolist())
        if turn in (12, 18):
            store.thin()
        every = torch.tensor(list(oracle), dtype=torch.int64)
        kept = every[in_sample(every, store.level)].tolist()
        assert dict(zip(store["row"].tolist(), store["n"].tolist(), strict=True)) == {
            r: oracle[r] for r in kept
        }


def test_a_billion_rows_are_exact_and_cost_what_is_touched():
    model = vast(10**9)
    tracker = recviz.track(model)
    fed = torch.randint(0, 10**9, (20_000,))[torch.randint(0, 20_000, (30, 2000))]
    for ids in fed:
        model(ids)
    run = tracker.snapshot()
    assert zoo.counts_of(run, "embedding") == Counter(fed.flatten().tolist())
    assert (
        run.tables()["exact"].all()
        and run.rows("embedding")["drift"].to_list().count(0) == run.tables()["touched"][0]
    )
    assert bytes_held(tracker) < 5e6


@pytest.mark.parametrize("rows", [200_000, 10**9])
def test_past_memory_rows_are_sampled_and_it_says_so(rows):
    model = vast(rows, dim=16)
    tracker = recviz.track(model, memory="2MB")
    fed = torch.randint(0, rows, (60, 5000))
    for ids in fed:
        model(ids)
        assert bytes_held(tracker) < 2e6
    run, truth = tracker.snapshot(), Counter(fed.flatten().tolist())
    line = run.tables().row(0, named=True)
    assert not line["exact"] and 0.02 < line["row_sample"] < 1
    assert line["lookups"] == fed.numel()
    assert line["touched"] == pytest.approx(len(truth), rel=0.05)
    assert all(truth[row] == count for row, count in zoo.counts_of(run, "embedding").items())
    assert 0 < run.rows("embedding")["drift"].null_count() < run.rows("embedding").height
    assert not run.drift()["exact"][-1]
    assert [note.split()[0] for note in run.notes] == ["Counts", "Drift"]
    assert "~ marks an estimate" in repr(run)


def test_drift_gives_way_before_counts():
    model = nn.Embedding(20_000, 64)
    before = model.weight.detach().clone()
    tracker = recviz.track(model, memory="3MB")
    for ids in torch.randperm(20_000).view(20, -1):
        model(ids)
        model.weight.data[ids] += torch.rand(1000, 1)
    run = tracker.snapshot()
    assert run.tables().select("touched", "exact").row(0) == (20_000, True)
    measured = run.rows("embedding").drop_nulls("drift")
    assert 1000 < measured.height < 20_000
    wanted = (model.weight.detach() - before).norm(dim=1)[measured["row"].to_list()]
    np.testing.assert_allclose(measured["drift"], wanted, rtol=1e-5)


def test_memory_stays_flat_and_history_coarsens():
    model = nn.Embedding(300, 4)
    tracker = recviz.track(model, memory="1MB")
    fed, held = torch.randint(0, 300, (12_001, 8)), []
    for step, ids in enumerate(fed):
        model(ids)
        if step in (2000, 12_000):
            run = tracker.snapshot()
            held.append(bytes_held(tracker))
    assert held[1] < 1.2 * held[0]
    assert run.drift().height <= 129
    grid = _views.grid_by_row(run._table("embedding"), run.steps)
    steps = np.arange(len(fed)).repeat(8)
    wanted, *_ = np.histogram2d(fed.flatten().numpy(), steps, [grid.row_edges, grid.step_edges])
    assert max(grid.lookups.shape) <= 128
    np.testing.assert_array_equal(grid.lookups, wanted)


@pytest.mark.parametrize(("memory", "exact"), [("1GB", True), ("8MB", False)])
def test_the_popularity_grid_equals_ranking_by_final_counts(memory, exact):
    model = nn.Embedding(5000, 2)
    fed = torch.randperm(5000)[(torch.rand(40, 800) ** 4 * 5000).long()]
    with recviz.track(model, memory=memory) as tracker:
        for ids in fed:
            model(ids)
    run, counts = tracker.snapshot(), Counter(fed.flatten().tolist())
    rank = {row: place for place, (row, _) in enumerate(counts.most_common())}
    grid = _views.grid_by_popularity(run._table("embedding"), run.steps)
    ranks = [rank[row] for row in fed.flatten().tolist()]
    wanted, *_ = np.histogram2d(ranks, np.arange(40).repeat(800), [grid.row_edges, grid.step_edges])
    assert grid.exact == exact
    if exact:
        np.testing.assert_array_equal(grid.lookups, wanted)
    np.testing.assert_allclose(grid.lookups.sum(1), wanted.sum(1), rtol=0.3)
    hot = counts.most_common(-(-len(counts) // 100))
    assert run.tables()["skew"][0] == sum(n for _, n in hot) / fed.numel()


def test_looking_changes_no_result():
    def record(look):
        torch.manual_seed(0)
        model = nn.Embedding(50_000, 4)
        with recviz.track(model, memory="20MB") as tracker:
            for step, ids in enumerate(torch.randint(0, 50_000, (70, 1500))):
                model.train(step % 3 > 0)(ids)
                model.weight.data[ids] += 0.1
                if look and step % 5 == 0:
                    tracker._frame()
        run = tracker.snapshot()
        frames = [run.tables(), run.rows("embedding"), run.features(), run.drift()]
        return [f.rows() for f in frames], _views.grid_by_popularity(
            run._table("embedding"), 70
        ).lookups.tolist()

    assert record(look=True) == record(look=False)


def test_a_live_frame_is_bounded_and_agrees_with_the_snapshot():
    model = nn.Embedding(100_000, 4)
    tracker = recviz.track(model)
    for ids in (torch.rand(5, 30_000) ** 3 * 100_000).long():
        model(ids)
        model.weight.data[ids] += torch.rand(30_000, 1)
    live, full = tracker._frame(), tracker.snapshot()
    assert live.rows("embedding").height < 4300 < full.rows("embedding").height
    assert live.tables().equals(full.tables()) and live.drift().equals(full.drift())
    for view in (_views.hottest, _views.most_moved):
        assert view(live._table("embedding"), 20).equals(view(full._table("embedding"), 20))


def test_many_batches_are_sampled_for_duplication_and_it_says_so():
    model = nn.Embedding(100, 2)
    with recviz.track(model) as tracker:
        for _ in range(40):
            model(torch.arange(100).repeat(500))
    assert tracker.snapshot().features().select("duplication", "duplication_exact").row(0) == (
        500,
        False,
    )


def test_first_values_queued_on_an_accelerator_equal_those_kept_at_once():
    weights = torch.randn(50, 3)
    queued = FirstValues(50, lambda rows: weights[rows], lambda e: RowStore(50, {"value": e}, 0))
    wanted = {}
    for ids in torch.randint(-5, 55, (6, 12)):
        queued.queue(ids)
        for row in ids[(ids >= 0) & (ids < 50)].tolist():
            wanted.setdefault(row, weights[row].clone())
        weights += 1
    queued.settle()
    held, values = queued.get(torch.arange(50))
    assert held.tolist() == sorted(wanted)
    assert torch.equal(values, torch.stack([wanted[row] for row in sorted(wanted)]))
