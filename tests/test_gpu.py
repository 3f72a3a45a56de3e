"""On a CUDA device, with torch and numpy alone: `pytest -m gpu tests/test_gpu.py`."""

from collections import Counter

import numpy as np
import pytest
import switches
import torch
from torch import nn

import recviz

# Each test also runs on the CPU, so that the tests themselves are known to work.
pytestmark = [
    pytest.mark.filterwarnings("error::recviz.RecvizWarning"),
    pytest.mark.parametrize(
        "device",
        [
            "cpu",
            pytest.param(
                "cuda",
                marks=[
                    pytest.mark.gpu,
                    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
                ],
            ),
        ],
    ),
]
ROWS = 200_000


@pytest.fixture
def fed(device):
    return (torch.rand(20, 512) ** 3 * ROWS).long().to(device)


def train(model, fed):
    """Any wait for the device raises; inside recviz, that is a warning and so a failure."""
    set_mode = torch.cuda.set_sync_debug_mode if fed.is_cuda else lambda mode: None
    set_mode("error")
    try:
        for ids in fed:
            model(ids)
            model.weight.data.index_add_(0, ids, model.weight.new_ones(len(ids), 16))
    finally:
        set_mode("default")


@pytest.mark.parametrize("memory", ["1GB", "16MB"], ids=["copied", "sampled"])
def test_track_never_waits_and_is_exact(device, memory, fed):
    model = nn.Embedding(ROWS, 16, device=device)
    before = model.weight.detach().clone()
    with recviz.track(model, memory=memory) as tracker:
        train(model, fed)
    lines, counts = switches.rows_without_polars(tracker), Counter(fed.flatten().tolist())
    assert dict(zip(lines.row.tolist(), lines.count.tolist(), strict=True)) == counts
    assert lines.measured[lines.count >= 16].all() and (memory == "16MB" or lines.measured.all())
    known = lines.measured & (lines.drift_from < 0)
    wanted = (model.weight.detach() - before).norm(dim=1).cpu()[lines.row[known]]
    assert known.sum() > 500
    np.testing.assert_allclose(lines.drift[known], wanted, rtol=1e-5)


@pytest.mark.parametrize("mode", ["id_only", "embedding"])
def test_the_delta_tracker_never_waits_and_is_exact(device, mode, fed):
    model = nn.Embedding(ROWS, 16, device=device)
    before = model.weight.detach().clone()
    tracker = recviz.ModelDeltaTracker(model, mode=mode)
    train(model, fed)
    rows = tracker.get_delta()["embedding"]
    assert torch.equal(rows.ids, fed.unique())
    assert mode == "id_only" or torch.equal(rows.states, before[rows.ids])


@pytest.mark.parametrize("memory", ["1GB", "16MB"], ids=["copied", "sampled"])
def test_state_follows_a_model_that_moves(device, memory):
    model = nn.Embedding(ROWS, 16)
    tracker = recviz.track(model, memory=memory)
    for place in ("cpu", device, "cpu"):
        model.to(place)(torch.tensor([1, 2, 2], device=place))
        model.weight.data[2] += 1
    lines = switches.rows_without_polars(tracker)
    assert lines.count.tolist() == [3, 6]
    np.testing.assert_allclose(lines.drift, [0, 12], rtol=1e-5)
