"""Writes one rank's part of a run to a log directory as training goes."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from time import monotonic, time

import torch

from recviz._repeat import Repeater
from recviz._storage import Place
from recviz.capture import _endings
from recviz.capture._recording import Recording
from recviz.count._summary import Summary
from recviz.model import warn, world
from recviz.run._record import Record
from recviz.run._store import _logs

# Seconds between summaries, at the least, and for each so many tables. It is the same on all ranks.
_GAP, _TABLES = 2.0, 20
# Rows come with a summary once this many times their last cost has passed, or these seconds have.
_REST, _LONGEST_REST = 50, 600.0
# Writing again after this many seconds with no change tells readers that the rank is alive.
_HEARTBEAT = 30.0
# Seconds that the last write waits for one that is under way.
_PATIENCE = 60.0

_calls: Counter[Place] = Counter()


def _agreed(directory: Place, proposal: str) -> str:
    """The first rank's proposal for this job's attempt. It waits for no other rank."""
    if world()[1] == 1:
        return proposal
    _calls[directory] += 1
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = f"recviz/{directory.name}/{restarts}/{_calls[directory]}"
    store = torch.distributed.distributed_c10d._get_default_store()
    return store.compare_set(key, "", proposal).decode()


class LogWriter:
    """The recording's worker makes the summaries, and a thread of this writer's does the rest."""

    def __init__(self, directory: Place, recording: Recording) -> None:
        self._directory, self._recording = directory, recording
        self._warned, self._process = False, os.getpid()
        self._rank, self._ranks = world()
        if self._ranks == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            warn(
                "recviz attached before torch.distributed was initialised, so each rank will log "
                "as a job of its own. Call track after init_process_group."
            )
        self._attempt = _agreed(directory, _logs.new_attempt(directory))
        self._part: _logs.PartWriter | None = None
        self._writing = threading.Lock()
        first = recording.part()
        self._tables = len(first.summary.tables)
        # What is to be written next: a summary, how to get its rows, and whether steps had paused.
        self._waiting: tuple[Summary, Callable[[], Record] | None, bool] | None
        self._waiting = first.summary, lambda: first, False
        # The recording's version that was last read, and the steps and time at which one was due.
        self._read: int | None = recording.version
        self._due_steps, self._due_at = 0, monotonic()
        # Seconds that a step takes of late.
        self._pace, self._paused = 0.0, False
        self._written_at = self._rows_due = monotonic()
        self._longest_write = 0.0
        if isinstance(directory, Path):
            _endings.watch_signals()
        self._thread = Repeater("log", self._turn)
        self._thread.wake()
        recording.between_any_steps = self._after

    def _after(self, steps: int) -> None:
        """On the training thread. A summary is due at each multiple of enough steps for the gap.

        That number is a power of two. So ranks, whose steps take about equally long, choose the
        same steps without a word to each other, or at worst one chooses every other one.
        """
        if steps == self._due_steps:
            return
        if steps < self._due_steps:  # The tracker was reset.
            self._due_steps, self._due_at = steps, monotonic()
            return
        self._pace = (monotonic() - self._due_at) / (steps - self._due_steps)
        if (steps & -steps) * self._pace >= _GAP * max(self._tables / _TABLES, 1):
            self._due_steps, self._due_at = steps, monotonic()
            if self._waiting is None and os.getpid() == self._process:
                self._ask(paused=False)

    def _ask(self, paused: bool) -> None:
        def deliver(summary: Summary, rows: Callable[[], Record] | None) -> None:
            self._waiting = summary, rows, paused
            self._thread.wake()

        self._read, with_rows = self._recording.version, monotonic() >= self._rows_due
        self._recording.read_for_log(deliver, with_rows, paused)

    def _turn(self) -> float:
        recording, (waiting, self._waiting) = self._recording, (self._waiting, None)
        with self._writing:
            if self._thread.stopped:
                pass
            elif waiting is not None:
                summary, rows, self._paused = waiting
                self._write(summary, rows)
            elif recording.version != self._read and recording.may_read:
                self._ask(paused=True)
            elif self._part and monotonic() > self._written_at + _HEARTBEAT:
                self._paused = True
                self._write(None, None)
        return 0.0 if self._waiting else _GAP / 2

    def _write(
        self, summary: Summary | Record | None, rows: Callable[[], Record] | None, **more: float
    ) -> None:
        """With neither, only a sign of life."""
        if os.getpid() != self._process:  # A forked child inherits this writer, but not the log.
            return
        start, (reached, stepped) = monotonic(), self._recording.progress
        progress = dict(reached=reached, stepped=stepped, pace=self._pace, paused=self._paused)
        progress.update(interval=max(_HEARTBEAT, self._longest_write), **more)
        try:
            part = self._part or _logs.PartWriter(
                self._directory / self._attempt, self._rank, self._ranks
            )
            if rows is not None:
                part.write_rows(rows(), progress)
                if self._part is None and isinstance(part.folder, Path):
                    _endings.trace_signals_to(part.folder)
                self._part, now = part, monotonic()
                self._rows_due = now + min(_REST * (now - start), _LONGEST_REST)
            if summary is None:
                part.write_again(progress)
            else:
                part.write_summary(summary, progress)
            self._recording.log_failure = None
        except Exception as error:
            self._failed(error)
        self._written_at = monotonic()
        self._longest_write = max(self._longest_write, self._written_at - start)

    def _failed(self, error: Exception) -> None:
        cause = (error.strerror or str(error)) if isinstance(error, OSError) else repr(error)
        self._read = None
        self._recording.log_failure = failure = (
            f"recviz cannot write to {self._directory} ({cause.rstrip('.')}). Training and "
            "tracking go on, and writing resumes once the directory is writable and has room."
        )
        if not self._warned:
            self._warned = True
            warn(failure)

    def close(self, error: BaseException | None) -> None:
        """Write the detached recording's last record, with the `error` that ended it."""
        self._thread.stop()
        ended, self._recording.between_any_steps = time(), None
        if os.getpid() != self._process:
            return
        if not self._writing.acquire(timeout=_PATIENCE):
            self._failed(TimeoutError(f"a write has hung for {_PATIENCE:.0f} s"))
            return
        try:
            record = self._recording.part()
            if cause := _endings.cause_of(error):
                failed = replace(record.summary.ranks[0], status="failed", cause=cause)
                record = replace(record, summary=replace(record.summary, ranks=(failed,)))
            self._write(record, lambda: record, ended=ended)
            if self._part and isinstance(self._part.folder, Path):
                _endings.stop_tracing_to(self._part.folder)
        finally:
            self._writing.release()
