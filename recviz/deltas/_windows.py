"""Sets of rows with a value each: those that lookups fill, and sorted ones for a reader."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz.count._rows import RowStore
from recviz.deltas._modes import TrackingMode
from recviz.model import Table, where
from recviz.model._guard import bookkeeping
from recviz.model._tensors import as_array, row_source, take_rows
from recviz.model._transfer import Transfer


class DeviceValues:
    """Slot 0 takes what is not to be kept, so that no shape depends on the ids."""

    def __init__(self, rows: int, like: Tensor, keeps_last: bool) -> None:
        self._rows, self._keeps_last = rows, keeps_last
        # Each row's slot, or 0. The last entry is for the ids that are out of range.
        self._slots = like.new_zeros(rows + 1, dtype=torch.int32 if rows < 2**31 else torch.int64)
        self._used = self._slots.new_zeros(1)
        self._values = like.new_empty((1, *like.shape[1:]))
        # The host learns of `_used` a little late, and allows for every id since to be new.
        self._known, self._ids_since = 0, 0
        self._asked: tuple[Transfer, np.ndarray, int] | None = None

    def add(self, ids: Tensor, values: Tensor) -> None:
        """`values` has an entry for each of the int64 `ids`."""
        if not len(ids):
            return
        self._make_room(len(ids), values)
        slots, rows = self._slots, ids.clamp(-1, self._rows)
        rows = rows.masked_fill_(rows < 0, self._rows)
        # Of the ids of one new row, the one whose number stays in the map gets the slot.
        numbers = torch.arange(-len(ids), 0, dtype=slots.dtype, device=ids.device)
        old = slots[rows]
        slots.scatter_(0, rows, torch.where(old > 0, old, numbers))
        wins = slots[rows] == numbers
        counted = wins.cumsum(0, dtype=slots.dtype).add_(self._used)
        new = counted * wins
        slots.scatter_reduce_(0, rows, new, "amax")
        self._values[torch.maximum(old, new) if self._keeps_last else new] = values
        self._used = counted[-1:].clone()
        if self._asked is None:
            transfer = Transfer()
            self._asked = transfer, transfer.start(self._used), self._ids_since

    def _make_room(self, ids: int, like: Tensor) -> None:
        if self._asked is not None and self._asked[0].is_done():
            (_, used, ids_before), self._asked = self._asked, None
            self._known, self._ids_since = int(used[0]), self._ids_since - ids_before
        self._ids_since += ids
        needed, old = min(self._known + self._ids_since, self._rows + 1) + 1, self._values
        if needed > len(old) or like.dtype != old.dtype:
            size = max(min(needed + needed // 4, self._rows + 2), len(old))
            self._values = like.new_empty((size, *old.shape[1:]))
            self._values[: len(old)] = old

    def take(self) -> tuple[Tensor, Tensor]:
        """The rising rows and their values. This waits for the device."""
        rows = where(self._slots[:-1] > 0)
        return rows, self._values[self._slots[rows]]


class FirstValues:
    """`store` has the column `value`, with what `read(rows)` gave.

    If `read` only `picks_rows` of the weights, the compiled loop copies them by itself.
    """

    def __init__(
        self, table: Table, read: Callable[[Tensor], Tensor], direct_rows: int, picks_rows: bool
    ) -> None:
        self._table, self._read, self._picks_rows = table, read, picks_rows
        self._direct_rows = direct_rows
        self.store = self._new_store(read(torch.zeros(0, dtype=torch.int64, device="cpu")))

    def _new_store(self, like: Tensor) -> RowStore:
        self.dtype = like.dtype
        column = ("value", as_array(like[:0].cpu()).dtype, tuple(like.shape[1:]))
        return RowStore(self._table.held, [column], self._direct_rows, claims=True)

    def claim(self, ids: np.ndarray, redirect_to: int = -1) -> int:
        """Keep the values of the new rows. See `RowStore.claim`."""
        live = self._table.in_one_piece() if self._picks_rows else None
        if live is not None and live.dtype is self.dtype and (source := row_source(live)):
            return self.store.claim(ids, redirect_to, source)
        with bookkeeping():
            first, done = self.store.size, self.store.claim(ids, redirect_to)
            if self.store.size > first:
                values = self._read(torch.from_numpy(self.store.records["row"][first:].copy()))
                if values.dtype is not self.dtype:  # The model was cast.
                    wider = max(values.dtype, self.dtype, torch.float32, key=lambda t: t.itemsize)
                    self._widen(wider)
                self.store.records["value"][first:] = as_array(values.to("cpu", self.dtype))
            return done

    def claim_all(self, ids: np.ndarray, redirect_to: int = -1) -> None:
        """`claim`, growing as far as that takes."""
        while (done := self.claim(ids, redirect_to)) < len(ids):
            self.store.grow(1)
            ids = ids[done:]

    def _widen(self, dtype: torch.dtype) -> None:
        if dtype is not self.dtype:
            old, values = self.store, self.values().to(dtype)
            self.store = self._new_store(values)
            self.store.level = old.level
            self.store.add(old.records["row"])["value"] = as_array(values)

    def values(self) -> Tensor:
        """A view, by slot."""
        return torch.from_numpy(self.store.records["value"]).view(self.dtype)


# Up to this many rows, a direct map to slots (4 bytes a row) is worth its size from the start.
_DIRECT_ROWS = 1 << 20
_WELL_FILLED = 0.6
# What one table may queue before duplicates are removed.
_QUEUE_BYTES = 16 << 20


class _Pair(NamedTuple):
    ids: Tensor
    states: Tensor | None


class DeltaRows(_Pair):
    """Rows of one table: int64 `ids`, and `states` with an entry for each, or None."""

    raw_ids: Tensor | None = None
    """Where ids are remapped to rows, the id that has each row, or -1 if none has."""

    @property
    def embeddings(self) -> Tensor | None:
        """Another name for `states`."""
        return self.states


def select(rows: DeltaRows, positions: Tensor) -> DeltaRows:
    states = None if rows.states is None else rows.states[positions.to(rows.states.device)]
    return DeltaRows(rows.ids[positions], states)


def merge(winner: DeltaRows | None, other: DeltaRows | None) -> DeltaRows | None:
    """The union of two sorted sets. A row in both keeps the `winner`'s state."""
    if winner is None or not len(winner.ids):
        return other
    if other is None or not len(other.ids):
        return winner
    ids = other.ids.to(winner.ids.device)
    at = torch.searchsorted(winner.ids, ids).clamp_(max=len(winner.ids) - 1)
    extra = where(winner.ids[at] != ids)
    states = None
    if winner.states is not None and other.states is not None:
        states = torch.cat([winner.states, other.states.to(winner.states.device)[extra]])
    both = DeltaRows(torch.cat([winner.ids, ids[extra]]), states)
    return select(both, both.ids.argsort())


