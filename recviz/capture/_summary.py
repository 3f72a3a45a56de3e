"""Copies a tracker's state to the host, as the record that a Run reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz._names import listing
from recviz.capture._adapters._base import Table
from recviz.capture._arrays import sort, top, where
from recviz.capture._counts import TableCounts
from recviz.capture._drift import TableDrift, row_bytes
from recviz.capture._state import State
from recviz.run._record import (
    DriftPoint,
    Labels,
    RankRecord,
    RowLines,
    RunRecord,
    Shard,
    TableRecord,
    Trail,
    Vectors,
    drift_point,
)

# A live frame lists this many hottest and most moved rows...
_LIVE_TOP = 50
# ...and compares every touched row with its start only within this many weights, over all tables.
_LIVE_VALUES = 1 << 24
_VECTORS = 100


def _host(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()


class _Listing(NamedTuple):
    lines: RowLines
    latest: DriftPoint | None
    non_finite: int


def _list_rows(
    table: Table, state: State, totals: Tensor, step: int, live_values: int | None
) -> _Listing:
    counts, drift = state.counts[table], state.drift[table]
    store = counts.store
    slots = torch.arange(store.size, device=store.device)
    typical = listed = torch.ones_like(slots, dtype=torch.bool)
    every_row = live_values is None or store.size * table.dim <= live_values
    if live_values is not None:
        panel = store.find(counts.panel)
        watched = store.find(torch.as_tensor(state.marks[table].watched, device=store.device))
        typical = torch.zeros_like(typical).index_fill_(0, panel[panel >= 0].long(), True)
        special = torch.cat([counts.hottest(totals, _LIVE_TOP), watched[watched >= 0]])
        listed = typical.index_fill(0, special, True)
        if not every_row:
            slots = where(listed)
    distance, measured = drift.measure(store["row"][slots])
    non_finite = int((~distance.isfinite()).sum())
    for rows in store["row"][slots[~measured]].split(1 << 16) if every_row else ():
        values = drift.values(rows)
        non_finite += 0 if values is None else int((~values.isfinite().all(dim=1)).sum())
    # Quantiles need a uniform sample, which the hottest rows would bias.
    fair = measured if every_row else measured & typical[slots]
    exact = not store.level and int(fair.sum()) == store.size
    latest = drift_point(
        step, _host(distance[fair]), exact, float(distance.max()) if len(distance) else 0
    )
    if live_values is not None and every_row:
        moved = torch.where(measured, distance.nan_to_num(nan=torch.inf), -1.0)
        slots = where(listed.index_fill_(0, top(moved, store["row"], _LIVE_TOP), True))
        distance, measured = distance[slots], measured[slots]

    names = ("count", "eval_count", "first_step", "last_step")
    columns = [*(store[name][slots] for name in names), distance, measured, typical[slots]]
    global_rows = _host(store["row"][slots]) + table.first_row
    order = np.argsort(global_rows)
    lines = RowLines(global_rows[order], *(_host(column)[order] for column in columns))
    return _Listing(lines, latest, non_finite)


def _trail(table: Table, counts: TableCounts, totals: Tensor) -> Trail:
    ids, steps = counts.trail.entries()
    valid = (ids >= 0) & (ids < table.held)
    ids, steps = ids[valid], steps[valid]
    total = counts.column(totals, torch.as_tensor(ids, device=totals.device), 0)
    return Trail(steps, ids + table.first_row, _host(total), counts.trail.weight)


def _effective_rank_share(table: Table, counts: TableCounts, drift: TableDrift) -> float | None:
    """exp(entropy) of the normalised singular values, over the number of columns."""
    columns = sum(stop - start for start, stop in table.columns)
    wanted = min(max(8 * columns, 256), 2048)
    if not columns or min(len(counts.panel), wanted) < 2 * columns:
        return None
    values = drift.values(sort(counts.panel)[:: max(1, len(counts.panel) // wanted)][:wanted])
    if values is None or not bool(values.isfinite().all()):
        return None
    sample = values.cpu().double()
    singular = torch.linalg.eigvalsh(sample.T @ sample).clamp_(min=0).sqrt_()
    if not singular.any():
        return 0.0
    return float(torch.special.entr(singular / singular.sum()).sum().exp()) / columns


def _table(
    table: Table, state: State, rank: RankRecord, labels: Labels | None, live_values: int | None
) -> TableRecord:
    counts, drift, marks = state.counts[table], state.drift[table], state.marks[table]
    store, totals = counts.store, counts.totals()
    lines, latest, non_finite = _list_rows(table, state, totals, rank.steps - 1, live_values)
    history = [point for point in marks.points() if latest is None or point.step < latest.step]
    tally_lookups, tally_rows = torch.unique_consecutive(sort(totals), return_counts=True)
    touched = min(store.size << store.level, table.held)
    overflow = None
    if table.overflows:
        last = torch.tensor([table.held - 1][: table.held], dtype=torch.int64, device=store.device)
        overflow = int(counts.column(totals, last, 0).sum())
    untrained = store["eval_count"][store["count"] == 0].sum() if counts.eval_lookups else 0
    return TableRecord(
        name=table.name,
        aliases=tuple(table.aliases),
        rows=table.rows,
        dim=table.dim,
        row_bytes=row_bytes(table),
        trainable=table.is_trainable,
        replicated=table.is_replica,
        shards=tuple(
            Shard(
                rank.rank, table.first_row, table.held, start, stop - start, counts.lookups, touched
            )
            for start, stop in table.columns
        ),
        lookups=counts.lookups,
        eval_lookups=counts.eval_lookups,
        out_of_range=counts.out_of_range,
        padding=counts.padding,
        overflow_lookups=overflow,
        untrained_lookups=int(untrained),
        non_finite_rows=non_finite,
        effective_rank_share=_effective_rank_share(table, counts, drift),
        whole=counts.whole,
        row_sample=0.5**store.level,
        heat=counts.heat.cover(rank.steps).copy(),
        heat_steps=1 << counts.heat.step_shift,
        heat_rows=1 << counts.heat.row_shift,
        tally_lookups=_host(tally_lookups.flip(0)),
        tally_rows=_host(tally_rows.flip(0)),
        trail=_trail(table, counts, totals),
        trace=counts.trace.trace(),
        probes=marks.probes(),
        vectors=drift.vectors(sort(store["row"][counts.hottest(totals, _VECTORS)])),
        lines=lines,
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
    state: State, rank: RankRecord, labels: Mapping[str, Labels], notes: Iterable[str], live: bool
) -> RunRecord:
    """This rank's part of the run. With `live`, each table lists a bounded choice of its rows."""
    live_values = _LIVE_VALUES // len(state.counts) if live else None
    tables = tuple(_table(t, state, rank, labels.get(t.name), live_values) for t in state.counts)
    features = tuple(
        own.record(name, rank.rank)
        for stats in state.features.values()
        for name, own in stats.items()
    )
    return RunRecord(
        rank.steps, tables, features, (rank,), (*state.notes, *notes, *_sampling_notes(state))
    )


