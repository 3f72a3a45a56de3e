"""FBGEMM's table-batched modules, used directly or inside TorchRec."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen as InferenceKernel,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen as DenseKernel,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as FusedKernel,
)
from torch import Tensor

from recviz.count._summary import Traits
from recviz.model._adapters._base import (
    Call,
    ModelTables,
    Source,
    Table,
    Unsupported,
    argument,
    is_ids,
    overrides_forward,
    widened,
)
from recviz.model._tensors import Unreadable, beside, take_rows
from recviz.model._walk import Place

_KERNELS = (FusedKernel, DenseKernel, InferenceKernel)
_STORES = ("weights", "weights_dev", "weights_host", "weights_uvm")
_FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_BITS = {"int8": 8, "int4": 4, "int2": 2}


class Kernel:
    """One table-batched module, whose tables' views are kept: splitting costs O(tables)."""

    def __init__(self, module: Any) -> None:
        if overrides_forward(module, *_KERNELS):
            raise Unsupported(f"its tables are in a {type(module).__name__}, which cannot be read")
        self.module = module
        self._stores = [name for name in _STORES if hasattr(module, name)]
        specs = module.embedding_specs if isinstance(module, FusedKernel) else ()
        self.cached = {i for i, spec in enumerate(specs) if spec[2].name == "MANAGED_CACHING"}
        self._addresses: list[int] = []
        self._views: list[Tensor] = []
        self._momenta: list[Tensor] = []

    def view(self, index: int) -> Tensor:
        if index in self.cached:
            raise Unreadable("its newest rows are in FBGEMM's GPU cache")
        return self._view(index)

    def read(self, index: int, rows: Tensor) -> Tensor:
        """A cached row is newer than the table's. It is looked up there, since flushing the cache
        may round stochastically, and so change the training that is being watched.
        """
        module, stored = self.module, take_rows(self._view(index), rows)
        if index not in self.cached or not len(rows):
            return stored
        if module.prefetch_pipeline:
            raise Unreadable("another stream moves its rows through FBGEMM's GPU cache")
        keys = module.cache_hash_size_cumsum[module.feature_table_map.index(index)]
        slots = torch.ops.fbgemm.lxu_cache_lookup(
            keys + beside(keys, rows), module.lxu_cache_state, module.total_cache_hash_size
        )
        newer = take_rows(module.lxu_cache_weights, slots.clamp(min=0))[:, : stored.shape[1]]
        return torch.where(slots[:, None] >= 0, newer.to(stored.dtype), stored.to(newer.device))

    def _view(self, index: int) -> Tensor:
        module = self.module
        buffers = module._buffers  # Several times quicker than the module's attributes.
        addresses = [
            (buffers[name] if name in buffers else getattr(module, name)).data_ptr()
            for name in self._stores
        ]
        if addresses != self._addresses:
            self._views, self._momenta = self._split(), []
            self._addresses = addresses
        return self._views[index]

    def momentum(self, index: int) -> Tensor:
        self.view(index)
        self._momenta = self._momenta or [s[0] for s in self.module.split_optimizer_states()]
        return self._momenta[index]

    def _split(self) -> list[Tensor]:
        module = self.module
        if isinstance(module, InferenceKernel):
            if not module.weight_initialized:
                raise Unreadable("its weights are not initialised")
            return [rows for rows, _ in module.split_embedding_weights(split_scale_shifts=False)]
        try:
            views: list[Tensor] = module.split_embedding_weights()
        except RuntimeError:
            raise Unreadable("its weights are swapped out in mid-step") from None
        if not views[0].is_floating_point():
            raise Unreadable("it trains in 8 bits")
        return views


class KernelTable(Table):
    """A float table in training kernels: `shards` lists (kernel, index) in column order."""

    redirects = True

    def __init__(self, name: str, rows: int, dim: int, shards: list[tuple[Kernel, int]]) -> None:
        super().__init__(name, rows, dim)
        self.shards = shards

    def parameter(self) -> Tensor | None:
        module = self.shards[0][0].module if self.shards else None
        return module.weights if module is not None and isinstance(module, DenseKernel) else None

    def traits(self) -> Traits:
        module = self.shards[0][0].module if self.shards else None
        mode = getattr(module, "bounds_check_mode_int", None)
        check = None if mode is None else BoundsCheckMode(mode).name.removeprefix("V2_")
        outcomes = {"FATAL": "raises", "WARNING": "redirects", "IGNORE": "redirects"}
        outcome = "raises" if isinstance(module, DenseKernel) else outcomes.get(check or "", "")
        return replace(super().traits(), on_out_of_range=outcome)

    def gradient_rows(self, gradient: Tensor) -> Tensor:
        part, (kernel, index) = self.storage()[0], self.shards[0]
        start = kernel.module.weights_physical_offsets[index]
        return super().gradient_rows(gradient[start : start + part.numel()].view(part.shape))

    def optimizer(self) -> str | None:
        fused = getattr(self.shards[0][0].module, "optimizer", None) if self.shards else None
        return None if fused is None else str(fused.value)

    def learning_rate(self) -> Any:
        fused = (
            getattr(self.shards[0][0].module, "learning_rate_tensor", None) if self.shards else None
        )
        return super().learning_rate() if fused is None else fused

    def momenta(self) -> list[Tensor]:
        return [kernel.momentum(index) for kernel, index in self.shards]

    def storage(self) -> list[Tensor]:
        if not self.shards:
            raise Unreadable("this process holds none of its weights")
        return [kernel.view(index) for kernel, index in self.shards]

    def read(self, rows: Tensor) -> Tensor:
        if not self._is_cached():
            return super().read(rows)
        return torch.cat([kernel.read(index, rows) for kernel, index in self.shards], dim=1)

    def in_one_piece(self) -> Tensor | None:
        return None if self._is_cached() else super().in_one_piece()

    def _is_cached(self) -> bool:
        return any(index in kernel.cached for kernel, index in self.shards)


