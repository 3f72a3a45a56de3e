"""Finds the matrices of a module, a state dict or a saved checkpoint, without reading them."""

from __future__ import annotations

import json
import os
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recviz import _storage
from recviz._names import clipped
from recviz._storage import Place, place
from recviz.model import WRAPPED, Table, Unreadable, discover
from recviz.offline._matrices import (
    ON_META,
    SPREAD_OUT,
    Matrix,
    Piece,
    Read,
    Window,
    in_file,
    in_memory,
)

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
            window: Any = Window(file, start, size)
            return dict(_tensors(torch.load(window, device, weights_only=True)))

    found, loaded = {}, None
    for key, hollow in load("meta").items():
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
            *(path, 8 + size + own["data_offsets"][0], own["shape"]),
            dtype=getattr(torch, _TYPES.get(own["dtype"], "int64")),
        )
        for name, own in header.items()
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
    for name, own in described.items():
        if not hasattr(own, "chunks"):
            continue
        pieces, trouble = [], ""
        for chunk in own.chunks if len(own.size) == 2 else ():
            if chunk.sizes.numel():
                where = stored[name, tuple(chunk.offsets)]
                read = partial(_chunk, folder / where.relative_path, where.offset, where.length)
                pieces.append(Piece(*chunk.offsets, *chunk.sizes, read))  # type: ignore[call-arg]
                if getattr(where, "transform_descriptors", None):
                    trouble = "it was saved compressed or encrypted"
        key = tuple(map(str, (metadata.planner_data or {}).get(name, (name,))))
        found[key] = Matrix(tuple(own.size), own.properties.dtype, pieces, trouble)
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
    merged = {key: matrix for own in found for key, matrix in own.items()}
    if not files or len(merged) < sum(map(len, found)):
        raise ValueError(f"{path} is a folder that is not one checkpoint. Give {_FORMS}.")
    return merged


def _weights(found: dict[Key, Matrix]) -> dict[str, Matrix]:
    """By their keys in the model's own state dict."""
    found = {key: own for key, own in found.items() if not any(map(_OPTIMIZER.fullmatch, key[:-1]))}
    while True:
        nests = {key[0] for key in found if len(key) > 1}
        sole = list(nests) if len(nests) == 1 and all(len(key) > 1 for key in found) else []
        if (nest := next(iter([own for own in _NESTS if own in nests] + sole), None)) is None:
            break
        if nest not in _NESTS and all(key[1:] in (("weight",), ("bias",)) for key in found):
            break
        found = {key[1:]: own for key, own in found.items() if key[0] == nest}
    names = {key: [own for own in ".".join(key).split(".") if own not in WRAPPED] for key in found}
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
