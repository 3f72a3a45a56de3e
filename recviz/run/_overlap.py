"""How alike two runs' lookups of one table are, and how much of the difference is chance."""

from __future__ import annotations

from dataclasses import replace
from math import ceil, lgamma, log
from typing import Any

import numpy as np
import polars as pl

from recviz.count._summary import RowLines, TableSummary, least
from recviz.run._row_frames import given_ids

Side = tuple[TableSummary, RowLines]
OVERLAPS = ("hot_overlap", "traffic_overlap", "unseen_share", "unseen_share_other")


def _mean_deviation(trials: int, odds: float) -> float:
    """Of a binomial from its mean, by de Moivre's formula."""
    above = int(trials * odds) + 1
    if above > trials:
        return 0.0
    ways = lgamma(trials + 1) - lgamma(above + 1) - lgamma(trials - above + 1)
    return float(
        2 * above * np.exp(ways + above * log(odds) + (trials - above + 1) * log(1 - odds))
    )


def beyond_chance(a: np.ndarray, b: np.ndarray, weights: np.ndarray | int = 1) -> float:
    """The total variation between two lists of counts that sampling alone does not explain.

    It is 0 if both could be draws from one distribution, and near 1 if they have nothing in common.
    """
    sizes, totals = [float((own * weights).sum()) for own in (a, b)], a + b
    odds, unit = sizes[0] / sum(sizes), (1 / sizes[0] + 1 / sizes[1]) / 2
    distinct, which = np.unique(totals, return_inverse=True)
    usual = np.array([_mean_deviation(total, odds) for total in distinct.tolist()])[which]
    variance = (weights * weights * (totals * odds * (1 - odds) - usual**2)).sum()
    chance = unit * ((weights * usual).sum() + 3 * max(variance, 0) ** 0.5)
    distance = unit * (weights * np.abs(a - totals * odds)).sum()
    return float(np.clip((distance - chance) / max(1 - chance, 0.1), 0, 1))


def aligned(a: Side, b: Side, same_ids: bool) -> tuple[Side, Side] | str:
    """The two such that equal rows mean equal ids, or why they cannot be."""
    if not (a[0].traits.is_numbered or b[0].traits.is_numbered):
        if a[0].rows == b[0].rows or same_ids:
            return a, b
        return (
            f"it has {a[0].rows:,} rows in this run and {b[0].rows:,} in the other, so a row may "
            "hold other ids. If it only grew, pass same_ids=True"
        )
    if a[0].halvings or b[0].halvings:
        return "a profile numbers only the ids that it kept. Raise `memory` to keep them all"
    ids = given_ids(*a), given_ids(*b)
    kind = ids[0].dtype if ids[0].dtype == ids[1].dtype else pl.String
    rows = pl.concat([own.cast(kind) for own in ids]).rank("dense").fill_null(0).to_numpy()
    first, second = (
        (table, replace(lines, row=own)[own.argsort()])
        for (table, lines), own in zip(
            (a, b), np.split(rows.astype(np.int64), [len(a[1])]), strict=True
        )
    )
    return first, second


def overlaps(*sides: Side, hot: int) -> dict[str, Any]:
    """Over the rows that are heavy in either run, and those that both would have sampled."""
    rows = np.union1d(*(lines.row for _, lines in sides))
    counts = [lines.lookups_of(rows) for _, lines in sides]
    tables, scale = [table for table, _ in sides], 1 << max(t.halvings for t, _ in sides)
    covered = [table.in_sample(rows, table.halvings) for table in tables]
    is_heavy = [own >= t.popularity.heavy for own, t in zip(counts, tables, strict=True)]
    heavy, sampled = np.logical_or(*is_heavy), np.logical_and(*covered)
    weights = np.where(heavy, 1, scale * sampled)
    if not all((own * weights).any() for own in counts):
        return {}
    if hot <= min(own.sum() for own in is_heavy):
        pool, most = counts, hot
    else:
        pool = [own * sampled for own in counts]
        most = min(ceil(hot / scale), *(int(np.count_nonzero(own)) for own in pool))
    tops = [least(-own, most) for own in pool]
    shares = [own * weights / (own * weights).sum() for own in counts]
    # That a run has no line for a row outside its sample does not mean that it never looked it up.
    unseen = [shares[at][(counts[1 - at] == 0) & covered[1 - at]].sum() for at in (0, 1)]
    shared = len(np.intersect1d(tops[0], tops[1])) / most if most else None
    values = min(1.0, np.minimum(*shares).sum()), *unseen
    found = dict(zip(OVERLAPS, (shared, *map(float, values)), strict=True))
    return found | {"traffic_change": beyond_chance(counts[0], counts[1], weights)}
