"""Calls of modules as they are counted, and their unpacking into each key's ids and bags."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

# A call's flags. `SEARCHED` asks for its repeated bags, and `SAMPLED` says that it stands for
# `SEARCH_PERIOD` calls in that. A prime keeps clear of the loop's own periods.
EVALUATING, SEARCHED, SAMPLED = 1, 2, 4
SEARCH_PERIOD = 17
# Every batch of a source is searched until it has had this many ids.
_SEARCH_ALL_IDS = 1 << 20


def search_flags(ids: int, calls: int) -> int:
    """For a call that comes after so many of its source's."""
    if ids < _SEARCH_ALL_IDS:
        return SEARCHED
    return 0 if calls % SEARCH_PERIOD else SEARCHED | SAMPLED


@dataclass(eq=False)
class KeyLayout:
    """Where the keys of a module's calls go."""

    keys: int
    # How many axes the ids came with, where that tells a table's uses apart.
    axes: object
    # Lines of a key's position, the index of a table that counts it, and its padding row or -1...
    counted: np.ndarray
    # ...and the same with the index of its feature.
    described: np.ndarray
    # Whatever the caller knows the module by.
    source: Any

    def __deepcopy__(self, memo: object) -> KeyLayout:
        return self


class Lookups(NamedTuple):
    """The ids of one call."""

    layout: KeyLayout
    ids: np.ndarray
    # Without them it has one key, whose bags are equally long.
    lengths: np.ndarray | None
    # Bags per key.
    strides: Sequence[int]
    flags: int
    weights: np.ndarray | None = None
    # The full size of a variable batch.
    examples: int = 0
    # Tells apart the replicas among which `nn.DataParallel` has split a batch.
    replica: int = 0


class Outcome(NamedTuple):
    """What became of a call."""

    step: int
    trains: bool
    # The same for the calls that led up to one backward pass.
    group: int


class Batches:
    """The arrays have an entry for each key of each call, in order."""

    def __init__(self, calls: Sequence[Lookups], outcomes: Sequence[Outcome]) -> None:
        self.layouts, each_ids, each_lengths, strides, flags, *others = zip(*calls, strict=True)
        self.weights, examples, self.replicas = others
        steps, trains, self.groups = zip(*outcomes, strict=True)
        given = [lengths for lengths in each_lengths if lengths is not None]
        self.ids, self.lengths = ids, lengths = _as_one(each_ids), _as_one(given)
        sizes = np.array(
            [list(map(len, each_ids)), [-1 if n is None else len(n) for n in each_lengths]]
        )
        ends = sizes.clip(min=0).cumsum(axis=1)
        starts = np.where(sizes < 0, -1, ends - sizes)
        keys = np.array([layout.keys for layout in self.layouts])
        self._first_key = firsts = keys.cumsum() - keys
        self.call = call = np.arange(len(calls)).repeat(keys)
        self.stride = np.fromiter(chain.from_iterable(strides), np.int64, len(call))
        # Set by whoever describes an entry.
        self.padding = np.full(len(call), -1)
        (ids_at, bags_at), (ids_end, bags_end) = starts[:, call], ends[:, call]
        numbers = np.array([flags, examples, steps, trains], np.int64)[:, call]
        (self.flags, self.examples, self.step), self.learns = numbers[:3], numbers[3] > 0
        self.call_start = ids_at
        # For a key with lengths, where they start.
        self.first_bag = bags_at
        self.start, self.stop = ids_at, ids_end
        malformed, self._left_over = np.zeros((2, len(calls)), bool)
        if (jagged := bags_at >= 0).any():
            before = self.stride.cumsum() - self.stride
            self.first_bag = np.where(jagged, bags_at + before - before[firsts][call], -1)
            sums = np.zeros(len(lengths) + 1, np.int64)
            lengths.cumsum(out=sums[1:])
            origin, start, stop = (
                sums.take(at, mode="clip")
                for at in (bags_at, self.first_bag, self.first_bag + self.stride)
            )
            # Ids after the last offset are in no bag.
            self.start = np.where(jagged, ids_at + start - origin, ids_at)
            self.stop = np.where(jagged, ids_at + stop - origin, ids_end)
            self._left_over = (self.stop < ids_end)[firsts + keys - 1]
            uneven = np.add.reduceat(self.stride, firsts)[call] != bags_end - bags_at
            malformed[call[jagged & (uneven | (self.stop > ids_end) | (self.stride < 0))]] = True
            if lengths.view(np.uint64).max(initial=0) > len(ids):  # Negative ones too.
                odd = np.append(0, np.cumsum(lengths.view(np.uint64) > len(ids)))
                malformed[call[jagged & (odd[bags_end] > odd[bags_at])]] = True
        self._malformed = malformed

    def malformed(self) -> list[Any]:
        """The sources of the calls whose lengths do not fit their ids. Those are left out."""
        return [self.layouts[call].source for call in np.flatnonzero(self._malformed)]

    def with_ids_left_over(self) -> list[Any]:
        """The sources of the calls that have ids after their last bag."""
        return [self.layouts[call].source for call in np.flatnonzero(self._left_over)]

    def routed(self, routes: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From each call's lines, as a KeyLayout has them: entries, targets and padding rows."""
        call = np.arange(len(routes)).repeat(list(map(len, routes)))
        sound = ~self._malformed[call]
        position, target, padding = np.concatenate(routes)[sound].T
        return self._first_key[call[sound]] + position, target, padding

    def pieces(self) -> tuple[np.ndarray, np.ndarray]:
        """What `count` takes; and each piece's ids per bag, or 0 if they may differ."""
        key, table, padding = self.routed([layout.counted for layout in self.layouts])
        start, stop = self.start[key], self.stop[key]
        flags = self.flags[key] & EVALUATING, padding, ~self.learns[key]
        even = (stop - start) // self.stride[key].clip(min=1) * (self.first_bag[key] < 0)
        return np.stack([table, start, stop, self.step[key], *flags], axis=1), even

    def ids_of(self, keys: np.ndarray) -> np.ndarray:
        return _joined(self.ids, self.start[keys], self.stop[keys])

    def lengths_of(self, keys: np.ndarray) -> np.ndarray:
        """The length of every bag of these keys, with its padding."""
        first, stride = self.first_bag[keys], self.stride[keys]
        given = _joined(self.lengths, first[first >= 0], (first + stride)[first >= 0])
        if (first >= 0).all():
            return given
        lengths = ((self.stop - self.start)[keys] // stride.clip(min=1)).repeat(stride)
        if len(given):
            lengths[(first >= 0).repeat(stride)] = given
        return lengths


def _as_one(arrays: Sequence[np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return np.ascontiguousarray(arrays[0], np.int64)
    return np.concatenate([*arrays, np.zeros(0, np.int64)], dtype=np.int64)


def _joined(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    if len(starts) and (starts[1:] == stops[:-1]).all():
        return values[starts[0] : stops[-1]]
    spans = zip(starts.tolist(), stops.tolist(), strict=True)
    return np.concatenate([values[:0], *(values[start:stop] for start, stop in spans)])
