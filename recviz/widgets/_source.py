"""What a dashboard needs of the thing that it shows: a tracker, a path or a Run."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from threading import Event
from typing import Any, Protocol

from recviz.count._summary import RowLines, Summary, TableSummary
from recviz.run._record import Record


class Source(Protocol):
    """Any thread may ask."""

    @property
    def status(self) -> str:
        """It is "live" for as long as the summary can change."""

    @property
    def may_read(self) -> bool:
        """Whether this thread may ask for tables' summaries, without racing the training."""

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        """With the summaries of at least `tables`, or of all."""

    def rows(self, index: int) -> tuple[TableSummary, RowLines]:
        """One table with all its rows, which takes time. If it is live, they have no drift."""

    def with_drift(self, index: int, lines: RowLines, dropped: Event | None) -> RowLines:
        """Some of a table's `rows`. This may wait for steps, and raises if it is `dropped`."""

    def neighbours(self, name: str, row: int, k: int, dropped: Event | None) -> dict[str, Any]:
        """Raises ValueError or RuntimeError with the reason, if there are none to be had."""


class Fixed:
    """A record, as a Source."""

    status, may_read = "snapshot", True

    def __init__(self, record: Record) -> None:
        self.rows = record.rows
        self._summary = record.summary

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        every = self._summary.tables
        if tables is None:
            return self._summary
        return replace(self._summary, tables=tuple(every[index] for index in tables))

    def with_drift(self, index: int, lines: RowLines, dropped: Event | None) -> RowLines:
        return lines

    def neighbours(self, name: str, row: int, k: int, dropped: Event | None) -> dict[str, Any]:
        raise RuntimeError("A record has no model to compare rows in.")
