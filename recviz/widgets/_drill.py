"""What the user has selected, and the kernel's answers about it. See `ext/js/drill.js`.

A choice is a table's index, with either `text` to search for or inclusive ranges of any of `row`,
`rank`, `step`, `lookups` and `drift`.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np
import polars as pl

from recviz._names import clipped
from recviz.count._estimates import weights_of
from recviz.count._summary import RowLines, TableSummary
from recviz.run import _row_frames
from recviz.widgets import _content, _detail
from recviz.widgets._content import Json
from recviz.widgets._source import Source

NOTHING = pl.DataFrame(
    schema={
        "table": pl.String,
        **dict.fromkeys(("row", "count", "eval_count", "first_step", "last_step"), pl.Int64),
        "drift": pl.Float64,
        "label": pl.String,
        **dict.fromkeys(("count_from", "drift_from"), pl.Int64),
    }
)
_RANGES = ("row", "rank", "step", "lookups", "drift")
_MOST_LISTED, _MOST_TEXT, _LABEL_LENGTH, _NEIGHBOURS = 200, 200, 120, 8


_shared: weakref.WeakKeyDictionary[Source, Drill] = weakref.WeakKeyDictionary()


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


def _within(table: TableSummary, lines: RowLines, choice: Json) -> RowLines:
    lookups = lines.lookups
    values = {"row": lines.row, "lookups": lookups}
    values["drift"] = np.where(lines.measured, lines.drift, np.nan)
    if "rank" in choice:
        weights = weights_of(table, lines, table.popularity.heavy)
        order, values["rank"] = np.argsort(-lookups, kind="stable"), np.empty_like(lookups)
        values["rank"][order] = weights[order].cumsum() - weights[order] + 1
    kept = np.ones(len(lookups), bool)
    for key in choice.keys() & values.keys():
        kept &= (values[key] >= choice[key][0]) & (values[key] <= choice[key][1])
    if "step" in choice:
        kept &= (lines.last_step >= choice["step"][0]) & (lines.first_step <= choice["step"][1])
    return lines[kept]


def _described(table: TableSummary, lines: RowLines, rows: np.ndarray) -> pl.DataFrame:
    """A line for each of the sorted `rows`, even those that the table does not list."""
    listed = _row_frames.row_frame(replace(table, labels=None), lines[np.isin(lines.row, rows)])
    frame = pl.DataFrame({"row": rows, "label": pl.Series(table.labels_of(rows), dtype=pl.String)})
    frame = frame.join(listed.drop("label"), on="row", how="left").sort("row")
    if table.is_exact:
        frame = frame.with_columns(pl.col("count", "eval_count").fill_null(0))
    return frame.select(listed.columns)


def _named_row(table: TableSummary, text: str) -> list[int]:
    return [int(text)] if text.isdecimal() and int(text) < table.rows else []


def _chosen(table: TableSummary, lines: RowLines, choice: Json) -> pl.DataFrame:
    if "text" not in choice:
        return _row_frames.row_frame(table, _within(table, lines, choice))
    rows = np.array(_named_row(table, choice["text"]), np.int64)
    if table.labels:
        labels = pl.Series(table.labels.text.tolist(), dtype=pl.String).str.to_lowercase()
        matching = labels.str.contains(choice["text"].lower(), literal=True).fill_null(False)
        named = table.labels.rows[matching.to_numpy()]
        rows = np.union1d(rows, named[(named >= 0) & (named < table.rows)])
    return _described(table, lines, rows)


def _columns(frame: pl.DataFrame) -> Json:
    """As `_detail.rows` gives them, from a frame in which counts may be null."""
    names = {"first": "first_step", "last": "last_step", "row": "row"}
    names.update(countFrom="count_from", driftFrom="drift_from")
    return {
        **{key: frame[name].to_list() for key, name in names.items()},
        "lookups": (frame["count"] + frame["eval_count"]).to_list(),
        "drift": list(map(_content.number, frame["drift"])),
        **({"rawId": frame["raw_id"].cast(pl.String).to_list()} if "raw_id" in frame else {}),
        "label": [label and clipped(label, _LABEL_LENGTH) for label in frame["label"]],
    }


class Drill:
    """Shared by every dashboard of one tracker. Any thread may call it, in any order."""

    def __init__(self) -> None:
        self.source: Callable[[], Source | None] = lambda: None
        self._lock = threading.RLock()
        # The table last asked about, with all its rows, until the next frame.
        self._kept: tuple[int, tuple[TableSummary, RowLines]] | None = None
        self._latest: tuple[object, int] = (None, 0)
        self.choice: Json | None = None

    @classmethod
    def of(cls, source: Source) -> Drill:
        return _shared.setdefault(source, cls())

    def show(self, source: Source) -> None:
        """Note what is on screen. It takes no lock, so an answer never holds up a frame."""
        self.source, self._kept = weakref.ref(source), None

    def _table(self, index: object, *, fresh: bool = False) -> tuple[TableSummary, RowLines] | None:
        """Queued questions share one reading."""
        source, kept = self.source(), self._kept
        if source is None or not _is_below(index, len(source.summary(()).totals)):
            return None
        if fresh or kept is None or kept[0] != index:
            kept = self._kept = index, source.rows(index)
        return kept[1]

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
        return _chosen(*found, choice).select(pl.lit(found[0].name).alias("table"), pl.all())

    def answer(self, question: Json) -> Json:
        """About the question's `choice` of rows and its one `row`, in bounded size."""
        choice, row = question.get("choice"), question.get("row")
        with self._lock:
            found = self._table(question.get("table"))
        if found is None:
            return {"failure": "This table's rows are not to be had any more."}
        table, lines = found
        answer: Json = {"steps": table.steps}
        if choice and _is_choice(choice):
            rows = _chosen(table, lines, choice)
            named = pl.col("row").is_in(_named_row(table, choice.get("text", "")))
            order = [named, (pl.col("count") + pl.col("eval_count")).fill_null(-1), -pl.col("row")]
            first = rows.top_k(_MOST_LISTED, by=order).sort(order, descending=True)
            answer.update(total=len(rows), rows=_columns(first))
        if _is_below(row, table.rows):
            answer["line"] = _columns(_described(table, lines, np.array([row])))
            history = _row_frames.history(table, lines, row)
            answer["history"] = {
                **history.select("step", "lookups").to_dict(as_series=False),
                "drift": list(map(_content.number, history["drift"])),
            }
            answer["neighbours"] = self._neighbours(table, row)
        return answer

    def _neighbours(self, table: TableSummary, row: int) -> Json | str:
        """The rows, or why there are none."""
        source = self.source()
        if source is None or source.status != "live":
            return "Neighbours need the model, so only an attached tracker has them."
        if not source.may_read:
            return "Neighbours need the weights at rest. They come when training pauses."
        try:
            near = source.neighbours(table.name, row, _NEIGHBOURS)
        except (ValueError, RuntimeError) as error:
            return clipped(str(error), 400)
        return {
            "row": near["row"].tolist(),
            "label": [label and clipped(label, _LABEL_LENGTH) for label in near["label"]],
            "similarity": _detail.numbers(near["similarity"].astype(float)),
        }
