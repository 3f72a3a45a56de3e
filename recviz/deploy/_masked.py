"""Tries a plan on the model as it is. Needs no TorchRec."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from recviz._names import resolve
from recviz.model import Table, Unreadable, discover, trial, writable_parts, writing

if TYPE_CHECKING:
    from recviz.analysis._prune import PrunePlan


def kept_rows(plan: PrunePlan, tables: Sequence[Table]) -> dict[Table, Tensor]:
    """The sorted global rows that stay, for each of the `tables` that loses some."""
    from recviz.analysis._prune import PrunePlan

    if not isinstance(plan, PrunePlan):
        raise TypeError(f"A plan comes from `run.prune_plan`; this is a {type(plan).__name__}.")
    named = {table.name: table for table in tables}
    aliases = {table.name: table.aliases for table in tables}
    kept = {}
    for name, rows, size in plan.tables().select("table", "rows", "kept").rows():
        table = named[resolve(name, aliases)]
        if table.rows != rows:
            raise ValueError(
                f"The plan is for {rows:,} rows of {name!r}, but this model has {table.rows:,}. "
                "Make the plan from a Run of this model."
            )
        if size < rows:
            kept[table] = torch.tensor(plan.kept(name).to_numpy())
    return kept


def live_parts(table: Table) -> list[Tensor]:
    try:
        return writable_parts(table)
    except Unreadable as error:
        raise ValueError(f"{table.name!r} cannot be pruned: {error}.") from None


def held_range(table: Table, rows: Tensor) -> tuple[int, Tensor]:
    """Of sorted global `rows`, those held here: the position of the first, and their local rows."""
    ends = torch.tensor([table.first_row, table.first_row + table.held])
    start, stop = torch.searchsorted(rows, ends).tolist()
    return start, rows[start:stop] - table.first_row


@contextmanager
def masked(model: nn.Module, plan: PrunePlan) -> Iterator[None]:
    """Inside the block, the rows that `plan` prunes are zero, as a served model reads them.

    However the block ends, the pruned tables get back the very bits they had before it; until
    then a copy of them is kept in host memory. Trackers and publishers see nothing of the block,
    so do not train in it. On a sharded model, enter it on every rank.

    A zero row still counts in a mean's divisor. It works on any table that recviz can read: plain,
    fused, quantized or sharded. Optimizer state is not restored.
    """
    tables = discover(model).tables
    kept = kept_rows(plan, tables)
    parts = {table: live_parts(table) for table in kept}
    with trial(model, [table for table in tables if table in kept or table.rewrites]):
        with writing():
            for table, rows in kept.items():
                pruned = torch.ones(table.held, 1, dtype=torch.bool)
                pruned[held_range(table, rows)[1]] = False
                for part in parts[table]:
                    part.masked_fill_(pruned.to(part.device), 0)
        yield
