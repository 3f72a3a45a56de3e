"""`recviz.diff`: what changed between two checkpoints."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from recviz._errors import RecvizWarning
from recviz._names import listing, parse_bytes, resolve, short_names
from recviz._progress import progress_bar
from recviz._storage import place
from recviz.analysis._change import FIGURES, GROUP_NAMES, ChangedRows, Diff, TableChange, as_text
from recviz.analysis._frames import health_frame
from recviz.model import Table
from recviz.offline._checkpoints import Checkpoint, open_checkpoint
from recviz.offline._matrix import Matrix
from recviz.offline._table_diff import SURE_MOST, chunks, compare, joined
from recviz.tracker._options import read_labels

if TYPE_CHECKING:
    from recviz.view._dashboard import Dashboard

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

    def __init__(self, diff: Diff, pairs: dict[str, Pair]) -> None:
        self._diff, self._tables = diff, {table.name: table for table in diff.tables}
        # Of the tables whose changed rows did not fit in memory.
        self._pairs = pairs

    @property
    def notes(self) -> tuple[str, ...]:
        """What did not match, what was left out, and which rows are not finite."""
        return tuple(self._diff.notes)

    def tables(self) -> pl.DataFrame:
        """A line per table, about the `rows` that both checkpoints have.

        Drift's quantiles are over the `changed` rows, with NaN ranking highest, and from a sample
        of them unless `exact`. `non_finite` counts rows of the later one, with those `added` to it.

        Columns: `table, rows, dim, changed, drift_p50, drift_p99, drift_max, non_finite, added,
        exact`.
        """
        records = [
            (
                *(t.name, t.rows, t.dim, t.changed, t.drift.p50, t.drift.p99, t.drift.max),
                *(t.non_finite, t.added, t.drift.exact),
            )
            for t in self._tables.values()
        ]
        return pl.DataFrame(records, schema=_TABLES, orient="row")

    def rows(self, table: str, top: int | None = None) -> pl.DataFrame:
        """A line per changed row. If they did not fit in `memory`, the table is read again.

        `drift` is the L2 distance between its two values, and `cosine` is 1 if it kept its
        direction; NaN if either has none. `top` keeps so many that moved most, with NaN first.

        Columns: `row, drift, cosine, norm_before, norm_after, label`.
        """
        change = self._tables[resolve(table, dict.fromkeys(self._tables, ()))]
        if top is not None and top < 0:
            raise ValueError(f"`top` is a number of rows, and cannot be {top}.")
        changed = change.sample
        if top is not None and top <= SURE_MOST:
            changed = change.moved
        elif not change.drift.exact:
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
        if top is not None:
            order = np.argsort(np.nan_to_num(-changed.figures[0], nan=-np.inf), kind="stable")[:top]
            changed = ChangedRows(changed.row[order], changed.figures[:, order])
        frame = pl.DataFrame(
            {"row": changed.row, **dict(zip(FIGURES, changed.figures.astype(float), strict=True))}
        )
        texts = change.labels.texts(changed.row) if change.labels else [None] * frame.height
        return frame.with_columns(label=pl.Series(texts, dtype=pl.String))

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

        write_changes(self._diff, place(path), title)

    def __repr__(self) -> str:
        return as_text(self._diff)

    def show(self, *, display: bool = True) -> Dashboard:
        """Show the drift and health views, or outside a notebook, print a summary."""
        from recviz.view._changes import show_changes

        return show_changes(self._diff, display)

    def _ipython_display_(self) -> None:
        self.show()

    def _display_(self) -> object:
        """What marimo shows."""
        return self.show(display=False).widget


def _partners(before: Checkpoint, after: Checkpoint) -> dict[str, str]:
    """Names in `after` to those in `before`: equal, or else alone in differing by a prefix."""
    pairs = {name: name for name in after.matrices if name in before.matrices}
    old, new = (
        [name for name in side.matrices if name not in pairs and name not in side.beside]
        for side in (before, after)
    )
    alike = [(a, b) for a in new for b in old if a.endswith(f".{b}") or b.endswith(f".{a}")]
    sole = [(a, b) for a, b in alike if sum(a == c or b == d for c, d in alike) == 1]
    return pairs | dict(sole)


def _mismatch(old: Matrix, new: Matrix) -> str:
    if old.trouble or new.trouble:
        return old.trouble or new.trouble
    if len(old.shape) > 2 or len(new.shape) > 2:
        return "it has more than two dimensions"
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


def _left_out(before: Checkpoint, after: Checkpoint) -> Iterable[str]:
    """Names the matrices that were not taken for tables on either side."""
    partners = _partners(before, after)
    owners, names = {old: new for new, old in partners.items()}, defaultdict(list)
    for side, other, twins in ((after, before, partners), (before, after, owners)):
        for name in () if side.is_sure else side.matrices:
            reason = side.left_out.get(name, "as no table of the module" * other.is_sure)
            is_said = side is before and name in twins and not other.is_sure
            if reason and not is_said and twins.get(name) not in other.tables:
                names[reason].append(name)
    return (f"Left out {reason}: {listing(own)}." for reason, own in names.items())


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

    Weights are found under `state_dict`, `model` and the like, and wrappers' prefixes do not
    matter. Matrices that are saved beside the model are compared too. `notes` names every matrix
    that is left out, such as an optimizer's state. Tensors of one dimension are not looked at.

    A table that grew is compared on the rows in common. One that shrank, changed width, is
    quantized in a file or is on one side only is left out with a warning. A sharded module or state
    dict must be whole in this process.

    Files are read in chunks. One with a transposed or quantized tensor, or from before torch 1.6,
    is loaded whole, and one on a web server is downloaded to a temporary file. Without
    `allow_pickle`, files of `torch.save` are read with `weights_only=True`.

    Args:
        before: A module, a state dict, or the path or URL of a `.safetensors` file, a file of
            `torch.save`, a Hugging Face folder or its index, or a distributed checkpoint.
        after: The later one, in any of those forms.
        labels: For any table, names for its rows, as `track` takes them.
        tables: The matrices to compare. By default a module's embedding tables, or with no module,
            every matrix that has no bias beside it.
        allow_pickle: Trust the files, which can then run any code. It is needed for a distributed
            checkpoint, for pickle protocol 4 and 5, and for a file with more than tensors in it.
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
    values, found = sum(old.shape[0] * old.shape[1] for old, _ in pairs.values()), []
    rows, short = sum(old.shape[0] for old, _ in pairs.values()), short_names(pairs)
    with progress_bar(progress, "Comparing", values, " weights") as bar:
        for name, pair in pairs.items():
            share = room * pair[0].shape[0] // rows
            found.append(compare(name, *pair, named.get(name), share, bar.update))
            notes += _remarks(found[-1], short[name], pair)
    notes += _left_out(*sides) if tables is None else ()
    whole = Diff(sides[0].name, sides[1].name, found, notes)
    return Changes(whole, {t.name: pairs[t.name] for t in found if not t.drift.exact})
