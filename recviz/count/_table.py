"""One table's counts: per row, and all that its Summary needs without a pass over the rows."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import numpy as np

from recviz._native import address
from recviz.count import _histogram
from recviz.count._hashing import in_sample
from recviz.count._rows import RowStore, integers
from recviz.count._samples import List, LookupSampler, RowSample, TraceSampler
from recviz.count._summary import (
    HEAVY,
    LEAST_HEAVY,
    NO_ID,
    LookupSample,
    RowLines,
    heat_shift,
    least,
)

_COLUMNS = [("count", "i8"), ("eval_count", "i8"), ("first_step", "i4"), ("last_step", "i4")]
# Thinning spares twice the rows that are reported, so that one which climbs a little is known.
SPARED = 2 * HEAVY
# A row outside the sample has no record. It shares one of these places with other such rows, and
# holds it while its lookups, at `VOTES` each, outvote theirs. There it is counted, until it has
# enough lookups to be heavy and gets a record. `loops.c` has the same numbers.
CONTENDERS, VOTES, MOST_VOTES = 1024, 8, 64
_CONTENDER = np.dtype([("row", "i8"), *_COLUMNS, ("votes", "i8")])


class Shape(NamedTuple):
    """What is counted of a table of `rows`: `held` of them, from `first_row`."""

    rows: int
    first_row: int
    held: int
    # Local rows that are always counted.
    watched: np.ndarray
    # The most rows in its sample of rows, and entries in its trace.
    row_sample_size: int
    trace_size: int


class TableCounts(ctypes.Structure):
    """Rows are local unless they are said to be global.

    `heavy` lists every row with `bar` lookups, and the `SPARED` hottest. `reached` and
    `untrained`, the lookups of rows that none has trained, cover the sampled rows. The record of
    such a row has the bits of `first_step` flipped.
    """

    _fields_ = integers(
        "_store_at _heavy_at _row_sample_at _lookup_sample_at _reuse_trace_at _contenders_at "
        "_heat_at _reached_at first_row bands row_shift step_shift steps_covered bar "
        "contender_bar lookups eval_lookups scored out_of_range padding untrained"
    )
    bar: int

    def __init__(self, shape: Shape, direct_rows: int) -> None:
        self.shape = shape
        self.store = RowStore(shape.held, _COLUMNS, direct_rows)
        self.heavy, self.row_sample = List(2 * SPARED), RowSample(shape.row_sample_size)
        self.lookup_sample = LookupSampler(
            min(shape.trace_size // 2, max(shape.trace_size // 16, 1 << 15), 1 << 17)
        )
        self.reuse_trace = TraceSampler(min(shape.trace_size, 1 << 21))
        parts = self.store, self.heavy, self.row_sample, self.lookup_sample, self.reuse_trace
        super().__init__(*map(ctypes.addressof, parts), first_row=shape.first_row, bar=1)
        self.row_shift = heat_shift(shape.rows)
        self.bands = (max(shape.rows - 1, 0) >> self.row_shift) + 1
        # [columns of steps, bands of global rows]. Columns merge as the run lengthens.
        self.heat = np.zeros((0, self.bands), np.int64)
        self.contenders = np.zeros(0, _CONTENDER)
        self.reached = np.zeros(len(_histogram.LEAST), np.uint32)
        self._reached_at = address(self.reached)
        # The rows that were contenders, and so have lookups that were not counted.
        self._late = np.zeros(0, np.int64)

    @property
    def touched(self) -> int:
        return min(int(self.reached[1]) << self.store.halvings, self.shape.held)

    def make_room(self, step: int) -> None:
        """Let counting go on in `step`. The store's room is for the Counter to make."""
        if step >= self.steps_covered:
            self._cover(step + 1)
        if self.heavy.is_full:
            self._raise_bar()
        if self.row_sample.is_full:
            self.row_sample.make_room(self.store.halvings)
        for sampler in (self.lookup_sample, self.reuse_trace):
            if sampler.is_full:
                sampler.make_room(self.touched)

    def _raise_bar(self) -> None:
        rows, totals = self._ranked(SPARED)
        if len(rows) == SPARED:
            self.bar = max(self.bar, int(totals[-1]) + 1)
        self.contender_bar = max(self.bar, LEAST_HEAVY)
        self.heavy.replace(rows, self.heavy.most)

    def _merged_heat(self, steps: int) -> np.ndarray:
        """A copy with the columns that a run of `steps` has."""
        width = 1 << (heat_shift(steps) - self.step_shift)
        heat = np.zeros((((steps - 1) >> heat_shift(steps)) + 1, self.bands), np.int64)
        filled = self.heat[: len(heat) * width]
        if width > 1 and len(filled):
            filled = np.add.reduceat(filled, range(0, len(filled), width))
        heat[: len(filled)] = filled
        return heat

    def _cover(self, steps: int) -> None:
        steps = 1 << max(steps - 1, 15).bit_length()
        self.heat = self._merged_heat(steps)
        self.step_shift, self.steps_covered = heat_shift(steps), steps
        self._heat_at = address(self.heat)

    def admit_contenders(self) -> None:
        """Give a record to those that have earned one."""
        places = self.contenders
        ripe = np.flatnonzero(places["count"] + places["eval_count"] >= self.contender_bar)
        if len(ripe):
            rows = places["row"][ripe]
            added = self.store.add(rows)
            for name, _ in _COLUMNS:
                added[name] = places[name][ripe]
            places[ripe] = (-1, 0, 0, 0, 0, 0)
            self._late = np.union1d(self._late, rows)
            self.heavy.extend(rows)

    def thin(self) -> None:
        """Keep counts for half as many rows, besides the heavy and watched ones."""
        store, watched = self.store, self.shape.watched
        self._raise_bar()
        store.thin(store.halvings + 1, np.concatenate([self.heavy.items, watched]))
        unseen = watched[(store.find(watched) < 0) & ~in_sample(watched, store.halvings)]
        store.add(unseen)[[name for name, _ in _COLUMNS]] = (0, 0, -1, -1)
        self._late = self._late[store.find(self._late) >= 0]
        self.row_sample.make_room(store.halvings)
        sampled = in_sample(store.records["row"], store.halvings)
        totals = store.records["count"][sampled] + store.records["eval_count"][sampled]
        self.reached[:] = _histogram.reached(totals)
        self.untrained = int(totals[store.records["first_step"][sampled] < 0].sum())
        if not len(self.contenders):
            self.contenders = np.zeros(CONTENDERS, _CONTENDER)
            self.contenders["row"] = -1
            self._contenders_at = address(self.contenders)

    def _totals(self, rows: np.ndarray) -> np.ndarray:
        records = self._records(rows)
        return np.asarray(records["count"] + records["eval_count"])

    def _records(self, rows: np.ndarray) -> np.ndarray:
        slots, held = self.store.find(rows), self.store.records
        records = held.take(slots) if len(held) else np.empty(len(rows), held.dtype)
        if slots.min(initial=0) < 0:
            records[np.flatnonzero(slots < 0)] = (0, 0, 0, -1, -1)
        return records

    def _ranked(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        rows = distinct(self.heavy.items)
        totals = self._totals(rows)
        order = least(-totals, most)
        return rows[order], totals[order]

    def hottest(self, most: int) -> np.ndarray:
        """Up to `SPARED` rows by falling lookups; among equals, the lowest first."""
        return self._ranked(most)[0]

    def is_counted(self, rows: np.ndarray) -> np.ndarray:
        """Which rows' lookups are known, though they may be none."""
        return in_sample(rows, self.store.halvings) | (self.store.find(rows) >= 0)

    def lines(self, rows: np.ndarray) -> RowLines:
        """The counts of these rows, with global rows and no drift. Unknown rows have no lookups."""
        return self._lines(rows, self._records(rows))

    def all_lines(self) -> RowLines:
        """Those of every row that was looked up and is sampled, heavy or watched."""
        rows, slots = self.store.in_order()
        if self.store.halvings:
            named = np.concatenate([self.hottest(HEAVY), self.shape.watched])
            kept = in_sample(rows, self.store.halvings) | np.isin(
                rows, named[self._totals(named) > 0]
            )
            rows, slots = rows[kept], slots[kept]
        return self._lines(rows, self.store.records.take(slots))

    def spaced_lines(self, most: int) -> tuple[RowLines, int]:
        """Those of every nth record, in no order, and the n that gives at most `most`."""
        every = max(self.store.size - 1, 0) // most + 1
        records = self.store.records[::every]
        return self._lines(records["row"], records), every

    def _lines(self, rows: np.ndarray, records: np.ndarray) -> RowLines:
        count, evaluated, first, last = (records[name].copy() for name, _ in _COLUMNS)
        trained = first >= 0
        first[~trained & (last >= 0)] ^= -1
        never, no = np.full(len(rows), -1, np.int32), np.zeros(len(rows), bool)
        late = np.where(np.isin(rows, self._late), first, never) if len(self._late) else never
        rows, drift = rows + self.first_row, np.zeros(len(rows))
        raw, norm = (np.broadcast_to(none, len(rows)) for none in (np.int64(NO_ID), np.float32(-1)))
        return RowLines(
            rows, count, evaluated, first, last, drift, late, never, no, no, trained, raw, norm
        )

    def first_steps(self, rows: np.ndarray) -> np.ndarray:
        """When each of these global rows was first looked up, or -1 if that is not known."""
        rows = rows - self.first_row
        inside = (rows >= 0) & (rows < self.shape.held)
        slots = self.store.find(rows * inside)
        known = inside & (slots >= 0) & ~np.isin(rows, self._late)
        first = np.full(len(rows), -1, np.int32)
        first[known] = self.store.records["first_step"][slots[known]]
        return np.where(known & (first < 0), ~first, first)

    def heat_until(self, steps: int) -> np.ndarray:
        return self._merged_heat(steps) if steps else self.heat[:0].copy()

    def sampled_lookups(self) -> LookupSample:
        rows, steps = self.lookup_sample.lend().T
        weight = 1 << self.lookup_sample.halvings
        return LookupSample(steps, rows + self.first_row, self._totals(rows), weight)


def distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique`, which hashes before it sorts and takes ten times as long."""
    ranked = np.sort(values)
    return ranked[np.append(True, ranked[1:] != ranked[:-1])[: len(ranked)]]
