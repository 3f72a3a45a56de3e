"""Where a finding can be seen, as changes to the state in `ext/js/dashboard.js`."""

from __future__ import annotations

from typing import Any

from recviz.count._summary import TableSummary
from recviz.run._findings import Finding

_VIEWS: dict[str, dict[str, str]] = {
    "non_finite": {"tab": "drift", "ranking": "moved"},
    **{kind: {"tab": "drift"} for kind in ("not_learning", "moved_without_lookup")},
    **{kind: {"tab": "health"} for kind in ("exploding", "collapse", "unused_dims")},
    "shift": {"tab": "timeline"},
    **{kind: {"tab": "strides"} for kind in ("out_of_range", "empty_feature", "duplication")},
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
