"""The safetensors file of a stream update or of a whole model, with its checksum."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from shutil import copyfileobj
from tempfile import NamedTemporaryFile
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from recviz._storage import Place, despite_stale_handles, write_whole


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def digest(text: str, tensors: Mapping[str, Tensor]) -> str:
    """The SHA-256 of `text`, then of each tensor's bytes in the order of their names."""
    result = hashlib.sha256(text.encode())
    for key in sorted(tensors):
        result.update(_bytes_of(tensors[key]))
    return result.hexdigest()


def pieces(key: str, text: str, tensors: Mapping[str, Tensor]) -> list[bytes | memoryview]:
    """The file, in the tensors' own memory: safetensors would make two copies of them."""
    header: dict[str, Any] = {"__metadata__": {key: text, "sha256": digest(text, tensors)}}
    hollow = {name: tensor.new_empty(0) for name, tensor in tensors.items()}
    header |= json.loads(safetensors.torch.save(hollow)[8:])
    end, names = 0, sorted(tensors, key=lambda name: -tensors[name].element_size())  # To align.
    for name in names:
        start, end = end, end + tensors[name].nbytes
        header[name].update(shape=list(tensors[name].shape), data_offsets=[start, end])
    head = json.dumps(header, separators=(",", ":")).encode()
    head += b" " * (-len(head) % 8)
    return [len(head).to_bytes(8, "little") + head, *(_bytes_of(tensors[name]) for name in names)]


@contextmanager
def _on_disk(path: Place) -> Iterator[Path]:
    with path.open("rb") as file:  # Python's errors name the path and cause; safetensors' may not.
        if isinstance(path, Path):
            yield path
            return
        with NamedTemporaryFile() as copy:
            copyfileobj(file, copy, 1 << 26)
            copy.flush()
            yield Path(copy.name)


class ModelFormat:
    """The file of one `kind` of model, which the function named `writer` writes."""

    def __init__(self, kind: str, version: int, writer: str) -> None:
        self._kind, self._key, self._version, self._writer = kind, f"recviz.{kind}", version, writer
        self.mend = f"Write it again with `{writer}`."

    def write(self, path: Place, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """The file appears whole or not at all."""
        data = pieces(self._key, json.dumps({"version": self._version, **header}), tensors)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, data, f".{self._kind}-{uuid.uuid4().hex}.tmp")

    @contextmanager
    def refusing(self, path: Place) -> Iterator[None]:
        try:
            yield
        except (safetensors.SafetensorError, json.JSONDecodeError, LookupError, TypeError) as error:
            raise ValueError(
                f"{path} is truncated, corrupted or foreign ({error}). {self.mend}"
            ) from error

    def read(self, path: Place) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Raises ValueError unless the file is whole, of this kind and of a known version."""
        with self.refusing(path), torch.device("cpu"):  # The caller's may be the meta device.
            return despite_stale_handles(self._read)(path)

    def _read(self, path: Place) -> tuple[dict[str, Any], dict[str, Tensor]]:
        with _on_disk(path) as local, safetensors.safe_open(local, "pt") as file:
            metadata = file.metadata() or {}
            if self._key not in metadata:
                raise ValueError(
                    f"{path} holds no {self._kind} model. Give a file from `{self._writer}`."
                )
            header = json.loads(metadata[self._key])
            if header["version"] > self._version:
                raise ValueError(
                    f"{path} has format version {header['version']}, and this recviz reads up to "
                    f"{self._version}. Upgrade recviz."
                )
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (no dict)
        if digest(metadata[self._key], tensors) != metadata["sha256"]:
            raise ValueError(f"{path} is corrupted: it does not match its SHA-256. {self.mend}")
        return header, tensors
