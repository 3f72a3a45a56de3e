"""The kernel's answers about chosen rows and single rows. `ext/js/drill.js` asks.

They come while training runs, and so use no polars, whose thread pool hangs in a forked child.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from threading import Event

import numpy as np
import polars as pl
import pyarrow as pa

from recviz._names import clipped
from recviz.count._summary import Labels, RowLines, TableSummary, least
from recviz.run import _row_frames
from recviz.widgets import _choice, _detail
from recviz.widgets._content import Json
from recviz.widgets._source import Source

_MOST_LISTED, _LABEL_LENGTH, _NEIGHBOURS = 200, 120, 8


def _among(lines: RowLines, rows: np.ndarray) -> RowLines:
    """The lines of those of the sorted `rows` that have one."""
    at = np.searchsorted(lines.row, rows)
    return lines[at[np.append(lines.row, -1)[at] == rows]]


@dataclass
class Rows:
    """One table's rows as they were counted a moment ago. Drift is read for those that need it."""

    source: Source
    index: int
    table: TableSummary
    lines: RowLines
    fold: Callable[[Labels], pa.ChunkedArray]
    dropped: Event | None = None

    def _with_drift(self, lines: RowLines) -> RowLines:
        return self.source.with_drift(self.index, lines, self.dropped)

    def _listed(self, lines: RowLines, rows: np.ndarray) -> Json:
        """A line for each of `rows`, in their order, even those that `lines` lacks."""
        own = _detail.rows(self.table, lines, _LABEL_LENGTH)
        places = list(map({row: at for at, row in enumerate(own["row"])}.get, rows.tolist()))
        blank = {"lookups": 0} if self.table.is_exact else {}
        return {
            key: [blank.get(key) if at is None else values[at] for at in places]
            for key, values in own.items()
        } | _detail.names(self.table, rows, _LABEL_LENGTH)

    def _chosen(self, choice: Json) -> tuple[RowLines, np.ndarray, int]:
        """The lines, all the rows, and how many more might belong but have no drift to tell by."""
        if "text" in choice:
            rows = _choice.found(self.table, self.lines, choice["text"], self.fold)
            return _among(self.lines, rows), rows, 0
        lines, unmeasured = _choice.by_counts(self.table, self.lines, choice), 0
        if _choice.needs_drift(choice):
            lines = self._with_drift(lines)
            lines, unmeasured = _choice.by_drift(lines, choice), int((~lines.measured).sum())
        return lines, lines.row, unmeasured

    def selection(self, choice: Json) -> pl.DataFrame:
        lines, rows, _ = self._chosen(choice)
        lines = lines if _choice.needs_drift(choice) else self._with_drift(lines)
        listed = _row_frames.row_frame(replace(self.table, labels=None), lines)
        labels = pl.Series(self.table.labels_of(rows), dtype=pl.String)
        frame = pl.DataFrame({"row": rows, "label": labels})
        frame = frame.join(listed.drop("label"), on="row", how="left", maintain_order="left")
        if self.table.is_exact:
            frame = frame.with_columns(pl.col("count", "eval_count").fill_null(0))
        return frame.select(pl.lit(self.table.name).alias("table"), *listed.columns)

    def about_choice(self, choice: Json) -> Iterator[Json]:
        """The hottest of them: at once by their counts, and then with their drift."""
        if _choice.needs_drift(choice):
            yield {}
        lines, rows, unmeasured = self._chosen(choice)
        named = _choice.numbered(self.table, lines, choice.get("text", ""))
        hottest = rows[least(-lines.lookups_of(rows), _MOST_LISTED)]
        first = np.append(named, hottest[~np.isin(hottest, named)])[:_MOST_LISTED]
        lines = _among(lines, np.sort(first))
        yield {"total": len(rows), "unmeasured": unmeasured, "rows": self._listed(lines, first)}
        if not _choice.needs_drift(choice):
            yield {"rows": self._listed(self._with_drift(lines), first)}

    def about_row(self, row: int) -> Iterator[Json]:
        """Its line and history, then those with its present drift, and then its neighbours."""
        rows = np.array([row])

        def state(line: RowLines) -> Json:
            history = _row_frames.history_columns(self.table, line, row)
            points = {name: history[name].tolist() for name in ("step", "lookups")}
            points["drift"] = _detail.numbers(history["drift"], history["measured"])
            return {"line": self._listed(line, rows), "history": points}

        yield state(line := _among(self.lines, rows))
        yield state(self._with_drift(line))
        yield {"neighbours": self._neighbours(row)}

    def _neighbours(self, row: int) -> Json | str:
        """The rows, or why there are none."""
        if self.source.status != "live":
            return "Neighbours need the model, so only an attached tracker has them."
        try:
            near = self.source.neighbours(self.table.name, row, _NEIGHBOURS, self.dropped)
        except (ValueError, RuntimeError) as error:
            return clipped(str(error), 400)
        return {
            "row": near["row"].tolist(),
            "label": [label and clipped(label, _LABEL_LENGTH) for label in near["label"]],
            "similarity": _detail.numbers(near["similarity"].astype(float)),
        }
