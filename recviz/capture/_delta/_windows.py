"""Sets of rows with a value each: one that lookups fill, and sorted ones that wait for a reader."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz.capture._baseline import FirstValues, in_range
from recviz.capture._rows import RowStore, sort, where, zeros

# Up to this many rows, a byte for every row is the cheapest way to note an id.
_BITMAP_ROWS = 1 << 24
_BUFFER_IDS = 1 << 18
# Up to this many, a direct map to slots (4 bytes a row) is worth its size from the start.
_DIRECT_ROWS = 1 << 20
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


def redirected(ids: Tensor, rows: int) -> Tensor:
    """The rows that a fused kernel reaches: it sends every id out of range to row 0."""
    if ids.is_cpu and (not ids.numel() or 0 <= (own := ids.numpy()).min() <= own.max() < rows):
        return ids
    return ids.masked_fill(ids >= rows, 0).clamp_(min=0)


class IdWindow:
    """The rows looked up since `take`. Adding never waits for the device until a queue fills."""

    def __init__(self, rows: int, redirects: bool) -> None:
        self._rows = rows
        self._redirects = redirects
        self._seen: Tensor | None = None
        self._queue: list[Tensor] = []
        self._queued = 0
        self._buffer = np.empty(
            min(rows // 2, _BUFFER_IDS) if rows <= _BITMAP_ROWS else 0, np.int32
        )
        self._buffered = 0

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
        """On the CPU, many steps' ids are marked together, while the bitmap is in the cache."""
        if not ids.is_cpu:
            self._bitmap(ids.device).index_fill_(0, ids.long().clamp(-1, self._rows), True)
            return
        own = ids.numpy()
        if self._buffered + len(own) > len(self._buffer):
            self._flush()
        end = self._buffered + len(own)
        if end > len(self._buffer):
            self._bitmap(ids.device).numpy()[own.clip(-1, self._rows)] = True
        else:
            self._buffer[self._buffered : end] = ids.clamp(-1, self._rows).numpy()
            self._buffered = end

    def _bitmap(self, device: torch.device) -> Tensor:
        """It has a spare last entry, which both -1 and `rows` name."""
        seen = self._seen
        self._seen = (
            torch.zeros(self._rows + 1, dtype=torch.bool, device=device)
            if seen is None
            else seen.to(device)
        )
        return self._seen

    def _flush(self) -> None:
        if self._buffered:
            self._bitmap(torch.device("cpu")).numpy()[self._buffer[: self._buffered]] = True
            self._buffered = 0

    def take(self) -> DeltaRows | None:
        self._flush()
        seen, queue = self._seen, self._queue
        self._queue, self._queued = [], 0
        if seen is not None:
            if self._redirects:
                seen[0] |= seen[-1]
            ids = where(seen[:-1])
            seen.zero_()
            return DeltaRows(ids, None)
        return DeltaRows(distinct(queue, self._rows), None) if queue else None


class ValueWindow:
    """The rows looked up since `take`, with what `read` gave at the first or `last` lookup."""

    def __init__(self, rows: int, read: Callable[[Tensor], Tensor], last: bool) -> None:
        self._rows = rows
        self._values = FirstValues(rows, read, self._new_store, last)
        self._expected = 0
        self._queued = 0

    def _new_store(self, empty: Tensor) -> RowStore:
        store = RowStore(self._rows, {"value": empty}, _DIRECT_ROWS)
        store.reserve(self._expected)  # Growing would copy every value twice over.
        return store

    def add(self, ids: Tensor, values: Tensor | None = None) -> None:
        kept = self._values
        self._queued += kept.before_lookup(ids) if values is None else kept.queue(ids, values)
        if self._queued > _QUEUE_BYTES or values is not None:
            self._queued = 0
            kept.settle()

    def take(self) -> DeltaRows | None:
        self._values.settle()
        store, self._values.store = self._values.store, None
        if store is None:
            return None
        self._expected = store.size + store.size // 16
        ids = sort(store["row"])
        values = store["value"]
        return DeltaRows(
            ids, torch.index_select(values, 0, store.find(ids), out=zeros(values, len(ids)))
        )
