"""TorchRec's quantized collection, made to stand in for a float one with pruned tables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec import DataType, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import global_settings, types
from torchrec.distributed.fused_params import FUSED_PARAM_REGISTER_TBE_BOOL
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.quant import EmbeddingBagCollection as QuantizedCollection
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from recviz.sparse import expand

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