def redirected(ids: Tensor, rows: int) -> Tensor:
    """The rows that a fused kernel reaches: it sends every id out of range to row 0."""
    return ids.masked_fill(ids >= rows, 0).clamp_(min=0)


def distinct(ids: list[Tensor], rows: int) -> Tensor:
    """The sorted distinct ids within [0, rows)."""
    together = torch.cat([some.to(ids[-1].device) for some in ids]).long()
    return torch.unique(together[(together >= 0) & (together < rows)])


class IdWindow:
    """The rows since `take` that Marks do not cover: those of a vast table, or given by hand."""

    def __init__(self, rows: int, redirects: bool) -> None:
        self._rows = rows
        self._redirects = redirects
        self._queue: list[Tensor] = []
        self._queued = 0

    def add(self, ids: Tensor, values: Tensor | None = None) -> None:
        self._queue.append(redirected(ids, self._rows) if self._redirects else ids.clone())
        self._queued += 8 * len(ids) + 256
        # Waiting until the queue outweighs what is already sorted keeps the total cost linear.
        if self._queued > max(_QUEUE_BYTES, 2 * self._queue[0].nbytes):
            self._queue, self._queued = [distinct(self._queue, self._rows)], 0

    def take(self) -> DeltaRows | None:
        queue, self._queue, self._queued = self._queue, [], 0
        return DeltaRows(distinct(queue, self._rows), None) if queue else None


