"""`recviz.diff`: what changed between two checkpoints, in one pass over each table."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

from recviz._errors import RecvizWarning
from recviz._names import listing, parse_bytes, resolve, short_names
from recviz._progress import progress_bar
from recviz._storage import place
from recviz.analysis._change import FIGURES, GROUP_NAMES, ChangedRows, TableChange, as_text
from recviz.analysis._frames import health_frame
from recviz.count._records import DriftPoint, Labels, Vectors, drift_point
from recviz.count._samplers import in_even_sample, least
from recviz.model import Table
from recviz.offline._checkpoints import Checkpoint, Matrix, open_checkpoint
from recviz.tracker._options import read_labels

if TYPE_CHECKING:
    from recviz.view._dashboard import Dashboard

# Values in a chunk. Both sides and their difference then stay in a core's own cache.
_CHUNK = 1 << 18
_MOVED, _EXAMPLES, _LINE_BYTES = 100, 5, 24
_LEAST_SAMPLE, _SAMPLE_VALUES = 4096, 1 << 22


class Chunk(NamedTuple):
    first_row: int
    before: np.ndarray
    after: np.ndarray
    # Counted from `first_row`: those that changed, and those that are not finite now.
    changed: ChangedRows
    broken: np.ndarray


def _chunk_rows(dim: int) -> int:
    return max(_CHUNK // dim, 1)


def _floats(values: Tensor) -> np.ndarray:
    return (values if values.dtype == torch.float64 else values.float()).numpy()


def _figures(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    moved = new - old
    pairs = (moved, moved), (old, new), (old, old), (new, new)
    figures = np.stack([np.einsum("ij,ij->i", *pair) for pair in pairs])
    # Squares that float32 cannot hold are worked out again.
    squares = figures[[0, 2, 3]]
    odd = np.flatnonzero(~((squares.min(axis=0) > 1e-30) & (squares.max(axis=0) < 1e37)))
    figures[[0, 2, 3]] = np.sqrt(squares)
    figures[1] = (figures[1] / figures[2] / figures[3]).clip(-1, 1)
    if len(odd) and old.dtype != np.float64:
        figures[:, odd] = _figures(old[odd].astype(np.float64), new[odd].astype(np.float64))
    return figures


def _compared(first_row: int, before: np.ndarray, after: np.ndarray) -> Chunk:
    with np.errstate(all="ignore"):
        rows, broken = np.flatnonzero((before != after).any(axis=1)), np.zeros(0, np.int64)
        if not np.isfinite(np.einsum("ij,ij->", after, after)):
            broken = np.flatnonzero(~np.isfinite(after).all(axis=1))
            old, new = before[broken], after[broken]
            rows = np.setdiff1d(rows, broken[((old == new) | np.isnan(old) & np.isnan(new)).all(1)])
        both = (
            side if len(rows) == len(side) else side.take(rows, axis=0) for side in (before, after)
        )
        return Chunk(first_row, before, after, ChangedRows(rows, _figures(*both)), broken)


def chunks(before: Matrix, after: Matrix) -> Iterator[Chunk]:
    """Over the rows of `before`. Each one's values last until the next."""
    (rows, dim), readers = before.shape, (before.reader(), after.reader())
    for start in range(0, rows, size := _chunk_rows(dim)):
        yield _compared(start, *(_floats(read(start, min(start + size, rows))) for read in readers))


def joined(parts: list[ChangedRows]) -> ChangedRows:
    none = ChangedRows(np.zeros(0, np.int64), np.zeros((4, 0), np.float32))
    return ChangedRows(*(np.hstack(column) for column in zip(none, *parts, strict=True)))


class _RowSample:
    """Arrays whose first axis is rows, for up to `most` rows: all of them, or a uniform sample."""

    def __init__(self, most: int, at_once: int) -> None:
        self._most, self._room, self._size, self.level = most, most + at_once, 0, 0
        self._arrays: list[np.ndarray] = []

    def wanted(self, rows: np.ndarray) -> np.ndarray | slice:
        return np.flatnonzero(in_even_sample(rows, self.level)) if self.level else slice(None)

    def add(self, *arrays: np.ndarray) -> None:
        """The first has the rows."""
        # Memory that is never written to costs nothing.
        self._arrays = self._arrays or [
            np.empty((self._room, *a.shape[1:]), a.dtype) for a in arrays
        ]
        start, self._size = self._size, self._size + len(arrays[0])
        for kept, new in zip(self._arrays, arrays, strict=True):
            kept[start : self._size] = new
        if self._size > self._most:
            self.level += 1
            every, self._size = self.arrays, 0
            wanted = self.wanted(every[0])
            self.add(*(each[wanted] for each in every))

    @property
    def arrays(self) -> list[np.ndarray]:
        return [array[: self._size] for array in self._arrays]


