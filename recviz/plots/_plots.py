"""`Run.plot`: ordinary plotly figures."""

from __future__ import annotations

from itertools import cycle
from typing import Literal

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from recviz._names import listing, short_names
from recviz.count._summary import TableSummary
from recviz.plots import _bins, _charts, _grids
from recviz.plots._charts import CHARTS, plain
from recviz.plots._over_time import time_axis
from recviz.run import _cache, _features, _movement, _views
from recviz.run._record import Record
from recviz.run._shifts import shifts
from recviz.run._timeline import timelines

_GRIDS = {
    "row": _views.grid_by_row,
    "popularity": _views.grid_by_popularity,
    "field": _views.grid_by_field,
}
# Every cell carries five numbers for its hover text, so finer grids would bloat the notebook.
_BANDS, _COLUMNS = 128, 128
_BUBBLES = 64
_CACHE_SIZES = 200


def titled(figure: go.Figure, title: str, *remarks: str) -> go.Figure:
    remark = " ".join(filter(None, remarks))
    text = plain(title) + (f"<br><sup>{remark}</sup>" if remark else "")
    return figure.update_layout(title_text=text)


class Plots:
    """The figures of one Run. A figure's subtitle says when its numbers are estimates."""

    def __init__(self, record: Record) -> None:
        self._record, self._summary = record, (summary := record.summary)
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
        own = self._one(table)
        if order == "field" and not own.fields:
            raise ValueError(f"{own.name!r} has no fields. If it should, give `fields` to track.")
        grid = _bins.coarsen(_GRIDS[order](own), max(_BANDS, len(own.fields)), _COLUMNS)
        x, y = grid.step_edges, grid.row_edges + (order == "popularity")
        hover = np.broadcast_arrays(grid.lookups, y[:-1, None], y[1:, None] - 1, x[:-1], x[1:] - 1)
        rates = _bins.log_rate(grid)
        low, high = _bins.colour_range(rates)
        figure = go.Figure(CHARTS["popularity" if order == "popularity" else "row"]).update_traces(
            x=x,
            y=_bins.field_places(own.fields, y) if order == "field" else y,
            z=rates,
            zmin=low,
            zmax=high,
            customdata=np.stack(hover, axis=-1),
            meta=["" if grid.exact else "≈"],
        )
        figure.update_xaxes(time_axis(self._summary.calendar))
        if own.fields and order != "popularity":
            starts = [*(field.first_row for field in own.fields), own.rows]
            edges = range(len(starts)) if order == "field" else starts
            figure.update_layout(_charts.field_layout(own.fields, edges))
        return titled(
            figure,
            f"Accessed rows of {self._short[own.name]}",
            "" if own.lookups or own.traits.read_directly else "No lookups yet.",
            "The model also reads it without lookups." if own.traits.read_directly else "",
            "" if own.complete else "Some lookups are missing; see run.notes.",
            "Estimated from a sample of the lookups." if own.complete and not grid.exact else "",
        )

    def strides(self) -> go.Figure:
        """A line per feature: its strides as run and if deduplicated, bag lengths, empty bags.

        A bubble's area is its share of the batches or bags, and `customdata` holds their number
        and the least and greatest value among them.
        """
        features = _features.by_call(self._summary.features)
        strides, deduplicated, lengths = _bins.by_feature(features)
        names = {name: plain(_features.short_feature(name, self._short)) for name in strides}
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
        sampled = not all(line["duplication_exact"] for line in _features.feature_lines(features))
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
            own.name: (table, own)
            for table in reversed(self._summary.tables)
            for own in timelines(table)
        }
        names = {name: _features.short_feature(name, self._short) for name in sorted(found)}
        if not names:
            return titled(go.Figure(), "Timeline", "None was recorded.")
        meant = [name for name in names if feature in (None, name, names[name])]
        if len(meant) != 1:
            raise ValueError(f"Say which feature to draw: {listing(names.values())}.")
        table, own = found[meant[0]]
        figure = _grids.timeline_figure(
            own, table.is_exact, (shift.step for shift in shifts(own.course))
        )
        return titled(
            figure.update_xaxes(time_axis(self._summary.calendar)),
            f"Timeline of {names[own.name]}",
            "Divergence and the shares of lookups come from a sample." if own.is_sampled else "",
        )

    def health(self, table: str | None = None) -> go.Figure:
        """`Run.health` of the hot and the rare rows, and their spectra at the last step."""
        own = self._one(table)
        return titled(
            _grids.health_figure(own.health),
            f"Health of {self._short[own.name]}",
            "" if len(own.health.points) else "No weights were read.",
            ""
            if own.health.points["exact"].all()
            else "Values marked ≈ come from a sample of rows.",
        )

    def sizing(self, table: str | None = None) -> go.Figure:
        """For one table or all: the lookups that its hottest rows serve, and its rows over time."""
        every = range(len(self._short)) if table is None else [self._summary.index(table)]
        tables = {self._short[own[0].name]: own for own in map(self._record.rows, every)}
        return titled(
            _grids.sizing_figure(tables).update_xaxes(time_axis(self._summary.calendar), col=2),
            "Sizing",
            "Dots mark 90% and 99%.",
            "" if all(own.is_exact for own, _ in tables.values()) else "≈ marks an estimate.",
        )

    def drift(self, table: str | None = None) -> go.Figure:
        """Quantiles of drift against steps, over the rows looked up by then.

        One table gets all its bands; several get a median and a band up to the 90th percentile.
        """
        tables = self._summary.tables if table is None else (self._summary.named(table),)
        figure = go.Figure(layout=CHARTS["bands"]["layout"])
        figure.update_layout(legend={"orientation": "v", "x": 1.02, "yanchor": "top"})
        points = [point for own in tables for point in own.drift]
        if len(tables) == 1:
            figure.add_traces(_bands(tables[0]))
            title, remark = f"Drift of {self._short[tables[0].name]}", ""
        else:
            for own, colour in zip(tables, cycle(_charts.PALETTE)):
                figure.add_traces(_one_band(own, plain(self._short[own.name]), colour))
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
        own = self._one(table)
        curve = _cache.curve(own)
        figure, title = go.Figure(CHARTS["cache"]), f"LRU cache of {self._short[own.name]}"
        if curve is None:
            return titled(figure, title, "No lookups were traced.")
        sizes, rates = _charts.cache_data(own, curve, _CACHE_SIZES)
        about = "" if curve.exact else "≈"
        return titled(
            figure.update_traces(x=sizes, y=rates, customdata=sizes / own.rows, meta=[about]),
            title,
            "" if curve.exact else "Estimated from a sample of the rows.",
            f"From step {curve.first_step:,}." if curve.first_step else "",
        )

    def map(self, table: str | None = None) -> go.Figure:
        """The 100 hottest rows on two principal components, with arrows from where they started.

        The components are those of the start and present values together. The last trace has the
        present positions, with the rows as `customdata`.
        """
        own = self._one(table)
        flat = _movement.row_map(own.vectors)
        labels = own.labels_of(flat.row)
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
            f"Hottest rows of {self._short[own.name]}",
            shown if len(flat.row) else "No row's values were kept.",
        )


def _bubbles(features: dict[str, np.ndarray], things: str) -> go.Scatter:
    lines = []
    for name, pairs in features.items():
        bars = _bins.histogram(pairs, _BUBBLES, _bins.reach(pairs))
        for count, low, high in zip(bars.count, bars.low, bars.high, strict=True):
            lines.append((name, count / bars.count.sum(), int(count), int(low), int(high)))
    return go.Scatter(
        x=[(low + high) / 2 for *_, low, high in lines],
        y=[name for name, *_ in lines],
        text=[f"{low:,}" if low == high else f"{low:,}–{high:,}" for *_, low, high in lines],
        customdata=[line[2:] for line in lines],
        mode="markers",
        cliponaxis=False,
        marker={"size": [max(3, 22 * line[1] ** 0.5) for line in lines], "line_width": 0},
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
