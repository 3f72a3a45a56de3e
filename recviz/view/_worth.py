"""What `ablate` returns, and its figure."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from math import floor, isfinite, log10
from typing import TYPE_CHECKING, Any

import polars as pl

from recviz._names import clipped, format_bytes, printable, resolve
from recviz.analysis._text import aligned
from recviz.analysis._worth import VERDICTS, Effect, Gain, advice, effect_frame
from recviz.view._charts import BLUE, GREY, ORANGE, RED, plain
from recviz.view._report import Report, beside, lay_out

if TYPE_CHECKING:
    import plotly.graph_objects as go

# The figure has at most this many tables, and the bands of this many with this share of the bytes.
_MOST_TABLES, _MOST_OPENED, _OPENED_SHARE = 24, 6, 0.01
_COLOURS = dict(zip(VERDICTS, (BLUE, GREY, ORANGE, RED), strict=True))


def _gain_text(gain: Gain | None) -> str:
    if gain is None:
        return "-"
    return f"{gain.value:+.2g}" + (f" ± {gain.error:.1g}" if gain.error else "")


class Worth(Report):
    """What each table is worth. Display it for the picture and the advice.

    Attributes:
        loss: The held-out loss of the model as it is.
        notes: What was left out, and how far the loss can be trusted.
    """

    def __init__(
        self,
        tables: Sequence[Effect],
        measure_bands: Callable[[Sequence[str]], dict[str, list[Effect]]],
        loss: float,
        notes: Sequence[str],
        repeated: Container[str],
        is_alone: bool,
    ) -> None:
        self._tables, self._measure_bands, self._is_alone = tables, measure_bands, is_alone
        self._bands: dict[str, list[Effect]] = {}
        self.loss, self.notes, self._repeated = loss, tuple(notes), repeated

    def tables(self) -> pl.DataFrame:
        """A line per table, or per `field` of a table that has several.

        `gain` is how much the held-out loss rises when its rows are replaced by their mean, and
        `train_gain` the same for the training loss. `gain_error` is one standard error, or null if
        the loss is one steady number. Beyond noise, a gain makes the `verdict` "needed" and a fall
        "harmful", or "memorised" if training gains. Otherwise it is "no effect".

        Columns: `table, rows, bytes, gain, gain_error, train_gain, verdict, field`.
        """
        return effect_frame(self._tables).drop("min_count", "max_count")

    def bands(self, tables: str | Iterable[str] | None = None) -> pl.DataFrame:
        """As `tables`, for the rows with `min_count` to `max_count` training lookups.

        Bands are measured when they are first asked for, so leave the model as it is until then,
        and on several ranks ask on each. Their gains need not add up to their table's.

        Args:
            tables: Tables or fields. By default, those with an effect on either loss.
        """
        chosen = [effect for effect in self._tables if effect.matters]
        if tables is not None:
            known = {name: () for e in self._tables for name in (e.table, e.field) if name}
            names = {resolve(n, known) for n in ([tables] if isinstance(tables, str) else tables)}
            chosen = [effect for effect in self._tables if names & {effect.table, effect.field}]
        self._open(chosen)
        return effect_frame([band for effect in chosen for band in self._bands[effect.name]])

    def _open(self, tables: Iterable[Effect]) -> None:
        if new := [effect.name for effect in tables if effect.name not in self._bands]:
            self._bands |= self._measure_bands(new)

    @property
    def advice(self) -> tuple[str, ...]:
        """What to do, from the tables and from those bands that have been measured."""
        return tuple(advice(self._tables, self._bands, self._repeated))

    def plot(self) -> go.Figure:
        """Bytes, gain and training gain, for each table and for the bands of the large ones that
        matter. On several ranks, it has only the bands that `bands()` has measured.
        """
        ranked = sorted(
            self._tables,
            key=lambda e: (not e.matters, -abs(e.gain.value) if e.matters else -e.bytes),
        )
        least = _OPENED_SHARE * sum(effect.bytes for effect in ranked)
        opened = [e for e in ranked[:_MOST_TABLES] if e.matters and e.bytes >= least][:_MOST_OPENED]
        if self._is_alone:
            self._open(opened)
        bands = {effect.name: self._bands.get(effect.name, []) for effect in opened}
        return _figure(ranked[:_MOST_TABLES], bands, self.loss, len(ranked))

    def _sentences(self) -> list[str]:
        return [*self.advice, *(f"Note: {note}" for note in self.notes)]

    def __repr__(self) -> str:
        grid = [("table", "size", "gain", "training gain", "verdict")] + [
            (e.name, format_bytes(e.bytes), _gain_text(e.gain), _gain_text(e.train_gain), e.verdict)
            for e in self._tables
        ]
        lines = [f"recviz Worth: held-out loss {self.loss:.4g}", *aligned(grid), *self._sentences()]
        return "\n".join(map(printable, lines))


def _gain_bars(lines: Sequence[tuple[int, Effect]], gains: Sequence[Any]) -> dict[str, Any]:
    errors = [2 * (gain.error or 0) for gain in gains]
    return {
        "x": [gain.value if isfinite(gain.value) else None for gain in gains],
        "y": [y for y, _ in lines],
        "error_x": {"array": errors, "thickness": 1, "width": 0, "color": "#333"},
        "hovertext": list(map(_gain_text, gains)),
    }


def _label(figure: go.Figure, column: int, gains: Sequence[Any], words: Sequence[str]) -> None:
    """Scale a panel to its gains, and write each beside its bar."""
    ends = [
        [g.value + side * 2 * (g.error or 0) if isfinite(g.value) else 0 for side in (-1, 1)]
        for g in gains
    ]
    low, high = min(0, *(end[0] for end in ends)), max(0, *(end[1] for end in ends))
    span = high - low or 1
    digits = max(2 - floor(log10(span / 1.5)), 0)
    for y, (gain, word) in enumerate(zip(gains, words, strict=True)):
        number = f"{round(gain.value, digits) + 0:+.{digits}f}"
        beside(figure, column, max(ends[y][1], 0), y, number + word)
    scale = [low - 0.04 * span, high + (0.75 if words[0] else 0.45) * span]
    figure.update_xaxes(col=column, range=scale, zerolinecolor="#66707c", zerolinewidth=1)


def _figure(
    tables: Sequence[Effect], bands: Mapping[str, Sequence[Effect]], loss: float, every: int
) -> go.Figure:
    import plotly.graph_objects as go
    from plotly.subplots import make_subplots

    from recviz.view._plots import titled

    lines: list[Effect] = []
    ticks, tops = [], []
    for table in sorted(tables, key=lambda effect: -effect.gain.value):
        tops.append(len(lines))
        parts = list(reversed(bands.get(table.name, ())))
        parts = parts if parts[1:] else []
        lines += [table, *parts]
        ticks.append(f"<b>{plain(clipped(table.name, 32))}</b>")
        ticks += [f"{p.counts} lookup{'s' * (p.max_count != 1)}" for p in parts]
    trains = tables[0].train_gain is not None
    titles = ["Size", "Gain on held-out data", "Gain on training data"][: 2 + trains]
    figure = make_subplots(
        1,
        len(titles),
        shared_yaxes=True,
        subplot_titles=titles,
        horizontal_spacing=0.02,
        column_widths=[1, 2, 1.1][: len(titles)],
    )
    for verdict, colour in _COLOURS.items():
        some = [(y, line) for y, line in enumerate(lines) if line.verdict == verdict]
        size = {
            "x": [line.bytes for _, line in some],
            "y": [y for y, _ in some],
            "hovertext": [f"{line.rows:,} rows" for _, line in some],
        }
        panels = [size, _gain_bars(some, [line.gain for _, line in some])]
        if trains:
            panels.append(_gain_bars(some, [line.train_gain for _, line in some]))
        for column, bars in enumerate(panels if some else (), start=1):
            bar = go.Bar(
                **bars,
                **{"name": verdict, "legendgroup": verdict, "showlegend": column == 1},
                **{"orientation": "h", "hoverinfo": "text+name"},
                marker={"color": colour, "line_width": 0},
                width=[0.8 if y in tops else 0.45 for y, _ in some],
            )
            figure.add_trace(bar, 1, column)
    figure.update_annotations(font_size=13)
    for y in tops[1:]:
        figure.add_hline(y - 0.5, line={"color": "#ccd2d9", "width": 1})
    gains = [line.gain for line in lines]
    _label(figure, 2, gains, [f"  {line.verdict}" for line in lines])
    if trains:
        _label(figure, 3, [line.train_gain for line in lines], [""] * len(lines))
    for y, line in enumerate(lines):
        beside(figure, 1, line.bytes, y, format_bytes(line.bytes))
    largest = max(line.bytes for line in lines)
    figure.update_xaxes(col=1, range=[0, 1.6 * largest], showticklabels=False, zeroline=False)
    figure.update_xaxes(showgrid=False, nticks=5)
    lay_out(figure, ticks, "overlay", line=21, below=65, gap=28)
    return titled(
        figure,
        "What each table is worth",
        f"Gain is how far the loss, now {loss:.4g}, rises when the table's mean replaces the rows.",
        "Thin lines are ±2 errors." if any(gain.error for gain in gains) else "",
        f"{len(tables)} of {every:,} tables are shown." if every > len(tables) else "",
    )
