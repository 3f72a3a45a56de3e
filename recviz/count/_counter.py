"""Counts the ids of all tables in one compiled call, within a number of bytes."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from recviz import _native
from recviz._native import address
from recviz.count import _fallback
from recviz.count._rows import RowStore
from recviz.count._samples import BATCH
from recviz.count._table import SPARED, Shape, TableCounts

# Starting a thread is worth it for this many ids.
_IDS_PER_THREAD = 1 << 18


def spare_cores() -> int:
    """This process's share of the machine's cores, less the one that trains."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (cores or 1) // max(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1) - 1


def _threads_for(pieces: np.ndarray) -> int:
    wanted = int((pieces[:, 2] - pieces[:, 1]).sum()) // _IDS_PER_THREAD
    return min(wanted, spare_cores()) if wanted > 1 else 1


def can_thin(store: RowStore, watched: int) -> bool:
    """Whether thinning would free anything that matters, given the rows that it spares."""
    return bool(store.size > 2 * SPARED + watched and store.halvings < 48)


class Counter:
    """One thread at a time may use it."""

    def __init__(self, shapes: Sequence[Shape], room: int, direct_rows: int) -> None:
        """Past `room` bytes, the largest table keeps counts for half as many rows."""
        self.tables = [TableCounts(shape, direct_rows) for shape in shapes]
        self.nbytes = sum(table.store.nbytes for table in self.tables)
        self._room = room
        self._addresses = np.array(list(map(ctypes.addressof, self.tables)), np.int64)

    def count(self, ids: np.ndarray, pieces: np.ndarray) -> None:
        """Each line of `pieces` is a table's index, the start and stop of its `ids`, their step,
        1 in eval mode, the padding row or -1, and 1 if they cannot train their rows. All are int64.
        """
        if not _native.built:
            return self._count_in_numpy(ids, pieces)
        threads, edges = _threads_for(pieces), [0, len(pieces)]
        if threads > 1:
            pieces = pieces[pieces[:, 0].argsort(kind="stable")]
            edges[1:1] = (1 + np.flatnonzero(np.diff(pieces[:, 0]))).tolist()
        spans, arrays = np.array(list(pairwise(edges))), map(address, (self._addresses, pieces))
        count = partial(_native.count, *arrays)
        while len(spans):
            count(address(spans), len(spans), address(ids), len(ids), min(threads, len(spans)))
            spans = spans[spans[:, 0] < spans[:, 1]]
            for index, _, _, step, *_ in pieces[spans[:, 0]].tolist():
                self._make_room(self.tables[index], step)

    def _count_in_numpy(self, ids: np.ndarray, pieces: np.ndarray) -> None:
        for index, start, stop, step, *flags in pieces.tolist():
            table = self.tables[index]
            table.make_room(step)
            for first in range(start, stop, _fallback.CHUNK):
                some = ids[first : min(first + _fallback.CHUNK, stop)]
                _fallback.count(table, some, (step, *flags), self._grow)
                self._make_room(table, step)

    def _make_room(self, table: TableCounts, step: int) -> None:
        if table.store.halvings:
            before = table.store.nbytes
            table.admit_contenders()
            self.nbytes += table.store.nbytes - before
        while not table.store.has_room(BATCH):
            self._grow(table, BATCH)
        table.make_room(step)

    def _grow(self, table: TableCounts, more: int) -> None:
        """Give the table room for `more` rows, or else thin the largest table once."""
        store = table.store
        capacity = store.capacity_for(more)
        extra = store.bytes_at(capacity) - store.nbytes
        if self.nbytes + extra > self._room:
            able = [t for t in self.tables if can_thin(t.store, len(t.shape.watched))]
            if able:
                largest = max(able, key=lambda t: t.store.nbytes + extra * (t is table))
                self.nbytes -= largest.store.nbytes
                largest.thin()
                self.nbytes += largest.store.nbytes
                return
        store.reserve(capacity)
        self.nbytes += extra
