"""Makes one table from the ranks' parts of it, by the rules that its fields declare.

Row shards follow one another. Column shards all see the same lookups, so one of them counts, and
their squared drifts add up. Replicas each see their own batches, so their counts add up, and they
share one drift. In 2D sharding, each row or column shard has replicas.

Ranks are merged by how the table is sharded:

- **Table-wise**. Counts: From the rank that holds the table, which gets every rank's ids. Drift:
  From that rank.
- **Row-wise, table-row-wise**. Counts: From each shard, as global rows. Drift: From each shard.
- **Column-wise**. Counts: Once, though each shard gets every id. Drift: The shards' squares add up.
- **Data-parallel, DDP**. Counts: Summed over the ranks. Drift: From one replica.
- **2D**. Counts: As above within a group of ranks, and summed over the groups. Drift: From one
  group.
- **FSDP2, `DTensor`**. Counts: Summed over the ranks; ids that are replicated count once. Drift:
  From the rank that stores the row, or the columns.

Strides, lengths and duplication describe each rank's own batches, before they are exchanged.

## Limits

- A table is not `exact` if it needs a missing rank, or if it is spread over ranks that last wrote
  at different steps, as after a failure. Its findings stay while they are within a tenth of each
  other. Without all its column shards it has no drift.
- `tracker.snapshot()` on one rank shows that rank alone, under the same rules.
- A heavy row of a data-parallel table whose counts are sampled may be unknown to some ranks. Its
  `count_from` is then the last step, and its count a lower bound.
- Checkpoints come at most every 16 steps after the first few. For a table on several ranks, earlier
  lines of `drift()` come from a sample of about 256 rows a shard. For a `DTensor`, those are rows
  that the rank both stores and has looked up.
- Staleness compares the writer's clock with the reader's.
- Tested with two and four gloo ranks on one machine.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from recviz.count._estimates import with_estimates
from recviz.count._records import (
    FOLLOWED,
    LISTED,
    TYPICAL,
    VECTORS,
    DriftCurve,
    Health,
    RowHistory,
    RowStats,
    RowValues,
    Spectrum,
    drift_point,
    find,
)
from recviz.count._samplers import HEAVY
from recviz.count._schema import (
    FIRST,
    HYPOTENUSE,
    LENGTH,
    MAX,
    MIN,
    SUM,
    Records,
    columns_of,
    groups_of,
    merged_facts,
)
from recviz.count._summary import TableSummary, TableTotals, WeightChecks, merged_fields

_Records = TypeVar("_Records", bound=Records)
# Replicas that differ by less than this share of their values' size differ by rounding.
_ROUNDING = 1e-4


class Timing(NamedTuple):
    """How a job's `ranks` stand to each other."""

    ranks: int
    # Whether none that did not finish is behind another.
    in_step: bool
    # Whether all have had the same steps, and whether nearly the same.
    level: bool
    close: bool


