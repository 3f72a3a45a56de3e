"""What tracking adds to plain PyTorch models, by the clock. Needs only torch and numpy.

python benchmarks/plain.py [--device cuda]
"""

from __future__ import annotations

import argparse
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from common import DIM, READ_EVERY, ROWS, TABLES, Zipf, machine
from torch import nn

import recviz

CALLS = 10_000


class Bags(nn.ModuleList):
    def forward(self, batch: Sequence[Any]) -> torch.Tensor:
        return sum(bag(*inputs).square().mean() for bag, inputs in zip(self, batch, strict=True))


def clock(work: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def small(device: str, rows: int) -> None:
    model, twin = (nn.Embedding(rows, DIM, device=device) for _ in range(2))
    fed = list(torch.randint(0, rows, (CALLS, 256), device=device))

    def calls(module: nn.Module) -> float:
        return clock(lambda: deque(map(module, fed), maxlen=0), device) / CALLS

    def added() -> list[float]:
        """To each of the first CALLS, of the next, and to the median call."""
        with recviz.track(model):
            means = [calls(model) - calls(twin) for _ in range(2)]
            each = [[clock(partial(m, ids), device) for m in (model, twin)] for ids in fed]
        tracked, plain = map(median, zip(*each, strict=True))
        return [*means, tracked - plain]

    first, later, usual = np.median([added() for _ in range(5)], axis=0) * 1e6
    print(
        f"nn.Embedding of {rows:,} rows, 256 ids: a call takes {calls(twin) * 1e6:.0f} µs; track "
        f"adds {first:.0f} µs over the first {CALLS:,}, {later:.0f} µs over the next, and "
        f"{usual:.0f} µs to the median call"
    )


def large(device: str) -> None:
    model = Bags(nn.EmbeddingBag(ROWS, DIM, sparse=True, device=device) for _ in range(TABLES))
    optimizer, source, fed = torch.optim.SGD(model.parameters(), 0.05), Zipf(), []
    for _ in range(READ_EVERY):
        ids, lengths = source.batch()
        offsets = (lengths.cumsum(dim=1) - lengths).to(device)
        fed.append([(own.to(device), starts) for own, starts in zip(ids, offsets, strict=True)])

    def work(tracker: Any) -> None:
        for batch in fed:
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        if isinstance(tracker, recviz.ModelDeltaTracker):
            tracker.get_delta()

    trackers = {
        "track": recviz.track,
        **{mode: partial(recviz.ModelDeltaTracker, mode=mode) for mode in ("ID_ONLY", "EMBEDDING")},
    }
    work(None)
    for name, attach in trackers.items():
        plain = clock(partial(work, None), device)
        with attach(model) as tracker:
            tracked = median(clock(partial(work, tracker), device) for _ in range(3))
        print(
            f"26 nn.EmbeddingBags, the reference ids: a step takes {plain / READ_EVERY * 1e3:.1f} "
            f"ms, and {tracked / plain:.2f}x with {name}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--small", action="store_true", help="only the single small table")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(machine(arguments.device))
    for rows in (1000, 100_000):
        small(arguments.device, rows)
    if not arguments.small:
        large(arguments.device)


if __name__ == "__main__":
    main()
