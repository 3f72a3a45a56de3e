"""The compiled loops, against plain loops and against the fallback in numpy."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import switches
import torch
import zoo
from torch import nn

import recviz
from recviz import _native
from recviz.count._reuse import previous_of, reuse_distances
from recviz.model._tensors import take_rows

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")


class Shared(nn.Module):
    """Two modules on one table, one of them with padding."""

    def __init__(self, rows):
        super().__init__()
        weight = torch.ones(1, 2).expand(rows, 2)
        self.plain = nn.Embedding.from_pretrained(weight, padding_idx=3)
        self.bag = nn.EmbeddingBag.from_pretrained(weight, mode="sum")
        self.bag.weight = self.plain.weight

    def forward(self, ids, offsets, weights):
        return self.bag(ids.flip(0), offsets, weights), self.plain(ids[::2])


def record(seed):
    rng = np.random.default_rng(seed)
    rows = [50, 30_000, 400_000][seed % 3]  # The last needs a hashed map.
    model, pool = Shared(rows), rng.integers(0, rows, 20_000)
    with recviz.track(model, memory="12MB", fields={"plain": [20, rows - 20]}) as tracker:
        for _ in range(70):
            ids = torch.from_numpy(
                pool[(rng.random(rng.integers(6000)) ** 3 * len(pool)).astype(int)]
            )
            offsets = torch.from_numpy(np.sort([0, *rng.integers(0, len(ids) + 1, 900)]))
            weights = torch.from_numpy(rng.integers(1, 3, len(ids))).float() if seed > 2 else None
            with torch.set_grad_enabled(bool(rng.random() < 0.7)):
                model.train(rng.random() < 0.7)(ids, offsets, weights)
    run = tracker.snapshot()
    (table,) = run.tables().filter("exact")["table"]
    assert run.rows(table)["eval_count"].sum()
    frames = (
        run.fields(),
        run.tables(),
        run.features(),
        run.drift(),
        run.rows(table),
        run.history(table),
    )
    assert run.fields()["untrained_share"].sum() or rows == 50
    return [frame.rows() for frame in frames], run.plot.heatmap().to_json()


@pytest.mark.parametrize("seed", range(6))
def test_both_paths_record_the_same_run(seed, compiled, monkeypatch):
    ours = record(seed)
    switches.without_compiled_loops(monkeypatch)
    assert ours == record(seed)


@pytest.mark.parametrize("every", [1, 200])
@pytest.mark.parametrize(("size", "rows"), [(0, 1), (300, 5), (9000, 4000), (20_000, 2**62)])
def test_reuse_distances_equal_a_stack(size, rows, every, loops):
    rng = np.random.default_rng(size)
    trace = rng.choice(rng.integers(0, rows, 3000), size)
    stack, last, wanted = [], {}, []
    for at, row in enumerate(trace.tolist()):
        if row in last:
            wanted.append((at, last[row], stack.index(row)))
            stack.remove(row)
        stack.insert(0, row)
        last[row] = at
    previous = previous_of(trace)
    at = np.flatnonzero(previous >= 0)[::every].copy()
    assert (
        list(zip(at, previous[at], reuse_distances(previous, at), strict=True)) == wanted[::every]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_rows_are_read_from_any_layout(dtype, loops):
    whole = torch.randint(0, 200, (300, 70)).to(dtype)
    views = whole, whole[5::3, 2:9], whole.T, whole[:, 4], whole[:1].expand(80, 70), whole[:, :0]
    for values in views:
        for rows in torch.randint(0, 70, (20_000,)), torch.arange(60).int()[::2], torch.arange(0):
            assert torch.equal(take_rows(values, rows), values[rows])
    for row in (-1, 300):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            take_rows(whole, torch.tensor([0, row]))


@pytest.mark.parametrize("mode", [None, "id_only", "embedding", "momentum_last"])
def test_inputs_and_weights_can_still_be_resized(mode, loops, monkeypatch):
    switches.never_copy_tables(monkeypatch)
    case = zoo.build("kernel-fused")
    tracker = recviz.ModelDeltaTracker(case.model, mode=mode) if mode else recviz.track(case.model)
    for batch in zoo.batches(3):
        inputs = case.inputs(batch)
        case.model(*inputs).backward()
        tracker.get_delta() if mode else tracker.snapshot()
        for tensor in (*inputs, case.model.sparse.weights_host):
            assert tensor.untyped_storage().resizable()


def test_a_build_of_another_source_is_not_used(tmp_path, compiled):
    shutil.copytree(Path(_native.__file__).parent, tmp_path / "copied")
    ask = [sys.executable, "-c", "import copied; print(copied.built)"]
    assert subprocess.check_output(ask, cwd=tmp_path, text=True) == "True\n"
    with (tmp_path / "copied/loops.c").open("a") as source:
        source.write("\n")
    assert subprocess.check_output(ask, cwd=tmp_path, text=True) == "False\n"
