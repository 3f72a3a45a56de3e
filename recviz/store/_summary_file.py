"""A rank's Summary as one small file, of which a reader unpacks only the tables that it needs.

Totals and histograms stay whole. Each sample is thinned to the rank's share of the job's, so that
hundreds merge in a moment. Records are packed, since Parquet takes far longer to open than these
take to read. They are stored byte by byte: every record's first byte, then every second, and so on.
That compresses in a quarter of the time, and better. See docs/reference/format.md.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recviz import _storage
from recviz.count._records import Labels
from recviz.count._schema import Json, RankShare, columns_of, facts_of, to_json
from recviz.count._summary import Summary, TableSummary, TableTotals
from recviz.store import _folder, _migrations
from recviz.store._tables import GROUPS, stored_facts, table_from

# The columns of each group but the labels, which are JSON.
_LAYOUT = {
    kind.NAME: ", ".join(f"{spec.stored} {spec.dtype}" for spec in columns_of(kind).values())
    for kind in GROUPS.values()
    if kind is not Labels
}
# A table's other facts are packed with its groups.
_IN_MANIFEST = {spec.stored for spec in facts_of(TableTotals).values()}
# Up to this many replicas of a shard each give its full share.
_REPLICAS = 8


class SummaryFile(NamedTuple):
    manifest: Json
    # The features and each table, compressed, where the manifest says.
    data: bytes | memoryview

    def encode(self) -> bytes:
        rest = _json(self.manifest) + b"\n" + self.data
        return rest + zlib.crc32(rest).to_bytes(4, "little")

    def _unpacked(self, start: int, end: int, *sizes: int) -> Iterator[memoryview]:
        rest = memoryview(pa.decompress(self.data[start:end], sum(sizes), "zstd", asbytes=True))
        for size in sizes:
            yield rest[:size]
            rest = rest[size:]

    def features(self) -> list[Json]:
        (text,) = self._unpacked(*self.manifest["features"])
        return list(json.loads(bytes(text)))

    def _columns(self, piece: np.ndarray, kind: np.dtype) -> dict[str, np.ndarray]:
        if (columns := _migrations.earlier_columns(self.manifest, piece, kind)) is not None:
            return columns
        records = piece.reshape(kind.itemsize, -1).T.ravel().view(kind)
        return {name: records[name] for name in kind.names or ()}

    def table(self, facts: Json) -> TableSummary:
        """`facts` are its entry in the manifest."""
        *pieces, labels, more = self._unpacked(*facts["packed"])
        groups: dict[str, Any] = {}
        for (name, layout), piece in zip(self.manifest["layout"].items(), pieces, strict=True):
            if piece:
                groups[name] = [self._columns(np.frombuffer(piece, np.uint8), _packed_type(layout))]
        groups[Labels.NAME] = [dict(zip(("row", "label"), json.loads(bytes(labels)), strict=True))]
        return table_from(facts | json.loads(bytes(more)), groups, self.manifest["steps"])


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


@cache
def _packed_type(layout: str) -> np.dtype:
    columns = (column.split() for column in layout.split(", "))
    return np.dtype([(name, f"<{kind}") for name, kind in columns])


def _thinned(table: TableSummary, job_lookups: int, rank: int, ranks: int) -> TableSummary:
    first_row, rows = (table.shards[0].first_row, table.shards[0].rows) if table.shards else (0, 0)
    held = rows / max(table.rows, 1)
    load = min(max(held, table.lookups / max(job_lookups, 1)), 1)
    room = load / max(ranks * held * table.replicated / _REPLICAS, 1)
    share = RankShare(rank, ranks, first_row, rows == table.rows, load, room, {})
    for name in GROUPS:
        share.kept[name] = getattr(table, name).thinned(share)
    return replace(table, **share.kept)


def _byte_by_byte(column: np.ndarray, dtype: str) -> bytes:
    values = np.ascontiguousarray(column, f"<{dtype}")
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _pieces(table: TableSummary) -> Iterator[bytes]:
    for name, kind in GROUPS.items():
        if kind is not Labels:
            columns = getattr(table, name).columns().values()
            types = (spec.dtype for spec in columns_of(kind).values())
            yield b"".join(map(_byte_by_byte, columns, types))
    yield _json([table.labels.row.tolist(), table.labels.label.tolist()])


def summary_file(summary: Summary, ranks: int) -> SummaryFile:
    data, tables = bytearray(), []

    def pack(pieces: list[bytes]) -> list[int]:
        start = len(data)
        data.extend(pa.compress(b"".join(pieces), "zstd", asbytes=True))
        return [start, len(data), *map(len, pieces)]

    fed = dict.fromkeys((table.name for table in summary.tables), 0)
    for feature in summary.features:
        for name in fed.keys() & feature.tables:
            fed[name] += feature.ids * ranks
    for whole in summary.tables:
        table = _thinned(whole, fed[whole.name], summary.ranks[0].rank, ranks)
        facts = stored_facts(table, derived=True)
        at_hand = {name: facts.pop(name) for name in list(facts) if name in _IN_MANIFEST}
        tables.append(at_hand | {"packed": pack([*_pieces(table), _json(facts)])})
    features = pack([_json(to_json(summary.features))])
    more = {"tables": tables, "features": features, "layout": _LAYOUT}
    return SummaryFile(_folder.manifest_of(summary, None) | more, bytes(data))


def read(path: _storage.Place) -> SummaryFile:
    data = _storage.read(path)
    rest, end = memoryview(data)[:-4], data.find(b"\n")
    if end < 0 or zlib.crc32(rest).to_bytes(4, "little") != data[-4:]:
        raise _folder.damaged(path, "truncated or altered: its checksum does not match")
    manifest = json.loads(data[:end])
    _folder.check_format(path, manifest)
    _migrations.migrate_manifest(manifest)
    return SummaryFile(manifest, rest[end + 1 :])
