"""Tells the user which tables are sampled, and how large their samples are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from recviz._names import listing
from recviz.count._summary import TableTotals

OPENINGS = ("Counts are kept for the heavy", "Drift is measured for the heavy")


def _span(numbers: Sequence[int]) -> str:
    return " to ".join(f"{number:,}" for number in sorted({min(numbers), max(numbers)}))


def sampling_notes(tables: Iterable[tuple[TableTotals, int]]) -> list[str]:
    """Each table comes with the halvings of the rows that have a drift."""
    counts, drift = {}, {}
    for table, halvings in tables:
        if table.halvings:
            counts[table.name] = 1 << table.halvings, table.touched >> table.halvings
        if halvings:
            drift[table.name] = 1 << halvings, table.touched >> halvings
    notes = []
    for opening, thinned in zip(OPENINGS, (counts, drift), strict=True):
        if thinned:
            share, size = map(_span, zip(*thinned.values(), strict=True))
            notes.append(
                f"{opening} and watched rows of {listing(thinned)}, and for a uniform sample of "
                f"1 in {share} of the others: about {size} rows{' a table' * (len(thinned) > 1)}. "
                "Raise `memory` to cover them all."
            )
    return notes
