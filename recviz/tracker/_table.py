"""One tracked table: which rows to read from it, and what their values and counts then say."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from recviz.count._counter import TableCounts
from recviz.count._estimates import (
    estimates,
    popularity_of_groups,
    weights_of,
    with_estimates,
    with_rows,
)
from recviz.count._features import Features
from recviz.count._fields import FIELD_ROWS, FieldCounts
from recviz.count._health import norms, rank_share, with_largest_norm
from recviz.count._records import (
    FOLLOWED,
    FOLLOWED_ROWS,
    TYPICAL,
    TYPICAL_ROWS,
    UNTOUCHED,
    VECTORS,
    DriftPoint,
    IdPairs,
    Labels,
    RowHistory,
    RowStats,
    RowValues,
    drift_point,
)
from recviz.count._rows import PairCounts
from recviz.count._samplers import LEAST_HEAVY, distinct, in_sample
from recviz.count._summary import Field, ShardLoad, TableSummary, TableTotals, WeightChecks
from recviz.model import Table
from recviz.model._remapping import LearnedRemapping
from recviz.model._weights import floats
from recviz.tracker._history import History, Measurement, Movement, Usage
from recviz.tracker._initial_rows import InitialRows, KeptRows
from recviz.tracker._plan import TablePlan
from recviz.tracker._search import RowSearch

# How many rows a snapshot compares, of a table that has had no id.
_CHECKED_ROWS = 1 << 16


class RowsToRead(NamedTuple):
    """A bounded set of local `rows`, sorted, and those of them that are heavy, hottest first."""

    rows: np.ndarray
    heavy: np.ndarray
    # If not, the table's weights are of no use.
    has_drift: bool
    # As in a Measurement.
    trained_steps: int
    accumulation: int
    # Whether they include the next of all touched rows, in turn.
    is_search: bool


class RowsRead(NamedTuple):
    """What was found in a table between two steps."""

    choice: RowsToRead
    usage: Usage
    # None if the table cannot be read, and then the `trouble` may say why.
    values: np.ndarray | None = None
    trouble: str = ""
    # The rows' ids, if they are remapped.
    raw_ids: np.ndarray | None = None


class Distances(NamedTuple):
    """The columns of RowStats that come from the rows' values."""

    drift: np.ndarray
    drift_from: np.ndarray
    norm: np.ndarray


def _history_of(step: int, stats: RowStats, at: np.ndarray, kind: object) -> RowHistory:
    columns = {name: getattr(stats, name)[at] for name in ("row", "lookups", "last_step", "drift")}
    return RowHistory.of(step=np.full(len(at), step), kind=kind, **columns)


