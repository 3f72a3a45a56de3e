"""What the user has selected, which all the dashboards of one tracker share."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from itertools import count
from typing import Protocol

import numpy as np
import polars as pl
import pyarrow as pa

from recviz._errors import RecvizWarning
from recviz.count._summary import Labels
from recviz.widgets import _host
from recviz.widgets._answers import Rows
from recviz.widgets._choice import folded_labels, is_below, is_choice
from recviz.widgets._content import Json
from recviz.widgets._source import Source

NOTHING = pl.DataFrame(
    schema={
        "table": pl.String,
        **dict.fromkeys(("row", "count", "eval_count", "first_step", "last_step"), pl.Int64),
        "drift": pl.Float64,
        "label": pl.String,
        **dict.fromkeys(("count_from", "drift_from"), pl.Int64),
        "norm": pl.Float64,
    }
)

_shared: weakref.WeakKeyDictionary[Source, Drill] = weakref.WeakKeyDictionary()
# By number. The last is the one that was shown or selected in most recently.
_drills: weakref.WeakValueDictionary[int, Drill] = weakref.WeakValueDictionary()
_numbers = count(1)


class Listener(Protocol):
    def put(self, **traits: object) -> None: ...


def selection(number: int | None = None) -> pl.DataFrame:
    """The rows selected in a dashboard, as `Dashboard.selection` gives them.

    A dashboard shows its `number` under a selection. Without one, this is the dashboard that was
    opened or selected in last.
    """
    drills = dict(_drills)
    if number is None:
        return [*drills.values()][-1].selection() if drills else NOTHING.clone()
    if number not in drills:
        raise ValueError(
            f"This kernel has no dashboard {number!r}. Select rows in a dashboard, and copy the "
            "line that appears under them."
        )
    return drills[number].selection()


class Drill:
    """Any thread may call it, in any order."""

    def __init__(self) -> None:
        self.source: Callable[[], Source | None] = lambda: None
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        # The choice of `rows`, and the view that it was made `by`.
        self.choice: Json = {}
        self.number = next(_numbers)
        self._lock = threading.RLock()
        self._serials: dict[str, int] = {}
        self._folded: tuple[Labels, pa.ChunkedArray] | None = None
        # The cell and the model's variables that it was shown with, and in which run of a cell.
        self._places: Collection[str] = ()
        self._shown_in = _host.cell_number()
        self._successor: int | None = None
        _drills[self.number] = self

    @classmethod
    def of(cls, source: Source) -> Drill:
        return _shared.get(source) or _shared.setdefault(source, cls())

    @property
    def hint(self) -> str:
        """Code that gives the selection, whatever variables the user has kept."""
        known = getattr(_host.variables().get("recviz"), "__name__", "") == "recviz"
        return f"{'' if known else 'import recviz; '}recviz.selection({self.number})"

    def take_over(self, places: Collection[str]) -> None:
        """Clear what was selected for earlier trackers of the same cell or the same variable."""
        self._places = places
        for old in list(_drills.values()):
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
        if (choice is None or is_choice(choice)) and is_below(serial, np.inf):
            with self._lock:
                if serial > self._serials.get(view, 0):
                    self._serials[view] = serial
                    _drills[self.number] = _drills.pop(self.number)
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

    def _rows(self, index: object, dropped: threading.Event | None = None) -> Rows | None:
        source = self.source()
        if source is None or not is_below(index, np.inf):
            return None
        try:
            return Rows(source, index, *source.rows(index), self._fold, dropped)
        except IndexError:
            return None

    def selection(self) -> pl.DataFrame:
        choice = self.choice.get("rows")
        if choice and (rows := self._rows(choice["table"])):
            return rows.selection(choice)
        if self._successor:
            warnings.warn(
                "This dashboard shows an earlier run, and nothing is selected in it. For the one "
                f"that took its place, use recviz.selection({self._successor}).",
                RecvizWarning,
                stacklevel=3,
            )
        return NOTHING.clone()

    def answers(self, question: Json, dropped: threading.Event) -> Iterator[Json]:
        """Ever more about the question's `choice` of rows or its one `row`, in bounded size.

        The first comes without waiting for a step.
        """
        choice, row = question.get("choice"), question.get("row")
        rows = self._rows(question.get("table"), dropped)
        if rows is None:
            yield {"failure": "This table's rows are not to be had any more."}
            return
        parts: Iterator[Json] = iter([{}])
        if is_below(row, rows.table.rows):
            parts = rows.about_row(row)
        elif choice and is_choice(choice):
            parts = rows.about_choice(choice)
        yield from ({"steps": rows.table.steps, **part} for part in parts)
