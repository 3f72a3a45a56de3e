"""What tracking adds to a step on a GPU, by the clock. Needs only torch and numpy: `make gpu`.

The tables learn as a fused kernel's do, by an update in place that waits for nothing. Any wait for
the device in a step is an error.
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

import torch
from common import TABLES, machine
from torch import Tensor, nn

import recviz

DIM, BAG, BATCHES = 128, 20, 8


@contextmanager
def raising_on_waits(device: str) -> Iterator[None]:
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


class Model(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, DIM, mode="sum") for _ in range(TABLES))
        self.tables.requires_grad_(False)
        self.top = nn.Sequential(nn.Linear(TABLES * DIM, 1024), nn.ReLU(), nn.Linear(1024, 1))

    def forward(self, batch: Tensor) -> None:
        """A whole step, on [tables, examples, ids]."""
        pooled = [
            table(ids).requires_grad_() for table, ids in zip(self.tables, batch, strict=True)
        ]
        self.top(torch.cat(pooled, dim=1)).square().mean().backward()
        for table, ids, is_pooled in zip(self.tables, batch, pooled, strict=True):
            steps = is_pooled.grad[:, None].expand(-1, BAG, -1).flatten(0, 1)
            table.weight.index_add_(0, ids.flatten(), steps, alpha=-1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--batch", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    print(machine(options.device))
    with torch.device(options.device):
        model, order = Model(options.rows), torch.randperm(options.rows)
        # About a Zipf law of exponent 1, in shuffled row order.
        ranks = options.rows ** torch.rand(BATCHES, TABLES, options.batch, BAG)
        batches = order[ranks.long().clamp(max=options.rows) - 1]
    finish = torch.cuda.synchronize if options.device == "cuda" else lambda: None

    def seconds() -> float:
        finish()
        start = time.perf_counter()
        with raising_on_waits(options.device):
            for step in range(options.steps):
                model(batches[step % BATCHES])
        finish()
        return (time.perf_counter() - start) / options.steps

    trackers = {
        "track": recviz.track,
        **{mode: partial(recviz.ModelDeltaTracker, mode=mode) for mode in ("ID_ONLY", "EMBEDDING")},
    }
    seconds()
    for name, attach in trackers.items():
        plain = seconds()
        with warnings.catch_warnings(record=True) as faults, attach(model):
            warnings.simplefilter("always", recviz.RecvizWarning)
            first, *later = (seconds() / plain - 1 for _ in range(4))
        if faults := [str(f.message) for f in faults if f.category is recviz.RecvizWarning]:
            raise SystemExit(faults[0])
        print(
            f"{name}: a step of {plain * 1e3:.1f} ms is {first:+.1%} slower over the first "
            f"{options.steps}, and then {median(later):+.1%}"
        )


if __name__ == "__main__":
    main()
