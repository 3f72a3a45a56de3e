"""Findings about when a feature's traffic changed."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from recviz._names import listing, short_names
from recviz.count._summary import Summary
from recviz.count._timeline import window_shift
from recviz.run._features import short_feature
from recviz.run._findings._base import WARNING, Finding, Subject
from recviz.run._shifts import Shift, shifts
from recviz.run._timeline import FeatureTimeline, timelines

_ADVICE = "Check what changed then in the job that produces it."


def _ids(subject: Subject, timeline: FeatureTimeline, shift: Shift) -> tuple[str, int | None]:
    """What became of them, and the row that took them, if one did."""
    cells, is_raw = timeline.course.cells, subject.table.traffic.is_raw
    ids, counts = cells.top()
    top, share = int(ids[shift.window]), counts[shift.window] / cells.sizes[shift.window]
    earlier = cells.window <= shift.before
    before = cells.count[earlier & (cells.id == top)].sum() / cells.count[earlier].sum()
    divergence = shift.values["ids"][1]
    if share - before >= divergence / 2:
        is_row = 0 <= top < subject.table.rows and (not is_raw or subject.table.traits.id_type)
        name = subject.row_or_id(top) if is_row else f"the id {top}"
        return (
            f"{name} went from {before:.0%} of its lookups to {share:.0%}",
            top if is_row else None,
        )
    amount = f"at least {divergence:.0%}" if divergence < 0.995 else "all"
    text = f"{amount} of its lookups went to other {'ids' if is_raw else 'rows'}"
    new = timeline.measures["new_row_share"]
    start, end = np.searchsorted(
        timeline.edges, timeline.course.edges[[shift.before + 1, shift.window + 1]]
    )
    if (then := new[start:end].max()) - new[start - 1] >= 0.2:
        text += f", and the share on new rows rose from {new[start - 1]:.0%} to {then:.0%}"
    return text, None


def shift(subject: Subject) -> Iterator[Finding]:
    for timeline in timelines(subject.table):
        for found in shifts(timeline.course):
            facts, sizes, row = [], [], None
            if "ids" in found.values:
                text, row = _ids(subject, timeline, found)
                facts, sizes = [text], [found.values["ids"][1]]
            if "empty" in found.values:
                before, after = found.values["empty"]
                facts.append(f"its empty bags went from {before:.0%} to {after:.0%}")
                sizes.append(abs(after - before))
            if "length" in found.values and found.values["length"][1]:
                before, after = found.values["length"]
                facts.append(f"its mean bag length went from {before:.3g} to {after:.3g}")
                sizes.append(1 - min(before, after) / max(before, after))
            name = repr(short_feature(timeline.name, subject.short))
            back = f" It was as before again by {subject.step(found.until)}." if found.until else ""
            fact = f"The feature {name} changed around {subject.step(found.step)}: "
            finding = subject.finding(
                "shift",
                WARNING,
                max(sizes, default=1),
                f"{fact}{'; '.join(facts or ['it had no more ids'])}.{back}",
                _ADVICE,
            )
            yield finding._replace(feature=timeline.name, step=found.step, row=row)


def together(summary: Summary, found: list[Finding]) -> list[Finding]:
    """With one shift for a feature of several tables, and a word on two that changed at once."""
    width, short = 1 << window_shift(summary.steps), short_names(t.name for t in summary.totals)
    # That a feature has stopped is said once.
    stops = {f.feature: f.step for f in found if f.kind == "empty_feature" and f.step is not None}
    # Ranks often have users of their own, who are missed once their rank has ended.
    ended = min((rank.steps for rank in summary.ranks if rank.steps), default=0)
    every = [
        finding
        for finding in found
        if finding.kind == "shift" and finding.step is not None
        if abs(stops.get(finding.feature, np.inf) - finding.step) > width
        if ended == summary.steps or finding.step < ended - width
    ]
    steps = np.array([finding.step for finding in every])
    kept = [finding for finding in found if finding.kind != "shift"]
    for at, finding in enumerate(every):
        near = np.flatnonzero(abs(steps - steps[at]) <= width).tolist()
        names = {other: every[other].feature or "" for other in near}
        if any(other < at and name == finding.feature for other, name in names.items()):
            continue
        if len(others := set(names.values()) - {finding.feature}) == 1:
            other = listing(short_feature(name, short) for name in others)
            finding = finding._replace(
                fact=f"{finding.fact} {other} changed then too.",
                advice="Check whether the two were swapped, and the job that produces them.",
            )
        kept.append(finding)
    return kept
