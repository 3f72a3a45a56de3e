"""The ranks that share a model, working in step so that an error on one cannot hang the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from recviz.deploy._stream._format import Shape, StreamError
from recviz.deploy._stream._shards import Area, Shard
from recviz.model import walk

T = TypeVar("T")


def _group_of(model: nn.Module) -> Any:
    for module in (each for place in walk(model) for each in (*place.wrappers, place.module)):
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
        group = getattr(vars(module).get("_env"), "process_group", None)
        if group is not None:
            return group
    return None


class Ranks:
    """A model that is neither sharded nor in DDP belongs to this process alone."""

    def __init__(self, model: nn.Module) -> None:
        self._group = _group_of(model) if isinstance(model, nn.Module) else None
        self.size = 1 if self._group is None else self._group.size()
        self.rank = 0 if self._group is None else self._group.rank()

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one raises, so do all."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            result = work()
        except BaseException as error:
            dist.all_gather_object(
                outcomes, (None, f"{type(error).__name__}: {error}"), self._group
            )
            raise
        dist.all_gather_object(outcomes, (result, None), self._group)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise StreamError(f"Rank {rank} failed. {failure}")
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result or its failure."""
        result: Any = self.each(lambda: work() if self.rank == 0 else None)[0]
        return result

    def first_of_large(self, work: Callable[[], T]) -> T:
        """`first` by broadcast: gathering would pad every rank's part to the largest."""
        box: list[Any] = [None]
        self.first(lambda: box.__setitem__(0, work()))
        if self.size > 1:
            dist.broadcast_object_list(box, dist.get_global_rank(self._group, 0), self._group)
        return box[0]

    def gather(self, work: Callable[[], T]) -> list[T]:
        """`each`, but only rank 0 gets the results."""
        mine: list[T] = []
        self.each(lambda: mine.append(work()))
        if self.size == 1:
            return mine
        results: Any = [None] * self.size if self.rank == 0 else None
        dist.gather_object(mine[0], results, dist.get_global_rank(self._group, 0), self._group)
        return results or []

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
