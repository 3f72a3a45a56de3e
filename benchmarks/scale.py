"""How `track` scales with tables, ids, steps and rows. Run it on an idle machine.

python benchmarks/scale.py [attach] [threads] [work] [steps] [billion]

The tables here share their weights' memory and only their hooks are run, so only recviz's own work
is left.
"""

from __future__ import annotations

import gc
import os
import sys
import time
from collections.abc import Callable, Iterable
from statistics import median
from typing import Any
from unittest import mock

import torch
from common import BATCH, DIM, ROWS, TABLES, Meter, Zipf, bytes_held, machine
from torch import nn

import recviz
from recviz.count import _counter


class Tables(nn.ModuleList):
    def __init__(self, tables: int, rows: int, dim: int = DIM) -> None:
        weight = torch.ones(rows if rows <= ROWS else 1, dim).expand(rows, dim)
        super().__init__(nn.EmbeddingBag.from_pretrained(weight, mode="sum") for _ in range(tables))

    def forward(self, ids: list[torch.Tensor], lengths: torch.Tensor) -> None:
        for table, table_ids, offsets in zip(
            self, ids, lengths.cumsum(dim=1) - lengths, strict=True
        ):
            for hook in table._forward_pre_hooks.values():
                hook(table, (table_ids, offsets), {})


def feed(model: nn.Module, tracker: recviz.Tracker, batches: Iterable[Any]) -> tuple[float, int]:
    """recviz's CPU seconds, and the number of ids."""
    meter, ids = Meter(), 0
    with meter.on_recviz():
        for batch in batches:
            model(*batch)
            ids += sum(map(len, batch[0]))
        tracker._live.totals()  # Counts whatever still waits.
    return meter.take(), ids


def held(tracker: recviz.Tracker) -> str:
    exact = tracker.snapshot().tables()["exact"].all()
    return f"holds {bytes_held(tracker) / 1e6:,.1f} MB, counts {'exact' if exact else 'sampled'}"


def work() -> None:
    first = 0.0
    for name, tables, batch, steps in (
        ("reference", TABLES, BATCH, 50),
        ("10x ids", TABLES, 10 * BATCH, 50),
        ("10x tables", 10 * TABLES, BATCH, 50),
        ("10x steps", TABLES, BATCH, 500),
    ):
        model, source = Tables(tables, ROWS), Zipf(tables, ROWS, batch)
        with recviz.track(model) as tracker:
            seconds, ids = feed(model, tracker, (source.batch() for _ in range(steps)))
            first = first or seconds
            print(
                f"{name}: {seconds / ids * 1e9:.1f} ns an id, {seconds / first:.1f}x the time; "
                f"{held(tracker)}"
            )


def steps() -> None:
    model, ones = Tables(1, 10_000), torch.ones(1, 256, dtype=torch.int64)
    with recviz.track(model) as tracker:
        done = 0
        for count in (1000, 9000, 90_000):
            seconds, _ = feed(
                model, tracker, (([torch.randint(0, 10_000, (256,))], ones) for _ in range(count))
            )
            done += count
            print(f"to step {done:,}: {seconds / count * 1e6:.0f} µs a step; {held(tracker)}")


def billion() -> None:
    model, ones = Tables(1, 10**9, dim=16), torch.ones(1, 100_000, dtype=torch.int64)
    rows = torch.randint(0, 10**9, (5_020_000,)).unique()[torch.randperm(5_000_000)]
    with recviz.track(model) as tracker:
        seconds, ids = feed(
            model, tracker, (([part], ones) for _ in range(2) for part in rows.split(100_000))
        )
        run = tracker.snapshot()
        right = run.rows("0").filter(count=2).drop_nulls("drift").height
        print(
            f"10^9 rows of 16: {right:,} of 5,000,000 touched rows have the right count and a "
            f"drift; {seconds / ids * 1e9:.0f} ns an id; {held(tracker)}"
        )


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def attach() -> None:
    def seconds(tables: int) -> float:
        model, trackers = nn.ModuleList(nn.Embedding(100, 8) for _ in range(tables)), []
        gc.collect()
        taken = timed(lambda: trackers.append(recviz.track(model)))
        trackers[0].detach()
        return taken

    turns = [(seconds(300), seconds(3000)) for _ in range(5)]
    few, many = map(median, zip(*turns, strict=True))
    print(f"attaching to 300 tables: {few:.2f} s; to 3,000: {many:.2f} s, {many / few:.1f}x")


def threads() -> None:
    """Batches of a GPU's size, with 4 million ids, once most of their rows have been seen."""
    source = Zipf(TABLES, 1_000_000, 16 * BATCH)
    batches = [source.batch() for _ in range(8)]
    for cores in sorted({1, len(os.sched_getaffinity(0))}):
        model, seconds = Tables(TABLES, 1_000_000, dim=1), []
        with (
            mock.patch.object(_counter, "spare_cores", lambda cores=cores: cores),
            recviz.track(model) as tracker,
        ):
            owner = tracker._capture.owner
            owner.limit = 1 << 30  # As a GPU's calls would raise it.
            owner._thread.stop()  # Whoever asks then does the counting.
            for batch in batches * 5:
                model(*batch)
                seconds.append(timed(tracker._live.totals))
        rate = sum(map(len, batches[0][0])) / median(seconds[len(batches) :]) / 1e6
        print(f"counting, on {cores} thread(s): {rate:.0f} million ids a second")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(machine())
    parts = {part.__name__: part for part in (attach, threads, work, steps, billion)}
    for name in sys.argv[1:] or parts:
        parts[name]()
