"""Whether some lookups go to the ids that other lookups have made popular.

An id's score is log(1 + its count among the known lookups). Ids that are numbered another way get
the score of a row taken at random. Ids that are numbered alike get that of more known lookups.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# Fewer lookups, or fewer distinct ids among the known ones, say nothing.
_LEAST_LOOKUPS, _LEAST_IDS = 100, 10
# Good traffic must score this many standard errors above chance.
_ERRORS = 6


class _Lift(NamedTuple):
    """How far the mean score is above chance, and the least that would not be noise."""

    value: float
    noise: float


def _lift(known: np.ndarray, ids: np.ndarray, rows: int | None) -> _Lift:
    """Chance is a row of all `rows`. With None, new ids are left out, and it is a known one."""
    distinct, counts = np.unique(known, return_counts=True)
    if len(distinct) < _LEAST_IDS:
        return _Lift(0, np.inf)
    at = np.searchsorted(distinct, ids).clip(max=len(distinct) - 1)
    scores = np.log1p(counts[at] * (distinct[at] == ids))
    scores = scores if rows else scores[scores > 0]
    if len(scores) < _LEAST_LOOKUPS:
        return _Lift(0, np.inf)
    chance = np.log1p(counts).sum() / max(rows or 0, len(distinct))
    return _Lift(float(scores.mean() - chance), _ERRORS * float(scores.std()) / len(scores) ** 0.5)


def _spread(ids: np.ndarray, size: int) -> np.ndarray:
    return ids[np.arange(size) * len(ids) // max(size, 1)]


def _own_lift(ids: np.ndarray, size: int, rows: int | None) -> _Lift:
    """Of the first half by the second, from so many lookups of each."""
    first, second = np.array_split(ids, 2)
    return _lift(_spread(second, size), _spread(first, size), rows)


def familiarity(
    known: np.ndarray, ids: np.ndarray, rows: int | None, must_be_skewed: bool
) -> float | None:
    """About 1 if `ids` are numbered as the `known` are, and 0 or less if not. Both are in order.

    It is None if the known have too little skew to tell by. With `must_be_skewed` also if the `ids`
    have far less, as when every item is scored.
    """
    earlier, later = np.array_split(known, 2)
    good, found = _lift(later, earlier, rows), _lift(later, ids, rows)
    # Fewer lookups than the known have more noise.
    if not good.value > max(good.noise * (len(earlier) / max(len(ids), 1)) ** 0.5, good.noise):
        return None
    if not good.value > found.noise:
        return None
    ratio, size = found.value / good.value, min(len(known), len(ids)) // 2
    if must_be_skewed and ratio < 0.5:
        theirs, own = (_own_lift(each, size, rows) for each in (known, ids))
        return ratio if own.value > max(theirs.value, own.noise) / 2 else None
    return ratio
