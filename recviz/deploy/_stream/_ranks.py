"""Which ranks share a streamed model, and which of them answers for each part of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from recviz.deploy._ranks import Ranks
from recviz.deploy._stream._format import Shape, StreamError
from recviz.deploy._stream._shards import Area, Shard
from recviz.model import walk


def _group_of(model: nn.Module) -> Any:
    for module in (each for place in walk(model) for each in (*place.wrappers, place.module)):
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
        group = getattr(vars(module).get("_env"), "process_group", None)
        if group is not None:
            return group
    return None


class ModelRanks(Ranks):
    """A model that is neither sharded nor in DDP belongs to this process alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(_group_of(model) if isinstance(model, nn.Module) else None, StreamError)

    def divide(self, find: Callable[[], Sequence[Shard]]) -> tuple[dict[str, Shape], set[Area]]:
        """All ranks' tables, and the areas that this rank is the first to hold."""
        shapes: dict[str, Shape] = {}
        owners: dict[Area, int] = {}
        for rank, held in enumerate(self.each(lambda: [(s.area, s.shape) for s in find()])):
            for area, shape in held:
                owners.setdefault(area, rank)
                if shapes.setdefault(area.table, shape) != shape:
                    raise ValueError(f"{area.table!r} differs between ranks. Give all one model.")
        covered = dict.fromkeys(shapes, 0)
        for area in owners:
            covered[area.table] += area.rows * area.columns
        for name, shape in shapes.items():
            if covered[name] != shape.rows * shape.dim:
                raise ValueError(
                    f"These ranks do not hold each row of {name!r} once. Pass the whole "
                    "DistributedModelParallel model, with the same `skip` on every rank."
                )
        return shapes, {area for area, rank in owners.items() if rank == self.rank}
