"""Writes one rank's part of a run to a log directory as training goes."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from time import monotonic

import torch

from recviz._repeat import Repeater
from recviz.capture._recording import Recording
from recviz.model import warn, world
from recviz.run._record import Record
from recviz.run._store import _logs

# Seconds between writes, at the least. Writing takes a core too, so a slow write is followed by a
# rest of this many times its length.
_GAP, _REST = 2.0, 10
# Writing again after this many seconds with no change tells readers that the rank is alive.
_HEARTBEAT = 30.0
# Seconds that the last write waits for one that is under way.
_PATIENCE = 60.0

_calls: Counter[Path] = Counter()


def _agreed(directory: Path, proposal: str) -> str:
    """The first rank's proposal for this job's attempt. It waits for no other rank."""
    if world()[1] == 1:
        return proposal
    _calls[directory] += 1
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = f"recviz/{directory.name}/{restarts}/{_calls[directory]}"
    store = torch.distributed.distributed_c10d._get_default_store()
    return store.compare_set(key, "", proposal).decode()


class LogWriter:
    """The recording's worker copies the counts, and a thread of this writer's does the rest."""

    def __init__(self, directory: str | os.PathLike[str], recording: Recording) -> None:
        self._directory = Path(directory).expanduser().absolute()
        self._recording = recording
        self._warned, self._process = False, os.getpid()
        self._rank, self._ranks = world()
        if self._ranks == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            warn(
                "recviz attached before torch.distributed was initialised, so each rank will log "
                "as a job of its own. Call track after init_process_group."
            )
        self._attempt = _agreed(self._directory, _logs.new_attempt(self._directory))
        self._part: Path | None = None
        self._writing = threading.Lock()
        # The recording's version that was last asked for, and what has come of it.
        self._asked: int | None = recording.version
        self._asking = recording.version
        first = recording.part()
        self._delivered: Callable[[], Record] | None = lambda: first
        self._written_at, self._rest = monotonic(), _GAP
        self._thread = Repeater("log", self._turn)
        self._thread.wake()

    def _deliver(self, finish: Callable[[], Record]) -> None:
        self._delivered, self._asked = finish, self._asking
        self._thread.wake()

    def _turn(self) -> float:
        start, finish, self._delivered = monotonic(), self._delivered, None
        if finish is not None:
            with self._writing:
                if not self._thread.stopped:
                    self._write(finish)
            self._written_at = monotonic()
            self._rest = max(_GAP, _REST * (self._written_at - start))
            return self._rest
        if self._recording.version != self._asked or start > self._written_at + _HEARTBEAT:
            self._asking = self._recording.version
            self._recording.ask_for_part(self._deliver)
        return _GAP / 2

    def _write(self, record: Callable[[], Record]) -> None:
        if os.getpid() != self._process:  # A forked child inherits this writer, but not the log.
            return
        try:
            self._part = self._part or _logs.claim(self._directory / self._attempt, self._rank)
            _logs.write_part(self._part, record(), self._ranks, self._rest)
            self._recording.log_failure = None
        except Exception as error:
            self._failed(error)

    def _failed(self, error: Exception) -> None:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
        self._asked = None
        self._recording.log_failure = failure = (
            f"recviz cannot write to {self._directory} ({cause}). Training and tracking go on, and "
            "writing resumes once the directory is writable and has room."
        )
        if not self._warned:
            self._warned = True
            warn(failure)

    def close(self) -> None:
        """Write the detached recording's last record before returning."""
        self._thread.stop()
        if os.getpid() != self._process:
            return
        if not self._writing.acquire(timeout=_PATIENCE):
            self._failed(TimeoutError(f"a write has hung for {_PATIENCE:.0f} s"))
            return
        try:
            self._write(self._recording.part)
        finally:
            self._writing.release()
