"""Finds the tensors in a saved checkpoint, without reading their values."""

from __future__ import annotations

import json
import os
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from recviz import _storage
from recviz._names import clipped
from recviz._storage import Place
from recviz._url import Url
from recviz.offline._matrix import File, FileSlice, Matrix, Piece, Read, in_file, in_memory

Key = tuple[str, ...]
Found = dict[Key, Matrix]
FORMS = "a module, a state dict, a .safetensors or .pt file, or a checkpoint's folder"
_TYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "I8": "int8", "U8": "uint8"},
}
_CONSENT = "can run any code when it is read. If you trust it, pass allow_pickle=True."
# A Hugging Face folder's weights, the safest first. It has a trainer's other files too.
_HUB_FILES = (r".*\.safetensors", r"pytorch_model(-\d+-of-\d+)?\.bin")
_LARGEST_HEADER = 1 << 27


class _Download:
    """A web server need not serve parts of a file, so it is read from a temporary copy."""

    def __init__(self, url: Url) -> None:
        self._url, self._copy = url, NamedTemporaryFile(prefix="recviz-")  # noqa: SIM115
        url.download(self._copy.name)

    def __str__(self) -> str:
        return str(self._url)

    def open(self, mode: Any) -> Any:
        return open(self._copy.name, mode)


def _is_on_the_web(path: Place) -> bool:
    return isinstance(path, Url) and path.text.lower().startswith(("http://", "https://"))


def tensors_in(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, Tensor):
        # A graph model keeps its sparse adjacency matrix beside its tables.
        yield from [] if type(value) is Tensor and value.layout != torch.strided else [(key, value)]
    elif isinstance(value, nn.Module):
        yield from tensors_in(value.state_dict(), key)
    elif isinstance(value, (Mapping, list, tuple)):
        for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(inner, (*key, str(name)))


def _of_torch(path: File, start: int, size: int, allow_pickle: bool) -> Found:
    """The tensors that `torch.save` wrote to a stretch of a file."""

    def load(device: str) -> dict[Key, Any]:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol|TypedStorage")
            window: Any = FileSlice(file, start, size)
            return dict(tensors_in(torch.load(window, device, weights_only=not allow_pickle)))

    found, loaded = {}, None
    try:
        hollows = load("meta")
    except RuntimeError:  # Quantized tensors cannot be loaded so, nor sparse ones in torch 2.7.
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


def _is_safetensors(file: BinaryIO, start: int) -> bool:
    file.seek(start)
    return file.read(9)[6:] == b"\0\0{"


def _of_safetensors(path: File, start: int) -> tuple[Found, dict[Key, Sequence[int]]]:
    """With the corners of those that are one rank's part of a larger tensor."""
    with path.open("rb") as file:
        file.seek(start)
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, _LARGEST_HEADER)))
    parts = json.loads((header.pop("__metadata__", None) or {}).get("DCP_SHARDING_INFO", "{}"))
    found: Found = {
        (name,): in_file(
            *(path, start + 8 + size + entry["data_offsets"][0], entry["shape"]),
            dtype=getattr(torch, _TYPES.get(entry["dtype"], "int64")),
        )
        for name, entry in header.items()
    }
    return found, {(name,): part["saved_offsets"] for name, part in parts.items()}


def _moved(matrix: Matrix, corner: Sequence[int] | None) -> Matrix:
    if not corner or not matrix.pieces:
        return matrix
    piece = matrix.pieces[0]._replace(first_row=corner[0], first_column=corner[1])
    return Matrix((corner[0] + piece.rows, corner[1] + piece.columns), matrix.dtype, [piece])


def _refusal(path: File, error: Exception) -> str:
    if isinstance(error, pickle.UnpicklingError) and "Weights only load failed" in str(error):
        if pickled := re.search(r"GLOBAL ([\w.]+)", str(error)):
            return f"{path} holds a {pickled[1]}, and a pickle of more than tensors {_CONSENT}"
        if "Unsupported operand 149" in str(error):  # It starts a frame.
            return f"{path} has pickle protocol 4 or 5, which torch cannot check, and so {_CONSENT}"
    if isinstance(error, (ImportError, AttributeError)):
        return (
            f"{path} holds an object whose class cannot be imported here ({error}). Compare it "
            "where that code is, or save the model's state_dict() alone."
        )
    cause = clipped(f"{type(error).__name__}: {error}".partition("\n")[0].split(". ")[0], 120)
    return f"{path} is damaged, or no checkpoint ({cause}). Give {FORMS}."


