"""Keeps locks usable in a forked child, where the thread that held one would never release it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable
from typing import Any, Protocol


class Locked(Protocol):
    def locks(self) -> Iterable[Any]:
        """In the order in which they may be taken."""


guarded: weakref.WeakSet[Locked] = weakref.WeakSet()
_held: list[Any] = []


def _before() -> None:
    for owner in list(guarded):
        for lock in owner.locks():
            lock.acquire()
            _held.append(lock)


def _after() -> None:
    while _held:
        _held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
