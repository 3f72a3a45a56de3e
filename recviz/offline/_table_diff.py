"""Compares one table's two matrices, in one pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz.analysis._change import ChangedRows, TableChange, health_of_change
from recviz.count._records import DriftPoint, Labels, Vectors, drift_point
from recviz.count._samplers import in_even_sample, least
from recviz.offline._matrix import Matrix

# Values in a chunk. Both sides and their difference then stay in a core's own cache.
_CHUNK = 1 << 18
_MOVED, _EXAMPLES, _LINE_BYTES = 100, 5, 24
# So many of those that moved most are kept, whether they are finite or not.
SURE_MOST = _MOVED // 2
_LEAST_SAMPLE, _SAMPLE_VALUES = 4096, 1 << 22


class Chunk(NamedTuple):
    first_row: int
    before: np.ndarray
    after: np.ndarray
    # Counted from `first_row`: those that changed, and those that are not finite now.
    changed: ChangedRows
    broken: np.ndarray


def _chunk_rows(dim: int) -> int:
    return max(_CHUNK // dim, 1)


def _floats(values: Tensor) -> np.ndarray:
    return (values if values.dtype == torch.float64 else values.float()).numpy()


def _figures(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    moved = new - old
    pairs = (moved, moved), (old, new), (old, old), (new, new)
    figures = np.stack([np.einsum("ij,ij->i", *pair) for pair in pairs])
    # Squares that float32 cannot hold are worked out again.
    squares = figures[[0, 2, 3]]
    odd = np.flatnonzero(~((squares.min(axis=0) > 1e-30) & (squares.max(axis=0) < 1e37)))
    figures[[0, 2, 3]] = np.sqrt(squares)
    figures[1] = (figures[1] / figures[2] / figures[3]).clip(-1, 1)
    if len(odd) and old.dtype != np.float64:
        figures[:, odd] = _figures(old[odd].astype(np.float64), new[odd].astype(np.float64))
    return figures


def _compared(first_row: int, before: np.ndarray, after: np.ndarray) -> Chunk:
    with np.errstate(all="ignore"):
        rows, broken = np.flatnonzero((before != after).any(axis=1)), np.zeros(0, np.int64)
        if not np.isfinite(np.einsum("ij,ij->", after, after)):
            broken = np.flatnonzero(~np.isfinite(after).all(axis=1))
            old, new = before[broken], after[broken]
            rows = np.setdiff1d(rows, broken[((old == new) | np.isnan(old) & np.isnan(new)).all(1)])
        both = (
            side if len(rows) == len(side) else side.take(rows, axis=0) for side in (before, after)
        )
        return Chunk(first_row, before, after, ChangedRows(rows, _figures(*both)), broken)


def chunks(before: Matrix, after: Matrix) -> Iterator[Chunk]:
    """Over the rows of `before`. Each one's values last until the next."""
    (rows, dim), readers = before.shape, (before.reader(), after.reader())
    for start in range(0, rows, size := _chunk_rows(dim)):
        yield _compared(start, *(_floats(read(start, min(start + size, rows))) for read in readers))


def joined(parts: list[ChangedRows]) -> ChangedRows:
    none = ChangedRows(np.zeros(0, np.int64), np.zeros((4, 0), np.float32))
    return ChangedRows(*(np.hstack(column) for column in zip(none, *parts, strict=True)))


class _RowSample:
    """Arrays whose first axis is rows, for up to `most` rows: all of them, or a uniform sample."""

    def __init__(self, most: int, at_once: int) -> None:
        self._most, self._room, self._size, self.level = most, most + at_once, 0, 0
        self._arrays: list[np.ndarray] = []

    def wanted(self, rows: np.ndarray) -> np.ndarray | slice:
        return np.flatnonzero(in_even_sample(rows, self.level)) if self.level else slice(None)

    def add(self, *arrays: np.ndarray) -> None:
        """The first has the rows."""
        # Memory that is never written to costs nothing.
        self._arrays = self._arrays or [
            np.empty((self._room, *a.shape[1:]), a.dtype) for a in arrays
        ]
        start, self._size = self._size, self._size + len(arrays[0])
        for kept, new in zip(self._arrays, arrays, strict=True):
            kept[start : self._size] = new
        if self._size > self._most:
            self.level += 1
            every, self._size = self.arrays, 0
            wanted = self.wanted(every[0])
            self.add(*(each[wanted] for each in every))

    @property
    def arrays(self) -> list[np.ndarray]:
        return [array[: self._size] for array in self._arrays]

    def trimmed(self) -> list[np.ndarray]:
        """The arrays, having given back the room that they did not fill. No view may be alive."""
        for array in self._arrays:
            array.resize((self._size, *array.shape[1:]), refcheck=False)
        return self._arrays


