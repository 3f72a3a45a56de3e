"""The anywidget that carries frames to the browser. `ext/js/widget.js` is its other end."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING, Any, ClassVar

import anywidget
import traitlets

from recviz._names import clipped
from recviz._pace import GAP
from recviz.widgets import _assets
from recviz.widgets._drill import Drill
from recviz.widgets._frame import encode
from recviz.widgets._insights import Curves

if TYPE_CHECKING:
    from recviz.run._run import Run

_STATUSES = ("waiting", "live", "stalled", "finished", "stopped", "snapshot")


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
    frame = traitlets.Bytes().tag(sync=True)
    status = traitlets.Enum(_STATUSES, "live").tag(sync=True)
    # Why there is no frame, or no newer one.
    message = traitlets.Unicode().tag(sync=True)
    # The index of a table that the browser wants in full detail. It may arrive late, and on
    # another thread.
    focus = traitlets.Int(None, allow_none=True).tag(sync=True)
    # What is selected, for a view that opens later. Views send theirs as messages, which unlike
    # traits all reach the kernel before the next cell does.
    choice = traitlets.Dict(None, allow_none=True, read_only=True).tag(sync=True)

    def __init__(self, drill: Drill | None = None) -> None:
        self.drill = drill or Drill()
        self._curves = Curves()
        self._sending = threading.RLock()
        self._sent_at = -GAP
        self._reduced_run: Run | None = None
        super().__init__(library=Library.shared().model_id)
        self.set_trait("choice", self.drill.choice)
        self.on_msg(self._answer)

    def __repr__(self) -> str:
        return "<recviz dashboard>"

    def draw(self, run: Run, status: str, *, moving: bool = False) -> None:
        """Send the run, unless the browser has it already. Waits if a frame was just sent.

        While it is `moving`, another frame will soon follow, so cache curves may lag.
        """
        with self._sending:
            self._curves.live, self._curves.moving = status == "live", moving
            frame = encode(run, self.focus, curves=self._curves)
            self.drill.show(run)
            self._reduced_run = run if frame.reduced else None
            if (frame.data, status) != (self.frame, self.status):
                time.sleep(max(0.0, self._sent_at + GAP - time.monotonic()))
                with self.hold_sync():
                    self.frame, self.status = frame.data, status
                self._sent_at = time.monotonic()

    @traitlets.observe("focus")
    def _sharpen(self, _change: object) -> None:
        with self._sending:
            if self._reduced_run is not None:
                self.draw(self._reduced_run, self.status)

    def _answer(self, _widget: object, content: Any, _buffers: object) -> None:
        if not isinstance(content, dict):
            return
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
