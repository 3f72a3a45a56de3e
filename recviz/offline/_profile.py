"""`recviz.profile`: counts a log of ids as a tracker counts a model's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from recviz._errors import Note
from recviz._names import clipped, kinds_named, listing, parse_bytes, resolve
from recviz._progress import progress_bar
from recviz.analysis._run import Run
from recviz.count._batches import Batches, KeyLayout, Lookups, Outcome, search_flags
from recviz.count._counter import CountPlan, TableCounts, count
from recviz.count._estimates import sampling_notes, with_estimates
from recviz.count._features import Feature, Features, sample_size
from recviz.count._records import Heat, Labels, RowStats
from recviz.count._samplers import in_sample
from recviz.count._summary import RankState, ShardLoad, Summary, TableSummary, Traits
from recviz.offline._chunks import ChunkSize, NoTime, OutOfOrder, by_time, in_order
from recviz.offline._columns import PEEK, ListSeparator, check_single
from recviz.offline._keys import HASHED, KEYS, Column, KeyNames, holds_text, read_column, text_bytes
from recviz.offline._log import Log, open_log, unreadable
from recviz.offline._times import CalendarWatch, as_number, lacking
from recviz.store._reader import Stored

_BLOCK = 1 << 20
_TYPES = {pl.Int64: "int", pl.UInt64: "uint", pl.String: "text"}


def _free(rows: np.ndarray, level: int, taken: np.ndarray) -> np.ndarray:
    """For each, the next row from it on that is neither in the sample nor `taken`."""
    rows, at = rows.copy(), np.arange(len(rows))
    while len(at := at[in_sample(rows[at], level) | np.isin(rows[at], taken)]):
        rows[at] += 1
    return rows


def _numbered(sampled: np.ndarray, level: int) -> np.ndarray:
    """About rising rows, such that those of the `sampled` ids are the rows in the sample."""
    if not level:
        return np.arange(len(sampled))
    blocks: list[np.ndarray] = []
    while sum(map(len, blocks)) <= sampled.sum():
        rows = np.arange(_BLOCK) + len(blocks) * _BLOCK
        blocks.append(rows[in_sample(rows, level)])
    rows, taken = np.concatenate(blocks)[(sampled.cumsum() - 1).clip(min=0)], np.zeros(0, np.int64)
    for heavy in np.flatnonzero(~sampled):
        taken = np.append(taken, _free(rows[heavy : heavy + 1], level, taken))
    rows[~sampled] = taken
    return rows


class _Numbering:
    """Rows for a table's kept keys, in the order of their ids."""

    def __init__(self, keys: np.ndarray, ids: pl.Series, level: int) -> None:
        by_id, self._level = ids.arg_sort().to_numpy(), level
        self._keys, self.rows = keys, np.empty(len(keys), np.int64)
        self.rows[by_id] = _numbered(in_sample(keys[by_id], level), level)
        self.size = int(self.rows.max(initial=-1)) + 1

    def _find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        at = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return self.rows[at], self._keys[at] != keys

    def nearby(self, keys: np.ndarray) -> np.ndarray:
        """A key that was not kept gets a row beside its neighbour's."""
        rows, unknown = self._find(keys)
        if unknown.any():
            heavy = self.rows[~in_sample(self.rows, self._level)]
            rows[unknown] = _free(rows[unknown], self._level, heavy)
        return rows

    def apart(self, keys: np.ndarray, size: int) -> np.ndarray:
        """A key that was not kept gets a number of its own, from `size` up."""
        rows, unknown = self._find(keys)
        rows[unknown] = size + np.unique(keys[unknown], return_inverse=True)[1]
        return rows


