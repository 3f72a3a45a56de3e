"""The few numbers of each table that a logger is given."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from math import isnan

import numpy as np

from recviz._names import short_names
from recviz.count._health import ALL, MEASURES
from recviz.count._summary import DriftPoint, TableTotals

# A table's totals, its last point of drift, and its points of health.
Latest = tuple[TableTotals, DriftPoint | None, np.ndarray]


@lru_cache(4)
def _prefixes(names: tuple[str, ...]) -> list[str]:
    """MLflow refuses most punctuation."""
    plain = [re.sub(r"[^\w.\- ]", "_", name) for name in short_names(names).values()]
    return [own if plain.index(own) == at else f"{own}_{at}" for at, own in enumerate(plain)]


def metrics(tables: Sequence[Latest]) -> dict[str, float]:
    found: dict[str, float] = {}
    prefixes = _prefixes(tuple(table.name for table, *_ in tables))
    for prefix, (table, drift, health) in zip(prefixes, tables, strict=True):
        if not table.shards:
            continue
        own: dict[str, float] = {"lookups": table.lookups, "touched": table.touched}
        own["touched_share"] = table.touched / max(table.shards[0].rows, 1)
        own["out_of_range"] = table.out_of_range
        # A distance over some of the columns is not the row's.
        if sum(shard.columns for shard in table.shards) == table.dim:
            if drift is not None:
                own.update(drift_p50=drift.p50, drift_p99=drift.p99, drift_max=drift.max)
            for point in health[health["group"] == ALL][-1:]:
                own.update({name: point[name] for name in MEASURES if not isnan(point[name])})
        found.update({f"{prefix}/{name}": float(value) for name, value in own.items()})
    return found
