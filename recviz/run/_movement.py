"""Which rows moved unusually far for their lookups, and which way the hottest went."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from recviz.count._summary import RowLines, Vectors, least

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


def movers(lines: RowLines, most: int | None = None) -> tuple[RowLines, np.ndarray]:
    """Trained rows with a finite drift above 0, by its falling ratio to what is usual; and that."""
    moved = lines.measured & (lines.count > 0) & (lines.drift > 0) & np.isfinite(lines.drift)
    # A row that is known from a later step has a count and a drift that do not belong together.
    at = np.flatnonzero(moved & (lines.count_from < 0) & (lines.drift_from < 0))
    count, drift = np.log2(lines.count[at]), np.log2(lines.drift[at].astype(float))
    peers = lines.typical[at]
    if not peers.all():
        peers[least(-count, _HOTTEST)] = True
    usual = _usual(count[peers], drift[peers], count) if len(at) else drift
    order = least(usual - drift, most)
    return lines[at[order]], 2 ** usual[order]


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
