"""TorchRec batches: from a polars frame, and to and from a variable batch per feature."""

from recviz._stack import require_torchrec

require_torchrec()

from recviz.sparse._frames import to_kjt  # noqa: E402
from recviz.sparse._variable import dedup, expand  # noqa: E402

__all__ = ["dedup", "expand", "to_kjt"]
