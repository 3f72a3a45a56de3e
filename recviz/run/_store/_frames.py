"""A record as the frames and plain values that are saved, and back. See docs/format.md."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, astuple, fields
from typing import Any

import numpy as np
import polars as pl

from recviz.run import _record as record
from recviz.run._record import FeatureRecord, TableRecord

Json = dict[str, Any]
Frames = dict[str, pl.DataFrame]

_INT, _STEP, _FLOAT = pl.Int64, pl.Int32, pl.Float64
# Every saved frame also starts with the column `table`.
SCHEMAS: dict[str, dict[str, Any]] = {
    "rows": dict(
        row=_INT, count=_INT, eval_count=_INT, first_step=_STEP, last_step=_STEP, drift=_FLOAT
    ),
    "drift": dict(step=_STEP, p50=_FLOAT, p90=_FLOAT, p99=_FLOAT, max=_FLOAT, exact=pl.Boolean),
    "heat": dict(step=_STEP, row=_INT, lookups=_INT),
    "trail": dict(step=_STEP, row=_INT),
    "trace": dict(step=_STEP, row=_INT),
    "reuse": dict(distance=_INT, lookups=_FLOAT),
    "probes": dict(
        step=_STEP,
        kind=pl.Int8,
        row=_INT,
        lookups=_INT,
        last_step=_STEP,
        drift=_FLOAT,
        level=pl.Int8,
    ),
    "vectors": dict(row=_INT, column=pl.Int32, start=pl.Float32, now=pl.Float32),
    "labels": dict(row=_INT, label=pl.String),
}
_PLAIN = (
    *("name", "rows", "dim", "row_bytes", "trainable", "replicated", "lookups", "eval_lookups"),
    *("out_of_range", "padding", "overflow_lookups", "effective_rank_share", "non_finite_rows"),
    *("whole", "row_sample", "heat_steps", "heat_rows"),
)
_HISTOGRAMS = ("strides", "lengths", "distinct")


def empty(group: str) -> pl.DataFrame:
    return pl.DataFrame(schema=SCHEMAS[group])


def _frame(group: str, columns: Mapping[str, Any]) -> pl.DataFrame:
    """Where there is a column `measured`, it becomes the nulls of `drift`."""
    frame = pl.DataFrame({name: columns[name] for name in SCHEMAS[group]}, schema=SCHEMAS[group])
    if "measured" not in columns:
        return frame
    return frame.with_columns(drift=pl.when(pl.lit(pl.Series(columns["measured"]))).then("drift"))


def _arrays(frame: pl.DataFrame) -> dict[str, np.ndarray]:
    arrays = {name: frame[name].to_numpy() for name in frame.columns if name != "drift"}
    if "drift" in frame.columns:
        drift = frame["drift"]
        arrays.update(drift=drift.fill_null(0).to_numpy(), measured=drift.is_not_null().to_numpy())
    return arrays


def drift_frame(points: list[record.DriftPoint]) -> pl.DataFrame:
    return pl.DataFrame(list(map(astuple, points)), schema=SCHEMAS["drift"], orient="row")


def table_facts(table: TableRecord) -> Json:
    return {
        **{name: getattr(table, name) for name in _PLAIN},
        "aliases": list(table.aliases),
        "shards": list(map(asdict, table.shards)),
        "trail_weight": table.trail.weight,
        "trace_level": table.trace.level,
        "trace_first_step": table.trace.first_step,
    }


def table_frames(table: TableRecord) -> Frames:
    steps, bands = np.nonzero(table.heat)
    heat = dict(
        step=steps * table.heat_steps, row=bands * table.heat_rows, lookups=table.heat[steps, bands]
    )
    vectors, labels = table.vectors, table.labels
    held = [c for s in table.shards for c in range(s.first_column, s.first_column + s.columns)]
    columns = np.arange(table.dim) if vectors.now.shape[1] == table.dim else np.array(held)
    values = dict(
        row=vectors.row.repeat(len(columns)),
        column=np.tile(columns, len(vectors.row)),
        start=vectors.start.ravel(),
        now=vectors.now.ravel(),
    )
    return {
        "rows": _frame("rows", vars(table.lines)),
        "drift": drift_frame(list(table.drift)),
        "heat": _frame("heat", heat),
        "trail": _frame("trail", vars(table.trail)),
        "trace": _frame("trace", vars(table.trace)),
        "reuse": _frame(
            "reuse", dict(distance=table.trace.reuse_distance, lookups=table.trace.reuse_lookups)
        ),
        "probes": _frame("probes", vars(table.probes)),
        "vectors": _frame("vectors", values),
        "labels": empty("labels")
        if labels is None
        else _frame("labels", dict(row=labels.rows, label=labels.text.tolist())),
    }


def _heat(facts: Json, cells: pl.DataFrame, steps: int) -> np.ndarray:
    width, height = facts["heat_steps"], facts["heat_rows"]
    heat = np.zeros((-(-steps // width), max(1, -(-facts["rows"] // height))), np.int64)
    at = _arrays(cells)
    np.add.at(heat, (at["step"] // width, at["row"] // height), at["lookups"])
    return heat


def table_record(facts: Json, frames: Frames, steps: int) -> TableRecord:
    """Rebuilds what follows from the rows, since a saved table lists them all."""
    typical = np.ones(frames["rows"].height, dtype=bool)
    lines = record.RowLines(**_arrays(frames["rows"]), typical=typical)
    totals = lines.lookups
    tally_lookups, tally_rows = np.unique(totals, return_counts=True)
    trail = _arrays(frames["trail"])
    at = np.searchsorted(lines.row, trail["row"])
    total = np.append(totals, 0)[at] * (np.append(lines.row, -1)[at] == trail["row"])
    vectors, labels, dim = _arrays(frames["vectors"]), frames["labels"], facts["dim"]
    return TableRecord(
        **{name: facts[name] for name in _PLAIN},
        aliases=tuple(facts["aliases"]),
        shards=tuple(record.Shard(**shard) for shard in facts["shards"]),
        untrained_lookups=int(lines.eval_count[lines.count == 0].sum()),
        heat=_heat(facts, frames["heat"], steps),
        tally_lookups=tally_lookups[::-1],
        tally_rows=tally_rows[::-1],
        trail=record.Trail(trail["step"], trail["row"], total, facts["trail_weight"]),
        trace=record.Trace(
            **_arrays(frames["trace"]),
            level=facts["trace_level"],
            first_step=facts["trace_first_step"],
            reuse_distance=frames["reuse"]["distance"].to_numpy(),
            reuse_lookups=frames["reuse"]["lookups"].to_numpy(),
        ),
        probes=record.Probes(**_arrays(frames["probes"])),
        vectors=record.Vectors(
            vectors["row"][::dim],
            vectors["start"].reshape(-1, dim),
            vectors["now"].reshape(-1, dim),
        ),
        lines=lines,
        drift=tuple(record.DriftPoint(*line) for line in frames["drift"].iter_rows()),
        labels=record.Labels(labels["row"].to_numpy(), labels["label"].to_numpy().astype(object))
        if labels.height
        else None,
    )


def feature_facts(feature: FeatureRecord) -> Json:
    facts = {field.name: getattr(feature, field.name) for field in fields(feature)}
    facts.update({name: [list(facts[name]), list(facts[name].values())] for name in _HISTOGRAMS})
    return {**facts, "strays": list(map(asdict, feature.strays))}


def feature_record(facts: Json) -> FeatureRecord:
    rebuilt: Json = {name: dict(zip(*facts[name], strict=True)) for name in _HISTOGRAMS}
    strays = (record.Strays(s["table"], s["count"], tuple(s["examples"])) for s in facts["strays"])
    return FeatureRecord(
        **{**facts, **rebuilt, "tables": tuple(facts["tables"]), "strays": tuple(strays)}
    )
