"""Shares the user's `memory` among a tracker's buffer, counts, samples and starting values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from recviz.count._features import sample_size
from recviz.count._summary import HEAVY
from recviz.count._table import Shape
from recviz.model import Table, world

_LEAST = 64_000
# A counted row's record and its entry in a direct map.
_COUNT_BYTES = 36
# What a table may hold whatever its size: its heatmap, histogram, history and heavy rows.
_FIXED_BYTES = 400_000
# A watched row's history, and how many rows may be watched however little `memory` is.
_WATCH_BYTES, _LEAST_WATCHED = 5000, 1000
# How many weights, over all tables, one checkpoint compares.
_CHECKPOINT_VALUES = 1 << 20


def most_watched(memory: int) -> int:
    return max(memory // 8 // _WATCH_BYTES, _LEAST_WATCHED)


class Budget:
    def __init__(self, limit: int, tables: Sequence[Table], watched: int) -> None:
        if limit < _LEAST:
            raise ValueError(f'memory={limit:,} bytes is too little. Give at least "64KB".')
        self._limit, self._tables = limit, tables
        # A longer queue would only hide for longer that counting cannot keep up.
        self.buffer_bytes = min(limit // 16, 64 << 20)
        self.direct_rows = min(limit // 8 // 4 // len(tables), 1 << 22)
        # Of an id and its row, in a table that remaps ids. One takes about 50 bytes.
        self.most_pairs = min(max(limit // 64 // 50 // len(tables), 1024), 1 << 17)
        # For counts and starting values. The eighth left out is for the buffer and the samples.
        fixed = (_FIXED_BYTES + 24 * sample_size(limit, len(tables))) * len(tables)
        # Health keeps the values of two checkpoints' rows, while a third's wait to be measured.
        fixed += sum((12 * t.dim + 24) * min(self._sampled(t) + HEAVY, t.held) for t in tables)
        fixed += _WATCH_BYTES * watched
        self.room = max(limit - limit // 8 - fixed, limit // 2)

    def _sampled(self, table: Table) -> int:
        """The most rows in the sample that a checkpoint reads."""
        values = min(_CHECKPOINT_VALUES, self._limit // 128)
        return min(max(values // len(self._tables) // max(table.dim, 1), 512), 4096)

    def shape(self, table: Table, watched: np.ndarray) -> Shape:
        # An entry of the trace takes 16 bytes, and there are half as many sampled lookups.
        trace = self._limit // 16 // 24 // len(self._tables)
        # The ranks that share a table's lookups share its sample, which bounds the merged run.
        if table.held < table.rows or table.is_replica:
            trace = min(trace, max(trace // world()[1], 8192))
        sizes = self._sampled(table), max(trace, 256)
        return Shape(table.rows, table.first_row, table.held, watched, *sizes)

    def left_by_counts(self) -> int:
        """What starting values can count on: counts may take up to half of the room."""
        counts = sum(table.held for table in self._tables) * _COUNT_BYTES
        return self.room - min(counts, self.room // 2)

    def plan_copies(self, sizes: Mapping[Table, int]) -> set[Table]:
        """Which tables, of these sizes in bytes, to copy whole. Counts have first claim."""
        spare = self.left_by_counts()
        if sum(sizes.values()) > spare:
            spare //= 2  # The other half is for the touched rows of the tables left over.
        chosen = set()
        for table in sorted(sizes, key=sizes.__getitem__):
            if sizes[table] > spare:
                break
            spare -= sizes[table]
            self.room -= sizes[table]
            chosen.add(table)
        return chosen
