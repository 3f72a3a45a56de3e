"""Goes through a table's touched rows in turn, for those that are not finite or have exploded."""

from __future__ import annotations

import numpy as np

from recviz.count._samplers import least

_SUSPECTS = 50


class RowSearch:
    """How far it has come depends on who watches, so no snapshot or checkpoint uses it."""

    def __init__(self) -> None:
        self._at, self._suspects = 0, np.zeros(0, np.int64)

    def __deepcopy__(self, memo: object) -> RowSearch:
        return self

    def next_rows(self, touched: np.ndarray, most: int) -> np.ndarray:
        """The worst so far, and the next of `touched`."""
        places = (self._at + np.arange(min(max(most, 1), len(touched)))) % max(len(touched), 1)
        self._at = int(places[-1]) + 1 if len(places) else 0
        return np.concatenate([self._suspects, touched[places].astype(np.int64)])

    def keep_worst(self, rows: np.ndarray, drift: np.ndarray) -> np.ndarray:
        """Returns where they are among `rows`."""
        worst = least(np.nan_to_num(-drift, nan=-np.inf), _SUSPECTS)
        self._suspects = rows[worst]
        return worst