def _without_other_ranks(table: TableRecord) -> TableRecord:
    whole_rows = bool(table.shards) and table.shards[0].rows == table.rows
    table = replace(table, whole=table.whole and whole_rows and not table.replicated)
    if sum(shard.columns for shard in table.shards) == table.dim:
        return replace(
            table, drift=tuple(replace(p, exact=p.exact and table.whole) for p in table.drift)
        )
    # A distance over some of the columns is not the row's drift.
    return replace(
        table,
        drift=(),
        lines=replace(table.lines, measured=np.zeros_like(table.lines.measured)),
        probes=replace(table.probes, measured=np.zeros_like(table.probes.measured)),
        vectors=Vectors(table.vectors.row[:0], *np.zeros((2, 0, table.dim), np.float32)),
    )


def seen_alone(part: RunRecord, ranks: int) -> RunRecord:
    """One rank's part as a run of its own, claiming nothing that needs the other ranks."""
    if ranks == 1:
        return part
    (own,) = part.ranks
    note = (
        f"This is rank {own.rank} of {ranks} alone: its own batches, and the shards that it holds. "
        "To see the whole job, pass `log_dir` to track on every rank and open that."
    )
    return replace(
        part,
        tables=tuple(map(_without_other_ranks, part.tables)),
        ranks=tuple(own if r == own.rank else RankRecord(r, 0, "missing") for r in range(ranks)),
        notes=(*part.notes, note),
    )
