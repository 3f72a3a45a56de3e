"""The Run: everything recorded up to one moment."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, Any

import polars as pl

from recviz._errors import RecvizWarning
from recviz._names import kinds_named
from recviz._storage import place
from recviz.analysis import (
    _collisions,
    _frames,
    _planner,
    _prune,
    _sizing,
    _timeline,
    _views,
)
from recviz.analysis._findings import findings
from recviz.analysis._text import as_text
from recviz.count._summary import Summary, TableSummary
from recviz.store import _folder
from recviz.store._reader import Reader, Stored

if TYPE_CHECKING:
    from recviz.analysis._compare import Comparison
    from recviz.view._plots import Plots

_TABLES = {
    "table": pl.String,
    **dict.fromkeys(("rows", "dim", "lookups", "touched", "out_of_range"), pl.Int64),
    "exact": pl.Boolean,
    **dict.fromkeys(("eval_lookups", "padding"), pl.Int64),
    **dict.fromkeys(("skew", "row_sample"), pl.Float64),
    "read_directly": pl.Boolean,
}
_FIELDS = {
    **dict.fromkeys(("table", "field"), pl.String),
    **dict.fromkeys(("first_row", "rows", "lookups", "touched"), pl.Int64),
    "untrained_share": pl.Float64,
    "exact": pl.Boolean,
}
_FINDINGS = {
    **dict.fromkeys(("kind", "table", "severity", "message"), pl.String),
    **{"value": pl.Float64, "feature": pl.String, "step": pl.Int64, "row": pl.Int64},
    "field": pl.String,
}
_SHARDS = {
    "table": pl.String,
    **dict.fromkeys(("shard", "rank", "first_row", "rows", "first_column", "columns"), pl.Int64),
    **dict.fromkeys(("lookups", "touched"), pl.Int64),
}
_DRIFT = {
    "table": pl.String,
    "step": pl.Int64,
    **dict.fromkeys(("p50", "p90", "p99", "max"), pl.Float64),
    "exact": pl.Boolean,
}


class Run:
    """What a tracker recorded, frozen: polars frames and plotly figures.

    Get one from `Tracker.snapshot()` or `recviz.load`. It holds nothing of the model.

    Lookups, strides, lengths and the heatmap by row are exact, unless a fault lost some. Wherever a
    figure is an estimate, its frame's `exact` is false and its figure says so:

    - Counts, `touched` and `skew` are exact within `memory`. Past it they come from the heavy and
      watched rows and a uniform sample.
    - A row's drift is null if its starting value did not fit in `memory`.
    - The last line of `drift()` is exact if every row has a drift. Earlier lines are exact up to
      4,096 touched rows, or as few as 512 with many wide tables or little `memory`. Past that,
      quantiles come from a sample, and `max` from that and the heavy rows.
    - `duplication` is exact for a module's first million ids, and then comes from one batch in 17.
      Bags are compared by hash, and about one in a million full buffers has a collision, which
      undercounts by one bag.
    - The heatmap by popularity is exact up to 32,768 lookups of a table, or 4 for each touched row
      up to 131,072, and fewer with many tables.

    While training runs, a dashboard takes skew from a histogram of the rows' counts, which is
    within 1.6% above 2,048 lookups.
    """

    __slots__ = ("_stored", "_summary")

    def __init__(self, stored: Stored) -> None:
        self._stored, self._summary = stored, stored.summary()

    def _warn_if_older(self, steps: int) -> None:
        if steps != self.steps:
            warnings.warn(
                f"These rows are as the job wrote them after {steps:,} steps, and the Run's other "
                f"figures are after {self.steps:,}. A job writes all its rows only now and then, "
                "and when it ends.",
                RecvizWarning,
                stacklevel=4,
            )

    def _with_rows(self, name: str) -> TableSummary:
        table = self._stored.with_rows(self._summary.index(name))
        self._warn_if_older(table.steps)
        return table

    def _whole(self) -> Summary:
        summary = self._stored.whole()
        self._warn_if_older(summary.steps)
        return summary

    @property
    def steps(self) -> int:
        """How many steps were recorded. They are numbered from 0."""
        return self._summary.steps

    @property
    def notes(self) -> tuple[str, ...]:
        """What was left out, sampled or lost to a fault. Empty when nothing was."""
        return tuple(note.text for note in self._summary.notes)

    @property
    def plot(self) -> Plots:
        """Plotly figures: `heatmap`, `strides`, `timeline`, `drift`, `health` and others."""
        from recviz.view._plots import Plots

        return Plots(self._stored)

    def tables(self) -> pl.DataFrame:
        """A line per table.

        `lookups` and `touched` cover training and evaluation, and leave out `padding` and
        `out_of_range` ids. `skew` is the share of lookups that the hottest 1% of touched rows
        take. `exact` is false if a fault lost lookups, or if counts are kept for only the
        heavy rows and a share of the others (`row_sample`), which makes `touched` and `skew`
        estimates. It is also false if the table is `read_directly`: the model uses its weight
        without a lookup, as a tied output layer does, and those reads are not counted.

        Columns: `table, rows, dim, lookups, touched, out_of_range, exact, eval_lookups, padding,
        skew, row_sample, read_directly`.
        """
        records = [
            (
                *(t.name, t.rows, t.dim, t.lookups, t.touched, t.out_of_range),
                *(t.is_exact and not t.traits.read_directly, t.eval_lookups, t.padding),
                *(_views.skew(t), 0.5**t.sample_level, t.traits.read_directly),
            )
            for t in self._summary.tables
        ]
        return pl.DataFrame(records, schema=_TABLES, orient="row")

    def rows(self, table: str) -> pl.DataFrame:
        """A line per row looked up, by row.

        `count` is lookups in training mode and `eval_count` in eval mode. `drift` is the L2
        distance from the row's value when tracking began, and null where it was not measured.
        `norm` is that of the row now.

        Past `memory`, the lines are those of the heavy and watched rows and of a uniform sample.
        A row that turned heavy late is counted from partway through the step `count_from`, and
        its drift is from its value before the step `drift_from`. For other rows these are null.

        Where ids are remapped to rows, `raw_id` is the id that has the row, and the label is its.

        Columns: `row, count, eval_count, first_step, last_step, drift, label, count_from,
        drift_from, raw_id, norm`. The steps cover training and evaluation.
        """
        summary = self._with_rows(table)
        return _frames.row_frame(summary, summary.row_stats)

    def fields(self) -> pl.DataFrame:
        """A line per field of each table that serves several by offsets.

        `untrained_share` is that of its lookups outside training which hit rows that no lookup
        has trained; null if it had none, or if the table is read directly.

        Columns: `table, field, first_row, rows, lookups, touched, untrained_share, exact`.
        """
        records = [
            (
                t.name,
                f.name,
                f.first_row,
                f.rows,
                f.lookups,
                f.touched,
                _views.cold(t, f),
                t.is_exact,
            )
            for t in self._summary.tables
            for f in t.fields
        ]
        return pl.DataFrame(records, schema=_FIELDS, orient="row")

    def features(self, by_call: bool = False) -> pl.DataFrame:
        """A line per feature and table that it feeds.

        `duplication` is bags ÷ distinct bags within a batch, from a sample of the batches unless
        `duplication_exact`. `mean_batch_size` exceeds `mean_stride` in variable batches.

        With `by_call`, a module that is called several times in a step has a line for each call.

        Those lines are named like `item (call 1)`. Calls are told apart by the number of axes of
        their ids, and then by their turn, up to the eighth.

        Columns: `feature, table, lookups, mean_length, empty_share, mean_stride, duplication,
        duplication_exact, mean_batch_size`.
        """
        features = self._summary.features
        return _frames.feature_frame(_frames.by_call(features) if by_call else features)

    def strides(self, *, deduplicated: bool = False) -> pl.DataFrame:
        """How many `batches` had each `stride`, per feature and rank.

        With `deduplicated`, the strides that `recviz.sparse.dedup` would have given, over the
        batches that `duplication` was measured on.

        Modules that saw the same strides and lengths for a feature count once, here and in
        `lengths`, since one batch usually goes to all of them.
        """
        return _frames.stride_frame(self._summary.features, deduplicated)

    def lengths(self) -> pl.DataFrame:
        """How many `bags` held each number of ids, per feature."""
        return _frames.length_frame(self._summary.features)

    def drift(self) -> pl.DataFrame:
        """Quantiles of drift after chosen steps, over the rows looked up by then.

        A line comes from a uniform sample of those rows unless `exact`.

        Columns: `table, step, p50, p90, p99, max, exact`. There is a line for each checkpoint and
        for the snapshot. NaN ranks highest.
        """
        records = [(t.name, *point) for t in self._summary.tables for point in t.drift]
        return pl.DataFrame(records, schema=_DRIFT, orient="row")

    def timeline(self) -> pl.DataFrame:
        """A line per feature, table and window of steps. Windows merge in pairs to stay within 64.

        `new_row_share` is the share of lookups on rows that the table had not had before the
        window, and `top_row_share` that of its most frequent row. `divergence` is the share that
        surely went to other rows than in the earlier windows, from 0 to 1; it leaves out
        `eval_lookups` if any lookup trained. These three come from a sample unless `exact`.

        Each line also has the window's `first_step`, `last_step` and `lookups`; `empty_share`,
        `mean_length` and `mean_stride` as in `features`; and in a profile with `time`, that of its
        first line.

        Divergence is a low estimate. Two samples of many ids have few in common even when nothing
        has changed, so it compares groups of ids and takes off what chance would give. Ids are
        grouped by how often they came before, and into 16 ranges. Ids that only trade places with
        equally common ones go unseen.

        The sample has up to 131,072 lookups of a feature, fewer with many features or little
        `memory`. It overstates a `top_row_share` that only a few sampled lookups would make.
        `new_row_share` is null where too few rows' first steps are known: in a running job of very
        many rows, or before a sharded managed-collision module.
        """
        return _timeline.timeline_frame(self._summary)

    def health(self, by_group: bool = False) -> pl.DataFrame:
        """A line per table and checkpoint, about the `rows` that had been looked up by then.

        `update_ratio` is their movement per step since the checkpoint before, over their norms.
        `effective_rank` is exp(entropy) of their singular values, `dims_95` the fewest principal
        components with 95% of their variance, and `mean_cosine` the mean over pairs of rows. They
        come from the hottest rows and a uniform sample of the others unless `exact`.

        With `by_group`, there are further lines whose `group` is "hot" (the hottest quarter, up
        to 256 rows) and "rare" (the rest, which are often little more than their random start).

        `norm_p50` and `norm_max` are the median and the largest L2 norm. The sample has up to 4,096
        rows. Steps that undo each other count for less in `update_ratio` as checkpoints get further
        apart, and a last line just after a checkpoint is measured from the one before that.

        A row that is not finite makes `norm_max` infinite and the line not `exact`, and is left out
        of the rest. `effective_rank` and `dims_95` are null for a sample of fewer than twice as
        many rows as columns, for samples of tables wider than 512, and for column shards. On
        several ranks the figures are means over the shards; a table that tensor parallelism splits
        by columns has none.
        """
        return _frames.health_frame({t.name: t.health for t in self._summary.tables}, by_group)

    def sizing(self) -> pl.DataFrame:
        """A line per table, with the fewest rows that serve 90% and 99% of its lookups.

        `expected_touched` is a low estimate of the rows that the same traffic would touch in the
        end, and `recent_share` that of the touched rows which were new in the run's last quarter.

        Those fewest are `rows_90` and `rows_99`. The estimate is Chao's, from the rows seen once
        and twice, or if that is larger, from how new rows dwindled in the run's second half.
        """
        return _sizing.sizing_frame(self._whole())

    def collisions(
        self,
        table: str,
        rows: int | Iterable[int] | None = None,
        *,
        hash: Callable[[Any], int] | None = None,
    ) -> pl.DataFrame:
        """A line for each size in `rows`, were the table's ids hashed into so many.

        `shared_ids` is how many of its `ids` have another in their row. `displaced_share` is the
        share of lookups made by ids that are not their row's most frequent one.

        An id's row is `hash(id) % rows`. By default an integer is its own hash, and text has its
        8-byte BLAKE2b digest. Without `rows`, the line is that of a table that remaps its ids.

        The digest is read little-endian. Pass your pipeline's own function as `hash` to get its
        very collisions. Past `memory`, a size gets what ids placed at random would give, and is not
        `exact`. Without `rows`:

        - **A subclass whose `forward` hashes ids**: Counted, for up to 131,072 ids and then on a
          sample of the rows. The `collisions` finding warns from 10% displaced.
        - `MCHManagedCollisionModule`: The overflow slot's share of lookups. How many ids went there
          is not known.
        - **Ids hashed before the module gets them**: recviz sees only rows. Profile the log
          instead.
        """
        return _collisions.collision_frame(self._with_rows(table), rows, hash)

    def colliding_pairs(
        self,
        table: str,
        rows: int | None = None,
        *,
        hash: Callable[[Any], int] | None = None,
        most: int = 20,
    ) -> pl.DataFrame:
        """The worst of the `collisions` at one size: a row's most frequent `id`, and an `id_other`.

        They come by falling `lookups_other`. Unless `exact`, only the ids whose counts were kept
        are searched.
        """
        return _collisions.pair_frame(self._with_rows(table), rows, hash, most)

    def prune_plan(
        self,
        keep: _prune.Keep | Mapping[str, _prune.Keep],
        by: str | Mapping[str, Any] | Any = "count",
        *,
        despite_direct_reads: bool = False,
    ) -> _prune.PrunePlan:
        """Choose the rows to keep, for `recviz.deploy`. Refuses counts that are not exact.

        Under a budget, tables compete by lookups per byte for "count", and otherwise by the figure
        itself, so "drift" favours wide rows. Every table keeps at least one row. With "recency", a
        trained row's last step can be one of evaluation, and it warns of that.

        It raises `ValueError` for a table whose counts are not `exact`, for a Run that lacks some
        ranks of its job, and for "drift" that is unmeasured or not finite. A table that stays whole
        is not checked, nor is one with your own scores; if its counts are sampled, `share_served`
        is an estimate.

        Args:
            keep: A float is a share of each table's rows and an int a number of them, so 1.0 is
                all and 1 is one. Text such as "10MB" is a budget for all tables together. A dict
                gives any of these by table, and keeps the tables that it leaves out whole.
            by: "count" (lookups), "recency" (the last step with one) or "drift". Ties go to the row
                with more lookups, then to the lower row. Rows never looked up come last. Where a
                table has lookups in training, those in evaluation are left out. Or your own
                scores, the highest kept first: `{table: an array with a number for each row}`.
            despite_direct_reads: Prune a table that is `read_directly` by its lookups all the
                same. Otherwise it is kept whole, or refused where `keep` would have it pruned.
        """
        return _prune.plan(self._whole(), keep, by, despite_direct_reads)

    def shards(self) -> pl.DataFrame:
        """A line per table, shard and rank, with the `lookups` and `touched` rows there.

        Column shards of the same rows each get all their lookups. A data-parallel table is the one
        shard 0 on every rank, where it gets that rank's lookups.

        Columns: `table, shard, rank, first_row, rows, first_column, columns, lookups, touched`.
        """
        records = []
        for table in self._summary.tables:
            corners = sorted({(s.first_row, s.first_column) for s in table.shards})
            number = {corner: index for index, corner in enumerate(corners)}
            records += sorted(
                (table.name, number[s.first_row, s.first_column], *astuple(s)) for s in table.shards
            )
        return pl.DataFrame(records, schema=_SHARDS, orient="row")

    def ranks(self) -> pl.DataFrame:
        """A line per rank of the job: its `steps`, its `status` and the `lookups` of its shards.

        - `running`: It is writing.
        - `finished`: It detached or exited.
        - `failed`: An exception ended it, Ctrl-C included; it exited with a status other than 0; or
          SIGTERM or SIGHUP killed it.
        - `stale`: It has not written for two and a half minutes, or its process on this machine is
          gone or stopped.
        - `missing`: It has written nothing.
        - `saved`: It was running when the run was saved.
        """
        loads = self._summary.loads()
        records = [(r.rank, r.steps, r.status, loads[r.rank]) for r in self._summary.ranks]
        schema = {"rank": pl.Int64, "steps": pl.Int64, "status": pl.String, "lookups": pl.Int64}
        return pl.DataFrame(records, schema=schema, orient="row")

    def findings(
        self, mute: str | Iterable[str] | None = None, *, baseline: Baseline | None = None
    ) -> pl.DataFrame:
        """What looks wrong, gravest first, with a line for each table, field or feature.

        `severity` is "error", "warning" or "info"; a healthy run has only the last. `value` is the
        message's leading figure. `feature`, `step`, `row` and `field` are null where they do not
        apply. `mute` names kinds to leave out, in place of those that were given to `track`.

        `baseline` is a good run to judge this one by: a Run, or the path of one. By default it is
        the one that was given to `track`, which is not saved with a run.

        Columns: `kind, table, severity, message, value, feature, step, row, field`. The manual's
        reference lists each kind, with its threshold.
        """
        summary = self._summary
        if baseline is not None:
            summary = replace(summary, baseline=read_baseline(baseline))
        found = findings(summary, muted=None if mute is None else kinds_named(mute))
        records = [[getattr(finding, name) for name in _FINDINGS] for finding in found]
        return pl.DataFrame(records, schema=_FINDINGS, orient="row")

    def cache_curve(self, table: str) -> pl.DataFrame:
        """The `hit_rate` of an LRU cache of `cache_rows` rows, over each step's distinct rows.

        It starts empty, so first lookups miss. There is a line for every size, up to 131,072 of
        them. Unless `exact`, the rates are estimated from a sample. They cover the steps from
        `first_step`, which is 0 except in a long run of a table spread over several ranks.

        The cache sees rows in the order of their first lookup, in training and evaluation. Order
        matters: a run in time order and a shuffled one give different curves.

        The tracker keeps that sequence of rows, up to 16 entries for each touched row, and the
        curve comes from one pass over it. While it fits, the curve is `exact`. After that, the
        tracker follows a hash-chosen share of the rows, and then summarises the oldest steps by a
        sample of their reuse distances. On the grocery data the tests hold it within 2 points of a
        simulated cache. A small `memory` or many tables leave fewer rows in the sample, and the
        error is larger.

        For a table on several ranks, the curve is that of one cache for all their lookups.
        """
        return _sizing.curve_frame(self._summary.named(table))

    def planner_constraints(self, offload_stats: bool = False) -> dict[str, Any]:
        """`ParameterConstraints` for TorchRec's planner, by table, with measured pooling factors.

        With `offload_stats`, each also has `EmbeddingOffloadStats` made from its cache curve.

        TorchRec's planner assumes one id per example unless it is told otherwise. Each
        `ParameterConstraints` here has the measured `pooling_factors`: ids per example, which in a
        variable batch is fewer than ids per bag. Set any other field on them before planning.

        The offload stats are in `cache_params.stats`, for tables that use FBGEMM's GPU cache. First
        lookups count as misses at every size below the whole table, so a short run overstates the
        miss rate.

        The planner knows a table by its last name alone, so two tables with the same one are
        refused.
        """
        return _planner.constraints(self._summary, offload_stats)

    def history(self, table: str, row: int | str | None = None) -> pl.DataFrame:
        """`lookups` so far and `drift` after each checkpoint, for one row or label, or for all.

        Kept for the rows given to `track` as `watch`, and at each checkpoint for the 20 hottest.

        Other rows have the last step only.
        """
        return _frames.history(self._with_rows(table), row)

    def movers(self, table: str) -> pl.DataFrame:
        """Rows by how far they moved for their `count`, since hot rows always move most.

        To the columns of `rows` it adds `usual_drift`, the median of rows with about that count,
        and `ratio`, drift over that, largest first. It lists trained rows that moved a finite way.

        Rows are grouped by count, half an octave wide and at least 9 to a group. The groups'
        medians are interpolated on log scales, and the trend goes on above the hottest.
        """
        summary = self._with_rows(table)
        moved, usual = _views.movers(summary)
        frame = _frames.row_frame(summary, moved)
        # The columns that `rows` gained later come last, so that the others keep their places.
        first, later = frame.columns[:7], frame.columns[7:]
        return frame.select(
            *first, pl.Series("usual_drift", usual), pl.Series("ratio", moved.drift / usual), *later
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run as a folder of JSON and Parquet, at a path or a URL, for `recviz.load`.

        It replaces an earlier saved run there in one step, and refuses to replace anything else.
        """
        folder = place(path)
        _folder.check_free(folder)
        folder.mkdir(parents=True, exist_ok=True)
        _folder.write(folder, _folder.for_good(self._stored.to_save()))

    def compare(
        self,
        other: Run,
        *,
        hot: int = 100,
        tables: Mapping[str, str] | None = None,
        same_ids: bool = False,
    ) -> Comparison:
        """This run beside another: `tables()` and `features()` as frames, and one `plot()`.

        Rows are compared by number, so both runs must number them in the same way. Profiles are
        compared by id. For verdicts, give `findings` a baseline instead. `table_other` shows how
        tables were paired, and features pair by name within those.

        Args:
            other: Such as last week's run, or one recorded in serving.
            hot: How many of each table's hottest rows to compare. Ties go to the lower row.
            tables: This run's tables to the other's. The rest pair by name, or else by a dotted
                suffix that names one table in each run.
            same_ids: Compare rows by number even where tables differ in size, as when one grew.
        """
        from recviz.analysis._compare import Comparison

        if not isinstance(other, Run):
            raise TypeError(
                f"compare() takes a Run, not {type(other).__name__}. "
                "Get one from tracker.snapshot() or recviz.load(path)."
            )
        if not isinstance(hot, int) or hot < 1:
            raise ValueError(f"hot is {hot!r}. Give a whole number of rows, 1 or more.")
        return Comparison(self._whole(), other._whole(), hot, tables or {}, same_ids)

    def to_html(self, path: str | os.PathLike[str], *, title: str | None = None) -> None:
        """Write the interactive dashboard as one file under 8 MB, which needs no network.

        It replaces the file in one step. Tables that do not fit, the least busy, have no charts.
        It is headed by the run's date and `title`: by default the name of the folder that the run
        was loaded from, or else the file's.

        It makes no request, follows the reader's light or dark preference, and is about 2 MB for a
        few tables.

        It holds table and feature names, notes, and the ids and labels of fewer than 900 rows per
        table. It holds no weights, only the hottest rows' positions on the two-dimensional map.
        """
        from recviz.view._page import write

        write(self._summary, place(path), title or self._stored.name)

    def __repr__(self) -> str:
        return as_text("Run", self._summary)

    def _ipython_display_(self) -> None:
        from recviz.view._dashboard import show_run

        show_run(self._stored, self.__repr__)

    def _display_(self) -> object:
        """What marimo shows."""
        from recviz.view._dashboard import show_run

        return show_run(self._stored, self.__repr__, display=False).widget


