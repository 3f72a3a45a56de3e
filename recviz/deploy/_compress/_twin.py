"""Copies of a model in which some modules and tensors are others."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recviz.deploy._compress._modules import PackedRows, stand_in
from recviz.model import KERNEL_PACKAGES, discover, unwrap, walk


def copied(model: nn.Module, instead: Mapping[Any, Any]) -> nn.Module:
    """What `deepcopy` finds in its memo it takes as copied, so no float table is duplicated."""
    with torch.inference_mode(False):
        return copy.deepcopy(model, {id(old): new for old, new in instead.items()})


def served(
    model: nn.Module, packed: Mapping[nn.Module, PackedRows], tensors: Mapping[Tensor, Tensor] = {}
) -> nn.Module:
    instead: dict[Any, Any] = {module: stand_in(module, rows) for module, rows in packed.items()}
    return copied(model, instead | dict(tensors)).eval().requires_grad_(False)


def _unfused(module: Any) -> nn.Module | None:
    """A plain collection on the same weights, if `module` is a fused one that gives the same."""
    if type(module).__name__ != "FusedEmbeddingBagCollection":
        return None
    from torchrec import EmbeddingBagCollection

    configs = [config for group in module._key_to_tables.values() for config in group]
    if configs != module.embedding_bag_configs():  # Its columns are then in another order.
        return None
    plain = EmbeddingBagCollection(configs, module.is_weighted(), torch.device("meta"))
    for name, table in plain.embedding_bags.items():
        table.weight = nn.Parameter(module.embedding_bags[name].weight.detach())
    return plain  # type: ignore[no-any-return]


def unfused(model: nn.Module) -> nn.Module:
    """The model without wrappers, and with a module for each table. It shares the weights."""
    discover(model, functional=True)  # It refuses what is no model, or has no tables.
    model = unwrap(model)
    plain = {p.module: twin for p in walk(model) if (twin := _unfused(p.module)) is not None}
    if plain:
        model = copied(model, plain | {each: each for each in model.parameters()})
    for place in walk(model):
        if type(place.module).__module__.startswith(KERNEL_PACKAGES):
            raise ValueError(
                f"{place.name!r} is a {type(place.module).__name__}, whose tables are inside "
                "kernels. Build the model with plain float collections, load the trained "
                "state_dict into it, and pass that."
            )
    return model
