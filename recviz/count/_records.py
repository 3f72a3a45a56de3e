"""The groups of records that describe a table, with how each merges and thins. Rows are global.

A sample at `level` n keeps one in 2**n. A constant that ends in `_IN_JOB` is how many records the
summaries of all of a job's ranks have together.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from recviz.count._samplers import (
    HEAVY,
    distinct,
    in_even_sample,
    in_sample,
    least,
    level_to_fit,
    window_shift,
)
from recviz.count._schema import (
    AS_WEIGHT,
    KEY,
    LENGTH,
    MAX,
    MEAN,
    MIN,
    SUM,
    RankShare,
    Records,
    column,
    fact,
)

_Sample = TypeVar("_Sample", bound="Sample")

# How many rows a list of the hottest or the most moved has, and how many have a vector.
LISTED, VECTORS = 50, 100
# The kinds of row in a RowHistory: a uniform sample of the touched rows, the hottest and the
# watched ones, and a few that were never looked up. And how many each has at a checkpoint.
TYPICAL, FOLLOWED, UNTOUCHED = 0, 1, 2
TYPICAL_ROWS, FOLLOWED_ROWS, UNTOUCHED_ROWS = 256, 20, 64
# The rows whose Health is measured.
ALL, HOT, RARE = 0, 1, 2
# The raw id of a row that has none.
NO_ID = -1
# A heatmap has at most this many bands and columns, and a timeline this many windows.
HEAT_SIDE, WINDOWS = 128, 64


def find(rows: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of the `wanted` are among the sorted `rows`, and the places of those."""
    at = np.searchsorted(rows, wanted)
    found = at < len(rows)
    found[found] = rows[at[found]] == wanted[found]
    return found, at[found]


@dataclass(frozen=True, eq=False)
class RowStats(Records):
    """By row: every touched row in the sample at `level`, and those that stand out."""

    NAME, AXIS, _IN_JOB = "rows", "row", 4096

    row: np.ndarray = column("i8", KEY)
    count: np.ndarray = column("i8", SUM)
    eval_count: np.ndarray = column("i8", SUM)
    first_step: np.ndarray = column("i4", MIN, null=-1)
    last_step: np.ndarray = column("i4", MAX, null=-1)
    drift: np.ndarray = column("f8", LENGTH, null=-1)
    # For a row that turned heavy late, the steps from which it is known.
    count_from: np.ndarray = column("i4", MAX, null=-1)
    drift_from: np.ndarray = column("i4", MAX, null=-1)
    # Whether any of its lookups could train it.
    trained: np.ndarray = column("?", MAX)
    # Where ids are remapped to rows, the id that has the row now.
    raw_id: np.ndarray = column("i8", MAX, null=NO_ID)
    norm: np.ndarray = column("f8", LENGTH, null=-1)
    level: int = fact(MAX, 0, stored="rows_level", derived=True)

    @property
    def lookups(self) -> np.ndarray:
        return np.asarray(self.count + self.eval_count)

    @property
    def training_lookups(self) -> np.ndarray:
        """Those that held-out data has no part in. If there are none, all lookups stand in.

        A row that no lookup could train has none, whichever mode the model was in.
        """
        kinds = self.count * self.trained, self.count
        return np.asarray(next((each for each in kinds if each.any()), self.lookups))

    @property
    def measured(self) -> np.ndarray:
        """Which rows have a drift. It may be NaN."""
        return np.asarray(self.drift != -1)

    def lookups_of(self, rows: np.ndarray) -> np.ndarray:
        """0 for a row that is not here."""
        (found, at), lookups = find(self.row, rows), np.zeros(len(rows), np.int64)
        lookups[found] = self.count[at] + self.eval_count[at]
        return lookups

    def hottest(self, most: int) -> np.ndarray:
        """Positions by falling lookups."""
        return least(-self.lookups, most)

    def most_moved(self, most: int) -> np.ndarray:
        """Positions by falling drift, those that are not finite first."""
        measured = np.flatnonzero(self.measured)
        drift = self.drift[measured]
        return measured[least(np.where(np.isnan(drift), -np.inf, -drift), most)]

    def thinned(self, share: RankShare) -> RowStats:
        local, history = self.row - share.first_row, share.kept["row_history"]
        sampled = int(in_sample(local, self.level).sum())
        level = self.level + int(level_to_fit(sampled, max(self._IN_JOB * share.room, 8)))
        kept = in_sample(local, level) | np.isin(self.row, history.row[history.kind == FOLLOWED])
        # One shard may have all of the hottest rows, so each gives a whole list.
        kept[self.hottest(max(ceil(HEAVY * share.load), LISTED))] = True
        kept[self.most_moved(ceil(LISTED * share.load))] = True
        kept[np.flatnonzero(~np.isfinite(self.drift))[:LISTED]] = True
        return replace(self[kept], level=level)


