"""What the callbacks of all trainers do."""

from __future__ import annotations

from inspect import signature
from typing import Any

from torch import nn

from recviz._errors import warn
from recviz._names import clipped, printable
from recviz.model import world
from recviz.tracker._tracker import Tracker, track

_MOST_SAID = 5


class Tracking:
    """The trainer ends the steps, and a fault here never stops it."""

    def __init__(self, prefix: str = "recviz/", show: bool = False, **options: Any) -> None:
        """
        Args:
            prefix: Comes before the name of each metric.
            show: Display the live dashboard when training starts.
            options: Those of `recviz.track`, such as `labels` and `log_dir`.
        """
        signature(track).bind(None, **options)
        self._prefix, self._shows, self._options = prefix, show, options
        # From the start of training on. After its end, it is detached and can still be read.
        self.tracker: Tracker | None = None
        self._is_attached = False

    def _attach(self, model: nn.Module, first_step: int) -> None:
        self._detach()
        try:
            self.tracker = track(model, **{"manual_steps": True, **self._options})
        except (ValueError, TypeError, KeyError) as error:
            self.tracker = None
            warn(f"recviz is not tracking this training. {error}")
            return
        self._is_attached = True
        if first_step:
            text = (
                f"Training resumed here: step 0 of this run is the trainer's step {first_step:,}."
            )
            self.tracker._live.attached().notes.add("model", text, quiet=True)
        if self._shows and not world()[0]:
            self.tracker.show()

    def _step(self) -> None:
        """A validation that follows is part of the step."""
        if self.tracker is not None and (capture := self.tracker._live.capture) is not None:
            capture.events.end_training_step()

    def _metrics(self) -> dict[str, float]:
        found = {} if self.tracker is None else self.tracker.metrics()
        return {self._prefix + name: value for name, value in found.items()}

    def _detach(self, error: BaseException | None = None) -> None:
        if self.tracker is not None and self._is_attached:
            self._is_attached = False
            self.tracker._end(error)

    def _finish(self) -> None:
        """With no dashboard, this is where the user hears of what is wrong."""
        self._detach()
        if self.tracker is not None and not self._shows and not world()[0]:
            from recviz.analysis._findings import shown

            found = shown(self.tracker._live.snapshot())
            for finding in [each for each in found if each.severity != "info"][:_MOST_SAID]:
                warn(f"recviz: {printable(clipped(finding.message, 600))}")

    def __getstate__(self) -> dict[str, Any]:
        """A trainer that spawns its ranks sends them a copy, which attaches there."""
        return {**vars(self), "tracker": None, "_is_attached": False}
