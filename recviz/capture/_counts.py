"""One table's lookups: per row, per range of rows and steps, and as a sample."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from recviz import _native
from recviz.capture._adapters._base import Table
from recviz.capture._arrays import (
    bounds,
    run_sums,
    sort,
    spread,
    take,
    tally,
    top,
    where,
    where_sampled,
)
from recviz.capture._budget import Budget
from recviz.capture._log import Pieces, by_step
from recviz.capture._rows import RowStore
from recviz.capture._samples import TraceSampler, TrailSampler
from recviz.run._record import heat_shift

# The most rows that `hottest` is usually asked for.
_HOTTEST = 100
_COLUMNS = {
    "count": torch.int64,
    "eval_count": torch.int64,
    "first_step": torch.int32,
    "last_step": torch.int32,
}


class Heat:
    """Lookups per column of steps and band of global rows. Columns merge as the run lengthens."""

    def __init__(self, rows: int) -> None:
        self.row_shift = heat_shift(rows)
        self.step_shift = 0
        self._cells = np.zeros((0, (max(rows - 1, 0) >> self.row_shift) + 1), dtype=np.int64)

    def cover(self, steps: int) -> np.ndarray:
        """The cells, with a column for every one of `steps`."""
        while self.step_shift < heat_shift(steps):
            self.step_shift += 1
            if len(self._cells):
                self._cells = np.add.reduceat(self._cells, range(0, len(self._cells), 2))
        missing = ((steps - 1) >> self.step_shift) + 1 - len(self._cells)
        if missing > 0:
            self._cells = np.vstack(
                [self._cells, np.zeros((missing, self._cells.shape[1]), np.int64)]
            )
        return self._cells

    def add(self, rows: Tensor, pieces: Pieces) -> None:
        cells, columns = self.cover(int(pieces.steps[-1]) + 1), pieces.steps >> self.step_shift
        starts = (columns - columns[0]).astype(np.int64) * cells.shape[1]
        tally(cells[columns[0] : columns[-1] + 1], rows, pieces.sizes, starts, self.row_shift)


class TableCounts:
    def __init__(self, table: Table, budget: Budget, panel_size: int) -> None:
        self.lookups = self.eval_lookups = self.out_of_range = self.padding = 0
        self.whole = True
        self.heat = Heat(table.rows)
        self.trail = TrailSampler(min(budget.sample_size(table) // 4, 1 << 17))
        self.trace = TraceSampler(min(budget.sample_size(table), 1 << 21))
        columns = {
            name: torch.empty(0, dtype=kind, device="cpu") for name, kind in _COLUMNS.items()
        }
        self.store = RowStore(table.held, columns, budget.direct_rows, budget.make_room)
        budget.counts.append(self.store)
        self._table = table
        # The touched local rows that are `in_sample` at `panel_level`.
        self.panel = self.store["row"]
        self.panel_level = 0
        self._panel_size = panel_size
        self._bar = 0

    def add(self, parts: list[Pieces]) -> None:
        every_piece = pieces = by_step(parts)
        rows = torch.cat(pieces.ids)
        if not len(rows):
            return
        low, high = bounds(rows)
        every_id = rows = rows.long()
        if low < 0 or high >= self._table.held:
            valid = (rows >= 0) & (rows < self._table.held)
            sizes = run_sums(valid.long(), torch.as_tensor(pieces.sizes, device=rows.device))
            rows, pieces = rows[valid], pieces._replace(sizes=sizes.cpu().numpy())
            self.out_of_range += len(every_id) - len(rows)
        self.lookups += len(rows)
        self.eval_lookups += int(pieces.sizes[~pieces.training].sum())
        offset = self._table.first_row
        global_rows = rows + offset if offset else rows
        self.heat.add(global_rows, pieces)
        self.store.move(rows.device)
        (self._count_in_turn if _native.serves(rows) else self._count_sorted)(rows, pieces)
        touched = self.store.size << self.store.level
        self.trail.add(every_id, every_piece, touched)
        self.trace.add(global_rows, pieces, touched)

    def totals(self) -> Tensor:
        """Lookups in both modes, by slot."""
        return (
            self.store["count"] + self.store["eval_count"]
            if self.eval_lookups
            else self.store["count"]
        )

    def hottest(self, totals: Tensor, most: int) -> Tensor:
        """The slots with the largest `totals`; among equals, those of the lowest rows."""
        # Counts only rise, so the last answer's bar still leaves enough rows, unless some went.
        slots = where(totals >= self._bar)
        if len(slots) < min(most, len(totals)):
            slots = torch.arange(len(totals), device=totals.device)
        own = take(totals, slots)
        if len(own) > 2 * _HOTTEST:
            self._bar = int(own.topk(_HOTTEST, sorted=False).values.min())
        return take(slots, top(own, take(self.store["row"], slots), most))

    def column(self, values: Tensor, rows: Tensor, absent: int) -> Tensor:
        """For each local row, its entry in `values`, which is by slot."""
        slots = self.store.find(rows.to(self.store.device))
        if not self.store.size:
            return torch.full_like(slots, absent, dtype=values.dtype)
        return take(values, slots.clamp(min=0)).masked_fill_(slots < 0, absent)

    def _count_in_turn(self, rows: Tensor, pieces: Pieces) -> None:
        store, runs = self.store, (rows, len(rows), pieces.sizes, pieces.steps, pieces.training)
        for added in store.fill(
            len(rows), lambda *start: _native.count(*start, *runs, *map(store.whole, _COLUMNS))
        ):
            self._enlist(store["row"][added])

    def _count_sorted(self, rows: Tensor, pieces: Pieces) -> None:
        steps, settled = spread(pieces.steps, pieces.sizes, rows.device), self.store.size
        first, last = int(pieces.steps[0]), int(pieces.steps[-1])
        modes = np.unique(pieces.training).tolist()
        for mode in modes:
            own = rows, steps
            if len(modes) > 1:
                chosen = where(spread(pieces.training == mode, pieces.sizes, rows.device))
                own = take(rows, chosen), take(steps, chosen)
            self._count_mode(*own, first, last, mode, settled)

    def _count_mode(
        self, rows: Tensor, steps: Tensor, first: int, last: int, training: bool, settled: int
    ) -> None:
        """One sort by row and step leaves a single update for each row, where a cache miss costs
        more than sorting does. The first `settled` slots were filled before these steps."""
        if not len(rows):
            return
        bits = (last - first).bit_length()
        narrow = self._table.held << bits < 1 << 31
        keys = rows.to(torch.int32 if narrow else torch.int64, copy=True)
        keys = sort(keys.bitwise_left_shift_(bits).add_(steps).sub_(first))
        ranked = keys >> bits
        edges = torch.ones(len(keys) + 1, dtype=torch.bool, device=keys.device)
        torch.ne(ranked[1:], ranked[:-1], out=edges[1:-1])
        edges = where(edges)
        starts, ends = edges[:-1], edges[1:]

        store = self.store
        slots, _, added = store.admit(take(ranked, starts).long(), distinct=True)
        store["first_step"][added] = last
        self._enlist(store["row"][added])
        if store.level:
            kept = where(slots >= 0)
            slots, starts, ends = (take(values, kept) for values in (slots, starts, ends))
        slots = slots.long()

        def step_of(positions: Tensor) -> Tensor:
            return take(keys, positions).bitwise_and_((1 << bits) - 1).add_(first).int()

        store["count" if training else "eval_count"].scatter_add_(0, slots, ends - starts)
        store["last_step"].scatter_reduce_(0, slots, step_of(ends - 1), "amax")
        # Only a row from this same run of steps can have an earlier first step. Thinning moves
        # slots, so in a sampled store any may be such a row.
        recent = where(slots >= (0 if store.level else settled))
        store["first_step"].scatter_reduce_(
            0, take(slots, recent), step_of(take(starts, recent)), "amin"
        )

    def _enlist(self, fresh: Tensor) -> None:
        if self.panel_level:
            fresh = take(fresh, where_sampled(fresh, self.panel_level))
        self.panel = torch.cat([self.panel.to(fresh.device), fresh])
        while len(self.panel) > self._panel_size or self.panel_level < self.store.level:
            self.panel_level += 1
            self.panel = take(self.panel, where_sampled(self.panel, self.panel_level))
