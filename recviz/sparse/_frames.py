"""From a polars frame to a KeyedJaggedTensor."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np
import polars as pl
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pyarrow import compute
from torchrec import KeyedJaggedTensor

from recviz._names import listing


def to_kjt(frame: pl.DataFrame, features: Sequence[str]) -> KeyedJaggedTensor:
    """A batch with an example per row of `frame` and a key per column named in `features`.

    An integer column gives bags of one id; a `List` or `Array` column of integers gives a bag per
    cell, in order. A null cell is an empty bag, and a null inside a list is left out. Values are
    int64 and lengths int32, on the CPU, and share no memory with the frame.

    Other types of column raise `TypeError`. A missing or repeated column, or an id beyond int64,
    raises `ValueError`.

    A frame without rows gives a KJT of stride 0. TorchRec's unsharded `EmbeddingBagCollection`
    raises `IndexError` on that, but accepts it after `dedup`.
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


def _bags(column: pl.Series) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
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
    # In Arrow, since polars' own operations hang in a DataLoader's forked worker.
    if "128" in str(inner):  # Arrow has no such integers, but reads them as text.
        column = column.cast(pl.List(pl.String) if dtype.is_nested() else pl.String)
    elif isinstance(dtype, pl.Array):  # polars 1 hands Arrow the wrong part of a sliced one.
        column = column.cast(pl.List(inner))
    ids, cells = column.to_arrow(), np.arange(len(column))
    if dtype.is_nested():
        sizes = compute.list_value_length(ids).fill_null(0).to_numpy()
        ids, cells = ids.flatten(), cells.repeat(sizes)
    if ids.null_count:
        ids, cells = ids.drop_null(), cells[ids.is_valid().to_numpy(zero_copy_only=False)]
    try:
        return ids.cast(pa.int64()).to_numpy(), np.bincount(cells, minlength=len(column))
    except pa.ArrowInvalid:
        raise ValueError(
            f"Column {name!r} holds ids that do not fit in int64. If they are hashes, take "
            "them modulo the table's number of rows."
        ) from None
