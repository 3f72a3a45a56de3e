"""Sets of rows with a value each: one that lookups fill, and sorted ones that wait for a reader."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from recviz.capture._baseline import FirstValues, in_range
from recviz.capture._rows import RowStore, sort, where

# Up to this many rows, a byte for every row is the cheapest way to note an id.
_BITMAP_ROWS = 1 << 24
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


class IdWindow:
    """The rows looked up since `take`. Adding never waits for the device until a queue fills."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._seen: Tensor | None = None
        self._queue: list[Tensor] = []
        self._queued = 0

    def add(self, ids: Tensor, values: Tensor | None = None) -> None:
        if self._rows <= _BITMAP_ROWS:
            if self._seen is None:
                self._seen = torch.zeros(self._rows + 1, dtype=torch.bool, device=ids.device)
            self._seen = self._seen.to(ids.device)
            # Both -1 and `rows` name the spare last entry.
            self._seen.index_fill_(0, ids.long().clamp(-1, self._rows), True)
            return
        self._queue.append(ids.to(torch.int64, copy=True))
        self._queued += 8 * len(ids) + 256
        # Waiting until the queue outweighs what is already sorted keeps the total cost linear.
        if self._queued > max(_QUEUE_BYTES, 2 * self._queue[0].nbytes):
            self._queue = [] if ids.is_meta else [distinct(self._queue, self._rows)]
            self._queued = 0

    def take(self) -> DeltaRows | None:
        seen, queue = self._seen, self._queue
        self._seen, self._queue, self._queued = None, [], 0
        if seen is not None:
            return DeltaRows(where(seen[:-1]), None)
        return DeltaRows(distinct(queue, self._rows), None) if queue else None


class ValueWindow:
    """The rows looked up since `take`, with what `read` gave at the first or `last` lookup."""

    def __init__(self, rows: int, read: Callable[[Tensor], Tensor], last: bool) -> None:
        self._values = FirstValues(
            rows, read, lambda empty: RowStore(rows, {"value": empty}, _DIRECT_ROWS), last
        )
        self._queued = 0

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
        ids = sort(store["row"])
        return DeltaRows(ids, store["value"].index_select(0, store.find(ids)))
