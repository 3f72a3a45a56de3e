"""One table's changed rows: who is owed which, and which may be about to change."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from recviz.deltas._modes import TrackingMode, reader
from recviz.deltas._windows import (
    DeltaRows,
    IdWindow,
    ValueWindow,
    distinct,
    merge,
    redirected,
    select,
)
from recviz.model import Table, Unreadable, where, world
from recviz.model._tensors import at_least_float32


class Ledger:
    """Lookups fill one shared window. A read `seal`s it into what each account is owed."""

    def __init__(self, table: Table, mode: TrackingMode, accounts: Iterable[str | None]) -> None:
        self.table = table
        self.owed: dict[str | None, DeltaRows | None] = dict.fromkeys(accounts)
        self.stores_values = mode is not TrackingMode.ID_ONLY
        self._mode = mode
        self._read = reader(table, mode)
        self._last = mode is TrackingMode.MOMENTUM_LAST
        self._window = (
            IdWindow(table.held, table.redirects)
            if self._read is None
            else ValueWindow(table, mode, self._read)
        )
        # Rows whose update was still to come at the last seal, and their weights then.
        self._watched: tuple[DeltaRows, Tensor | None] | None = None
        self._version: int | None = None
        # Other ranks' batches change a replica too. Comparing all of it finds those rows without a
        # collective.
        self._is_replica = world()[1] > 1 and (table.replicated or self._is_dense())
        self._watch([])
        if world()[1] > 1 and hasattr(table.parameter(), "to_local"):
            raise ValueError(
                f"{table.name!r} is a DTensor, so the rows that other ranks change cannot be seen. "
                "Shard it with TorchRec, or list it in `fqns_to_skip`."
            )

    def add(self, ids: Tensor, values: Tensor | None = None) -> None:
        """Note a lookup of local `ids`, of which some may be out of range."""
        self._window.add(ids, values)

    def expect_update(self) -> None:
        """A gradient is coming. It waits for the optimizer while the parameter is unchanged."""
        parameter = self.table.parameter()
        if parameter is not None and not parameter.is_inference():
            self._version = parameter._version

    def seal(self, marked: Sequence[Tensor], unfinished: Sequence[Tensor]) -> None:
        """`marked` are further sets of rows. `unfinished` lookups may not have been applied yet."""
        fresh = self._window.take()
        for ids in marked:
            fresh = merge(DeltaRows(ids, None), fresh)
        fresh = self._merge(self._watched_that_changed(), fresh)
        self.owed = {account: self._merge(rows, fresh) for account, rows in self.owed.items()}
        if self.table.redirects:
            unfinished = [redirected(ids, self.table.held) for ids in unfinished]
        self._watch([*unfinished, *self._awaiting_optimizer()])

    def _watch(self, pending: list[Tensor]) -> None:
        self._watched = None
        if self._is_replica:
            ids = torch.arange(self.table.held, device="cpu")
        elif pending:
            ids = distinct(pending, self.table.held)
        else:
            return
        weights = self._weights(ids)
        stored = weights if self._mode is TrackingMode.EMBEDDING else self._stored(ids)
        self._watched = (DeltaRows(ids, stored), weights)

    def _merge(self, older: DeltaRows | None, newer: DeltaRows | None) -> DeltaRows | None:
        return merge(newer, older) if self._last else merge(older, newer)

    def _stored(self, ids: Tensor) -> Tensor | None:
        return None if self._read is None else self._read(ids)

    def _weights(self, ids: Tensor) -> Tensor | None:
        """On the host, as a GPU may have no room for a second copy of a replica."""
        try:
            return torch.cat([self.table.read(some).cpu() for some in ids.split(1 << 16)])
        except Unreadable:
            return None

    def _is_dense(self) -> bool:
        """Whether the table can be read, and learns through an ordinary gradient."""
        parameter = self.table.parameter()
        if parameter is None or not parameter.requires_grad or parameter.is_meta:
            return False
        return self._weights(torch.zeros(0, dtype=torch.int64, device="cpu")) is not None

    def _awaiting_optimizer(self) -> list[Tensor]:
        parameter = self.table.parameter()
        if parameter is None or parameter.grad is None or not self._is_dense():
            return []
        # Stepping in place moves the version on. So does `max_norm`, which proves nothing.
        waiting = parameter._version == self._version or self.table.rewrites
        return [self.table.gradient_rows(parameter.grad)] if waiting else []

    def _watched_that_changed(self) -> DeltaRows | None:
        if self._watched is None:
            return None
        rows, before = self._watched
        now = self._weights(rows.ids)
        if before is None or now is None or now.dtype != before.dtype:
            return rows
        # As bytes, so that a NaN that stays is no change.
        changed = (now.view(torch.uint8) != before.view(torch.uint8)).any(dim=1)
        if self._mode is not TrackingMode.EMBEDDING and self._read and rows.states is not None:
            changed |= self._read(rows.ids).ne(rows.states).cpu()
        ids, states = select(rows, where(changed).to(rows.ids.device))
        device = self.table.read(ids[:0]).device
        return DeltaRows(ids.to(device), None if states is None else states.to(device))

    def rows(self, account: str | None) -> DeltaRows:
        """What the account is owed, with the stored states."""
        rows = self.owed[account]
        if rows is not None:
            return rows
        nothing = torch.zeros(0, dtype=torch.int64, device="cpu")
        return DeltaRows(nothing, self._stored(nothing))

    def distances(self, rows: DeltaRows) -> Tensor:
        """How far each row's stored state is from what it would be now."""
        assert self._read is not None and rows.states is not None
        blocks = zip(rows.ids.split(1 << 16), rows.states.split(1 << 16), strict=True)
        gaps = []
        for ids, stored in blocks:
            now = self._read(ids)
            gap = at_least_float32(now) - at_least_float32(stored.to(now.device))
            gaps.append(gap.abs() if gap.dim() == 1 else torch.linalg.vector_norm(gap, dim=1))
        return torch.cat(gaps)

    def report(self, rows: DeltaRows) -> DeltaRows:
        """The rows with the states that a reader gets."""
        if self._mode in (TrackingMode.MOMENTUM_DIFF, TrackingMode.ROWWISE_ADAGRAD):
            assert self._read is not None and rows.states is not None
            now = self._read(rows.ids)
            return DeltaRows(rows.ids, now - rows.states.to(now.device))
        return rows
