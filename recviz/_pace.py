"""When the next frame, or the next write of a log, may be made."""

from __future__ import annotations

# Seconds from the end of one frame to the start of the next: at most four frames a second.
GAP = 0.25
# The share of the time that making frames may take in the long run.
SHARE = 0.01
# Seconds of work that can be saved up, so that a short run is live from start to end.
CREDIT = 2.5


class Pace:
    """A token bucket of seconds. Times are those of one monotonic clock."""

    def __init__(self, now: float, gap: float = GAP) -> None:
        self._gap = gap
        self._credit = CREDIT
        self._since = now
        self.last_cost = 0.0

    def spend(self, start: float, end: float) -> None:
        """Charge for a frame that was made between these times."""
        self.last_cost = end - start
        earned = (end - self._since) * SHARE
        self._credit = min(CREDIT, self._credit + earned) - self.last_cost
        self._since = end

    def due(self, overdraft: float = 0.0) -> float:
        """The earliest time for another frame, if it may leave `overdraft` seconds of debt."""
        return self._since + max(self._gap, -(self._credit + overdraft) / SHARE)
