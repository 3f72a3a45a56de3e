"""The one way in which a tracker reads weights: some rows of a table, on their way to the host."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from recviz import _native
from recviz._native import address
from recviz.model._adapters._base import Table
from recviz.model._tensors import Unreadable, as_array, is_freed, row_source
from recviz.model._transfer import Transfer

# Many rows are read in blocks of this many values, which bounds the temporary memory.
_BLOCK = 1 << 18
# Values of other types are decoded. numpy has no bfloat16, so that stays as its bits.
_HOST_TYPES = {torch.float16: "f2", torch.bfloat16: "i2", torch.float32: "f4", torch.float64: "f8"}
NO_ROWS = np.zeros(0, np.int64)


def blocks(table: Table, rows: int) -> Iterator[slice]:
    size = max(1, _BLOCK // max(1, table.dim))
    return (slice(at, min(at + size, rows)) for at in range(0, rows, size))


def rows_on_device(table: Table, rows: np.ndarray) -> Tensor:
    """The present values of local rows, on the table's device. May raise Unreadable."""
    stored = table.read(torch.from_numpy(rows))
    return stored if stored.dtype in _HOST_TYPES else table.decode(stored)


def read_rows(table: Table, rows: np.ndarray, transfer: Transfer | None = None) -> np.ndarray:
    """Those on the host: at once, or when the `transfer` is done. The rows are in range."""
    live = table.in_one_piece()
    if live is not None and live.dtype in _HOST_TYPES and (source := row_source(live)):
        (start, stride, width), (held, columns) = source, live.shape
        values = np.empty((len(rows), columns), _HOST_TYPES[live.dtype])
        _native.gather(start, held, stride, width, address(rows), len(rows), address(values))
        return values
    stored = rows_on_device(table, rows)
    if stored.is_meta:
        raise Unreadable("its weights are on the meta device")
    return transfer.start(stored) if transfer else as_array(stored.cpu())


def floats(values: np.ndarray) -> np.ndarray:
    """In float32 or wider, from what `read_rows` gives once it is on the host."""
    if values.dtype == np.int16:  # bfloat16 is the upper half of a float32.
        return (values.astype(np.int32) << 16).view(np.float32)
    return values.astype(np.float32) if values.dtype == np.float16 else values


def copy_bytes(table: Table) -> int:
    with suppress(Exception):  # Taking its initial values will say why.
        like = rows_on_device(table, NO_ROWS)
        return len(table.stored) * like.shape[1] * like.itemsize
    return 0


def _on_device(table: Table) -> Tensor | None:
    """The weights, if they are on a GPU and `read_rows` would only pick their rows."""
    live = table.in_one_piece()
    is_plain = live is not None and live.is_cuda and live.dtype in _HOST_TYPES
    return (
        live
        if live is not None and is_plain and live.stride(1) == 1 and not is_freed(live)
        else None
    )


def read_together(
    wanted: Sequence[tuple[Table, np.ndarray]], transfer: Transfer
) -> list[np.ndarray | Exception]:
    """Each table's rows, or why not. On a GPU, a kernel's tables take one gather together."""
    found: dict[int, np.ndarray | Exception] = {}
    groups: dict[object, dict[int, tuple[Tensor, np.ndarray]]] = {}
    for at, (table, rows) in enumerate(wanted):
        live = None
        with suppress(Exception):  # `read_rows` will say why.
            live = _on_device(table)
        try:
            if live is not None:
                key = live.untyped_storage().data_ptr(), live.dtype, live.shape[1]
                groups.setdefault(key, {})[at] = live, rows
            else:
                found[at] = read_rows(table, rows, transfer)
        except Exception as error:
            found[at] = error
    for group in groups.values():
        try:
            found.update(zip(group, transfer.start_rows(list(group.values())), strict=True))
        except RuntimeError as error:
            found.update(dict.fromkeys(group, error))
    return [found[at] for at in range(len(wanted))]
