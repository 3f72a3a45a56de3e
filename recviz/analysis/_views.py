"""Bounded views of one table's summary, which the figures and the dashboard share."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from recviz.count._records import RowStats, Vectors, heat_shift
from recviz.count._samplers import least
from recviz.count._summary import Field, TableSummary

_RANK_BANDS, _FIELD_BANDS = 40, 128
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


def _edges(end: int) -> np.ndarray:
    return np.append(np.arange(0, end, 1 << heat_shift(end), dtype=np.int64), end)


def grid_by_row(table: TableSummary) -> Grid:
    exact = table.complete and not table.heat.is_sampled
    return Grid(
        table.heat.grid(table.steps, table.rows).T, _edges(table.rows), _edges(table.steps), exact
    )


def grid_by_field(table: TableSummary) -> Grid:
    """Each field has equally many bands, if it has the rows, so that small ones can be seen."""
    step_edges, sample = _edges(table.steps), table.lookup_sample
    bands = max(_FIELD_BANDS // len(table.fields), 1)
    starts = [f.first_row + np.arange(bands) * f.rows // bands for f in table.fields]
    edges, columns = np.unique([*np.concatenate(starts), table.rows]), len(step_edges) - 1
    band = np.searchsorted(edges, sample.row, side="right") - 1
    cell = band * columns + (sample.step >> heat_shift(table.steps)).clip(max=columns - 1)
    lookups = np.bincount(cell, minlength=(len(edges) - 1) * columns)
    exact = table.complete and sample.weight == 1
    return Grid(lookups.reshape(len(edges) - 1, columns) * sample.weight, edges, step_edges, exact)


def cold(table: TableSummary, field: Field) -> float | None:
    known = field.scored and not table.traits.read_directly
    return field.untrained / field.scored if known else None


def grid_by_popularity(table: TableSummary) -> Grid:
    """Bands of ranks that widen geometrically. Rows with equal counts share a band."""
    step_edges, groups, sample = _edges(table.steps), table.popularity, table.lookup_sample
    columns = len(step_edges) - 1
    exact = table.is_exact and sample.weight == 1
    ranks = np.cumsum(groups.rows)
    if not len(ranks):
        return Grid(np.zeros((0, columns)), np.zeros(1, np.int64), step_edges, exact)
    wanted = np.geomspace(1, ranks[-1], _RANK_BANDS).round()
    last = np.unique(np.searchsorted(ranks, wanted))
    total, step, weights = sample.total, sample.step, None
    if table.sample_level:
        heavy = total >= groups.heavy
        kept = heavy | (table.in_sample(sample.row, table.sample_level) & (total > 0))
        total, step, weights = (
            total[kept],
            step[kept],
            np.where(heavy[kept], 1, 1 << table.sample_level),
        )
    band = np.searchsorted(-groups.least[last], -total).clip(max=len(last) - 1)
    cell = band * columns + (step >> heat_shift(table.steps)).clip(max=columns - 1)
    lookups = np.bincount(cell, weights, len(last) * columns).reshape(len(last), columns)
    return Grid(lookups * sample.weight, np.append(0, ranks[last]), step_edges, exact)


def lookups_by_group(table: TableSummary) -> np.ndarray:
    """Those of each group of `popularity`."""
    groups = table.popularity
    lookups, heavy = groups.lookups.astype(float), groups.least >= groups.heavy
    if table.sample_level and not heavy.all():
        # What the other rows have together is known, so the sample need only share it out.
        lookups[~heavy] *= max(table.lookups - lookups[heavy].sum(), 0) / lookups[~heavy].sum()
    return lookups


def skew(table: TableSummary) -> float | None:
    """The share of lookups that the hottest 1% of touched rows take (at least one row)."""
    groups = table.popularity
    if not len(groups.rows):
        return None
    lookups = lookups_by_group(table)
    hot = ceil(table.touched * _HOT_SHARE)
    taken = np.diff(np.cumsum(groups.rows).clip(max=hot), prepend=0)
    return float((lookups * taken / groups.rows).sum() / lookups.sum())


# The fewest rows whose median says what is usual; a few outliers then cannot set it.
_PEERS = 9
# A summary has at least this many hottest rows whatever their drift, so they are fair peers too.
_HOTTEST = 50


def _median(values: np.ndarray) -> float:
    ranked = np.sort(values)  # For a few values, a tenth of the time of `np.median`.
    return float(ranked[len(ranked) // 2] + ranked[(len(ranked) - 1) // 2]) / 2


def _usual(count: np.ndarray, drift: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The median drift of rows with each count in `at`; everything is in log2."""
    order = np.argsort(-count)
    count, drift = count[order], drift[order]
    cuts = [0]
    for cut in np.flatnonzero(np.diff(np.floor(count * 2))) + 1:
        if min(cut - cuts[-1], len(count) - cut) >= _PEERS:
            cuts.append(int(cut))
    x, y = (
        np.array([_median(group) for group in np.split(values, cuts[1:])])[::-1]
        for values in (count, drift)
    )
    # The very hottest rows have no peers, and would all stand out unless the trend went on.
    below = max(0, int(np.searchsorted(x, x[-1] - 2, side="right")) - 1)
    slope = np.clip((y[-1] - y[below]) / (x[-1] - x[below]), 0, 1) if len(x) > 1 else 0
    return np.asarray(np.interp(at, x, y) + slope * (at - x[-1]).clip(0))


