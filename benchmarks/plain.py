"""What tracking adds to one small call, by the clock. Needs only torch and numpy.

python benchmarks/plain.py [--device cuda]
"""

from __future__ import annotations

import argparse
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch
from common import DIM, machine
from torch import nn

import recviz

CALLS = 10_000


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


def logging(device: str, tables: int = 26) -> None:
    model = nn.ModuleList(nn.Embedding(100_000, DIM, device=device) for _ in range(tables))
    seconds: dict[str, list[float]] = {"counting": [], "alone": []}
    with recviz.track(model) as tracker:
        for ids in torch.randint(0, 100_000, (500, 2048), device=device):
            deque((table(ids) for table in model), maxlen=0)
            tracker.step()
            for times in seconds.values():
                times.append(clock(tracker.metrics, device))
    counting, alone = (median(times) * 1e3 for times in seconds.values())
    print(
        f"metrics() of {tables} tables: {alone:.1f} ms, and {counting:.1f} ms with the counting of "
        "the step's 2,048 ids each"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(machine(arguments.device))
    for rows in (1000, 100_000):
        small(arguments.device, rows)
    logging(arguments.device)


if __name__ == "__main__":
    main()
