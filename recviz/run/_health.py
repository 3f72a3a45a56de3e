"""The frame of tables' health."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from recviz.count._health import ALL, MEASURES, POINT, Health

GROUP_NAMES = ("all", "hot", "rare")


def health_frame(
    tables: Mapping[str, Health], by_group: bool, groups: Sequence[str] = GROUP_NAMES
) -> pl.DataFrame:
    parts = [own.points if by_group else own.of(ALL) for own in tables.values()]
    points = np.concatenate([np.zeros(0, POINT), *parts])
    names = np.array(list(tables), object).repeat(list(map(len, parts)))
    frame = pl.DataFrame(
        {
            "table": pl.Series(names.tolist(), dtype=pl.String),
            **{name: points[name].copy() for name in ("step", *MEASURES, "exact", "rows")},
            "group": pl.Series([groups[at] for at in points["group"].tolist()], dtype=pl.String),
        }
    )
    frame = frame.fill_nan(None).cast({"step": pl.Int64, "dims_95": pl.Int64})
    return frame if by_group else frame.drop("group")
