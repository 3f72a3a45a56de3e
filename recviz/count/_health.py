"""Whether a table's rows are sound: their size, their updates, and the directions that they use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from recviz.count._records import ALL, FOLLOWED, HOT, RARE, TYPICAL, Health, RowHistory, Spectrum

# A spectrum takes about this many multiplications at most, 10 ms. More rows are sampled further,
# but a wide table needs twice as many rows as columns, and the widest have no spectrum.
_MOST_WORK, _WIDEST = 1 << 27, 512
# OpenBLAS does a product of up to this many on the calling thread.
_SMALL_PRODUCT, _TILE = 1 << 18, 72
_MOST_COMPONENTS = 256
# Rows move with no lookup if this share of the idle ones do, and this many.
_MOVED_SHARE, _MOVED_ROWS = 0.5, 3


def rank_share(health: Health, columns: int) -> float | None:
    """The last effective rank as a share of the columns, if there were rows enough for all."""
    last = health.last(ALL)
    if last and last["read"] >= 2 * columns and last["effective_rank"] >= 0:
        return float(last["effective_rank"]) / columns
    return None


def with_largest_norm(health: Health, norms: np.ndarray) -> Health:
    """The last largest norms from every row's, since a sample may miss a row that blew up."""
    last = health.step == health.step.max(initial=0)
    largest = float(np.nan_to_num(norms.max(initial=0), nan=np.inf, posinf=np.inf))
    if largest <= health.norm_max[last & (health.group == HOT)].max(initial=0) * (1 + 1e-6):
        return health
    return replace(
        health, norm_max=np.where(last & (health.group != HOT), largest, health.norm_max)
    )


