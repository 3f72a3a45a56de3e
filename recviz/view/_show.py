"""`recviz.show`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, overload

from recviz._storage import Place, place
from recviz.analysis._run import Run, load
from recviz.store._logs import NothingWritten, locate
from recviz.view._dashboard import Dashboard, follow, show_run

if TYPE_CHECKING:
    from recviz.offline._diff import Changes
    from recviz.tracker._tracker import Tracker
    from recviz.view._feed import Feed
    from recviz.view._widget import DashboardWidget


class Following(Dashboard):
    """The dashboard of a saved run or a `log_dir`, which follows what is written there.

    A restarted job replaces the earlier one on screen. Following also stops when you run the cell
    again, if the front end gives its cells ids, as JupyterLab does. Cells that show one path share
    one reader.
    """

    def __init__(self, path: Place, display: bool) -> None:
        self._path = path
        self._feed: Feed | None = None
        super().__init__(self._follow, self._text, display)

    def _follow(self) -> DashboardWidget:
        # A file will never turn into a run, so that error is raised here and not waited out.
        with suppress(OSError):
            locate(self._path)
        self._feed = follow(self._path)
        return self._feed.widget

    def _text(self) -> str:
        try:
            return repr(self.snapshot())
        except NothingWritten as nothing:
            return f"recviz: nothing has been written to {self._path} yet. {nothing.advice}".strip()

    def snapshot(self) -> Run:
        """The run as it is on disk now, like `recviz.load`."""
        return load(str(self._path))

    def detach(self) -> None:
        """Show what is on disk now, and stop following."""
        if self._feed is not None:
            self._feed.refresh()
            self._feed.stop()


def is_showable(source: object) -> bool:
    # Neither exists before its module is loaded, and loading it would import torch.
    homes = {"Tracker": "recviz.tracker._tracker", "Changes": "recviz.offline._diff"}
    loaded = [
        getattr(sys.modules[home], kind) for kind, home in homes.items() if home in sys.modules
    ]
    return isinstance(source, (str, os.PathLike, Run, Following, *loaded))


@overload
def show(source: str | os.PathLike[str] | Following, *, display: bool = True) -> Following: ...
@overload
def show(source: Tracker | Run | Changes, *, display: bool = True) -> Dashboard: ...
def show(
    source: Tracker | Run | Changes | str | os.PathLike[str] | Following, *, display: bool = True
) -> Dashboard:
    """Display the dashboard of a Tracker, live until it is detached, of a Run, a diff or a path.

    A path or a URL is a saved run or a job's `log_dir`. It is followed as it is written, and need
    not exist yet; the result then has `snapshot()` and `detach()`. Outside a notebook this prints a
    text summary instead. With `display=False` nothing appears until you place the result's
    `widget`.
    """
    if not is_showable(source):
        raise TypeError(
            f"show() takes a Tracker, a Run or a path, not {type(source).__name__}. "
            "For a model, use recviz.track(model).show()."
        )
    if isinstance(source, Following):
        return Following(source._path, display)
    if isinstance(source, (str, os.PathLike)):
        return Following(place(source), display)
    if isinstance(source, Run):
        return show_run(source._stored, source.__repr__, display)
    return source.show(display=display)
