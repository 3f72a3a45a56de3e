"""The callback for Hugging Face's `Trainer`."""

from __future__ import annotations

import inspect
from functools import partial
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
        self._loggers = _loggers() if state.is_world_process_zero else []
        for logger in self._loggers:
            logger.on_log = partial(self._log_with_metrics, logger)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._step()

    def _log_with_metrics(self, logger: Any, *context: Any, logs: Any, **given: Any) -> Any:
        """In one call with the trainer's own figures, since some loggers count their calls."""
        if self._is_attached and ("loss" in logs or "train_loss" in logs):
            logs = logs | self._metrics()
        return type(logger).on_log(logger, *context, logs=logs, **given)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        for logger in self._loggers:
            vars(logger).pop("on_log", None)
        self._finish()
