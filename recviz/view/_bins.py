"""Grids and histograms cut down to a given size, with every count kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor

import numpy as np

from recviz.analysis._frames import each_once
from recviz.analysis._views import Grid
from recviz.count._features import merged
from recviz.count._summary import FeatureSummary, Field

# One freak bag must not squeeze all the others into the first bar.
_BULK = 0.999
# The coldest cells, often a single lookup each, would otherwise use up half of the colours.
_COLDEST_SHARE = 0.02
# Narrower cells get so few of a sample's lookups that even hot rows would show holes.
_SAMPLED_COLUMNS = 32


@dataclass(frozen=True)
class Histogram:
    """`count[i]` things had a value from `low[i]` to `high[i]`, both of which occurred.

    Bar i starts at `start[i]` and is `width` wide; the last may also hold a far tail.
    """

    start: np.ndarray
    low: np.ndarray
    high: np.ndarray
    count: np.ndarray
    width: int


def _merge(counts: np.ndarray, edges: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    if len(counts) <= most:
        return counts, edges
    starts = np.arange(0, len(counts), -(-len(counts) // most))
    return np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])


def coarsen(grid: Grid, bands: int, columns: int) -> Grid:
    """The grid with neighbours merged until it fits, and estimates rounded to whole lookups."""
    columns = columns if grid.exact else min(columns, _SAMPLED_COLUMNS)
    lookups, row_edges = _merge(grid.lookups, grid.row_edges, bands)
    lookups, step_edges = _merge(lookups.T, grid.step_edges, columns)
    return Grid(lookups.T.round().astype(np.int64), row_edges, step_edges, grid.exact)


def field_places(fields: Sequence[Field], rows: np.ndarray) -> np.ndarray:
    """Where rows lie on an axis that has field i from i to i + 1."""
    edges = [*(field.first_row for field in fields), fields[-1].first_row + fields[-1].rows]
    return np.asarray(np.interp(rows, edges, np.arange(len(edges))))


def log_rate(grid: Grid) -> np.ndarray:
    """log10 of lookups per row per step; NaN where there were none.

    Cells differ in size, so colouring by raw counts would show the binning and not the data.
    """
    area = np.outer(np.diff(grid.row_edges).astype(float), np.diff(grid.step_edges))
    return np.log10(np.where(grid.lookups > 0, grid.lookups / area.clip(min=1), np.nan))


def colour_range(rates: np.ndarray) -> tuple[float, float]:
    """The ends of the colour scale for `log_rate`s, in half decades so that they rarely move."""
    known = rates[~np.isnan(rates)]
    if not len(known):
        return 0.0, 0.5
    coldest = int(len(known) * _COLDEST_SHARE)
    low = floor(np.partition(known, coldest)[coldest] * 2) / 2
    return low, max(ceil(known.max() * 2) / 2, low + 0.5)


def by_feature(features: Sequence[FeatureSummary]) -> list[dict[str, np.ndarray]]:
    """Strides, deduplicated strides and lengths: by feature, lines of (value, count), by value."""
    groups: dict[str, list[FeatureSummary]] = {}
    for feature in sorted(each_once(features), key=lambda feature: feature.name):
        groups.setdefault(feature.name, []).append(feature)
    return [
        {
            name: np.array(sorted(pairs))
            for name, group in groups.items()
            if (pairs := merged(getattr(feature, kind) for feature in group).items())
        }
        for kind in ("strides", "distinct", "lengths")
    ]


def reach(pairs: np.ndarray | None) -> int:
    """The value that all but a far tail of the (value, count) pairs stay within."""
    if pairs is None:
        return 0
    running = np.cumsum(pairs[:, 1])
    return int(pairs[np.searchsorted(running, running[-1] * _BULK), 0])


def histogram(pairs: np.ndarray | None, bars: int, end: int) -> Histogram:
    """The (value, count) pairs in at most `bars` bars, sized to span the values 0 to `end`."""
    width = end // bars + 1
    if pairs is None:
        nothing = np.zeros(0, np.int64)
        return Histogram(nothing, nothing, nothing, nothing, width)
    values, counts = pairs.T
    bar, first = np.unique((values // width).clip(max=bars - 1), return_index=True)
    high = np.maximum.reduceat(values, first)
    return Histogram(bar * width, values[first], high, np.add.reduceat(counts, first), width)
