"""Per-row state whose size follows the rows touched, not the rows that a table has."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz import _native
from recviz._hashing import SPREAD
from recviz.capture._arrays import bounds, sort, take, where, where_sampled
from recviz.capture._column import Column

_ABSENT = -1
_LEAST_CAPACITY = 256


def in_range(ids: Tensor, rows: int) -> Tensor:
    """The ids within [0, rows), as int64."""
    low, high = bounds(ids)
    return (ids[(ids >= 0) & (ids < rows)] if low < 0 or high >= rows else ids).long()


def redirected(ids: Tensor, rows: int) -> Tensor:
    """The rows that a fused kernel reaches: it sends every id out of range to row 0."""
    return ids.masked_fill(ids >= rows, 0).clamp_(min=0)


class Admitted(NamedTuple):
    # Each id's slot; negative for a row outside the sample.
    slots: Tensor
    # The positions of the ids whose rows were not held before this call.
    arrivals: Tensor
    # The slots of those rows.
    added: slice


class RowStore:
    """Columns of values for the rows seen so far, each row in a slot of its own.

    Slots are found through a direct map while that is small beside the rows held or within
    `direct_rows`, and otherwise through an open-addressing hash table. `make_room(store, bytes)`
    is asked before the store grows, and may `thin` any store, this one included.
    """

    def __init__(
        self,
        rows: int,
        columns: dict[str, Tensor],
        direct_rows: int,
        make_room: Callable[[RowStore, int], None] | None = None,
    ) -> None:
        """`columns` holds an empty tensor of each column's dtype, trailing shape and device."""
        self.size = 0
        self.level = 0
        self._table_rows = rows
        self._direct_rows = direct_rows
        self._make_room = make_room
        device = next(iter(columns.values())).device
        columns = {"row": torch.empty(0, dtype=torch.int64, device=device), **columns}
        self._columns = {name: Column(empty) for name, empty in columns.items()}
        self._map = torch.full((2,), _ABSENT, dtype=torch.int32, device=device)
        self._direct = False
        self._measure()

    def __getitem__(self, column: str) -> Tensor:
        """A view of a column's filled slots. The column `row` says which row each slot is."""
        return self._columns[column].values[: self.size]

    @property
    def device(self) -> torch.device:
        return self._map.device

    def whole(self, column: str) -> Tensor:
        """A column with its empty slots, for a compiled loop to fill."""
        return self._columns[column].values

    def _measure(self) -> None:
        """Must follow every change of the tensors that are held."""
        self.capacity = len(self.whole("row"))
        self.nbytes = self._map.nbytes + sum(c.values.nbytes for c in self._columns.values())
        self._compiled: np.ndarray | None = None

    def _for_loops(self) -> np.ndarray:
        """The `Store` of `loops.c`."""
        if self._compiled is None:
            rows, bits = self.whole("row"), len(self._map).bit_length() - 1
            shape = [0, len(rows), self.level, self._table_rows, 0 if self._direct else bits]
            places = [_native.address(self._map, 4), _native.address(rows, 8)]
            self._compiled = np.array(shape + places, np.int64)
        self._compiled[0] = self.size
        return self._compiled

    def move(self, device: torch.device) -> None:
        if device != self.device:
            self._map = self._map.to(device)
            self._columns = {name: Column(self.whole(name).to(device)) for name in self._columns}
            self._measure()

    def widen(self, column: str, dtype: torch.dtype) -> None:
        """Let `column` hold values of `dtype` without rounding."""
        held = self.whole(column)
        if (wider := torch.promote_types(held.dtype, dtype)) != held.dtype:
            self._columns[column] = Column(held.to(wider))
            self._measure()

    def find(self, rows: Tensor) -> Tensor:
        """The int32 slot of each of the int64 `rows`, which are in range; negative if not held."""
        if _native.serves(self._map):
            slots = self._map.new_empty(len(rows))
            _native.find(self._for_loops(), rows.contiguous(), len(rows), slots)
            return slots
        if self._direct:
            return self._map.index_select(0, rows)
        at = self._home(rows)
        slots = self._map.index_select(0, at)
        held = self.whole("row")
        unsure = where(slots >= 0)
        while len(unsure):
            unsure = unsure[held.index_select(0, slots[unsure]) != rows[unsure]]
            at[unsure] = onward = (at[unsure] + 1) & (len(self._map) - 1)
            slots[unsure] = next_slots = self._map.index_select(0, onward)
            unsure = unsure[next_slots >= 0]
        return slots

    def in_order(self) -> tuple[Tensor, Tensor]:
        """The rows held, rising, and their slots."""
        if self._direct and self.size > self._table_rows // 16:
            rows = where(self._map >= 0)
            return rows, take(self._map, rows)
        rows = sort(self["row"])
        return rows, self.find(rows)

    def admit(self, rows: Tensor, distinct: bool = False) -> Admitted:
        """Like `find`, but sampled rows that are new get a slot, with zeros in every column."""
        while True:
            level, slots = self.level, self.find(rows)
            arrivals = where(slots == _ABSENT)
            if level:
                arrivals = take(arrivals, where_sampled(rows.index_select(0, arrivals), level))
            if not len(arrivals):
                return Admitted(slots, arrivals, slice(self.size, self.size))
            arriving = rows.index_select(0, arrivals)
            fresh = arriving if distinct else self._distinct(arriving)
            self.reserve(self.size + len(fresh))
            if level == self.level:
                break
        added = slice(self.size, self.size + len(fresh))
        self.whole("row")[added] = fresh
        self.size = added.stop
        self._enter(added)
        slots.index_copy_(0, arrivals, self.find(arriving))
        return Admitted(slots, arrivals, added)

    def claim(self, ids: Tensor, redirects: bool = False) -> Iterator[slice]:
        """Admit `ids`, yielding the slots added, which last only until the next are yielded.

        An id out of range is left out, or if the table `redirects`, stands for row 0.
        """
        if _native.serves(ids) and _native.serves(self._map):
            ids = ids.long().contiguous()
            count, stray = len(ids), 0 if redirects else -1
            yield from self.fill(count, lambda *start: _native.claim(*start, ids, count, stray))
            return
        ids = redirected(ids, self._table_rows) if redirects else ids
        yield self.admit(in_range(ids, self._table_rows).to(self.device)).added

    def fill(self, count: int, loop: Callable[[np.ndarray, int], int]) -> Iterator[slice]:
        """Run a compiled `loop(store, start)` over `count` ids, growing whenever it stops short."""
        done = 0
        while True:
            store, before = self._for_loops(), self.size
            done = loop(store, done)
            self.size = int(store[0])
            yield slice(before, self.size)
            if done == count:
                return
            self.reserve(self.size + 1)

    def thin(self) -> None:
        """Halve the share of rows that are kept."""
        self.level += 1
        kept = where_sampled(self["row"], self.level)
        for column in self._columns.values():
            column.keep(kept)
        self.size = self.capacity = len(kept)
        self._index()

    def clear(self) -> None:
        """Forget every row but keep the memory, so that new slots no longer hold zeros."""
        self.size = 0
        self._index()

    def _distinct(self, absent: Tensor) -> Tensor:
        if not self._direct:
            return torch.unique_consecutive(sort(absent))
        # Where a row repeats, one of its positions is written last. That avoids a sort.
        positions = torch.arange(len(absent), dtype=torch.int32, device=self.device)
        self._map.scatter_(0, absent, positions)
        distinct = take(absent, where(take(self._map, absent) == positions))
        self._map.index_fill_(0, distinct, _ABSENT)
        return distinct

    def _map_size(self, capacity: int) -> int:
        hashed = 1 << (2 * capacity + 1).bit_length()  # At most half full.
        return self._table_rows if self._table_rows <= max(hashed, self._direct_rows) else hashed

    def reserve(self, size: int) -> None:
        capacity = self.capacity
        if size <= capacity:
            return
        # A sample holds within a few percent of its share of the table's rows.
        likely = (self._table_rows >> self.level) * 33 // 32
        wanted = max(size, capacity + max(capacity // 4, min(capacity, 1024)), _LEAST_CAPACITY)
        capacity = min(wanted, self._table_rows, likely if size <= likely else wanted)
        if self._make_room is not None:
            level = self.level
            slot_bytes = sum(column.entry_bytes for column in self._columns.values())
            self._make_room(
                self, capacity * slot_bytes + 4 * self._map_size(capacity) - self.nbytes
            )
            if level != self.level:
                return
        try:
            for column in reversed(self._columns.values()):  # The capacity is that of the first.
                column.grow(capacity, self.size)
        finally:
            self._measure()
        size = self._map_size(capacity)
        if (size, size == self._table_rows) != (len(self._map), self._direct):
            self._index()

    def _index(self) -> None:
        size = self._map_size(self.capacity)
        self._direct = size == self._table_rows
        if size != len(self._map):
            self._map = self._map.new_empty(size)
        self._map.fill_(_ABSENT)
        self._measure()
        self._enter(slice(0, self.size))

    def _home(self, rows: Tensor) -> Tensor:
        bits = len(self._map).bit_length() - 1
        return ((rows * SPREAD) >> (64 - bits)).bitwise_and_(len(self._map) - 1)

    def _enter(self, span: slice) -> None:
        if _native.serves(self._map):
            _native.enter(self._for_loops(), span.start)
            return
        rows = self.whole("row")[span]
        slots = torch.arange(span.start, span.stop, dtype=torch.int32, device=self.device)
        if self._direct:
            self._map.scatter_(0, rows, slots)
            return
        at = self._home(rows)
        while len(slots):
            free = where(self._map.index_select(0, at) == _ABSENT)
            self._map.scatter_(0, at[free], slots[free])
            waiting = where(self._map.index_select(0, at) != slots)
            at, slots = (at[waiting] + 1) & (len(self._map) - 1), slots[waiting]
