"""Checks a batch that the user records by hand, and splits it by table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recviz._errors import UnknownName
from recviz._names import listing
from recviz.model import Table, is_ids


class TableShare(NamedTuple):
    table: Table
    # Local rows, without those that other ranks hold.
    ids: Tensor
    values: Tensor | None
    raw_ids: Tensor | None


def _targets(keys: Sequence[str], feeds: Mapping[str, Sequence[Table]]) -> list[Sequence[Table]]:
    """A key that is listed once for each table that it feeds names those tables in turn."""
    targets = []
    for position, key in enumerate(keys):
        if key not in feeds:
            raise UnknownName(f"No table is fed by {key!r}. The features are {listing(feeds)}.")
        turn, tables = keys[:position].count(key), feeds[key]
        targets.append(tables[turn : turn + 1] if keys.count(key) == len(tables) else tables)
    return targets


def _split_values(embeddings: Any, ids: Sequence[Tensor], tables: Sequence[Table]) -> list[Tensor]:
    if not isinstance(embeddings, Tensor):
        raise TypeError(f"`embeddings` must be a tensor, not a {type(embeddings).__name__}.")
    count, dims = sum(map(len, ids)), sorted({table.dim for table in tables})
    sizes = [len(some) * table.dim for some, table in zip(ids, tables, strict=True)]
    shapes = [*([(count, dims[0])] if len(dims) == 1 else []), (sum(sizes),)]
    if embeddings.shape not in shapes and (count or embeddings.numel()):
        raise ValueError(
            f"The ids have shape {(count,)} and the embeddings {tuple(embeddings.shape)}, which do "
            f"not match. Give one unpooled row per id: shape {' or '.join(map(str, shapes))}."
        )
    pieces = zip(embeddings.detach().flatten().split(sizes), tables, strict=True)
    return [
        torch.cat(
            [flat.view(-1, t.dim)[:, start:stop] for start, stop in t.columns or [(0, 0)]], dim=1
        )
        for flat, t in pieces
    ]


def split(
    kjt: Any, feeds: Mapping[str, Sequence[Table]], raw_ids: Any, *embeddings: Any
) -> list[TableShare]:
    """Raises before anything is recorded. `kjt` has global ids; `embeddings` is optional."""
    if not hasattr(kjt, "length_per_key") or not (is_ids(kjt.values()) or not kjt.values().numel()):
        raise TypeError(
            f"Expected a KeyedJaggedTensor of integer ids, not this {type(kjt).__name__}."
        )
    keys = list(kjt.keys())
    ids = kjt.values().long().split(kjt.length_per_key()) if keys else ()
    targets = _targets(keys, feeds)
    if raw_ids is not None and not (is_ids(raw_ids) and raw_ids.numel() == sum(map(len, ids))):
        raise ValueError("`raw_ids` must be a tensor with one integer for each id of the batch.")
    raws = [None] * len(keys) if raw_ids is None else raw_ids.flatten().split(list(map(len, ids)))
    values: Sequence[Tensor | None] = [None] * len(keys)
    if embeddings:
        for key, tables in zip(keys, targets, strict=True):
            if len(tables) > 1:
                raise ValueError(
                    f"{key!r} feeds {listing(t.name for t in tables)}, and one embedding per id "
                    "cannot be all of theirs. List the key once for each table, in that order, "
                    "or call record_ids, which reads the rows itself."
                )
        values = _split_values(embeddings[0], ids, [tables[0] for tables in targets])
    shares = []
    for key, some, tables, given, raw in zip(keys, ids, targets, values, raws, strict=True):
        for table in tables:
            outside = some[(some < 0) | (some >= table.rows)]
            if len(outside):
                raise ValueError(
                    f"{key!r} has the id {int(outside[0])}, but the rows of {table.name!r} are 0 "
                    f"to {table.rows - 1}. Nothing was recorded."
                )
            local = some - table.first_row
            is_held = (local >= 0) & (local < table.held)
            chosen = (
                None if each is None else each[is_held.to(each.device)] for each in (given, raw)
            )
            shares.append(TableShare(table, local[is_held], *chosen))
    return shares
