"""Displays the dashboard of a Run, a tracker or a path, or outside a notebook, prints its text."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from recviz._threads import cached_property
from recviz.view._host import cell_id, cell_number, in_jupyter, in_marimo

if TYPE_CHECKING:
    import anywidget
    import polars as pl

    from recviz._storage import Place
    from recviz.store._reader import Stored
    from recviz.tracker._live import LiveRun
    from recviz.view._feed import Feed
    from recviz.view._widget import DashboardWidget

# The paths that are followed, until each cell that showed one is run again.
followed: dict[Place, Feed] = {}


class Dashboard:
    """What `show` returns. Displaying it in a later cell gives another view."""

    def __init__(
        self, start: Callable[[], DashboardWidget], text: Callable[[], str], display: bool
    ) -> None:
        self._start = start
        self._cell = cell_number() if display else None
        if in_jupyter() or in_marimo():
            widget = self._widget
            if display:
                widget.show()
        elif display:
            print(text())

    @cached_property
    def _widget(self) -> DashboardWidget:
        return self._start()

    @property
    def widget(self) -> anywidget.AnyWidget:
        """The live widget itself, for a layout of ipywidgets' or marimo's."""
        return self._widget

    @property
    def selection(self) -> pl.DataFrame:
        """Every row selected or found in the browser, now: `table` and the columns of `Run.rows`.

        Empty if nothing is selected. All dashboards of one tracker share a selection. Where the
        front end has no subshells, one that is made while a cell runs arrives when that cell ends.

        The browser lists the 200 hottest, and this has them all. Choosing another table clears it.
        So does a new tracker in the same cell or of the same variable, and the old dashboard's
        `selection` then warns.
        """
        from recviz.view._selection import no_rows

        if "_widget" not in vars(self):
            return no_rows()
        return self._widget.selection.rows()

    def __repr__(self) -> str:
        return "<recviz dashboard>"

    def _ipython_display_(self) -> None:
        if in_jupyter() and cell_number() != self._cell:
            self._widget.show()

    def _display_(self) -> anywidget.AnyWidget:
        """For marimo, where a cell's last expression replaces what the cell has shown."""
        return self.widget


def _is_reusable(feed: Feed | None) -> bool:
    """In marimo each cell owns its widget."""
    return feed is not None and feed.is_following and feed.widget.is_open and not in_marimo()


def show_run(stored: Stored, text: Callable[[], str], display: bool = True) -> Dashboard:
    def start() -> DashboardWidget:
        from recviz.view._feed import Feed
        from recviz.view._selection import Selection
        from recviz.view._sources import RunSource

        return Feed(Selection(RunSource(stored))).widget

    return Dashboard(start, text, display)


def show_tracker(live: LiveRun, text: Callable[[], str], display: bool) -> Dashboard:
    """All its views share one feed while it is attached, and one selection for good."""

    def start() -> DashboardWidget:
        from recviz.view._feed import Feed
        from recviz.view._selection import Selection
        from recviz.view._sources import TrackerSource

        if live.capture is not None and _is_reusable(live.feed):
            live.feed.after_cell()
        else:
            source = TrackerSource(live)
            selection = live.feed.widget.selection if live.feed else Selection(source)
            live.feed = Feed(selection, source)
            if live.capture is not None:
                selection.take_over([*source.names.names, *filter(None, [cell_id()])])
        return live.feed.widget  # type: ignore[no-any-return]

    return Dashboard(start, text, display)


def follow(path: Place) -> Feed:
    """The path's one feed, up to date."""
    from recviz.view._feed import Feed
    from recviz.view._selection import Selection
    from recviz.view._sources import PathSource

    for ended in [other for other, feed in followed.items() if not feed.is_following]:
        del followed[ended]
    if _is_reusable(followed.get(path)):
        followed[path].refresh()
    else:
        followed[path] = Feed(Selection(PathSource(path)))
    followed[path].source.cells.add(cell_id())  # type: ignore[attr-defined]
    return followed[path]
