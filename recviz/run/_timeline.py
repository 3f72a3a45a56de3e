"""Each feature's figures in each window of steps."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from recviz.count._summary import Summary, TableSummary
from recviz.count._timeline import SUMS, Traffic, window_shift
from recviz.run._divergence import Cells

MEASURES = (
    *("new_row_share", "top_row_share", "empty_share"),
    *("mean_length", "mean_stride", "divergence"),
)
_COLUMNS = {
    **dict.fromkeys(("feature", "table"), pl.String),
    **dict.fromkeys(("first_step", "last_step", "lookups"), pl.Int64),
    **dict.fromkeys(MEASURES, pl.Float64),
    "eval_lookups": pl.Int64,
    "exact": pl.Boolean,
}
# If only some rows have a known first step, a window needs this many lookups of those.
_LEAST_KNOWN = 20
# Windows with fewer sampled lookups or bags are judged several at a time, while enough are left.
_ENOUGH_LOOKUPS, _ENOUGH_BAGS, _LEAST_WINDOWS = 80, 48, 8


@dataclass(frozen=True)
class Course:
    """A feature's lookups that are judged: those that can train, or with none of those, all."""

    edges: np.ndarray
    sums: dict[str, np.ndarray]
    sample: np.ndarray
    # The window of each of the sample's lookups.
    windows: np.ndarray
    cells: Cells
    # By each of the cells' groupings.
    divergence: np.ndarray

    def backwards(self) -> Course:
        """As if the run had gone from its last step to its first."""
        steps, count, sample = self.edges[-1], len(self.edges) - 1, self.sample[::-1].copy()
        sample["step"], windows = steps - 1 - sample["step"], count - 1 - self.windows[::-1]
        sums, cells = (
            {k: v[::-1] for k, v in self.sums.items()},
            Cells(sample["id"], windows, count),
        )
        edges = steps - self.edges[::-1]
        return Course(edges, sums, sample, windows, cells, cells.from_all_earlier())


@dataclass(frozen=True)
class FeatureTimeline:
    """The arrays have an entry for each window. Window i is from `edges[i]` to `edges[i + 1]`."""

    name: str
    edges: np.ndarray
    sums: dict[str, np.ndarray]
    eval_lookups: np.ndarray
    # NaN is not known.
    measures: dict[str, np.ndarray]
    is_sampled: bool
    course: Course


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.asarray(np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > 0))


