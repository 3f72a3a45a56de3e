"""Figures about all of a table's rows, from its heavy rows and a uniform sample of the others."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recviz._errors import Note, NoteKind
from recviz._names import listing
from recviz.count._records import Popularity, RowStats
from recviz.count._samplers import HEAVY, LEAST_HEAVY
from recviz.count._summary import Field, TableSummary, TableTotals

# A row outside the sample is sure to be noticed if it has one in this many of the lookups.
_NOTICED = 4096
# Counting keeps up a histogram of rows by their lookups. Counts below 2,048 each have a group, and
# above that a group is 1/32 of a doubling. These are the fewest lookups in each, from group 1.
GROUP_STARTS = np.concatenate([np.arange(2048), *(np.arange(32, 64) << n for n in range(6, 48))])
_GROUP_MIDDLES = (GROUP_STARTS[:-1] + GROUP_STARTS[1:] - 1) / 2


def rows_reaching(totals: np.ndarray) -> np.ndarray:
    """How many rows with these totals have reached each group.

    In this form a lookup adds to one number, and takes from none.
    """
    groups = np.searchsorted(GROUP_STARTS, totals, side="right") - 1
    return np.bincount(groups, minlength=len(GROUP_STARTS))[::-1].cumsum()[::-1].astype(np.uint32)


def popularity_of_groups(reaching: np.ndarray) -> Popularity:
    """From `rows_reaching`, with lookups to within 1.6%."""
    filled = 1 + np.flatnonzero(reaching[1:-1] != reaching[2:])[::-1]
    rows = (reaching[filled] - reaching[filled + 1]).astype(np.int64)
    return Popularity(GROUP_STARTS[filled], rows, rows * _GROUP_MIDDLES[filled])


def _popularity_of_rows(lookups: np.ndarray) -> Popularity:
    counts, rows = (each[::-1] for each in np.unique(lookups, return_counts=True))
    return Popularity(counts, rows, (counts * rows).astype(np.float64))


def _heavy_from(table: TableTotals, lookups: np.ndarray) -> int:
    """A count from which every row is among the HEAVY hottest, and at which a group starts."""
    fewest = int(np.partition(lookups, -HEAVY)[-HEAVY]) + 1 if len(lookups) >= HEAVY else 1
    if table.sample_level:
        fewest = max(fewest, table.lookups // _NOTICED, LEAST_HEAVY)
    return int(GROUP_STARTS[np.searchsorted(GROUP_STARTS, fewest)])


def estimates(
    table: TableTotals, stats: RowStats, sample: Popularity, untrained: int, has_heavy: bool = True
) -> dict[str, Any]:
    """A TableSummary's `popularity` and `untrained_lookups`.

    `sample` and `untrained` describe the sampled rows, and `stats` has the heavy ones.
    """
    lookups, scale = stats.lookups, 1 << table.sample_level
    fewest = _heavy_from(table, lookups) if has_heavy else np.inf
    heavy, light = lookups >= fewest, sample[sample.least < fewest]
    light = Popularity(light.least, light.rows * scale, light.lookups * scale, fewest)
    # A row that was counted late may have been trained before that.
    cold = np.flatnonzero(heavy & ~stats.trained & (stats.count_from < 0))
    untrained -= int(lookups[cold][table.in_sample(stats.row[cold], table.sample_level)].sum())
    return {
        "popularity": Popularity.joined([_popularity_of_rows(lookups[heavy]), light]),
        "untrained_lookups": untrained * scale + int(lookups[cold].sum()),
    }


def weights_of(table: TableTotals, stats: RowStats, heavy: float) -> np.ndarray:
    """How many rows each of these stands for. One with `heavy` lookups stands for itself."""
    sampled = table.in_sample(stats.row, table.sample_level).astype(np.int64) << table.sample_level
    return np.where(stats.lookups >= heavy, 1, sampled)


def field_of(fields: tuple[Field, ...], rows: np.ndarray) -> np.ndarray:
    """The index of each row's field."""
    return np.searchsorted([field.first_row for field in fields], rows, side="right") - 1


def with_rows(fields: tuple[Field, ...], stats: RowStats, weights: np.ndarray) -> tuple[Field, ...]:
    """With `touched` and `untrained`, from rows that each stand for `weights` rows."""
    which, cold = field_of(fields, stats.row), ~stats.trained & (stats.count_from < 0)
    touched, untrained = (
        np.bincount(which, values * weights, len(fields)).astype(np.int64).tolist()
        for values in (stats.lookups > 0, stats.lookups * cold)
    )
    return tuple(
        replace(field, touched=min(rows, field.rows), untrained=min(lookups, field.scored))
        for field, rows, lookups in zip(fields, touched, untrained, strict=True)
    )


def with_estimates(table: TableSummary) -> TableSummary:
    """With all that is declared `derived`, for a table that has every row which was kept."""
    stats, sample = table.row_stats, table.lookup_sample
    lookups, sampled = stats.lookups, table.in_sample(stats.row, table.sample_level)
    untrained = int(lookups[sampled & ~stats.trained].sum())
    groups = _popularity_of_rows(lookups[sampled])
    found = estimates(table, stats, groups, untrained, table.keeps_heavy)
    if table.fields:
        weights = weights_of(table, stats, found["popularity"].heavy)
        found["fields"] = with_rows(table.fields, stats, weights)
    return replace(
        table,
        touched=min(int(sampled.sum()) << table.sample_level, table.rows),
        lookup_sample=replace(sample, total=stats.lookups_of(sample.row)),
        **found,
    )


def _span(numbers: Sequence[int]) -> str:
    return " to ".join(f"{number:,}" for number in sorted({min(numbers), max(numbers)}))


def unseen_notes(tables: Iterable[TableTotals]) -> list[Note]:
    """A table that has lost lookups, or is known to be read directly, has a note of its own."""
    moved = (t for t in tables if t.moved_unseen and t.complete and not t.has_ids)
    names = listing(
        t.name for t in moved if not (isinstance(t, TableSummary) and t.traits.read_directly)
    )
    text = (
        f"Rows of {names} have moved, but no lookup was seen. If the model uses them, it does so "
        "where recviz's hooks do not run: through `forward` itself, a copy or scripted code."
    )
    return [Note("unseen", text)] if names else []


def sampling_notes(tables: Iterable[TableTotals]) -> list[Note]:
    """Which tables are sampled, and how large their samples are."""
    tables, notes = list(tables), []
    samples: list[tuple[NoteKind, str, dict[TableTotals, int]]] = [
        ("sampled_counts", "Counts are kept", {table: table.sample_level for table in tables}),
        ("sampled_drift", "Drift is measured", {table: table.drift_level for table in tables}),
    ]
    for kind, opening, levels in samples:
        if sampled := {table: level for table, level in levels.items() if level}:
            share = _span([1 << level for level in sampled.values()])
            size = _span([table.touched >> level for table, level in sampled.items()])
            text = (
                f"{opening} for the heavy and watched rows of {listing(t.name for t in sampled)}, "
                f"and for a uniform sample of 1 in {share} of the others: about {size} rows"
                f"{' a table' * (len(sampled) > 1)}. Raise `memory` to cover them all."
            )
            notes.append(Note(kind, text))
    return notes
