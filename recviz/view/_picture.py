"""The static picture of a Run that a saved notebook keeps: its busiest tables and features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from textwrap import wrap
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from recviz._names import clipped, moment, short_names
from recviz.analysis import _frames, _views
from recviz.analysis._findings import Finding, shown
from recviz.count._summary import Summary, TableSummary
from recviz.view import _bins, _charts
from recviz.view._drawing import (
    BLANK,
    FAINT,
    INK,
    RULE,
    SCALE,
    WIDTH,
    as_png,
    draw_text,
    drawable_name,
    fill,
)

_STATIC = (
    "A static picture. For the live dashboard, run its cell again, or if a cell is still running, "
    "wait for it to end."
)
_MOST_TABLES, _MOST_FEATURES, _MOST_NOTES, _MOST_FINDINGS, _MOST_LINES = 4, 8, 3, 4, 30
_LINE, _TABLE_HEIGHT, _PLOT_WIDTH, _PLOT_HEIGHT = 15, 172, 176, 112
_VIRIDIS = ("#440154", "#472d7b", "#3b528b", "#2c728e", "#21918c", "#28ae80", "#5ec962", "#addc30")
_ANCHORS = np.array([ImageColor.getrgb(colour) for colour in (*_VIRIDIS, "#fde725")])
_SHADES = np.array([np.interp(np.linspace(0, 8, 32), range(9), tone) for tone in _ANCHORS.T]).T


def _short(number: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def _axes(
    image: Image.Image, x: int, y: int, title: str, ends: tuple[str, str], steps: int
) -> None:
    draw_text(image, x, y - _LINE, title, FAINT)
    draw_text(image, x - 3, y, ends[0], FAINT, align="r")
    draw_text(image, x - 3, y + _PLOT_HEIGHT - 10, ends[1], FAINT, align="r")
    for share, text, align in ((0, "0", "l"), (0.5, "step", "m"), (1, f"{steps:,}", "r")):
        draw_text(image, x + share * _PLOT_WIDTH, y + _PLOT_HEIGHT + 3, text, FAINT, align)
    fill(image, x, y, _PLOT_WIDTH, _PLOT_HEIGHT, BLANK)


def _cells(edges: np.ndarray, pixels: int) -> np.ndarray:
    """Which cell lies under each pixel of an axis."""
    centres = edges[0] + (np.arange(pixels) + 0.5) / pixels * (edges[-1] - edges[0])
    return np.searchsorted(edges, centres, side="right") - 1


def _heatmap(image: Image.Image, x: int, y: int, grid: _views.Grid, *, ranked: bool) -> None:
    grid = _bins.coarsen(grid, 64, 64)
    title = ("by popularity" if ranked else "by row id") + ("" if grid.exact else " (estimated)")
    ends = str(int(ranked)), _short(grid.row_edges[-1])
    _axes(image, x, y, title, ends, int(grid.step_edges[-1]))
    if not grid.lookups.any():
        return
    rate = _bins.log_rate(grid)
    low, high = _bins.colour_range(rate)
    shade = np.nan_to_num((rate - low).clip(0) / (high - low) * (len(_SHADES) - 1)).round()
    colours = np.where(
        np.isnan(rate)[..., None], ImageColor.getrgb(BLANK), _SHADES[shade.astype(int)]
    )
    bands = _cells(np.log1p(grid.row_edges) if ranked else grid.row_edges, _PLOT_HEIGHT * SCALE)
    columns = _cells(grid.step_edges, _PLOT_WIDTH * SCALE)
    fill(image, x, y, _PLOT_WIDTH, _PLOT_HEIGHT, colours[bands][:, columns])
    below = y + _PLOT_HEIGHT + 19
    fill(image, x + 48, below + 2, _PLOT_WIDTH - 96, 6, _SHADES[None])
    draw_text(image, x + 45, below, _charts.rate_text(low), FAINT, align="r")
    draw_text(image, x + _PLOT_WIDTH - 45, below, _charts.rate_text(high), FAINT)


def _drift(image: Image.Image, x: int, y: int, table: TableSummary, steps: int) -> None:
    points = [point for point in table.drift if np.isfinite(point.p99)]
    top = max((point.p99 for point in points), default=0.0)
    title = "drift (L2)" if all(point.exact for point in points) else "drift (L2, sampled rows)"
    _axes(image, x, y, title if points else "drift: not measured", (f"{top:.2g}", "0"), steps)
    if not top:
        return
    shades = (("p99", "#b9dff5"), ("p90", _charts.SKY), ("p50", _charts.BLUE))
    for place, (quantile, colour) in enumerate(shades):
        line = [(p.step / max(steps - 1, 1), getattr(p, quantile) / top) for p in points]
        outline = [(line[0][0], 0), *line, (1, line[-1][1]), (1, 0)]
        corners = [(x + at * _PLOT_WIDTH, y + (1 - up) * _PLOT_HEIGHT) for at, up in outline]
        ImageDraw.Draw(image).polygon([(a * SCALE, b * SCALE) for a, b in corners], colour)
        fill(image, x + 122 - place * 50, y + _PLOT_HEIGHT + 20, 8, 8, colour)
        draw_text(image, x + 133 - place * 50, y + _PLOT_HEIGHT + 19, quantile, FAINT)


def _table(image: Image.Image, y: int, table: TableSummary, name: str, steps: int) -> None:
    fill(image, 12, y, WIDTH - 24, 0.5, RULE)
    draw_text(image, 12, y + 8, clipped(name, 31), size=1.25)
    about, skew = "" if table.is_exact else "~", _views.skew(table)
    share = table.touched / max(table.rows, 1)
    draw_text(image, 12, y + 28, f"{table.rows:,} rows, {about}{share:.1%} touched", FAINT)
    draw_text(image, 12, y + 28 + _LINE, f"{table.lookups:,} lookups", FAINT)
    if skew is not None:
        draw_text(
            image, 12, y + 28 + 2 * _LINE, f"hottest 1% of rows take {about}{skew:.0%}:", FAINT
        )
    hot = table.row_stats[table.row_stats.hottest(5)]
    for line, label in enumerate(table.labels.texts(hot.row)):
        below = y + 32 + (line + 3) * _LINE
        draw_text(image, 44, below, _short(hot.lookups[line]), align="r")
        plain = (
            f"id {hot.raw_id[line]}" if table.traits.id_type == "int" else f"row {hot.row[line]}"
        )
        draw_text(image, 52, below, clipped(drawable_name(label, plain), 33))
    _heatmap(image, 298, y + 24, _views.grid_by_row(table), ranked=False)
    _heatmap(image, 520, y + 24, _views.grid_by_popularity(table), ranked=True)
    if table.dim:
        _drift(image, 750, y + 24, table, steps)


def _feature_lines(summary: Summary, names: dict[str, str]) -> list[tuple[str, ...]]:
    features: dict[str, dict[str, Any]] = {}
    for line in _frames.feature_records(_frames.by_call(summary.features)):
        features.setdefault(line["feature"], line)
    lines: list[tuple[str, ...]] = []
    for line in [f for f in features.values() if f["mean_length"] is not None][:_MOST_FEATURES]:
        about, repeats = "" if line["duplication_exact"] else "~", line["duplication"]
        lines.append(
            (
                _frames.short_feature(line["feature"], names),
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


def _finding_lines(found: list[Finding]) -> list[tuple[str, str]]:
    """Each line's severity, if a finding starts there, and its text."""
    lines = [
        ("" if place else finding.severity, text)
        for finding in found[:_MOST_FINDINGS]
        for place, text in enumerate(wrap(finding.message, 136, max_lines=2, placeholder="…"))
    ]
    more = len(found) - _MOST_FINDINGS
    return [*lines, ("", f"{more:,} more in run.findings()")] if more > 0 else lines


