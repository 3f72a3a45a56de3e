"""The anywidget that carries frames to the browser. `ext/js/widget.js` is its other end."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, ClassVar
from uuid import uuid4

import anywidget
import comm
import traitlets

from recviz._names import clipped
from recviz.count._summary import Summary
from recviz.widgets import _assets
from recviz.widgets._drill import Drill
from recviz.widgets._frame import Frames, busiest_first
from recviz.widgets._source import Source

_STATUSES = ("waiting", "live", "stalled", "finished", "stopped", "snapshot")
# Seconds between frames, at the least: a browser takes about this long to draw one.
_GAP = 0.25
# How many views' tables are kept up to date, and how many more come with a frame that may be the
# last. The browser asks for any other.
_MOST_VIEWS, _MOST_OTHERS = 3, 8

_widgets: weakref.WeakValueDictionary[str, DashboardWidget] = weakref.WeakValueDictionary()


@cache
def _listen_while_busy() -> None:
    """Open the way by which a page says what it looks at while a cell runs.

    A widget's own messages wait for the cell to end. These come on a subshell's thread, and must
    not be answered on that comm.
    """

    def heard(message: dict[str, Any]) -> None:
        content = message["content"]["data"]
        widget = _widgets.get(str(content.get("widget")))
        if widget is not None and widget.on_choice != widget.draw_again:
            widget.hears_choices = True
            widget.choose(content)

    comm.get_comm_manager().register_target("recviz", lambda opened, _: opened.on_msg(heard))


class Library(anywidget.AnyWidget):
    """Never displayed: holds plotly.js, so that a kernel sends it once for all dashboards."""

    _esm = "export default {};"
    _shared: ClassVar[Library | None] = None

    plotly = traitlets.Bytes().tag(sync=True)

    @classmethod
    def shared(cls) -> Library:
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls(plotly=_assets.gzipped_plotly())
        return cls._shared


class DashboardWidget(anywidget.AnyWidget):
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
    # What is selected, for a view that opens later. Views send theirs as messages, which unlike
    # traits all reach the kernel before the next cell does.
    choice = traitlets.Dict(None, allow_none=True, read_only=True).tag(sync=True)

    def __init__(self, drill: Drill | None = None) -> None:
        self.drill = drill or Drill()
        # Called when a view chooses another table. Whoever has a thread for frames takes it over.
        self.on_choice: Callable[[], None] = self.draw_again
        self.hears_choices = False
        self._frames = Frames()
        # For each view, the number of its last message and the table that it shows.
        self._views: dict[str, tuple[int, int]] = {}
        self._busiest: int | None = None
        self._tables = 0
        self._source: Source | None = None
        self._sending = threading.RLock()
        self._sent_at = -_GAP
        super().__init__(library=Library.shared().model_id, address=uuid4().hex)
        self.set_trait("choice", self.drill.choice)
        self.on_msg(self._answer)
        _widgets[self.address] = self
        _listen_while_busy()

    def __repr__(self) -> str:
        return "<recviz dashboard>"

    def chosen(self) -> list[int]:
        """The tables that views show. Until one says, the first to have been the busiest."""
        shown = [table for _, table in list(self._views.values())]
        return list(dict.fromkeys(shown[::-1] or [self._busiest or 0]))

    def choose(self, message: dict[str, Any]) -> None:
        """Keep the message's table, unless it is malformed or its view has sent a later one."""
        view, serial, table = str(message.get("view")), message.get("serial"), message.get("look")
        if type(serial) is int and type(table) is int and 0 <= table < self._tables:
            views, before = dict(self._views), self.chosen()
            if serial > views.pop(view, (-1, 0))[0]:
                self._views = dict([*views.items(), (view, (serial, table))][-_MOST_VIEWS:])
                if table not in before:
                    self.on_choice()

    def draw(self, source: Source, summary: Summary, status: str, others: Iterable[int]) -> None:
        """Send a frame, unless the browser has it already. Waits if one was just sent."""
        with self._sending:
            self._tables = len(summary.totals)
            if self._busiest is None and any(table.lookups for table in summary.totals):
                self._busiest = busiest_first(summary)[0]
            frame = self._frames.make(source, summary, self.chosen(), others)
            self.drill.show(source)
            # While it is live, a source holds the model, which a dashboard must not keep.
            self._source = None if source.status == "live" else source
            if (frame, status) != (self.frame, self.status):
                time.sleep(max(0.0, self._sent_at + _GAP - time.monotonic()))
                with self.hold_sync():
                    self.frame, self.status = frame, status
                self._sent_at = time.monotonic()

    def draw_all(self, source: Source, status: str) -> Summary:
        """`draw`, with every table's summary as it is now."""
        summary = source.summary()
        self.draw(source, summary, status, busiest_first(summary)[:_MOST_OTHERS])
        return summary

    def draw_again(self) -> None:
        if source := self.drill.source():
            self.draw(source, source.summary(self.chosen()), self.status, ())

    def _answer(self, _widget: object, content: Any, _buffers: object) -> None:
        if not isinstance(content, dict):
            return
        if "look" in content:
            self.choose(content)
        if "select" in content:
            self.drill.select(content)
            self.set_trait("choice", self.drill.choice)
        if isinstance(asked := content.get("ask"), str):
            try:
                answer = self.drill.answer(content)
            except Exception as error:  # The browser would otherwise wait for ever.
                answer = {"failure": clipped(f"The kernel could not answer: {error!r}", 400)}
            self.send({"answer": asked[:64], **answer})
        # Some front ends give a widget no way to reach another's model.
        if content == {"need": "plotly"}:
            self.send({"here": "plotly"}, [_assets.gzipped_plotly()])
