"""Divides a model into its collections and the rest, with the same names in every form of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from recviz._stack import require_torchrec
from recviz.model import Place, overrides_forward, walk

require_torchrec()

from torchrec.distributed.embedding import ShardedEmbeddingCollection  # noqa: E402
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection  # noqa: E402
from torchrec.modules.embedding_modules import EmbeddingBagCollection  # noqa: E402
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection  # noqa: E402

_SHRINKABLE = (EmbeddingBagCollection, FusedEmbeddingBagCollection)


def is_shrinkable(module: nn.Module) -> bool:
    return isinstance(module, _SHRINKABLE) and not overrides_forward(module, *_SHRINKABLE)


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection))


def holds_tables(module: nn.Module) -> bool:
    """Whether a trained model's module is saved row by row, and not through its parameters."""
    return is_shrinkable(module) or is_sharded(module)


@dataclass
class Layout:
    collections: list[Place] = field(default_factory=list)
    # Every other module, and its tensors by name: those in `state_dict`, and those left out of it.
    others: list[Place] = field(default_factory=list)
    dense: dict[str, Tensor] = field(default_factory=dict)
    transient: dict[str, Tensor] = field(default_factory=dict)


def divide(model: nn.Module, is_collection: Callable[[Any], object]) -> Layout:
    layout = Layout()
    for place in walk(model, lambda place, _: not is_collection(place.module)):
        module = place.module
        if is_collection(module):
            layout.collections.append(place)
            continue
        layout.others.append(place)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                transient = name in module._non_persistent_buffers_set
                (layout.transient if transient else layout.dense)[place.below(name)] = tensor
    return layout
