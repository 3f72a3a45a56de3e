"""TorchRec's sharded collections, from `DistributedModelParallel`, in pipelines too."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embedding_tower_sharding import (
    ShardedEmbeddingTower,
    ShardedEmbeddingTowerCollection,
)
from torchrec.distributed.embedding_types import ShardedEmbeddingModule
from torchrec.distributed.embeddingbag import ShardedEmbeddingBag, ShardedEmbeddingBagCollection
from torchrec.distributed.quant_embedding import ShardedQuantEmbeddingCollection
from torchrec.distributed.quant_embeddingbag import ShardedQuantEmbeddingBagCollection
from torchrec.distributed.quant_state import ShardedQuantEmbeddingModuleState
from torchrec.distributed.train_pipeline.train_pipelines import EmbeddingPipelinedForward
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from recviz.model._adapters._base import Call, ModelTables, Route, Table, Unseen, Unsupported
from recviz.model._adapters._fbgemm import DenseKernel, Kernel, KernelTable
from recviz.model._adapters._torchrec import (
    BatchSource,
    feeds_of,
    layout_of,
    note_remapping,
    read_batch,
)
from recviz.model._tensors import Unreadable, is_freed
from recviz.model._walk import Place


class EarlyCopies:
    """Stands in for a sharded module's `input_dist`, for all the trackers that watch the module."""

    def __init__(self, module: Any, peers: Iterable[nn.Module]) -> None:
        """Any of the `peers` may have the batch freed, since they share it."""
        self._module, self._peers, self._users = module, peers, 0
        self._input_dist, self._was_own = module.input_dist, "input_dist" in vars(module)
        self._copies: WeakKeyDictionary[KeyedJaggedTensor, Call] = WeakKeyDictionary()

    @classmethod
    def on(cls, module: Any, peers: Iterable[nn.Module]) -> EarlyCopies:
        if not isinstance(module.input_dist, cls):
            module.input_dist = cls(module, peers)
        module.input_dist._users += 1
        return module.input_dist  # type: ignore[no-any-return]

    def release(self) -> None:
        self._users -= 1
        if not self._users and self._module.input_dist is self:
            del self._module.input_dist
            if self._was_own:
                self._module.input_dist = self._input_dist

    def __call__(self, context: Any, *args: Any, **kwargs: Any) -> Any:
        if self._users and not torch.compiler.is_dynamo_compiling():
            with suppress(Exception):  # `read` reports a batch that has no copy.
                self._copy(args[0] if args else kwargs["features"])
        return self._input_dist(context, *args, **kwargs)

    def _copy(self, batch: Any) -> None:
        frees = any(getattr(peer, "_free_features_storage_early", False) for peer in self._peers)
        if frees and (call := read_batch(batch, True)):
            parts: Any = (
                part.detach().clone() if isinstance(part, Tensor) else part for part in call
            )
            self._copies[batch] = Call(*parts)

    def read(self, batch: Any) -> Call | None:
        training = self._module.training
        if not (isinstance(batch, KeyedJaggedTensor) and _was_freed(batch)):
            return read_batch(batch, training)
        if batch not in self._copies:
            raise Unseen("a pipeline freed a batch that was on its way when recviz attached")
        return self._copies[batch]._replace(training=training)


def _was_freed(batch: KeyedJaggedTensor) -> bool:
    parts = batch.values(), batch.lengths_or_none(), batch.offsets_or_none()
    return any(map(is_freed, parts))


_TOWERS = (ShardedEmbeddingTower, ShardedEmbeddingTowerCollection)


class ShardSource(BatchSource):
    """One kernel of a sharded collection. It gets every rank's ids for the rows that it holds."""

    describes_features = False

    def __init__(self, kernel: nn.Module, routes: list[Route], owner: nn.Module) -> None:
        super().__init__(kernel, {str(route.position): route.tables for route in routes}, owner)
        self._fixed = routes

    def _route(self, keys: tuple[str, ...]) -> list[Route]:
        # By position: a key repeats for each table and each column shard that it feeds.
        return self._fixed

    @property
    def runs_ahead(self) -> bool:  # type: ignore[override]
        return isinstance(vars(self._owner).get("forward"), EmbeddingPipelinedForward)


class InputSource(BatchSource):
    """This rank's own batch, on its way into a sharded collection."""

    counts_rows = False

    def __init__(
        self,
        entrance: nn.Module,
        feeds: Any,
        collection: Any,
        lookups: list[Any],
        found: ModelTables,
    ) -> None:
        super().__init__(entrance, feeds, entrance)
        self._peers = found.modules.values()
        self._collection = collection
        self._trap = _variable_batch_trap(collection, lookups)

    def prepare(self) -> list[Callable[[], None]]:
        self._early = EarlyCopies.on(self.module, self._peers)
        return [self._early.release]

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        if torch.compiler.is_dynamo_compiling():
            return super().read(args, kwargs)
        return self._early.read(args[0] if args else kwargs.get("features"))

    @property
    def takes_variable_batch(self) -> bool:  # type: ignore[override]
        return not self._trap and self.module is self._collection

    @property
    def variable_batch_trap(self) -> str | None:  # type: ignore[override]
        dists = self._collection._output_dists
        if any(getattr(d, "_variable_dist", d) is None and d._dist is not None for d in dists):
            return self._trap or "fails on one unless the model's first batch was variable too"
        return self._trap


