"""A dashboard's outputs: the widget and, in Jupyter, a picture for readers with no kernel."""

from __future__ import annotations

import sys
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from uuid import uuid4

from IPython.display import display

from recviz.count._summary import Summary
from recviz.plots._picture import WIDTH, picture
from recviz.widgets._drill import Drill
from recviz.widgets._host import in_jupyter
from recviz.widgets._source import Source
from recviz.widgets._widget import DashboardWidget

# Constant, because notebook tests compare an output's first text with its saved text.
_CAPTION = "recviz dashboard (static picture)"


class Outputs:
    """They are separate outputs because refreshing a widget's own output resets its controls."""

    def __init__(self, source: Source | None, status: str, drill: Drill | None = None) -> None:
        self.widget = DashboardWidget(drill, status)
        self._display_id: str | None = None
        summary = None
        if source is not None:
            self.widget.draw_all(source, summary := source.summary(), status)
        self._png, self._pictured = picture(summary) if in_jupyter() else b"", self.widget.frame

    def hold(self, frame: bytes, paint: Callable[[], bytes]) -> None:
        """Show a frame that is of no run, and never changes."""
        self.widget.put(frame=frame)
        self._png = self._png and paint()

    def display(self) -> None:
        """Add the outputs to the current cell. Every copy follows the same updates."""
        if not self._png:
            sys.modules["marimo"].output.append(self.widget)
            return
        display(self.widget)
        self._display_id = self._display_id or uuid4().hex
        self._send_picture(update=False)

    def show(self, source: Source, summary: Summary, status: str) -> None:
        """Bring both up to date, with a summary of every table."""
        self.widget.draw_all(source, summary, status)
        self.repaint(summary)

    def repaint(self, summary: Summary) -> None:
        """Bring the picture up to date with the summary that the widget has been given."""
        if self._png and self._pictured != self.widget.frame:
            png, self._png, self._pictured = self._png, picture(summary), self.widget.frame
            if png != self._png and self._display_id:
                self.widget.as_cell(partial(self._send_picture, update=True))

    def _send_picture(self, *, update: bool) -> None:
        display(
            {"image/png": b64encode(self._png).decode(), "text/plain": _CAPTION},
            metadata={"image/png": {"width": WIDTH, "alt": _CAPTION}},
            raw=True,
            display_id=self._display_id,
            update=update,
        )
