"""A finding, and the table that a check looks at."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from recviz._names import clipped, short_names
from recviz.analysis._frames import raw_ids, short_feature
from recviz.analysis._pairs import pair_tables
from recviz.count._records import find
from recviz.count._summary import Calendar, FeatureSummary, Field, Summary, TableSummary

SEVERITIES = ERROR, WARNING, INFO = ("error", "warning", "info")
_OF_FEATURES = (
    "empty_feature",
    "duplication",
    "shift",
    "ids_differ",
    "feature_differs",
    "lost_bits",
)


class Finding(NamedTuple):
    kind: str
    table: str | None
    severity: str
    # The figure that the message leads with: a count, a share from 0 to 1, or a ratio.
    value: float
    fact: str
    # It names no table, so that equal advice is equal text.
    advice: str
    feature: str | None = None
    step: int | None = None
    row: int | None = None
    field: str | None = None

    @property
    def message(self) -> str:
        return f"{self.fact} {self.advice}".strip()

    def subject(self, short: Mapping[str, str]) -> str:
        table = short.get(self.table or "", "")
        if self.kind in _OF_FEATURES and self.feature and not self.field:
            return short_feature(self.feature, short)
        return f"{table}: {self.field}" if self.field else table


class Subject(NamedTuple):
    table: TableSummary
    # Its short name, quoted.
    name: str
    features: list[FeatureSummary]
    # Every table's short name.
    short: Mapping[str, str]
    calendar: Calendar | None
    # Whether any table of the run was trained, and whether the job broke off.
    trains: bool
    has_failed: bool
    # Its twin in a good run.
    baseline: TableSummary | None

    @classmethod
    def all_of(cls, summary: Summary) -> list[Subject]:
        short = short_names(table.name for table in summary.totals)
        trains = any(table.lookups > table.scored_lookups for table in summary.totals)
        run = short, summary.calendar, trains, any(r.status == "failed" for r in summary.ranks)
        twins = {}
        if good := summary.baseline:
            by_name = {table.name: table for table in good.tables}
            twins = {a: by_name[b] for a, b in pair_tables(summary, good, {}).items()}
        subjects = {
            table.name: cls(table, repr(short[table.name]), [], *run, twins.get(table.name))
            for table in summary.tables
        }
        for feature in summary.features:
            for table in subjects.keys() & feature.tables:
                subjects[table].features.append(feature)
        return list(subjects.values())

    def finding(self, kind: str, severity: str, value: float, fact: str, advice: str) -> Finding:
        return Finding(kind, self.table.name, severity, float(value), fact, advice)

    def parts(self) -> list[tuple[str, Field]]:
        """Its fields, or else all of it as one with no name; each with what to call it."""
        table = self.table
        if table.fields:
            return [(f"the field {f.name[:60]!r} of {self.name}", f) for f in table.fields]
        lookups = table.lookups, table.scored_lookups, int(table.untrained_lookups)
        return [(self.name, Field("", 0, table.rows, *lookups, table.touched))]

    @property
    def about(self) -> str:
        """What to say before a figure that comes from the rows whose counts are kept."""
        return "about " if self.table.sample_level else ""

    def step(self, step: int) -> str:
        return f"step {step:,}" + (f" ({self.calendar.text(step)})" if self.calendar else "")

    def row_or_id(self, row: int) -> str:
        """The rows of a profile are its own numbering, which means nothing to its user."""
        stats = self.table.row_stats[self.table.row_stats.row == row]
        if self.table.traits.id_type and len(stats):
            return f"the id {clipped(repr(raw_ids(self.table, stats)[0]), 60)}"
        return f"row {self.row(row)}"

    def row(self, row: int) -> str:
        (label,) = self.table.labels.texts(np.array([row]))
        return f"{row}" if label is None else f"{row} ({label[:60]})"


def as_given(table: TableSummary, ids: np.ndarray) -> np.ndarray:
    """A profile's sampled lookups are of its own row numbers, and not of the log's ids."""
    stats = table.row_stats
    return stats.raw_id[find(stats.row, ids)[1]] if table.traits.is_numbered else ids


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
