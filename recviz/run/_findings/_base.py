"""A finding, and the table that a check looks at."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from recviz._names import short_names
from recviz.run._record import FeatureRecord, RunRecord, TableRecord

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
    table: TableRecord
    # Its short name, quoted.
    name: str
    features: list[FeatureRecord]

    @classmethod
    def all_of(cls, record: RunRecord) -> list[Subject]:
        short = short_names(table.name for table in record.tables)
        subjects = {table.name: cls(table, repr(short[table.name]), []) for table in record.tables}
        for feature in record.features:
            for table in feature.tables:
                subjects[table].features.append(feature)
        return list(subjects.values())

    def finding(self, kind: str, severity: str, value: float, message: str) -> Finding:
        return Finding(kind, self.table.name, severity, message, value)

    @property
    def about(self) -> str:
        """What to say before a figure that comes from the rows whose counts are kept."""
        return "" if self.table.row_sample == 1 else "about "

    def row(self, row: int) -> str:
        (label,) = self.table.labels.of(np.array([row])) if self.table.labels else (None,)
        return f"{row}" if label is None else f"{row} ({label[:60]})"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