def _of_file(given: Place, allow_pickle: bool) -> list[Found]:
    """What it has, or for an index, what each file that it lists has."""
    path = _Download(given) if isinstance(given, Url) and _is_on_the_web(given) else given
    with path.open("rb") as file:
        is_json, is_safetensors = file.read(1) == b"{", _is_safetensors(file, 0)
        size = file.seek(0, os.SEEK_END)
        try:
            if is_safetensors:
                found, corners = _of_safetensors(path, 0)
                return [{key: _moved(each, corners.get(key)) for key, each in found.items()}]
            if not is_json:
                return [_of_torch(path, 0, size, allow_pickle)]
            file.seek(0)
            names = sorted(set(json.loads(file.read(_LARGEST_HEADER))["weight_map"].values()))
        except Exception as error:
            raise ValueError(_refusal(path, error)) from None
    if given.name in names:
        raise ValueError(f"{given} lists itself as a file of weights. Give {FORMS}.")
    return [found for name in names for found in _of_file(given.parent / name, allow_pickle)]


def _chunk(path: Place, start: int, size: int, name: str, shape: tuple[int, ...]) -> Read:
    try:
        with path.open("rb") as file:
            if _is_safetensors(file, start):
                matrix = _of_safetensors(path, start)[0][name,]
            else:
                matrix = _of_torch(path, start, size, False)[()]
        if matrix.shape != shape:
            raise ValueError(f"{name} has the shape {matrix.shape}")
    except Exception as error:
        cause = "is missing" if isinstance(error, FileNotFoundError) else "is damaged"
        raise ValueError(f"{path} {cause}. Copy the checkpoint's folder again, whole.") from error
    return matrix.reader()


def _of_distributed(path: Place, allow_pickle: bool) -> Found:
    """From the metadata of all ranks, or without collectives, of one."""
    if not allow_pickle:
        raise ValueError(
            f"{path.parent} is a distributed checkpoint. Its metadata is a pickle, which {_CONSENT}"
        )
    try:
        metadata = pickle.loads(_storage.read(path))
        places, described = metadata.storage_data.items(), metadata.state_dict_metadata
    except Exception as error:
        raise ValueError(f"{path} is damaged ({error!r}).") from None
    stored, found = {(at.fqn, tuple(at.offset or ())): where for at, where in places}, {}
    for name, entry in described.items():
        if not hasattr(entry, "chunks"):
            continue
        pieces, trouble = [], ""
        for chunk in entry.chunks if len(entry.size) == 2 else ():
            if chunk.sizes.numel():
                where = stored[name, tuple(chunk.offsets)]
                stretch = path.parent / where.relative_path, where.offset, where.length
                read = partial(_chunk, *stretch, name, tuple(chunk.sizes))
                pieces.append(Piece(*chunk.offsets, *chunk.sizes, read))  # type: ignore[call-arg]
                if getattr(where, "transform_descriptors", None):
                    trouble = "it was saved compressed or encrypted"
        key = tuple(map(str, (metadata.planner_data or {}).get(name, (name,))))
        found[key] = Matrix(tuple(entry.size), entry.properties.dtype, pieces, trouble)
    return found


def _merged(path: Place, files: Sequence[Found], of_ranks: bool = False) -> Found:
    """Ranks may each save a copy of one part. Other files that do are of several checkpoints."""
    merged: Found = {}
    for key, matrix in (item for found in files for item in found.items()):
        if key in merged and len(matrix.shape) == 2:
            known = merged[key]
            corners = {piece[:2] for piece in known.pieces}
            new = [piece for piece in matrix.pieces if piece[:2] not in corners]
            if len(new) < len(matrix.pieces) and not of_ranks:
                raise ValueError(
                    f"{path} is a folder that is not one checkpoint: several of its files have "
                    f"{'.'.join(key)!r}. Give one of them."
                )
            shape = tuple(map(max, known.shape, matrix.shape))
            matrix = known._replace(shape=shape, pieces=[*known.pieces, *new])
        merged[key] = matrix
    for key, matrix in merged.items():
        if len(matrix.shape) == 2 and not (matrix.is_whole or matrix.trouble):
            merged[key] = matrix._replace(trouble="some ranks' parts of it are missing")
    return merged


def saved_at(path: Place, allow_pickle: bool) -> Found:
    try:
        if _is_on_the_web(path):  # It cannot be listed.
            return _merged(path, _of_file(path, allow_pickle))
        names = sorted(_storage.versions(path))
    except NotADirectoryError:
        return _merged(path, _of_file(path, allow_pickle))
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error.filename} does not exist. Give {FORMS}.") from None

    def named(pattern: str) -> list[Place]:
        return [path / name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]

    if metadata := named(r"\.metadata") or named(r"__\d+\.metadata"):
        return _merged(path, [_of_distributed(each, allow_pickle) for each in metadata], True)
    index = named(r".*\.safetensors\.index\.json")
    files = index if len(index) == 1 else next(filter(None, map(named, _HUB_FILES)), [])
    if not files:
        raise ValueError(f"{path} is a folder that is not one checkpoint. Give {FORMS}.")
    of_ranks = all(file.name.startswith("shard-") for file in files)
    return _merged(path, [f for file in files for f in _of_file(file, allow_pickle)], of_ranks)
