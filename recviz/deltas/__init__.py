"""`ModelDeltaTracker`. The further names here are for recviz's other parts, not for users."""

from recviz.deltas._modes import TrackingMode
from recviz.deltas._tracker import ModelDeltaTracker
from recviz.deltas._windows import DeltaRows, merge, select

__all__ = ["DeltaRows", "ModelDeltaTracker", "TrackingMode", "merge", "select"]