def _new_share(
    table: TableSummary, sample: np.ndarray, windows: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    def tally(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(windows, chosen, len(edges) - 1)

    first, ids = sample["first_step"], sample["id"]
    new, every = first >= edges[windows], np.bincount(windows, minlength=len(edges) - 1)
    unknown = (first < 0) & (table.traffic.is_raw | (ids >= 0) & (ids < table.rows))
    if not unknown.any():
        return ratio(tally(new), every)
    # The rows that are known for being in the uniform sample stand for those that are not known.
    heavy = table.lines.row[table.lines.lookups >= table.popularity.heavy]
    light = (first >= 0) & ~np.isin(ids, heavy)
    lacking, known = tally(unknown), tally(light)
    guessed = lacking * tally(new & light) / known.clip(min=1)
    enough = (known >= _LEAST_KNOWN) | (lacking <= 0.02 * every)
    return ratio(tally(new) + guessed, every * enough)


class _Windows:
    def __init__(self, steps: int, shift: int) -> None:
        self._shift, self.edges = shift, np.append(np.arange(0, steps, 1 << shift), steps)
        self.count = len(self.edges) - 1

    def of(self, lines: np.ndarray) -> np.ndarray:
        return np.asarray((lines["step"] >> self._shift).clip(max=self.count - 1).astype(np.int64))

    def sums(self, lines: np.ndarray) -> dict[str, np.ndarray]:
        at = self.of(lines)
        return {key: np.bincount(at, lines[key], self.count).astype(np.int64) for key in SUMS}


def _course(steps: int, lines: np.ndarray, sample: np.ndarray, cells: Cells) -> tuple[Course, int]:
    """With how many of the timeline's windows make one of its own. `cells` may save work."""
    is_whole = lines["scored"].all() or not lines["scored"].any()
    if not is_whole:
        lines, sample = lines[~lines["scored"]], sample.compress(~sample["scored"])
    used, merges = len(np.unique(lines["step"])), 0
    thin = min(len(sample) / _ENOUGH_LOOKUPS or np.inf, lines["bags"].sum() / _ENOUGH_BAGS)
    while thin < used >> merges and used >> merges >= 2 * _LEAST_WINDOWS:
        merges += 1
    windows = _Windows(steps, window_shift(steps) + merges)
    at = windows.of(sample)
    cells = cells if is_whole and not merges else Cells(sample["id"], at, windows.count)
    course = Course(windows.edges, windows.sums(lines), sample, at, cells, cells.from_all_earlier())
    return course, 1 << merges


def _timeline(
    table: TableSummary, name: str, lines: np.ndarray, sample: np.ndarray
) -> FeatureTimeline:
    windows = _Windows(table.steps, window_shift(table.steps))
    sums, at = windows.sums(lines), windows.of(sample)
    cells = Cells(sample["id"], at, windows.count)
    course, merged = _course(table.steps, lines, sample, cells)
    measures = {
        "new_row_share": _new_share(table, sample, at, windows.edges),
        "top_row_share": ratio(cells.top()[1], cells.sizes),
        "empty_share": ratio(sums["empty_bags"], sums["bags"]),
        "mean_length": ratio(sums["lookups"], sums["bags"]),
        "mean_stride": ratio(sums["bags"], sums["batches"]),
        "divergence": np.fmax(*course.divergence).repeat(merged)[: windows.count],
    }
    scored, is_sampled = windows.sums(lines[lines["scored"]]), len(sample) < sums["lookups"].sum()
    return FeatureTimeline(
        name, windows.edges, sums, scored["lookups"], measures, is_sampled, course
    )


# Findings and charts both want the timelines of a live summary. Only a few tables' are kept.
_latest: WeakKeyDictionary[Traffic, list[FeatureTimeline]] = WeakKeyDictionary()
_MOST_KEPT = 32


def timelines(table: TableSummary) -> list[FeatureTimeline]:
    """Those of the table's features that have had a batch."""
    traffic = table.traffic
    if (found := _latest.get(traffic)) is None:
        found = []
        for number, name in enumerate(traffic.features if table.steps else ()):
            lines, sample = (
                own[slice(*np.searchsorted(own["feature"], [number, number + 1]))]
                for own in (traffic.windows, traffic.sample)
            )
            found += [_timeline(table, name, lines, sample)] if len(lines) else []
        if len(_latest) >= _MOST_KEPT:
            _latest.clear()
        _latest[traffic] = found
    return found


def timeline_frame(summary: Summary) -> pl.DataFrame:
    frames = [pl.DataFrame(schema=_COLUMNS)]
    present = not any(rank.is_absent for rank in summary.ranks)
    for table in summary.tables:
        for own in timelines(table):
            columns = {
                **{"feature": own.name, "table": table.name},
                **{"first_step": own.edges[:-1], "last_step": own.edges[1:] - 1},
                **{"lookups": own.sums["lookups"], **own.measures},
                "eval_lookups": own.eval_lookups,
                "exact": present and table.is_exact and not own.is_sampled,
            }
            frames.append(pl.DataFrame(columns).cast(pl.Schema(_COLUMNS)).fill_nan(None))
    frame = pl.concat(frames)
    if (calendar := summary.calendar) is None:
        return frame
    times = pl.Series("time", calendar.at(frame["first_step"].to_numpy()))
    as_dates = (
        (times * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us")) if calendar.are_dates else None
    )
    return frame.with_columns(times if as_dates is None else as_dates)
