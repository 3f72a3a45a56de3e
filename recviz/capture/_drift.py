"""One table's drift: where its rows started, and quantiles of how far they have gone."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from recviz.capture._adapters._base import Table, Unreadable
from recviz.capture._baseline import FirstValues, WholeCopy, distances
from recviz.capture._budget import Budget
from recviz.capture._guard import Notes
from recviz.capture._rows import RowStore
from recviz.run._record import DriftPoint

_MOST_POINTS = 128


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


def point(step: int, distance: np.ndarray, exact: bool) -> DriftPoint | None:
    if not len(distance):
        return None
    with np.errstate(invalid="ignore"):
        p50, p90, p99 = np.quantile(distance, (0.5, 0.9, 0.99)).tolist()
    return DriftPoint(step, p50, p90, p99, float(distance.max()), exact)


class TableDrift:
    """A failure here costs the table its drift and nothing else."""

    def __init__(self, table: Table, copy: bool, budget: Budget, notes: Notes) -> None:
        self.history: list[DriftPoint] = []
        self._table = table
        self._budget = budget
        self._notes = notes
        self._origin: FirstValues | WholeCopy | None = None
        if not table.held:
            return
        try:
            table.parts()
            self._origin = (
                WholeCopy(table) if copy else FirstValues(table.held, table.read, self._store)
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
        return origin is not None and (isinstance(origin, FirstValues) or origin.values is None)

    @property
    def sample(self) -> float:
        """The share of touched rows that have a starting value."""
        store = self._origin.store if isinstance(self._origin, FirstValues) else None
        return 1.0 if store is None else 0.5**store.level

    def before_lookup(self, ids: Tensor) -> int:
        """Returns the bytes that wait for `settle`."""
        try:
            if isinstance(self._origin, FirstValues):
                return self._origin.before_lookup(ids)
            if self._origin is not None and self._origin.values is None:
                self._origin.take()
        except BaseException as error:
            self._give_up(error)
            if not isinstance(error, Exception):
                raise
        return 0

    def settle(self) -> None:
        try:
            if isinstance(self._origin, FirstValues):
                self._origin.settle()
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

    def mark(self, step: int, rows: Tensor, every_row: bool) -> None:
        """Add the drift of `rows` after `step` to the history."""
        distance, measured = (values.cpu().numpy() for values in self.measure(rows))
        latest = point(step, distance[measured], every_row and bool(measured.all()))
        if latest is not None:
            self.history.append(latest)
        if len(self.history) > _MOST_POINTS:
            # The oldest points lie closest together, so they are the ones to thin.
            half = _MOST_POINTS // 2
            self.history[:half] = self.history[:half:2]
