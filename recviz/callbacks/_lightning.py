"""The callback for Lightning, under either of its package's names."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from recviz.callbacks._base import Tracking

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _bases() -> list[Any]:
    """Each package has a Callback of its own. Those that the user has imported are the ones."""
    names = [name for name in _PACKAGES if name in sys.modules]
    names = names or [name for name in _PACKAGES if find_spec(name.partition(".")[0])][:1]
    if not names:
        raise ImportError("recviz.callbacks.Lightning needs Lightning: pip install lightning")
    return [import_module(name).Callback for name in names]


class Lightning(Tracking, *_bases()):  # type: ignore[misc]
    """`Trainer(callbacks=[Lightning()])` tracks `fit`, and logs at `log_every_n_steps`.

    A step is one of the trainer's, with all its accumulated batches. `tracker` is the Tracker.
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # Unlike at `on_fit_start`, the strategy has wrapped the model and the weights are loaded.
        self._attach(trainer.strategy.model or module, trainer.global_step)
        self._global_step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step != self._global_step or _is_a_step_by_itself(trainer, module):
            self._global_step = trainer.global_step
            self._step()
            every = trainer.log_every_n_steps
            if every and (_logged_step(trainer) + 1) % every == 0:
                self._log(trainer, _logged_step(trainer))

    def _log(self, trainer: Any, step: int) -> None:
        if trainer.is_global_zero and trainer.loggers and (metrics := self._metrics()):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._finish()
        self._log(trainer, _logged_step(trainer))

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._detach(exception)


def _is_a_step_by_itself(trainer: Any, module: Any) -> bool:
    """Fused tables learn in backward, so `global_step` may stay 0. No gradient then waits."""
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    gradients = (getattr(each, "grad", None) for group in groups for each in group["params"])
    return not module.automatic_optimization and all(each is None for each in gradients)


def _logged_step(trainer: Any) -> int:
    """What Lightning logs its own metrics at. `global_step` counts each of several optimizers."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))
