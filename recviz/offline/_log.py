"""Opens a log of ids, whatever form it has, and gives its records in the order of their times."""

from __future__ import annotations

import csv
import glob
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from recviz._names import clipped, listing
from recviz._storage import place
from recviz.count._summary import Calendar

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars", " ": "spaces"}
_PARQUET, _CSV = (".parquet", ".pq", ".parq"), (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
# Lines in which the header is looked for, and those that show what a column holds.
_HEAD, _PEEK = 30, 1000
# An empty row is told from a line of empty bags by this many other columns.
_MOST_CHECKED = 4


class Log(NamedTuple):
    lines: pl.LazyFrame
    # Whether it was read from text, which does not say what is a number.
    is_text: bool
    # If that is known without reading it.
    height: int | None
    name: str


def _match(wanted: Sequence[str], found: Sequence[str]) -> dict[str, str]:
    """The wanted names that there are columns for, whatever their case or padding."""
    matches = {}
    for name in wanted:
        alike = [header for header in found if header.strip().casefold() == name.strip().casefold()]
        if name in found or len(alike) == 1:
            matches[name] = name if name in found else alike[0]
    return matches


def _columns(wanted: Sequence[str], found: Sequence[str], where: str) -> dict[str, str]:
    if odd := [name for name in wanted if name.startswith("^") and name.endswith("$")]:
        raise ValueError(f"polars takes the name {listing(odd)} for a pattern. Rename the column.")
    matches = _match(wanted, found)
    if missing := [name for name in wanted if name not in matches]:
        shown = ", ".join(repr(clipped(name, 40)) for name in found[:60]) + "…" * (len(found) > 60)
        raise ValueError(f"{where} has no column {listing(missing)}. Its columns are {shown}.")
    return matches


def _selected(lines: pl.LazyFrame, wanted: Sequence[str], where: str) -> pl.LazyFrame:
    columns = _columns(wanted, lines.collect_schema().names(), where)
    return lines.select(
        pl.selectors.by_name(column).alias(name) for name, column in columns.items()
    )


def _header(
    path: str, wanted: Sequence[str], given: str | None
) -> tuple[dict[str, Any], list[str]]:
    """What polars must be told to find the header, and its names."""
    lines = pl.scan_lines(path, n_rows=_HEAD, glob=False).collect().to_series().to_list()
    end = "\r" if len(lines) == 1 and "\r" in lines[0] else "\n"
    lines = lines[0].split("\r", _HEAD)[:_HEAD] if end == "\r" else lines
    splits = [
        (at, separator, next(csv.reader([line.lstrip("\ufeff")], delimiter=separator), []))
        for separator in dict.fromkeys([given or ",", *_SEPARATORS])
        for at, line in enumerate(lines)
    ]
    if not any(names for *_, names in splits):
        raise ValueError(f"{path} is empty. Give a file with a header line and then ids.")

    def merit(split: tuple[int, str, list[str]]) -> tuple[object, ...]:
        at, separator, names = split
        # A title may have a column's name among its words, but the lines below do not look like it.
        below = [len(cells) for line, other, cells in splits if other == separator and line > at]
        return (
            len(_match(wanted, names)),
            len(names) in below[:5],
            separator != " ",
            len(names),
            -at,
        )

    at, separator, names = max(splits, key=merit)
    _columns(wanted, names, path)
    if given is not None and separator != given and len(names) > 1:
        raise ValueError(
            f"{path} is separated by {_SEPARATORS[separator]}, not by {given!r}. Give "
            f"separator={separator!r}, or none."
        )
    return dict(separator=separator, skip_lines=at, eol_char=end), names


def _scan_csv(path: str, wanted: Sequence[str], separator: str | None) -> pl.LazyFrame:
    options, names = _header(path, wanted, separator)
    lines = pl.scan_csv(path, infer_schema=False, glob=False, **options)
    found, columns = lines.collect_schema().names(), _match(wanted, names)
    others = [at for at, name in enumerate(names) if name not in columns.values()][:_MOST_CHECKED]
    cells = {
        name: pl.nth(names.index(column)).str.strip_chars() for name, column in columns.items()
    }
    if len(found) > 1:
        checked = [*map(names.index, columns.values()), *others]
        lines = lines.filter(
            pl.any_horizontal(pl.nth(at).str.strip_chars() != "" for at in checked)
        )
    return lines.select(pl.when(cell != "").then(cell).alias(name) for name, cell in cells.items())


def _as_lists(lines: pl.LazyFrame, features: Sequence[str], given: str | None) -> pl.LazyFrame:
    """With the cells of text that spell lists, as `[1, 2]` does, split."""
    head = lines.head(_PEEK).collect()
    for name in features:
        cell, cells = pl.col(name), head[name].drop_nulls()
        if cells.str.contains(r"(?s)^\[.*\]$").mean() == 1:
            items = cell.str.extract_all(r"""'[^']*'|"[^"]*"|[^\s,\[\]]+""")
            cell = items.list.eval(pl.element().str.strip_chars("'\""))
        elif given and (cells.is_empty() or cells.str.contains(given, literal=True).any()):
            cell = cell.str.split(given).list.eval(pl.element().str.strip_chars().replace("", None))
        elif (
            not given
            and len(odd := cells.filter(cells.str.contains(r"^\d+([|;, ] ?\d+)+$")))
            > len(cells) // 4
        ):
            mark = odd[0].lstrip("0123456789")[0]
            raise ValueError(
                f"The column {name!r} seems to hold lists, such as {clipped(odd[0], 40)!r}. Give "
                f"list_separator={mark!r}, or if those are single ids, any text not in them."
            )
        lines = lines.with_columns(cell)
    return lines


def _paths(given: str | os.PathLike[str]) -> list[str]:
    path = place(given)
    if not isinstance(path, Path) or path.is_file():
        return [str(path)]
    if path.is_dir():
        files = [str(file) for file in path.rglob("*") if not file.name.startswith((".", "_"))]
        kinds = (
            [file for file in files if file.lower().endswith(ends)] for ends in (_PARQUET, _CSV)
        )
        found = next(filter(None, kinds), [])
    else:
        found = glob.glob(str(path), recursive=True)
    if not (found := sorted(filter(os.path.isfile, found))):
        cause = "holds no Parquet or CSV file" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"{path} {cause}. Give files, a folder of them, or a pattern.")
    return found


