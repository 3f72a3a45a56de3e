"""The matrices of a module, a state dict or a saved checkpoint, read a few rows at a time."""

from __future__ import annotations

import io
import json
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor, nn

from recviz import _storage
from recviz._names import clipped
from recviz._storage import Place, place
from recviz.model import WRAPPED, Table, Unreadable, discover

# From rows `start` to `stop`. The result may be overwritten by the next call.
Read = Callable[[int, int], Tensor]
# Two kinds of a Matrix's `trouble`.
SPREAD_OUT = "it is spread over several ranks. Compare distributed checkpoints of it"
ON_META = "it is on the meta device, and has no values"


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
    trouble = ""
    if sum(piece.rows * piece.columns for piece in pieces) < shape[0] * shape[1]:
        trouble = SPREAD_OUT
    elif any(part.is_meta for _, part in parts):
        trouble = ON_META
    return Matrix(shape, value.dtype, pieces, trouble)


class _FileRows:
    """It reads into one buffer. Mapping the file would count all of it as this process's memory."""

    def __init__(self, path: Place, offset: int, columns: int, dtype: torch.dtype) -> None:
        self._path, self._offset, self._dtype = path, offset, dtype
        self._width, self._buffer = (
            columns * dtype.itemsize,
            torch.empty(0, dtype=torch.uint8, device="cpu"),
        )
        self._file: Any = path.open("rb")

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def __call__(self, start: int, stop: int) -> Tensor:
        size = (stop - start) * self._width
        if len(self._buffer) < size:
            self._buffer = self._buffer.new_empty(size)
        self._file.seek(self._offset + start * self._width)
        if self._file.readinto(self._buffer.numpy()[:size].data) != size:
            raise ValueError(f"{self._path} ends too soon. Copy or save it again, whole.")
        return self._buffer[:size].view(self._dtype).view(stop - start, -1)


def in_file(path: Place, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Matrix:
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


Key = tuple[str, ...]
# Where trainers keep the weights, the likeliest first.
_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "network")
_OPTIMIZER = re.compile(r"opt(im(izer)?s?)?(_\w+)?", re.IGNORECASE)
_TYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "I8": "int8", "U8": "uint8"},
}
_FORMS = "a module, a state dict, a .safetensors or .pt file, or a distributed checkpoint's folder"


class Checkpoint(NamedTuple):
    # By table name.
    matrices: dict[str, Matrix]
    # Those that are taken for embedding tables, and whether that is known or only likely.
    tables: list[str]
    is_sure: bool
    # Those that are taken for linear layers.
    layers: Sequence[str] = ()


def _table_rows(table: Table) -> Read:
    return lambda start, stop: table.decode(
        table.read(torch.arange(start, stop, device="cpu"))
    ).cpu()


def _of_module(module: nn.Module) -> Checkpoint:
    found, matrices = discover(module), {}
    for table in found.tables:
        dtype, trouble = torch.float32, ""
        try:
            like = table.read(torch.arange(0, device="cpu"))
            dtype = like.dtype if like.is_floating_point() else dtype
            if like.is_meta:
                trouble = ON_META
        except Unreadable as error:
            trouble = str(error)
        stored = table.held if table.stored_rows is None else len(table.stored_rows)
        if stored * sum(stop - start for start, stop in table.columns) < table.rows * table.dim:
            trouble = SPREAD_OUT
        piece = Piece(0, 0, table.rows, table.dim, partial(_table_rows, table))
        matrices[table.name] = Matrix((table.rows, table.dim), dtype, [piece], trouble)
    for name, reason in found.unsupported.items():
        matrices[name] = Matrix((0, 0), torch.float32, (), f"it is a {reason}")
    return Checkpoint(matrices, list(matrices), True)


def _tensors(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, Tensor):
        # A graph model keeps its sparse adjacency matrix beside its tables.
        yield from [] if type(value) is Tensor and value.layout != torch.strided else [(key, value)]
    elif isinstance(value, nn.Module):
        yield from _tensors(value.state_dict(), key)
    elif isinstance(value, (Mapping, list, tuple)):
        for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(inner, (*key, str(name)))


def _stored(path: Place, start: int, size: int) -> dict[Key, Matrix]:
    """The tensors that `torch.save` wrote to a stretch of a file."""

    def load(device: str) -> dict[Key, Any]:
        with path.open("rb") as file:
            window: Any = FileSlice(file, start, size)
            return dict(_tensors(torch.load(window, device, weights_only=True)))

    found, loaded = {}, None
    try:
        hollows = load("meta")
    except NotImplementedError:  # torch 2.7 cannot load a sparse tensor so.
        hollows = loaded = load("cpu")
    for key, hollow in hollows.items():
        offset = getattr(hollow.untyped_storage(), "_checkpoint_offset", None)
        if hollow.dim() != 2 or (offset is not None and hollow.is_contiguous()):
            offset = start + (offset or 0) + hollow.storage_offset() * hollow.element_size()
            found[key] = in_file(path, offset, hollow.shape, hollow.dtype)
        else:  # It is transposed, or torch's format or version is an old one.
            loaded = loaded or load("cpu")
            found[key] = in_memory(loaded[key])
    return found


def _of_safetensors(path: Place) -> dict[Key, Matrix]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, 1 << 27)))
    return {
        (name,): in_file(
            *(path, 8 + size + entry["data_offsets"][0], entry["shape"]),
            dtype=getattr(torch, _TYPES.get(entry["dtype"], "int64")),
        )
        for name, entry in header.items()
        if name != "__metadata__"
    }


