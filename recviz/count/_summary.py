"""The Summary: all that is known of a run at one moment. It never changes.

A live one has a bounded sample of each table's rows. That of a Run has every row that was kept.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal

import numpy as np

from recviz._errors import Note
from recviz._names import resolve
from recviz._threads import cached_property
from recviz.count._records import (
    DriftCurve,
    DriftPoint,
    EarlierReuse,
    FeatureSample,
    FeatureWindows,
    Health,
    Heat,
    IdPairs,
    Labels,
    LookupSample,
    Popularity,
    ReuseTrace,
    RowHistory,
    RowStats,
    RowValues,
    Spectrum,
    Vectors,
)
from recviz.count._samplers import in_sample
from recviz.count._schema import (
    AS_RATE,
    FIRST,
    JOIN,
    MAX,
    MIN,
    NESTED,
    SUM,
    Rule,
    fact,
    group,
    merged_facts,
)


def find_row(row: object, table: str, rows: int, labels: Labels) -> int:
    """The row that a user means by a number or by a label."""
    if isinstance(row, Integral) and 0 <= int(row) < rows:
        return int(row)
    if not isinstance(row, str):
        raise ValueError(f"{row!r} is not a row of {table!r}. Give a label, or 0 to {rows - 1:,}.")
    matches = labels.row[labels.label == row].tolist()
    if len(matches) != 1:
        found = f"rows {matches[:5]} share" if matches else "no row has"
        raise ValueError(f"In {table!r}, {found} the label {row!r}. Give the row's number.")
    return int(matches[0])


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
    first_row: int = fact(MIN)
    rows: int = fact(FIRST)
    lookups: int = fact(SUM)
    # The lookups that could not train, and those of them whose row no lookup has trained.
    scored: int = fact(SUM)
    untrained: int = fact(SUM, 0)
    touched: int = fact(SUM, 0)


def merged_fields(parts: Sequence[tuple[Field, ...]]) -> tuple[Field, ...]:
    """Found fields may start at different rows on each rank, but they must be the same fields."""
    if len({tuple(field.name for field in fields) for fields in parts}) != 1:
        return ()
    fields = [Field(**merged_facts(alike)) for alike in zip(*parts, strict=True)]
    ends = [*(field.first_row for field in fields[1:]), sum(field.rows for field in parts[0])]
    return tuple(replace(f, rows=end - f.first_row) for f, end in zip(fields, ends, strict=False))


@dataclass(frozen=True)
class Shift:
    """A feature's traffic broke with its own past. Pairs are from before and after, if changed."""

    feature: str
    step: int
    # The step from which it was as before, if it is again.
    until: int | None = None
    # The share of lookups that went to other ids; and if one id took them, its shares and that id.
    moved: float | None = None
    top_share: tuple[float, float] | None = None
    top_id: int | None = None
    length: tuple[float, float] | None = None
    empty: tuple[float, float] | None = None
    is_gradual: bool = False


@dataclass(frozen=True)
class Overlap:
    """Two neighbouring columns of ids that keep to their own rows, but for a few that both read."""

    column: int
    first_row: int
    last_row: int


@dataclass(frozen=True)
class Traits:
    """How the model uses a table, which advice has to fit. "" is not known."""

    # "tensor" for a module with a `padding_idx`, "batch" for a collection or a kernel.
    takes: str = ""
    # What an id out of range does: it "raises", or it "redirects" to a shard's first row.
    on_out_of_range: str = fact(FIRST, "", stored="on_stray")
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
    # The first and the highest learning rate seen, above 0, and whether the optimizer's `eps` is
    # zero in the table's `dtype`.
    first_rate: float | None = None
    highest_rate: float | None = None
    eps_vanishes: bool = False
    dtype: str = ""
    # Whether it is known to have been loaded or trained before its drift began.
    was_loaded: bool = fact(MAX, False)
    # In a profile, what the log's ids are: "int", "uint", or "text", which the labels then hold.
    id_type: str = ""

    @property
    def is_numbered(self) -> bool:
        """Whether the rows are a profile's own numbering of its ids."""
        return bool(self.id_type) and self.remapped


@dataclass(frozen=True)
class ReplicaValues:
    """One value of each of a few fixed rows after `step`. Other ranks should have the same."""

    step: int
    values: tuple[float, ...]


