"""On an accelerator, a step never waits for the device, and the Run is what the CPU would give."""

from contextlib import nullcontext
from functools import partial

import device
import numpy as np
import pytest
import switches
import torch
import torchrec
import zoo
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as Fused,
)
from polars.testing import assert_frame_equal
from torch import nn

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")
ROWS, STEPS = 100_000, 70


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
                weight.index_add_(0, ids, weight.new_full((len(ids), weight.shape[1]), 1 / 64))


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
    run, waited = on_device(lambda model: recviz.track(model, memory="32MB"))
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
    assert not waited
    assert_same_delta(delta, wanted)


def assert_same_delta(delta, wanted):
    assert delta.keys() == wanted.keys()
    for table, rows in delta.items():
        assert torch.equal(rows.ids, wanted[table].ids)
        assert rows.states is wanted[table].states or torch.equal(rows.states, wanted[table].states)


class Kernel:
    """A fused FBGEMM module with many tables, one of them read by two features. Some ids stray."""

    def __init__(self, tables, rows=50_000):
        torch.manual_seed(0)
        specs = [(rows, 8, zoo.EmbeddingLocation.HOST, ComputeDevice.CPU)] * tables
        features = [0, *range(tables)]
        self.model = Fused(specs, features, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
        self._shape, self._random = (len(features), rows), torch.Generator().manual_seed(1)

    def train(self, steps, put=lambda tensor: tensor):
        features, rows = self._shape
        for _ in range(steps):
            ids = (torch.rand(features * 400, generator=self._random) ** 6 * rows * 1.01).long()
            offsets = torch.tensor([0, *[1, 3] * (100 * features)]).cumsum(0)
            self.model(put(ids), put(offsets)).square().sum().backward()


def with_kernel(attach, tables, steps, delay=0.003):
    """The tracker's result; and its own waits, and device operations a step."""
    costs = []
    for tracked in (False, True):
        job = Kernel(tables)
        with device.simulated() as gpu:
            gpu.delay = delay
            gpu.put(job.model)
            with attach(job.model) if tracked else nullcontext() as tracker:
                gpu.waits, gpu.operations = [], 0
                job.train(steps, gpu.put)
                costs.append((len(gpu.waits), gpu.operations / steps))
                read = getattr(tracker, "snapshot", getattr(tracker, "get_delta", list))()
    return read, *np.subtract(costs[1], costs[0])


def on_cpu_with_kernel(attach, tables, steps):
    job = Kernel(tables)
    with attach(job.model) as tracker:
        job.train(steps)
        return tracker.snapshot() if isinstance(tracker, recviz.Tracker) else tracker.get_delta()


@pytest.mark.parametrize("tables", [2, 26])
def test_a_few_operations_a_step_however_many_large_tables(tables, monkeypatch):
    wanted = on_cpu_with_kernel(recviz.track, tables, 140)
    switches.never_copy_tables(monkeypatch)
    attach = partial(recviz.track, memory=tables * 3_300_000)
    run, waits, operations = with_kernel(attach, tables, 140)
    assert waits == 0 and 2 <= operations <= 10
    assert_frame_equal(run.features(), wanted.features())
    assert_frame_equal(run.tables(), wanted.tables())
    for table in run.tables()["table"]:
        rows, truth = run.rows(table), wanted.rows(table)
        assert_frame_equal(rows[:, :5], truth[:, :5])
        whole = rows["drift"].is_not_null() & rows["drift_from"].is_null()
        assert 500 < whole.sum() < len(rows)
        np.testing.assert_allclose(rows.filter(whole)["drift"], truth.filter(whole)["drift"], 1e-5)
        assert rows.top_k(20, by="count")["drift"].null_count() == 0


def test_steps_larger_than_the_buffer_do_not_wait_for_a_device_that_is_behind():
    with device.simulated() as gpu:
        model = gpu.put(nn.Embedding(100, 2))
        tracker, gpu.delay = recviz.track(model, memory="1MB"), 1.0
        gpu.waits.clear()
        for _ in range(4):
            model(gpu.put(torch.arange(100).repeat(1000)))
        assert not gpu.waits
        assert tracker.snapshot().rows("embedding")["count"].to_list() == [4000] * 100


@pytest.mark.parametrize("tables", [2, 26])
def test_ids_alone_take_a_few_operations_though_the_host_knows_no_sizes(tables):
    delta, waits, operations = with_kernel(recviz.ModelDeltaTracker, tables, 20)
    assert waits == 0 and operations <= 15
    assert_same_delta(delta, on_cpu_with_kernel(recviz.ModelDeltaTracker, tables, 20))


@pytest.mark.parametrize("delay", [0, 60])
@pytest.mark.parametrize("mode", ["embedding", "momentum_last", "momentum_diff"])
def test_values_need_the_sizes_and_say_so(mode, delay):
    attach = partial(recviz.ModelDeltaTracker, mode=mode)
    with pytest.warns(recviz.RecvizWarning, match="waits for the GPU.*length_per_key"):
        delta, waits, _ = with_kernel(attach, 2, 20, delay)
    assert waits == 20
    assert_same_delta(delta, on_cpu_with_kernel(attach, 2, 20))


def test_weights_are_read_behind_the_stream_of_the_lookups():
    with device.simulated() as gpu:
        model, main, side = (
            gpu.put(nn.Sequential(nn.Embedding(9, 2))),
            gpu.stream,
            device.Stream(gpu),
        )
        tracker, _deltas = recviz.track(model), recviz.ModelDeltaTracker(model)
        gpu.stream = side
        model(gpu.put(torch.tensor([1])))
        gpu.stream = main
        tracker.snapshot()
        assert set(main.followed) == {side}
        main.followed.clear()
        model(gpu.put(torch.tensor([1])))
        assert main.followed == [side] * 2 and not side.followed


def test_a_graph_capture_records_nothing_and_the_run_says_so(monkeypatch):
    with device.simulated() as gpu:
        model = gpu.put(nn.Sequential(nn.EmbeddingBag(9, 2)))
        inputs = gpu.put(torch.tensor([[1, 2]]))
        model(inputs)
        untracked = gpu.operations
        tracker, deltas = recviz.track(model), recviz.ModelDeltaTracker(model)
        model(inputs)
        with monkeypatch.context() as patch, pytest.warns(recviz.RecvizWarning):
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            gpu.operations = 0
            model(inputs)
            assert 0 < gpu.operations <= untracked
        run = tracker.snapshot()
    assert run.tables().select("lookups", "exact").row(0) == (2, False)
    assert "CUDA graph, whose replays" in run.notes[0]
    with pytest.raises(RuntimeError, match="CUDA graph"):
        deltas.get_delta()


def test_a_device_that_stops_delivering_does_not_hold_up_detach(monkeypatch):
    switches.lose_patience(monkeypatch)
    with device.simulated() as gpu:
        model = gpu.put(nn.Embedding(9, 2))
        with recviz.track(model) as tracker:
            model(gpu.put(torch.tensor([1])))
            model(gpu.put(torch.tensor([1])))
            gpu.delay = float("inf")
            model(gpu.put(torch.tensor([2])))
    run = tracker.snapshot()
    assert zoo.counts_of(run, "embedding") == {1: 2} and not run.tables()["exact"][0]
    assert "stopped answering" in run.notes[0] and not model._forward_pre_hooks
