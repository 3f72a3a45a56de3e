"""A feature's traffic in windows of steps, and how far its ids are from earlier windows'.

Two samples of many ids have few in common even if nothing has changed. So ids are compared in
groups: once by how often they came before, and once by ranges. The share of lookups that some
groups gain is at most the total variation between ids. What chance would give is taken off it. Ids
that are more familiar than expected do not count, since a second epoch has no others.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from recviz.count._records import FeatureSample, FeatureWindows, timeline_shift

# An id with this share of some window, and this many lookups, is a group by itself.
_OWN_SHARE, _OWN_LOOKUPS, _MOST_OWN = 0.03, 8, 48
# Earlier counts are grouped by doublings: 0, 1, 2 and 3, and so on.
_OCTAVES, _RANGES = 19, 16
_LEAST_LOOKUPS = 32
GROUPINGS = ("ids", "ranges")
# Windows with fewer sampled lookups or bags are judged several at a time, while enough are left.
_ENOUGH_LOOKUPS, _ENOUGH_BAGS, _LEAST_WINDOWS = 80, 48, 8


def _order(ids: np.ndarray) -> np.ndarray:
    """A stable argsort. Sorting with the position in the low bits is several times faster."""
    bits = len(ids).bit_length()
    if int(ids.view(np.uint64).max(initial=0)) >> (63 - bits):
        return ids.argsort(kind="stable")
    return np.sort(ids << bits | np.arange(len(ids))) & (1 << bits) - 1


def _distance(seen: np.ndarray, expected: np.ndarray, ranked: int) -> np.ndarray:
    """The share of lookups that some groups gained, along the last axis.

    Of the first `ranked` groups, only the first so many may be taken: the least familiar ids.
    """
    sizes = [part.sum(axis=-1, keepdims=True) for part in (seen, expected)]
    with np.errstate(all="ignore"):
        shares, variance = expected / sizes[1], 1 / sizes[0] + 1 / sizes[1]
        gains, part = seen / sizes[0] - shares, shares[..., ranked:]
        gained = gains[..., :ranked].cumsum(-1).max(-1, initial=0) + gains[..., ranked:].clip(
            0
        ).sum(-1)
        chance = np.sqrt(part * (1 - part) * variance / 2 / np.pi).sum(-1)
        chance += np.sqrt(shares[..., :ranked].sum(-1) * variance[..., 0]) / 3
        distance = (gained - chance) / (1 - chance)
    enough = (np.minimum(*sizes)[..., 0] >= _LEAST_LOOKUPS) & (chance < 0.75)
    return np.where(enough, distance.clip(0, 1), np.nan)


class Cells:
    """A sample of lookups as the count of each id in each window, by id and then by window."""

    def __init__(self, ids: np.ndarray, windows: np.ndarray, count: int) -> None:
        """`windows` rise, and are below `count`."""
        self._order = order = _order(np.ascontiguousarray(ids))
        ids, windows, self._windows = ids[order], windows[order], count
        new_id = np.ones(len(ids), bool)
        new_id[1:] = ids[1:] != ids[:-1]
        starts = np.flatnonzero(new_id | (np.diff(windows, prepend=0) != 0))
        self.id, self.window = ids[starts], windows[starts]
        self.count = np.diff(starts, append=len(ids))
        self.sizes = np.bincount(self.window, self.count, count)
        self._number = new_id[starts].cumsum() - 1
        id_starts = starts[new_id[starts]]
        self._earlier = starts - id_starts[self._number]
        self._range = (id_starts * _RANGES // max(len(ids), 1))[self._number]
        big = np.flatnonzero(self.count >= _OWN_LOOKUPS)
        shares = self.count[big] / self.sizes[self.window[big]]
        ranked = self._number[big[(-shares).argsort(kind="stable")[: (shares >= _OWN_SHARE).sum()]]]
        frequent = list(dict.fromkeys(ranked.tolist()))[:_MOST_OWN]
        groups = np.zeros(len(id_starts), np.int64)
        groups[frequent] = _OCTAVES + np.arange(len(frequent))
        self._own, self._groups = groups[self._number], _OCTAVES + len(frequent)

    def top(self) -> tuple[np.ndarray, np.ndarray]:
        """For each window, its most frequent id and that one's count."""
        best = np.zeros(self._windows, np.int64)
        np.maximum.at(best, self.window, self.count << 32 | np.arange(len(self.id))[::-1])
        return np.append(self.id[::-1], 0)[best & 0xFFFFFFFF], best >> 32

    def _group(self, earlier: np.ndarray) -> np.ndarray:
        return np.maximum(self._own, np.frexp(earlier.astype(np.float32))[1].clip(max=_OCTAVES - 1))

    def _table(self, groups: np.ndarray, lookups: np.ndarray) -> np.ndarray:
        cells = self.window * self._groups + groups
        return np.bincount(cells, lookups, self._windows * self._groups).reshape(self._windows, -1)

    def from_all_earlier(self) -> np.ndarray:
        """[groupings, windows]: the divergence from all earlier windows, or NaN if too few."""
        before, after = self._earlier, self._earlier + self.count
        # An earlier lookup is grouped by the id's other lookups, as a new one is by all of them.
        gained = self._table(self._group(after - 1), after)
        gained -= self._table(self._group(before - 1), before)
        seen, ranges = self._table(self._group(before), self.count), self._by_range()
        both = (seen, gained, _OCTAVES), (ranges, ranges, 0)
        return np.stack(
            [
                _distance(now, gained_now.cumsum(axis=0) - gained_now, n)
                for now, gained_now, n in both
            ]
        )

    def _by_range(self) -> np.ndarray:
        return self._table(self._range, self.count)

    def _against(self, end: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray, int]]:
        """For both groupings: the cells' groups, the windows' lookups, and those before `end`."""
        earlier = np.bincount(self._number, self.count * (self.window < end))[self._number]
        groups, ranges = self._group(earlier), self._by_range()
        expected = self._table(self._group(earlier - 1), self.count)[:end].sum(axis=0)
        return [
            (groups, self._table(groups, self.count), expected, _OCTAVES),
            (self._range, ranges, ranges[:end].sum(axis=0), 0),
        ]

    def from_before(self, end: int) -> np.ndarray:
        """The same, from the windows before `end`. Their own means nothing."""
        return np.stack([_distance(*grouping[1:]) for grouping in self._against(end)])

    def onset(self, end: int, changed: int) -> int:
        """From which lookup on, in the windows from `end`, they look like the `changed` one's."""
        groups, seen, expected, _ = max(
            self._against(end),
            key=lambda each: np.nan_to_num(_distance(each[1][changed], *each[2:])),
        )
        now, then = ((each + 0.5) / (each + 0.5).sum() for each in (seen[changed], expected))
        odds = np.empty(len(self._order))
        odds[self._order] = np.log(now / then)[groups].repeat(self.count)
        start, stop = (int(self.sizes[:window].sum()) for window in (end, changed + 1))
        return start + int(odds[start:stop][::-1].cumsum()[::-1].argmax())


