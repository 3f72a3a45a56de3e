"""One rank's part of a job as a run of its own, claiming nothing that needs the other ranks."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import numpy as np

from recviz._errors import Note
from recviz.count._records import DriftCurve, Health, RowValues, Spectrum
from recviz.count._summary import RankState, Summary, TableSummary, TableTotals

_Table = TypeVar("_Table", bound=TableTotals)


def _totals_alone(table: _Table) -> _Table:
    all_rows = bool(table.shards) and table.shards[0].rows == table.rows
    return replace(table, complete=table.complete and all_rows and not table.replicated)


def table_alone(part: TableSummary, ranks: int) -> TableSummary:
    if ranks == 1:
        return part
    table, stats, history = _totals_alone(part), part.row_stats, part.row_history
    stats = stats if stats.lookups.all() else stats[stats.lookups > 0]
    if table.has_all_columns:
        curve, health = (
            replace(each, exact=each.exact & table.complete)  # type: ignore[type-var]
            for each in (table.drift_curve, table.health)
        )
        return replace(table, row_stats=stats, drift_curve=curve, health=health)  # type: ignore[arg-type]
    unknown = np.full(len(stats), -1.0)
    return replace(
        table,
        row_stats=replace(stats, drift=unknown, norm=unknown),
        row_history=replace(history, drift=np.full(len(history), -1.0)),
        row_values=RowValues.empty(),
        drift_curve=DriftCurve.empty(),
        health=Health.empty(),
        spectrum=Spectrum.empty(),
    )


def summary_alone(part: Summary, ranks: int) -> Summary:
    if ranks == 1:
        return part
    (this,) = part.ranks
    text = (
        f"This is rank {this.rank} of {ranks} alone: its own batches, and the shards that it "
        "holds. To see the whole job, pass `log_dir` to track on every rank and open that."
    )
    return replace(
        part.with_notes(Note("ranks", text)),
        totals=tuple(map(_totals_alone, part.totals)),
        tables=tuple(table_alone(table, ranks) for table in part.tables),
        ranks=tuple(this if r == this.rank else RankState(r, 0, "missing") for r in range(ranks)),
    )
