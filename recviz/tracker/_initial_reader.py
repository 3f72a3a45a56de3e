"""Reads the values that drift starts from, on the training thread, and sends them to the owner."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from recviz._errors import Notes
from recviz.count._samplers import in_sample
from recviz.model import Call, Table, Unreadable
from recviz.model._weights import NO_ROWS, blocks, read_rows, rows_on_device
from recviz.tracker._initial_rows import InitialRows, KeptRows, TableCopy
from recviz.tracker._owner import EVENT_BYTES, Closed, Owner
from recviz.tracker._plan import TablePlan


class _FirstRows(NamedTuple):
    """Initial values on their way to the owner. A closure would give the collector more to do."""

    owner: Owner
    table: Table
    rows: np.ndarray
    values: np.ndarray
    whatever_the_sample: bool

    def keep(self) -> None:
        if isinstance(kept := self.owner.counts.of(self.table).initial, KeptRows):
            if self.whatever_the_sample:
                kept.keep(self.rows, self.values)
            else:
                kept.add(self.rows, self.values, self._hottest)

    def _hottest(self, most: int) -> np.ndarray:
        self.owner.catch_up()
        return self.owner.counts.of(self.table).counts.hottest(most)


class InitialReader:
    def __init__(self, plans: dict[Table, TablePlan], owner: Owner, notes: Notes) -> None:
        self._plans, self._owner, self._notes = plans, owner, notes
        # The tables with no initial values yet, and those that take rows as they come.
        self.unstarted = {table: InitialRows() for table in plans if table.held}
        self.taking_rows: dict[Table, KeptRows] = {}

    def start(self, tables: Iterable[Table]) -> None:
        """Take what can be taken without ids. A table on the meta device has nothing yet."""
        for table in [table for table in tables if table in self.unstarted]:
            plan, earlier = self._plans[table], self.unstarted[table]
            try:
                if (like := rows_on_device(table, NO_ROWS)).is_meta:
                    continue
                if plan.is_copied:
                    self._install(table, TableCopy(table, like))
                else:
                    self._install(table, kept := KeptRows(table, plan, like, earlier.level))
                    self.taking_rows[table] = kept
                    self.send_rows(table, np.union1d(plan.watched, earlier.rows()), True)
                    self._send_sample(table, like.is_cpu and table.stored_rows is None)
            except Exception as error:
                self._give_up(table, error)
            self.unstarted.pop(table, None)

    def _install(self, table: Table, initial: InitialRows) -> None:
        self.taking_rows.pop(table, None)
        self._owner.tell(lambda counts: setattr(counts.of(table), "initial", initial))

    def _give_up(self, table: Table, error: Exception) -> None:
        """A failure here costs the table its drift and nothing else."""
        self._install(table, InitialRows())
        lost = f"Drift of {table.name!r} is not measured"
        if isinstance(error, Unreadable):
            self._notes.add("no_drift", f"{lost}: {error}.")
        elif not isinstance(error, Closed):
            self._notes.fault(error, f"{lost}.")

    def _send_sample(self, table: Table, sees_ids: bool) -> None:
        kept, stored = self.taking_rows[table], table.stored
        if (level := kept.level_to_read(sees_ids)) is not None:
            for start in stored[:: 1 << 18]:
                rows = np.arange(start, min(start + (1 << 18), stored.stop))
                self.send_rows(table, rows[in_sample(rows, level)])
            self._owner.tell(lambda _: kept.has_sample(level, sees_ids))
        if not sees_ids:
            del self.taking_rows[table]

    def new_rows(
        self, counted: list[tuple[int, Table]], call: Call, ids: np.ndarray
    ) -> list[tuple[Table, np.ndarray]]:
        """Those of the call's `ids`, on the host, that may have no initial value yet."""
        found, edges = [], None
        for position, table in counted if self.taking_rows else ():
            if (kept := self.taking_rows.get(table)) is None:
                continue
            if not kept.needs_rows:
                self.taking_rows.pop(table, None)
            elif not call.ids.is_cpu:
                self._send_sample(table, sees_ids=False)
            else:
                edges = edges or [0, *accumulate(call.ids_per_key())]
                some = ids[edges[position] : edges[position + 1]]
                found.append((table, kept.lacking(some.astype(np.int64, copy=False))))
        return found

    def send_rows(self, table: Table, rows: np.ndarray, whatever_the_sample: bool = False) -> None:
        try:
            for span in blocks(table, len(rows)) if table in self.taking_rows else ():
                values = read_rows(table, rows[span])
                sent = _FirstRows(self._owner, table, rows[span], values, whatever_the_sample)
                self._owner.put(sent.keep, values.nbytes + EVENT_BYTES)
        except Exception as error:
            self._give_up(table, error)