@dataclass(frozen=True, eq=False)
class RowHistory(Records):
    """A few rows as they stood at each checkpoint, by step.

    FOLLOWED rows are kept for every checkpoint, and for the last step. The other kinds are kept for
    the last three and the first three that showed `idle_movement`, and in one rank's part of a job
    TYPICAL rows for all, so that parts can merge.
    """

    NAME, AXIS, _TYPICAL_IN_JOB = "probes", "row", 512

    step: np.ndarray = column("i4", KEY)
    kind: np.ndarray = column("i1", KEY)
    row: np.ndarray = column("i8", KEY)
    # So far, in training and evaluation.
    lookups: np.ndarray = column("i8", SUM)
    # -1 if never looked up.
    last_step: np.ndarray = column("i4", MAX)
    # For UNTOUCHED rows, from the first checkpoint.
    drift: np.ndarray = column("f8", LENGTH, null=-1)
    # Of the sample that TYPICAL rows are.
    level: np.ndarray = column("i1", MAX)

    @property
    def measured(self) -> np.ndarray:
        return np.asarray(self.drift != -1)

    def thinned(self, share: RankShare) -> RowHistory:
        checkpoint = np.unique(self.step, return_inverse=True)[1]
        typical, followed = self.kind == TYPICAL, self.kind == FOLLOWED
        room = max(self._TYPICAL_IN_JOB * share.room, 1)
        level = (
            self.level + typical * level_to_fit(np.bincount(checkpoint, typical), room)[checkpoint]
        )
        untouched = level_to_fit(UNTOUCHED_ROWS, max(UNTOUCHED_ROWS * share.room, 2))
        kept = in_sample(self.row - share.first_row, np.where(typical, level, untouched)) | followed
        if share.room < 1:  # At least one stays, to show that the rank had this checkpoint.
            order = np.flatnonzero(followed)
            order = order[np.lexsort((-self.lookups[order], checkpoint[order]))]
            places = np.arange(len(order)) - np.searchsorted(checkpoint[order], checkpoint[order])
            kept[order[places >= ceil(FOLLOWED_ROWS * share.room)]] = False
        return replace(self, level=level.astype(np.int8))[kept]


class Vectors(NamedTuple):
    """Some rows at the start and now, as float32 [rows, columns]."""

    row: np.ndarray
    start: np.ndarray
    now: np.ndarray

    @classmethod
    def none(cls, dim: int) -> Vectors:
        return cls(np.zeros(0, np.int64), *np.zeros((2, 0, dim), np.float32))


@dataclass(frozen=True, eq=False)
class RowValues(Records):
    """Each value of the hottest rows that have a drift, by row and column."""

    NAME, AXIS = "vectors", "row"

    row: np.ndarray = column("i8", KEY)
    position: np.ndarray = column("i4", KEY, stored="column")
    start: np.ndarray = column("f4")
    now: np.ndarray = column("f4")

    def vectors(self, dim: int) -> Vectors:
        """Of the rows that have all their columns here."""
        rows, sizes = np.unique(self.row, return_counts=True)
        whole, rows = self[(sizes == dim).repeat(sizes)], rows[sizes == dim]
        return Vectors(rows, whole.start.reshape(len(rows), dim), whole.now.reshape(len(rows), dim))

    def of_hottest(self, stats: RowStats, most: int) -> RowValues:
        if len(rows := distinct(self.row)) <= most:
            return self
        return self[np.isin(self.row, rows[least(-stats.lookups_of(rows), most)])]

    def thinned(self, share: RankShare) -> RowValues:
        return self.of_hottest(share.kept["row_stats"], max(ceil(VECTORS * share.room), 2))


@dataclass(frozen=True, eq=False)
class Labels(Records):
    """Names for some of a table's rows, by row."""

    NAME, AXIS = "labels", "row"

    row: np.ndarray = column("i8", KEY)
    label: np.ndarray = column("O")

    def texts(self, rows: np.ndarray) -> list[str | None]:
        (found, at), texts = find(self.row, rows), np.full(len(rows), None, object)
        texts[found] = self.label[at]
        return list(texts)

    def by_row(self, rows: np.ndarray, raw_ids: np.ndarray) -> Labels:
        """These are keyed by raw id. The result is keyed by the sorted `rows` that have those."""
        found, at = find(self.row, raw_ids)
        return Labels(rows[found], self.label[at])[raw_ids[found] != NO_ID]

    def thinned(self, share: RankShare) -> Labels:
        return self[find(self.row, share.kept["row_stats"].row)[1]]


