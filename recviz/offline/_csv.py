"""Tells polars how a file of separated values is laid out, and checks that its lines agree."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import polars as pl

from recviz._names import clipped
from recviz.offline._columns import match, matched

_SEPARATORS = {
    **{",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"},
    **{"::": "double colons", " ": "spaces"},
}
# Lines in which the header is looked for.
_HEAD = 30
# An empty row is told from a line of empty bags by this many other columns.
_MOST_CHECKED = 4
_POSITION, _NUMBER = re.compile(r"column_\d+"), re.compile(r"\s*[-+]?\d+(\.\d*)?\s*")
_NO_HEADER = (
    "If it has no header, name its columns with `columns`, or ask for column_1, column_2 and so on."
)
# For each separator, the cells of the first lines.
Splits = dict[str, list[list[str]]]


class Layout(NamedTuple):
    separator: str
    names: Sequence[str]
    # The lines before the data, and those of them that might have been data.
    skipped: int
    doubtful: Sequence[int]


def _cells(line: str, separator: str) -> list[str]:
    if len(separator.encode()) > 1:
        return line.split(separator) if line else []
    return next(csv.reader([line], delimiter=separator), [])


def _stands_out(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a line has a word above a column of numbers, as a header does."""
    columns = zip(*(line for line in below if len(line) == len(cells)), strict=True)
    return any(
        cell.strip() and not _NUMBER.fullmatch(cell) and all(map(_NUMBER.fullmatch, column))
        for cell, column in zip(cells, columns, strict=False)
    )


def _by_header(path: str, splits: Splits, wanted: Sequence[str]) -> Layout:
    def merit(place: tuple[str, int]) -> tuple[object, ...]:
        separator, at = place
        names, *below = splits[separator][at : at + 6]
        # A title may have a column's name among its words, but the lines below do not look like it.
        fits = len(names) in map(len, below)
        return len(match(wanted, names)), fits, separator != " ", len(names), -at

    places = [(separator, at) for separator, lines in splits.items() for at in range(len(lines))]
    separator, at = max(places, key=merit)
    lines = splits[separator]
    names = lines[at]
    # pandas numbers the columns that have no names.
    is_numbered = list(filter(None, names)) == list(map(str, range(sum(map(bool, names)))))
    is_data = not (is_numbered or _stands_out(names, lines[at + 1 :]))
    matched(wanted, names, path, f" {_NO_HEADER}" * is_data)
    if is_data and any(map(_NUMBER.fullmatch, wanted)):
        raise ValueError(f"Line {at + 1} of {path} looks like data, not a header. {_NO_HEADER}")
    full = [n for n in range(at) if len(lines[n]) == len(names) and all(lines[n])]
    return Layout(separator, names, at + 1, full)


def _by_position(path: str, splits: Splits, columns: Sequence[str] | None) -> Layout:
    usual = {
        separator: Counter(map(len, filter(None, lines))).most_common(1)[0]
        for separator, lines in splits.items()
    }

    def merit(separator: str) -> tuple[object, ...]:
        width, lines = usual[separator]
        return width == len(columns or ()), width > 1, separator != " ", lines, width

    separator = max(splits, key=merit)
    lines, width = splits[separator], usual[separator][0]
    if columns is not None and len(columns) != width:
        raise ValueError(
            f"`columns` has {len(columns)} names, and {path} has {width} columns. Name each."
        )
    names = columns or [f"column_{at + 1}" for at in range(width)]
    at = next(at for at, cells in enumerate(lines) if len(cells) == width)
    above = [n for n in range(at) if lines[n]]
    if len(match(names, lines[at])) == width:
        return Layout(separator, names, at + 1, above)
    if _stands_out(lines[at], lines[at + 1 :]):
        return Layout(separator, names, at + 1, [*above, at])
    return Layout(separator, names, at, above)


def _layout(
    path: str,
    head: list[str],
    wanted: Sequence[str],
    given: str | None,
    columns: Sequence[str] | None,
) -> Layout:
    if not any(head):
        raise ValueError(f"{path} is empty. Give a file with a header line and then ids.")
    splits = {
        separator: [_cells(line, separator) for line in head]
        for separator in dict.fromkeys([given or ",", *_SEPARATORS])
    }
    is_named = any(name in line for name in wanted for line in head)
    if columns is None and (is_named or not all(map(_POSITION.fullmatch, wanted))):
        layout = _by_header(path, splits, wanted)
    else:
        parted = given is not None and any(given in line for line in head)
        layout = _by_position(path, {given: splits[given]} if given and parted else splits, columns)
    if given is not None and layout.separator != given and len(layout.names) > 1:
        raise ValueError(
            f"{path} is separated by {_SEPARATORS[layout.separator]}, not by {given!r}. Give "
            f"separator={layout.separator!r}, or none."
        )
    return layout


