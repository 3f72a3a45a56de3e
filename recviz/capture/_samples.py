"""Bounded samples of a table's lookups, kept on the host."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from recviz._hashing import SPREAD, in_trace
from recviz.capture._log import Pieces
from recviz.capture._rows import where
from recviz.run._record import Trace

_MOST_CHUNKS = 64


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

    def add(self, ids: Tensor, pieces: Pieces) -> None:
        self._seen += len(ids)
        weight = min(1 << ((self._seen - 1) // self._size).bit_length(), 1 << 31)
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


def _first_in_each_step(rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A mask over lookups that are in step order."""
    # Sorting a hash with the position in its low bits is several times faster than an argsort.
    keys = (rows * SPREAD) & ~0xFFFFFFFF | np.arange(len(rows))
    keys.sort()
    order = keys & 0xFFFFFFFF
    rows, steps = rows[order], steps[order]
    first = np.ones(len(rows), dtype=bool)
    first[order[1:]] = (rows[1:] != rows[:-1]) | (steps[1:] != steps[:-1])
    return first


class TraceSampler:
    """Keeps a Trace of at most `size` entries: first by following fewer rows, then fewer steps."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._level = 0
        self._first_step = 0
        self._held = 0
        self._chunks = [(np.zeros(0, np.int32), np.zeros(0, np.int64))]

    def add(self, rows: Tensor, steps: Tensor, in_order: bool, touched: int) -> None:
        """`rows` are global, and `touched` is how many distinct ones the table has had."""
        level = self._level
        while touched >> self._level > self._size // 8:
            self._level += 1
        if self._level:
            chosen = where(in_trace(rows, self._level))
            rows, steps = rows.index_select(0, chosen), steps.index_select(0, chosen)
        own_rows, own_steps = rows.cpu().numpy(), steps.cpu().numpy()
        if not in_order:
            order = own_steps.argsort(kind="stable")
            own_rows, own_steps = own_rows[order], own_steps[order]
        first = _first_in_each_step(own_rows, own_steps)
        self._chunks.append((own_steps[first], own_rows[first]))
        self._held += len(self._chunks[-1][0])
        if level != self._level or len(self._chunks) > _MOST_CHUNKS:
            self._join()
        while self._held > self._size:
            steps_held = self._join()[0]
            middle = int(steps_held[len(steps_held) // 2])
            # Below about 8,000 rows the curve's error passes a point, so steps go instead.
            if touched >> self._level > self._size // 64 or middle <= self._first_step:
                self._level += 1
                self._join()
            else:
                self._forget_before(middle)

    def _join(self) -> tuple[np.ndarray, np.ndarray]:
        steps, rows = map(np.concatenate, zip(*self._chunks, strict=True))
        if self._level:
            kept = in_trace(rows, self._level)
            steps, rows = steps[kept], rows[kept]
        self._chunks, self._held = [(steps, rows)], len(rows)
        return steps, rows

    def _forget_before(self, step: int) -> None:
        steps, rows = self._chunks[0]
        cut = int(np.searchsorted(steps, step))
        last = _first_in_each_step(rows[:cut][::-1], np.zeros(cut, np.int32))[::-1]
        kept = np.append(last, np.ones(len(rows) - cut, dtype=bool))
        self._chunks, self._held = [(steps[kept], rows[kept])], int(kept.sum())
        self._first_step = step

    def trace(self) -> Trace:
        steps, rows = self._chunks[0] if len(self._chunks) == 1 else self._join()
        return Trace(steps, rows, self._level, self._first_step)
