"""What readings of a table's weights show besides drift: stillness, padding and replicas."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from recviz.count._summary import RowLines, Signs, Traits
from recviz.model import Table

# Fewer rows than this, looked up and unmoved, prove nothing about a table that once moved.
_LEAST_ROWS = 3


class Sight(NamedTuple):
    """Some rows of a table, between two steps."""

    lines: RowLines
    values: np.ndarray
    # Where among them the evenly spaced rows are, which every reading has.
    spaced: np.ndarray
    traits: Traits
    trainable: bool
    # The steps that have trained it so far, and the most that an optimizer gathers gradients over.
    learned: int
    accumulation: int


def _prints(values: np.ndarray) -> np.ndarray:
    """A number for each row, which changes if any of its bits do."""
    words = np.ascontiguousarray(values).view(np.int32)
    return np.asarray(np.einsum("ij,j->i", words, 2 * np.arange(words.shape[1], dtype="i4") + 1))


def _size(values: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.sqrt(np.square(values, dtype=np.float64).sum())))


class SignWatch:
    def __init__(self, table: Table, several_ranks: bool) -> None:
        self._table = table
        self._has_replicas = (
            several_ranks and table.is_replica and not table.syncs_rarely
        ) and table.stored_rows is None
        self.has_moved = self.began_broken = False
        # The last checkpoint's rows, their counts and prints; and the first one's spaced prints.
        self._last: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self._first_spaced: np.ndarray | None = None
        self._learned_at_move = 0
        self._first_padding: np.ndarray | None = None
        self._replica_values: list[tuple[int, tuple[float, ...]]] = []

    def _may_have_moved(self, sight: Sight, prints: np.ndarray) -> bool:
        """Since the last checkpoint."""
        lines, drifted = sight.lines, sight.lines.measured & (sight.lines.drift != 0)
        if self._last is None:
            return bool(drifted.any())
        rows, counts, before = self._last
        at = np.searchsorted(rows, lines.row).clip(max=len(rows) - 1)
        known = rows[at] == lines.row
        if (known & (before[at] != prints)).any():
            return True
        # A loaded checkpoint gives every row a drift, and then that of a new row says nothing.
        untouched = lines.lookups[sight.spaced] == 0
        was_replaced = (untouched & (prints[sight.spaced] != self._first_spaced)).any()
        if not was_replaced and (drifted & ~known).any():
            return True
        tried = np.count_nonzero(lines.count > np.where(known, counts[at], lines.count))
        in_doubt = tried < min(_LEAST_ROWS, int(np.count_nonzero(lines.count)))
        return bool(self.has_moved and in_doubt and not sight.traits.read_directly)

    def checkpoint(self, sight: Sight, step: int) -> None:
        prints = _prints(sight.values)
        moved = self._may_have_moved(sight, prints)
        self.has_moved |= moved
        if moved or not sight.trainable:
            self._learned_at_move = sight.learned
        if self._last is None:
            self._first_spaced, self._first_padding = prints[sight.spaced], self._padding(sight)
        self._last = sight.lines.row, sight.lines.count, prints
        if self._has_replicas and sight.values.size:
            values = np.nan_to_num(sight.values[sight.spaced, 0], posinf=0, neginf=0).tolist()
            self._replica_values = [*self._replica_values[-1:], (step, tuple(values))]

    def _padding(self, sight: Sight) -> np.ndarray | None:
        row = sight.traits.padding_row
        if row is None or not self._table.stores(np.array(row - self._table.first_row)):
            return None
        return np.array(sight.values[np.searchsorted(sight.lines.row, row)])

    def signs(self, sight: Sight) -> Signs:
        still = sight.learned - self._learned_at_move
        if still <= 2 * sight.accumulation or self._may_have_moved(sight, _prints(sight.values)):
            still = 0
        norm = drift = 0.0
        if (padding := self._padding(sight)) is not None:
            first = padding if self._first_padding is None else self._first_padding
            with np.errstate(all="ignore"):
                norm, drift = _size(padding), _size(padding - first)
        return Signs(still, self.began_broken, norm, drift, tuple(self._replica_values))
