"""Figures from the values of some of a table's rows."""

from __future__ import annotations

import numpy as np

from recviz.count._summary import DriftPoint, RowLines, drift_point


def distances(now: np.ndarray, start: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        moved = now - start
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", moved, moved)))


def effective_rank_share(sample: np.ndarray) -> float | None:
    """exp(entropy) of the normalised singular values, over the number of columns."""
    columns = sample.shape[1]
    wanted = min(max(8 * columns, 256), 2048)
    sample = sample[:: max(1, len(sample) // wanted)][:wanted].astype(np.float64)
    if not columns or len(sample) < 2 * columns or not np.isfinite(sample).all():
        return None
    # Not a matrix product, after which BLAS's threads would spin on the trainer's cores.
    singular = np.sqrt(np.linalg.eigvalsh(np.einsum("ij,ik->jk", sample, sample)).clip(min=0))
    shares = singular[singular > 0] / singular.sum()
    return float(np.exp(-(shares * np.log(shares)).sum())) / columns if len(shares) else 0.0


def point_of(lines: RowLines, steps: int, touched: int) -> DriftPoint | None:
    sample, known = lines.drift[lines.typical], lines.measured & (lines.lookups > 0)
    return drift_point(steps - 1, sample, lines.drift[known], len(sample) == touched)


def count_non_finite(lines: RowLines, now: np.ndarray | None, among: np.ndarray) -> int:
    broken = ~np.isfinite(lines.drift)
    if now is not None and not lines.measured.all():
        broken |= ~np.isfinite(now).all(axis=1)
    return int(np.count_nonzero(broken & among))
