"""Keeps one tracker's dashboard up to date, however many times it is displayed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection
from itertools import count, islice
from math import ceil
from time import monotonic, thread_time
from typing import Any, Protocol

from recviz._repeat import Repeater
from recviz.count._summary import Summary
from recviz.widgets import _host
from recviz.widgets._drill import Drill
from recviz.widgets._outputs import Outputs
from recviz.widgets._source import Source
from recviz.widgets._variables import ModelNames

# Seconds from one frame to the next.
_TICK = 0.5
# Charts come with every frame if that takes under this share of the time, and with every third at
# the least.
_CHART_SHARE, _MOST_TICKS = 0.01, 3
# While training runs, each table's skew, drift and findings are renewed within this many seconds.
_ROUND = 20
# An optimizer step moves weights without telling the tracker. So once training has paused, the
# weights are read again after this many seconds, which outlast a slow backward pass.
_SECOND_LOOK = 8.0
# Seconds. A frame this cheap is made after any cell, in case that cell moved weights.
_CHEAP = 0.1


class Live(Source, Protocol):
    """A tracker's recording."""

    # Changes with every lookup.
    version: int
    # What the user calls the model, if the magic knows.
    expression: str

    @property
    def model(self) -> Any: ...

    def ask(self, who: int, tables: Collection[int], arrived: Callable[[], None]) -> None:
        """Have these tables read between steps. A later `totals` has their summaries."""

    def totals(self, who: int) -> Summary:
        """The totals now, with the summaries that have come since the last call."""

    def summary_at_rest(self, version: int) -> Summary | None:
        """That of all tables, unless training has gone on since `version`."""

    def between_steps(self, errand: Callable[[], None]) -> None:
        """Have the training thread call this once."""

    def lost(self, source: None, error: Exception) -> None: ...


_feeds: weakref.WeakKeyDictionary[Live, Feed] = weakref.WeakKeyDictionary()


def outputs_of(source: Live) -> Outputs:
    """The tracker's live outputs, started at first need. In marimo each cell owns its own."""
    feed = _feeds.get(source)
    if feed is None or not feed.outputs.widget.is_open or _host.in_marimo():
        feed = _feeds[source] = Feed(source)
    else:
        feed.after_cell()
    return feed.outputs


