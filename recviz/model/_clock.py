"""Decides what a step is."""

from __future__ import annotations

from recviz.model._hooks import Callers


class Clock:
    """A step is one call of the model, until the user's own `step()` takes over.

    Outside a call of the model, a step ends when a module that has run in it runs again.
    """

    def __init__(self, manual: bool = False) -> None:
        self.manual = manual
        self.callers = Callers()
        self.restart()

    def restart(self) -> None:
        self.step = 0
        # The modules that have run in this step, with None for the whole model.
        self.ran: set[object] = set()
        self._ahead: dict[object, int] = {}

    @property
    def steps(self) -> int:
        return max(self.step + bool(self.ran), max(self._ahead.values(), default=-1) + 1)

    def step_ahead(self, module: object) -> int:
        """The step that a pipeline's lookup is for: it runs one or two calls before the model's."""
        coming = self.step + bool(self.ran)
        step = self._ahead[module] = min(max(self._ahead.get(module, -1) + 1, coming), coming + 1)
        return step

    def repeats(self, module: object | None) -> bool:
        """Whether calling `module`, or the whole model if None, starts this step's work again."""
        if module is None:
            return bool(self.ran)
        return module in self.ran and not (self.callers.frames and self.callers.has_any())

    def advance(self) -> None:
        self.step += 1
        self.ran.clear()
