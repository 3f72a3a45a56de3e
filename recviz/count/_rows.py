"""Per-row state whose size follows the rows touched, not the rows that a table has."""

from __future__ import annotations

import ctypes
import mmap
import sys
from bisect import bisect_right
from contextlib import suppress
from typing import Any

import numpy as np

from recviz import _native
from recviz._native import Struct, address, integers
from recviz.count._records import NO_ID, IdPairs
from recviz.count._samplers import SPREAD, distinct, in_sample, mix

_ABSENT = -1
_LEAST_CAPACITY = 256
# From this many bytes, records get pages of their own, which Linux can extend without a copy.
_MAPPED = 1 << 18 if sys.platform == "linux" else float("inf")
# Touching memory for the first time costs more than anything else that recviz does to a new row,
# and a third as much in pages of this size.
_HUGE_PAGE = 1 << 21
_BLOCK = 1 << 14
# Fewer rows than this say too little of the others, so the sample stops thinning at so many.
_LEAST_ROWS = 16
_KEYS = (1 << 62) - 1


class RowStore(Struct):
    """A record for each row seen so far, or after `thin`, for a sample of them.

    A record's slot is found through a direct map while that is small beside the rows held or within
    `direct_rows`, and otherwise through an open-addressing hash table.
    """

    _fields_ = integers("size capacity level rows _bits _width _map_at _slots_at bitmap")

    def __init__(
        self, rows: int, columns: list[tuple[Any, ...]], direct_rows: int, *, claims: bool = False
    ) -> None:
        """A store that `claims` keeps a bit for each row it has `seen`, if that is small."""
        kind = np.dtype([("row", np.int64), *columns], align=True)
        super().__init__(rows=rows, _width=kind.itemsize)
        self._direct_rows = direct_rows
        # The most records that it may `grow` to.
        self.most = rows
        self._slots = np.zeros(0, kind)
        self._pages: mmap.mmap | None = None
        self._map = np.zeros(0, np.int32)
        self.seen = np.zeros(rows // 64 + 1 if claims and rows <= 32 * direct_rows else 0, "u8")
        self.bitmap = address(self.seen) if len(self.seen) else 0
        self._index()

    @property
    def records(self) -> np.ndarray:
        """A view, which must be dropped soon: records cannot grow in place while it lives."""
        return self._slots[: self.size]

    def limit(self, nbytes: int, least: int) -> None:
        """Let it grow to `nbytes`, or to `least` records if that is more."""
        fitting = bisect_right(range(min(self.rows, nbytes) + 1), nbytes, key=self.bytes_at) - 1
        self.most = min(max(fitting, least), self.rows)

    def bytes_at(self, capacity: int) -> int:
        return int(capacity * self._width + 4 * self._map_size(capacity) + self.seen.nbytes)

    def has_room(self, more: int = 1) -> bool:
        return bool(self.capacity >= min(self.size + more, self.rows))

    def find(self, rows: np.ndarray) -> np.ndarray:
        """The slot of each of the int64 `rows`, which are in range; negative if not held."""
        if _native.built:
            rows, slots = np.ascontiguousarray(rows), np.empty(len(rows), np.int32)
            _native.find(ctypes.addressof(self), address(rows), len(rows), address(slots))
            return slots
        at = self._home(rows)
        unsure = np.flatnonzero(self._map[at] >= 0) if self._bits else at[:0]
        while len(unsure := unsure[self._slots["row"][self._map[at[unsure]]] != rows[unsure]]):
            at[unsure] = (at[unsure] + 1) % len(self._map)
            unsure = unsure[self._map[at[unsure]] >= 0]
        return np.asarray(self._map[at])

    def in_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows held, rising, and their slots."""
        if not self._bits and self.size > self.rows // 16:
            rows = np.flatnonzero(self._map >= 0)
            return rows, self._map.take(rows)
        rows = np.sort(self.records["row"])
        return rows, self.find(rows)

    def add(self, rows: np.ndarray) -> np.ndarray:
        """Records for distinct rows that have none, as a view for the caller to fill."""
        first = self.size
        if not self.has_room(len(rows)):
            self.reserve(max(self._capacity_for(len(rows)), first + len(rows)))
        self._slots["row"][first : first + len(rows)] = rows
        self.size += len(rows)
        self._enter(first)
        return self.records[first:]

    def claim(
        self, ids: np.ndarray, redirect_to: int, source: tuple[int, int, int] = (0, 0, 0)
    ) -> int:
        """Add the sampled rows that are new. Returns how many `ids` there was room for.

        An id out of range stands for the row `redirect_to`, or if that is -1, for none. The
        compiled loop can fill each record from `source`: the address, stride and width of the
        table's rows.
        """
        if _native.built:
            return _native.claim(
                ctypes.addressof(self), address(ids), len(ids), redirect_to, *source
            )
        rows = np.where((ids >= 0) & (ids < self.rows), ids, redirect_to)
        new = np.flatnonzero((rows >= 0) & in_sample(rows, self.level))
        new = new[self.find(rows[new]) < 0]
        room = self.capacity - self.size if self.capacity < self.rows else len(new)
        self.add(np.unique(rows[new[:room]]))
        return int(new[room]) if room < len(new) else len(ids)

    def insert(self, rows: np.ndarray, values: np.ndarray) -> int:
        """Add the sampled rows that are new, each with its first `value`, for as long as they fit.

        Returns how many of the `rows` it has been through.
        """
        if _native.built:
            arrays = address(rows), len(rows), address(values), values.itemsize * values.shape[1]
            return _native.insert(ctypes.addressof(self), *arrays)
        new = np.flatnonzero(in_sample(rows, self.level) & (self.find(rows) < 0))
        new = np.sort(new[np.unique(rows[new], return_index=True)[1]])
        room = self.capacity - self.size
        taken = rows[new[:room]]
        self.add(taken)["value"] = values[new[:room]]
        if len(self.seen):
            np.bitwise_or.at(self.seen, taken >> 6, (1 << (taken & 63)).view(np.uint64))
        return int(new[room]) if room < len(new) else len(rows)

    def grow(self, more: int) -> bool:
        """Make room for `more` rows, unless that would pass its limit."""
        if not self.has_room(more) and self.capacity < self.most:
            self.reserve(self._capacity_for(more))
        return self.has_room(more)

    def _capacity_for(self, more: int) -> int:
        """With some to spare."""
        size = self.size
        wanted = max(size + more, size + max(size // 4, min(size, 8192)), _LEAST_CAPACITY)
        if wanted * self._width > 2 * _HUGE_PAGE:
            wanted = (wanted * self._width // _HUGE_PAGE + 1) * _HUGE_PAGE // self._width
        # A sample holds within a few percent of its share of the table's rows.
        likely = (self.rows >> self.level) * 33 // 32 + 2048
        return int(min(wanted, self.most, likely if size + more <= likely else wanted))

    def reserve(self, capacity: int) -> None:
        self._resize(capacity)
        if self._map_size(capacity) != len(self._map):
            self._index()

    def thin(self, level: int, spared: np.ndarray) -> None:
        """Keep only the rows `in_sample` at `level`, and the `spared` ones."""
        self.level = level
        kept = in_sample(self.records["row"], self.level)
        slots = self.find(spared)
        kept[slots[slots >= 0]] = True
        slots = np.flatnonzero(kept)
        plain = self._slots.view(f"V{self._width}")  # Copied whole, and not field by field.
        for start in range(int(kept.argmin()) if len(kept) else 0, len(slots), _BLOCK):
            some = slots[start : start + _BLOCK]
            plain[start : start + len(some)] = plain.take(some)
        del plain
        self.size = len(slots)
        self._index()

    def clear(self) -> None:
        """Forget every row, but keep the memory."""
        self.size = 0
        self.seen.fill(0)
        self._index()

    def _resize(self, capacity: int) -> None:
        kind, nbytes = self._slots.dtype, capacity * self._width
        if nbytes > 2 * _HUGE_PAGE:
            nbytes += -nbytes % _HUGE_PAGE
        if self._pages is not None:
            # Pages may move, so Python refuses to resize them while any view is alive.
            self._slots = np.zeros(0, kind)
            try:
                with suppress(BufferError):
                    self._pages.resize(nbytes)
            finally:
                self._slots = np.frombuffer(self._pages, kind, len(self._pages) // self._width)
        if len(self._slots) < capacity:
            old = self.records
            if nbytes < _MAPPED:
                self._pages, self._slots = None, np.empty(capacity, kind)
            else:
                self._pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
                with suppress(OSError):
                    self._pages.madvise(mmap.MADV_HUGEPAGE)
                self._slots = np.frombuffer(self._pages, kind, capacity)
            self.records.view(np.uint8)[:] = old.view(np.uint8)
        self.capacity = capacity
        self.link("_slots")

    def _map_size(self, capacity: int) -> int:
        hashed = 1 << (2 * capacity + 1).bit_length()  # At most half full.
        return max(self.rows, 1) if self.rows <= max(hashed, self._direct_rows) else hashed

    def _index(self) -> None:
        size = self._map_size(self.capacity)
        if size != len(self._map):
            self._map = np.empty(size, np.int32)
        self._map.fill(_ABSENT)
        self.link("_map")
        self._bits = size.bit_length() - 1 if size < self.rows else 0
        self._enter(0)

    def _home(self, rows: np.ndarray) -> np.ndarray:
        return (rows * SPREAD >> (64 - self._bits)) & (len(self._map) - 1) if self._bits else rows

    def _enter(self, first: int) -> None:
        if _native.built:
            _native.enter(ctypes.addressof(self), first)
            return
        at, slots = self._home(self.records["row"][first:]), np.arange(first, self.size)
        while len(slots):
            free = self._map[at] == _ABSENT
            self._map[at[free]] = slots[free]
            waiting = self._map[at] != slots
            at, slots = (at[waiting] + 1) % len(self._map), slots[waiting]


def _key(ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return mix(mix(ids) + rows) & _KEYS


class PairCounts:
    """Where ids are remapped: counts about `most` pairs of an id and its row, for some rows."""

    def __init__(self, most: int, padding: int | None) -> None:
        self._padding = padding
        self._most, self._level, self._is_full = most, 0, False
        self._store = RowStore(_KEYS + 1, [("id", "i8"), ("to", "i8"), ("lookups", "i8")], 0)

    def add(self, ids: np.ndarray, rows: np.ndarray) -> None:
        if self._level or self._padding is not None:
            sampled = np.flatnonzero(in_sample(rows, self._level) & (rows != self._padding))
            ids, rows = ids[sampled], rows[sampled]
        slots = self._store.find(_key(ids, rows))
        if len(new := np.flatnonzero(slots < 0)):
            slots[new] = self._admit(ids[new] if not self._is_full else NO_ID, rows[new])
        np.add.at(self._store.records["lookups"], slots, 1)
        while self._store.size > self._most and not self._is_full:
            self._thin()

    def _admit(self, ids: np.ndarray | int, rows: np.ndarray) -> np.ndarray:
        store, keys = self._store, _key(np.broadcast_to(ids, len(rows)), rows)
        store.add(distinct(keys[store.find(keys) < 0]))["lookups"] = 0
        slots = store.find(keys)
        store.records["id"][slots], store.records["to"][slots] = ids, rows
        return slots

    def _thin(self) -> None:
        records = self._store.records
        kept = records[in_sample(records["to"], self._level + 1)]
        self._is_full = len(distinct(kept["to"])) < _LEAST_ROWS
        if not self._is_full:
            self._level += 1
            self._store.clear()
            self._store.add(kept["row"])[:] = kept

    def pairs(self) -> IdPairs:
        records = self._store.records
        ids, rows, lookups = (records[name].copy() for name in ("id", "to", "lookups"))
        return IdPairs(ids, rows, lookups, self._level)
