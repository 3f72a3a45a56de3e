"""How many rows a table's traffic needs, and what an LRU cache of any size would hit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from recviz.analysis._views import lookups_by_group
from recviz.count._estimates import weights_of
from recviz.count._reuse import previous_of, reuse_distances
from recviz.count._samplers import in_even_sample
from recviz.count._summary import Summary, TableSummary

_COLUMNS = {
    "table": pl.String,
    **dict.fromkeys(("rows", "touched", "rows_90", "rows_99", "expected_touched"), pl.Int64),
    "recent_share": pl.Float64,
    "exact": pl.Boolean,
}
_POINTS = 128
# New rows are taken to dwindle at least this fast, from a quarter of the run to the next.
_SLOWEST_DECAY, _LEAST_STEPS = 0.75, 8


def rows_with(table: TableSummary, lookups: int) -> int:
    return int(table.popularity.rows[table.popularity.least == lookups].sum())


def expected_touched(table: TableSummary) -> int:
    """Many rows seen once and few twice mean that more are coming (Chao's lower bound)."""
    scale = 1 << table.sample_level
    once, twice = (rows_with(table, lookups) / scale for lookups in (1, 2))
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


def growth(table: TableSummary) -> tuple[np.ndarray, np.ndarray]:
    """Some numbers of steps from 0, and the rows that had been touched after so many."""
    steps = np.unique(np.linspace(0, table.steps, _POINTS + 1).round().astype(np.int64))
    weights = weights_of(table, table.row_stats, table.popularity.heavy)
    first = np.searchsorted(steps, table.row_stats.first_step, side="right")
    return steps, np.bincount(first, weights, len(steps))[: len(steps)].cumsum().astype(np.int64)


def _outlook(table: TableSummary) -> tuple[int, float | None]:
    """The rows to expect, and the share of the touched ones that came in the last quarter.

    Where an example repeats its ids, as histories do, no row is seen just once. So the rate at
    which new rows came is carried on too.
    """
    if table.steps < _LEAST_STEPS or not table.touched:
        return expected_touched(table), None
    half, most, every = np.interp(np.array([0.5, 0.75, 1]) * table.steps, *growth(table))
    decay = min((every - most) / max(most - half, 1), _SLOWEST_DECAY)
    by_rate = _within(table, table.touched + (every - most) * decay / (1 - decay))
    return max(expected_touched(table), by_rate), (every - most) / max(every, 1)


def sizing_frame(summary: Summary) -> pl.DataFrame:
    records = [
        (
            *(t.name, t.rows, t.touched, rows_for(t, 90), rows_for(t, 99), *_outlook(t)),
            t.is_exact and not t.traits.read_directly,
        )
        for t in summary.tables
    ]
    return pl.DataFrame(records, schema=_COLUMNS, orient="row")


_MOST_SIZES = 1 << 17


@dataclass(frozen=True)
class Curve:
    """The hit rate at each of the rising cache `sizes`, and linearly between them."""

    sizes: np.ndarray
    hit_rates: np.ndarray
    exact: bool
    # The curve is over the steps from this one on.
    first_step: int
    # Distinct rows in a step, on average.
    rows_per_step: float

    def at(self, sizes: np.ndarray) -> np.ndarray:
        return np.asarray(np.interp(sizes, self.sizes, self.hit_rates))


def curve(table: TableSummary, most: int | None = None) -> Curve | None:
    """None if no lookup was traced. `most` bounds the entries used, and so the time taken."""
    trace = table.reuse_trace
    when, rows, level = trace.step, trace.row, trace.level
    while most is not None and len(rows) > most:
        level += 1
        kept = in_even_sample(rows, level)
        when, rows = when[kept], rows[kept]
    previous = previous_of(rows)
    repeated = (previous >= 0) & (when[previous] == when)
    if repeated.any():
        when, previous = when[~repeated], previous_of(rows[~repeated])
    counted = when >= trace.first_step
    if not counted.any():
        return None
    others = reuse_distances(previous, np.flatnonzero(counted & (previous >= 0)))
    # Each traced row stands for `scale` rows, and lies anywhere among them.
    scale = table.touched / int((previous < 0).sum()) if level else 1.0
    hits = np.bincount(others, minlength=1).cumsum() * scale
    sizes = np.append(0, (np.arange(len(hits)) + 0.5) * scale + 0.5)
    hits, total, first_step = np.append(0, hits), counted.sum() * scale, trace.first_step
    if len(forgotten := table.earlier_reuse):
        reused = forgotten.distance >= 0
        needed, earlier = forgotten.distance[reused] + 1, forgotten.lookups[reused].cumsum()
        finer = np.union1d(sizes, needed)
        earlier = np.append(0, earlier)[np.searchsorted(needed, finer, side="right")]
        sizes, hits = finer, np.interp(finer, sizes, hits) + earlier
        total, first_step = total + forgotten.lookups.sum(), 0
    exact = not level and not trace.first_step and table.complete
    return Curve(sizes, hits / total, exact, first_step, float(total) / (table.steps - first_step))


def curve_frame(table: TableSummary) -> pl.DataFrame:
    schema = {
        "cache_rows": pl.Int64,
        "hit_rate": pl.Float64,
        "exact": pl.Boolean,
        "first_step": pl.Int64,
    }
    found = curve(table)
    if found is None:
        return pl.DataFrame(schema=schema)
    # Past the touched rows the curve is flat, so a large table needs only its last size.
    reach = table.rows if table.rows <= _MOST_SIZES else table.touched
    sizes = np.linspace(1, reach, min(reach, _MOST_SIZES)).round().astype(np.int64)
    sizes = np.union1d(sizes, [table.rows])
    frame = pl.DataFrame({"cache_rows": sizes, "hit_rate": found.at(sizes)})
    return frame.with_columns(exact=found.exact, first_step=found.first_step).cast(
        pl.Schema(schema)
    )
