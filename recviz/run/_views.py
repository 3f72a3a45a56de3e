"""Bounded views of one table, which the figures and the dashboard draw."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

import numpy as np
import polars as pl

from recviz.run._record import FOLLOWED, TableRecord, find_row

_RANK_BANDS = 40
_HOT_SHARE = 0.01


@dataclass(frozen=True)
class Grid:
    """`lookups[i, j]`: lookups of the rows in band i during the steps in column j.

    Band i is rows [row_edges[i], row_edges[i + 1]); in popularity order these are ranks, from 0
    for the hottest row. Column j is steps [step_edges[j], step_edges[j + 1]). Either may be empty.
    """

    lookups: np.ndarray
    row_edges: np.ndarray
    step_edges: np.ndarray
    exact: bool


def _edges(end: int, width: int) -> np.ndarray:
    return np.append(np.arange(0, end, width, dtype=np.int64), end)


def grid_by_row(table: TableRecord, steps: int) -> Grid:
    step_edges = _edges(steps, table.heat_steps)
    return Grid(table.heat.T, _edges(table.rows, table.heat_rows), step_edges, table.whole)


def grid_by_popularity(table: TableRecord, steps: int) -> Grid:
    """Bands of ranks that widen geometrically. Rows with equal counts share a band."""
    step_edges = _edges(steps, table.heat_steps)
    columns = len(step_edges) - 1
    exact = is_exact(table) and table.trail.weight == 1
    ranks = np.cumsum(table.tally_rows)
    if not len(ranks):
        return Grid(np.zeros((0, columns)), np.zeros(1, np.int64), step_edges, exact)
    wanted = np.geomspace(1, ranks[-1], _RANK_BANDS).round()
    last = np.unique(np.searchsorted(ranks, wanted))
    trail = table.trail
    kept = trail.total > 0
    band = np.searchsorted(-table.tally_lookups[last], -trail.total[kept])
    cell = band * columns + trail.step[kept] // table.heat_steps
    lookups = np.bincount(cell, minlength=len(last) * columns).reshape(len(last), columns)
    row_edges = np.append(0, ranks[last] / table.row_sample).astype(np.int64)
    return Grid(lookups * (trail.weight / table.row_sample), row_edges, step_edges, exact)


def is_exact(table: TableRecord) -> bool:
    return table.whole and table.row_sample == 1


def touched(table: TableRecord) -> int:
    return min(table.rows, round(int(table.tally_rows.sum()) / table.row_sample))


def skew(table: TableRecord) -> float | None:
    """The share of lookups that the hottest 1% of touched rows take (at least one row)."""
    if not len(table.tally_rows):
        return None
    hot = ceil(int(table.tally_rows.sum()) * _HOT_SHARE)
    taken = np.diff(np.cumsum(table.tally_rows).clip(max=hot), prepend=0)
    return float(taken @ table.tally_lookups / (table.tally_rows @ table.tally_lookups))


def row_frame(table: TableRecord, chosen: np.ndarray | slice = slice(None)) -> pl.DataFrame:
    """The `chosen` entries of the table's lines, with the columns of `Run.rows`."""
    lines = table.lines
    names = ("row", "count", "eval_count", "first_step", "last_step")
    frame = pl.DataFrame({name: getattr(lines, name)[chosen].astype(np.int64) for name in names})
    drift = pl.lit(pl.Series(lines.drift[chosen], dtype=pl.Float64))
    labels = table.labels and pl.Series(table.labels.of(lines.row[chosen]), dtype=pl.String)
    return frame.with_columns(
        drift=pl.when(pl.lit(pl.Series(lines.measured[chosen]))).then(drift),
        label=pl.lit(labels, dtype=pl.String),
    )


def least(values: np.ndarray, most: int | None) -> np.ndarray:
    """The first `most` of a stable argsort, without sorting the rest. There must be no NaN."""
    if most is None or not 0 < most < len(values):
        return np.argsort(values, kind="stable")[:most]
    near = np.flatnonzero(values <= np.partition(values, most - 1)[most - 1])
    return near[np.argsort(values[near], kind="stable")[:most]]


def hottest(table: TableRecord, most: int) -> pl.DataFrame:
    """Up to `most` rows by falling lookups. A live frame holds the first 50."""
    return row_frame(table, least(-table.lines.lookups, most))


def most_moved(table: TableRecord, most: int) -> pl.DataFrame:
    """Up to `most` rows by falling drift, non-finite first. A live frame holds the first 50.

    They come from a sample unless the table's last drift point is exact.
    """
    measured = np.flatnonzero(table.lines.measured)
    drift = np.nan_to_num(table.lines.drift[measured], nan=np.inf)
    return row_frame(table, measured[least(-drift, most)])


def typical(table: TableRecord, most: int) -> pl.DataFrame:
    """A uniform sample of up to `most` rows with a drift. A live frame holds up to 1,000."""
    pool = np.flatnonzero(table.lines.typical & table.lines.measured)
    # Choosing by a hash of the row keeps the same points on screen from frame to frame.
    order = table.lines.row[pool].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return row_frame(table, np.sort(pool[least(order, most)]))


def history(table: TableRecord, steps: int, row: int | str | None = None) -> pl.DataFrame:
    """The followed rows, or one of them, at each mark and at the end of the run."""
    probes = table.probes
    chosen = (probes.kind == FOLLOWED) & (probes.step < steps - 1)
    rows = np.unique(probes.row[probes.kind == FOLLOWED])
    if row is not None:
        rows = np.array([find_row(row, table.name, table.rows, table.labels)])
        chosen &= probes.row == rows[0]
    marked = pl.DataFrame(
        {
            name: getattr(probes, name)[chosen]
            for name in ("row", "step", "lookups", "drift", "measured")
        }
    )
    marked = marked.select(
        "row", pl.col("step").cast(pl.Int64), "lookups", drift=pl.when("measured").then("drift")
    )
    now = row_frame(table, np.flatnonzero(np.isin(table.lines.row, rows))).select(
        "row",
        step=pl.lit(steps - 1, pl.Int64),
        lookups=pl.col("count") + pl.col("eval_count"),
        drift="drift",
    )
    return pl.concat([marked, now]).sort("row", "step")
