"""Keeps all tables' starting values within the memory that the counts leave."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from recviz.capture._table_starts import TableStarts
from recviz.count._counter import Counter, can_thin
from recviz.count._rows import touch
from recviz.count._table import SPARED
from recviz.model import bookkeeping


class Starts:
    """Every table's starting values, in what the counts leave of `room` bytes."""

    def __init__(
        self, tables: Sequence[TableStarts], counter: Counter, room: int, share: int
    ) -> None:
        """`share` is for the sample that a table too large to copy may give when it begins."""
        self.tables, self._counter, self._room, self._share = tables, counter, room, share
        for own in tables:
            if not own.table.hidden:
                own.begin(share, sees_ids=True)

    def before_lookup(
        self,
        own: TableStarts,
        ids: np.ndarray | None,
        counted: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """For the training thread. `ids` is None on an accelerator.

        `counted()` is a context in which the counter is up to date, and this thread's alone.
        """
        try:
            if ids is None or own.first is None:
                own.begin(self._share, sees_ids=ids is not None)
            while ids is not None and own.needs_ids and own.first is not None:
                with own.lock:
                    done = own.first.claim(ids)
                if done == len(ids):
                    return
                ids = ids[done:]
                with bookkeeping():
                    if not self._grow(own, 1, may_thin=False):
                        with counted():
                            self._grow(own, 1)
        except Exception as error:
            own.give_up(error)

    def _excess(self) -> int:
        return self._counter.nbytes + sum(own.nbytes for own in self.tables) - self._room

    def _grow(self, own: TableStarts, more: int, may_thin: bool = True) -> bool:
        """Make room for `more` rows. Thinning needs the counter, to spare the heavy rows."""
        while (first := own.first) and own.needs_ids and not first.store.has_room(more):
            capacity = first.store.capacity_for(more)
            spent = own.needs_ids and first.store.nbytes >= own.most_bytes
            if spent or self._excess() + first.store.bytes_at(capacity) - first.store.nbytes > 0:
                if not may_thin:
                    return False
                if self._thin([own] if spent else self.tables):
                    more = max(more // 2, 1) if first.store.has_room() else more
                    continue
            with own.lock:
                first.store.reserve(max(capacity, first.store.size))
        return True

    def _thin(self, among: Sequence[TableStarts]) -> bool:
        """Thin the largest of these that is worth it, if there is one."""
        able = [own for own in among if own.first and can_thin(own.first.store, len(own.watched))]
        if able:
            largest = max(able, key=lambda own: own.nbytes)
            largest.thin(self._counter.tables[self.tables.index(largest)].hottest(SPARED))
        return bool(able)

    def tend(self, own: TableStarts) -> None:
        """For whoever has the counter: get memory ready for the rows to come.

        First touches of memory are most of what a new row costs, and here they cost no step.
        """
        if (first := own.first) is None or first.store.size == own.size_when_tended:
            return
        coming, capacity = first.store.size - own.size_when_tended, first.store.capacity
        if coming > 0 and not first.store.has_room(coming):
            self._grow(own, coming)
            if first.store.capacity > capacity:
                with own.lock:
                    spare = first.store.spare
                touch(spare)
        own.size_when_tended = first.store.size

    def give_way(self) -> None:
        """For whoever has the counter, after counting."""
        while self._excess() > 0 and self._thin(self.tables):
            pass