def heat_shift(extent: int) -> int:
    """log2 of the width of a heatmap's cells, over `extent` rows or steps."""
    return window_shift(extent, HEAT_SIDE)


@dataclass(frozen=True, eq=False)
class Heat(Records):
    """The cells of the heatmap that have lookups, each by its first step and row."""

    NAME, AXIS, _IN_JOB = "heat", "lookup", 16_384

    step: np.ndarray = column("i4", KEY)
    row: np.ndarray = column("i8", KEY)
    lookups: np.ndarray = column("i8", SUM)
    is_sampled: bool = fact(MAX, False, stored="heat_is_sampled")

    @classmethod
    def of_grid(cls, grid: np.ndarray, steps: int, rows: int, is_sampled: bool = False) -> Heat:
        columns, bands = np.nonzero(grid)
        step, row = columns << heat_shift(steps), bands << heat_shift(rows)
        return cls.of(step=step, row=row, lookups=grid[columns, bands], is_sampled=is_sampled)

    @classmethod
    def merged(cls, parts: Sequence[Heat]) -> Heat:
        """Ranks' cells may differ in width, so they are added up only in `grid`."""
        return cls.joined(parts)

    def grid(self, steps: int, rows: int) -> np.ndarray:
        """[columns of steps, bands of rows]"""
        across, down = heat_shift(steps), heat_shift(rows)
        shape = ((steps - 1) >> across) + 1, (max(rows - 1, 0) >> down) + 1
        cells = (self.step >> across) * shape[1] + (self.row >> down)
        return np.bincount(cells, self.lookups, shape[0] * shape[1]).astype(np.int64).reshape(shape)

    def thinned(self, share: RankShare) -> Heat:
        """Among many replicas, each gives an even sample of its lookups."""
        if share.room == share.load or len(self) <= self._IN_JOB * share.room:
            return self
        every = ceil(self.lookups.sum() / (self._IN_JOB * share.room))
        ticks = (self.lookups.cumsum() + int((share.rank + 0.5) / share.ranks * every)) // every
        lookups = np.diff(ticks, prepend=0) * every
        return replace(self, lookups=lookups, is_sampled=True)[lookups > 0]


@dataclass(frozen=True, eq=False)
class Popularity(Records):
    """Groups of rows with about equal lookups, the hottest first.

    A group has `rows` rows with `lookups` in all, and `least` or more each. If counts are sampled,
    the groups of `heavy` lookups or more are known row by row, and the rest are estimates.
    """

    NAME, AXIS = "popularity", "lookup"

    least: np.ndarray = column("i8", KEY, derived=True)
    rows: np.ndarray = column("i8", SUM, derived=True)
    lookups: np.ndarray = column("f8", SUM, derived=True)
    heavy: float = fact(MAX, 1, derived=True)

    @classmethod
    def merged(cls, parts: Sequence[Popularity]) -> Popularity:
        return super().merged(parts)[::-1] if parts[1:] else parts[0]


class Sample(Records):
    """Records that a hash has chosen, at some `level`. Merging takes the highest."""

    _IN_JOB: ClassVar[int]
    level: Any

    def stay_at(self, level: Any) -> np.ndarray:
        """Which records a higher level keeps. By default, their places choose."""
        return in_even_sample(np.arange(len(self)), level - self.level)

    def at_level(self: _Sample, level: int) -> _Sample:
        return self if level == self.level else replace(self[self.stay_at(level)], level=level)  # type: ignore[call-arg]

    @classmethod
    def merged(cls: type[_Sample], parts: Sequence[_Sample]) -> _Sample:
        level = max(part.level for part in parts)
        return super().merged([part.at_level(level) for part in parts])

    def thinned(self: _Sample, share: RankShare) -> _Sample:
        more = level_to_fit(len(self), max(self._IN_JOB * share.room, 16))
        return self.at_level(self.level + int(more))


@dataclass(frozen=True, eq=False)
class LookupSample(Sample):
    """A uniform sample of single lookups."""

    NAME, AXIS, _IN_JOB = "trail", "lookup", 8192

    step: np.ndarray = column("i4")
    row: np.ndarray = column("i8")
    # All lookups of that row in the whole run; 0 where the row's count was not kept.
    total: np.ndarray = column("i8", derived=True)
    level: int = fact(MAX, 0, stored="trail_weight", codec=AS_WEIGHT)

    @property
    def weight(self) -> int:
        return 1 << self.level


