"""The static picture of a Run that a saved notebook keeps: its busiest tables and features."""

from __future__ import annotations

from textwrap import wrap
from typing import TYPE_CHECKING

import numpy as np

from recviz._names import clipped, short_names
from recviz.plots import _bins, _charts
from recviz.plots._canvas import FAINT, INK, Canvas, rgb
from recviz.run import _views
from recviz.run._findings import findings

if TYPE_CHECKING:
    from recviz.run._record import TableRecord
    from recviz.run._run import Run

WIDTH = 940
_MOST_TABLES, _MOST_FEATURES, _MOST_NOTES, _MOST_FINDINGS = 4, 8, 3, 4
_LINE, _TABLE_HEIGHT, _PLOT_WIDTH, _PLOT_HEIGHT = 15, 172, 176, 112
_BLANK = "#f1f3f5"
_VIRIDIS = ("#440154", "#472d7b", "#3b528b", "#2c728e", "#21918c", "#28ae80", "#5ec962", "#addc30")
_ANCHORS = np.array([rgb(colour) for colour in (*_VIRIDIS, "#fde725")])
_SHADES = np.array([np.interp(np.linspace(0, 8, 32), range(9), tone) for tone in _ANCHORS.T]).T


def _short(number: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def _axes(canvas: Canvas, x: int, y: int, title: str, ends: tuple[str, str], steps: int) -> None:
    canvas.text(x, y - _LINE, title, FAINT)
    canvas.text(x - 3, y, ends[0], FAINT, align=1)
    canvas.text(x - 3, y + _PLOT_HEIGHT - 10, ends[1], FAINT, align=1)
    for share, text in ((0, "0"), (0.5, "step"), (1, f"{steps:,}")):
        canvas.text(x + share * _PLOT_WIDTH, y + _PLOT_HEIGHT + 3, text, FAINT, align=share)
    canvas.area(x, y, _PLOT_WIDTH, _PLOT_HEIGHT)[:] = rgb(_BLANK)


def _cells(edges: np.ndarray, pixels: int) -> np.ndarray:
    """Which cell lies under each pixel of an axis."""
    centres = edges[0] + (np.arange(pixels) + 0.5) / pixels * (edges[-1] - edges[0])
    return np.searchsorted(edges, centres, side="right") - 1


def _heatmap(canvas: Canvas, x: int, y: int, grid: _views.Grid, *, ranked: bool) -> None:
    grid = _bins.coarsen(grid, 64, 64)
    title = ("by popularity" if ranked else "by row id") + ("" if grid.exact else " (estimated)")
    ends = str(int(ranked)), _short(grid.row_edges[-1])
    _axes(canvas, x, y, title, ends, int(grid.step_edges[-1]))
    if not grid.lookups.any():
        return
    rate = _bins.log_rate(grid)
    low, high = _bins.colour_range(rate)
    shade = np.nan_to_num((rate - low).clip(0) / (high - low) * (len(_SHADES) - 1)).round()
    colours = np.where(np.isnan(rate)[..., None], rgb(_BLANK), _SHADES[shade.astype(int)])
    area = canvas.area(x, y, _PLOT_WIDTH, _PLOT_HEIGHT)
    bands = _cells(np.log1p(grid.row_edges) if ranked else grid.row_edges, area.shape[0])
    area[:] = colours[bands][:, _cells(grid.step_edges, area.shape[1])]
    below = y + _PLOT_HEIGHT + 19
    bar = canvas.area(x + 48, below + 2, _PLOT_WIDTH - 96, 6)
    bar[:] = _SHADES[_cells(np.arange(len(_SHADES) + 1), bar.shape[1])]
    canvas.text(x + 45, below, _charts.rate_text(low), FAINT, align=1)
    canvas.text(x + _PLOT_WIDTH - 45, below, _charts.rate_text(high), FAINT)


def _drift(canvas: Canvas, x: int, y: int, table: TableRecord, steps: int) -> None:
    points = [point for point in table.drift if np.isfinite(point.p99)]
    top = max((point.p99 for point in points), default=0.0)
    title = "drift (L2)" if all(point.exact for point in points) else "drift (L2, sampled rows)"
    _axes(canvas, x, y, title if points else "drift: not measured", (f"{top:.2g}", "0"), steps)
    if not top:
        return
    area = canvas.area(x, y, _PLOT_WIDTH, _PLOT_HEIGHT)
    across = np.linspace(0, steps - 1, area.shape[1])
    up = np.linspace(top, 0, area.shape[0])[:, None]
    shades = (("p99", "#b9dff5"), ("p90", _charts.SKY), ("p50", _charts.BLUE))
    for place, (quantile, colour) in enumerate(shades):
        values = [getattr(point, quantile) for point in points]
        area[up <= np.interp(across, [p.step for p in points], values, left=-1)] = rgb(colour)
        canvas.area(x + 122 - place * 50, y + _PLOT_HEIGHT + 20, 8, 8)[:] = rgb(colour)
        canvas.text(x + 133 - place * 50, y + _PLOT_HEIGHT + 19, quantile, FAINT)


def _table(canvas: Canvas, y: int, table: TableRecord, name: str, steps: int) -> None:
    canvas.area(12, y, WIDTH - 24, 0.5)[:] = rgb("#ccd2d9")
    canvas.text(12, y + 8, clipped(name, 31), size=1.25)
    about, skew = "" if _views.is_exact(table) else "≈", _views.skew(table)
    share = _views.touched(table) / max(table.rows, 1)
    canvas.text(12, y + 28, f"{table.rows:,} rows, {about}{share:.1%} touched", FAINT)
    canvas.text(12, y + 28 + _LINE, f"{table.lookups:,} lookups", FAINT)
    if skew is not None:
        canvas.text(12, y + 28 + 2 * _LINE, f"hottest 1% of rows take {about}{skew:.0%}:", FAINT)
    for line, hot in enumerate(_views.hottest(table, 5).to_dicts(), start=3):
        text = clipped(hot["label"] or f"row {hot['row']}", 33)
        canvas.text(44, y + 32 + line * _LINE, _short(hot["count"] + hot["eval_count"]), align=1)
        canvas.text(52, y + 32 + line * _LINE, text)
    _heatmap(canvas, 298, y + 24, _views.grid_by_row(table, steps), ranked=False)
    _heatmap(canvas, 520, y + 24, _views.grid_by_popularity(table, steps), ranked=True)
    _drift(canvas, 750, y + 24, table, steps)


def _feature_lines(run: Run, names: dict[str, str]) -> list[tuple[str, ...]]:
    features = run.features().unique("feature", keep="first", maintain_order=True)
    lines: list[tuple[str, ...]] = []
    for line in features.drop_nulls("mean_length").head(_MOST_FEATURES).to_dicts():
        about, repeats = "" if line["duplication_exact"] else "≈", line["duplication"]
        lines.append(
            (
                clipped(names.get(line["feature"], line["feature"]), 40),
                f"{line['mean_batch_size']:,.0f}",
                f"{line['mean_stride']:,.0f}",
                f"{about}{line['mean_stride'] / repeats:,.0f}" if repeats else "-",
                f"{about}{repeats:.2f}x" if repeats else "-",
                f"{line['mean_length']:.2f}",
                f"{line['empty_share']:.1%}",
            )
        )
    first = "feature" + (
        f" ({len(lines)} of {len(features)})" if len(features) > len(lines) else ""
    )
    header = ("batch", "mean stride", "if deduplicated", "duplication", "bag length", "empty bags")
    return lines and [(first, *header), *lines]


def _finding_lines(run: Run) -> list[tuple[str, str]]:
    """Each line's severity, if a finding starts there, and its text."""
    found = findings(run._record)
    lines = [
        ("" if place else finding.severity, text)
        for finding in found[:_MOST_FINDINGS]
        for place, text in enumerate(wrap(finding.message, 138, max_lines=2, placeholder="…"))
    ]
    more = len(found) - _MOST_FINDINGS
    return [*lines, ("", f"{more:,} more in run.findings()")] if more > 0 else lines


def picture(run: Run | None) -> bytes:
    """A PNG to be shown `WIDTH` pixels wide. Its size does not grow with the run."""
    if run is None:
        canvas = Canvas(WIDTH, 34)
        canvas.text(12, 10, "recviz   waiting for a run to be written", size=1.25)
        return canvas.png()
    every = run._record.tables
    names = short_names(table.name for table in every)
    tables = sorted(every, key=lambda table: -table.lookups)[: _MOST_TABLES if run.steps else 0]
    features = _feature_lines(run, names)
    notes = [clipped(f"Note: {note}", 150) for note in run.notes[:_MOST_NOTES]]
    found = _finding_lines(run)
    top = 50 + len(found) * _LINE + 4 * bool(found)
    y = top + len(tables) * _TABLE_HEIGHT
    canvas = Canvas(WIDTH, y + (len(features) + len(notes) + 1) * _LINE)
    ranks = f"   ranks: {len(run._record.ranks):,}" if len(run._record.ranks) > 1 else ""
    canvas.text(12, 10, f"recviz   steps: {run.steps:,}   tables: {len(every):,}{ranks}", size=1.25)
    legend = "Colour is lookups per row per step, on a log scale; ≈ marks an estimate. "
    legend += f"The {len(tables)} busiest tables are shown. " if len(tables) < len(every) else ""
    canvas.text(12, 30, legend if tables else "No steps were recorded.", FAINT)
    canvas.text(WIDTH - 12, 12, "Static picture: run the notebook to explore", FAINT, align=1)
    for place, (severity, text) in enumerate(found):
        colour = _charts.BLUE if severity == "info" else _charts.RED
        canvas.text(12, 48 + place * _LINE, severity.upper(), colour)
        canvas.text(66, 48 + place * _LINE, text)
    for place, table in enumerate(tables):
        _table(canvas, top + place * _TABLE_HEIGHT, table, names[table.name], run.steps)
    canvas.area(12, y, WIDTH - 24, 0.5)[:] = rgb("#ccd2d9")
    for place, (name, *numbers) in enumerate(features):
        colour = INK if place else FAINT
        canvas.text(12, y + 8 + place * _LINE, name, colour)
        for column, number in enumerate(numbers):
            canvas.text(326 + column * 120, y + 8 + place * _LINE, number, colour, align=1)
    for place, note in enumerate(notes, start=len(features)):
        canvas.text(12, y + 10 + place * _LINE, note, _charts.RED)
    return canvas.png()
