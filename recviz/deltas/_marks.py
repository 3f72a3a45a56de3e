"""Notes which rows a module's calls look up, for all its tables at once and without any wait."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, zip_longest

import numpy as np
import torch
from torch import Tensor

from recviz import _native
from recviz._native import address
from recviz.model import Call, Source, Table, where
from recviz.model._tensors import beside

# On the CPU, a larger table is mostly untouched, and a list of its touched rows is cheaper.
_MOST_ROWS = 1 << 24


class Marks:
    """For calls on one device. The `tables` are those of the source that it covers."""

    def __init__(self, source: Source, like: Tensor) -> None:
        self.tables = [
            t for t in source.tables if t.held and (like.is_cuda or t.held <= _MOST_ROWS)
        ]
        self._source = source
        self._keys: tuple[str, ...] | None = None

    def add(self, call: Call) -> None:
        raise NotImplementedError

    def take(self) -> dict[Table, Tensor]:
        """Each table's rising rows since the last call."""
        raise NotImplementedError

    def _routes(self, keys: tuple[str, ...]) -> list[tuple[int, Table]]:
        covered, routes = set(self.tables), self._source.routes(keys)
        return [(r.position, table) for r in routes for table in r.tables if table in covered]


def marks_for(source: Source, like: Tensor) -> Marks:
    return (_Bits if _native.built and like.is_cpu else _Flags)(source, like)


class _Bits(Marks):
    """A bit for each row, set by one compiled call."""

    def __init__(self, source: Source, like: Tensor) -> None:
        super().__init__(source, like)
        self._bits = {table: np.zeros(table.held // 64 + 1, np.uint64) for table in self.tables}

    def add(self, call: Call) -> None:
        if call.keys != self._keys:
            routes = [
                (position, table.held, table.redirects - 1, address(self._bits[table]))
                for position, table in self._routes(call.keys)
            ]
            self._packed_routes, self._keys = np.array(routes, np.int64), call.keys
        ids, padding = call.ids.long().contiguous(), self._source.padding
        ids = ids if padding is None else ids.masked_fill(ids == padding, -1)
        edges = np.array([0, *accumulate(call.ids_per_key())], np.int64)
        _native.mark(
            ids.data_ptr(),
            len(ids),
            address(edges),
            address(self._packed_routes),
            len(self._packed_routes),
        )

    def take(self) -> dict[Table, Tensor]:
        taken = {}
        for table, bits in self._bits.items():
            count = _native.unmark(address(bits), len(bits), 0)
            taken[table] = torch.empty(count, dtype=torch.int64, device="cpu")
            _native.unmark(address(bits), len(bits), taken[table].data_ptr())
        return taken


class _Flags(Marks):
    """A byte for each row, and one at each end of a table for the ids that are out of range."""

    def __init__(self, source: Source, like: Tensor) -> None:
        super().__init__(source, like)
        *firsts, self._size = accumulate((table.held + 2 for table in self.tables), initial=2)
        self._first = dict(zip(self.tables, firsts, strict=True))
        self._flags: Tensor | None = None
        self._strides: Sequence[int] | None = None

    def _layers(self, keys: tuple[str, ...]) -> Tensor:
        """[tables of one key, keys + 1, 3]: where row 0 is, and the least and greatest place."""
        by_key: list[list[tuple[int, int, int]]] = [[] for _ in range(len(keys) + 1)]
        for position, table in self._routes(keys):
            first = self._first[table]
            by_key[position].append((first, first - 1, first + table.held))
        layers = list(zip_longest(*by_key, fillvalue=(0, 0, 0)))
        return torch.tensor(layers, dtype=torch.int64, device="cpu")

    def add(self, call: Call) -> None:
        ids, padding = call.ids, self._source.padding
        if self._flags is None:
            self._flags = ids.new_zeros(self._size, dtype=torch.bool)
        if call.keys != self._keys:
            self._places, self._keys = beside(ids, self._layers(call.keys)).unbind(), call.keys
        ids = ids if padding is None else ids.masked_fill(ids == padding, -1)
        key: Tensor | slice = slice(1)
        if len(call.keys) > 1 and call.lengths is not None:
            if call.strides != self._strides:
                bags = torch.tensor([*accumulate(call.strides)], device="cpu")
                self._bags, self._strides = beside(ids, bags), call.strides
            ends = torch.nn.functional.pad(call.lengths.cumsum(0), (1, 0))[self._bags]
            key = torch.bucketize(torch.arange(len(ids), device=ids.device), ends, right=True)
        for places in self._places:
            first, least, greatest = places[key].unbind(1)
            self._flags.index_fill_(0, (first + ids).clamp_(least, greatest), True)

    def take(self) -> dict[Table, Tensor]:
        flags, self._flags, taken = self._flags, None, {}
        for table, first in self._first.items() if flags is not None else ():
            assert flags is not None
            if table.redirects:
                flags[first] |= flags[first - 1] | flags[first + table.held]
            taken[table] = where(flags[first : first + table.held])
        return taken