class Sharding:
    """Where the parts of one table lie. They are totals, or whole summaries."""

    def __init__(self, parts: Sequence[Any], timing: Timing) -> None:
        self.parts, self.timing = parts, timing
        self.held = [part for part in parts if part.shards]
        corners: dict[int, dict[int, list[Any]]] = {}
        for part in sorted(
            self.held, key=lambda p: (p.shards[0].first_row, p.shards[0].first_column)
        ):
            shard = part.shards[0]
            corners.setdefault(shard.first_row, {}).setdefault(shard.first_column, []).append(part)
        # By range of rows, then by block of columns: the replicas that have it.
        self.ranges = [list(blocks.values()) for blocks in corners.values()]
        self.counted = [part for blocks in self.ranges for part in blocks[0]]
        self.replicas = max((len(block) for blocks in self.ranges for block in blocks), default=1)
        self.splits_columns = not all(part.has_all_columns for part in self.held)
        self.is_single = len(self.held) == 1 and not self.splits_columns
        covered = sum(blocks[0][0].shards[0].rows for blocks in self.ranges) == parts[0].rows
        self._present = len(parts) == timing.ranks if parts[0].replicated else covered
        # Whether figures that combine the parts can be exact.
        self.is_settled = self._present and (timing.in_step or len(self.held) == 1)

    def facts(self) -> dict[str, Any]:
        facts = merged_facts(self.held or self.parts, self.counted)
        is_apart = self._present and self.timing.close and not self.is_settled
        facts["ranks_apart"] = facts["complete"] and is_apart
        facts["complete"] &= self.is_settled
        return facts

    def totals(self) -> TableTotals:
        return TableTotals(**self.facts())

    def has_every_column(self, blocks: list[list[Any]]) -> bool:
        widths = (shard.columns for block in blocks for shard in block[0].shards)
        return bool(sum(widths) == self.parts[0].dim)

    def by_row(
        self, kind: type[_Records], of_replicas: Callable[[list[Any]], _Records]
    ) -> tuple[_Records, np.ndarray]:
        """The records, and which of them every replica had. `of_replicas` joins a block's."""
        specs = columns_of(kind)
        lengths = [name for name, spec in specs.items() if spec.rule is LENGTH]
        rules = {name: FIRST for name, spec in specs.items() if spec.rule is SUM}
        rules |= dict.fromkeys(lengths, HYPOTENUSE)
        ranges, everywhere = [], [np.zeros(0, bool)]
        for blocks in self.ranges:
            shards = [of_replicas(block) for block in blocks]
            sizes = np.ones(len(shards[0]), np.int64)
            if self.replicas > 1:
                combined = [records.combined() for records in shards]
                shards, sizes = [each.records for each in combined], combined[0].sizes
            records = shards[0]
            if self.splits_columns:
                records, firsts, found = kind.joined(shards).combined(**rules)
                known = (found == len(blocks)) & self.has_every_column(blocks)
                nulls = {name: np.where(known, getattr(records, name), -1) for name in lengths}
                counted = firsts < len(shards[0])
                records, sizes = replace(records, **nulls)[counted], sizes[firsts[counted]]
            ranges.append(records)
            everywhere.append(sizes == self.replicas)
        return kind.joined(ranges), np.concatenate(everywhere)


def _from_earliest_start(replicas: list[TableSummary]) -> RowStats:
    """A replica that starts a row's drift at its first lookup misses the updates before that."""
    stats = RowStats.joined([part.row_stats for part in replicas])
    if len(replicas) == 1 or not len(stats):
        return stats
    start = np.where(stats.drift_from >= 0, stats.drift_from, stats.first_step)
    start = np.where(stats.measured, start, np.iinfo(np.int32).max)
    rows, which = np.unique(stats.row, return_inverse=True)
    earliest = np.full(len(rows), start.max())
    np.minimum.at(earliest, which, start)
    is_late = start > earliest[which]
    drift, drift_from = (np.where(is_late, -1, each) for each in (stats.drift, stats.drift_from))
    return replace(stats, drift=drift, drift_from=drift_from)


def _row_stats(sharding: Sharding, table: TableSummary, has_all_rows: bool) -> RowStats:
    """Rows outside the merged sample stay if they stand out."""
    stats, everywhere = sharding.by_row(RowStats, _from_earliest_start)
    if not (looked_up := stats.lookups > 0).all():  # A rank of a DTensor lists all that it stores.
        stats, everywhere = stats[looked_up], everywhere[looked_up]
    if not stats.level:
        return stats
    kept = table.in_sample(stats.row, stats.level)
    # A replica that does not list a row outside its sample may have looked it up all the same.
    count_from = np.where(kept | everywhere, stats.count_from, table.steps - 1).astype(np.int32)
    kept[stats.hottest(HEAVY)] = True
    if not has_all_rows:
        kept[stats.most_moved(LISTED)] = True
    history = RowHistory.joined([part.row_history for part in sharding.held])
    followed = np.isin(stats.row, history.row[history.kind == FOLLOWED])
    return replace(stats, count_from=count_from)[kept | followed]


