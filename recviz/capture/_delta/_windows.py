"""Sets of rows with a value each: one that lookups fill, and sorted ones that wait for a reader."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from recviz import _native
from recviz.capture._adapters._base import Table
from recviz.capture._arrays import sort, take_rows, where
from recviz.capture._baseline import FirstValues
from recviz.capture._delta._modes import TrackingMode
from recviz.capture._rows import RowStore, in_range, redirected

# Up to this many rows, a flag for every row is the cheapest way to note an id.
_BITMAP_ROWS = 1 << 24
# Up to this many, a direct map to slots (4 bytes a row) is worth its size from the start.
_DIRECT_ROWS = 1 << 20
_WELL_FILLED = 0.75
# What one table may queue before duplicates are removed, which waits for an accelerator.
_QUEUE_BYTES = 16 << 20


class DeltaRows(NamedTuple):
    """Rows of one table: int64 `ids`, and `states` with an entry for each, or None."""

    ids: Tensor
    states: Tensor | None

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


def distinct(ids: list[Tensor], rows: int) -> Tensor:
    """The sorted distinct ids within [0, rows)."""
    together = torch.cat([some.to(ids[-1].device) for some in ids])
    return torch.unique_consecutive(sort(in_range(together, rows)))


class IdWindow:
    """The rows looked up since `take`. Adding never waits for the device until a queue fills."""

    def __init__(self, rows: int, redirects: bool) -> None:
        self._rows = rows
        self._redirects = redirects
        # Both have a spare last entry, for ids out of range. Compiled loops keep a bit for a row.
        self._bits: Tensor | None = None
        self._flags: Tensor | None = None
        self._queue: list[Tensor] = []
        self._queued = 0

    def add(self, ids: Tensor, values: Tensor | None = None) -> None:
        if self._rows <= _BITMAP_ROWS:
            self._note(ids)
            return
        ids = redirected(ids, self._rows) if self._redirects else ids
        self._queue.append(ids.to(torch.int64, copy=True))
        self._queued += 8 * len(ids) + 256
        # Waiting until the queue outweighs what is already sorted keeps the total cost linear.
        if self._queued > max(_QUEUE_BYTES, 2 * self._queue[0].nbytes):
            self._queue = [] if ids.is_meta else [distinct(self._queue, self._rows)]
            self._queued = 0

    def _note(self, ids: Tensor) -> None:
        ids = ids.long()
        if _native.serves(ids):
            if self._bits is None:
                self._bits = ids.new_zeros(self._rows // 64 + 1)
            _native.mark(ids.contiguous(), len(ids), self._rows, self._bits)
            return
        if self._flags is None:
            self._flags = ids.new_zeros(self._rows + 1, dtype=torch.bool)
        self._flags = self._flags.to(ids.device).index_fill_(0, ids.clamp(-1, self._rows), True)

    def take(self) -> DeltaRows | None:
        bits, flags, queue = self._bits, self._flags, self._queue
        self._queue, self._queued = [], 0
        if queue:
            return DeltaRows(distinct(queue, self._rows), None)
        marked = flagged = None
        if bits is not None:
            ids = bits.new_empty(_native.unmark(bits, len(bits), None))
            _native.unmark(bits, len(bits), ids)
            marked = self._without_spare(ids)
        if flags is not None:
            flagged = self._without_spare(where(flags))
            flags.zero_()
        return merge(flagged, marked)

    def _without_spare(self, ids: Tensor) -> DeltaRows:
        if len(ids) and ids[-1] == self._rows:
            reached_zero = self._redirects and bool(ids[0] != 0)
            ids = torch.cat([ids.new_zeros(int(reached_zero)), ids[:-1]])
        return DeltaRows(ids, None)


class ValueWindow:
    """The rows looked up since `take`, with what `read` gave at the first or the last lookup."""

    def __init__(self, table: Table, mode: TrackingMode, read: Callable[[Tensor], Tensor]) -> None:
        self._rows = table.held
        self._read = read
        last = mode is TrackingMode.MOMENTUM_LAST
        weights = table.in_one_piece if mode is TrackingMode.EMBEDDING else lambda: None
        self._values = FirstValues(
            table.held, read, self._new_store, last, table.redirects, weights
        )
        self._queued = 0

    def _new_store(self, empty: Tensor) -> RowStore:
        return RowStore(self._rows, {"value": empty}, _DIRECT_ROWS)

    def add(self, ids: Tensor, values: Tensor | None = None) -> None:
        kept = self._values
        self._queued += kept.before_lookup(ids) if values is None else kept.queue(ids, values)
        if self._queued > _QUEUE_BYTES or values is not None:
            self._queued = 0
            kept.settle()

    def take(self) -> DeltaRows | None:
        self._values.settle()
        store = self._values.store
        if store is None or not store.size:
            return None
        ids, slots = store.in_order()
        rows = DeltaRows(ids, take_rows(store["value"], slots))
        # Memory that was used before is far cheaper than new, so it stays for windows of like size.
        if (
            store.size > _WELL_FILLED * store.capacity
            and store["value"].dtype == self._read(ids[:0]).dtype
        ):
            store.clear()
        else:
            self._values.store = None
        return rows
