"""Histograms of every feature's strides, bag lengths and repeated bags."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from recviz.count._batches import LEARNING, SEARCHED, Batches
from recviz.count._hashing import mix
from recviz.count._summary import FeatureSummary, Strays

# Above this many (feature, value) cells, sorting is cheaper than a dense histogram.
_DENSE_CELLS = 1 << 16
_STRAY_EXAMPLES = 5
_POSITION = 0x2545F4914F6CDD1D
# Three sums, and three last steps.
_NUMBERS = (
    *("examples", "searched_bags", "filled_batches"),
    *("last_filled_step", "last_step", "last_training_step"),
)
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


def _distinct_bags(batches: Batches, keys: np.ndarray) -> np.ndarray:
    """For each key, how many bags differ in ids, order or weights.

    Bags are compared by hash. The chance that any two in a full buffer collide is about 1e-6.
    """
    values, (real, lengths) = batches.ids_of(keys), _real(batches, keys)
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


class Features:
    """Each of `fed` is a feature's name, with the rows of each table that it feeds.

    A table's rows are None if its ids are yet to be mapped to rows, so that any is in range.
    """

    def __init__(self, fed: Sequence[tuple[str, Mapping[str, int | None]]]) -> None:
        self._fed = fed
        limits = (filter(None, tables.values()) for _, tables in fed)
        self._limits = np.array([min(rows, default=_NO_LIMIT) for rows in limits], np.uint64)
        self._strides, self._lengths, self._distinct = (
            [dict[int, int]() for _ in fed] for _ in range(3)
        )
        self._sums = np.zeros((len(fed), 3), np.int64)
        self._lasts = np.full((len(fed), 3), -1, np.int64)
        self._strays: list[dict[str, Strays]] = [{} for _ in fed]

    def describe(self, batches: Batches) -> None:
        keys, feature = batches.features()
        if not len(keys):
            return
        stride, step, flags = batches.stride[keys], batches.step[keys], batches.flags[keys]
        sizes = (batches.stop - batches.start)[keys]
        self._find_strays(batches, keys[sizes > 0], feature[sizes > 0])
        _tally(self._strides, feature, stride)
        even = (batches.first_bag[keys] < 0) & (batches.padding[keys] < 0)
        _tally(self._lengths, feature[even], (sizes // stride.clip(min=1))[even], stride[even])
        if not even.all():
            real, lengths = _real(batches, keys[~even])
            _tally(self._lengths, feature[~even].repeat(stride[~even]), lengths)
            if not isinstance(real, slice):
                sizes[~even] = _run_sums(lengths, stride[~even])
        if (searched := flags & SEARCHED > 0).any():
            _tally(self._distinct, feature[searched], _distinct_bags(batches, keys[searched]))
        sums = np.maximum(batches.examples[keys], stride), stride * searched, sizes > 0
        lasts = np.where(sizes > 0, step, -1), step, np.where(flags & LEARNING, step, -1)
        for column in range(3):
            np.add.at(self._sums[:, column], feature, sums[column].astype(np.int64))
            np.maximum.at(self._lasts[:, column], feature, lasts[column])

    def _find_strays(self, batches: Batches, keys: np.ndarray, features: np.ndarray) -> None:
        # As unsigned numbers, negative ids are the largest. A buffer ends with a spare id.
        edges = np.stack([batches.start[keys], batches.stop[keys]], axis=1).ravel()
        ids = batches.ids[: edges.max(initial=0) + 1].view(np.uint64)
        odd = np.maximum.reduceat(ids, edges)[::2] >= self._limits[features]
        for key, feature in zip(keys[odd].tolist(), features[odd].tolist(), strict=True):
            own = batches.ids[batches.start[key] : batches.stop[key]]
            for table, rows in self._fed[feature][1].items():
                if rows is not None and len(outside := own[(own < 0) | (own >= rows)]):
                    known = self._strays[feature].get(table, Strays(table, 0, ()))
                    examples = tuple(dict.fromkeys([*known.examples, *outside[:100].tolist()]))
                    self._strays[feature][table] = Strays(
                        table, known.count + len(outside), examples[:_STRAY_EXAMPLES]
                    )

    def summaries(self, rank: int) -> list[FeatureSummary]:
        numbers = np.hstack([self._sums, self._lasts]).tolist()
        return [
            FeatureSummary(
                name=name,
                tables=tuple(tables),
                rank=rank,
                strides=dict(self._strides[at]),
                lengths=dict(self._lengths[at]),
                distinct=dict(self._distinct[at]),
                strays=tuple(self._strays[at].values()),
                **dict(zip(_NUMBERS, numbers[at], strict=True)),
            )
            for at, (name, tables) in enumerate(self._fed)
        ]
