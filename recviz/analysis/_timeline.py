"""Each feature's figures in each window of steps."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import polars as pl

from recviz._threads import cached_property
from recviz.count._records import FeatureSample, FeatureWindows, timeline_shift
from recviz.count._shifts import shifts
from recviz.count._summary import Shift, Summary, TableSummary
from recviz.count._traffic import Cells, StepWindows, ratio, traffic_of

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


def _new_share(
    table: TableSummary, sample: FeatureSample, windows: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    def tally(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(windows, chosen, len(edges) - 1)

    first, ids = sample.first_step, sample.id
    new, every = first >= edges[windows], np.bincount(windows, minlength=len(edges) - 1)
    unknown = (first < 0) & (table.has_raw_ids | (ids >= 0) & (ids < table.rows))
    if not unknown.any():
        return ratio(tally(new), every)
    # The rows that are known for being in the uniform sample stand for those that are not known.
    heavy = table.row_stats.row[table.row_stats.lookups >= table.popularity.heavy]
    light = (first >= 0) & ~np.isin(ids, heavy)
    lacking, known = tally(unknown), tally(light)
    guessed = lacking * tally(new & light) / known.clip(min=1)
    enough = (known >= _LEAST_KNOWN) | (lacking <= 0.02 * every)
    return ratio(tally(new) + guessed, every * enough)


class FeatureTimeline:
    """The arrays have an entry for each window. Window i is from `edges[i]` to `edges[i + 1]`."""

    def __init__(
        self, table: TableSummary, name: str, batches: FeatureWindows, sample: FeatureSample
    ) -> None:
        self._table, self.name, self._sample = table, name, sample
        windows = StepWindows(table.steps, timeline_shift(table.steps))
        self.edges, self.sums, self._at = windows.edges, windows.sums(batches), windows.of(sample)
        self._cells = Cells(sample.id, self._at, windows.count)
        self.traffic, self._merged = traffic_of(table.steps, batches, sample, self._cells)
        self.eval_lookups = windows.sums(batches[batches.scored])["lookups"]
        self.is_sampled = len(sample) < self.sums["lookups"].sum()

    def shifts(self) -> list[Shift]:
        earlier = [each for each in self._table.earlier_shifts if each.feature == self.name]
        return shifts(self.name, self.traffic, earlier)

    def since(self, steps: Iterable[int]) -> np.ndarray:
        """From each of these steps on, the divergence from before it, which a shift reports."""
        traffic = self.traffic
        divergence = np.full(len(traffic.edges) - 1, np.nan)
        for step in sorted(steps):
            start = max(int(np.searchsorted(traffic.edges, step, side="right")) - 1, 1)
            divergence[start:] = np.fmax(*traffic.cells.from_before(start))[start:]
        return divergence.repeat(self._merged)[: len(self.edges) - 1]

    @cached_property
    def measures(self) -> dict[str, np.ndarray]:
        """NaN is not known. A search for shifts needs none of these."""
        sums, divergence = self.sums, np.fmax(*self.traffic.divergence)
        return {
            "new_row_share": _new_share(self._table, self._sample, self._at, self.edges),
            "top_row_share": ratio(self._cells.top()[1], self._cells.sizes),
            "empty_share": ratio(sums["empty_bags"], sums["bags"]),
            "mean_length": ratio(sums["lookups"], sums["bags"]),
            "mean_stride": ratio(sums["bags"], sums["batches"]),
            "divergence": divergence.repeat(self._merged)[: len(self.edges) - 1],
        }


def timelines(table: TableSummary) -> list[FeatureTimeline]:
    """Those of the table's features that have had a batch."""
    found, windows, traffic = [], table.feature_windows, table.feature_sample
    for number, name in enumerate(table.feature_names if table.steps else ()):
        batches = windows[windows.feature == number]
        sample = traffic[slice(*np.searchsorted(traffic.feature, [number, number + 1]))]
        found += [FeatureTimeline(table, name, batches, sample)] if len(batches) else []
    return found


def timeline_frame(summary: Summary) -> pl.DataFrame:
    frames = [pl.DataFrame(schema=_COLUMNS)]
    present = not any(rank.is_absent for rank in summary.ranks)
    for table in summary.tables:
        for timeline in timelines(table):
            columns = {
                **{"feature": timeline.name, "table": table.name},
                **{"first_step": timeline.edges[:-1], "last_step": timeline.edges[1:] - 1},
                **{"lookups": timeline.sums["lookups"], **timeline.measures},
                "eval_lookups": timeline.eval_lookups,
                "exact": present and table.is_exact and not timeline.is_sampled,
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
