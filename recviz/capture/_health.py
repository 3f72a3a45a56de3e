"""Follows one table's health from checkpoint to checkpoint."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from recviz.count._health import POINT, Health, Part, health_of, norms
from recviz.count._summary import HEAVY, RowLines, least

_MOST_POINTS = 128
# Hot rows are the hottest one in this many of the touched rows, up to HEAVY of them.
_HOT_EVERY = 4
# While training runs, a checkpoint stands for the present for this many steps.
_FRESH_STEPS = 16


class Reading(NamedTuple):
    """Some rows after `step`. Of the `touched` ones, it has the hottest and a uniform sample."""

    step: int
    lines: RowLines
    values: np.ndarray
    in_use: np.ndarray
    sampled: np.ndarray
    touched: int


class HealthWatch:
    def __init__(self) -> None:
        self._points: list[np.ndarray] = []
        self._latest = Health.none()
        # The last two checkpoints' steps, rows in use and values.
        self._earlier: list[tuple[int, np.ndarray, np.ndarray]] = []

    @property
    def last_points(self) -> np.ndarray:
        return self._latest.points

    def _before(self, step: int) -> tuple[int, np.ndarray, np.ndarray] | None:
        """What updates are measured from: the last checkpoint, unless that has only just been.

        Steps partly undo each other, so a short interval would look like a jump in their size.
        """
        earlier = [own for own in self._earlier if own[0] < step]
        if len(earlier) == 2 and 3 * (step - earlier[1][0]) < 2 * (earlier[1][0] - earlier[0][0]):
            return earlier[0]
        return earlier[-1] if earlier else None

    def _part(self, reading: Reading, at: np.ndarray, rows: int) -> Part:
        values, before = reading.values.take(at, axis=0), self._before(reading.step)
        if before is None or not len(before[1]):
            return Part(values, rows)
        (step, known, old), wanted = before, reading.lines.row[at]
        places = np.searchsorted(known, wanted).clip(max=len(known) - 1)
        with np.errstate(all="ignore"):
            moved = norms(values - old.take(places, axis=0)).astype(np.float64)
            size = reading.lines.norm[at].astype(np.float64)
            both = (known[places] == wanted) & np.isfinite(moved + size)
            squares = (np.square(own[both]).sum() for own in (moved / (reading.step - step), size))
            return Part(values, rows, *map(float, squares))

    def _measure(self, reading: Reading) -> Health:
        lookups, in_use = reading.lines.lookups, reading.in_use
        touched = max(reading.touched, int(in_use.sum()))
        hot = np.flatnonzero(in_use & (lookups > 0))
        hot = hot[least(-lookups[hot], min(-(-touched // _HOT_EVERY), HEAVY))]
        rare = in_use & reading.sampled
        rare[hot] = False
        others = np.flatnonzero(rare)
        return health_of(
            reading.step,
            self._part(reading, hot, len(hot)),
            self._part(reading, others, max(touched - len(hot), len(others))),
        )

    def checkpoint(self, reading: Reading) -> None:
        self._latest = self._measure(reading)
        self._points.append(self._latest.points)
        if len(self._points) > _MOST_POINTS:
            del self._points[1 : _MOST_POINTS // 2 : 2]
        used = reading.in_use
        latest = reading.step, reading.lines.row[used], reading.values.compress(used, axis=0)
        self._earlier = [*self._earlier[-1:], latest]

    def is_fresh(self, step: int) -> bool:
        return bool(self._earlier) and step - self._earlier[-1][0] <= _FRESH_STEPS

    def health(self, reading: Reading | None) -> Health:
        """With the `reading` for its last point, or else the last checkpoint."""
        now = self._latest if reading is None else self._measure(reading)
        # As bytes, since numpy would compare every two parts field by field.
        earlier = np.frombuffer(b"".join(part.tobytes() for part in self._points), POINT)
        earlier = earlier[earlier["step"] < now.points["step"].min(initial=1 << 30)]
        return Health(np.concatenate([earlier, now.points]), now.spectrum)
