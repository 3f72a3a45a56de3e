"""Every feature's strides, bag lengths and repeated bags, and its traffic over time."""

from __future__ import annotations

import ctypes
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from recviz import _native
from recviz._native import address
from recviz.count._batches import SAMPLED, SEARCH_PERIOD, SEARCHED, Batches, KeyLayout
from recviz.count._records import WINDOWS, FeatureSample, FeatureWindows
from recviz.count._samplers import LookupSampler, Windows, mix
from recviz.count._shifts import shifts
from recviz.count._summary import FeatureSummary, OutOfRange, Shift
from recviz.count._traffic import traffic_of

# Above this many (feature, value) cells, sorting is cheaper than a dense histogram.
_DENSE_CELLS = 1 << 16
_EXAMPLES = 5
_POSITION = 0x2545F4914F6CDD1D
HISTOGRAMS = ("strides", "lengths", "distinct")
_SUMS = ("examples", "filled_batches", "searched_bags", "filled_bags", "distinct_filled_bags")
_LASTS = ("last_filled_step", "last_step", "last_training_step")
# A module's later calls in a step count as this one, as a loop over time may make hundreds.
_MOST_USES = 8
# A feature's `opening` is of this many ids, of which this many must differ.
_OPENING_IDS, _VARIED = 512, 16
_NO_LIMIT = np.iinfo(np.uint64).max


