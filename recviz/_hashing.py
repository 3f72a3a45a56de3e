"""Hashes that choose samples of rows. They give the same answers on numpy arrays and tensors.

Saved runs hold samples chosen by these, so changing one changes the format.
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


def in_sample(rows: _Ints, level: int) -> _Ints:
    """A fixed pseudo-random 2**-level of all rows. Each level lies within the one before."""
    return mix(rows) & ((1 << level) - 1) == 0


def in_trace(rows: _Ints, level: int) -> _Ints:
    """Like `in_sample` for a level from 1, by a hash cheap enough to apply to every lookup."""
    # The top of the range, because zero would always take row 0, which is often special.
    return rows * SPREAD >= (1 << 63) - (1 << (64 - level))


def previous_of(rows: np.ndarray) -> np.ndarray:
    """Where each entry's row last appeared, or -1."""
    bits = len(rows).bit_length()
    if int(rows.max(initial=0)) >> (63 - bits):
        rows = np.unique(rows, return_inverse=True)[1]
    # Sorting with the position in the low bits is several times faster than an argsort.
    keys = np.sort(rows << bits | np.arange(len(rows)))
    ranked, order = keys >> bits, keys & ((1 << bits) - 1)
    previous = np.full(len(rows), -1, np.int32)
    previous[order[1:]] = np.where(ranked[1:] == ranked[:-1], order[:-1], -1)
    return previous
