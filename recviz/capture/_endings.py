"""How a process came to its end: by an exception, or by a signal that leaves Python no say."""

from __future__ import annotations

import faulthandler
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

from recviz._names import clipped
from recviz.run._store._states import SIGNALS

# For each signal that is watched, the descriptor that the stack is written to.
_descriptors: dict[str, int] = {}


def cause_of(error: BaseException | None) -> str | None:
    """None if it is a way of ending well."""
    if error is None or isinstance(error, (StopIteration, GeneratorExit)):
        return None
    if isinstance(error, SystemExit) and not error.code:
        return None
    text = ""
    with suppress(Exception):
        text = " ".join(str(error).split())
    return clipped(f"{type(error).__name__}: {text}".removesuffix(": "), 300)


def uncaught() -> BaseException | None:
    """What ended the script, if Python is exiting. At a prompt, life goes on after an error."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def watch_signals() -> None:
    """Have those that would kill this process leave a trace first. Only Linux says which would.

    faulthandler's handler is in C and passes the signal on. So the process dies as promptly as
    before, even inside a collective, and Python still says that the signal has no handler.
    """
    with suppress(OSError, RuntimeError, ValueError):
        masks = re.findall(r"Sig(?:Ign|Cgt):\s*(\w+)", Path("/proc/self/status").read_text())
        for name in SIGNALS if masks and os.getpid() != 1 else ():
            number = getattr(signal, name)
            if name not in _descriptors and not any(int(m, 16) >> number - 1 & 1 for m in masks):
                _descriptors[name] = os.open(os.devnull, os.O_WRONLY)
                faulthandler.register(number, _descriptors[name], all_threads=False, chain=True)


def trace_signals_to(folder: Path | None) -> None:
    """The handlers stay, since taking one away would undo whatever the user has set since."""
    for name, descriptor in _descriptors.items():
        with (
            suppress(OSError),
            open(folder / f"{name}.txt" if folder else os.devnull, "wb") as file,
        ):
            os.dup2(file.fileno(), descriptor, inheritable=False)


def stop_tracing_to(folder: Path) -> None:
    for name, descriptor in _descriptors.items():
        with suppress(OSError):
            if os.path.samestat((path := folder / f"{name}.txt").stat(), os.fstat(descriptor)):
                trace_signals_to(None)
            path.unlink()


if hasattr(os, "register_at_fork"):  # A pool ends its workers with SIGTERM.
    os.register_at_fork(after_in_child=lambda: trace_signals_to(None))
