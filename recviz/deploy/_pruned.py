"""Moves a trained model's kept rows and dense layers to a shrunk one, through a file.

This is format version 1.

A safetensors file; nothing is unpickled. `<key>` is a `state_dict` key of the float model, without
wrappers' prefixes.

- **Tensor `state/<key>`**: A parameter or buffer. Of a pruned table, the kept rows in order.
- **Tensor `kept/<key>`**: For a pruned table, each kept row's original number: int64, rising.
- **Tensor `transient/<key>`**: A non-persistent buffer. Loaded where name and shape match; required
  only if the model had it on the meta device.
- **Metadata `recviz.pruned`**: JSON: `{"version": 1, "rows": {"<key>": rows before pruning}}`.
- **Metadata `sha256`**: The SHA-256 of that JSON text, then of each tensor's bytes in order of
  name.
"""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recviz import _storage
from recviz._storage import Place
from recviz.deploy._layout import ModelLayout, check_fit, divide, saved_copy
from recviz.deploy._masked import held_range, kept_rows, live_parts
from recviz.deploy._ranks import Corner, Ranks
from recviz.deploy._shrink import holds_tables, is_sharded, slots_of
from recviz.deploy._tensor_file import ModelFormat
from recviz.model import Table, bookkeeping, discover, world

if TYPE_CHECKING:
    from recviz.analysis._prune import PrunePlan

FORMAT = ModelFormat("pruned", 1, "save_pruned")


class PrunedFile(NamedTuple):
    # By `state_dict` key. A table has only its kept rows here.
    state: dict[str, Tensor]
    # Buffers that `state_dict` leaves out.
    transient: dict[str, Tensor]
    # By the same key, for each pruned table: its kept rows, and how many it had.
    kept: dict[str, Tensor]
    rows: dict[str, int]


def write(path: Place, contents: PrunedFile) -> None:
    """The file appears whole or not at all. The tensors must be contiguous and unshared."""
    tensors = {
        f"{part}/{name}": tensor
        for part in ("state", "transient", "kept")
        for name, tensor in getattr(contents, part).items()
    }
    FORMAT.write(path, {"rows": contents.rows}, tensors)


def read(path: Place) -> PrunedFile:
    header, tensors = FORMAT.read(path)
    with FORMAT.refusing(path):
        contents = PrunedFile({}, {}, {}, header["rows"])
        parts = {"state": contents.state, "transient": contents.transient, "kept": contents.kept}
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            parts[part][name] = tensor
        for name, rows in contents.rows.items():
            kept = contents.kept[name]
            sized = (kept.dtype, kept.shape) == (torch.int64, contents.state[name].shape[:1])
            if not (sized and kept[0] >= 0 and kept[-1] < rows and (kept.diff() > 0).all()):
                raise ValueError(f"{path} has no valid list of rows for {name!r}. {FORMAT.mend}")
    return contents


# Every served dtype keeps values, or their scale and bias, in fp16.
_LARGEST = torch.finfo(torch.float16).max


def _pieces(key: str, table: Table, rows: Tensor) -> dict[Corner, Tensor]:
    """This rank's part of those global rows' values."""
    start, local = held_range(table, rows)
    parts = live_parts(table)
    if not all(part.is_floating_point() for part in parts):
        raise ValueError(f"{table.name!r} is quantized already. Pass the float model.")
    return {
        Corner(key, start, column): part.index_select(0, local.to(part.device)).cpu()
        for (column, _), part in zip(table.columns, parts, strict=True)
        if len(local)
    }


@torch.no_grad()
def save_pruned(model: nn.Module, plan: PrunePlan, path: str | os.PathLike[str]) -> None:
    """Write the rows that `plan` keeps, which rows they are, and every other parameter and buffer.

    Rows are saved unquantized, so one file serves every `dtype` of `shrink`. The file is replaced
    atomically. For a model sharded over several ranks, call this on all of them: rank 0 writes.

    It takes the trained float model, and a path or a URL. What a module keeps through
    `get_extra_state` is not saved, and it warns of that. Rank 0 gathers the kept rows in host
    memory, a few megabytes at a time, and an error on one rank is raised on all.
    """
    layout = divide(model, holds_tables)
    together = world()[1] > 1 and any(is_sharded(each.module) for each in layout.collections)
    ranks, contents = (
        Ranks(dist.group.WORLD if together else None),
        PrunedFile({}, {}, {}, {}),
    )
    wanted: dict[str, tuple[Table, Tensor]] = {}
    ranks.each(lambda: wanted.update(_all_but_rows(model, layout, plan, contents)))
    for key, (table, rows) in wanted.items():
        pieces = partial(_pieces, key, table, rows)
        contents.state.update(ranks.collect(pieces, {key: (len(rows), table.dim)}))
    ranks.first(lambda: write(_storage.place(path), contents))


