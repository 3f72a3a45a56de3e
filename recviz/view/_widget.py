"""The anywidget that carries frames to the browser. `ext/js/widget.js` is its other end."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar
from uuid import uuid4

import anywidget
import traitlets
from IPython.display import display

from recviz.view import _host, _page
from recviz.view._drawing import WIDTH
from recviz.view._picture import picture
from recviz.view._selection import Selection

_STATUSES = ("waiting", "live", "replaced", "stalled", "failed", "finished", "stopped", "snapshot")
# Constant, because notebook tests compare an output's first text with its saved text.
_CAPTION = "recviz dashboard (static picture)"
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
            cls._shared = cls(plotly=_page.gzipped_plotly())
        return cls._shared


class DashboardWidget(_Widget):
    """The latest frame is kept in a trait, so that a reloaded page gets it too.

    In Jupyter it has a picture, for readers with no kernel. That is an output of its own, because
    refreshing a widget's output resets its controls.
    """

    _esm = _page.script("widget.js")

    library = traitlets.Unicode().tag(sync=True)
    # What a page calls this widget by, when it speaks while a cell runs.
    address = traitlets.Unicode().tag(sync=True)
    frame = traitlets.Bytes().tag(sync=True)
    status = traitlets.Enum(_STATUSES, "live").tag(sync=True)
    # Why there is no frame, or no newer one.
    message = traitlets.Unicode().tag(sync=True)
    # Whether frames come from a job's log, and so say nothing of the steps since.
    from_log = traitlets.Bool().tag(sync=True)
    # As in a Selection. Views send theirs as messages, which unlike traits all reach the kernel
    # before the next cell does. Widgets with the same `group` share it.
    choice = traitlets.Dict().tag(sync=True)
    group = traitlets.Unicode().tag(sync=True)
    hint = traitlets.Unicode().tag(sync=True)

    def __init__(self, selection: Selection, hear: Callable[[Any], None], from_log: bool) -> None:
        self.selection, self._hear, self.has_subshell = selection, hear, False
        self._as_cell = _host.as_latest_cell(_host.shell())
        self._lock = threading.RLock()
        # A frame that is yet to be sent, and the traits that threads other than a cell's have sent.
        self._held: bytes | None = None
        self._unconfirmed: set[str] = set()
        self.sent_at = -float("inf")
        self._png, self._pictured, self._display_id = b"", b"", ""
        super().__init__(
            library=Library.shared().model_id,
            address=uuid4().hex,
            from_log=from_log,
            choice=selection.choice,
            group=f"{_KERNEL} {selection.number}",
            hint=selection.hint,
        )
        self.on_msg(self.hear)
        selection.listeners.add(self)
        _widgets[self.address] = self
        _host.listen_while_busy(_host.shell(), _heard_while_busy)

    def __repr__(self) -> str:
        return "<recviz dashboard>"

    def _send(self, *args: Any, **options: Any) -> None:
        send = super()._send
        self._as_cell(lambda: send(*args, **options))

    def put(self, **traits: object) -> None:
        """Set traits in one message, from any thread."""
        with self._lock, self.hold_sync():
            for name, value in traits.items():
                if value != getattr(self, name):
                    setattr(self, name, value)
                    self._unconfirmed.discard(name)
                    if not _host.on_main_thread():
                        self._unconfirmed.add(name)

    def confirm(self) -> None:
        """Send again, from a cell, what Colab would have dropped because a thread sent it."""
        with self._lock:
            names, self._unconfirmed = self._unconfirmed, set()
            if names and self.is_open and not self.has_subshell:
                self.send_state(names)

    def hold(self, frame: bytes) -> bool:
        """Have `release` send this frame. Returns whether the browser lacks it."""
        with self._lock:
            self._held = None if frame == self.frame else frame
            return self._held is not None

    def release(self, **traits: object) -> None:
        with self._lock:
            frame, self._held = self._held, None
            if frame is not None:
                self.put(frame=frame, **traits)
                self.sent_at = time.monotonic()

    def paint(self, draw: Callable[[], bytes]) -> None:
        """Bring the picture up to date with the frame."""
        if _host.in_jupyter() and self._pictured != self.frame:
            png, self._png, self._pictured = self._png, draw(), self.frame
            if png != self._png and self._display_id:
                self._as_cell(partial(self._send_picture, update=True))

    def show(self) -> None:
        """Add the outputs to the current cell. Every copy follows the same updates."""
        if not _host.in_jupyter():
            sys.modules["marimo"].output.append(self)
            return
        display(self)
        self._display_id = self._display_id or uuid4().hex
        self._send_picture(update=False)

    def _send_picture(self, *, update: bool) -> None:
        display(
            {"image/png": b64encode(self._png or picture(None)).decode(), "text/plain": _CAPTION},
            metadata={"image/png": {"width": WIDTH, "alt": _CAPTION}},
            raw=True,
            display_id=self._display_id,
            update=update,
        )

    def hear(self, _widget: object, content: Any, _buffers: object) -> None:
        # Some front ends give a widget no way to reach another's model.
        if content == {"need": "plotly"}:
            self.send({"here": "plotly"}, [_page.gzipped_plotly()])
        elif isinstance(content, dict):
            self._hear(content)
