"""Each table's counts: per row, and all that its Summary needs without a pass over the rows."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from recviz import _native
from recviz._native import Struct, address, integers
from recviz.count import _fallback
from recviz.count._estimates import GROUP_STARTS, rows_reaching
from recviz.count._records import HEAT_SIDE, Heat, LookupSample, RowStats, heat_shift
from recviz.count._reuse import TraceSampler
from recviz.count._rows import RowStore
from recviz.count._samplers import (
    BATCH,
    COUNTS,
    HEAVY,
    SPARED,
    HashSample,
    HeavyHitters,
    LookupSampler,
    Windows,
    in_sample,
)

# Starting a thread is worth it for this many ids.
_IDS_PER_THREAD = 1 << 18
# A sample holds this many lookups for each touched row, so that steps alone do not make it grow.
_LOOKUPS_PER_ROW, _LEAST_LOOKUPS = 4, 32768


class CountPlan(NamedTuple):
    """Of a table's `rows`, those `held` from `first_row` on are counted."""

    rows: int
    first_row: int
    held: int
    # Local rows that are always counted.
    watched: np.ndarray
    # Past these bytes, it keeps counts for half as many rows.
    nbytes: int
    # The most rows in its sample of rows, and entries in its trace.
    row_sample_size: int
    trace_size: int


