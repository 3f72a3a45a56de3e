"""The callback for Hugging Face's `Trainer`."""

from __future__ import annotations

import inspect
from typing import Any

from recviz.callbacks._base import Tracking

try:
    from transformers.integrations import INTEGRATION_TO_CALLBACK
    from transformers.trainer_callback import CallbackHandler, TrainerCallback
except ImportError as error:
    raise ImportError(
        "recviz.callbacks.HuggingFace needs transformers: pip install transformers accelerate"
    ) from error


def _loggers() -> list[Any]:
    """The callbacks for `report_to`. A callback is not told of the others, so ask its caller."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    every = frame.f_locals["self"].callbacks if frame else []
    return [
        callback
        for callback in every
        if isinstance(callback, tuple(INTEGRATION_TO_CALLBACK.values()))
    ]


class HuggingFace(Tracking, TrainerCallback):
    """`Trainer(callbacks=[HuggingFace()])` tracks `train`, and logs wherever `report_to` says.

    A step is one of the trainer's, with all its accumulated batches. `tracker` is the Tracker.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._attach(given["model"], state.global_step)
        self._loggers = _loggers()

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._step()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """The loggers have been called already, so they are called again, with these alone."""
        if "loss" in given["logs"] or "train_loss" in given["logs"]:
            metrics = self._metrics() if state.is_world_process_zero and self._loggers else {}
            for logger in self._loggers if metrics else ():
                logger.on_log(args, state, control, **{**given, "logs": dict(metrics)})

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._finish()
