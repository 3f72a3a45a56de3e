"""How each chart looks, as plotly JSON, and the data that fills those over time.

The figures and the dashboard's JavaScript both fill these in, so axes, colours and hover text
are written once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from math import isfinite
from typing import Any

import numpy as np

from recviz._names import clipped
from recviz.analysis._sizing import Curve
from recviz.analysis._timeline import FeatureTimeline
from recviz.count._records import ALL, HOT, RARE, DriftPoint, Health, Spectrum
from recviz.count._summary import Calendar, Field, TableSummary

Chart = dict[str, Any]

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
SKY, PINK, GREY = "#56b4e9", "#cc79a7", "#9aa5b1"
PALETTE = (BLUE, ORANGE, GREEN, RED, SKY, PINK)
QUANTILES = {"p50": "median", "p90": "90th percentile", "p99": "99th percentile", "max": "max"}

_FIELD_TICKS = 20
_DRIFT_AXIS = {"title": {"text": "Drift (L2 distance)"}, "rangemode": "tozero"}
LEGEND = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"}


def plain(text: str) -> str:
    """`text` such that plotly shows it as it is, and not as markup, a template or TeX."""
    return escape(text, quote=False).replace("%", "&#37;").replace("$", "&#36;")


def translucent(colour: str, opacity: float) -> str:
    return "rgba({},{},{},{})".format(*bytes.fromhex(colour[1:]), opacity)


def rate_text(power: float) -> str:
    """A tick of the colour scale: ten to the `power`, to one digit."""
    rate = float(f"{10**power:.1g}")
    return f"{rate:,.0f}" if 1 <= rate < 1e6 else f"{rate:.1g}".replace("e-0", "e-")


def _axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **more}


def _heatmap(unit: str, y_axis: dict[str, Any]) -> Chart:
    """z is `log_rate`; customdata is (lookups, first row, last row, first step, last step).

    `meta` goes before the count: "≈" for an estimate.
    """
    powers = [half / 2 for half in range(-24, 19)]
    trace = {
        "type": "heatmap",
        "colorscale": "Viridis",
        "colorbar": {
            "title": {"text": "Lookups per row per step (log scale)", "side": "right"},
            "tickvals": powers,
            "ticktext": [rate_text(power) for power in powers],
            "thickness": 12,
            "outlinewidth": 0,
            "ypad": 0,
        },
        "hovertemplate": (
            f"{unit} %{{customdata[1]:,}}–%{{customdata[2]:,}}<br>"
            "Steps %{customdata[3]:,}–%{customdata[4]:,}<br>"
            "<b>Lookups: %{meta[0]}%{customdata[0]:,}</b><extra></extra>"
        ),
    }
    bare = {"showgrid": False, "zeroline": False, "ticks": "outside", "autorange": True}
    layout = {
        "xaxis": _axis("Step", **bare),
        "yaxis": {**bare, **y_axis, "autorange": "reversed"},
    }
    return {"data": [trace], "layout": layout}


def field_layout(fields: Sequence[Field], edges: Sequence[float]) -> dict[str, Any]:
    """Names and lines for a heatmap on which field i lies from `edges[i]` to `edges[i + 1]`."""
    least, ticks = edges[-1] / _FIELD_TICKS, {-float("inf"): ""}
    for field, low, high in zip(fields, edges, edges[1:], strict=False):
        if (low + high) / 2 - max(ticks) >= least:
            ticks[(low + high) / 2] = plain(clipped(field.name, 24))
    line = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "line": {"color": "#999", "width": 1},
    }
    return {
        "yaxis": {
            "tickvals": list(ticks)[1:],
            "ticktext": list(ticks.values())[1:],
            "title": {"text": "Field"},
        },
        "shapes": [
            {**line, "y0": y, "y1": y} for y in edges[1:-1] if len(fields) <= 2 * _FIELD_TICKS
        ],
    }


def _bands() -> Chart:
    """A trace per quantile, in the order of `QUANTILES`."""
    styles: tuple[dict[str, Any], ...] = (
        {"line": {"color": BLUE, "width": 2.5}},
        {"line": {"color": SKY, "width": 1.5}, "fillcolor": translucent(SKY, 0.45)},
        {"line": {"color": translucent(SKY, 0.5), "width": 1}, "fillcolor": translucent(SKY, 0.17)},
        {"line": {"color": RED, "width": 1.5, "dash": "dot"}},
    )
    traces = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": name,
            "fill": "tonexty" if "fillcolor" in style else "none",
            "hovertemplate": "%{text}%{y:.3~g}",
            **style,
        }
        for name, style in zip(QUANTILES.values(), styles, strict=True)
    ]
    layout = {"xaxis": _axis("Step"), "yaxis": _DRIFT_AXIS, "hovermode": "x unified"}
    return {"data": traces, "layout": {**layout, "legend": LEGEND}}


def band_data(points: Sequence[DriftPoint]) -> list[dict[str, Any]]:
    """What fills in the traces of `CHARTS["bands"]`. Values that are not finite leave gaps."""
    traces: list[dict[str, Any]] = [
        {
            "x": [point.step for point in points],
            "y": [y if isfinite(y := getattr(point, quantile)) else None for point in points],
            "text": ["" if point.exact else "≈" for point in points],
            "mode": "lines" if len(points) > 1 else "markers",
        }
        for quantile in QUANTILES
    ]
    if len(points) > 1 and points[-1].exact and not points[-2].exact:
        # A sample's maximum falls short of the true one. Joined, they would look like a blow-up.
        top = traces[-1]
        for key, gap in (("x", points[-2].step), ("y", None), ("text", "")):
            top[key].insert(-1, gap)
        top.update(mode="lines+markers", marker={"size": [0] * len(points) + [8]}, cliponaxis=False)
    return traces


def _scatter() -> Chart:
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": name,
            "marker": marker,
            "hovertemplate": "%{text}<br>Lookups: %{x:,}<br>Drift: %{y:.3~g}<extra></extra>",
        }
        for name, marker in (
            ("sampled rows", {"color": translucent(SKY, 0.65), "size": 5}),
            ("hottest and most moved", {"color": RED, "size": 6, "symbol": "diamond"}),
        )
    ]
    x_axis = _axis("Lookups of the row (log scale)", type="log", dtick=1)
    return {"data": traces, "layout": {"xaxis": x_axis, "yaxis": _DRIFT_AXIS, "legend": LEGEND}}


def _histogram(title: str, things: str, series: dict[str, str]) -> Chart:
    """y is a share; text is the bar's range and customdata its count."""
    traces = [
        {
            "type": "bar",
            "name": name,
            "marker": {"color": translucent(colour, 0.85), "line": {"width": 0}},
            "textposition": "none",
            "hovertemplate": f"%{{text}}<br>%{{customdata:,}} {things} (%{{y:.1%}})<extra></extra>",
        }
        for name, colour in series.items()
    ]
    layout = {
        "xaxis": _axis(title, rangemode="tozero"),
        "yaxis": _axis(f"Share of {things}", tickformat=".0%"),
        "barmode": "overlay",
        "legend": LEGEND,
    }
    return {"data": traces, "layout": layout}


