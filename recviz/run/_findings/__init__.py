"""What looks wrong in a run, in plain sentences. docs/findings.md lists the thresholds."""

from __future__ import annotations

from collections.abc import Mapping

from recviz.count._summary import Summary
from recviz.run._findings import _batches, _lookups, _weights
from recviz.run._findings._base import SEVERITIES, Finding, Subject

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


def of_tables(summary: Summary) -> dict[str, list[Finding]]:
    """What is found in each of the summary's `tables` by itself."""
    return {
        subject.table.name: [finding for check in _TABLE_CHECKS if (finding := check(subject))]
        for subject in Subject.all_of(summary)
    }


def findings(
    summary: Summary, by_table: Mapping[str, list[Finding]] | None = None
) -> list[Finding]:
    """The gravest first. `by_table` may stand in for `of_tables`."""
    by_table = of_tables(summary) if by_table is None else by_table
    kinds = [check.__name__ for check in _TABLE_CHECKS]
    found = [finding for table in summary.totals for finding in by_table.get(table.name, ())]
    found.sort(key=lambda finding: kinds.index(finding.kind))
    found += [finding for check in _RUN_CHECKS for finding in check(summary)]
    return sorted(found, key=lambda finding: SEVERITIES.index(finding.severity))