def movers(table: TableSummary, most: int | None = None) -> tuple[RowStats, np.ndarray]:
    """Trained rows with a finite drift above 0, by its falling ratio to what is usual; and that."""
    stats = table.row_stats
    moved = stats.measured & (stats.count > 0) & (stats.drift > 0) & np.isfinite(stats.drift)
    # A row that is known from a later step has a count and a drift that do not belong together.
    at = np.flatnonzero(moved & (stats.count_from < 0) & (stats.drift_from < 0))
    count, drift = np.log2(stats.count[at]), np.log2(stats.drift[at].astype(float))
    peers = table.typical(stats)[at]
    if not peers.all():
        peers[least(-count, _HOTTEST)] = True
    usual = _usual(count[peers], drift[peers], count) if len(at) else drift
    order = least(usual - drift, most)
    return stats[at[order]], 2 ** usual[order]


class RowMap(NamedTuple):
    """Rows at the `start` and `now`, [rows, 2], on two principal components of both."""

    row: np.ndarray
    start: np.ndarray
    now: np.ndarray
    # The share of the variance that the two show.
    explained: float

    @property
    def has_arrow(self) -> np.ndarray:
        """Whether each row has moved by about a pixel of the map, at least."""
        both = np.concatenate([self.start, self.now])
        extent = np.ptp(both, axis=0) if len(both) else 0
        return np.asarray((np.abs(self.now - self.start) > np.max(extent) / 400).any(axis=1))


def row_map(vectors: Vectors) -> RowMap:
    """Less any rows that are not finite."""
    finite = np.isfinite(vectors.start).all(axis=1) & np.isfinite(vectors.now).all(axis=1)
    both = np.concatenate([vectors.start[finite], vectors.now[finite]]).astype(float)
    flat, explained = np.zeros((len(both), 2)), 1.0
    if both.size:
        both -= both.mean(axis=0)
        _, singular, axes = np.linalg.svd(both, full_matrices=False)
        # An axis's sign is arbitrary, and would otherwise change with the slightest update.
        axes = axes[:2] * np.where(axes[:2].sum(axis=1, keepdims=True) < 0, -1, 1)
        flat[:, : len(axes)] = both @ axes.T
        if singular.any():
            explained = float((singular[:2] ** 2).sum() / (singular**2).sum())
    start, now = np.split(flat, 2)
    return RowMap(vectors.row[finite], start, now, explained)
