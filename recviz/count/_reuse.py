"""How soon the rows of a trace come again."""

from __future__ import annotations

import numpy as np

from recviz import _native
from recviz._native import address

# With fewer queries than one in this many entries, a scan for each beats answering them all.
_SPARSE = 64


def _check(result: int) -> None:
    if result < 0:
        raise MemoryError


def previous_of(rows: np.ndarray) -> np.ndarray:
    """Where each entry's row last appeared, or -1."""
    previous = np.full(len(rows), -1, np.int32)
    if _native.built:
        rows = np.ascontiguousarray(rows, np.int64)
        _check(_native.previous_of(address(rows), len(rows), address(previous)))
        return previous
    bits = len(rows).bit_length()
    if int(rows.max(initial=0)) >> (63 - bits):
        rows = np.unique(rows, return_inverse=True)[1]
    # Sorting with the position in the low bits is several times faster than an argsort.
    keys = np.sort(rows << bits | np.arange(len(rows)))
    ranked, order = keys >> bits, keys & ((1 << bits) - 1)
    previous[order[1:]] = np.where(ranked[1:] == ranked[:-1], order[:-1], -1)
    return previous


def reuse_distances(previous: np.ndarray, at: np.ndarray) -> np.ndarray:
    """For rising positions that have a `previous`, how many distinct rows came in between."""
    distances = np.empty(len(at), np.int64)
    if _native.built:
        arrays = address(previous), len(previous), address(at), len(at), address(distances)
        _check(_native.reuse_distances(*arrays))
    # The entries since a row's last are of distinct rows if their own last is earlier still.
    elif len(at) * _SPARSE < len(previous):
        spans = zip(previous[at].tolist(), at.tolist(), strict=True)
        distances[:] = [np.count_nonzero(previous[last + 1 : end] < last) for last, end in spans]
    else:
        distances[:] = (_smaller_before(previous + 1) - previous - 1)[at]
    return distances


def _smaller_before(values: np.ndarray) -> np.ndarray:
    """For each of the non-negative values, how many earlier ones are smaller.

    Bit by bit from the top, values are partitioned stably, while each keeps the range of earlier
    values that agree with it so far. That is O(n log n) in whole-array steps.
    """
    count, low = np.zeros((2, len(values)), np.int32)
    high, zeros = np.arange(len(values), dtype=np.int32), np.zeros(len(values) + 1, np.int32)
    arranged = values
    for bit in reversed(range(int(values.max(initial=0)).bit_length())):
        clear, own = arranged & (1 << bit) == 0, values & (1 << bit) != 0
        np.cumsum(clear, out=zeros[1:])
        below, above = zeros.take(low), zeros.take(high)
        count += (above - below) * own
        low = np.where(own, zeros[-1] + low - below, below)
        high = np.where(own, zeros[-1] + high - above, above)
        arranged = np.concatenate([arranged.compress(clear), arranged.compress(~clear)])
    return count