def table_of(
    name: str,
    counts: TableCounts,
    stats: RowStats,
    ids: pl.Series | None,
    traffic: dict[str, Any],
    steps: int,
) -> TableSummary:
    """`ids` are those of the `stats`, or None if the keys are rows already."""
    level, rows, touched = counts.store.level, counts.plan.rows, counts.touched
    fields = traffic | counts.samples(steps)
    if ids is None:
        stats = replace(stats, raw_id=stats.row)
    else:
        numbering, sample = _Numbering(stats.row, ids, level), fields["lookup_sample"]
        order, sample = numbering.rows.argsort(), replace(sample, row=numbering.nearby(sample.row))
        stats, ids = replace(stats, row=numbering.rows)[order], ids.gather(order)
        rows = max(numbering.size, int(sample.row.max(initial=-1)) + 1, touched)
        heat = Heat.of(step=sample.step, row=sample.row, lookups=sample.weight)
        by_feature = fields["feature_sample"]
        fields.update(
            lookup_sample=sample,
            heat=Heat.of_grid(heat.grid(steps, rows), steps, rows, is_sampled=sample.level > 0),
            feature_sample=replace(by_feature, id=numbering.apart(by_feature.id, rows)),
            has_raw_ids=level > 0,
            earlier_shifts=tuple(
                s
                if s.top_id is None
                else replace(s, top_id=int(numbering.apart(np.array([s.top_id]), rows)[0]))
                for s in fields["earlier_shifts"]
            ),
        )
        if ids.dtype == pl.String:
            fields["labels"] = Labels(stats.row, ids.to_numpy())
        else:
            stats = replace(stats, raw_id=ids.to_numpy().view(np.int64))
    id_type = "int" if ids is None else _TYPES[ids.dtype.base_type()]  # type: ignore[index]
    table = TableSummary(
        name=name,
        rows=rows,
        dim=0,
        steps=steps,
        shards=(ShardLoad(0, 0, rows, 0, 0, counts.lookups, touched),),
        lookups=counts.lookups,
        out_of_range=counts.out_of_range,
        sample_level=level,
        traits=Traits(remapped=ids is not None, id_type=id_type),
        row_stats=stats,
        **fields,
    )
    return with_estimates(table)


_TIME = "recviz time"
_MOST_BATCH = 10**9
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


