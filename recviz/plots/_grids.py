"""The figures that have several charts: a timeline, health and sizing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from recviz.count._health import Health
from recviz.count._summary import RowLines, TableSummary
from recviz.plots._charts import PALETTE, RED, plain
from recviz.plots._over_time import EVERY_CHART, HEALTH, TIMELINE, health_data, timeline_data
from recviz.run import _sizing
from recviz.run._health import GROUP_NAMES
from recviz.run._timeline import FeatureTimeline


def _six(charts: Mapping[str, Sequence[dict[str, Any]]], titles: Iterable[str]) -> go.Figure:
    figure, listed = make_subplots(2, 3, subplot_titles=list(titles), vertical_spacing=0.24), set()
    for at, (name, traces) in enumerate(charts.items()):
        place, chart = {"row": at // 3 + 1, "col": at % 3 + 1}, EVERY_CHART[name]
        for style, data in zip(chart["data"], traces, strict=True):
            shown = len(traces) > 1 and style["name"] not in listed
            figure.add_trace(go.Scatter(style, **data, showlegend=shown), **place)
            listed.add(style["name"])
        figure.update_xaxes(chart["layout"]["xaxis"], **place)
        figure.update_yaxes(chart["layout"]["yaxis"], title_standoff=4, **place)
    return figure.update_annotations(font_size=13).update_layout(height=600, hovermode="x unified")


def timeline_figure(timeline: FeatureTimeline, complete: bool, shifts: Iterable[int]) -> go.Figure:
    charts = {
        name: [{**trace, "x": timeline.edges} for trace in traces]
        for name, traces in timeline_data(timeline, complete).items()
    }
    figure = _six(charts, (title for title, *_ in TIMELINE.values()))
    for step in shifts:
        figure.add_vline(step, line={"color": RED, "dash": "dash", "width": 1.5})
    return figure


def health_figure(health: Health) -> go.Figure:
    charts = health_data(health, GROUP_NAMES)
    figure = _six({name: chart["data"] for name, chart in charts.items()}, HEALTH.values())
    for axis, chart in zip(figure.select_yaxes(), charts.values(), strict=True):
        axis.update(chart["yaxis"])
    return figure


def sizing_figure(tables: Mapping[str, tuple[TableSummary, RowLines]]) -> go.Figure:
    titles = "Lookups that the hottest rows serve", "Rows touched so far"
    figure = make_subplots(1, 2, subplot_titles=titles, horizontal_spacing=0.12)
    for (name, (table, lines)), colour in zip(tables.items(), cycle(PALETTE)):
        if not table.lookups:
            continue
        (rows, lookups), about = _sizing.served(table), "" if table.is_exact else "≈"
        marks = [_sizing.rows_for(table, percent) for percent in (90, 99)]
        x = np.union1d(np.geomspace(1, rows[-1], 120).round(), marks)
        style = {"name": plain(name), "legendgroup": name, "line_color": colour}
        curve = go.Scatter(
            **style,
            x=x,
            y=np.interp(x, rows, lookups) / lookups[-1],
            mode="lines+markers",
            marker={"size": np.isin(x, marks) * 9, "line_width": 0, "opacity": 1},
            hovertemplate=f"%{{x:,}} rows serve {about}%{{y:.1%}}",
        )
        steps, touched = _sizing.growth(table, lines)
        hover = f"{about}%{{y:,}} rows after %{{x:,}} steps"
        growth = go.Scatter(
            **style, x=steps, y=touched, mode="lines", hovertemplate=hover, showlegend=False
        )
        figure.add_traces([curve, growth], 1, [1, 2])
    return figure.update_annotations(font_size=13).update_layout(
        xaxis={"title_text": "Rows (log scale)", "type": "log", "dtick": 1},
        yaxis={"title_text": "Share of lookups", "tickformat": ".0%", "range": [0, 1.03]},
        xaxis2_title_text="Step",
        yaxis2={"title_text": "Rows", "rangemode": "tozero"},
    )
