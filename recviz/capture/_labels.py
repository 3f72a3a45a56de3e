"""Reads the row names that users give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from recviz._names import resolve
from recviz.capture._budget import most_watched
from recviz.count._summary import Labels, find_row
from recviz.model import Table

_FORMS = "a sequence of names, a dict of row to name, or a frame with columns `row` and `label`"
# About what a label takes as a Python string, and the bytes that labels may always have.
_LABEL_BYTES, _LABEL_ROOM = 64, 10**9


def _bounded(given: Any, most: int) -> tuple[Any, int]:
    """`given` and its length. An iterator is read only as far as shows that it is too long."""
    if isinstance(given, range):  # It may be too long for `len`.
        return given, len(given[: most + 1])
    if not isinstance(given, Sized) and hasattr(given, "__iter__"):
        given = list(islice(given, most + 1))
    return given, len(given) if isinstance(given, Sized) and not isinstance(given, str) else 0


def _listed(values: Any) -> list[Any]:
    for method in ("to_list", "tolist"):
        if hasattr(values, method):
            return list(getattr(values, method)())
    return list(values)


def _is_missing(label: Any) -> bool:
    return (
        label is None
        or type(label).__name__ == "NAType"
        or (isinstance(label, float) and label != label)
    )


def _pairs(given: Any, what: str) -> tuple[list[Any], list[Any]]:
    if hasattr(given, "columns"):
        if not {"row", "label"} <= set(given.columns):
            raise ValueError(
                f"{what} have columns {list(given.columns)}. Name two `row` and `label`."
            )
        return _listed(given["row"]), _listed(given["label"])
    if isinstance(given, Mapping) or hasattr(given, "items"):  # A pandas Series has its own index.
        pairs = list(given.items())
        return [row for row, _ in pairs], [label for _, label in pairs]
    if isinstance(given, (str, bytes, set, frozenset)) or not hasattr(given, "__iter__"):
        raise TypeError(f"{what} are a {type(given).__name__}. Give {_FORMS}.")
    names = _listed(given)
    return list(range(len(names))), names


def _read(given: Any, table: Table, memory: int) -> Labels:
    what, fitting = f"The labels for {table.name!r}", max(memory, _LABEL_ROOM) // _LABEL_BYTES
    given, count = _bounded(given, min(table.rows, fitting))
    if count > table.rows:
        raise ValueError(
            f"{what} are more than its {table.rows:,} rows, which are 0 to {table.rows - 1:,}. "
            "Give at most one for each, keyed by the ids that the model is given."
        )
    if count > fitting:
        raise ValueError(
            f"{what} are more than {fitting:,}. Give `labels` only the rows that matter, as a dict "
            f"of row to name, or make `memory` {_LABEL_BYTES} bytes for each label."
        )
    listed, names = _pairs(given, what)
    rows = np.array(listed, dtype=None if listed else np.int64)
    if rows.dtype.kind not in "iu":
        raise TypeError(f"{what} are keyed by {rows.dtype} values. Key them by integer row.")
    outside = rows[(rows < 0) | (rows >= table.rows)]
    if len(outside):
        raise ValueError(
            f"{what} name row {outside[0]:,}, but the table's rows are 0 to {table.rows - 1:,}. "
            "Key them by the ids that the model is given."
        )
    order = np.argsort(rows, kind="stable")
    repeated = rows[order][1:][np.diff(rows[order]) == 0]
    if len(repeated):
        raise ValueError(f"{what} name row {repeated[0]:,} twice. Give each row one label.")
    text = np.array([None if _is_missing(name) else str(name) for name in names], dtype=object)
    return Labels(rows[order].astype(np.int64), text[order])


def read_labels(
    given: Mapping[str, Any] | None, tables: Sequence[Table], memory: int
) -> dict[str, Labels]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(
            f"`labels` is a {type(given).__name__}. Give a dict from a table's name to {_FORMS}, "
            f"such as labels={{{tables[0].name!r}: names}}."
        )
    by_name = {table.name: table for table in tables}
    spellings = {table.name: table.aliases for table in tables}
    named = ((resolve(name, spellings), labels) for name, labels in given.items())
    return {name: _read(labels, by_name[name], memory) for name, labels in named}


def read_watched(
    given: Mapping[str, Any] | None,
    tables: Sequence[Table],
    labels: Mapping[str, Labels],
    memory: int,
) -> dict[str, np.ndarray]:
    """For each table named, the rows that the user listed by number or by label."""
    if not isinstance(given or {}, Mapping):
        raise TypeError("`watch` takes a dict from a table's name to a list of rows or labels.")
    by_name, watched = {table.name: table for table in tables}, {}
    spellings, left = {table.name: table.aliases for table in tables}, most_watched(memory)
    for short, listed in (given or {}).items():
        name = resolve(short, spellings)
        wanted, count = _bounded([listed] if isinstance(listed, (str, Integral)) else listed, left)
        if (left := left - count) < 0:
            raise ValueError(
                f"`watch` names more than the {most_watched(memory):,} rows whose histories fit in "
                "`memory`. Watch fewer, or raise `memory` by 40 KB for each further row."
            )
        rows = [
            find_row(row, name, by_name[name].rows, labels.get(name)) for row in _listed(wanted)
        ]
        watched[name] = np.unique(np.array(rows, dtype=np.int64))
    return watched