def grid_picture(title: str, grid: Sequence[Sequence[str]], notes: Sequence[str]) -> bytes:
    """A header and lines of text, of which the first column has names."""
    lines, more = grid[: _MOST_LINES + 1], len(grid) - 1 - _MOST_LINES
    notes = [*notes[:_MOST_NOTES], *[f"{more:,} more are in tables()."] * (more > 0)]
    size = WIDTH * SCALE, (44 + (len(lines) + len(notes)) * _LINE) * SCALE
    image = Image.new("RGB", size, "white")
    draw_text(image, 12, 10, title, size=1.25)
    _grid(image, 32, lines)
    for place, note in enumerate(notes, start=len(lines)):
        draw_text(image, 12, 36 + place * _LINE, clipped(f"Note: {note}", 150), _charts.RED)
    return as_png(image)


def _grid(image: Image.Image, y: int, lines: Sequence[Sequence[str]]) -> None:
    for place, (name, *numbers) in enumerate(lines):
        colour = INK if place else FAINT
        draw_text(image, 12, y + place * _LINE, clipped(name, 40), colour)
        for column, number in enumerate(numbers):
            draw_text(image, 326 + column * 120, y + place * _LINE, number, colour, align="r")


def picture(summary: Summary | None, by_table: Mapping[str, list[Finding]] | None = None) -> bytes:
    """A PNG to be shown `WIDTH` pixels wide. Its size does not grow with the run."""
    if summary is None:
        image = Image.new("RGB", (WIDTH * SCALE, 50 * SCALE), "white")
        draw_text(image, 12, 10, f"recviz   no run had been written on {moment()}", size=1.25)
        draw_text(image, 12, 30, _STATIC, FAINT)
        return as_png(image)
    every = summary.tables
    short = short_names(table.name for table in every)
    names = {
        name: drawable_name(short[name], f"table {at}") for at, name in enumerate(short, start=1)
    }
    tables = sorted(every, key=lambda table: -table.lookups)[: _MOST_TABLES if summary.steps else 0]
    features = _feature_lines(summary, names)
    notes = [clipped(f"Note: {note.text}", 150) for note in summary.notes[:_MOST_NOTES]]
    found = _finding_lines(shown(summary, by_table))
    top = 50 + _LINE + len(found) * _LINE + 4 * bool(found)
    y = top + len(tables) * _TABLE_HEIGHT
    image = Image.new(
        "RGB", (WIDTH * SCALE, (y + (len(features) + len(notes) + 1) * _LINE) * SCALE), "white"
    )
    ranks = f"   ranks: {len(summary.ranks):,}" if len(summary.ranks) > 1 else ""
    draw_text(
        image,
        12,
        10,
        f"recviz   steps: {summary.steps:,}   tables: {len(every):,}{ranks}",
        size=1.25,
    )
    legend = "Colour is lookups per row per step, on a log scale; ~ marks an estimate. "
    legend += f"The {len(tables)} busiest tables are shown. " if len(tables) < len(every) else ""
    draw_text(image, 12, 30, _STATIC, FAINT)
    draw_text(image, 12, 30 + _LINE, legend if tables else "No step had run by then.", FAINT)
    if summary.time:
        draw_text(image, WIDTH - 12, 10, f"as of {moment(summary.time)}", align="r", size=1.25)
    for place, (severity, text) in enumerate(found):
        colour = _charts.BLUE if severity == "info" else _charts.RED
        draw_text(image, 12, 63 + place * _LINE, severity.upper(), colour)
        draw_text(image, 74, 63 + place * _LINE, text)
    for place, table in enumerate(tables):
        _table(image, top + place * _TABLE_HEIGHT, table, names[table.name], summary.steps)
    fill(image, 12, y, WIDTH - 24, 0.5, RULE)
    _grid(image, y + 8, features)
    for place, note in enumerate(notes, start=len(features)):
        draw_text(image, 12, y + 10 + place * _LINE, note, _charts.RED)
    return as_png(image)
