"""The anywidget that carries frames to the browser. `ext/js/widget.js` is its other end."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar
from uuid import uuid4

import anywidget
import traitlets

from recviz.count._summary import Summary
from recviz.widgets import _assets, _host
from recviz.widgets._drill import Drill
from recviz.widgets._frame import Frames, busiest_first
from recviz.widgets._questions import Questions
from recviz.widgets._source import Source

_STATUSES = ("waiting", "live", "replaced", "stalled", "failed", "finished", "stopped", "snapshot")
# Seconds between frames, at the least: a browser takes about this long to draw one.
_GAP = 0.25
# How many views' tables are kept up to date, and how many more come with a frame that may be the
# last. The browser asks for any other.
_MOST_VIEWS, _MOST_OTHERS = 3, 8
# Tells this kernel's dashboards from those that an earlier one left on a page.
_KERNEL = uuid4().hex

_widgets: weakref.WeakValueDictionary[str, DashboardWidget] = weakref.WeakValueDictionary()


def _heard_while_busy(content: Any) -> None:
    if isinstance(content, dict) and (widget := _widgets.get(str(content.get("widget")))):
        widget.has_subshell = True
        widget.hear(widget, content, None)


class _Widget(anywidget.AnyWidget):
    @property
    def is_open(self) -> bool:
        """marimo closes a widget's comm, and not the widget, when its cell is run again."""
        return self.comm is not None and not getattr(self.comm, "_closed", False)


class Library(_Widget):
    """Never displayed: holds plotly.js, so that a kernel sends it once for all dashboards."""

    _esm = "export default {};"
    _shared: ClassVar[Library | None] = None

    plotly = traitlets.Bytes().tag(sync=True)

    @classmethod
    def shared(cls) -> Library:
        if cls._shared is None or not cls._shared.is_open:
            cls._shared = cls(plotly=_assets.gzipped_plotly())
        return cls._shared


