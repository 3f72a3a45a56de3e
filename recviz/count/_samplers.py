"""The three ways in which recviz keeps a bounded part of what it sees.

A HashSample keeps what a hash chooses, HeavyHitters the hottest rows, and Windows sums over steps.
All three merge across ranks, since every rank chooses by the same hashes and the same windows.
Saved runs hold such samples, so changing a hash changes the format. `loops.c` has them too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from recviz._native import Struct, integers

# An int64 numpy array or torch tensor. Products wrap around.
_Ints = TypeVar("_Ints", bound=Any)

# Odd 64-bit multipliers with well-spread bits, as signed integers.
SPREAD = -0x61C8864680B583EB
_LARGEST = (1 << 63) - 1
_MIX = (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)
# The compiled loop counts this many ids at a time, without looking for room.
BATCH = 512
_LEAST_SPARE = 4096
# How many of a table's hottest rows keep their counts and drift, however short memory is. Twice as
# many are spared by thinning, so that one which climbs a little is known.
HEAVY, SPARED = 256, 512
# Fewer lookups than this are chance, and make no row heavy.
LEAST_HEAVY = 16
# A row's counts. Until a lookup has trained it, `first_step` has its bits flipped.
COUNTS = [("count", "i8"), ("eval_count", "i8"), ("first_step", "i4"), ("last_step", "i4")]
# A row outside the sample has no record. It shares one of these places with other such rows, and
# holds it while its lookups, at `VOTES` each, outvote theirs. There it is counted, until it has
# enough lookups to be heavy and gets a record. `loops.c` has the same numbers.
CANDIDATES, VOTES, MOST_VOTES = 1024, 8, 64
_CANDIDATE = np.dtype([("row", "i8"), *COUNTS, ("votes", "i8")])


def mix(values: _Ints) -> _Ints:
    """A 64-bit hash of each value, with every output bit depending on every input bit."""
    hashed = values + 1
    for multiplier in (SPREAD, *_MIX):
        hashed *= multiplier
        high = hashed >> 32
        high &= 0xFFFFFFFF
        hashed ^= high
    return hashed


def in_sample(rows: np.ndarray, level: int | np.ndarray) -> np.ndarray:
    """A fixed pseudo-random one in 2**level of all rows. Each sample lies within the one before."""
    if isinstance(level, int) and not level:
        return np.ones(len(rows), bool)
    return np.asarray(mix(rows) & ((1 << level) - 1) == 0)


def _from_top(numbers: np.ndarray) -> np.ndarray:
    # From the top of the range, because zero would always take row 0, which is often special.
    return _LARGEST - numbers * SPREAD


def _has_top_clear(hashes: np.ndarray, bits: int | np.ndarray) -> np.ndarray:
    return np.asarray(hashes.view(np.uint64) <= np.uint64(2**64 - 1) >> np.asarray(bits, np.uint64))


def in_even_sample(numbers: np.ndarray, level: int | np.ndarray) -> np.ndarray:
    """Like `in_sample`, by one multiplication. Of consecutive numbers it keeps evenly many."""
    return _has_top_clear(_from_top(numbers), level)


def level_to_fit(size: int | np.ndarray, room: float) -> np.ndarray:
    """How often a sample of `size` must be halved to have at most `room`."""
    return np.asarray(np.ceil(np.log2(np.maximum(size / room, 1))), np.int64)


def least(values: np.ndarray, most: int | None) -> np.ndarray:
    """The first `most` of a stable argsort, without sorting the rest. There must be no NaN."""
    if most is None or not 0 < most < len(values):
        return np.argsort(values, kind="stable")[:most]
    near = np.flatnonzero(values <= np.partition(values, most - 1)[most - 1])
    return near[np.argsort(values[near], kind="stable")[:most]]


def distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique`, which hashes before it sorts and takes ten times as long."""
    ranked = np.sort(values)
    return ranked[np.append(True, ranked[1:] != ranked[:-1])[: len(ranked)]]


class _List(Struct):
    """Integers, or pairs of them, that the compiled loops append to.

    It is full from `capacity` on, and has room for a BATCH more.
    """

    _fields_ = integers("size capacity level _items_at")

    def __init__(self, most: int, *shape: int) -> None:
        super().__init__()
        self.most, self._items, self._lent = most, np.zeros((0, *shape), np.int64), False

    @property
    def items(self) -> np.ndarray:
        return self._items[: self.size]

    def lend(self) -> np.ndarray:
        """`items`, as a view that will never change. Otherwise their memory is used again."""
        self._lent = True
        return self.items

    @property
    def is_full(self) -> bool:
        return bool(self.size >= self.capacity)

    def replace(self, items: np.ndarray, most: int) -> None:
        """Hold `items`. The list is full again when it has doubled, or has passed `most`."""
        self.capacity = max(min(2 * len(items) + _LEAST_SPARE, most + 1), len(items) + 1)
        self._hold(items, self.capacity)

    def _hold(self, items: np.ndarray, room: int) -> None:
        if self._lent or len(self._items) < room + BATCH:
            self._items = np.empty((room + BATCH, *self._items.shape[1:]), np.int64)
        self._items[: len(items)] = items
        self.size, self._lent = len(items), False
        self.link("_items")

    def extend(self, items: np.ndarray) -> None:
        if self.size + len(items) > len(self._items):
            self._hold(self.items, 2 * self.size + len(items))
        self._items[self.size : self.size + len(items)] = items
        self.size += len(items)


