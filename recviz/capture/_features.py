"""Histograms of strides, bag lengths and repeated bags."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from recviz import _native
from recviz._hashing import mix
from recviz.capture._adapters._base import Route, Table
from recviz.capture._arrays import run_sums, sort, spread, tally
from recviz.capture._log import Batches
from recviz.run._record import FeatureRecord, Strays

# Above this many (key, length) cells, sorting the bags is cheaper than a dense histogram.
_DENSE_CELLS = 1 << 20
_STRAY_EXAMPLES = 5
_POSITION = 0x2545F4914F6CDD1D


@dataclass
class FeatureStats:
    tables: tuple[str, ...]
    strides: Counter[int] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)
    distinct: Counter[int] = field(default_factory=Counter)
    examples: int = 0
    searched_bags: int = 0
    filled_batches: int = 0
    last_filled_step: int = -1
    last_step: int = -1
    last_training_step: int = -1
    strays: dict[str, Strays] = field(default_factory=dict)

    def record(self, name: str, rank: int) -> FeatureRecord:
        copies = {k: dict(v) if isinstance(v, Counter) else v for k, v in vars(self).items()}
        fields: dict[str, Any] = {**copies, "strays": tuple(self.strays.values())}
        return FeatureRecord(name=name, rank=rank, **fields)

    def find_strays(self, table: Table, ids: list[torch.Tensor]) -> None:
        together = torch.cat(ids)
        outside = together[(together < 0) | (together >= table.rows)]
        if len(outside):
            known = self.strays.get(table.name, Strays(table.name, 0, ()))
            examples = tuple(dict.fromkeys([*known.examples, *outside[:100].tolist()]))
            self.strays[table.name] = Strays(
                table.name, known.count + len(outside), examples[:_STRAY_EXAMPLES]
            )


def _length_histograms(batches: Batches) -> list[dict[int, int]]:
    calls, keys = batches.strides.shape
    histograms: list[dict[int, int]] = [{} for _ in range(keys)]
    span, strides = batches.longest + 1, batches.strides.ravel()
    starts = np.tile(np.arange(keys) * span, calls)
    if keys * span <= _DENSE_CELLS:
        dense = np.zeros(keys * span, np.int64)
        tally(dense, batches.lengths, strides, starts)
        cells: Any = np.flatnonzero(dense)
        bags = dense[cells]
    else:
        cells = sort(batches.lengths + spread(starts, strides, batches.device))
        cells, bags = torch.unique_consecutive(cells, return_counts=True)
    for cell, times in zip(cells.tolist(), bags.tolist(), strict=True):
        histograms[cell // span][cell % span] = times
    return histograms


def _distinct_bags(batches: Batches, calls: list[int]) -> np.ndarray:
    """[calls, keys]: how many bags differ in ids, order or weights.

    Bags are compared by hash. The chance that any two in a full buffer collide is about 1e-6.
    """
    device, strides = batches.device, batches.strides[calls]
    lengths = batches.lengths
    if len(calls) < len(batches.ids):
        by_call = lengths.split(batches.strides.sum(axis=1).tolist())
        lengths = torch.cat([by_call[call] for call in calls])
    if not len(lengths):
        return strides
    values = torch.cat([batches.ids[call] for call in calls]).long()
    if any(batches.weights[call] is not None for call in calls):
        weights = [
            torch.ones(len(ids), dtype=torch.float64, device=device)
            if w is None
            else w[: len(ids)].double()
            for ids, w in ((batches.ids[call], batches.weights[call]) for call in calls)
        ]
        values = values + mix(torch.cat(weights).view(torch.int64))
    if _native.serves(values):
        hashes, found = torch.empty_like(lengths), strides.copy()
        _native.run_hashes(values, lengths, len(lengths), _POSITION, hashes)
        _native.firsts(hashes, found, found.size, torch.empty_like(hashes))
        return found
    if len(values) == len(lengths) and bool((lengths == 1).all()):
        hashes = mix(values)
    else:
        starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths, output_size=len(values))
        positions = torch.arange(len(values), device=device).sub_(starts)
        hashes = run_sums(mix(positions.mul_(_POSITION).add_(values)), lengths)
    # The number of the bag's (call, key) takes the high bits, so one sort groups and orders.
    bits = 63 - strides.size.bit_length()
    groups = spread(np.arange(strides.size) << bits, strides.ravel(), device)
    distinct = torch.unique_consecutive(sort(hashes.bitwise_and_((1 << bits) - 1).add_(groups)))
    counts = torch.bincount(distinct >> bits, minlength=strides.size)
    return counts.cpu().numpy().reshape(strides.shape)


def describe(batches: Batches, routes: list[Route], stats: dict[str, FeatureStats]) -> None:
    """Add the batches to the statistics of each routed feature."""
    lengths = _length_histograms(batches)
    searched = [call for call, entry in enumerate(batches.entries) if entry.searched]
    distinct = _distinct_bags(batches, searched) if searched else batches.strides[:0]
    examples = np.array([entry.examples for entry in batches.entries])
    learning = batches.training & np.array([entry.grad_enabled for entry in batches.entries])
    for position, feature, tables in routes:
        strides = batches.strides[:, position]
        own = stats.setdefault(feature, FeatureStats(tuple(table.name for table in tables)))
        own.strides.update(strides.tolist())
        own.lengths.update(lengths[position])
        own.distinct.update(distinct[:, position].tolist())
        own.examples += int(np.maximum(examples, strides).sum())
        own.searched_bags += int(strides[searched].sum())
        filled = batches.sizes[:, position] > 0
        own.filled_batches += int(filled.sum())
        own.last_filled_step = int(batches.steps.max(initial=own.last_filled_step, where=filled))
        own.last_step = int(batches.steps.max(initial=own.last_step))
        own.last_training_step = int(
            batches.steps.max(initial=own.last_training_step, where=learning)
        )