@dataclass(frozen=True, eq=False)
class ReuseTrace(Sample):
    """Each step's distinct rows in order of first lookup, for a sample of the rows.

    It is complete from `first_step`. Earlier entries are each row's last lookup before that, which
    is what a cache held then. A row whose count is not kept can appear twice in a step.
    """

    NAME, AXIS, _IN_JOB = "trace", "lookup", 16_384

    step: np.ndarray = column("i4")
    row: np.ndarray = column("i8")
    level: int = fact(MAX, 0, stored="trace_level")
    first_step: int = fact(MAX, 0, stored="trace_first_step")

    def stay_at(self, level: int) -> np.ndarray:
        return in_even_sample(self.row, level)

    @classmethod
    def merged(cls, parts: Sequence[ReuseTrace]) -> ReuseTrace:
        trace = super().merged(parts)
        return trace[trace.step.argsort(kind="stable")] if parts[1:] else trace


@dataclass(frozen=True, eq=False)
class EarlierReuse(Records):
    """An estimate for the steps that the trace has forgotten.

    So many of their `lookups` came after about `distance` other rows since their row's last, or
    for -1, came for the first time.
    """

    NAME, AXIS = "reuse", "lookup"

    distance: np.ndarray = column("i8", KEY)
    lookups: np.ndarray = column("f8", SUM)

    @classmethod
    def merged(cls, parts: Sequence[EarlierReuse]) -> EarlierReuse:
        """Distances within one rank's lookups are not those within the table's."""
        return cls.empty() if parts[1:] else parts[0]

    def thinned(self, share: RankShare) -> EarlierReuse:
        return self if share.has_every_row else self.empty()


@dataclass(frozen=True, eq=False)
class IdPairs(Sample):
    """Where ids are remapped: each id that came to a sample of the rows, and how often.

    Ids that there was no room for have no record, but their lookups have one with NO_ID.
    """

    NAME, AXIS, _IN_JOB = "pairs", "lookup", 32_768

    raw_id: np.ndarray = column("i8", KEY, null=NO_ID)
    row: np.ndarray = column("i8", KEY)
    lookups: np.ndarray = column("i8", SUM)
    level: int = fact(MAX, 0, stored="pair_level")

    def stay_at(self, level: int) -> np.ndarray:
        return in_sample(self.row, level)

    def thinned(self, share: RankShare) -> IdPairs:
        to_fit = level_to_fit(len(self), max(self._IN_JOB / share.ranks, 1024))
        with_rows_left = level_to_fit(len(distinct(self.row)), 32)
        return self.at_level(self.level + int(min(to_fit, with_rows_left)))


def timeline_shift(steps: int) -> int:
    """log2 of the steps in a window of the timeline."""
    return window_shift(steps, WINDOWS)


@dataclass(frozen=True, eq=False)
class FeatureWindows(Records):
    """Sums for each feature and window of steps. `scored` lookups could not train."""

    NAME, AXIS = "windows", "batch"
    SUMS = ("lookups", "bags", "empty_bags", "batches")

    # A place in the table's `feature_names`.
    feature: np.ndarray = column("i2", KEY)
    step: np.ndarray = column("i4", KEY)
    scored: np.ndarray = column("?", KEY)
    lookups: np.ndarray = column("i8", SUM)
    bags: np.ndarray = column("i8", SUM)
    empty_bags: np.ndarray = column("i8", SUM)
    batches: np.ndarray = column("i8", SUM)


