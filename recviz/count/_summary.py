"""The Summary: all that is known of a run but its rows, in a size that does not grow with them.

Whatever is live reads this alone. Rows are global.
"""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import numpy as np

from recviz._names import resolve
from recviz.count._hashing import in_sample
from recviz.count._health import Health
from recviz.count._timeline import Traffic

# The kinds of rows in a RowHistory: a uniform sample of the touched rows, the hottest and the
# user's own choice, and a few rows that were never looked up.
TYPICAL, FOLLOWED, UNTOUCHED = 0, 1, 2
# How many of a table's hottest rows keep their counts and drift, however short memory is.
HEAVY = 256
# Fewer lookups than this are chance, and make no row heavy.
LEAST_HEAVY = 16
# The raw id of a row that has none.
NO_ID = -1
# A heatmap has at most this many bands and columns.
_HEAT_SIDE = 128


def heat_shift(extent: int) -> int:
    """log2 of the width of a heatmap's cells, over `extent` rows or steps."""
    return (max(extent - 1, 0) // _HEAT_SIDE).bit_length()


def heat_of(
    step: np.ndarray, row: np.ndarray, lookups: object, steps: int, rows: int
) -> np.ndarray:
    """A TableSummary's `heat`, from lookups by step and row."""
    across, down = heat_shift(steps), heat_shift(rows)
    heat = np.zeros((((steps - 1) >> across) + 1, (max(rows - 1, 0) >> down) + 1), np.int64)
    np.add.at(heat, (step >> across, row >> down), np.asarray(lookups))
    return heat


def least(values: np.ndarray, most: int | None) -> np.ndarray:
    """The first `most` of a stable argsort, without sorting the rest. There must be no NaN."""
    if most is None or not 0 < most < len(values):
        return np.argsort(values, kind="stable")[:most]
    near = np.flatnonzero(values <= np.partition(values, most - 1)[most - 1])
    return near[np.argsort(values[near], kind="stable")[:most]]


@dataclass(frozen=True)
class Labels:
    """Names for some of a table's rows: `text[i]` names `rows[i]`, and `rows` is sorted."""

    rows: np.ndarray
    text: np.ndarray

    def of(self, rows: np.ndarray) -> list[str | None]:
        if not len(self.rows):
            return [None] * len(rows)
        at = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        return list(np.where(self.rows[at] == rows, self.text[at], np.array(None)))

    def by_row(self, rows: np.ndarray, raw_ids: np.ndarray) -> Labels:
        """These are keyed by raw id. The result is keyed by the sorted `rows` that have those."""
        named = np.isin(raw_ids, self.rows) & (raw_ids != NO_ID)
        return Labels(rows[named], self.text[np.searchsorted(self.rows, raw_ids[named])])


def find_row(row: object, table: str, rows: int, labels: Labels | None) -> int:
    """The row that a user means by a number or by a label."""
    if isinstance(row, Integral) and 0 <= int(row) < rows:
        return int(row)
    if not isinstance(row, str):
        raise ValueError(f"{row!r} is not a row of {table!r}. Give a label, or 0 to {rows - 1:,}.")
    matches = [] if labels is None else labels.rows[labels.text == row].tolist()
    if len(matches) != 1:
        found = f"rows {matches[:5]} share" if matches else "no row has"
        raise ValueError(f"In {table!r}, {found} the label {row!r}. Give the row's number.")
    return int(matches[0])


@dataclass(frozen=True)
class RowLines:
    """One entry per row, sorted by row. `drift` means nothing where `measured` is false."""

    row: np.ndarray
    count: np.ndarray
    eval_count: np.ndarray
    first_step: np.ndarray
    last_step: np.ndarray
    drift: np.ndarray
    # For a row that turned heavy late, the steps from which it is known. Otherwise -1.
    count_from: np.ndarray
    drift_from: np.ndarray
    measured: np.ndarray
    # True for a uniform sample of the rows with a drift. Others may be here for standing out.
    typical: np.ndarray
    # Whether any of its lookups could train it.
    trained: np.ndarray
    # Where ids are remapped to rows, the id that has the row now.
    raw_id: np.ndarray
    # -1 where the row was not read.
    norm: np.ndarray

    @property
    def lookups(self) -> np.ndarray:
        return np.asarray(self.count + self.eval_count)

    def lookups_of(self, rows: np.ndarray) -> np.ndarray:
        """0 for a row that has no line."""
        at = np.searchsorted(self.row, rows)
        return np.asarray(np.append(self.lookups, 0)[at] * (np.append(self.row, -1)[at] == rows))

    def __getitem__(self, chosen: np.ndarray | slice) -> RowLines:
        return RowLines(*(column[chosen] for column in vars(self).values()))

    def __len__(self) -> int:
        return len(self.row)


@dataclass(frozen=True)
class Popularity:
    """Groups of rows with about equal lookups, the hottest first.

    Group i has `rows[i]` rows with `lookups[i]` in all, and `least[i]` or more each. If counts are
    sampled, the groups of `heavy` lookups or more are known row by row, and the rest are estimates.
    """

    least: np.ndarray
    rows: np.ndarray
    lookups: np.ndarray
    heavy: float


@dataclass(frozen=True)
class LookupSample:
    """A uniform sample of single lookups, each standing for `weight` of them."""

    step: np.ndarray
    row: np.ndarray
    # All lookups of that row in the whole run; 0 where the row's count was not kept.
    total: np.ndarray
    weight: int


@dataclass(frozen=True)
class ReuseTrace:
    """Each step's distinct rows in order of first lookup, for the rows `in_trace` at `halvings`.

    It is complete from `first_step`. Earlier entries are each row's last lookup before that, which
    is what a cache held then. A row whose count is not kept can appear twice in a step.
    """

    step: np.ndarray
    row: np.ndarray
    halvings: int
    first_step: int
    # An estimate for the steps before `first_step`: `reuse_lookups[i]` of their entries came after
    # about `reuse_distance[i]` other rows since their own last, or for -1, came for the first time.
    reuse_distance: np.ndarray
    reuse_lookups: np.ndarray


@dataclass(frozen=True)
class RowHistory:
    """A few rows as they stood at each checkpoint, sorted by step.

    FOLLOWED rows are kept for every checkpoint, and for the last step. The other kinds are kept for
    the last three and the first three that showed `idle_movement`, and in one rank's part of a job
    TYPICAL rows for all, so that parts can merge.
    """

    step: np.ndarray
    kind: np.ndarray
    row: np.ndarray
    # So far, in training and evaluation.
    lookups: np.ndarray
    # -1 if never looked up.
    last_step: np.ndarray
    # For UNTOUCHED rows, from the first checkpoint.
    drift: np.ndarray
    measured: np.ndarray
    # TYPICAL rows are those `in_sample` at this many, counted from their shard's first row.
    halvings: np.ndarray

    @classmethod
    def none(cls) -> RowHistory:
        return cls(*(np.zeros(0, kind) for kind in ("i4", "i1", "i8", "i8", "i4", "f8", "?", "i1")))


@dataclass(frozen=True)
class Vectors:
    """The hottest rows that have a drift, at the start and now: float32 [rows, columns]."""

    row: np.ndarray
    start: np.ndarray
    now: np.ndarray

    @classmethod
    def none(cls, dim: int) -> Vectors:
        return cls(np.zeros(0, np.int64), *np.zeros((2, 0, dim), np.float32))


@dataclass(frozen=True)
class DriftPoint:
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


@dataclass(frozen=True)
class IdPairs:
    """Where ids are remapped: each id that came to a row `in_sample` at `halvings`, and how often.

    Ids that there was no room for have no entry, but their lookups have one with NO_ID.
    """

    raw_id: np.ndarray
    row: np.ndarray
    lookups: np.ndarray
    halvings: int

    @classmethod
    def none(cls) -> IdPairs:
        nothing = np.zeros(0, np.int64)
        return cls(nothing, nothing, nothing, 0)


@dataclass(frozen=True)
class ShardLoad:
    """A block of a table on one rank. Column shards of the same rows get the same lookups."""

    rank: int
    first_row: int
    rows: int
    first_column: int
    columns: int
    lookups: int
    touched: int


@dataclass(frozen=True)
class Field:
    """A range of a table's rows that serves one field."""

    name: str
    first_row: int
    rows: int
    lookups: int
    # The lookups that could not train, and those of them whose row no lookup has trained.
    scored: int
    untrained: int = 0
    touched: int = 0


@dataclass(frozen=True)
class Traits:
    """How the model uses a table, which advice has to fit. "" is not known."""

    # "tensor" for a module with a `padding_idx`, "batch" for a collection or a kernel.
    takes: str = ""
    # What an id out of range does: it "raises", or it "redirects" to a shard's first row.
    on_stray: str = ""
    # Whether the model reads its weight other than by a lookup that is counted.
    read_directly: bool = False
    # Whether rows are slots that ids are mapped to.
    remapped: bool = False
    padding_row: int | None = None
    # Whether the padding row's values reach the module's output, and the user has not said that
    # the model masks them.
    returns_padding: bool = False
    # A row that was looked up and got no gradient when others did, as if it were masked.
    ungraded_row: int | None = None
    # The optimizer that has the table, and what it does to rows with no gradient.
    optimizer: str = ""
    momentum: bool = False
    weight_decay: bool = False
    # In a profile, what the log's ids are: "int", "uint", or "text", which the labels then hold.
    id_type: str = ""

    @property
    def is_numbered(self) -> bool:
        """Whether the rows are a profile's own numbering of its ids."""
        return bool(self.id_type) and self.remapped


@dataclass(frozen=True)
class Signs:
    """What the readings of a table's weights have shown, besides drift."""

    # For how many of its latest training steps no row has been seen to move.
    still_steps: int = 0
    # Whether some row was not finite before it was tracked.
    began_broken: bool = False
    padding_norm: float = 0.0
    padding_drift: float = 0.0
    # One value of each of a few fixed rows at the last checkpoints, as [step, values], where other
    # ranks should have the same; and in a merged run, how far apart the ranks' are.
    replica_values: tuple[tuple[int, tuple[float, ...]], ...] = ()
    replica_gap: float = 0.0


@dataclass(frozen=True)
class TableTotals:
    """The part of a table's summary that costs next to nothing to bring up to date."""

    name: str
    aliases: tuple[str, ...]
    rows: int
    dim: int
    # Whether each rank has all of it and looks up its own batches there.
    replicated: bool
    shards: tuple[ShardLoad, ...]
    # Training and evaluation together; neither padding nor out-of-range ids.
    lookups: int
    eval_lookups: int
    out_of_range: int
    padding: int
    touched: int
    # False if lookups are missing: lost to a fault, or made on a rank that is not here.
    complete: bool
    # Counts are kept for the rows `in_sample` at this many: 0 until memory runs short.
    halvings: int

    @property
    def is_exact(self) -> bool:
        return self.complete and not self.halvings

    def in_sample(self, rows: np.ndarray, halvings: int) -> np.ndarray:
        """Samples are drawn from each shard's first row."""
        starts = np.array(sorted({0, *(shard.first_row for shard in self.shards)}))
        if halvings and len(starts) > 1:
            rows = rows - starts[np.searchsorted(starts, rows, side="right") - 1]
        return in_sample(rows, halvings)


@dataclass(frozen=True)
class TableSummary(TableTotals):
    # The run's steps when this was taken.
    steps: int
    # As stored; 4 * dim where the weights cannot be read.
    row_bytes: int
    # Whether it has an optimizer or wants a gradient.
    trainable: bool
    # Lookups of a managed-collision table's overflow slots; None for other tables.
    overflow_lookups: int | None
    # Lookups that could not train, as in evaluation, and those of rows that none has trained.
    scored_lookups: int
    untrained_lookups: float
    traits: Traits
    signs: Signs
    fields: tuple[Field, ...]
    # Among the rows that were read.
    non_finite_rows: int
    # Of a sample of touched rows, as a share of their columns; None if too few rows are known.
    effective_rank_share: float | None
    # heat[i, j]: lookups in the ith column of steps, of the jth band of rows. See `heat_shift`.
    heat: np.ndarray
    popularity: Popularity
    lookup_sample: LookupSample
    reuse_trace: ReuseTrace
    row_history: RowHistory
    vectors: Vectors
    # A uniform sample of the touched rows, and the heavy, watched and most moved ones.
    lines: RowLines
    # Drift is known for the counted rows that are `in_sample` at this many.
    drift_halvings: int
    drift: tuple[DriftPoint, ...]
    labels: Labels | None
    traffic: Traffic
    health: Health
    pairs: IdPairs
    # Whether it is not `complete` only because its ranks last wrote a few steps apart.
    ranks_apart: bool = False
    heat_is_sampled: bool = False

    @property
    def shares_hold(self) -> bool:
        """Whether rows' shares of its lookups are as in the whole."""
        return self.complete or self.ranks_apart

    def labels_of(self, rows: np.ndarray) -> list[str | None]:
        return self.labels.of(rows) if self.labels else [None] * len(rows)


@dataclass(frozen=True)
class Strays:
    """A feature's ids that lie outside one of its tables, and the first few of them."""

    table: str
    count: int
    examples: tuple[int, ...]


@dataclass(frozen=True)
class FeatureSummary:
    """One feature as one module saw it on one rank. The dicts are histograms."""

    name: str
    tables: tuple[str, ...]
    rank: int
    strides: dict[int, int]
    lengths: dict[int, int]
    # Over the batches searched for repeats, how many distinct bags each had.
    distinct: dict[int, int]
    # The sum of the batches' full sizes, which exceed the strides in a variable batch.
    examples: int
    # All the bags of the searched batches.
    searched_bags: int
    # How many batches had any id.
    filled_batches: int
    # The last step with any id, with any batch, and with one that can learn; -1 for none.
    last_filled_step: int
    last_step: int
    last_training_step: int
    strays: tuple[Strays, ...]
    # Bags with an id, and the distinct ones of each batch. Estimates, if not all were searched.
    filled_bags: int = 0
    distinct_filled_bags: int = 0
    # Whether the model would train as before on a variable batch.
    takes_variable_batch: bool = False
    # If its module is called several times in a step, the same for each of those calls.
    uses: tuple[FeatureSummary, ...] = ()

    @property
    def ids(self) -> int:
        return sum(length * bags for length, bags in self.lengths.items())


@dataclass(frozen=True)
class RankState:
    rank: int
    steps: int
    # "running", "finished", "failed", "stale" or "missing"; or "saved" while it was running.
    status: str
    # Why it failed: an exception, or a signal's name.
    cause: str | None = None

    @property
    def is_absent(self) -> bool:
        return self.status in ("missing", "stale")


@dataclass(frozen=True)
class Calendar:
    """`times[i]` is that of the first line of `steps[i]`. The last step is the run's end."""

    steps: list[int]
    times: list[float]
    # Whether they are seconds since 1970, or just numbers.
    are_dates: bool

    def at(self, steps: np.ndarray | int) -> np.ndarray:
        """When these steps begin."""
        return np.asarray(np.interp(steps, self.steps, self.times))

    def text(self, step: int) -> str:
        """No finer than tells the timeline's windows apart."""
        when, span = float(self.at(step)), self.times[-1] - self.times[0]
        if not self.are_dates:
            return f"{when:,.{0 if span >= 100 else 3}f}"
        unit: Literal["D", "m", "s"] = "D" if span > 64 * 86400 else "m" if span > 3600 else "s"
        return str(np.datetime_as_string(np.datetime64(int(when), "s"), unit)).replace("T", " ")


@dataclass(frozen=True)
class Summary:
    steps: int
    # Every table, as it is now.
    totals: tuple[TableTotals, ...]
    # Every table too, except that a tracker gives only those that were asked for.
    tables: tuple[TableSummary, ...]
    features: tuple[FeatureSummary, ...]
    # Every rank of the job, in order.
    ranks: tuple[RankState, ...]
    # Sentences for the user: faults, modules left out, sampling, absent ranks.
    notes: tuple[str, ...]
    # The kinds of finding that the user does not want to see.
    muted: tuple[str, ...] = ()
    # The Unix time of the latest step, or with none, of attaching. Older stored runs have none.
    time: float | None = None
    # In a profile that follows a column of times, some steps with the time of their first line.
    calendar: Calendar | None = None

    def index(self, name: str) -> int:
        """The place in `tables` of the one that a user means."""
        spellings = {table.name: table.aliases for table in self.tables}
        return list(spellings).index(resolve(name, spellings))

    def named(self, name: str) -> TableSummary:
        return self.tables[self.index(name)]

    def loads(self) -> list[int]:
        """For each rank, the lookups of all its shards."""
        loads = [0] * len(self.ranks)
        for shard in (shard for table in self.totals for shard in table.shards):
            loads[shard.rank] += shard.lookups
        return loads
