"""Keeps recviz's own work, and its faults, from reaching the training loop."""

from __future__ import annotations

import signal
from importlib import import_module
from threading import get_ident, main_thread
from typing import Any

import torch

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
