"""Builds the inference model from shapes alone."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from recviz._names import resolve
from recviz.deploy._prune._layout import Layout, divide, is_sharded, is_shrinkable
from recviz.deploy._prune._serving import DTYPES, build, slots_of
from recviz.model import Table, discover, unwrap

Value = TypeVar("Value")


def _by_table(given: Mapping[str, Value], tables: Sequence[Table]) -> dict[Table, Value]:
    named = {table.name: table for table in tables}
    aliases = {table.name: table.aliases for table in tables}
    values = {}
    for name, value in given.items():
        table = named[resolve(name, aliases)]
        if table in values:
            raise ValueError(f"{table.name!r} is named twice. Name it once.")
        values[table] = value
    return values


def _check_modules(layout: Layout) -> None:
    for place in layout.others:
        if is_sharded(place.module) or slots_of(place.module):
            raise ValueError(
                "This model is sharded or shrunk already. `shrink` needs only shapes: build the "
                "float model again, on the meta device if it is large, and pass that."
            )
        for name, value in vars(place.module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise ValueError(
                    f"{place.below(name)!r} is on the meta device, and is neither a parameter nor "
                    "a buffer, so no file will fill it. Make it one with `register_buffer`."
                )
    if not layout.collections:
        raise ValueError(
            "This model has no float EmbeddingBagCollection with TorchRec's own `forward`, which "
            "is what `shrink` replaces. `masked` works on other tables too."
        )


def _check_table(table: Table, rows: Any, dtype: Any, quantized: bool) -> None:
    if isinstance(rows, bool) or not isinstance(rows, Integral) or not 0 < int(rows) <= table.rows:
        raise ValueError(
            f"{table.name!r} cannot keep {rows!r} rows. Give an int from 1 to {table.rows:,}."
        )
    if int(rows) < table.rows and not quantized:
        raise ValueError(
            f"{table.name!r} cannot shrink: only tables that belong to EmbeddingBagCollections "
            "alone can, and not those of an EmbeddingCollection, a plain module, a subclass with "
            "its own `forward`, or one tied to another layer. Keep it whole, by giving "
            "`prune_plan` a `keep` dict without it."
        )
    if dtype == "int4" and table.dim % 2:
        raise ValueError(
            f'"int4" packs two values a byte, but {table.name!r} has {table.dim}. Use "int8" there.'
        )


def _on_host(tensor: Tensor) -> Tensor:
    if tensor.is_meta:  # NaN, so that a layer used alone before loading cannot look right.
        blank = torch.nan if tensor.is_floating_point() else 0
        values = torch.full_like(tensor.detach(), blank, device="cpu")
        vars(values)["_recviz_blank"] = True  # Makes `load_pruned` insist on any such buffer.
    else:
        values = tensor.detach().to("cpu", copy=True)
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values


def shrink(
    model: nn.Module,
    num_rows_post_pruning: Mapping[str, int],
    dtype: str | Mapping[str, str] = "int8",
    shard: bool = False,
) -> nn.Module:
    """A copy of `model` for inference on the CPU, with quantized tables of the given sizes.

    Each EmbeddingBagCollection becomes TorchRec's quantized one. The copy takes the original ids,
    and raises until `load_pruned` has filled it. `model` is not changed.

    Args:
        model: An unsharded float model. Its weights are not needed, so it may be on `meta`.
        num_rows_post_pruning: Rows to keep, by table. A table left out keeps them all.
        dtype: "int8", "int4" or "fp16"; or those by table, with "int8" for a table left out.
        shard: Whether to use TorchRec's table-wise sharded collection, with one local rank.
    """
    if not isinstance(num_rows_post_pruning, Mapping):
        raise TypeError("`shrink` takes rows by table, such as `plan.num_rows_post_pruning`.")
    if not isinstance(shard, bool):
        raise TypeError(f"shard={shard!r} must be True, for table-wise, or False.")
    for kind in dtype.values() if isinstance(dtype, Mapping) else [dtype]:
        if kind not in DTYPES:
            raise ValueError(f'dtype {kind!r} is not one of "int8", "int4" and "fp16".')
    tables = discover(model).tables
    layout = divide(model, is_shrinkable)
    _check_modules(layout)

    others = {id(tensor): tensor for tensor in (layout.dense | layout.transient).values()}
    by_name = {name: table for table in tables for name in (table.name, *table.aliases)}
    members: dict[Any, dict[str, Table]] = {}
    for place in layout.collections:
        collection: Any = place.module
        names = [config.name for config in collection.embedding_bag_configs()]
        if collection not in members:
            members[collection] = {n: by_name[place.below("embedding_bags", n)] for n in names}
    inside = [table for own in members.values() for table in own.values()]
    sizes = {table: table.rows for table in tables} | _by_table(num_rows_post_pruning, tables)
    if isinstance(dtype, Mapping):
        kinds = dict.fromkeys(inside, "int8") | _by_table(dtype, inside)
    else:
        kinds = dict.fromkeys(inside, dtype)
    for table in tables:
        quantized = table in kinds and id(table.parameter()) not in others
        _check_table(table, sizes[table], kinds.get(table), quantized)

    # The caller may still be inside `torch.device("meta")`, or in inference mode.
    with torch.device("cpu"), torch.inference_mode(False):
        # What `deepcopy` finds in its memo it takes as copied, so no float table is duplicated.
        memo: dict[int, Any] = {key: _on_host(tensor) for key, tensor in others.items()}
        for collection, own in members.items():
            shapes = {name: (t.name, int(sizes[t]), kinds[t]) for name, t in own.items()}
            memo[id(collection)] = build(collection, shapes, shard)
        return copy.deepcopy(unwrap(model), memo).eval()
