"""Findings about a job's ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from statistics import mean

import numpy as np

from recviz._names import short_names
from recviz.analysis._findings._base import WARNING, Finding, Subject
from recviz.count._summary import Summary, TableSummary

_IMBALANCE, _LEAST_LOOKUPS = 2.0, 100


def replicas_differ(subject: Subject) -> Iterator[Finding]:
    if gap := subject.table.weight_checks.replica_gap:
        yield subject.finding(
            "replicas_differ",
            WARNING,
            gap,
            f"The ranks' copies of {subject.name} differ, by up to {gap:.3g} in the values read.",
            "Broadcast the weights from one rank once they are initialised or loaded, and average "
            "the gradients, as DistributedDataParallel does.",
        )


def same_batches(summary: Summary) -> Iterator[Finding]:
    by_rank: dict[int, dict[str, int]] = {}
    for feature in (each for each in summary.features if each.opening):
        by_rank.setdefault(feature.rank, {})[feature.name] = feature.opening
    ranks = list(by_rank.values())
    # Ranks that divide a plain table's columns, as in tensor parallelism, must share a batch.
    is_divided = any(
        t.replicated and any(s.columns < t.dim for s in t.shards) for t in summary.totals
    )
    if len(ranks) > 1 and all(each == ranks[0] for each in ranks) and not is_divided:
        yield Finding(
            *("same_batches", None, WARNING, len(ranks)),
            f"All {len(ranks)} ranks began with the very same ids, so each repeats the others.",
            "Give each rank its own part of the data, as DistributedSampler does.",
        )


def _too_much(share: float, ranks: int) -> bool:
    """Whether a rank with this share of the lookups is out of balance."""
    return share >= _IMBALANCE * (1 - share) / (ranks - 1)


def _balancing(table: TableSummary, ranks: int) -> str:
    by_rows = len({shard.first_row for shard in table.shards}) > 1
    if table.replicated and not by_rows:
        return "Each rank looks up its own batches there, so give the ranks equally many ids."
    lookups = table.row_stats.lookups
    hottest = lookups.max(initial=0) / table.lookups
    if _too_much(hottest + (1 - hottest) / ranks, ranks):
        return (
            f"Row {table.row_stats.row[lookups.argmax()]} alone has {hottest:.0%} of those. "
            "Leave it out of the bags if it is a default, or make the table data-parallel."
        )
    if by_rows:
        return (
            "Its busy rows lie in one shard. Hash or shuffle the ids to spread them over its rows."
        )
    blocks = [
        block.sum()
        for block in np.array_split(table.heat.grid(table.steps, table.rows).sum(axis=0), ranks)
    ]
    if _too_much(max(blocks) / table.lookups, ranks):
        return (
            "Shard that table by rows, and hash or shuffle its ids, as its busy rows lie together."
        )
    return "Shard that table by rows, or give the planner `run.planner_constraints()`."


def imbalance(summary: Summary) -> Iterator[Finding]:
    if len(summary.ranks) < 2 or any(rank.is_absent for rank in summary.ranks):
        return
    # A rank that has hardly begun says nothing of its usual load.
    if min(rank.steps for rank in summary.ranks) < summary.steps / 2:
        return
    short = short_names(table.name for table in summary.totals)
    loads: list[Counter[str]] = [Counter() for _ in summary.ranks]
    for table in summary.totals:
        for shard in table.shards:
            loads[shard.rank][table.name] += shard.lookups
    # Per step, because the ranks may have last written at different steps.
    rates = [
        load.total() / max(rank.steps, 1) for load, rank in zip(loads, summary.ranks, strict=True)
    ]
    busiest = rates.index(max(rates))
    others = mean(rates[:busiest] + rates[busiest + 1 :])
    if loads[busiest].total() >= _LEAST_LOOKUPS and rates[busiest] >= _IMBALANCE * others:
        ((name, lookups),) = loads[busiest].most_common(1)
        table_summary = next((table for table in summary.tables if table.name == name), None)
        yield Finding(
            "imbalance",
            name,
            WARNING,
            rates[busiest] / others if others else float("inf"),
            f"Rank {busiest} does {rates[busiest]:,.0f} lookups a step and the others "
            f"{others:,.0f} on average; {lookups / loads[busiest].total():.0%} of its load is "
            f"{short[name]!r}.",
            _balancing(table_summary, len(rates)) if table_summary else "",
        )
