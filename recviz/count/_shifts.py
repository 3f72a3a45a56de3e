"""Finds where a feature's traffic broke with its own past.

Four things are watched in each window of steps: which ids come, which ranges of ids they are in,
the bags' mean length, and the share of empty bags. A change gets a warning only if it is:

- **Large.** 20% of the lookups go to other ids, or 50% to other ranges; or empty bags change by 20
  points, or lengths by 28%.
- **Unusual.** It is 3 to 5 times the feature's usual movement, which takes three windows to learn.
  So drift, noise and warm-up do not warn.
- **Lasting.** It has held for the last two windows, or held for four before it ended. So a burst of
  new users does not warn.
- **New.** It lasts over twice as long as any like it in the run. So weekends and epochs do not
  warn.
- **Rare.** The ids have made at most two such jumps in all. So ids that are renewed each day do not
  warn.

A *huge* change need not be lasting or rare. That is 60% of the lookups to other ids, 70% to other
ranges, 60 points of empty bags, or bags 2.7 times as long or as short.

Three more kinds of change warn:

- **An outage that comes again.** For two windows or more, 90% of the lookups are of one id, the
  same each time, or 90% of the bags are empty.
- **A jump amid bursts.** After 12 windows or more, the ids jump 1.5 times as far as in any recent
  window, and stay 20 points further from the past than those were.
- **A gradual break.** Half of the lookups end up on other ids than in a past of 12 windows or more.
  That must be twice as far as the past's own drift would have gone.

Evaluation and the batch size are not judged. A change of ids is dated to about a step, and one of
lengths to within a window. A feature has a few shifts at most. The first weekend or midnight of a
run can warn until it has ended or come again.

A change in the first four windows is judged against the windows after it, and must have lasted ever
since. It needs two windows before it, or one if it is huge. Bags that fill and ids that settle
count as a warm-up.

Windows merge as a run grows, which would blur early changes and brief huge ones. So from step 128
on, those are looked for before each merge, and kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from recviz.count._records import WINDOWS
from recviz.count._summary import Shift
from recviz.count._traffic import GROUPINGS, Cells, Traffic, ratio

# A window is judged against up to this many before it, and no fewer than the least.
_RECENT, _LEAST_RECENT = 8, 3
# For each signal: the least change that counts, and one so gross that a single window proves it.
# Lengths are compared as logarithms. Ids that drift smoothly cross from range to range in jumps.
_BARS = {"ids": (0.2, 0.6), "ranges": (0.5, 0.7), "length": (0.25, 1.0), "empty": (0.2, 0.6)}
_LEAST_BAGS, _MOST_SHIFTS, _MOST_JUMPS = 32, 3, 2
# One id has this share of a window in which the feature is stuck.
_STUCK = 0.9
# A change that never ends is judged after this many windows at least, and by the last few.
_LONG_PAST, _LAST = 12, 4
# So many windows have too little before them, and are judged against those that follow. A run's
# first few steps are not judged at all, since they are often trials with made-up batches.
_OPENING = _LEAST_RECENT + 1


class Change(NamedTuple):
    """One signal's, by places among the windows that are judged."""

    signal: str
    # Windows before `start` are as usual. That one and the next may be partly so.
    start: int
    # Those from `first` until `end` are not.
    first: int
    end: int
    # For each window, how far it is from the usual in the direction of the change.
    deviation: np.ndarray


class _Break(NamedTuple):
    step: int
    # The step from which it was as before, if it is again.
    until: int | None
    # Each signal that changed, with its value before and after.
    values: dict[str, tuple[float, float]]
    # The traffic's window that shows it best, and the last one before it.
    window: int
    before: int
    is_gradual: bool = False


