"""`nn.Embedding`, `nn.EmbeddingBag`, their subclasses, and lookups by torch's functions."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recviz.count._summary import Traits
from recviz.model._adapters._base import (
    Call,
    LooseMatrix,
    ModelTables,
    Route,
    Source,
    Table,
    Unseen,
    Unsupported,
    argument,
    is_ids,
    overrides_forward,
    widened,
)
from recviz.model._remapping import LearnedRemapping
from recviz.model._tensors import Unreadable, beside, take_rows
from recviz.model._walk import Place

_PLAIN = (nn.Embedding, nn.EmbeddingBag)
OTHER_READ = "its `forward` reads a slice of the weight, or reads it other than by a tensor of ids"
_PLAIN_NAMES = ("Embedding", "EmbeddingBag")


# A call's key says how many axes its ids had. It is not the feature's name, or compiled code could
# not be shared between tables.
_KEYS = (("flat",), ("flat",), ("bags",), ("nested",))


def _weight(module: nn.Module, attribute: str = "weight") -> Tensor | None:
    # Not `module.weight`: a parametrization runs code there, and may update its own state.
    weight = module._parameters.get(attribute)
    return module._buffers.get(attribute) if weight is None else weight


def _is_compressed(module: nn.Module) -> bool:
    return hasattr(type(module), "is_compressed_by_recviz")


class ModuleTable(Table):
    """A table that is one module's `weight`, or another of its matrices."""

    def __init__(self, name: str, module: Any, attribute: str = "weight") -> None:
        weight = _weight(module, attribute)
        if weight is not None and weight.dim() == 2 and weight.numel() > 0:
            super().__init__(name, *weight.shape)
        else:
            super().__init__(name, module.num_embeddings, module.embedding_dim)
        self.module, self.attribute = module, attribute
        self._parameter = weight if isinstance(weight, nn.Parameter) else None
        self.trains = not _is_compressed(module)
        self.rewrites = getattr(module, "max_norm", None) is not None
        self.padding_idx: int | None = module.padding_idx if isinstance(module, _PLAIN) else None
        self.in_collection = False
        # Initialising writes to it a few times, and each optimizer step once.
        self.was_loaded = weight is not None and not weight.is_inference() and weight._version > 10

    def traits(self) -> Traits:
        padded = self.padding_idx is not None
        return replace(
            super().traits(),
            takes="batch" if self.in_collection else "tensor",
            on_out_of_range="raises",
            padding_row=self.padding_idx if padded else self.masked_row,
            returns_padding=padded
            and self.masked_row is None
            and isinstance(self.module, nn.Embedding),
        )

    def parameter(self) -> Tensor | None:
        weight = _weight(self.module, self.attribute)
        # `functional_call` swaps a plain tensor in for one call. The table is still the parameter.
        if weight is None or isinstance(weight, nn.Parameter) or self._parameter is None:
            self._parameter = weight if isinstance(weight, nn.Parameter) else None
            return weight
        return self._parameter

    def was_resized(self) -> bool:
        weight = self.parameter()
        return weight is not None and weight.dim() == 2 and weight.shape[0] not in (0, self.rows)

    def storage(self) -> list[Tensor]:
        weight = self.parameter()
        # `detach` would let go of the GIL, which another thread could then keep for 5 ms.
        if weight is None or type(values := weight.data) is not Tensor:
            why = "its weight is computed or distributed, not a plain tensor"
            raise Unreadable(why if self.trains else "it is compressed")
        if weight.shape != (self.rows, self.dim):
            raise Unreadable(
                f"its weight has shape {tuple(weight.shape)}, not {(self.rows, self.dim)}; "
                "if the table was resized, attach again"
            )
        return [values]


class SpreadTable(ModuleTable):
    """A DTensor, as FSDP2 makes. Every rank may look up any row, and stores a block of them."""

    def __init__(self, name: str, module: Any) -> None:
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        super().__init__(name, module)
        weight: Any = _weight(module)
        self._spread, layout = weight, (weight.shape, weight.device_mesh, weight.placements)
        (rows, columns), (first_row, first_column) = compute_local_shape_and_global_offset(*layout)
        self.stored_rows = range(first_row, first_row + rows)
        self.columns = [(first_column, first_column + columns)]

    def read(self, rows: Tensor) -> Tensor:
        # During a call, FSDP2 swaps in the whole weight, which it then frees.
        self._spread = weight if is_spread(weight := _weight(self.module)) else self._spread
        block, span = self._spread._local_tensor.detach(), self.stored_rows
        if not span:
            return block.new_zeros((len(rows), block.shape[1]))
        return take_rows(block, (rows - span.start).clamp(0, len(span) - 1))

    def in_one_piece(self) -> None:
        return None


def is_spread(tensor: Any) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "to_local")


def _own_share(ids: Any) -> Any:
    """Of a DTensor of ids, those that this rank counts: ranks with the same ids leave it to one."""
    place = zip(ids.placements, ids.device_mesh.get_coordinate(), strict=True)
    return None if any(how.is_replicate() and at for how, at in place) else ids.to_local()


