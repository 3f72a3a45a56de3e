"""One rank's part of a job as a run of its own, claiming nothing that needs the other ranks."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import numpy as np

from recviz.count._health import Health
from recviz.count._summary import RankState, RowLines, Summary, TableSummary, TableTotals, Vectors
from recviz.run._record import Record

_Table = TypeVar("_Table", bound=TableTotals)


def _has_all_columns(table: TableTotals) -> bool:
    """A distance over some of the columns is not the row's drift."""
    return sum(shard.columns for shard in table.shards) == table.dim


def _without_drift(lines: RowLines) -> RowLines:
    nowhere = np.zeros_like(lines.measured)
    return replace(lines, measured=nowhere, typical=nowhere, norm=np.full(len(lines), -1.0))


def _totals_alone(table: _Table) -> _Table:
    all_rows = bool(table.shards) and table.shards[0].rows == table.rows
    return replace(table, complete=table.complete and all_rows and not table.replicated)


def _summary_alone(table: TableSummary) -> TableSummary:
    table, history = _totals_alone(table), table.row_history
    if _has_all_columns(table):
        points = (replace(point, exact=point.exact and table.complete) for point in table.drift)
        health = table.health if table.complete else table.health.as_estimates()
        return replace(table, drift=tuple(points), health=health)
    return replace(
        table,
        drift=(),
        health=Health.none(),
        lines=_without_drift(table.lines),
        row_history=replace(history, measured=np.zeros_like(history.measured)),
        vectors=Vectors.none(table.dim),
    )


def table_alone(table: TableSummary, lines: RowLines, ranks: int) -> tuple[TableSummary, RowLines]:
    if ranks == 1:
        return table, lines
    lines = lines if lines.lookups.all() else lines[lines.lookups > 0]
    return _summary_alone(table), lines if _has_all_columns(table) else _without_drift(lines)


def summary_alone(part: Summary, ranks: int) -> Summary:
    if ranks == 1:
        return part
    (own,) = part.ranks
    note = (
        f"This is rank {own.rank} of {ranks} alone: its own batches, and the shards that it holds. "
        "To see the whole job, pass `log_dir` to track on every rank and open that."
    )
    return replace(
        part,
        totals=tuple(map(_totals_alone, part.totals)),
        tables=tuple(map(_summary_alone, part.tables)),
        ranks=tuple(own if r == own.rank else RankState(r, 0, "missing") for r in range(ranks)),
        notes=(*part.notes, note),
    )


def lines_alone(part: Record, ranks: int) -> tuple[RowLines, ...]:
    pairs = zip(part.summary.tables, part.lines, strict=True)
    return tuple(table_alone(*pair, ranks)[1] for pair in pairs)
