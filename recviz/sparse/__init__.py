"""TorchRec batches: from polars, to and from a variable batch per feature, and through pytrees."""

from recviz._stack import require_torchrec

require_torchrec()

from recviz.sparse._frames import to_kjt  # noqa: E402
from recviz.sparse._stride import keep_stride  # noqa: E402
from recviz.sparse._variable import dedup, expand  # noqa: E402

__all__ = ["dedup", "expand", "keep_stride", "to_kjt"]
