"""One table's lookups: per row, per range of rows and steps, and as a sample."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from recviz._hashing import in_sample
from recviz.capture._adapters._base import Table
from recviz.capture._budget import Budget
from recviz.capture._log import Pieces, spread
from recviz.capture._rows import RowStore, sort, take, where
from recviz.capture._samples import TraceSampler, TrailSampler
from recviz.run._record import heat_shift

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
            self._cells = np.pad(self._cells, ((0, missing), (0, 0)))
        return self._cells

    def add(self, rows: Tensor, steps: Tensor, first: int, last: int) -> None:
        cells = self.cover(last + 1)[first >> self.step_shift : (last >> self.step_shift) + 1]
        index = (rows >> self.row_shift).int()
        if len(cells) > 1:
            column = (steps >> self.step_shift).sub_(first >> self.step_shift)
            index.add_(column, alpha=cells.shape[1])
        cells += torch.bincount(index, minlength=cells.size).cpu().numpy().reshape(cells.shape)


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

    def add(self, parts: list[Pieces]) -> None:
        tensors = [ids for part in parts for ids in part.ids]
        device = tensors[-1].device  # Ids are where the table is, also after the model moved.
        if len(parts) > 1:
            tensors = [ids.to(device) for ids in tensors]
        pieces = Pieces(tensors, *(np.concatenate([p[i] for p in parts]) for i in range(1, 5)))
        rows = torch.cat(tensors).long()
        if not len(rows):
            return
        every_id, settled = rows, self.store.size
        steps = spread(pieces.steps, pieces.sizes, device)
        training: Tensor | bool = bool(pieces.training[0])
        if (pieces.training != training).any():
            training = spread(pieces.training, pieces.sizes, device)
        low, high = rows.aminmax()
        if int(low) < 0 or int(high) >= self._table.held:
            valid = where((rows >= 0) & (rows < self._table.held))
            self.out_of_range += len(rows) - len(valid)
            rows, steps, training = _select(valid, rows, steps, training)
        self.lookups += len(rows)
        trained = int(training.sum()) if isinstance(training, Tensor) else training * len(rows)
        self.eval_lookups += len(rows) - trained
        offset = self._table.first_row
        first, last = int(pieces.steps.min()), int(pieces.steps.max())
        global_rows = rows + offset if offset else rows
        self.heat.add(global_rows, steps, first, last)
        if isinstance(training, Tensor):
            for mode in (True, False):
                chosen = where(training == mode)
                self._count(take(rows, chosen), take(steps, chosen), first, last, mode, settled)
        else:
            self._count(rows, steps, first, last, training, settled)
        in_order = bool((np.diff(pieces.steps) >= 0).all())
        touched = self.store.size << self.store.level
        self.trail.add(every_id, pieces, touched)
        self.trace.add(global_rows, steps, in_order, touched)

    def totals(self) -> Tensor:
        """Lookups in both modes, by slot."""
        return (
            self.store["count"] + self.store["eval_count"]
            if self.eval_lookups
            else self.store["count"]
        )

    def column(self, values: Tensor, rows: Tensor, absent: int) -> Tensor:
        """For each local row, its entry in `values`, which is by slot."""
        slots = self.store.find(rows.to(self.store.device))
        if not self.store.size:
            return torch.full_like(slots, absent, dtype=values.dtype)
        return take(values, slots.clamp(min=0)).masked_fill_(slots < 0, absent)

    def _count(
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
        store.move(rows.device)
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
            fresh = fresh[in_sample(fresh, self.panel_level)]
        self.panel = torch.cat([self.panel.to(fresh.device), fresh])
        while len(self.panel) > self._panel_size or self.panel_level < self.store.level:
            self.panel_level += 1
            self.panel = self.panel[in_sample(self.panel, self.panel_level)]


def _select(
    chosen: Tensor, rows: Tensor, steps: Tensor, training: Tensor | bool
) -> tuple[Tensor, Tensor, Tensor | bool]:
    return (
        rows[chosen],
        steps[chosen],
        training[chosen] if isinstance(training, Tensor) else training,
    )