def _row_history(sharding: Sharding, table: TableSummary) -> RowHistory:
    """At the checkpoints of every rank that had looked anything up by then."""
    histories = [part.row_history for part in sharding.held]
    every = RowHistory.joined(histories)
    steps, checkpoint = np.unique(every.step, return_inverse=True)
    has_it = np.zeros((len(histories), len(steps)), bool)
    has_it[np.arange(len(histories)).repeat(list(map(len, histories))), checkpoint] = True
    firsts = (part.row_stats.first_step for part in sharding.held)
    begun = np.array([first.min(where=first >= 0, initial=table.steps) for first in firsts])
    is_common = np.asarray((has_it | (begun[:, None] > steps)).all(axis=0))
    levels = np.zeros(len(steps), np.int8)
    np.maximum.at(levels, checkpoint, every.level)

    def of_replicas(parts: list[TableSummary]) -> RowHistory:
        return RowHistory.joined([part.row_history for part in parts])

    history, everywhere = sharding.by_row(RowHistory, of_replicas)
    at, typical = np.searchsorted(steps, history.step), history.kind == TYPICAL
    history = replace(history, level=levels[at] * typical)
    # A replica's sample lacks only rows that it never looked up. Other kinds need every part.
    kept = is_common[at] & (typical | everywhere)
    history = history[kept & table.in_sample(history.row, history.level.astype(np.int64))]
    return history[np.lexsort((history.row, history.kind, history.step))]


def _drift_curve(sharding: Sharding, table: TableSummary) -> DriftCurve:
    if sharding.is_single:
        curve = sharding.held[0].drift_curve
        return replace(curve, exact=curve.exact & sharding.is_settled)
    history, stats, points = table.row_history, table.row_stats, []
    history = history[(history.step < table.steps - 1) & (history.lookups > 0)]
    for step in np.unique(history.step).tolist():
        then = history[slice(*np.searchsorted(history.step, [step, step + 1]))]
        typical, known = then.kind == TYPICAL, then.measured
        exact = sharding.is_settled and not then.level[typical].any() and bool(known[typical].all())
        points.append(drift_point(step, then.drift[typical & known], then.drift[known], exact))
    typical = table.typical(stats)
    exact = sharding.is_settled and not stats.level and bool(typical.all())
    last = drift_point(table.steps - 1, stats.drift[typical], stats.drift[stats.measured], exact)
    return DriftCurve.of_points([*points, last])


def _combined_health(parts: Sequence[Health], **rules: Any) -> tuple[Health, np.ndarray]:
    health = Health.joined(parts)
    if len(parts) == 1:
        return health, np.ones(len(health), np.int64)
    merged, _, sizes = health.combined(health.rows, **rules)
    return merged, sizes


def _health(sharding: Sharding) -> tuple[Health, Spectrum]:
    """Estimates: means over the shards, by their rows.

    Norms add up over column shards. Their spectra say nothing of the whole rows', and are dropped.
    """
    measured = [part for part in sharding.held if len(part.health)]
    if sharding.is_single:
        (part,) = sharding.held
        return replace(part.health, exact=part.health.exact & sharding.is_settled), part.spectrum
    if not measured or not all(map(sharding.has_every_column, sharding.ranges)):
        return Health.empty(), Spectrum.empty()
    ranges, same_rows = [], {"rows": MAX, "read": MAX}
    for blocks in sharding.ranges:
        shards = [_combined_health([p.health for p in block], **same_rows)[0] for block in blocks]
        health, sizes = _combined_health(
            shards, **same_rows, norm_p50=HYPOTENUSE, norm_max=HYPOTENUSE
        )
        ranges.append(health[sizes == len(blocks)] if blocks[1:] else health)
    health = _combined_health(ranges)[0]
    # A rank that is ahead of the others has a step that they lack, and most of the table with it.
    steps = [part.health.step[part.health.group == 0] for part in measured]
    shared, holders = np.unique(np.concatenate(steps), return_counts=True)
    shared = shared[(2 * holders >= len(measured)) & (shared <= min(s[-1] for s in steps))]
    health = replace(health, dims_95=health.dims_95.round(), exact=np.zeros(len(health), bool))
    health = health[np.isin(health.step, shared)]
    if sharding.splits_columns:
        unknown = np.full(len(health), np.nan)
        return replace(health, effective_rank=unknown, dims_95=unknown), Spectrum.empty()
    weights = []
    for part in measured:
        rows = np.zeros(3, np.int64)
        rows[part.health.group] = part.health.rows  # The last of each group stays.
        weights.append(rows[part.spectrum.group])
    spectrum = Spectrum.joined([part.spectrum for part in measured])
    return health, spectrum.combined(np.concatenate(weights)).records


