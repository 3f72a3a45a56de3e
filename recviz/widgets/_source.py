"""What a dashboard needs of the thing that it shows: a tracker, a path or a Run."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from threading import Event
from typing import Any, Protocol

from recviz.count._summary import RowLines, Summary, TableSummary
from recviz.run._record import Record
from recviz.run._store._load import Summaries


class Source(Protocol):
    """Any thread may ask."""

    @property
    def status(self) -> str:
        """It is "live" for as long as the summary can change."""

    @property
    def may_read(self) -> bool:
        """Whether this thread may ask for tables' summaries, without racing the training."""

    @property
    def rows_at_hand(self) -> bool:
        """Whether `rows` takes no time."""

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        """With the summaries of at least `tables`, or of all."""

    def rows(self, index: int) -> tuple[TableSummary, RowLines]:
        """One table with all its rows, which takes time. If it is live, they have no drift."""

    def with_drift(self, index: int, lines: RowLines, dropped: Event | None) -> RowLines:
        """Some of a table's `rows`. This may wait for steps, and raises if it is `dropped`."""

    def neighbours(self, name: str, row: int, k: int, dropped: Event | None) -> dict[str, Any]:
        """Raises ValueError or RuntimeError with the reason, if there are none to be had."""


class Fixed:
    """A record, or a job's summaries, as a Source."""

    status, may_read = "snapshot", True

    def __init__(self, run: Record | Summaries) -> None:
        self._run, self.rows = run, run.rows
        self.rows_at_hand = isinstance(run, Record) and run.rows_at_hand

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        if not isinstance(self._run, Record):
            return self._run.summary(tables)
        summary = self._run.summary
        if tables is None:
            return summary
        return replace(
            summary, tables=tuple(t for at, t in enumerate(summary.tables) if at in tables)
        )

    def with_drift(self, index: int, lines: RowLines, dropped: Event | None) -> RowLines:
        return lines

    def neighbours(self, name: str, row: int, k: int, dropped: Event | None) -> dict[str, Any]:
        raise RuntimeError("A record has no model to compare rows in.")
