"""A row's nearest neighbours, from the live weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from recviz.capture._table_starts import BLOCK
from recviz.count._summary import least
from recviz.model import Table, Unreadable
from recviz.model._transfer import Transfer

Cosines = tuple[np.ndarray, np.ndarray, Transfer]


def cosines(table: Table, touched: np.ndarray, row: int) -> Iterator[Cosines]:
    """Blocks of the other `touched` rows, and their cosines with `row` on their way to the host."""

    def read(rows: np.ndarray) -> tuple[Tensor, Tensor]:
        try:
            values = table.decode(table.read(torch.from_numpy(rows)))
        except Unreadable as error:
            raise ValueError(f"The rows of {table.name!r} cannot be compared: {error}.") from None
        return values, torch.linalg.vector_norm(values, dim=1).clamp_min(1e-12)

    rows = table.held if table.stored_rows is None else len(table.stored_rows)
    if rows < table.rows or sum(stop - start for start, stop in table.columns) < table.dim:
        raise ValueError(
            f"This rank holds only part of {table.name!r}, so its rows cannot be compared."
        )
    target, block = torch.div(*read(np.array([row]))), max(1, BLOCK // table.dim)
    for at in range(0, len(touched), block):
        some, transfer = touched[at : at + block], Transfer()
        values, norms = read(some := some[some != row])
        yield some, transfer.start((values * target).sum(dim=1) / norms), transfer


def nearest(blocks: Iterable[Cosines], k: int) -> tuple[np.ndarray, np.ndarray]:
    """The `k` rows of highest cosine, and those."""
    rows, best = np.zeros(0, np.int64), np.zeros(0, np.float32)
    for some, values, transfer in blocks:
        transfer.wait()
        rows, best = np.append(rows, some), np.append(best, values)
        kept = least(-np.nan_to_num(best, nan=-2.0), k)
        rows, best = rows[kept], best[kept]
    return rows, best
