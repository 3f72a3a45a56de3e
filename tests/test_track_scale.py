"""Large tables, long runs and short memory; and the summaries that keep figures bounded."""

from collections import Counter

import numpy as np
import pytest
import switches
import torch
import zoo
from common import bytes_held
from torch import nn

import recviz

pytestmark = [
    pytest.mark.usefixtures("loops"),
    pytest.mark.filterwarnings("error::recviz.RecvizWarning"),
]


def vast(rows, dim=2):
    """A real table whose rows all share one row's memory."""
    return nn.Embedding.from_pretrained(torch.ones(1, dim).expand(rows, dim))


def cells(run, order):
    """The heatmap's lookups, and the edges of its rows (or ranks, from 0) and of its steps."""
    data = run.plot.heatmap(order=order).data[0].customdata
    rows = np.append(data[:, 0, 1], data[-1, 0, 2] + 1) - (order == "popularity")
    return data[..., 0], [rows, np.append(data[0, :, 3], data[0, -1, 4] + 1)]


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
    assert bytes_held(tracker) < 7e6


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
    counts, every = zoo.counts_of(run, "embedding"), fed.unique()
    kept = every[switches.in_row_sample(every, line["row_sample"])].tolist()
    assert [counts[row] for row in kept] == [truth[row] for row in kept]
    assert counts.keys() <= truth.keys()
    assert 0 < run.rows("embedding")["drift"].null_count() < run.rows("embedding").height
    assert not run.drift()["exact"][-1]
    assert {note.split()[0] for note in run.notes} >= {"Counts", "Drift"}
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
    lookups, edges = cells(run, "row")
    steps = np.arange(len(fed)).repeat(8)
    wanted, *_ = np.histogram2d(fed.flatten().numpy(), steps, edges)
    assert max(lookups.shape) <= 128 and lookups.sum() == fed.numel()
    np.testing.assert_array_equal(lookups, wanted)


@pytest.mark.parametrize(("memory", "exact"), [("1GB", True), ("8MB", False)])
def test_the_popularity_grid_equals_ranking_by_final_counts(memory, exact):
    model = nn.Embedding(5000, 2)
    fed = torch.randperm(5000)[(torch.rand(40, 800) ** 4 * 5000).long()]
    with recviz.track(model, memory=memory) as tracker:
        for ids in fed:
            model(ids)
    run, counts = tracker.snapshot(), Counter(fed.flatten().tolist())
    rank = {row: place for place, (row, _) in enumerate(counts.most_common())}
    lookups, edges = cells(run, "popularity")
    ranks = [rank[row] for row in fed.flatten().tolist()]
    wanted, *_ = np.histogram2d(ranks, np.arange(40).repeat(800), edges)
    assert list(run.plot.heatmap(order="popularity").data[0].meta) == ["" if exact else "≈"]
    if exact:
        np.testing.assert_array_equal(lookups, wanted)
    np.testing.assert_allclose(lookups.sum(1), wanted.sum(1), rtol=0.3)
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
                    repr(tracker)
        run = tracker.snapshot()
        frames = [run.tables(), run.rows("embedding"), run.features(), run.drift()]
        return [f.rows() for f in frames], cells(run, "popularity")[0].tolist()

    assert record(look=True) == record(look=False)


def test_many_batches_are_sampled_for_duplication_and_it_says_so():
    model = nn.Embedding(100, 2)
    with recviz.track(model) as tracker:
        for _ in range(40):
            model(torch.arange(100).repeat(500))
    assert tracker.snapshot().features().select("duplication", "duplication_exact").row(0) == (
        500,
        False,
    )
