"""The values that rows started from, and their distance from them now."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from recviz.capture._adapters._base import Table
from recviz.capture._arrays import take, take_rows, where, where_sampled
from recviz.capture._rows import RowStore, in_range, redirected

# Rows are compared in blocks of this many values, which bounds the temporary memory.
_BLOCK = 1 << 20


class FirstValues:
    """What `read(rows)` gave for each row just before its first lookup, or its `last`."""

    def __init__(
        self,
        rows: int,
        read: Callable[[Tensor], Tensor],
        new_store: Callable[[Tensor], RowStore],
        last: bool = False,
        redirects: bool = False,
        in_one_piece: Callable[[], Tensor | None] = lambda: None,
    ) -> None:
        """`new_store(empty)` makes a store whose column `value` is like the tensor `empty`.

        If `in_one_piece` gives the tensor that `read` picks rows from, they are copied only once.
        """
        self._rows = rows
        self._read = read
        self._in_one_piece = in_one_piece
        self._new_store = new_store
        self._last = last
        self._redirects = redirects
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self.store: RowStore | None = None
        self.is_complete = False

    def before_lookup(self, ids: Tensor) -> int:
        """Keep the values of new rows. Returns the bytes that now wait for `settle`."""
        if not ids.is_cpu:
            return self.queue(ids)
        self.settle()
        if self._last:
            rows = in_range(redirected(ids, self._rows) if self._redirects else ids, self._rows)
            self._keep(rows, self._read(rows))
        else:
            self._read_new(ids)
        return 0

    def queue(self, ids: Tensor, values: Tensor | None = None) -> int:
        """Hold a value for every id: asking which are new would stall an accelerator."""
        ids = (redirected(ids, self._rows) if self._redirects else ids).to(torch.int64, copy=True)
        values = self._read(ids.clamp(0, self._rows - 1)) if values is None else values
        self._waiting.append((ids, values))
        return ids.nbytes + values.nbytes

    def settle(self) -> None:
        waiting, self._waiting = self._waiting, []
        for ids, values in waiting:
            if not ids.is_meta:
                valid = where((ids >= 0) & (ids < self._rows))
                self._keep(ids[valid], values[valid.to(values.device)])

    def complete_sample(self) -> None:
        """Once only a sample is kept of a table that is much used, keep all of that sample.

        It would be filled soon anyway, and no lookup needs to be looked at again.
        """
        store = self.store
        if store is not None and store.level and store.size << store.level >= self._rows // 8:
            sample = where_sampled(torch.arange(self._rows, device=store.device), store.level)
            store.reserve(len(sample))
            self._read_new(sample)
            self.is_complete = True

    def _read_new(self, ids: Tensor) -> None:
        store = self.store = self.store or self._new_store(self._read(ids[:0].long()))
        device, live = store.device, self._in_one_piece()
        dtype = store.whole("value").dtype
        if live is not None and (live.dtype, live.device) != (dtype, device):
            live = None
        for added in store.claim(ids, self._redirects):
            if added.stop == added.start:
                continue
            rows = store.whole("row")[added]
            if live is not None:
                take_rows(live, rows, store.whole("value")[added])
            else:
                device = self._put(store, added, self._read(rows))
            del rows  # A view would keep the column from growing in place.
        store.move(device)

    def _keep(self, rows: Tensor, values: Tensor) -> None:
        store = self.store = self.store or self._new_store(values[:0].clone())
        slots, arrivals, added = store.admit(rows.to(store.device))
        if self._last:
            store.move(self._put(store, slots, values))
        elif len(arrivals):
            firsts = arrivals.new_zeros(added.stop - added.start).scatter_reduce_(
                0, slots[arrivals].long() - added.start, arrivals, "amin", include_self=False
            )
            store.move(self._put(store, added, values[firsts.to(values.device)]))

    def _put(self, store: RowStore, slots: Tensor | slice, values: Tensor) -> torch.device:
        """Returns where the table now is."""
        store.widen("value", values.dtype)
        column = store.whole("value")
        column[slots] = values.to(column)
        return values.device

    def get(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The positions in `rows` that have a first value, and those values."""
        if self.store is None:
            return rows[:0], self._read(rows[:0])
        slots = self.store.find(rows.to(self.store.device))
        held = where(slots >= 0)
        return held.to(rows.device), take_rows(self.store["value"], take(slots, held))


class WholeCopy:
    """Every row's value when tracking began, or at the first lookup for a meta-device table."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.values: Tensor | None = None
        self.take()

    def take(self) -> None:
        device = self._table.parts()[0].device
        if device.type != "meta":
            self.values = self._table.read(torch.arange(self._table.held, device=device))

    def get(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if self.values is None:
            return rows[:0], self._table.read(rows[:0])
        self.values = self.values.to(self._table.parts()[0].device)
        every = torch.arange(len(rows), device=rows.device)
        return every, take_rows(self.values, rows)


def distances(table: Table, origin: FirstValues | WholeCopy, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each local row's L2 distance from `origin`, and whether it could be measured."""
    distance = torch.zeros(len(rows), dtype=torch.float64, device=rows.device)
    measured = torch.zeros(len(rows), dtype=torch.bool, device=rows.device)
    block = max(1, _BLOCK // max(1, table.dim))
    for start in range(0, len(rows), block):
        some = rows[start : start + block]
        held, before = origin.get(some)
        if not len(held):
            continue
        now = table.decode(table.read(some[held]))
        moved = torch.linalg.vector_norm(now - table.decode(before).to(now.device), dim=1)
        distance[start + held] = moved.to(distance)
        measured[start + held] = True
    return distance, measured
