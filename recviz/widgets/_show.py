"""`recviz.show`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from recviz.run._run import Run
from recviz.run._store._load import NothingWritten, load, locate

if TYPE_CHECKING:
    import polars as pl

    from recviz.capture._tracker import Tracker
    from recviz.widgets._follow import Follower
    from recviz.widgets._outputs import Outputs


def _shell() -> Any:
    """The running IPython shell, or None. A script never pays for importing IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _in_jupyter() -> bool:
    return getattr(_shell(), "kernel", None) is not None


class Dashboard:
    """A dashboard that `show` has displayed. Displaying it in a later cell gives another view."""

    def __init__(self, outputs: Outputs | None) -> None:
        self._outputs = outputs
        self._cell = getattr(_shell(), "execution_count", None)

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
        if self._outputs is not None and _shell().execution_count != self._cell:
            self._outputs.display()


class Following(Dashboard):
    """The dashboard of a saved run or a `log_dir`, which follows what is written there."""

    def __init__(self, path: Path, follower: Follower | None) -> None:
        super().__init__(follower.outputs if follower else None)
        self._path, self._follower = path, follower

    def snapshot(self) -> Run:
        """The run as it is on disk now, like `recviz.load`."""
        return load(self._path)

    def detach(self) -> None:
        """Show what is on disk now, and stop following."""
        if self._follower is not None:
            self._follower.look()
            self._follower.stop()


def is_showable(source: object) -> bool:
    # No Tracker exists before its module is loaded, and loading it would import torch.
    trackers = sys.modules.get("recviz.capture._tracker")
    kinds = (str, os.PathLike, Run, Following)
    return isinstance(source, (*kinds, trackers.Tracker) if trackers else kinds)


@overload
def show(source: str | os.PathLike[str] | Following) -> Following: ...
@overload
def show(source: Tracker | Run) -> Dashboard: ...
def show(source: Tracker | Run | str | os.PathLike[str] | Following) -> Dashboard:
    """Display the dashboard of a Tracker, live until it is detached, of a Run, or of a path.

    A path is a saved run or a job's `log_dir`. It is followed as it is written, and need not
    exist yet; the result then has `snapshot()` and `detach()`. Outside Jupyter this prints a text
    summary instead.
    """
    if not is_showable(source):
        raise TypeError(
            f"show() takes a Tracker, a Run or a path, not {type(source).__name__}. "
            "For a model, use recviz.track(model).show()."
        )
    if isinstance(source, Following):
        source = source._path
    if isinstance(source, (str, os.PathLike)):
        return _show_path(Path(source).expanduser().absolute())
    if not _in_jupyter():
        print(repr(source))
        return Dashboard(None)

    from recviz.widgets._drill import Drill
    from recviz.widgets._feed import outputs_of
    from recviz.widgets._outputs import Outputs

    if isinstance(source, Run):
        outputs = Outputs(source, "snapshot")
    elif source._attached:
        outputs = outputs_of(source, _shell())
    else:
        outputs = Outputs(source._frame(), "stopped", Drill.of(source))
    outputs.display()
    return Dashboard(outputs)


def _show_path(path: Path) -> Following:
    if not _in_jupyter():
        try:
            print(repr(load(path)))
        except NothingWritten:
            print(f"recviz: nothing has been written to {path} yet.")
        return Following(path, None)

    from recviz.widgets._follow import follow

    # A file will never turn into a run, so that error is raised here and not waited out.
    with suppress(OSError):
        locate(path)
    follower = follow(path, _shell())
    follower.outputs.display()
    return Following(path, follower)
