"""Whether a table's rows are sound: their size, their updates, and the directions that they use."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

GROUPS = ALL, HOT, RARE = (0, 1, 2)
MEASURES = ("norm_p50", "norm_max", "update_ratio", "effective_rank", "dims_95", "mean_cosine")
# A group of `rows` rows after `step`, of which `read` were read. What is not known is NaN.
POINT = np.dtype(
    [
        *(("step", "i4"), ("group", "i1"), ("rows", "i8"), ("read", "i8")),
        *((name, "f8") for name in MEASURES),
        ("exact", "?"),
    ]
)
# The share of a group's variance that lies along one of its principal components, now.
COMPONENT = np.dtype([("group", "i1"), ("component", "i4"), ("share", "f4")])
# A spectrum takes about this many multiplications at most, 10 ms. More rows are sampled further,
# but a wide table needs twice as many rows as columns, and the widest have no spectrum.
_MOST_WORK, _WIDEST = 1 << 27, 512
# OpenBLAS does a product of up to this many on the calling thread.
_SMALL_PRODUCT, _TILE = 1 << 18, 72
_MOST_COMPONENTS = 256


@dataclass(frozen=True, eq=False)
class Health:
    """`points` are by step, then by group."""

    points: np.ndarray
    spectrum: np.ndarray

    @classmethod
    def none(cls) -> Health:
        return cls(np.zeros(0, POINT), np.zeros(0, COMPONENT))

    def of(self, group: int) -> np.ndarray:
        return self.points[self.points["group"] == group]

    def as_estimates(self) -> Health:
        points = self.points.copy()
        points["exact"] = False
        return Health(points, self.spectrum)

    def rank_share(self, columns: int) -> float | None:
        """The last effective rank as a share of the columns, if there were rows enough for all."""
        last = self.of(ALL)[-1:]
        if len(last) and last["read"][0] >= 2 * columns and last["effective_rank"][0] >= 0:
            return float(last["effective_rank"][0]) / columns
        return None

    def with_norms(self, norms: np.ndarray, lookups: np.ndarray) -> Health:
        """The last largest norms from every row's, since a sample may miss a row that blew up."""
        points, sound = self.points.copy(), np.isfinite(norms) & (lookups > 0)
        last = points["step"] == points["step"].max(initial=0)
        hot = points[last & (points["group"] == HOT)]["norm_max"].max(initial=0)
        if (largest := float(norms.max(initial=0, where=sound))) > hot * (1 + 1e-6):
            points["norm_max"][last & (points["group"] != HOT)] = largest
        return Health(points, self.spectrum)


def norms(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        found = np.sqrt(np.einsum("ij,ij->i", values, values))
        if (vast := np.isinf(found)).any() and values.dtype != np.float64:  # The squares overflow.
            found = found.astype(np.float64)
            found[vast] = norms(values[vast].astype(np.float64))
    return np.asarray(found)


class Part(NamedTuple):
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
    """Over a Part's finite rows, each of which stands for `weight` rows."""

    def __init__(self, part: Part, by_columns: bool) -> None:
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
    read, dim = sum(len(own.norms) for own in parts), parts[0].values.shape[1]
    is_whole = all(own.weight == 1 for own in parts if len(own.norms))
    if read < 2 or (not is_whole and read < 2 * dim):  # So small a sample would seem to lack rank.
        return None
    if by_columns:
        moments = sum((own.moments for own in parts[1:]), parts[0].moments)
        plain, rows = moments[2:], sum(own.weight * len(own.norms) for own in parts)
        centred = plain - moments[1][:, None] * (moments[1] / rows)
    elif is_whole and read * read * dim <= _MOST_WORK:
        columns = np.concatenate([own.values for own in parts]).T
        means = (plain := _products(columns, columns)).mean(axis=0)
        centred = plain - means - means[:, None] + means.mean()
    else:
        return None
    squares = np.linalg.eigvalsh(np.array([plain, centred]))[:, ::-1]
    return np.asarray(squares * (squares > 1e-14 * squares[0, 0]))


def _median(parts: list[_Sums]) -> float:
    sizes = np.concatenate([own.norms for own in parts])
    order = sizes.argsort(kind="stable")  # It only has to merge two sorted runs.
    weights = np.array([own.weight for own in parts]).repeat([len(own.norms) for own in parts])
    ranks = weights[order].cumsum()
    middle = ranks.searchsorted([ranks[-1] / 2, (ranks[-1] + 0.5) / 2]).clip(max=len(order) - 1)
    return float(sizes[order[middle]].sum()) / 2


def _cosine(parts: list[_Sums]) -> float:
    """The mean over pairs of different rows."""
    total = sum((own.moments[0] for own in parts[1:]), parts[0].moments[0])
    alone = sum(own.weight**2 * own.pointing for own in parts)
    pairs = sum(own.weight * own.pointing for own in parts) ** 2 - alone
    return float(max(min((total @ total - alone) / pairs, 1), -1)) if pairs > 0 else np.nan


def _group(parts: list[_Sums], squares: np.ndarray | None) -> tuple[tuple[object, ...], np.ndarray]:
    """A POINT from `rows` on, and the shares of the variance."""
    rows, read = sum(own.part.rows for own in parts), sum(len(own.part.values) for own in parts)
    rank, dims, shares = np.nan, np.nan, np.zeros(0)
    if squares is not None:
        singular, variance = np.sqrt(squares[0][squares[0] > 0]), squares[1].sum()
        singular /= singular.sum()
        rank = np.exp(-(singular @ np.log(singular))) if len(singular) else 0.0
        shares = squares[1] / variance if variance else shares
        dims = 1 + int(shares.cumsum().searchsorted(0.95 - 1e-12)) if variance else 0
    size = sum(own.weight * own.part.size for own in parts)
    ratio = (sum(own.weight * own.part.moved for own in parts) / size) ** 0.5 if size else np.nan
    sizes = _median(parts), max(own.norms[-1] for own in parts if len(own.norms))
    return (rows, read, *sizes, ratio, rank, dims, _cosine(parts), read == rows), shares


def health_of(step: int, hot: Part, rare: Part) -> Health:
    """Rows that are not finite are left out."""
    dim = hot.values.shape[1]
    by_columns = dim <= min(len(hot.values) + len(rare.values), _WIDEST)
    if by_columns:
        most = max(_MOST_WORK // max(dim * dim, 1), 2 * dim)
        hot, rare = (
            p._replace(values=p.values[:: len(p.values) // most or 1]) for p in (hot, rare)
        )
    both = [_Sums(part, by_columns) for part in (hot, rare)]
    points, spectra = [], [np.zeros(0)] * len(GROUPS)
    for group, parts in zip(GROUPS, (both, both[:1], both[1:]), strict=True):
        if any(len(own.norms) for own in parts):
            point, shares = _group(parts, _squares(parts, by_columns))
            points.append((step, group, *point))
            spectra[group] = shares[:_MOST_COMPONENTS]
    spectrum = np.empty(sum(sizes := list(map(len, spectra))), COMPONENT)
    spectrum["group"], spectrum["share"] = np.repeat(GROUPS, sizes), np.concatenate(spectra)
    spectrum["component"] = [number for size in sizes for number in range(1, size + 1)]
    return Health(np.array(points, POINT), spectrum)
