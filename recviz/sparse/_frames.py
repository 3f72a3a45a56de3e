"""From a polars frame to a KeyedJaggedTensor."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from inspect import signature

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torchrec import KeyedJaggedTensor

from recviz._names import listing

# Either setting would do, since nulls are dropped. Late polars 1.x warns unless given one, and
# early 1.x has no such argument.
_EXPLODE = dict.fromkeys({"empty_as_null"} & signature(pl.Series.explode).parameters.keys(), False)


def to_kjt(frame: pl.DataFrame, features: Sequence[str]) -> KeyedJaggedTensor:
    """A batch with an example per row of `frame` and a key per column named in `features`.

    An integer column gives bags of one id; a `List` or `Array` column of integers gives a bag per
    cell, in order. A null cell is an empty bag, and a null inside a list is left out. Values are
    int64 and lengths int32, on the CPU, and share no memory with the frame.
    """
    if not isinstance(frame, pl.DataFrame):
        raise TypeError(
            f"to_kjt takes a polars DataFrame, not {type(frame).__module__.partition('.')[0]}."
            f"{type(frame).__name__}. Use `.collect()` on a LazyFrame, or `polars.DataFrame(...)`."
        )
    if isinstance(features, str):
        raise TypeError(f"features is a list of column names. Write [{features!r}].")
    keys = list(features)
    if len(set(keys)) < len(keys):
        repeated = dict.fromkeys(key for key in keys if keys.count(key) > 1)
        raise ValueError(f"features repeats {listing(repeated)}. Name each column once.")

    lengths = np.empty((len(keys), frame.height), np.int32)
    values = [np.empty(0, np.int64)]
    for index, key in enumerate(keys):
        ids, lengths[index] = _bags(_column(frame, key))
        values.append(ids)
    return KeyedJaggedTensor(
        keys=keys,
        values=torch.from_numpy(np.concatenate(values)),
        lengths=torch.from_numpy(lengths.reshape(-1)),
        stride=frame.height,
        length_per_key=[len(ids) for ids in values[1:]],
    )


def _column(frame: pl.DataFrame, name: str) -> pl.Series:
    try:
        return frame.get_column(name)
    except pl.exceptions.ColumnNotFoundError:
        nearest = get_close_matches(name, frame.columns, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(
            f"The frame has no column {name!r}.{hint} Its columns are {listing(frame.columns)}."
        ) from None


def _bags(column: pl.Series) -> tuple[NDArray[np.int64], NDArray[np.integer | np.bool_]]:
    """The column's ids, end to end, and how many of them each cell holds."""
    name, dtype = column.name, column.dtype
    inner = dtype.inner if isinstance(dtype, pl.List | pl.Array) else dtype
    # Null is what polars infers for a column that holds only nulls or empty lists.
    if not (inner.is_integer() or inner == pl.Null):
        mend = (
            "If they are whole numbers, cast them to Int64."
            if inner.is_numeric() or inner == pl.Boolean
            else "Flatten each cell to one list."
            if inner.is_nested()
            else "Map each value to a row number first, the same way for every batch."
        )
        raise TypeError(
            f"Column {name!r} is {dtype}, but ids are integers or lists of integers. {mend}"
        )
    column = column.alias("ids")  # polars would read a name such as "^a.*$" as a pattern.
    if not dtype.is_nested():
        present = (
            column.is_not_null().to_numpy() if column.has_nulls() else np.ones(len(column), bool)
        )
        return _int64(column, name), present

    if isinstance(dtype, pl.Array):
        column = column.arr.to_list()
    lengths = column.list.len().fill_null(0).to_numpy()
    ids = _int64(column.explode(**_EXPLODE), name)
    if len(ids) < lengths.sum():  # Rare and slower, so only once nulls are known to be inside.
        lengths = column.list.drop_nulls().list.len().fill_null(0).to_numpy()
    return ids, lengths


def _int64(ids: pl.Series, name: str) -> NDArray[np.int64]:
    try:
        return (ids.drop_nulls() if ids.has_nulls() else ids).cast(pl.Int64).to_numpy()
    except pl.exceptions.InvalidOperationError:
        raise ValueError(
            f"Column {name!r} holds ids that do not fit in int64. If they are hashes, take "
            "them modulo the table's number of rows."
        ) from None
