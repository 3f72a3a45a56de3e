"""The dashboard's one loop: it asks its source for what is visible, and sends that if it is new.

- **Totals** are sent twice a second, as steps allow, and not while nothing changes.
- **The chosen table's charts** come with every frame if that is cheap, and at least with every
  third. While training runs, only the open tab's are made, where the kernel can hear which that is.
- **Other tables' skew, drift and findings** are renewed in turn, each within 20 s.
- **Every touched row is checked in turn** for NaN and explosions: a million weights with each
  renewal, or each write to a log. The worst 50 rows stay in sight. Rows whose counts did not fit in
  `memory` are not checked, and the dashboard says so.
- **At rest, the dashboard shows a snapshot.** That is at the end of a cell, also after an error,
  and when training pauses for three steps' lengths. A pause is at least 0.5 s, and as much again
  for each 100 tables. If training goes on, the snapshot is dropped.
- **A frame** is about 40 KB, and at most 300 KB. plotly.js is sent once for each kernel. A frame's
  cache curve uses up to 131,072 traced lookups.
- **Neighbours** are read between steps, for at most 30 ms of each.
- **The static picture** has the findings and the four busiest tables. It is redrawn at rest, and
  every 15 s for a running job, or less often if that has hundreds of ranks. JupyterLab stops taking
  it once the page is reloaded, so it carries its step and time. A label that no installed font can
  draw gives way to its row's number.
- **A path** is watched on a thread, which reads only the ranks that have written, and rests nine
  times as long as it works. For a job of many ranks, features and the other tables' figures come
  with each static picture. A finished job is checked every 3 s for a restart.
"""

from __future__ import annotations

import threading
from collections.abc import Generator
from dataclasses import replace
from itertools import count, islice
from time import monotonic, sleep
from typing import Any

from recviz._names import clipped
from recviz._threads import Future, Repeater
from recviz.count._summary import Summary
from recviz.view import _host
from recviz.view._content import Json
from recviz.view._frame import Frames, busiest_first
from recviz.view._picture import picture
from recviz.view._selection import Selection
from recviz.view._sources import RunSource, SourceState
from recviz.view._widget import DashboardWidget

# Seconds between frames, at the least: a browser takes about this long to draw one.
_GAP = 0.25
# Charts come with every frame if that takes under this share of the time, and are asked for after
# this many seconds at the latest.
_CHART_SHARE, _CHART_WAIT = 0.005, 1.2
# Seconds between looks at what a user is waiting for.
_URGENT = 0.02
# How many views' tables are kept up to date, and how many more come with a frame that may be the
# last. The browser asks for any other.
_MOST_VIEWS, _MOST_OTHERS = 3, 8


