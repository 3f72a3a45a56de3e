"""How soon a job of many ranks is opened and refreshed. Run it on an idle machine.

python benchmarks/logs.py [--ranks 256 1024] [--replicated] [--no-rows] [--keep FOLDER]

One real rank's part is written as each rank's: a row range of every table, or a replica of it. The
dashboard is the real one, and the peer is merging every rank's rows, as opening a small log does.
"""

from __future__ import annotations

import argparse
import io
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch
from common import BATCH, ROWS, TABLES, Zipf, machine
from IPython.core.interactiveshell import InteractiveShell
from scale import Tables, feed

import recviz
from recviz.capture import _budget, _routing, _state
from recviz.count._summary import heat_shift
from recviz.run._record import Record
from recviz.run._store import _logs
from recviz.widgets import _follow

PROGRESS = {"reached": 0, "pace": 1e6, "paused": False, "interval": 3600}


def placed(table: Any, lines: Any, rank: int, ranks: int, replicated: bool) -> tuple[Any, Any]:
    first, rows = (0, table.rows) if replicated else (rank * table.rows, ranks * table.rows)
    heat = np.zeros((len(table.heat), ((rows - 1) >> heat_shift(rows)) + 1), np.int64)
    bands = (np.arange(table.heat.shape[1]) << heat_shift(table.rows)) + first >> heat_shift(rows)
    np.add.at(heat.T, bands, table.heat.T)
    names = "lookup_sample", "reuse_trace", "row_history", "vectors", "lines"
    moved = {name: getattr(table, name) for name in names}
    table = replace(
        table,
        rows=rows,
        replicated=replicated,
        shards=(replace(table.shards[0], rank=rank, first_row=first),),
        heat=heat,
        signs=table.signs if replicated else replace(table.signs, replica_values=()),
        **{name: replace(arrays, row=arrays.row + first) for name, arrays in moved.items()},
    )
    return table, replace(lines, row=lines.row + first)


def as_rank(part: Record, rank: int, ranks: int, replicated: bool) -> Record:
    """A process's own record, as one of a job's ranks would have it."""
    pairs = zip(part.summary.tables, part.lines, strict=True)
    tables, lines = zip(*(placed(*pair, rank, ranks, replicated) for pair in pairs), strict=True)
    summary = replace(
        part.summary,
        totals=tables,
        tables=tables,
        features=tuple(replace(feature, rank=rank) for feature in part.summary.features),
        ranks=(replace(part.summary.ranks[0], rank=rank),),
    )
    return Record(summary, lines)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def simulate(folder: Path, ranks: int, replicated: bool, with_rows: bool) -> list[_logs.PartWriter]:
    rows = ROWS // (10 if replicated else ranks)
    model, source = Tables(TABLES, rows), Zipf(TABLES, rows, BATCH // 32 if replicated else 256)
    with (
        mock.patch.object(_budget, "world", lambda: (0, ranks)),
        mock.patch.object(_state, "world", lambda: (0, ranks)),
        mock.patch.object(_routing, "world", lambda: (0, ranks)),
        recviz.track(model) as tracker,
    ):
        feed(model, tracker, (source.batch() for _ in range(100)))
        part = tracker._recording.part()
    attempt, progress = folder / _logs.new_attempt(folder), {**PROGRESS, "stepped": time.time()}
    writers = [_logs.PartWriter(attempt, rank, ranks) for rank in range(ranks)]
    for rank, writer in enumerate(writers):
        own = as_rank(part, rank, ranks, replicated)
        one = Record(replace(own.summary, tables=own.summary.tables[:1]), own.lines[:1])
        writer.write_rows(own if with_rows else one, progress)
        writer.write_summary(own, progress)
    return writers


def measure(folder: Path, ranks: int, replicated: bool, with_rows: bool) -> None:
    writers = simulate(folder, ranks, replicated, with_rows)
    rows, summaries = (
        sum(path.stat().st_size for path in folder.rglob(names)) / 1e6
        for names in ("*.parquet", "*.bin")
    )
    opening = timed(lambda: recviz.load(folder).tables())
    with redirect_stdout(io.StringIO()), mock.patch.object(_follow, "_SOON", 1e6):
        first = timed(lambda: recviz.show(folder))
        follower, refreshes = _follow._followers[folder], []
        for _ in range(5):
            for writer in writers:
                writer.write_again({**PROGRESS, "stepped": time.time()})
            follower._painted = time.monotonic()
            refreshes.append(timed(follower.look))
        assert not follower.outputs.widget.message, follower.outputs.widget.message
        follower.stop()
    print(
        f"{ranks:,} ranks, {TABLES} {'replicated' if replicated else 'row-wise'} tables, "
        f"{summaries:.0f} MB of summaries: tables() {opening:.2f} s, the first frame "
        f"{first:.2f} s, a refresh {median(refreshes):.2f} s"
    )
    if with_rows:
        run = recviz.load(folder)
        one_table = timed(lambda: run.rows(run.tables()["table"][0]))
        peer = timed(run._record.whole)
        print(
            f"  {rows:.0f} MB of rows: one table's take {one_table:.1f} s and all {peer:.1f} s, "
            f"{peer / opening:.0f}× as long as tables()"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--replicated", action="store_true", help="data-parallel tables")
    parser.add_argument("--no-rows", action="store_true", help="skip the peer, which is slow")
    parser.add_argument("--keep", type=Path, help="leave the logs in this folder")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    InteractiveShell.instance().kernel = object()
    print(machine())
    for ranks in arguments.ranks:
        with tempfile.TemporaryDirectory() as folder:
            place = Path(arguments.keep or folder, str(ranks)).absolute()
            measure(place, ranks, arguments.replicated, not arguments.no_rows)


if __name__ == "__main__":
    main()