def _of_file(path: Place) -> dict[Key, Matrix]:
    with path.open("rb") as file:
        is_safetensors, size = file.read(9)[8:] == b"{", file.seek(0, os.SEEK_END)
    try:
        return _of_safetensors(path) if is_safetensors else _stored(path, 0, size)
    except Exception as error:
        if pickled := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ValueError(
                f"{path} holds a {pickled[1]}, and recviz unpickles only tensors. Save the model's "
                "state_dict() alone; or if you trust the file, load it and pass what it holds."
            ) from None
        cause = clipped(f"{type(error).__name__}: {error}".partition("\n")[0].split(". ")[0], 120)
        raise ValueError(f"{path} is damaged, or no checkpoint ({cause}). Give {_FORMS}.") from None


def _chunk(path: Place, start: int, size: int) -> Read:
    try:
        return _stored(path, start, size)[()].reader()
    except Exception as error:
        cause = "is missing" if isinstance(error, FileNotFoundError) else "is damaged"
        raise ValueError(f"{path} {cause}. Copy the checkpoint's folder again, whole.") from error


def _of_distributed(folder: Place, allow_pickle: bool) -> dict[Key, Matrix]:
    if not allow_pickle:
        raise ValueError(
            f"{folder} is a distributed checkpoint. Its `.metadata` is a pickle, which can run any "
            "code when it is read. If you trust it, pass allow_pickle=True."
        )
    try:
        metadata = pickle.loads(_storage.read(folder / ".metadata"))
        places, described = metadata.storage_data.items(), metadata.state_dict_metadata
    except Exception as error:
        raise ValueError(f"The `.metadata` of {folder} is damaged ({error!r}).") from None
    stored, found = {(at.fqn, tuple(at.offset or ())): where for at, where in places}, {}
    for name, entry in described.items():
        if not hasattr(entry, "chunks"):
            continue
        pieces, trouble = [], ""
        for chunk in entry.chunks if len(entry.size) == 2 else ():
            if chunk.sizes.numel():
                where = stored[name, tuple(chunk.offsets)]
                read = partial(_chunk, folder / where.relative_path, where.offset, where.length)
                pieces.append(Piece(*chunk.offsets, *chunk.sizes, read))  # type: ignore[call-arg]
                if getattr(where, "transform_descriptors", None):
                    trouble = "it was saved compressed or encrypted"
        key = tuple(map(str, (metadata.planner_data or {}).get(name, (name,))))
        found[key] = Matrix(tuple(entry.size), entry.properties.dtype, pieces, trouble)
    return found


def _of_path(path: Place, allow_pickle: bool) -> dict[Key, Matrix]:
    try:
        names = sorted(_storage.versions(path))
    except NotADirectoryError:
        return _of_file(path)
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} does not exist. Give {_FORMS}.") from None
    if ".metadata" in names:
        return _of_distributed(path, allow_pickle)
    # A large model is saved as several numbered files.
    files = [name for name in names if name.lower().endswith(".safetensors")]
    found = [_of_file(path / name) for name in files]
    merged = {key: matrix for matrices in found for key, matrix in matrices.items()}
    if not files or len(merged) < sum(map(len, found)):
        raise ValueError(f"{path} is a folder that is not one checkpoint. Give {_FORMS}.")
    return merged


def _weights(found: dict[Key, Matrix]) -> dict[str, Matrix]:
    """By their keys in the model's own state dict."""
    found = {
        key: each for key, each in found.items() if not any(map(_OPTIMIZER.fullmatch, key[:-1]))
    }
    while True:
        nests = {key[0] for key in found if len(key) > 1}
        sole = list(nests) if len(nests) == 1 and all(len(key) > 1 for key in found) else []
        if (nest := next(iter([each for each in _NESTS if each in nests] + sole), None)) is None:
            break
        if nest not in _NESTS and all(key[1:] in (("weight",), ("bias",)) for key in found):
            break
        found = {key[1:]: each for key, each in found.items() if key[0] == nest}
    names = {
        key: [each for each in ".".join(key).split(".") if each not in WRAPPED] for key in found
    }
    while names and all(parts[0] == "module" and parts[1:] for parts in names.values()):
        names = {key: parts[1:] for key, parts in names.items()}
    return {".".join(parts): found[key] for key, parts in names.items()}


def open_checkpoint(source: Any, which: str, allow_pickle: bool) -> Checkpoint:
    if isinstance(source, nn.Module):
        return _of_module(source)
    if isinstance(source, (str, os.PathLike)):
        found = _of_path(place(source), allow_pickle)
    elif isinstance(source, (Mapping, Tensor)):
        found = {key: in_memory(value) for key, value in _tensors(source)}
    else:
        raise TypeError(f"`{which}` is a {type(source).__name__}. Give {_FORMS}.")
    weights, matrices = _weights(found), {}
    tables: list[str] = []
    layers: list[str] = []
    for key, matrix in weights.items():
        if len(matrix.shape) == 2:
            name = "embedding" if key in ("", "weight") else key.removesuffix(".weight")
            matrices[name] = matrix
            bias = weights.get(key.replace("weight", "bias")) if "weight" in key else None
            is_layer = bias is not None and len(bias.shape) == 1 and bias.shape[0] in matrix.shape
            is_quantized = matrix.dtype in (torch.uint8, torch.int8)
            if matrix.dtype.is_floating_point or is_quantized:
                (layers if is_layer and "emb" not in name.lower() else tables).append(name)
    if not matrices:
        where = source if isinstance(source, (str, Path)) else f"`{which}`"
        raise ValueError(f"{where} holds no matrix of weights. Give {_FORMS}.")
    return Checkpoint(matrices, tables, False, layers)
