"""A dashboard's two notebook outputs: the widget, and a picture for readers with no kernel."""

from __future__ import annotations

from base64 import b64encode
from uuid import uuid4

from IPython.display import display

from recviz.count._summary import Summary
from recviz.plots._picture import WIDTH, picture
from recviz.widgets._drill import Drill
from recviz.widgets._source import Source
from recviz.widgets._widget import DashboardWidget

# Constant, because notebook tests compare an output's first text with its saved text.
_CAPTION = "recviz dashboard (static picture)"


class Outputs:
    """They are separate outputs because refreshing a widget's own output resets its controls."""

    def __init__(self, source: Source | None, status: str, drill: Drill | None = None) -> None:
        self.widget = DashboardWidget(drill)
        self.widget.status = status
        self._display_id = uuid4().hex
        summary = None if source is None else self.widget.draw_all(source, status)
        self._png, self._pictured = picture(summary), self.widget.frame

    def display(self) -> None:
        """Add both outputs to the current cell. Every copy follows the same updates."""
        display(self.widget)
        self._send_picture(update=False)

    def show(self, source: Source, status: str) -> None:
        """Bring both up to date, with every table."""
        self.repaint(self.widget.draw_all(source, status))

    def repaint(self, summary: Summary) -> None:
        """Bring the picture up to date with the summary that the widget has been given."""
        if self._pictured != self.widget.frame:
            png, self._png, self._pictured = self._png, picture(summary), self.widget.frame
            if png != self._png:
                self._send_picture(update=True)

    def _send_picture(self, *, update: bool) -> None:
        display(
            {"image/png": b64encode(self._png).decode(), "text/plain": _CAPTION},
            metadata={"image/png": {"width": WIDTH, "alt": _CAPTION}},
            raw=True,
            display_id=self._display_id,
            update=update,
        )