def _run_sums(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The sums of consecutive runs of these sizes. Overflow wraps."""
    sums = np.zeros(len(values) + 1, np.int64)
    values.cumsum(out=sums[1:])
    return np.diff(sums.take(sizes.cumsum()), prepend=0)


def _tally(
    histograms: list[dict[int, int]],
    features: np.ndarray,
    values: np.ndarray,
    times: np.ndarray | None = None,
) -> None:
    if not len(values):
        return
    span = int(values.max()) + 1
    cells = features * span + values
    sums: np.ndarray
    if len(histograms) * span <= _DENSE_CELLS and len(cells) > span:
        sums = np.bincount(cells, times)
        cells = np.flatnonzero(sums)
        sums = sums[cells]
    else:
        sums = np.ones(len(cells)) if times is None else times
        if len(cells) > 64:
            cells, index = np.unique(cells, return_inverse=True)
            sums = np.bincount(index, sums)
    for cell, some in zip(cells.tolist(), sums.tolist(), strict=True):
        if some:
            histogram, value = histograms[cell // span], cell % span
            histogram[value] = histogram.get(value, 0) + int(some)


def _real(batches: Batches, keys: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray]:
    """Which of the keys' ids are not padding, and how many of those each bag has."""
    lengths, padding = batches.lengths_of(keys), batches.padding[keys]
    if (padding < 0).all():
        return slice(None), lengths
    padding = padding.repeat((batches.stop - batches.start)[keys])
    real = (batches.ids_of(keys) != padding) | (padding < 0)
    return real, _run_sums(real, lengths)


def _distinct_bags(
    batches: Batches, keys: np.ndarray, real: np.ndarray | slice, lengths: np.ndarray
) -> np.ndarray:
    """For each key, how many bags differ in ids, order or weights.

    Bags are compared by hash. The chance that any two in a full buffer collide is about 1e-6.
    """
    values = batches.ids_of(keys)
    weights = [batches.weights[call] for call in batches.call[keys].tolist()]
    if any(given is not None for given in weights):
        spans = np.stack([batches.start, batches.stop], axis=1) - batches.call_start[:, None]
        weights = [
            np.ones(stop - start) if given is None else given[start:stop]
            for given, (start, stop) in zip(weights, spans[keys].tolist(), strict=True)
        ]
        values = values + mix(np.concatenate(weights, dtype=np.float64).view(np.int64))
    values = values[real]
    if len(values) == len(lengths) and lengths.all():
        hashes = values
    elif _native.built:
        hashes = np.empty(len(lengths), np.int64)
        _native.hash_bags(address(values), address(lengths), len(lengths), address(hashes))
    else:
        places = np.arange(len(values)) - (lengths.cumsum() - lengths).repeat(lengths)
        hashes = _run_sums(mix(places * _POSITION + values), lengths)
    strides = batches.stride[keys]
    if strides.min() == strides.max() > 0:
        ranked = np.sort(hashes.reshape(len(keys), -1))
        return np.asarray(1 + np.count_nonzero(ranked[:, 1:] != ranked[:, :-1], axis=1))
    # The number of the bag's key takes the high bits, so one sort groups and orders.
    bits = 63 - len(keys).bit_length()
    ranked = np.sort(mix(hashes) & (1 << bits) - 1 | (np.arange(len(keys)) << bits).repeat(strides))
    return _run_sums(np.diff(ranked, prepend=-1) != 0, strides)


def sample_size(memory: int, features: int, ranks: int = 1) -> int:
    """How many of a feature's lookups its timeline may keep, at 16 bytes each."""
    features = max(features, 1)
    size = min(memory // 512 // features, max((1 << 19) // features, 1 << 14), 1 << 17)
    return max(size // ranks, min(size, 2048), 1024)


def merged(histograms: Iterable[Mapping[int, int]]) -> Counter[int]:
    total: Counter[int] = Counter()
    for histogram in histograms:
        total.update(histogram)
    return total


class Feature(NamedTuple):
    name: str
    # The rows of each table that it feeds; None if its ids are yet to be mapped to rows, and 0 if
    # any id is in range.
    tables: Mapping[str, int | None]
    takes_variable_batch: bool


class Timeline:
    """For each feature, sums for windows of steps and a sample of up to `most` lookups."""

    def __init__(self, features: int, most: int) -> None:
        self._windows = Windows(WINDOWS, features, 2, len(FeatureWindows.SUMS))
        self._samples = [LookupSampler(most) for _ in range(features)]
        # With padding, which is left out only once it has been picked.
        self._seen = np.zeros(features, np.int64)
        # Each feature's shifts when its windows were last merged, and the records of that moment
        # until they have been searched.
        self._shifts: list[list[Shift]] = [[] for _ in range(features)]
        self._unsearched: dict[int, tuple[int, FeatureWindows, FeatureSample]] = {}

    def earlier_shifts(self, feature: int) -> list[Shift]:
        if records := self._unsearched.pop(feature, None):
            self._shifts[feature] = shifts("", traffic_of(*records)[0], self._shifts[feature])
        return self._shifts[feature]

    def catch_up(self) -> bool:
        """Search one feature's records. Returns whether any are left."""
        for feature in list(self._unsearched)[:1]:
            self.earlier_shifts(feature)
        return bool(self._unsearched)

    def _cover(self, step: int) -> None:
        steps = self._windows.covered
        for feature in range(len(self._samples)) if step >= steps > WINDOWS else ():
            self.earlier_shifts(feature)
            windows, sample = self.records(feature, 0)
            if len(windows):
                self._unsearched[feature] = steps, windows, sample
        self._windows.cover(step)

    def add(
        self, batches: Batches, keys: np.ndarray, features: np.ndarray, sums: np.ndarray
    ) -> None:
        """`sums` has those of FeatureWindows for each of the keys."""
        while len(keys):  # Windows merge at the same step, however many are added at once.
            self._cover(int(batches.step[keys].min()))
            now = batches.step[keys] < self._windows.covered
            self._add(batches, keys[now], features[now], sums[now])
            keys, features, sums = keys[~now], features[~now], sums[~now]

    def _add(
        self, batches: Batches, keys: np.ndarray, features: np.ndarray, sums: np.ndarray
    ) -> None:
        steps, scored = batches.step[keys], (~batches.learns[keys]).astype(np.int64)
        np.add.at(self._windows.sums, (steps >> self._windows.shift, features, scored), sums)
        order = features.argsort(kind="stable")
        keys, features, tags = keys[order], features[order], (2 * steps + scored)[order]
        start, stop = batches.start[keys], batches.stop[keys]
        before = (stop - start).cumsum() - (stop - start)
        position = before - before[np.searchsorted(features, features)] + self._seen[features]
        np.add.at(self._seen, features, stop - start)
        stretches = np.stack([features, start, stop, position, tags, batches.padding[keys]], axis=1)
        if _native.built:
            return self._sample(batches.ids, stretches)
        for feature, first, last, *rest in stretches.tolist():
            self._samples[feature].add(batches.ids[first:last], *rest)
            if self._samples[feature].is_full:
                self._samples[feature].make_room()

    def _sample(self, ids: np.ndarray, stretches: np.ndarray) -> None:
        lists = np.array(list(map(ctypes.addressof, self._samples)), np.int64)
        while len(stretches):
            done = _native.sample(address(lists), address(stretches), len(stretches), address(ids))
            if len(stretches := stretches[done:]):
                self._samples[stretches[0, 0]].make_room()

    def records(self, feature: int, place: int) -> tuple[FeatureWindows, FeatureSample]:
        """One feature's, which has this `place` among its table's. No `first_step` is known yet."""
        every, sample = self._windows.sums[:, feature], self._samples[feature]
        window, scored = np.nonzero(every[:, :, -1])
        sums = dict(zip(FeatureWindows.SUMS, every[window, scored].T, strict=True))
        windows = FeatureWindows.of(
            feature=np.full(len(window), place),
            step=window << self._windows.shift,
            scored=scored,
            **sums,
        )
        ids, steps, scored = sample.lookups()
        places = np.full(len(ids), place, np.int16)
        return windows, FeatureSample.of(
            feature=places, step=steps, scored=scored, id=ids, level=sample.level, first_step=-1
        )


class Features:
    """Each use of a feature has a slot. Uses differ in their ids' axes, or their turn in a step."""

    def __init__(self, fed: Sequence[Feature], sample_size: int) -> None:
        """`sample_size` is the most lookups that a feature's timeline keeps."""
        self._fed, self._timeline = fed, Timeline(len(fed), sample_size)
        # Each feature's first ids in training, and then their checksum.
        self._first_ids = {at: np.zeros(0, np.int64) for at in range(len(fed))}
        self._openings = [0] * len(fed)
        self._feeding: dict[str, list[int]] = {}
        for at, feature in enumerate(fed):
            for table in feature.tables:
                self._feeding.setdefault(table, []).append(at)
        limits = (filter(None, feature.tables.values()) for feature in fed)
        self._limits = np.array([min(rows, default=_NO_LIMIT) for rows in limits], np.uint64)
        self._out_of_range: list[dict[str, OutOfRange]] = [{} for _ in fed]
        self._slots: dict[tuple[int, object, int], int] = {}
        self._routes: dict[tuple[KeyLayout, int], np.ndarray] = {}
        self._group = -1
        self._calls: dict[object, int] = {}
        self._owners = np.zeros(0, np.int64)
        self._histograms: dict[str, list[dict[int, int]]] = {name: [] for name in HISTOGRAMS}
        self._strides, self._lengths, self._distinct = self._histograms.values()
        self._sums, self._lasts = (np.zeros((0, len(names)), np.int64) for names in (_SUMS, _LASTS))

    def _route(self, layout: KeyLayout, group: int, replica: int) -> np.ndarray:
        """The layout's `described`, with slots in the place of features."""
        if not len(layout.described):
            return layout.described
        if group != self._group:
            self._group, self._calls = group, {}
        key = layout, replica
        nth = self._calls[key] = min(self._calls.get(key, 0) + 1, _MOST_USES)
        routes = self._routes.get((layout, nth))
        if routes is None:
            if len(self._routes) > 16 * _MOST_USES * len(self._fed):  # Keys may keep changing.
                self._routes.clear()
            routes = self._routes[layout, nth] = layout.described.copy()
            uses = ((feature, layout.axes, nth) for feature in routes[:, 1].tolist())
            routes[:, 1] = [self._slots.setdefault(use, len(self._slots)) for use in uses]
        return routes

    def catch_up(self) -> bool:
        return self._timeline.catch_up()

    def _add_slots(self) -> None:
        more = len(self._slots) - len(self._owners)
        self._owners = np.array([feature for feature, *_ in self._slots], np.int64)
        for histograms in self._histograms.values():
            histograms += ({} for _ in range(more))
        self._sums = np.pad(self._sums, ((0, more), (0, 0)))
        self._lasts = np.pad(self._lasts, ((0, more), (0, 0)), constant_values=-1)

    def describe(self, batches: Batches) -> None:
        routes = list(map(self._route, batches.layouts, batches.groups, batches.replicas))
        keys, feature, padding = batches.routed(routes)
        if len(self._slots) > len(self._owners):
            self._add_slots()
        if not len(keys):
            return
        batches.padding[keys] = padding
        stride, step, flags = batches.stride[keys], batches.step[keys], batches.flags[keys]
        sizes = (batches.stop - batches.start)[keys]
        limited = np.flatnonzero((sizes > 0) & (self._limits[self._owners[feature]] < _NO_LIMIT))
        self._find_out_of_range(batches, keys[limited], self._owners[feature[limited]])
        _tally(self._strides, feature, stride)
        if self._first_ids:
            self._open(batches, keys, self._owners[feature])
        even = (batches.first_bag[keys] < 0) & (batches.padding[keys] < 0)
        _tally(self._lengths, feature[even], (sizes // stride.clip(min=1))[even], stride[even])
        empty = np.where(sizes, 0, stride)
        if not even.all():
            real, lengths = _real(batches, keys[~even])
            _tally(self._lengths, feature[~even].repeat(stride[~even]), lengths)
            if not isinstance(real, slice):
                sizes[~even] = _run_sums(lengths, stride[~even])
            if not lengths.all():
                empty[~even] = _run_sums(lengths == 0, stride[~even])
        in_window = np.stack([sizes, stride, empty, np.ones_like(sizes)], axis=1)
        self._timeline.add(batches, keys, self._owners[feature], in_window)
        sums = np.zeros((len(keys), len(_SUMS)), np.int64)
        sums[:, 0], sums[:, 1] = np.maximum(batches.examples[keys], stride), sizes > 0
        if (searched := flags & SEARCHED > 0).any():
            real, lengths = _real(batches, keys[searched])
            distinct = _distinct_bags(batches, keys[searched], real, lengths)
            _tally(self._distinct, feature[searched], distinct)
            bags, filled = stride[searched], (stride - empty)[searched]
            weight = np.where(flags[searched] & SAMPLED, SEARCH_PERIOD, 1)
            found = bags, filled * weight, (distinct - (filled < bags)) * weight
            sums[searched, 2:] = np.stack(found, axis=1)
        lasts = np.where(sizes > 0, step, -1), step, np.where(batches.learns[keys], step, -1)
        np.add.at(self._sums, feature, sums)
        np.maximum.at(self._lasts, feature, np.stack(lasts, axis=1))

    def _open(self, batches: Batches, keys: np.ndarray, features: np.ndarray) -> None:
        due = batches.learns[keys] & np.isin(features, list(self._first_ids))
        due &= (batches.stop > batches.start)[keys]
        for key, feature in zip(keys[due].tolist(), features[due].tolist(), strict=True):
            if (ids := self._first_ids.pop(feature, None)) is not None:
                more = batches.ids[batches.start[key] : batches.stop[key]]
                if len(ids := np.append(ids, more[: _OPENING_IDS - len(ids)])) < _OPENING_IDS:
                    self._first_ids[feature] = ids
                elif len(np.unique(ids)) >= _VARIED and len(np.unique(np.diff(ids))) >= _VARIED:
                    self._openings[feature] = zlib.crc32(ids.tobytes())

    def _find_out_of_range(self, batches: Batches, keys: np.ndarray, features: np.ndarray) -> None:
        # `reduceat` also goes over what lies between two keys, so they must be in their ids' order.
        order = batches.start[keys].argsort(kind="stable")
        keys, features = keys[order], features[order]
        # As unsigned numbers, negative ids are the largest.
        edges = np.stack([batches.start[keys], batches.stop[keys] - 1], axis=1).ravel()
        ids = batches.ids[: edges.max(initial=0) + 1].view(np.uint64)
        largest = np.maximum(np.maximum.reduceat(ids, edges)[::2], ids[edges[1::2]])
        odd = largest >= self._limits[features]
        for key, feature in zip(keys[odd].tolist(), features[odd].tolist(), strict=True):
            key_ids = batches.ids[batches.start[key] : batches.stop[key]]
            for table, rows in self._fed[feature].tables.items():
                if rows and len(outside := key_ids[(key_ids < 0) | (key_ids >= rows)]):
                    known = self._out_of_range[feature].get(table, OutOfRange(table, 0, ()))
                    examples = tuple(dict.fromkeys([*known.examples, *outside[:100].tolist()]))
                    self._out_of_range[feature][table] = OutOfRange(
                        table, known.count + len(outside), examples[:_EXAMPLES]
                    )

    def of_table(
        self, table: str, first_steps: Callable[[np.ndarray], np.ndarray]
    ) -> dict[str, Any]:
        """A TableSummary's fields about the features that feed it."""
        feeding = sorted((self._fed[at].name, at) for at in self._feeding.get(table, []))
        names = tuple(dict.fromkeys(name for name, _ in feeding))
        is_raw = any(self._fed[at].tables[table] is None for _, at in feeding)
        parts = [self._timeline.records(at, names.index(name)) for name, at in feeding]
        sample = FeatureSample.merged([sample for _, sample in parts])
        return dict(
            feature_names=names,
            has_raw_ids=is_raw,
            earlier_shifts=tuple(
                replace(shift, feature=name)
                for name, at in feeding
                for shift in self._timeline.earlier_shifts(at)
            ),
            feature_windows=FeatureWindows.merged([windows for windows, _ in parts]),
            feature_sample=sample if is_raw else replace(sample, first_step=first_steps(sample.id)),
        )

    def summaries(self, rank: int) -> list[FeatureSummary]:
        slots: list[list[int]] = [[] for _ in self._fed]
        for slot, feature in enumerate(self._owners.tolist()):
            slots[feature].append(slot)
        sums, lasts = self._sums.tolist(), self._lasts.tolist()

        def summary(feature: int, slots_used: list[int]) -> FeatureSummary:
            name, tables, takes_variable_batch = self._fed[feature]
            facts: dict[str, Any] = {
                **{key: sum(sums[slot][at] for slot in slots_used) for at, key in enumerate(_SUMS)},
                **{
                    key: max([-1, *(lasts[s][at] for s in slots_used)])
                    for at, key in enumerate(_LASTS)
                },
                "out_of_range": tuple(self._out_of_range[feature].values()),
                "takes_variable_batch": takes_variable_batch,
                "opening": self._openings[feature],
            }
            for key, kind in self._histograms.items():
                facts[key] = dict(
                    kind[slots_used[0]]
                    if len(slots_used) == 1
                    else merged(kind[s] for s in slots_used)
                )
            return FeatureSummary(name, tuple(tables), rank, **facts)

        return [
            replace(summary(at, slots_used), uses=tuple(summary(at, [slot]) for slot in slots_used))
            if slots_used[1:]
            else summary(at, slots_used)
            for at, slots_used in enumerate(slots)
        ]
