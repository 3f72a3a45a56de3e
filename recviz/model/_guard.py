"""Keeps recviz's own work, and its faults, from reaching the training loop."""

from __future__ import annotations

import logging
import signal
import warnings
from collections.abc import Iterator
from importlib import import_module
from threading import get_ident, main_thread
from typing import Any

import torch

from recviz._errors import RecvizWarning

_MOST_FAULTS = 5
# What `signal` wraps. The wrappers try to make an enum of each handler, at ten times the cost.
_signal = import_module("_signal")


class bookkeeping:
    """For updates of row state, which Ctrl-C must not cut in half: it is raised at the end.

    Tensors made here are ordinary ones, even if the caller is in inference mode.
    """

    def __enter__(self) -> None:
        self._caught: list[Any] = []
        self._handler = _signal.getsignal(signal.SIGINT)
        self._defers = callable(self._handler) and get_ident() == main_thread().ident
        if self._defers:
            caught = self._caught
            _signal.signal(signal.SIGINT, lambda *arrival: caught.append(arrival))
        self._ordinary = torch.inference_mode(False) if torch.is_inference_mode_enabled() else None
        if self._ordinary is not None:
            self._ordinary.__enter__()
        self._grad_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *exception: Any) -> None:
        torch._C._set_grad_enabled(self._grad_enabled)
        if self._ordinary is not None:
            self._ordinary.__exit__(*exception)
        if self._defers:
            _signal.signal(signal.SIGINT, self._handler)
            if self._caught:
                self._handler(*self._caught[0])


def has_gradients() -> bool:
    """Whether a backward pass may follow what runs now.

    A reentrant checkpoint runs without gradients, and later with them. Only it, and inference
    mode, switch forward gradients off.
    """
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks. Asks no other process."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def warn(text: str) -> None:
    """Warn without raising, even where warnings are errors."""
    try:
        warnings.warn(text, RecvizWarning, stacklevel=2)
    except RecvizWarning:
        logging.getLogger("recviz").warning(text)


class Notes:
    """What the user must be told. Each note warns once and stays with the run."""

    def __init__(self) -> None:
        self._notes: dict[str, None] = {}
        self._faults: set[type[BaseException]] = set()

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._notes))

    def add(self, text: str, *, quiet: bool = False) -> None:
        if text not in self._notes:
            self._notes[text] = None
            if not quiet:
                warn(text)

    def fault(self, error: BaseException, effect: str) -> None:
        """Only the first fault warns; later kinds of fault are noted."""
        if type(error) in self._faults or len(self._faults) >= _MOST_FAULTS:
            return
        self._faults.add(type(error))
        logging.getLogger("recviz").debug("Fault in recviz", exc_info=error)
        self.add(
            f"recviz hit a fault ({type(error).__name__}: {str(error)[:300]}). {effect} "
            "Training is not affected.",
            quiet=len(self._faults) > 1,
        )
