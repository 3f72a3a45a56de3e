"""A small stroke font, so that a labelled picture needs neither a font file nor Pillow."""

from __future__ import annotations

from functools import cache
from unicodedata import combining, normalize

import numpy as np

# A glyph is strokes apart by spaces, and a stroke is points of two digits: x from 0 to 4, then y
# downwards, with capitals from 0, small letters from 2, the baseline at 6 and descenders to 8.
_O, _BOWL, _C = "103041453616050110", "123243453616050312", "4332120305163645"
_GLYPHS = {
    "A": "062046 1434", "B": "06003041423303 3344453606", "C": "4130100105163645",
    "D": "00304145360600", "E": "40000646 0333", "F": "400006 0333", "G": "41301001051636454323",
    "H": "0006 4046 0343", "I": "1030 2026 1636", "J": "204045361605", "K": "0006 401346 0313",
    "L": "000646", "M": "0600234046", "N": "06004640", "O": _O, "P": "06003041423303",
    "Q": _O + " 2547", "R": "06003041423303 2346", "S": "413010010213334445361605",
    "T": "0040 2026", "U": "000516364540", "V": "002640", "W": "0016223640", "X": "0046 4006",
    "Y": "002340 2326", "Z": "00400646",
    "a": "12324346 441405163645", "b": "0006 0312324345361605", "c": _C, "d": "4046 " + _C,
    "e": "044443321203051636", "f": "40302126 1242", "g": "42473818 " + _C, "h": "0006 0312324346",
    "i": "122226 1636 2020", "j": "2232372818 3030", "k": "0006 421446 0414", "l": "1020253646",
    "m": "0602324346 2226", "n": "0206 0312324346", "o": _BOWL, "p": "0208 0312324345361605",
    "q": "4248 " + _C, "r": "1216 13223243", "s": "4212031434453606", "t": "10152636 0232",
    "u": "0205163645 4246", "v": "022642", "w": "0216233642", "x": "0246 4206",
    "y": "0226 42261808", "z": "02420646",
    "0": _O + " 2323", "1": "112026 1636", "2": "01103041420646",
    "3": "01103041423323 334445361605",
    "4": "36300444", "5": "400003334445361605", "6": "3010010516364544 443303", "7": "004016",
    "8": "1302011030414233 3313040516364544 4433", "9": "163645413010010213 1343",
    " ": "", ".": "2626", ",": "2617", ":": "2323 2626", ";": "2323 2617", "-": "1333",
    "_": "0747", "/": "4006", "\\": "0046", "|": "2027", "(": "30212637", ")": "10212617",
    "[": "30101737", "]": "10303717", "{": "302122132426 2637", "}": "102122332426 2617",
    "<": "410345", ">": "014305", "=": "0242 0444", "+": "0343 2125", "*": "1135 3115 0343",
    "%": "4006 0010110100 3545463635", "#": "1016 3036 0242 0444", "'": "2021", "`": "1021",
    '"': "1011 3031", "!": "2024 2626", "?": "01103041422324 2626", "~": "04133443",
    "^": "122032", "&": "4611203104051626 2644", "$": "4111021333443505 2026",
    "@": "3616050110304144242242", "…": "0606 2626 4646", "≈": "03123342 05143544",
}  # fmt: skip
_UNKNOWN = "0141460601"

# In grid units.
_ADVANCE, _HEIGHT = 5.6, 11.0
_SQUEEZE, _PEN = 0.9, 0.4


@cache
def _glyph(strokes: str, unit: float) -> np.ndarray:
    height, width = round(_HEIGHT * unit), round(_ADVANCE * unit)
    y, x = np.mgrid[:height, :width]
    pixels = x + 1j * y
    distance = np.full(pixels.shape, np.inf)
    for stroke in strokes.split():
        digits = np.array(list(stroke), dtype=int)
        # Points land on whole pixels, which keeps upright and level strokes sharp.
        points = np.round((digits[::2] * _SQUEEZE + 0.7 + 1j * (digits[1::2] * 1.15 + 0.7)) * unit)
        for start, line in zip(points, np.diff(points), strict=False):
            along = ((pixels - start) / line).real.clip(0, 1) if line else 0
            gap = abs(pixels - start - along * line) - (0 if line else _PEN * unit / 2)
            distance = np.minimum(distance, gap)
    return (_PEN * unit + 0.5 - distance).clip(0, 1)


def ink(text: str, unit: float) -> np.ndarray:
    """The coverage, from 0 to 1, of a line of text at `unit` pixels per grid unit.

    Accents are dropped, and other characters beyond ASCII become boxes.
    """
    letters = "".join(c if c in _GLYPHS else normalize("NFKD", c) for c in text or " ")
    shapes = [_GLYPHS.get(c, _UNKNOWN) for c in letters if not combining(c)]
    return np.hstack([_glyph(shape, unit) for shape in shapes or [""]])