class ServedTable(Table):
    trains = False

    def storage(self) -> list[Any]:
        raise Unreadable("it is quantized and sharded for inference")


def _offsets(shard: Any) -> list[int]:
    """A shard's first row and column. A data-parallel table has no metadata."""
    return [0, 0] if shard.local_metadata is None else shard.local_metadata.shard_offsets


def _variable_batch_trap(module: Any, lookups: list[Any]) -> str | None:
    if isinstance(module, ShardedEmbeddingCollection):
        return "drops the gradient where it expands the batch, so its tables silently stop learning"
    if torch.device(module._device or "cpu").type != "cpu":
        return None
    if any(
        isinstance(getattr(op, "_emb_module", None), DenseKernel)
        for each in lookups
        for op in each._emb_modules
    ):
        return "fails on the CPU, where data-parallel and dense-kernel tables do not support one"
    if any(len(lookup._emb_modules) > 1 for lookup in lookups):
        return "fails on the CPU when tables that are sharded alike need different kernels"
    shardings = {plan.sharding_type for plan in module.module_sharding_plan.values()}
    if shardings & {"row_wise", "table_row_wise"} and module._env.world_size > 1:
        return "fails on the CPU for row-wise tables, unless every rank has the same strides"
    return None


def _adapt_training(place: Place, found: ModelTables) -> None:
    module: Any = place.module
    holder, configs = layout_of(module)
    tables = {
        c.name: KernelTable(place.below(holder, c.name), c.num_embeddings, c.embedding_dim, [])
        for c in configs
    }
    lookups = [x.module if isinstance(x, DistributedDataParallel) else x for x in module._lookups]
    ops = [op for lookup in lookups for op in lookup._emb_modules]
    held = [(shard, op, i) for op in ops for i, shard in enumerate(op.config.embedding_tables)]
    # In 2D sharding, each group of ranks has the whole model.
    in_groups = getattr(module._env, "global_world_size", 0) > module._env.world_size
    for table in tables.values():
        table.sharded, table.replicated, table.held, table.columns = True, in_groups, 0, []
        table.syncs_rarely = in_groups
        if getattr(module, "_use_index_dedup", False):
            table.miscounted = "with `use_index_dedup`, a row counts once for each rank's batch"
    kernels: dict[Any, Kernel] = {}
    routes: dict[Any, list[Route]] = {}
    for shard, op, index in sorted(held, key=lambda entry: _offsets(entry[0])[1]):
        table, (first_row, first_column) = tables[shard.name], _offsets(shard)
        try:
            kernel = kernels[op] = kernels.get(op) or Kernel(op._emb_module)
            if table.shards and first_row != table.first_row:
                raise Unsupported("this rank holds several of its row ranges")
        except Unsupported as error:
            found.leave_out(table.name, module, error)
            continue
        if not table.shards and shard.local_rows:
            # Further column shards get the same ids again, so only the first is watched.
            start = sum(len(s.feature_names) for s in op.config.embedding_tables[:index])
            routes.setdefault(op, []).extend(
                Route(start + i, feature, (table,)) for i, feature in enumerate(shard.feature_names)
            )
        table.first_row, table.held = int(first_row), int(shard.local_rows)
        table.shards.append((kernel, index))
        table.columns.append((int(first_column), int(first_column + shard.local_cols)))
        table.replicated |= shard.local_metadata is None
    tables = {name: table for name, table in tables.items() if table.name not in found.unsupported}

    # Feature-processed and managed-collision wrappers drive the collection without calling it.
    parent = place.parent
    wrapped = isinstance(parent, ShardedEmbeddingModule) and not isinstance(parent, _TOWERS)
    entrance: Any = parent if wrapped else module
    inputs = InputSource(entrance, feeds_of(configs, tables), module, lookups, found)
    inputs.raw_ids = wrapped and (note_remapping(parent, tables) or hasattr(parent, "_itep_module"))
    found.tables += tables.values()
    found.sources += [inputs, *(ShardSource(op, routes[op], entrance) for op in routes)]


def _adapt_serving(place: Place, found: ModelTables) -> None:
    holder, configs = layout_of(place.module)
    tables = {
        c.name: ServedTable(place.below(holder, c.name), c.num_embeddings, c.embedding_dim)
        for c in configs
    }
    found.tables += tables.values()
    found.sources.append(BatchSource(place.module, feeds_of(configs, tables), place.module))


def adapt(place: Place, found: ModelTables) -> bool:
    module = place.module
    served = isinstance(
        module, (ShardedQuantEmbeddingBagCollection, ShardedQuantEmbeddingCollection)
    )
    if isinstance(module, (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)):
        _adapt_training(place, found)
    elif served and not hasattr(module, "_managed_collision_collection"):
        _adapt_serving(place, found)
    elif isinstance(module, (ShardedEmbeddingBag, ShardedQuantEmbeddingModuleState)):
        raise Unsupported("recviz has no adapter for it. Track the model before it is sharded")
    else:
        return False
    return True
