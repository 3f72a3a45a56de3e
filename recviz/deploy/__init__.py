"""From training to serving."""

from __future__ import annotations

from importlib import import_module
from typing import Any

__all__: list[str] = []

# Loaded on first use, so that streaming a plain PyTorch model needs no TorchRec.
_HOMES: dict[str, str] = {}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'recviz.deploy' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