def _quoted_or_not(line: pl.Expr, separator: str) -> pl.Expr:
    """A line's cells, where a quote that does not enclose its cell is part of the text."""
    mark = pl.escape_regex(separator)
    cells = (line + separator).str.extract_all(f'"(?:[^"]|"")*"{mark}|.*?{mark}')
    cell = pl.element().str.strip_suffix(separator)
    inner = cell.str.extract(r'^"((?:[^"]|"")*)"$').str.replace_all('""', '"', literal=True)
    return cells.list.eval(pl.coalesce(inner, cell))


def _has_stray_quotes(path: str, data: pl.LazyFrame, layout: Layout) -> bool:
    """polars would join the lines between two. Raises for lines that would be misread anyhow."""
    line, separator, width = pl.col("line"), layout.separator, len(layout.names)
    is_odd = (line.str.count_matches('"', literal=True) % 2 == 1) & (len(separator.encode()) == 1)
    is_long = line.str.count_matches(separator, literal=True) >= width
    mark, text = pl.escape_regex(separator), '(?:[^"]|"")*'
    cell = f'(?:"{text}"|[^"{mark}]*)'
    odd = (
        data.with_row_index("at", layout.skipped + 1)
        .filter(is_odd | is_long)
        .select(
            "at",
            odd=is_odd,
            cells=_quoted_or_not(line, separator).list.len(),
            opens=line.str.contains(f'^(?:{cell}{mark})*"{text}$'),
            closes=line.str.contains(f'^{text}"(?:{mark}{cell})*$'),
        )
        .filter(pl.col("odd") | (pl.col("cells") > width))
        .collect(engine="streaming")
    )
    quotes = odd.filter("odd")
    are_stray = bool((quotes["cells"] == width).all())
    # Otherwise they should start and end cells that have line breaks in them, by turns.
    in_turn = pl.when(pl.int_range(pl.len()) % 2 == 0).then("opens").otherwise("closes")
    if not are_stray and len(wrong := quotes.filter(~in_turn)):
        raise ValueError(
            f'Line {wrong["at"][0]:,} of {path} has a " that neither starts nor ends a cell, so '
            "its lines cannot be told apart. Put that cell in quotes, and double the one in it."
        )
    if len(long := odd.filter(~pl.col("odd") & (pl.col("odd").cum_sum() % 2 == 0).or_(are_stray))):
        raise ValueError(
            f"{path} cannot be read: line {long['at'][0]:,} has {long['cells'][0]:,} cells, where "
            f"there are {width:,} columns. Put a cell that holds a {separator!r} in quotes."
        )
    return are_stray and len(quotes) > 0


def scan(
    path: str, wanted: Sequence[str], separator: str | None, columns: Sequence[str] | None
) -> tuple[pl.LazyFrame, list[str]]:
    """The wanted columns as text, and notes of what was left out."""
    whole = pl.scan_lines(path, name="line", glob=False)
    head, end = whole.head(_HEAD).collect()["line"].to_list(), "\n"
    if len(head) == 1 and "\r" in head[0]:
        whole, end = whole.select(pl.col("line").str.split("\r").explode()), "\r"
        head = head[0].split("\r", _HEAD)[:_HEAD]
    head = [line.lstrip("\ufeff") for line in head]
    layout = _layout(path, head, wanted, separator, columns)
    separator, names, skipped, doubtful = layout
    chosen, data = matched(wanted, names, path), whole.slice(skipped)
    line = pl.col("line") if skipped else pl.col("line").str.strip_prefix("\ufeff")
    nth: Callable[[int], pl.Expr] = pl.nth
    if _has_stray_quotes(path, data, layout):
        data = data.select(_quoted_or_not(line, separator))
        nth = lambda at: pl.first().list.get(at, null_on_oob=True)  # noqa: E731
    elif len(separator.encode()) > 1:
        data = data.select(line.str.splitn(separator, len(names))).unnest("line")
    else:
        data = pl.scan_csv(
            *(path,),
            has_header=False,
            separator=separator,
            skip_lines=skipped,
            eol_char=end,
            schema={f"column_{at + 1}": pl.String for at in range(len(names))},
            raise_if_empty=False,
            glob=False,
        )
    places = {name: names.index(column) for name, column in chosen.items()}
    if len(names) > 1:
        others = [at for at in range(len(names)) if at not in places.values()][:_MOST_CHECKED]
        filled = (nth(at).str.strip_chars() != "" for at in [*places.values(), *others])
        data = data.filter(pl.any_horizontal(filled))
    cells = {name: nth(at).str.strip_chars() for name, at in places.items()}
    notes = [
        f"Line {at + 1} of {path} was taken for a title or a header: {clipped(head[at], 60)!r}."
        for at in doubtful
    ]
    return data.select(pl.when(c != "").then(c).alias(name) for name, c in cells.items()), notes
