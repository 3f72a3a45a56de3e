"""Finds the tables that the model reads without a lookup: by ties, operations and gradients."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recviz.model._adapters._base import Call, Found, Source, Table
from recviz.model._adapters._torch import ModuleTable
from recviz.model._guard import bookkeeping, has_gradients
from recviz.model._transfer import Transfer

# How many ids and calls of a source are kept while its tables' first gradients are awaited.
_MOST_IDS, _MOST_CALLS = 1 << 20, 256


def plain_weights(tables: Iterable[Table]) -> dict[Table, Tensor]:
    weights = ((t, t.parameter()) for t in tables if isinstance(t, ModuleTable) and t.held)
    return {t: w for t, w in weights if w is not None and type(w) in (Tensor, nn.Parameter)}


def _on_gradient(reads: weakref.ref[DirectReads], table: weakref.ref[Table], grad: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and (live := reads()) and (own := table()):
        live.gradient(own, grad)


class DirectReads:
    """Sets tables' `read_directly`.

    A gradient on a row that was not looked up is proof, wherever the weight was read. The first
    one is examined. If it says so, the second is too: the first may be of a pass before attaching.

    `on_rows(table, mask)` gets the rows with a gradient, in each backward pass of such a table.
    """

    def __init__(
        self,
        found: Found,
        fail: Callable[[Exception], None],
        on_rows: Callable[[Table, Tensor], None] | None = None,
    ) -> None:
        self._fail, self._on_rows = fail, on_rows
        weights = plain_weights(found.tables)
        self._handles: dict[Table, Any] = {}
        # How many more gradients to examine, and the verdicts on their way from a device.
        self._left: dict[Table, int] = {}
        self._coming: list[tuple[Table, Tensor, np.ndarray, Transfer]] = []
        self._sure: set[Table] = set()
        for table, weight in weights.items():
            if weight.requires_grad and not weight.is_meta and not table.hidden:
                self._left[table] = 2
                self._hook(table)
        self.ids: dict[Source, list[Tensor]] = {
            s: [] for s in found.sources if s.counts_rows and any(t in self._left for t in s.tables)
        }
        owners = {_place(weight): table for table, weight in weights.items()}
        for matrix in found.matrices:
            if (tied := owners.get(_place(matrix.values))) and not tied.hidden:
                self.found(tied)

    def _hook(self, table: Table) -> None:
        weight = table.parameter()
        if table not in self._handles and weight is not None and weight.requires_grad:
            hook = partial(_on_gradient, weakref.ref(self), weakref.ref(table))
            self._handles[table] = weight.register_hook(torch.utils.hooks.unserializable_hook(hook))

    def found(self, table: Table) -> None:
        table.read_directly = True
        self._sure.add(table)
        self._close([table])
        if self._on_rows:
            self._hook(table)

    def note(self, source: Source, call: Call) -> None:
        """For a source that is in `ids`."""
        kept = self.ids.get(source)
        if kept is None or not has_gradients():
            return
        if len(kept) < _MOST_CALLS and sum(map(len, kept)) <= _MOST_IDS:
            kept.append(call.ids.clone())
        else:
            self._close(source.tables)

    def _close(self, tables: Sequence[Table]) -> None:
        for table in tables:
            self._left.pop(table, None)
            if table in self._handles and not (self._on_rows and table.read_directly):
                self._handles.pop(table).remove()
        if not self._left:
            self.ids = {}

    def gradient(self, table: Table, gradient: Tensor | None) -> None:
        try:
            capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            if gradient is not None and not capturing:
                with bookkeeping():
                    self._examine(table, gradient)
        except Exception as error:
            self._close([table])
            if self._on_rows and table.read_directly:
                self._fail(error)

    def _examine(self, table: Table, gradient: Tensor) -> None:
        self.collect(wait=False)
        if gradient.is_sparse and not table.read_directly:  # Only lookups give these.
            return self._close([table])
        if gradient.is_sparse:
            rows = torch.zeros(len(gradient), dtype=torch.bool, device=gradient.device)
            rows.index_fill_(0, gradient._indices()[0], True)
        else:
            rows = gradient.any(dim=1)
        if self._left.get(table):
            self._left[table] -= 1
            kept = (own for source, own in self.ids.items() if table in source.tables)
            ids = [some.to(rows.device, torch.int64) for own in kept for some in own]
            transfer = Transfer()
            self._coming.append((table, rows, transfer.start(_verdict(rows, ids)), transfer))
            self.collect(wait=False)
        elif self._on_rows:
            self._on_rows(table, rows)

    def collect(self, wait: bool) -> None:
        """Take the verdicts that have arrived."""
        while self._coming and (wait or self._coming[0][-1].is_done()):
            table, rows, verdict, transfer = self._coming.pop(0)
            transfer.wait()
            unexplained, ungraded = verdict.tolist()
            table.ungraded_row = None if ungraded < 0 else ungraded
            table.read_directly = bool(unexplained) or table in self._sure
            if table.read_directly and self._on_rows:
                self._on_rows(table, rows)
            if not (unexplained and self._left.get(table)):
                self._close([table])

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()


def _verdict(rows: Tensor, ids: list[Tensor]) -> Tensor:
    """Whether any of the `rows` with a gradient is not among the ids; and a row with none, or -1.

    That row is the ids' median, as any row that takes over half of them is.
    """
    if not sum(map(len, ids)):
        return torch.stack([some := rows.any().long(), some * 0 - 1])
    looked_up = torch.cat(ids).clamp_(0, len(rows) - 1)
    middle = looked_up.median().view(1)
    ungraded = middle.masked_fill(rows[middle] | ~rows.any(), -1)
    return torch.cat([rows.index_fill(0, looked_up, False).any().long().view(1), ungraded])


def _place(values: Any) -> int:
    """Equal for tensors that are tied, by identity or by memory."""
    return (type(values) in (Tensor, nn.Parameter) and values.data_ptr()) or id(values)