class HashSample(_List):
    """The items that a hash keeps at `level`: one in 2**level. By default they are rows."""

    def keeps(self, items: np.ndarray) -> np.ndarray:
        return in_sample(items, self.level)

    def halved(self, items: np.ndarray) -> np.ndarray:
        self.level += 1
        return items.compress(self.keeps(items), axis=0)

    def make_room(self, most: int | None = None, level: int = 0) -> None:
        """Halve it until it has at most `most` items, and is at `level` or higher."""
        items, most = self.items, min(self.most, most or self.most)
        while len(items) > most or self.level < level:
            items = self.halved(items)
        self.replace(items, most)


class LookupSampler(HashSample):
    """Lookups, chosen by their position in the run. So it does not matter when they are counted.

    An item is a key and an id. The key's upper half is the hash, and its lower half a tag: twice
    the step, plus 1 if the lookup could not train.
    """

    def __init__(self, most: int) -> None:
        super().__init__(most, 2)

    def keeps(self, items: np.ndarray) -> np.ndarray:
        return _has_top_clear(items[:, 0], self.level)

    def add(self, ids: np.ndarray, position: int, tag: int, padding: int = -1) -> None:
        """What `sample_lookups` in `loops.c` does."""
        hashes = _from_top(np.arange(position, position + len(ids)))
        at = np.flatnonzero(_has_top_clear(hashes, self.level) & ((ids != padding) | (padding < 0)))
        self.extend(np.stack([hashes[at] >> 32 << 32 | tag, ids[at]], axis=1))

    def lookups(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Their ids, their steps, and which could not train."""
        tags, ids = self.items[:, 0].astype(np.uint32), self.items[:, 1].copy()
        return ids, (tags >> 1).astype(np.int32), (tags & 1).astype(bool)


class HeavyHitters(_List):
    """Lists every row with `bar` lookups, and the SPARED hottest.

    Where counts are sampled, the rows outside the sample compete for its `candidates`' places.
    """

    _fields_ = integers("candidates_at bar candidate_bar")
    bar: int

    def __init__(self) -> None:
        super().__init__(2 * SPARED)
        self.bar, self.candidates = 1, np.zeros(0, _CANDIDATE)

    def ranked(
        self, totals_of: Callable[[np.ndarray], np.ndarray], most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows by falling lookups, and those. Among equals, the lowest row comes first."""
        rows = distinct(self.items)
        totals = totals_of(rows)
        order = least(-totals, most)
        return rows[order], totals[order]

    def raise_bar(self, totals_of: Callable[[np.ndarray], np.ndarray]) -> None:
        rows, totals = self.ranked(totals_of, SPARED)
        if len(rows) == SPARED:
            self.bar = max(self.bar, int(totals[-1]) + 1)
        self.candidate_bar = max(self.bar, LEAST_HEAVY)
        self.replace(rows, self.most)

    def open_candidates(self) -> None:
        if not len(self.candidates):
            self.candidates = np.zeros(CANDIDATES, _CANDIDATE)
            self.candidates["row"] = -1
            self.link("candidates")

    def take_candidates(self) -> np.ndarray:
        """List the candidates that have come to be heavy, and return their counts."""
        places = self.candidates
        at = np.flatnonzero(places["count"] + places["eval_count"] >= self.candidate_bar)
        heavy, places[at] = places[at], (-1, 0, 0, 0, 0, 0)
        self.extend(heavy["row"])
        return heavy


def window_shift(extent: int, most: int) -> int:
    """log2 of the width that fits `extent` steps or rows into `most` windows."""
    return (max(extent - 1, 0) // most).bit_length()


class Windows(Struct):
    """`sums` for windows of 2**shift steps, which merge in pairs to stay within `most`."""

    _fields_ = integers("shift covered sums_at")
    covered: int

    def __init__(self, most: int, *shape: int) -> None:
        super().__init__()
        self._most, self.sums = most, np.zeros((0, *shape), np.int64)

    def until(self, steps: int) -> np.ndarray:
        """A copy with the windows that a run of `steps` has, which is no shorter than this one."""
        shift = max(window_shift(steps, self._most), self.shift)
        sums = np.zeros((((steps - 1) >> shift) + 1, *self.sums.shape[1:]), np.int64)
        width = 1 << (shift - self.shift)
        filled = self.sums[: len(sums) * width]
        if width > 1 and len(filled):
            filled = np.add.reduceat(filled, range(0, len(filled), width))
        sums[: len(filled)] = filled
        return sums

    def cover(self, step: int) -> None:
        if step >= self.covered:
            self.covered = 1 << max(step, 15).bit_length()
            self.sums, self.shift = self.until(self.covered), window_shift(self.covered, self._most)
            self.link("sums")
