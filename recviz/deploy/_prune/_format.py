"""The file of a pruned model, as safetensors. docs/pruning.md specifies it."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copyfileobj
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from recviz._storage import Place, despite_stale_handles, write_whole
from recviz.deploy._tensor_file import digest, pieces

VERSION = 1
_KEY = "recviz.pruned"


class Contents(NamedTuple):
    # By `state_dict` key. A table has only its kept rows here.
    state: dict[str, Tensor]
    # Buffers that `state_dict` leaves out.
    transient: dict[str, Tensor]
    # By the same key, for each pruned table: its kept rows, and how many it had.
    kept: dict[str, Tensor]
    rows: dict[str, int]


def write(path: Place, contents: Contents) -> None:
    """The file appears whole or not at all. The tensors must be contiguous and unshared."""
    tensors = {
        f"{part}/{name}": tensor
        for part in ("state", "transient", "kept")
        for name, tensor in getattr(contents, part).items()
    }
    data = pieces(_KEY, json.dumps({"version": VERSION, "rows": contents.rows}), tensors)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, data, f".pruned-{uuid.uuid4().hex}.tmp")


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


@despite_stale_handles
def read(path: Place) -> Contents:
    """Raises ValueError unless the file is whole, ours and of a known version."""
    mend = "Write it again with `save_pruned`."
    try:
        with _on_disk(path) as local, safetensors.safe_open(local, "pt") as file:
            metadata = file.metadata() or {}
            if _KEY not in metadata:
                raise ValueError(f"{path} holds no pruned model. Give a file from `save_pruned`.")
            header = json.loads(metadata[_KEY])
            if header["version"] > VERSION:
                raise ValueError(
                    f"{path} has format version {header['version']}, and this recviz reads up to "
                    f"{VERSION}. Upgrade recviz."
                )
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (no dict)
        if digest(metadata[_KEY], tensors) != metadata["sha256"]:
            raise ValueError(f"{path} is corrupted: it does not match its SHA-256. {mend}")
        contents = Contents({}, {}, {}, header["rows"])
        parts = {"state": contents.state, "transient": contents.transient, "kept": contents.kept}
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            parts[part][name] = tensor
        for name, rows in contents.rows.items():
            kept = contents.kept[name]
            sized = (kept.dtype, kept.shape) == (torch.int64, contents.state[name].shape[:1])
            if not (sized and kept[0] >= 0 and kept[-1] < rows and (kept.diff() > 0).all()):
                raise ValueError(f"{path} has no valid list of rows for {name!r}. {mend}")
    except (safetensors.SafetensorError, json.JSONDecodeError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is truncated, corrupted or foreign ({error}). {mend}") from error
    return contents
