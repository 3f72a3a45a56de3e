"""The frames that a Run gives, with a record for each row, feature or reading of health."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from recviz.count._features import merged
from recviz.count._records import ALL, FOLLOWED, NO_ID, Health, RowStats
from recviz.count._schema import columns_of
from recviz.count._summary import FeatureSummary, TableSummary, find_row


def raw_ids(table: TableSummary, stats: RowStats) -> pl.Series:
    kind, ids = table.traits.id_type, stats.raw_id
    if kind == "text":
        return pl.Series(table.labels.texts(stats.row), dtype=pl.String)
    if kind:
        return pl.Series(ids.view(np.uint64) if kind == "uint" else ids)
    return _series(ids, NO_ID)


def given_ids(table: TableSummary) -> pl.Series:
    """The ids that the table was given, which are its rows unless it remaps them."""
    stats = table.row_stats
    return raw_ids(table, stats) if table.traits.remapped else pl.Series(stats.row)


def _series(values: np.ndarray, null: int | None) -> pl.Series:
    series = pl.Series(values, dtype=pl.Float64 if values.dtype.kind == "f" else pl.Int64)
    return series if null is None else series.set(pl.Series(values == null), None)


def row_frame(table: TableSummary | None, stats: RowStats) -> pl.DataFrame:
    """Some of a table's rows, with the columns of `Run.rows`: those of RowStats, and a label."""
    stats = replace(stats, drift_from=np.where(stats.measured, stats.drift_from, -1))
    columns = {}
    for name, spec in columns_of(RowStats).items():
        if name == "raw_id" and table and (table.traits.remapped or table.traits.id_type):
            columns[name] = raw_ids(table, stats)
        elif name not in ("raw_id", "trained"):
            columns[name] = _series(getattr(stats, name), spec.null)
        if name == "drift":
            texts = table.labels.texts(stats.row) if table and table.labels else []
            columns["label"] = pl.Series(texts, dtype=pl.String).extend_constant(
                None, len(stats) - len(texts)
            )
    return pl.DataFrame(columns)


def history(table: TableSummary, row: int | str | None = None) -> pl.DataFrame:
    columns = history_columns(table, table.row_stats, row)
    return pl.DataFrame(columns).with_columns(drift=_series(columns["drift"], -1))


def history_columns(
    table: TableSummary, stats: RowStats, row: int | str | None
) -> dict[str, np.ndarray]:
    """The followed rows, or one of them, at each checkpoint and at the end of the run."""
    kept, last = table.row_history, table.steps - 1
    chosen = kept.kind == FOLLOWED
    if row is None:
        rows = kept.row[chosen]
    else:
        rows = np.array([find_row(row, table.name, table.rows, table.labels)])
        chosen &= kept.row == rows[0]
    now = stats[np.isin(stats.row, rows)]
    # A watched row that was never looked up has no line, and ends with its history.
    chosen &= (kept.step < last) | ~np.isin(kept.row, now.row)
    columns = {
        name: np.concatenate([getattr(kept, name)[chosen], getattr(now, name)])
        for name in ("row", "lookups", "drift")
    }
    steps = np.append(kept.step[chosen], np.full(len(now), last, np.int64))
    order = np.lexsort((steps, columns["row"]))
    columns = {"row": columns["row"], "step": steps} | columns
    return {name: column[order] for name, column in columns.items()}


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


def feature_records(records: Sequence[FeatureSummary]) -> list[dict[str, Any]]:
    """The lines of `Run.features`, made without polars."""
    groups: dict[tuple[str, str], list[FeatureSummary]] = {}
    for record in records:
        for table in record.tables:
            groups.setdefault((record.name, table), []).append(record)
    entries = []
    for (feature, table), group in groups.items():
        lengths = merged(r.lengths for r in group)
        strides = merged(r.strides for r in group)
        distinct = merged(r.distinct for r in group)
        lookups, bags, batches = _weight(lengths), lengths.total(), strides.total()
        entries.append(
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
    return [dict(zip(_FEATURES, line, strict=True)) for line in entries]


def feature_frame(records: Sequence[FeatureSummary]) -> pl.DataFrame:
    return pl.DataFrame(feature_records(records), schema=_FEATURES)


def each_once(records: Sequence[FeatureSummary]) -> list[FeatureSummary]:
    """One batch often goes to several modules. Those that saw the same count as one."""
    seen: dict[tuple[str, int], list[FeatureSummary]] = {}
    for record in records:
        twins = seen.setdefault((record.name, record.rank), [])
        if not any((t.strides, t.lengths) == (record.strides, record.lengths) for t in twins):
            twins.append(record)
    return [record for twins in seen.values() for record in twins]


def _summed(records: list[tuple[object, ...]], columns: Sequence[str]) -> pl.DataFrame:
    """Sum the last column over equal values of the others, of which `feature` is first."""
    schema = {name: pl.String if name == "feature" else pl.Int64 for name in columns}
    frame = pl.DataFrame(records, schema=schema, orient="row")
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


GROUP_NAMES = ("all", "hot", "rare")


def health_frame(
    tables: Mapping[str, Health], by_group: bool, groups: Sequence[str] = GROUP_NAMES
) -> pl.DataFrame:
    parts = [health if by_group else health[health.group == ALL] for health in tables.values()]
    points = Health.joined(parts).columns()
    names = np.array(list(tables), object).repeat(list(map(len, parts)))
    frame = pl.DataFrame(
        {
            "table": pl.Series(names.tolist(), dtype=pl.String),
            **{name: points[name].copy() for name in ("step", *Health.MEASURES, "exact", "rows")},
            "group": pl.Series([groups[at] for at in points["group"].tolist()], dtype=pl.String),
        }
    )
    frame = frame.fill_nan(None).cast({"step": pl.Int64, "dims_95": pl.Int64})
    return frame if by_group else frame.drop("group")