class Feed:
    """Any thread may take a turn: the page's, a cell's, or this feed's own when the time comes."""

    def __init__(self, selection: Selection, source: RunSource | None = None) -> None:
        self.source = source = source or selection.source
        self._selection = selection
        self._lock, self._frames = threading.RLock(), Frames()
        self.widget = DashboardWidget(selection, self.hear, source.is_log)
        self._shell = _host.shell() if _host.in_jupyter() else None
        self._thread: Repeater | None = None
        self.is_following = False
        # For each view: the number of its last message, and the table and the tab that it shows.
        self._views: dict[str, tuple[int, int, str | None]] = {}
        self._busiest: int | None = None
        self._tables = 0
        # For each view's question about a choice, and about a row: the rest of its answer.
        self._answers: dict[tuple[str, bool], Generator[None, None, None]] = {}
        # The source's state at the last look, its version at the last frame and at the last of all
        # tables, and whether a view has yet to get what it shows.
        self._state = SourceState(None, "waiting")
        self._drawn: object = None
        self._drawn_whole: object = None
        self._is_wanted = False
        # The tables that have been asked for, when, and for how long to leave it at that.
        self._asked: Future[Summary] | None = None
        self._asked_at, self._chart_rest = monotonic(), 0.0
        self._look_at = 0.0
        # The turns of the tables that are not chosen: for their figures, and for their charts.
        self._turns, self._chart_turns = count(), count()
        self._charted: list[int] = []
        self._sending: Future[Any] | None = None
        self._follow(self.source.state(), for_user=True)
        if not self._state.is_final:
            self.is_following = True
            for event, handler in self._handlers():
                self._shell.events.register(event, handler)  # type: ignore[union-attr]
            self._wake(self.source.rest(0))

    def _handlers(self) -> list[tuple[str, Any]]:
        return [("pre_run_cell", self._before_cell), ("post_run_cell", self.after_cell)] * bool(
            self._shell
        )

    def _before_cell(self, info: Any) -> None:
        if self.source.has_moved_on(getattr(info, "cell_id", None)):
            self.stop()

    def after_cell(self, _result: object = None) -> None:
        if self.source.after_cell():
            self.refresh()
        self.widget.confirm()

    def refresh(self) -> None:
        with self._lock:
            self._look_at = 0.0
            self._wake(self._turn())

    def hear(self, message: Json) -> None:
        """The page says what it shows, selects rows, or asks a question."""
        with self._lock:
            if "look" in message:
                self._choose(message)
            if "select" in message:
                self._selection.select(message)
            if isinstance(message.get("ask"), str):
                self._answers[str(message.get("view")), "row" in message] = self._answer(message)
            self._wake(self._turn(may_look=self._is_wanted))

    def _choose(self, message: Json) -> None:
        """Keep the message's table, unless it is malformed or its view has sent a later one."""
        view, serial, table = str(message.get("view")), message.get("serial"), message.get("look")
        if type(serial) is int and type(table) is int and 0 <= table < self._tables:
            views, before, tab = dict(self._views), self._visible(), message.get("tab")
            if serial > views.pop(view, (-1,))[0]:
                views[view] = serial, table, tab if isinstance(tab, str) else None
                self._views = dict([*views.items()][-_MOST_VIEWS:])
                if self._visible() != before:
                    self._is_wanted, self._look_at = True, 0.0
                    self._drop_asked()

    def _visible(self) -> dict[int, str | None]:
        """The tables that views show, each with its tab, or None for all.

        Until a view says, that is the first table to have been the busiest.
        """
        visible: dict[int, str | None] = {}
        for _, table, tab in reversed(self._views.values()):
            visible[table] = (
                tab if visible.get(table, tab) == tab and self.widget.has_subshell else None
            )
        return visible or {self._busiest or 0: None}

    def _answer(self, question: Json) -> Generator[None, None, None]:
        """Its parts name the question's `ask` as their `answer`. The last says `done`."""
        about, last = {"answer": question["ask"][:64]}, {}
        try:
            for part in self._selection.answers(question):
                if part is None:
                    yield
                else:
                    self.widget.send({**about, **part})
        except Exception as error:  # The browser would otherwise wait for ever.
            last = {"failure": clipped(f"The kernel could not answer: {error}", 400)}
        self.widget.send({**about, **last, "done": True})

    def _wake(self, after: float | None) -> None:
        if after is not None:
            with self._lock:
                self._thread = self._thread or Repeater("dashboard", self._turn)
                self._thread.wake(after)

    def _turn(self, may_look: bool = True) -> float | None:
        """Returns the seconds until the next is due, if one is."""
        with self._lock:
            if not self.widget.is_open:
                self.stop()
                return None
            for topic, rest in list(self._answers.items()):
                if next(rest, rest) is rest:
                    del self._answers[topic]
            start = monotonic()
            has_come = self._is_wanted and self._asked is not None and self._asked.poll()
            if may_look and (has_come or start >= self._look_at):
                self._look()
                self._look_at = monotonic() + self.source.rest(monotonic() - start)
            if self._answers or self._is_wanted:
                return _URGENT
            if self.is_following:
                return max(self._look_at - monotonic(), 0)
            if self._thread is not None:
                self._thread.stop()
                self._thread = None
            return None

    def _look(self) -> None:
        self._follow(self.source.state() if self.is_following else self._state)
        if self._state.is_final:
            self.stop()

    def _follow(self, state: SourceState, for_user: bool = False) -> None:
        try:
            if state.version is None:
                self._is_wanted = False
            elif state.version != self._drawn_whole and (state.is_at_rest or for_user):
                self._draw_whole(state, for_user)
            elif state.version != self._drawn or self._is_wanted or self._asked:
                self._draw_visible(state)
        except Exception as error:
            state, self._is_wanted = state._replace(message=self.source.failed(error)), False
            self._drawn = self._drawn_whole = state.version
            self._drop_asked()
        # Once the last frame is drawn, a model that the user has forgotten can be freed.
        self._state = state._replace(keeps=None) if state.version == self._drawn_whole else state
        self.widget.put(status=state.status, message=state.message)

    def _drop_asked(self) -> None:
        if self._asked is not None:
            self._asked.cancel()
        self._asked, self._chart_rest = None, 0.0

    def _draw_whole(self, state: SourceState, for_user: bool) -> None:
        start = monotonic()
        self._drop_asked()
        self._asked = self.source.summary(None, for_user)
        if not self._asked.poll():  # Training has gone on.
            return self._drop_asked()
        summary, self._asked = self._asked.result(), None
        others = busiest_first(summary)[:_MOST_OTHERS]
        frame = self._frames.make(summary, dict.fromkeys(self._visible_in(summary)), others)
        self.source.cost_of_all = monotonic() - start
        self._drawn, self._drawn_whole, self._is_wanted = state.version, state.version, False
        self._send(frame, state, from_trainer=False)
        self.widget.paint(lambda: picture(summary, self._frames.found))

    def _visible_in(self, summary: Summary) -> dict[int, str | None]:
        self._tables = len(summary.totals)
        if self._busiest is None and any(table.lookups for table in summary.totals):
            self._busiest = busiest_first(summary)[0]
        return self._visible()

    def _ask_for_charts(self, state: SourceState) -> None:
        """And for the tables whose turn it is."""
        now, visible, tables = monotonic(), self._visible(), self._tables
        # A browser that cannot say what it looks at gets every table's charts in turn.
        turns = (turn % tables for turn in islice(self._chart_turns, 4))
        is_deaf = not (self.widget.has_subshell or state.is_at_rest or self.source.is_log)
        self._charted = list(islice((at for at in turns if at not in visible), is_deaf))
        due = -int(-tables * min((now - self._asked_at) / self.source.round_seconds, 0.25) // 1)
        others = (turn % tables for turn in islice(self._turns, due * (not self._is_wanted)))
        wanted = (at for at in (*visible, *self._charted, *others) if at < tables)
        self._asked, self._asked_at = self.source.summary(list(dict.fromkeys(wanted))), now

    def _draw_visible(self, state: SourceState) -> None:
        """The totals, with the tables that have come since they were asked for."""
        if self._asked is None and monotonic() >= self._asked_at + self._chart_rest:
            self._ask_for_charts(state)
        start, come = monotonic(), None
        if self._asked is not None and self._asked.poll():
            come, self._asked, self._is_wanted = self._asked.result(), None, False
        elif state.version == self._drawn:
            return
        is_of_now = come is not None and (state.is_at_rest or self.source.is_log)
        summary = come if come and is_of_now else self.source.totals()
        summary = replace(
            summary, tables=come.tables if come else (), features=(come or summary).features
        )
        visible = self._visible_in(summary)
        tabs = dict.fromkeys(visible) if state.is_at_rest else visible
        frame = self._frames.make(summary, tabs, self._charted, is_running=not state.is_at_rest)
        if come is not None and not self.source.is_log:
            self._chart_rest = min((monotonic() - start) / _CHART_SHARE, _CHART_WAIT)
        self._drawn = state.version
        self._send(frame, state, from_trainer=not state.is_at_rest)

    def _send(self, frame: bytes, state: SourceState, from_trainer: bool) -> None:
        """Unless the browser has it already."""
        if self._sending is not None:
            self._sending.cancel()
        self._sending, widget = None, self.widget
        if widget.hold(frame):
            sleep(max(0.0, widget.sent_at + _GAP - monotonic()))
            # Colab, which has no subshells, shows nothing that is sent from a thread of ours.
            if from_trainer and self._shell and not widget.has_subshell:
                self._sending = self.source.on_trainer(widget.release)
            if self._sending is None:
                widget.release(status=state.status)

    def stop(self) -> None:
        """What it shows stays, and can still be looked through."""
        with self._lock:
            if not self.is_following:
                return
            self.is_following, state = False, self._state
            for event, handler in self._handlers():
                self._shell.events.unregister(event, handler)  # type: ignore[union-attr]
            if self.widget.is_open:
                is_running = state.status in ("waiting", "live")
                message = state.message and is_running and self.source.stopped_message
                status = "stopped" if is_running else state.status
                self._follow(SourceState(state.version, status, message or ""))
            self._drop_asked()
            if self._thread is not None:
                self._thread.wake()
