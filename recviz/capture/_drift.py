"""One table's drift: where its rows started, and how far they have gone."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from recviz.capture._adapters._base import Table, Unreadable
from recviz.capture._baseline import FirstValues, WholeCopy, distances
from recviz.capture._budget import Budget
from recviz.capture._guard import Notes
from recviz.capture._rows import RowStore
from recviz.run._record import Vectors


def stored_bytes(table: Table) -> int:
    try:
        return sum(part.nbytes for part in table.parts())
    except Unreadable:
        return 0


def row_bytes(table: Table) -> int:
    """Of a whole row, whichever of its columns this rank holds."""
    columns = sum(stop - start for start, stop in table.columns)
    try:
        held = sum(part.shape[1] * part.element_size() for part in table.parts())
    except Unreadable:
        return 4 * table.dim
    return held * table.dim // max(columns, 1)


class TableDrift:
    """A failure here costs the table its drift and nothing else."""

    def __init__(self, table: Table, copy: bool, budget: Budget, notes: Notes) -> None:
        self._table = table
        self._budget = budget
        self._notes = notes
        self._origin: FirstValues | WholeCopy | None = None
        if not table.held:
            return
        try:
            table.parts()
            if copy:
                self._origin = WholeCopy(table)
            else:
                self._origin = FirstValues(
                    table.held, table.read, self._store, in_one_piece=table.in_one_piece
                )
        except Exception as error:
            self._give_up(error)

    def _store(self, empty: Tensor) -> RowStore:
        budget = self._budget
        store = RowStore(self._table.held, {"value": empty}, budget.direct_rows, budget.make_room)
        budget.baselines.append(store)
        return store

    def _give_up(self, error: BaseException) -> None:
        self._origin = None
        lost = f"Drift of {self._table.name!r} is not measured"
        if isinstance(error, Unreadable):
            self._notes.add(f"{lost}: {error}.")
        else:
            self._notes.fault(error, f"{lost}.")

    @property
    def needs_ids(self) -> bool:
        origin = self._origin
        if isinstance(origin, FirstValues):
            return not origin.is_complete
        return origin is not None and origin.values is None

    @property
    def sample(self) -> float:
        """The share of touched rows that have a starting value."""
        store = self._origin.store if isinstance(self._origin, FirstValues) else None
        return 1.0 if store is None else 0.5**store.level

    def before_lookup(self, ids: Tensor) -> int:
        """Returns the bytes that wait for `settle`."""
        try:
            if isinstance(self._origin, FirstValues):
                return self._origin.before_lookup(ids) if self.needs_ids else 0
            if self._origin is not None and self._origin.values is None:
                self._origin.take()
        except BaseException as error:
            self._give_up(error)
            if not isinstance(error, Exception):
                raise
        return 0

    def settle(self) -> None:
        try:
            if isinstance(self._origin, FirstValues) and self.needs_ids:
                self._origin.settle()
                self._origin.complete_sample()
        except Exception as error:
            self._give_up(error)

    def measure(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each local row's drift now, and whether it was measured."""
        try:
            if self._origin is not None:
                return distances(self._table, self._origin, rows)
        except Exception as error:
            self._give_up(error)
        return torch.zeros_like(rows, dtype=torch.float64), torch.zeros_like(rows, dtype=torch.bool)

    def vectors(self, rows: Tensor) -> Vectors:
        """The start and present values of those local rows that have a start."""
        try:
            if self._origin is not None and len(rows):
                held, start = self._origin.get(rows)
                both = (
                    self._table.decode(v).float().cpu().numpy()
                    for v in (start, self._table.read(rows[held]))
                )
                return Vectors(rows[held].cpu().numpy() + self._table.first_row, *both)
        except Exception as error:
            self._give_up(error)
        return Vectors(np.zeros(0, np.int64), *np.zeros((2, 0, self._table.dim), np.float32))

    def values(self, rows: Tensor) -> Tensor | None:
        """The present values of local rows, if the table can be read."""
        try:
            if self._origin is not None and not self._table.parts()[0].is_meta:
                return self._table.decode(self._table.read(rows))
        except Exception as error:
            self._give_up(error)
        return None