Baseline = Run | str | os.PathLike[str]


def read_baseline(given: Baseline) -> Summary:
    if not isinstance(given, (Run, str, os.PathLike)):
        raise TypeError(
            f"`baseline` is a {type(given).__name__}. Give a Run, or the path of a run or log."
        )
    summary = (given if isinstance(given, Run) else load(given))._summary
    if not any(table.lookups for table in summary.tables):
        raise ValueError("The baseline has no lookups. Give a run that was good.")
    return replace(summary, baseline=None)


def load(path: str | os.PathLike[str]) -> Run:
    """Open a saved run, or a `log_dir` with its ranks merged, at a path or a URL. Needs no torch.

    Of a job that was restarted, this is the latest attempt, and `run.notes` names the others.
    A large log is opened by its ranks' summaries, and its rows are read when they are asked for.

    A log whose rows are current and under about 48 MB, less half a megabyte a rank, is merged
    whole. Any other is opened by its summaries, as is every running job in the dashboard:

    - **Lookups, features, and heatmaps by row**: Exact. With more than 8 replicas, a heatmap is
      estimated and says so.
    - **Touched rows, skew and the 50 hottest**: Exact, with skew as in a live tracker until the job
      ends. For a large table with replicas, from a sample, and `exact` is false.
    - **Drift, health, cache curves and the timeline's shares**: From samples, and marked so.
    - **`rows`, `history`, `movers`, and drill-down**: From that table's rows, which are read when
      first asked for. If they are from another step than the summaries, it warns.
    - `compare`, `prune_plan`: From all the rows, with the same warning.
    - `save`: The Run's own steps: from all the rows if the ranks wrote them then, as at their end.
      Otherwise from the summaries, where a large table is a sample and not `exact`.
    """
    return Run(Reader(place(path)).look().loaded())
