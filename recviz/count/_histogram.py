"""How many rows have how many lookups, in a form that counting can keep up.

Counts below 2,048 each have a group, and above that a group is 1/32 of a doubling. The running form
says how many rows have `reached` each group, so a lookup adds to one number and takes from none.
"""

from __future__ import annotations

import numpy as np

_EXACT_GROUPS = 2048
# The fewest lookups of a row in each group. Group 0 has no meaning.
LEAST = np.concatenate([np.arange(_EXACT_GROUPS), *(np.arange(32, 64) << n for n in range(6, 48))])
_MIDDLE = (LEAST[:-1] + LEAST[1:] - 1) / 2


def reached(totals: np.ndarray) -> np.ndarray:
    """The running form, for rows with these totals."""
    rows = np.bincount(np.searchsorted(LEAST, totals, side="right") - 1, minlength=len(LEAST))
    return rows[::-1].cumsum()[::-1].astype(np.uint32)


def groups(reached: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each group with rows: its `LEAST`, its rows, and their lookups, to within 1.6%."""
    filled = 1 + np.flatnonzero(reached[1:-1] != reached[2:])
    rows = (reached[filled] - reached[filled + 1]).astype(np.int64)
    return LEAST[filled], rows, rows * _MIDDLE[filled]
