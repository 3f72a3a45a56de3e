"""A job of many ranks, opened by its summaries, against plain counts of every rank's ids."""

import time
from collections import Counter

import numpy as np
import pytest
import switches
import torch
from logs import PROGRESS, as_rank
from shell import eventually, notebook  # noqa: F401 (a fixture)
from torch import nn

import recviz
from recviz.store._logs import PartWriter

RANKS, ROWS, STEPS = 24, 4000, 160
NAMES = ("item", "user")


def trained(seed, steps=STEPS):
    """One process's record, its ids by step, and how far each row has moved."""
    random = np.random.default_rng(seed)
    model = nn.ModuleDict({name: nn.Embedding(ROWS, 2) for name in NAMES})
    ids = (random.random((steps, 300)) ** 4 * ROWS).astype(np.int64) * 37 % ROWS
    start = model["item"].weight.data.clone()
    with recviz.track(model, labels={"item": {0: "first"}}) as tracker:
        for some in map(torch.from_numpy, ids):
            model["item"](some), model["user"](torch.where(torch.arange(300) < 200, 5, some))
            model["item"].weight.data[some] += 0.01
            tracker.step()
        record = switches.summary_of(tracker.snapshot())
    return record, ids, (model["item"].weight.data - start).norm(dim=1).numpy()


@pytest.fixture(scope="module")
def parts():
    return [trained(seed) for seed in range(3)]


@pytest.fixture(autouse=True)
def large(monkeypatch):
    switches.take_every_log_for_large(monkeypatch)


def write(folder, records, replicated=False):
    progress, writers = {**PROGRESS, "stepped": time.time()}, []
    for rank, record in enumerate(records):
        writers.append(PartWriter(folder / "attempt-0001-0", rank, len(records)))
        own = as_rank(record, rank, len(records), replicated)
        writers[-1].write_rows(own, progress), writers[-1].write_summary(own, progress)
    return writers


@pytest.mark.parametrize("replicated", [False, True])
def test_summaries_give_the_totals_exactly_and_the_rest_closely(replicated, parts, tmp_path):
    each = [parts[rank % 3] for rank in range(RANKS)]
    write(tmp_path, [record for record, _, _ in each], replicated)
    ids = np.stack([own + ROWS * rank * (not replicated) for rank, (_, own, _) in enumerate(each)])
    counts, run = Counter(ids.ravel().tolist()), recviz.load(tmp_path)
    table = run.tables().row(0, named=True)
    skew = sum(n for _, n in counts.most_common(-(-len(counts) // 100))) / ids.size
    assert (table["lookups"], table["exact"]) == (ids.size, not replicated)
    assert table["touched"] == pytest.approx(len(counts), 0.05 * replicated)
    assert table["skew"] == pytest.approx(skew, 0.03 if replicated else 1e-9)
    assert not [note for note in run.notes if "memory" in note]

    figure = run.plot.heatmap("item")
    cells = figure.data[0].customdata
    assert ("stimate" in str(figure.layout.title)) == replicated
    bands = np.bincount(np.searchsorted(cells[:, 0, 1], ids.ravel(), side="right") - 1)
    np.testing.assert_allclose(cells[..., 0].sum(axis=1), bands, 0.1 * replicated)
    if not replicated:
        moved = np.concatenate([drift[np.unique(own)] for _, own, drift in each])
        last = run.drift().filter(table="item").row(-1, named=True)
        assert not last["exact"] and last["max"] == pytest.approx(moved.max())
        assert last["p50"] == pytest.approx(np.median(moved), 0.15)
    assert dict(run.rows("item").select("row", "count").rows()) == counts
    run.save(tmp_path / "saved")
    assert recviz.load(tmp_path / "saved").tables()["exact"].all()


def test_ranks_a_step_apart_keep_their_findings_and_are_not_out_of_balance(parts, tmp_path):
    records = parts[0][0], trained(1, STEPS - 1)[0]
    write(tmp_path, [switches.with_status(each, "running") for each in records], replicated=True)
    run = recviz.load(tmp_path)
    assert not run.tables()["exact"].any()
    kinds = set(run.findings()["kind"])
    assert "hot_row" in kinds and "imbalance" not in kinds


def test_a_refresh_reads_the_ranks_that_wrote_and_no_rows(parts, notebook, tmp_path, monkeypatch):  # noqa: F811
    switches.hurry_followers(monkeypatch), switches.merge_only_chosen_tables(monkeypatch)
    early, late = (switches.with_status(r, "running") for r in (trained(0, 8)[0], parts[0][0]))
    writers = write(tmp_path / "log", [early] * 4)
    job = recviz.show(tmp_path / "log")
    loads, reads = (switches.note_calls(monkeypatch, name) for name in ("load", "summary"))
    for rank, writer in enumerate(writers):
        assert notebook.frames[-1]["steps"] == 8  # The latest step that all ranks have.
        writer.write_summary(as_rank(late, rank, 4, False), {**PROGRESS, "stepped": time.time()})
        eventually(lambda rank=rank: len(reads) > rank)
    eventually(lambda: notebook.frames[-1]["steps"] == STEPS)
    tables = notebook.frames[-1]["tables"]
    assert [(table["lookups"], table["exact"]) for table in tables] == [(4 * 300 * STEPS, True)] * 2
    assert tables[0]["detail"]["hottest"]["label"][0] == "first"
    assert (len(reads), loads) == (4, [])
    with pytest.warns(recviz.RecvizWarning, match="after 8 steps"):
        assert job.snapshot().rows("item")["count"].sum() == 4 * 300 * 8
    job.detach()


def test_a_damaged_summary_is_named(parts, tmp_path):
    write(tmp_path, [parts[0][0]])
    (path,) = tmp_path.rglob("summary-*")
    path.write_bytes(path.read_bytes().replace(b'"lookups":48000', b'"lookups":49000'))
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        recviz.load(tmp_path)
