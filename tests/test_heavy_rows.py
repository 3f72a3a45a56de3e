"""However short `memory` is, the hottest and the watched rows keep counts, drift and history."""

import re
from collections import Counter
from math import ceil

import numpy as np
import pytest
import simulated
import switches
import torch
import zoo
from shell import frame_of
from torch import nn

import recviz

pytestmark = [
    pytest.mark.usefixtures("loops"),
    pytest.mark.filterwarnings("error::recviz.RecvizWarning"),
]
ROWS = 1_000_000


def train(model, fed):
    """Each lookup moves its row by 1/256, in a way that float32 adds up exactly."""
    for ids in fed:
        model(ids)
        model.weight.data[:, 0].index_add_(0, ids, torch.full((len(ids),), 1 / 256))


def table(dim=16):
    return nn.Embedding.from_pretrained(torch.zeros(ROWS, dim), freeze=False)


def zipf(steps, size, seed=0):
    random = np.random.default_rng(seed)
    ranks = (random.zipf(1.08, (steps, size)) - 1) % ROWS
    return torch.from_numpy(random.permutation(ROWS)[ranks])


def skew(counts):
    return sum(n for _, n in counts.most_common(ceil(len(counts) / 100))) / counts.total()


def test_one_row_with_most_of_the_lookups():
    model, fed = table(), torch.randint(0, ROWS, (100, 4000))
    fed[:, :2400] = 7
    with recviz.track(model, memory="4MB") as tracker:
        train(model, fed)
        live = repr(tracker)
    run, truth = tracker.snapshot(), Counter(fed.flatten().tolist())
    line = run.tables().row(0, named=True)
    assert not line["exact"] and line["skew"] == pytest.approx(skew(truth), abs=0.01)
    top = run.rows("embedding").top_k(1, by="count")
    assert top.select("row", "count", "drift").row(0) == (7, truth[7], truth[7] / 256)
    assert run.drift()["max"][-1] == truth[7] / 256
    (hot,) = run.findings().filter(kind="hot_row")["message"]
    assert "60%" in hot and hot in live
    assert run.history("embedding", 7).row(-1) == (7, 99, truth[7], truth[7] / 256)
    assert frame_of(run)["tables"][0]["detail"]["hottest"]["lookups"][0] == truth[7]


@pytest.mark.parametrize("memory", ["2MB", "6MB", "40MB"])
@pytest.mark.parametrize("seed", range(2))
def test_the_head_of_a_zipf_law_is_exact(memory, seed):
    model, fed = table(), zipf(120, 4000, seed)
    with recviz.track(model, memory=memory) as tracker:
        train(model, fed)
    run, truth = tracker.snapshot(), Counter(fed.flatten().tolist())
    assert run.rows("embedding").drop_nulls("drift").height < len(truth)
    rows = run.rows("embedding").rows_by_key("row", named=True, unique=True)
    for row, count in truth.most_common(50):
        assert (rows[row]["count"], rows[row]["drift"]) == (count, count / 256)
        assert rows[row]["count_from"] is rows[row]["drift_from"] is None
    assert run.drift()["max"][-1] == max(truth.values()) / 256
    assert run.tables()["skew"][0] == pytest.approx(skew(truth), abs=0.03)
    assert run.drift()["p50"][-1] == np.median(list(truth.values())) / 256


def test_a_row_that_turns_heavy_late_says_from_which_step_it_is_known(tmp_path):
    model, fed = table(), torch.randint(100, ROWS, (200, 3000))
    fed[120:, :1000] = torch.arange(10).repeat(100)
    with recviz.track(model, memory="3MB") as tracker:
        train(model, fed)
    tracker.snapshot().save(tmp_path)
    run = recviz.load(tmp_path)
    late = run.rows("embedding").head(10)
    assert late["row"].to_list() == list(range(10)) and late["drift_from"].null_count() < 5
    for line in late.iter_rows(named=True):
        # A row of the uniform sample was known all along.
        counted, measured = (line[name] or 120 for name in ("count_from", "drift_from"))
        assert counted <= 121 and measured <= 136
        assert 100 * (199 - counted) < line["count"] <= 100 * (200 - counted)
        assert line["drift"] == 100 * (200 - measured) / 256
    listed = frame_of(run)["tables"][0]["detail"]["hottest"]
    assert set(listed["driftFrom"][:10]) == set(late["drift_from"])


def test_watched_rows_keep_their_drift_and_history_to_the_last_step():
    model, fed = table(), torch.randint(100, ROWS, (150, 3000))
    fed[::10, 0], fed[140, 1] = 11, 12
    tracker = recviz.track(model, memory="2MB", watch={"embedding": [11, 12, 13]})
    train(model, fed)
    run = tracker.snapshot()
    assert run.tables()["row_sample"][0] < 0.2
    lines = run.rows("embedding").head(2).select("row", "count", "first_step", "drift")
    assert lines.rows() == [(11, 15, 0, 15 / 256), (12, 1, 140, 1 / 256)]
    for row in (11, 12, 13):
        history = run.history("embedding", row)
        so_far = (fed == row).sum(1).cumsum(0)[history["step"].to_list()]
        assert history["step"].to_list() == run.drift()["step"].to_list()
        assert history["step"][-1] == 149 and history["lookups"].to_list() == so_far.tolist()
        assert history["drift"].to_list() == (so_far / 256).tolist()


def test_a_note_gives_the_size_of_each_sample():
    model = table()
    with recviz.track(model, memory="2MB") as tracker:
        train(model, zipf(60, 4000))
    run = tracker.snapshot()
    rows, share = run.rows("embedding"), run.tables()["row_sample"][0]
    counts, drift = (re.search(r"1 in (\d+) .*about ([\d,]+) rows", note) for note in run.notes)
    assert int(counts[1]) == 1 / share and int(drift[1]) > 1 / share
    for said, kept in ((counts, rows), (drift, rows.drop_nulls("drift"))):
        sample = switches.in_row_sample(kept["row"].to_numpy(), 1 / int(said[1])).sum()
        assert int(said[2].replace(",", "")) == pytest.approx(sample, rel=0.1)


def test_ranks_that_sample_merge_their_heavy_rows(tmp_path):
    fed, truth = [zipf(60, 4000), zipf(60, 4000).flip(0)[:, :3000]], Counter()
    for rank, own in enumerate(fed):
        model = table(dim=2)
        log = simulated.logged(model, lambda _, m=model, own=own: train(m, own), memory="2MB")
        simulated.write(tmp_path, log, rank, 2, "finished")
        truth.update(own.flatten().tolist())
    run = recviz.load(tmp_path)
    counts = zoo.counts_of(run, "embedding")
    assert [(row, counts[row]) for row, _ in truth.most_common(50)] == truth.most_common(50)
    assert not run.tables()["exact"][0]
    assert [note.split()[0] for note in run.notes] == ["Counts", "Drift"]
    assert run.tables()["skew"][0] == pytest.approx(skew(truth), abs=0.03)
