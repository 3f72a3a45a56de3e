"""Findings about features: empty, repeated, or changed at some step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from recviz._names import listing, short_names
from recviz.analysis._findings._base import INFO, WARNING, Finding, Subject
from recviz.analysis._frames import short_feature
from recviz.analysis._timeline import FeatureTimeline, timelines
from recviz.count._records import timeline_shift
from recviz.count._summary import FeatureSummary, Shift, Summary

_EMPTY_SHARE, _LEAST_BAGS = 0.95, 100
# A feature has stopped after this many silent steps, and this many of its usual gaps.
_SILENT_STEPS, _SILENT_GAPS = 10, 10
_DUPLICATION, _SAVED_SHARE = 2.0, 0.1


def _by_name(
    summary: Summary, features: Sequence[FeatureSummary]
) -> Iterator[tuple[str, list[FeatureSummary]]]:
    """Each feature's short name, quoted, with its summaries from all ranks and modules."""
    short = short_names(table.name for table in summary.totals)
    groups: dict[str, list[FeatureSummary]] = {}
    for feature in features:
        groups.setdefault(feature.name, []).append(feature)
    return ((repr(short_feature(name, short)), group) for name, group in groups.items())


def _silence(feature: FeatureSummary, last_training_step: int) -> int:
    """For how many steps it has had no id, if that is far longer than is usual for it."""
    # Evaluating one tower alone does not silence the other's features.
    silent = max(feature.last_step, last_training_step) - feature.last_filled_step
    gap = (feature.last_filled_step + 1) / max(feature.filled_batches, 1)
    is_direct_call = feature.last_training_step < 0 <= last_training_step
    stopped = feature.filled_batches > 1 and silent >= max(_SILENT_STEPS, _SILENT_GAPS * gap)
    return silent if stopped and not is_direct_call else 0


def empty_feature(summary: Summary) -> Iterator[Finding]:
    trained: dict[int, int] = {}
    for feature in summary.features:
        trained[feature.rank] = max(trained.get(feature.rank, -1), feature.last_training_step)
    for name, group in _by_name(summary, summary.features):
        bags = sum(sum(feature.lengths.values()) for feature in group)
        share = sum(feature.lengths.get(0, 0) for feature in group) / max(bags, 1)
        silent = min(_silence(feature, trained[feature.rank]) for feature in group)
        if silent:
            last = max(feature.last_filled_step for feature in group)
            value, text = float(silent), f"has had no id for {silent:,} steps, since step {last:,}"
        elif bags >= _LEAST_BAGS and share >= _EMPTY_SHARE:
            value, text = share, f"is empty in {share:.1%} of its {bags:,} bags"
        else:
            continue
        yield Finding(
            *("empty_feature", group[0].tables[0], WARNING, value),
            fact=f"The feature {name} {text}.",
            advice="Check the job or join that produces it, or drop it.",
            feature=group[0].name,
            step=last + 1 if silent else None,
        )


def duplication(summary: Summary) -> Iterator[Finding]:
    every_id = sum(feature.ids for feature in summary.features)
    able = [feature for feature in summary.features if feature.takes_variable_batch]
    for name, group in _by_name(summary, able):
        bags = sum(feature.filled_bags for feature in group)
        ratio = bags / max(sum(feature.distinct_filled_bags for feature in group), 1)
        if ratio < _DUPLICATION or bags < _LEAST_BAGS:
            continue
        saved = sum(feature.ids for feature in group) * (1 - 1 / ratio) / every_id
        if saved >= _SAVED_SHARE:
            yield Finding(
                *("duplication", group[0].tables[0], INFO, saved),
                fact=f"Each non-empty bag of {name} appears about {ratio:.1f} times in its batch, "
                f"and the repeats are about {saved:.0%} of the model's lookups.",
                advice="`recviz.sparse.dedup` saves them. Use it from the model's first batch on.",
                feature=group[0].name,
            )


_ADVICE = "Check what changed then in the job that produces it."


def _ids(subject: Subject, timeline: FeatureTimeline, shift: Shift) -> tuple[str, int | None]:
    """What became of them, and the row that took them, if one did."""
    is_raw, top = subject.table.has_raw_ids, shift.top_id
    if top is not None and shift.top_share:
        is_row = 0 <= top < subject.table.rows and (not is_raw or subject.table.traits.id_type)
        name = subject.row_or_id(top) if is_row else f"the id {top}"
        text = "{} went from {:.0%} of its lookups to {:.0%}".format(name, *shift.top_share)
        return text, top if is_row else None
    amount = f"at least {shift.moved:.0%}" if (shift.moved or 0) < 0.995 else "all"
    text = f"{amount} of its lookups went to other {'ids' if is_raw else 'rows'}"
    new = timeline.measures["new_row_share"]
    at = int(np.searchsorted(timeline.edges, shift.step, side="right")) - 1
    if at > 0 and (then := new[at : at + 2].max()) - new[at - 1] >= 0.2:
        text += f", and the share on new rows rose from {new[at - 1]:.0%} to {then:.0%}"
    return text, None


def shift(subject: Subject) -> Iterator[Finding]:
    for timeline in timelines(subject.table):
        for found in timeline.shifts():
            facts, sizes, row = [], [], None
            if found.moved is not None:
                text, row = _ids(subject, timeline, found)
                facts, sizes = [text], [found.moved]
            if found.empty:
                before, after = found.empty
                facts.append(f"its empty bags went from {before:.0%} to {after:.0%}")
                sizes.append(abs(after - before))
            if found.length and found.length[1]:
                before, after = found.length
                facts.append(f"its mean bag length went from {before:.3g} to {after:.3g}")
                sizes.append(1 - min(before, after) / max(before, after))
            name = repr(short_feature(timeline.name, subject.short))
            back = f" It was as before again by {subject.step(found.until)}." if found.until else ""
            when = "by degrees from about" if found.is_gradual else "around"
            fact = f"The feature {name} changed {when} {subject.step(found.step)}: "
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
    width, short = 1 << timeline_shift(summary.steps), short_names(t.name for t in summary.totals)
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
        twins = (o for o, name in names.items() if name == finding.feature and o < at)
        if any(every[other].table != finding.table for other in twins):
            continue
        if len(others := set(names.values()) - {finding.feature}) == 1:
            other = listing(short_feature(name, short) for name in others)
            finding = finding._replace(
                fact=f"{finding.fact} {other} changed then too.",
                advice="Check whether the two were swapped, and the job that produces them.",
            )
        kept.append(finding)
    return kept
