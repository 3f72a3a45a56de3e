"""A table as files have it: facts in JSON, and each group of records in Parquet.

Writing uses Arrow, since polars starts a thread pool that then hangs in a forked child.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import parquet

from recviz.count._records import heat_shift
from recviz.count._schema import (
    Json,
    Records,
    columns_of,
    facts_from_json,
    from_json,
    groups_of,
    to_json,
)
from recviz.count._summary import TableSummary

# By their stored names.
Columns = Mapping[str, np.ndarray]

GROUPS = groups_of(TableSummary)
# The system's allocator is safe in a process that is forked while another thread uses it.
_POOL = pa.system_memory_pool()
# pyarrow imports more on first use, which a fork must not catch a thread in the middle of.
pa.array(np.zeros(0), memory_pool=_POOL)


def stored_facts(table: TableSummary, derived: bool) -> Json:
    """Its own and its groups', side by side."""
    facts: Json = to_json(table, derived)
    for name in GROUPS:
        facts |= to_json(getattr(table, name), derived)
    return facts | {
        "heat_steps": 1 << heat_shift(table.steps),
        "heat_rows": 1 << heat_shift(table.rows),
    }


def table_from(facts: Json, groups: Mapping[str, Sequence[Columns]], steps: int) -> TableSummary:
    """A column that is not stored is null. A group may come in pieces, or not at all."""
    records = {}
    for name, kind in GROUPS.items():
        specs, known = columns_of(kind).items(), facts_from_json(kind, facts)
        pieces = [
            kind.of(**{key: piece[s.stored] for key, s in specs if s.stored in piece}, **known)
            for piece in groups.get(kind.NAME, ())
        ]
        records[name] = kind.merged(pieces) if pieces else kind(**kind.empty().columns(), **known)
    return from_json(TableSummary, facts, steps=steps, **records)


def encode(by_table: Mapping[str, Records], rank: int | None) -> bytes | None:
    """One group of every table. None if there is nothing to store, except for `rows`."""
    names, groups = list(by_table), list(by_table.values())
    kind, which = (
        type(groups[0]),
        np.arange(len(names), dtype=np.int32).repeat(list(map(len, groups))),
    )
    specs = {name: spec for name, spec in columns_of(kind).items() if not spec.derived}
    if not specs or (not len(which) and kind.NAME != "rows"):
        return None
    columns = {"table": pa.DictionaryArray.from_arrays(which, names, memory_pool=_POOL)}
    for name, spec in specs.items():
        values = np.concatenate([getattr(records, name) for records in groups], dtype=spec.dtype)
        nulls = None if spec.null is None else values == spec.null
        text = pa.string() if spec.dtype == "O" else None
        columns[spec.stored] = pa.array(values, text, mask=nulls, memory_pool=_POOL)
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


def decode(
    kind: type[Records], files: Sequence[bytes], only: str | None
) -> Iterator[tuple[str, int | None, Columns]]:
    """The records of each table, or of `only` one, on each rank that the files name."""
    scan = pl.scan_parquet(list(files))
    frame = (scan if only is None else scan.filter(table=only)).collect()
    keys = [key for key in ("table", "rank") if key in frame.columns]
    columns = {
        spec.stored: (values if spec.null is None else values.fill_null(spec.null)).to_numpy()
        for spec in columns_of(kind).values()
        if (values := frame.get_column(spec.stored, default=None)) is not None
    }
    # A file has each table's records together, so slices are several times quicker than grouping.
    starts = {0, *(end for key in keys for end in frame[key].rle().struct["len"].cum_sum())}
    for start, stop in pairwise(sorted(starts)):
        rank = frame["rank"][start] if "rank" in keys else None
        yield frame["table"][start], rank, {name: v[start:stop] for name, v in columns.items()}
