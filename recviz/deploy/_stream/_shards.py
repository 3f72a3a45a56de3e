"""The rectangles of a model's tensors that each rank holds, and which rank answers for each."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parameter import is_lazy

from recviz import _native
from recviz._errors import warn
from recviz._names import listing, unknown_table
from recviz.deploy._layout import has_extra_state
from recviz.deploy._ranks import ModelRanks
from recviz.deploy._stream._format import StreamError, TableShape, dtype_name
from recviz.model import KERNEL_PACKAGES, ModelTables, Place, Table, Unreadable, discover, walk
from recviz.model._tensors import row_source, take_rows

# These are part of the format. Odd 64-bit multipliers, as signed integers.
_STEP = -0x61C8864680B583EB
_MIX = (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)
# A dense tensor of up to this many bytes is one row, and so is sent whole or not at all.
SMALL = 1 << 20
# Hashing fewer bytes than this is not worth a thread.
_THREAD_BYTES = 1 << 22


def checksum(*sums: Tensor | int) -> int:
    """Tensors of fingerprints and other checksums, added modulo 2**64."""
    return sum(s if isinstance(s, int) else int(s.sum()) for s in sums) % 2**64


def _on_threads(work: Callable[[int, int], None], count: int, threads: int) -> None:
    if threads < 2:
        return work(0, count)
    edges = [count * part // threads for part in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, edges, edges[1:]))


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
    # Rows along its first axis. A dense tensor may have more or fewer than two.
    live: Tensor
    # Whether its own lookups rewrite rows.
    rewrites: bool = False
    # If not, it is a dense tensor or a map from ids to rows, which `top_k` never holds back.
    is_table: bool = True
    # Changes when it is replaced, or written to in a way that autograd notices. `write` is not one.
    stamp: object = None

    def blocks(self, count: int) -> Iterator[slice]:
        # On a CPU, 2**15 words stay in cache through the hash's passes. They are also too few for
        # torch to use its threads, which wait for each other at every pass on a busy host.
        size = 1 << (18 if self.live.device.type == "cpu" else 25)
        rows = max(size // (self.area.columns * self.live.element_size()), 1)
        return (slice(start, min(start + rows, count)) for start in range(0, count, rows))

    def read(self, ids: Tensor) -> Tensor:
        return take_rows(self.live, ids).reshape(len(ids), self.area.columns).cpu()

    def write(self, ids: Tensor, values: Tensor) -> None:
        live = self.live
        for block in self.blocks(len(ids)):
            live[ids[block].to(live.device)] = (
                values[block].to(live.device).view(-1, *live.shape[1:])
            )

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
        first_word = area.first_column * size // 8
        result = torch.empty(count, dtype=torch.int64, device="cpu")
        given = self.live if ids is None else self.read(ids) if values is None else values
        if source := row_source(given):
            (start, stride, width), listed = source, None if ids is None else ids.contiguous()

            def fill(first: int, stop: int) -> None:
                rows = (
                    (0, area.first_row + first)
                    if listed is None
                    else (listed[first:].data_ptr(), area.first_row)
                )
                values = start + first * stride, stride, width
                place = rows[0], stop - first, rows[1], words_per_row, first_word
                _native.fingerprint(*values, *place, result[first:].data_ptr())

            _on_threads(fill, count, min(torch.get_num_threads(), given.nbytes // _THREAD_BYTES))
            return result
        columns = (
            torch.arange(-(-area.columns * size // 8), device=device) + first_word + 1
        ) * _STEP
        for block in self.blocks(count):
            rows = torch.arange(block.start, block.stop) if ids is None else ids[block]
            rows, stored = rows.to(device), given[block].to(device)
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


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _shards_of(table: Table) -> Iterator[Shard]:
    if not table.trains:
        raise ValueError(
            f"{table.name!r} is quantized or compressed, and streams carry float rows. Stream into "
            "a float replica, and make the served model from that again with `compress`, or with "
            "`save_pruned` and `load_pruned`. To leave this table as it is, pass "
            f"skip=[{table.name!r}]."
        )
    try:
        parts = table.parts() if table.held else []
    except Unreadable as error:
        raise _refusal(table.name, error) from None
    for part, (start, stop) in zip(parts, table.columns, strict=False):
        if part.is_meta:
            raise _refusal(table.name, "it is on the meta device, and has no weights yet")
        if start * part.element_size() % 8:
            raise _refusal(table.name, "a column shard starts off a multiple of 8 bytes")
        area = Area(table.name, table.first_row, table.held, start, stop - start)
        shape = TableShape(table.rows, table.dim, dtype_name(part.dtype))
        parameter = table.parameter()
        stamp = _stamp(part if parameter is None else parameter)
        yield Shard(area, shape, part.data, table.rewrites, stamp=stamp)


def _is_in(part: str, name: str) -> bool:
    return f".{part}." in f".{name}."


def _other_tensors(model: nn.Module, found: ModelTables) -> Iterator[tuple[Place, str, Tensor]]:
    """What the `state_dict` has besides tables, each under its first name."""

    def has_kernels(place: Place) -> bool:
        kinds = (kind.__module__ for kind in type(place.module).__mro__)
        return any(kind.startswith(KERNEL_PACKAGES) for kind in kinds) and (
            place.path in found.modules or place.name in found.unsupported
        )

    seen = set(found.owners)
    for place in walk(model, lambda place, _: not has_kernels(place)):
        module = place.module
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_state = key not in module._non_persistent_buffers_set and not has_kernels(place)
            if tensor is not None and is_state and id(tensor) not in seen:
                seen.add(id(tensor))
                yield place, place.below(key), tensor


def _remapped_table(place: Place) -> str | None:
    """If it is a managed-collision module: without its buffers, a replica reads the wrong rows."""
    library = sys.modules.get("torchrec.modules.mc_modules")
    if library is None or not isinstance(place.module, library.ManagedCollisionModule):
        return None
    return place.path.rpartition(".")[2]


def _is_divided(place: Place, model: nn.Module) -> bool:
    collection = next(p.module for p in walk(model) if p.path == place.path.rsplit(".", 2)[0])
    return bool(getattr(getattr(collection, "_env", None), "world_size", 1) > 1)


def _other_shard(name: str, tensor: Tensor, dense: bool) -> Shard:
    live = tensor.data
    live = live[None] if not live.dim() or (dense and live.nbytes <= SMALL) else live
    area = Area(name, 0, len(live), 0, live[0].numel())
    shape = TableShape(area.rows, area.columns, dtype_name(live.dtype), dense)
    live = live.view(area.rows, -1) if live.is_contiguous() else live
    return Shard(area, shape, live, is_table=False, stamp=_stamp(tensor))


def survey(model: nn.Module, skip: Sequence[str], warns: bool = False) -> list[Shard]:
    """The model's shards as it is now. Raises if any that can learn would be left stale."""
    found = discover(model)
    others = list(_other_tensors(model, found))
    tables = [name for t in found.tables for name in (t.name, *t.aliases)] + [*found.unsupported]
    for part in skip:
        if not any(_is_in(part, name) for name in (*tables, *(name for _, name, _ in others))):
            raise unknown_table(part, [*tables, *(name for _, name, _ in others)])
    if skipped := [part for part in skip if any(_is_in(part, name) for name in tables)]:
        found = discover(model, skipped)
    for name, reason in found.unsupported.items():
        raise _refusal(name, f"it is a {reason}")
    shards, stale = [shard for table in found.tables for shard in _shards_of(table)], []
    for place, name, tensor in others:
        table = _remapped_table(place)
        if any(_is_in(part, name) or (table and part.endswith(f".{table}")) for part in skip):
            continue
        if table and _is_divided(place, model):
            raise _refusal(table, "its managed-collision map from ids to rows differs on each rank")
        if not _is_ordinary(tensor):
            if tensor.requires_grad:
                raise _refusal(name, "it is distributed, sparse or has no values yet")
            stale.append(name)
        elif tensor.numel():
            shards.append(_other_shard(name, tensor, dense=not table))
    if warns:
        stale += [
            place.name
            for place in walk(model)
            if has_extra_state(place.module) and not any(_is_in(part, place.name) for part in skip)
        ]
    if warns and stale:
        warn(
            f"The state of {listing(stale)} is not in ordinary tensors, and is not streamed. If it "
            "changes, send it yourself. List it in `skip` to silence this."
        )
    return shards


def _is_ordinary(tensor: Tensor) -> bool:
    is_plain = (
        not is_lazy(tensor) and type(tensor.data) is Tensor and tensor.layout == torch.strided
    )
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_complex())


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
