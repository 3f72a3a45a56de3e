"""Keeps the dashboard of a path up to date with what is written there."""

from __future__ import annotations

import threading
from contextlib import suppress
from time import monotonic, thread_time
from typing import Any

from recviz._repeat import Repeater
from recviz._storage import Place
from recviz.run._store._load import Look, Reader
from recviz.run._store._locate import NothingWritten
from recviz.widgets import _host
from recviz.widgets._outputs import Outputs
from recviz.widgets._source import Fixed

# Seconds between looks: while a job is expected to write, and when only a restart would.
_SOON, _LATER = 0.5, 3.0
# A look is followed by a rest of at least this many times its length: a tenth of the time.
_REST = 9
# Seconds between static pictures of a running job, at the least. Every table is merged for one.
_REPAINT = 15.0
# Between those, frames bring only the totals and the chosen tables, unless all take less than this.
_CHEAP = 0.25

_followers: dict[Place, Follower] = {}


def follow(path: Place) -> Follower:
    """The path's one follower, up to date. It lasts until each cell that showed it is run again."""
    follower = _followers.get(path)
    if follower is None or not follower.outputs.widget.is_open or _host.in_marimo():
        follower = _followers[path] = Follower(path)
    else:
        follower.look()
    follower.cells.add(_host.cell_id())
    return follower


def stop_all() -> None:
    for follower in list(_followers.values()):
        follower.stop()


def _source(look: Look) -> Fixed:
    """A running job is shown by its summaries, and one that has ended by its rows if it can be."""
    if look.summaries and (look.status == "live" or not look.whole):
        return Fixed(look.summaries)
    return Fixed(look.record())


class Follower:
    """The caller takes the first look, so that its cell gets a picture; a thread, the rest."""

    def __init__(self, path: Place) -> None:
        self._path, self._reader = path, Reader(path)
        self._shell = _host.shell() if _host.in_jupyter() else None
        # None stands for a cell that the front end did not name.
        self.cells: set[str | None] = set()
        self._lock = threading.RLock()
        self._thread = Repeater("follower", self._watch)
        self._look: Look | None = None
        self._shown, status, message = self._read()
        start = thread_time()
        self.outputs = Outputs(self._shown, status)
        self._cost_of_all = thread_time() - start
        self.outputs.widget.put(message=message, from_log=True)
        self.outputs.widget.on_choice = self._choice_changed
        self._draws_again = self._is_partial = False
        self._painted = monotonic()
        if self._shell:
            self._shell.events.register("pre_run_cell", self._before_cell)
        self._thread.wake(_SOON)

    def _read(self) -> tuple[Fixed | None, str, str]:
        """The source, if there is a new one; the status; and why nothing can be read."""
        try:
            look = self._reader.look()
            source, self._look = None if look is self._look else _source(look), look
            return source, look.status, ""
        except NothingWritten as nothing:
            waiting = f"Waiting for a job to write to {self._path}"
            return None, "waiting", f"{waiting}. {nothing.advice}" if nothing.advice else waiting
        except Exception as error:
            return None, "waiting", f"The run could not be read, and will be tried again. {error}"

    def look(self) -> None:
        """Bring the dashboard up to date. What it shows stays while the path cannot be read."""
        with self._lock:
            if self._thread.stopped:
                return
            widget = self.outputs.widget
            source, status, message = self._read()
            try:
                self._shown = source or self._shown
                is_cheap = self._cost_of_all <= _CHEAP
                is_due = monotonic() > self._painted + max(_REPAINT, _REST * self._cost_of_all)
                is_due |= status != "live" and (is_cheap or status != widget.status)
                if source and not is_due and not is_cheap:
                    widget.draw(source, source.summary(widget.chosen()), status, ())
                    self._is_partial = True
                elif self._shown and (source or (is_due and self._is_partial)):
                    start = thread_time()
                    widget.draw_all(self._shown, self._shown.summary(), status)
                    self._cost_of_all, self._is_partial = thread_time() - start, False
                if is_due:
                    self._repaint()
            except Exception as error:
                self._look = None
                message = f"The run could not be drawn, and will be tried again. {error!r}"
            widget.put(status=status, message=message)

    def _repaint(self) -> None:
        if self._shown is not None:
            self.outputs.repaint(self._shown.summary())
            self._painted = monotonic()

    def _choice_changed(self) -> None:
        self._draws_again = True
        self._thread.wake()

    def _watch(self) -> float:
        widget = self.outputs.widget
        if not widget.is_open:
            self.stop()
        elif self._draws_again:
            self._draws_again = False
            widget.draw_again()
        start, painted = monotonic(), self._painted
        self.look()
        pause = _SOON if widget.status in ("waiting", "live") else _LATER
        # A look at every table is rare, and must not hold up the totals for long.
        return max(pause, (_REST if painted == self._painted else 1) * (monotonic() - start))

    def _before_cell(self, info: Any) -> None:
        self.outputs.widget.confirm()
        if (cell := getattr(info, "cell_id", None)) is not None:
            self.cells.discard(cell)
            if not self.cells:
                self.stop()

    def stop(self) -> None:
        with self._lock:
            if self._thread.stopped:
                return
            self._thread.stop()
            if self._shell:
                self._shell.events.unregister("pre_run_cell", self._before_cell)
            if _followers.get(self._path) is self:
                del _followers[self._path]
            widget = self.outputs.widget
            widget.on_choice = widget.draw_again
            if widget.is_open and widget.status in ("waiting", "live"):
                message = widget.message and f"No longer following {self._path}"
                widget.put(status="stopped", message=message)
            # `look` has already said why, if the run cannot be drawn.
            with suppress(Exception):
                self._repaint()