class PackedTable(KernelTable):
    """A table of the inference kernel, stored as bytes. If pruned, it keeps its original rows."""

    trains = redirects = False

    def __init__(self, name: str, kernel: Kernel, index: int, rows: int = 0) -> None:
        module = kernel.module
        _, stored_rows, dim, kind, _ = module.embedding_specs[index]
        if module.index_remapping_hash_table_cpu is not None or (
            module.index_remapping_hash_table.numel()
        ):
            raise Unsupported("it remaps ids through a hash table. Use an array remapping")
        super().__init__(name, rows or stored_rows, dim, [(kernel, index)])
        self._kind = kind.value
        self.rows = self.held = len(self._remapping()) or self.rows

    def _remapping(self) -> Tensor:
        kernel, index = self.shards[0]
        remappings: Tensor = kernel.module.index_remappings_array
        if hasattr(kernel.module, f"remapping_{index}"):  # `shrink` keeps its own.
            return kernel.module.get_buffer(f"remapping_{index}")
        if not len(remappings):
            return remappings
        start, end = kernel.module.index_remappings_array_offsets[index : index + 2].tolist()
        return remappings[start:end]

    def storage(self) -> list[Tensor]:
        if self._kind not in (*_FLOATS, *_BITS, "fp8"):
            raise Unreadable(f"{self._kind} rows cannot be decoded")
        parts = super().storage()
        if (len(self._remapping()) or len(parts[0])) != self.rows:
            raise Unreadable("it is pruned, and its remapping was not set before attaching")
        return parts

    def read(self, rows: Tensor) -> Tensor:
        remapping = self._remapping()
        if not len(remapping):
            return super().read(rows)
        moved = remapping[beside(remapping, rows)]
        return super().read(moved.clamp(min=0)) * (moved >= 0)[:, None]

    def in_one_piece(self) -> None:
        return None

    def decode(self, stored: Tensor) -> Tensor:
        if self._kind in _FLOATS:
            dtype = _FLOATS[self._kind]
            return stored[:, : self.dim * dtype.itemsize].contiguous().view(dtype).float()
        module = self.shards[0][0].module
        if self._kind == "fp8":
            layout = module.fp8_exponent_bits, module.fp8_exponent_bias
            codes = stored[:, : self.dim].contiguous()
            return (
                torch.ops.fbgemm.HFP8QuantizedToFloat(codes, *layout)
                if len(codes)
                else codes.float()
            )
        bits, extra = _BITS[self._kind], module.scale_bias_size_in_bytes
        width = self.dim * bits // 8
        codes_at, scale_at = (0, width) if module.reverse_qparam else (extra, 0)
        scale_bias = stored[:, scale_at : scale_at + extra].contiguous()
        scale, bias = scale_bias.view(torch.float16 if extra == 4 else torch.float32).float().T
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=stored.device)
        codes = (stored[:, codes_at : codes_at + width, None] >> shifts) & (2**bits - 1)
        return codes.flatten(1) * scale[:, None] + bias[:, None]


class KernelSource(Source):
    """A kernel called with flat `indices` and `offsets`, one feature after another."""

    def __init__(self, module: Any, tables: list[Table]) -> None:
        if isinstance(module, DenseKernel):  # It keeps only where each feature's table starts.
            starts = module.weights_physical_offsets
            owners = [starts.index(start) for start in module.weights_offsets.tolist()]
        else:
            owners = list(module.feature_table_map)
        feeds = {}
        for position, index in enumerate(owners):
            which = f"[{owners[:position].count(index)}]" if owners.count(index) > 1 else ""
            feeds[tables[index].name + which] = (tables[index],)
        super().__init__(module, feeds)
        self._keys = tuple(feeds)

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        ids, offsets = argument(args, kwargs, 0, "indices"), argument(args, kwargs, 1, "offsets")
        ids, offsets = widened(ids), widened(offsets)
        if not is_ids(ids) or not is_ids(offsets):
            return None
        lengths = offsets[1:] - offsets[:-1]
        variable = argument(args, kwargs, 4, "batch_size_per_feature_per_rank")
        if variable is None:
            strides = [lengths.shape[0] // len(self._keys)] * len(self._keys)
        else:
            strides = [sum(per_rank) for per_rank in variable]
        weights = argument(args, kwargs, 2, "per_sample_weights")
        return Call(self._keys, ids, lengths, strides, self.module.training, weights)


def adapt(place: Place, found: ModelTables) -> bool:
    module: Any = place.module
    if not isinstance(module, _KERNELS):
        if type(module).__module__.startswith("fbgemm_gpu") and hasattr(module, "embedding_specs"):
            raise Unsupported("recviz has no adapter for this kind of FBGEMM table")
        return False
    kernel, specs = Kernel(module), module.embedding_specs
    packed = isinstance(module, InferenceKernel)
    names = [spec[0] for spec in specs] if packed else getattr(module, "table_names", None)
    if not names or not all(names) or len(set(names)) < len(specs):
        names = [str(index) for index in range(len(specs))]
    tables: list[Table] = [
        PackedTable(f"{place.name}.{name}", kernel, index)
        if packed
        else KernelTable(f"{place.name}.{name}", spec[0], spec[1], [(kernel, index)])
        for index, (name, spec) in enumerate(zip(names, specs, strict=True))
    ]
    found.sources.append(KernelSource(module, tables))
    found.tables += tables
    return True
