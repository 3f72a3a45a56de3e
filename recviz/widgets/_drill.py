"""What the user has selected, and the kernel's answers about it. See `ext/js/drill.js`.

A choice is a table's index, with either `text` to search for or inclusive ranges of any of `row`,
`rank`, `step`, `lookups` and `drift`.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import polars as pl

from recviz._names import clipped
from recviz.run import _views
from recviz.widgets import _content
from recviz.widgets._content import Json

if TYPE_CHECKING:
    from recviz.capture._tracker import Tracker
    from recviz.run._record import TableRecord
    from recviz.run._run import Run

NOTHING = pl.DataFrame(
    schema={
        "table": pl.String,
        **dict.fromkeys(("row", "count", "eval_count", "first_step", "last_step"), pl.Int64),
        "drift": pl.Float64,
        "label": pl.String,
    }
)
_RANGES = ("row", "rank", "step", "lookups", "drift")
_MOST_LISTED, _MOST_TEXT, _LABEL_LENGTH, _NEIGHBOURS = 200, 200, 120, 8

_shared: weakref.WeakKeyDictionary[Tracker, Drill] = weakref.WeakKeyDictionary()


def _is_below(value: object, end: float) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < end


def _is_range(ends: Any) -> bool:
    if not isinstance(ends, list) or len(ends) != 2:
        return False
    return all(type(end) in (int, float) and abs(end) < 1e300 for end in ends)


def _is_choice(choice: Any) -> bool:
    if not isinstance(choice, dict) or not _is_below(choice.get("table"), np.inf):
        return False
    keys = choice.keys() - {"table"}
    if keys == {"text"}:
        return isinstance(choice["text"], str) and 0 < len(choice["text"]) <= _MOST_TEXT
    return bool(keys) and all(key in _RANGES and _is_range(choice[key]) for key in keys)


def _within(table: TableRecord, choice: Json) -> pl.DataFrame:
    lines = table.lines
    lookups = lines.lookups
    values = {"row": lines.row, "lookups": lookups}
    values["drift"] = np.where(lines.measured, lines.drift, np.nan)
    if "rank" in choice:
        values["rank"] = np.argsort(np.argsort(-lookups, kind="stable")) / table.row_sample + 1
    kept = np.ones(len(lookups), bool)
    for key in choice.keys() & values.keys():
        kept &= (values[key] >= choice[key][0]) & (values[key] <= choice[key][1])
    if "step" in choice:
        kept &= (lines.last_step >= choice["step"][0]) & (lines.first_step <= choice["step"][1])
    return _views.row_frame(table, np.flatnonzero(kept))


def _described(table: TableRecord, rows: np.ndarray) -> pl.DataFrame:
    """A line for each of the sorted `rows`, even those that the table does not list."""
    listed = _views.row_frame(table, np.flatnonzero(np.isin(table.lines.row, rows)))
    labels = pl.Series(
        table.labels.of(rows) if table.labels else [None] * len(rows), dtype=pl.String
    )
    frame = pl.DataFrame({"row": rows, "label": labels})
    frame = frame.join(listed.drop("label"), on="row", how="left").sort("row")
    if _views.is_exact(table) and _content.lists_all(table):
        frame = frame.with_columns(pl.col("count", "eval_count").fill_null(0))
    return frame.select(listed.columns)


def _named_row(table: TableRecord, text: str) -> list[int]:
    return [int(text)] if text.isdecimal() and int(text) < table.rows else []


def _found(table: TableRecord, text: str) -> pl.DataFrame:
    rows = np.array(_named_row(table, text), np.int64)
    if table.labels:
        labels = pl.Series(table.labels.text.tolist(), dtype=pl.String).str.to_lowercase()
        matching = labels.str.contains(text.lower(), literal=True).fill_null(False)
        rows = np.union1d(rows, table.labels.rows[matching.to_numpy()])
    return _described(table, rows)


def _chosen(table: TableRecord, choice: Json) -> pl.DataFrame:
    return _found(table, choice["text"]) if "text" in choice else _within(table, choice)


class Drill:
    """Shared by every dashboard of one tracker. Any thread may call it, in any order."""

    def __init__(self, tracker: Tracker | None = None) -> None:
        # Weak, so that a dashboard does not keep a forgotten model.
        self._tracker = tracker and weakref.ref(tracker)
        self._lock = threading.RLock()
        self._shown: Run | None = None
        self._snapshot: Run | None = None
        self._latest: tuple[object, int] = (None, 0)
        self.choice: Json | None = None

    @classmethod
    def of(cls, tracker: Tracker) -> Drill:
        return _shared.setdefault(tracker, cls(tracker))

    def show(self, run: Run) -> None:
        """Note the run that is on screen. It takes no lock, so an answer never holds up a frame."""
        self._shown, self._snapshot = run, None

    def _table(self, index: object, *, fresh: bool = False) -> tuple[TableRecord, int] | None:
        """A table with all its rows, and the run's steps. Queued questions share one snapshot."""
        run, tracker = self._shown, self._tracker and self._tracker()
        if run is None or not _is_below(index, len(run._record.tables)):
            return None
        if tracker:
            shown, run = run, (None if fresh else self._snapshot) or tracker.snapshot()
            self._snapshot = run if self._shown is shown else None
        return run._record.tables[index], run.steps

    def select(self, message: Json) -> None:
        """Keep the message's choice, unless it is malformed or its view has sent a later one."""
        choice, view, serial = (message.get(key) for key in ("select", "view", "serial"))
        if (choice is None or _is_choice(choice)) and _is_below(serial, np.inf):
            with self._lock:
                if view != self._latest[0] or serial > self._latest[1]:
                    self.choice, self._latest = choice, (view, serial)

    def selection(self) -> pl.DataFrame:
        with self._lock:
            choice = self.choice
            found = choice and self._table(choice["table"], fresh=True)
        if not choice or not found:
            return NOTHING.clone()
        return _chosen(found[0], choice).select(pl.lit(found[0].name).alias("table"), pl.all())

    def answer(self, question: Json) -> Json:
        """About the question's `choice` of rows and its one `row`, in bounded size."""
        choice, row = question.get("choice"), question.get("row")
        with self._lock:
            found = self._table(question.get("table"))
        if found is None:
            return {"failure": "This table is not in the run any more."}
        table, steps = found
        answer: Json = {"steps": steps, "all": _content.lists_all(table)}
        if choice and _is_choice(choice):
            rows = _chosen(table, choice)
            named = pl.col("row").is_in(_named_row(table, choice.get("text", "")))
            order = [named, (pl.col("count") + pl.col("eval_count")).fill_null(-1), -pl.col("row")]
            first = rows.top_k(_MOST_LISTED, by=order).sort(order, descending=True)
            answer.update(total=len(rows), rows=_content.rows(first, _LABEL_LENGTH))
        if _is_below(row, table.rows):
            answer["line"] = _content.rows(_described(table, np.array([row])), _LABEL_LENGTH)
            history = _views.history(table, steps, row)
            answer["history"] = {
                **history.select("step", "lookups").to_dict(as_series=False),
                "drift": list(map(_content.number, history["drift"])),
            }
            answer["neighbours"] = self._neighbours(table, row)
        return answer

    def _neighbours(self, table: TableRecord, row: int) -> Json | str:
        """The rows, or why there are none."""
        tracker = self._tracker and self._tracker()
        if not tracker or not tracker._attached:
            return "Neighbours need the model, so only an attached tracker has them."
        try:
            near = tracker.neighbours(table.name, row, _NEIGHBOURS)
        except (ValueError, RuntimeError) as error:
            return clipped(str(error), 400)
        return {
            "row": near["row"].to_list(),
            "label": [label and clipped(label, _LABEL_LENGTH) for label in near["label"]],
            "similarity": list(map(_content.number, near["similarity"])),
        }
