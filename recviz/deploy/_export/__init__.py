"""`torch.export` with each embedding collection as one operator, and the way back."""

from recviz._stack import require_torchrec

require_torchrec()

from recviz.deploy._export._config import register_processor  # noqa: E402
from recviz.deploy._export._restore import restore  # noqa: E402
from recviz.deploy._export._trace import export  # noqa: E402

__all__ = ["export", "register_processor", "restore"]
