"""A row's nearest neighbours, from the live weights."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn.functional import normalize

from recviz.model import Table, Unreadable

_BLOCK = 1 << 16


def nearest(table: Table, touched: np.ndarray, row: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The `k` other of the sorted `touched` rows that are closest to `row`, and their cosines."""
    rows = table.held if table.stored_rows is None else len(table.stored_rows)
    if rows < table.rows or sum(stop - start for start, stop in table.columns) < table.dim:
        raise ValueError(
            f"This rank holds only part of {table.name!r}, so its rows cannot be compared."
        )
    try:
        target = normalize(table.decode(table.read(torch.tensor([row], device="cpu"))))[0]
    except Unreadable as error:
        raise ValueError(f"The rows of {table.name!r} cannot be compared: {error}.") from None
    others = torch.from_numpy(touched[touched != row])
    cosines = torch.cat(
        [
            (normalize(table.decode(table.read(some))) * target).sum(dim=1)
            for some in others.split(_BLOCK)
        ]
    )
    best = cosines.nan_to_num(nan=-2.0).argsort(descending=True, stable=True)[:k]
    return others[best.cpu()].numpy(), cosines[best].cpu().numpy()
