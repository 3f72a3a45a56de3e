"""The loops of `loops.c`, if installing could compile them.

Callers ask `serves` first, and otherwise do the same work in torch or numpy, as on a GPU.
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


def serves(tensor: Any) -> bool:
    """Whether the loops can read this tensor, once it is contiguous."""
    return built and tensor.is_cpu and type(tensor).__name__ == "Tensor"


def address(array: Any, itemsize: int) -> int:
    # Not by way of `Tensor.numpy`, after which the user could never resize that tensor again.
    if type(array) is np.ndarray:
        fits, start = array.flags.c_contiguous, array.ctypes.data
    else:
        fits, start = array.is_cpu and array.is_contiguous(), array.data_ptr()
    if not fits or array.itemsize != itemsize or (array.nbytes and not start):
        raise TypeError(f"Expected contiguous items of {itemsize} bytes on the CPU.")
    return int(start)


def _bind(name: str, itemsizes: str) -> Callable[..., int]:
    """`itemsizes` has a digit for each argument: the size of an array's items, or 0 for an int."""
    arrays = [(place, int(size)) for place, size in enumerate(itemsizes) if size != "0"]
    function: Any = getattr(_library, name, None)
    if function is not None:
        function.argtypes, function.restype = [ctypes.c_int64] * len(itemsizes), ctypes.c_int64

    def call(*arguments: Any) -> int:
        numbers = list(arguments)
        for place, size in arrays:
            numbers[place] = 0 if numbers[place] is None else address(numbers[place], size)
        result: int = function(*numbers)
        if result < 0:
            raise MemoryError
        return result

    return call


sampled = _bind("sampled", "8008")
find = _bind("find", "8804")
enter = _bind("enter", "80")
claim = _bind("claim", "80800")
count = _bind("count", "80808418844")
mark = _bind("mark", "8008")
unmark = _bind("unmark", "808")
gather = _bind("gather", "0000800")
narrow = _bind("narrow", "804")
run_sums = _bind("run_sums", "8808")
run_hashes = _bind("run_hashes", "88008")
histogram = _bind("histogram", "8808080")
traced = _bind("traced", "88008")
firsts = _bind("firsts", "8808")
previous_of = _bind("previous_of", "804")
reuse_distances = _bind("reuse_distances", "40808")
