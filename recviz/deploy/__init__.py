"""From training to serving."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recviz.deploy._compress._file import load_compressed
    from recviz.deploy._compress._result import Compressed
    from recviz.deploy._compress._search import compress
    from recviz.deploy._export import export, register_processor, restore
    from recviz.deploy._masked import masked
    from recviz.deploy._pruned import load_pruned, save_pruned
    from recviz.deploy._shrink import shrink
    from recviz.deploy._stream._directory import compact
    from recviz.deploy._stream._format import StreamError
    from recviz.deploy._stream._publisher import Published, Publisher
    from recviz.deploy._stream._subscriber import Subscriber

__all__ = [
    "Compressed",
    "Published",
    "Publisher",
    "StreamError",
    "Subscriber",
    "compact",
    "compress",
    "export",
    "load_compressed",
    "load_pruned",
    "masked",
    "register_processor",
    "restore",
    "save_pruned",
    "shrink",
]

# Loaded on first use, so that streaming a plain PyTorch model needs no TorchRec.
_HOMES = {
    "Compressed": "recviz.deploy._compress._result",
    "Published": "recviz.deploy._stream._publisher",
    "Publisher": "recviz.deploy._stream._publisher",
    "StreamError": "recviz.deploy._stream._format",
    "Subscriber": "recviz.deploy._stream._subscriber",
    "compact": "recviz.deploy._stream._directory",
    "compress": "recviz.deploy._compress._search",
    "load_compressed": "recviz.deploy._compress._file",
    "export": "recviz.deploy._export",
    "load_pruned": "recviz.deploy._pruned",
    "masked": "recviz.deploy._masked",
    "register_processor": "recviz.deploy._export",
    "restore": "recviz.deploy._export",
    "save_pruned": "recviz.deploy._pruned",
    "shrink": "recviz.deploy._shrink",
}

# torch.export.load needs the operator, and may be called before any of the names above is used.
if sys.modules.get("torchrec") is not None:
    import_module("recviz.deploy._export")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'recviz.deploy' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
