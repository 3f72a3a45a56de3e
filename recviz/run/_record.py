"""What a Run is made of: a Summary, and every kept row of each table."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from recviz.count._estimates import from_all_rows
from recviz.count._summary import RowLines, Summary, TableSummary


def with_all_rows(table: TableSummary, lines: RowLines) -> tuple[TableSummary, RowLines]:
    """The same summary comes out whether the rows are a tracker's or a saved run's."""
    return replace(table, **from_all_rows(table, lines, table.row_history, table.fields)), lines


@dataclass(frozen=True)
class Record:
    summary: Summary
    # In the order of the summary's tables.
    lines: tuple[RowLines, ...]
    # Of the folder that it was loaded from.
    name: str = ""
    # If not, `lines` are only the summary's, and `rows` and `whole` take time.
    rows_at_hand = True

    @classmethod
    def of(cls, summary: Summary, tables: Iterable[tuple[TableSummary, RowLines]]) -> Record:
        summaries, lines = zip(*(with_all_rows(*table) for table in tables), strict=True)
        return cls(replace(summary, totals=summaries, tables=summaries), lines)

    def rows(self, index: int) -> tuple[TableSummary, RowLines]:
        return self.summary.tables[index], self.lines[index]

    def named(self, name: str) -> tuple[TableSummary, RowLines]:
        return self.rows(self.summary.index(name))

    def whole(self) -> Record:
        """With its rows at hand."""
        return self
