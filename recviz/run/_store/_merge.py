"""Makes one table from the ranks' parts of it.

Row shards follow one another. Column shards all see the same lookups, so one of them counts, and
their squared drifts add up. Replicas each see their own batches, so their counts add up, and they
share one drift. In 2D sharding, each row or column shard has replicas.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from copy import copy
from typing import NamedTuple

import numpy as np
import polars as pl

from recviz.count._hashing import in_sample, in_trace
from recviz.count._summary import FOLLOWED, HEAVY, TYPICAL, DriftPoint, drift_point, least
from recviz.run._store import _merge_facts, _merge_history
from recviz.run._store._frames import Frames, Json, drift_frame, empty, halvings

_VECTORS, _MOVED = 100, 50
_SUMMED = ("lookups", "eval_lookups", "scored_lookups", "out_of_range", "padding")


def _drifts(frame: pl.DataFrame) -> np.ndarray:
    return frame["drift"].drop_nulls().to_numpy()


class Timing(NamedTuple):
    """How a job's `ranks` stand to each other."""

    ranks: int
    # Whether none that did not finish is behind another.
    in_step: bool
    # Whether all have had the same steps, and whether nearly the same.
    level: bool
    close: bool


class TableMerge:
    def __init__(self, parts: Mapping[int, Json], timing: Timing) -> None:
        """`parts` has each present rank's facts."""
        self._every = parts
        self._any = first = next(iter(parts.values()))
        self._frames: Frames = {}
        self._parts = held = {rank: facts for rank, facts in parts.items() if facts["shards"]}
        self._replicated: bool = first["replicated"]
        self._first_row = {rank: facts["shards"][0]["first_row"] for rank, facts in held.items()}
        self._width = {
            rank: sum(s["columns"] for s in facts["shards"]) for rank, facts in held.items()
        }
        # Ranks with the same block of the table are replicas. Each row range counts in one block.
        blocks = {
            rank: (self._first_row[rank], facts["shards"][0]["first_column"])
            for rank, facts in held.items()
        }
        numbers = {block: number for number, block in enumerate(sorted(set(blocks.values())))}
        leads = dict(reversed(numbers))
        self._block = {rank: numbers[block] for rank, block in blocks.items()}
        # The facts of the ranks whose lookups add up.
        self.counted = {
            rank: held[rank] for rank, (row, column) in blocks.items() if leads[row] == column
        }
        self._replicas = max(Counter(blocks.values()).values(), default=1)
        sizes = {self._first_row[rank]: facts["shards"][0]["rows"] for rank, facts in held.items()}
        covered = sum(sizes.values()) == first["rows"]
        present = len(parts) == timing.ranks if self._replicated else covered
        self.has_replicas = self._replicas > 1
        self._split = any(width < first["dim"] for width in self._width.values())
        self._shared = self._split or self.has_replicas
        self._level = timing.level
        self._settled = present and (timing.in_step or len(held) == 1)
        whole = all(facts["whole"] for facts in held.values())
        self._whole = whole and self._settled
        self._apart = whole and present and timing.close and not self._settled
        self._row_sample = min((facts["row_sample"] for facts in held.values()), default=1.0)
        self._drift_sample = min((facts["drift_sample"] for facts in held.values()), default=1.0)

    def _of(self, name: str) -> list[int]:
        return [facts[name] for facts in self.counted.values()]

    def _frame(self, group: str, counted_only: bool = False) -> pl.DataFrame:
        frame = self._frames.get(group)
        if frame is None:
            return empty(group).with_columns(rank=pl.lit(0, pl.Int32))
        if counted_only and len(self.counted) < len(self._parts):
            return frame.filter(pl.col("rank").is_in(list(self.counted)))
        return frame

    def _by_rank(self, values: Mapping[int, int]) -> pl.Expr:
        return pl.col("rank").replace_strict(dict(values), default=0, return_dtype=pl.Int64)

    def _in_sample(self, frame: pl.DataFrame, level: int) -> np.ndarray:
        rows, starts = frame["row"].to_numpy(), np.unique([0, *self._first_row.values()])
        if level:
            rows = rows - starts[np.searchsorted(starts, rows, side="right") - 1]
        return in_sample(rows, level)

    def _sampled(self, frame: pl.DataFrame, level: int) -> pl.DataFrame:
        return frame.filter(pl.Series(self._in_sample(frame, level))) if level else frame

    def _combined(
        self, frame: pl.DataFrame, keys: list[str], summed: list[str], **others: pl.Expr
    ) -> pl.DataFrame:
        """One line for each value of `keys`. `everywhere` says that every replica had it."""
        if self.has_replicas and frame.height:
            frame = self._over_replicas(frame, keys, summed, others)
        else:
            frame = frame.with_columns(everywhere=True)
        if not self._split or not frame.height:
            return frame
        counts = pl.col("rank").is_in(list(self.counted))
        frame = frame.with_columns(
            *(pl.col(name) * counts for name in summed),
            drift=pl.col("drift") ** 2,
            counts=counts,
            width=self._by_rank(self._width) * pl.col("drift").is_not_null(),
        )
        if "norm" in others:
            frame = frame.with_columns(columns=self._by_rank(self._width))
            columns = pl.col("columns").filter(pl.col("norm").is_not_null()).sum()
            others["norm"] = pl.when(columns == self._any["dim"]).then(
                pl.col("norm").pow(2).sum().sqrt()
            )
        merged = frame.group_by(keys).agg(
            pl.col(*summed, "drift", "width").sum(),
            pl.col("counts").any(),
            pl.col("everywhere").all(),
            **others,
        )
        drift = pl.when(pl.col("width") == self._any["dim"]).then(pl.col("drift").sqrt())
        return merged.filter("counts").with_columns(drift=drift)

    def _over_replicas(
        self, frame: pl.DataFrame, keys: list[str], summed: list[str], others: dict[str, pl.Expr]
    ) -> pl.DataFrame:
        if self._split:
            frame, keys = frame.with_columns(block=self._by_rank(self._block)), [*keys, "block"]
        drift = pl.col("drift")
        if "first_step" in frame.columns:
            # A replica that starts a row's drift at its first lookup misses earlier updates, so
            # the longest distance is the one measured from the earliest start.
            start = pl.when(drift.is_not_null()).then(pl.coalesce("drift_from", "first_step", -1))
            first = start == start.min().over(keys)
            frame = frame.with_columns(pl.when(first).then(pl.col("drift", "drift_from")))
        return frame.group_by(keys).agg(
            pl.col(summed).sum(),
            pl.col("rank").first(),
            drift.nan_max(),
            everywhere=pl.len() == self._replicas,
            **others,
        )

    def _rows(self, steps: int, with_most_moved: bool) -> pl.DataFrame:
        # A rank of a DTensor also lists rows that it stores and never looked up.
        looked_up = pl.col("count") + pl.col("eval_count") > 0
        rows = self._frame("rows").with_columns(pl.when(looked_up).then("first_step"))
        level = halvings(self._row_sample)
        spans = {
            "first_step": pl.col("first_step").min(),
            **{name: pl.col(name).max() for name in ("last_step", "count_from", "drift_from")},
            **{name: pl.col(name).max() for name in ("trained", "raw_id")},
            "norm": pl.col("norm").nan_max(),
        }
        rows = self._combined(rows, ["row"], ["count", "eval_count"], **spans).filter(looked_up)
        rows = rows if rows["row"].is_sorted() else rows.sort("row")
        if not level:
            return rows
        kept = self._in_sample(rows, level)
        # A replica with no line for a row outside its sample may have looked it up all the same.
        unsure = pl.lit(pl.Series(~kept)) & ~pl.col("everywhere")
        last = pl.lit(steps - 1, pl.Int32)
        rows = rows.with_columns(count_from=pl.when(unsure).then(last).otherwise("count_from"))
        kept[least(-(rows["count"] + rows["eval_count"]).to_numpy(), HEAVY)] = True
        if with_most_moved:
            drift = rows["drift"].fill_nan(np.inf).fill_null(-1).to_numpy()
            kept[least(-drift, _MOVED)] = True
        followed = self._frame("probes").filter(kind=FOLLOWED)["row"].to_numpy()
        return rows.filter(pl.Series(kept | np.isin(rows["row"].to_numpy(), followed)))

    def _common_checkpoints(self, probes: pl.DataFrame) -> list[int]:
        """The checkpoints of every rank that had looked anything up by then."""
        begun = (
            self._frame("rows")
            .filter(pl.col("first_step") >= 0)
            .group_by("rank")
            .agg(pl.col("first_step").min())
            .rows()
        )
        marked = probes.group_by("step").agg(pl.col("rank").unique()).rows()
        return [
            step
            for step, ranks in marked
            if {rank for rank, first in begun if first <= step} <= set(ranks)
        ]

    def _probes(self) -> pl.DataFrame:
        probes = self._frame("probes")
        if len(self._parts) > 1 and probes.height:
            probes = probes.filter(pl.col("step").is_in(self._common_checkpoints(probes)))
            probes = probes.with_columns(pl.col("level").max().over("step", "kind"))
            levels = probes.partition_by("level", as_dict=True)
            probes = pl.concat(
                [probes.clear(), *(self._sampled(own, level) for (level,), own in levels.items())]
            )
        last = {"last_step": pl.col("last_step").max(), "level": pl.col("level").max()}
        probes = self._combined(probes, ["step", "kind", "row"], ["lookups"], **last)
        # A replica's sample lacks only rows that it never looked up. Other kinds need every part.
        complete = (pl.col("kind") == TYPICAL) | pl.col("everywhere")
        return probes.filter(complete).sort("step", "kind", "row")

    def _drift(self, rows: pl.DataFrame, probes: pl.DataFrame, steps: int) -> pl.DataFrame:
        if len(self._parts) == 1 and not self._shared:
            return self._frame("drift").with_columns(pl.col("exact") & self._settled)
        points: list[DriftPoint | None] = []
        earlier = probes.filter(pl.col("step") < steps - 1, pl.col("lookups") > 0)
        drift, level, kind = (earlier[name].to_numpy() for name in ("drift", "level", "kind"))
        known, when = earlier["drift"].is_not_null().to_numpy(), earlier["step"].to_numpy()
        for step in np.unique(when).tolist():
            at = np.arange(*np.searchsorted(when, [step, step + 1]))
            sample = at[kind[at] == TYPICAL]
            exact = self._settled and not level[sample].any() and bool(known[sample].all())
            points.append(
                drift_point(step, drift[sample[known[sample]]], drift[at[known[at]]], exact)
            )
        exact = self._settled and self._row_sample == 1 and not rows["drift"].null_count()
        typical = self._sampled(rows, halvings(min(self._row_sample, self._drift_sample)))
        exact = exact and typical.height == rows.height
        points.append(drift_point(steps - 1, _drifts(typical), _drifts(rows), exact))
        return drift_frame([point for point in points if point is not None])

    def _trail(self, weight: int) -> pl.DataFrame:
        trail = self._frame("trail", counted_only=True)
        every = {rank: weight // self._parts[rank]["trail_weight"] for rank in self.counted}
        if set(every.values()) <= {1}:
            return trail
        return trail.filter(pl.int_range(pl.len()) % self._by_rank(every) == 0)

    def _trace(self, level: int) -> pl.DataFrame:
        trace = self._frame("trace", counted_only=True)
        if level:
            trace = trace.filter(pl.Series(in_trace(trace["row"].to_numpy(), level)))
        return trace.sort("step", maintain_order=True)

    def _vectors(self, rows: pl.DataFrame) -> pl.DataFrame:
        vectors = self._frame("vectors")
        if self._shared:
            vectors = vectors.unique(["row", "column"], keep="first", maintain_order=True)
        whole = vectors["row"].value_counts().filter(count=self._any["dim"])["row"].to_numpy()
        known = rows.filter(pl.Series(np.isin(rows["row"].to_numpy(), whole)))
        hottest = known[least(-(known["count"] + known["eval_count"]).to_numpy(), _VECTORS)]
        return vectors.filter(pl.col("row").is_in(hottest["row"].to_list())).sort("row", "column")

    def _vector_gap(self) -> float:
        """How far apart the replicas' values of their hottest rows are, if read at one step."""
        if not self.has_replicas or not self._level:
            return 0.0
        values = self._frame("vectors").filter(pl.col("now").is_finite())
        gaps = values.group_by("row", "column").agg(gap=pl.col("now").max() - pl.col("now").min())
        return float(gaps["gap"].to_numpy().max(initial=0))

    def _health(self) -> Frames:
        health, spectrum = self._frame("health"), self._frame("spectrum")
        if len(self._parts) == 1 and not self._shared:
            return {
                "health": health.with_columns(pl.col("exact") & self._settled),
                "spectrum": spectrum,
            }
        if self._split and sum(self._width.values()) < self._any["dim"] * len(self.counted):
            return {"health": empty("health"), "spectrum": empty("spectrum")}
        shards = {rank: (self._first_row[rank], block) for rank, block in self._block.items()}
        return _merge_history.health(health, spectrum, shards, self._split)

    def totals(self) -> Json:
        """The facts that need no frames."""
        return {
            **next(iter(self._parts.values()), self._any),
            **{name: sum(self._of(name)) for name in _SUMMED},
            "shards": [shard for facts in self._parts.values() for shard in facts["shards"]],
            "whole": self._whole,
            "ranks_apart": self._apart,
            "row_sample": self._row_sample,
            "drift_sample": self._drift_sample,
        }

    def result(
        self, frames: Frames, steps: int, with_most_moved: bool = False
    ) -> tuple[Json, Frames]:
        """From all ranks' `frames`. Rows outside the sample stay if heavy, or as is asked."""
        merge = copy(self)  # Threads may merge at the same time, and the frames are not kept.
        merge._frames = frames
        return merge._result(steps, with_most_moved)

    def _result(self, steps: int, with_most_moved: bool) -> tuple[Json, Frames]:
        rows, probes = self._rows(steps, with_most_moved), self._probes()
        held = list(self._parts.values())
        largest = {
            name: max(self._of(name), default=self._any[name])
            for name in ("trail_weight", "trace_level", "trace_first_step")
        }
        shares = [f["effective_rank_share"] for f in held if f["effective_rank_share"] is not None]
        overflows = self._any["overflow_lookups"] is not None
        non_finite = max(
            int((~rows["drift"].is_finite()).sum()), *(f["non_finite_rows"] for f in held), 0
        )
        traffic, traffic_frames = _merge_history.traffic(
            self._every, self._frame("windows"), self._frame("ids"), rows, self.has_replicas
        )
        pair_level = max(self._of("pair_level"), default=0)
        facts = {
            **self.totals(),
            **traffic,
            "pair_level": pair_level,
            "heat_is_sampled": any(facts.get("heat_is_sampled") for facts in held),
            **largest,
            **_merge_facts.merged(
                held or [self._any], list(self.counted.values()), self._vector_gap()
            ),
            "overflow_lookups": sum(self._of("overflow_lookups")) if overflows else None,
            "non_finite_rows": non_finite,
            "effective_rank_share": max(shares, default=None),
            "keeps_heavy": all(facts["keeps_heavy"] for facts in held),
        }
        frames = {
            "rows": rows,
            "drift": self._drift(rows, probes, steps),
            "heat": self._frame("heat", counted_only=True),
            "trail": self._trail(largest["trail_weight"]),
            "trace": self._trace(largest["trace_level"]),
            # Distances within one rank's share of the lookups are not those within the table.
            "reuse": self._frame("reuse", True) if len(self.counted) == 1 else empty("reuse"),
            "probes": probes,
            "vectors": self._vectors(rows),
            "labels": self._frame("labels").unique("row", keep="first").sort("row"),
            **traffic_frames,
            **self._health(),
            "pairs": _merge_history.pairs(self._frame("pairs", counted_only=True), pair_level),
        }
        return facts, frames
