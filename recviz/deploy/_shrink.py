"""Builds a pruned inference model from shapes alone, with TorchRec's quantized collections."""

# ruff: noqa: E402
from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from recviz._names import resolve
from recviz._stack import require_torchrec
from recviz.deploy._layout import ModelLayout, divide
from recviz.model import Table, discover, overrides_forward, unwrap
from recviz.sparse import expand

require_torchrec()

from torchrec import DataType, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import global_settings, types
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.fused_params import FUSED_PARAM_REGISTER_TBE_BOOL
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.modules.embedding_modules import EmbeddingBagCollection, get_embedding_names_by_table
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.quant import EmbeddingBagCollection as QuantizedCollection
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

_SHRINKABLE = (EmbeddingBagCollection, FusedEmbeddingBagCollection)


def is_shrinkable(module: nn.Module) -> bool:
    return isinstance(module, _SHRINKABLE) and not overrides_forward(module, *_SHRINKABLE)


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection))


def holds_tables(module: nn.Module) -> bool:
    """Whether a trained model's module is saved row by row, and not through its parameters."""
    return is_shrinkable(module) or is_sharded(module)


DTYPES = {"int8": DataType.INT8, "int4": DataType.INT4, "fp16": DataType.FP16}
_CPU = torch.device("cpu")