def direct_rows(nbytes: int) -> int:
    """Up to how many rows a store of this size is worth a direct map."""
    return min(nbytes // 16, 1 << 22)


class TableCounts(Struct):
    """They depend on the table's own lookups alone. Rows are local unless said to be global.

    `reached` and `untrained`, the lookups of rows that none has trained, cover the sampled rows.
    """

    _fields_ = integers(
        "store_at heavy_at row_sample_at lookup_sample_at reuse_trace_at heat_at reached_at "
        "first_row bands row_shift lookups eval_lookups scored out_of_range padding untrained"
    )

    def __init__(self, plan: CountPlan) -> None:
        super().__init__(first_row=plan.first_row, row_shift=heat_shift(plan.rows))
        self.plan, self.bands = plan, (max(plan.rows - 1, 0) >> self.row_shift) + 1
        self.store = RowStore(plan.held, COUNTS, direct_rows(plan.nbytes))
        self.store.limit(plan.nbytes, least=2 * (SPARED + BATCH) + len(plan.watched))
        self.heavy, self.row_sample = HeavyHitters(), HashSample(plan.row_sample_size)
        self.lookup_sample = LookupSampler(
            min(plan.trace_size // 2, max(plan.trace_size // 16, 1 << 15), 1 << 17)
        )
        self.reuse_trace = TraceSampler(min(plan.trace_size, 1 << 21))
        # By bands of global rows.
        self.heat = Windows(HEAT_SIDE, self.bands)
        self.reached = np.zeros(len(GROUP_STARTS), np.uint32)
        # The rows that were candidates for being heavy, and so have lookups that were not counted.
        self._late = np.zeros(0, np.int64)
        self.link("store", "heavy", "row_sample", "lookup_sample", "reuse_trace", "heat", "reached")

    @property
    def touched(self) -> int:
        return min(int(self.reached[1]) << self.store.level, self.plan.held)

    def make_room(self, step: int) -> None:
        """Let counting go on in `step`."""
        if self.store.level and len(heavy := self.heavy.take_candidates()):
            added = self.store.add(heavy["row"])
            for name, _ in COUNTS:
                added[name] = heavy[name]
            self._late = np.union1d(self._late, heavy["row"])
        while not self.store.grow(BATCH):
            self.thin()
        self.heat.cover(step)
        if self.heavy.is_full:
            self.heavy.raise_bar(self._totals)
        if self.row_sample.is_full:
            self.row_sample.make_room()
        if self.lookup_sample.is_full:
            self.lookup_sample.make_room(max(_LOOKUPS_PER_ROW * self.touched, _LEAST_LOOKUPS))
        if self.reuse_trace.is_full:
            self.reuse_trace.make_room_for(self.touched)

    def thin(self) -> None:
        """Keep counts for half as many rows, besides the heavy and watched ones."""
        store, watched = self.store, self.plan.watched
        self.heavy.raise_bar(self._totals)
        level = store.level + 1
        store.thin(level, np.concatenate([self.heavy.items, watched]))
        unseen = watched[(store.find(watched) < 0) & ~in_sample(watched, level)]
        store.add(unseen)[[name for name, _ in COUNTS]] = (0, 0, -1, -1)
        self._late = self._late[store.find(self._late) >= 0]
        self.row_sample.make_room(level=level)
        sampled = in_sample(store.records["row"], level)
        totals = store.records["count"][sampled] + store.records["eval_count"][sampled]
        self.reached[:] = rows_reaching(totals)
        self.untrained = int(totals[store.records["first_step"][sampled] < 0].sum())
        self.heavy.open_candidates()

    def _totals(self, rows: np.ndarray) -> np.ndarray:
        records = self._records(rows)
        return np.asarray(records["count"] + records["eval_count"])

    def _records(self, rows: np.ndarray) -> np.ndarray:
        slots, held = self.store.find(rows), self.store.records
        records = held.take(slots) if len(held) else np.empty(len(rows), held.dtype)
        if slots.min(initial=0) < 0:
            records[np.flatnonzero(slots < 0)] = (0, 0, 0, -1, -1)
        return records

    def hottest(self, most: int) -> np.ndarray:
        """Up to `SPARED` rows by falling lookups; among equals, the lowest first."""
        return self.heavy.ranked(self._totals, most)[0]

    def is_counted(self, rows: np.ndarray) -> np.ndarray:
        """Which rows' lookups are known, though they may be none."""
        return in_sample(rows, self.store.level) | (self.store.find(rows) >= 0)

    def stats(self, rows: np.ndarray) -> RowStats:
        """The counts of these rows, with global rows and no drift. Unknown rows have no lookups."""
        return self._stats(rows, self._records(rows))

    def all_stats(self) -> RowStats:
        """Those of every row that was looked up and is sampled, heavy or watched."""
        rows, slots = self.store.in_order()
        if self.store.level:
            named = np.concatenate([self.hottest(HEAVY), self.plan.watched])
            kept = in_sample(rows, self.store.level) | np.isin(rows, named[self._totals(named) > 0])
            rows, slots = rows[kept], slots[kept]
        return self._stats(rows, self.store.records.take(slots))

    def spaced_stats(self, most: int) -> tuple[RowStats, int]:
        """Those of every nth record, in no order, and the n that gives at most `most`."""
        every = max(self.store.size - 1, 0) // most + 1
        records = self.store.records[::every]
        return self._stats(records["row"], records), every

    def _stats(self, rows: np.ndarray, records: np.ndarray) -> RowStats:
        count, evaluated, first, last = (records[name].copy() for name, _ in COUNTS)
        trained = first >= 0
        first[~trained & (last >= 0)] ^= -1
        late = np.where(np.isin(rows, self._late), first, -1) if len(self._late) else -1
        return RowStats.of(
            row=rows + self.first_row,
            count=count,
            eval_count=evaluated,
            first_step=first,
            last_step=last,
            count_from=late,
            trained=trained,
            level=self.store.level,
        )

    def first_steps(self, rows: np.ndarray) -> np.ndarray:
        """When each of these global rows was first looked up, or -1 if that is not known."""
        rows = rows - self.first_row
        inside = (rows >= 0) & (rows < self.plan.held)
        slots = self.store.find(rows * inside)
        known = inside & (slots >= 0) & ~np.isin(rows, self._late)
        first = np.full(len(rows), -1, np.int32)
        first[known] = self.store.records["first_step"][slots[known]]
        return np.where(known & (first < 0), ~first, first)

    def samples(self, steps: int) -> dict[str, Any]:
        """The groups of a TableSummary that are about single lookups."""
        (rows, when, _), level = self.lookup_sample.lookups(), self.lookup_sample.level
        sample = LookupSample(when, rows + self.first_row, self._totals(rows), level)
        trace, earlier = self.reuse_trace.records()
        steps = max(steps, self.heat.covered // 2 + 1)
        heat = Heat.of_grid(self.heat.until(steps), steps, self.plan.rows)
        return dict(heat=heat, lookup_sample=sample, reuse_trace=trace, earlier_reuse=earlier)


def spare_cores() -> int:
    """This process's share of the machine's cores, less the one that trains."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (cores or 1) // max(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1) - 1


def _threads_for(pieces: np.ndarray) -> int:
    wanted = int((pieces[:, 2] - pieces[:, 1]).sum()) // _IDS_PER_THREAD
    return min(wanted, spare_cores()) if wanted > 1 else 1


def count(tables: Sequence[TableCounts], ids: np.ndarray, pieces: np.ndarray) -> None:
    """Each of the `pieces` is a table's index, the start and stop of its `ids`, their step, 1 in
    eval mode, the padding row or -1, and 1 if they cannot train their rows. All are int64.
    """
    if not _native.built:
        for index, start, stop, step, *flags in pieces.tolist():
            tables[index].make_room(step)
            for first in range(start, stop, _fallback.CHUNK):
                some = ids[first : min(first + _fallback.CHUNK, stop)]
                _fallback.count(tables[index], some, (step, *flags))
                tables[index].make_room(step)
        return
    # Table by table, each one's memory stays in the cache, and one that is full holds up no other.
    pieces = pieces[pieces[:, 0].argsort(kind="stable")]
    edges = [0, *(1 + np.flatnonzero(np.diff(pieces[:, 0]))).tolist(), len(pieces)]
    spans, threads = np.array(list(pairwise(edges))), _threads_for(pieces)
    addresses = np.array(list(map(ctypes.addressof, tables)), np.int64)
    in_c = partial(_native.count, address(addresses), address(pieces))
    while len(spans):
        in_c(address(spans), len(spans), address(ids), len(ids), min(threads, len(spans)))
        spans = spans[spans[:, 0] < spans[:, 1]]
        for index, _, _, step, *_ in pieces[spans[:, 0]].tolist():
            tables[index].make_room(step)
