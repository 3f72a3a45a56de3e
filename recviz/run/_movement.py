"""Which rows moved unusually far for their lookups, and which way the hottest went."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import polars as pl

from recviz.run import _views
from recviz.run._record import TableRecord

# The fewest rows whose median says what is usual; a few outliers then cannot set it.
_PEERS = 9
# A live frame lists this many hottest rows whatever their drift, so they are fair peers too.
_HOTTEST = 50


def _usual(count: np.ndarray, drift: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The median drift of rows with each count in `at`; everything is in log2."""
    order = np.argsort(-count)
    count, drift = count[order], drift[order]
    cuts = [0]
    for cut in np.flatnonzero(np.diff(np.floor(count * 2))) + 1:
        if min(cut - cuts[-1], len(count) - cut) >= _PEERS:
            cuts.append(int(cut))
    x, y = (
        np.array([np.median(group) for group in np.split(values, cuts[1:])])[::-1]
        for values in (count, drift)
    )
    # The very hottest rows have no peers, and would all stand out unless the trend went on.
    below = max(0, int(np.searchsorted(x, x[-1] - 2, side="right")) - 1)
    slope = np.clip((y[-1] - y[below]) / (x[-1] - x[below]), 0, 1) if len(x) > 1 else 0
    return np.asarray(np.interp(at, x, y) + slope * (at - x[-1]).clip(0))


def movers(table: TableRecord, most: int | None = None) -> pl.DataFrame:
    """Trained rows with a finite drift above 0, by falling `ratio` to their `usual_drift`."""
    lines = table.lines
    moved = lines.measured & (lines.count > 0) & (lines.drift > 0) & np.isfinite(lines.drift)
    at = np.flatnonzero(moved)
    count, drift = np.log2(lines.count[at]), np.log2(lines.drift[at].astype(float))
    peers = lines.typical[at]
    if not peers.all():
        peers[np.argsort(-count)[:_HOTTEST]] = True
    usual = _usual(count[peers], drift[peers], count) if len(at) else drift
    order = _views.least(usual - drift, most)
    frame = _views.row_frame(table, at[order]).with_columns(usual_drift=2 ** usual[order])
    return frame.with_columns(ratio=pl.col("drift") / pl.col("usual_drift"))


class RowMap(NamedTuple):
    """Rows at the `start` and `now`, [rows, 2], on two principal components of both."""

    row: np.ndarray
    start: np.ndarray
    now: np.ndarray
    # The share of the variance that the two show.
    explained: float


def row_map(table: TableRecord) -> RowMap:
    """The hottest rows, less any that are not finite."""
    vectors = table.vectors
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