def _chunk_size(head: pl.DataFrame, features: int, batch_size: int, memory: int) -> ChunkSize:
    # Counting a chunk takes several copies of it.
    line_bytes = 4 * int(head.estimated_size()) // max(head.height, 1) + 32 * features
    lines = min(memory // 16 // line_bytes, _MOST_LINES, _MOST_CALLS * batch_size // features)
    lines = max(lines // batch_size, 1) * batch_size
    piece = 2048 if pl.List in head.dtypes else 32768 if pl.String in head.dtypes else lines
    return ChunkSize(min(piece, lines), lines, memory // 64)


def _whole_batches(chunks: Iterable[pl.DataFrame], batch_size: int) -> Iterator[pl.DataFrame]:
    rest = None
    for chunk in chunks:
        chunk = chunk if rest is None else pl.concat([rest, chunk])
        cut = chunk.height - chunk.height % batch_size
        yield from [chunk[:cut]] if cut else []
        rest = chunk[cut:] if cut < chunk.height else None
    yield from [] if rest is None else [rest]


class _NotFloats(Exception):
    """This table has text among its ids, so `12.0` there is not how a float spells 12."""


class _Profile:
    def __init__(
        self,
        log: Log,
        head: pl.DataFrame,
        tables: Mapping[str, str],
        rows: Any,
        batch_size: int,
        memory: int,
        literal: set[str],
    ) -> None:
        self._literal, self._with_floats, self._with_text = literal, set[str](), set[str]()
        self._log, self._tables, self._batch_size = log, tables, batch_size
        self._order = names = list(dict.fromkeys(tables.values()))
        self._sizes, schema = _sizes(rows, names), log.lines.collect_schema()
        self._is_text: dict[str, bool] = {}
        for feature, table in tables.items():
            is_text = holds_text(feature, schema[feature]) and not log.is_text
            if self._is_text.setdefault(table, is_text) != is_text:
                column = listing(name for name in tables if tables[name] == table)
                raise TypeError(
                    f"{column} share {table!r}, but not all are text. Give them one type."
                )
        trace, none = max(memory // 16 // 24 // len(names), 256), np.zeros(0, np.int64)
        sizes = [self._sizes.get(name, KEYS) for name in names]
        # The rest is for the chunks, for ids that are kept as text, and for making the Run.
        share = 4 + max(text_bytes(column) for column in self._columns(head)) // 6
        plans = (CountPlan(n, 0, n, none, memory // share // len(names), 512, trace) for n in sizes)
        self._counts = list(map(TableCounts, plans))
        self._names = [KeyNames(table.store) for table in self._counts]
        fed = [
            Feature(name, {table: self._sizes.get(table, 0)}, False)
            for name, table in tables.items()
        ]
        self._features = Features(fed, sample_size(memory, len(fed)))
        self._layouts = [
            KeyLayout(
                1, None, np.array([[0, names.index(table), -1]]), np.array([[0, at, -1]]), None
            )
            for at, table in enumerate(tables.values())
        ]
        self.steps, self._ids = 0, [0] * len(tables)

    def _calls(self, at: int, column: Column, lines: np.ndarray) -> Iterator[Lookups]:
        """One feature's batches, whose edges are these `lines`."""
        lengths, before = column.lengths, self._ids[at]
        ids = lines if lengths is None else np.append(0, lengths.cumsum())[lines]
        self._ids[at] += len(column.keys)
        spans = zip(pairwise(lines.tolist()), pairwise(ids.tolist()), strict=True)
        for step, ((first, last), (start, stop)) in enumerate(spans, self.steps):
            bags = None if lengths is None else lengths[first:last]
            flags = search_flags(before + start, step)
            yield Lookups(self._layouts[at], column.keys[start:stop], bags, (last - first,), flags)

    def _columns(self, chunk: pl.DataFrame) -> list[Column]:
        columns = []
        for feature, table in self._tables.items():
            are_rows, literal = table in self._sizes, table in self._literal
            columns.append(read_column(chunk[feature], self._log.is_text, are_rows, literal))
            self._with_floats.update([table] * columns[-1].has_floats)
            self._with_text.update([table] * (columns[-1].ids.dtype == pl.String))
            if table in self._with_floats & self._with_text:
                raise _NotFloats(table)
        return columns

    def _remarks(self, table: str, keys: np.ndarray, ids: pl.Series) -> Iterator[str]:
        """About a table whose ids are text."""
        names = [name for name in self._log.doubtful if self._tables[name] == table]
        some = ids.gather_every(len(ids) // (10 * PEEK) + 1)
        if names and (remark := check_single(" or ".join(names), some, self._log.is_text)):
            yield remark
        if 2 * (keys < HASHED).sum() > len(keys):
            yield (
                f"The ids of {table!r} are taken as text, since not all are plain integers: "
                f"one is {clipped(ids[-1], 40)!r}."
            )

    def add(self, chunk: pl.DataFrame) -> None:
        columns = self._columns(chunk)
        lines = np.append(np.arange(0, chunk.height, self._batch_size), chunk.height)
        steps = range(self.steps, self.steps + len(lines) - 1)
        calls = (self._calls(at, column, lines) for at, column in enumerate(columns))
        outcomes = [
            outcome for step in steps for outcome in [Outcome(step, True, step)] * len(columns)
        ]
        batches = Batches(list(chain.from_iterable(zip(*calls, strict=True))), outcomes)
        count(self._counts, batches.ids, batches.pieces()[0])
        self._features.describe(batches)
        for table, names in zip(self._order, self._names, strict=True):
            pairs = zip(columns, self._tables.values(), strict=True)
            names.learn(
                [] if table in self._sizes else [feature for feature, to in pairs if to == table]
            )
        self.steps += len(steps)

    def summary(self, muted: tuple[str, ...], watch: CalendarWatch | None) -> Summary:
        tables, notes = [], list(self._log.notes)
        for name, counts, names in zip(self._order, self._counts, self._names, strict=True):
            stats = counts.all_stats()
            ids = None if name in self._sizes else names.ids(stats.row, not self._is_text[name])
            if ids is not None and ids.dtype == pl.String:
                notes += self._remarks(name, stats.row, ids)
            traffic = self._features.of_table(name, counts.first_steps)
            tables.append(table_of(name, counts, stats, ids, traffic, self.steps))
        return Summary(
            *(self.steps, tuple(tables), tuple(tables), tuple(self._features.summaries(0))),
            (RankState(0, self.steps, "finished"),),
            (*(Note("input", text) for text in notes), *sampling_notes(tables)),
            muted,
            calendar=None if watch is None else watch.calendar(self.steps),
        )


def profile(
    source: Any,
    features: str | Iterable[str] | Mapping[str, str | Sequence[str]],
    time: str | None = None,
    batch_size: int = 1024,
    rows: int | Mapping[str, int] | None = None,
    memory: str | int = "1GB",
    *,
    separator: str | None = None,
    columns: Sequence[str] | None = None,
    list_separator: ListSeparator = None,
    time_format: str | None = None,
    mute: str | Iterable[str] = (),
    progress: bool = True,
) -> Run:
    """The Run that a model would give if it were trained on this log. Needs no torch.

    Each id gets a row, in the ids' order, and `raw_id` in `Run.rows` says which.

    The Run has no drift or health. A log that is not in time order is sorted, through temporary
    files if it is large. Without `rows`, the heatmap of a long log comes from a sample and says so.
    polars' own buffers come on top of `memory`, about 350 MB for CSV. Arrow's streaming format is
    read whole.

    How a file is read:

    - A title above the header, empty rows, another letter case in the header and gzip make no
      difference. A line that might have been data is named in a note.
    - A CSV column of plain integers, `7.0` included, gives integers. Among other text, ids are kept
      as written, so `007`, `7.0` and `7` differ.
    - An empty cell is an empty bag. `NA` and `null` are ids like any other.
    - `[1, 2]` and `['a' 'b']` are lists. For cells such as `a|b` or `a b c`, it asks for
      `list_separator`.
    - A stray `"` is part of its cell's text, if its line has the right number of cells.
    - If `time` is a field in a list of events, such as `events.ts`, each event is a line.
    - Dates in a usual spelling are read, and shown in UTC if they have a zone. So are numbers such
      as `20141021`, `2014102100` and `14102100`, and Unix times from 1985 on. If day and month
      could be either way round, it asks for `time_format`.
    - A line with too many cells or no time, a missing column, and text that is not UTF-8 are errors
      that say so.

    Args:
        source: A polars or pandas frame, a LazyFrame, or files of Parquet, Arrow, CSV or JSON
            lines: a path, a folder, a pattern, or a list of those. A line is an example.
        features: Columns of integers, text or lists of them; `a.b` is a field of `a`. A null is an
            empty bag. Each gets a table of its name, unless a dict gives each column's table, or
            each table's columns.
        time: A column of dates or numbers. Lines are taken in its order, and axes show it.
        batch_size: The lines in a step.
        rows: For all tables or by table, a size. Ids are then row numbers, as a model would take
            them, and the others are out of range.
        memory: About the most that is held. Past it, counts are kept for the heavy ids and a sample
            of the others, and the Run says so.
        separator: That of CSV files, if it is not a comma, tab, semicolon, bar, space or `::`.
        columns: Names for the columns of CSV files that have no header. Without it, they are
            `column_1`, `column_2` and so on.
        list_separator: What parts the ids in a cell of text, for all columns or by column, or ""
            if nothing does. Lists in brackets need none.
        time_format: How `time` is spelled, as for `strptime`, if that cannot be told.
        mute: Kinds of finding to leave out.
        progress: Show a bar if it takes more than a second.
    """
    tables, room, muted = _tables_of(features), parse_bytes(memory, "memory"), kinds_named(mute)
    if not isinstance(batch_size, Integral) or not 1 <= batch_size <= _MOST_BATCH:
        raise ValueError(
            f"batch_size is {clipped(repr(batch_size), 40)}. Give a whole number of lines, from 1 "
            f"to {_MOST_BATCH:,}."
        )
    if room < _LEAST_MEMORY:
        raise ValueError(f'memory={room:,} bytes is too little. Give at least "1MB".')
    if not isinstance(time, (str, type(None))):
        raise TypeError(f"`time` is a {type(time).__name__}. Give the name of one column.")
    log = open_log(source, list(tables), time, separator, columns, list_separator)
    batch_size = int(batch_size)
    literal: set[str] = set()

    def counted_run(chunks: Iterable[pl.DataFrame]) -> Run:
        counted = _Profile(log, head, tables, rows, batch_size, room, literal)
        watch = None if time is None else CalendarWatch(are_dates)
        with progress_bar(progress, "Counting", log.height, " lines") as bar:
            for chunk in _whole_batches(chunks, batch_size):
                if watch is not None:
                    watch.add(counted.steps, chunk[_TIME], batch_size)
                counted.add(chunk)
                bar.update(chunk.height)
        if not counted.steps:
            raise ValueError(f"{log.name} has no lines. Give a log with some ids.")
        return Run(Stored(counted.summary(muted, watch)))

    try:
        head, lines = log.lines.head(PEEK).collect(), log.lines
        size = _chunk_size(head, len(tables), batch_size, room)
        if time is not None:
            number, are_dates = as_number(lines, time, time_format)
            lines = lines.select(*map(pl.selectors.by_name, tables), number.alias(_TIME))
        is_ordered = True
        while True:  # What is learnt on the way may call for a fresh start.
            try:
                chunks = size.read(lines)
                if not is_ordered:
                    return counted_run(by_time(chunks, _TIME, size, room // 8))
                return counted_run(chunks if time is None else in_order(chunks, _TIME))
            except OutOfOrder:
                is_ordered = False
            except _NotFloats as found:
                literal.update(found.args)
    except NoTime:
        raise lacking(log.lines, str(time), number) from None
    except pl.exceptions.PolarsError as error:
        if isinstance(source, pl.LazyFrame):
            raise
        raise unreadable(log.name, error) from None
