"""Text and boxes on a static picture."""

from __future__ import annotations

import io
import re
from contextlib import suppress
from functools import cache
from typing import Any
from unicodedata import bidirectional, category, normalize

import numpy as np
from PIL import Image, ImageDraw, ImageFont, features

WIDTH = 940
INK, FAINT, RULE, BLANK = "#1f2933", "#66707c", "#ccd2d9", "#f1f3f5"
# Device pixels per CSS pixel, for sharp text on dense screens. Positions are in CSS pixels.
SCALE = 2
_PUNCTUATION = str.maketrans({**dict(zip("‘’“”–—×≈", "''\"\"--x~", strict=True)), "…": "..."})
# Pillow's own font has ASCII alone. It finds these by name on Linux, macOS or Windows.
_WIDER_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc")


@cache
def _fonts(size: float) -> list[Any]:
    fonts = [ImageFont.load_default(round(11 * size * SCALE))]
    for name in _WIDER_FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, round(10 * size * SCALE)))
    return fonts


@cache
def _has(font: Any, letter: str) -> bool:
    """Scripts that join or run leftwards come out wrong without Pillow's layout engine."""
    needs_layout = bidirectional(letter) in ("R", "AL") or category(letter).startswith("M")
    if needs_layout and not features.check("raqm"):
        return False
    return letter == " " or bytes(font.getmask(letter)) != bytes(font.getmask("\uffff"))


def _plain(text: str) -> str:
    return normalize("NFKC", " ".join(text.splitlines()).translate(_PUNCTUATION))


def _font_for(text: str, size: float = 1) -> Any:
    letters = {letter for letter in _plain(text) if not " " <= letter <= "~"}
    fonts = _fonts(size)[bool(letters) :]
    return next((font for font in fonts if all(_has(font, letter) for letter in letters)), None)


def drawable_name(text: str | None, instead: str) -> str:
    """`text` if some font has all of it."""
    return text if text and _font_for(text) else instead


def draw_text(
    image: Image.Image,
    x: float,
    y: float,
    text: str,
    colour: str = INK,
    align: str = "l",
    size: float = 1,
) -> None:
    """`align` is "l", "m" or "r"."""
    place = x * SCALE, (y - 2) * SCALE + _fonts(size)[0].getmetrics()[0]
    if not (font := _font_for(text := _plain(text), size)):
        text, font = re.sub(r"(\w*[^ -~]\w* ?)+", "[...]", text), _fonts(size)[0]
    ImageDraw.Draw(image).text(place, text, colour, font, anchor=f"{align}s")


def fill(
    image: Image.Image, x: float, y: float, width: float, height: float, paint: str | np.ndarray
) -> None:
    """With one colour, or with [height, width, 3] colours, stretched to fit."""
    left, top, right, bottom = (round(v * SCALE) for v in (x, y, x + width, y + height))
    if isinstance(paint, str):
        image.paste(paint, (left, top, right, bottom))
    else:
        size = right - left, bottom - top
        cells = Image.fromarray(paint.astype(np.uint8)).resize(size, Image.Resampling.NEAREST)
        image.paste(cells, (left, top))


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "png")
    return file.getvalue()
