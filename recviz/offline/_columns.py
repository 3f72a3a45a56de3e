"""Finds the columns that a user names in a log, and the lists that their cells spell."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from recviz._names import clipped, listing

# The cells that show what a column holds.
PEEK = 1000
_MARKS = ("|", ";", "^", ",", "\t", " ")
_BRACKETS = r"(?s)^\[.*\]$"
ListSeparator = str | Mapping[str, str] | None


def match(wanted: Sequence[str], found: Sequence[str]) -> dict[str, str]:
    """The wanted names that there are columns for, whatever their case or padding."""
    matches = {}
    for name in wanted:
        alike = [header for header in found if header.strip().casefold() == name.strip().casefold()]
        if name in found or len(alike) == 1:
            matches[name] = name if name in found else alike[0]
    return matches


def matched(
    wanted: Sequence[str], found: Sequence[str], where: str, hint: str = ""
) -> dict[str, str]:
    """As `match`, but all must be there."""
    if odd := [name for name in wanted if name.startswith("^") and name.endswith("$")]:
        raise ValueError(f"polars takes the name {listing(odd)} for a pattern. Rename the column.")
    matches = match(wanted, found)
    if missing := [name for name in wanted if name not in matches]:
        shown = ", ".join(repr(clipped(name, 40)) for name in found[:60]) + "…" * (len(found) > 60)
        raise ValueError(
            f"{where} has no column {listing(missing)}. Its columns are {shown}.{hint}"
        )
    return matches


def _fields(column: pl.Expr, kind: object) -> Iterator[tuple[str, pl.Expr]]:
    """The column, and those in its structs, each with what its name ends in."""
    yield "", column
    if isinstance(kind, pl.Struct):
        for field in kind.fields:
            for rest, inner in _fields(column.struct.field(field.name), field.dtype):
                yield f".{field.name}{rest}", inner
    elif isinstance(kind, pl.List):
        for rest, inner in list(_fields(pl.element(), kind.inner))[1:]:
            yield rest, column.list.eval(inner)


def selected(lines: pl.LazyFrame, wanted: Sequence[str], where: str) -> pl.LazyFrame:
    schema = lines.collect_schema()
    found = {
        name + rest: column
        for at, (name, kind) in enumerate(schema.items())
        for rest, column in _fields(pl.nth(at), kind)
        if not rest or name + rest not in schema
    }
    columns = matched(wanted, list(found), where)
    return lines.select(found[column].alias(name) for name, column in columns.items())


def _recombine(parts: pl.Series) -> bool:
    """Whether the parts of these cells behave as ids, and not as the words of names."""
    several, every = parts.filter(parts.list.len() > 1), parts.explode()
    if (every.str.contains(r"\d").sum() or 0) > 0.9 * len(every):
        return True
    # An id is seen both first and last in a cell, which few words are.
    free = list(set(parts.list.first()) & set(parts.list.last()))
    inner = several.explode()
    return 10 * len(several) > len(parts) and inner.is_in(free).sum() > 0.8 * len(inner)


def check_single(name: str, cells: pl.Series, from_text: bool) -> str:
    """Raises if cells that count as one id each are plainly lists. Gives a note if they may be."""
    for mark in _MARKS:
        if not len(marked := cells.filter(cells.str.contains(mark, literal=True))):
            continue
        parts = cells.str.split(mark).list.eval(pl.element().str.strip_chars(" []'\""))
        example = repr(clipped(marked[0], 40))
        # A cross of two ids, or a date and its hour, has as many parts in every cell.
        varies = parts.list.len().n_unique() > 1
        are_numbers = from_text and parts.explode().str.contains(r"^\d+$").all()
        if are_numbers or (_recombine(parts) and varies) or (mark in "|^" and varies):
            raise ValueError(
                f"The column {name!r} seems to hold lists, such as {example}. Give "
                f"list_separator={mark!r}, or '' if those are single ids."
            )
        if 4 * len(marked) > len(cells):
            return (
                f"In {name!r}, a cell such as {example} counts as one id. If it is a list, give "
                f"list_separator={mark!r}."
            )
    return ""


def _split(cell: pl.Expr, separator: str | None) -> pl.Expr:
    items = cell.str.extract_all(r"""'[^']*'|"[^"]*"|[^\s,\[\]]+""")
    bracketed = items.list.eval(pl.element().str.strip_chars("'\""))
    if not separator:
        return bracketed
    plain = cell.str.split(separator).list.eval(pl.element().str.strip_chars().replace("", None))
    return pl.when(cell.str.contains(_BRACKETS)).then(bracketed).otherwise(plain)


def with_lists(
    lines: pl.LazyFrame, features: Sequence[str], given: ListSeparator, from_text: bool
) -> tuple[pl.LazyFrame, list[str]]:
    """With the cells that spell lists split, and the features that nobody vouches to hold none."""
    if isinstance(given, Mapping) and (odd := [name for name in given if name not in features]):
        raise ValueError(f"`list_separator` names {listing(odd)}. Name columns of `features`.")
    schema, doubtful = lines.collect_schema(), []
    texts = [name for name in features if schema[name] in (pl.String, pl.Categorical, pl.Enum)]
    head = lines.select(texts).head(PEEK).collect()
    for name in texts:
        cell, cells = pl.col(name).cast(pl.String), head[name].drop_nulls().cast(pl.String)
        separator = given.get(name) if isinstance(given, Mapping) else given
        if cells.is_empty():
            cells = lines.select(cell).drop_nulls().head(PEEK).collect(engine="streaming")[name]
        if separator is None and cells.str.contains(_BRACKETS).mean() == 1:
            lines = lines.with_columns(_split(cell, None))
            continue
        if separator:
            lines = lines.with_columns(_split(cell, separator))
        # One separator for all columns says nothing of a column that has another.
        if separator is None or (
            given in _MARKS and not cells.str.contains_any([separator, "["]).any()
        ):
            check_single(name, cells, from_text)
            doubtful.append(name)
    return lines, doubtful
