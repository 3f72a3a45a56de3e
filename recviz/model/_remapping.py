"""Which id has each row, in a table whose module maps ids to rows.

In a managed-collision table, and in a subclass whose `forward` hashes or shifts its ids, a row is a
slot. `run.rows()` then has `raw_id`, deltas have `raw_ids`, and `labels` are keyed by raw id. A
row's raw id is:

- `MCHManagedCollisionModule`: The one that has the slot now; none for the overflow slot. The counts
  of a slot include its earlier ids'.
- **The same with an `input_hash_func`, and other managed-collision modules**: Not known, so there
  are no labels, and a note says so.
- **A subclass of `nn.Embedding` or `nn.EmbeddingBag`**: The latest to be looked up there, with a
  note if ids share rows. That takes 8 bytes a row, besides `memory`.

`run.collisions` says how many ids share rows. Ids that are hashed before the table's module gets
them are its rows, and are labelled as such.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recviz.count._records import NO_ID
from recviz.model._tensors import beside

# The first this many pairs must show that an id always gets the same row.
_CHECKED = 1 << 16


class Remapping:
    """This one is known to exist, but cannot be read."""

    # Whether ids have turned out to differ from rows, and to share rows.
    is_active, is_shared = True, False
    is_readable = False

    def read(self, rows: np.ndarray) -> Tensor:
        """The id of each local row, or NO_ID. It does not wait for a device."""
        return torch.full((len(rows),), NO_ID, device="cpu")


class Slots(Remapping):
    """An `MCHManagedCollisionModule`'s, which keeps its ids sorted and their slots beside them."""

    is_readable = True

    def __init__(self, module: Any) -> None:
        self._module = module

    def read(self, rows: np.ndarray) -> Tensor:
        ids, slots = self._module._mch_sorted_raw_ids, self._module._mch_remapped_ids_mapping
        by_slot = torch.empty_like(ids).index_copy_(
            0, slots - self._module._output_global_offset, ids
        )
        # A table may have more rows than slots. The last slot takes the overflow, and has no id.
        found = by_slot[beside(ids, torch.from_numpy(rows.clip(max=len(ids) - 1)))]
        return found.masked_fill_(found == torch.iinfo(torch.int64).max, NO_ID)


class LearnedRemapping(Remapping):
    """Learns from pairs of ids and rows. A row has the id that came to it last."""

    is_active, is_readable = False, True

    def __init__(self, rows: int) -> None:
        self._rows = rows
        # Less NO_ID, so that memory which was never touched says that there is none.
        self._ids: np.ndarray | None = None
        self._pairs, self._checked = np.zeros((2, 0), np.int64), 0
        self.is_refuted = False

    def trust(self) -> None:
        """The user's own word needs no check: an id may have been given another slot."""
        self._checked, self.is_active = _CHECKED, True

    def add(self, ids: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns those of the pairs that are worth counting."""
        real = (rows >= 0) & (rows < self._rows) & (not self.is_refuted)
        ids, rows = ids[real].astype(np.int64), rows[real].astype(np.int64)
        if not self.is_refuted:
            self._learn(ids, rows)
        return (ids[:0], rows[:0]) if self.is_refuted else (ids, rows)

    def _learn(self, ids: np.ndarray, rows: np.ndarray) -> None:
        if self._checked < _CHECKED:
            self._checked += len(ids) + 256
            pairs = np.hstack([self._pairs, np.stack([ids, rows])[:, :_CHECKED]])
            _, first, index = np.unique(pairs[0], return_index=True, return_inverse=True)
            # As in a table of positions, whose module is given tokens only for their shape.
            self.is_refuted |= bool((pairs[1][first][index] != pairs[1]).any())
            self._pairs = pairs[:, first if self._checked < _CHECKED else first[:0]]
        self.is_active = not self.is_refuted and (self.is_active or bool((ids != rows).any()))
        if self._ids is None:
            self._ids = np.zeros(self._rows, np.int64)
        before, shifted = self._ids[rows], ids - NO_ID
        self._ids[rows] = shifted
        others = (before != 0) & (before != shifted) | (self._ids[rows] != shifted)
        self.is_shared |= bool(others.any())

    def read(self, rows: np.ndarray) -> Tensor:
        known = self._ids
        return super().read(rows) if known is None else torch.from_numpy(known[rows] + NO_ID)
