"""What the dashboard is told about a table or a feature: small dicts of bounded size."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from math import isfinite
from typing import Any

import numpy as np
import polars as pl

from recviz._names import clipped
from recviz.plots import _bins
from recviz.plots._charts import band_data
from recviz.run import _views
from recviz.run._record import Shard, TableRecord

Json = dict[str, Any]

_NAME_LENGTH = 160


@dataclass(frozen=True)
class Detail:
    """The most of each thing to send for one table."""

    bands: int
    columns: int
    listed_rows: int
    sampled_rows: int
    label_length: int
    bars: int
    # With more ranks than this, figures per rank are left out.
    ranks: int
    # Points of a row's history. With none, `_insights` are left out too.
    marks: int = 0


def name_text(name: str) -> str:
    """A name of bounded length. Its end is kept, as that is where dotted names differ."""
    return clipped(name[::-1], _NAME_LENGTH)[::-1]


def number(value: float | None) -> float | str | None:
    """Four digits of `value`. JSON has no NaN or infinity, so those go as text."""
    if value is None:
        return None
    return float(f"{value:.4g}") if isfinite(value) else str(float(value))


def lists_all(table: TableRecord) -> bool:
    """False for a live frame's bounded choice of the kept rows."""
    return len(table.lines.row) >= int(table.tally_rows.sum())


def table_line(table: TableRecord, short_name: str) -> Json:
    last = table.drift[-1] if table.drift else None
    return {
        "name": name_text(short_name),
        "fullName": name_text(table.name),
        "rows": table.rows,
        "dim": table.dim,
        "touched": _views.touched(table),
        "lookups": table.lookups,
        "outOfRange": table.out_of_range,
        "skew": number(_views.skew(table)),
        "drift": last and number(last.p50),
        "driftMax": last and number(last.max),
        "driftExact": last is None or last.exact,
        "exact": _views.is_exact(table),
        "whole": table.whole,
        "listsAll": lists_all(table),
    }


def _grid(grid: _views.Grid, detail: Detail) -> Json:
    grid = _bins.coarsen(grid, detail.bands, detail.columns)
    return {
        "lookups": grid.lookups.ravel(),
        "rowEdges": grid.row_edges.tolist(),
        "stepEdges": grid.step_edges.tolist(),
        "colours": _bins.colour_range(_bins.log_rate(grid)),
        "exact": grid.exact,
    }


def rows(frame: pl.DataFrame, label_length: int) -> Json:
    return {
        "row": frame["row"].to_list(),
        "lookups": (frame["count"] + frame["eval_count"]).to_list(),
        "drift": [number(drift) for drift in frame["drift"]],
        "first": frame["first_step"].to_list(),
        "last": frame["last_step"].to_list(),
        "label": [label and clipped(label, label_length) for label in frame["label"]],
    }


def _load(table: TableRecord, most: int) -> Json | None:
    """The table on each rank that holds some. Lookups add up as in `Run.ranks`."""
    lookups: Counter[int] = Counter()
    blocks: dict[int, dict[int, Shard]] = {}
    for shard in table.shards:
        lookups[shard.rank] += shard.lookups
        # Column shards of the same rows touch the same rows.
        blocks.setdefault(shard.rank, {})[shard.first_row] = shard
    if len(blocks) > most:
        return None
    return {
        "rank": list(blocks),
        "lookups": list(lookups.values()),
        "rows": [sum(shard.rows for shard in own.values()) for own in blocks.values()],
        "touched": [sum(shard.touched for shard in own.values()) for own in blocks.values()],
    }


def table_detail(table: TableRecord, steps: int, detail: Detail) -> Json:
    count = len(table.drift)
    chosen = np.linspace(count - 1, 0, min(count, detail.columns)).round().astype(int)
    points = [table.drift[index] for index in chosen[::-1]]
    return {
        "row": _grid(_views.grid_by_row(table, steps), detail),
        "popularity": _grid(_views.grid_by_popularity(table, steps), detail),
        "hottest": rows(_views.hottest(table, detail.listed_rows), detail.label_length),
        "moved": rows(_views.most_moved(table, detail.listed_rows), detail.label_length),
        "sample": rows(_views.typical(table, detail.sampled_rows), detail.label_length // 2),
        "bands": [{**trace, "y": list(map(number, trace["y"]))} for trace in band_data(points)],
        "load": _load(table, detail.ranks),
    }


def feature_line(line: Json, short_name: str, table_index: int) -> Json:
    """From a line of `Run.features`."""
    return {
        "name": name_text(short_name),
        "table": table_index,
        "batch": number(line["mean_batch_size"]),
        "stride": number(line["mean_stride"]),
        "duplication": number(line["duplication"]),
        "exact": line["duplication_exact"],
        "length": number(line["mean_length"]),
        "empty": number(line["empty_share"]),
    }


def rank_strides(strides: pl.DataFrame) -> dict[str, Json]:
    """From `Run.strides`: each feature's least, mean and greatest stride on each rank."""
    stride, batches = pl.col("stride"), pl.col("batches")
    mean = ((stride * batches).sum() / batches.sum()).round(1)
    spread = strides.group_by("feature", "rank").agg(
        least=stride.min(), mean=mean, most=stride.max()
    )
    lines = spread.sort("rank").group_by("feature").all().to_dicts()
    return {line.pop("feature"): line for line in lines}


def feature_detail(
    strides: np.ndarray | None, distinct: np.ndarray | None, lengths: np.ndarray | None, bars: int
) -> Json:
    """From the feature's entries in `_bins.by_feature`."""

    def binned(pairs: np.ndarray | None, end: int) -> Json:
        histogram = _bins.histogram(pairs, bars, end)
        return {key: np.asarray(value).tolist() for key, value in vars(histogram).items()}

    return {
        "strides": binned(strides, _bins.reach(strides)),
        "distinct": binned(distinct, _bins.reach(strides)),
        "lengths": binned(lengths, _bins.reach(lengths)),
    }
