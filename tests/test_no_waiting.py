"""On an accelerator, a step never waits for the device.

On the meta device every operation that would wait fails, since there is no value to wait for.
"""

from contextlib import nullcontext

import pytest
import torch
import torchrec
import zoo
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import recviz
from recviz import ModelDeltaTracker, TrackingMode
from recviz.capture import _clock, _hooks

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")
TRACKERS = {
    "track": recviz.track,
    "ids": ModelDeltaTracker,
    "embeddings": lambda model: ModelDeltaTracker(model, mode=TrackingMode.EMBEDDING),
}


class Watch(TorchDispatchMode):
    """Collects the operations that copy between devices, and counts the others."""

    def __init__(self):
        super().__init__()
        self.copies, self.operations = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [t for t in (*args, result) if isinstance(t, torch.Tensor) and t.dim()]
        self.operations += 1
        if len({t.device for t in tensors}) > 1:
            self.copies.append(func)
        return result


class Mixed(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.plain = nn.Embedding(rows, 4, padding_idx=0, device="meta")
        self.bag = nn.EmbeddingBag(rows, 4, device="meta")
        tables = zoo.configs()
        for table in tables:
            table.num_embeddings = rows
        self.collection = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))

    def forward(self, ids):
        # A batch that has crossed the all-to-all, or that came from the host, knows its sizes.
        batch = torchrec.KeyedJaggedTensor(
            list(zoo.LIMITS),
            ids,
            lengths=ids[:12],
            length_per_key=[30, 30, 4],
            offset_per_key=[0, 30, 60, 64],
        )
        return self.plain(ids), self.bag(ids, ids[:8]), self.collection(batch)


@pytest.mark.parametrize("rows", [100, 10**9])
@pytest.mark.parametrize("attach", TRACKERS)
def test_the_per_step_path_reads_no_value_and_copies_between_no_devices(attach, rows, monkeypatch):
    monkeypatch.setattr(_clock, "_ACCELERATOR_PAUSE", float("inf"))
    monkeypatch.setattr(_hooks, "_disable_current_modes", nullcontext)
    model, ids = Mixed(rows), torch.zeros(64, dtype=torch.int64, device="meta")
    with Watch() as untracked:
        model(ids)
    with TRACKERS[attach](model), Watch() as tracked:
        for _ in range(20):
            model(ids)
        operations, copies = tracked.operations, list(tracked.copies)
    assert operations > 20 * untracked.operations
    assert copies == 20 * untracked.copies
