"""What is saved of a record, and the record that saved frames give. See docs/format.md."""

from __future__ import annotations

from dataclasses import asdict, astuple, fields, replace
from typing import Any

import numpy as np
import polars as pl

from recviz.count import _summary as parts
from recviz.count._estimates import from_all_rows
from recviz.count._features import HISTOGRAMS
from recviz.count._health import COMPONENT, POINT, Health
from recviz.count._summary import FeatureSummary, RowLines, TableSummary, TableTotals, heat_shift
from recviz.count._timeline import LOOKUP, WINDOW, Traffic, records

Json = dict[str, Any]
Frames = dict[str, pl.DataFrame]

_INT, _STEP, _FLOAT = pl.Int64, pl.Int32, pl.Float64
_TYPES = dict(b1=pl.Boolean, i1=pl.Int8, i2=pl.Int16, i4=_STEP, i8=_INT, f4=pl.Float32, f8=_FLOAT)
# The groups that are arrays of records in memory too.
_RECORDS = {"windows": WINDOW, "ids": LOOKUP, "health": POINT, "spectrum": COMPONENT}
# Every saved frame also starts with the column `table`.
SCHEMAS: dict[str, dict[str, Any]] = {
    "rows": dict(
        **dict(row=_INT, count=_INT, eval_count=_INT, first_step=_STEP, last_step=_STEP),
        **dict(drift=_FLOAT, count_from=_STEP, drift_from=_STEP),
        **dict(trained=pl.Boolean, raw_id=_INT, norm=_FLOAT),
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
    **{
        group: {name: _TYPES[kind[name].str[1:]] for name in kind.names or ()}
        for group, kind in _RECORDS.items()
    },
    "pairs": dict(raw_id=_INT, row=_INT, lookups=_INT),
}
# The facts that have the same names in a TableTotals, and the further ones of a TableSummary.
_TOTALS = (
    "name",
    "rows",
    "dim",
    "replicated",
    "lookups",
    "eval_lookups",
    "out_of_range",
    "padding",
)
_PLAIN = (
    "row_bytes",
    "scored_lookups",
    "trainable",
    "overflow_lookups",
    "effective_rank_share",
    "non_finite_rows",
)
# Null in a file, and -1 in memory.
OPTIONAL = ("count_from", "drift_from", "raw_id", "norm")


def empty(group: str) -> pl.DataFrame:
    return pl.DataFrame(schema=SCHEMAS[group])


def _arrays(frames: Frames, group: str) -> dict[str, np.ndarray]:
    frame = frames[group]
    columns = {name: frame.get_column(name) for name in SCHEMAS[group]}
    arrays = {
        name: (own.fill_null(-1 if name in OPTIONAL else 0) if own.has_nulls() else own).to_numpy()
        for name, own in columns.items()
    }
    if "drift" in arrays:
        arrays["measured"] = frame["drift"].is_not_null().to_numpy()
    return arrays


def records_of(frame: pl.DataFrame, group: str) -> np.ndarray:
    columns = (frame.get_column(name).to_numpy() for name in SCHEMAS[group])
    return records(_RECORDS[group], frame.height, *columns)


def halvings(share: float) -> int:
    return round(-np.log2(share))


def drift_frame(points: list[parts.DriftPoint]) -> pl.DataFrame:
    return pl.DataFrame(list(map(astuple, points)), schema=SCHEMAS["drift"], orient="row")


def table_facts(table: TableSummary) -> Json:
    return {
        **{name: getattr(table, name) for name in (*_TOTALS, *_PLAIN)},
        "aliases": list(table.aliases),
        "shards": list(map(asdict, table.shards)),
        "traits": asdict(table.traits),
        "signs": asdict(table.signs),
        "fields": list(map(asdict, table.fields)),
        "whole": table.complete,
        "ranks_apart": table.ranks_apart,
        "row_sample": 0.5**table.halvings,
        "drift_sample": 0.5**table.drift_halvings,
        "keeps_heavy": bool(np.isfinite(table.popularity.heavy)),
        "heat_steps": 1 << heat_shift(table.steps),
        "heat_rows": 1 << heat_shift(table.rows),
        "trail_weight": table.lookup_sample.weight,
        "trace_level": table.reuse_trace.halvings,
        "trace_first_step": table.reuse_trace.first_step,
        "heat_is_sampled": table.heat_is_sampled,
        "features": list(table.traffic.features),
        "raw_features": table.traffic.is_raw,
        "pair_level": table.pairs.halvings,
    }


SINCE_5 = {"features": [], "raw_features": False, "pair_level": 0}


def upgraded(facts: Json) -> Json:
    """Version 1 had no rows outside its samples. Before 3, all lookups in training mode trained."""
    in_collection = ".embedding_bags." in f".{facts['name']}"
    return {
        **{"drift_sample": 1.0, "keeps_heavy": facts["row_sample"] == 1},
        **{"scored_lookups": facts["eval_lookups"], "fields": [], "signs": None},
        "traits": asdict(parts.Traits(takes="batch" if in_collection else "")),
        **SINCE_5,
        **facts,
    }


def upgraded_rows(rows: pl.DataFrame) -> pl.DataFrame:
    lacking = {name: pl.lit(None, SCHEMAS["rows"][name]) for name in OPTIONAL}
    lacking["trained"] = pl.col("count") > 0
    return rows.with_columns(**{name: own for name, own in lacking.items() if name not in rows})


def _signs(facts: Json | None, lines: RowLines, drift: pl.DataFrame) -> parts.Signs:
    if facts is not None:
        values = tuple((step, tuple(own)) for step, own in facts["replica_values"])
        return parts.Signs(**{**facts, "replica_values": values})
    trained = lines.trained & lines.measured
    if not trained.any() or (drift["max"] != 0).any():
        return parts.Signs()
    return parts.Signs(int(lines.last_step[trained].max() + 1 - lines.first_step[trained].min()))


def totals_of(facts: Json, touched: int) -> TableTotals:
    return TableTotals(
        **{name: facts[name] for name in _TOTALS},
        aliases=tuple(facts["aliases"]),
        shards=tuple(parts.ShardLoad(**shard) for shard in facts["shards"]),
        touched=touched,
        complete=facts["whole"],
        halvings=halvings(facts["row_sample"]),
    )


def table_of(facts: Json, frames: Frames, steps: int) -> tuple[TableSummary, RowLines]:
    """Rebuilds what follows from the rows, since a saved table lists them all."""
    columns, drift_halvings = _arrays(frames, "rows"), halvings(facts["drift_sample"])
    totals = totals_of(facts, 0)
    sampled = int(totals.in_sample(columns["row"], totals.halvings).sum())
    totals = replace(totals, touched=min(sampled << totals.halvings, totals.rows))
    typical = columns["measured"] & totals.in_sample(columns["row"], drift_halvings)
    lines = RowLines(**columns, typical=typical)
    sample, history = _arrays(frames, "trail"), _arrays(frames, "probes")
    history["halvings"] = history.pop("level")
    row_history = parts.RowHistory(**history)
    vectors, labels, dim = _arrays(frames, "vectors"), frames["labels"], facts["dim"]
    own_fields = tuple(parts.Field(**field) for field in facts["fields"])
    summary = TableSummary(
        **vars(totals),
        **{name: facts[name] for name in _PLAIN},
        **from_all_rows(totals, lines, row_history, own_fields, facts["keeps_heavy"]),
        traits=parts.Traits(**facts["traits"]),
        signs=_signs(facts["signs"], lines, frames["drift"]),
        steps=steps,
        heat=parts.heat_of(**_arrays(frames, "heat"), steps=steps, rows=totals.rows),
        lookup_sample=parts.LookupSample(
            **sample, total=lines.lookups_of(sample["row"]), weight=facts["trail_weight"]
        ),
        reuse_trace=parts.ReuseTrace(
            **_arrays(frames, "trace"),
            halvings=facts["trace_level"],
            first_step=facts["trace_first_step"],
            reuse_distance=frames["reuse"]["distance"].to_numpy(),
            reuse_lookups=frames["reuse"]["lookups"].to_numpy(),
        ),
        row_history=row_history,
        vectors=parts.Vectors(
            rows := vectors["row"][:: dim or 1],
            vectors["start"].reshape(len(rows), dim),
            vectors["now"].reshape(len(rows), dim),
        ),
        drift_halvings=drift_halvings,
        drift=tuple(
            parts.DriftPoint(*line) for line in frames["drift"][list(SCHEMAS["drift"])].rows()
        ),
        traffic=Traffic(
            tuple(facts["features"]),
            records_of(frames["windows"], "windows"),
            records_of(frames["ids"], "ids"),
            is_raw=facts["raw_features"],
        ),
        health=Health(*(records_of(frames[group], group) for group in ("health", "spectrum"))),
        pairs=parts.IdPairs(**_arrays(frames, "pairs"), halvings=facts["pair_level"]),
        heat_is_sampled=facts.get("heat_is_sampled", False),
        ranks_apart=facts.get("ranks_apart", False),
        labels=parts.Labels(labels["row"].to_numpy(), labels["label"].to_numpy().astype(object))
        if labels.height
        else None,
    )
    return summary, lines


def feature_facts(feature: FeatureSummary) -> Json:
    facts = {field.name: getattr(feature, field.name) for field in fields(feature)}
    facts.update({name: [list(facts[name]), list(facts[name].values())] for name in HISTOGRAMS})
    uses = list(map(feature_facts, feature.uses))
    return {**facts, "strays": list(map(asdict, feature.strays)), "uses": uses}


def feature_summary(facts: Json) -> FeatureSummary:
    rebuilt: Json = {name: dict(zip(*facts[name], strict=True)) for name in HISTOGRAMS}
    strays = (parts.Strays(s["table"], s["count"], tuple(s["examples"])) for s in facts["strays"])
    rebuilt.update(strays=tuple(strays), uses=tuple(map(feature_summary, facts.get("uses", ()))))
    feature = FeatureSummary(**{**facts, **rebuilt, "tables": tuple(facts["tables"])})
    batches = sum(feature.strides.values())
    if "uses" in facts or sum(feature.distinct.values()) < batches:
        return feature
    # Before version 3, repeats among the bags with ids are known only if every batch was searched.
    empty, distinct = (
        feature.lengths.get(0, 0),
        sum(n * times for n, times in feature.distinct.items()),
    )
    return replace(
        feature,
        filled_bags=feature.searched_bags - empty,
        distinct_filled_bags=distinct - min(empty, batches),
        takes_variable_batch=all(".embedding_bags." in f".{name}" for name in feature.tables),
    )
