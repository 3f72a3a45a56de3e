"""Per-row state whose size follows the rows touched, not the rows that a table has."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz._hashing import SPREAD, in_sample

_ABSENT = -1
_UNSAMPLED = -2
_LEAST_CAPACITY = 256


# On the CPU, numpy does these several times faster than torch.


def where(mask: Tensor) -> Tensor:
    return (
        torch.from_numpy(np.flatnonzero(mask.numpy())) if mask.is_cpu else mask.nonzero().squeeze(1)
    )


def take(values: Tensor, positions: Tensor) -> Tensor:
    """`values[positions]`, for one-dimensional integers."""
    if values.is_cpu:
        return torch.from_numpy(values.numpy().take(positions.numpy()))
    return values.index_select(0, positions)


def zeros(like: Tensor, length: int) -> Tensor:
    """`length` zero entries of the same kind. numpy asks for huge pages, and touches none."""
    shape = torch.Size((length, *like.shape[1:]))
    if not like.is_cpu or not shape.numel():
        return like.new_zeros(shape)
    return (
        torch.from_numpy(np.zeros(shape.numel() * like.element_size(), np.uint8))
        .view(like.dtype)
        .view(shape)
    )


def sort(values: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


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
        self._columns = {"row": torch.empty(0, dtype=torch.int64, device=device), **columns}
        self._map = torch.full((2,), _ABSENT, dtype=torch.int32, device=device)
        self._direct = False

    def __getitem__(self, column: str) -> Tensor:
        """A view of a column's filled slots. The column `row` says which row each slot is."""
        return self._columns[column][: self.size]

    @property
    def device(self) -> torch.device:
        return self._map.device

    @property
    def nbytes(self) -> int:
        return self._map.nbytes + sum(column.nbytes for column in self._columns.values())

    def move(self, device: torch.device) -> None:
        if device != self.device:
            self._map = self._map.to(device)
            self._columns = {name: column.to(device) for name, column in self._columns.items()}

    def widen(self, column: str, dtype: torch.dtype) -> None:
        """Let `column` hold values of `dtype` without rounding."""
        held = self._columns[column]
        self._columns[column] = held.to(torch.promote_types(held.dtype, dtype))

    def find(self, rows: Tensor) -> Tensor:
        """The int32 slot of each of the int64 `rows`, which are in range; negative if not held."""
        if self._direct:
            return take(self._map, rows)
        at = self._home(rows)
        slots = self._map.index_select(0, at)
        held = self._columns["row"]
        unsure = where(slots >= 0)
        while len(unsure):
            unsure = unsure[held.index_select(0, slots[unsure]) != rows[unsure]]
            at[unsure] = onward = (at[unsure] + 1) & (len(self._map) - 1)
            slots[unsure] = next_slots = self._map.index_select(0, onward)
            unsure = unsure[next_slots >= 0]
        return slots

    def admit(self, rows: Tensor, distinct: bool = False) -> Admitted:
        """Like `find`, but sampled rows that are new get a slot, with zeros in every column."""
        while True:
            level, slots = self.level, self.find(rows)
            arrivals = where(slots == _ABSENT)
            if level and not self._direct:
                arrivals = arrivals[in_sample(rows[arrivals], level)]
            if not len(arrivals):
                return Admitted(slots, arrivals, slice(self.size, self.size))
            arriving = take(rows, arrivals)
            fresh = arriving if distinct else self._distinct(arriving)
            self.reserve(self.size + len(fresh))
            if level == self.level:
                break
        added = slice(self.size, self.size + len(fresh))
        self._columns["row"][added] = fresh
        self.size = added.stop
        self._enter(added)
        slots.index_copy_(0, arrivals, self.find(arriving))
        return Admitted(slots, arrivals, added)

    def thin(self) -> None:
        """Halve the share of rows that are kept."""
        self.level += 1
        kept = where(in_sample(self["row"], self.level))
        self._columns = {name: self[name].index_select(0, kept) for name in self._columns}
        self.size = len(kept)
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
        capacity = len(self._columns["row"])
        if size <= capacity:
            return
        capacity = min(self._table_rows, max(size, capacity + capacity // 2, _LEAST_CAPACITY))
        if self._make_room is not None:
            level = self.level
            slot_bytes = sum(c.element_size() * c.shape[1:].numel() for c in self._columns.values())
            self._make_room(
                self, capacity * slot_bytes + 4 * self._map_size(capacity) - self.nbytes
            )
            if level != self.level:
                return
        for name, column in self._columns.items():
            grown = zeros(column, capacity)
            grown[: self.size] = column[: self.size]
            self._columns[name] = grown
        size = self._map_size(capacity)
        if (size, size == self._table_rows) != (len(self._map), self._direct):
            self._index()

    def _index(self) -> None:
        size = self._map_size(len(self._columns["row"]))
        self._direct = size == self._table_rows
        self._map = torch.full((size,), _ABSENT, dtype=torch.int32, device=self.device)
        if self._direct and self.level:
            # Marked once, so that lookups of rows outside the sample need no hashing.
            every_row = torch.arange(size, device=self.device)
            self._map.masked_fill_(~in_sample(every_row, self.level), _UNSAMPLED)
        self._enter(slice(0, self.size))

    def _home(self, rows: Tensor) -> Tensor:
        bits = len(self._map).bit_length() - 1
        return ((rows * SPREAD) >> (64 - bits)).bitwise_and_(len(self._map) - 1)

    def _enter(self, span: slice) -> None:
        rows = self._columns["row"][span]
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
