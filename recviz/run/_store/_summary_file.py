"""A rank's Summary as one small file, of which a reader unpacks only the tables that it needs.

It has the manifest and the groups of a saved run, as packed records: Parquet takes far longer to
open than these take to read. See docs/format.md.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from recviz import _storage
from recviz.count._summary import Summary, TableSummary
from recviz.count._timeline import records
from recviz.run._store import _files, _parquet
from recviz.run._store._frames import OPTIONAL, SCHEMAS, Frames, Json

_GROUPS: dict[str, dict[str, Any]] = {
    **{group: schema for group, schema in SCHEMAS.items() if group != "labels"},
    **{group: {**SCHEMAS[group], "measured": pl.Boolean} for group in ("rows", "probes")},
    "trail": {**SCHEMAS["trail"], "total": pl.Int64},
    "popularity": dict(least=pl.Int64, rows=pl.Int64, lookups=pl.Float64),
}
_RECORDS = {
    group: np.dtype([(name, _parquet.alias(kind)) for name, kind in schema.items()]).newbyteorder(
        "<"
    )
    for group, schema in _GROUPS.items()
}
# Format version 4 has these pieces alone, and its rows have no `norm`.
_GROUPS_4 = ("rows", "drift", "heat", "trail", "trace", "reuse", "probes", "vectors", "popularity")


# The facts that merging totals needs. A table's other facts are packed with its groups.
_AT_HAND = (
    *("name", "aliases", "rows", "dim", "replicated", "shards", "whole"),
    *("lookups", "eval_lookups", "scored_lookups", "out_of_range", "padding"),
    *("row_sample", "drift_sample"),
)


class Contents(NamedTuple):
    manifest: Json
    # The features and each table, compressed, where the manifest says.
    data: bytes | memoryview


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _pieces(table: TableSummary, facts: Json) -> list[bytes]:
    groups, pieces = _parquet.groups_of(table, table.lines), []
    groups["popularity"] = vars(table.popularity)
    for group, record in _RECORDS.items():
        columns = [groups[group][name] for name in _GROUPS[group]]
        pieces.append(np.rec.fromarrays(columns, record).tobytes())
    heavy = table.popularity.heavy
    more = {
        **{name: value for name, value in facts.items() if name not in _AT_HAND},
        "untrained_lookups": table.untrained_lookups,
        "heavy": heavy if np.isfinite(heavy) else 0,
    }
    labels = [np.asarray(groups["labels"][name]).tolist() for name in ("row", "label")]
    return [*pieces, _json(labels), _json(more)]


def contents_of(summary: Summary, halvings: Sequence[int]) -> Contents:
    """`halvings` are those of the tables' samples of rows."""
    manifest, data, tables = _files.manifest_of(summary, None), bytearray(), []

    def pack(pieces: list[bytes]) -> list[int]:
        start = len(data)
        data.extend(pa.compress(b"".join(pieces), "zstd", asbytes=True))
        return [start, len(data), *map(len, pieces)]

    for table, facts, level in zip(summary.tables, manifest["tables"], halvings, strict=True):
        own = {name: facts[name] for name in _AT_HAND}
        own.update(kept_rows=facts["row_sample"], kept_drift=facts["drift_sample"])
        own.update(row_sample=0.5**level, drift_sample=min(0.5**level, facts["drift_sample"]))
        tables.append({**own, "packed": pack(_pieces(table, facts))})
    manifest.update(tables=tables, features=pack([_json(manifest["features"])]))
    return Contents(manifest, bytes(data))


def encode(contents: Contents) -> bytes:
    rest = _json(contents.manifest) + b"\n" + contents.data
    return rest + zlib.crc32(rest).to_bytes(4, "little")


def read(path: _storage.Place) -> Contents:
    data = _storage.read(path)
    rest, end = memoryview(data)[:-4], data.find(b"\n")
    if end < 0 or zlib.crc32(rest).to_bytes(4, "little") != data[-4:]:
        raise _files.damaged(path, "truncated or altered: its checksum does not match")
    manifest = json.loads(data[:end])
    _files.check_format(path, manifest)
    return Contents(manifest, rest[end + 1 :])


def _frame(group: str, pieces: Mapping[int, memoryview]) -> pl.DataFrame:
    lines = np.frombuffer(b"".join(pieces.values()), _RECORDS[group])
    nulls = {name: lines[name] == -1 for name in OPTIONAL if name in _GROUPS[group]}
    if "measured" in _GROUPS[group]:
        nulls["drift"] = ~lines["measured"]
    columns = {
        name: pl.Series(pa.array(lines[name].copy(), mask=nulls.get(name)))
        for name in _GROUPS[group]
        if name != "measured"
    }
    lengths = [len(piece) // lines.itemsize for piece in pieces.values()]
    return pl.DataFrame({**columns, "rank": np.array(list(pieces), np.int32).repeat(lengths)})


def _unpacked(data: bytes | memoryview, start: int, end: int, *sizes: int) -> Iterator[memoryview]:
    rest = memoryview(pa.decompress(data[start:end], sum(sizes), "zstd", asbytes=True))
    for size in sizes:
        yield rest[:size]
        rest = rest[size:]


def features_of(file: Contents) -> list[Json]:
    (text,) = _unpacked(file.data, *file.manifest["features"])
    return list(json.loads(bytes(text)))


def _upgraded(pieces: Sequence[memoryview]) -> list[memoryview]:
    old, kind = dict(zip(_GROUPS_4, pieces, strict=True)), _RECORDS["rows"]
    rows = np.frombuffer(old["rows"], [column for column in kind.descr if column[0] != "norm"])
    columns = (-1 if name == "norm" else rows[name] for name in _GROUPS["rows"])
    old["rows"] = records(kind, len(rows), *columns).view(np.uint8).data
    return [old.get(group, memoryview(b"")) for group in _GROUPS]


def table_of(
    parts: Mapping[int, Json], data: Mapping[int, bytes | memoryview]
) -> tuple[dict[int, Json], Frames]:
    """One table's whole facts on each rank, and its groups from all, by the facts at hand."""
    pieces: dict[str, dict[int, memoryview]] = {group: {} for group in _GROUPS}
    whole: dict[int, Json] = {}
    labels: dict[int, str] = {}
    for rank, facts in parts.items():
        *groups, named, more = _unpacked(data[rank], *facts["packed"])
        groups = _upgraded(groups) if len(groups) == len(_GROUPS_4) else groups
        whole[rank] = facts | json.loads(bytes(more))
        labels.update(zip(*json.loads(bytes(named)), strict=True))
        for group, piece in zip(pieces.values(), groups, strict=True):
            group[rank] = piece
    frames = {group: _frame(group, own) for group, own in pieces.items()}
    columns = {"row": list(labels), "label": list(labels.values())}
    return whole, {**frames, "labels": pl.DataFrame(columns, schema=SCHEMAS["labels"])}
