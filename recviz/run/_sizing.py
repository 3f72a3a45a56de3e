"""How many rows a table's traffic needs, and how many more are to come."""

from __future__ import annotations

import numpy as np
import polars as pl

from recviz.count._estimates import weights_of
from recviz.count._summary import RowLines, TableSummary
from recviz.run._record import Record
from recviz.run._views import lookups_by_group

_COLUMNS = {
    "table": pl.String,
    **dict.fromkeys(("rows", "touched", "rows_90", "rows_99", "expected_touched"), pl.Int64),
    "recent_share": pl.Float64,
    "exact": pl.Boolean,
}
_POINTS = 128
# New rows are taken to dwindle at least this fast, from a quarter of the run to the next.
_SLOWEST_DECAY, _LEAST_STEPS = 0.75, 8


def _rows_with(table: TableSummary, lookups: int) -> int:
    return int(table.popularity.rows[table.popularity.least == lookups].sum())


def expected_touched(table: TableSummary) -> int:
    """Many rows seen once and few twice mean that more are coming (Chao's lower bound)."""
    scale = 1 << table.halvings
    once, twice = (_rows_with(table, lookups) / scale for lookups in (1, 2))
    return _within(table, table.touched + once * max(once - 1, 0) / (2 * (twice + 1)) * scale)


def _within(table: TableSummary, rows: float) -> int:
    # A profile has a row for each id, however many there will be.
    return round(rows if table.traits.is_numbered else min(rows, table.rows))


def served(table: TableSummary) -> tuple[np.ndarray, np.ndarray]:
    """Numbers of the hottest rows from 0, and their lookups. Between them it is a straight line."""
    rows, lookups = table.popularity.rows, lookups_by_group(table)
    return np.append(0, rows.cumsum()), np.append(0, lookups.cumsum())


def rows_for(table: TableSummary, percent: int) -> int:
    rows, lookups = served(table)
    return int(np.ceil(np.interp(lookups[-1] * percent / 100, lookups, rows) - 1e-6))


def growth(table: TableSummary, lines: RowLines) -> tuple[np.ndarray, np.ndarray]:
    """Some numbers of steps from 0, and the rows that had been touched after so many."""
    steps = np.unique(np.linspace(0, table.steps, _POINTS + 1).round().astype(np.int64))
    weights = weights_of(table, lines, table.popularity.heavy)
    first = np.searchsorted(steps, lines.first_step, side="right")
    return steps, np.bincount(first, weights, len(steps))[: len(steps)].cumsum().astype(np.int64)


def _outlook(table: TableSummary, lines: RowLines) -> tuple[int, float | None]:
    """The rows to expect, and the share of the touched ones that came in the last quarter.

    Where an example repeats its ids, as histories do, no row is seen just once. So the rate at
    which new rows came is carried on too.
    """
    if table.steps < _LEAST_STEPS or not table.touched:
        return expected_touched(table), None
    half, most, every = np.interp(np.array([0.5, 0.75, 1]) * table.steps, *growth(table, lines))
    decay = min((every - most) / max(most - half, 1), _SLOWEST_DECAY)
    by_rate = _within(table, table.touched + (every - most) * decay / (1 - decay))
    return max(expected_touched(table), by_rate), (every - most) / max(every, 1)


def sizing_frame(record: Record) -> pl.DataFrame:
    lines = [
        (
            *(t.name, t.rows, t.touched, rows_for(t, 90), rows_for(t, 99), *_outlook(t, rows)),
            t.is_exact and not t.traits.read_directly,
        )
        for t, rows in zip(record.summary.tables, record.lines, strict=True)
    ]
    return pl.DataFrame(lines, schema=_COLUMNS, orient="row")
