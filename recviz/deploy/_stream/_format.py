"""One update: its contents, and its bytes as a safetensors file.

This is format version 2.

Update `n` is the safetensors file named by `n` in 12 digits, such as `000000000042.safetensors`.
Nothing is ever unpickled from it. It is written under a hidden `.tmp` name, synced, and then linked
into place, or created as an object; a compacted update is renamed over the newest one that it
stands for. Its tensors are:

- `<table>.rows`: `[sent, dim]`, the rows as they are stored. Absent if `sent` is 0.
- `<table>.ids`: `[sent]`, rising int64 global rows. Absent if no row or every row is sent.

The metadata has two strings. `sha256` is the hex digest of the `recviz` string followed by the
tensors' bytes, in the order of their names. `recviz` is JSON:

- `version`: 2. Version 1 had no dense tensors, and is read and continued as it is.
- `stream`: A random id that all updates of a stream share.
- `first`, `number`: The updates that this file stands for. They are equal unless it is compacted;
  it then applies to a replica at any update from `first - 1` on.
- `tables`: For every table and other tensor: `rows`, `dim`, `dtype` (torch's name), `dense`,
  `sent`, and the checksums `before` and `after` as 16 hex digits. `before` is null if unknown.

A dense tensor has its `state_dict` name. It is flattened to one row, or past 1 MB to the rows of
its first axis, and may be in some of a stream's updates only. For a table's checksum, pad each row
with zeros to a multiple of 8 bytes, and read the table as little-endian unsigned 64-bit words.
Then, with all arithmetic modulo 2⁶⁴:

```text
for each word x, with i counting from 1:
    x = x ^ (i * 0x9E3779B97F4A7C15)
    x = (x ^ (x >> 32)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 32)) * 0x94D049BB133111EB
    checksum += x ^ (x >> 32)
```

It is a sum, so each shard adds its own part, and a row's part is its fingerprint.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from recviz._storage import Place, despite_stale_handles
from recviz.deploy._tensor_file import digest, pieces

VERSION = 2
# safetensors' own limit.
_LONGEST_HEADER = 100_000_000
MEND = "Restore the file, or have the trainer call publish(full=True)."


class StreamError(RuntimeError):
    """A stream cannot be read or continued. The replica and the stream are as they were.

    - **An update is missing, truncated, corrupted or misnamed**. `poll` raises. Mend: Restore it,
      or `publish(full=True)`.
    - **An update is from another stream**. `poll` raises. Mend: Take it away. If the whole stream
      is new, create a new `Subscriber`.
    - **An update has a newer format**. `poll` raises. Mend: Upgrade recviz.
    - **The replica began from other weights, or was changed**. `poll` raises, unless earlier
      updates can repair it. Mend: `publish(full=True)`.
    - **`publish` raised: a full disk, Ctrl-C**. Nothing is lost. Mend: Call it again.
    - **The publisher was killed**. An update is there whole, or not at all. Mend: Create a
      `Publisher` on the same directory.
    - **Two publishers share a directory**. The later `publish` raises; nothing is overwritten.
      Mend: Stop one.
    """


class NewerFormat(StreamError):
    pass


class TableShape(NamedTuple):
    rows: int
    dim: int
    dtype: str
    # Whether it is another parameter or buffer. Those may come and go in the course of a stream.
    dense: bool = False

    def __str__(self) -> str:
        return f"{self.rows} × {self.dim} {self.dtype}"


class Entry(NamedTuple):
    """What a header says of one table. The checksums are of the whole table."""

    shape: TableShape
    sent: int
    before: int | None
    after: int


class Header(NamedTuple):
    stream: str
    # A compacted update stands for those from `first` to `number`.
    first: int
    number: int
    tables: Mapping[str, Entry]

    @property
    def full(self) -> bool:
        return all(entry.sent == entry.shape.rows for entry in self.tables.values())

    @property
    def shapes(self) -> dict[str, TableShape]:
        return {name: entry.shape for name, entry in self.tables.items()}

    @property
    def before(self) -> dict[str, int | None]:
        return {name: entry.before for name, entry in self.tables.items()}

    @property
    def after(self) -> dict[str, int]:
        return {name: entry.after for name, entry in self.tables.items()}


class ChangedValues(NamedTuple):
    """Rising int64 `ids`, and those rows as they are stored."""

    ids: Tensor
    values: Tensor


class Update(NamedTuple):
    header: Header
    # Only the tables that have rows.
    rows: Mapping[str, ChangedValues]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode(update: Update) -> list[bytes | memoryview]:
    header, tensors = update.header, {}
    for name, rows in update.rows.items():
        tensors[f"{name}.rows"] = rows.values.contiguous()
        if len(rows.ids) < header.tables[name].shape.rows:
            tensors[f"{name}.ids"] = rows.ids.contiguous()
    tables = {
        name: {
            **entry.shape._asdict(),
            "sent": entry.sent,
            "before": None if entry.before is None else f"{entry.before:016x}",
            "after": f"{entry.after:016x}",
        }
        for name, entry in header.tables.items()
    }
    fields = {"version": VERSION, **header._asdict(), "tables": tables}
    return pieces("recviz", json.dumps(fields, separators=(",", ":")), tensors)


@contextmanager
def _reading(path: Place) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise StreamError(f"{path} is missing. {MEND}") from None
    except (ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise StreamError(f"{path} is truncated or corrupted ({error}). {MEND}") from error


def _read_start(file: BinaryIO, path: Place) -> tuple[Header, dict[str, str]]:
    size, _ = file.seek(0, os.SEEK_END), file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if not 0 < length <= min(_LONGEST_HEADER, size - 8):
        raise ValueError("it does not begin with a whole safetensors header")
    metadata = json.loads(file.read(length)).get("__metadata__") or {}
    if "recviz" not in metadata:
        raise StreamError(f"{path} is foreign: no recviz Publisher wrote it. {MEND}")
    fields = json.loads(metadata["recviz"])
    if fields["version"] > VERSION:
        raise NewerFormat(
            f"{path} has format version {fields['version']}, and this recviz reads up to "
            f"{VERSION}. Upgrade recviz."
        )
    tables = {
        name: Entry(
            TableShape(
                int(table["rows"]), int(table["dim"]), table["dtype"], table.get("dense", False)
            ),
            int(table["sent"]),
            None if table["before"] is None else int(table["before"], 16),
            int(table["after"], 16),
        )
        for name, table in fields["tables"].items()
    }
    header = Header(fields["stream"], int(fields["first"]), int(fields["number"]), tables)
    if not 1 <= header.first <= header.number == int(path.stem):
        raise StreamError(f"{path} is misnamed: it holds update {header.number}. {MEND}")
    return header, metadata


@despite_stale_handles
def read_header(path: Place) -> Header:
    """Reads only the start of the file, so its checksum is not verified."""
    with _reading(path) as file:
        return _read_start(file, path)[0]


@despite_stale_handles
def read_update(path: Place) -> Update:
    with _reading(path) as file:
        header, metadata = _read_start(file, path)
        file.seek(0)
        tensors = safetensors.torch.load(file.read())
        if digest(metadata["recviz"], tensors) != metadata["sha256"]:
            raise ValueError("its contents do not match its SHA-256")
        rows = {}
        for name, (shape, sent, _, _) in header.tables.items():
            if not sent:
                continue
            values = tensors[f"{name}.rows"]
            ids = torch.arange(sent, device="cpu") if sent == shape.rows else tensors[f"{name}.ids"]
            if (
                (ids.shape, ids.dtype) != ((sent,), torch.int64)
                or (values.shape, dtype_name(values.dtype)) != ((sent, shape.dim), shape.dtype)
                or not (ids[0] >= 0 and ids[-1] < shape.rows and (ids[1:] > ids[:-1]).all())
            ):
                raise ValueError(f"the rows of {name!r} are not those that its header describes")
            rows[name] = ChangedValues(ids, values)
        return Update(header, rows)
