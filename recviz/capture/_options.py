"""Checks what users tell `track` about their model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from recviz._names import resolve
from recviz.model import Table

_MOST_FIELDS = 4096


class Options(NamedTuple):
    """The arguments of `track`."""

    labels: Mapping[str, Any] | None
    skip: Iterable[str]
    memory: int
    watch: Mapping[str, Any] | None
    manual_steps: bool
    optimizer: Any
    fields: Mapping[str, Any] | None
    padding: Mapping[str, int] | None
    functional: bool
    mute: tuple[str, ...]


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
    for table, own in by_table(given, tables, "fields", '{"user": 944, "item": 1700}'):
        own = own.tolist() if hasattr(own, "tolist") and not hasattr(own, "items") else own
        if isinstance(own, (list, tuple)):
            own = {f"field {index}": rows for index, rows in enumerate(own)}
        sizes = {str(name): rows for name, rows in own.items()} if hasattr(own, "items") else {}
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
        if (own := table.traits().padding_row) not in (None, row % table.rows):
            raise ValueError(
                f"{table.name!r} has padding_idx={own}, and a table has one padding row. "
                f"Leave it out of `padding`, or give {own}."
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
