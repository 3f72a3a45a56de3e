"""One table's history: at each checkpoint, drift's quantiles and the state of a few rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from recviz.count._idle import idle_movement
from recviz.count._summary import FOLLOWED, UNTOUCHED, DriftPoint, RowHistory, RowLines

_MOST_CHECKPOINTS = 128
# Telling a row that keeps moving from one late update takes two intervals, so three checkpoints.
_RECENT = 3
# By this checkpoint they are 32 steps apart, and momentum has all but died down between two.
_EVIDENCE_UNTIL = 40
# The least steps between checkpoints, apart from those that double the run. It rises with their
# cost, from the first for a few tables to the second for many, or for several ranks.
_GAP, _LONG_GAP = 4, 16

_DTYPES = (np.int32, np.int8, np.int64, np.int64, np.int32, np.float64, np.bool_, np.int8)
_LINE = np.dtype(
    [(field.name, dtype) for field, dtype in zip(fields(RowHistory), _DTYPES, strict=True)]
)


def next_checkpoint(steps: int, tables: int, ranks: int) -> int:
    """How many steps will have ended at the next checkpoint: there are up to eight per doubling.

    It does not depend on the clock, so that every rank and every rerun has the same ones.
    """
    least = _LONG_GAP if ranks > 1 else min(max(1 << (tables - 1).bit_length(), _GAP), _LONG_GAP)
    gap = max(least, 1 << max(0, steps.bit_length() - 4))
    return min((steps // gap + 1) * gap, 1 << steps.bit_length())


def entries(step: int, lines: RowLines, at: np.ndarray, kind: object) -> np.ndarray:
    """The lines at these positions, as a History keeps them."""
    made = np.zeros(len(at), _LINE)
    made["step"], made["kind"], made["lookups"] = step, kind, lines.lookups[at]
    for name in ("row", "last_step", "drift", "measured"):
        made[name] = getattr(lines, name)[at]
    return made


class History:
    def __init__(self, several_ranks: bool) -> None:
        self._several_ranks = several_ranks
        self._checkpoints: list[tuple[int, DriftPoint | None, np.ndarray]] = []
        # The first checkpoints to show rows moving with no lookup. Later ones are too far apart.
        self._evidence: list[int] = []

    def add(self, step: int, point: DriftPoint | None, lines: np.ndarray) -> None:
        kept = self._checkpoints
        kept.append((step, point, lines))
        if not self._evidence and _RECENT <= len(kept) <= _EVIDENCE_UNTIL:
            steps, _, parts = zip(*kept[-_RECENT:], strict=True)
            self._evidence = list(steps) if idle_movement(_joined(parts), steps) else []
        if len(kept) > _RECENT and kept[-_RECENT - 1][0] not in self._evidence:
            step, point, lines = kept[-_RECENT - 1]
            lasting = (
                lines["kind"] != UNTOUCHED if self._several_ranks else lines["kind"] == FOLLOWED
            )
            kept[-_RECENT - 1] = (step, point, lines.compress(lasting))
        if len(kept) > _MOST_CHECKPOINTS:
            # The oldest lie closest together, so they are the ones to thin.
            half = _MOST_CHECKPOINTS // 2
            older = enumerate(kept[:half])
            kept[:half] = [own for at, own in older if at % 2 == 0 or own[0] in self._evidence]

    @property
    def last_point(self) -> DriftPoint | None:
        return self._checkpoints[-1][1] if self._checkpoints else None

    def points(self, latest: DriftPoint | None) -> tuple[DriftPoint, ...]:
        points = [point for _, point, _ in self._checkpoints if point is not None]
        if latest is None:
            return tuple(points)
        return (*(point for point in points if point.step < latest.step), latest)

    def rows(self, step: int, followed: np.ndarray) -> RowHistory:
        """With the `followed` rows as they are after `step`, in place of that checkpoint's."""
        parts = [
            lines if at < step else lines.compress(lines["kind"] != FOLLOWED)
            for at, _, lines in self._checkpoints
        ]
        return _joined([*parts, followed])


def _joined(parts: Sequence[np.ndarray]) -> RowHistory:
    # As bytes, since numpy would compare every two parts field by field.
    lines = np.concatenate([part.view(np.uint8) for part in parts]).view(_LINE)
    return RowHistory(*(lines[field.name].copy() for field in fields(RowHistory)))