class Feed:
    """A thread makes frames while training runs and when it pauses. A cell's end makes one too."""

    def __init__(self, source: Live) -> None:
        self._shell = _host.shell() if _host.in_jupyter() else None
        self._source = weakref.ref(source)
        # Held only while a last frame may be owed, so that a forgotten model can be freed.
        self._owed: Live | None = source
        self._lock = threading.RLock()
        # The versions at the last tick and at the last full reading, and what that reading cost.
        self._ticked = self._rested = source.version
        self._cost, self._second_look = 0.0, float("inf")
        # Ticks between asking for charts, and until the next time; and whether some are awaited.
        self._period, self._countdown, self._awaited = 1, 0, False
        # Whether a view has no charts of its table yet, and whether some have just come for it.
        self._urgent = self._arrived = False
        self._names, self._replaced = ModelNames(source.model, source.expression), ""
        self._replaced_at = source.version
        self._thread = Repeater("dashboard", self._tick)
        self.outputs = Outputs(source, "live", Drill.of(source))
        self.outputs.widget.on_choice = self._choice_changed
        self.outputs.widget.drill.take_over([*self._names.names, *filter(None, [_host.cell_id()])])
        # The turns of the tables that are not chosen: for their lines, and for their charts.
        self._turns, self._chart_turns = count(), count()
        self._charted: list[int] = []
        if self._shell:
            self._shell.events.register("post_run_cell", self.after_cell)
        self._thread.wake(_TICK)

    def _choice_changed(self) -> None:
        source, self._second_look, self._urgent = self._source(), 0.0, True
        if source is None or source.may_read:
            self._countdown, self._awaited = 0, False
            self._thread.wake()
        else:
            self._awaited = True
            source.ask(id(self), self.outputs.widget.chosen(), self._on_arrival)

    def _on_arrival(self) -> None:
        if self._urgent:
            self._arrived = True
            self._thread.wake()

    def after_cell(self, _result: object = None) -> None:
        with self._lock:
            source = self._source()
            if source is None or source.version != self._rested or self._cost < _CHEAP:
                self._refresh(source, resting=source is None or source.may_read)
            self._owed = None
            self._check_names(source)
            self.outputs.widget.confirm()

    def _check_names(self, source: Live | None) -> None:
        """Say if the model was replaced, unless it is still being called."""
        if self._thread.stopped or source is None:
            return
        if self._replaced and source.version != self._replaced_at:
            self._names.look()
        self._replaced, self._replaced_at = self._names.replaced(), source.version
        self.outputs.widget.put(status=self._status, message=self._replaced)

    @property
    def _status(self) -> str:
        return "replaced" if self._replaced else "live"

    def _tick(self) -> float:
        start = monotonic()
        with self._lock:
            source = self._source()
            if source is None or source.status != "live" or not self.outputs.widget.is_open:
                self._refresh(source, resting=True)
            elif source.version != self._rested:
                self._owed = source
                paused, self._arrived = source.version == self._ticked and not self._arrived, False
                if self._replaced:
                    self._check_names(source)
                if paused and not source.may_read:  # A slow step. Its lookups will not wait a tick.
                    return _TICK / 8
                self._ticked, self._second_look = source.version, start + _SECOND_LOOK
                self._refresh(source, resting=paused)
            elif start >= self._second_look and source.may_read:
                self._second_look = float("inf")
                self._refresh(source, resting=True)
            else:
                self._check_names(source)
        cost = monotonic() - start
        return max(_TICK - cost, min(cost, _TICK / 2))

    def _refresh(self, source: Live | None, *, resting: bool) -> None:
        """Make and send a frame. A `resting` one may stay for long, so it reads every table."""
        if self._thread.stopped:
            return
        if source is None or not self.outputs.widget.is_open:
            self._close()
            return
        start, version, attached = monotonic(), source.version, source.status == "live"
        try:
            if (resting or not attached) and (summary := source.summary_at_rest(version)):
                self.outputs.show(source, summary, self._status if attached else "stopped")
                self._rested, self._owed, self._cost = version, None, monotonic() - start
                self._countdown, self._awaited, self._urgent = 0, False, False
            else:
                self._follow(source)
        except Exception as error:
            source.lost(None, error)
            # Reporting changes the version, which must not set off another try.
            self._rested, self._owed = source.version, None
        if not attached:
            self._close()

    def _follow(self, source: Live) -> None:
        """Send the totals, with any summaries that have come since they were asked for."""
        widget, start = self.outputs.widget, thread_time()
        summary = source.totals(id(self))
        # Colab, which has no subshells, shows nothing that is sent from a thread of ours.
        through = source.between_steps if self._shell and not widget.has_subshell else None
        widget.draw(source, summary, "live", self._charted, through)
        if summary.tables:
            wanted = summary.totals[widget.chosen()[0]].name
            self._urgent &= all(table.name != wanted for table in summary.tables)
            ticks = ceil((thread_time() - start) / _CHART_SHARE / _TICK)
            self._period, self._awaited = min(ticks, _MOST_TICKS), False
        self._countdown -= 1
        if self._countdown <= 0 and not self._awaited:
            # A browser that cannot say what it looks at gets every table's charts in turn.
            tables = len(summary.totals)
            turns = (i % tables for i in islice(self._chart_turns, 4))
            others = (index for index in turns if index not in widget.chosen())
            self._charted = [] if widget.has_subshell else list(islice(others, 1))
            due = ceil(tables * self._period * _TICK / _ROUND)
            lines = (i % tables for i in islice(self._turns, due))
            asked = list(dict.fromkeys([*widget.chosen(), *self._charted, *lines]))
            source.ask(id(self), asked, self._on_arrival)
            self._countdown, self._awaited = self._period, True

    def _close(self) -> None:
        self._thread.stop()
        self._owed = None
        if self._shell:
            self._shell.events.unregister("post_run_cell", self.after_cell)
        widget = self.outputs.widget
        widget.on_choice = widget.draw_again
        if widget.is_open:
            widget.put(status="stopped", message="")
        if (source := self._source()) and _feeds.get(source) is self:
            del _feeds[source]
