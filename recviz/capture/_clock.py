"""Decides what a step is, and after which steps drift is marked."""

from __future__ import annotations

from time import monotonic

from recviz.capture._hooks import Callers

# Marking drift waits for an accelerator, so there it happens no more often than this (seconds).
_ACCELERATOR_PAUSE = 2.0
# Marking also counts the buffer, which pays off over about one step per this many ids a step.
_IDS_PER_STEP_OF_PAUSE = 16_384
# On several ranks, the least steps between marks.
_RANK_PAUSE = 16


class Clock:
    """A step is one call of the model, until the user's own `step()` takes over.

    Outside a call of the model, a step ends when a module that has run in it runs again.
    """

    def __init__(self, one_of_several: bool = False) -> None:
        self._one_of_several = one_of_several
        self.manual = False
        self.callers = Callers()
        self.restart()

    def restart(self) -> None:
        self.step = 0
        self._begun = False
        self._ran: set[object] = set()
        self._marked = (0, 0, monotonic())

    @property
    def steps(self) -> int:
        return self.step + self._begun

    def repeats(self, module: object | None) -> bool:
        """Whether calling `module`, or the whole model if None, starts this step's work again."""
        return self._begun if module is None else module in self._ran and not self.callers.has_any()

    def advance(self) -> None:
        self.step += 1
        self._begun = False
        self._ran.clear()

    def ran(self, module: object | None) -> None:
        self._begun = True
        self._ran.add(module)

    def take_mark(self, ids_seen: int, on_cpu: bool) -> bool:
        """Whether to mark drift now that a step has ended: eight times per doubling of the run."""
        done = self.step
        if done > 2 and done % max(4, 1 << max(0, done.bit_length() - 4)):
            return False
        steps, ids, when = self._marked
        doubled = done & (done - 1) == 0
        if self._one_of_several:  # Ranks must mark the same steps, whatever their load or speed.
            return done % _RANK_PAUSE == 0 or (doubled and on_cpu)
        if not doubled and ids_seen - ids > _IDS_PER_STEP_OF_PAUSE * (done - steps) ** 2:
            return False
        if not on_cpu and monotonic() - when < _ACCELERATOR_PAUSE:
            return False
        self._marked = (done, ids_seen, monotonic())
        return True
