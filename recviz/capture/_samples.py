"""Bounded samples of a table's lookups, kept on the host."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from recviz import _native
from recviz._hashing import in_trace
from recviz._reuse import previous_of, reuse_distances
from recviz.capture._arrays import spread, take, where
from recviz.capture._log import Pieces
from recviz.run._record import Trace

_MOST_CHUNKS = 64
# A sample holds this many entries for each touched row, so that steps alone do not make it grow.
_TRAIL_PER_ROW, _LEAST_TRAIL = 4, 32768
_TRACE_PER_ROW, _LEAST_TRACE = 16, 16384
# A trace follows at most this many rows. With fewer than the least, the error of a cache's hit rate
# passes a point, so it forgets steps instead.
_MOST_ROWS, _LEAST_ROWS = 1 << 17, 1 << 15
# Of the entries that a trace forgets, the reuse distance is measured for this many at first, and
# in the long run for one in this many.
_FIRST_QUERIES, _QUERY_EVERY = 2048, 512


class TrailSampler:
    """Every `weight`-th lookup of each call, from a pseudo-random start.

    The sample depends on the calls alone, not on when they were counted.
    """

    def __init__(self, size: int) -> None:
        self.weight = 1
        self._size = size
        self._seen = 0
        self._chunks = [(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, np.uint32))]

    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The sampled ids, some of which may be out of range, and their steps."""
        ids, steps, tags = map(np.concatenate, zip(*self._chunks, strict=True))
        kept = tags & np.uint32(self.weight - 1) == 0
        self._chunks = [(ids[kept], steps[kept], tags[kept])]
        return self._chunks[0][:2]

    def add(self, ids: Tensor, pieces: Pieces, touched: int) -> None:
        self._seen += len(ids)
        size = min(max(_TRAIL_PER_ROW * touched, _LEAST_TRAIL), self._size)
        weight = min(max(1 << ((self._seen - 1) // size).bit_length(), self.weight), 1 << 31)
        if weight != self.weight or len(self._chunks) > _MOST_CHUNKS:
            self.weight = weight
            self.entries()
        phases = (
            pieces.serials.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
        ).astype(np.int64)
        firsts = -phases % weight
        taken = (pieces.sizes - firsts + weight - 1) // weight
        piece = np.repeat(np.arange(len(taken)), taken)
        within = (np.arange(len(piece)) - (taken.cumsum() - taken)[piece]) * weight + firsts[piece]
        at = (pieces.sizes.cumsum() - pieces.sizes)[piece] + within
        chosen = ids.index_select(0, torch.as_tensor(at, device=ids.device)).cpu().numpy()
        self._chunks.append(
            (chosen, pieces.steps[piece], (within + phases[piece]).astype(np.uint32))
        )


def _traced(rows: Tensor, pieces: Pieces, level: int) -> tuple[np.ndarray, np.ndarray]:
    """Steps and rows: each step's distinct rows that are `in_trace`, in order of first lookup."""
    if _native.serves(rows):
        starts = np.flatnonzero(np.diff(pieces.steps, prepend=-1))
        sizes, kept = np.add.reduceat(pieces.sizes, starts), np.empty(len(rows), np.int64)
        if level:
            _native.traced(rows, sizes, len(sizes), level, kept)
        count = _native.firsts(kept if level else rows, sizes, len(sizes), kept)
        return pieces.steps[starts].repeat(sizes), kept[:count].copy()
    steps = spread(pieces.steps, pieces.sizes, rows.device)
    if level:
        chosen = where(in_trace(rows, level))
        rows, steps = take(rows, chosen), take(steps, chosen)
    own_rows, own_steps = rows.cpu().numpy(), steps.cpu().numpy()
    previous = previous_of(own_rows)
    first = (previous < 0) | (own_steps.take(previous) != own_steps)
    return own_steps[first], own_rows[first]


class TraceSampler:
    """Keeps a Trace of at most `size` entries: first by following fewer rows, then fewer steps."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._level = self._joined_level = 0
        self._first_step = 0
        self._held = 0
        self._reuse: dict[int, float] = {}
        self._times_forgotten = 0
        self._chunks = [(np.zeros(0, np.int32), np.zeros(0, np.int64))]

    def add(self, rows: Tensor, pieces: Pieces, touched: int) -> None:
        """`rows` are global, and `touched` is how many distinct ones the table has had."""
        level = self._level
        while touched >> self._level > min(self._size // 16, _MOST_ROWS):
            self._level += 1
        self._chunks.append(_traced(rows, pieces, self._level))
        self._held += len(self._chunks[-1][0])
        if level != self._level or len(self._chunks) > _MOST_CHUNKS:
            self._join()
        most = min(max(_TRACE_PER_ROW * touched, _LEAST_TRACE), self._size)
        while self._held > most:
            steps_held = self._join()[0]
            cut = int(steps_held[-(most // 2)])
            spare_rows = touched >> self._level > min(self._size // 64, _LEAST_ROWS)
            if spare_rows or cut <= self._first_step:
                self._level += 1
                self._join()
            else:
                self._forget_before(cut)

    def _join(self) -> tuple[np.ndarray, np.ndarray]:
        chunks = self._chunks
        steps, rows = map(np.concatenate, zip(*chunks, strict=True)) if chunks[1:] else chunks[0]
        if self._level > self._joined_level:
            kept = np.flatnonzero(in_trace(rows, self._level))
            steps, rows, self._joined_level = steps.take(kept), rows.take(kept), self._level
        self._chunks, self._held = [(steps, rows)], len(rows)
        return steps, rows

    def _forget_before(self, step: int) -> None:
        steps, rows = self._chunks[0]
        start, cut = np.searchsorted(steps, [self._first_step, step]).tolist()
        previous = previous_of(rows[:cut])
        self._measure_reuse(previous, start)
        kept = np.ones(len(rows), dtype=bool)
        kept[previous[previous >= 0]] = False
        self._chunks, self._held = [(steps[kept], rows[kept])], int(kept.sum())
        self._first_step = step

    def _measure_reuse(self, previous: np.ndarray, start: int) -> None:
        """Measuring every entry would cost more than all the rest of tracking."""
        self._times_forgotten += 1
        scale, again = 1 << self._level, start + np.flatnonzero(previous[start:] >= 0)
        self._reuse[-1] = self._reuse.get(-1, 0) + (len(previous) - start - len(again)) * scale
        wanted = max(_FIRST_QUERIES // self._times_forgotten, len(again) // _QUERY_EVERY)
        count = min(wanted + 1, len(again))
        chosen = again[((np.arange(count) + 0.5) * len(again) / max(count, 1)).astype(int)]
        distances = reuse_distances(previous, chosen) * scale + scale // 2
        spare_bits = (np.frexp(distances)[1] - 7).clip(min=0)  # Within 1%, and few distinct values.
        rounded, times = np.unique(distances >> spare_bits << spare_bits, return_counts=True)
        for distance, some in zip(rounded.tolist(), times.tolist(), strict=True):
            self._reuse[distance] = self._reuse.get(distance, 0) + some * len(again) * scale / count

    def trace(self) -> Trace:
        steps, rows = self._join()
        reuse = np.array(sorted(self._reuse.items()), dtype=np.float64).reshape(-1, 2)
        distances, lookups = reuse[:, 0].astype(np.int64), reuse[:, 1].copy()
        return Trace(steps, rows, self._level, self._first_step, distances, lookups)
