"""`profile` against polars' own counts, and `diff` against reading both files.

python benchmarks/offline.py [profile] [diff] [--lines 50000000] [--folder DIR]

Each measurement has a process of its own, for its peak memory. Checkpoints are read from the disk,
as those larger than memory must be, and then from the page cache.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

import recviz

_FILE_LINES, _ROWS, _DIM = 10_000_000, 8_000_000, 64
LOGS = {"integers": ["user", "item", "store"], "64-bit": ["wide"], "text": ["name"]}


def _import(name: str = "profile") -> object:
    return getattr(recviz, name)


def _timed(
    first: Callable[[], object], work: Callable[..., object], *args: Any
) -> tuple[float, float]:
    first()
    start = time.perf_counter()
    work(*args)
    seconds = time.perf_counter() - start
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return seconds, int(peak) / 1e3


def measured(
    work: Callable[..., object], *args: Any, first: Callable[[], object] = _import
) -> tuple[float, float]:
    """Seconds, and peak megabytes. What comes `first` is not timed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, first, work, *args).result()


def _write_log(folder: Path, lines: int) -> None:
    """Zipf 1.05 ids among 2 million users, 500,000 items and 1,000 stores."""
    random, columns = np.random.default_rng(0), {}
    for name, size in {"user": 2_000_000, "item": 500_000, "store": 1000}.items():
        odds = (np.arange(1, size + 1) ** -1.05).cumsum()
        ranks = np.searchsorted(odds / odds[-1], random.random(2 * _FILE_LINES))
        columns[name] = random.permutation(size)[ranks]
    for at in range(lines // _FILE_LINES):
        start = random.integers(_FILE_LINES)
        frame = pl.DataFrame(
            {name: column[start:][:_FILE_LINES] for name, column in columns.items()}
        )
        frame = frame.with_columns(wide=pl.col("item").hash(), name=pl.format("sku-{}", "item"))
        frame.write_parquet(folder / f"{at:03}.parquet")


def _profile(folder: Path, features: list[str]) -> None:
    recviz.profile(folder, features, progress=False)


def _count(folder: Path, features: list[str]) -> None:
    for name in features:
        pl.scan_parquet(folder / "*.parquet").group_by(name).len().collect(engine="streaming")


def _write_checkpoints(folder: Path, share: float) -> None:
    import torch
    from safetensors.torch import save_file

    weights = torch.randn(_ROWS, _DIM)
    save_file({"item.weight": weights}, folder / "before")
    weights += (torch.rand(_ROWS, 1) < share) * 0.1
    save_file({"item.weight": weights}, folder / "after")


def _diff(folder: Path) -> None:
    recviz.diff(folder / "before", folder / "after", progress=False)


def _read(folder: Path) -> None:
    """The least that reading can cost: into one buffer, with nothing done to it."""
    buffer = bytearray(1 << 22)
    for name in ("before", "after"):
        with (folder / name).open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _load(folder: Path) -> None:
    for name in ("before", "after"):
        (folder / name).read_bytes()


def _put_in(where: str, folder: Path) -> None:
    _import("diff")
    _read(folder)
    for path in folder.iterdir() if where == "disk" else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(name: str, ours: tuple[float, float], **peers: tuple[float, float]) -> None:
    against = "; ".join(
        f"{ours[0] / seconds:.1f}× {peer} ({seconds:.1f} s, {peak:,.0f} MB)"
        for peer, (seconds, peak) in peers.items()
    )
    print(f"{name}: {ours[0]:.1f} s, {ours[1]:,.0f} MB; {against}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["profile", "diff"])
    parser.add_argument("--lines", type=int, nargs="+", default=[50_000_000, 500_000_000])
    parser.add_argument("--folder", help="for the files, which take up to 10 GB")
    arguments = parser.parse_args()
    for lines in arguments.lines if "profile" in arguments.jobs else ():
        with TemporaryDirectory(dir=arguments.folder) as name:
            measured(_write_log, folder := Path(name), lines)
            for kind, features in LOGS.items():
                ours, peer = (measured(work, folder, features) for work in (_profile, _count))
                report(f"profile, {lines:,} lines of {kind}", ours, polars=peer)
    for share in (0.1, 1.0) if "diff" in arguments.jobs else ():
        with TemporaryDirectory(dir=arguments.folder) as name:
            measured(_write_checkpoints, folder := Path(name), share)
            for where in ("disk", "cache"):
                ours, *peers = (
                    measured(work, folder, first=partial(_put_in, where, folder))
                    for work in (_diff, _read, _load)
                )
                title = f"diff from the {where}, {share:.0%} of the rows changed"
                report(title, ours, streaming=peers[0], loading=peers[1])


if __name__ == "__main__":
    main()