class DashboardWidget(_Widget):
    """The latest frame is kept in a trait, so that a reloaded page gets it too."""

    _esm = _assets.script("widget.js")
    _css = _assets.style()

    library = traitlets.Unicode().tag(sync=True)
    # What a page calls this widget by, when it speaks while a cell runs.
    address = traitlets.Unicode().tag(sync=True)
    frame = traitlets.Bytes().tag(sync=True)
    status = traitlets.Enum(_STATUSES, "live").tag(sync=True)
    # Why there is no frame, or no newer one.
    message = traitlets.Unicode().tag(sync=True)
    # Whether frames come from a job's log, and so say nothing of the steps since.
    from_log = traitlets.Bool().tag(sync=True)
    # As in a Drill. Views send theirs as messages, which unlike traits all reach the kernel before
    # the next cell does. Widgets with the same `group` share it.
    choice = traitlets.Dict().tag(sync=True)
    group = traitlets.Unicode().tag(sync=True)
    hint = traitlets.Unicode().tag(sync=True)

    def __init__(self, drill: Drill | None, status: str) -> None:
        self.drill = drill = drill or Drill()
        # Called when a view chooses another table. Whoever has a thread for frames takes it over.
        self.on_choice: Callable[[], None] = self.draw_again
        self.has_subshell = False
        self.as_cell = _host.as_latest_cell(_host.shell())
        self._frames, self._questions = Frames(), Questions(drill, self.send)
        # For each view, the number of its last message and the table that it shows.
        self._views: dict[str, tuple[int, int]] = {}
        self._busiest: int | None = None
        self._tables = 0
        self._source: Source | None = None
        self._drawing, self._sending = threading.RLock(), threading.RLock()
        # A frame that the training thread is to send, and the traits that other threads have sent.
        self._unsent: dict[str, object] = {}
        self._unconfirmed: set[str] = set()
        self._sent_at = -_GAP
        super().__init__(
            library=Library.shared().model_id,
            address=uuid4().hex,
            status=status,
            choice=drill.choice,
            group=f"{_KERNEL} {drill.number}",
            hint=drill.hint,
        )
        self.on_msg(self.hear)
        drill.listeners.add(self)
        _widgets[self.address] = self
        _host.listen_while_busy(_host.shell(), _heard_while_busy)

    def __repr__(self) -> str:
        return "<recviz dashboard>"

    def _send(self, *args: Any, **options: Any) -> None:
        send = super()._send
        self.as_cell(lambda: send(*args, **options))

    def put(self, **traits: object) -> None:
        """Set traits in one message, from any thread."""
        with self._sending, self.hold_sync():
            if "status" in traits:
                self._unsent.pop("status", None)
            for name, value in traits.items():
                if value != getattr(self, name):
                    setattr(self, name, value)
                    self._unconfirmed.discard(name)
                    if not _host.on_main_thread():
                        self._unconfirmed.add(name)

    def confirm(self) -> None:
        """Send again, from a cell, what Colab would have dropped because a thread sent it."""
        with self._sending:
            names, self._unconfirmed = self._unconfirmed, set()
            if names and self.is_open and not self.has_subshell:
                self.send_state(names)

    def chosen(self) -> list[int]:
        """The tables that views show. Until one says, the first to have been the busiest."""
        shown = [table for _, table in list(self._views.values())]
        return list(dict.fromkeys(shown[::-1] or [self._busiest or 0]))

    def _choose(self, message: dict[str, Any]) -> None:
        """Keep the message's table, unless it is malformed or its view has sent a later one."""
        view, serial, table = str(message.get("view")), message.get("serial"), message.get("look")
        if type(serial) is int and type(table) is int and 0 <= table < self._tables:
            views, before = dict(self._views), self.chosen()
            if serial > views.pop(view, (-1, 0))[0]:
                self._views = dict([*views.items(), (view, (serial, table))][-_MOST_VIEWS:])
                if table not in before:
                    self.on_choice()

    def draw(
        self,
        source: Source,
        summary: Summary,
        status: str,
        others: Iterable[int],
        through: Callable[[Callable[[], None]], None] | None = None,
    ) -> None:
        """Send a frame, unless the browser has it already. Waits if one was just sent.

        `through` takes the sending, to have it done by another thread.
        """

        def send() -> None:
            with self._sending:
                if self._unsent and through and time.monotonic() < self._sent_at + _GAP:
                    through(send)
                elif self._unsent:
                    traits, self._unsent = self._unsent, {}
                    self.put(**traits)
                    self._sent_at = time.monotonic()

        with self._drawing:
            self._tables = len(summary.totals)
            if self._busiest is None and any(table.lookups for table in summary.totals):
                self._busiest = busiest_first(summary)[0]
            frame = self._frames.make(source, summary, self.chosen(), others)
            self.drill.source = weakref.ref(source)
            # While it is live, a source holds the model, which a dashboard must not keep.
            self._source = None if source.status == "live" else source
            with self._sending:
                is_new = (frame, status) != (self.frame, self.status)
                self._unsent = {"frame": frame, "status": status} if is_new else {}
            if is_new and through:
                through(send)
            elif is_new:
                time.sleep(max(0.0, self._sent_at + _GAP - time.monotonic()))
                send()

    def draw_all(self, source: Source, summary: Summary, status: str) -> None:
        """`draw`, with the charts of the busiest tables too. The summary must have every table."""
        self.draw(source, summary, status, busiest_first(summary)[:_MOST_OTHERS])

    def draw_again(self) -> None:
        if source := self.drill.source():
            self.draw(source, source.summary(self.chosen()), self.status, ())

    def hear(self, _widget: object, content: Any, _buffers: object) -> None:
        if not isinstance(content, dict):
            return
        if "look" in content:
            self._choose(content)
        if "select" in content:
            self.drill.select(content)
        if isinstance(content.get("ask"), str):
            self._questions.ask(content)
        # Some front ends give a widget no way to reach another's model.
        if content == {"need": "plotly"}:
            self.send({"here": "plotly"}, [_assets.gzipped_plotly()])