def _all_but_rows(
    model: nn.Module, layout: ModelLayout, plan: PrunePlan, contents: PrunedFile
) -> dict[str, tuple[Table, Tensor]]:
    """Fills `contents`, and returns the rows that are still to be read for it, by key."""
    tables = discover(model).tables
    kept = kept_rows(plan, tables)
    layout.warn_of_extra_state()
    contents.state.update({name: saved_copy(name, tensor) for name, tensor in layout.dense.items()})
    contents.transient.update(
        {name: saved_copy(name, buffers) for name, buffers in layout.transient.items()}
    )
    by_key = {f"{name}.weight": t for t in tables for name in (t.name, *t.aliases)}
    prefixes = tuple(place.below("") for place in layout.collections)
    for key, table in by_key.items():
        if table in kept and not key.startswith(prefixes):
            raise ValueError(
                f"{table.name!r} is not in a collection that `shrink` can make smaller. Use "
                "`recviz.deploy.compress`, which takes plain tables too."
                + " Or give `prune_plan` a `keep` dict without it."
                * bool(prefixes)
            )
    wanted = {}
    for key, table in by_key.items():
        if key.startswith(prefixes):
            wanted[key] = table, kept[table] if table in kept else torch.arange(table.rows)
            if table in kept:
                contents.kept[key], contents.rows[key] = kept[table], table.rows
    return wanted


def _shape(shape: tuple[int, ...], rows: int | None) -> str:
    return f"{tuple(shape)}" + ("" if rows is None else f" pruned from {rows:,} rows")


def load_pruned(served: nn.Module, path: str | os.PathLike[str]) -> None:
    """Fill a model from `shrink` with a file from `save_pruned`: rows, remapping and dense layers.

    Raises ValueError, with `served` as it was, if the file is damaged, foreign, newer or made for
    other shapes. It may be called again with another file, though not while `served` is running.

    Rows with NaN, or with values beyond fp16's range, are refused too.
    """
    file = _storage.place(path)
    layout = divide(served, slots_of) if isinstance(served, nn.Module) else None
    if layout is None or not layout.collections:
        raise TypeError(
            "`load_pruned` fills a model from `shrink`, and this is not one. Call that first."
        )
    slots = {
        place.below("embedding_bags", name, "weight"): slot
        for place in layout.collections
        for name, slot in slots_of(place.module).items()
    }
    state, transient, kept, rows = read(file)
    wanted = {name: _shape(tensor.shape, None) for name, tensor in layout.dense.items()}
    for name, slot in slots.items():
        wanted[name] = _shape(slot.shape, None if slot.remapping is None else slot.rows)
    found = {name: _shape(tensor.shape, rows.get(name)) for name, tensor in state.items()}
    targets = dict(layout.dense)
    for name, tensor in layout.transient.items():
        # Such a buffer is often a cache, which need not match unless the model has no values.
        fits = name in transient and transient[name].shape == tensor.shape
        if fits or getattr(tensor, "_recviz_blank", False):
            targets[name], wanted[name] = tensor, _shape(tensor.shape, None)
            if name in transient:
                state[name], found[name] = transient[name], _shape(transient[name].shape, None)
    mend = "Shrink the model that it was saved from, with that plan's `num_rows_post_pruning`."
    check_fit(file, found, wanted, mend)
    stored = {}
    for name, slot in slots.items():
        if not state[name].abs().max().item() <= _LARGEST:
            raise ValueError(
                f"{name!r} in {path} has NaN or values beyond ±{_LARGEST:,.0f}, which cannot be "
                "quantized. Repair those rows and save again. Nothing was loaded."
            )
        stored[name] = slot.quantize(state[name])
    with bookkeeping():
        for name, tensor in targets.items():
            tensor.copy_(state[name])
        for name, slot in slots.items():
            slot.fill(stored[name], kept.get(name))
