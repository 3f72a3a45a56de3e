"""Whether a table's rows move while they are not looked up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recviz.count._summary import FOLLOWED, TYPICAL, RowHistory

_MOVED_SHARE, _MOVED_ROWS = 0.5, 3


class IdleMovement(NamedTuple):
    moved: int
    idle: int
    # Whether these rows had never been looked up, so that no momentum can have moved them.
    untouched: bool


def idle_movement(history: RowHistory, checkpoints: Sequence[int]) -> IdleMovement | None:
    """Over three checkpoints, since a late update or a loaded checkpoint moves a row once."""
    usable = (history.kind != FOLLOWED) & history.measured & np.isfinite(history.drift)
    keys = history.row * 2 + (history.kind == TYPICAL)
    first, second, third = (np.flatnonzero(usable & (history.step == step)) for step in checkpoints)
    third = third[history.last_step[third] <= checkpoints[0]]
    common, a, b = np.intersect1d(keys[third], keys[second], True, return_indices=True)
    _, both, c = np.intersect1d(common, keys[first], True, return_indices=True)
    first, second, third = first[c], second[b[both]], third[a[both]]
    drift, touched = history.drift, history.kind[third] == TYPICAL
    moved = (drift[first] != drift[second]) & (drift[second] != drift[third])
    for among, untouched in ((~touched, True), (touched, False)):
        some, out_of = int((moved & among).sum()), int(among.sum())
        if some >= _MOVED_ROWS and some >= _MOVED_SHARE * out_of:
            return IdleMovement(some, out_of, untouched)
    return None
