"""The ranks that share a model, working in step so that an error on one cannot hang the rest.

Tensors stay in host memory, and pass from rank to rank a block at a time. So where the group
works on a device, as NCCL does, the device needs room for one block.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recviz.model import walk

T = TypeVar("T")

_BLOCK_BYTES = 1 << 22


class Corner(NamedTuple):
    """Where a piece lies in one of the matrices that are collected."""

    name: str
    row: int
    column: int


def _row_bytes(tensor: Tensor) -> int:
    return tensor.shape[1:].numel() * tensor.element_size()


class Ranks:
    """With no `group`, this process is alone. Other ranks' errors are raised as `failure`."""

    def __init__(self, group: Any, failure: type[Exception] = RuntimeError) -> None:
        self._group, self._failure = group, failure
        self.size = 1 if group is None else group.size()
        self.rank = 0 if group is None else group.rank()

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result, which must be small. If one raises, so do all."""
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
                raise self._failure(f"Rank {rank} failed. {failure}")
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result or its failure."""
        result: Any = self.each(lambda: work() if self.rank == 0 else None)[0]
        return result

    def _offered(self, work: Callable[[], Mapping[T, Tensor]]) -> dict[T, tuple[int, Tensor]]:
        """The first rank to offer each tensor, and that tensor, on the meta device if not here."""
        local: dict[T, Tensor] = {}

        def shapes() -> list[tuple[T, tuple[int, ...], torch.dtype]]:
            local.update(work())
            return [(key, tuple(tensor.shape), tensor.dtype) for key, tensor in local.items()]

        offers: dict[T, tuple[int, Tensor]] = {}
        for rank, some in enumerate(self.each(shapes)):
            for key, shape, dtype in some:
                hollow = torch.empty(shape, dtype=dtype, device="meta")
                offers.setdefault(key, (rank, local[key] if rank == self.rank else hollow))
        return offers

    def _pass_on(
        self,
        offers: Mapping[T, tuple[int, Tensor]],
        make_room: Callable[[], Mapping[T, tuple[int, Tensor]]],
    ) -> None:
        """`make_room` gives, for the offers that this rank wants, a row and what to fill from it.

        All memory is taken before the first block moves, while an error can still reach every rank.
        """
        targets: dict[T, tuple[int, Tensor]] = {}
        staging: list[Tensor] = []

        def prepare() -> None:
            targets.update(make_room())
            if offers:
                backends = dist.get_backend_config(self._group)
                device = "cpu" if "cpu:" in backends else backends.split(":")[0]
                size = max(_BLOCK_BYTES, *(_row_bytes(tensor) for _, tensor in offers.values()))
                staging.append(torch.empty(size, dtype=torch.uint8, device=device))

        self.each(prepare)
        for key, (source, tensor) in offers.items():
            size = _row_bytes(tensor)
            rows = len(staging[0]) // max(size, 1)
            for start in range(0, len(tensor), rows):
                some = tensor[start : start + rows]
                raw = staging[0][: len(some) * size]
                block = raw.view(tensor.dtype).view(some.shape)
                if source == self.rank:
                    block.copy_(some)
                dist.broadcast(raw, dist.get_global_rank(self._group, source), self._group)
                if key in targets:
                    first, target = targets[key]
                    low, high = max(start, first), min(start + len(some), first + len(target))
                    if low < high:
                        target[low - first : high - first] = block[low - start : high - start]

    def share(
        self, work: Callable[[], Mapping[T, Tensor]], wanted: Mapping[T, slice] | None = None
    ) -> dict[T, Tensor]:
        """The tensors that any rank's `work` gives, or the rows of them that are `wanted` here."""
        offers = self._offered(work)
        spans = dict.fromkeys(offers, slice(0, None)) if wanted is None else wanted
        shared = {key: offers[key][1][span] for key, span in spans.items()}

        def make_room() -> dict[T, tuple[int, Tensor]]:
            absent = [key for key, tensor in shared.items() if tensor.is_meta]
            shared.update({key: torch.empty_like(shared[key], device="cpu") for key in absent})
            return {key: (spans[key].start, shared[key]) for key in absent}

        if self.size > 1:
            self._pass_on(offers, make_room)
        return shared

    def collect(
        self, work: Callable[[], Mapping[Corner, Tensor]], shapes: Mapping[str, Sequence[int]]
    ) -> dict[str, Tensor]:
        """Matrices of these shapes from all ranks' pieces of them. Only rank 0 gets any."""
        offers, wholes = self._offered(work), {}

        def make_room() -> dict[Corner, tuple[int, Tensor]]:
            targets = {}
            for corner, (source, piece) in offers.items() if self.rank == 0 else ():
                name, row, column = corner
                if source == 0 and piece.shape == tuple(shapes[name]):
                    wholes[name] = piece
                    continue
                if name not in wholes:
                    wholes[name] = piece.new_empty(shapes[name], device="cpu")
                target = wholes[name][row : row + len(piece), column : column + piece.shape[1]]
                if source == 0:
                    target.copy_(piece)
                targets[corner] = 0, target
            return targets

        self._pass_on({corner: offer for corner, offer in offers.items() if offer[0]}, make_room)
        return wholes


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

    def __init__(self, model: nn.Module, failure: type[Exception] = RuntimeError) -> None:
        super().__init__(_group_of(model) if isinstance(model, nn.Module) else None, failure)
