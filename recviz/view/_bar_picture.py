"""A static picture of a plotly figure whose panels have horizontal bars, side by side."""

from __future__ import annotations

import re
from collections import Counter
from html import unescape
from typing import Any

from PIL import Image

from recviz.view._drawing import BLANK, FAINT, INK, RULE, SCALE, WIDTH, as_png, draw_text, fill

_LEFT, _TOP, _LINE = 190, 70, 21


def _bare(markup: str) -> str:
    return unescape(re.sub("<[^>]*>", "", markup)).replace("±", "+/-")


def bar_picture(figure: Any) -> bytes:
    """A PNG to be shown `WIDTH` pixels wide."""
    layout = figure.layout
    bottom = _TOP + len(layout.yaxis.ticktext) * _LINE
    image = Image.new("RGB", (WIDTH * SCALE, (bottom + 36) * SCALE), "white")

    def across(share: float) -> float:
        return _LEFT + share * (WIDTH - _LEFT - 12)

    def place(axis: str, x: float) -> float:
        (start, end), (low, high) = (layout[f"xaxis{axis[1:]}"][k] for k in ("domain", "range"))
        return across(start + (end - start) * (x - low) / (high - low))

    title, _, remark = layout.title.text.partition("<br>")
    draw_text(image, 12, 10, _bare(title), size=1.25)
    draw_text(image, 12, 30, _bare(remark), FAINT)
    for start, end in (axis.domain for axis in figure.select_xaxes()):
        fill(image, across(start), _TOP, across(end) - across(start), bottom - _TOP, BLANK)
    for y, tick in enumerate(layout.yaxis.ticktext):
        draw_text(image, _LEFT - 4, _TOP + y * _LINE + 6, _bare(tick).strip(), align="r")
    for y in {rule.y0 for rule in layout.shapes}:
        fill(image, 12, _TOP + (y + 0.5) * _LINE, WIDTH - 24, 0.5, RULE)
    stacked, key = Counter[tuple[str, int]](), _LEFT
    for bars in figure.data:
        for at, (x, y) in enumerate(zip(bars.x, bars.y, strict=True)):
            start, height = stacked[bars.xaxis, y], _LINE * bars.width[at]
            left, right = sorted(place(bars.xaxis, end) for end in (start, start + (x or 0)))
            top = _TOP + (y + 0.5) * _LINE - height / 2
            fill(image, left, top, max(right - left, 0.5 * bool(x)), height, bars.marker.color)
            stacked[bars.xaxis, y] += x or 0
            if x and bars.error_x.array and (error := bars.error_x.array[at]):
                left, right = (place(bars.xaxis, x + side * error) for side in (-1, 1))
                fill(image, left, top + height / 2, right - left, 0.5, INK)
        if bars.showlegend:
            fill(image, key, bottom + 14, 9, 9, bars.marker.color)
            draw_text(image, key + 13, bottom + 13, bars.name)
            key += 40 + 6 * len(bars.name)
    for note in layout.annotations:
        if note.xref == "paper":
            draw_text(image, across(note.x), _TOP - 17, _bare(note.text), align="m")
        else:
            draw_text(image, place(note.xref, note.x) + 4, _TOP + note.y * _LINE + 6, note.text)
    return as_png(image)
