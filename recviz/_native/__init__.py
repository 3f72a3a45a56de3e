"""The loops of `loops.c`, if installing could compile them.

Callers ask `built` first. Arrays are passed by `address`, and must be contiguous.
"""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import numpy as np

_HERE = Path(__file__).parent


def _load() -> ctypes.CDLL | None:
    for suffix in EXTENSION_SUFFIXES:
        with suppress(OSError, AttributeError):
            found = ctypes.CDLL(str(_HERE / f"_loops{suffix}"))
            found.source_checksum.restype = ctypes.c_int64
            # An editable install keeps its build when the source changes under it.
            fresh = found.source_checksum() == zlib.crc32((_HERE / "loops.c").read_bytes())
            if fresh and ctypes.sizeof(ctypes.c_void_p) == 8:
                return found
    return None


_library = _load()
built = _library is not None


def address(array: np.ndarray) -> int:
    if not array.flags.c_contiguous:
        raise TypeError("Expected a contiguous array.")
    return int(array.ctypes.data)


def _bind(name: str, arguments: int) -> Callable[..., int]:
    """Every argument and result is a 64-bit integer. A call lets go of the GIL."""
    function: Any = getattr(_library, name, None)
    if function is not None:
        function.argtypes, function.restype = [ctypes.c_int64] * arguments, ctypes.c_int64
    return function


find = _bind("find", 4)
enter = _bind("enter", 2)
touch = _bind("touch", 2)
claim = _bind("claim", 7)
mark = _bind("mark", 5)
unmark = _bind("unmark", 3)
gather = _bind("gather", 7)
count = _bind("count", 7)
previous_of = _bind("previous_of", 3)
reuse_distances = _bind("reuse_distances", 5)