class ValueWindow:
    """The rows looked up since `take`, with what `read` gave at the first or the last lookup.

    On the CPU only new rows are read, unless the last value is wanted or the user gives them.
    """

    def __init__(self, table: Table, mode: TrackingMode, read: Callable[[Tensor], Tensor]) -> None:
        self._table, self._mode, self._read = table, mode, read
        self._last = mode is TrackingMode.MOMENTUM_LAST
        self._redirect_to = 0 if table.redirects else -1
        # Only one of the first three has rows at any time, and the sorted rows are older.
        self._on_device: DeviceValues | None = None
        self._first: FirstValues | None = None
        self._queue: list[tuple[Tensor, Tensor]] = []
        self._queued = 0
        self._sorted: DeltaRows | None = None

    def add(self, ids: Tensor, values: Tensor | None = None) -> None:
        if values is not None or not ids.is_cuda:
            self._sort_device()
        if values is None and ids.is_cpu and not self._last:
            self._claim(as_array(ids.long().contiguous()))
            return
        self._sort_first()
        rows = self._table.held
        ids = (redirected(ids, rows) if self._table.redirects else ids).to(torch.int64, copy=True)
        by_hand = values is not None
        values = self._read(ids.clamp(0, rows - 1)) if values is None else values.clone()
        if ids.is_cuda and not by_hand:
            self._sort_queue()
            self._on_device = self._on_device or DeviceValues(rows, values, self._last)
            self._on_device.add(ids, values)
            return
        self._queue.append((ids, values))
        self._queued += ids.nbytes + values.nbytes + 512
        if self._queued > (0 if self._sorted is None else 2 * self._sorted.ids.nbytes):
            self._sort_queue()

    def _claim(self, ids: np.ndarray) -> None:
        if self._queue:
            self._sort_queue()
        if self._first is None:
            picks_rows = self._mode is TrackingMode.EMBEDDING
            self._first = FirstValues(self._table, self._read, _DIRECT_ROWS, picks_rows)
        self._first.claim_all(ids, self._redirect_to)

    def _add_sorted(self, newer: DeltaRows) -> None:
        older = self._sorted
        self._sorted = merge(newer, older) if self._last else merge(older, newer)

    def _sort_device(self) -> None:
        if self._on_device is not None:
            self._add_sorted(DeltaRows(*self._on_device.take()))
            self._on_device = None

    def _sort_queue(self) -> None:
        queue, self._queue, self._queued = self._queue, [], 0
        if queue:
            ids, values = (
                torch.cat([t.to(column[-1].device) for t in column])
                for column in zip(*queue, strict=True)
            )
            valid = where((ids >= 0) & (ids < self._table.held))
            rows, order = ids[valid].sort(stable=True)
            rows, times = torch.unique_consecutive(rows, return_counts=True)
            chosen = valid[order[times.cumsum(0) - (1 if self._last else times)]]
            self._add_sorted(DeltaRows(rows, values[chosen.to(values.device)]))

    def _sort_first(self) -> None:
        first = self._first
        if first is None or not first.store.size:
            return
        store, (ids, slots) = first.store, map(torch.from_numpy, first.store.in_order())
        self._add_sorted(DeltaRows(ids, take_rows(first.values(), slots)))
        # Memory that was used before is far cheaper than new, so it stays for windows of like size.
        if store.size > _WELL_FILLED * store.capacity and first.dtype == self._read(ids[:0]).dtype:
            store.clear()
        else:
            self._first = None

    def take(self) -> DeltaRows | None:
        self._sort_first()
        self._sort_queue()
        self._sort_device()
        rows, self._sorted = self._sorted, None
        return rows
