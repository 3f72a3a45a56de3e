"""Hashes that choose samples of rows.

Saved runs hold samples chosen by these, so changing one changes the format. `_native/loops.c`
has them too.
"""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

# An int64 numpy array or torch tensor. Products wrap around.
_Ints = TypeVar("_Ints", bound=Any)

# Odd 64-bit multipliers with well-spread bits, as signed integers.
SPREAD = -0x61C8864680B583EB
_MIX = (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def mix(values: _Ints) -> _Ints:
    """A 64-bit hash of each value, with every output bit depending on every input bit."""
    hashed = values + 1
    for multiplier in (SPREAD, *_MIX):
        hashed *= multiplier
        high = hashed >> 32
        high &= 0xFFFFFFFF
        hashed ^= high
    return hashed


def in_sample(rows: np.ndarray, halvings: int | np.ndarray) -> np.ndarray:
    """A fixed pseudo-random 2**-halvings of all rows. Each sample lies within the one before."""
    if isinstance(halvings, int) and not halvings:
        return np.ones(len(rows), bool)
    return np.asarray(mix(rows) & ((1 << halvings) - 1) == 0)


def in_trace(rows: np.ndarray, halvings: int) -> np.ndarray:
    """Like `in_sample`, by a hash cheap enough to apply to every lookup."""
    # The top of the range, because zero would always take row 0, which is often special.
    return rows * SPREAD >= (1 << 63) - (1 << (64 - halvings))
