"""Frames about features, from their histograms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from recviz.count._features import merged
from recviz.count._summary import FeatureSummary

_FEATURES = {
    "feature": pl.String,
    "table": pl.String,
    "lookups": pl.Int64,
    "mean_length": pl.Float64,
    "empty_share": pl.Float64,
    "mean_stride": pl.Float64,
    "duplication": pl.Float64,
    "duplication_exact": pl.Boolean,
    "mean_batch_size": pl.Float64,
}


def _weight(histogram: Mapping[int, int]) -> int:
    return sum(value * times for value, times in histogram.items())


def _ratio(top: int, bottom: int) -> float | None:
    return top / bottom if bottom else None


def call_name(feature: str, index: int) -> str:
    return f"{feature} (call {index + 1})"


def by_call(records: Sequence[FeatureSummary]) -> list[FeatureSummary]:
    """Each use of a shared table as a feature of its own."""
    return [
        replace(use, name=call_name(record.name, index)) if record.uses else record
        for record in records
        for index, use in enumerate(record.uses or (record,))
    ]


def short_feature(name: str, short: Mapping[str, str]) -> str:
    """A plain module's feature is named after its table, and shortens with it."""
    table, call, rest = name.rpartition(" (call ")
    return short.get(name) or short.get(table, table) + call + rest


def feature_lines(records: Sequence[FeatureSummary]) -> list[dict[str, Any]]:
    """The lines of `Run.features`, made without polars."""
    groups: dict[tuple[str, str], list[FeatureSummary]] = {}
    for record in records:
        for table in record.tables:
            groups.setdefault((record.name, table), []).append(record)
    lines = []
    for (feature, table), group in groups.items():
        lengths = merged(r.lengths for r in group)
        strides = merged(r.strides for r in group)
        distinct = merged(r.distinct for r in group)
        lookups, bags, batches = _weight(lengths), lengths.total(), strides.total()
        lines.append(
            (
                feature,
                table,
                lookups,
                _ratio(lookups, bags),
                _ratio(lengths[0], bags),
                _ratio(bags, batches),
                _ratio(sum(r.searched_bags for r in group), _weight(distinct)),
                distinct.total() == batches,
                _ratio(sum(r.examples for r in group), batches),
            )
        )
    return [dict(zip(_FEATURES, line, strict=True)) for line in lines]


def feature_frame(records: Sequence[FeatureSummary]) -> pl.DataFrame:
    return pl.DataFrame(feature_lines(records), schema=_FEATURES)


def each_once(records: Sequence[FeatureSummary]) -> list[FeatureSummary]:
    """One batch often goes to several modules. Those that saw the same count as one."""
    seen: dict[tuple[str, int], list[FeatureSummary]] = {}
    for record in records:
        twins = seen.setdefault((record.name, record.rank), [])
        if not any((t.strides, t.lengths) == (record.strides, record.lengths) for t in twins):
            twins.append(record)
    return [record for twins in seen.values() for record in twins]


def _summed(lines: list[tuple[object, ...]], columns: Sequence[str]) -> pl.DataFrame:
    """Sum the last column over equal values of the others, of which `feature` is first."""
    schema = {name: pl.String if name == "feature" else pl.Int64 for name in columns}
    frame = pl.DataFrame(lines, schema=schema, orient="row")
    return frame.group_by(columns[:-1]).sum().sort(columns[:-1])


def stride_frame(records: Sequence[FeatureSummary], deduplicated: bool) -> pl.DataFrame:
    return _summed(
        [
            (r.name, r.rank, *entry)
            for r in each_once(records)
            for entry in (r.distinct if deduplicated else r.strides).items()
        ],
        ("feature", "rank", "stride", "batches"),
    )


def length_frame(records: Sequence[FeatureSummary]) -> pl.DataFrame:
    return _summed(
        [(r.name, *entry) for r in each_once(records) for entry in r.lengths.items()],
        ("feature", "length", "bags"),
    )
