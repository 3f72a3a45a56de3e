"""Turns a log's ids into keys that can be counted, and the counted keys back into ids.

An integer below HASHED is its own key. Any other id has a hash from HASHED up, and its text is kept
for as long as the counter has a record of that.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import polars as pl

from recviz._names import clipped
from recviz.count._rows import RowStore
from recviz.count._samplers import SPREAD

HASHED, KEYS = 1 << 62, (1 << 63) - 1
_TEXT = (pl.String, pl.Categorical, pl.Enum, pl.Int128)


class Column(NamedTuple):
    """One feature in a chunk of lines."""

    ids: pl.Series
    keys: np.ndarray
    # None if each line has one id.
    lengths: np.ndarray | None
    # Whether text such as `12.0` was taken for an integer.
    has_floats: bool = False


def holds_text(name: str, kind: pl.DataType) -> bool:
    """Raises unless the column can hold ids."""
    inner = kind.inner if isinstance(kind, (pl.List, pl.Array)) else kind
    if inner in _TEXT or inner.is_integer() or inner.is_float() or inner in (pl.Boolean, pl.Null):
        return inner in _TEXT
    raise TypeError(
        f"The column {name!r} is of type {kind}. Cast it to integers, text, or lists of those."
    )


def _integers(ids: pl.Series) -> pl.Series:
    if ids.dtype.is_float():  # pandas makes floats of integers that have gaps.
        exact_below = 1 << (24 if ids.dtype == pl.Float32 else 53)
        if len(odd := ids.filter((ids != ids.round()) | (ids.abs() > exact_below))):
            raise ValueError(
                f"The column {ids.name!r} holds {odd[0]}, which as a float cannot be an exact id. "
                "Give integers or text."
            )
    return ids if ids.dtype == pl.UInt64 else ids.cast(pl.Int64)


def _numbers_in(ids: pl.Series) -> pl.Series:
    """The integers that text spells in the usual way. `007` is null."""
    at = (ids < "1").arg_true()  # Signs and zeros sort first.
    odd = at.filter(ids.gather(at).str.contains(r"^(\+|-0|0.)"))
    return ids.cast(pl.Int64, strict=False).scatter(odd, None)


def _flat(column: pl.Series) -> tuple[pl.Series, np.ndarray | None]:
    column = column.arr.to_list() if column.dtype == pl.Array else column
    if column.dtype != pl.List:
        column = column.fill_nan(None) if column.dtype.is_float() else column
        known = column.is_not_null().cast(pl.Int64).to_numpy() if column.has_nulls() else None
        return column.drop_nulls(), known
    lengths = column.list.len().fill_null(0).cast(pl.Int64).to_numpy()
    ids, known = _flat(column.filter(pl.Series(lengths > 0)).explode())
    if known is not None:
        lengths = np.diff(np.append(0, known.cumsum())[lengths.cumsum()], prepend=0)
    return ids, lengths


def _hashed(hashes: np.ndarray) -> np.ndarray:
    """Of the 62 bits that are taken, the lowest is cleared so that no key reaches KEYS."""
    return hashes.view(np.int64) & (HASHED - 2) | HASHED


def read_column(column: pl.Series, from_text: bool, are_rows: bool, literal: bool) -> Column:
    """If ids `are_rows`, every integer is its own key. Unless `literal`, so is one with a `.0`."""
    ids, lengths = _flat(column)
    numbers, has_floats = None, False
    if ids.dtype not in _TEXT:
        numbers = ids = _integers(ids)
    elif from_text:
        numbers = _numbers_in(ids)
        if numbers.has_nulls() and not literal:
            plain, numbers = numbers, _numbers_in(ids.str.strip_suffix(".0"))
            has_floats = numbers.null_count() < plain.null_count()
    if numbers is not None and not numbers.has_nulls():
        keys = numbers.to_numpy().view(np.int64)
    elif are_rows:
        text = ids.cast(pl.String) if numbers is None else ids.filter(numbers.is_null())
        if len(text):
            raise ValueError(
                f"`rows` takes ids for row numbers, but {column.name!r} holds the text "
                f"{clipped(text[0], 40)!r}. Leave it out, and try sizes with `run.collisions`."
            )
        return Column(ids, np.zeros(0, np.int64), lengths)
    else:
        ids = ids.cast(pl.String)
        hashes = _hashed(ids.hash().to_numpy())
        if numbers is None:
            return Column(ids, hashes, lengths)
        keys = _of_integers(numbers.fill_null(0).to_numpy())
        keys = np.where(numbers.is_null().to_numpy(), hashes, keys)
        return Column(ids, keys, lengths, has_floats)
    return Column(numbers, keys if are_rows else _of_integers(keys), lengths, has_floats)


def _of_integers(ids: np.ndarray) -> np.ndarray:
    if ids.view(np.uint64).max(initial=0) < HASHED:
        return ids
    return np.where(ids.view(np.uint64) < HASHED, ids, _hashed(ids * SPREAD >> 2))


def text_bytes(column: Column) -> int:
    """What `Names` would keep for the mean id: a key, a view of the text, and the text."""
    kept = column.ids.filter(pl.Series(column.keys >= HASHED)).cast(pl.String)
    return (24 * len(kept) + int(kept.str.len_bytes().sum())) // max(len(column.keys), 1)


class KeyNames:
    """The ids of the hashed keys that one table's `store` has records of."""

    def __init__(self, store: RowStore) -> None:
        self._store, self._size, self._level = store, 0, 0
        self._parts = [pl.DataFrame(schema={"key": pl.Int64, "id": pl.String})]

    def learn(self, columns: list[Column]) -> None:
        """Call it after counting each chunk."""
        store = self._store
        # Thinning moves records, and otherwise new ones come last.
        first = self._size if store.level == self._level else 0
        if not first:
            self._parts = [
                part.filter(pl.Series(store.find(part["key"].to_numpy()) >= 0))
                for part in self._parts
            ]
        if store.records["row"][first:].max(initial=0) >= HASHED:
            lacking = store.records["row"][first:] >= HASHED
            for part in () if first else self._parts:
                lacking[store.find(part["key"].to_numpy())] = False
            for ids, keys, *_ in columns:
                # One more place in front, for the ids whose records are older.
                places = np.full(len(lacking) + 1, -1)
                places[(store.find(keys) - (first - 1)).clip(min=0)] = np.arange(len(keys))
                found = places[1:][lacking & (places[1:] >= 0)]
                lacking &= places[1:] < 0
                # Joining copies the text, which would otherwise keep the whole chunk in memory.
                text = ids.gather(found).cast(pl.String) + ""
                self._parts.append(pl.DataFrame({"key": keys[found], "id": text}))
        self._size, self._level = store.size, store.level

    def ids(self, keys: np.ndarray, may_be_numbers: bool) -> pl.Series:
        """Of these sorted keys: integers if they `may_be_numbers` and all are, or else text."""
        plain = int(np.searchsorted(keys, HASHED))
        plain_ids = pl.Series("id", keys[:plain])
        if plain == len(keys) and may_be_numbers:
            return plain_ids
        known = pl.concat(self._parts).sort("key")
        text = known["id"].gather(np.searchsorted(known["key"].to_numpy(), keys[plain:]))
        for kind in (pl.Int64, pl.UInt64) if may_be_numbers else ():
            numbers = text.cast(kind, strict=False)
            if numbers.cast(pl.String).equals(text):
                return pl.concat([plain_ids.cast(kind), numbers])
        return pl.concat([plain_ids.cast(pl.String), text])