class TrackedTable:
    def __init__(
        self,
        table: Table,
        plan: TablePlan,
        features: Features,
        labels: Labels,
        fields: Mapping[str, int] | None,
        rank: int,
        ranks: int,
    ) -> None:
        self.table, self._plan, self.complete = table, plan, not table.miscounted
        self.counts, self.initial = TableCounts(plan.counts), InitialRows()
        self._features, self._labels, self._rank = features, labels, rank
        self.history = History(several_ranks=ranks > 1)
        self._has_replicas = ranks > 1 and table.is_replica and not table.syncs_rarely
        self._has_replicas &= table.stored_rows is None
        self._movement = Movement(self._has_replicas)
        self.fields = FieldCounts(table.rows, table.first_row, fields)
        self.fields.is_over = fields is None and table.is_remapped
        padding = table.traits().padding_row
        self._pairs = None if table.remapping is None else PairCounts(plan.most_pairs, padding)
        spaced = min(table.held, plan.spaced_rows)
        self._spaced = np.arange(spaced) * (table.held - 1) // max(spaced - 1, 1)
        local = np.array([] if padding is None else [padding - table.first_row], np.int64)
        self._padding = local[table.stores(local)]
        self._search = RowSearch()

    @property
    def _drift_level(self) -> int:
        return int(max(self.counts.store.level, self.initial.level))

    def choose(self, trained_steps: int = 0, accumulation: int = 1, search: int = 0) -> RowsToRead:
        """With further rows of up to `search` values."""
        counts, heavy = self.counts, self.counts.hottest(self._plan.heavy_rows)
        named = [counts.row_sample.items, heavy, counts.plan.watched, self._spaced, self._padding]
        if counts.row_sample.level and not self._movement.has_moved:
            # A few rows may be learning all the same, and lookups find them sooner than rows do.
            named.append(counts.lookup_sample.items[-counts.row_sample.most // 2 :, 1])
        if is_search := bool(search and counts.row_sample.level and self.has_drift):
            named.append(
                self._search.next_rows(counts.store.records["row"], search // self.table.dim)
            )
        rows = distinct(np.concatenate(named))
        return RowsToRead(rows, heavy, self.has_drift, trained_steps, accumulation, is_search)

    @property
    def has_drift(self) -> bool:
        return type(self.initial) is not InitialRows

    @property
    def has_moved(self) -> bool:
        return self._movement.has_moved

    def restart_drift(self) -> InitialRows:
        """Returns the initial values that it had."""
        self.history.restart_health()
        self._movement = Movement(self._has_replicas)
        earlier, self.initial = self.initial, InitialRows()
        return earlier

    def add_pairs(self, raw_ids: np.ndarray, rows: np.ndarray) -> None:
        if self._pairs and isinstance(remapping := self.table.remapping, LearnedRemapping):
            self._pairs.add(*remapping.add(raw_ids, rows))

    def totals(self) -> TableTotals:
        table, counts = self.table, self.counts
        lookups, touched = counts.lookups, counts.touched
        shards = (
            ShardLoad(
                self._rank, table.first_row, table.held, start, stop - start, lookups, touched
            )
            for start, stop in table.columns
        )
        totals = TableTotals(
            name=table.name,
            aliases=tuple(table.aliases),
            rows=table.rows,
            dim=table.dim,
            replicated=table.is_replica,
            shards=tuple(shards),
            lookups=lookups,
            eval_lookups=counts.eval_lookups,
            scored_lookups=counts.scored,
            out_of_range=counts.out_of_range,
            padding=counts.padding,
            touched=touched,
            complete=self.complete,
            sample_level=counts.store.level,
            drift_level=self._drift_level,
        )
        return totals if totals.has_ids else replace(totals, moved_unseen=self.has_moved)

    def distances(self, stats: RowStats, values: np.ndarray) -> tuple[Distances, bool]:
        """From the rows' present `values`. With whether any started out not finite."""
        rows, now = stats.row - self.table.first_row, floats(values)
        (known, start, late), stored = self.initial.get(rows), self.table.stores(rows)
        drift, drift_from = np.full(len(rows), -1.0), np.full(len(rows), -1, np.int32)
        with np.errstate(all="ignore"):
            drift[known], drift_from[known] = (
                norms((now if known.all() else now[known]) - start),
                late,
            )
        if (late >= 0).any():
            # A row that came among the hottest by chance would only have a part of its drift.
            by_chance = (drift_from >= 0) & (stats.lookups < LEAST_HEAVY)
            drift[by_chance] = drift_from[by_chance] = -1
        norm, began_broken = np.where(stored, norms(now), -1).astype(np.float64), False
        if not np.isfinite(drift.sum() + norm.sum()):
            began_broken = not np.isfinite(start).all()
            # Whatever such a row started from, its distance from that is not finite.
            drift[(drift == -1) & stored & ~np.isfinite(now).all(axis=1)] = np.nan
        return Distances(drift, drift_from, norm), began_broken

    def _measure(self, read: RowsRead, steps: int) -> tuple[RowStats, Measurement | None]:
        counts, rows, level = self.counts, read.choice.rows, self.counts.row_sample.level
        stats = replace(counts.stats(rows), level=level)
        if read.raw_ids is not None:
            stats = replace(stats, raw_id=read.raw_ids)
        if read.values is None or not len(rows):
            return stats, None
        distances, began_broken = self.distances(stats, read.values)
        stats, touched = replace(stats, **distances._asdict()), counts.touched
        in_use, sampled = stats.lookups > 0, in_sample(rows, level)
        spaced, padding = (np.searchsorted(rows, some) for some in (self._spaced, self._padding))
        if read.usage.traits.read_directly and not touched:  # All its rows are in use.
            in_use, sampled, touched = ~in_use, np.isin(rows, self._spaced), self.table.held
        return stats, Measurement(
            step=steps - 1,
            stats=stats,
            values=floats(read.values),
            usage=read.usage,
            trained_steps=read.choice.trained_steps,
            accumulation=read.choice.accumulation,
            in_use=in_use & self.table.stores(rows),
            sampled=sampled,
            touched=touched,
            spaced=spaced,
            padding=next(iter(padding.tolist()), None),
            began_broken=began_broken,
        )

    def _drift_point(
        self, stats: RowStats, steps: int, touched: int, level: int
    ) -> DriftPoint | None:
        """`level` is that of the table's counts."""
        known = stats.measured & (stats.lookups > 0)
        typical = known & in_sample(
            stats.row - self.table.first_row, max(stats.level, self.initial.level)
        )
        exact = not level and int(typical.sum()) == touched
        return drift_point(steps - 1, stats.drift[typical], stats.drift[known], exact)

    def _followed(self, choice: RowsToRead) -> np.ndarray:
        named = choice.heavy[:FOLLOWED_ROWS], self._plan.watched
        return np.searchsorted(choice.rows, distinct(np.concatenate(named)))

    def adopt(self, read: RowsRead, steps: int) -> None:
        """Start the drift of the rows that have turned heavy."""
        if read.values is not None and isinstance(self.initial, KeptRows) and self.initial.level:
            rows, heavy = read.choice[:2]
            self.initial.keep(heavy, read.values[np.searchsorted(rows, heavy)], steps)

    def checkpoint(self, read: RowsRead, steps: int) -> None:
        if not self.table.held:
            return
        (stats, now), counts, rows = self._measure(read, steps), self.counts, read.choice.rows
        level = stats.level + (max(counts.row_sample.size - 1, 0) // TYPICAL_ROWS).bit_length()
        spaced, moved = np.searchsorted(rows, self._spaced), np.full(len(self._spaced), -1.0)
        if now is not None:
            moved = np.where(self.table.stores(self._spaced), self._movement.add(now), -1)
        # Nothing is known of the lookups of a row outside the sample.
        untouched = (stats.lookups[spaced] == 0) & in_sample(self._spaced, counts.store.level)
        groups = {
            TYPICAL: np.flatnonzero((stats.lookups > 0) & in_sample(rows, level)),
            FOLLOWED: self._followed(read.choice),
            UNTOUCHED: spaced[untouched],
        }
        kinds = np.repeat(list(groups), list(map(len, groups.values())))
        history = _history_of(steps - 1, stats, np.concatenate(list(groups.values())), kinds)
        history.drift[kinds == UNTOUCHED] = moved[untouched]
        history = replace(history, level=((kinds == TYPICAL) * level).astype(np.int8))
        point = self._drift_point(stats, steps, counts.touched, counts.store.level)
        self.history.add(steps - 1, point, history, now)

    def labels_for(self, stats: RowStats) -> Labels:
        """The user keys them by the ids that the model is given."""
        return (
            self._labels.by_row(stats.row, stats.raw_id) if self.table.is_remapped else self._labels
        )

    def _fields(self, totals: TableTotals, stats: RowStats, heavy: float) -> tuple[Field, ...]:
        if not (fields := self.fields.fields()):
            return ()
        others, every = self.counts.spaced_stats(FIELD_ROWS)
        both = RowStats.joined([stats[stats.lookups >= heavy], others[others.lookups < heavy]])
        weights = weights_of(totals, both, heavy) * np.where(both.lookups >= heavy, 1, every)
        return with_rows(fields, both, weights)

    def _values(self, choice: RowsToRead, now: Measurement | None) -> RowValues:
        if now is None:
            return RowValues.empty()
        rows = np.sort(choice.heavy[:VECTORS])
        known, start, _ = self.initial.get(rows)
        columns = np.concatenate([np.arange(*span) for span in self.table.columns])
        with np.errstate(over="ignore"):
            return RowValues.of(
                row=(rows[known] + self.table.first_row).repeat(len(columns)),
                position=np.tile(columns, known.sum()),
                start=start.ravel(),
                now=now.values[np.searchsorted(choice.rows, rows[known])].ravel(),
            )

    def summary(self, read: RowsRead, steps: int, in_passing: bool = False) -> TableSummary:
        """One that is made `in_passing`, as training runs, will soon be followed by another."""
        counts, totals, (rows, heavy) = self.counts, self.totals(), read.choice[:2]
        every, now = self._measure(read, steps)
        if not totals.has_ids and (every.drift > 0).any():
            totals = replace(totals, moved_unseen=True)
        followed = self._followed(read.choice)[: len(rows) if steps else 0]
        # Rows that were read to see if they move without lookups would only be noise.
        listed = in_sample(rows, every.level)
        listed[np.searchsorted(rows, heavy)] = listed[followed] = True
        if read.choice.is_search and now:
            listed[self._search.keep_worst(rows, every.drift)] = True
        listed &= every.lookups > 0
        stats = every[listed]
        estimated = estimates(totals, stats, popularity_of_groups(counts.reached), counts.untrained)
        health, spectrum = self.history.health(now, in_passing)
        in_use = listed | read.usage.traits.read_directly
        traffic = self._features.of_table(self.table.name, counts.first_steps)
        return TableSummary(
            **vars(totals),
            **estimated,
            **traffic,
            **counts.samples(steps),
            steps=steps,
            row_bytes=read.usage.row_bytes,
            trainable=read.usage.trainable,
            traits=read.usage.traits,
            # The last row of such a table is always watched.
            overflow_lookups=int(every.lookups[-1:].sum()) if self.table.overflows else None,
            non_finite_rows=int(np.count_nonzero(in_use & ~np.isfinite(every.drift))),
            effective_rank_share=rank_share(health, now.values.shape[1]) if now else None,
            weight_checks=self._movement.checks(now) if now else WeightChecks(),
            fields=self._fields(totals, stats, estimated["popularity"].heavy),
            overlaps=self.fields.overlaps(),
            row_history=self.history.rows(
                steps - 1, _history_of(steps - 1, every, followed, FOLLOWED)
            ),
            row_stats=stats,
            row_values=self._values(read.choice, now),
            labels=self.labels_for(every),
            pairs=self._pairs.pairs()
            if self._pairs and self.table.is_remapped
            else IdPairs.empty(),
            drift_curve=self.history.drift(
                self._drift_point(stats, steps, totals.touched, totals.sample_level)
            ),
            health=health,
            spectrum=spectrum,
        )

    def to_check(self) -> RowStats:
        """Evenly spaced rows of those with an initial value, to see whether any has moved."""
        rows = self.initial.rows()
        return self.counts.stats(rows[:: len(rows) // _CHECKED_ROWS + 1].copy())

    def for_other_ranks(self, stats: RowStats) -> RowStats:
        """Those of the rows that are stored here, and that only other ranks may have looked up."""
        rows = np.setdiff1d(self.initial.rows(), stats.row, assume_unique=True)
        return self.counts.stats(rows[self.counts.is_counted(rows)])

    def with_all_rows(
        self, summary: TableSummary, stats: RowStats, began_broken: bool
    ) -> TableSummary:
        """With every row that is kept, measured at the summary's step, and what they make exact."""
        self._search.keep_worst(stats.row - self.table.first_row, stats.drift)
        point = self._drift_point(stats, summary.steps, summary.touched, summary.sample_level)
        earlier = [old for old in summary.drift if point is None or old.step < point.step]
        checks, non_finite = summary.weight_checks, int(np.count_nonzero(~np.isfinite(stats.drift)))
        checks = replace(checks, began_broken=checks.began_broken or began_broken)
        if not self.has_moved and (stats.measured & (stats.drift != 0)).any():
            checks = replace(checks, still_steps=0)  # A few rows that no checkpoint reads learn.
        whole = replace(
            summary,
            row_stats=stats,
            labels=self.labels_for(stats),
            drift_curve=summary.drift_curve.of_points([*earlier, point]),
            non_finite_rows=max(non_finite, summary.non_finite_rows * summary.traits.read_directly),
            weight_checks=checks,
            health=with_largest_norm(summary.health, stats.norm),
        )
        return with_estimates(whole)
