"""`nn.Embedding`, `nn.EmbeddingBag` and their subclasses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recviz.model._adapters._base import (
    Call,
    Found,
    Place,
    Route,
    Source,
    Table,
    Unreadable,
    Unseen,
    Unsupported,
    argument,
    is_ids,
    overrides_forward,
)

_PLAIN = (nn.Embedding, nn.EmbeddingBag)
_PLAIN_NAMES = ("Embedding", "EmbeddingBag")


def _weight(module: nn.Module) -> Tensor | None:
    # Not `module.weight`: a parametrization runs code there, and may update its own state.
    weight = module._parameters.get("weight")
    return module._buffers.get("weight") if weight is None else weight


class ModuleTable(Table):
    """A table that is one module's `weight`."""

    def __init__(self, name: str, module: Any) -> None:
        weight = _weight(module)
        stated = (module.num_embeddings, module.embedding_dim)
        whole = weight is not None and weight.dim() == 2 and weight.numel() > 0
        super().__init__(name, *(weight.shape if weight is not None and whole else stated))
        self.module = module
        self._parameter = weight if isinstance(weight, nn.Parameter) else None
        self.rewrites = module.max_norm is not None

    def parameter(self) -> Tensor | None:
        weight = _weight(self.module)
        # `functional_call` swaps a plain tensor in for one call. The table is still the parameter.
        if weight is None or isinstance(weight, nn.Parameter) or self._parameter is None:
            self._parameter = weight if isinstance(weight, nn.Parameter) else None
            return weight
        return self._parameter

    def was_resized(self) -> bool:
        weight = self.parameter()
        return weight is not None and weight.dim() == 2 and weight.shape[0] not in (0, self.rows)

    def parts(self) -> list[Tensor]:
        weight = self.parameter()
        if weight is None or type(weight.detach()) is not Tensor:
            raise Unreadable("its weight is computed or distributed, not a plain tensor")
        if weight.shape != (self.rows, self.dim):
            raise Unreadable(
                f"its weight has shape {tuple(weight.shape)}, not {(self.rows, self.dim)}; "
                "if the table was resized, attach again"
            )
        return [weight.detach()]


class PlainSource(Source):
    """A module whose arguments are its ids."""

    # Not the feature's name, or compiled code could not be shared between tables.
    _keys = ("ids",)

    def __init__(self, module: Any, table: Table, feature: str) -> None:
        super().__init__(module, {feature: (table,)})
        self.padding = module.padding_idx
        self._feature = feature
        self._pooled = isinstance(module, nn.EmbeddingBag)

    def _route(self, keys: tuple[str, ...]) -> list[Route]:
        return [Route(0, self._feature, tuple(self._feeds[self._feature]))]

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        ids = args[0] if args else kwargs.get("input")
        if not self._pooled:
            return self._call(ids)
        offsets = argument(args, kwargs, 1, "offsets")
        weights = argument(args, kwargs, 2, "per_sample_weights")
        return self._call(ids, offsets, weights, bool(self.module.include_last_offset))

    def _call(
        self, ids: Any, offsets: Any = None, weights: Any = None, has_last: bool = False
    ) -> Call | None:
        """Without offsets, each entry along the first axis is one bag."""
        if not is_ids(ids):
            return None
        training = self.module.training
        if ids.is_nested:
            ids, offsets, has_last = ids.values(), ids.offsets(), True
            weights = None if weights is None else weights.values()
        if offsets is None:
            shape = ids.shape
            flat = ids if len(shape) == 1 else ids.flatten()
            return Call(self._keys, flat, None, (shape[0] if shape else 1,), training, weights)
        if not is_ids(offsets) or offsets.dim() != 1 or ids.dim() != 1:
            return None
        if not has_last:
            offsets = functional.pad(offsets, (0, 1), value=ids.shape[0])
        lengths = offsets[1:] - offsets[:-1]
        return Call(self._keys, ids, lengths, (lengths.shape[0],), training, weights)


class SubclassSource(PlainSource):
    """A subclass with its own `forward`, which may hash or shift ids before it looks them up.

    Its arguments prove nothing, so it is read from the torch functions that `forward` calls.
    """

    def read_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        if function is functional.embedding or function is functional.embedding_bag:
            if not self._is_table(argument(args, kwargs, 1, "weight")):
                return None
            ids = argument(args, kwargs, 0, "input")
            if function is functional.embedding:
                return self._call(ids)
            offsets, weights = (
                argument(args, kwargs, 2, "offsets"),
                argument(args, kwargs, 8, "per_sample_weights"),
            )
            return self._call(
                ids, offsets, weights, bool(argument(args, kwargs, 9, "include_last_offset"))
            )
        if len(args) < 2 or args[0] is not _weight(self.module):
            return None
        if function is Tensor.__getitem__ and is_ids(args[1]):
            return self._call(torch.where(args[1] < 0, args[1] + self.tables[0].rows, args[1]))
        if function in (torch.index_select, Tensor.index_select) and args[1] == 0:
            return self._call(argument(args, kwargs, 2, "index"))
        return None

    def _is_table(self, weight: Tensor) -> bool:
        """The module's weight, or something computed from it: scaled, masked or cast."""
        if isinstance(weight, nn.Parameter):
            return weight is _weight(self.module)
        if weight.shape == (self.tables[0].rows, self.tables[0].dim):
            return True
        if (
            not torch.compiler.is_dynamo_compiling()
            and weight._base is _weight(self.module) is not None
        ):
            raise Unseen("its `forward` looks ids up in a slice of the weight")
        return False


def add_table(name: str, module: nn.Module, found: Found) -> Table:
    """The table of `module`'s weight: a new one, unless that weight is tied to an earlier one."""
    weight = _weight(module)
    keys = [id(module), *(() if weight is None else (id(weight),))]
    if table := next(filter(None, map(found.owners.get, keys)), None):
        table.aliases.append(name)
    else:
        found.tables.append(table := ModuleTable(name, module))
    found.owners.update(dict.fromkeys(keys, table))
    return table


def adapt(place: Place, found: Found) -> bool:
    module = place.module
    if isinstance(module, torch.jit.ScriptModule) and module.original_name in _PLAIN_NAMES:
        raise Unsupported("TorchScript runs no Python hooks. Track the model before it is scripted")
    if isinstance(module, torch.ao.nn.quantized.Embedding):
        raise Unsupported("torch.ao's packed tables cannot be read. Track the float model")
    if not isinstance(module, _PLAIN):
        return False
    table = add_table(place.name, module, found)
    if module not in found.watched:
        own_forward = overrides_forward(module, *_PLAIN) or "forward" in vars(module)
        kind = SubclassSource if own_forward else PlainSource
        found.sources.append(kind(module, table, table.name))
    return True