class _MostMoved:
    def __init__(self, dim: int) -> None:
        self.top, self.broken, self.vectors = joined([]), joined([]), Vectors.none(dim)

    def add(self, chunk: Chunk) -> None:
        (rows, figures), first = chunk.changed, chunk.first_row
        bar = self.top.figures[0, -1] if len(self.top.row) == _MOVED else 0
        if not len(at := np.flatnonzero(~(figures[0] <= bar))):
            return
        finite = np.isfinite(figures[0, at])
        odd, at = at[~finite][: SURE_MOST - len(self.broken.row)], at[finite]
        self.broken = joined([self.broken, ChangedRows(first + rows[odd], figures[:, odd])])
        at = at[least(-figures[0, at], _MOVED)]
        both = joined([self.top, ChangedRows(first + rows[at], figures[:, at])])
        best = least(-both.figures[0], _MOVED)
        self.top = ChangedRows(both.row[best], both.figures[:, best])
        pairs = (self.vectors.start, chunk.before), (self.vectors.now, chunk.after)
        self.vectors = Vectors(
            self.top.row, *(np.concatenate([kept, new[rows[at]]])[best] for kept, new in pairs)
        )


def compare(
    name: str,
    before: Matrix,
    after: Matrix,
    labels: Labels | None,
    memory: int,
    advance: Callable[[int], None],
) -> TableChange:
    """It keeps the changed rows' figures in `memory` bytes, and tells `advance` of each value."""
    (rows, dim), changed, non_finite = before.shape, 0, 0
    broken: list[int] = []
    step, moved = _chunk_rows(dim), _MostMoved(dim)
    figures_kept = _RowSample(min(max(memory // _LINE_BYTES, _LEAST_SAMPLE), rows), step)
    size = max(min(_LEAST_SAMPLE, _SAMPLE_VALUES // dim), 256)
    samples = _RowSample(min(size, rows), step), _RowSample(min(size, rows), step)
    for chunk in chunks(before, after):
        (changed_rows, figures), first = chunk.changed, chunk.first_row
        changed, non_finite = changed + len(changed_rows), non_finite + len(chunk.broken)
        broken += (first + chunk.broken[: _EXAMPLES - len(broken)]).tolist()
        at = figures_kept.wanted(first + changed_rows)
        figures_kept.add(first + changed_rows[at], figures.T[at])
        moved.add(chunk)
        still = np.ones(len(chunk.after), bool)
        still[changed_rows] = False
        for sample, some in zip(samples, (changed_rows, np.flatnonzero(still)), strict=True):
            some = some[sample.wanted(first + some)]
            sample.add(first + some, chunk.before[some], chunk.after[some])
        advance(chunk.after.size)
    read = after.reader()
    for start in range(rows, after.shape[0], step):
        added = _floats(read(start, min(start + step, after.shape[0])))
        odd = start + np.flatnonzero(~np.isfinite(added).all(axis=1))
        non_finite, broken = non_finite + len(odd), broken + odd[: _EXAMPLES - len(broken)].tolist()
    kept_rows, kept_figures = figures_kept.trimmed()
    kept = ChangedRows(kept_rows, kept_figures.T)
    most = joined([moved.broken, moved.top])
    drift = drift_point(0, kept.figures[0], most.figures[0], not figures_kept.level)
    return TableChange(
        *(name, rows, after.shape[0] - rows, dim, changed, non_finite),
        broken_rows=tuple(broken),
        drift=drift or DriftPoint(0, 0.0, 0.0, 0.0, 0.0, True),
        sample=kept,
        moved=most,
        vectors=moved.vectors,
        health=health_of_change(
            [Vectors(*sample.arrays) for sample in samples], (changed, rows - changed), (kept, most)
        ),
        labels=labels,
    )
