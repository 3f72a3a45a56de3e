"""Writes one rank's part of a run to a log directory as training goes."""

from __future__ import annotations

import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from time import monotonic

import torch

from recviz._pace import Pace
from recviz.capture._guard import warn, world
from recviz.run._record import RunRecord
from recviz.run._store import _logs

# Seconds between writes, at the least.
_GAP = 2.0
# With no step for this many seconds, training has paused and the writer takes the record itself.
_IDLE = 5.0
_HEARTBEAT = 30.0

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
    """Records are taken between steps on the training thread, and written on a thread of their own.

    `take()` gives the present record, and `version()` changes when that would.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        take: Callable[[], RunRecord],
        version: Callable[[], int],
    ) -> None:
        self._directory = Path(directory).expanduser().absolute()
        self._take, self._version = take, version
        # Why the last write failed, if it did.
        self.failure: str | None = None
        self._warned = False
        self._rank, self._ranks = world()
        if self._ranks == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            warn(
                "recviz attached before torch.distributed was initialised, so each rank will log "
                "as a job of its own. Call track after init_process_group."
            )
        self._attempt = _agreed(self._directory, _logs.new_attempt(self._directory))
        self._part: Path | None = None
        self._pace = Pace(monotonic(), _GAP)
        self._due = 0.0
        self._ticked = monotonic()
        self._taken: int | None = None
        self._turns = itertools.count()
        self._waiting: tuple[int, RunRecord] | None = None
        self._written = -1
        self._taking, self._writing = threading.Lock(), threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._offer()
        threading.Thread(target=self._run, name="recviz log", daemon=True).start()

    def between_steps(self) -> None:
        now = self._ticked = monotonic()
        if now >= self._due and self._version() != self._taken:
            self._offer()

    def _offer(self) -> None:
        if self._taking.acquire(blocking=False):
            start = monotonic()
            try:
                self._taken = self._version()
                self._waiting = (next(self._turns), self._take())
                self._wake.set()
            finally:
                self._pace.spend(start, monotonic())
                self._due = self._pace.due()
                self._taking.release()

    def _run(self) -> None:
        while not self._closed:
            self._wake.wait(1.0)
            self._wake.clear()
            try:
                paused = monotonic() >= max(self._ticked + _IDLE, self._due)
                # Writing again now and then tells readers that the rank is alive.
                overdue = monotonic() >= self._due + _HEARTBEAT
                if paused and not self._closed and (overdue or self._version() != self._taken):
                    self._offer()
                waiting, self._waiting = self._waiting, None
                if waiting is not None:
                    start = monotonic()
                    self._write(*waiting)
                    # Encoding takes a core too, so a slow write also spaces the next ones.
                    self._due = max(self._due, start + 10 * (monotonic() - start))
            except Exception as error:
                self._failed(error)

    def _write(self, turn: int, record: RunRecord) -> None:
        with self._writing:
            if turn > self._written:
                self._part = self._part or _logs.claim(self._directory / self._attempt, self._rank)
                _logs.write_part(
                    self._part, record, self._ranks, max(_GAP, self._due - monotonic())
                )
                self._written = turn
                self.failure = None

    def _failed(self, error: Exception) -> None:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
        self.failure = (
            f"recviz cannot write to {self._directory} ({cause}). Training and tracking go on, and "
            "writing resumes once the directory is writable and has room."
        )
        self._taken = None
        if not self._warned:
            self._warned = True
            warn(self.failure)

    def close(self, record: RunRecord) -> None:
        """Write the last record before returning."""
        self._closed = True
        self._wake.set()
        try:
            self._write(next(self._turns), record)
        except Exception as error:
            self._failed(error)
