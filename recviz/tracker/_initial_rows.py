"""The values that one table's rows started from, which drift is measured against, on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz import _native
from recviz._native import address
from recviz.count._counter import direct_rows
from recviz.count._records import find
from recviz.count._rows import RowStore
from recviz.count._samplers import in_sample
from recviz.model import Table
from recviz.model._tensors import as_array
from recviz.model._weights import blocks, floats, read_rows
from recviz.tracker._plan import TablePlan

# Taking rows as they come costs a step about 100 ns for each new one, and more for each call. A
# table of this size whose sample has at least 1 row in 2**this many is soon spared that.
_COSTLY_BYTES, _DENSE_LEVEL = 1 << 22, 4


class InitialValues(NamedTuple):
    # Which of the rows that were asked for have an initial value. For those: that value, and the
    # step that it was taken before, or -1 if it is the true start.
    found: np.ndarray
    values: np.ndarray
    late: np.ndarray


class InitialRows:
    """This one has none, as for a table that cannot be read."""

    level = 0
    # Whether hooks must send it the rows that are looked up for the first time.
    needs_rows = False

    def get(self, rows: np.ndarray) -> InitialValues:
        """The rows are distinct and rising."""
        return InitialValues(
            np.zeros(len(rows), bool), np.zeros((0, 1), np.float32), np.zeros(0, np.int32)
        )

    def rows(self) -> np.ndarray:
        """Those that may have a value, rising."""
        return np.zeros(0, np.int64)

    def __deepcopy__(self, memo: object) -> InitialRows:
        return self


class TableCopy(InitialRows):
    def __init__(self, table: Table, like: Tensor) -> None:
        self._table, stored = table, table.stored
        self._copy = np.empty((len(stored), like.shape[1]), as_array(like.cpu()).dtype)
        for span in blocks(table, len(stored)):
            rows = np.arange(span.start, span.stop) + stored.start
            self._copy[span] = read_rows(table, rows)

    def get(self, rows: np.ndarray) -> InitialValues:
        found = self._table.stores(rows)
        values = self._copy.take(rows[found] - self._table.stored.start, axis=0)
        return InitialValues(found, floats(values), np.full(len(values), -1, np.int32))

    def rows(self) -> np.ndarray:
        return np.arange(self._table.stored.start, self._table.stored.stop)


class KeptRows(InitialRows):
    """Rows as they are first looked up, and past their share of `memory`, a sample of them.

    Only the owner changes it. A hook looks at it to see which rows to send. It may see it as it
    was a moment ago, and then sends rows that are not needed, which changes no result.
    """

    def __init__(self, table: Table, plan: TablePlan, like: Tensor, level: int) -> None:
        self._table, self._watched = table, plan.watched
        self._type, self._host_type = like.dtype, as_array(like.cpu()).dtype
        column = ("value", self._host_type, tuple(like.shape[1:]))
        self._store = store = RowStore(
            table.held, [column], direct_rows(plan.initial_bytes), claims=True
        )
        self._spared = 2 * plan.heavy_rows
        store.limit(plan.initial_bytes, least=2 * (self._spared + len(plan.watched)))
        store.level, self.needs_rows = level, True
        self._late: dict[int, int] = {}
        # The level at which it has every row of the sample, touched or not, if there is one.
        self._whole_level: int | None = None

    @property
    def level(self) -> int:  # type: ignore[override]
        return int(self._store.level)

    def level_to_read(self, sees_ids: bool) -> int | None:
        """That of a sample of all the rows, if one is to be read before they are looked up.

        A GPU cannot be asked for new ids without a stall. Elsewhere, rows are still taken as they
        come until the store is full, by when it is known which are heavy.
        """
        room, level = (self._store.most - self._spared) * (2 / 3 if sees_ids else 0.9), self.level
        while self._store.most < self._table.held and len(self._table.stored) >> level > room:
            level += 1
        is_costly = self._store.bytes_at(self._table.held) > _COSTLY_BYTES and level <= _DENSE_LEVEL
        return level if is_costly or not sees_ids else None

    def has_sample(self, level: int, sees_ids: bool) -> None:
        self._whole_level = level = max(level, self.level)
        if not (sees_ids and level):
            self._store.level, self.needs_rows = level, False

    def lacking(self, ids: np.ndarray) -> np.ndarray:
        """For hooks: those of the int64 ids that it may want. They may repeat."""
        store = self._store
        if _native.built:
            rows = np.empty(len(ids), np.int64)
            given = address(ids), len(ids), store.rows, store.level, store.bitmap, address(rows)
            return rows[: _native.unclaimed(*given)].copy()
        rows = ids[(ids >= 0) & (ids < store.rows)]
        if store.bitmap:
            rows = rows[store.seen.view(np.int64)[rows >> 6] >> (rows & 63) & 1 == 0]
        return rows[in_sample(rows, store.level)]

    def add(
        self, rows: np.ndarray, values: np.ndarray, hottest: Callable[[int], np.ndarray]
    ) -> None:
        """Those of the sample that are new. `hottest(n)` gives the rows that thinning spares."""
        values = self._as_kept(values)
        while (done := self._store.insert(rows, values)) < len(rows):
            rows, values = rows[done:], values[done:]
            if not self._store.grow(1):
                self._thin(hottest(self._spared))

    def keep(self, rows: np.ndarray, values: np.ndarray, step: int = -1) -> None:
        """Those of these distinct rows that are new, in the sample or not, as before `step`."""
        store, values = self._store, self._as_kept(values)
        while step >= 0 and not store.grow(int((store.find(rows) < 0).sum())):
            self._thin(rows)
        new = store.find(rows) < 0
        store.add(rows[new])["value"] = values[new]
        if step >= 0:
            self._late.update(dict.fromkeys(rows[new].tolist(), step))

    def _as_kept(self, values: np.ndarray) -> np.ndarray:
        """The model may have been cast."""
        is_same = values.dtype == self._host_type
        return values if is_same else as_array(torch.from_numpy(floats(values)).to(self._type))

    def _thin(self, heavy: np.ndarray) -> None:
        store, level = self._store, self.level
        if self.needs_rows and self._whole_level is not None and self._whole_level > level:
            level, self.needs_rows = self._whole_level, False
        elif len(self._late) <= len(heavy):  # Otherwise the rows that have cooled make room.
            level += 1
        store.thin(level, np.concatenate([heavy, self._watched]))
        late = np.fromiter(self._late, np.int64)
        for row in late[store.find(late) < 0].tolist():
            del self._late[row]

    def get(self, rows: np.ndarray) -> InitialValues:
        slots = self._store.find(rows)
        found = (slots >= 0) & self._table.stores(rows)
        values, rows = self._store.records.take(slots[found])["value"], rows[found]
        late = np.full(len(rows), -1, np.int32)
        if self._late:
            is_here, at = find(rows, np.fromiter(self._late, np.int64))
            late[at] = np.fromiter(self._late.values(), np.int32)[is_here]
        return InitialValues(found, floats(values), late)

    def rows(self) -> np.ndarray:
        return self._store.in_order()[0]
