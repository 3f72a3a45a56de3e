"""What one table's checkpoints have shown: drift, a few rows' history, health, and movement."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from recviz.count._health import RowGroup, health_of, idle_movement, norms
from recviz.count._records import (
    FOLLOWED,
    UNTOUCHED,
    DriftCurve,
    DriftPoint,
    Health,
    RowHistory,
    RowStats,
    Spectrum,
    find,
)
from recviz.count._samplers import HEAVY, least
from recviz.count._summary import ReplicaValues, Traits, WeightChecks

_MOST_CHECKPOINTS = 128
# Telling a row that keeps moving from one late update takes two intervals, so three checkpoints.
_RECENT = 3
# By this checkpoint they are 32 steps apart, and momentum has all but died down between two.
_EVIDENCE_UNTIL = 40
# The least steps between checkpoints, apart from those that double the run. It rises with their
# cost, from the first for a few tables to the second for many, or for several ranks.
_GAP, _LONG_GAP = 4, 16
# Hot rows are the hottest one in this many of the touched rows, up to HEAVY of them.
_HOT_EVERY = 4
# While training runs, a checkpoint's health stands for the present for this many steps.
_FRESH_STEPS = 16
# Fewer rows than this, looked up and unmoved, prove nothing about a table that once moved.
_LEAST_ROWS = 3


def next_checkpoint(steps: int, tables: int, ranks: int) -> int:
    """How many steps will have ended at the next checkpoint: there are up to eight per doubling.

    It does not depend on the clock, so that every rank and every rerun has the same ones.
    """
    least = _LONG_GAP if ranks > 1 else min(max(1 << (tables - 1).bit_length(), _GAP), _LONG_GAP)
    gap = max(least, 1 << max(0, steps.bit_length() - 4))
    return min((steps // gap + 1) * gap, 1 << steps.bit_length())


class Usage(NamedTuple):
    """How the model was using a table when its rows were read."""

    traits: Traits
    trainable: bool = False
    row_bytes: int = 0


class Measurement(NamedTuple):
    """Some of a table's rows after `step`, with their `values`."""

    step: int
    stats: RowStats
    values: np.ndarray
    usage: Usage
    # The steps that have trained it so far, and the most that an optimizer gathers gradients over.
    trained_steps: int
    accumulation: int
    # Which of them are in use, and which are a uniform sample of the `touched` rows.
    in_use: np.ndarray
    sampled: np.ndarray
    touched: int
    # Where the evenly spaced rows are, which every measurement has, and the padding row.
    spaced: np.ndarray
    padding: int | None
    began_broken: bool


class _HistoryPoint(NamedTuple):
    step: int
    drift: DriftPoint | None
    rows: RowHistory
    health: Health = Health.empty()


