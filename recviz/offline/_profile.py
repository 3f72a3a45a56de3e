"""`recviz.profile`: counts a log of ids as a tracker counts a model's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from recviz._kinds import kinds_named
from recviz._names import clipped, listing, resolve
from recviz._progress import progress_bar
from recviz._sizes import parse_bytes
from recviz.count._batches import Batches, Call, Layout, Pass, search_flags
from recviz.count._counter import Counter
from recviz.count._features import Features, Fed, sample_size
from recviz.count._notes import sampling_notes
from recviz.count._summary import RankState, Summary
from recviz.count._table import Shape
from recviz.offline import _times
from recviz.offline._keys import HASHED, KEYS, Column, Names, holds_text, read_column, text_bytes
from recviz.offline._log import Log, open_log, unreadable
from recviz.offline._tables import table_of
from recviz.run._record import Record
from recviz.run._run import Run

_TIME = "recviz time"
_LEAST_MEMORY, _MOST_LINES, _MOST_CALLS = 1_000_000, 1 << 19, 1 << 14


def _tables_of(features: Any) -> dict[str, str]:
    """Each feature's table."""
    given = [features] if isinstance(features, str) else features
    pairs: list[tuple[Any, Any]] = []
    for key in given if isinstance(given, Iterable) else ():
        value = given[key] if isinstance(given, Mapping) else key
        shared = isinstance(value, (list, tuple, set)) and isinstance(given, Mapping)
        pairs += [(feature, key) for feature in value] if shared else [(key, value)]
    if not pairs or not all(isinstance(name, str) for pair in pairs for name in pair):
        raise TypeError(
            "`features` must name columns: as a list, or as a dict of each one's table, such as "
            '{"item": "item", "history": "item"}.'
        )
    if len(dict(pairs)) < len(pairs):
        raise ValueError("`features` names a column twice. Give each column one table.")
    return dict(pairs)


def _sizes(rows: Any, tables: Sequence[str]) -> dict[str, int]:
    given = (
        rows if isinstance(rows, Mapping) else dict.fromkeys(() if rows is None else tables, rows)
    )
    for size in given.values():
        if not isinstance(size, Integral) or not 0 < int(size) < KEYS:
            raise ValueError(f"{size!r} is not a number of rows. Give whole numbers above 0.")
    return {resolve(name, dict.fromkeys(tables, ())): int(size) for name, size in given.items()}


def _whole_batches(chunks: Iterable[pl.DataFrame], batch_size: int) -> Iterator[pl.DataFrame]:
    rest = None
    for chunk in chunks:
        chunk = chunk if rest is None else pl.concat([rest, chunk])
        cut = chunk.height - chunk.height % batch_size
        yield from [chunk[:cut]] if cut else []
        rest = chunk[cut:] if cut < chunk.height else None
    yield from [] if rest is None else [rest]


