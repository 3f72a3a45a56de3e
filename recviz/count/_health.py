"""Whether a table's rows are sound: their size, their updates, and the directions that they use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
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
# A spectrum that would take more multiplications than this, about 50 ms, is not worked out.
_MOST_WORK = 1 << 27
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


class _Sums(NamedTuple):
    """Over a Part's finite rows, each of which stands for `weight` rows."""

    part: Part
    weight: float
    norms: np.ndarray
    # [columns, rows], in float64.
    columns: np.ndarray
    products: np.ndarray | None
    directions: np.ndarray
    pointing: int


def _products(lines: np.ndarray) -> np.ndarray:
    # Not a matrix product, after which BLAS's threads would spin on the trainer's cores.
    return np.asarray(np.einsum("ik,jk->ij", lines, lines))


def _sums(part: Part, by_columns: bool) -> _Sums:
    sizes, values = norms(part.values).astype(np.float64), part.values
    if not (finite := sizes < 1e150).all():
        sizes, values = sizes[finite], values[finite]
    columns = np.ascontiguousarray(values.T, np.float64)
    inverse = np.divide(1, sizes, out=np.zeros(len(sizes)), where=sizes > 0)
    return _Sums(
        *(part, part.rows / max(len(part.values), 1), sizes, columns),
        _products(columns) if by_columns else None,
        *(np.einsum("ij,j->i", columns, inverse), int(np.count_nonzero(sizes))),
    )


def _squares(parts: Sequence[_Sums], is_whole: bool) -> np.ndarray | None:
    """The squares of the singular values, falling: of the rows, and of the rows less their mean."""
    dim, read = len(parts[0].columns), sum(len(own.norms) for own in parts)
    if read < 2 or (not is_whole and read < 2 * dim):  # So small a sample would seem to lack rank.
        return None
    if parts[0].products is not None:
        plain = np.sum([own.weight * np.asarray(own.products) for own in parts], axis=0)
        total = np.sum([own.weight * own.columns.sum(axis=1) for own in parts], axis=0)
        centred = plain - np.outer(total, total) / sum(own.weight * len(own.norms) for own in parts)
    elif is_whole and read * read * dim <= _MOST_WORK:
        plain = _products(np.hstack([own.columns for own in parts]).T.copy())
        means = plain.mean(axis=0)
        centred = plain - means - means[:, None] + means.mean()
    else:
        return None
    squares = np.linalg.eigvalsh(np.stack([plain, centred]))[:, ::-1]
    return np.where(squares > 1e-14 * squares[0, 0], squares, 0)


def _median(parts: Sequence[_Sums], is_whole: bool) -> float:
    sizes = np.concatenate([own.norms for own in parts])
    if is_whole or len(parts) == 1:
        sizes.sort()
        return float(sizes[len(sizes) // 2] + sizes[(len(sizes) - 1) // 2]) / 2
    order = sizes.argsort()
    weights = np.concatenate([np.full(len(own.norms), own.weight) for own in parts])[order].cumsum()
    return float(sizes[order[np.searchsorted(weights, weights[-1] / 2)]])


def _cosine(parts: Sequence[_Sums]) -> float:
    """The mean over pairs of different rows."""
    total = np.sum([own.weight * own.directions for own in parts], axis=0)
    alone = sum(own.weight**2 * own.pointing for own in parts)
    pairs = sum(own.weight * own.pointing for own in parts) ** 2 - alone
    return float(np.clip((np.square(total).sum() - alone) / pairs, -1, 1)) if pairs > 0 else np.nan


def _group(parts: Sequence[_Sums]) -> tuple[tuple[object, ...], np.ndarray]:
    """A POINT from `rows` on, and the shares of the variance."""
    rows, read = sum(own.part.rows for own in parts), sum(len(own.part.values) for own in parts)
    rank, dims, shares = np.nan, np.nan, np.zeros(0)
    if (squares := _squares(parts, read == rows)) is not None:
        singular, variance = np.sqrt(squares[0][squares[0] > 0]), squares[1].sum()
        singular /= singular.sum()
        rank = np.exp(-(singular * np.log(singular)).sum()) if len(singular) else 0.0
        shares = squares[1] / variance if variance else shares
        dims = 1 + int(np.searchsorted(shares.cumsum(), 0.95 - 1e-12)) if variance else 0
    size = sum(own.weight * own.part.size for own in parts)
    ratio = (sum(own.weight * own.part.moved for own in parts) / size) ** 0.5 if size else np.nan
    sizes = _median(parts, read == rows), max(own.norms.max(initial=0) for own in parts)
    return (rows, read, *sizes, ratio, rank, dims, _cosine(parts), read == rows), shares


def health_of(step: int, hot: Part, rare: Part) -> Health:
    """Rows that are not finite are left out."""
    read, dim = len(hot.values) + len(rare.values), hot.values.shape[1]
    by_columns = dim <= read and read * dim * dim <= _MOST_WORK
    both = [_sums(part, by_columns) for part in (hot, rare)]
    points, spectrum = [], [np.zeros(0, COMPONENT)]
    for group, parts in zip(GROUPS, (both, both[:1], both[1:]), strict=True):
        if any(len(own.norms) for own in parts):
            point, shares = _group(parts)
            points.append((step, group, *point))
            own = np.empty(min(len(shares), _MOST_COMPONENTS), COMPONENT)
            own["group"], own["component"] = group, np.arange(1, len(own) + 1)
            own["share"] = shares[: len(own)]
            spectrum.append(own)
    return Health(np.array(points, POINT), np.concatenate(spectrum))
