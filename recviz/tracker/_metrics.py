"""The few numbers of each table that a logger is given."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from math import isnan

from recviz._names import short_names
from recviz.count._records import ALL, DriftPoint, Health
from recviz.count._summary import TableTotals

# A table's totals, its last point of drift, and its points of health.
Latest = tuple[TableTotals, DriftPoint | None, Health]


@lru_cache(4)
def _prefixes(names: tuple[str, ...]) -> list[str]:
    """MLflow refuses most punctuation."""
    plain = [re.sub(r"[^\w.\- ]", "_", name) for name in short_names(names).values()]
    return [
        plain_name if plain.index(plain_name) == at else f"{plain_name}_{at}"
        for at, plain_name in enumerate(plain)
    ]


def metrics(tables: Sequence[Latest]) -> dict[str, float]:
    found: dict[str, float] = {}
    prefixes = _prefixes(tuple(table.name for table, *_ in tables))
    for prefix, (table, drift, health) in zip(prefixes, tables, strict=True):
        if not table.shards:
            continue
        figures: dict[str, float] = {"lookups": table.lookups, "touched": table.touched}
        figures["touched_share"] = table.touched / max(table.shards[0].rows, 1)
        figures["out_of_range"] = table.out_of_range
        if table.has_all_columns:
            if drift is not None:
                figures.update(drift_p50=drift.p50, drift_p99=drift.p99, drift_max=drift.max)
            if point := health.last(ALL):
                figures.update(
                    {name: point[name] for name in Health.MEASURES if not isnan(point[name])}
                )
        found.update({f"{prefix}/{name}": float(value) for name, value in figures.items()})
    return found