@dataclass(frozen=True, eq=False)
class FeatureSample(Records):
    """A uniform sample of each feature's lookups, by feature and step, at one level for each."""

    NAME, AXIS, _IN_JOB = "ids", "batch", 32_768

    feature: np.ndarray = column("i2")
    step: np.ndarray = column("i4")
    scored: np.ndarray = column("?")
    id: np.ndarray = column("i8")
    level: np.ndarray = column("i1", stored="halvings")
    # When its row was first looked up, or -1 if that is not known.
    first_step: np.ndarray = column("i4")

    def _at_levels(self, levels: np.ndarray) -> FeatureSample:
        if (levels == self.level).all():
            return self
        kept = in_even_sample(np.arange(len(self)), levels.astype(np.int64) - self.level)
        return replace(self, level=levels.astype(np.int8))[kept]

    @classmethod
    def merged(cls, parts: Sequence[FeatureSample]) -> FeatureSample:
        sample = cls.joined(parts)
        keys = sample.feature.astype(np.int64) << 32 | sample.step
        if (keys[1:] < keys[:-1]).any():
            sample = sample[keys.argsort(kind="stable")]
        if len(parts) < 2 or not len(sample):
            return sample
        starts = np.flatnonzero(np.diff(sample.feature, prepend=-1))
        highest = np.maximum.reduceat(sample.level, starts)
        return sample._at_levels(highest.repeat(np.diff(starts, append=len(sample))))

    def thinned(self, share: RankShare) -> FeatureSample:
        more = level_to_fit(np.bincount(self.feature), max(self._IN_JOB / share.ranks, 64))
        return self._at_levels(self.level + more[self.feature])


class DriftPoint(NamedTuple):
    """Quantiles of drift after `step`, over the rows looked up by then or a sample of them."""

    step: int
    p50: float
    p90: float
    p99: float
    max: float
    exact: bool


def drift_point(step: int, sample: np.ndarray, known: np.ndarray, exact: bool) -> DriftPoint | None:
    """Quantiles of a uniform `sample` of drifts, and the largest `known`. NaN ranks highest."""
    if not len(sample):
        return None
    ranked, quantiles = np.sort(sample), []
    for share in (0.5, 0.9, 0.99):
        at, part = divmod((len(ranked) - 1) * share, 1)
        low, high = float(ranked[int(at)]), float(ranked[int(at) + (part > 0)])
        quantiles.append(low if low == high else low + (high - low) * part)
    p50, p90, p99 = quantiles
    return DriftPoint(step, p50, p90, p99, float(known.max()), exact)


@dataclass(frozen=True, eq=False)
class DriftCurve(Records):
    """A DriftPoint for each checkpoint, and for the last step."""

    NAME, AXIS = "drift", "shard"

    step: np.ndarray = column("i4", KEY)
    p50: np.ndarray = column("f8")
    p90: np.ndarray = column("f8")
    p99: np.ndarray = column("f8")
    max: np.ndarray = column("f8")
    exact: np.ndarray = column("?")

    @classmethod
    def of_points(cls, points: Sequence[DriftPoint | None]) -> DriftCurve:
        columns = list(zip(*filter(None, points), strict=True))
        return (
            cls.of(**dict(zip(DriftPoint._fields, columns, strict=True)))
            if columns
            else cls.empty()
        )

    def points(self) -> Iterator[DriftPoint]:
        return map(DriftPoint, *(values.tolist() for values in self.columns().values()))


@dataclass(frozen=True, eq=False)
class Health(Records):
    """A group of `rows` rows after `step`, of which `read` were read. NaN is not known."""

    NAME, AXIS, _IN_JOB = "health", "shard", 4096
    MEASURES = ("norm_p50", "norm_max", "update_ratio", "effective_rank", "dims_95", "mean_cosine")

    step: np.ndarray = column("i4", KEY)
    # ALL, HOT or RARE.
    group: np.ndarray = column("i1", KEY)
    rows: np.ndarray = column("i8", SUM)
    read: np.ndarray = column("i8", SUM)
    norm_p50: np.ndarray = column("f8", MEAN)
    norm_max: np.ndarray = column("f8", MAX)
    update_ratio: np.ndarray = column("f8", MEAN)
    effective_rank: np.ndarray = column("f8", MEAN)
    dims_95: np.ndarray = column("f8", MEAN)
    mean_cosine: np.ndarray = column("f8", MEAN)
    exact: np.ndarray = column("?", MIN)

    def last(self, group: int) -> dict[str, Any]:
        """The group's latest record, if it has any."""
        at = np.flatnonzero(self.group == group)[-1:].tolist()
        return {name: values[at[0]].item() for name, values in self.columns().items() if at}

    def thinned(self, share: RankShare) -> Health:
        """With many ranks, the last records, and those of each time that the run has doubled."""
        if len(self) * share.ranks <= self._IN_JOB:
            return self
        return self[(self.step & self.step + 1 == 0) | (self.step == self.step[-1])]


@dataclass(frozen=True, eq=False)
class Spectrum(Records):
    """The share of a group's variance that lies along each of its principal components, now."""

    NAME, AXIS = "spectrum", "shard"

    group: np.ndarray = column("i1", KEY)
    component: np.ndarray = column("i4", KEY)
    share: np.ndarray = column("f4", MEAN)
