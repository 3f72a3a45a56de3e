"""What became of one table between two checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recviz._names import printable, short_names
from recviz.analysis._findings._base import count
from recviz.analysis._text import aligned
from recviz.count._health import RowGroup, health_of, norms
from recviz.count._records import DriftPoint, Health, Labels, Spectrum, Vectors

# A changed row's figures, in the order of `ChangedRows.figures`.
FIGURES = ("drift", "cosine", "norm_before", "norm_after")
GROUP_NAMES = ("all", "changed", "unchanged")


class ChangedRows(NamedTuple):
    row: np.ndarray
    # [FIGURES, rows]
    figures: np.ndarray


@dataclass(frozen=True)
class TableChange:
    name: str
    # Those that both checkpoints have, and those that only the later one has.
    rows: int
    added: int
    dim: int
    changed: int
    # In the later checkpoint, with the first few.
    non_finite: int
    broken_rows: tuple[int, ...]
    drift: DriftPoint
    # The changed rows: all if `drift` is exact, and otherwise a uniform sample.
    sample: ChangedRows
    # Those that moved most, with the ones that are not finite first; and the finite ones' values.
    moved: ChangedRows
    vectors: Vectors
    # Step 0 is before and 1 is after. Changed rows take the place of hot ones.
    health: tuple[Health, Spectrum]
    labels: Labels | None


class Diff(NamedTuple):
    # The two checkpoints' names.
    before: str
    after: str
    tables: Sequence[TableChange]
    notes: Sequence[str]


def health_of_change(
    samples: Sequence[Vectors], sizes: Sequence[int], known: Sequence[ChangedRows]
) -> tuple[Health, Spectrum]:
    """From uniform samples of the rows that changed, and of those that did not."""
    before, after = [], []
    for sample, rows in zip(samples, sizes, strict=True):
        with np.errstate(all="ignore"):
            both = np.stack([norms(sample.now - sample.start), norms(sample.now)], dtype=float)
            moved, size = np.square(both[:, np.isfinite(both).all(axis=0)]).sum(axis=1)
        before.append(RowGroup(sample.start, rows))
        after.append(RowGroup(sample.now, rows, moved, size))
    (first, _), (last, spectrum) = health_of(0, *before), health_of(1, *after)
    health = Health.joined([first, last])
    for step in (0, 1):  # A sample may miss a row that blew up.
        each = [rows.figures[2 + step] for rows in known]
        largest = max(own.max(initial=0, where=np.isfinite(own)) for own in each)
        changed = (health.step == step) & (health.group < 2)
        health.norm_max[changed] = np.maximum(health.norm_max[changed], largest)
    return health, spectrum


def grid(tables: Sequence[TableChange]) -> list[tuple[str, ...]]:
    """A header, and a line of text for each table."""
    short = short_names(table.name for table in tables)
    records = [
        (
            *(short[t.name], f"{t.rows:,}", f"{t.changed:,}"),
            *(f"{'' if t.drift.exact else '~'}{t.drift.p50:.3g}", f"{t.drift.max:.3g}"),
            f"{t.non_finite:,}",
        )
        for t in tables
    ]
    return [("table", "rows", "changed", "median drift", "max drift", "not finite"), *records]


def as_text(diff: Diff) -> str:
    before, after, tables, notes = diff
    lines = [f"recviz diff: {count(len(tables), 'table')}, from {before} to {after}"]
    lines += aligned(grid(tables))
    lines += [] if all(table.drift.exact for table in tables) else ["~ marks an estimate."]
    return "\n".join(map(printable, [*lines, *(f"Note: {note}" for note in notes)]))