def _per_rank(title: str, *traces: dict[str, Any]) -> Chart:
    layout = {
        "xaxis": _axis("Rank", showgrid=False, zeroline=False),
        "yaxis": _axis(title, rangemode="tozero"),
        "barmode": "overlay",
        "legend": LEGEND,
    }
    return {"data": list(traces), "layout": layout}


def _load() -> Chart:
    """Bars for ranks that write, bars for failed or stale ones, and crosses for missing ones."""
    hover = "Rank %{x}<br>Lookups: %{y:,}<extra></extra>"
    bar = {"type": "bar", "hovertemplate": hover, "width": 0.7}
    return _per_rank(
        "Lookups",
        {**bar, "marker": {"color": BLUE, "line": {"width": 0}}, "showlegend": False},
        {**bar, "marker": {"color": ORANGE, "line": {"width": 0}}, "name": "failed or stale"},
        {
            "type": "scatter",
            "mode": "markers",
            "name": "missing",
            "marker": {"color": RED, "symbol": "x", "size": 9},
            "cliponaxis": False,
            "hovertemplate": "Rank %{x} is missing<extra></extra>",
        },
    )


_SPREAD = {
    "type": "scatter",
    "mode": "markers",
    "cliponaxis": False,
    "hovertemplate": (
        "Rank %{x}<br>Mean stride %{y:,.1~f}<br>"
        "From %{customdata[0]:,} to %{customdata[1]:,}<extra></extra>"
    ),
}


