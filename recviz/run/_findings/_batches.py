"""Findings about features."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from recviz._names import short_names
from recviz.count._summary import FeatureSummary, Summary
from recviz.run._features import short_feature
from recviz.run._findings._base import INFO, WARNING, Finding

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
