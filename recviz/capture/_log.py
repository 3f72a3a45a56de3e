"""Calls that wait to be counted, and their unpacking.

A step only copies its ids. Counting many steps at once, table by table, is several times cheaper,
and keeps every data-dependent operation off the per-step path.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz.capture._adapters._base import Call, Source
from recviz.capture._arrays import bounds, narrowed, run_sums, spread

# What Python spends on holding one entry and its tensors.
_ENTRY_BYTES = 600
# Every batch of a source is searched for repeated bags until it has had this many ids...
_SEARCH_ALL_IDS = 1 << 20
# ...and then one in this many. A prime keeps clear of the loop's own periods.
_SEARCH_PERIOD = 17


class Entry(NamedTuple):
    keys: tuple[str, ...]
    ids: Tensor
    lengths: Tensor | None
    strides: Sequence[int]
    training: bool
    weights: Tensor | None
    examples: int
    step: int
    # The call's number among those of its source.
    serial: int
    searched: bool
    grad_enabled: bool


class Pieces(NamedTuple):
    """The ids that one key brought in a run of calls. The arrays have an entry per call."""

    ids: list[Tensor]
    sizes: np.ndarray
    steps: np.ndarray
    training: np.ndarray
    serials: np.ndarray


def by_step(parts: Sequence[Pieces]) -> Pieces:
    """Several keys' pieces as one, in order of their steps, and on the device of the last."""
    if len(parts) == 1:
        return parts[0]
    tensors = [ids for part in parts for ids in part.ids]
    arrays = [np.concatenate(column) for column in list(zip(*parts, strict=True))[1:]]
    order = np.concatenate([part.steps for part in parts]).argsort(kind="stable")
    device = tensors[order[-1]].device  # Ids are where the table is, also after the model moved.
    return Pieces([tensors[i].to(device) for i in order], *(array[order] for array in arrays))


class Log:
    def __init__(self) -> None:
        self.nbytes = 0
        self.ids_seen = 0
        self._entries: dict[Source, list[Entry]] = {}
        self._totals: dict[Source, list[int]] = {}

    def append(self, source: Source, call: Call, step: int) -> None:
        keys, ids, lengths, strides, training, weights, examples, sizes = call
        totals = self._totals.get(source) or self._totals.setdefault(source, [0, 0])
        serial, ids_before = totals
        searched = source.describes_features and (
            ids_before < _SEARCH_ALL_IDS or serial % _SEARCH_PERIOD == 0
        )
        ids = narrowed(ids)
        size, nbytes = ids.numel(), _ENTRY_BYTES + ids.nbytes
        if sizes is not None and ids.is_cpu and not source.describes_features:
            # Its bags are of no interest, so each key's ids can be one.
            lengths, strides = torch.tensor(sizes, device="cpu"), (1,) * len(keys)
        elif lengths is not None:
            lengths = lengths.clone()
            nbytes += lengths.nbytes
        if weights is not None:
            weights = weights.detach().flatten().clone() if searched else None
        entry = Entry(
            keys,
            ids,
            lengths,
            strides,
            training,
            weights,
            examples,
            step,
            serial,
            searched,
            torch.is_grad_enabled(),
        )
        self._entries.setdefault(source, []).append(entry)
        totals[:] = serial + 1, ids_before + size
        self.nbytes += nbytes
        self.ids_seen += size

    def drain(self) -> list[tuple[Source, list[Entry]]]:
        """Empty the log, into lists of entries that can be unpacked together."""
        entries, self._entries, self.nbytes = self._entries, {}, 0
        groups: dict[tuple[Source, object], list[Entry]] = {}
        for source, listed in entries.items():
            for entry in listed:
                kind = (entry.keys, entry.ids.device, entry.lengths is None)
                groups.setdefault((source, kind), []).append(entry)
        return [(key[0], group) for key, group in groups.items() if not group[0].ids.is_meta]


class Malformed(Exception):
    """A batch whose offsets or lengths do not fit its ids."""


class Batches:
    """Calls of one source that have the same keys, with their padding removed.

    `strides` and `sizes` are [calls, keys]; `lengths` runs through every bag in that order, and
    none exceeds `longest`.
    """

    def __init__(self, entries: list[Entry], padding: int | None) -> None:
        self.entries = entries
        self.ids = [entry.ids for entry in entries]
        self.weights = [entry.weights for entry in entries]
        self.device = self.ids[0].device
        self.strides = np.array([entry.strides for entry in entries], dtype=np.int64)
        given = np.array([ids.numel() for ids in self.ids], dtype=np.int64)
        if entries[0].lengths is None:
            bags = self.strides[:, 0]
            self.lengths = spread(given // bags.clip(min=1), bags, self.device)
            self.sizes = given[:, None]
            self.longest = int((given // bags.clip(min=1)).max())
        else:
            self._read_lengths(given)
        self.padded = 0
        if padding is not None:
            self._strip(padding)
        self.steps = np.array([entry.step for entry in entries], dtype=np.int32)
        self.training = np.array([entry.training for entry in entries])
        self._serials = np.array([entry.serial for entry in entries], dtype=np.int64)
        self._split: list[tuple[Tensor, ...]] | None = None

    def _read_lengths(self, given: np.ndarray) -> None:
        self.lengths = torch.cat([e.lengths for e in self.entries if e.lengths is not None]).long()
        shortest, self.longest = bounds(self.lengths)
        if len(self.lengths) != self.strides.sum() or shortest < 0 or self.longest > given.max():
            raise Malformed
        self.sizes = self._per_key(self.lengths)
        used = self.sizes.sum(axis=1)
        if (used > given).any():
            raise Malformed
        for call in np.flatnonzero(used < given):  # Ids after the last offset are in no bag.
            self.ids[call] = self.ids[call][: used[call]]

    def _per_key(self, lengths: Tensor) -> np.ndarray:
        strides = torch.as_tensor(self.strides.ravel(), device=self.device)
        return run_sums(lengths, strides).cpu().numpy().reshape(self.strides.shape)

    def _strip(self, padding: int) -> None:
        ids = torch.cat(self.ids)
        real = ids != padding
        for call, mask in enumerate(real.split(self.sizes.sum(axis=1).tolist())):
            weights = self.weights[call]
            if weights is not None:
                self.weights[call] = weights[: len(mask)][mask]
        self.lengths = run_sums(real.long(), self.lengths)
        self.sizes = self._per_key(self.lengths)
        self.ids = list(ids[real].split(self.sizes.sum(axis=1).tolist()))
        self.padded = len(ids) - int(self.sizes.sum())

    def pieces(self, position: int) -> Pieces:
        ids = self.ids
        if self.sizes.shape[1] > 1:
            if self._split is None:
                self._split = list(map(Tensor.split_with_sizes, ids, self.sizes.tolist()))
            ids = [by_key[position] for by_key in self._split]
        serials = self._serials * self.sizes.shape[1] + position
        return Pieces(ids, self.sizes[:, position].copy(), self.steps, self.training, serials)
