"""Copies a tracker's state to the host, as the record that a Run reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from recviz._names import listing
from recviz.capture._adapters._base import Table
from recviz.capture._counts import TableCounts
from recviz.capture._drift import TableDrift, point, row_bytes
from recviz.capture._rows import sort, where
from recviz.capture._state import State
from recviz.run._record import FeatureRecord, Labels, RowLines, RunRecord, TableRecord, Trail

# A live frame lists this many hottest and most moved rows...
_LIVE_TOP = 50
# ...and compares every touched row with its start only within this many weights, over all tables.
_LIVE_VALUES = 1 << 24


def _host(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()


def _top(values: Tensor) -> Tensor:
    return values.topk(min(_LIVE_TOP, len(values))).indices


def _trail(table: Table, counts: TableCounts, totals: Tensor) -> Trail:
    ids, steps = counts.trail.entries()
    valid = (ids >= 0) & (ids < table.held)
    ids, steps = ids[valid], steps[valid]
    slots = counts.store.find(torch.as_tensor(ids, device=totals.device))
    # The zero that is put in front serves the rows outside the sample.
    total = torch.nn.functional.pad(totals, (1, 0)).index_select(0, slots.clamp(min=-1) + 1)
    return Trail(steps, ids + table.first_row, _host(total), counts.trail.weight)


def _table(
    table: Table,
    counts: TableCounts,
    drift: TableDrift,
    steps: int,
    labels: Labels | None,
    live_values: int | None,
) -> TableRecord:
    store = counts.store
    totals = store["count"] + store["eval_count"]
    slots = torch.arange(store.size, device=store.device)
    typical = torch.ones_like(slots, dtype=torch.bool)
    every_row = live_values is None or store.size * table.dim <= live_values
    if live_values is not None:
        panel = store.find(counts.panel())
        typical = torch.zeros_like(typical).index_fill_(0, panel[panel >= 0].long(), True)
        listed = typical.index_fill(0, _top(totals), True)
        if not every_row:
            slots = where(listed)
    distance, measured = drift.measure(store["row"][slots])
    # Quantiles need a uniform sample, which the hottest rows would bias.
    fair = measured if every_row else measured & typical[slots]
    exact = not store.level and int(fair.sum()) == store.size
    latest = point(steps - 1, _host(distance[fair]), exact)
    if live_values is not None and every_row:
        moved = torch.where(measured, distance.nan_to_num(nan=torch.inf), -1.0)
        slots = where(listed.index_fill_(0, _top(moved), True))
        distance, measured = distance[slots], measured[slots]

    rows = _host(store["row"][slots]) + table.first_row
    order = np.argsort(rows)
    names = ("count", "eval_count", "first_step", "last_step")
    columns = [*(store[name][slots] for name in names), distance, measured, typical[slots]]
    tally_lookups, tally_rows = torch.unique_consecutive(sort(totals), return_counts=True)
    heat = counts.heat.cover(steps).copy()
    history = [earlier for earlier in drift.history if latest is None or earlier.step < steps - 1]
    return TableRecord(
        name=table.name,
        aliases=tuple(table.aliases),
        rows=table.rows,
        dim=table.dim,
        row_bytes=row_bytes(table),
        lookups=counts.lookups,
        eval_lookups=counts.eval_lookups,
        out_of_range=counts.out_of_range,
        padding=counts.padding,
        whole=counts.whole,
        row_sample=0.5**store.level,
        heat=heat,
        heat_steps=1 << counts.heat.step_shift,
        heat_rows=1 << counts.heat.row_shift,
        tally_lookups=_host(tally_lookups.flip(0)),
        tally_rows=_host(tally_rows.flip(0)),
        trail=_trail(table, counts, totals),
        lines=RowLines(rows[order], *(_host(column)[order] for column in columns)),
        drift=tuple(history if latest is None else [*history, latest]),
        labels=labels,
    )


def _sampling_notes(state: State) -> list[str]:
    sampled = {
        "Counts are kept": [t.name for t, counts in state.counts.items() if counts.store.level],
        "Drift is measured": [t.name for t, drift in state.drift.items() if drift.sample < 1],
    }
    return [
        f"{what} for only a uniform sample of the rows of {listing(names)}. "
        "Raise `memory` to cover them all."
        for what, names in sampled.items()
        if names
    ]


def summarise(
    state: State,
    steps: int,
    labels: Mapping[str, Labels],
    notes: Iterable[str],
    rank: int,
    live: bool,
) -> RunRecord:
    """With `live`, each table lists a bounded choice of its rows."""
    live_values = _LIVE_VALUES // len(state.counts) if live else None
    tables = tuple(
        _table(table, counts, state.drift[table], steps, labels.get(table.name), live_values)
        for table, counts in state.counts.items()
    )
    features = tuple(
        FeatureRecord(
            name,
            s.tables,
            rank,
            dict(s.strides),
            dict(s.lengths),
            s.examples,
            dict(s.distinct),
            s.searched_bags,
        )
        for stats in state.features.values()
        for name, s in stats.items()
    )
    return RunRecord(steps, tables, features, (*state.notes, *notes, *_sampling_notes(state)))
