"""A matrix in memory or in files, read a few rows at a time."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

# From rows `start` to `stop`. The result may be overwritten by the next call.
Read = Callable[[int, int], Tensor]
# Two kinds of a Matrix's `trouble`.
SPREAD_OUT = "it is spread over several ranks. Compare distributed checkpoints of it"
ON_META = "it is on the meta device, and has no values"


class File(Protocol):
    def open(self, mode: Any) -> Any: ...


class Piece(NamedTuple):
    first_row: int
    first_column: int
    rows: int
    columns: int
    # Called once for each pass over the matrix.
    reader: Callable[[], Read]


class Matrix(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: Sequence[Piece]
    # Why it cannot be compared, if it cannot.
    trouble: str = ""

    @property
    def is_whole(self) -> bool:
        return sum(piece.rows * piece.columns for piece in self.pieces) >= math.prod(self.shape)

    def reader(self) -> Read:
        opened: dict[int, Read] = {}

        def read(start: int, stop: int) -> Tensor:
            whole = None
            for at, (row, column, rows, columns, reader) in enumerate(self.pieces):
                low, high = max(start, row), min(stop, row + rows)
                if low >= high:
                    opened.pop(at, None)
                    continue
                opened[at] = opened.get(at) or reader()
                values = opened[at](low - row, high - row)
                if values.shape == (stop - start, self.shape[1]):
                    return values
                whole = values.new_empty(stop - start, self.shape[1]) if whole is None else whole
                whole[low - start : high - start, column : column + columns] = values
            assert whole is not None
            return whole

        return read


def _rows_of(tensor: Tensor) -> Read:
    return lambda start, stop: tensor[start:stop].detach().cpu()


def in_memory(value: Any) -> Matrix:
    """A tensor, or a sharded one of which this process has every part."""
    shape = tuple(value.size())
    if hasattr(value, "placements"):
        parts = [((0, 0), value.to_local())]
    elif hasattr(value, "local_shards"):
        parts = [(shard.metadata.shard_offsets, shard.tensor) for shard in value.local_shards()]
    else:
        parts = [((0, 0), value)]
    if len(shape) != 2:
        return Matrix(shape, value.dtype, ())
    pieces = [Piece(*corner, *part.shape, partial(_rows_of, part)) for corner, part in parts]  # type: ignore[call-arg]
    matrix = Matrix(shape, value.dtype, pieces, ON_META * any(part.is_meta for _, part in parts))
    return matrix if matrix.is_whole else matrix._replace(trouble=SPREAD_OUT)


class _FileRows:
    """It reads into one buffer. Mapping the file would count all of it as this process's memory."""

    def __init__(self, path: File, offset: int, columns: int, dtype: torch.dtype) -> None:
        self._path, self._offset, self._dtype = path, offset, dtype
        # glibc seldom reuses torch's aligned blocks, and one for each table would add up.
        self._width, self._buffer = columns * dtype.itemsize, np.empty(0, np.uint8)
        self._file: Any = path.open("rb")

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def __call__(self, start: int, stop: int) -> Tensor:
        size = (stop - start) * self._width
        if len(self._buffer) < size:
            self._buffer = np.empty(size, np.uint8)
        self._file.seek(self._offset + start * self._width)
        if self._file.readinto(self._buffer[:size].data) != size:
            raise ValueError(f"{self._path} ends too soon. Copy or save it again, whole.")
        return torch.from_numpy(self._buffer[:size]).view(self._dtype).view(stop - start, -1)


def in_file(path: File, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Matrix:
    if len(shape) != 2:
        return Matrix(tuple(shape), dtype, ())
    reader = partial(_FileRows, path, offset, shape[1], dtype)
    return Matrix(tuple(shape), dtype, [Piece(0, 0, shape[0], shape[1], reader)])


class FileSlice(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        data = self._file.read(max(min(len(buffer), self._size - self._at), 0))
        buffer[: len(data)], self._at = data, self._at + len(data)
        return len(data)
