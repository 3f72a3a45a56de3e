"""One table that serves many fields, each from its own range of rows.

`track`'s `fields` gives each field's number of rows, in row order, as a dict or a list. Without it,
a table has fields if its first input has 2 to 1,024 columns that go on reading separate ranges of
rows. They are named `column 0` and so on, and columns that share rows are one field. Each starts at
the least row that it has read, so rows that no column reads fall to the field before.

`untrained_served` and `hot_row` judge each field by itself. Past 65,536 touched rows, a running
dashboard estimates each field's `touched` and `untrained_share`.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from recviz.count._summary import Field, Overlap

# A live summary's fields are judged from up to this many rows, besides the heavy ones.
FIELD_ROWS = 1 << 16
_MOST_COLUMNS = 1024
# After this many examples, columns do not keep apart by chance; and after this many, ones that
# have read a single row each are positions, not fields.
_LEAST_EXAMPLES, _ENOUGH_EXAMPLES = 16, 4096
# After this many examples, two columns whose ranges share less than this are meant to be apart.
_OVERLAP_EXAMPLES, _SLIGHT = 256, 0.3
_NOTHING = np.iinfo(np.int64).max


class FieldCounts:
    """The lookups of each `given` field, or else of each column of the table's input.

    Columns whose ranges of rows overlap are one field. Once no fields are left, it `is_over`.
    """

    def __init__(self, rows: int, first_row: int, given: Mapping[str, int] | None) -> None:
        self._rows, self._first_row, self._names = rows, first_row, list(given or ())
        sizes = np.array(list((given or {}).values()), np.int64)
        # The least and greatest row of each field or column; its lookups, and the scored ones.
        self._low, self._high = sizes.cumsum() - sizes, sizes.cumsum() - 1
        self._counts = np.zeros((2, len(sizes)), np.int64)
        self._examples = 0
        # The least and greatest row of each column, whether or not fields are given.
        self._reach = np.zeros((2, 0), np.int64)
        self.is_over = False

    def add(self, ids: np.ndarray, columns: int, padding: int, scored: bool) -> None:
        """`columns` is 0 if the bags are not equally long."""
        if not len(self._low):
            if not 2 <= columns <= _MOST_COLUMNS:
                self.is_over = True
                return
            self._low, self._high = np.full(columns, _NOTHING), np.full(columns, -1)
            self._counts = np.zeros((2, columns), np.int64)
        rows = ids + self._first_row
        real = (ids >= 0) & (rows < self._rows) & (ids != padding)
        if columns == len(self._low):
            self._note_reach(rows.reshape(-1, columns), real.reshape(-1, columns))
        if not self._names and columns == len(self._low):
            added = self._by_column(real.reshape(-1, columns))
        else:
            order = self._low.argsort()
            which = np.searchsorted(self._low[order], rows[real], side="right") - 1
            added = np.bincount(order[which.clip(min=0)], minlength=len(order))
        self._counts[: 1 + scored] += added

    def _note_reach(self, rows: np.ndarray, real: np.ndarray) -> None:
        low = rows.min(axis=0, where=real, initial=_NOTHING)
        high = rows.max(axis=0, where=real, initial=-1)
        if self._examples:
            low, high = np.minimum(low, self._reach[0]), np.maximum(high, self._reach[1])
        self._reach, self._examples = np.stack([low, high]), self._examples + len(rows)

    def _overlapping(self) -> np.ndarray:
        (low, high), (next_low, next_high) = self._reach[:, :-1], self._reach[:, 1:]
        in_turn = (low < next_low) & (next_low <= high) & (high < next_high)
        return np.flatnonzero(in_turn & (high - next_low < _SLIGHT * (next_high - low)))

    def overlaps(self) -> tuple[Overlap, ...]:
        found = self._overlapping().tolist() if self._examples >= _OVERLAP_EXAMPLES else ()
        return tuple(
            Overlap(at, int(self._reach[0, at + 1]), int(self._reach[1, at])) for at in found
        )

    def _by_column(self, real: np.ndarray) -> np.ndarray:
        self._low, self._high = self._reach
        order, starts = self._groups()
        merged = len(starts) < 2 and len(order) == len(self._low)
        merged &= not len(self._overlapping())
        self.is_over = merged or (self._examples >= _ENOUGH_EXAMPLES and not self._has_fields())
        return np.asarray(real.sum(axis=0))

    def _groups(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns that have read a row, by their least, and where each field starts in them."""
        order = self._low.argsort(kind="stable")[: np.count_nonzero(self._high >= 0)]
        reach = np.append(-1, np.maximum.accumulate(self._high[order]))
        return order, np.flatnonzero(self._low[order] > reach[:-1])

    def _has_fields(self) -> bool:
        order, starts = self._groups()
        if len(starts) < 2 or self._examples < _LEAST_EXAMPLES:
            return False
        varied = np.maximum.reduceat(self._high[order], starts) > self._low[order][starts]
        return bool(varied.sum() >= 2)

    def fields(self) -> tuple[Field, ...]:
        """A found field starts at the least row that it has read, and the first one at 0."""
        if self.is_over or not (self._names or self._has_fields()):
            return ()
        order, starts = self._groups()
        names = self._names or [_name(sorted(group)) for group in np.split(order, starts[1:])]
        lookups, scored = np.add.reduceat(self._counts[:, order], starts, axis=1).tolist()
        firsts = [0, *self._low[order][starts][1:].tolist()]
        sizes = np.diff([*firsts, self._rows]).tolist()
        return tuple(map(Field, names, firsts, sizes, lookups, scored))


def _name(columns: list[int]) -> str:
    if len(columns) == 1:
        return f"column {columns[0]}"
    if columns[-1] - columns[0] == len(columns) - 1:
        return f"columns {columns[0]}–{columns[-1]}"
    return f"columns {', '.join(map(str, columns[:3]))}{'…' * (len(columns) > 3)}"