class PlainSource(Source):
    """A module whose arguments are its ids."""

    def __init__(self, module: Any, table: Table, feature: str) -> None:
        super().__init__(module, {feature: (table,)})
        self.padding = module.padding_idx if isinstance(module, _PLAIN) else None
        self._feature = feature
        self._pooled = self.may_read_past_offsets = isinstance(module, nn.EmbeddingBag)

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
        if offsets is not None and (is_ids(ids) or is_ids(offsets)):
            ids, offsets = widened(ids), widened(offsets)
        if not is_ids(ids):
            return None
        training = self.module.training
        if ids.is_nested:
            return self._nested(ids, weights)
        if type(ids) is not Tensor and is_spread(ids) and (ids := _own_share(ids)) is None:
            return None
        if offsets is None:
            shape = ids.shape
            flat = ids if len(shape) == 1 else ids.flatten()
            keys = _KEYS[min(len(shape), 3)]
            return Call(keys, flat, None, (shape[0] if shape else 1,), training, weights)
        if not is_ids(offsets) or offsets.dim() != 1 or ids.dim() != 1:
            return None
        if not has_last:
            offsets = functional.pad(offsets, (0, 1), value=ids.shape[0])
        lengths = offsets[1:] - offsets[:-1]
        return Call(_KEYS[2], ids, lengths, (lengths.shape[0],), training, weights)

    def _nested(self, ids: Any, weights: Any) -> Call | None:
        if ids.layout is torch.jagged and ids.lengths() is None and ids._ragged_idx == 1:
            flat, offsets = ids.values().flatten(), ids.offsets() * ids.values().shape[1:].numel()
            weights = None if weights is None else weights.values()
        else:
            bags = [bag.flatten() for bag in ids.unbind()]
            flat, weights = torch.cat(bags), None
            offsets = beside(flat, torch.tensor([0, *accumulate(map(len, bags))], device="cpu"))
        return self._call(flat, offsets, weights, has_last=True)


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
        if len(args) < 2 or not self._is_weight(args[0]):
            return None
        if function is Tensor.__getitem__:
            ids = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            if is_ids(ids):
                return self._call(torch.where(ids < 0, ids + self.tables[0].rows, ids))
            if not torch.compiler.is_dynamo_compiling():
                raise Unseen(OTHER_READ)
        if function in (torch.index_select, Tensor.index_select) and args[1] == 0:
            return self._call(argument(args, kwargs, 2, "index"))
        return None

    def _is_weight(self, value: Any) -> bool:
        return value is _weight(self.module)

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
            raise Unseen(OTHER_READ)
        return False


def add_table(name: str, module: nn.Module, found: ModelTables) -> Any:
    """The table of `module`'s weight: a new one, unless that weight is tied to an earlier one."""
    weight = _weight(module)
    keys = [id(module), *(() if weight is None else (id(weight),))]
    if table := next(filter(None, map(found.owners.get, keys)), None):
        table.aliases.append(name)
    else:
        found.tables.append(
            table := (SpreadTable if is_spread(weight) else ModuleTable)(name, module)
        )
    found.owners.update(dict.fromkeys(keys, table))
    return table


def adapt(place: Place, found: ModelTables) -> bool:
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
        own_forward &= not _is_compressed(module)
        kind = SubclassSource if own_forward else PlainSource
        found.sources.append(kind(module, table, table.name))
        if own_forward:
            table.remapping = table.remapping or LearnedRemapping(table.rows)
    return True


_HOLDERS = (
    nn.Module,
    nn.ParameterList,
    nn.ParameterDict,
    nn.ModuleList,
    nn.ModuleDict,
    nn.Sequential,
)


class FunctionSource(SubclassSource):
    """Lookups by torch's functions, outside any call of the table's own module."""

    is_rare = True

    def __init__(self, table: ModuleTable) -> None:
        super().__init__(table.module, table, table.name)

    def read_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        if function is functional.embedding or function is functional.embedding_bag:
            padding = argument(
                args, kwargs, 2 if function is functional.embedding else 10, "padding_idx"
            )
            self.padding = None if padding is None else padding % self.tables[0].rows
        return super().read_function(function, args, kwargs)

    def _is_weight(self, value: Any) -> bool:
        return True

    def _is_table(self, weight: Tensor) -> bool:
        return True


def add_functions(found: ModelTables) -> None:
    """Give every plain table, and every matrix that may be one, a source for functions."""
    for matrix in filter(_may_be_table, found.matrices):
        if id(matrix.values) not in found.owners:
            table = ModuleTable(matrix.name, matrix.module, matrix.attribute)
            table.hidden, found.owners[id(matrix.values)] = True, table
            found.tables.append(table)
    found.sources += [FunctionSource(t) for t in found.tables if type(t) is ModuleTable]


def _may_be_table(matrix: LooseMatrix) -> bool:
    """torch's own layers would take up `memory` for nothing."""
    holder, values = matrix.module, matrix.values
    is_layer = type(holder).__module__.startswith("torch.nn.") and type(holder) not in _HOLDERS
    return type(values) in (Tensor, nn.Parameter) and values.numel() > 0 and not is_layer
