"""Shares the user's `memory` among a tracker's buffers, counts and copies of weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from recviz.capture._adapters._base import Table
from recviz.capture._guard import world
from recviz.capture._rows import RowStore

_LEAST = 64_000
# A counted row's slot and its entry in a direct map.
_COUNT_BYTES = 36
# Thinning a store this small frees nothing that matters.
_TINY_STORE = 64


class Budget:
    def __init__(self, limit: int, tables: Sequence[Table]) -> None:
        if limit < _LEAST:
            raise ValueError(f'memory={limit:,} bytes is too little. Give at least "64KB".')
        # Past 64 MB, a longer buffer makes counting no cheaper.
        self.log_bytes = min(limit // 16, 64 << 20)
        self.direct_rows = min(limit // 8 // 4 // len(tables), 1 << 22)
        self.counts: list[RowStore] = []
        self.baselines: list[RowStore] = []
        self._tables = tables
        self._limit = limit
        # The eighth left out is for the buffer and the samples of lookups.
        self._room = limit - limit // 8

    def sample_size(self, table: Table) -> int:
        """Entries in one table's trace. With a trail of a quarter as many, each takes 16 bytes."""
        size = self._limit // 16 // 16 // len(self._tables)
        # The ranks that share a table's lookups share its sample, which bounds the merged run.
        if table.held < table.rows or table.is_replica:
            size = min(size, max(size // world()[1], 8192))
        return max(size, 256)

    def plan_copies(self, sizes: Mapping[Table, int]) -> set[Table]:
        """Which tables, of these sizes in bytes, to copy whole. Counts have first claim."""
        counts = sum(table.held for table in self._tables) * _COUNT_BYTES
        spare = self._room - min(counts, self._room // 2)
        if sum(sizes.values()) > spare:
            spare //= 2  # The other half is for the touched rows of the tables left over.
        chosen = set()
        for table in sorted(sizes, key=sizes.__getitem__):
            if sizes[table] > spare:
                break
            spare -= sizes[table]
            self._room -= sizes[table]
            chosen.add(table)
        return chosen

    def make_room(self, asker: RowStore, more: int) -> None:
        """Thin stores until `more` bytes fit, or `asker` was thinned. Drift gives way first."""
        stores = (*self.baselines, *self.counts)
        while sum(store.nbytes for store in stores) + more > self._room:
            sizes = {store: store.nbytes for store in stores}
            sizes[asker] += more
            drift_first = sum(sizes[store] for store in self.baselines) > self._room // 8
            pools = (self.baselines, self.counts) if drift_first else (self.counts, self.baselines)
            for pool in pools:
                able = [
                    s for s in pool if s.size > _TINY_STORE or (s is asker and self._big(s, more))
                ]
                if able:
                    break
            else:
                return
            victim = max(able, key=sizes.__getitem__)
            victim.thin()
            if victim is asker:
                return

    def _big(self, store: RowStore, more: int) -> bool:
        """Whether an all but empty store is about to take in enough to matter."""
        return more > self._room // 16 and store.level < 32
