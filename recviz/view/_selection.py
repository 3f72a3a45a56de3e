"""What the user has selected, which all the dashboards of one tracker share."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection, Generator, Iterator
from itertools import count
from typing import Protocol

import numpy as np
import polars as pl
import pyarrow as pa

from recviz._errors import RecvizWarning
from recviz.analysis._frames import row_frame
from recviz.count._records import Labels, RowStats
from recviz.view import _host
from recviz.view._answers import TableRows, finished, folded_labels, is_below, is_choice, waited
from recviz.view._content import Json
from recviz.view._sources import RunSource

# By number. The last is the one that was shown or selected in most recently.
_selections: weakref.WeakValueDictionary[int, Selection] = weakref.WeakValueDictionary()
_numbers = count(1)


def no_rows() -> pl.DataFrame:
    return row_frame(None, RowStats.empty()).select(pl.lit("").alias("table"), "*").clear()


class SelectionListener(Protocol):
    def put(self, **traits: object) -> None: ...


def selection(number: int | None = None) -> pl.DataFrame:
    """The rows selected in a dashboard, as `Dashboard.selection` gives them.

    A dashboard shows its `number` under a selection. Without one, this is the dashboard that was
    opened or selected in last.
    """
    selections = dict(_selections)
    if number is None:
        return [*selections.values()][-1].rows() if selections else no_rows()
    if number not in selections:
        raise ValueError(
            f"This kernel has no dashboard {number!r}. Select rows in a dashboard, and copy the "
            "line that appears under them."
        )
    return selections[number].rows()


class Selection:
    def __init__(self, source: RunSource) -> None:
        self.source = source
        self.listeners: weakref.WeakSet[SelectionListener] = weakref.WeakSet()
        # The choice of `rows`, and the view that it was made `by`.
        self.choice: Json = {}
        self.number = next(_numbers)
        self._serials: dict[str, int] = {}
        self._folded: tuple[Labels, pa.ChunkedArray] | None = None
        # The cell and the model's variables that it was shown with, and in which run of a cell.
        self._places: Collection[str] = ()
        self._shown_in = _host.cell_number()
        self._successor: int | None = None
        _selections[self.number] = self

    @property
    def hint(self) -> str:
        """Code that gives the selection, whatever variables the user has kept."""
        known = getattr(_host.variables().get("recviz"), "__name__", "") == "recviz"
        return f"{'' if known else 'import recviz; '}recviz.selection({self.number})"

    def take_over(self, places: Collection[str]) -> None:
        """Clear what was selected for earlier trackers of the same cell or the same variable."""
        self._places = places
        for old in list(_selections.values()):
            if old._shown_in != self._shown_in and set(places) & set(old._places):
                old._successor = self.number
                old._keep({})

    def select(self, message: Json) -> None:
        """Keep the message's choice, unless it is malformed or its view has sent a later one."""
        choice, view, serial = (
            message.get("select"),
            str(message.get("view")),
            message.get("serial"),
        )
        if (
            (choice is None or is_choice(choice))
            and is_below(serial, np.inf)
            and serial > self._serials.get(view, 0)
        ):
            self._serials[view] = serial
            _selections[self.number] = _selections.pop(self.number)
            self._keep({"rows": choice, "by": view})

    def _keep(self, choice: Json) -> None:
        self.choice = choice
        for listener in list(self.listeners):
            listener.put(choice=choice)

    def _fold(self, labels: Labels) -> pa.ChunkedArray:
        kept = self._folded
        if kept is None or kept[0] is not labels:
            kept = self._folded = labels, folded_labels(labels)
        return kept[1]

    def _rows(self, index: object) -> Generator[None, None, TableRows | None]:
        if not is_below(index, np.inf):
            return None
        try:
            table = yield from waited(self.source.with_rows(index))
        except IndexError:
            return None
        return TableRows(self.source, index, table, self._fold)

    def rows(self) -> pl.DataFrame:
        choice = self.choice.get("rows")
        if choice and (rows := finished(self._rows(choice["table"]))):
            return finished(rows.frame(choice))
        if self._successor:
            warnings.warn(
                "This dashboard shows an earlier run, and nothing is selected in it. For the one "
                f"that took its place, use recviz.selection({self._successor}).",
                RecvizWarning,
                stacklevel=3,
            )
        return no_rows()

    def answers(self, question: Json) -> Iterator[Json | None]:
        """Ever more about the question's `choice` of rows or its one `row`, in bounded size.

        None says that the next part waits for a step. The first part does not.
        """
        choice, row = question.get("choice"), question.get("row")
        rows = yield from self._rows(question.get("table"))
        if rows is None:
            yield {"failure": "This table's rows are gone. Run the dashboard's cell again."}
            return
        parts: Iterator[Json | None] = iter([{}])
        if is_below(row, rows.table.rows):
            parts = rows.about_row(row)
        elif choice and is_choice(choice):
            parts = rows.about_choice(choice)
        yield from (None if part is None else {"steps": rows.table.steps, **part} for part in parts)