class History:
    def __init__(self, several_ranks: bool) -> None:
        self._several_ranks = several_ranks
        self._checkpoints: list[_HistoryPoint] = []
        # The first checkpoints to show rows moving with no lookup. Later ones are too far apart.
        self._evidence: list[int] = []
        self._spectrum = Spectrum.empty()
        # The last two checkpoints' steps, rows in use and values.
        self._earlier: list[tuple[int, np.ndarray, np.ndarray]] = []
        # The last checkpoints, until their health is worked out. That is most of their cost.
        self._unmeasured: list[Measurement | None] = []

    def add(
        self, step: int, drift: DriftPoint | None, rows: RowHistory, read: Measurement | None
    ) -> None:
        if self._checkpoints and step <= self._checkpoints[-1].step:
            return  # Several threads call the model, and two have stopped for one checkpoint.
        if len(self._unmeasured) == _RECENT:
            self.catch_up()
        kept = self._checkpoints
        self._unmeasured.append(read)
        kept.append(_HistoryPoint(step, drift, rows))
        if not self._evidence and _RECENT <= len(kept) <= _EVIDENCE_UNTIL:
            steps, _, recent, _ = zip(*kept[-_RECENT:], strict=True)
            self._evidence = list(steps) if idle_movement(RowHistory.joined(recent), steps) else []
        if len(kept) > _RECENT and (old := kept[-_RECENT - 1]).step not in self._evidence:
            kinds = old.rows.kind
            lasting = kinds != UNTOUCHED if self._several_ranks else kinds == FOLLOWED
            kept[-_RECENT - 1] = old._replace(rows=old.rows[lasting])
        if len(kept) > _MOST_CHECKPOINTS:
            # The oldest lie closest together, so they are the ones to thin.
            half = _MOST_CHECKPOINTS // 2
            older = enumerate(kept[:half])
            kept[:half] = [old for at, old in older if at % 2 == 0 or old.step in self._evidence]

    def catch_up(self) -> bool:
        """Work out the health of the last checkpoints. Returns whether that was still to do."""
        waiting, self._unmeasured = self._unmeasured, []
        for at, read in enumerate(waiting, start=-len(waiting)):
            if read is not None:
                health, self._spectrum = self._health_of(read)
                self._checkpoints[at] = self._checkpoints[at]._replace(health=health)
                in_use = read.stats.row[read.in_use], read.values.compress(read.in_use, axis=0)
                self._earlier = [*self._earlier[-1:], (read.step, *in_use)]
        return bool(waiting)

    def restart_health(self) -> None:
        self._checkpoints = [old._replace(health=Health.empty()) for old in self._checkpoints]
        self._earlier, self._unmeasured, self._spectrum = [], [], Spectrum.empty()

    def latest(self) -> tuple[DriftPoint | None, Health]:
        self.catch_up()
        last = self._checkpoints[-1] if self._checkpoints else None
        return (last.drift, last.health) if last else (None, Health.empty())

    def drift(self, now: DriftPoint | None) -> DriftCurve:
        earlier = [old.drift for old in self._checkpoints if now is None or old.step < now.step]
        return DriftCurve.of_points([*earlier, now])

    def rows(self, step: int, followed: RowHistory) -> RowHistory:
        """With the `followed` rows as they are after `step`, in place of that checkpoint's."""
        parts = [
            old.rows if old.step < step else old.rows[old.rows.kind != FOLLOWED]
            for old in self._checkpoints
        ]
        return RowHistory.joined([*parts, followed])

    def health(self, now: Measurement | None, in_passing: bool) -> tuple[Health, Spectrum]:
        """With `now` for its last step. A summary made `in_passing` may do with a checkpoint's."""
        self.catch_up()
        parts = [old.health for old in self._checkpoints]
        age = now.step - self._earlier[-1][0] if now and self._earlier else np.inf
        if now is None or now.step < 0 or (in_passing and age <= _FRESH_STEPS):
            return Health.joined(parts), self._spectrum
        health, spectrum = self._health_of(now)
        earlier = [old.health for old in self._checkpoints if old.step < now.step or not health]
        return Health.joined([*earlier, health]), spectrum

    def _before(self, step: int) -> tuple[int, np.ndarray, np.ndarray] | None:
        """What updates are measured from: the last checkpoint, unless that has only just been.

        Steps partly undo each other, so a short interval would look like a jump in their size.
        """
        earlier = [checkpoint for checkpoint in self._earlier if checkpoint[0] < step]
        if len(earlier) == 2 and 3 * (step - earlier[1][0]) < 2 * (earlier[1][0] - earlier[0][0]):
            return earlier[0]
        return earlier[-1] if earlier else None

    def _group(self, now: Measurement, at: np.ndarray, rows: int) -> RowGroup:
        values, before = now.values.take(at, axis=0), self._before(now.step)
        if before is None:
            return RowGroup(values, rows)
        step, known, old = before
        found, places = find(known, now.stats.row[at])
        with np.errstate(all="ignore"):
            moved = norms(values[found] - old.take(places, axis=0)).astype(np.float64)
            size = now.stats.norm[at[found]]
            finite = np.isfinite(moved + size)
            squares = (np.square(each[finite]).sum() for each in (moved / (now.step - step), size))
            return RowGroup(values, rows, *map(float, squares))

    def _health_of(self, now: Measurement) -> tuple[Health, Spectrum]:
        lookups, touched = now.stats.lookups, max(now.touched, int(now.in_use.sum()))
        hot = np.flatnonzero(now.in_use & (lookups > 0))
        hot = hot[least(-lookups[hot], min(-(-touched // _HOT_EVERY), HEAVY))]
        is_rare = now.in_use & now.sampled
        is_rare[hot] = False
        rare = np.flatnonzero(is_rare)
        return health_of(
            now.step,
            self._group(now, hot, len(hot)),
            self._group(now, rare, max(touched - len(hot), len(rare))),
        )


def _fingerprints(values: np.ndarray) -> np.ndarray:
    """A number for each row, which changes if any of its bits do."""
    words = np.ascontiguousarray(values).view(np.int32)
    return np.asarray(np.einsum("ij,j->i", words, 2 * np.arange(words.shape[1], dtype="i4") + 1))


def _norm(values: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.sqrt(np.square(values, dtype=np.float64).sum())))


def _overwritten(first: Measurement) -> float:
    """The share of the spaced rows with no lookup that have moved by half their norm."""
    stats = first.stats[first.spaced]
    idle = stats[stats.measured & ~stats.trained]
    is_usable = len(idle) >= _LEAST_ROWS and not first.usage.traits.read_directly
    return float(np.mean(idle.drift > idle.norm / 2)) if is_usable else 0.0


class Movement:
    """Follows whether a table learns, and its padding row and replicas, for its WeightChecks."""

    def __init__(self, has_replicas: bool) -> None:
        self._has_replicas = has_replicas
        self.has_moved = False
        self._checks = WeightChecks()
        # The last checkpoint's rows, their counts and fingerprints.
        self._last: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        # The first one's fingerprints and values of the spaced rows, and its padding row.
        self._first: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self._trained_steps_at_move = 0

    def _may_have_moved(self, now: Measurement, prints: np.ndarray) -> bool:
        """Since the last checkpoint."""
        stats, drifted = now.stats, now.stats.measured & (now.stats.drift != 0)
        if self._last is None or self._first is None:
            return bool(drifted.any())
        rows, counts, before = self._last
        known, at = find(rows, stats.row)
        if (before[at] != prints[known]).any():
            return True
        # A loaded checkpoint gives every row a drift, and then that of a new row says nothing.
        untouched = stats.lookups[now.spaced] == 0
        was_replaced = (untouched & (prints[now.spaced] != self._first[0])).any()
        if not was_replaced and (drifted & ~known).any():
            return True
        tried = np.count_nonzero(stats.count[known] > counts[at])
        in_doubt = tried < min(_LEAST_ROWS, int(np.count_nonzero(stats.count)))
        return bool(self.has_moved and in_doubt and not now.usage.traits.read_directly)

    def add(self, now: Measurement) -> np.ndarray:
        """Take in a checkpoint. Returns how far its spaced rows are from the first one's."""
        prints, spaced = _fingerprints(now.values), now.values[now.spaced]
        moved = self._may_have_moved(now, prints)
        self.has_moved |= moved
        if moved or not now.usage.trainable:
            self._trained_steps_at_move = now.trained_steps
        if self._first is None and now.usage.traits.was_loaded:
            self._checks = replace(self._checks, overwritten=_overwritten(now))
        self._first = self._first or (
            prints[now.spaced],
            spaced,
            now.values[now.padding or 0].copy(),
        )
        self._last = now.stats.row, now.stats.count, prints
        replicas = self._checks.replica_values
        if self._has_replicas and now.values.size:
            values = np.nan_to_num(spaced[:, 0], posinf=0, neginf=0).tolist()
            replicas = (*replicas[-1:], ReplicaValues(now.step, tuple(values)))
        broken = self._checks.began_broken or now.began_broken
        self._checks = replace(self._checks, began_broken=broken, replica_values=replicas)
        with np.errstate(all="ignore"):
            return norms(spaced - self._first[1])

    def checks(self, now: Measurement) -> WeightChecks:
        still = now.trained_steps - self._trained_steps_at_move
        if still <= 2 * now.accumulation or self._may_have_moved(now, _fingerprints(now.values)):
            still = 0
        broken = self._checks.began_broken or now.began_broken
        checks = replace(self._checks, still_steps=still, began_broken=broken)
        if now.padding is None:
            return checks
        padding = now.values[now.padding]
        with np.errstate(all="ignore"):
            drift = _norm(padding - self._first[2]) if self._first else 0.0
        return replace(checks, padding_norm=_norm(padding), padding_drift=drift)
