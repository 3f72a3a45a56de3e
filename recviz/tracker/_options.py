"""Reads what users tell `track` about their model: labels, watched rows, fields and padding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from recviz._names import resolve
from recviz.count._records import Labels
from recviz.count._summary import find_row
from recviz.model import Table
from recviz.tracker._plan import most_watched

_MOST_FIELDS = 4096


def by_table(
    given: object, tables: Sequence[Table], argument: str, example: str
) -> Iterator[tuple[Table, Any]]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(
            f"`{argument}` is a {type(given).__name__}. Give a dict with a table's name as its "
            f"key, such as {argument}={{{tables[0].name!r}: {example}}}."
        )
    by_name = {table.name: table for table in tables}
    spellings = {table.name: table.aliases for table in tables}
    return ((by_name[resolve(name, spellings)], value) for name, value in (given or {}).items())


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def read_fields(given: object, tables: Sequence[Table]) -> dict[Table, dict[str, int]]:
    found = {}
    for table, spec in by_table(given, tables, "fields", '{"user": 944, "item": 1700}'):
        spec = spec.tolist() if hasattr(spec, "tolist") and not hasattr(spec, "items") else spec
        if isinstance(spec, (list, tuple)):
            spec = {f"field {index}": rows for index, rows in enumerate(spec)}
        sizes = {str(name): rows for name, rows in spec.items()} if hasattr(spec, "items") else {}
        if not 0 < len(sizes) <= _MOST_FIELDS or not all(
            _is_whole(rows) and rows > 0 for rows in sizes.values()
        ):
            raise ValueError(
                f"The fields of {table.name!r} must be 1 to {_MOST_FIELDS:,} names in row order, "
                'each with a whole number of rows above 0, such as {"user": 944, "item": 1700}.'
            )
        if (left := table.rows - sum(map(int, sizes.values()))) < 0:
            raise ValueError(
                f"The fields of {table.name!r} have {table.rows - left:,} rows, but it has "
                f"{table.rows:,}. Give each field's number of rows, not its offset."
            )
        found[table] = {**sizes, "(other rows)": left} if left else sizes
    return found


def apply_padding(given: object, tables: Sequence[Table]) -> None:
    for table, row in by_table(given, tables, "padding", "0"):
        if not _is_whole(row) or not -table.rows <= row < table.rows:
            raise ValueError(
                f"The padding of {table.name!r} is {row!r}. Give one row, from 0 to "
                f"{table.rows - 1:,}."
            )
        if (declared := table.traits().padding_row) not in (None, row % table.rows):
            raise ValueError(
                f"{table.name!r} has padding_idx={declared}, and a table has one padding row. "
                f"Leave it out of `padding`, or give {declared}."
            )
        table.masked_row = int(row) % table.rows


def check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not (
        hasattr(optimizer, "step") and hasattr(type(optimizer), "zero_grad")
        and not isinstance(optimizer, type)
    ):  # fmt: skip
        raise TypeError(
            f"`optimizer` is a {type(optimizer).__name__}. Give one optimizer: of several, the one "
            "whose step() comes last."
        )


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
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":  # `tolist` may give integers.
        return list(values)
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(values, method):
            return list(getattr(values, method)())
    return list(values)


def _is_nan(label: Any) -> bool:
    return isinstance(unequal := label != label, (bool, np.bool_)) and bool(unequal)


def _text(label: Any) -> str | None:
    if not isinstance(label, str):
        label = label.as_py() if hasattr(label, "as_py") else label
        if label is None or type(label).__name__ == "NAType" or _is_nan(label):
            return None
        label = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    return label.encode(errors="replace").decode()  # No file can hold a lone surrogate.


def _number(key: Any) -> Any:
    """JSON turns integer keys into text, and a missing value turns a column into floats."""
    if isinstance(key, float):
        return int(key) if key.is_integer() else key
    if isinstance(key, (str, bytes)):
        with suppress(ValueError):  # As for 1.000, which may be a thousand.
            return int(key.strip().removesuffix(".0") if isinstance(key, str) else key)
    return key


def _pairs(given: Any, what: str) -> tuple[list[Any], list[Any]]:
    if hasattr(given, "columns"):
        names = list(getattr(given, "column_names", given.columns))
        columns = {str(name).strip().lower(): name for name in names}
        if not {"row", "label"} <= set(columns):
            raise ValueError(f"{what} have columns {names}. Name two `row` and `label`.")
        return _listed(given[columns["row"]]), _listed(given[columns["label"]])
    if isinstance(given, Mapping) or hasattr(given, "items"):  # A pandas Series has its own index.
        pairs = list(given.items())
        return [row for row, _ in pairs], [label for _, label in pairs]
    if isinstance(given, (str, bytes, set, frozenset)) or not hasattr(given, "__iter__"):
        raise TypeError(f"{what} are a {type(given).__name__}. Give {_FORMS}.")
    names = _listed(given)
    return list(range(len(names))), names


def _read(given: Any, table: Table, memory: int) -> Labels:
    what, fitting = f"The labels for {table.name!r}", max(memory, _LABEL_ROOM) // _LABEL_BYTES
    # Any id may be mapped to one of its rows.
    any_id = table.remapping is not None
    given, count = _bounded(given, fitting if any_id else min(table.rows, fitting))
    if count > table.rows and not any_id:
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
    listed = list(map(_number, listed))
    rows = np.array(listed, dtype=None if listed else np.int64)
    if rows.dtype.kind not in "iu" or rows.ndim != 1:
        odd = next((key for key in listed if not isinstance(key, Integral)), max(listed, key=str))
        raise TypeError(
            f"{what} have the key {odd!r}. Key them by integer row, with the names as values."
        )
    outside = rows[:0] if any_id else rows[(rows < 0) | (rows >= table.rows)]
    if len(outside):
        raise ValueError(
            f"{what} name row {outside[0]:,}, but the table's rows are 0 to {table.rows - 1:,}. "
            "Key them by the ids that the model is given, after any hashing outside its module."
        )
    rows = rows.astype(np.int64)
    order = np.argsort(rows, kind="stable")
    repeated = rows[order][1:][np.diff(rows[order]) == 0]
    if len(repeated):
        raise ValueError(f"{what} name row {repeated[0]:,} twice. Give each row one label.")
    text = np.array(list(map(_text, names)), dtype=object)
    return Labels(rows[order], text[order])


def read_labels(
    given: Mapping[str, Any] | None, tables: Sequence[Table], memory: int
) -> dict[str, Labels]:
    named = by_table(given, tables, "labels", "names")
    return {table.name: _read(labels, table, memory) for table, labels in named}


def _row(wanted: object, table: Table, labels: Labels) -> int:
    if isinstance(wanted, str) and labels and table.remapping is not None and table.is_remapped:
        rows = np.arange(table.held)
        labels = labels.by_row(rows + table.first_row, table.remapping.read(rows).cpu().numpy())
        if wanted not in labels.label:
            raise ValueError(
                f"{wanted!r} has no slot in {table.name!r} yet, so it cannot be watched. Attach "
                "once it has been trained on, or watch a slot by its number."
            )
    row = find_row(wanted, table.name, table.rows, labels)
    if row >= table.rows:
        raise ValueError(
            f"{wanted!r} is the id {row:,}, whose row in {table.name!r} is not known until it is "
            "looked up. Watch that row by its number."
        )
    return row


def read_watched(
    given: Mapping[str, Any] | None,
    tables: Sequence[Table],
    labels: Mapping[str, Labels],
    memory: int,
) -> dict[str, np.ndarray]:
    """For each table named, the rows that the user listed by number or by label."""
    watched, left = {}, most_watched(memory)
    for table, listed in by_table(given or None, tables, "watch", '[17, "bananas"]'):
        wanted, count = _bounded([listed] if isinstance(listed, (str, Integral)) else listed, left)
        if (left := left - count) < 0:
            raise ValueError(
                f"`watch` names more than the {most_watched(memory):,} rows whose histories fit in "
                "`memory`. Watch fewer, or raise `memory` by 40 KB for each further row."
            )
        rows = [_row(row, table, labels.get(table.name, Labels.empty())) for row in _listed(wanted)]
        watched[table.name] = np.unique(np.array(rows, dtype=np.int64))
    return watched
