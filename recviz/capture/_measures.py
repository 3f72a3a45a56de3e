"""Figures from the values of some of a table's rows."""

from __future__ import annotations

import numpy as np

from recviz.count._health import norms
from recviz.count._summary import DriftPoint, RowLines, drift_point


def distances(now: np.ndarray, start: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return norms(now - start)


def point_of(lines: RowLines, steps: int, touched: int) -> DriftPoint | None:
    sample, known = lines.drift[lines.typical], lines.measured & (lines.lookups > 0)
    return drift_point(steps - 1, sample, lines.drift[known], len(sample) == touched)


def count_non_finite(lines: RowLines, now: np.ndarray | None, among: np.ndarray) -> int:
    broken = ~np.isfinite(lines.drift)
    if now is not None and not lines.measured.all():
        broken |= ~np.isfinite(now).all(axis=1)
    return int(np.count_nonzero(broken & among))
