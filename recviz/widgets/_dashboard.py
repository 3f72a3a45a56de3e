"""Displays the dashboard of a tracker or a record, or outside a notebook, prints its text."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from recviz.widgets._host import cell_number, in_jupyter, in_marimo

if TYPE_CHECKING:
    import anywidget
    import polars as pl

    from recviz.run._record import Record
    from recviz.widgets._feed import Live
    from recviz.widgets._outputs import Outputs


class Dashboard:
    """What `show` returns. Displaying it in a later cell gives another view."""

    def __init__(
        self, start: Callable[[], Outputs], text: Callable[[], str], display: bool
    ) -> None:
        self._start = start
        self._cell = cell_number() if display else None
        if in_jupyter() or in_marimo():
            outputs = self._outputs
            if display:
                outputs.display()
        elif display:
            print(text())

    @cached_property
    def _outputs(self) -> Outputs:
        # A tracker's would keep its model.
        return vars(self).pop("_start")()

    @property
    def widget(self) -> anywidget.AnyWidget:
        """The live widget itself, for a layout of ipywidgets' or marimo's."""
        return self._outputs.widget

    @property
    def selection(self) -> pl.DataFrame:
        """Every row selected or found in the browser, now: `table` and the columns of `Run.rows`.

        Empty if nothing is selected. All dashboards of one tracker share a selection. Where the
        front end has no subshells, one that is made while a cell runs arrives when that cell ends.
        """
        from recviz.widgets._drill import NOTHING

        if "_outputs" not in vars(self):
            return NOTHING.clone()
        return self._outputs.widget.drill.selection()

    def __repr__(self) -> str:
        return "<recviz dashboard>"

    def _ipython_display_(self) -> None:
        if in_jupyter() and cell_number() != self._cell:
            self._outputs.display()

    def _display_(self) -> anywidget.AnyWidget:
        """For marimo, where a cell's last expression replaces what the cell has shown."""
        return self.widget


def show_record(record: Record, run: object, display: bool = True) -> Dashboard:
    def start() -> Outputs:
        from recviz.widgets._outputs import Outputs
        from recviz.widgets._source import Fixed

        return Outputs(Fixed(record), "snapshot")

    return Dashboard(start, run.__repr__, display)


def show_tracker(source: Live, tracker: object, display: bool) -> Dashboard:
    def start() -> Outputs:
        from recviz.widgets._drill import Drill
        from recviz.widgets._feed import outputs_of
        from recviz.widgets._outputs import Outputs

        if source.status == "live":
            return outputs_of(source)
        return Outputs(source, "stopped", Drill.of(source))

    return Dashboard(start, tracker.__repr__, display)
