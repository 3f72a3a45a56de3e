"""The values that one table's rows started from, which drift is measured against, on the host."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz.count._hashing import in_sample
from recviz.count._rows import touch
from recviz.count._table import SPARED
from recviz.model import Notes, Table, Unreadable, bookkeeping
from recviz.model._first_values import FirstValues
from recviz.model._tensors import as_array, is_freed
from recviz.model._transfer import Transfer

# Tables are read in blocks of this many values, which bounds the temporary memory.
BLOCK = 1 << 18
# Taking rows as they come costs a step about 200 ns for each new one. A table of this size whose
# sample has at least 1 row in 2**this many is spared most of that, and has room for its first rows.
_COSTLY_BYTES, _DENSE_HALVINGS, _FIRST_ROWS = 1 << 22, 4, 1 << 12
_NO_ROWS = torch.zeros(0, dtype=torch.int64, device="cpu")
_KEPT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def stored_bytes(table: Table) -> int:
    """The size of a copy of the table."""
    try:
        like = _read(table, _NO_ROWS)
    except Exception:  # Beginning will say why.
        return 0
    return len(_stored(table)) * like.shape[1] * like.itemsize


def _read(table: Table, rows: Tensor) -> Tensor:
    stored = table.read(rows)
    return stored if stored.dtype in _KEPT_TYPES else table.decode(stored)


def _stored(table: Table) -> range:
    return range(table.held) if table.stored_rows is None else table.stored_rows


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
        # Why the last reading failed, if it did.
        self.trouble: str | None = None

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

    def begin(self, share: int, sees_ids: bool) -> None:
        try:
            with self.lock, bookkeeping():
                if self.needs_ids:
                    self._begin(share, sees_ids)
        except Exception as error:
            self.give_up(error)

    def _begin(self, share: int, sees_ids: bool) -> None:
        """Take what can be taken without ids. A table on the meta device has nothing yet.

        A table that is not copied gives a sample of all its rows, in `share` bytes, if that is
        dense or if it is on an accelerator, which cannot be asked for new ids without a stall. It
        takes further rows as they come until those have as many bytes again. Then only the sample
        and the heavy rows are kept, and hooks need not look at its ids any more.
        """
        table, stored = self.table, _stored(self.table)
        weights = _read(table, _NO_ROWS)
        sees_ids &= weights.is_cpu and table.stored_rows is None
        if weights.is_meta:
            return
        if self._copies:
            self._copy, self.needs_ids = self._copy_all(weights), False
            return
        first = self.first or FirstValues(table, partial(_read, table), self._direct_rows, True)
        self.first, store, halvings = first, first.store, first.store.halvings
        first.claim_all(self.watched)
        while (size := len(stored) >> halvings) > SPARED and store.bytes_at(size) > share:
            halvings += 1
        costly = store.bytes_at(table.held) > _COSTLY_BYTES and halvings <= _DENSE_HALVINGS
        if (costly or not sees_ids) and self._whole_sample is None:
            for start in stored[::BLOCK]:
                rows = np.arange(start, min(start + BLOCK, stored.stop))
                first.claim_all(rows[in_sample(rows, halvings)])
            self._whole_sample, self.most_bytes = halvings, store.nbytes + share
        if not sees_ids:
            self.thin(first.store.records["row"].copy())
        elif costly:
            store.reserve(max(store.capacity_for(_FIRST_ROWS), store.capacity))
            touch(store.spare)
        self.size_when_tended = first.store.size

    def begin_again(self) -> None:
        """The rows that have a start take their present values for it."""
        try:
            with self.lock, bookkeeping():
                if self._copy is not None:
                    self._copy = None  # Two at once would not fit in `memory`.
                    self._copy = self._copy_all(_read(self.table, _NO_ROWS))
                elif self.first is not None:
                    rows, starts = self.first.store.records["row"].copy(), self.first.values()
                    for at in range(0, len(rows), block := max(1, BLOCK // self.table.dim)):
                        some = torch.from_numpy(rows[at : at + block])
                        starts[at : at + block] = _read(self.table, some).cpu()
                    self._late.clear()
        except Exception as error:
            self.give_up(error)

    def _copy_all(self, like: Tensor) -> np.ndarray:
        stored, block = _stored(self.table), max(1, BLOCK // max(1, self.table.dim))
        copy = np.empty((len(stored), like.shape[1]), as_array(like.cpu()).dtype)
        for at in range(0, len(stored), block):
            some = stored[at : at + block]
            rows = torch.arange(some.start, some.stop, device="cpu")
            copy[at : at + block] = as_array(_read(self.table, rows).cpu())
        return copy

    def read(self, rows: np.ndarray) -> Tensor | None:
        """The present values of local rows, on the table's device, if it can be read now."""
        try:
            values = None if self._failed else _read(self.table, torch.from_numpy(rows))
        except Unreadable as error:
            self.trouble = f"Drift of {self.table.name!r} is not measured now: {error}."
            return None
        except Exception as error:
            self._notes.fault(error, f"Drift of {self.table.name!r} is not measured at some steps.")
            return None
        self.trouble = None
        return None if values is None or values.is_meta else values

    def on_device(self) -> Tensor | None:
        """The weights, if they are on a GPU and `read` would only pick their rows."""
        with suppress(Exception):  # `read` will say why.
            live = None if self._failed else self.table.in_one_piece()
            plain = live is not None and live.is_cuda and live.dtype in _KEPT_TYPES
            if live is not None and plain and live.stride(1) == 1 and not is_freed(live):
                self.trouble = None
                return live
        return None

    def get(self, rows: np.ndarray) -> Known:
        copy, first, late = self._copy, self.first, np.full(len(rows), -1, np.int32)
        held = self.table.stores(rows)
        if copy is not None:
            values = copy.take(rows[held] - _stored(self.table).start, axis=0)
            return Known(held, floats(values), late[held])
        if first is None:
            return Known(np.zeros(len(rows), bool), np.zeros((0, 1), np.float32), late[:0])
        with self.lock:
            slots = first.store.find(rows)
            held &= slots >= 0
            values = first.store.records.take(slots[held])["value"]
            if self._late:
                at = np.flatnonzero(np.isin(rows, list(self._late)))
                late[at] = [self._late[row] for row in rows[at].tolist()]
        return Known(held, floats(values), late[held])

    def rows(self) -> np.ndarray:
        """Those that may have a start."""
        with self.lock:
            if self.first is not None:
                return self.first.store.in_order()[0]
        span = range(0) if self._copy is None else _stored(self.table)
        return np.arange(span.start, span.stop)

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


def read_together(
    wanted: Sequence[tuple[TableStarts, np.ndarray]], transfer: Transfer
) -> list[np.ndarray | None]:
    """Each table's rows, on their way to the host. A kernel's tables take one gather together."""
    found: dict[int, np.ndarray] = {}
    groups: dict[object, dict[int, tuple[Tensor, np.ndarray]]] = {}
    for at, (own, rows) in enumerate(wanted):
        if (live := own.on_device()) is not None:
            key = live.untyped_storage().data_ptr(), live.dtype, live.shape[1]
            groups.setdefault(key, {})[at] = live, rows
        elif (values := own.read(rows)) is not None:
            found[at] = transfer.start(values)
    for group in groups.values():
        found.update(zip(group, transfer.start_rows(list(group.values())), strict=True))
    return list(map(found.get, range(len(wanted))))
