"""Reads a log's times as numbers, and keeps those of some steps."""

from __future__ import annotations

from datetime import datetime

import numpy as np
import polars as pl

from recviz._names import clipped
from recviz.count._summary import Calendar
from recviz.offline._columns import PEEK

_DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *(f"{first}{mark}{second}{mark}{year}" for mark in "/-" for year in ("%Y", "%y")
      for first, second in (("%d", "%m"), ("%m", "%d"))),
    *("%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%B %d, %Y", "%B %d %Y"),
)  # fmt: skip
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z", "%H:%M:%S%.f UTC", "%I:%M:%S %p", "%I:%M %p")
# The seconds since 1970 that a number is taken for, in any unit down to nanoseconds: 1985 to 2100.
_EARLIEST, _LATEST = 5e8, 4.1e9
_MOST_STEPS = 1024
# Dates that are written as one number, by its digits.
_PACKED = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def _parsed(text: pl.Expr, spelling: str) -> pl.Expr:
    if ("%H" in spelling or "%I" in spelling) and "%M" not in spelling:
        text, spelling = text + " 00", f"{spelling} %M"  # polars takes no hour without a minute.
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
            fits = some.select(_fits(text, form) for form in fitting).collect(engine="streaming")
            if not (most := max(fits.row(0))):
                raise ValueError(
                    f"The column {name!r} starts with {example}, which is no time in a known "
                    "spelling. Give `time_format`, such as '%Y-%m-%d %H:%M:%S'."
                )
            fitting = [form for form in fitting if fits[form].item() == most]
    if len({form[:2] for form in fitting}) > 1:
        raise ValueError(
            f"In the column {name!r}, times such as {example} may have the day or the month first. "
            f"Give time_format={fitting[0]!r} or {fitting[-1]!r}."
        )
    return fitting[0]


def _finite(column: pl.Expr) -> pl.Expr:
    number = column.cast(pl.Float64, strict=False)
    return pl.when(number.is_finite()).then(number)


def _packed(lines: pl.LazyFrame, text: pl.Expr, first: str) -> str | None:
    """How numbers such as 2014102100 spell dates, if they all do."""
    spellings = [_PACKED[len(first)]] if len(first) in _PACKED and "1970" <= first < "2100" else []
    for spelling in spellings + ["%y%m%d%H"] * (len(first) == 8 and "10" <= first < "40"):
        odd = lines.select(text).filter(text.is_not_null() & _parsed(text, spelling).is_null())
        if odd.head(1).collect(engine="streaming").is_empty():
            return spelling
    return None


def as_number(lines: pl.LazyFrame, name: str, spelling: str | None) -> tuple[pl.Expr, bool]:
    """The times as numbers, and whether those are surely microseconds since 1970."""
    column, kind = pl.col(name), lines.collect_schema()[name]
    if kind in (pl.Date, pl.Datetime):
        return column.dt.epoch("us"), True
    if not kind.is_numeric() and kind not in (pl.String, pl.Categorical, pl.Enum):
        raise TypeError(f"The column {name!r} is of type {kind}. `time` takes dates or numbers.")
    text = column.cast(pl.String)
    text = text.str.strip_suffix(".0") if kind.is_float() else text
    head = lines.select(text).drop_nulls().head(PEEK).collect()
    if spelling is not None:
        if kind.is_numeric():  # As a number, the year 09 has lost its zero.
            text = text.str.zfill(len(datetime(2000, 1, 1).strftime(spelling)))
    elif head[name][:1].cast(pl.Float64, strict=False).has_nulls():
        spelling = _spelling(lines.select(text), name, head)
    elif (spelling := _packed(lines, text, head[name][0] if len(head) else "")) is None:
        return (column if kind.is_integer() else _finite(column)), False
    return _parsed(text, spelling), True


def lacking(lines: pl.LazyFrame, name: str, number: pl.Expr) -> ValueError:
    """The error for the first line that has no time."""
    odd = lines.select(pl.col(name).cast(pl.String), number.alias(f"{name} number"))
    place, text, _ = (
        odd.with_row_index(f"{name} line", 1).filter(pl.nth(2).is_null()).head(1).collect().row(0)
    )
    what = "no time" if text is None else f"{clipped(text, 40)!r}, unlike the other times,"
    return ValueError(
        f"Line {place:,} of the data has {what} in the column {name!r}. Mend or drop such lines, "
        "check `time_format`, or leave `time` out."
    )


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
