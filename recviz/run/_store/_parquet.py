"""Turns a record's tables into Parquet. Not with polars, which then hangs in a forked child."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from recviz.count._summary import DriftPoint, RowLines, TableSummary, heat_shift
from recviz.run._store._frames import OPTIONAL, SCHEMAS

Columns = Mapping[str, Any] | np.ndarray

# The system's allocator is safe in a process that is forked while another thread uses it.
_POOL = pa.system_memory_pool()
# pyarrow imports more on first use, which a fork must not catch a thread in the middle of.
pa.array(np.zeros(0), memory_pool=_POOL)


def alias(kind: object) -> str:
    """What numpy and Arrow call a type of polars'."""
    return str(kind).lower().replace("boolean", "bool")


def groups_of(table: TableSummary, lines: RowLines) -> dict[str, Columns]:
    steps, bands = np.nonzero(table.heat)
    vectors, labels, trace = table.vectors, table.labels, table.reuse_trace
    held = [c for s in table.shards for c in range(s.first_column, s.first_column + s.columns)]
    columns = np.arange(table.dim) if vectors.now.shape[1] == table.dim else np.array(held)
    return {
        "rows": vars(lines),
        "drift": {f.name: [getattr(p, f.name) for p in table.drift] for f in fields(DriftPoint)},
        "heat": dict(
            step=steps << heat_shift(table.steps),
            row=bands << heat_shift(table.rows),
            lookups=table.heat[steps, bands],
        ),
        "trail": vars(table.lookup_sample),
        "trace": vars(trace),
        "reuse": dict(distance=trace.reuse_distance, lookups=trace.reuse_lookups),
        "probes": {**vars(table.row_history), "level": table.row_history.halvings},
        "vectors": dict(
            row=vectors.row.repeat(len(columns)),
            column=np.tile(columns, len(vectors.row)),
            start=vectors.start.ravel(),
            now=vectors.now.ravel(),
        ),
        "labels": dict(row=labels.rows, label=labels.text) if labels else dict(row=[], label=[]),
        "windows": table.traffic.windows,
        "ids": table.traffic.sample,
        "health": table.health.points,
        "spectrum": table.health.spectrum,
        "pairs": vars(table.pairs),
    }


def encode(group: str, by_table: Mapping[str, Columns], rank: int | None) -> bytes | None:
    """None for a group with no lines, except `rows`."""
    sizes = [len(own[next(iter(SCHEMAS[group]))]) for own in by_table.values()]
    if not any(sizes) and group != "rows":
        return None

    def joined(name: str, dtype: Any) -> np.ndarray:
        return np.concatenate([np.asarray(own[name], dtype) for own in by_table.values()])

    which, names = np.arange(len(sizes), dtype=np.int32).repeat(sizes), list(by_table)
    columns = {"table": pa.DictionaryArray.from_arrays(which, names, memory_pool=_POOL)}
    for name, kind in SCHEMAS[group].items():
        values = joined(name, object if name == "label" else alias(kind))
        nulls = (
            values == -1
            if name in OPTIONAL
            else ~joined("measured", bool)
            if name == "drift"
            else None
        )
        columns[name] = pa.array(
            values, pa.type_for_alias(alias(kind)), mask=nulls, memory_pool=_POOL
        )
    if rank is not None:
        columns["rank"] = pa.array(np.full(len(which), rank, np.int32), memory_pool=_POOL)
    integers = [name for name, column in columns.items() if pa.types.is_integer(column.type)]
    parquet.write_table(
        pa.table(columns),
        file := io.BytesIO(),
        compression="zstd",
        use_dictionary=["table"],
        column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
        store_schema=False,
        memory_pool=_POOL,
    )
    return file.getvalue()
