"""A trace of the rows that are looked up, and how soon they come again."""

from __future__ import annotations

import numpy as np

from recviz import _native
from recviz._native import address
from recviz.count._records import EarlierReuse, ReuseTrace
from recviz.count._samplers import HashSample, in_even_sample

# With fewer queries than one in this many entries, a scan for each beats answering them all.
_SPARSE = 64
# A trace holds this many entries for each touched row, so that steps alone do not make it grow.
_TRACE_PER_ROW, _LEAST_TRACE = 16, 65536
# A trace follows at most this many rows. With fewer than the least, the error of a cache's hit rate
# passes a point, so it forgets steps instead.
_MOST_ROWS, _LEAST_ROWS = 1 << 17, 1 << 15
# Of the entries that a trace forgets, the reuse distance is measured for this many at first, and
# in the long run for one in this many.
_FIRST_QUERIES, _QUERY_EVERY = 2048, 512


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
        clear, is_set = arranged & (1 << bit) == 0, values & (1 << bit) != 0
        np.cumsum(clear, out=zeros[1:])
        below, above = zeros.take(low), zeros.take(high)
        count += (above - below) * is_set
        low = np.where(is_set, zeros[-1] + low - below, below)
        high = np.where(is_set, zeros[-1] + high - above, above)
        arranged = np.concatenate([arranged.compress(clear), arranged.compress(~clear)])
    return count


class TraceSampler(HashSample):
    """Keeps a ReuseTrace within `most` entries: by following fewer rows, and then fewer steps."""

    def __init__(self, most: int) -> None:
        super().__init__(most, 2)
        self._first_step = 0
        self._reuse: dict[int, float] = {}
        self._times_forgotten = 0

    def keeps(self, items: np.ndarray) -> np.ndarray:
        return in_even_sample(items[:, 0], self.level)

    def make_room_for(self, touched: int) -> None:
        """`touched` is how many distinct rows the table has had."""
        most, pairs = min(max(_TRACE_PER_ROW * touched, _LEAST_TRACE), self.most), self.items
        while touched >> self.level > min(self.most // 16, _MOST_ROWS):
            pairs = self.halved(pairs)
        # With any less to spare, the next call would come too soon.
        while len(pairs) > most * 7 // 8:
            cut = int(pairs[-(most // 2), 1])
            spare_rows = touched >> self.level > min(self.most // 64, _LEAST_ROWS)
            halve = spare_rows or cut <= self._first_step
            pairs = self.halved(pairs) if halve else self._forget_before(pairs, cut)
        self.replace(pairs, most)

    def _forget_before(self, pairs: np.ndarray, step: int) -> np.ndarray:
        start, cut = np.searchsorted(pairs[:, 1], [self._first_step, step]).tolist()
        previous = previous_of(pairs[:cut, 0])
        self._measure_reuse(previous, start)
        # One more, where the rows that have no previous entry can point.
        kept = np.ones(len(pairs) + 1, dtype=bool)
        kept[previous] = False
        self._first_step = step
        return pairs.compress(kept[:-1], axis=0)

    def _measure_reuse(self, previous: np.ndarray, start: int) -> None:
        """Measuring every entry would cost more than all the rest of tracking."""
        self._times_forgotten += 1
        scale, again = 1 << self.level, start + np.flatnonzero(previous[start:] >= 0)
        self._reuse[-1] = self._reuse.get(-1, 0) + (len(previous) - start - len(again)) * scale
        wanted = max(_FIRST_QUERIES // self._times_forgotten, len(again) // _QUERY_EVERY)
        count = min(wanted + 1, len(again))
        chosen = again[((np.arange(count) + 0.5) * len(again) / max(count, 1)).astype(int)]
        distances = reuse_distances(previous, chosen) * scale + scale // 2
        spare_bits = (np.frexp(distances)[1] - 7).clip(min=0)  # Within 1%, and few distinct values.
        rounded, times = np.unique(distances >> spare_bits << spare_bits, return_counts=True)
        for distance, some in zip(rounded.tolist(), times.tolist(), strict=True):
            self._reuse[distance] = self._reuse.get(distance, 0) + some * len(again) * scale / count

    def records(self) -> tuple[ReuseTrace, EarlierReuse]:
        rows, steps = self.lend().T
        distances, lookups = np.array(sorted(self._reuse.items()), np.float64).reshape(-1, 2).T
        trace = ReuseTrace(steps, rows, self.level, self._first_step)
        return trace, EarlierReuse.of(distance=distances, lookups=lookups)