def _is_parquet(path: str) -> bool:
    if not os.path.isfile(path):
        return path.lower().endswith(_PARQUET)
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1" or path.lower().endswith(_PARQUET)


def unreadable(name: str, error: Exception) -> ValueError:
    cause = clipped(str(error).strip().partition("\n")[0], 200).rstrip(".")
    mend = "Give Parquet, or CSV in UTF-8 whose lines have the header's columns."
    return ValueError(f"{name} cannot be read ({cause}). {mend}")


def _from_frame(source: Any, wanted: Sequence[str]) -> Log:
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        source = source.reset_index() if any(source.index.names) else source
        source = source.rename(columns=str)
        columns = _columns(wanted, list(source.columns), "The frame")
        try:
            source = pl.from_pandas(source[list(dict.fromkeys(columns.values()))])
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"A column mixes kinds of value ({error}). Give it one type."
            ) from None
    if not isinstance(source, (pl.DataFrame, pl.LazyFrame)):
        raise TypeError(
            "profile() takes a polars or pandas frame, a LazyFrame, or Parquet or CSV files, not a "
            f"{type(source).__name__}."
        )
    height = source.height if isinstance(source, pl.DataFrame) else None
    return Log(_selected(source.lazy(), wanted, "The frame"), False, height, "The frame")


def open_log(
    source: Any,
    features: Sequence[str],
    time: str | None,
    separator: str | None,
    list_separator: str | None,
) -> Log:
    wanted = list(dict.fromkeys([*features, *filter(None, [time])]))
    given = source if isinstance(source, (list, tuple)) else [source]
    if not given or not all(isinstance(entry, (str, os.PathLike)) for entry in given):
        return _from_frame(source, wanted)
    if separator is not None and len(separator.encode()) != 1:
        raise ValueError(f"separator={separator!r} is not one character. A tab is '\\t'.")
    paths, scans, height = [path for entry in given for path in _paths(entry)], [], 0
    if len(kinds := set(map(_is_parquet, paths))) > 1:
        raise ValueError("Some of the files are Parquet and some are not. Give one kind.")
    is_text = kinds == {False}
    for path in paths:
        if path.encode(errors="replace").decode() != path:
            raise ValueError(f"polars cannot open {path!r}, whose name is not UTF-8. Rename it.")
        try:
            if is_text:
                scans.append(_scan_csv(path, wanted, separator))
            else:
                lines = pl.scan_parquet(path, glob=False, hive_partitioning="=" in path)
                scans.append(_selected(lines, wanted, path))
                height += lines.select(pl.len()).collect().item()
        except (pl.exceptions.PolarsError, csv.Error) as error:
            raise unreadable(path, error) from None
    name = paths[0] if len(paths) == 1 else f"One of the {len(paths):,} files"
    lines = pl.concat(scans, how="vertical_relaxed")
    try:
        lines = _as_lists(lines, features, list_separator) if is_text else lines
    except pl.exceptions.PolarsError as error:
        raise unreadable(name, error) from None
    return Log(lines, is_text, None if is_text else height, name)


_DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *(f"{first}{mark}{second}{mark}{year}" for mark in "/-" for year in ("%Y", "%y")
      for first, second in (("%d", "%m"), ("%m", "%d"))),
    *("%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%B %d, %Y", "%B %d %Y"),
)  # fmt: skip
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z", "%H:%M:%S%.f UTC", "%I:%M:%S %p", "%I:%M %p")
# The seconds since 1970 that a number is taken for, in any unit down to nanoseconds: 1985 to 2100.
_EARLIEST, _LATEST = 5e8, 4.1e9
_MOST_STEPS, _SAMPLE = 1024, 1 << 16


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
