"""Brings what an earlier recviz stored up to the present format. No other module knows versions.

A fact, column or group that a file lacks takes its default, and needs nothing here.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from recviz.count._schema import AS_RATE, Json
from recviz.count._summary import TableSummary, WeightChecks

VERSION = 6

# Before version 6, notes had no kind, and only these were ever told from the others.
_SAMPLING_NOTES = {
    "Counts are kept for the heavy": "sampled_counts",
    "Drift is measured for the heavy": "sampled_drift",
}
# Before version 6, a summary did not say how its records are laid out.
_LAYOUT_5 = {
    "rows": "row i8, count i8, eval_count i8, first_step i4, last_step i4, drift f8, "
    "count_from i4, drift_from i4, trained ?, raw_id i8, norm f8, measured ?",
    "drift": "step i4, p50 f8, p90 f8, p99 f8, max f8, exact ?",
    "heat": "step i4, row i8, lookups i8",
    "trail": "step i4, row i8, total i8",
    "trace": "step i4, row i8",
    "reuse": "distance i8, lookups f8",
    "probes": "step i4, kind i1, row i8, lookups i8, last_step i4, drift f8, level i1, measured ?",
    "vectors": "row i8, column i4, start f4, now f4",
    "windows": "feature i2, step i4, scored ?, lookups i8, bags i8, empty_bags i8, batches i8",
    "ids": "feature i2, step i4, scored ?, id i8, halvings i1, first_step i4",
    "health": "step i4, group i1, rows i8, read i8, norm_p50 f8, norm_max f8, update_ratio f8, "
    "effective_rank f8, dims_95 f8, mean_cosine f8, exact ?",
    "spectrum": "group i1, component i4, share f4",
    "pairs": "raw_id i8, row i8, lookups i8",
    "popularity": "least i8, rows i8, lookups f8",
}
_LAYOUT_4 = {
    group: columns.replace(" norm f8,", "")
    for group, columns in _LAYOUT_5.items()
    if group not in ("windows", "ids", "health", "spectrum", "pairs")
}


def _in_collection(table: str) -> bool:
    return ".embedding_bags." in f".{table}"


def _add_repeats(feature: Json) -> None:
    """Repeats among the bags with ids are known only if every batch was searched."""
    batches, distinct = sum(feature["strides"][1]), feature["distinct"]
    if sum(distinct[1]) >= batches:
        empty = dict(zip(*feature["lengths"], strict=True)).get(0, 0)
        feature["filled_bags"] = feature["searched_bags"] - empty
        feature["distinct_filled_bags"] = int(np.dot(*distinct)) - min(empty, batches)
        feature["takes_variable_batch"] = all(map(_in_collection, feature["tables"]))


def migrate_manifest(manifest: Json) -> None:
    """That of a folder or of a summary. It keeps its `version`, which the other steps need."""
    version, is_summary = manifest["version"], "files" not in manifest
    for table in manifest["tables"] if version < 3 else ():
        # Version 1 had no rows outside its samples, and every lookup in training mode trained.
        table.setdefault("keeps_heavy", table["row_sample"] == 1)
        table["scored_lookups"] = table["eval_lookups"]
        table["traits"] = {"takes": "batch" if _in_collection(table["name"]) else ""}
    for feature in manifest["features"] if version < 3 else ():
        _add_repeats(feature)
    if version < 6:
        manifest["note_kinds"] = [
            next(
                (kind for start, kind in _SAMPLING_NOTES.items() if text.startswith(start)), "other"
            )
            for text in manifest["notes"]
        ]
    if version < 6 and is_summary:
        manifest["layout"] = _LAYOUT_4 if version == 4 else _LAYOUT_5
        for table in manifest["tables"]:
            table["rows_level"] = AS_RATE[1](table["row_sample"])
            table["row_sample"], table["drift_sample"] = table["kept_rows"], table["kept_drift"]
            table["touched"] = sum(shard["touched"] for shard in table["shards"][:1])


def earlier_columns(
    manifest: Json, piece: np.ndarray, kind: np.dtype
) -> dict[str, np.ndarray] | None:
    """A group of a summary, unless it is of the present format.

    Before version 6, one record followed another, and a column said which rows have a drift.
    """
    if manifest["version"] >= 6:
        return None
    records = piece.view(kind)
    columns = {name: records[name] for name in kind.names or ()}
    if "measured" in columns:
        columns["drift"] = np.where(columns.pop("measured"), columns["drift"], -1)
    return columns


def migrated_table(table: TableSummary, version: int) -> TableSummary:
    if version >= 3:
        return table
    stats = replace(table.row_stats, trained=table.row_stats.count > 0)
    trained, still_steps = stats[stats.trained & stats.measured], 0
    if len(trained) and not table.drift_curve.max.any():
        still_steps = int(trained.last_step.max() + 1 - trained.first_step.min())
    return replace(table, row_stats=stats, weight_checks=WeightChecks(still_steps))
