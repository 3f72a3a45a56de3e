"""The one kind of thread that recviz has: it does a job again and again, and ends with Python."""

from __future__ import annotations

import atexit
import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic

# Seconds that exiting waits for jobs under way, all together. Those that use torch are far
# shorter, and must end: Python aborts if a thread returns from torch while it shuts down. A job
# that is stuck on a disk is abandoned.
_PATIENCE = 3.0

_repeaters: weakref.WeakSet[Repeater] = weakref.WeakSet()
_exiting = threading.Event()


class Repeater:
    """Calls the method `job`, which returns the seconds to rest, or None to rest until woken.

    The thread starts at the first `wake`, and again at the first in a forked child. It keeps
    neither the job's owner nor this object alive, and ends with them.
    """

    def __init__(self, name: str, job: Callable[[], float | None]) -> None:
        self._name = f"recviz {name}"
        self._job = weakref.WeakMethod(job)  # type: ignore[arg-type]
        self._thread: threading.Thread | None = None
        self._calls: SimpleQueue[float | None] = SimpleQueue()
        self.stopped = False

    def wake(self, after: float = 0.0) -> None:
        """Do the job in `after` seconds, in place of the rest that it asked for."""
        if self.stopped or _exiting.is_set():
            return
        if self._thread is None or not self._thread.is_alive():
            self._calls = SimpleQueue()
            weakref.finalize(self, self._calls.put, None).atexit = False
            thread = threading.Thread(None, _run, self._name, (self._job, self._calls), daemon=True)
            with suppress(RuntimeError):  # No thread is to be had. Callers get by without.
                thread.start()
                self._thread = thread
                _repeaters.add(self)
        self._calls.put(after)

    def stop(self) -> None:
        """The job may still be under way, but will not start again."""
        self.stopped = True
        self._calls.put(None)


def is_repeater() -> bool:
    """Whether this thread is one of recviz's own."""
    return threading.current_thread().name.startswith("recviz ")


def _run(
    job: weakref.WeakMethod[Callable[[], float | None]], calls: SimpleQueue[float | None]
) -> None:
    rest: float | None = None
    while True:
        try:
            while (rest := calls.get(timeout=rest)) is not None:
                pass
            return
        except Empty:
            pass
        method = job()
        if method is None:
            return
        try:
            rest = method()
        except Exception:
            logging.getLogger("recviz").exception("A job of recviz's failed")
            rest = 1.0
        del method


@atexit.register
def _stop_all() -> None:
    _exiting.set()
    deadline, repeaters = monotonic() + _PATIENCE, list(_repeaters)
    for repeater in repeaters:
        repeater.stop()
    for repeater in repeaters:
        if repeater._thread is not None:
            repeater._thread.join(max(0.0, deadline - monotonic()))
