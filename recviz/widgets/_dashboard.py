"""Displays the dashboard of a tracker or a record, or outside Jupyter, prints its text."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars as pl

    from recviz.run._record import Record
    from recviz.widgets._feed import Live
    from recviz.widgets._outputs import Outputs


def shell() -> Any:
    """The running IPython shell, or None. A script never pays for importing IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_jupyter() -> bool:
    return getattr(shell(), "kernel", None) is not None


class Dashboard:
    """A dashboard that `show` has displayed. Displaying it in a later cell gives another view."""

    def __init__(self, outputs: Outputs | None) -> None:
        self._outputs = outputs
        self._cell = getattr(shell(), "execution_count", None)

    @property
    def selection(self) -> pl.DataFrame:
        """Every row selected or found in the browser, now: `table` and the columns of `Run.rows`.

        Empty if nothing is selected. All dashboards of one tracker share a selection. One that is
        made while a cell runs may arrive only when that cell ends.
        """
        from recviz.widgets._drill import Drill

        return (self._outputs.widget.drill if self._outputs else Drill()).selection()

    def __repr__(self) -> str:
        return "<recviz dashboard>"

    def _ipython_display_(self) -> None:
        if self._outputs is not None and shell().execution_count != self._cell:
            self._outputs.display()


def _shown(outputs: Outputs) -> Dashboard:
    outputs.display()
    return Dashboard(outputs)


def _printed(subject: object) -> Dashboard:
    print(repr(subject))
    return Dashboard(None)


def show_record(record: Record, run: object) -> Dashboard:
    if not in_jupyter():
        return _printed(run)
    from recviz.widgets._outputs import Outputs
    from recviz.widgets._source import Fixed

    return _shown(Outputs(Fixed(record), "snapshot"))


def show_tracker(source: Live, tracker: object) -> Dashboard:
    if not in_jupyter():
        return _printed(tracker)
    from recviz.widgets._drill import Drill
    from recviz.widgets._feed import outputs_of
    from recviz.widgets._outputs import Outputs

    if source.status == "live":
        return _shown(outputs_of(source, shell()))
    return _shown(Outputs(source, "stopped", Drill.of(source)))
