"""Text, boxes and lines on a white bitmap, and that bitmap as a PNG."""

from __future__ import annotations

import struct
import zlib

import numpy as np

from recviz.plots._font import ink

# Device pixels per CSS pixel, for sharp text on dense screens.
_SCALE = 2
INK, FAINT = "#1f2933", "#66707c"


def rgb(colour: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(colour[1:]), np.uint8)


class Canvas:
    """Positions and sizes are CSS pixels from the top left. A letter of size 1 is 6 wide."""

    def __init__(self, width: int, height: int) -> None:
        self._pixels = np.full((height * _SCALE, width * _SCALE, 3), 255, np.uint8)

    def area(self, x: float, y: float, width: float, height: float) -> np.ndarray:
        """A writable view of a rectangle's device pixels."""
        left, top, right, bottom = (round(v * _SCALE) for v in (x, y, x + width, y + height))
        return self._pixels[top:bottom, left:right]

    def text(
        self, x: float, y: float, text: str, colour: str = INK, align: float = 0, size: float = 1
    ) -> None:
        """`align` is 0 for text that starts at x, 0.5 for centred, 1 for text that ends there."""
        cover = ink(text, 1.07 * size * _SCALE)
        height, width = np.divide(cover.shape, _SCALE)
        area = self.area(max(0, x - align * width), y, width, height)
        cover = cover[: area.shape[0], : area.shape[1], None]
        # Few shades keep the PNG small.
        area[:] = area + (cover * 4).round() / 4 * (rgb(colour) - area.astype(float))

    def png(self) -> bytes:
        def chunk(body: bytes) -> bytes:
            return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

        height, width, _ = self._pixels.shape
        # Each line starts with the byte that says it is not filtered.
        lines = np.pad(self._pixels.reshape(height, -1), ((0, 0), (1, 0)))
        header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
        chunks = (header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND")
        return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))
