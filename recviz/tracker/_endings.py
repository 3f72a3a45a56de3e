"""How a process that writes a log ends: by an exception, an exit status or a signal.

Ranks in trouble are named in `run.notes` and at the top of the dashboard, likely causes first:
ranks with an error of their own, the earliest first, and then stale ones. An error in a collective
is what the waiting ranks get, so if there is nothing else, the note says that the log does not show
the cause.

A job that is alive but has not stepped for 25 s, and for ten of its steps' lengths, says since
when. It names a rank that is behind all the others, or that has stopped writing while they wait.
Endings are seen like this:

- **An exception**: If it ends the script, or passes through `with recviz.track(...)` or a `finally`
  that detaches. One after which training went on, as in a retry, is no failure.
- `sys.exit(status)`: While attached. With a `log_dir`, recviz wraps `sys.exit`, since Python hides
  the status from what runs at exit.
- **`raise SystemExit(status)` or `exit(status)` outside `with`; any failure after the process's
  last log was detached**: Under `recviz run`; or with a directory, the compiled loops and glibc.
- **SIGTERM, SIGHUP**: With Linux and a directory, if the signal has no handler when `track` is
  called; otherwise the rank turns `stale`. `faulthandler` traces them, which changes neither what
  they do nor how soon.

`torch.multiprocessing.spawn` turns a rank's exception into an exit status. Use `with` to log the
error itself.
"""

from __future__ import annotations

import atexit
import faulthandler
import os
import re
import signal
import sys
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import NoReturn

from recviz import _native
from recviz._names import clipped
from recviz.store._states import EXIT_FILE, SIGNALS

# For each signal that is watched, the descriptor that the stack is written to.
_descriptors: dict[str, int] = {}
# What `sys.exit` was given, once that has ended the script.
_exits: list[SystemExit] = []
# The log that has ended last, if one has, with its process.
_last_log: list[tuple[int, Path]] = []
# torch raises a plain RuntimeError for most collectives that fail, with the backend's name in it.
_BACKENDS = re.compile(r"gloo|nccl|xccl|c10d", re.IGNORECASE)


def cause_of(error: BaseException | None) -> str | None:
    """None if it is a way of ending well."""
    if error is None or isinstance(error, (StopIteration, GeneratorExit)):
        return None
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return None
    text = ""
    with suppress(Exception):
        text = " ".join(str(error).split())
    return clipped(f"{type(error).__name__}: {text}".removesuffix(": "), 300)


def is_from_collective(error: BaseException | None) -> bool:
    """Such an error comes to the ranks that wait for one in trouble."""
    is_torchs = type(error).__module__.startswith("torch.distributed")
    return isinstance(error, RuntimeError) and (is_torchs or bool(_BACKENDS.search(str(error))))


def uncaught() -> BaseException | None:
    """What ended the script, if Python is exiting. At a prompt, life goes on after an error."""
    if hasattr(sys, "ps1"):
        return None
    return _exits[-1] if _exits else getattr(sys, "last_value", None)


class _ExitWatch:
    """A SystemExit holds this. If nothing caught that, it is freed with no Python code running."""

    def __init__(self, code: object) -> None:
        self._code = code

    def __del__(self) -> None:
        if sys._getframe().f_back is None:
            _exits.append(SystemExit(self._code))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def watch_exit() -> None:
    """Python hides a SystemExit from what runs at exit, so `sys.exit` must tell of it."""
    if hasattr(usual := sys.exit, "__wrapped__"):
        return

    @wraps(usual)
    def exit(status: object = None, /) -> NoReturn:
        try:
            usual(status)  # type: ignore[arg-type]
        except SystemExit as error:
            vars(error)["_recviz"] = _ExitWatch(error.code)
            raise

    sys.exit = exit


def trace_status_to(folder: Path, is_exiting: bool) -> None:
    """However Python's exit is spelled, leave its status there if that is not 0.

    Of the logs that end before then, the last stands for the job.
    """
    _last_log[:] = [] if is_exiting else [(os.getpid(), folder)]
    if is_exiting and _native.built:
        _native.trace_exit(os.fsencode(folder / EXIT_FILE))


@atexit.register
def _trace_status_to_last_log() -> None:
    for process, folder in list(_last_log):
        if process == os.getpid():
            trace_status_to(folder, is_exiting=True)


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
