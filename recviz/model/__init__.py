"""All that touches the user's model. The names here are for recviz's other parts, not for users."""

# ruff: noqa: E402
from recviz._stack import require_torch

require_torch()

from recviz.model._adapters import KERNEL_PACKAGES, discover, has_embeddings, outdated
from recviz.model._adapters._base import (
    Call,
    ModelTables,
    Source,
    Table,
    Unseen,
    is_ids,
    overrides_forward,
)
from recviz.model._gate import Gate
from recviz.model._guard import bookkeeping, world
from recviz.model._tensors import Unreadable, where
from recviz.model._trials import trial, writable_parts, writing
from recviz.model._walk import WRAPPED, Place, unwrap, walk

__all__ = [
    "KERNEL_PACKAGES",
    "WRAPPED",
    "Call",
    "Gate",
    "ModelTables",
    "Place",
    "Source",
    "Table",
    "Unreadable",
    "Unseen",
    "bookkeeping",
    "discover",
    "has_embeddings",
    "is_ids",
    "outdated",
    "overrides_forward",
    "trial",
    "unwrap",
    "walk",
    "where",
    "world",
    "writable_parts",
    "writing",
]