def _spells(flags: np.ndarray) -> list[int]:
    """The lengths of the runs of true ones."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return list(np.diff(edges)[::2].tolist())


def _change(
    signal: str,
    values: np.ndarray,
    start: int,
    later: Callable[[int], np.ndarray] | None,
) -> Change | None:
    """`later(start)` gives the values from `start` on, if those depend on where the past ends."""
    (least, gross), earlier = _BARS[signal], values[:start][~np.isnan(values[:start])]
    if len(earlier) < _LEAST_RECENT:
        return None
    # The first windows are often a warm-up, as while histories fill.
    recent = np.sort(earlier[-min(max(len(earlier) // 2, _LEAST_RECENT), _RECENT) :])
    moves = (np.sort(np.abs(np.diff(series))) for series in (earlier, values[~np.isnan(values)]))
    level = recent[len(recent) // 2]
    usual = max(
        recent[-1] - level, level - recent[0], *(series[len(series) * 3 // 4] for series in moves)
    )
    bar, rises = max(least, usual * (2 + 8 / len(recent))), values[2:] - values[:-2]
    if later is not None:
        if not (values[start : start + 2] - level >= bar / 2).any():
            return None
        # Where ids keep drifting, a window is always further from a past that ends sooner.
        lag = np.nan_to_num(later(start - 2)[start - 1] - values[start - 1]).clip(min=0)
        values = np.append(values[:start], later(start)[start:])
        values[start + 1 :] -= lag
    deviation = np.nan_to_num(values - level)
    first = start + int(np.abs(deviation[start : start + 2]).argmax())
    deviation *= 1 if later else np.sign(deviation[first])
    if (size := deviation[first]) < bar:
        return None
    end = first + int(np.append(deviation[first:] < size / 2, True).argmax())
    length = end - first + (first > start and deviation[start] >= size / 2)
    if size < max(gross, 2 * bar) and length < (2 if end == len(values) else 4):
        return None
    # Ids that are renewed each day never go back, but they jump again and again.
    if later is not None and size < gross and len(_spells(rises >= 0.4 * size)) > _MOST_JUMPS:
        return None
    # What it has done before for about as long, or does again, is a habit: a weekend, an epoch.
    alike = deviation >= 0.4 * size
    again = (spell for spell in _spells(alike[end + 1 :]) if spell <= 2 * length)
    habit = max([0, *_spells(alike[:start]), *again])
    return Change(signal, start, first, end, deviation) if length > 2 * habit else None


class _Search:
    """Among the windows from `begin` on that have enough bags to tell by."""

    def __init__(self, traffic: Traffic, begin: int) -> None:
        self._edges = traffic.edges
        bags, divergence = traffic.sums["bags"], traffic.divergence
        usual = np.sort(bags[bags > 0])[np.count_nonzero(bags) // 2 :][:1].sum()
        judged = np.flatnonzero(bags >= max(usual / 3, _LEAST_BAGS))
        self._windows = windows = judged[judged >= begin]
        self._cells, self._steps = traffic.cells, traffic.sample.step
        if begin:
            kept = traffic.windows >= begin
            self._cells = Cells(traffic.sample.id[kept], traffic.windows[kept], len(bags))
            self._steps, divergence = self._steps[kept], self._cells.from_all_earlier()
        self._from_before: dict[int, np.ndarray] = {}
        self._values = {
            **dict(zip(GROUPINGS, divergence[:, windows], strict=True)),
            "length": ratio(traffic.sums["lookups"], bags)[windows],
            "empty": ratio(traffic.sums["empty_bags"], bags)[windows],
        }
        signals = {**self._values, "length": np.log(self._values["length"] + 0.1)}
        self._signals = {
            name: values
            for name, values in signals.items()
            if np.fmax.reduce(values, initial=-np.inf) - np.fmin.reduce(values, initial=np.inf)
            >= _BARS[name][0] / 2
        }

    def _later(self, grouping: str, start: int) -> np.ndarray:
        if start not in self._from_before:
            self._from_before[start] = self._cells.from_before(self._windows[start])
        return np.asarray(self._from_before[start][GROUPINGS.index(grouping), self._windows])

    def _changes_at(self, start: int) -> list[Change]:
        found = (
            _change(name, values, start, partial(self._later, name) if name in GROUPINGS else None)
            for name, values in self._signals.items()
        )
        # Ids that never come again, as in a log sorted by user, soon leave any range too.
        are_passing = (self._values["ids"][1:start] >= _BARS["ids"][1]).all()
        return [each for each in found if each and not (are_passing and each.signal == "ranges")]

    def _step(self, change: Change) -> int:
        windows, edges = self._windows, self._edges
        full = min(change.first + 1, change.end - 1)
        if change.signal in GROUPINGS:
            return int(self._steps[self._cells.onset(windows[change.start], windows[full])])
        values = self._values[change.signal]
        before, span = values[change.start - 1], slice(change.start, change.first + 1)
        shares = ((values[span] - before) / (values[full] - before)).clip(0, 1)
        # What is not yet most of a window before a changed one is as likely to be chance.
        at = change.start + int((shares >= min(0.25, shares.max())).argmax())
        low, high = edges[windows[at]], edges[windows[at] + 1]
        return round(high - shares[at - change.start] * (high - low))

    def is_calm_at_first(self) -> bool:
        return all(
            (np.fmax.reduce if name in GROUPINGS else np.ptp)(values[: _OPENING + 1])
            < _BARS[name][0] / 2
            for name, values in self._signals.items()
        )

    def first(self, among_last: int = WINDOWS) -> _Break | None:
        windows = self._windows
        least = max(_LEAST_RECENT, len(windows) - among_last)
        for start in range(least, len(windows) if self._signals else 0):
            if not (changes := self._changes_at(start)):
                continue
            changes += self._changes_at(start + 1) if start + 1 < len(windows) else []
            lead = min(changes, key=lambda change: change.signal not in GROUPINGS)
            full, end = min(lead.first + 1, lead.end - 1), max(change.end for change in changes)
            values = {
                signal: (each[start - 1], each[full])
                for signal in {change.signal for change in changes} - set(GROUPINGS)
                for each in [self._values[signal]]
            }
            if lead.signal in GROUPINGS:
                values["ids"] = (
                    0.0,
                    np.fmax(*(self._later(each, start)[full] for each in GROUPINGS)),
                )
            return _Break(
                step=self._step(lead),
                until=int(self._edges[windows[end]]) if end < len(windows) else None,
                values=values,
                window=int(windows[full]),
                before=int(windows[start - 1]),
            )
        return None

    def lasting(self) -> _Break | None:
        """Ids that have left their past for good: by degrees, or amid bursts of the feature's own.

        Each is set against what the same measure gives within that past.
        """
        windows, found = self._windows, []
        if len(windows) < _LONG_PAST + _LAST:
            return None
        own = np.fmax(*(self._values[each] for each in GROUPINGS))

        def away(start: int) -> np.ndarray:
            return np.asarray(np.fmax(*(self._later(each, start) for each in GROUPINGS)))

        for start in range(_LONG_PAST, len(windows) - _LAST):
            usual, now = own[start // 2 : start].max(), own[start : start + 2].max()
            if now >= max(1.5 * usual, usual + 0.15):
                drift = away(start // 2)[start - _LAST : start].max()
                if (least := away(start)[start + 1 :].min()) >= max(drift + 0.1, usual + 0.2):
                    found.append((least - drift, start, False))
        for start in range(_LONG_PAST, len(windows) - _LONG_PAST, _LAST) if not found else ():
            if not (least := away(start)[-_LAST:].min()) >= _BARS["ranges"][0]:
                break
            # Ids that drift all the time would have gone this far, at the pace of the past.
            drift = np.median(away(start // 2)[start - _LAST : start]) * 2 * len(windows) / start
            if least >= 2 * drift:
                found.append((0.0, start + int((away(start)[start:] >= 0.1).argmax()), True))
                break
        if not found:
            return None
        _, start, is_gradual = max(found)
        last = len(windows) - 1 if is_gradual else start + 1
        moved = np.fmax(*(self._later(each, start)[last] for each in GROUPINGS))
        first = windows[start]
        step = (
            self._edges[first]
            if is_gradual
            else self._steps[self._cells.onset(first, windows[last])]
        )
        return _Break(
            int(step), None, {"ids": (0.0, moved)}, windows[last], windows[start - 1], is_gradual
        )


def _was_steady(traffic: Traffic, step: int, change: float) -> bool:
    """Whether the ids before `step` moved far less than by `change`."""
    ids = traffic.sample.id[traffic.sample.step < step]
    halves = Cells(ids, 2 * np.arange(len(ids)) // max(len(ids), 1), 2).from_all_earlier()
    return bool(np.fmax(*halves[:, 1]) < change / (2 + 8 / _LEAST_RECENT))


def _early_shift(traffic: Traffic) -> _Break | None:
    """One in the first windows. Bags that fill and ids that settle are a warm-up."""
    found = _Search(traffic.backwards(), 0).first(among_last=_OPENING + 1)
    if found is None or found.until or (step := int(traffic.edges[-1]) - found.step) < _OPENING:
        return None
    values = {}
    for signal, (after, before) in found.values.items():
        if signal == "ids" and _was_steady(traffic, step, before):
            values[signal] = after, before
        elif {"length": after < before, "empty": after > before}.get(signal):
            values[signal] = before, after
    last = len(traffic.edges) - 2
    return _Break(step, None, values, last - found.before, last - found.window) if values else None


def _breaks(traffic: Traffic) -> Iterator[_Break]:
    search = _Search(traffic, 0)
    found = (None if search.is_calm_at_first() else _early_shift(traffic)) or search.first()
    for _ in range(_MOST_SHIFTS):
        if (found := found or search.lasting()) is None:
            return
        yield found
        over = int(np.searchsorted(traffic.edges, found.until or 0))
        found = (search := _Search(traffic, max(found.window, over) + 1)).first()


def _outages(traffic: Traffic) -> Iterator[_Break]:
    """Spells in which it is one id, or empty. They come again, and yet they are no habit."""
    (ids, counts), edges, sums = traffic.cells.top(), traffic.edges, traffic.sums
    judged = np.flatnonzero(sums["bags"] >= _LEAST_BAGS)
    shares = ratio(counts, traffic.cells.sizes), ratio(sums["empty_bags"], sums["bags"])
    for signal, share in zip(("ids", "empty"), shares if len(judged) else (), strict=False):
        share = np.nan_to_num(share[judged])
        ends = np.flatnonzero(np.diff(share >= _STUCK, prepend=False, append=False)).reshape(-1, 2)
        usual, spells = float(np.quantile(share, 0.25)), ends[np.diff(ends)[:, 0] >= 2]
        # One that begins so does that again in each epoch.
        if len(spells) < 2 or usual > _STUCK - _BARS[signal][1] or share[0] >= _STUCK:
            continue
        kinds = ids[judged[spells[:, 0]]] * (signal == "ids")
        again = spells[(kinds == kinds[:, None]).sum(axis=1) > 1].tolist()
        for start, end in again[:1] + again[1:][1 - _MOST_SHIFTS :]:
            early = (share[start - 1] - usual).clip(0) / (1 - usual) * edges[1]
            until = int(edges[judged[end]]) if end < len(judged) else None
            values = {signal: (usual, share[start] - usual * (signal == "ids"))}
            step, before = round(edges[judged[start]] - early), judged[max(start - 2, 0)]
            yield _Break(step, until, values, judged[start], before)


def _described(feature: str, cells: Cells, found: _Break) -> Shift:
    pairs: dict[str, Any] = {k: tuple(map(float, v)) for k, v in found.values.items()}
    if moved := pairs.pop("ids", None):
        ids, counts = cells.top()
        top, share = int(ids[found.window]), counts[found.window] / cells.sizes[found.window]
        earlier = cells.window <= found.before
        before = cells.count[earlier & (cells.id == top)].sum() / cells.count[earlier].sum()
        if share - before >= moved[1] / 2:
            pairs |= {"top_share": (float(before), float(share)), "top_id": top}
    return Shift(
        feature, found.step, found.until, moved and moved[1], is_gradual=found.is_gradual, **pairs
    )


def _is_gross(shift: Shift) -> bool:
    """A lesser one that was brief may have been the first of a habit."""
    lengths, empty = np.log(np.add(shift.length or (1, 1), 0.1)), shift.empty or (0, 0)
    sizes = {"ids": shift.moved or 0, "length": np.ptp(lengths), "empty": np.ptp(empty)}
    return any(size >= _BARS[signal][1] for signal, size in sizes.items())


def shifts(feature: str, traffic: Traffic, earlier: Sequence[Shift] = ()) -> list[Shift]:
    """With those found `earlier` that its windows have since grown too wide to show."""
    breaks, width = list(_breaks(traffic)), traffic.edges[1]
    breaks += [
        o for o in _outages(traffic) if all(abs(o.step - b.step) > 2 * width for b in breaks)
    ]
    found = [_described(feature, traffic.cells, each) for each in breaks]
    lost: list[Shift] = []
    for old in earlier:
        is_brief = (old.until or np.inf) - old.step < _LAST * width
        is_fine = old.step < _OPENING * width or (is_brief and _is_gross(old))
        if (
            is_fine
            and len(lost) < _MOST_SHIFTS
            and all(abs(old.step - s.step) > width for s in lost)
        ):
            lost.append(old)
    fresh = (new for new in found if all(abs(new.step - old.step) > 2 * width for old in lost))
    return sorted([*lost, *fresh], key=lambda shift: shift.step)
