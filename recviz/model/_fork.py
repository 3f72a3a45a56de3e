"""What a fork does to a tracker: its locks are copied, and the child's calls stay in the child."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from recviz.model._adapters._base import Source


class Locked(Protocol):
    def locks(self) -> Iterable[Any]:
        """In the order in which they may be taken."""


# A lock that another thread holds at a fork would never be released in the child.
guarded: weakref.WeakSet[Locked] = weakref.WeakSet()
_held: list[Any] = []
_parents: weakref.WeakSet[Children] = weakref.WeakSet()


def _before() -> None:
    for owner in list(guarded):
        for lock in owner.locks():
            lock.acquire()
            _held.append(lock)


def _after() -> None:
    while _held:
        _held.pop().release()


def _after_in_child() -> None:
    _after()
    for children in _parents:
        children.is_child = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)


class Children:
    """Tells a process which sources the processes forked from it have called."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.is_child = False
        self._places = {source: place for place, source in enumerate(sources)}
        self._shared = mmap.mmap(-1, len(sources) + 1)
        _parents.add(self)

    def note(self, source: Source) -> None:
        self._shared[self._places[source]] = 1

    def take(self) -> list[Source]:
        """Those since the last call."""
        if self.is_child or self._shared.find(b"\1") < 0:
            return []
        called = [source for source, place in self._places.items() if self._shared[place]]
        for source in called:
            self._shared[self._places[source]] = 0
        return called
