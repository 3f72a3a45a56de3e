"""What recviz tells its user: notes, the warning, and the error that its parts share."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple

_MOST_FAULTS = 5

NoteKind = Literal[
    # About a model: what is left out, what is not counted or measured, and how it uses its tables.
    "not_tracked",
    "not_counted",
    "unseen",
    "no_drift",
    "model",
    "fault",
    # Past `memory`.
    "sampled_counts",
    "sampled_drift",
    # About a job: how its ranks stand, which attempt this is, and whether its log is whole.
    "ranks",
    "standstill",
    "attempt",
    "log",
    # About a log of ids.
    "input",
    # In a file from before notes had kinds.
    "other",
]


class Note(NamedTuple):
    """What stays with a run for its user to read. Code goes by the `kind`, and never the text."""

    kind: NoteKind
    text: str


class RecvizWarning(UserWarning):
    """Something was not tracked, or not tracked exactly. Training is unaffected."""


class UnknownName(KeyError, ValueError):
    """A name that matches no table, or several. Callers may catch either base."""

    def __str__(self) -> str:
        return str(self.args[0])


def warn(text: str) -> None:
    """Warn without raising, even where warnings are errors."""
    try:
        warnings.warn(text, RecvizWarning, stacklevel=2)
    except RecvizWarning:
        logging.getLogger("recviz").warning(text)


class Notes:
    """Each note warns once. Any thread may add one."""

    def __init__(self) -> None:
        self._notes: dict[Note, None] = {}
        self._faults: set[type[BaseException]] = set()

    def __iter__(self) -> Iterator[Note]:
        return iter(list(self._notes))

    def __deepcopy__(self, memo: object) -> Notes:
        return self

    def add(self, kind: NoteKind, text: str, *, quiet: bool = False) -> None:
        if (note := Note(kind, text)) not in self._notes:
            self._notes[note] = None
            if not quiet:
                warn(text)

    def fault(self, error: BaseException, effect: str) -> None:
        """Only the first fault warns; later kinds of fault are noted."""
        if type(error) in self._faults or len(self._faults) >= _MOST_FAULTS:
            return
        self._faults.add(type(error))
        logging.getLogger("recviz").debug("Fault in recviz", exc_info=error)
        self.add(
            "fault",
            f"recviz hit a fault ({type(error).__name__}: {str(error)[:300]}). {effect} "
            "Training is not affected. For the traceback, set the `recviz` logger to DEBUG.",
            quiet=len(self._faults) > 1,
        )
