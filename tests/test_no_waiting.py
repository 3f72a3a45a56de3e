"""On an accelerator, a step never waits for the device, and the Run is what the CPU would give."""

from contextlib import nullcontext

import device
import numpy as np
import pytest
import switches
import torch
import torchrec
import zoo
from polars.testing import assert_frame_equal
from torch import nn

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")
ROWS, STEPS = 100_000, 40


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.plain = nn.Embedding(ROWS, 8, padding_idx=0, sparse=True)
        self.bag = nn.EmbeddingBag(ROWS, 8, mode="sum", sparse=True)
        tables = zoo.configs()
        for table in tables:
            table.num_embeddings = ROWS
        self.collection = torchrec.EmbeddingBagCollection(tables)

    def forward(self, ids, lengths):
        # A batch that has crossed the all-to-all, or that came from the host, knows its sizes.
        sizes = {"length_per_key": [2000] * 3, "offset_per_key": [0, 2000, 4000, 6000]}
        batch = torchrec.KeyedJaggedTensor(list(zoo.LIMITS), ids, lengths=lengths, **sizes)
        pooled = self.bag(ids, lengths.cumsum(0) - lengths, torch.ones_like(ids) / 2)
        return self.plain(ids).sum() + pooled.sum() + self.collection(batch).values().sum()


def train(model, put=lambda tensor: tensor):
    random = torch.Generator().manual_seed(1)
    for ids in (torch.rand(STEPS, 6000, generator=random) ** 6 * ROWS).long():
        with torch.no_grad():
            model(put(ids), put(torch.tensor([1, 3]).repeat(1500)))
            for weight in model.parameters():
                weight.index_add_(0, ids, torch.full((len(ids), weight.shape[1]), 1 / 64))


def on_device(attach):
    """The tracker's result, and the waits in steps beyond those of the untracked model."""
    waits = []
    for tracked in (False, True):
        with device.simulated() as gpu:
            model = gpu.put(Mixed())
            with attach(model) if tracked else nullcontext() as tracker:
                gpu.waits.clear()
                train(model, gpu.put)
                waits.append(list(gpu.waits))
                read = getattr(tracker, "snapshot", getattr(tracker, "get_delta", list))()
    return read, waits[1] != waits[0]


def on_cpu(attach):
    model = Mixed()
    with attach(model) as tracker:
        train(model)
        return tracker.snapshot() if isinstance(tracker, recviz.Tracker) else tracker.get_delta()


def test_tables_that_are_copied_give_the_run_of_the_cpu():
    (run, waited), wanted = on_device(recviz.track), on_cpu(recviz.track)
    assert not waited and run.steps == STEPS and run.drift()["step"].n_unique() > 6
    for query in ("tables", "features", "drift", "lengths"):
        assert_frame_equal(getattr(run, query)(), getattr(wanted, query)())
    for table in run.tables()["table"]:
        assert_frame_equal(run.rows(table), wanted.rows(table))
        assert_frame_equal(run.history(table), wanted.history(table))


def test_tables_too_large_to_copy_keep_a_sample_and_the_heavy_rows(monkeypatch):
    wanted = on_cpu(recviz.track).rows("plain")
    switches.never_copy_tables(monkeypatch)
    run, waited = on_device(lambda model: recviz.track(model, memory="26MB"))
    assert not waited and any(note.startswith("Drift is measured") for note in run.notes)
    rows = run.rows("plain")
    assert_frame_equal(rows.select("row", "count"), wanted.select("row", "count"))
    whole = rows["drift"].is_not_null() & rows["drift_from"].is_null()
    assert 1000 < whole.sum() < len(rows)
    np.testing.assert_allclose(rows.filter(whole)["drift"], wanted.filter(whole)["drift"])
    hottest = rows.top_k(50, by="count")
    assert hottest["drift"].null_count() == 0 and hottest["drift_from"].max() <= 4


@pytest.mark.parametrize("mode", ["id_only", "embedding"])
def test_the_delta_tracker_gives_the_rows_of_the_cpu(mode):
    def attach(model):
        return recviz.ModelDeltaTracker(model, mode=mode)

    (delta, waited), wanted = on_device(attach), on_cpu(attach)
    assert not waited and delta.keys() == wanted.keys()
    for table, rows in delta.items():
        assert torch.equal(rows.ids, wanted[table].ids)
        assert mode == "id_only" or torch.equal(rows.states, wanted[table].states)
