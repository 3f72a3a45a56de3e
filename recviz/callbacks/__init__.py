"""Callbacks that track a trainer's model, and log `Tracker.metrics` through its own loggers.

Each needs its trainer's library, which is imported only when the callback is named.

Both attach when training starts, after the model is wrapped and a checkpoint is loaded. They end a
step when the trainer does, or for a LightningModule with only fused optimizers, after each batch. A
validation belongs to the step before it. They send `metrics()` to the trainer's own loggers
whenever it logs. When training ends they detach, and warn of any grave findings.

They take `track`'s arguments, `prefix="recviz/"` for the metrics' names, and `show=True` for the
live dashboard. On several ranks the metrics are the first rank's, so give `log_dir` to see the
whole job. After resuming, the loggers get the trainer's steps, and the Run counts from 0 with a
note.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recviz.callbacks._huggingface import HuggingFace
    from recviz.callbacks._lightning import Lightning

__all__ = ["HuggingFace", "Lightning"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'recviz.callbacks' has no attribute {name!r}")
    return getattr(import_module(f"recviz.callbacks._{name.lower()}"), name)


def __dir__() -> list[str]:
    return __all__
