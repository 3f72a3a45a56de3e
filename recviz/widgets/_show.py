"""`recviz.show`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from recviz.run._run import Run

if TYPE_CHECKING:
    from recviz.capture._tracker import Tracker
    from recviz.widgets._outputs import Outputs


def _shell() -> Any:
    """The running IPython shell, or None. A script never pays for importing IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


class Dashboard:
    """A dashboard that `show` has displayed. Displaying it in a later cell gives another view."""

    def __init__(self, outputs: Outputs | None) -> None:
        self._outputs = outputs
        self._cell = getattr(_shell(), "execution_count", None)

    def __repr__(self) -> str:
        return "<recviz dashboard>"

    def _ipython_display_(self) -> None:
        if self._outputs is not None and _shell().execution_count != self._cell:
            self._outputs.display()


def show(source: Tracker | Run) -> Dashboard:
    """Display the dashboard of a Tracker, live until it is detached, or of a Run.

    Outside Jupyter this prints a text summary instead.
    """
    # No Tracker exists before its module is loaded, and loading it would import torch.
    trackers = sys.modules.get("recviz.capture._tracker")
    if not isinstance(source, (Run, trackers.Tracker) if trackers else Run):
        raise TypeError(
            f"show() takes a Tracker or a Run, not {type(source).__name__}. "
            "For a model, use recviz.track(model).show()."
        )
    shell = _shell()
    if getattr(shell, "kernel", None) is None:
        print(repr(source))
        return Dashboard(None)

    from recviz.widgets._feed import outputs_of
    from recviz.widgets._outputs import Outputs

    if isinstance(source, Run):
        outputs = Outputs(source, "snapshot")
    elif source._attached:
        outputs = outputs_of(source, shell)
    else:
        outputs = Outputs(source._frame(), "stopped")
    outputs.display()
    return Dashboard(outputs)
