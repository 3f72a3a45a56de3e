"""What a Run is made of: plain arrays that capture fills and every query reads.

Rows are global. The fields' names are those of the saved format (docs/format.md).
"""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

import numpy as np

# The kinds of Probes: a uniform sample of the touched rows, the hottest and the user's own
# choice, and a few rows that were never looked up.
TYPICAL, FOLLOWED, UNTOUCHED = 0, 1, 2
# A heatmap has at most this many bands and columns.
_HEAT_SIDE = 128


def heat_shift(extent: int) -> int:
    """log2 of the width of a heatmap's cells, over `extent` rows or steps."""
    return (max(extent - 1, 0) // _HEAT_SIDE).bit_length()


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
    measured: np.ndarray
    # True for a uniform sample of the rows. The others are here for being hot or far-moved.
    typical: np.ndarray

    @property
    def lookups(self) -> np.ndarray:
        return np.asarray(self.count + self.eval_count)


@dataclass(frozen=True)
class Trail:
    """A uniform sample of single lookups, each standing for `weight` of them."""

    step: np.ndarray
    row: np.ndarray
    # All lookups of that row in the whole run; 0 where the row's count was not kept.
    total: np.ndarray
    weight: int


@dataclass(frozen=True)
class Trace:
    """Each step's distinct rows in order of first lookup, for the rows `in_trace` at `level`.

    It is complete from `first_step`. Earlier entries are each row's last lookup before that, which
    is what a cache held then. A row can appear twice in a step that a frame fell in.
    """

    step: np.ndarray
    row: np.ndarray
    level: int
    first_step: int
    # An estimate for the steps before `first_step`: `reuse_lookups[i]` of their entries came after
    # about `reuse_distance[i]` other rows since their own last, or for -1, came for the first time.
    reuse_distance: np.ndarray
    reuse_lookups: np.ndarray


@dataclass(frozen=True)
class Probes:
    """A few rows as they stood after each marked step, sorted by step.

    FOLLOWED rows are kept for every mark. The other kinds are kept for the last three, and in one
    rank's part of a job TYPICAL rows for all, so that parts can be merged.
    """

    step: np.ndarray
    kind: np.ndarray
    row: np.ndarray
    # So far, in training and evaluation.
    lookups: np.ndarray
    # -1 if never looked up.
    last_step: np.ndarray
    # For UNTOUCHED rows, from the first mark.
    drift: np.ndarray
    measured: np.ndarray
    # TYPICAL rows are those `in_sample` at this level, counted from their shard's first row.
    level: np.ndarray


@dataclass(frozen=True)
class Vectors:
    """The hottest rows that have a drift, at the start and now: float32 [rows, columns]."""

    row: np.ndarray
    start: np.ndarray
    now: np.ndarray


@dataclass(frozen=True)
class DriftPoint:
    """Quantiles of drift after `step`, over the rows looked up by then or a sample of them."""

    step: int
    p50: float
    p90: float
    p99: float
    max: float
    exact: bool


def drift_point(step: int, drift: np.ndarray, exact: bool, top: float = 0.0) -> DriftPoint | None:
    """`top` is the largest drift known outside the sample. NaN ranks highest."""
    if not len(drift):
        return None
    ranked = np.sort(drift)
    at = (len(ranked) - 1) * np.array([0.5, 0.9, 0.99])
    low, high = ranked[np.floor(at).astype(int)], ranked[np.ceil(at).astype(int)]
    with np.errstate(invalid="ignore"):
        p50, p90, p99 = np.where(low == high, low, low + (high - low) * (at % 1)).tolist()
    return DriftPoint(step, p50, p90, p99, float(np.maximum(ranked[-1], top)), exact)


@dataclass(frozen=True)
class Shard:
    """A block of a table on one rank. Column shards of the same rows get the same lookups."""

    rank: int
    first_row: int
    rows: int
    first_column: int
    columns: int
    lookups: int
    touched: int


@dataclass(frozen=True)
class TableRecord:
    name: str
    aliases: tuple[str, ...]
    rows: int
    dim: int
    # As stored; 4 * dim where the weights cannot be read.
    row_bytes: int
    # Whether it has an optimizer or wants a gradient.
    trainable: bool
    # Whether each rank has all of it and looks up its own batches there.
    replicated: bool
    shards: tuple[Shard, ...]
    # Training and evaluation together; neither padding nor out-of-range ids.
    lookups: int
    eval_lookups: int
    out_of_range: int
    padding: int
    # Lookups of a managed-collision table's overflow slots; None for other tables.
    overflow_lookups: int | None
    # Among kept rows: evaluation lookups of those with no lookup in training.
    untrained_lookups: int
    # Among the rows whose drift was compared, or in a snapshot among all kept rows.
    non_finite_rows: int
    # Of a sample of touched rows, as a share of their columns; None if too few rows are known.
    effective_rank_share: float | None
    # False if lookups are missing: lost to a fault, or made on a rank that this record lacks.
    whole: bool
    # The share of rows whose counts are kept: 1.0 until memory runs short.
    row_sample: float
    # heat[i, j]: lookups during steps [i, i + 1) * heat_steps of rows [j, j + 1) * heat_rows.
    heat: np.ndarray
    heat_steps: int
    heat_rows: int
    # tally_rows[i] kept rows have tally_lookups[i] lookups each, most lookups first.
    tally_lookups: np.ndarray
    tally_rows: np.ndarray
    trail: Trail
    trace: Trace
    probes: Probes
    vectors: Vectors
    # Every kept row in a snapshot; in a live frame, a bounded choice of them.
    lines: RowLines
    drift: tuple[DriftPoint, ...]
    labels: Labels | None


@dataclass(frozen=True)
class Strays:
    """A feature's ids that lie outside one of its tables, and the first few of them."""

    table: str
    count: int
    examples: tuple[int, ...]


@dataclass(frozen=True)
class FeatureRecord:
    """One feature as one module saw it on one rank. The dicts are histograms."""

    name: str
    tables: tuple[str, ...]
    rank: int
    strides: dict[int, int]
    lengths: dict[int, int]
    # The sum of the batches' full sizes, which exceed the strides in a variable batch.
    examples: int
    # Over the batches searched for repeats: how many distinct bags each had, and all their bags.
    distinct: dict[int, int]
    searched_bags: int
    # How many batches had any id.
    filled_batches: int
    # The last step with any id, with any batch, and with one that can learn; -1 for none.
    last_filled_step: int
    last_step: int
    last_training_step: int
    strays: tuple[Strays, ...]

    @property
    def ids(self) -> int:
        return sum(length * bags for length, bags in self.lengths.items())


@dataclass(frozen=True)
class RankRecord:
    rank: int
    steps: int
    # "running", "finished", "stale" or "missing".
    status: str


@dataclass(frozen=True)
class RunRecord:
    steps: int
    tables: tuple[TableRecord, ...]
    features: tuple[FeatureRecord, ...]
    # Every rank of the job, in order.
    ranks: tuple[RankRecord, ...]
    # Sentences for the user: faults, modules left out, sampling, absent ranks.
    notes: tuple[str, ...]
