"""What looks wrong in a run, in plain sentences. docs/findings.md lists the thresholds."""

from __future__ import annotations

import polars as pl

from recviz.run._findings import _batches, _lookups, _weights
from recviz.run._findings._base import SEVERITIES, Finding, Subject
from recviz.run._record import RunRecord

_TABLE_CHECKS = (
    _weights.non_finite,
    _weights.not_learning,
    _lookups.out_of_range,
    _lookups.untrained_served,
    _weights.moved_without_lookup,
    _lookups.hot_row,
    _lookups.collision_overflow,
    _weights.collapse,
    _lookups.unused_rows,
)
_RUN_CHECKS = (_batches.empty_feature, _batches.imbalance, _batches.duplication)


def findings(record: RunRecord) -> list[Finding]:
    """The gravest first."""
    subjects = Subject.all_of(record)
    found = [
        finding for check in _TABLE_CHECKS for subject in subjects if (finding := check(subject))
    ]
    found += [finding for check in _RUN_CHECKS for finding in check(record)]
    return sorted(found, key=lambda finding: SEVERITIES.index(finding.severity))


def findings_frame(record: RunRecord) -> pl.DataFrame:
    schema = {**dict.fromkeys(Finding._fields, pl.String), "value": pl.Float64}
    return pl.DataFrame(findings(record), schema=schema, orient="row")