def _cache() -> Chart:
    """`meta` goes before the rate: "≈" for an estimate. customdata is the share of the table."""
    trace = {
        "type": "scatter",
        "mode": "lines",
        "line": {"color": BLUE, "width": 2.5},
        "hovertemplate": (
            "%{x:,} rows (%{customdata:.1%} of the table)<br>"
            "<b>Hit rate: %{meta[0]}%{y:.1%}</b><extra></extra>"
        ),
    }
    layout = {
        "xaxis": _axis("Rows in the cache", rangemode="tozero"),
        "yaxis": _axis("Hit rate", range=[0, 1.02], tickformat=".0%"),
        "hovermode": "x",
    }
    return {"data": [trace], "layout": layout}


def _by_size(x_title: str, y_title: str, colour: str, mode: str) -> Chart:
    hover = f"%{{x:,}} rows<br><b>{y_title}: %{{meta[0]}}%{{y:.1%}}</b><extra></extra>"
    line = {"color": colour, "width": 2.5}
    layout = {
        "xaxis": _axis(f"{x_title} (log scale)", type="log", dtick=1),
        "yaxis": _axis(y_title, rangemode="tozero", tickformat=".0%"),
        "hovermode": "x",
    }
    trace = {"type": "scatter", "mode": mode, "line": line, "hovertemplate": hover}
    return {"data": [trace], "layout": layout}


