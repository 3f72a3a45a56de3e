"""`Run.plot`: ordinary plotly figures."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, Literal

import numpy as np
import plotly.graph_objects as go
import plotly.io as pio
from plotly.subplots import make_subplots

from recviz._names import listing, short_names
from recviz.analysis import _frames, _sizing, _views
from recviz.analysis._frames import GROUP_NAMES
from recviz.analysis._timeline import FeatureTimeline, timelines
from recviz.count._summary import TableSummary
from recviz.store._reader import Stored
from recviz.view import _bins, _charts
from recviz.view._charts import (
    CHARTS,
    EVERY_CHART,
    HEALTH,
    PALETTE,
    RED,
    TIMELINE,
    health_data,
    plain,
    time_axis,
    timeline_data,
)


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


def timeline_figure(timeline: FeatureTimeline, complete: bool, shifts: Sequence[int]) -> go.Figure:
    charts = {
        name: [{**trace, "x": timeline.edges} for trace in traces]
        for name, traces in timeline_data(timeline, complete, shifts).items()
    }
    figure = _six(charts, (title for title, *_ in TIMELINE.values()))
    for step in shifts:
        figure.add_vline(step, line={"color": RED, "dash": "dash", "width": 1.5})
    return figure


def health_figure(table: TableSummary) -> go.Figure:
    charts = health_data(table.health, table.spectrum, GROUP_NAMES)
    figure = _six({name: chart["data"] for name, chart in charts.items()}, HEALTH.values())
    for axis, chart in zip(figure.select_yaxes(), charts.values(), strict=True):
        axis.update(chart["yaxis"])
    return figure


def sizing_figure(tables: Mapping[str, TableSummary]) -> go.Figure:
    titles = "Lookups that the hottest rows serve", "Rows touched so far"
    figure = make_subplots(1, 2, subplot_titles=titles, horizontal_spacing=0.12)
    for (name, table), colour in zip(tables.items(), cycle(PALETTE)):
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
        steps, touched = _sizing.growth(table)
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


_GRIDS = {
    "row": _views.grid_by_row,
    "popularity": _views.grid_by_popularity,
    "field": _views.grid_by_field,
}
# Every cell carries five numbers for its hover text, so finer grids would bloat the notebook.
_BANDS, _COLUMNS = 128, 128
_BUBBLES = 64
_CACHE_SIZES = 200
_HEIGHT = 450


class Figure(go.Figure):
    """plotly's own output needs JupyterLab's extension, and so an exported notebook drops it."""

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if pio.renderers.default != "plotly_mimetype":
            return super()._ipython_display_()  # type: ignore[no-any-return]
        page = self.to_html(full_html=False, include_plotlyjs="cdn", default_height=_HEIGHT)
        display(self._repr_mimebundle_() | {"text/html": page}, raw=True)


def titled(figure: go.Figure, title: str, *remarks: str) -> go.Figure:
    remark = " ".join(filter(None, remarks))
    text = plain(title) + (f"<br><sup>{remark}</sup>" if remark else "")
    return Figure(figure).update_layout(title_text=text)


class Plots:
    """The figures of one Run. A figure's subtitle says when its numbers are estimates.

    They are plotly figures. In an exported notebook they load plotly.js from plotly's own site, and
    GitHub does not draw them.
    """

    def __init__(self, stored: Stored) -> None:
        self._stored, self._summary = stored, (summary := stored.summary())
        self._short = short_names(table.name for table in summary.tables)

    def __repr__(self) -> str:
        return (
            "<recviz plots: heatmap(table), strides(), timeline(feature), drift(), health(table), "
            "cache(table), map(table), sizing()>"
        )

    def _one(self, table: str | None) -> TableSummary:
        if table is None and len(self._short) != 1:
            raise ValueError(f"Say which table to draw: {listing(self._short.values())}.")
        return self._summary.tables[0] if table is None else self._summary.named(table)

    def heatmap(
        self, table: str | None = None, *, order: Literal["row", "popularity", "field"] = "row"
    ) -> go.Figure:
        """Lookups of ranges of rows against steps, with rows by id or from hottest to coldest.

        A table with fields has them named, and in "field" order each takes the same height.

        `table` may be left out if there is only one. Cells differ in size, so `z` is log10 of
        lookups per row per step, and NaN for none. The last axis of `customdata` holds each
        cell's lookups, first and last row (or rank, from 1), and first and last step.
        """
        if order not in _GRIDS:
            raise ValueError(f"order must be 'row' or 'popularity', or 'field', not {order!r}.")
        summary = self._one(table)
        if order == "field" and not summary.fields:
            raise ValueError(
                f"{summary.name!r} has no fields. If it should, give `fields` to track."
            )
        grid = _bins.coarsen(_GRIDS[order](summary), max(_BANDS, len(summary.fields)), _COLUMNS)
        x, y = grid.step_edges, grid.row_edges + (order == "popularity")
        hover = np.broadcast_arrays(grid.lookups, y[:-1, None], y[1:, None] - 1, x[:-1], x[1:] - 1)
        rates = _bins.log_rate(grid)
        low, high = _bins.colour_range(rates)
        figure = go.Figure(CHARTS["popularity" if order == "popularity" else "row"]).update_traces(
            x=x,
            y=_bins.field_places(summary.fields, y) if order == "field" else y,
            z=rates,
            zmin=low,
            zmax=high,
            customdata=np.stack(hover, axis=-1),
            meta=["" if grid.exact else "≈"],
        )
        figure.update_xaxes(time_axis(self._summary.calendar))
        if summary.fields and order != "popularity":
            starts = [*(field.first_row for field in summary.fields), summary.rows]
            edges = range(len(starts)) if order == "field" else starts
            figure.update_layout(_charts.field_layout(summary.fields, edges))
        return titled(
            figure,
            f"Accessed rows of {self._short[summary.name]}",
            "" if summary.lookups or summary.traits.read_directly else "No lookups yet.",
            "The model also reads it without lookups." if summary.traits.read_directly else "",
            "" if summary.complete else "Some lookups are missing; see run.notes.",
            "Estimated from a sample of the lookups."
            if summary.complete and not grid.exact
            else "",
        )

    def strides(self) -> go.Figure:
        """A line per feature: its strides as run and if deduplicated, bag lengths, empty bags.

        A bubble's area is its share of the batches or bags, and `customdata` holds their number
        and the least and greatest value among them.
        """
        features = _frames.by_call(self._summary.features)
        strides, deduplicated, lengths = _bins.by_feature(features)
        names = {name: plain(_frames.short_feature(name, self._short)) for name in strides}
        figure = make_subplots(1, 3, shared_yaxes=True, column_widths=[3, 2, 1])
        for pairs, name, things, colour, column in (
            (strides, "stride as run", "batches", _charts.BLUE, 1),
            (deduplicated, "stride if deduplicated", "batches", _charts.ORANGE, 1),
            (lengths, "bag length", "bags", _charts.GREEN, 2),
        ):
            bubbles = _bubbles({names[f]: pairs[f] for f in names if f in pairs}, things)
            figure.add_trace(bubbles.update(name=name, marker_color=colour), 1, column)
        empty = {f: p[p[:, 0] == 0, 1].sum() / p[:, 1].sum() for f, p in lengths.items()}
        bars = go.Bar(
            x=list(empty.values()),
            y=[names[feature] for feature in empty],
            name="empty bags",
            orientation="h",
            width=0.4,
            marker_color=_charts.PINK,
            hovertemplate="%{x:.1%} of bags are empty<extra></extra>",
        )
        figure.add_trace(bars, 1, 3)
        figure.update_yaxes(type="category", autorange="reversed", ticksuffix="   ")
        figure.update_layout(
            xaxis=CHARTS["strides"]["layout"]["xaxis"],
            xaxis2=CHARTS["lengths"]["layout"]["xaxis"],
            xaxis3={"title_text": "Empty bags", "range": [0, 1], "tickformat": ".0%"},
            yaxis_title_text="Feature",
            legend_itemsizing="constant",
            height=max(320, 200 + 34 * len(names)),
        )
        sampled = not all(line["duplication_exact"] for line in _frames.feature_records(features))
        return titled(
            figure,
            "Strides and bag lengths",
            "Bubble area is the share of batches or bags." if names else "No lookups yet.",
            "Deduplicated strides come from a sample of the batches." if sampled else "",
        )

    def timeline(self, feature: str | None = None) -> go.Figure:
        """`Run.timeline` of one feature, with a dashed line at each shift.

        `feature` may be left out if there is only one. Of several tables, it is the first's.
        """
        found = {
            timeline.name: (table, timeline)
            for table in reversed(self._summary.tables)
            for timeline in timelines(table)
        }
        names = {name: _frames.short_feature(name, self._short) for name in sorted(found)}
        if not names:
            return titled(go.Figure(), "Timeline", "None was recorded.")
        meant = [name for name in names if feature in (None, name, names[name])]
        if len(meant) != 1:
            raise ValueError(f"Say which feature to draw: {listing(names.values())}.")
        table, timeline = found[meant[0]]
        figure = timeline_figure(
            timeline, table.is_exact, [shift.step for shift in timeline.shifts()]
        )
        return titled(
            figure.update_xaxes(time_axis(self._summary.calendar)),
            f"Timeline of {names[timeline.name]}",
            "Divergence and the shares of lookups come from a sample."
            if timeline.is_sampled
            else "",
        )

    def health(self, table: str | None = None) -> go.Figure:
        """`Run.health` of the hot and the rare rows, and their spectra at the last step."""
        summary = self._one(table)
        return titled(
            health_figure(summary),
            f"Health of {self._short[summary.name]}",
            "" if len(summary.health) else "No weights were read.",
            "" if summary.health.exact.all() else "Values marked ≈ come from a sample of rows.",
        )

    def sizing(self, table: str | None = None) -> go.Figure:
        """For one table or all: the lookups that its hottest rows serve, and its rows over time."""
        every = range(len(self._short)) if table is None else [self._summary.index(table)]
        tables = {self._short[each.name]: each for each in map(self._stored.with_rows, every)}
        return titled(
            sizing_figure(tables).update_xaxes(time_axis(self._summary.calendar), col=2),
            "Sizing",
            "Dots mark 90% and 99%.",
            "" if all(each.is_exact for each in tables.values()) else "≈ marks an estimate.",
        )

    def drift(self, table: str | None = None) -> go.Figure:
        """Quantiles of drift against steps, over the rows looked up by then.

        One table gets all its bands; several get a median and a band up to the 90th percentile.
        """
        tables = self._summary.tables if table is None else (self._summary.named(table),)
        figure = go.Figure(layout=CHARTS["bands"]["layout"])
        figure.update_layout(legend={"orientation": "v", "x": 1.02, "yanchor": "top"})
        points = [point for each in tables for point in each.drift]
        if len(tables) == 1:
            figure.add_traces(_bands(tables[0]))
            title, remark = f"Drift of {self._short[tables[0].name]}", ""
        else:
            for each, colour in zip(tables, cycle(_charts.PALETTE)):
                figure.add_traces(_one_band(each, plain(self._short[each.name]), colour))
            figure.update_layout(hovermode="closest")
            title, remark = "Drift", "Median, shaded up to the 90th percentile."
        return titled(
            figure,
            title,
            remark if points else "No drift was measured.",
            "" if all(p.exact for p in points) else "Points marked ≈ come from a sample of rows.",
            "" if all(np.isfinite(p.max) for p in points) else "Gaps: weights are not finite.",
        )

    def cache(self, table: str | None = None) -> go.Figure:
        """`Run.cache_curve`, up to a cache that holds every touched row."""
        summary = self._one(table)
        curve = _sizing.curve(summary)
        figure, title = go.Figure(CHARTS["cache"]), f"LRU cache of {self._short[summary.name]}"
        if curve is None:
            return titled(figure, title, "No lookups were traced.")
        sizes, rates = _charts.cache_data(summary, curve, _CACHE_SIZES)
        about = "" if curve.exact else "≈"
        return titled(
            figure.update_traces(x=sizes, y=rates, customdata=sizes / summary.rows, meta=[about]),
            title,
            "" if curve.exact else "Estimated from a sample of the rows.",
            f"From step {curve.first_step:,}." if curve.first_step else "",
        )

    def map(self, table: str | None = None) -> go.Figure:
        """The 100 hottest rows on two principal components, with arrows from where they started.

        The components are those of the start and present values together. The last trace has the
        present positions, with the rows as `customdata`.

        The subtitle gives the share of the variance that is shown. When that is small, rows that
        look close may not be.
        """
        summary = self._one(table)
        flat = _views.row_map(summary.vectors)
        labels = summary.labels.texts(flat.row)
        x, y = np.stack([flat.start, flat.now, flat.now * np.nan], axis=1).reshape(-1, 2).T
        figure = go.Figure(CHARTS["map"])
        figure.data[0].update(x=x, y=y, marker_size=np.outer(flat.has_arrow, [0, 9, 0]).ravel())
        text = [
            f"{plain(label)}<br>Row {row}" if label else f"Row {row}"
            for row, label in zip(flat.row, labels, strict=True)
        ]
        figure.data[1].update(x=flat.now[:, 0], y=flat.now[:, 1], text=text, customdata=flat.row)
        shown = f"Arrows run from start to now. The axes show {flat.explained:.0%} of the variance."
        return titled(
            figure,
            f"Hottest rows of {self._short[summary.name]}",
            shown if len(flat.row) else "No row's values were kept.",
        )


def _bubbles(features: dict[str, np.ndarray], things: str) -> go.Scatter:
    records = []
    for name, pairs in features.items():
        bars = _bins.histogram(pairs, _BUBBLES, _bins.reach(pairs))
        for count, low, high in zip(bars.count, bars.low, bars.high, strict=True):
            records.append((name, count / bars.count.sum(), int(count), int(low), int(high)))
    return go.Scatter(
        x=[(low + high) / 2 for *_, low, high in records],
        y=[name for name, *_ in records],
        text=[f"{low:,}" if low == high else f"{low:,}–{high:,}" for *_, low, high in records],
        customdata=[line[2:] for line in records],
        mode="markers",
        cliponaxis=False,
        marker={"size": [max(3, 22 * line[1] ** 0.5) for line in records], "line_width": 0},
        hovertemplate=f"%{{text}}: %{{customdata[0]:,}} {things}",
    )


def _bands(table: TableSummary) -> list[go.Scatter]:
    pairs = zip(CHARTS["bands"]["data"], _charts.band_data(table.drift), strict=True)
    return [go.Scatter(style, **data) for style, data in pairs]


def _one_band(table: TableSummary, name: str, colour: str) -> list[go.Scatter]:
    median, upper = _bands(table)[:2]
    for trace in (median, upper):
        hover = f"Step %{{x:,}}<br>{trace.name} {trace.hovertemplate}"
        trace.update(name=name, legendgroup=name, line_color=colour, hovertemplate=hover)
    upper.update(showlegend=False, line_width=0, fillcolor=_charts.translucent(colour, 0.15))
    return [median, upper]
