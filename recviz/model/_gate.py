"""Keeps a model's calls, on any thread, apart from writes to its weights."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, get_ident
from types import FrameType

from torch import nn

from recviz.model._wiring import Wiring, forget_compiled_code


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_call() -> FrameType | None:
    """The frame that lasts as long as the call whose hook is running."""
    names = ("_wrapped_call_impl", "compile_wrapper")
    return next((f for f in _stack(sys._getframe(1)) if f.f_code.co_name in names), None)


class Gate:
    """Calls run side by side. A write waits for those under way, and new ones wait for it.

    Ctrl-C skips the hook that ends a call, so a thread is inside only while its stack says so.
    """

    def __init__(self, model: nn.Module) -> None:
        self._open = Event()
        self._open.set()
        self._inside: dict[int, FrameType | None] = {}
        self.wiring = Wiring((), lambda *_: None, lambda *_: None)
        self.wiring.bracket(
            model, lambda _: self.enter(_module_call()), lambda: self.leave(_module_call())
        )
        forget_compiled_code()

    def _is_inside(self, thread: int) -> bool:
        frame = self._inside.get(thread)
        return frame is not None and frame in _stack(sys._current_frames().get(thread))

    def enter(self, frame: FrameType | None) -> bool:
        """Until `leave`, or until `frame` returns. Gives False if the thread was inside already."""
        if self._is_inside(thread := get_ident()):
            return False
        while True:
            self._inside[thread] = frame
            if self._open.is_set():
                return True
            del self._inside[thread]
            self._open.wait()

    def leave(self, frame: FrameType | None) -> None:
        if self._inside.get(get_ident()) is frame:
            self._inside.pop(get_ident(), None)

    @contextmanager
    def held(self, frame: FrameType) -> Iterator[None]:
        has_entered = self.enter(frame)
        try:
            yield
        finally:
            if has_entered:
                self.leave(frame)

    @contextmanager
    def closed(self) -> Iterator[None]:
        try:
            self._open.clear()
            while any(map(self._is_inside, set(self._inside) - {get_ident()})):
                time.sleep(0.0002)
            yield
        finally:
            self._open.set()