class _Profile:
    def __init__(
        self,
        log: Log,
        head: pl.DataFrame,
        tables: Mapping[str, str],
        rows: Any,
        batch_size: int,
        memory: int,
    ) -> None:
        self._log, self._tables, self._batch_size = log, tables, batch_size
        self._order = names = list(dict.fromkeys(tables.values()))
        self._sizes, schema = _sizes(rows, names), log.lines.collect_schema()
        self._is_text: dict[str, bool] = {}
        for feature, table in tables.items():
            is_text = holds_text(feature, schema[feature]) and not log.is_text
            if self._is_text.setdefault(table, is_text) != is_text:
                own = listing(name for name in tables if tables[name] == table)
                raise TypeError(f"{own} share {table!r}, but not all are text. Give them one type.")
        trace, none = max(memory // 16 // 24 // len(names), 256), np.zeros(0, np.int64)
        sizes = [self._sizes.get(name, KEYS) for name in names]
        shapes = [Shape(size, 0, size, none, 512, trace) for size in sizes]
        # The rest is for the chunks, for ids that are kept as text, and for making the Run.
        share = 4 + max(text_bytes(own) for own in self._columns(head)) // 6
        self._counter = Counter(shapes, memory // share, memory // 64 // len(names))
        self._names = [Names(table.store) for table in self._counter.tables]
        fed = [
            Fed(name, {table: self._sizes.get(table, 0)}, False) for name, table in tables.items()
        ]
        self._features = Features(fed, sample_size(memory, len(fed)))
        self._layouts = [
            Layout(1, None, np.array([[0, names.index(table), -1]]), np.array([[0, at, -1]]), None)
            for at, table in enumerate(tables.values())
        ]
        self.steps, self._ids = 0, [0] * len(tables)

    def _calls(
        self,
        at: int,
        column: Column,
        passes: list[Pass],
        lines: np.ndarray,
        places: tuple[int, int],
    ) -> Iterable[Call]:
        """`lines` are the batches' edges, and `places` where the column's ids and lengths start."""
        ids, bags = lines, np.full(len(lines), -1)
        if column.lengths is not None:
            ids, bags = np.append(0, column.lengths.cumsum())[lines], lines + places[1]
        flags = map(search_flags, (self._ids[at] + ids[:-1]).tolist(), (p.step for p in passes))
        self._ids[at] += len(column.keys)
        starts, firsts = (ids + places[0]).tolist(), bags.tolist()
        return zip(
            *(repeat(self._layouts[at]), passes, np.diff(lines)[:, None].tolist(), repeat(None)),
            *(flags, repeat(0), starts, starts[1:], firsts, firsts[1:]),
            strict=False,
        )

    def _columns(self, chunk: pl.DataFrame) -> list[Column]:
        return [
            read_column(chunk[feature], self._log.is_text, table in self._sizes)
            for feature, table in self._tables.items()
        ]

    def add(self, chunk: pl.DataFrame) -> None:
        columns = self._columns(chunk)
        lines = np.append(np.arange(0, chunk.height, self._batch_size), chunk.height)
        passes = [Pass(self.steps + step) for step in range(len(lines) - 1)]
        # A buffer ends with a spare id.
        ids, lengths = [*(own.keys for own in columns), np.zeros(1, np.int64)], [lines[:0]]
        calls = []
        for at, column in enumerate(columns):
            places = sum(map(len, ids[:at])), sum(map(len, lengths))
            calls.append(self._calls(at, column, passes, lines, places))
            lengths += [] if column.lengths is None else [column.lengths]
        in_turn = list(chain.from_iterable(zip(*calls, strict=True)))
        batches = Batches(in_turn, np.concatenate(ids), np.concatenate(lengths))
        self._counter.count(batches.ids, batches.pieces()[0])
        self._features.describe(batches)
        for table, names in zip(self._order, self._names, strict=True):
            pairs = zip(columns, self._tables.values(), strict=True)
            names.learn([] if table in self._sizes else [own for own, to in pairs if to == table])
        self.steps += len(passes)

    def record(self, muted: tuple[str, ...], watch: _times.CalendarWatch | None) -> Record:
        found, notes = [], []
        for name, counts, names in zip(self._order, self._counter.tables, self._names, strict=True):
            own = counts.all_lines()
            ids = None if name in self._sizes else names.ids(own.row, not self._is_text[name])
            if (
                ids is not None
                and ids.dtype == pl.String
                and 2 * (own.row < HASHED).sum() > len(own)
            ):
                notes.append(
                    f"The ids of {name!r} are taken as text, since not all are plain integers: "
                    f"one is {clipped(ids[-1], 40)!r}."
                )
            found.append(table_of(name, counts, own, ids, self._features.traffic(name), self.steps))
        tables, lines = zip(*found, strict=True)
        summary = Summary(
            *(self.steps, tables, tables, tuple(self._features.summaries(0))),
            (RankState(0, self.steps, "finished"),),
            (*notes, *sampling_notes((table, 0) for table in tables)),
            muted,
            calendar=None if watch is None else watch.calendar(self.steps),
        )
        return Record(summary, lines)


def profile(
    source: Any,
    features: str | Iterable[str] | Mapping[str, str | Sequence[str]],
    time: str | None = None,
    batch_size: int = 1024,
    rows: int | Mapping[str, int] | None = None,
    memory: str | int = "1GB",
    *,
    separator: str | None = None,
    list_separator: str | None = None,
    time_format: str | None = None,
    mute: str | Iterable[str] = (),
    progress: bool = True,
) -> Run:
    """The Run that a model would give if it were trained on this log. Needs no torch.

    Each id gets a row, in the ids' order, and `raw_id` in `Run.rows` says which.

    Args:
        source: A polars or pandas frame, a LazyFrame, or Parquet or CSV files: a path, a folder, a
            pattern, or a list of those. A line is an example.
        features: Columns of integers, text or lists of them. A null is an empty bag. Each gets a
            table of its name, unless a dict gives each column's table, or each table's columns.
        time: A column of dates or numbers. Lines are taken in its order, and axes show it.
        batch_size: The lines in a step.
        rows: For all tables or by table, a size. Ids are then row numbers, as a model would take
            them, and the others are out of range.
        memory: About the most that is held. Past it, counts are kept for the heavy ids and a sample
            of the others, and the Run says so.
        separator: That of CSV files, if it is not a comma, tab, semicolon, bar or space.
        list_separator: What parts the ids in a CSV cell. Lists in brackets need none.
        time_format: How `time` is spelled, as for `strptime`, if that cannot be told.
        mute: Kinds of finding to leave out.
        progress: Show a bar if it takes more than a second.
    """
    tables, room, muted = _tables_of(features), parse_bytes(memory, "memory"), kinds_named(mute)
    if not isinstance(batch_size, Integral) or batch_size < 1:
        raise ValueError(f"batch_size is {batch_size!r}. Give a whole number of lines, 1 or more.")
    if room < _LEAST_MEMORY:
        raise ValueError(f'memory={room:,} bytes is too little. Give at least "1MB".')
    if not isinstance(time, (str, type(None))):
        raise TypeError(f"`time` is a {type(time).__name__}. Give the name of one column.")
    log, batch_size = (
        open_log(source, list(tables), time, separator, list_separator),
        int(batch_size),
    )

    def count(chunks: Iterable[pl.DataFrame]) -> Run:
        counted = _Profile(log, head, tables, rows, batch_size, room)
        watch = None if time is None else _times.CalendarWatch(are_dates)
        with progress_bar(progress, "Counting", log.height, " lines") as bar:
            for chunk in _whole_batches(chunks, batch_size):
                if watch is not None:
                    watch.add(counted.steps, chunk[_TIME], batch_size)
                counted.add(chunk)
                bar.update(chunk.height)
        if not counted.steps:
            raise ValueError(f"{log.name} has no lines. Give a log with some ids.")
        return Run(counted.record(muted, watch))

    try:
        head = log.lines.head(1000).collect()
        # Counting a chunk takes several copies of it.
        line_bytes = 4 * int(head.estimated_size()) // max(head.height, 1) + 32 * len(tables)
        size = min(room // 16 // line_bytes, _MOST_LINES, _MOST_CALLS * batch_size // len(tables))
        size = max(size // batch_size, 1) * batch_size
        if time is None:
            return count(log.lines.collect_batches(chunk_size=size))
        number, are_dates = _times.as_number(log.lines, time, time_format)
        lines = log.lines.select(*map(pl.selectors.by_name, tables), number.alias(_TIME))
        try:
            return count(_times.in_order(lines.collect_batches(chunk_size=size), _TIME))
        except _times.OutOfOrder:
            pass
        return count(_times.sorted_chunks(lines, _TIME, size, max(room // line_bytes, size)))
    except _times.NoTime:
        raise _times.lacking(log.lines, str(time), number) from None
    except pl.exceptions.PolarsError as error:
        if isinstance(source, pl.LazyFrame):
            raise
        raise unreadable(log.name, error) from None
