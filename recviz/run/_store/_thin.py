"""Cuts a rank's Summary down to its share of the job's, so that hundreds merge in a moment.

Totals and histograms stay whole. Every sample is thinned by the hash that chose it, so what is left
merges as the part of a run whose counts were sampled would.
"""

from __future__ import annotations

from dataclasses import replace
from math import ceil
from typing import TypeVar

import numpy as np

from recviz.count._estimates import most_moved
from recviz.count._hashing import in_sample, in_trace
from recviz.count._health import Health
from recviz.count._summary import (
    FOLLOWED,
    HEAVY,
    TYPICAL,
    IdPairs,
    Labels,
    RowHistory,
    RowLines,
    Summary,
    TableSummary,
    least,
)
from recviz.count._timeline import Traffic
from recviz.count._timeline import thinned as thinned_sample
from recviz.run._record import Record

_Arrays = TypeVar("_Arrays")

# For all of a table's shards together: sampled rows, sampled and traced lookups, and heatmap cells.
_ROWS, _LOOKUPS, _TRACED, _CELLS = 4096, 8192, 16_384, 16_384
# And at each checkpoint: typical, followed and untouched rows. And the rows with a vector.
_TYPICAL, _FOLLOWED, _UNTOUCHED, _VECTORS = 512, 20, 64, 100
# For all ranks together: a feature's sampled lookups, ids with their rows, and points of health.
_FEATURE_LOOKUPS, _PAIRS, _POINTS = 32_768, 32_768, 4096
# Each shard gives a whole list's worth of hot rows, since it may have all of the hottest.
_LISTED = 50
# Up to this many replicas of a shard each give its full share.
_REPLICAS = 8


def _halvings(have: int | np.ndarray, room: float) -> np.ndarray:
    return np.ceil(np.log2(np.maximum(have / room, 1))).astype(np.int64)


def _some(arrays: _Arrays, kept: np.ndarray | slice, *names: str) -> _Arrays:
    changes = {name: getattr(arrays, name)[kept] for name in names or vars(arrays)}
    return replace(arrays, **changes)  # type: ignore[type-var]


def _history(table: TableSummary, share: float) -> RowHistory:
    history, first = table.row_history, table.shards[0].first_row
    _, checkpoint = np.unique(history.step, return_inverse=True)
    typical, followed = history.kind == TYPICAL, history.kind == FOLLOWED
    more = _halvings(np.bincount(checkpoint, typical), max(_TYPICAL * share, 1))[checkpoint]
    untouched = _halvings(_UNTOUCHED, max(_UNTOUCHED * share, 2))
    halvings = np.where(typical, history.halvings + more, untouched)
    kept = in_sample(history.row - first, halvings) | followed
    if share < 1:  # At least one stays, to show that the rank had this checkpoint.
        order = np.flatnonzero(followed)
        order = order[np.lexsort((-history.lookups[order], checkpoint[order]))]
        places = np.arange(len(order)) - np.searchsorted(checkpoint[order], checkpoint[order])
        kept[order[places >= ceil(_FOLLOWED * share)]] = False
    return _some(replace(history, halvings=np.where(typical, halvings, history.halvings)), kept)


def _heat(heat: np.ndarray, cells: float, phase: float) -> np.ndarray:
    """One in so many of the lookups, evenly, each standing for that many."""
    every = ceil(heat.sum() / cells)
    ticks = (heat.ravel().cumsum() + int(phase * every)) // every
    return np.asarray(np.diff(ticks, prepend=0).reshape(heat.shape) * every)


def _traffic(traffic: Traffic, ranks: int) -> Traffic:
    sample = traffic.sample
    more = _halvings(np.bincount(sample["feature"]), max(_FEATURE_LOOKUPS / ranks, 64))
    halvings = sample["halvings"] + more[sample["feature"]]
    return replace(traffic, sample=thinned_sample(sample, halvings))


