"""Opens a log of ids, whatever form it has."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Sequence
from csv import Error as CsvError
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from recviz._names import clipped
from recviz._storage import place
from recviz.offline import _csv
from recviz.offline._columns import ListSeparator, matched, selected, with_lists

# By how their names end. A folder is read for the first kind that it has.
_KINDS = {
    "Parquet": (".parquet", ".pq", ".parq"),
    "Arrow": (".arrow", ".feather", ".ipc", ".arrows"),
    "CSV": (".csv", ".tsv", ".txt", ".dat"),
    "JSON lines": (".jsonl", ".ndjson", ".json"),
}
_STREAM = b"\xff" * 4
_STARTS = {b"PAR1": "Parquet", b"ARRO": "Arrow", _STREAM: "Arrow"}


class Log(NamedTuple):
    lines: pl.LazyFrame
    name: str
    # Whether it was read from text, which does not say what is a number.
    is_text: bool = False
    # If that is known without reading it.
    height: int | None = None
    notes: Sequence[str] = ()
    # The features whose cells count as one id each, though later ones could spell lists.
    doubtful: Sequence[str] = ()


def _named_kind(path: str) -> str | None:
    name = path.lower().removesuffix(".gz")
    return next((kind for kind, ends in _KINDS.items() if name.endswith(ends)), None)


def _paths(given: str | os.PathLike[str]) -> list[str]:
    path = place(given)
    if not isinstance(path, Path) or path.is_file():
        return [str(path)]
    if path.is_dir():
        files = [str(file) for file in path.rglob("*") if not file.name.startswith((".", "_"))]
        kinds = ([file for file in files if _named_kind(file) == kind] for kind in _KINDS)
        found = next(filter(None, kinds), [])
    else:
        found = glob.glob(str(path), recursive=True)
    if not (found := sorted(filter(os.path.isfile, found))):
        cause = f"holds no file of {', '.join(_KINDS)}" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"{path} {cause}. Give files, a folder of them, or a pattern.")
    return found


def _start(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(4)


def _kind(path: str) -> str:
    if (kind := _STARTS.get(_start(path), _named_kind(path))) in ("Parquet", "Arrow"):
        return kind
    text = "".join(pl.scan_lines(path, n_rows=2, glob=False).collect().to_series()).lstrip()
    if kind == "JSON lines" and text.startswith("["):
        raise ValueError(
            f"{path} is one JSON array, not an object on each line. Pass polars.read_json of it."
        )
    return "JSON lines" if kind == "JSON lines" or text.startswith('{"') else "CSV"


def _scan(path: str, kind: str, wanted: Sequence[str]) -> pl.LazyFrame:
    """A file whose columns have names and types."""
    if kind == "Parquet":
        lines = pl.scan_parquet(path, glob=False, hive_partitioning="=" in path)
    elif kind == "JSON lines":
        # A key or a list may be empty for any number of lines.
        lines = pl.scan_ndjson(glob.escape(path), infer_schema_length=None)
    elif _start(path) == _STREAM:
        lines = pl.read_ipc_stream(path).lazy()
    else:
        lines = pl.scan_ipc(path, glob=False)
    return selected(lines, wanted, path)


def unreadable(name: str, error: Exception) -> ValueError:
    cause = clipped(str(error).strip().partition("\n")[0], 200).rstrip(".")
    mend = "Give Parquet, Arrow, or CSV or JSON lines in UTF-8."
    return ValueError(f"{name} cannot be read ({cause}). {mend}")


def _from_frame(source: Any, wanted: Sequence[str]) -> Log:
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        source = source.reset_index() if any(source.index.names) else source
        source = source.rename(columns=str)
        columns = matched(wanted, list(source.columns), "The frame")
        try:
            source = pl.from_pandas(source[list(dict.fromkeys(columns.values()))])
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"A column mixes kinds of value ({error}). Give it one type."
            ) from None
    if not isinstance(source, (pl.DataFrame, pl.LazyFrame)):
        raise TypeError(
            "profile() takes a polars or pandas frame, a LazyFrame, or the paths of files, not a "
            f"{type(source).__name__}."
        )
    height = source.height if isinstance(source, pl.DataFrame) else None
    return Log(selected(source.lazy(), wanted, "The frame"), "The frame", height=height)


def _from_files(
    paths: list[str], wanted: Sequence[str], separator: str | None, columns: Sequence[str] | None
) -> Log:
    if separator in ("", "tab") or (separator and "\n" in separator):
        raise ValueError(f"separator={separator!r} cannot part cells. A tab is '\\t'.")
    if columns is not None and (isinstance(columns, str) or len(set(columns)) < len(columns)):
        raise ValueError("`columns` takes a list, with a name of its own for each column.")
    kinds, scans, notes, height = [], [], [], 0
    for path in paths:
        if path.encode(errors="replace").decode() != path:
            raise ValueError(f"polars cannot open {path!r}, whose name is not UTF-8. Rename it.")
        try:
            kinds.append(kind := _kind(path))
            if kind != kinds[0]:
                raise ValueError(f"Some files are {kinds[0]} and some {kind}. Give one kind.")
            if kind == "CSV":
                lines, left_out = _csv.scan(path, wanted, separator, columns)
                notes += left_out
            elif columns is not None:
                raise ValueError(f"{path} is {kind}, which names its columns. Leave `columns` out.")
            else:
                lines = _scan(path, kind, wanted)
                height += lines.select(pl.len()).collect().item() if kind == "Parquet" else 0
        except (pl.exceptions.PolarsError, CsvError) as error:
            raise unreadable(path, error) from None
        scans.append(lines)
    name = paths[0] if len(paths) == 1 else f"One of the {len(paths):,} files"
    lines = pl.concat(scans, how="vertical_relaxed")
    more = [f"{len(notes) - 3:,} more lines were taken for titles or headers."] * (len(notes) > 3)
    return Log(lines, name, kinds[0] == "CSV", height or None, [*notes[:3], *more])


def open_log(
    source: Any,
    features: Sequence[str],
    time: str | None,
    separator: str | None,
    columns: Sequence[str] | None,
    list_separator: ListSeparator,
) -> Log:
    wanted = list(dict.fromkeys([*features, *filter(None, [time])]))
    given = source if isinstance(source, (list, tuple)) else [source]
    if given and all(isinstance(entry, (str, os.PathLike)) for entry in given):
        paths = [path for entry in given for path in _paths(entry)]
        log = _from_files(paths, wanted, separator, columns)
    elif columns is not None:
        raise ValueError("A frame names its columns. Leave `columns` out.")
    else:
        log = _from_frame(source, wanted)
    try:
        lines, height = log.lines, log.height
        if time is not None and "." in time and lines.collect_schema()[time] == pl.List:
            # Each event of a session has its own time, and so is a line.
            events = [name for name in wanted if name.startswith(f"{time.rpartition('.')[0]}.")]
            lines, height = lines.filter(pl.col(time).list.len() > 0).explode(events), None
        lines, doubtful = with_lists(lines, features, list_separator, log.is_text)
    except pl.exceptions.PolarsError as error:
        if isinstance(source, pl.LazyFrame):
            raise
        raise unreadable(log.name, error) from None
    return log._replace(lines=lines, height=height, doubtful=doubtful)
