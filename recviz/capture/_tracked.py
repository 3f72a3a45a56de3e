"""One tracked table: which rows to read from it, and what their values and counts then say."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from recviz.capture._health import HealthWatch, Reading
from recviz.capture._history import History, entries
from recviz.capture._measures import count_non_finite, distances, point_of
from recviz.capture._metrics import Latest
from recviz.capture._signs import Sight, SignWatch
from recviz.capture._table_starts import BLOCK, TableStarts, floats
from recviz.count import _histogram
from recviz.count._estimates import estimates, weights_of
from recviz.count._features import Features
from recviz.count._fields import FIELD_ROWS, FieldCounts, with_rows
from recviz.count._hashing import in_sample
from recviz.count._health import norms
from recviz.count._pairs import PairCounts
from recviz.count._summary import (
    FOLLOWED,
    HEAVY,
    LEAST_HEAVY,
    TYPICAL,
    UNTOUCHED,
    Field,
    IdPairs,
    Labels,
    RowLines,
    ShardLoad,
    Signs,
    TableSummary,
    TableTotals,
    Traits,
    Vectors,
)
from recviz.count._table import TableCounts, distinct
from recviz.count._timeline import Traffic
from recviz.model import Table, Unreadable
from recviz.model._transfer import Transfer

# How many rows have a history for being hot, typical or never looked up, and how many a vector.
_FOLLOWED_ROWS, _TYPICAL_ROWS, _UNTOUCHED_ROWS, _VECTORS = 20, 256, 64, 100


class Choice(NamedTuple):
    """A bounded set of local `rows`, sorted, and those of them that are heavy, hottest first."""

    rows: np.ndarray
    heavy: np.ndarray


class Seen(NamedTuple):
    """What the training thread found in a table, for the worker to make sense of."""

    choice: Choice
    # None if the table cannot be read.
    values: np.ndarray | None
    trainable: bool
    row_bytes: int
    traits: Traits
    # The rows' ids, if they are remapped.
    raw_ids: np.ndarray | None
    # As in a Sight.
    learned: int
    accumulation: int


# A span of some lines, and their rows' values on their way to the host, if they can be read.
Values = tuple[slice, np.ndarray | None, Transfer]


class _Progress(NamedTuple):
    """How far a table's counting had come."""

    lines: RowLines
    # It is an estimate if there are `halvings`.
    touched: int
    halvings: int
    sample_halvings: int
    sample_size: int

    @property
    def surely_touched(self) -> int:
        return -1 if self.halvings else self.touched


def row_bytes(table: Table) -> int:
    """Of a whole row, whichever of its columns this rank holds."""
    columns = sum(stop - start for start, stop in table.columns)
    try:
        held = sum(part.shape[1] * part.element_size() for part in table.parts())
    except Unreadable:
        return 4 * table.dim
    return held * table.dim // max(columns, 1)


