"""Callbacks that track a trainer's model, and log `Tracker.metrics` through its own loggers.

Each needs its trainer's library, which is imported only when the callback is named.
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
