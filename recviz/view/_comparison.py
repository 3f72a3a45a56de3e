"""The figure of a comparison."""

from __future__ import annotations

from math import isfinite
from typing import Any

import plotly.graph_objects as go
import polars as pl
from plotly.subplots import make_subplots

from recviz._names import short_names
from recviz.view._charts import BLUE, GREEN, GREY, ORANGE, RED, plain
from recviz.view._plots import titled

_MOST_LINES = 30
_REMARK = {"showarrow": False, "xanchor": "left", "font_size": 11}
# Rows of panels: (column of the frame, axis title, whether it is a share, its flag of exactness).
_PANELS = (
    (
        ("hot_overlap", "Overlap of the {hot:,} hottest", True, "exact"),
        ("coverage", "Rows touched", True, "exact"),
        ("drift_p50", "Median drift", False, "drift_exact"),
        ("traffic_change", "Traffic that moved", True, "exact"),
    ),
    (
        ("length_distance", "Distance in bag lengths", True, "exact"),
        ("empty_share", "Empty bags", True, "exact"),
        ("mean_length", "Mean bag length", False, "exact"),
        ("mean_stride", "Mean stride", False, "exact"),
    ),
)


def _points(frame: pl.DataFrame, column: str, flag: str, share: bool) -> dict[str, Any]:
    return {
        "x": [x if x is not None and isfinite(x) else None for x in frame[column]],
        "y": list(range(frame.height)),
        "customdata": ["" if exact else "≈" for exact in frame[flag]],
        "hovertemplate": f"%{{customdata}}%{{x:{'.1%' if share else '.3~g'}}}<extra></extra>",
        "cliponaxis": False,
    }


def _panel(
    frame: pl.DataFrame, column: str, flag: str, share: bool, names: tuple[str, str]
) -> list[Any]:
    """A bar for a figure of both runs; otherwise a dot for each, joined by a line."""
    if f"{column}_diff" not in frame.columns:
        text = "%{customdata}%{x:.0%}"
        style = {"orientation": "h", "width": 0.55, "marker_color": GREEN, "showlegend": False}
        bars = _points(frame, column, flag, share)
        texts = [text if x else None for x in bars["x"]]
        return [go.Bar(**bars, **style, name=column, texttemplate=texts, constraintext="none")]
    sides = [_points(frame, column + end, flag, share) for end in ("", "_other")]
    link = go.Scatter(
        x=[x for pair in zip(*(side["x"] for side in sides), strict=True) for x in (*pair, None)],
        y=[y for y in range(frame.height) for _ in range(3)],
        mode="lines",
        line_color=GREY,
        showlegend=False,
        hoverinfo="skip",
    )
    symbols = ["circle" if exact else "circle-open" for exact in frame[flag]]
    dots = [
        go.Scatter(
            **side,
            name=plain(name),
            legendgroup=colour,
            showlegend=column == "coverage",
            mode="markers",
            # Unequal sizes keep both in sight where the runs agree.
            marker={"color": colour, "size": size, "symbol": symbols},
        )
        for side, name, colour, size in zip(sides, names, (BLUE, ORANGE), (14, 8), strict=True)
    ]
    return [link, *dots]


def _why_not(line: dict[str, Any], column: str, names: tuple[str, str]) -> str:
    """What to write where a figure would be, so that it does not seem to be missing."""
    ends = dict(zip(("", "_other"), names, strict=True))
    if line["found_in"] != "both":
        return ""
    if column == "drift_p50":
        for end, name in ends.items():
            if not isfinite(line[f"drift_p99{end}"] or 0):
                return f"NaN or infinite in {name}"
    if line[column] is not None or f"{column}_other" in line:
        return "0%" if line[column] == 0 and f"{column}_other" not in line else ""
    if unread := [name for end, name in ends.items() if not line[f"lookups{end}"]]:
        return "never read" if unread[1:] else f"not read in {unread[0]}"
    return "" if line.get("rows_match", True) else "rows do not match"


def figure(
    tables: pl.DataFrame, features: pl.DataFrame, hot: int, names: tuple[str, str]
) -> go.Figure:
    short = short_names(set(tables["table"]))
    features_first = features.sort("change", descending=True, maintain_order=True)
    frames = [frame.head(_MOST_LINES) for frame in (tables, features_first)]
    heights = [30 * frame.height + 30 for frame in frames]
    gap = 80
    result = make_subplots(
        2, 4, shared_yaxes=True, row_heights=heights, vertical_spacing=gap / (sum(heights) + gap)
    )
    only = {"both": "", "this": f" ({names[0]} only)", "other": f" ({names[1]} only)"}
    remarks: list[dict[str, Any]] = []
    shared = set(features.filter(pl.col("feature").is_duplicated())["feature"])
    for row, (frame, panels) in enumerate(zip(frames, _PANELS, strict=True), start=1):
        for place, (column, title, share, flag) in enumerate(panels, start=1):
            result.add_traces(_panel(frame, column, flag, share, names), row, place)
            scale = {"range": [0, 1], "tickformat": ".0%"} if share else {"rangemode": "tozero"}
            result.update_xaxes(row=row, col=place, title_text=title.format(hot=hot), **scale)
            for y, line in enumerate(frame.to_dicts()):
                if text := _why_not(line, column, names):
                    axis = "" if (number := 4 * row + place - 4) == 1 else number
                    where = {"x": 0, "xref": f"x{axis} domain", "y": y, "yref": f"y{axis}"}
                    remarks.append(
                        _REMARK
                        | where
                        | {"text": plain(text), "font_color": None if text == "0%" else RED}
                    )
        ticks = []
        for line in frame.to_dicts():
            name = line.get("feature", line["table"])
            feeds = f" → {short.get(line['table'], line['table'])}" if row == 2 else ""
            tick = short.get(name, name) + (feeds if name in shared else "")
            ticks.append(plain(tick + only[line["found_in"]]) + "  ")
        ends = [frame.height - 0.3, -0.7]
        places = list(range(frame.height))
        result.update_yaxes(row=row, tickvals=places, ticktext=ticks, range=ends, zeroline=False)
        result.update_yaxes(row=row, col=1, title_text=("Table", "Feature")[row - 1])
    result.update_layout(height=sum(heights) + gap + 180, annotations=remarks)
    exact = tables["exact"].all() and tables["drift_exact"].all() and features["exact"].all()
    cut = max(tables.height, features.height) > _MOST_LINES
    return titled(
        result,
        f"Comparison of {names[0]} with {names[1]}",
        f"The {_MOST_LINES} that differ most beyond chance are shown." if cut else "",
        "" if exact else "Hollow dots and ≈ mark estimates.",
    )
