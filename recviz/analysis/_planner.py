"""What a run says of each table, in the terms of TorchRec's sharding planner."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from recviz._stack import require_torchrec
from recviz.analysis import _sizing
from recviz.count._summary import Summary, TableSummary

_HISTOGRAM_BINS = 1000


def _pooling_factors(table: TableSummary, summary: Summary) -> dict[str, float]:
    """Ids per example. In a variable batch those are fewer than the ids per bag."""
    ids: Counter[str] = Counter()
    examples: Counter[str] = Counter()
    for feature in summary.features:
        if table.name in feature.tables:
            ids[feature.name] += feature.ids
            examples[feature.name] += feature.examples
    if len(ids) > 1:
        del ids[table.name]  # A collection's table that was also called directly.
    # For a feature that never arrived, the planner's own default is the best guess.
    return {name: ids[name] / examples[name] if examples[name] else 1.0 for name in ids}


def _offload_stats(table: TableSummary) -> Any:
    import torch
    from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats

    curve = _sizing.curve(table)
    if curve is None:
        return None
    hit_rates = curve.at(np.linspace(0, table.rows, min(table.rows, _HISTOGRAM_BINS) + 1))
    cacheability = 1 - float((hit_rates[1:] + hit_rates[:-1]).mean() / 2)
    # TorchRec divides by the histogram's sum. First lookups, which only a cache of the whole table
    # avoids, go in the last bin, or every miss rate would come out too low.
    hit_rates[-1] = 1
    lookups = np.diff(hit_rates) * curve.rows_per_step * (table.steps - curve.first_step)
    histogram = torch.tensor(lookups, dtype=torch.float64, device="cpu")
    return EmbeddingOffloadStats(cacheability, round(curve.rows_per_step), histogram, table.rows)


def constraints(summary: Summary, offload_stats: bool) -> dict[str, Any]:
    require_torchrec()
    from torchrec.distributed.planner.types import ParameterConstraints
    from torchrec.distributed.types import CacheAlgorithm, CacheParams

    owners: dict[str, str] = {}
    found = {}
    for table in summary.tables:
        name = table.name.rpartition(".")[2]
        if owners.setdefault(name, table.name) != table.name:
            raise ValueError(
                f"TorchRec's planner knows {owners[name]!r} and {table.name!r} both as {name!r}, "
                "so they cannot have constraints of their own. Rename one, or `skip` it when "
                "tracking."
            )
        factors = _pooling_factors(table, summary)
        stats = _offload_stats(table) if offload_stats else None
        found[name] = ParameterConstraints(
            pooling_factors=list(factors.values()),
            feature_names=list(factors),
            cache_params=stats and CacheParams(algorithm=CacheAlgorithm.LRU, stats=stats),
        )
    return found
