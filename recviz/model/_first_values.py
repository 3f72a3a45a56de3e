"""What a table's rows held just before their first lookup, kept on the host."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from recviz.count._rows import RowStore
from recviz.model._adapters._base import Table
from recviz.model._guard import bookkeeping
from recviz.model._tensors import as_array, row_source


class FirstValues:
    """`store` has the column `value`, with what `read(rows)` gave.

    If `read` only `picks_rows` of the weights, the compiled loop copies them by itself.
    """

    def __init__(
        self, table: Table, read: Callable[[Tensor], Tensor], direct_rows: int, picks_rows: bool
    ) -> None:
        self._table, self._read, self._picks_rows = table, read, picks_rows
        self._direct_rows = direct_rows
        self.store = self._new_store(read(torch.zeros(0, dtype=torch.int64, device="cpu")))

    def _new_store(self, like: Tensor) -> RowStore:
        self.dtype = like.dtype
        column = ("value", as_array(like[:0].cpu()).dtype, tuple(like.shape[1:]))
        return RowStore(self._table.held, [column], self._direct_rows, claims=True)

    def claim(self, ids: np.ndarray, stray: int = -1) -> int:
        """Keep the values of the new rows. See `RowStore.claim`."""
        live = self._table.in_one_piece() if self._picks_rows else None
        if live is not None and live.dtype is self.dtype and (source := row_source(live)):
            return self.store.claim(ids, stray, source)
        with bookkeeping():
            first, done = self.store.size, self.store.claim(ids, stray)
            if self.store.size > first:
                values = self._read(torch.from_numpy(self.store.records["row"][first:].copy()))
                if values.dtype is not self.dtype:  # The model was cast.
                    wider = max(values.dtype, self.dtype, torch.float32, key=lambda t: t.itemsize)
                    self._widen(wider)
                self.store.records["value"][first:] = as_array(values.to("cpu", self.dtype))
            return done

    def claim_all(self, ids: np.ndarray, stray: int = -1) -> None:
        """`claim`, growing as far as that takes."""
        while (done := self.claim(ids, stray)) < len(ids):
            self.store.reserve(self.store.capacity_for(1))
            ids = ids[done:]

    def _widen(self, dtype: torch.dtype) -> None:
        if dtype is not self.dtype:
            old, values = self.store, self.values().to(dtype)
            self.store = self._new_store(values)
            self.store.halvings = old.halvings
            self.store.add(old.records["row"])["value"] = as_array(values)

    def values(self) -> Tensor:
        """A view, by slot."""
        return torch.from_numpy(self.store.records["value"]).view(self.dtype)