def _weight_checks(sharding: Sharding, merged: WeightChecks) -> WeightChecks:
    trained = [part for part in sharding.held if part.lookups > part.scored_lookups]
    still_steps = min(
        (part.weight_checks.still_steps for part in trained), default=merged.still_steps
    )
    by_step: dict[int, list[tuple[float, ...]]] = {}
    for read in merged.replica_values:
        by_step.setdefault(read.step, []).append(read.values)
    gap = merged.replica_gap
    if shared := [step for step, ranks in by_step.items() if len(ranks) > 1]:
        values = np.array(by_step[max(shared)])
        gap = float(np.ptp(values, axis=0).max())
        if sharding.timing.level:  # Then the hottest rows too were read at one step.
            hottest = RowValues.joined([part.row_values for part in sharding.held])
            hottest = hottest[np.isfinite(hottest.now)]
            high, low = (hottest.combined(now=rule).records.now for rule in (MAX, MIN))
            gap = max(gap, float((high - low).max(initial=0)))
        gap = gap if gap > _ROUNDING * np.abs(values).max() else 0.0
    return replace(merged, still_steps=still_steps, replica_values=(), replica_gap=gap)


def _renumbered(part: TableSummary, names: tuple[str, ...], group: str) -> Records:
    """Its records, with their features' places in `names`."""
    records = getattr(part, group)
    if part.feature_names == names:
        return records  # type: ignore[no-any-return]
    places = np.array(list(map(names.index, part.feature_names)), np.int16)
    return replace(records, feature=places[records.feature])  # type: ignore[no-any-return]


def _with_first_steps(sharding: Sharding, table: TableSummary) -> TableSummary:
    """Only the merged rows can say when an id was new. A replica knows when it first had it."""
    sample, stats = table.feature_sample, table.row_stats[table.row_stats.count_from < 0]
    first = (
        np.full(len(sample), -1, np.int32) if sharding.replicas > 1 else sample.first_step.copy()
    )
    found, at = find(stats.row, sample.id)
    first[found] = stats.first_step[at]
    return replace(table, feature_sample=replace(sample, first_step=first))


def merged_table(
    parts: Mapping[int, TableSummary], timing: Timing, has_all_rows: bool
) -> TableSummary:
    """From each rank's rows, or else from its summary."""
    every = list(parts.values())
    sharding, facts = Sharding(every, timing), merged_facts(every)
    table = TableSummary(
        **sharding.facts()
        | {key: facts[key] for key in ("steps", "feature_names", "has_raw_ids", "earlier_shifts")}
    )
    groups: dict[str, Any] = {}
    for name, kind in groups_of(TableSummary).items():
        if kind.AXIS == "batch":
            groups[name] = kind.merged([_renumbered(p, table.feature_names, name) for p in every])
        elif kind.AXIS == "lookup" and sharding.counted:
            groups[name] = kind.merged([getattr(part, name) for part in sharding.counted])
        elif kind.AXIS == "row" and kind not in (RowStats, RowHistory):
            groups[name] = kind.merged([getattr(part, name) for part in every])
    if sharding.held:
        stats = groups["row_stats"] = _row_stats(sharding, table, has_all_rows)
        groups["row_history"] = _row_history(sharding, table)
        groups["row_values"] = groups["row_values"].of_hottest(stats, VECTORS)
        groups["health"], groups["spectrum"] = _health(sharding)
    table = replace(table, **groups)
    stats = table.row_stats
    table = replace(
        table,
        drift_curve=_drift_curve(sharding, table),
        weight_checks=_weight_checks(sharding, table.weight_checks),
        fields=merged_fields([p.fields for p in sharding.counted if p.lookups or p.fields]),
        non_finite_rows=max(table.non_finite_rows, int((~np.isfinite(stats.drift)).sum())),
    )
    if len(every) > 1 and not table.has_raw_ids:
        table = _with_first_steps(sharding, table)
    # Where each row is on one rank, the summaries' own figures have added up.
    if has_all_rows or sharding.replicas > 1:
        table = with_estimates(replace(table, sample_level=stats.level))
    return table