def norms(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        found = np.sqrt(np.einsum("ij,ij->i", values, values))
        if (vast := np.isinf(found)).any() and values.dtype != np.float64:  # The squares overflow.
            found = found.astype(np.float64)
            found[vast] = norms(values[vast].astype(np.float64))
    return np.asarray(found)


class RowGroup(NamedTuple):
    """The `values` of some of a group's `rows` rows: all, or a uniform sample."""

    values: np.ndarray
    rows: int
    # For those that were read before too, the sums of the squares of their movement per step, and
    # of their values.
    moved: float = 0.0
    size: float = 0.0


def _products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left.T @ right`, in blocks so small that BLAS wakes no threads to spin beside training."""
    total = np.zeros((left.shape[1], right.shape[1]))
    block = _SMALL_PRODUCT // max(min(left.shape[1], _TILE) * min(right.shape[1], _TILE), 1)
    for i, j in product(*(range(0, size, _TILE) for size in total.shape)):
        a, b, tile = (
            left[:, i : i + _TILE],
            right[:, j : j + _TILE],
            total[i : i + _TILE, j : j + _TILE],
        )
        for start in range(0, len(left), block):
            tile += a[start : start + block].T @ b[start : start + block]
    return total


class _Sums:
    """Over a RowGroup's finite rows, each of which stands for `weight` rows."""

    def __init__(self, part: RowGroup, by_columns: bool) -> None:
        self.part, self.weight = part, part.rows / max(len(part.values), 1)
        sizes, values = norms(part.values).astype(np.float64), part.values
        if not (finite := sizes < 1e100).all():  # Beyond that, sums of squares may overflow.
            sizes, values = sizes[finite], values[finite]
        self.values, self.pointing = values.astype(np.float64), np.count_nonzero(sizes)
        factors = np.ones((len(sizes), 2 + values.shape[1] * by_columns))
        np.divide(1, sizes, out=factors[:, 0], where=sizes > 0)
        factors[:, 2:] = self.values[:, : factors.shape[1] - 2]
        # Lines of the sum of the rows' directions, of the rows, and perhaps of their products.
        self.moments = self.weight * _products(factors, self.values)
        self.norms = np.sort(sizes)


def _squares(parts: list[_Sums], by_columns: bool) -> np.ndarray | None:
    """The squares of the singular values, falling: of the rows, and of the rows less their mean."""
    read, dim = sum(len(sums.norms) for sums in parts), parts[0].values.shape[1]
    is_whole = all(sums.weight == 1 for sums in parts if len(sums.norms))
    if read < 2 or (not is_whole and read < 2 * dim):  # So small a sample would seem to lack rank.
        return None
    if by_columns:
        moments = sum((sums.moments for sums in parts[1:]), parts[0].moments)
        plain, rows = moments[2:], sum(sums.weight * len(sums.norms) for sums in parts)
        centred = plain - moments[1][:, None] * (moments[1] / rows)
    elif is_whole and read * read * dim <= _MOST_WORK:
        columns = np.concatenate([sums.values for sums in parts]).T
        means = (plain := _products(columns, columns)).mean(axis=0)
        centred = plain - means - means[:, None] + means.mean()
    else:
        return None
    squares = np.linalg.eigvalsh(np.array([plain, centred]))[:, ::-1]
    return np.asarray(squares * (squares > 1e-14 * squares[0, 0]))


def _median(parts: list[_Sums]) -> float:
    sizes = np.concatenate([sums.norms for sums in parts])
    order = sizes.argsort(kind="stable")  # It only has to merge two sorted runs.
    weights = np.array([sums.weight for sums in parts]).repeat([len(sums.norms) for sums in parts])
    ranks = weights[order].cumsum()
    middle = ranks.searchsorted([ranks[-1] / 2, (ranks[-1] + 0.5) / 2]).clip(max=len(order) - 1)
    return float(sizes[order[middle]].sum()) / 2


def _cosine(parts: list[_Sums]) -> float:
    """The mean over pairs of different rows."""
    total = sum((sums.moments[0] for sums in parts[1:]), parts[0].moments[0])
    alone = sum(sums.weight**2 * sums.pointing for sums in parts)
    pairs = sum(sums.weight * sums.pointing for sums in parts) ** 2 - alone
    return float(max(min((total @ total - alone) / pairs, 1), -1)) if pairs > 0 else np.nan


def _group(parts: list[_Sums], squares: np.ndarray | None) -> tuple[tuple[object, ...], np.ndarray]:
    """A record of Health from `rows` on, and the shares of the variance."""
    rows, read = sum(sums.part.rows for sums in parts), sum(len(sums.part.values) for sums in parts)
    rank, dims, shares = np.nan, np.nan, np.zeros(0)
    if squares is not None:
        singular, variance = np.sqrt(squares[0][squares[0] > 0]), squares[1].sum()
        singular /= singular.sum()
        rank = np.exp(-(singular @ np.log(singular))) if len(singular) else 0.0
        shares = squares[1] / variance if variance else shares
        dims = 1 + int(shares.cumsum().searchsorted(0.95 - 1e-12)) if variance else 0
    size = sum(sums.weight * sums.part.size for sums in parts)
    ratio = (sum(sums.weight * sums.part.moved for sums in parts) / size) ** 0.5 if size else np.nan
    is_finite = read == sum(len(sums.norms) for sums in parts)
    largest = max(sums.norms[-1] for sums in parts if len(sums.norms)) if is_finite else np.inf
    measures = _median(parts), largest, ratio, rank, dims, _cosine(parts)
    return (rows, read, *measures, read == rows and is_finite), shares


def health_of(step: int, hot: RowGroup, rare: RowGroup) -> tuple[Health, Spectrum]:
    """A row that is not finite makes the largest norm infinite, and is left out of the rest."""
    dim = hot.values.shape[1]
    by_columns = dim <= min(len(hot.values) + len(rare.values), _WIDEST)
    if by_columns:
        most = max(_MOST_WORK // max(dim * dim, 1), 2 * dim)
        hot, rare = (
            p._replace(values=p.values[:: len(p.values) // most or 1]) for p in (hot, rare)
        )
    both = [_Sums(part, by_columns) for part in (hot, rare)]
    points, spectra = [], [np.zeros(0)] * 3
    for group, parts in zip((ALL, HOT, RARE), (both, both[:1], both[1:]), strict=True):
        if any(len(sums.norms) for sums in parts):
            point, shares = _group(parts, _squares(parts, by_columns))
            points.append((step, group, *point))
            spectra[group] = shares[:_MOST_COMPONENTS]
    sizes, names = list(map(len, spectra)), Health.empty().columns()
    spectrum = Spectrum.of(
        group=np.repeat((ALL, HOT, RARE), sizes),
        component=np.concatenate([np.arange(1, size + 1) for size in sizes]),
        share=np.concatenate(spectra),
    )
    columns = dict(zip(names, zip(*points, strict=True), strict=True)) if points else names
    return Health.of(**columns), spectrum


class IdleMovement(NamedTuple):
    moved: int
    idle: int
    # Whether these rows had never been looked up, so that no momentum can have moved them.
    untouched: bool


def idle_movement(history: RowHistory, checkpoints: Sequence[int]) -> IdleMovement | None:
    """Over three checkpoints, since a late update or a loaded checkpoint moves a row once."""
    usable = (history.kind != FOLLOWED) & history.measured & np.isfinite(history.drift)
    keys = history.row * 2 + (history.kind == TYPICAL)
    first, second, third = (np.flatnonzero(usable & (history.step == step)) for step in checkpoints)
    third = third[history.last_step[third] <= checkpoints[0]]
    common, a, b = np.intersect1d(keys[third], keys[second], True, return_indices=True)
    _, both, c = np.intersect1d(common, keys[first], True, return_indices=True)
    first, second, third = first[c], second[b[both]], third[a[both]]
    drift, touched = history.drift, history.kind[third] == TYPICAL
    moved = (drift[first] != drift[second]) & (drift[second] != drift[third])
    for among, untouched in ((~touched, True), (touched, False)):
        some, out_of = int((moved & among).sum()), int(among.sum())
        if some >= _MOVED_ROWS and some >= _MOVED_SHARE * out_of:
            return IdleMovement(some, out_of, untouched)
    return None
