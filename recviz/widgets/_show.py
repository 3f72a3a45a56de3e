"""`recviz.show`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, overload

from recviz.run._run import Run, load
from recviz.run._store._load import NothingWritten, locate
from recviz.widgets._dashboard import Dashboard, in_jupyter, shell, show_record

if TYPE_CHECKING:
    from recviz.capture._tracker import Tracker
    from recviz.widgets._follow import Follower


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
    return show_record(source._record, source) if isinstance(source, Run) else source.show()


def _show_path(path: Path) -> Following:
    if not in_jupyter():
        try:
            print(repr(load(path)))
        except NothingWritten:
            print(f"recviz: nothing has been written to {path} yet.")
        return Following(path, None)

    from recviz.widgets._follow import follow

    # A file will never turn into a run, so that error is raised here and not waited out.
    with suppress(OSError):
        locate(path)
    follower = follow(path, shell())
    follower.outputs.display()
    return Following(path, follower)
