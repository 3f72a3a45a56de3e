"""Text and boxes on a static picture."""

from __future__ import annotations

import io
import re
from functools import cache
from unicodedata import combining, normalize

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH = 940
INK, FAINT, RULE, BLANK = "#1f2933", "#66707c", "#ccd2d9", "#f1f3f5"
# Device pixels per CSS pixel, for sharp text on dense screens. Positions are in CSS pixels.
SCALE = 2
_PUNCTUATION = str.maketrans("‘’“”–—×≈", "''\"\"--x~")


@cache
def _font(size: float) -> ImageFont.ImageFont | ImageFont.FreeTypeFont:
    return ImageFont.load_default(round(11 * size * SCALE))


def _drawable(text: str) -> str:
    """Pillow's own font has ASCII letters alone, so accents go, and other scripts are left out."""
    bare = "".join(c for c in normalize("NFKD", " ".join(text.splitlines())) if not combining(c))
    return re.sub(r"[^ -~]+( +[^ -~]+)*", "...", bare.translate(_PUNCTUATION))


def drawable_name(text: str | None, instead: str) -> str:
    """`text` if all of it can be drawn. Otherwise `instead`, with whatever is left to read."""
    rest = _drawable(text or "")
    if text and "..." not in rest.removesuffix("..." if text.endswith("…") else ""):
        return rest
    return f"{instead} {rest}" if re.search(r"\w", rest) else instead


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
    draw, place = ImageDraw.Draw(image), (x * SCALE, (y - 2) * SCALE)
    draw.text(place, _drawable(text), colour, _font(size), anchor=f"{align}a")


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
