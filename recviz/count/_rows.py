"""Per-row state whose size follows the rows touched, not the rows that a table has."""

from __future__ import annotations

import ctypes
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from recviz import _native
from recviz._native import address
from recviz.count._hashing import SPREAD, in_sample

_ABSENT = -1
_LEAST_CAPACITY = 256
# From this many bytes, records get pages of their own, which Linux can extend without a copy.
_MAPPED = 1 << 18 if sys.platform == "linux" else float("inf")
# Touching memory for the first time costs more than anything else that recviz does to a new row,
# and a third as much in pages of this size.
_HUGE_PAGE = 1 << 21
_BLOCK = 1 << 14


def integers(names: str) -> list[tuple[str, Any]]:
    """Fields of a structure of `loops.c`, where addresses are integers too."""
    return [(name, ctypes.c_int64) for name in names.split()]


def touch(array: np.ndarray) -> None:
    """Have the system hand over the array's memory now. Another thread may be writing to it."""
    if _native.built:
        _native.touch(address(array), array.nbytes)


class RowStore(ctypes.Structure):
    """A record for each row seen so far, or after `thin`, for a sample of them.

    A record's slot is found through a direct map while that is small beside the rows held or within
    `direct_rows`, and otherwise through an open-addressing hash table. The store never grows by
    itself: its owner calls `reserve`.
    """

    _fields_ = integers("size capacity halvings rows _bits _width _map_at _records_at _seen_at")

    def __init__(
        self, rows: int, columns: list[tuple[Any, ...]], direct_rows: int, *, claims: bool = False
    ) -> None:
        """A store that `claims` keeps a bit for each row, if that is no larger than a map."""
        kind = np.dtype([("row", np.int64), *columns], align=True)
        super().__init__(rows=rows, _width=kind.itemsize)
        self._direct_rows = direct_rows
        self._slots = np.zeros(0, kind)
        self._pages: mmap.mmap | None = None
        self._map = np.zeros(0, np.int32)
        self._seen = np.zeros(rows // 64 + 1 if claims and rows <= 32 * direct_rows else 0, "u8")
        self._seen_at = address(self._seen) if len(self._seen) else 0
        self._index()

    @property
    def records(self) -> np.ndarray:
        """A view, which must be dropped soon: records cannot grow in place while it lives."""
        return self._slots[: self.size]

    @property
    def spare(self) -> np.ndarray:
        return self._slots[self.size :]

    @property
    def nbytes(self) -> int:
        return self.bytes_at(self.capacity)

    def bytes_at(self, capacity: int) -> int:
        return int(capacity * self._width + 4 * self._map_size(capacity) + self._seen.nbytes)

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
            self.reserve(self.capacity_for(len(rows)))
        self._slots["row"][first : first + len(rows)] = rows
        self.size += len(rows)
        self._enter(first)
        return self.records[first:]

    def claim(self, ids: np.ndarray, stray: int, source: tuple[int, int, int] = (0, 0, 0)) -> int:
        """Add the sampled rows that are new. Returns how many `ids` there was room for.

        An id out of range stands for the row `stray`, or if that is -1, for none. The compiled loop
        can fill each record from `source`: the address, stride and width of the table's rows.
        """
        if _native.built:
            return _native.claim(ctypes.addressof(self), address(ids), len(ids), stray, *source)
        rows = np.where((ids >= 0) & (ids < self.rows), ids, stray)
        new = np.flatnonzero((rows >= 0) & in_sample(rows, self.halvings))
        new = new[self.find(rows[new]) < 0]
        room = self.capacity - self.size if self.capacity < self.rows else len(new)
        self.add(np.unique(rows[new[:room]]))
        return int(new[room]) if room < len(new) else len(ids)

    def capacity_for(self, more: int) -> int:
        """What to `reserve` for `more` rows, with some to spare."""
        size = self.size
        wanted = max(size + more, size + max(size // 4, min(size, 8192)), _LEAST_CAPACITY)
        if wanted * self._width > 2 * _HUGE_PAGE:
            wanted = (wanted * self._width // _HUGE_PAGE + 1) * _HUGE_PAGE // self._width
        # A sample holds within a few percent of its share of the table's rows.
        likely = (self.rows >> self.halvings) * 33 // 32 + 2048
        return int(min(wanted, self.rows, likely if size + more <= likely else wanted))

    def reserve(self, capacity: int) -> None:
        self._resize(capacity)
        if self._map_size(capacity) != len(self._map):
            self._index()

    def thin(self, halvings: int, spared: np.ndarray) -> None:
        """Keep only the rows `in_sample` at `halvings`, and the `spared` ones."""
        self.halvings = halvings
        kept = in_sample(self.records["row"], self.halvings)
        slots = self.find(spared)
        kept[slots[slots >= 0]] = True
        slots = np.flatnonzero(kept)
        plain = self._slots.view(f"V{self._width}")  # Copied whole, and not field by field.
        for start in range(int(kept.argmin()) if len(kept) else 0, len(slots), _BLOCK):
            some = slots[start : start + _BLOCK]
            plain[start : start + len(some)] = plain.take(some)
        del plain
        self.size = len(slots)
        self._resize(min(self.capacity, self.size + self.size // 16 + _LEAST_CAPACITY))
        self._index()

    def clear(self) -> None:
        """Forget every row, but keep the memory."""
        self.size = 0
        self._seen.fill(0)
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
        if len(self._slots) < capacity or self._slots.nbytes > nbytes:
            old = self.records
            if nbytes < _MAPPED:
                self._pages, self._slots = None, np.empty(capacity, kind)
            else:
                self._pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
                with suppress(OSError):
                    self._pages.madvise(mmap.MADV_HUGEPAGE)
                self._slots = np.frombuffer(self._pages, kind, capacity)
            self.records.view(np.uint8)[:] = old.view(np.uint8)
        self.capacity, self._records_at = capacity, address(self._slots)

    def _map_size(self, capacity: int) -> int:
        hashed = 1 << (2 * capacity + 1).bit_length()  # At most half full.
        return max(self.rows, 1) if self.rows <= max(hashed, self._direct_rows) else hashed

    def _index(self) -> None:
        size = self._map_size(self.capacity)
        if size != len(self._map):
            self._map = np.empty(size, np.int32)
        self._map.fill(_ABSENT)
        self._map_at = address(self._map)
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
