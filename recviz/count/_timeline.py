"""Each feature's traffic over time: sums for windows of steps, and a sample of its lookups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recviz.count._batches import Batches
from recviz.count._hashing import mix

WINDOWS = 64
SUMS = ("lookups", "bags", "empty_bags", "batches")
# In both, `scored` says that the lookups could not train, as in evaluation.
WINDOW = np.dtype(
    [("feature", "i2"), ("step", "i4"), ("scored", "?"), *((name, "i8") for name in SUMS)]
)
# It stands for 2**halvings lookups. `first_step` is its row's, or -1 if that is not known.
LOOKUP = np.dtype(
    [
        *(("feature", "i2"), ("step", "i4"), ("scored", "?")),
        *(("id", "i8"), ("halvings", "i1"), ("first_step", "i4")),
    ]
)
# New samples wait together until there are this many, or this many lists of them.
_MOST_WAITING, _MOST_LISTS = 1 << 16, 64


def window_shift(steps: int) -> int:
    """log2 of the steps in a window of a run this long."""
    return (max(steps - 1, 0) // WINDOWS).bit_length()


@dataclass(frozen=True, eq=False)
class Traffic:
    """That of the `features` which feed one table. Both arrays are by feature, then by step."""

    features: tuple[str, ...]
    windows: np.ndarray
    sample: np.ndarray
    # Whether the ids are yet to be mapped to rows.
    is_raw: bool = False


def _takes_later(starts: np.ndarray, level: int) -> np.ndarray:
    """Which half is picked, of the blocks of 2**(level + 1) that start at these places."""
    return np.asarray(mix(starts + (1 << level)) < 0)


def _picked(blocks: np.ndarray, halvings: np.ndarray) -> np.ndarray:
    """One place in each of these blocks of 2**halvings.

    It is the pick of one of the block's halves. So a sample that is thinned later is the one that
    would have been drawn at once, and does not depend on when counting ran.
    """
    places = blocks << halvings
    for level in reversed(range(int(halvings.max(initial=0)))):
        places |= (_takes_later(places, level) & (halvings > level)).astype(np.int64) << level
    return places


class Timeline:
    """Keeps up to `most` lookups of each feature."""

    def __init__(self, features: int, most: int) -> None:
        self._most, self._shift = most, 0
        self._sums = np.zeros((features, WINDOWS, 2, len(SUMS)), np.int64)
        # With padding, which is left out only once it has been picked.
        self._seen, self._halvings = np.zeros((2, features), np.int64)
        # Columns of an id, its place among the feature's, and twice its step plus `scored`.
        self._samples = [[np.zeros((3, 0), np.int64)] for _ in range(features)]
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []

    def add(
        self, batches: Batches, keys: np.ndarray, features: np.ndarray, sums: np.ndarray
    ) -> None:
        """`sums` has the `SUMS` of each of the keys."""
        steps, scored = batches.step[keys], (~batches.learns[keys]).astype(np.int64)
        while self._shift < window_shift(int(steps.max()) + 1):
            self._sums[:, : WINDOWS // 2] = self._sums[:, ::2] + self._sums[:, 1::2]
            self._sums[:, WINDOWS // 2 :] = 0
            self._shift += 1
        np.add.at(self._sums, (features, steps >> self._shift, scored), sums)
        order = features.argsort(kind="stable")
        self._sample(batches, keys[order], features[order], (2 * steps + scored)[order])

    def _sample(
        self, batches: Batches, keys: np.ndarray, features: np.ndarray, tags: np.ndarray
    ) -> None:
        sizes = (batches.stop - batches.start)[keys]
        before = sizes.cumsum() - sizes
        first = before - before[np.searchsorted(features, features)] + self._seen[features]
        np.add.at(self._seen, features, sizes)
        for feature in np.flatnonzero(self._seen >> self._halvings > self._most).tolist():
            self._thin(feature)
        halvings = self._halvings[features]
        blocks = np.where(sizes, ((first + sizes - 1) >> halvings) - (first >> halvings) + 1, 0)
        key = np.arange(len(keys)).repeat(blocks)
        numbers = np.arange(len(key)) + ((first >> halvings) - blocks.cumsum() + blocks)[key]
        places = _picked(numbers, halvings[key])
        offsets = places - first[key]
        ids = batches.ids.take(batches.start[keys][key] + offsets, mode="clip")
        padding = batches.padding[keys][key]
        kept = (offsets >= 0) & (offsets < sizes[key]) & ((ids != padding) | (padding < 0))
        if kept.any():
            columns = np.stack([ids, places, tags[key]]).compress(kept, axis=1)
            self._waiting.append((features[key[kept]], columns))
        waiting = sum(len(features) for features, _ in self._waiting)
        if waiting > min(_MOST_WAITING, 4 * self._most) or len(self._waiting) > _MOST_LISTS:
            self._hand_out()

    def _hand_out(self) -> None:
        if self._waiting:
            features, columns = (np.hstack(parts) for parts in zip(*self._waiting, strict=True))
            self._waiting, order = [], features.astype(np.int32).argsort(kind="stable")
            edges = np.searchsorted(features[order], np.arange(len(self._samples) + 1))
            for feature in np.flatnonzero(np.diff(edges)).tolist():
                own = self._samples[feature]
                own.append(columns.take(order[edges[feature] : edges[feature + 1]], axis=1))
                if len(own) > _MOST_LISTS:
                    self._joined(feature)

    def _joined(self, feature: int) -> np.ndarray:
        self._hand_out()
        if len(own := self._samples[feature]) > 1:
            own[:] = [np.hstack(own)]
        return own[0]

    def _thin(self, feature: int) -> None:
        columns = self._joined(feature)
        while self._seen[feature] >> self._halvings[feature] > self._most:
            level = int(self._halvings[feature])
            later = _takes_later(columns[1] >> level + 1 << level + 1, level)
            columns = columns.compress(later == columns[1] >> level & 1, axis=1)
            self._halvings[feature] += 1
        self._samples[feature] = [columns]

    def traffic(self, features: Sequence[tuple[int, str]], is_raw: bool) -> Traffic:
        """Of these features, by number and name. No `first_step` is known yet."""
        names = sorted({name for _, name in features})
        windows, samples = [np.zeros(0, WINDOW)], [np.zeros(0, LOOKUP)]
        for feature, name in features:
            window, scored = np.nonzero(self._sums[feature, :, :, -1])
            columns = window << self._shift, scored, *self._sums[feature, window, scored].T
            windows.append(records(WINDOW, len(window), names.index(name), *columns))
            ids, _, tags = self._joined(feature)
            columns = tags >> 1, tags & 1, ids, self._halvings[feature], -1
            samples.append(records(LOOKUP, len(ids), names.index(name), *columns))
        return joined(tuple(names), windows, samples, is_raw)


def records(kind: np.dtype, size: int, *columns: object) -> np.ndarray:
    made = np.empty(size, kind)
    for name, column in zip(kind.names or (), columns, strict=True):
        made[name] = column
    return made


def _in_order(parts: Sequence[np.ndarray]) -> np.ndarray:
    lines = np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)
    keys = lines["feature"].astype(np.int64) << 32 | lines["step"]
    return lines if (keys[1:] >= keys[:-1]).all() else lines.take(keys.argsort(kind="stable"))


def joined(
    names: tuple[str, ...],
    windows: Sequence[np.ndarray],
    samples: Sequence[np.ndarray],
    is_raw: bool,
) -> Traffic:
    """From several modules' or ranks' parts. Each feature's sample gets one rate, the lowest."""
    sample = _in_order(samples)
    if len(sample):
        starts = np.flatnonzero(np.diff(sample["feature"], prepend=-1))
        most = np.maximum.reduceat(sample["halvings"], starts)
        sample = thinned(sample, most.repeat(np.diff(starts, append=len(sample))))
    return Traffic(names, _in_order(windows), sample, is_raw)


def thinned(sample: np.ndarray, halvings: np.ndarray) -> np.ndarray:
    """With each lookup kept by the chance that brings it to these `halvings`."""
    more = halvings.astype(np.int64) - sample["halvings"]
    if not more.any():
        return sample
    places = np.arange(len(sample))
    kept = _picked(places >> more, more) == places
    sample = sample.compress(kept)
    sample["halvings"] = halvings[kept]
    return sample
