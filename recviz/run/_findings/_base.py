"""A finding, and the table that a check looks at."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from recviz._names import short_names
from recviz.count._summary import FeatureSummary, Summary, TableSummary

SEVERITIES = ERROR, WARNING, INFO = ("error", "warning", "info")


class Finding(NamedTuple):
    kind: str
    table: str | None
    severity: str
    message: str
    # The figure that the message leads with: a count, a share from 0 to 1, or a ratio.
    value: float
    feature: str | None = None


class Subject(NamedTuple):
    table: TableSummary
    # Its short name, quoted.
    name: str
    features: list[FeatureSummary]

    @classmethod
    def all_of(cls, summary: Summary) -> list[Subject]:
        short = short_names(table.name for table in summary.totals)
        subjects = {table.name: cls(table, repr(short[table.name]), []) for table in summary.tables}
        for feature in summary.features:
            for table in subjects.keys() & feature.tables:
                subjects[table].features.append(feature)
        return list(subjects.values())

    def finding(self, kind: str, severity: str, value: float, message: str) -> Finding:
        return Finding(kind, self.table.name, severity, message, value)

    @property
    def about(self) -> str:
        """What to say before a figure that comes from the rows whose counts are kept."""
        return "about " if self.table.halvings else ""

    def row(self, row: int) -> str:
        (label,) = self.table.labels_of(np.array([row]))
        return f"{row}" if label is None else f"{row} ({label[:60]})"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
