"""What looks wrong in a run, in plain sentences. docs/findings.md lists the thresholds."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from weakref import WeakKeyDictionary

from recviz._names import KINDS, listing, short_names
from recviz.analysis._findings import (
    _baseline,
    _features,
    _geometry,
    _ids,
    _lookups,
    _ranks,
    _weights,
)
from recviz.analysis._findings._base import INFO, SEVERITIES, WARNING, Finding, Subject
from recviz.analysis._pairs import pair_tables
from recviz.count._records import timeline_shift
from recviz.count._summary import Summary

_TABLE_CHECKS = (
    _weights.non_finite,
    _weights.not_learning,
    _lookups.out_of_range,
    _lookups.untrained_served,
    _weights.moved_without_lookup,
    _lookups.hot_row,
    _lookups.collision_overflow,
    _lookups.collisions,
    _geometry.soundness,
    _ranks.replicas_differ,
    _weights.padding_row,
    _lookups.unused_rows,
    _lookups.second_epoch,
    _geometry.vanishing,
    _weights.rounded_away,
    _weights.overwritten,
    _ids.fields_overlap,
    _ids.padded_item,
    _baseline.learning,
    _baseline.cold_start,
)
# These go through a sample of the lookups, which takes the most time.
_TRAFFIC_CHECKS = (_features.shift, _ids.lost_bits, _baseline.traffic, _baseline.served_as_trained)
_TRAFFIC_KINDS = ("shift", "lost_bits", "ids_differ", "feature_differs")
# A good run may have these too, and then they are how the model is.
_USUAL = (
    "untrained_served",
    "hot_row",
    "collision_overflow",
    "collisions",
    "collapse",
    "empty_feature",
    "lost_bits",
    "vanishing",
)
_RUN_CHECKS = (
    _features.empty_feature,
    _ranks.imbalance,
    _ranks.same_batches,
    _features.duplication,
    _baseline.missing_tables,
)
# This many findings that differ only in their figures are shown as one.
_MANY = 3
# Each frame of a dashboard needs them.
_of_baselines: WeakKeyDictionary[Summary, list[Finding]] = WeakKeyDictionary()


def of_tables(
    summary: Summary, same_traffic: Mapping[str, list[Finding]] = {}
) -> dict[str, list[Finding]]:
    """What is found in each of the summary's `tables` by itself.

    The slow checks are not done again in tables that have the `same_traffic` as when these were
    found.
    """
    found = {}
    for subject in Subject.all_of(summary):
        earlier = same_traffic.get(subject.table.name)
        slow = (
            [f for check in _TRAFFIC_CHECKS for f in check(subject)] if earlier is None else earlier
        )
        others = (finding for check in _TABLE_CHECKS for finding in check(subject))
        found[subject.table.name] = [
            *others,
            *(each for each in slow if each.kind in _TRAFFIC_KINDS),
        ]
    return found


def _unless_usual(found: list[Finding], summary: Summary, good: Summary) -> list[Finding]:
    if good not in _of_baselines:
        _of_baselines[good] = [each for each in findings(good, muted=()) if each.kind in _USUAL]
    pairs = pair_tables(summary, good, {})
    usual = {(each.kind, each.table, each.field): each for each in _of_baselines[good]}

    def judged(finding: Finding) -> Finding:
        twin = usual.get((finding.kind, pairs.get(finding.table or ""), finding.field))
        if (
            twin is None
            or finding.severity != WARNING
            or finding.value > 1.5 * twin.value
            or finding.step != twin.step
        ):
            return finding
        return finding._replace(severity=INFO, fact=f"{finding.fact} The baseline has that too.")

    return list(map(judged, found))


def findings(
    summary: Summary,
    by_table: Mapping[str, list[Finding]] | None = None,
    muted: Collection[str] | None = None,
) -> list[Finding]:
    """The gravest first. `by_table` may stand in for `of_tables`, and `muted` for the summary's."""
    by_table = of_tables(summary) if by_table is None else by_table
    found = [finding for table in summary.totals for finding in by_table.get(table.name, ())]
    found += [finding for check in _RUN_CHECKS for finding in check(summary)]
    found = _geometry.after_second_epoch(found)
    found = found if summary.baseline is None else _unless_usual(found, summary, summary.baseline)
    found = [f for f in found if f.kind not in (summary.muted if muted is None else muted)]
    found = _features.together(summary, found)
    return sorted(found, key=lambda f: (SEVERITIES.index(f.severity), KINDS.index(f.kind)))


def _gravity(finding: Finding) -> float:
    """Fewer dimensions are worse. A collapse with a value below 1 is told by its cosine."""
    counts_dims = finding.kind in ("collapse", "unused_dims") and finding.value >= 1
    return -finding.value if counts_dims else finding.value


def shown(summary: Summary, by_table: Mapping[str, list[Finding]] | None = None) -> list[Finding]:
    """`findings`, with the worst standing for the others where many have the same advice."""
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings(summary, by_table):
        # Shifts are alike only if they came at about one time.
        when = (
            (finding.step or 0) >> timeline_shift(summary.steps) if finding.kind == "shift" else 0
        )
        groups.setdefault((finding.kind, finding.severity, finding.advice, when), []).append(
            finding
        )
    short, merged = short_names(table.name for table in summary.totals), []
    for group in groups.values():
        if len(group) >= _MANY:
            worst = max(group, key=_gravity)
            others = listing(f.subject(short) for f in group if f is not worst)
            group = [worst._replace(fact=f"{worst.fact} The same is found in {others}.")]
        merged += group
    return merged
