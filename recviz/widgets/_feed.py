"""Keeps one tracker's dashboard up to date, however many times it is displayed."""

from __future__ import annotations

import atexit
import threading
import weakref
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from recviz._pace import CREDIT, GAP, Pace
from recviz.widgets._drill import Drill
from recviz.widgets._outputs import Outputs

if TYPE_CHECKING:
    from recviz.capture._tracker import Tracker

# An optimizer step moves weights without telling the tracker. So once lookups stop, the watcher
# looks again after each of these many seconds, which outlast a slow backward pass.
_LOOKS = (0.5, 2.0, 8.0, 32.0)
# Seconds. A frame this cheap is made after any cell, in case that cell moved weights.
_CHEAP = 0.05

_feeds: weakref.WeakKeyDictionary[Tracker, Feed] = weakref.WeakKeyDictionary()


@atexit.register
def _stop_watchers() -> None:
    """A thread that is inside torch when Python exits aborts the process."""
    for feed in list(_feeds.values()):
        with feed._lock:
            feed._closed.set()


def outputs_of(tracker: Tracker, shell: Any) -> Outputs:
    """The tracker's live outputs, started at first need."""
    feed = _feeds.get(tracker)
    if feed is None or feed.outputs.widget.comm is None:
        feed = _feeds[tracker] = Feed(tracker, shell)
    else:
        feed.after_cell()
    return feed.outputs


class Feed:
    """Makes frames from three places, one at a time.

    The training thread makes them as the pace allows. The end of a cell makes the last. A watcher
    thread makes the last when lookups stop at any other moment.
    """

    def __init__(self, tracker: Tracker, shell: Any) -> None:
        self._shell = shell
        self._tracker = weakref.ref(tracker)
        # Held only while a last frame is owed, so that a forgotten model can be freed.
        self._owed: Tracker | None = None
        self._version = tracker._version
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._due = 0.0
        self.outputs = Outputs(tracker._frame(), "live", Drill.of(tracker))
        self._pace = Pace(monotonic())
        tracker._listen(self._before_step)
        shell.events.register("post_run_cell", self.after_cell)
        threading.Thread(target=self._watch, name="recviz dashboard", daemon=True).start()

    def _before_step(self) -> None:
        if monotonic() < self._due or not self._lock.acquire(blocking=False):
            return
        try:
            tracker = self._owed = self._tracker()
            if tracker and tracker._version != self._version and monotonic() >= self._pace.due():
                self._refresh(last=False)
            self._due = self._pace.due()
        finally:
            self._lock.release()

    def after_cell(self, _result: object = None) -> None:
        with self._lock:
            if self._owed or self._behind() or self._pace.last_cost < _CHEAP:
                self._refresh(last=True)
            self._owed, self._due = None, 0.0

    def _behind(self) -> bool:
        tracker = self._tracker()
        return tracker is None or not tracker._attached or tracker._version != self._version

    def _watch(self) -> None:
        seen: int | None = self._version
        changed_at, looks = monotonic(), list[float]()
        while not self._closed.wait(GAP):
            version = getattr(self._tracker(), "_version", None)
            now = monotonic()
            if version != seen:
                seen, changed_at, looks = version, now, list(_LOOKS)
            # The overdraft lets a last frame through at once, yet bounds what slow steps cost.
            paused = looks and now >= max(changed_at + looks[0], self._pace.due(overdraft=CREDIT))
            if paused or not getattr(self._tracker(), "_attached", False):
                with self._lock:
                    looks = looks[1:]
                    if self._owed or self._behind():
                        self._refresh(last=True)
                    if not looks:
                        self._owed, self._due = None, 0.0

    def _refresh(self, *, last: bool) -> None:
        """Make and send a frame. A `last` frame may stay for long, so the picture follows it."""
        tracker, widget = self._tracker(), self.outputs.widget
        if self._closed.is_set():
            return
        if tracker is None or widget.comm is None:
            self._close()
            return
        start, attached, version = monotonic(), tracker._attached, tracker._version
        try:
            run = tracker._frame()
            widget.draw(run, "live" if attached else "stopped", moving=attached and not last)
            if last or not attached:
                self.outputs.repaint(run)
        except Exception as error:
            tracker._fault(error)
            # Reporting changes the version, which must not set off another try.
            self._owed, version = None, tracker._version
        self._version = version
        self._pace.spend(start, monotonic())
        if not attached:
            self._close()

    def _close(self) -> None:
        self._closed.set()
        self._owed, self._due = None, inf
        self._shell.events.unregister("post_run_cell", self.after_cell)
        self.outputs.widget.status = "stopped"
        if tracker := self._tracker():
            tracker._unlisten(self._before_step)
            if _feeds.get(tracker) is self:
                del _feeds[tracker]
