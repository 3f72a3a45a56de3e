"""The counting loop of `loops.c` in numpy, for an install that found no C compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from recviz.count._estimates import rows_reaching
from recviz.count._samplers import CANDIDATES, MOST_VOTES, VOTES, in_even_sample, in_sample, mix

# Ids counted at once.
CHUNK = 1 << 14


def count(table: Any, ids: np.ndarray, piece: Sequence[int]) -> None:
    """Into a TableCounts. `piece` is the step, whether it is evaluating, the padding row, and
    whether it is scored.
    """
    (step, evaluating, padding, scored), store = piece, table.store
    inside = ids[(ids >= 0) & (ids < store.rows)]
    rows = inside[inside != padding]
    table.out_of_range += len(ids) - len(inside)
    table.padding += len(inside) - len(rows)
    bands = (rows + table.first_row) >> table.row_shift
    table.heat.sums[step >> table.heat.shift] += np.bincount(bands, minlength=table.bands)
    table.lookup_sample.add(rows, table.lookups, 2 * step)
    table.lookups += len(rows)
    table.eval_lookups += evaluating * len(rows)
    table.scored += scored * len(rows)

    rows, firsts, times = np.unique(rows, return_index=True, return_counts=True)
    while True:
        sampled = in_sample(rows, store.level)
        fresh = rows[sampled & (store.find(rows) < 0)]
        if store.grow(len(fresh)):
            break
        table.thin()
    store.add(fresh)[["count", "eval_count", "last_step"]] = (0, 0, -1)
    table.row_sample.extend(fresh[in_sample(fresh, table.row_sample.level)])
    slots = store.find(rows)
    held = slots >= 0
    records, mode = store.records[slots[held]], "eval_count" if evaluating else "count"

    traced = in_even_sample(rows + table.first_row, table.reuse_trace.level)
    traced[held] &= records["last_step"] != step
    in_turn = rows[traced][firsts[traced].argsort()]
    table.reuse_trace.extend(_with_step(in_turn + table.first_row, step))

    before = records["count"] + records["eval_count"]
    after, sampled = before + times[held], sampled[held]
    records["first_step"][before == 0], records["last_step"] = ~step, step
    records[mode] += times[held]
    cold = records["first_step"] < 0
    table.untrained += int((times[held] if scored else -before)[sampled & cold].sum())
    records["first_step"][cold] ^= scored - 1
    store.records[slots[held]] = records
    table.reached += rows_reaching(after[sampled]) - rows_reaching(before[sampled])
    table.heavy.extend(records["row"][(before < table.heavy.bar) & (after >= table.heavy.bar)])
    if not held.all():
        _count_candidates(table.heavy.candidates, rows[~held], times[~held], step, mode, scored)


def _with_step(rows: np.ndarray, step: int) -> np.ndarray:
    return np.stack([rows, np.full(len(rows), step)], axis=1)


def _count_candidates(
    places: np.ndarray, rows: np.ndarray, times: np.ndarray, step: int, mode: str, scored: int
) -> None:
    order = times.argsort()  # Of the rows that take one place, the last to be written keeps it.
    rows, times = rows[order], times[order]
    at = (mix(rows) >> 54) % CANDIDATES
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
