"""Figures about all of a table's rows, from its heavy rows and a uniform sample of the others."""

from __future__ import annotations

from typing import Any

import numpy as np

from recviz.count import _histogram
from recviz.count._fields import with_rows
from recviz.count._hashing import SPREAD
from recviz.count._summary import (
    FOLLOWED,
    HEAVY,
    LEAST_HEAVY,
    Field,
    Popularity,
    RowHistory,
    RowLines,
    TableTotals,
    least,
)

# A row outside the sample is sure to be noticed if it has one in this many of the lookups.
_NOTICED = 4096
_TYPICAL_LINES, _MOVED_LINES = 2048, 50

Groups = tuple[np.ndarray, np.ndarray, np.ndarray]


def _heavy_from(table: TableTotals, lookups: np.ndarray) -> int:
    """A count from which every row is among the HEAVY hottest, and at which a group starts."""
    fewest = int(np.partition(lookups, -HEAVY)[-HEAVY]) + 1 if len(lookups) >= HEAVY else 1
    if table.halvings:
        fewest = max(fewest, table.lookups // _NOTICED, LEAST_HEAVY)
    return int(_histogram.LEAST[np.searchsorted(_histogram.LEAST, fewest)])


def _grouped(lookups: np.ndarray) -> Groups:
    counts, rows = np.unique(lookups, return_counts=True)
    return counts, rows, counts * rows


def estimates(
    table: TableTotals, lines: RowLines, sample: Groups, untrained: int, has_heavy: bool = True
) -> dict[str, Any]:
    """A TableSummary's `popularity` and `untrained_lookups`.

    `sample` and `untrained` describe the sampled rows. `lines` has the heavy ones among its own,
    except in a run of format version 1.
    """
    lookups, scale = lines.lookups, 1 << table.halvings
    fewest = _heavy_from(table, lookups) if has_heavy else np.inf
    heavy, light = lookups >= fewest, sample[0] < fewest
    counts, rows, sums = (
        np.concatenate([some[light] * weight, own])[::-1]
        for some, own, weight in zip(
            sample, _grouped(lookups[heavy]), (1, scale, scale), strict=True
        )
    )
    # A row that was counted late may have been trained before that.
    cold = np.flatnonzero(heavy & ~lines.trained & (lines.count_from < 0))
    untrained -= int(lookups[cold][table.in_sample(lines.row[cold], table.halvings)].sum())
    return {
        "popularity": Popularity(counts, rows, sums, fewest),
        "untrained_lookups": untrained * scale + int(lookups[cold].sum()),
    }


def weights_of(table: TableTotals, lines: RowLines, heavy: float) -> np.ndarray:
    """How many rows each line stands for. One with `heavy` lookups stands for itself."""
    sampled = table.in_sample(lines.row, table.halvings).astype(np.int64) << table.halvings
    return np.where(lines.lookups >= heavy, 1, sampled)


def from_all_rows(
    table: TableTotals,
    rows: RowLines,
    history: RowHistory,
    fields: tuple[Field, ...],
    has_heavy: bool = True,
) -> dict[str, Any]:
    """The `estimates`, `fields` and `lines` of a TableSummary, where every kept row is at hand."""
    lookups, sampled = rows.lookups, table.in_sample(rows.row, table.halvings)
    untrained = int(lookups[sampled & ~rows.trained].sum())
    listed = np.isin(rows.row, history.row[history.kind == FOLLOWED])
    listed[least(-lookups, HEAVY)] = listed[most_moved(rows, _MOVED_LINES)] = True
    if len(broken := np.flatnonzero(~np.isfinite(rows.drift))):  # These two date the onset.
        listed[[broken[steps[broken].argmin()] for steps in (rows.first_step, rows.last_step)]] = 1
    typical = np.zeros(len(rows), bool)
    typical[some_typical(rows, _TYPICAL_LINES)] = True
    chosen = np.flatnonzero(listed | typical)
    lines = rows[chosen]
    lines.typical[:] = typical[chosen]
    found = estimates(table, lines, _grouped(lookups[sampled]), untrained, has_heavy)
    if fields:
        fields = with_rows(fields, rows, weights_of(table, rows, found["popularity"].heavy))
    return {**found, "lines": lines, "fields": fields}


def most_moved(lines: RowLines, most: int) -> np.ndarray:
    """Positions by falling drift, those that are not finite first."""
    measured = np.flatnonzero(lines.measured)
    drift = lines.drift[measured]
    return measured[least(np.where(np.isnan(drift), -np.inf, -drift), most)]


def some_typical(lines: RowLines, most: int) -> np.ndarray:
    """The rising positions of a uniform sample of the rows with a drift."""
    pool = np.flatnonzero(lines.typical)
    # Choosing by a hash of the row keeps the same points on screen from frame to frame.
    return np.sort(pool[least(lines.row[pool] * SPREAD, most)])
