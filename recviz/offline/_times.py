"""Reads a log's column of times, and gives its lines in their order within a bound on memory."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from recviz._names import clipped
from recviz.count._summary import Calendar

_DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *(f"{first}{mark}{second}{mark}{year}" for mark in "/-" for year in ("%Y", "%y")
      for first, second in (("%d", "%m"), ("%m", "%d"))),
    *("%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%B %d, %Y", "%B %d %Y"),
)  # fmt: skip
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z", "%H:%M:%S%.f UTC", "%I:%M:%S %p", "%I:%M %p")
# The seconds since 1970 that a number is taken for, in any unit down to nanoseconds: 1985 to 2100.
_EARLIEST, _LATEST = 5e8, 4.1e9
_MOST_STEPS, _PEEK, _SAMPLE = 1024, 1000, 1 << 16


class NoTime(Exception):
    """Some line has none."""


class OutOfOrder(Exception):
    """The log has to be sorted first."""


def _parsed(text: pl.Expr, spelling: str) -> pl.Expr:
    parsed = text.str.to_datetime(spelling, time_unit="us", strict=False, cache=False)
    return parsed.dt.epoch("us")


def _fits(text: pl.Expr, spelling: str) -> pl.Expr:
    """How many do. `%Y` also takes two digits, for a year of antiquity."""
    return (_parsed(text, spelling) > -3e15).sum().alias(spelling)


def _spelling(lines: pl.LazyFrame, name: str, head: pl.DataFrame) -> str:
    text, example = pl.col(name), repr(clipped(head.item(0, 0), 40))
    clocks = ("", *(mark + clock for mark in " T" for clock in _CLOCKS))
    fitting = [day + clock for day in _DATES for clock in clocks]
    for some in (head.head(1).lazy(), head.lazy(), lines):
        if len(fitting) > 1:
            fits = some.select(_fits(text, own) for own in fitting).collect(engine="streaming")
            if not (most := max(fits.row(0))):
                raise ValueError(
                    f"The column {name!r} starts with {example}, which is no time in a known "
                    "spelling. Give `time_format`, such as '%Y-%m-%d %H:%M:%S'."
                )
            fitting = [own for own in fitting if fits[own].item() == most]
    if len({own[:2] for own in fitting}) > 1:
        raise ValueError(
            f"In the column {name!r}, times such as {example} may have the day or the month first. "
            f"Give time_format={fitting[0]!r} or {fitting[-1]!r}."
        )
    return fitting[0]


def _finite(column: pl.Expr) -> pl.Expr:
    number = column.cast(pl.Float64, strict=False)
    return pl.when(number.is_finite()).then(number)


def as_number(lines: pl.LazyFrame, name: str, spelling: str | None) -> tuple[pl.Expr, bool]:
    """The times as numbers, and whether those are surely microseconds since 1970."""
    column, kind = pl.col(name), lines.collect_schema()[name]
    if kind in (pl.Date, pl.Datetime):
        return column.dt.epoch("us"), True
    if kind.is_numeric():
        return (column if kind.is_integer() else _finite(column)), False
    if kind not in (pl.String, pl.Categorical, pl.Enum):
        raise TypeError(f"The column {name!r} is of type {kind}. `time` takes dates or numbers.")
    lines, column = lines.select(column.cast(pl.String)), column.cast(pl.String)
    head = lines.drop_nulls().head(_PEEK).collect()
    if spelling is None and not head[name][:1].cast(pl.Float64, strict=False).has_nulls():
        return _finite(column), False
    return _parsed(column, spelling or _spelling(lines, name, head)), True


def lacking(lines: pl.LazyFrame, name: str, number: pl.Expr) -> ValueError:
    """The error for the first line that has no time."""
    odd = lines.select(pl.col(name).cast(pl.String), number.alias(f"{name} number"))
    place, text, _ = (
        odd.with_row_index(f"{name} line", 1).filter(pl.nth(2).is_null()).head(1).collect().row(0)
    )
    what = "no time" if text is None else f"{clipped(text, 40)!r}, unlike the other times,"
    return ValueError(
        f"Line {place:,} of the data has {what} in the column {name!r}. Mend or drop such lines, "
        "or leave `time` out."
    )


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


def sorted_chunks(
    lines: pl.LazyFrame, column: str, size: int, most_lines: int
) -> Iterator[pl.DataFrame]:
    """A stable sort. More than `most_lines` go by way of temporary files, one per span of time."""
    height = lines.select(pl.len()).collect(engine="streaming").item()
    if height <= most_lines:
        whole = lines.collect()
        _times(whole, column)
        yield from whole.sort(column, maintain_order=True).iter_slices(size)
        return
    every = pl.col(f"{column} line") % (height // _SAMPLE + 1) == 0
    some = lines.select(column).with_row_index(f"{column} line").filter(every)
    sample = _times(some.collect(engine="streaming"), column).sort().to_numpy()
    spans = -(-height // most_lines)
    cuts = np.unique(sample[np.arange(1, spans) * len(sample) // spans])
    with TemporaryDirectory(prefix="recviz-") as folder:
        files: dict[int, list[Path]] = {}
        for number, chunk in enumerate(lines.collect_batches(chunk_size=size)):
            times = _times(chunk, column).to_numpy()
            # The lines of a cut's own time are a span too, which needs no sorting however long.
            span = np.searchsorted(cuts, times) + np.searchsorted(cuts, times, side="right")
            chunk = chunk.with_columns(pl.Series(f"{column} span", span))
            parts = chunk.partition_by(f"{column} span", as_dict=True, include_key=False)
            for (at,), part in parts.items():
                files.setdefault(at, []).append(path := Path(folder, f"{at}-{number}"))
                part.write_ipc(path)
        for at in sorted(files):
            pieces = (pl.read_ipc(path.read_bytes()) for path in files[at])
            if at % 2:
                yield from pieces
            else:
                yield from pl.concat(pieces).sort(column, maintain_order=True).iter_slices(size)


class CalendarWatch:
    """Keeps the times of evenly spaced steps."""

    def __init__(self, are_microseconds: bool) -> None:
        self._are_microseconds, self._every = are_microseconds, 1
        self._times, self._last = np.zeros(0), 0.0

    def add(self, step: int, times: pl.Series, batch_size: int) -> None:
        firsts = times.gather_every(batch_size).to_numpy()[-step % self._every :: self._every]
        self._times, self._last = np.append(self._times, firsts), float(times[-1])
        while len(self._times) > _MOST_STEPS:
            self._times, self._every = self._times[::2], 2 * self._every

    def calendar(self, steps: int) -> Calendar | None:
        if not steps:
            return None
        times = np.append(self._times, self._last)
        units = (
            [1e6]
            if self._are_microseconds
            else [
                unit
                for unit in (1, 1e3, 1e6, 1e9)
                if _EARLIEST <= times[0] / unit <= times[-1] / unit <= _LATEST
            ]
        )
        seconds = times / units[0] if units else times
        return Calendar([*range(0, steps, self._every), steps], seconds.tolist(), bool(units))
