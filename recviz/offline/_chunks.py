"""Gives a log's lines in chunks that fit in memory, and in the order of their times."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import numpy as np
import polars as pl

# A pile that is too large to sort is dealt into about this many, by one time in so many.
_SPANS, _SAMPLED = 16, 1024


class NoTime(Exception):
    """Some line has none."""


class OutOfOrder(Exception):
    """The log has to be sorted first."""


class ChunkSize(NamedTuple):
    # Lines are taken a `piece` at a time, since later ones may be far longer than the first.
    piece: int
    most_lines: int
    most_bytes: int

    def of(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        held: list[pl.DataFrame] = []
        lines, size = 0, 0.0
        for piece in (piece for frame in frames for piece in frame.iter_slices(self.piece)):
            if lines + piece.height > self.most_lines or size > self.most_bytes:
                yield pl.concat(held)
                held, lines, size = [], 0, 0
            held.append(piece)
            lines, size = lines + piece.height, size + piece.estimated_size()
        yield from [pl.concat(held)] if held else []

    def read(self, lines: pl.LazyFrame) -> Iterator[pl.DataFrame]:
        return self.of(lines.collect_batches(chunk_size=self.piece))


def _times(chunk: pl.DataFrame, column: str) -> pl.Series:
    if chunk[column].has_nulls():
        raise NoTime
    return chunk[column]


def in_order(chunks: Iterator[pl.DataFrame], column: str) -> Iterator[pl.DataFrame]:
    last = None
    for chunk in filter(len, chunks):
        times = _times(chunk, column)
        if not times.is_sorted() or (last is not None and times[0] < last):
            raise OutOfOrder
        last = times[-1]
        yield chunk


class _Pile:
    """Frames in one temporary file, which stays in memory up to `room` bytes."""

    def __init__(self, column: str, room: int, files: ExitStack) -> None:
        self._column, self._lengths = column, list[int]()
        self._file = files.enter_context(SpooledTemporaryFile(room, prefix="recviz-"))  # noqa: SIM115
        self.size, self.sample = 0.0, list[np.ndarray]()

    def add(self, frame: pl.DataFrame) -> None:
        self.sample.append(_times(frame, self._column).gather_every(_SAMPLED).to_numpy().copy())
        self._lengths.append(self._file.write(frame.write_ipc(None).getbuffer()))
        self.size += frame.estimated_size()

    def take(self) -> Iterator[pl.DataFrame]:
        with self._file as file:
            file.seek(0)
            yield from (pl.read_ipc(file.read(length)) for length in self._lengths)


def by_time(
    chunks: Iterable[pl.DataFrame], column: str, size: ChunkSize, room: int
) -> Iterator[pl.DataFrame]:
    """A stable sort. More than `room` bytes are dealt into files by time, and those sorted so."""

    def ordered(pile: _Pile) -> Iterator[pl.DataFrame]:
        if pile.size <= room:
            yield pl.concat(pile.take()).sort(column, maintain_order=True)
            return
        sample, count = np.sort(np.hstack(pile.sample)), min(int(pile.size / room) + 2, _SPANS)
        cuts = np.unique(sample[np.arange(1, count) * len(sample) // count])
        spans: dict[int, _Pile] = {}
        with ExitStack() as inner:
            for chunk in size.of(pile.take()):
                times = chunk[column].to_numpy()
                # The lines of a cut's own time are a span too, which needs no sorting however long.
                span = np.searchsorted(cuts, times) + np.searchsorted(cuts, times, side="right")
                chunk = chunk.with_columns(pl.Series(f"{column} span", span))
                parts = chunk.partition_by(f"{column} span", as_dict=True, include_key=False)
                for (at,), part in parts.items():
                    spans[at] = spans.get(at) or _Pile(column, 1, inner)
                    spans[at].add(part)
            for at in sorted(spans):
                yield from spans[at].take() if at % 2 else ordered(spans[at])

    with ExitStack() as files:
        whole = _Pile(column, room, files)
        for chunk in chunks:
            whole.add(chunk)
        yield from size.of(ordered(whole))