@dataclass(frozen=True)
class Traffic:
    """A feature's lookups that are judged: those that can train, or with none of those, all."""

    edges: np.ndarray
    sums: dict[str, np.ndarray]
    sample: FeatureSample
    # The window of each of the sample's lookups.
    windows: np.ndarray
    cells: Cells
    # By each of the cells' groupings.
    divergence: np.ndarray

    def backwards(self) -> Traffic:
        """As if the run had gone from its last step to its first."""
        steps, count, sample = self.edges[-1], len(self.edges) - 1, self.sample[::-1]
        sample, windows = (
            replace(sample, step=steps - 1 - sample.step),
            count - 1 - self.windows[::-1],
        )
        sums, cells = (
            {k: v[::-1] for k, v in self.sums.items()},
            Cells(sample.id, windows, count),
        )
        edges = steps - self.edges[::-1]
        return Traffic(edges, sums, sample, windows, cells, cells.from_all_earlier())


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.asarray(np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > 0))


class StepWindows:
    def __init__(self, steps: int, shift: int) -> None:
        self._shift, self.edges = shift, np.append(np.arange(0, steps, 1 << shift), steps)
        self.count = len(self.edges) - 1

    def of(self, batches: FeatureWindows | FeatureSample) -> np.ndarray:
        return np.asarray((batches.step >> self._shift).clip(max=self.count - 1).astype(np.int64))

    def sums(self, batches: FeatureWindows) -> dict[str, np.ndarray]:
        at = self.of(batches)
        return {
            key: np.bincount(at, getattr(batches, key), self.count).astype(np.int64)
            for key in batches.SUMS
        }


def traffic_of(
    steps: int, batches: FeatureWindows, sample: FeatureSample, cells: Cells | None = None
) -> tuple[Traffic, int]:
    """With how many of the timeline's windows make one of its own. `cells` may save work."""
    is_whole = batches.scored.all() or not batches.scored.any()
    if not is_whole:
        batches, sample = batches[~batches.scored], sample[~sample.scored]
    used, merges = len(np.unique(batches.step)), 0
    thin = min(len(sample) / _ENOUGH_LOOKUPS or np.inf, batches.bags.sum() / _ENOUGH_BAGS)
    while thin < used >> merges and used >> merges >= 2 * _LEAST_WINDOWS:
        merges += 1
    windows = StepWindows(steps, timeline_shift(steps) + merges)
    at = windows.of(sample)
    cells = cells if cells and is_whole and not merges else Cells(sample.id, at, windows.count)
    traffic = Traffic(
        windows.edges, windows.sums(batches), sample, at, cells, cells.from_all_earlier()
    )
    return traffic, 1 << merges
