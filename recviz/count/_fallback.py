"""The counting loop of `loops.c` in numpy, for an install that found no C compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from recviz.count import _histogram
from recviz.count._hashing import in_sample, in_trace, mix
from recviz.count._table import CONTENDERS, MOST_VOTES, VOTES, TableCounts

# Ids counted at once. A store can take in this many rows before `memory` is looked at.
CHUNK = 1 << 14


def count(
    table: TableCounts,
    ids: np.ndarray,
    piece: Sequence[int],
    grow: Callable[[TableCounts, int], None],
) -> None:
    """`piece` is the step, whether it is evaluating, the padding row, and whether it is scored."""
    (step, evaluating, padding, scored), store = piece, table.store
    inside = ids[(ids >= 0) & (ids < store.rows)]
    rows = inside[inside != padding]
    table.out_of_range += len(ids) - len(inside)
    table.padding += len(inside) - len(rows)
    bands = (rows + table.first_row) >> table.row_shift
    table.heat[step >> table.step_shift] += np.bincount(bands, minlength=table.bands)
    halvings = table.lookup_sample.halvings
    windows = np.arange(table.lookups >> halvings, ((table.lookups + len(rows)) >> halvings) + 1)
    at = (windows << halvings | mix(windows) & (1 << halvings) - 1) - table.lookups
    table.lookup_sample.extend(_with_step(rows[at[(at >= 0) & (at < len(rows))]], step))
    table.lookups += len(rows)
    table.eval_lookups += evaluating * len(rows)
    table.scored += scored * len(rows)

    rows, firsts, times = np.unique(rows, return_index=True, return_counts=True)
    while True:
        sampled = in_sample(rows, store.halvings)
        fresh = rows[sampled & (store.find(rows) < 0)]
        if store.has_room(len(fresh)):
            break
        grow(table, len(fresh))
    store.add(fresh)[["count", "eval_count", "last_step"]] = (0, 0, -1)
    table.row_sample.extend(fresh[in_sample(fresh, table.row_sample.halvings)])
    slots = store.find(rows)
    held = slots >= 0
    own, mode = store.records[slots[held]], "eval_count" if evaluating else "count"

    traced = in_trace(rows + table.first_row, table.reuse_trace.halvings)
    traced[held] &= own["last_step"] != step
    in_turn = rows[traced][firsts[traced].argsort()]
    table.reuse_trace.extend(_with_step(in_turn + table.first_row, step))

    before = own["count"] + own["eval_count"]
    after, sampled = before + times[held], sampled[held]
    own["first_step"][before == 0], own["last_step"] = ~step, step
    own[mode] += times[held]
    cold = own["first_step"] < 0
    table.untrained += int((times[held] if scored else -before)[sampled & cold].sum())
    own["first_step"][cold] ^= scored - 1
    store.records[slots[held]] = own
    table.reached += _histogram.reached(after[sampled]) - _histogram.reached(before[sampled])
    table.heavy.extend(own["row"][(before < table.bar) & (after >= table.bar)])
    if not held.all():
        _contend(table.contenders, rows[~held], times[~held], step, mode, scored)


def _with_step(rows: np.ndarray, step: int) -> np.ndarray:
    return np.stack([rows, np.full(len(rows), step)], axis=1)


def _contend(
    places: np.ndarray, rows: np.ndarray, times: np.ndarray, step: int, mode: str, scored: int
) -> None:
    order = times.argsort()  # Of the rows that take one place, the last to be written keeps it.
    rows, times = rows[order], times[order]
    at = (mix(rows) >> 54) % CONTENDERS
    holds = places["row"][at] == rows
    np.add.at(places["votes"], at, np.where(holds, VOTES * times, -times))
    takes = ~holds & (places["votes"][at] <= 0)
    places[at[takes]] = (0, 0, 0, ~step, step, 0)
    places["row"][at[takes]], places["votes"][at[takes]] = rows[takes], VOTES * times[takes]
    places["votes"] = places["votes"].clip(max=MOST_VOTES)
    holds = places["row"][at] == rows
    places[mode][at[holds]] += times[holds]
    places["last_step"][at[holds]] = step
    places["first_step"][at[holds & (places["first_step"][at] < 0)]] ^= scored - 1