@dataclass(frozen=True)
class WeightChecks:
    """What the readings of a table's weights have shown, besides drift and health."""

    # For how many of its latest training steps no row has been seen to move.
    still_steps: int = fact(MIN, 0)
    # Whether some row was not finite before it was tracked.
    began_broken: bool = fact(MAX, False)
    # The share of some rows with no lookup that were replaced between a load and the first step.
    overwritten: float = fact(MAX, 0.0)
    padding_norm: float = fact(MAX, 0.0)
    padding_drift: float = fact(MAX, 0.0)
    # At the last two checkpoints. A merged run has only how far apart the ranks' are.
    replica_values: tuple[ReplicaValues, ...] = fact(
        JOIN,
        (),
        codec=(
            lambda each: [[at.step, at.values] for at in each],
            lambda stored: tuple(ReplicaValues(step, tuple(values)) for step, values in stored),
        ),
    )
    replica_gap: float = fact(MAX, 0.0)


@dataclass(frozen=True, kw_only=True, eq=False)
class TableTotals:
    """The part of a table's summary that costs next to nothing to bring up to date."""

    name: str
    aliases: tuple[str, ...] = ()
    rows: int
    dim: int
    # Whether each rank has all of it and looks up its own batches there.
    replicated: bool = False
    shards: tuple[ShardLoad, ...] = fact(JOIN)
    # Training and evaluation together; neither padding nor out-of-range ids.
    lookups: int = fact(SUM)
    eval_lookups: int = fact(SUM, 0)
    # Lookups that could not train, as in evaluation.
    scored_lookups: int = fact(SUM, 0)
    out_of_range: int = fact(SUM)
    padding: int = fact(SUM, 0)
    touched: int = fact(SUM, 0, derived=True)
    # False if lookups are missing: lost to a fault, or made on a rank that is not here.
    complete: bool = fact(MIN, True, stored="whole")
    # Whether it is not `complete` only because its ranks last wrote a few steps apart.
    ranks_apart: bool = False
    # Whether its rows have moved, though this rank has seen no id for it.
    moved_unseen: bool = fact(MAX, False)
    # Of the samples of rows whose counts are kept, and whose drift is. 0 until memory runs short.
    sample_level: int = fact(MAX, 0, stored="row_sample", codec=AS_RATE)
    drift_level: int = fact(MAX, 0, stored="drift_sample", codec=AS_RATE)

    @property
    def is_exact(self) -> bool:
        return self.complete and not self.sample_level and (self.has_ids or not self.moved_unseen)

    @property
    def has_ids(self) -> bool:
        return bool(self.lookups or self.out_of_range or self.padding)

    @property
    def shares_hold(self) -> bool:
        """Whether rows' shares of its lookups are as in the whole."""
        return self.complete or self.ranks_apart

    @property
    def has_all_columns(self) -> bool:
        """Of one rank's part. A distance over some of the columns is not the row's drift."""
        return sum(shard.columns for shard in self.shards) == self.dim

    def in_sample(self, rows: np.ndarray, level: int | np.ndarray) -> np.ndarray:
        """Samples are drawn from each shard's first row."""
        starts = np.array(sorted({0, *(shard.first_row for shard in self.shards)}))
        if len(starts) > 1 and np.any(level):
            rows = rows - starts[np.searchsorted(starts, rows, side="right") - 1]
        return in_sample(rows, level)


