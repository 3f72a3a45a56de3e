"""Which id has each row, in a table whose module maps ids to rows."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recviz.count._summary import NO_ID
from recviz.model._tensors import beside
from recviz.model._transfer import Transfer

# The first this many pairs must show that an id always gets the same row.
_CHECKED = 1 << 16


class Remapping:
    """This one is known to exist, but cannot be read."""

    # Whether ids have turned out to differ from rows, and to share rows.
    is_active, is_shared = True, False
    is_readable = False
    # Called with ids and their rows, if those are ever seen together.
    on_pairs: Callable[[np.ndarray, np.ndarray], None] | None = None

    def read(self, rows: np.ndarray) -> Tensor:
        """The id of each local row, or NO_ID. It does not wait for a device."""
        return torch.full((len(rows),), NO_ID, device="cpu")

    def collect(self, wait: bool) -> None:
        """Take in what is on its way from a device."""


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


class Observed(Remapping):
    """Learns from pairs of ids and rows. A row has the id that came to it last."""

    is_active, is_readable = False, True

    def __init__(self, rows: int) -> None:
        self._rows, self._lock = rows, threading.Lock()
        # Less NO_ID, so that memory which was never touched says that there is none.
        self._ids: np.ndarray | None = None
        self._coming: list[tuple[np.ndarray, np.ndarray, Transfer]] = []
        self._pairs, self._checked = np.zeros((2, 0), np.int64), 0
        self._is_refuted = False

    def add(self, ids: Tensor, rows: Tensor) -> None:
        if not self._is_refuted and not ids.is_meta:
            transfer = Transfer()
            both = (transfer.start(each.to(torch.int64, copy=True)) for each in (ids, rows))
            self._coming.append((*both, transfer))  # type: ignore[arg-type]
            self.collect(wait=False)

    def tell(self, ids: Tensor, rows: Tensor) -> None:
        """The user's own word, which needs no check: an id may have been given another slot."""
        self._checked, self.is_active = _CHECKED, True
        self.add(ids, rows)

    def collect(self, wait: bool) -> None:
        if self._lock.acquire(blocking=wait):
            try:
                while self._coming and (wait or self._coming[0][2].is_done()):
                    ids, rows, transfer = self._coming.pop(0)
                    transfer.wait()
                    real = (rows >= 0) & (rows < self._rows)
                    self._learn(ids[real], rows[real])
                    if self.on_pairs and not self._is_refuted:
                        self.on_pairs(ids[real], rows[real])
            finally:
                self._lock.release()

    def _learn(self, ids: np.ndarray, rows: np.ndarray) -> None:
        if self._checked < _CHECKED:
            self._checked += len(ids) + 256
            pairs = np.hstack([self._pairs, np.stack([ids, rows])[:, :_CHECKED]])
            _, first, index = np.unique(pairs[0], return_index=True, return_inverse=True)
            # As in a table of positions, whose module is given tokens only for their shape.
            self._is_refuted |= bool((pairs[1][first][index] != pairs[1]).any())
            self._pairs = pairs[:, first if self._checked < _CHECKED else first[:0]]
        self.is_active = not self._is_refuted and (self.is_active or bool((ids != rows).any()))
        if self._ids is None:
            self._ids = np.zeros(self._rows, np.int64)
        before, shifted = self._ids[rows], ids - NO_ID
        self._ids[rows] = shifted
        others = (before != 0) & (before != shifted) | (self._ids[rows] != shifted)
        self.is_shared |= bool(others.any())

    def read(self, rows: np.ndarray) -> Tensor:
        known = self._ids
        return super().read(rows) if known is None else torch.from_numpy(known[rows] + NO_ID)
