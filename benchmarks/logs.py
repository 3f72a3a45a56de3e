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
from unittest import mock

import torch
from common import BATCH, ROWS, TABLES, Zipf, machine
from IPython.core.interactiveshell import InteractiveShell
from scale import Tables, feed

import recviz
from recviz.count._records import Heat
from recviz.count._summary import Summary, TableSummary
from recviz.store import _logs
from recviz.tracker import _tracker
from recviz.view import _dashboard, _sources

PROGRESS = {"reached": 0, "pace": 1e6, "paused": False, "interval": 3600}


def placed(table: TableSummary, rank: int, ranks: int, replicated: bool) -> TableSummary:
    first, rows = (0, table.rows) if replicated else (rank * table.rows, ranks * table.rows)
    names = "heat", "lookup_sample", "reuse_trace", "row_history", "row_values", "row_stats"
    groups = {name: getattr(table, name) for name in names}
    moved = {name: replace(records, row=records.row + first) for name, records in groups.items()}
    moved["heat"] = Heat.of_grid(moved["heat"].grid(table.steps, rows), table.steps, rows)
    checks = table.weight_checks
    return replace(
        table,
        rows=rows,
        replicated=replicated,
        shards=(replace(table.shards[0], rank=rank, first_row=first),),
        weight_checks=checks if replicated else replace(checks, replica_values=()),
        **moved,
    )


def as_rank(part: Summary, rank: int, ranks: int, replicated: bool) -> Summary:
    """One process's part, as one of a job's ranks would have it."""
    return replace(
        part.with_tables(placed(table, rank, ranks, replicated) for table in part.tables),
        features=tuple(replace(feature, rank=rank) for feature in part.features),
        ranks=(replace(part.ranks[0], rank=rank),),
    )


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def simulate(folder: Path, ranks: int, replicated: bool, with_rows: bool) -> list[_logs.PartWriter]:
    rows = ROWS // (10 if replicated else ranks)
    model, source = Tables(TABLES, rows), Zipf(TABLES, rows, BATCH // 32 if replicated else 256)
    with mock.patch.object(_tracker, "world", lambda: (0, ranks)), recviz.track(model) as tracker:
        feed(model, tracker, (source.batch() for _ in range(100)))
        part = tracker._live.part()
    attempt, progress = folder / _logs.new_attempt(folder), {**PROGRESS, "stepped": time.time()}
    writers = [_logs.PartWriter(attempt, rank, ranks) for rank in range(ranks)]
    for rank, writer in enumerate(writers):
        placed_part = as_rank(part, rank, ranks, replicated)
        one = placed_part.with_tables(placed_part.tables[:1])
        writer.write_rows(placed_part if with_rows else one, progress)
        writer.write_summary(placed_part, progress)
    return writers


def measure(folder: Path, ranks: int, replicated: bool, with_rows: bool) -> None:
    writers = simulate(folder, ranks, replicated, with_rows)
    rows, summaries = (
        sum(path.stat().st_size for path in folder.rglob(names)) / 1e6
        for names in ("*.parquet", "*.bin")
    )
    opening = timed(lambda: recviz.load(folder).tables())
    with redirect_stdout(io.StringIO()), mock.patch.object(_sources, "_SOON", 1e6):
        first = timed(lambda: recviz.show(folder))
        following, refreshes = _dashboard.followed[folder], []
        for _ in range(5):
            for writer in writers:
                writer.write_again({**PROGRESS, "stepped": time.time()})
            following.source._whole_at = time.monotonic()
            refreshes.append(timed(following.refresh))
        assert not following.widget.message, following.widget.message
        following.stop()
    print(
        f"{ranks:,} ranks, {TABLES} {'replicated' if replicated else 'row-wise'} tables, "
        f"{summaries:.0f} MB of summaries: tables() {opening:.2f} s, the first frame "
        f"{first:.2f} s, a refresh {median(refreshes):.2f} s"
    )
    if with_rows:
        run = recviz.load(folder)
        one_table = timed(lambda: run.rows(run.tables()["table"][0]))
        peer = timed(run._stored.whole)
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
