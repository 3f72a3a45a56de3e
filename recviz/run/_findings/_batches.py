"""Findings about features and ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from statistics import mean

from recviz._names import short_names
from recviz.count._summary import FeatureSummary, Summary
from recviz.run._findings._base import INFO, WARNING, Finding

_EMPTY_SHARE, _LEAST_BAGS = 0.95, 100
# A feature has stopped after this many silent steps, and this many of its usual gaps.
_SILENT_STEPS, _SILENT_GAPS = 10, 10
_DUPLICATION, _SAVED_SHARE = 2.0, 0.1
_IMBALANCE, _LEAST_LOOKUPS = 2.0, 100


def _by_name(summary: Summary) -> Iterator[tuple[str, list[FeatureSummary]]]:
    """Each feature's short name, quoted, with its summaries from all ranks and modules."""
    short = short_names(table.name for table in summary.totals)
    groups: dict[str, list[FeatureSummary]] = {}
    for feature in summary.features:
        groups.setdefault(feature.name, []).append(feature)
    return ((repr(short.get(name, name)), group) for name, group in groups.items())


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
    for name, group in _by_name(summary):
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
        message = f"The feature {name} {text}. Check the job or join that produces it, or drop it."
        yield Finding("empty_feature", group[0].tables[0], WARNING, message, value, group[0].name)


def duplication(summary: Summary) -> Iterator[Finding]:
    every_id = sum(feature.ids for feature in summary.features)
    for name, group in _by_name(summary):
        bags = distinct = 0.0
        for feature in group:
            # Empty bags repeat too, but leaving them out saves no lookup.
            empty = (
                feature.searched_bags
                * feature.lengths.get(0, 0)
                / max(sum(feature.lengths.values()), 1)
            )
            bags += feature.searched_bags - empty
            distinct += sum(size * batches for size, batches in feature.distinct.items())
            distinct -= min(empty, sum(feature.distinct.values()))
        ratio = bags / distinct if distinct > 0 else 1.0
        ids = sum(feature.ids for feature in group)
        saved = ids * (1 - 1 / ratio) / every_id if ratio >= _DUPLICATION else 0
        if saved >= _SAVED_SHARE and bags >= _LEAST_BAGS:
            message = (
                f"Each bag of {name} appears about {ratio:.1f} times in its batch. A variable "
                f"batch (`recviz.sparse.dedup`) would save about {saved:.0%} of the model's "
                "lookups."
            )
            yield Finding("duplication", group[0].tables[0], INFO, message, saved, group[0].name)


def imbalance(summary: Summary) -> Iterator[Finding]:
    if len(summary.ranks) < 2 or any(rank.status in ("missing", "stale") for rank in summary.ranks):
        return
    short = short_names(table.name for table in summary.totals)
    loads: list[Counter[str]] = [Counter() for _ in summary.ranks]
    for table in summary.totals:
        for shard in table.shards:
            loads[shard.rank][table.name] += shard.lookups
    # Per step, because the ranks of a running job last wrote at different steps.
    rates = [
        load.total() / max(rank.steps, 1) for load, rank in zip(loads, summary.ranks, strict=True)
    ]
    busiest = rates.index(max(rates))
    others = mean(rates[:busiest] + rates[busiest + 1 :])
    if loads[busiest].total() >= _LEAST_LOOKUPS and rates[busiest] >= _IMBALANCE * others:
        ((table_name, lookups),) = loads[busiest].most_common(1)
        message = (
            f"Rank {busiest} does {rates[busiest]:,.0f} lookups a step and the others "
            f"{others:,.0f} on average; {lookups / loads[busiest].total():.0%} of its load is "
            f"{short[table_name]!r}. Shard that table by rows, or give the planner "
            "`run.planner_constraints()`."
        )
        yield Finding(
            "imbalance",
            table_name,
            WARNING,
            message,
            rates[busiest] / others if others else float("inf"),
        )
