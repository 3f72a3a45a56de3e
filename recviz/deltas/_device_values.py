"""Keeps a value for each row that is looked up on a GPU, and never waits for the GPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from recviz.model import where
from recviz.model._transfer import Transfer


class DeviceValues:
    """Slot 0 takes what is not to be kept, so that no shape depends on the ids."""

    def __init__(self, rows: int, like: Tensor, keeps_last: bool) -> None:
        self._rows, self._keeps_last = rows, keeps_last
        # Each row's slot, or 0. The last entry is for the ids that are out of range.
        self._slots = like.new_zeros(rows + 1, dtype=torch.int32 if rows < 2**31 else torch.int64)
        self._used = self._slots.new_zeros(1)
        self._values = like.new_empty((1, *like.shape[1:]))
        # The host learns of `_used` a little late, and allows for every id since to be new.
        self._known, self._ids_since = 0, 0
        self._asked: tuple[Transfer, np.ndarray, int] | None = None

    def add(self, ids: Tensor, values: Tensor) -> None:
        """`values` has an entry for each of the int64 `ids`."""
        if not len(ids):
            return
        self._make_room(len(ids), values)
        slots, rows = self._slots, ids.clamp(-1, self._rows)
        rows = rows.masked_fill_(rows < 0, self._rows)
        # Of the ids of one new row, the one whose number stays in the map gets the slot.
        numbers = torch.arange(-len(ids), 0, dtype=slots.dtype, device=ids.device)
        old = slots[rows]
        slots.scatter_(0, rows, torch.where(old > 0, old, numbers))
        wins = slots[rows] == numbers
        counted = wins.cumsum(0, dtype=slots.dtype).add_(self._used)
        new = counted * wins
        slots.scatter_reduce_(0, rows, new, "amax")
        self._values[torch.maximum(old, new) if self._keeps_last else new] = values
        self._used = counted[-1:].clone()
        if self._asked is None:
            transfer = Transfer()
            self._asked = transfer, transfer.start(self._used), self._ids_since

    def _make_room(self, ids: int, like: Tensor) -> None:
        if self._asked is not None and self._asked[0].is_done():
            (_, used, ids_before), self._asked = self._asked, None
            self._known, self._ids_since = int(used[0]), self._ids_since - ids_before
        self._ids_since += ids
        needed, old = min(self._known + self._ids_since, self._rows + 1) + 1, self._values
        if needed > len(old) or like.dtype != old.dtype:
            size = max(min(needed + needed // 4, self._rows + 2), len(old))
            self._values = like.new_empty((size, *old.shape[1:]))
            self._values[: len(old)] = old

    def take(self) -> tuple[Tensor, Tensor]:
        """The rising rows and their values. This waits for the device."""
        rows = where(self._slots[:-1] > 0)
        return rows, self._values[self._slots[rows]]
