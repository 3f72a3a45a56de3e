"""Opens a log of ids as a LazyFrame of the wanted columns, whatever form it comes in."""

from __future__ import annotations

import csv
import glob
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from recviz._names import clipped, listing
from recviz._storage import place

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars", " ": "spaces"}
_PARQUET, _CSV = (".parquet", ".pq", ".parq"), (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
# Lines in which the header is looked for, and those that show what a column holds.
_HEAD, _PEEK = 30, 1000
# An empty row is told from a line of empty bags by this many other columns.
_WITNESSES = 4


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
        alike = [own for own in found if own.strip().casefold() == name.strip().casefold()]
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
    return lines.select(pl.selectors.by_name(own).alias(name) for name, own in columns.items())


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
        below = [len(own) for line, other, own in splits if other == separator and line > at]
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
    others = [at for at, name in enumerate(names) if name not in columns.values()][:_WITNESSES]
    cells = {name: pl.nth(names.index(own)).str.strip_chars() for name, own in columns.items()}
    if len(found) > 1:
        witnesses = [*map(names.index, columns.values()), *others]
        lines = lines.filter(
            pl.any_horizontal(pl.nth(at).str.strip_chars() != "" for at in witnesses)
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
        files = [str(own) for own in path.rglob("*") if not own.name.startswith((".", "_"))]
        kinds = ([own for own in files if own.lower().endswith(ends)] for ends in (_PARQUET, _CSV))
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
    if not given or not all(isinstance(own, (str, os.PathLike)) for own in given):
        return _from_frame(source, wanted)
    if separator is not None and len(separator.encode()) != 1:
        raise ValueError(f"separator={separator!r} is not one character. A tab is '\\t'.")
    paths, scans, height = [path for own in given for path in _paths(own)], [], 0
    if len(kinds := set(map(_is_parquet, paths))) > 1:
        raise ValueError("Some of the files are Parquet and some are not. Give one kind.")
    is_text = kinds == {False}
    for path in paths:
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
