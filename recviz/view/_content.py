"""What the dashboard is told of every table, feature and finding: a small dict each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any

from recviz._names import clipped, short_names
from recviz.analysis import _frames, _views
from recviz.analysis._findings import Finding, shown
from recviz.count._summary import Summary, TableSummary
from recviz.view._charts import time_axis

Json = dict[str, Any]

_NAME_LENGTH = 160
_MOST_NOTES = 30
_MOST_FINDINGS = 60
_TEXT_LENGTH = 600
# All that a float32 has. The page rounds again, and with fewer would show 1.26486 as 1.27.
DIGITS = 7


def name_text(name: str) -> str:
    """A name of bounded length. Its end is kept, as that is where dotted names differ."""
    return clipped(name[::-1], _NAME_LENGTH)[::-1]


def number(value: float | None) -> float | str | None:
    """`DIGITS` of `value`. JSON has no NaN or infinity, so those go as text."""
    if value is None:
        return None
    return float(f"{value:.{DIGITS}g}") if isfinite(value) else str(float(value))


def note_texts(notes: Sequence[str]) -> list[str]:
    more = len(notes) - _MOST_NOTES
    texts = [clipped(note, _TEXT_LENGTH) for note in notes[:_MOST_NOTES]]
    return [*texts, f"{more:,} more notes are in `notes`."] if more > 0 else texts


def table_figures(table: TableSummary) -> Json:
    """The part of a table's line that its totals do not give."""
    last = table.drift[-1] if table.drift else None
    return {
        "skew": number(_views.skew(table)),
        "drift": last and number(last.p50),
        "driftMax": last and number(last.max),
        "direct": table.traits.read_directly,
        "driftExact": last is None or last.exact,
    }


def _feature_record(line: Json, short_name: str, table_index: int) -> Json:
    return {
        "name": name_text(short_name),
        "table": table_index,
        "batch": number(line["mean_batch_size"]),
        "stride": number(line["mean_stride"]),
        "duplication": number(line["duplication"]),
        "exact": line["duplication_exact"],
        "length": number(line["mean_length"]),
        "empty": number(line["empty_share"]),
    }


def _strip(found: list[Finding], short: Mapping[str, str], fields: Mapping[str, Json]) -> Json:
    """The gravest findings, and how many there are of each severity."""
    index_of = {name: index for index, name in enumerate(short)}

    def where(finding: Finding) -> Json | None:
        feature = finding.feature and name_text(_frames.short_feature(finding.feature, short))
        if finding.table not in index_of:
            return None
        return evidence(finding, index_of[finding.table], fields.get(finding.table, {}), feature)

    records = [
        {
            "kind": finding.kind,
            "severity": finding.severity,
            "evidence": where(finding),
            "message": clipped(finding.message, _TEXT_LENGTH),
        }
        for finding in found[:_MOST_FINDINGS]
    ]
    return {"lines": records, "counts": Counter(finding.severity for finding in found)}


def overview(
    summary: Summary,
    figures: Mapping[str, Json],
    found: Mapping[str, list[Finding]],
    fields: Mapping[str, Json],
    features: list[Json],
) -> Json:
    """`figures`, `found` and `fields` are by table, from the last summary that each had."""
    short = short_names(table.name for table in summary.totals)
    index_of = {name: index for index, name in enumerate(short)}
    ranks = {
        name: [getattr(r, name) for r in summary.ranks] for name in ("rank", "steps", "status")
    }
    return {
        "steps": summary.steps,
        "time": summary.time,
        "timeAxis": time_axis(summary.calendar),
        "ranks": {**ranks, "lookups": summary.loads()} if len(summary.ranks) > 1 else None,
        "notes": note_texts([note.text for note in summary.notes]),
        "troubled": any(rank.status in ("failed", "stale") for rank in summary.ranks),
        "findings": _strip(shown(summary, found), short, fields),
        "tables": [
            {
                "name": name_text(short[table.name]),
                "fullName": name_text(table.name),
                "rows": table.rows,
                "dim": table.dim,
                "touched": table.touched,
                "lookups": table.lookups,
                "outOfRange": table.out_of_range,
                "exact": table.is_exact,
                "sampled": bool(table.sample_level),
                "complete": table.complete,
                **figures.get(table.name, {}),
            }
            for table in summary.totals
        ],
        "features": [
            _feature_record(f, _frames.short_feature(f["feature"], short), index_of[f["table"]])
            for f in features
        ],
    }


_VIEWS: dict[str, dict[str, str]] = {
    "non_finite": {"tab": "drift", "ranking": "moved"},
    **{
        kind: {"tab": "drift"}
        for kind in (
            "not_learning",
            "moved_without_lookup",
            "precision",
            "overwritten",
            "learning_differs",
        )
    },
    **{kind: {"tab": "health"} for kind in ("exploding", "vanishing", "collapse", "unused_dims")},
    **{kind: {"tab": "timeline"} for kind in ("shift", "feature_differs", "empty_feature")},
    **{kind: {"tab": "strides"} for kind in ("out_of_range", "duplication")},
    **{kind: {"tab": "ranks"} for kind in ("imbalance", "replicas_differ")},
    "collision_overflow": {"order": "popularity"},
    "unused_rows": {"order": "row"},
}
_ONLY = {"non_finite": "broken", "untrained_served": "untrained"}


def field_ranges(table: TableSummary) -> dict[str, list[int]]:
    return {f.name: [f.first_row, f.first_row + f.rows - 1] for f in table.fields}


def evidence(
    finding: Finding, table: int, fields: dict[str, list[int]], feature: str | None
) -> dict[str, Any]:
    """`fields` are its table's `field_ranges`, and `feature` is named as on the page."""
    choice: dict[str, Any] = {"only": _ONLY[finding.kind]} if finding.kind in _ONLY else {}
    view = {"tab": "access", **_VIEWS.get(finding.kind, {})}
    if finding.kind == "exploding" and finding.row is not None:  # A few rows are at fault.
        view = _VIEWS["non_finite"].copy()
    if finding.field in fields:
        choice["row"], view["order"] = fields[finding.field], "field"
    # Rows that are not finite are many, and their list says more than the first one's detail.
    row = None if finding.kind in ("non_finite", "shift") else finding.row
    return {
        **view,
        "table": table,
        "choice": {"table": table, **choice} if choice else None,
        "feature": feature,
        "row": row,
        "step": finding.step,
    }
