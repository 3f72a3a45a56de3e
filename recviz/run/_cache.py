"""What an LRU cache of any size would hit, from one table's trace."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from recviz.count._hashing import in_trace
from recviz.count._reuse import previous_of, reuse_distances
from recviz.count._summary import TableSummary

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
    when, rows, halvings = trace.step, trace.row, trace.halvings
    while most is not None and len(rows) > most:
        halvings += 1
        kept = in_trace(rows, halvings)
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
    scale = table.touched / int((previous < 0).sum()) if halvings else 1.0
    hits = np.bincount(others, minlength=1).cumsum() * scale
    sizes = np.append(0, (np.arange(len(hits)) + 0.5) * scale + 0.5)
    hits, total, first_step = np.append(0, hits), counted.sum() * scale, trace.first_step
    if len(trace.reuse_distance):
        reused = trace.reuse_distance >= 0
        needed, earlier = trace.reuse_distance[reused] + 1, trace.reuse_lookups[reused].cumsum()
        finer = np.union1d(sizes, needed)
        earlier = np.append(0, earlier)[np.searchsorted(needed, finer, side="right")]
        sizes, hits = finer, np.interp(finer, sizes, hits) + earlier
        total, first_step = total + trace.reuse_lookups.sum(), 0
    exact = not halvings and not trace.first_step and table.complete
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
