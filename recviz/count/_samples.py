"""The bounded lists that counting appends to: samples of a table's rows and of its lookups."""

from __future__ import annotations

import ctypes

import numpy as np

from recviz._native import address
from recviz.count._hashing import in_sample, in_trace, mix
from recviz.count._reuse import previous_of, reuse_distances
from recviz.count._rows import integers
from recviz.count._summary import ReuseTrace

# The compiled loop counts this many ids at a time, without looking for room.
BATCH = 512
_LEAST_SPARE = 4096
# A sample holds this many entries for each touched row, so that steps alone do not make it grow.
_LOOKUPS_PER_ROW, _LEAST_LOOKUPS = 4, 32768
_TRACE_PER_ROW, _LEAST_TRACE = 16, 65536
# A trace follows at most this many rows. With fewer than the least, the error of a cache's hit rate
# passes a point, so it forgets steps instead.
_MOST_ROWS, _LEAST_ROWS = 1 << 17, 1 << 15
# Of the entries that a trace forgets, the reuse distance is measured for this many at first, and
# in the long run for one in this many.
_FIRST_QUERIES, _QUERY_EVERY = 2048, 512


class List(ctypes.Structure):
    """Integers, or pairs of them.

    It is full from `capacity` on, and has room for a BATCH more.
    """

    _fields_ = integers("size capacity halvings _items_at")
    _shape: tuple[int, ...] = ()

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most
        self._items = np.zeros((0, *self._shape), np.int64)
        self._lent = False

    @property
    def items(self) -> np.ndarray:
        return self._items[: self.size]

    def lend(self) -> np.ndarray:
        """`items`, as a view that will never change. Otherwise their memory is used again."""
        self._lent = True
        return self.items

    @property
    def is_full(self) -> bool:
        return bool(self.size >= self.capacity)

    def replace(self, items: np.ndarray, most: int) -> None:
        """Hold `items`. The list is full again when it has doubled, or has passed `most`."""
        self.capacity = max(min(2 * len(items) + _LEAST_SPARE, most + 1), len(items) + 1)
        self._hold(items, self.capacity)

    def _hold(self, items: np.ndarray, room: int) -> None:
        if self._lent or len(self._items) < room + BATCH:
            self._items, self._lent = np.empty((room + BATCH, *self._shape), np.int64), False
        self._items[: len(items)] = items
        self.size, self._items_at = len(items), address(self._items)

    def extend(self, items: np.ndarray) -> None:
        if self.size + len(items) > len(self._items):
            self._hold(self.items, self.size + len(items))
        self._items[self.size : self.size + len(items)] = items
        self.size += len(items)


class RowSample(List):
    """The touched rows that are `in_sample`."""

    def make_room(self, halvings: int) -> None:
        """Thin the sample until it fits, and at least as often as the counts were."""
        rows = self.items
        while len(rows) > self.most or self.halvings < halvings:
            self.halvings += 1
            rows = rows[in_sample(rows, self.halvings)]
        self.replace(rows, self.most)


class LookupSampler(List):
    """One lookup, at a pseudo-random place, of every 2**halvings: its local row and its step."""

    _shape = (2,)

    def make_room(self, touched: int) -> None:
        most, pairs = min(max(_LOOKUPS_PER_ROW * touched, _LEAST_LOOKUPS), self.most), self.items
        while len(pairs) > most:
            self.halvings += 1
            firsts = np.arange(0, len(pairs), 2)
            chosen = firsts + (mix(firsts + (self.halvings << 32)) & 1)
            pairs = pairs.take(chosen[chosen < len(pairs)], axis=0)
        self.replace(pairs, most)


class TraceSampler(List):
    """Keeps a ReuseTrace within `most` entries: by following fewer rows, and then fewer steps."""

    _shape = (2,)

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._first_step = 0
        self._reuse: dict[int, float] = {}
        self._times_forgotten = 0

    def make_room(self, touched: int) -> None:
        """`touched` is how many distinct rows the table has had."""
        most, pairs = min(max(_TRACE_PER_ROW * touched, _LEAST_TRACE), self.most), self.items
        while touched >> self.halvings > min(self.most // 16, _MOST_ROWS):
            pairs = self._halve(pairs)
        # With any less to spare, the next call would come too soon.
        while len(pairs) > most * 7 // 8:
            cut = int(pairs[-(most // 2), 1])
            spare_rows = touched >> self.halvings > min(self.most // 64, _LEAST_ROWS)
            halve = spare_rows or cut <= self._first_step
            pairs = self._halve(pairs) if halve else self._forget_before(pairs, cut)
        self.replace(pairs, most)

    def _halve(self, pairs: np.ndarray) -> np.ndarray:
        self.halvings += 1
        return pairs.compress(in_trace(pairs[:, 0], self.halvings), axis=0)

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
        scale, again = 1 << self.halvings, start + np.flatnonzero(previous[start:] >= 0)
        self._reuse[-1] = self._reuse.get(-1, 0) + (len(previous) - start - len(again)) * scale
        wanted = max(_FIRST_QUERIES // self._times_forgotten, len(again) // _QUERY_EVERY)
        count = min(wanted + 1, len(again))
        chosen = again[((np.arange(count) + 0.5) * len(again) / max(count, 1)).astype(int)]
        distances = reuse_distances(previous, chosen) * scale + scale // 2
        spare_bits = (np.frexp(distances)[1] - 7).clip(min=0)  # Within 1%, and few distinct values.
        rounded, times = np.unique(distances >> spare_bits << spare_bits, return_counts=True)
        for distance, some in zip(rounded.tolist(), times.tolist(), strict=True):
            self._reuse[distance] = self._reuse.get(distance, 0) + some * len(again) * scale / count

    def trace(self) -> ReuseTrace:
        rows, steps = self.lend().T
        reuse = np.array(sorted(self._reuse.items()), dtype=np.float64).reshape(-1, 2)
        distances, lookups = reuse[:, 0].astype(np.int64), reuse[:, 1].copy()
        return ReuseTrace(steps, rows, self.halvings, self._first_step, distances, lookups)
