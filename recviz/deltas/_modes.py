"""What each tracking mode stores for a row, and which tables can serve it."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import partial

import torch
from torch import Tensor

from recviz.model import Table, Unreadable
from recviz.model._tensors import beside

_ROW_WISE = ("exact_row_wise_adagrad", "row_wise_adagrad")
_STATELESS = (None, "sgd", "exact_sgd", "none")


class TrackingMode(Enum):
    """What a `ModelDeltaTracker` reports beside each row's id.

    Each mode's `states` are:

    - `ID_ONLY`: None.
    - `EMBEDDING`: `[rows, dim]`: each row before its first lookup since the last read. Needs:
      Readable weights.
    - `MOMENTUM_LAST`: `[rows]`: the L2 norm of the row's first optimizer state at its last lookup,
      before that update. Needs: A fused optimizer with state.
    - `MOMENTUM_DIFF`: `[rows]`: how much the sum of squared gradients grew, as a mean over the
      columns. Needs: Fused Adagrad or row-wise Adagrad.
    - `ROWWISE_ADAGRAD`: As `MOMENTUM_DIFF`. Needs: Fused row-wise Adagrad.

    A mode that a table cannot serve is refused at construction.
    """

    ID_ONLY = "id_only"
    """Nothing."""
    EMBEDDING = "embedding"
    """The row's value before its first lookup since the last read: [rows, dim]."""
    MOMENTUM_LAST = "momentum_last"
    """The L2 norm of the row's first optimizer state at its last lookup: [rows]."""
    MOMENTUM_DIFF = "momentum_diff"
    """The growth of Adagrad's sum of squared gradients, as a mean over columns: [rows]."""
    ROWWISE_ADAGRAD = "rowwise_adagrad"
    """`MOMENTUM_DIFF`, for row-wise Adagrad only."""


def as_mode(mode: object) -> TrackingMode:
    """Accepts TorchRec's members too, which have the same values."""
    try:
        return TrackingMode(mode.value if isinstance(mode, Enum) else str(mode).lower())
    except ValueError:
        names = ", ".join(TrackingMode.__members__)
        raise ValueError(f"mode={mode!r} is not a TrackingMode. Choose from {names}.") from None


def _momenta(table: Table, rows: Tensor) -> list[Tensor]:
    """[rows, columns or 1] for each column shard."""
    states = (state.index_select(0, beside(state, rows)).float() for state in table.momenta())
    return [state[:, None] if state.dim() == 1 else state for state in states]


def _momentum_norm(table: Table, rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(torch.cat(_momenta(table, rows), dim=1), dim=1)


def _square_sum(table: Table, rows: Tensor) -> Tensor:
    widths = [stop - start for start, stop in table.columns]
    means = zip(_momenta(table, rows), widths, strict=True)
    return torch.stack([state.mean(dim=1) * (w / sum(widths)) for state, w in means]).sum(dim=0)


def _embedding(table: Table, rows: Tensor) -> Tensor:
    stored = table.read(rows)
    return stored if stored.is_floating_point() else table.decode(stored)


def _obstacle(table: Table, mode: TrackingMode) -> str | None:
    try:
        table.parts()
    except Unreadable as error:
        return str(error)
    optimizer = table.optimizer()
    has = f"its optimizer is {optimizer}" if optimizer else "it has no fused optimizer"
    if mode is TrackingMode.MOMENTUM_LAST and optimizer in _STATELESS:
        return f"the mode needs a fused optimizer that keeps state, and {has}"
    if mode is TrackingMode.MOMENTUM_DIFF and optimizer not in (*_ROW_WISE, "exact_adagrad"):
        return f"the mode needs fused Adagrad or row-wise Adagrad, and {has}"
    if mode is TrackingMode.ROWWISE_ADAGRAD and optimizer not in _ROW_WISE:
        return f"the mode needs fused row-wise Adagrad, and {has}"
    return None


def reader(table: Table, mode: TrackingMode) -> Callable[[Tensor], Tensor] | None:
    """The function from local rows to what `mode` stores. Raises if the table cannot serve it."""
    if mode is TrackingMode.ID_ONLY:
        return None
    obstacle = _obstacle(table, mode)
    if obstacle:
        raise ValueError(
            f"{table.name!r} cannot be tracked in {mode.name} mode: {obstacle}. "
            "Choose another mode, or list the table in `fqns_to_skip`."
        )
    special = {TrackingMode.EMBEDDING: _embedding, TrackingMode.MOMENTUM_LAST: _momentum_norm}
    return partial(special.get(mode, _square_sum), table)
