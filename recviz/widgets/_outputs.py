"""A dashboard's two notebook outputs: the widget, and a picture for readers with no kernel."""

from __future__ import annotations

from base64 import b64encode
from typing import TYPE_CHECKING
from uuid import uuid4

from IPython.display import display

from recviz.plots._picture import WIDTH, picture
from recviz.widgets._widget import DashboardWidget

if TYPE_CHECKING:
    from recviz.run._run import Run
    from recviz.widgets._drill import Drill

# Constant, because notebook tests compare an output's first text with its saved text.
_CAPTION = "recviz dashboard (static picture)"


class Outputs:
    """They are separate outputs because refreshing a widget's own output resets its controls."""

    def __init__(self, run: Run | None, status: str, drill: Drill | None = None) -> None:
        self.widget = DashboardWidget(drill)
        if run is None:
            self.widget.status = status
        else:
            self.widget.draw(run, status)
        self._display_id = uuid4().hex
        self._png, self._pictured = picture(run), self.widget.frame

    def display(self) -> None:
        """Add both outputs to the current cell. Every copy follows the same updates."""
        display(self.widget)
        self._send_picture(update=False)

    def repaint(self, run: Run) -> None:
        """Bring the picture up to date with `run`, which the widget has been given."""
        if self._pictured != self.widget.frame:
            self._png, self._pictured = picture(run), self.widget.frame
            self._send_picture(update=True)

    def _send_picture(self, *, update: bool) -> None:
        display(
            {"image/png": b64encode(self._png).decode(), "text/plain": _CAPTION},
            metadata={"image/png": {"width": WIDTH, "alt": _CAPTION}},
            raw=True,
            display_id=self._display_id,
            update=update,
        )
