"""Counts each id of a table that remaps ids, for a sample of the rows that they come to."""

from __future__ import annotations

import threading

import numpy as np

from recviz.count._hashing import in_sample, mix
from recviz.count._rows import RowStore
from recviz.count._summary import NO_ID, IdPairs
from recviz.count._table import distinct

# Fewer rows than this say too little of the others, so the sample stops thinning at so many.
_LEAST_ROWS = 16
_KEYS = (1 << 62) - 1


def _key(ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return mix(mix(ids) + rows) & _KEYS


class PairCounts:
    """Holds about `most` pairs of an id and its row. Any thread may use it."""

    def __init__(self, most: int, padding: int | None) -> None:
        self._padding = padding
        self._most, self._halvings, self._is_full = most, 0, False
        self._store = RowStore(_KEYS + 1, [("id", "i8"), ("to", "i8"), ("lookups", "i8")], 0)
        self._lock = threading.Lock()

    def add(self, ids: np.ndarray, rows: np.ndarray) -> None:
        with self._lock:
            if self._halvings or self._padding is not None:
                sampled = np.flatnonzero(in_sample(rows, self._halvings) & (rows != self._padding))
                ids, rows = ids[sampled], rows[sampled]
            slots = self._store.find(_key(ids, rows))
            if len(new := np.flatnonzero(slots < 0)):
                slots[new] = self._admit(ids[new] if not self._is_full else NO_ID, rows[new])
            np.add.at(self._store.records["lookups"], slots, 1)
            while self._store.size > self._most and not self._is_full:
                self._thin()

    def _admit(self, ids: np.ndarray | int, rows: np.ndarray) -> np.ndarray:
        store, keys = self._store, _key(np.broadcast_to(ids, len(rows)), rows)
        store.add(distinct(keys[store.find(keys) < 0]))["lookups"] = 0
        slots = store.find(keys)
        store.records["id"][slots], store.records["to"][slots] = ids, rows
        return slots

    def _thin(self) -> None:
        records = self._store.records
        kept = records[in_sample(records["to"], self._halvings + 1)]
        self._is_full = len(distinct(kept["to"])) < _LEAST_ROWS
        if not self._is_full:
            self._halvings += 1
            self._store.clear()
            self._store.add(kept["row"])[:] = kept

    def pairs(self) -> IdPairs:
        with self._lock:
            records = self._store.records
            ids, rows, lookups = (records[name].copy() for name in ("id", "to", "lookups"))
            return IdPairs(ids, rows, lookups, self._halvings)
