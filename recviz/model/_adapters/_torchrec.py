"""TorchRec's unsharded collections: plain, fused and quantized.

Feature-processed and managed-collision collections need nothing of their own: the collection
inside them is called with the ids that are really looked up.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn
from torchrec.modules import embedding_modules as plain
from torchrec.modules import fused_embedding_modules as fused
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_modules import MCHManagedCollisionModule
from torchrec.quant import embedding_modules as quantized
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from recviz.model._adapters._base import (
    Call,
    ModelTables,
    Source,
    Table,
    Unsupported,
    is_ids,
    overrides_forward,
    widened,
)
from recviz.model._adapters._fbgemm import Kernel, KernelTable, PackedTable
from recviz.model._adapters._torch import PlainSource, add_table
from recviz.model._remapping import Remapping, Slots
from recviz.model._walk import Place

_SHAPE_ERROR = "does not support one, and fails with an error about shapes"
_PLAIN = (plain.EmbeddingBagCollection, plain.EmbeddingCollection)
_FUSED = (fused.FusedEmbeddingBagCollection, fused.FusedEmbeddingCollection)
# TorchRec 1.2 has only one of the two.
_REMAPPING = tuple(kind for name, kind in vars(quantized).items() if "QuantManaged" in name)
_QUANTIZED = (
    quantized.EmbeddingBagCollection,
    quantized.EmbeddingCollection,
    quantized.FeatureProcessedEmbeddingBagCollection,
    *_REMAPPING,
)


def read_batch(batch: Any, training: bool) -> Call | None:
    """The Call of a KeyedJaggedTensor or TensorDict."""
    if isinstance(batch, TensorDict):
        batch = maybe_td_to_kjt(batch, None)
    if not isinstance(batch, KeyedJaggedTensor) or not batch.keys():
        return None
    keys, ids, lengths = tuple(batch.keys()), widened(batch.values()), batch.lengths_or_none()
    if not is_ids(ids):
        if ids.numel():
            return None
        ids = ids.long()  # An empty batch often has torch's default dtype.
    if lengths is None:
        offsets = batch.offsets()
        lengths = offsets[1:] - offsets[:-1]
    lengths = lengths.flatten()
    examples = 0
    if batch.variable_stride_per_key():
        strides = batch.stride_per_key()
        inverse = batch.inverse_indices_or_none()
        examples = 0 if inverse is None else inverse[1].shape[-1]
    else:
        strides = [lengths.shape[0] // len(keys)] * len(keys)
    weights, sizes = batch.weights_or_none(), batch.length_per_key_or_none()
    return Call(keys, ids, lengths, strides, training, weights, examples, sizes)


class BatchSource(Source):
    """A module whose first argument is a batch, with keys that are feature names."""

    is_behind_remapping = False

    def __init__(
        self, module: nn.Module, feeds: Mapping[str, Sequence[Table]], owner: nn.Module
    ) -> None:
        super().__init__(module, feeds)
        # Hidden inner modules may not follow `train()` and `eval()`; the owner does.
        self._owner = owner

    @property
    def takes_variable_batch(self) -> bool:  # type: ignore[override]
        return not (self.variable_batch_trap or self.is_behind_remapping)

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        return read_batch(args[0] if args else kwargs.get("features"), self._owner.training)

    def outputs(self, output: Any) -> list[Any]:
        jagged = output.values() if isinstance(output, dict) else [output]
        return [part if isinstance(part, Tensor) else part.values() for part in jagged]


def feeds_of(configs: Iterable[Any], tables: Mapping[str, Table]) -> dict[str, list[Table]]:
    feeds: dict[str, list[Table]] = {}
    for config in configs:
        for feature in config.feature_names if config.name in tables else ():
            feeds.setdefault(feature, []).append(tables[config.name])
    return feeds


def layout_of(module: Any) -> tuple[str, list[Any]]:
    """The name of a collection's dict of tables in `state_dict`, and the tables' configs."""
    if hasattr(module, "_embedding_bag_configs"):
        return "embedding_bags", module._embedding_bag_configs
    return "embeddings", module._embedding_configs


def note_remapping(remapping: Any, tables: Mapping[str, Table]) -> bool:
    """If `remapping` is a managed-collision module, tell its tables."""
    collection = getattr(remapping, "_managed_collision_collection", None)
    for name, remapper in getattr(collection, "_managed_collision_modules", {}).items():
        if name in tables:
            tables[name].overflows = isinstance(remapper, MCHManagedCollisionModule)
            # One that hashes ids first keeps only the hashes.
            keeps_ids = tables[name].overflows and remapper._input_hash_func is None
            tables[name].remapping = Slots(remapper) if keeps_ids else Remapping()
    return collection is not None


def _adapt_plain(place: Place, found: ModelTables) -> None:
    module = place.module
    holder, configs = layout_of(module)
    children = getattr(module, holder)
    tables = {
        c.name: add_table(place.below(holder, c.name), children[c.name], found) for c in configs
    }
    collection = None
    if not overrides_forward(module, *_PLAIN):
        collection = BatchSource(module, feeds_of(configs, tables), module)
        if isinstance(module, plain.EmbeddingCollection):
            collection.variable_batch_trap = (
                "ignores `inverse_indices`, so its output stays deduplicated"
            )
        found.sources.append(collection)
    if isinstance(place.parent, FeatureProcessedEmbeddingBagCollection):
        wrapper = BatchSource(place.parent, feeds_of(configs, tables), module)
        wrapper.counts_rows = wrapper.describes_features = False
        wrapper.variable_batch_trap = _SHAPE_ERROR
        found.sources.append(wrapper)
    if note_remapping(place.parent, tables) and collection is not None:
        collection.is_behind_remapping = True
    # The children are watched too: they are called directly to score candidates, and they alone
    # see the true ids when the collection is traced or has a `forward` of its own.
    for config in configs:
        table = tables[config.name]
        table.in_collection = True
        sole = collection is None and len(config.feature_names) == 1
        child = PlainSource(
            children[config.name], table, config.feature_names[0] if sole else table.name
        )
        child.covered_by, child.is_rare = collection, collection is not None
        found.sources.append(child)


def _adapt_batched(place: Place, found: ModelTables) -> None:
    module: Any = place.module
    if overrides_forward(module, *_FUSED, *_QUANTIZED):
        raise Unsupported("its own `forward` may change the ids. Wrap it instead of subclassing it")
    holder, configs = layout_of(module)
    tables: dict[str, Table] = {}
    for group, lookup in zip(module._key_to_tables.values(), module._emb_modules, strict=True):
        names = [place.below(holder, config.name) for config in group]
        try:
            kernel = Kernel(lookup._emb_module if isinstance(module, _FUSED) else lookup)
            for index, (name, config) in enumerate(zip(names, group, strict=True)):
                tables[config.name] = (
                    KernelTable(
                        name, config.num_embeddings, config.embedding_dim, [(kernel, index)]
                    )
                    if isinstance(module, _FUSED)
                    else PackedTable(name, kernel, index, config.num_embeddings)
                )
        except Unsupported as error:
            for name in names:
                found.leave_out(name, module, error)
    remaps = isinstance(module, _REMAPPING)
    watched = module._managed_collision_collection if remaps else module
    source = BatchSource(watched, feeds_of(configs, tables), module)
    source.reads_output = remaps
    source.variable_batch_trap = _SHAPE_ERROR
    note_remapping(module, tables)
    found.tables += [tables[config.name] for config in configs if config.name in tables]
    found.sources.append(source)


def adapt(place: Place, found: ModelTables) -> bool:
    if isinstance(place.module, _PLAIN):
        _adapt_plain(place, found)
    elif isinstance(place.module, _FUSED + _QUANTIZED):
        _adapt_batched(place, found)
    else:
        return False
    return True
