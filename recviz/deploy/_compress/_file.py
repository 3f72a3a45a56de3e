"""A compressed model's file.

This is format version 1.

A safetensors file; nothing is unpickled. The metadata `sha256` is as for a pruned model. The
metadata `recviz.compressed` is JSON, with `version`, `state` and `tables`.

`state` maps the name of each other parameter and buffer to its first name, and the tensor is
`state/<first name>`. `tables` gives each compressed table's `modules`, `rows`, `padding_row`,
`tier_bits` and `first_width`. Its tensors are `table/<name>/` and:

- `tiers`: An int64 for each block of 64 ÷ `tier_bits` rows, with each row's tier, the first row's
  lowest.
- `starts`: Each block's first byte in `codes`.
- `extra_bytes`: For each value of a byte of `tiers`, how many bytes its rows take beyond
  `first_width` each.
- `codes`: All rows' bytes in order, and one to spare for each row of `basis`.
- `byte_at`, `masks`, `steps`: By tier and component: which of a row's bytes, which bits of that,
  and their multiplier.
- `basis`, `means`: The components, and a vector for each tier.
- `padding`: The padding row, or no row. Its dtype is the table's.

With `tier_bits` 0 there is one tier, and the first three are absent. A row that begins at `start`
is `means[tier] + ((codes[start + byte_at[tier]] & masks[tier]) * steps[tier]) @ basis`.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, nn

from recviz._storage import Place, place
from recviz.deploy._compress._modules import CompressedTable, PackedRows
from recviz.deploy._compress._twin import served, unfused
from recviz.deploy._layout import check_fit, divide, saved_copy
from recviz.deploy._tensor_file import ModelFormat
from recviz.model import walk

FORMAT = ModelFormat("compressed", 1, "Compressed.save")


def save(model: nn.Module, path: Place) -> None:
    layout = divide(model, lambda module: isinstance(module, CompressedTable))
    layout.warn_of_extra_state()
    # What has several names is stored under the first.
    first: dict[int, str] = {}
    tensors: dict[str, Tensor] = {}
    tables: dict[str, Any] = {}
    names = {}
    for where in layout.collections:
        packed: Any = where.module.packed
        name = first.setdefault(id(packed), where.name)
        tables.setdefault(name, {**packed.facts, "modules": []})["modules"].append(where.name)
        tensors |= {f"table/{name}/{key}": value.cpu() for key, value in packed.named_buffers()}
    for name, tensor in (layout.dense | layout.transient).items():
        names[name] = first.setdefault(id(tensor), name)
        if names[name] == name:
            tensors[f"state/{name}"] = saved_copy(name, tensor)
    FORMAT.write(path, {"tables": tables, "state": names}, tensors)


def _kind(shape: Any, padding: Any = None) -> str:
    return f"{tuple(shape)}" + ("" if padding is None else f" with padding row {padding}")


def load_compressed(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """The model that `Compressed.save` wrote, on the CPU and in eval mode.

    Raises ValueError if the file is damaged, foreign, newer or of another model.

    Args:
        model: The float model as it was built for training. It is not changed, and needs no
            weights, so build it on the meta device.
        path: A path or a URL.
    """
    model, file = unfused(model), place(path)
    header, tensors = FORMAT.read(file)
    # Those are views of the file, which may be written over while the model serves.
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    packed: dict[str, PackedRows] = {}
    for name, facts in header["tables"].items():
        prefix, names = f"table/{name}/", facts.pop("modules")
        own = {key.rpartition("/")[2]: t for key, t in tensors.items() if key.startswith(prefix)}
        packed |= dict.fromkeys(names, PackedRows(facts, own))
    plain = (nn.Embedding, nn.EmbeddingBag)
    modules = {
        p.name: p.module for p in walk(model) if p.name in packed and isinstance(p.module, plain)
    }
    layout = divide(model, set(modules.values()).__contains__)
    layout.check_can_be_filled()
    state = {name: tensors[f"state/{first}"] for name, first in header["state"].items()}
    # A buffer outside the state_dict is often a cache, which need not match.
    others = layout.dense | {n: t for n, t in layout.transient.items() if n in state or t.is_meta}
    found = {name: _kind((p.rows, p.means.shape[1]), p.padding_row) for name, p in packed.items()}
    wanted = {
        name: _kind(
            module.weight.shape,
            packed[name].padding_row if module.padding_idx is None else module.padding_idx,
        )
        for name, module in modules.items()
    }
    found |= {name: _kind(t.shape) for name, t in state.items() if name not in layout.transient}
    wanted |= {name: _kind(t.shape) for name, t in layout.dense.items()}
    wanted |= {name: "" for name in others if name not in state}
    check_fit(file, found, wanted, "Build the model as the compressed one was built.")
    loaded: dict[int, Tensor] = {}
    for name, blank in others.items():
        is_parameter = isinstance(blank, nn.Parameter)
        value = nn.Parameter(state[name], requires_grad=False) if is_parameter else state[name]
        loaded.setdefault(id(state[name]), value)
    instead = {blank: loaded[id(state[name])] for name, blank in others.items()}
    with torch.device("cpu"):
        return served(model, {module: packed[name] for name, module in modules.items()}, instead)
