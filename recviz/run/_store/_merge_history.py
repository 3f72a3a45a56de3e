"""Joins the ranks' timelines of one table, its health, and the ids that came to its rows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import polars as pl

from recviz.count._hashing import in_sample
from recviz.count._health import MEASURES
from recviz.count._timeline import SUMS, joined
from recviz.run._store._frames import Frames, Json, empty, records_of


def traffic(
    parts: Mapping[int, Json],
    windows: pl.DataFrame,
    ids: pl.DataFrame,
    rows: pl.DataFrame,
    has_replicas: bool,
) -> tuple[Json, Frames]:
    """Every rank has batches, whatever it holds. The merged `rows` say when ids were new."""
    names = sorted({name for facts in parts.values() for name in facts["features"]})
    is_raw = any(facts["raw_features"] for facts in parts.values())
    facts = {"features": names, "raw_features": is_raw}
    if len(parts) == 1:
        return facts, {"windows": windows, "ids": ids}
    numbers = np.zeros((max(parts) + 1, len(names)), np.int16)
    for rank, own in parts.items():
        numbers[rank, : len(own["features"])] = list(map(names.index, own["features"]))
    windows, ids = (
        frame.with_columns(feature=numbers[frame["rank"].to_numpy(), frame["feature"].to_numpy()])
        for frame in (windows, ids)
    )
    keys = ["feature", "step", "scored"]
    windows = windows.group_by(keys).agg(pl.col(SUMS).sum()).sort(keys)
    sample = joined((), [records_of(windows, "windows")], [records_of(ids, "ids")], is_raw).sample
    if not is_raw:
        rows = rows.filter(pl.col("count_from").is_null())
        at = np.searchsorted(known := rows["row"].to_numpy(), sample["id"])
        first = np.append(rows["first_step"].to_numpy(), -1)[at]
        # A replica knows only when it first had a row itself.
        otherwise = -1 if has_replicas else sample["first_step"]
        sample["first_step"] = np.where(np.append(known, -1)[at] == sample["id"], first, otherwise)
    columns = {name: sample[name].copy() for name in sample.dtype.names or ()}
    return facts, {"windows": windows, "ids": pl.DataFrame(columns)}


def _mean(name: str) -> pl.Expr:
    """By the rows that each line stands for."""
    known = pl.col(name).fill_nan(None)
    return ((known * pl.col("rows")).sum() / (known.is_not_null() * pl.col("rows")).sum()).alias(
        name
    )


def health(
    points: pl.DataFrame, spectrum: pl.DataFrame, shards: Mapping[int, tuple[int, int]], split: bool
) -> Frames:
    """Estimates: means over the shards. Each rank has a first row and a block in `shards`.

    Norms add up over column shards. Their spectra say nothing of the whole rows', and are dropped.
    """
    keys, largest = ["step", "group"], pl.col("norm_max").max()
    first_row, block = (
        pl.col("rank").replace_strict({r: own[at] for r, own in shards.items()}, default=0)
        for at in (0, 1)
    )
    means = [_mean(name) for name in MEASURES if name != "norm_max"]
    last = points.filter(pl.col("step") == pl.col("step").max().over("rank"))
    # A rank that is ahead of the others has a step that they lack, and most of the table with it.
    ranks = pl.col("rank").n_unique()
    points = points.filter(pl.col("step") <= (last["step"].min() or 0))
    points = points.filter(2 * ranks.over("step") >= ranks).with_columns(first_row=first_row)
    points = points.group_by(*keys, "first_row", block.alias("block"), maintain_order=True).agg(
        pl.col("rows", "read").max(), largest, *means
    )
    if split:
        shards_of_rows = pl.len().over(*keys, "first_row")
        points = points.filter(shards_of_rows == shards_of_rows.max())
        points = points.group_by(*keys, "first_row", maintain_order=True).agg(
            pl.col("rows", "read").max(),
            pl.col("norm_p50", "norm_max").pow(2).sum().sqrt(),
            *map(_mean, ("update_ratio", "mean_cosine")),
            **dict.fromkeys(("effective_rank", "dims_95"), pl.lit(np.nan)),
        )
    points = points.group_by(keys).agg(pl.col("rows", "read").sum(), largest, *means).sort(keys)
    spectrum = spectrum.join(last.select("rank", "group", "rows"), on=["rank", "group"])
    keys = ["group", "component"]
    return {
        "health": points.with_columns(pl.col("dims_95").round(), exact=False),
        "spectrum": empty("spectrum")
        if split
        else spectrum.group_by(keys).agg(_mean("share")).sort(keys),
    }


def pairs(frame: pl.DataFrame, halvings: int) -> pl.DataFrame:
    frame = frame.filter(pl.Series(in_sample(frame["row"].to_numpy(), halvings)))
    return frame.group_by("raw_id", "row", maintain_order=True).agg(pl.col("lookups").sum())
