"""The rectangles of a model's tables that each rank holds, and which rank answers for each."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from recviz.deploy._ranks import ModelRanks
from recviz.deploy._stream._format import StreamError, TableShape, dtype_name
from recviz.model import Table, Unreadable, discover, walk

# These are part of the format. Odd 64-bit multipliers, as signed integers.
_STEP = -0x61C8864680B583EB
_MIX = (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def checksum(*sums: Tensor | int) -> int:
    """Tensors of fingerprints and other checksums, added modulo 2**64."""
    return sum(s if isinstance(s, int) else int(s.sum()) for s in sums) % 2**64


def _fold(words: Tensor) -> Tensor:
    return words.bitwise_xor_((words >> 32).bitwise_and_(0xFFFFFFFF))


class Area(NamedTuple):
    table: str
    first_row: int
    rows: int
    first_column: int
    columns: int


class Shard(NamedTuple):
    """Methods take local rows on the CPU, and return tensors on the CPU."""

    area: Area
    shape: TableShape
    live: Tensor
    # Whether its own lookups rewrite rows.
    rewrites: bool = False
    # Whether it maps ids to rows, and so must never lag.
    remaps: bool = False

    def blocks(self, count: int) -> Iterator[slice]:
        # On a CPU, 2**15 words stay in cache through the hash's passes. They are also too few for
        # torch to use its threads, which wait for each other at every pass on a busy host.
        size = 1 << (18 if self.live.device.type == "cpu" else 25)
        rows = max(size // (self.area.columns * self.live.element_size()), 1)
        return (slice(start, min(start + rows, count)) for start in range(0, count, rows))

    def read(self, ids: Tensor) -> Tensor:
        return self.live.index_select(0, ids.to(self.live.device)).cpu()

    def within(self, ids: Tensor) -> slice:
        """Which of these rising global ids it holds."""
        bounds = ids.new_tensor([self.area.first_row, self.area.first_row + self.area.rows])
        return slice(*torch.searchsorted(ids, bounds).tolist())

    def fingerprints(self, ids: Tensor | None = None, values: Tensor | None = None) -> Tensor:
        """An int64 for each row (all, by default), as it is or if it held `values`.

        It is a sum over the row's 8-byte words of a hash of the word and its place in the table,
        so the fingerprints of a table's shards add up to the same checksum however it is cut.
        """
        area, size, device = self.area, self.live.element_size(), self.live.device
        count = area.rows if ids is None else len(ids)
        words_per_row = -(-self.shape.dim * size // 8)
        columns = torch.arange(-(-area.columns * size // 8), device=device)
        columns = (columns + area.first_column * size // 8 + 1) * _STEP
        result = torch.empty(count, dtype=torch.int64, device="cpu")
        for block in self.blocks(count):
            if ids is None:
                rows, stored = (
                    torch.arange(block.start, block.stop, device=device),
                    self.live[block],
                )
            else:
                rows = ids[block].to(device)
                stored = self.live[rows] if values is None else values[block].to(device)
            raw = stored.reshape(-1).contiguous().view(torch.uint8).view(len(rows), -1)
            if raw.shape[1] % 8 or raw.storage_offset() % 8 or raw.data_ptr() % 8:
                raw = functional.pad(raw, (0, -raw.shape[1] % 8)).clone()
            words = ((rows + area.first_row) * words_per_row * _STEP)[:, None] + columns
            words.bitwise_xor_(raw.view(torch.int64))
            for multiplier in _MIX:
                _fold(words).mul_(multiplier)
            result[block] = _fold(words).sum(dim=1)
        return result


def _refusal(name: str, reason: object) -> ValueError:
    return ValueError(
        f"{name!r} cannot be streamed: {reason}. Pass skip=[{name!r}] to stream the rest."
    )


def _shards_of(table: Table) -> Iterator[Shard]:
    try:
        parts = table.parts() if table.held else []
    except Unreadable as error:
        raise _refusal(table.name, error) from None
    for part, (start, stop) in zip(parts, table.columns, strict=False):
        if not part.is_floating_point():
            raise _refusal(table.name, "it is quantized, and streams carry float rows")
        if part.is_meta:
            raise _refusal(table.name, "it is on the meta device, and has no weights yet")
        if start * part.element_size() % 8:
            raise _refusal(table.name, "a column shard starts off a multiple of 8 bytes")
        area = Area(table.name, table.first_row, table.held, start, stop - start)
        shape = TableShape(table.rows, table.dim, dtype_name(part.dtype))
        yield Shard(area, shape, part.detach(), table.rewrites)


def _remappings(model: nn.Module, skip: Sequence[str]) -> Iterator[Shard]:
    """Managed-collision modules' buffers: without them, a replica would read the wrong rows."""
    library = sys.modules.get("torchrec.modules.mc_modules")
    if library is None:
        return
    modules = {place.path: place.module for place in walk(model)}
    for path, module in modules.items():
        if not isinstance(module, library.ManagedCollisionModule):
            continue
        table = path.rpartition(".")[2]
        if any(f".{part}." in f".{path}." or part.endswith(f".{table}") for part in skip):
            continue
        collection = modules.get(path.rsplit(".", 2)[0])
        if getattr(getattr(collection, "_env", None), "world_size", 1) > 1:
            raise _refusal(table, "its managed-collision map from ids to rows differs on each rank")
        for key, buffer in module.state_dict().items():
            if isinstance(buffer, Tensor) and buffer.numel():
                live = buffer.view(buffer.shape[0] if buffer.dim() else 1, -1)
                area = Area(f"{path}.{key}", 0, live.shape[0], 0, live.shape[1])
                shape = TableShape(area.rows, area.columns, dtype_name(live.dtype))
                yield Shard(area, shape, live, remaps=True)


def survey(model: nn.Module, skip: Sequence[str]) -> list[Shard]:
    """The model's shards as it is now. Raises if any lookup would be left stale."""
    found = discover(model, skip)
    for name, reason in found.unsupported.items():
        raise _refusal(name, f"it is a {reason}")
    shards = [shard for table in found.tables for shard in _shards_of(table)]
    return shards + list(_remappings(model, skip))


class StreamRanks(ModelRanks):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, StreamError)

    def divide(
        self, find: Callable[[], Sequence[Shard]]
    ) -> tuple[dict[str, TableShape], set[Area]]:
        """All ranks' tables, and the areas that this rank is the first to hold."""
        shapes: dict[str, TableShape] = {}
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