class Slot(NamedTuple):
    """One table's place in an inference kernel. `rows` is its size before pruning."""

    kernel: Any
    position: int
    rows: int

    @property
    def shape(self) -> tuple[int, int]:
        _, kept, dim, *_ = self.kernel.embedding_specs[self.position]
        return kept, dim

    @property
    def remapping(self) -> Tensor | None:
        """Each original row's new row, or -1. None if the table is whole."""
        return getattr(self.kernel, f"remapping_{self.position}", None)

    def quantize(self, values: Tensor) -> Tensor:
        """Float rows, as the bytes that the kernel stores."""
        bits = self.kernel.embedding_specs[self.position][3].bit_rate()
        if bits == 16:
            return values.half().view(torch.uint8)
        dim, extra = values.shape[1], self.kernel.scale_bias_size_in_bytes
        if dim % 2:  # The operator wants an even width. A repeated column keeps the row's range.
            values = torch.cat([values, values[:, :1]], dim=1)
        packed = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(values.float(), bits)
        # It puts a row's scale and bias last, and the kernel wants them first.
        return torch.cat([packed[:, -extra:], packed[:, : dim * bits // 8]], dim=1)

    def fill(self, stored: Tensor, kept: Tensor | None) -> None:
        rows, _ = self.kernel.split_embedding_weights(split_scale_shifts=False)[self.position]
        rows.copy_(stored)
        if (remapping := self.remapping) is not None:
            remapping.fill_(-1)[kept] = torch.arange(len(rows), dtype=remapping.dtype)
        self.kernel.loaded[self.position] = True


class _Remap:
    """A kernel's pre-hook: checks original ids, and turns them into rows of the smaller tables.

    FBGEMM's own remapping will not do. It divides a batch evenly among its maps, so it reads wrong
    rows once a table has two features, unless that table's map is stored once for each.
    """

    def __init__(self, tables: list[tuple[str, int]]) -> None:
        self._tables = tables

    def __call__(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if not kernel.loaded.all():
            raise RuntimeError(
                "This model came from `shrink` and has no weights yet. "
                "Call recviz.deploy.load_pruned(model, path) first."
            )
        ids, offsets = kwargs["indices"], kwargs["offsets"].long()
        owners = kernel.feature_table_map
        stride = (len(offsets) - 1) // len(owners)
        starts = offsets[torch.arange(len(owners) + 1) * stride].tolist()
        moved = torch.empty(starts[-1], dtype=torch.int64)
        for position, start, stop in zip(owners, starts, starts[1:], strict=False):
            if start == stop:
                continue
            (name, rows), part = self._tables[position], ids[start:stop]
            low, high = map(int, part.aminmax())
            if low < 0 or high >= rows:  # The kernel would read row 0, and only log it.
                raise IndexError(
                    f"Id {low if low < 0 else high} is out of range for {name!r}, which had "
                    f"{rows:,} rows before pruning. Hash or clamp ids as in training."
                )
            remapping = Slot(kernel, position, rows).remapping
            moved[start:stop] = part if remapping is None else remapping.index_select(0, part)
        return args, {**kwargs, "indices": moved, "offsets": offsets}


def _features(configs: list[Any]) -> list[str]:
    return list(dict.fromkeys(name for config in configs for name in config.feature_names))


class _Forward:
    """A collection's `forward`, with the inputs and the output layout of the float collection.

    It is set on the instance so that the module keeps TorchRec's own type.
    """

    def __init__(self, module: Any, configs: list[Any], slots: dict[str, Slot]) -> None:
        self.slots = slots
        self._module = module
        self._features = _features(configs)
        self._names = [name for names in get_embedding_names_by_table(configs) for name in names]
        self._dims = [c.embedding_dim for c in configs for _ in c.feature_names]

    def __call__(self, features: KeyedJaggedTensor) -> KeyedTensor:
        features = expand(maybe_td_to_kjt(features, None))
        keys = features.keys()
        if keys != self._features:  # A sharded collection assumes its first batch's order forever.
            if missing := [key for key in self._features if key not in keys]:
                raise KeyError(f"The batch has no feature {missing[0]!r}; its keys are {keys}.")
            features = features.permute([keys.index(key) for key in self._features])
        pooled = type(self._module).forward(self._module, features)
        if pooled.keys() == self._names:
            return pooled
        # Tables were regrouped into kernels, which a model that reads `values()` cannot know.
        columns = pooled.to_dict()
        return KeyedTensor(self._names, self._dims, torch.cat([columns[n] for n in self._names], 1))


def _shard(module: Any) -> Any:
    """The collection, sharded table-wise onto this process. Needs no process group."""
    placements = {}
    for config in module.embedding_bag_configs():
        size = [config.num_embeddings_post_pruning, config.embedding_dim]
        spec = types.EnumerableShardingSpec([types.ShardMetadata([0, 0], size, "rank:0/cpu")])
        placements[config.name] = types.ParameterSharding("table_wise", "quant", [0], spec)
    sharder = QuantEmbeddingBagCollectionSharder({FUSED_PARAM_REGISTER_TBE_BOOL: True})
    before = global_settings.get_propogate_device()
    global_settings.set_propogate_device(True)  # Without it, TorchRec builds for CUDA.
    try:
        sharded = sharder.shard(module, placements, types.ShardingEnv.from_local(1, 0), _CPU)
        # The first call builds the rest, and reads the setting too. This one has only empty bags.
        keys, no_ids = _features(module.embedding_bag_configs()), torch.empty(0, dtype=torch.int64)
        sharded(KeyedJaggedTensor(keys, no_ids, no_ids.float(), no_ids.new_zeros(len(keys))))
    finally:
        global_settings.set_propogate_device(before)
    return sharded


def build(source: Any, tables: Mapping[str, tuple[str, int, str]], shard: bool) -> nn.Module:
    """An unloaded stand-in for `source`. `tables` gives (full name, rows kept, dtype) by name."""
    configs = [
        replace(
            config,
            feature_names=list(config.feature_names),
            num_embeddings_post_pruning=tables[config.name][1],
            data_type=DTYPES[tables[config.name][2]],
        )
        for config in source.embedding_bag_configs()
    ]
    # The default alignment is for CUDA, and would pad an int8 row of 32 from 36 bytes to 48.
    module = QuantizedCollection(
        configs, source.is_weighted(), _CPU, register_tbes=True, row_alignment=1
    )
    if shard:
        module = _shard(module)
    rows = {config.name: config.num_embeddings for config in configs}
    slots = {}
    for kernel in module.tbes:
        names = [spec[0] for spec in kernel.embedding_specs]
        # Buffers of their final size, so that a `state_dict` fits another shrunk model.
        kernel.register_buffer("loaded", torch.zeros(len(names), dtype=torch.bool))
        for position, name in enumerate(names):
            slots[name] = Slot(kernel, position, rows[name])
            if tables[name][1] < rows[name]:
                remapping = torch.full((rows[name],), -1, dtype=torch.int32)
                kernel.register_buffer(f"remapping_{position}", remapping)
        hook = _Remap([(tables[name][0], rows[name]) for name in names])
        kernel.register_forward_pre_hook(hook, with_kwargs=True)
    module.forward = _Forward(module, configs, slots)
    return module


def slots_of(module: nn.Module) -> dict[str, Slot]:
    """The tables of a module from `build`, by their names in it. Empty for any other module."""
    forward = vars(module).get("forward")
    return forward.slots if isinstance(forward, _Forward) else {}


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


def _check_modules(layout: ModelLayout) -> None:
    for place in layout.others:
        if is_sharded(place.module) or slots_of(place.module):
            raise ValueError(
                "This model is sharded or shrunk already. `shrink` needs only shapes: build the "
                "float model again, on the meta device if it is large, and pass that."
            )
    layout.check_can_be_filled()
    if not layout.collections:
        raise ValueError(
            "This model has no float EmbeddingBagCollection with TorchRec's own `forward`, which "
            "is what `shrink` replaces. `recviz.deploy.compress` makes other tables smaller."
        )


def _check_table(table: Table, rows: Any, dtype: Any, quantized: bool) -> None:
    if isinstance(rows, bool) or not isinstance(rows, Integral) or not 0 < int(rows) <= table.rows:
        raise ValueError(
            f"{table.name!r} cannot keep {rows!r} rows. Give an int from 1 to {table.rows:,}."
        )
    if int(rows) < table.rows and not quantized:
        raise ValueError(
            f"{table.name!r} cannot shrink. `shrink` takes only tables of EmbeddingBagCollections "
            "that have TorchRec's own `forward` and are tied to no other layer. Use "
            "`recviz.deploy.compress`, or give `prune_plan` a `keep` dict without it."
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

    No TorchRec setting is changed, and `shard` needs no process group. A pruned table has a
    remapping of 4 bytes for each original row. A kept row takes:

    - "int8": dim + 4 bytes, with errors of about the row's range ÷ 510.
    - "int4": dim ÷ 2 + 4 bytes, with errors of about its range ÷ 30. dim must be even.
    - "fp16": 2 × dim bytes, with errors of about the value ÷ 2,048.

    What becomes of each module:

    - **`EmbeddingBagCollection` or its fused form: as the root, nested, or inside a
      feature-processed or managed-collision collection**: Pruned and quantized.
    - `EmbeddingCollection`, `nn.Embedding`, `nn.EmbeddingBag`, a subclass with its own `forward`:
      Stays float and whole. Pruning it raises: leave it out of a `keep` dict.
    - **A table whose weight is tied to another kind of layer**: Pruning it raises.
    - **A sharded model**: Raises. Build it again on the meta device and pass that.
    - **A meta tensor that is neither a parameter nor a buffer**: Raises, since no file could fill
      it.

    The served collections keep the float ones' output columns, and take keys in any order and
    variable batches. They raise `RuntimeError` until loaded, and `IndexError` for an id outside the
    original table. Hooks on the float collections are not copied. `recviz.track` counts a served
    model's lookups by their original ids.

    The id check and the remapping run in Python, before each kernel, so the served model is for
    eager use: tracing, scripting or exporting it raises. FBGEMM's own array remapping is not used,
    because with one map per table it reads wrong rows once a table has two features.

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
    inside = [table for group in members.values() for table in group.values()]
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
        for collection, group in members.items():
            shapes = {name: (t.name, int(sizes[t]), kinds[t]) for name, t in group.items()}
            memo[id(collection)] = build(collection, shapes, shard)
        return copy.deepcopy(unwrap(model), memo).eval()
