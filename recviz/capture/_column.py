"""A tensor that grows along its first axis, if it can without being copied."""

from __future__ import annotations

import mmap
import sys
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from recviz.capture._arrays import take_rows

# From this many bytes, a column on the CPU gets pages of its own, which Linux can extend. Touching
# memory for the first time costs more than anything else that recviz does to a new row.
_MAPPED = 1 << 18 if sys.platform == "linux" else float("inf")


class Column:
    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._pages: mmap.mmap | None = None
        self.entry_bytes = values.element_size() * values.shape[1:].numel()

    def _view(self, like: Tensor) -> Tensor:
        assert self._pages is not None
        flat = torch.from_numpy(np.frombuffer(self._pages, np.uint8))
        return flat.view(like.dtype).view(-1, *like.shape[1:])

    def _renew(self, length: int) -> Tensor:
        """Change to `length` zeros, and return the values so far."""
        old, nbytes = self.values, length * self.entry_bytes
        if not old.is_cpu or nbytes < _MAPPED:
            self._pages, self.values = None, old.new_zeros((length, *old.shape[1:]))
            return old
        self._pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            self._pages.madvise(mmap.MADV_HUGEPAGE)
        self.values = self._view(old)
        return old

    def grow(self, length: int, filled: int) -> None:
        """Have `length` entries: the first `filled` as they are, and new ones zero."""
        if self._pages is not None:
            # Pages may move, so Python refuses to extend them while any view is alive.
            self.values = like = self.values.new_empty((0, *self.values.shape[1:]))
            try:
                with suppress(BufferError):
                    self._pages.resize(length * self.entry_bytes)
            finally:
                self.values = self._view(like)
        if len(self.values) < length:
            old = self._renew(length)
            self.values[:filled] = old[:filled]

    def keep(self, positions: Tensor) -> None:
        old = self._renew(len(positions))
        take_rows(old, positions, self.values)