def _pairs(pairs: IdPairs, ranks: int) -> IdPairs:
    rows = len(np.unique(pairs.row))
    more = min(_halvings(len(pairs.row), max(_PAIRS / ranks, 1024)), _halvings(rows, 32))
    halvings = pairs.halvings + int(more)
    kept = in_sample(pairs.row, halvings)
    return replace(_some(pairs, kept, "raw_id", "row", "lookups"), halvings=halvings)


def _health(health: Health, ranks: int) -> Health:
    """With many ranks, the last points, and one for each time that the run has doubled."""
    steps = health.points["step"]
    if len(steps) * ranks <= _POINTS:
        return health
    return replace(health, points=health.points[(steps & steps + 1 == 0) | (steps == steps[-1])])


def _table(
    table: TableSummary, lines: RowLines, halvings: int, job_lookups: int, ranks: int
) -> tuple[TableSummary, int]:
    """`lines` has every touched row that is in the sample at `halvings`, and so has the result."""
    shard = table.shards[0]
    replicas = ranks * shard.rows / max(table.rows, 1) if table.replicated else 1
    busy = min(max(shard.rows / max(table.rows, 1), table.lookups / max(job_lookups, 1)), 1)
    share = busy / max(replicas / _REPLICAS, 1)

    sampled = int(table.in_sample(lines.row, halvings).sum())
    halvings += int(_halvings(sampled, max(_ROWS * share, 8)))
    kept = table.in_sample(lines.row, halvings)
    kept[least(-lines.lookups, max(ceil(HEAVY * busy), _LISTED))] = True
    kept[most_moved(lines, ceil(_LISTED * busy))] = True
    kept |= np.isin(lines.row, table.lines.row[~np.isfinite(table.lines.drift)][:_LISTED])
    history, vectors = _history(table, share), table.vectors
    kept |= np.isin(lines.row, history.row[history.kind == FOLLOWED])
    lines = lines[kept]

    sample, trace, heat = table.lookup_sample, table.reuse_trace, table.heat
    every = 1 << int(_halvings(len(sample.row), max(_LOOKUPS * share, 16)))
    sample = _some(sample, slice(every // 2, None, every), "step", "row", "total")
    traced = trace.halvings + int(_halvings(len(trace.row), max(_TRACED * share, 16)))
    trace = _some(trace, in_trace(trace.row, traced), "step", "row")
    if shard.rows < table.rows:  # Distances within a shard are of no use to the table.
        trace = _some(trace, slice(0), "reuse_distance", "reuse_lookups")
    if replicas > _REPLICAS and np.count_nonzero(heat) > _CELLS * share:
        heat = _heat(heat, _CELLS * share, (shard.rank + 0.5) / ranks)
    hottest = np.sort(least(-lines.lookups_of(vectors.row), max(ceil(_VECTORS * share), 2)))
    texts = np.array(table.labels_of(lines.row), object)
    named = np.not_equal(texts, np.array(None))
    thin = replace(
        table,
        lines=lines,
        heat=heat,
        heat_is_sampled=heat is not table.heat,
        lookup_sample=replace(sample, weight=sample.weight * every),
        reuse_trace=replace(trace, halvings=traced),
        row_history=history,
        vectors=_some(vectors, hottest),
        pairs=_pairs(table.pairs, ranks),
        health=_health(table.health, ranks),
        labels=Labels(lines.row[named], texts[named]),
    )
    return thin, halvings


def thinned(whole: Summary | Record, ranks: int) -> tuple[Summary, list[int]]:
    """With the halvings of each table's sample of rows."""
    summary = whole.summary if isinstance(whole, Record) else whole
    fed = dict.fromkeys((table.name for table in summary.tables), 0)
    for feature in summary.features:
        for name in fed.keys() & feature.tables:
            fed[name] += feature.ids * ranks
    tables, halvings = [], []
    for at, table in enumerate(summary.tables):
        if isinstance(whole, Record):
            lines, level = whole.lines[at], table.halvings
        else:
            lines, level = table.lines, max(table.halvings, table.drift_halvings)
        if table.shards:
            table, level = _table(table, lines, level, fed[table.name], ranks)
        tables.append(replace(table, traffic=_traffic(table.traffic, ranks)))
        halvings.append(level)
    return replace(summary, tables=tuple(tables)), halvings