class TrackedTable:
    """Its methods are for whoever has the counter."""

    def __init__(
        self,
        counts: TableCounts,
        starts: TableStarts,
        features: Features,
        labels: Labels | None,
        fields: Mapping[str, int] | None,
        rank: tuple[int, int],
        most_pairs: int,
    ) -> None:
        """`rank` is this process's, and the number of ranks."""
        self.table, self.counts, self.starts = starts.table, counts, starts
        self.complete = True
        self._labels, (self._rank, self._ranks) = labels, rank
        self._history = History(several_ranks=self._ranks > 1)
        self._features, self._health = features, HealthWatch()
        self._pairs: PairCounts | None = None
        if self.table.remapping is not None:
            self._pairs = PairCounts(most_pairs, self.table.traits().padding_row)
            self.table.remapping.on_pairs = self._pairs.add
        held = self.table.held
        spaced = min(held, _UNTOUCHED_ROWS)
        self._spaced = np.arange(spaced) * (held - 1) // max(spaced - 1, 1)
        self._spaced_start: np.ndarray | None = None
        self._signs = SignWatch(self.table, self._ranks > 1)
        self.fields = FieldCounts(self.table.rows, self.table.first_row, fields)
        self.fields.is_over = fields is None and self.table.is_remapped
        padding = self.table.traits().padding_row
        rows = np.array([] if padding is None else [padding - self.table.first_row], np.int64)
        # Rows that every reading has.
        self._regulars = np.append(self._spaced, rows[(rows >= 0) & (rows < held)])
        self._unsettled: tuple[Seen, _Progress, int] | None = None

    def close(self) -> None:
        self.starts.forget()
        self._health = HealthWatch()

    @property
    def drift_halvings(self) -> int:
        return int(max(self.counts.store.halvings, self.starts.halvings))

    def choose(self) -> Choice:
        counts, heavy = self.counts, self.counts.hottest(HEAVY)
        named = [counts.row_sample.items, heavy, counts.shape.watched, self._regulars]
        if counts.row_sample.halvings and not self._signs.has_moved:
            # A few rows may be learning all the same, and lookups find them sooner than rows do.
            named.append(counts.lookup_sample.items[-counts.row_sample.most // 2 :, 0])
        return Choice(distinct(np.concatenate(named)), heavy)

    def restart_drift(self) -> bool:
        """Measure it from the present weights, unless it has been seen to move."""
        self.settle()
        if not self._signs.has_moved:
            self.starts.begin_again()
            self._health = HealthWatch()
            self._spaced_start, self._signs = None, SignWatch(self.table, self._ranks > 1)
            return True
        return False

    def totals(self) -> TableTotals:
        table, counts = self.table, self.counts
        lookups, touched = counts.lookups, counts.touched
        shards = (
            ShardLoad(
                self._rank, table.first_row, table.held, start, stop - start, lookups, touched
            )
            for start, stop in table.columns
        )
        return TableTotals(
            *(table.name, tuple(table.aliases), table.rows, table.dim, table.is_replica),
            *(tuple(shards), lookups, counts.eval_lookups, counts.out_of_range, counts.padding),
            *(touched, self.complete, counts.store.halvings),
        )

    def latest(self) -> Latest:
        """A checkpoint that the worker has yet to make sense of is not waited for."""
        return self.totals(), self._history.last_point, self._health.last_points

    def _with_drift(self, lines: RowLines, now: np.ndarray | None, halvings: int) -> RowLines:
        """Rows `in_sample` at `halvings` are typical."""
        if now is None:
            return lines
        rows = lines.row - self.table.first_row
        held, start, late = self.starts.get(rows)
        drift, drift_from = lines.drift.copy(), lines.drift_from.copy()
        drift[held], drift_from[held] = distances(now if held.all() else now[held], start), late
        # A row that came among the hottest by chance would only have a part of its drift.
        held &= (drift_from < 0) | (lines.lookups >= LEAST_HEAVY)
        typical = held & (lines.lookups > 0) & in_sample(rows, halvings)
        if not (np.isfinite(drift).all() and np.isfinite(now[~held]).all()):
            self._signs.began_broken |= not np.isfinite(start).all()
            # Whatever such a row started from, its distance from that is not finite.
            broken = ~held & ~np.isfinite(now).all(axis=1) & self.table.stores(rows)
            drift[broken], held = np.nan, held | broken
        lines = replace(lines, norm=np.where(self.table.stores(rows), norms(now), -1))
        return replace(lines, drift=drift, drift_from=drift_from, measured=held, typical=typical)

    def _reading(
        self, seen: Seen, counted: _Progress, lines: RowLines, now: np.ndarray, steps: int
    ) -> Reading:
        rows, touched = seen.choice.rows, counted.touched
        in_use, sampled = lines.lookups > 0, in_sample(rows, counted.sample_halvings)
        if seen.traits.read_directly and not touched:  # All its rows are in use.
            in_use, sampled, touched = ~in_use, np.isin(rows, self._spaced), self.table.held
        return Reading(steps - 1, lines, now, in_use & self.table.stores(rows), sampled, touched)

    def _traffic(self) -> Traffic:
        traffic = self._features.traffic(self.table.name)
        if not traffic.is_raw:
            traffic.sample["first_step"] = self.counts.first_steps(traffic.sample["id"])
        return traffic

    def _sight(self, seen: Seen, lines: RowLines, now: np.ndarray) -> Sight:
        spaced = np.searchsorted(seen.choice.rows, self._spaced)
        return Sight(
            lines, now, spaced, seen.traits, seen.trainable, seen.learned, seen.accumulation
        )

    def named(self, lines: RowLines) -> RowLines:
        """With their raw ids. It may wait for a device."""
        if (remapping := self.table.remapping) is None or not remapping.is_active:
            return lines
        return replace(lines, raw_id=remapping.read(lines.row - self.table.first_row).cpu().numpy())

    def labels_for(self, rows: np.ndarray, raw_ids: np.ndarray) -> Labels | None:
        """The user keys them by the ids that the model is given."""
        remapped = self._labels is not None and self.table.is_remapped
        return self._labels.by_row(rows, raw_ids) if self._labels and remapped else self._labels

    def _fields(self, totals: TableTotals, lines: RowLines, heavy: float) -> tuple[Field, ...]:
        if not (fields := self.fields.fields()):
            return ()
        others, every = self.counts.spaced_lines(FIELD_ROWS)
        parts = lines[lines.lookups >= heavy], others[others.lookups < heavy]
        both = RowLines(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))
        weights = weights_of(totals, both, heavy) * np.where(both.lookups >= heavy, 1, every)
        return with_rows(fields, both, weights)

    def _progress(self, rows: np.ndarray) -> _Progress:
        counts, sample = self.counts, self.counts.row_sample
        return _Progress(
            counts.lines(rows), counts.touched, counts.store.halvings, sample.halvings, sample.size
        )

    def _measure(self, seen: Seen, counted: _Progress) -> tuple[RowLines, np.ndarray | None, int]:
        """The chosen rows' lines and values, and the halvings of the typical ones."""
        now = None if seen.values is None else floats(seen.values)
        halvings = max(counted.sample_halvings, self.starts.halvings)
        return self._with_drift(counted.lines, now, halvings), now, halvings

    def _followed(self, choice: Choice) -> np.ndarray:
        named = choice.heavy[:_FOLLOWED_ROWS], self.starts.watched
        return np.searchsorted(choice.rows, distinct(np.concatenate(named)))

    def adopt(self, seen: Seen, steps: int) -> None:
        """Start the drift of the rows that have turned heavy."""
        if seen.values is not None and self.starts.halvings:
            rows, heavy = seen.choice
            self.starts.adopt(heavy, seen.values[np.searchsorted(rows, heavy)], steps)

    def checkpoint(self, seen: Seen, steps: int) -> None:
        """Take what further counting would change. The rest can wait for `settle`."""
        if self.table.held:
            self.settle()
            self.adopt(seen, steps)
            self._unsettled = seen, self._progress(seen.choice.rows), steps

    def settle(self) -> None:
        unsettled, self._unsettled = self._unsettled, None
        try:
            if unsettled:
                self._add_to_history(*unsettled)
        except Exception as error:
            self.starts.give_up(error)

    def _add_to_history(self, seen: Seen, counted: _Progress, steps: int) -> None:
        (lines, now, _), rows = self._measure(seen, counted), seen.choice.rows
        if now is not None:
            self._signs.checkpoint(self._sight(seen, lines, now), steps - 1)
            self._health.checkpoint(self._reading(seen, counted, lines, now, steps))
        halvings = counted.sample_halvings
        halvings += (max(counted.sample_size - 1, 0) // _TYPICAL_ROWS).bit_length()
        groups = {
            TYPICAL: np.flatnonzero((lines.lookups > 0) & in_sample(rows, halvings)),
            FOLLOWED: self._followed(seen.choice),
            UNTOUCHED: np.searchsorted(rows, self._spaced),
        }
        kinds = np.repeat(list(groups), list(map(len, groups.values())))
        made = entries(steps - 1, lines, np.concatenate(list(groups.values())), kinds)
        made["halvings"][: len(groups[TYPICAL])] = halvings
        spaced, kept = made[-len(self._spaced) :], np.ones(len(made), bool)
        if now is not None:
            now = now[groups[UNTOUCHED]]
            self._spaced_start = now if self._spaced_start is None else self._spaced_start
            spaced["drift"], spaced["measured"] = (
                distances(now, self._spaced_start),
                self.table.stores(self._spaced),
            )
        # Nothing is known of the lookups of a row outside the sample.
        known = in_sample(self._spaced, counted.halvings)
        kept[-len(spaced) :] = (spaced["lookups"] == 0) & known
        point = point_of(lines, steps, counted.surely_touched)
        self._history.add(steps - 1, point, made.compress(kept))

    def summary(self, seen: Seen, steps: int, in_passing: bool = False) -> TableSummary:
        """One that is made `in_passing`, as training runs, will soon be followed by another."""
        self.settle()
        counts, totals, counted = self.counts, self.totals(), self._progress(seen.choice.rows)
        lines, now, halvings = self._measure(seen, counted)
        lines = lines if seen.raw_ids is None else replace(lines, raw_id=seen.raw_ids)
        touched = lines.lookups > 0
        followed = self._followed(seen.choice)[: len(lines) if steps else 0]
        overflow = None
        if self.table.overflows:  # Its last row is always watched.
            overflow = int(lines.lookups[-1:].sum())
        # Rows that were read to see if they move without lookups would only be noise.
        listed = in_sample(seen.choice.rows, counted.sample_halvings)
        stored = self.table.stores(seen.choice.rows)
        listed[np.searchsorted(seen.choice.rows, seen.choice.heavy)] = listed[followed] = True
        own = lines[np.flatnonzero(touched & listed)]
        estimated = estimates(totals, own, _histogram.groups(counts.reached), counts.untrained)
        in_use = stored & (touched & listed | seen.traits.read_directly)
        reading = None
        if now is not None and steps and not (in_passing and self._health.is_fresh(steps - 1)):
            reading = self._reading(seen, counted, lines, now, steps)
        health = self._health.health(reading)
        return TableSummary(
            **vars(totals),
            **estimated,
            scored_lookups=counts.scored,
            traits=seen.traits,
            signs=self._signs.signs(self._sight(seen, lines, now))
            if len(lines) and now is not None
            else Signs(),
            fields=self._fields(totals, own, estimated["popularity"].heavy),
            steps=steps,
            row_bytes=seen.row_bytes,
            trainable=seen.trainable,
            overflow_lookups=overflow,
            non_finite_rows=count_non_finite(lines, now, in_use),
            effective_rank_share=health.rank_share(now.shape[1]) if now is not None else None,
            heat=counts.heat_until(steps),
            lookup_sample=counts.sampled_lookups(),
            reuse_trace=counts.reuse_trace.trace(),
            row_history=self._history.rows(
                steps - 1, entries(steps - 1, lines, followed, FOLLOWED)
            ),
            vectors=self._vectors(seen.choice, now),
            lines=own,
            drift_halvings=halvings,
            drift=self._history.points(point_of(own, steps, counted.surely_touched)),
            labels=self.labels_for(lines.row, lines.raw_id),
            traffic=self._traffic(),
            health=health,
            pairs=self._pairs.pairs() if self._pairs and self.table.is_remapped else IdPairs.none(),
        )

    def summary_of_counts(self, steps: int) -> TableSummary:
        """Without whatever needs the weights as they are now."""
        return self.summary(
            Seen(self.choose(), None, False, 0, self.table.traits(), None, 0, 1), steps
        )

    def _vectors(self, choice: Choice, now: np.ndarray | None) -> Vectors:
        if now is None or not len(rows := np.sort(choice.heavy[:_VECTORS])):
            return Vectors.none(self.table.dim)
        held, start, _ = self.starts.get(rows)
        if not held.any():
            return Vectors.none(self.table.dim)
        with np.errstate(over="ignore"):
            both = (v.astype("f4") for v in (start, now[np.searchsorted(choice.rows, rows[held])]))
            return Vectors(rows[held] + self.table.first_row, *both)

    def read_all(self, summary: TableSummary) -> tuple[TableSummary, RowLines]:
        """Every kept row with its drift now, and the summary with what that makes exact.

        It reads weights, so it is for the training thread, or for the user who asks.
        """
        lines = self.named(self.counts.all_lines())
        lines, non_finite = self.measured(lines, self.values(lines))
        touched = -1 if summary.halvings else summary.touched
        drift, halvings = (
            self._history.points(point_of(lines, summary.steps, touched)),
            self.drift_halvings,
        )
        signs = replace(summary.signs, began_broken=self._signs.began_broken)
        if not self._signs.has_moved and len(
            moved := np.flatnonzero(lines.measured & (lines.drift != 0))
        ):
            # A few rows that no checkpoint reads are learning. From now on they will be read.
            self._regulars = np.union1d(self._regulars, lines.row[moved[:8]] - self.table.first_row)
            signs = replace(signs, still_steps=0)
        if summary.traits.read_directly:
            non_finite = max(non_finite, summary.non_finite_rows)
        labels = self.labels_for(lines.row, lines.raw_id)
        exacter = replace(summary, drift=drift, drift_halvings=halvings, non_finite_rows=non_finite)
        health = summary.health.with_norms(lines.norm, lines.lookups)
        return replace(exacter, signs=signs, labels=labels, health=health), lines

    def for_other_ranks(self, lines: RowLines) -> RowLines:
        """With the drift of the rows that are stored here, and that others may have looked up."""
        if self.table.stored_rows is None or self._ranks == 1:
            return lines
        rows = self.starts.rows()
        lines = self.counts.lines(np.union1d(lines.row, rows[self.counts.is_counted(rows)]))
        return self.measured(lines, self.values(lines))[0]

    def values(self, lines: RowLines) -> Iterator[Values]:
        """Reads weights, a block at a time. It does not need the counter."""
        block = max(1, BLOCK // max(1, self.table.dim))
        for span in (slice(at, at + block) for at in range(0, len(lines), block)):
            values, transfer = self.starts.read(lines.row[span] - self.table.first_row), Transfer()
            yield span, None if values is None else transfer.start(values), transfer

    def measured(self, lines: RowLines, blocks: Iterable[Values]) -> tuple[RowLines, int]:
        """With the drift of their `values`, and how many are not finite. Nor does this need it."""
        non_finite, halvings = 0, self.drift_halvings
        names = ("drift", "drift_from", "measured", "typical", "norm")
        copies = {name: getattr(lines, name).copy() for name in names}
        lines = replace(lines, **copies | {"norm": lines.norm.astype(np.float64)})
        for span, values, transfer in blocks:
            transfer.wait()
            now = None if values is None else floats(values)
            some = self._with_drift(lines[span], now, halvings)
            non_finite += count_non_finite(
                some, now, self.table.stores(some.row - self.table.first_row)
            )
            for name in names:
                getattr(lines, name)[span] = getattr(some, name)
        return lines, non_finite
