"""The kernel's answers about chosen rows and single rows. `ext/js/drill.js` asks.

A choice is a table's index, with either `text` to search for, or inclusive ranges of any of `row`,
`rank`, `step`, `lookups` and `drift`, and perhaps `only` "untrained" or "broken" rows.
`ext/js/choice.js` applies one in the same way.

Answers come while training runs, and so use no polars, whose thread pool hangs in a forked child.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from time import sleep
from typing import Any, TypeGuard, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from recviz._names import VARIANT_LETTERS, clipped
from recviz._threads import Future
from recviz.analysis import _frames
from recviz.count._estimates import weights_of
from recviz.count._records import Labels, RowStats, find
from recviz.count._samplers import least
from recviz.count._summary import TableSummary
from recviz.view import _detail
from recviz.view._content import Json
from recviz.view._sources import RunSource

_RANGES = ("row", "rank", "step", "lookups", "drift")
_MOST_TEXT = 200
_NUMBER = re.compile(r"[0-9]+|[0-9]{1,3}([,.' _][0-9]{3})+")
# Making an array holds the GIL, and so holds up training, for about a millisecond at this size.
_LABELS_AT_ONCE = 1 << 14


def is_below(value: object, end: float) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < end


def _is_range(ends: Any) -> bool:
    if not isinstance(ends, list) or len(ends) != 2:
        return False
    return all(type(end) in (int, float) and abs(end) < 1e300 for end in ends)


def is_choice(choice: Any) -> bool:
    if not isinstance(choice, dict) or not is_below(choice.get("table"), np.inf):
        return False
    keys = choice.keys() - {"table"}
    if keys == {"text"}:
        return isinstance(choice["text"], str) and 0 < len(choice["text"]) <= _MOST_TEXT
    if choice.get("only", "broken") not in ("untrained", "broken"):
        return False
    return bool(keys) and all(key in _RANGES and _is_range(choice[key]) for key in keys - {"only"})


def _folded(texts: list[str | None]) -> pa.Array:
    """Without case, accents or variant forms."""
    lower = pc.utf8_lower(pc.utf8_normalize(pa.array(texts, pa.string()), "NFKD"))
    plain = pc.utf8_normalize(pc.replace_substring_regex(lower, "[\u0300-\u036f]", ""), "NFC")
    for variant, usual in VARIANT_LETTERS.items():
        plain = pc.replace_substring(plain, variant, usual)
    return plain


def folded_labels(labels: Labels) -> pa.ChunkedArray:
    starts = range(0, len(labels.label) + 1, _LABELS_AT_ONCE)
    parts = (labels.label[at : at + _LABELS_AT_ONCE].tolist() for at in starts)
    return pa.chunked_array(map(_folded, parts))


def numbered(table: TableSummary, stats: RowStats, text: str) -> np.ndarray:
    """The row whose number `text` is, and any that has it for its raw id."""
    text = _folded([text])[0].as_py()
    if not _NUMBER.fullmatch(text) or (number := int(re.sub("[^0-9]", "", text))) >= 1 << 63:
        return stats.row[:0]
    named = np.array([number] if number < table.rows else [], np.int64)
    return np.union1d(named, stats.row[stats.raw_id == number])


def found(
    table: TableSummary, stats: RowStats, text: str, fold: Callable[[Labels], pa.ChunkedArray]
) -> np.ndarray:
    """The rows that a search finds, in order, whether or not they have a line."""
    rows = numbered(table, stats, text)
    if table.labels and (wanted := _folded([text])[0].as_py()):
        matching = pc.match_substring(fold(table.labels), wanted).fill_null(False)
        named = table.labels.row[matching.to_numpy()]
        if len(named := named[(named >= 0) & (named < table.rows)]):
            more = np.setdiff1d(rows, named, assume_unique=True)
            return np.insert(named, np.searchsorted(named, more), more)
    return rows


def by_counts(table: TableSummary, stats: RowStats, choice: Json) -> RowStats:
    """The lines that pass all but `by_drift`."""
    lookups = stats.lookups
    values = {"row": stats.row, "lookups": lookups}
    if "rank" in choice:
        weights = weights_of(table, stats, table.popularity.heavy)
        order, values["rank"] = np.argsort(-lookups, kind="stable"), np.empty_like(lookups)
        values["rank"][order] = weights[order].cumsum() - weights[order] + 1
    kept = ~stats.trained if choice.get("only") == "untrained" else np.ones(len(lookups), bool)
    for key in choice.keys() & values.keys():
        kept &= (values[key] >= choice[key][0]) & (values[key] <= choice[key][1])
    if "step" in choice:
        kept &= (stats.last_step >= choice["step"][0]) & (stats.first_step <= choice["step"][1])
    return stats[kept]


def needs_drift(choice: Json) -> bool:
    return "drift" in choice or choice.get("only") == "broken"


def by_drift(stats: RowStats, choice: Json) -> RowStats:
    kept = stats.measured.copy()
    if choice.get("only") == "broken":
        kept &= ~np.isfinite(stats.drift)
    if "drift" in choice:
        kept &= (stats.drift >= choice["drift"][0]) & (stats.drift <= choice["drift"][1])
    return stats[kept]


_Result = TypeVar("_Result")
_MOST_LISTED, _LABEL_LENGTH, _NEIGHBOURS = 200, 120, 8


def waited(future: Future[_Result]) -> Generator[None, None, _Result]:
    """Yields until it has the result. If it is dropped before that, so is the work."""
    try:
        while not future.poll():
            yield
        return future.result()
    finally:
        future.cancel()


def finished(work: Generator[None, None, _Result]) -> _Result:
    try:
        while True:
            next(work)
            sleep(0.01)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def _among(stats: RowStats, rows: np.ndarray) -> RowStats:
    """The lines of those of the sorted `rows` that have one."""
    return stats[find(stats.row, rows)[1]]


@dataclass
class TableRows:
    """One table's rows as they were counted a moment ago. Drift is read for those that need it."""

    source: RunSource
    index: int
    table: TableSummary
    fold: Callable[[Labels], pa.ChunkedArray]

    def _with_drift(self, stats: RowStats) -> Generator[None, None, RowStats]:
        return waited(self.source.with_drift(self.index, stats))

    def _listed(self, stats: RowStats, rows: np.ndarray) -> Json:
        """A line for each of `rows`, in their order, even those that `lines` lacks."""
        columns = _detail.rows(self.table, stats, _LABEL_LENGTH)
        places = list(map({row: at for at, row in enumerate(columns["row"])}.get, rows.tolist()))
        blank = {"lookups": 0} if self.table.is_exact else {}
        return {
            key: [blank.get(key) if at is None else values[at] for at in places]
            for key, values in columns.items()
        } | _detail.names(self.table, rows, _LABEL_LENGTH)

    def _chosen(self, choice: Json) -> Generator[None, None, tuple[RowStats, np.ndarray, int]]:
        """The lines, all the rows, and how many more might belong but have no drift to tell by."""
        if "text" in choice:
            rows = found(self.table, self.table.row_stats, choice["text"], self.fold)
            return _among(self.table.row_stats, rows), rows, 0
        stats, unmeasured = by_counts(self.table, self.table.row_stats, choice), 0
        if needs_drift(choice):
            stats = yield from self._with_drift(stats)
            stats, unmeasured = by_drift(stats, choice), int((~stats.measured).sum())
        return stats, stats.row, unmeasured

    def frame(self, choice: Json) -> Generator[None, None, pl.DataFrame]:
        stats, rows, _ = yield from self._chosen(choice)
        stats = stats if needs_drift(choice) else (yield from self._with_drift(stats))
        listed = _frames.row_frame(replace(self.table, labels=Labels.empty()), stats)
        labels = pl.Series(self.table.labels.texts(rows), dtype=pl.String)
        frame = pl.DataFrame({"row": rows, "label": labels})
        frame = frame.join(listed.drop("label"), on="row", how="left", maintain_order="left")
        if self.table.is_exact:
            frame = frame.with_columns(pl.col("count", "eval_count").fill_null(0))
        return frame.select(pl.lit(self.table.name).alias("table"), *listed.columns)

    def about_choice(self, choice: Json) -> Iterator[Json | None]:
        """The hottest of them: at once by their counts, and then with their drift."""
        if needs_drift(choice):
            yield {}
        stats, rows, unmeasured = yield from self._chosen(choice)
        named = numbered(self.table, stats, choice.get("text", ""))
        hottest = rows[least(-stats.lookups_of(rows), _MOST_LISTED)]
        first = np.append(named, hottest[~np.isin(hottest, named)])[:_MOST_LISTED]
        stats = _among(stats, np.sort(first))
        yield {"total": len(rows), "unmeasured": unmeasured, "rows": self._listed(stats, first)}
        if not needs_drift(choice):
            yield {"rows": self._listed((yield from self._with_drift(stats)), first)}

    def about_row(self, row: int) -> Iterator[Json | None]:
        """Its line and history, then those with its present drift, and then its neighbours."""
        rows = np.array([row])

        def state(line: RowStats) -> Json:
            history = _frames.history_columns(self.table, line, row)
            points = {name: history[name].tolist() for name in ("step", "lookups")}
            points["drift"] = _detail.numbers(history["drift"], history["drift"] != -1)
            return {"line": self._listed(line, rows), "history": points}

        yield state(line := _among(self.table.row_stats, rows))
        yield state((yield from self._with_drift(line)))
        yield {"neighbours": (yield from self._neighbours(row))}

    def _neighbours(self, row: int) -> Generator[None, None, Json | str]:
        """The rows, or why there are none."""
        try:
            if (asked := self.source.neighbours(self.index, self.table, row, _NEIGHBOURS)) is None:
                return "Neighbours need the model, so only an attached tracker has them."
            rows, cosines = yield from waited(asked)
        except (ValueError, RuntimeError) as error:
            return clipped(str(error), 400)
        labels = self.table.labels.texts(rows)
        return {
            "row": rows.tolist(),
            "label": [label and clipped(label, _LABEL_LENGTH) for label in labels],
            "similarity": _detail.numbers(cosines.astype(float)),
        }
