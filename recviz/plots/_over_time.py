"""The charts of a feature's timeline and of a table's health, and what fills them in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from recviz.count._health import ALL, HOT, RARE, Health
from recviz.count._summary import Calendar
from recviz.plots._charts import BLUE, CHARTS, GREEN, LEGEND, ORANGE, RED, Chart
from recviz.run._timeline import FeatureTimeline

_GREY, _TICKS = "#8a949f", 3
# Each chart's title, the format of its values, and its traces' columns with their names.
TIMELINE = {
    "divergence": ("Divergence from the earlier windows", ".1%", {"divergence": "divergence"}),
    "shares": (
        "Share of lookups",
        ".1%",
        {"new_row_share": "on new rows", "top_row_share": "on the top row"},
    ),
    "rate": ("Lookups a step", ",.4~r", {"rate": "lookups a step"}),
    "meanLength": ("Mean bag length", ",.3~r", {"mean_length": "ids in a bag"}),
    "emptyShare": ("Empty bags", ".1%", {"empty_share": "empty bags"}),
    "meanStride": ("Mean stride", ",.4~r", {"mean_stride": "bags in a batch"}),
}
HEALTH = {
    "norm_p50": "Median and largest norm",
    "update_ratio": "Update a step ÷ norm",
    "mean_cosine": "Mean cosine between rows",
    "effective_rank": "Effective rank",
    "dims_95": "Dimensions with 95% of the variance",
    "spectrum": "Spectrum now",
}
_GROUPS = {
    HOT: ("hot", ORANGE, "solid"),
    RARE: ("rare", BLUE, "solid"),
    ALL: ("all", _GREY, "dash"),
}


def _line(name: str, colour: str, digits: str, **line: Any) -> dict[str, Any]:
    """`meta` goes before a value: "≈" for an estimate."""
    return {
        **{"type": "scatter", "mode": "lines", "name": name, "legendgroup": name},
        "line": {"color": colour, "width": 2, **line},
        "marker": {"size": 7},
        "hovertemplate": f"%{{meta[0]}}%{{y:{digits}}}",
    }


def _layout(x_title: str, **y_axis: Any) -> dict[str, Any]:
    axes = {"xaxis": {"title": {"text": x_title}}, "yaxis": y_axis}
    return {**axes, "hovermode": "x unified", "legend": LEGEND}


def _timeline_chart(digits: str, names: Sequence[str]) -> Chart:
    traces = [_line(*own, digits, shape="hv") for own in zip(names, (BLUE, GREEN), strict=False)]
    scale = (
        {"range": [-0.02, 1.02], "tickformat": ".0%"} if "%" in digits else {"rangemode": "tozero"}
    )
    return {"data": traces, "layout": _layout("Step", **scale)}


def _health_chart(name: str) -> Chart:
    digits = {"spectrum": ".2%", "mean_cosine": ".3f"}.get(name, ".3~g")
    traces = [_line(group, colour, digits, dash=dash) for group, colour, dash in _GROUPS.values()]
    if name == "spectrum":
        axis = {"type": "log", "tickformat": "~%", "title": {"text": "Share of the variance"}}
        return {"data": traces, "layout": _layout("Principal component", **axis)}
    if name == "norm_p50":
        traces[-1] = _line("largest", RED, digits, dash="dot")
    scale = {"range": [-0.1, 1.02]} if name == "mean_cosine" else {"rangemode": "tozero"}
    return {"data": traces, "layout": _layout("Step", exponentformat="e", **scale)}


EVERY_CHART: dict[str, Chart] = {
    **CHARTS,
    **{name: _timeline_chart(own[1], [*own[2].values()]) for name, own in TIMELINE.items()},
    **{name: _health_chart(name) for name in HEALTH},
}


def _values(values: np.ndarray) -> list[float | None]:
    return [float(f"{y:.4g}") if y - y == 0 else None for y in values.tolist()]


def _decades(traces: Sequence[dict[str, Any]]) -> float:
    values = [y for trace in traces for y in trace["y"] if y and y > 0]
    return float(np.log10(max(values) / min(values))) if values else 0


def timeline_data(timeline: FeatureTimeline, complete: bool) -> dict[str, list[dict[str, Any]]]:
    """For each chart its traces, whose x is the timeline's `edges`: the last value comes twice."""
    columns = {**timeline.measures, "rate": timeline.sums["lookups"] / np.diff(timeline.edges)}
    sampled = ("divergence", "shares") if timeline.is_sampled or not complete else ()
    return {
        name: [
            {
                "y": _values(np.append(columns[key], columns[key][-1])),
                "meta": ["≈" * (name in sampled)],
            }
            for key in keys
        ]
        for name, (_, _, keys) in TIMELINE.items()
    }


def health_data(health: Health, names: Sequence[str]) -> dict[str, Chart]:
    """For each chart its traces, and what its y axis needs. `names` are those of the groups."""
    charts = {}
    for name in HEALTH:
        traces = []
        for group in _GROUPS:
            points, is_largest = health.of(group), (name, group) == ("norm_p50", ALL)
            if name == "spectrum":
                own = health.spectrum[
                    (health.spectrum["group"] == group) & (health.spectrum["share"] > 0)
                ]
                x, y = own["component"], own["share"]
            else:
                x, y = points["step"], points["norm_max" if is_largest else name]
            shown = _values(y)
            traces.append(
                {
                    **{"x": x.tolist(), "y": shown, "meta": ["" if points["exact"].all() else "≈"]},
                    "name": "largest" if is_largest else names[group],
                    "mode": "lines" if len(shown) - shown.count(None) > 2 else "lines+markers",
                }
            )
        decades = _decades(traces)
        axis: dict[str, Any] = {}
        if name == "spectrum" and decades > 1.5:
            axis = {"dtick": max(1, round(decades / 4))}
        elif name == "spectrum":
            axis = {"type": "linear", "rangemode": "tozero"}
        elif name in ("norm_p50", "update_ratio") and decades > 2:
            axis = {"type": "log", "dtick": max(1, round(decades / 4))}
        elif name == "mean_cosine" and (health.points[name] < -0.1).any():
            axis = {"range": [-1.02, 1.02]}
        charts[name] = {"data": traces, "yaxis": axis}
    return charts


def time_axis(calendar: Calendar | None) -> dict[str, Any]:
    """What makes an axis of steps show times."""
    if calendar is None:
        return {}
    steps = np.unique(
        ((np.arange(_TICKS) + 0.5) * calendar.steps[-1] / _TICKS).astype(int)
    ).tolist()
    texts = [calendar.text(step).replace(" ", "<br>") for step in steps]
    return {"tickvals": steps, "ticktext": texts, "tickangle": 0, "title": {"text": "Time"}}