def _union(names: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(sorted({name for some in names for name in some}))


@dataclass(frozen=True, kw_only=True, eq=False)
class TableSummary(TableTotals):
    # The run's steps when this was taken.
    steps: int = fact(MAX, derived=True)
    # As stored; 4 * dim where the weights cannot be read.
    row_bytes: int = 0
    # Whether it has an optimizer or wants a gradient.
    trainable: bool = False
    # Lookups of a managed-collision table's overflow slots; None for other tables.
    overflow_lookups: int | None = fact(SUM, None)
    # The scored lookups of rows that no lookup has trained.
    untrained_lookups: float = fact(SUM, 0, derived=True)
    # Whether the heavy rows are listed beside the sample, as they are since format version 2.
    keeps_heavy: bool = fact(MIN, True)
    # Among the rows that were read.
    non_finite_rows: int = fact(MAX, 0)
    # Of a sample of touched rows, as a share of their columns; None if too few rows are known.
    effective_rank_share: float | None = fact(MAX, None)
    traits: Traits = fact(NESTED, Traits())
    weight_checks: WeightChecks = fact(NESTED, WeightChecks(), stored="signs")
    fields: tuple[Field, ...] = ()
    overlaps: tuple[Overlap, ...] = ()
    # Those that were found when the timeline's windows were last merged.
    earlier_shifts: tuple[Shift, ...] = fact(JOIN, ())
    # The features that feed it, and whether their ids are yet to be mapped to rows.
    feature_names: tuple[str, ...] = fact(Rule(_union), (), stored="features")
    has_raw_ids: bool = fact(MAX, False, stored="raw_features")

    # Groups are thinned in this order, and each may look at those before it.
    row_history: RowHistory = group(RowHistory)
    row_stats: RowStats = group(RowStats)
    row_values: RowValues = group(RowValues)
    labels: Labels = group(Labels)
    heat: Heat = group(Heat)
    popularity: Popularity = group(Popularity)
    lookup_sample: LookupSample = group(LookupSample)
    reuse_trace: ReuseTrace = group(ReuseTrace)
    earlier_reuse: EarlierReuse = group(EarlierReuse)
    pairs: IdPairs = group(IdPairs)
    feature_windows: FeatureWindows = group(FeatureWindows)
    feature_sample: FeatureSample = group(FeatureSample)
    drift_curve: DriftCurve = group(DriftCurve)
    health: Health = group(Health)
    spectrum: Spectrum = group(Spectrum)

    @cached_property
    def drift(self) -> tuple[DriftPoint, ...]:
        return tuple(self.drift_curve.points())

    @cached_property
    def vectors(self) -> Vectors:
        return self.row_values.vectors(self.dim)

    def typical(self, stats: RowStats) -> np.ndarray:
        """Which of these are a uniform sample of the touched rows with a drift."""
        sampled = self.in_sample(stats.row, max(stats.level, self.drift_level))
        return np.asarray(sampled & stats.measured & (stats.lookups > 0))


@dataclass(frozen=True)
class OutOfRange:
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
    out_of_range: tuple[OutOfRange, ...] = fact(JOIN, stored="strays")
    # Bags with an id, and the distinct ones of each batch. Estimates, if not all were searched.
    filled_bags: int = 0
    distinct_filled_bags: int = 0
    # Whether the model would train as before on a variable batch.
    takes_variable_batch: bool = False
    # A checksum of its first ids in training; 0 until there are enough, and varied enough.
    opening: int = 0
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


@dataclass(frozen=True, eq=False)
class Summary:
    steps: int
    # Every table, as it is now.
    totals: tuple[TableTotals, ...]
    # Every table too, except that a tracker gives only those that were asked for.
    tables: tuple[TableSummary, ...]
    features: tuple[FeatureSummary, ...]
    # Every rank of the job, in order.
    ranks: tuple[RankState, ...]
    notes: tuple[Note, ...]
    # The kinds of finding that the user does not want to see.
    muted: tuple[str, ...] = ()
    # The Unix time of the latest step, or with none, of attaching. Older stored runs have none.
    time: float | None = None
    # In a profile that follows a column of times, some steps with the time of their first line.
    calendar: Calendar | None = None
    # A good run to judge this one by. It is not stored.
    baseline: Summary | None = None

    def index(self, name: str) -> int:
        """The place in `tables` of the one that a user means."""
        spellings = {table.name: table.aliases for table in self.tables}
        return list(spellings).index(resolve(name, spellings))

    def named(self, name: str) -> TableSummary:
        return self.tables[self.index(name)]

    def with_tables(self, tables: Iterable[TableSummary]) -> Summary:
        """With these for all of its tables."""
        tables = tuple(tables)
        return replace(self, totals=tables, tables=tables)

    def with_notes(self, *notes: Note) -> Summary:
        return replace(self, notes=(*self.notes, *notes))

    def loads(self) -> list[int]:
        """For each rank, the lookups of all its shards."""
        loads = [0] * len(self.ranks)
        for shard in (shard for table in self.totals for shard in table.shards):
            loads[shard.rank] += shard.lookups
        return loads
