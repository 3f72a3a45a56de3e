"""`compress`: its time and memory, and its lookups against the float table's."""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import machine
from torch import nn

import recviz
from recviz.deploy import compress

DIM, SHARE = 32, 1 / 30


def best_seconds(module: Callable[..., Any], batches: list[tuple[Any, ...]]) -> float:
    """Of a call: the best of five rounds, each over batches that were not the last ones."""
    rounds = []
    for _ in range(5):
        start = time.perf_counter()
        for batch in batches:
            module(*batch)
        rounds.append((time.perf_counter() - start) / len(batches))
    return min(rounds)


def measure(rows: int) -> None:
    random = np.random.default_rng(0)
    odds, order = (np.arange(1, rows + 1) ** -1.05).cumsum(), random.permutation(rows)

    def draw(*shape: int) -> torch.Tensor:
        return torch.from_numpy(order[np.searchsorted(odds / odds[-1], random.random(shape))])

    table = nn.Embedding(rows, DIM)
    table.weight.data *= torch.arange(1, DIM + 1) ** -0.5
    model = nn.ModuleDict({"single": table, "bags": nn.EmbeddingBag(1, DIM)})
    model["bags"].weight, model["bags"].num_embeddings = table.weight, rows
    with recviz.track(model, memory="4GB") as tracker, torch.no_grad():
        for _ in range(50):
            table(draw(rows // 10))
    run, ids = tracker.snapshot(), draw(20_000)
    wanted = table(ids).detach()
    del tracker
    with open("/proc/self/clear_refs", "w") as peaks:
        peaks.write("5")
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    small = compress(model, run, lambda m: (m["single"](ids) - wanted).square().sum(1) + 1, SHARE)
    seconds = time.perf_counter() - start
    more = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(
        f"{rows:,} rows, {small.bytes_before / 1e6:,.0f} MB to {small.bytes / 1e6:.1f} MB: "
        f"{seconds:.1f} s, and {more / 1e3:,.0f} MB more at its peak"
    )
    cases = [("single", (256,)), ("single", (65_536,)), ("bags", (4096, 16))]
    with torch.no_grad():
        for name, shape in cases:
            batches = [(draw(*shape),) for _ in range(20)]
            modules = (
                model[name],
                small.model[name],
                torch.compile(small.model[name], dynamic=False),
            )
            base, *others = (best_seconds(module, batches) for module in modules)
            eager, compiled = (f"{each / base:.1f}x" for each in others)
            print(
                f"  {name} {shape}: float {1e6 * base:,.0f} µs, eager {eager}, compiled {compiled}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int)
    if rows := parser.parse_args().rows:
        return measure(rows)
    print(machine(), flush=True)
    for rows in (10**6, 10**7):
        subprocess.run([sys.executable, __file__, "--rows", str(rows)], check=True)


if __name__ == "__main__":
    main()