class _MostMoved:
    def __init__(self, dim: int) -> None:
        self.top, self.broken, self.vectors = joined([]), joined([]), Vectors.none(dim)

    def add(self, chunk: Chunk) -> None:
        (rows, figures), first = chunk.changed, chunk.first_row
        bar = self.top.figures[0, -1] if len(self.top.row) == _MOVED else 0
        if not len(at := np.flatnonzero(~(figures[0] <= bar))):
            return
        finite = np.isfinite(figures[0, at])
        odd, at = at[~finite][: _MOVED // 2 - len(self.broken.row)], at[finite]
        self.broken = joined([self.broken, ChangedRows(first + rows[odd], figures[:, odd])])
        at = at[least(-figures[0, at], _MOVED)]
        both = joined([self.top, ChangedRows(first + rows[at], figures[:, at])])
        best = least(-both.figures[0], _MOVED)
        self.top = ChangedRows(both.row[best], both.figures[:, best])
        pairs = (self.vectors.start, chunk.before), (self.vectors.now, chunk.after)
        self.vectors = Vectors(
            self.top.row, *(np.concatenate([kept, new[rows[at]]])[best] for kept, new in pairs)
        )


def compare(
    name: str,
    before: Matrix,
    after: Matrix,
    labels: Labels | None,
    memory: int,
    advance: Callable[[int], None],
) -> TableChange:
    """It keeps the changed rows' figures in `memory` bytes, and tells `advance` of each value."""
    (rows, dim), changed, non_finite = before.shape, 0, 0
    broken: list[int] = []
    step, moved = _chunk_rows(dim), _MostMoved(dim)
    figures_kept = _RowSample(min(max(memory // _LINE_BYTES, _LEAST_SAMPLE), rows), step)
    size = max(min(_LEAST_SAMPLE, _SAMPLE_VALUES // dim), 256)
    samples = _RowSample(min(size, rows), step), _RowSample(min(size, rows), step)
    for chunk in chunks(before, after):
        (changed_rows, figures), first = chunk.changed, chunk.first_row
        changed, non_finite = changed + len(changed_rows), non_finite + len(chunk.broken)
        broken += (first + chunk.broken[: _EXAMPLES - len(broken)]).tolist()
        at = figures_kept.wanted(first + changed_rows)
        figures_kept.add(first + changed_rows[at], figures.T[at])
        moved.add(chunk)
        still = np.ones(len(chunk.after), bool)
        still[changed_rows] = False
        for sample, some in zip(samples, (changed_rows, np.flatnonzero(still)), strict=True):
            some = some[sample.wanted(first + some)]
            sample.add(first + some, chunk.before[some], chunk.after[some])
        advance(chunk.after.size)
    read = after.reader()
    for start in range(rows, after.shape[0], step):
        added = _floats(read(start, min(start + step, after.shape[0])))
        odd = start + np.flatnonzero(~np.isfinite(added).all(axis=1))
        non_finite, broken = non_finite + len(odd), broken + odd[: _EXAMPLES - len(broken)].tolist()
    kept = ChangedRows(figures_kept.arrays[0], figures_kept.arrays[1].T)
    most = joined([moved.broken, moved.top])
    drift = drift_point(0, kept.figures[0], most.figures[0], not figures_kept.level)
    return TableChange(
        *(name, rows, after.shape[0] - rows, dim, changed, non_finite),
        broken_rows=tuple(broken),
        drift=drift or DriftPoint(0, 0.0, 0.0, 0.0, 0.0, True),
        sample=kept,
        moved=most,
        vectors=moved.vectors,
        samples=(Vectors(*samples[0].arrays), Vectors(*samples[1].arrays)),
        labels=labels,
    )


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
        records = [
            (
                *(t.name, t.rows, t.dim, t.changed, t.drift.p50, t.drift.p99, t.drift.max),
                *(t.non_finite, t.added, t.drift.exact),
            )
            for t in self._tables.values()
        ]
        return pl.DataFrame(records, schema=_TABLES, orient="row")

    def rows(self, table: str) -> pl.DataFrame:
        """A line per changed row. If they did not fit in `memory`, the table is read again.

        `drift` is the L2 distance between its two values, and `cosine` is 1 if it kept its
        direction; NaN if either has none.
        """
        change = self._tables[resolve(table, dict.fromkeys(self._tables, ()))]
        changed = change.sample
        if not change.drift.exact:
            again = chunks(*self._pairs[change.name])
            changed = joined(
                [ChangedRows(c.first_row + c.changed.row, c.changed.figures) for c in again]
            )
            at = np.searchsorted(changed.row, change.sample.row)
            if len(changed.row) != change.changed or not np.array_equal(
                changed.figures.take(at, axis=1, mode="clip"), change.sample.figures, equal_nan=True
            ):
                raise RuntimeError(
                    f"{change.name!r} has changed since it was compared. Call diff again."
                )
        frame = pl.DataFrame(
            {"row": changed.row, **dict(zip(FIGURES, changed.figures.astype(float), strict=True))}
        )
        labels = change.labels and pl.Series(change.labels.texts(changed.row), dtype=pl.String)
        return frame.with_columns(label=pl.lit(labels, dtype=pl.String))

    def health(self, by_group: bool = False) -> pl.DataFrame:
        """As `Run.health`, over all rows, with the `checkpoint` "before" or "after" for a step.

        The groups are the rows that "changed", and those that are "unchanged".
        """
        frame = health_frame(
            {name: t.health[0] for name, t in self._tables.items()}, by_group, GROUP_NAMES
        )
        when = pl.col("step").replace_strict({0: "before", 1: "after"})
        return frame.with_columns(when).rename({"step": "checkpoint"})

    def to_html(self, path: str | os.PathLike[str], *, title: str | None = None) -> None:
        """Write the dashboard as one file under 8 MB, which needs no network."""
        from recviz.view._changes import write_changes

        write_changes(list(self._tables.values()), self._notes, place(path), title)

    def __repr__(self) -> str:
        return as_text(list(self._tables.values()), self._notes)

    def show(self, *, display: bool = True) -> Dashboard:
        """Show the drift and health views, or outside a notebook, print a summary."""
        from recviz.view._changes import show_changes

        return show_changes(list(self._tables.values()), self._notes, display)

    def _ipython_display_(self) -> None:
        self.show()

    def _display_(self) -> object:
        """What marimo shows."""
        return self.show(display=False).widget


def _partners(before: Checkpoint, after: Checkpoint) -> dict[str, str]:
    """Names in `after` to those in `before`: equal, or else alone in differing by a prefix."""
    pairs = {name: name for name in after.matrices if name in before.matrices}
    old, new = ([name for name in side.matrices if name not in pairs] for side in (before, after))
    alike = [(a, b) for a in new for b in old if a.endswith(f".{b}") or b.endswith(f".{a}")]
    sole = [(a, b) for a, b in alike if sum(a == c or b == d for c, d in alike) == 1]
    return pairs | dict(sole)


def _mismatch(old: Matrix, new: Matrix) -> str:
    if old.trouble or new.trouble:
        return old.trouble or new.trouble
    if kinds := [matrix.dtype for matrix in (old, new) if not matrix.dtype.is_floating_point]:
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
        sure = any(side.is_sure for side in (before, after))
        names = [*after.tables] if after.is_sure or not sure else []
        names += [owners.get(n, n) for n in before.tables if before.is_sure or not sure]
    else:
        known = {name: [partners.get(name, name)] for name in after.matrices}
        known |= {name: [] for name in before.matrices if name not in owners}
        names = [resolve(name, known) for name in ([wanted] if isinstance(wanted, str) else wanted)]
    pairs, alone = {}, [name for name in dict.fromkeys(names) if name not in partners]
    for which, side in (("before", before), ("after", after)):
        if only := [name for name in alone if name in side.matrices]:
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
            found.append(compare(name, *pair, named.get(name), share, bar.update))
            notes += _remarks(found[-1], short[name], pair)
    return Changes(found, notes, {t.name: pairs[t.name] for t in found if not t.drift.exact})
