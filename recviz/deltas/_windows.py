"""Sets of rows with a value each: one that lookups fill, and sorted ones that wait for a reader."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz.deltas._device_values import DeviceValues
from recviz.deltas._modes import TrackingMode
from recviz.model import Table, where
from recviz.model._first_values import FirstValues
from recviz.model._tensors import as_array, take_rows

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
        self._stray = 0 if table.redirects else -1
        # Only one of the first three has rows at any time, and the settled rows are older.
        self._on_device: DeviceValues | None = None
        self._first: FirstValues | None = None
        self._queue: list[tuple[Tensor, Tensor]] = []
        self._queued = 0
        self._settled: DeltaRows | None = None

    def add(self, ids: Tensor, values: Tensor | None = None) -> None:
        if values is not None or not ids.is_cuda:
            self._settle_device()
        if values is None and ids.is_cpu and not self._last:
            self._claim(as_array(ids.long().contiguous()))
            return
        self._settle_first()
        rows = self._table.held
        ids = (redirected(ids, rows) if self._table.redirects else ids).to(torch.int64, copy=True)
        by_hand = values is not None
        values = self._read(ids.clamp(0, rows - 1)) if values is None else values.clone()
        if ids.is_cuda and not by_hand:
            self._settle_queue()
            self._on_device = self._on_device or DeviceValues(rows, values, self._last)
            self._on_device.add(ids, values)
            return
        self._queue.append((ids, values))
        self._queued += ids.nbytes + values.nbytes + 512
        if self._queued > (0 if self._settled is None else 2 * self._settled.ids.nbytes):
            self._settle_queue()

    def _claim(self, ids: np.ndarray) -> None:
        if self._queue:
            self._settle_queue()
        if self._first is None:
            picks_rows = self._mode is TrackingMode.EMBEDDING
            self._first = FirstValues(self._table, self._read, _DIRECT_ROWS, picks_rows)
        self._first.claim_all(ids, self._stray)

    def _settle(self, newer: DeltaRows) -> None:
        older = self._settled
        self._settled = merge(newer, older) if self._last else merge(older, newer)

    def _settle_device(self) -> None:
        if self._on_device is not None:
            self._settle(DeltaRows(*self._on_device.take()))
            self._on_device = None

    def _settle_queue(self) -> None:
        queue, self._queue, self._queued = self._queue, [], 0
        if queue:
            ids, values = (
                torch.cat([t.to(own[-1].device) for t in own]) for own in zip(*queue, strict=True)
            )
            valid = where((ids >= 0) & (ids < self._table.held))
            rows, order = ids[valid].sort(stable=True)
            rows, times = torch.unique_consecutive(rows, return_counts=True)
            chosen = valid[order[times.cumsum(0) - (1 if self._last else times)]]
            self._settle(DeltaRows(rows, values[chosen.to(values.device)]))

    def _settle_first(self) -> None:
        first = self._first
        if first is None or not first.store.size:
            return
        store, (ids, slots) = first.store, map(torch.from_numpy, first.store.in_order())
        self._settle(DeltaRows(ids, take_rows(first.values(), slots)))
        # Memory that was used before is far cheaper than new, so it stays for windows of like size.
        if store.size > _WELL_FILLED * store.capacity and first.dtype == self._read(ids[:0]).dtype:
            store.clear()
        else:
            self._first = None

    def take(self) -> DeltaRows | None:
        self._settle_first()
        self._settle_queue()
        self._settle_device()
        rows, self._settled = self._settled, None
        return rows
