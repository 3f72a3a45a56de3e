"""Where a compressed model's bytes went, in words and as a figure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from recviz._names import clipped, format_bytes
from recviz.analysis._worth import counts_text
from recviz.view._charts import BLUE, GREEN, ORANGE, SKY, plain
from recviz.view._report import beside, lay_out

if TYPE_CHECKING:
    import plotly.graph_objects as go

_MOST_TABLES = 24
_KINDS = MEAN, FEW, MORE, WHOLE, INDEX = (
    *("only a mean", "up to 1 bit a value", "more bits", "whole", "index and basis"),
)
_COLOURS = dict(zip(_KINDS, ("#d5dbe1", SKY, BLUE, GREEN, ORANGE), strict=True))


class Tier(NamedTuple):
    min_count: int
    max_count: int | None
    rows: int
    row_bytes: int
    # Of each dimension that it keeps.
    bits: list[int]

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes


class StoredTable(NamedTuple):
    name: str
    short: str
    dim: int
    bytes_before: int
    bytes: int
    # Empty if it is whole.
    tiers: list[Tier]
    why_whole: str | None

    @property
    def kept(self) -> str:
        if not self.tiers:
            return f"whole, as {self.why_whole}" if self.why_whole else "whole"
        if not (coded := [tier for tier in self.tiers if tier.bits]):
            return "a mean" if not self.tiers[1:] else f"{len(self.tiers)} means"
        each = [len(tier.bits) for tier in coded], [sum(tier.bits) for tier in coded]
        dims, bits = (counts_text(min(numbers), max(numbers)) for numbers in each)
        share = sum(t.rows for t in coded) / sum(t.rows for t in self.tiers)
        rest = f" for {share:.1%} of rows, and a mean for the rest" * (coded != self.tiers)
        return f"{dims} of {self.dim} dimensions in {bits} bits{rest}"

    def pieces(self) -> list[tuple[str, float, int, str]]:
        """Each one's kind, its bytes before and after, and what it is."""
        if not self.tiers:
            return [(WHOLE, self.bytes_before, self.bytes, self.kept)]
        row_bytes = self.bytes_before / sum(tier.rows for tier in self.tiers)
        pieces: list[Any] = [
            (
                MEAN if not t.bits else FEW if 8 * t.row_bytes <= self.dim else MORE,
                *(t.rows * row_bytes, t.bytes),
                f"{t.rows:,} rows with {counts_text(t.min_count, t.max_count)} lookups, "
                f"{len(t.bits)} dimensions in {sum(t.bits)} bits",
            )
            for t in reversed(self.tiers)
        ]
        return [*pieces, (INDEX, 0, self.bytes - sum(t.bytes for t in self.tiers), INDEX)]


def figure(every: Sequence[StoredTable]) -> go.Figure:
    import plotly.graph_objects as go
    from plotly.subplots import make_subplots

    from recviz.view._plots import titled

    tables = sorted(every, key=lambda table: -table.bytes_before)[:_MOST_TABLES]
    sides = [[t.bytes_before for t in every], [t.bytes for t in every]]
    titles = [
        f"{a}: {format_bytes(sum(b))}" for a, b in zip(("Before", "After"), sides, strict=True)
    ]
    result = make_subplots(1, 2, shared_yaxes=True, subplot_titles=titles, horizontal_spacing=0.02)
    result.update_annotations(font_size=13)
    pieces: list[Any] = [(y, *piece) for y, table in enumerate(tables) for piece in table.pieces()]
    for column in (1, 2):
        for kind in (WHOLE, MORE, FEW, MEAN, INDEX):
            if some := [piece for piece in pieces if piece[1] == kind]:
                sizes = [piece[1 + column] for piece in some]
                bar = go.Bar(
                    x=sizes,
                    y=[piece[0] for piece in some],
                    hovertext=[plain(f"{format_bytes(p[1 + column])}, {p[4]}") for p in some],
                    **{"name": kind, "legendgroup": kind, "showlegend": column == 2},
                    **{"orientation": "h", "hoverinfo": "text", "width": [0.7] * len(some)},
                    marker={"color": _COLOURS[kind], "line": {"color": "white", "width": 0.5}},
                )
                result.add_trace(bar, 1, column)
        totals = [table.bytes if column == 2 else table.bytes_before for table in tables]
        for y, total in enumerate(totals):
            beside(result, column, total, y, format_bytes(total))
        result.update_xaxes(col=column, range=[0, 1.25 * max(totals)], visible=False)
    ticks = [plain(clipped(table.short, 32)) for table in tables]
    lay_out(result, ticks, "stack", line=30, below=55, gap=10)
    cut = f"The {len(tables)} largest of {len(every):,} are shown." if every[len(tables) :] else ""
    return titled(
        result,
        "Where the bytes went",
        "Colour is what rows keep. Each side has its own scale.",
        cut,
    )