def cache_data(table: TableSummary, curve: Curve, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Sizes and their hit rates, closest where the curve is steep. It is flat past the last."""
    reach = max(1, table.touched)
    sizes = np.unique((np.linspace(0, 1, points) ** 2 * reach).round().astype(np.int64))
    return sizes, curve.at(sizes)


def _map() -> Chart:
    """Arrows, as runs of (start, now, gap); then a point at each head, with its text."""
    arrows = {
        "type": "scatter",
        "mode": "lines+markers",
        "line": {"color": translucent(SKY, 0.55), "width": 1},
        "marker": {"symbol": "arrow", "angleref": "previous", "color": SKY, "line": {"width": 0}},
        "hoverinfo": "skip",
    }
    heads = {
        "type": "scatter",
        "mode": "markers",
        "marker": {"color": BLUE, "size": 4},
        "hovertemplate": "%{text}<extra></extra>",
    }
    layout = {
        "xaxis": _axis("First principal component"),
        "yaxis": _axis("Second component"),
        "showlegend": False,
    }
    return {"data": [arrows, heads], "layout": layout}


def _history(title: str, colour: str, digits: str) -> Chart:
    trace = {
        "type": "scatter",
        "mode": "lines+markers",
        "line": {"color": colour},
        "marker": {"size": 4},
        "hovertemplate": f"Step %{{x:,}}<br>{title}: %{{y:{digits}}}<extra></extra>",
    }
    axes = {"xaxis": _axis("Step", rangemode="tozero"), "yaxis": _axis(title, rangemode="tozero")}
    return {"data": [trace], "layout": axes}


def _turns() -> Chart:
    """Changed rows, as `_scatter` has touched ones."""
    chart = _scatter()
    hover = "%{text}<br>Cosine: %{x:.3f}<br>Drift: %{y:.3~g}<extra></extra>"
    for trace, name in zip(chart["data"], ("sampled rows", "most moved"), strict=True):
        trace.update(name=name, hovertemplate=hover)
    chart["layout"]["xaxis"] = _axis("Cosine between before and after (1 kept its direction)")
    return chart


CHARTS: dict[str, Chart] = {
    "cache": _cache(),
    "served": _by_size("Most frequent ids", "Lookups served", BLUE, "lines"),
    "displaced": _by_size("Rows in the table", "Lookups displaced", RED, "lines+markers"),
    "map": _map(),
    "rowLookups": _history("Lookups so far", BLUE, ","),
    "rowDrift": _history("Drift", RED, ".3~g"),
    "row": _heatmap("Rows", _axis("Row id")),
    "popularity": _heatmap("Ranks", _axis("Rank by lookups (1 is hottest)", type="log", dtick=1)),
    "bands": _bands(),
    "scatter": _scatter(),
    "strides": _histogram(
        "Stride (bags per batch)", "batches", {"as run": BLUE, "if deduplicated": ORANGE}
    ),
    "lengths": _histogram("Bag length (ids per bag)", "bags", {"bags": GREEN}),
    "distances": _histogram("Drift (L2 distance)", "changed rows", {"rows": BLUE}),
    "turns": _turns(),
    "load": _load(),
    "spread": _per_rank("Stride", _SPREAD),
}


_GREY, _TICKS = "#8a949f", 3
# Each chart's title, the format of its values, and its traces' columns with their names.
TIMELINE = {
    "divergence": (
        "Lookups that went to other rows",
        ".1%",
        {"divergence": "than earlier", "since_shift": "than before the shift"},
    ),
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
_LINE_COLOURS = {"since_shift": RED, "top_row_share": GREEN}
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


def _timeline_chart(digits: str, names: Mapping[str, str]) -> Chart:
    traces = [
        _line(name, _LINE_COLOURS.get(column, BLUE), digits, shape="hv")
        for column, name in names.items()
    ]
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
    **{name: _timeline_chart(chart[1], chart[2]) for name, chart in TIMELINE.items()},
    **{name: _health_chart(name) for name in HEALTH},
}


def _values(values: np.ndarray) -> list[float | None]:
    return [float(f"{y:.4g}") if y - y == 0 else None for y in values.tolist()]


def _decades(traces: Sequence[dict[str, Any]]) -> float:
    values = [y for trace in traces for y in trace["y"] if y and y > 0]
    return float(np.log10(max(values) / min(values))) if values else 0


def timeline_data(
    timeline: FeatureTimeline, complete: bool, shifts: Sequence[int]
) -> dict[str, list[dict[str, Any]]]:
    """For each chart its traces, whose x is the timeline's `edges`: the last value comes twice."""
    columns = {**timeline.measures, "rate": timeline.sums["lookups"] / np.diff(timeline.edges)}
    columns["since_shift"] = timeline.since(shifts)
    sampled = ("divergence", "shares") if timeline.is_sampled or not complete else ()
    return {
        name: [
            {
                "y": _values(np.append(columns[key], columns[key][-1])),
                "meta": ["≈" * (name in sampled)],
                "visible": key != "since_shift" or bool(shifts),
            }
            for key in keys
        ]
        for name, (_, _, keys) in TIMELINE.items()
    }


def health_data(health: Health, spectrum: Spectrum, names: Sequence[str]) -> dict[str, Chart]:
    """For each chart its traces, and what its y axis needs. `names` are those of the groups."""
    charts = {}
    for name in HEALTH:
        traces = []
        for group in _GROUPS:
            points, is_largest = (
                health[health.group == group].columns(),
                (name, group) == ("norm_p50", ALL),
            )
            if name == "spectrum":
                shares = spectrum[(spectrum.group == group) & (spectrum.share > 0)]
                x, y = shares.component, shares.share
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
        elif name == "mean_cosine" and (health.mean_cosine < -0.1).any():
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
