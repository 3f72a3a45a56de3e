"""Live views of what a model's embedding tables are doing.

Start with `recviz.track(model)`, or `%load_ext recviz` and `%recviz model` in a notebook.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recviz._errors import RecvizWarning
    from recviz.analysis._prune import PrunePlan
    from recviz.analysis._run import Run, load
    from recviz.deltas._modes import TrackingMode
    from recviz.deltas._tracker import ModelDeltaTracker
    from recviz.deltas._windows import DeltaRows
    from recviz.deploy._ablate import ablate
    from recviz.offline._diff import Changes, diff
    from recviz.offline._profile import profile
    from recviz.tracker._tracker import Tracker, track
    from recviz.view._selection import selection
    from recviz.view._show import show
    from recviz.view._worth import Worth

__version__ = "0.1.0"
__all__ = [
    "Changes",
    "DeltaRows",
    "ModelDeltaTracker",
    "PrunePlan",
    "RecvizWarning",
    "Run",
    "Tracker",
    "TrackingMode",
    "Worth",
    "ablate",
    "diff",
    "load",
    "profile",
    "selection",
    "show",
    "track",
]

# Loaded on first use, so that importing recviz costs nothing and needs no torch.
_HOMES = {
    "Changes": "recviz.offline._diff",
    "DeltaRows": "recviz.deltas._windows",
    "ModelDeltaTracker": "recviz.deltas._tracker",
    "PrunePlan": "recviz.analysis._prune",
    "RecvizWarning": "recviz._errors",
    "Run": "recviz.analysis._run",
    "Tracker": "recviz.tracker._tracker",
    "TrackingMode": "recviz.deltas._modes",
    "Worth": "recviz.view._worth",
    "ablate": "recviz.deploy._ablate",
    "diff": "recviz.offline._diff",
    "load": "recviz.analysis._run",
    "profile": "recviz.offline._profile",
    "selection": "recviz.view._selection",
    "show": "recviz.view._show",
    "track": "recviz.tracker._tracker",
}
_SUBPACKAGES = ("callbacks", "deploy", "sparse")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"recviz.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'recviz' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]


def load_ipython_extension(shell: Any) -> None:
    """Register `%recviz`; IPython calls this on `%load_ext recviz`."""
    import_module("recviz._ext.magic").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Detach what `%recviz` attached; IPython calls this on `%unload_ext` and `%reload_ext`."""
    import_module("recviz._ext.magic").unload(shell)
