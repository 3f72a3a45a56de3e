"""The values that rows started from, which drift is measured against. They live on the host."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz.count._counter import Counter, can_thin
from recviz.count._hashing import in_sample
from recviz.count._rows import touch
from recviz.count._table import SPARED
from recviz.model import Notes, Table, Unreadable, bookkeeping
from recviz.model._first_values import FirstValues
from recviz.model._tensors import as_array

# Tables are read in blocks of this many values, which bounds the temporary memory.
BLOCK = 1 << 18
# Taking rows as they come costs a step about 200 ns for each new one. A table of this size whose
# sample has at least 1 row in 2**this many is spared most of that, and has room for its first rows.
_COSTLY_BYTES, _DENSE_HALVINGS, _FIRST_ROWS = 1 << 22, 4, 1 << 12
_KEPT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def stored_bytes(table: Table) -> int:
    """The size of a copy of the table."""
    try:
        parts = table.parts()
    except Unreadable:
        return 0
    plain = all(part.dtype in _KEPT_TYPES for part in parts)
    return sum(part.nbytes for part in parts) if plain else 4 * table.held * table.dim


def _read(table: Table, rows: Tensor) -> Tensor:
    stored = table.read(rows)
    return stored if stored.dtype in _KEPT_TYPES else table.decode(stored)


def floats(values: np.ndarray) -> np.ndarray:
    """In float32 or wider, from `as_array` of what `TableStarts.read` gives."""
    if values.dtype == np.int16:  # bfloat16 is the upper half of a float32.
        return (values.astype(np.int32) << 16).view(np.float32)
    return values.astype(np.float32) if values.dtype == np.float16 else values


class Known(NamedTuple):
    # Which of the rows that were asked for have a start. For those: its values, and the step that
    # it was taken before, or -1 if that is the true start.
    held: np.ndarray
    values: np.ndarray
    late: np.ndarray


class TableStarts:
    """A copy of the table, or else rows as they are first looked up, and past memory a sample.

    A failure here costs the table its drift and nothing else. The training thread adds rows while
    the worker reads and thins them, each under `lock`.
    """

    def __init__(
        self, table: Table, copies: bool, watched: np.ndarray, direct_rows: int, notes: Notes
    ) -> None:
        self.table, self.watched = table, watched
        self._copies, self._direct_rows, self._notes = copies, direct_rows, notes
        self.lock = threading.RLock()
        self._copy: np.ndarray | None = None
        self.first: FirstValues | None = None
        self._late: dict[int, int] = {}
        # The halvings of a sample of all the rows, touched or not, if that was taken.
        self._whole_sample: int | None = None
        self.most_bytes = float("inf")
        self._failed = not table.held
        # Whether hooks must show it the ids: it has not begun, or takes rows as they come.
        self.needs_ids = bool(table.held)
        self.size_when_tended = 0

    @property
    def halvings(self) -> int:
        return self.first.store.halvings if self.first else 0

    @property
    def nbytes(self) -> int:
        return first.store.nbytes if (first := self.first) else 0

    def forget(self) -> None:
        self._copy = self.first = None
        self._failed, self.needs_ids = True, False

    def give_up(self, error: Exception) -> None:
        self.forget()
        lost = f"Drift of {self.table.name!r} is not measured"
        if isinstance(error, Unreadable):
            self._notes.add(f"{lost}: {error}.")
        else:
            self._notes.fault(error, f"{lost}.")

    def begin(self, share: int) -> None:
        """Take what can be taken without ids. A table on the meta device has nothing yet.

        A table that is not copied gives a sample of all its rows, in `share` bytes, if that is
        dense or if it is on an accelerator, which cannot be asked for new ids without a stall. It
        takes further rows as they come until those have as many bytes again. Then only the sample
        and the heavy rows are kept, and hooks need not look at its ids any more.
        """
        table = self.table
        weights = table.parts()[0]
        if weights.is_meta:
            return
        if self._copies:
            self._copy, self.needs_ids = self._copy_all(), False
            return
        first = self.first or FirstValues(table, partial(_read, table), self._direct_rows, True)
        self.first, store, halvings = first, first.store, first.store.halvings
        first.claim_all(self.watched)
        while table.held >> halvings > SPARED and store.bytes_at(table.held >> halvings) > share:
            halvings += 1
        costly = store.bytes_at(table.held) > _COSTLY_BYTES and halvings <= _DENSE_HALVINGS
        if (costly or not weights.is_cpu) and self._whole_sample is None:
            for start in range(0, table.held, BLOCK):
                rows = np.arange(start, min(start + BLOCK, table.held))
                first.claim_all(rows[in_sample(rows, halvings)])
            self._whole_sample, self.most_bytes = halvings, store.nbytes + share
        if not weights.is_cpu:
            self.thin(first.store.records["row"].copy())
        elif costly:
            store.reserve(max(store.capacity_for(_FIRST_ROWS), store.capacity))
            touch(store.spare)
        self.size_when_tended = first.store.size

    def _copy_all(self) -> np.ndarray:
        held, block = self.table.held, max(1, BLOCK // max(1, self.table.dim))
        for start in range(0, held, block):
            rows = torch.arange(start, min(start + block, held), device="cpu")
            values = as_array(_read(self.table, rows).cpu())
            if not start:
                copy = np.empty((held, values.shape[1]), values.dtype)
            copy[start : start + block] = values
        return copy

    def read(self, rows: np.ndarray) -> Tensor | None:
        """The present values of local rows, on the table's device, if it can be read."""
        try:
            values = None if self._failed else _read(self.table, torch.from_numpy(rows))
        except Exception as error:
            self.give_up(error)
            return None
        return None if values is None or values.is_meta else values

    def get(self, rows: np.ndarray) -> Known:
        copy, first, late = self._copy, self.first, np.full(len(rows), -1, np.int32)
        if copy is not None:
            return Known(np.ones(len(rows), bool), floats(copy.take(rows, axis=0)), late)
        if first is None:
            return Known(np.zeros(len(rows), bool), np.zeros((0, 1), np.float32), late[:0])
        with self.lock:
            slots = first.store.find(rows)
            held = slots >= 0
            values = first.store.records.take(slots[held])["value"]
            if self._late:
                at = np.flatnonzero(np.isin(rows, list(self._late)))
                late[at] = [self._late[row] for row in rows[at].tolist()]
        return Known(held, floats(values), late[held])

    def adopt(self, rows: np.ndarray, values: np.ndarray, step: int) -> None:
        """Those of these heavy rows that have no start get their `values` before `step`."""
        with self.lock:
            if self.first is None or not self.halvings:
                return
            store = self.first.store
            lacking = store.find(rows) < 0
            if values.dtype != store.records["value"].dtype:  # The model was cast.
                values = as_array(torch.from_numpy(floats(values)).to(self.first.dtype))
            store.add(rows[lacking])["value"] = values[lacking]
            self._late.update(dict.fromkeys(rows[lacking].tolist(), step))

    def thin(self, heavy: np.ndarray) -> None:
        with self.lock:
            if self.first is not None:
                halvings = self.halvings + 1
                if self.needs_ids and self._whole_sample is not None:
                    halvings, self.needs_ids = max(self._whole_sample, self.halvings), False
                self.first.store.thin(halvings, np.concatenate([heavy, self.watched]))
                late = np.fromiter(self._late, np.int64)
                for row in late[self.first.store.find(late) < 0].tolist():
                    del self._late[row]


class Starts:
    """Every table's starting values, in what the counts leave of `room` bytes."""

    def __init__(
        self, tables: Sequence[TableStarts], counter: Counter, room: int, share: int
    ) -> None:
        """`share` is for the sample that a table too large to copy may give when it begins."""
        self.tables, self._counter, self._room, self._share = tables, counter, room, share
        for own in tables:
            if own.needs_ids:
                self.before_lookup(own, None, nullcontext)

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
                with own.lock, bookkeeping():
                    own.begin(self._share)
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
        """For whoever has the counter, when the counts have grown."""
        while self._excess() > 0 and self._thin(self.tables):
            pass
