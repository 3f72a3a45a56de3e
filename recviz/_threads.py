"""The one kind of thread that recviz has, and the futures by which others get its answers.

Neither takes a lock that its caller could be holding, so both are safe in a signal handler, and
Ctrl-C cannot leave either stuck. What runs on such a thread must take no such lock either.
"""

from __future__ import annotations

import atexit
import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, TypeVar

_Result = TypeVar("_Result")

# Seconds that exiting waits for jobs under way, all together. Those that use torch are far
# shorter, and must end: Python aborts if a thread returns from torch while it shuts down. A job
# that is stuck on a disk is abandoned.
_PATIENCE = 3.0
# Seconds for which a thread that waits for a future sleeps, before it looks for itself.
_LOOK_AGAIN = 0.05

_repeaters: weakref.WeakSet[Repeater] = weakref.WeakSet()

if TYPE_CHECKING:
    from functools import cached_property  # noqa: TID251
else:

    class cached_property:
        """Before Python 3.12, functools' has one lock for all instances of a class."""

        def __init__(self, method: Callable[[Any], Any]) -> None:
            self._method, self.__doc__ = method, method.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._method.__name__, self._method(instance))


class _Bell:
    """Wakes one thread, now or when it next waits. Ringing never waits.

    An Event's `set` takes a lock. On Python 3.11, a signal can make a SimpleQueue's timed `get`
    wait for ever.
    """

    def __init__(self) -> None:
        self._silence = threading.Lock()
        self._silence.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):
            self._silence.release()

    def wait(self, seconds: float | None) -> bool:
        return self._silence.acquire(timeout=-1 if seconds is None else seconds)


class Future(Generic[_Result]):
    """A result that is yet to come. The first that is set counts."""

    def __init__(self) -> None:
        self._outcome: tuple[Any, Exception | None] | None = None
        self._bell = _Bell()

    @classmethod
    def of(cls, value: _Result) -> Future[_Result]:
        future = cls()
        future.set(value)
        return future

    def set(self, value: Any = None, error: Exception | None = None) -> None:
        """The value may be another future, whose result is then this one's."""
        if self._outcome is None:
            self._outcome = value, error
            self._bell.ring()

    def cancel(self) -> None:
        self.set(error=RuntimeError("Nobody waits for this any more."))

    @property
    def is_done(self) -> bool:
        return self._outcome is not None

    def poll(self) -> bool:
        """Do what this thread can for it. Returns whether `result` needs no step of training."""
        return True

    def wait(self, seconds: float) -> bool:
        if not self.is_done and self._bell.wait(seconds):
            self._bell.ring()  # For the next thread that waits.
        return self.is_done

    def result(self) -> _Result:
        while self._outcome is None:
            self.poll()
            self.wait(_LOOK_AGAIN)
        value, error = self._outcome
        if error is not None:
            raise error
        return value.result() if isinstance(value, Future) else value  # type: ignore[no-any-return]


class _Alarm:
    """What a Repeater shares with its thread."""

    def __init__(self) -> None:
        self.has_thread, self._is_stopped, self._after = True, False, 0.0
        self._bell = _Bell()

    def set(self, after: float) -> None:
        self._after = after
        self._bell.ring()

    def stop(self) -> None:
        self._is_stopped = True
        self.set(0.0)

    def sleep(self, rest: float | None) -> bool:
        """Until it is time for the job. Returns False if that time will not come again."""
        while not self._is_stopped and self._bell.wait(rest):
            rest = self._after
        return not self._is_stopped


class Repeater:
    """Calls the method `job`, which returns the seconds to rest, or None to rest until woken.

    The thread keeps neither the job's owner nor this object alive, and ends with them.
    """

    def __init__(self, name: str, job: Callable[[], float | None]) -> None:
        self._alarm = _Alarm()
        weakref.finalize(self, self._alarm.stop).atexit = False
        arguments = weakref.WeakMethod(job), self._alarm  # type: ignore[arg-type]
        self._thread = threading.Thread(None, _run, f"recviz {name}", arguments, daemon=True)
        try:
            self._thread.start()
            _repeaters.add(self)
        except RuntimeError:  # No thread is to be had. Callers get by without.
            self._alarm.has_thread = False

    @property
    def is_alive(self) -> bool:
        # Not `Thread.is_alive`, which takes a lock: Ctrl-C there marks a running thread as ended.
        return self._alarm.has_thread

    def wake(self, after: float = 0.0) -> None:
        """Do the job in `after` seconds, in place of the rest that it asked for."""
        self._alarm.set(after)

    def stop(self) -> None:
        """The job may still be under way, but will not start again."""
        self._alarm.stop()

    def join(self, seconds: float) -> None:
        with suppress(RuntimeError):  # It never started, or it is this thread.
            self._thread.join(seconds)


def is_repeater() -> bool:
    """Whether this thread is one of recviz's own."""
    return threading.current_thread().name.startswith("recviz ")


def _run(job: Callable[[], Any], alarm: _Alarm) -> None:
    rest: float | None = None
    while alarm.sleep(rest) and (method := job()) is not None:
        try:
            rest = method()
        except Exception:
            logging.getLogger("recviz").exception("A job of recviz's failed")
            rest = 1.0
        del method
    alarm.has_thread = False


@atexit.register
def _stop_all() -> None:
    deadline, repeaters = monotonic() + _PATIENCE, list(_repeaters)
    for repeater in repeaters:
        repeater.stop()
    for repeater in repeaters:
        repeater.join(max(0.0, deadline - monotonic()))
