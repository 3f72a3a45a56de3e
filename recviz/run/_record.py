"""What a Run is made of: plain arrays that capture fills and every query reads."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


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


@dataclass(frozen=True)
class Trail:
    """A uniform sample of single lookups, each standing for `weight` of them."""

    step: np.ndarray
    row: np.ndarray
    # All lookups of that row in the whole run; 0 where the row's count was not kept.
    total: np.ndarray
    weight: int


@dataclass(frozen=True)
class DriftPoint:
    """Quantiles of drift after `step`, over the rows looked up by then or a sample of them."""

    step: int
    p50: float
    p90: float
    p99: float
    max: float
    exact: bool


@dataclass(frozen=True)
class TableRecord:
    name: str
    aliases: tuple[str, ...]
    rows: int
    dim: int
    # As stored; 4 * dim where the weights cannot be read.
    row_bytes: int
    # Training and evaluation together; neither padding nor out-of-range ids.
    lookups: int
    eval_lookups: int
    out_of_range: int
    padding: int
    # False once a fault has lost lookups.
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
    # Every kept row in a snapshot; in a live frame, a bounded choice of them.
    lines: RowLines
    drift: tuple[DriftPoint, ...]
    labels: Labels | None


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


@dataclass(frozen=True)
class RunRecord:
    steps: int
    tables: tuple[TableRecord, ...]
    features: tuple[FeatureRecord, ...]
    # Sentences for the user: faults, modules left out, sampling.
    notes: tuple[str, ...]
