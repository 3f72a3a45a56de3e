"""The loops of `loops.c`, if installing could compile them.

Callers ask `built` first. Arrays are passed by `address`, and must be contiguous.
"""

from __future__ import annotations

import ctypes
import mmap
import zlib
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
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


def integers(names: str) -> list[tuple[str, Any]]:
    """Fields of a structure of `loops.c`, where addresses are integers too."""
    return [(name, ctypes.c_int64) for name in names.split()]


class Struct(ctypes.Structure):
    """A structure of `loops.c`. A field `x_at` has the address of the attribute `x`."""

    def link(self, *names: str) -> None:
        """Bring the addresses of these attributes up to date."""
        for name in names:
            value = getattr(self, name)
            is_array = isinstance(value, np.ndarray)
            setattr(self, f"{name}_at", address(value) if is_array else ctypes.addressof(value))

    def __deepcopy__(self, memo: dict[int, Any]) -> Struct:
        copy = memo[id(self)] = type(self).from_buffer_copy(self)
        for name, value in vars(self).items():
            setattr(copy, name, None if isinstance(value, mmap.mmap) else deepcopy(value, memo))
        copy.link(*(name for name in vars(self) if hasattr(self, f"{name}_at")))
        return copy


def _bind(name: str, arguments: int, *, keeps_gil: bool = False) -> Callable[..., int]:
    """Every argument and result is a 64-bit integer.

    A hook's calls keep the GIL, since another thread could hold on to it for 5 ms.
    """
    kind = ctypes.PYFUNCTYPE if keeps_gil else ctypes.CFUNCTYPE
    function: Any = _library and kind(*[ctypes.c_int64] * (1 + arguments))((name, _library))
    return function


find = _bind("find", 4)
enter = _bind("enter", 2)
insert = _bind("insert", 5)
claim = _bind("claim", 7)
unclaimed = _bind("unclaimed", 6, keeps_gil=True)
mark = _bind("mark", 5, keeps_gil=True)
unmark = _bind("unmark", 3)
gather = _bind("gather", 7, keeps_gil=True)
fingerprint = _bind("fingerprint", 9)
count = _bind("count", 7)
sample = _bind("sample", 4)
hash_bags = _bind("hash_bags", 4)
previous_of = _bind("previous_of", 3)
reuse_distances = _bind("reuse_distances", 5)
trace_exit: Any = _library and _library.trace_exit
