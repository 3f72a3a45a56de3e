"""One table's lookups: per row, per range of rows and steps, and as a sample."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from recviz.capture._adapters._base import Table
from recviz.capture._budget import Budget
from recviz.capture._log import Pieces, spread
from recviz.capture._rows import RowStore, in_sample, where

# The heatmap has at most this many bands and columns. Both widths are powers of two.
_HEAT_SIDE = 128
_COLUMNS = {
    "count": torch.int64,
    "eval_count": torch.int64,
    "first_step": torch.int32,
    "last_step": torch.int32,
}


def _shift(extent: int) -> int:
    """The least shift that brings [0, extent) within the heatmap's side."""
    return (max(extent - 1, 0) // _HEAT_SIDE).bit_length()


class Heat:
    """Lookups per column of steps and band of global rows. Columns merge as the run lengthens."""

    def __init__(self, rows: int) -> None:
        self.row_shift = _shift(rows)
        self.step_shift = 0
        self._cells = np.zeros((0, (max(rows - 1, 0) >> self.row_shift) + 1), dtype=np.int64)

    def cover(self, steps: int) -> np.ndarray:
        """The cells, with a column for every one of `steps`."""
        while self.step_shift < _shift(steps):
            self.step_shift += 1
            if len(self._cells):
                self._cells = np.add.reduceat(self._cells, range(0, len(self._cells), 2))
        missing = ((steps - 1) >> self.step_shift) + 1 - len(self._cells)
        if missing > 0:
            self._cells = np.pad(self._cells, ((0, missing), (0, 0)))
        return self._cells

    def add(self, rows: Tensor, steps: Tensor, first: int, last: int) -> None:
        cells = self.cover(last + 1)[first >> self.step_shift : (last >> self.step_shift) + 1]
        index = rows >> self.row_shift
        if len(cells) > 1:
            column = (steps >> self.step_shift).sub_(first >> self.step_shift)
            index.add_(column, alpha=cells.shape[1])
        cells += torch.bincount(index, minlength=cells.size).cpu().numpy().reshape(cells.shape)


class Trail:
    """Every `weight`-th lookup of each call, from a pseudo-random start.

    The sample depends on the calls alone, not on when they were counted.
    """

    def __init__(self, size: int) -> None:
        self.weight = 1
        self._size = size
        self._seen = 0
        self._chunks = [(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, np.uint32))]

    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The sampled ids, some of which may be out of range, and their steps."""
        ids, steps, tags = map(np.concatenate, zip(*self._chunks, strict=True))
        kept = tags & np.uint32(self.weight - 1) == 0
        self._chunks = [(ids[kept], steps[kept], tags[kept])]
        return self._chunks[0][:2]

    def add(self, ids: Tensor, pieces: Pieces) -> None:
        self._seen += len(ids)
        weight = min(1 << ((self._seen - 1) // self._size).bit_length(), 1 << 31)
        if weight != self.weight or len(self._chunks) > 64:
            self.weight = weight
            self.entries()
        phases = (
            pieces.serials.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
        ).astype(np.int64)
        firsts = -phases % weight
        taken = (pieces.sizes - firsts + weight - 1) // weight
        piece = np.repeat(np.arange(len(taken)), taken)
        within = (np.arange(len(piece)) - (taken.cumsum() - taken)[piece]) * weight + firsts[piece]
        at = (pieces.sizes.cumsum() - pieces.sizes)[piece] + within
        chosen = ids.index_select(0, torch.as_tensor(at, device=ids.device)).cpu().numpy()
        self._chunks.append(
            (chosen, pieces.steps[piece], (within + phases[piece]).astype(np.uint32))
        )


class TableCounts:
    def __init__(self, table: Table, budget: Budget, panel_size: int) -> None:
        self.lookups = self.eval_lookups = self.out_of_range = self.padding = 0
        self.whole = True
        self.heat = Heat(table.rows)
        self.trail = Trail(budget.trail_size)
        columns = {
            name: torch.empty(0, dtype=kind, device="cpu") for name, kind in _COLUMNS.items()
        }
        self.store = RowStore(table.held, columns, budget.direct_rows, budget.make_room)
        budget.counts.append(self.store)
        self._table = table
        self._panel = self.store["row"]
        self._panel_level = 0
        self._panel_size = panel_size

    def panel(self) -> Tensor:
        """A uniform sample of the touched local rows: all of them while they are few."""
        return self._panel

    def add(self, parts: list[Pieces]) -> None:
        tensors = [ids for part in parts for ids in part.ids]
        device = tensors[-1].device  # Ids are where the table is, also after the model moved.
        if len(parts) > 1:
            tensors = [ids.to(device) for ids in tensors]
        pieces = Pieces(tensors, *(np.concatenate([p[i] for p in parts]) for i in range(1, 5)))
        rows = torch.cat(tensors).long()
        if not len(rows):
            return
        self.trail.add(rows, pieces)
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
        self.heat.add(rows + offset if offset else rows, steps, first, last)
        self._count(rows, steps, training)

    def _count(self, rows: Tensor, steps: Tensor, training: Tensor | bool) -> None:
        store = self.store
        store.move(rows.device)
        slots, arrivals, added = store.admit(rows)
        slots = slots.long()
        if len(arrivals):
            store["first_step"].scatter_reduce_(
                0, slots[arrivals], steps[arrivals], "amin", include_self=False
            )
            self._enlist(store["row"][added])
        if store.level:
            slots, steps, training = _select(where(slots >= 0), slots, steps, training)
        store["last_step"].scatter_reduce_(0, slots, steps, "amax")
        if isinstance(training, Tensor):
            store["count"].scatter_add_(0, slots, training.long())
            store["eval_count"].scatter_add_(0, slots, (~training).long())
        else:
            ones = slots.new_ones(1).expand(len(slots))
            store["count" if training else "eval_count"].scatter_add_(0, slots, ones)

    def _enlist(self, fresh: Tensor) -> None:
        if self._panel_level:
            fresh = fresh[in_sample(fresh, self._panel_level)]
        self._panel = torch.cat([self._panel.to(fresh.device), fresh])
        while len(self._panel) > self._panel_size or self._panel_level < self.store.level:
            self._panel_level += 1
            self._panel = self._panel[in_sample(self._panel, self._panel_level)]


def _select(
    chosen: Tensor, rows: Tensor, steps: Tensor, training: Tensor | bool
) -> tuple[Tensor, Tensor, Tensor | bool]:
    return (
        rows[chosen],
        steps[chosen],
        training[chosen] if isinstance(training, Tensor) else training,
    )
