"""Which rows the user means. `ext/js/choice.js` applies a choice in the same way.

A choice is a table's index, with either `text` to search for, or inclusive ranges of any of `row`,
`rank`, `step`, `lookups` and `drift`, and perhaps `only` "untrained" or "broken" rows.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recviz.count._estimates import weights_of
from recviz.count._summary import Labels, RowLines, TableSummary
from recviz.widgets._content import Json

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
    for variant, usual in {"ß": "ss", "ς": "σ", "ı": "i"}.items():
        plain = pc.replace_substring(plain, variant, usual)
    return plain


def folded_labels(labels: Labels) -> pa.ChunkedArray:
    starts = range(0, len(labels.text) + 1, _LABELS_AT_ONCE)
    parts = (labels.text[at : at + _LABELS_AT_ONCE].tolist() for at in starts)
    return pa.chunked_array(map(_folded, parts))


def numbered(table: TableSummary, lines: RowLines, text: str) -> np.ndarray:
    """The row whose number `text` is, and any that has it for its raw id."""
    text = _folded([text])[0].as_py()
    if not _NUMBER.fullmatch(text) or (number := int(re.sub("[^0-9]", "", text))) >= 1 << 63:
        return lines.row[:0]
    own = np.array([number] if number < table.rows else [], np.int64)
    return np.union1d(own, lines.row[lines.raw_id == number])


def found(
    table: TableSummary, lines: RowLines, text: str, fold: Callable[[Labels], pa.ChunkedArray]
) -> np.ndarray:
    """The rows that a search finds, in order, whether or not they have a line."""
    rows = numbered(table, lines, text)
    if table.labels and (wanted := _folded([text])[0].as_py()):
        matching = pc.match_substring(fold(table.labels), wanted).fill_null(False)
        named = table.labels.rows[matching.to_numpy()]
        if len(named := named[(named >= 0) & (named < table.rows)]):
            more = np.setdiff1d(rows, named, assume_unique=True)
            return np.insert(named, np.searchsorted(named, more), more)
    return rows


def by_counts(table: TableSummary, lines: RowLines, choice: Json) -> RowLines:
    """The lines that pass all but `by_drift`."""
    lookups = lines.lookups
    values = {"row": lines.row, "lookups": lookups}
    if "rank" in choice:
        weights = weights_of(table, lines, table.popularity.heavy)
        order, values["rank"] = np.argsort(-lookups, kind="stable"), np.empty_like(lookups)
        values["rank"][order] = weights[order].cumsum() - weights[order] + 1
    kept = ~lines.trained if choice.get("only") == "untrained" else np.ones(len(lookups), bool)
    for key in choice.keys() & values.keys():
        kept &= (values[key] >= choice[key][0]) & (values[key] <= choice[key][1])
    if "step" in choice:
        kept &= (lines.last_step >= choice["step"][0]) & (lines.first_step <= choice["step"][1])
    return lines[kept]


def needs_drift(choice: Json) -> bool:
    return "drift" in choice or choice.get("only") == "broken"


def by_drift(lines: RowLines, choice: Json) -> RowLines:
    kept = lines.measured.copy()
    if choice.get("only") == "broken":
        kept &= ~np.isfinite(lines.drift)
    if "drift" in choice:
        kept &= (lines.drift >= choice["drift"][0]) & (lines.drift <= choice["drift"][1])
    return lines[kept]
