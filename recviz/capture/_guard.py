"""Keeps recviz's own work, and its faults, from reaching the training loop."""

from __future__ import annotations

import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from recviz._errors import RecvizWarning

_MOST_FAULTS = 5


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arrival: caught.append(arrival))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            previous(*caught[0])


@contextmanager
def bookkeeping() -> Iterator[None]:
    """For updates of row state, which Ctrl-C must not cut in half: it is raised at the end.

    Tensors made here are ordinary ones, even if the caller is in inference mode.
    """
    with _interrupts_deferred(), torch.inference_mode(False), torch.no_grad():
        yield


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
