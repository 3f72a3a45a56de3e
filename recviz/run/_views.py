"""Bounded views of one table's summary, which the figures and the dashboard draw."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

import numpy as np

from recviz.count._summary import Field, RowLines, TableSummary, heat_shift, least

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
    exact = table.complete and not table.heat_is_sampled
    return Grid(table.heat.T, _edges(table.rows), _edges(table.steps), exact)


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
    if table.halvings:
        heavy = total >= groups.heavy
        kept = heavy | (table.in_sample(sample.row, table.halvings) & (total > 0))
        total, step, weights = (
            total[kept],
            step[kept],
            np.where(heavy[kept], 1, 1 << table.halvings),
        )
    band = np.searchsorted(-groups.least[last], -total).clip(max=len(last) - 1)
    cell = band * columns + (step >> heat_shift(table.steps)).clip(max=columns - 1)
    lookups = np.bincount(cell, weights, len(last) * columns).reshape(len(last), columns)
    return Grid(lookups * sample.weight, np.append(0, ranks[last]), step_edges, exact)


def lookups_by_group(table: TableSummary) -> np.ndarray:
    """Those of each group of `popularity`."""
    groups = table.popularity
    lookups, heavy = groups.lookups.astype(float), groups.least >= groups.heavy
    if table.halvings and not heavy.all():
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


def hottest(lines: RowLines, most: int) -> RowLines:
    """Up to `most` rows by falling lookups."""
    return lines[least(-lines.lookups, most)]
