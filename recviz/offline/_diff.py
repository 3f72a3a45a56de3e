"""`recviz.diff`: what changed between two checkpoints."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from recviz._errors import RecvizWarning
from recviz._names import listing, resolve, short_names
from recviz._progress import progress_bar
from recviz._sizes import parse_bytes
from recviz._storage import place
from recviz.capture._labels import read_labels
from recviz.model import Table
from recviz.offline import _scan
from recviz.offline._checkpoints import Checkpoint, open_checkpoint
from recviz.offline._matrices import Matrix
from recviz.run._change import FIGURES, GROUP_NAMES, ChangedRows, TableChange, as_text
from recviz.run._health import health_frame

if TYPE_CHECKING:
    from recviz.widgets._dashboard import Dashboard

_TABLES = {
    "table": pl.String,
    **dict.fromkeys(("rows", "dim", "changed"), pl.Int64),
    **dict.fromkeys(("drift_p50", "drift_p99", "drift_max"), pl.Float64),
    **dict.fromkeys(("non_finite", "added"), pl.Int64),
    "exact": pl.Boolean,
}
Pair = tuple[Matrix, Matrix]


class Changes:
    """What `recviz.diff` found. In a notebook it displays as a dashboard."""

    def __init__(self, tables: list[TableChange], notes: list[str], pairs: dict[str, Pair]) -> None:
        self._tables, self._notes = {table.name: table for table in tables}, tuple(notes)
        # Of the tables whose changed rows did not fit in memory.
        self._pairs = pairs

    @property
    def notes(self) -> tuple[str, ...]:
        """What did not match, what was left out, and which rows are not finite."""
        return self._notes

    def tables(self) -> pl.DataFrame:
        """A line per table, about the `rows` that both checkpoints have.

        Drift's quantiles are over the `changed` rows, with NaN ranking highest, and from a sample
        of them unless `exact`. `non_finite` counts rows of the later one, with those `added` to it.
        """
        lines = [
            (
                *(t.name, t.rows, t.dim, t.changed, t.drift.p50, t.drift.p99, t.drift.max),
                *(t.non_finite, t.added, t.drift.exact),
            )
            for t in self._tables.values()
        ]
        return pl.DataFrame(lines, schema=_TABLES, orient="row")

    def rows(self, table: str) -> pl.DataFrame:
        """A line per changed row. If they did not fit in `memory`, the table is read again.

        `drift` is the L2 distance between its two values, and `cosine` is 1 if it kept its
        direction; NaN if either has none.
        """
        own = self._tables[resolve(table, dict.fromkeys(self._tables, ()))]
        lines = own.lines
        if not own.drift.exact:
            chunks = _scan.chunks(*self._pairs[own.name])
            lines = _scan.joined(
                [ChangedRows(c.first_row + c.changed.row, c.changed.figures) for c in chunks]
            )
            at = np.searchsorted(lines.row, own.lines.row)
            if len(lines.row) != own.changed or not np.array_equal(
                lines.figures.take(at, axis=1, mode="clip"), own.lines.figures, equal_nan=True
            ):
                raise RuntimeError(
                    f"{own.name!r} has changed since it was compared. Call diff again."
                )
        frame = pl.DataFrame(
            {"row": lines.row, **dict(zip(FIGURES, lines.figures.astype(float), strict=True))}
        )
        labels = own.labels and pl.Series(own.labels.of(lines.row), dtype=pl.String)
        return frame.with_columns(label=pl.lit(labels, dtype=pl.String))

    def health(self, by_group: bool = False) -> pl.DataFrame:
        """As `Run.health`, over all rows, with the `checkpoint` "before" or "after" for a step.

        The groups are the rows that "changed", and those that are "unchanged".
        """
        frame = health_frame(
            {name: t.health for name, t in self._tables.items()}, by_group, GROUP_NAMES
        )
        when = pl.col("step").replace_strict({0: "before", 1: "after"})
        return frame.with_columns(when).rename({"step": "checkpoint"})

    def to_html(self, path: str | os.PathLike[str], *, title: str | None = None) -> None:
        """Write the dashboard as one file under 8 MB, which needs no network."""
        from recviz.widgets._changes import write_changes

        write_changes(list(self._tables.values()), self._notes, place(path), title)

    def __repr__(self) -> str:
        return as_text(list(self._tables.values()), self._notes)

    def show(self, *, display: bool = True) -> Dashboard:
        """Show the drift and health views, or outside a notebook, print a summary."""
        from recviz.widgets._changes import show_changes

        return show_changes(list(self._tables.values()), self._notes, display)

    def _ipython_display_(self) -> None:
        self.show()

    def _display_(self) -> object:
        """What marimo shows."""
        return self.show(display=False).widget


def _partners(before: Checkpoint, after: Checkpoint) -> dict[str, str]:
    """Names in `after` to those in `before`: equal, or else alone in differing by a prefix."""
    pairs = {name: name for name in after.matrices if name in before.matrices}
    old, new = ([name for name in own.matrices if name not in pairs] for own in (before, after))
    alike = [(a, b) for a in new for b in old if a.endswith(f".{b}") or b.endswith(f".{a}")]
    sole = [(a, b) for a, b in alike if sum(a == c or b == d for c, d in alike) == 1]
    return pairs | dict(sole)


def _mismatch(old: Matrix, new: Matrix) -> str:
    if old.trouble or new.trouble:
        return old.trouble or new.trouble
    if kinds := [own.dtype for own in (old, new) if not own.dtype.is_floating_point]:
        return f"it is stored as {kinds[0]}, as a quantized table is. Pass the module instead"
    if old.shape[1] != new.shape[1]:
        return f"its rows had {old.shape[1]:,} columns before and have {new.shape[1]:,} after"
    if old.shape[0] > new.shape[0]:
        return (
            f"it shrank from {old.shape[0]:,} rows to {new.shape[0]:,}, so its rows may have other "
            "numbers. If it grew, swap `before` and `after`"
        )
    return "" if all(old.shape) else "it is empty"


def _pairs(
    before: Checkpoint, after: Checkpoint, wanted: Iterable[str] | None
) -> tuple[dict[str, Pair], list[str]]:
    """Those to compare, and what does not match."""
    partners, notes = _partners(before, after), []
    owners = {old: new for new, old in partners.items()}
    if wanted is None:
        sure = any(own.is_sure for own in (before, after))
        names = [*after.tables] if after.is_sure or not sure else []
        names += [owners.get(n, n) for n in before.tables if before.is_sure or not sure]
    else:
        known = {name: [partners.get(name, name)] for name in after.matrices}
        known |= {name: [] for name in before.matrices if name not in owners}
        names = [resolve(name, known) for name in ([wanted] if isinstance(wanted, str) else wanted)]
    pairs, alone = {}, [name for name in dict.fromkeys(names) if name not in partners]
    for which, own in (("before", before), ("after", after)):
        if only := [name for name in alone if name in own.matrices]:
            notes.append(f"Only `{which}` has {listing(only)}, so that is not compared.")
    for name in (name for name in dict.fromkeys(names) if name in partners):
        old, new = before.matrices[partners[name]], after.matrices[name]
        if reason := _mismatch(old, new):
            notes.append(f"{name!r} is not compared: {reason}.")
        else:
            pairs[name] = old, new
    return pairs, notes


def _remarks(table: TableChange, name: str, pair: Pair) -> Iterable[str]:
    if table.added:
        yield (
            f"{name!r} grew from {table.rows:,} rows to {table.rows + table.added:,}, and is "
            f"compared on the {table.rows:,} in common."
        )
    if pair[0].dtype != pair[1].dtype:
        yield f"{name!r} went from {pair[0].dtype} to {pair[1].dtype}. Drift includes any rounding."
    if table.non_finite:
        rows = ", ".join(map(str, table.broken_rows))
        found = f"{table.non_finite:,} of its rows"
        yield f"{name!r} has NaN or infinite values in {found}, such as {rows}."


def diff(
    before: Any,
    after: Any,
    labels: Mapping[str, Any] | None = None,
    *,
    tables: str | Iterable[str] | None = None,
    allow_pickle: bool = False,
    memory: str | int = "1GB",
    progress: bool = True,
) -> Changes:
    """Which rows changed between two checkpoints, how far, and in which direction.

    Args:
        before, after: Each a module, a state dict, or the path or URL of a `.safetensors` file, a
            file of `torch.save`, or a distributed checkpoint. Files are read in chunks.
        labels: For any table, names for its rows, as `track` takes them.
        tables: The matrices to compare. By default a module's embedding tables, or with no module,
            every matrix that has no bias beside it.
        allow_pickle: Read a distributed checkpoint's metadata, which is a pickle and can run code.
        memory: For the changed rows' figures, at 24 bytes each. Past it, quantiles are estimates.
        progress: Show a bar if it takes more than a second.
    """
    room = parse_bytes(memory, "memory")
    sides = (
        open_checkpoint(before, "before", allow_pickle),
        open_checkpoint(after, "after", allow_pickle),
    )
    pairs, notes = _pairs(*sides, tables)
    if not pairs:
        known = (
            f"No matrix seems to be a table. Name some of {listing(sides[1].matrices)} in `tables`."
        )
        raise ValueError(f"There is nothing to compare. {' '.join(notes) or known}")
    named = read_labels(labels, [Table(name, *new.shape) for name, (_, new) in pairs.items()], room)
    for note in notes:
        warnings.warn(note, RecvizWarning, stacklevel=2)
    if tables is None and not sides[0].is_sure and (layers := sides[1].layers):
        notes.append(
            f"Left out as layers, for having a bias: {listing(layers)}. `tables` can name those."
        )
    values, found = sum(old.shape[0] * old.shape[1] for old, _ in pairs.values()), []
    rows, short = sum(old.shape[0] for old, _ in pairs.values()), short_names(pairs)
    with progress_bar(progress, "Comparing", values, " weights") as bar:
        for name, pair in pairs.items():
            share = room * pair[0].shape[0] // rows
            found.append(_scan.compare(name, *pair, named.get(name), share, bar.update))
            notes += _remarks(found[-1], short[name], pair)
    return Changes(found, notes, {t.name: pairs[t.name] for t in found if not t.drift.exact})
