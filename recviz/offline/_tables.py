"""Makes a profile's tables from its counts. Ids were counted by key, and now get rows in order."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import polars as pl

from recviz.count import _summary as parts
from recviz.count._estimates import from_all_rows
from recviz.count._hashing import in_sample
from recviz.count._health import Health
from recviz.count._summary import RowLines, TableSummary, heat_of
from recviz.count._table import TableCounts
from recviz.count._timeline import Traffic

_BLOCK = 1 << 20
_TYPES = {pl.Int64: "int", pl.UInt64: "uint", pl.String: "text"}


def _free(rows: np.ndarray, halvings: int, taken: np.ndarray) -> np.ndarray:
    """For each, the next row from it on that is neither in the sample nor `taken`."""
    rows, at = rows.copy(), np.arange(len(rows))
    while len(at := at[in_sample(rows[at], halvings) | np.isin(rows[at], taken)]):
        rows[at] += 1
    return rows


def _numbered(sampled: np.ndarray, halvings: int) -> np.ndarray:
    """About rising rows, such that those of the `sampled` ids are the rows in the sample."""
    if not halvings:
        return np.arange(len(sampled))
    blocks: list[np.ndarray] = []
    while sum(map(len, blocks)) <= sampled.sum():
        rows = np.arange(_BLOCK) + len(blocks) * _BLOCK
        blocks.append(rows[in_sample(rows, halvings)])
    rows, taken = np.concatenate(blocks)[(sampled.cumsum() - 1).clip(min=0)], np.zeros(0, np.int64)
    for heavy in np.flatnonzero(~sampled):
        taken = np.append(taken, _free(rows[heavy : heavy + 1], halvings, taken))
    rows[~sampled] = taken
    return rows


class _Numbering:
    """Rows for a table's kept keys, in the order of their ids."""

    def __init__(self, keys: np.ndarray, ids: pl.Series, halvings: int) -> None:
        by_id, self._halvings = ids.arg_sort().to_numpy(), halvings
        self._keys, self.rows = keys, np.empty(len(keys), np.int64)
        self.rows[by_id] = _numbered(in_sample(keys[by_id], halvings), halvings)
        self.size = int(self.rows.max(initial=-1)) + 1

    def _find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        at = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return self.rows[at], self._keys[at] != keys

    def nearby(self, keys: np.ndarray) -> np.ndarray:
        """A key that was not kept gets a row beside its neighbour's."""
        rows, unknown = self._find(keys)
        if unknown.any():
            heavy = self.rows[~in_sample(self.rows, self._halvings)]
            rows[unknown] = _free(rows[unknown], self._halvings, heavy)
        return rows

    def apart(self, keys: np.ndarray, size: int) -> np.ndarray:
        """A key that was not kept gets a number of its own, from `size` up."""
        rows, unknown = self._find(keys)
        rows[unknown] = size + np.unique(keys[unknown], return_inverse=True)[1]
        return rows


def table_of(
    name: str,
    counts: TableCounts,
    lines: RowLines,
    ids: pl.Series | None,
    traffic: Traffic,
    steps: int,
) -> tuple[TableSummary, RowLines]:
    """`ids` are those of the `lines`, or None if the keys are rows already."""
    halvings, rows, touched = counts.store.halvings, counts.shape.rows, counts.touched
    sample, heat, labels = counts.sampled_lookups(), counts.heat_until(steps), None
    traffic.sample["first_step"] = counts.first_steps(traffic.sample["id"])
    if ids is None:
        lines = replace(lines, raw_id=lines.row)
    else:
        numbering = _Numbering(lines.row, ids, halvings)
        order, sampled = numbering.rows.argsort(), numbering.nearby(sample.row)
        lines, ids = replace(lines, row=numbering.rows)[order], ids.gather(order)
        rows = max(numbering.size, int(sampled.max(initial=-1)) + 1, touched)
        sample = replace(sample, row=sampled, total=lines.lookups_of(sampled))
        heat, traffic = (
            heat_of(sample.step, sampled, sample.weight, steps, rows),
            replace(traffic, is_raw=halvings > 0),
        )
        traffic.sample["id"] = numbering.apart(traffic.sample["id"], rows)
        if ids.dtype == pl.String:
            labels = parts.Labels(lines.row, ids.to_numpy())
        else:
            lines = replace(lines, raw_id=ids.to_numpy().view(np.int64))
    shard = parts.ShardLoad(0, 0, rows, 0, 0, counts.lookups, touched)
    totals = parts.TableTotals(
        *(name, (), rows, 0, False, (shard,), counts.lookups, 0, counts.out_of_range, 0),
        *(touched, True, halvings),
    )
    history = parts.RowHistory.none()
    id_type = "int" if ids is None else _TYPES[ids.dtype.base_type()]  # type: ignore[index]
    summary = TableSummary(
        **vars(totals),
        **from_all_rows(totals, lines, history, ()),
        steps=steps,
        row_bytes=0,
        trainable=False,
        overflow_lookups=None,
        scored_lookups=0,
        traits=parts.Traits(remapped=ids is not None, id_type=id_type),
        signs=parts.Signs(),
        non_finite_rows=0,
        effective_rank_share=None,
        heat=heat,
        heat_is_sampled=ids is not None and sample.weight > 1,
        lookup_sample=sample,
        reuse_trace=counts.reuse_trace.trace(),
        row_history=history,
        vectors=parts.Vectors.none(0),
        drift_halvings=0,
        drift=(),
        labels=labels,
        traffic=traffic,
        health=Health.none(),
        pairs=parts.IdPairs.none(),
    )
    return summary, lines
