"""Writes one rank's part of a run to a log directory as training goes, and how it ended.

recviz adds no server, and no collective to the training step. While attaching, the ranks agree on a
name for the attempt through `torch.distributed`'s store, which waits for no rank. Each rank writes:

- **Its summary**. When: Every 2 to 4 s, or that much for each 20 tables of a larger model; and when
  steps pause. With: Totals, features, heatmaps, the hottest rows and samples of the rest.
- **All its rows**. When: With a summary, once 50 times their last cost or ten minutes have passed;
  and at the end. With: Every count. Until the end, drift for only the heavy, watched and sampled
  rows.
- **A sign of life**. When: After 30 s with neither. With: Which step it has reached.

- Between steps, a rank reads the weights of a bounded set of rows. Threads of its own do the rest.
- Summaries come at multiples of a power of two of steps, chosen by how long a step takes. So ranks
  choose the same steps, and each keeps its last four for a reader to find one that all have.
- The end is `detach()`, or Python's exit. After `kill -9`, each rank's last complete write remains.
- Each write replaces an earlier one, so disk use follows the touched rows and not the steps.
- A full or unwritable disk warns once. Training and tracking go on, and so does writing when it
  can, also into a folder that was deleted. If the last write fails, that warns too.
- `track` never waits for the directory. `detach()` waits 4 s for one that has taken no write, and
  60 s for one that has stopped answering. It then warns, and the write goes on until Python exits.
- Each start of the job gets a folder `attempt-<number>-<id>`. `load` and `show` take the latest,
  say that there are others, and say how the one before ended if it failed. Give an attempt's or a
  rank's folder to open that alone.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from math import ceil, log2
from pathlib import Path
from time import monotonic, time

import torch

from recviz._errors import warn
from recviz._storage import Place
from recviz._threads import Future, Repeater
from recviz.count._summary import Summary
from recviz.model import world
from recviz.store import _logs
from recviz.tracker import _endings
from recviz.tracker._capture import Capture
from recviz.tracker._jobs import Job
from recviz.tracker._live import LiveRun, LogEntry
from recviz.tracker._owner import Closed, DeviceStuck

# Seconds between summaries, at the least, and for each so many tables. It is the same on all ranks.
_GAP, _TABLES = 2.0, 20
# Rows come with a summary once this many times their last cost has passed, or these seconds have.
_REST, _LONGEST_REST = 50, 600.0
# Writing again after this many seconds with no change tells readers that the rank is alive.
_HEARTBEAT = 30.0
# Seconds that `close` waits for a directory that has not taken a write, for one that has but does
# not answer now, and for the last write once that is under way.
_DOUBT, _PATIENCE, _LONGEST_WRITE = 4.0, 60.0, 600.0

_KEEP_IT = "The log lacks the end of the run. To keep that, use `tracker.snapshot().save(path)`."

_calls: Counter[Place] = Counter()


def _agreement(directory: Place) -> Callable[[str], str]:
    """It gives the first rank's proposal for this job's attempt, and waits for no other rank."""
    if world()[1] == 1:
        return lambda proposal: proposal
    _calls[directory] += 1
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = f"recviz/{directory.name}/{restarts}/{_calls[directory]}"
    store = torch.distributed.distributed_c10d._get_default_store()
    return lambda proposal: store.compare_set(key, "", proposal).decode()


class LogWriter:
    def __init__(self, directory: Place, live: LiveRun) -> None:
        self._directory, self._live, self._process = directory, live, os.getpid()
        self._rank, self._ranks = world()
        if self._ranks == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            warn(
                "recviz attached before torch.distributed was initialised, so each rank will log "
                "as a job of its own. Call track after init_process_group."
            )
        self._part: _logs.PartWriter | Callable[[str], str] = _agreement(directory)
        capture = live.attached()
        self._gap = _GAP * max(len(capture.setup.found.tables) / _TABLES, 1)
        # What is to be written next, and the tracker's version when that was asked for.
        self._next: Job[LogEntry] | None = None
        self._version: int | None = capture.version
        # The steps and the time from which the pace is measured, and the seconds that a step takes.
        self._paced_from, self._pace = (0, monotonic()), 0.0
        self._progress = {"reached": 0, "stepped": time(), "paused": False}
        self._written_at: float | None = None
        self._rows_due = 0.0
        self._longest_write, self._has_warned = 0.0, False
        # How long `close` is to wait, as things stand; what it has to write; and when that is over.
        self._patience = _DOUBT
        self._last: tuple[Summary, float] | None = None
        self._closed: Future[None] = Future()
        _endings.watch_exit()
        if isinstance(directory, Path):
            _endings.watch_signals()
        self._thread = Repeater("log", self._turn)
        self._thread.wake()

    @property
    def folder(self) -> Place | None:
        """This rank's, once it has begun to write."""
        return self._part.folder if isinstance(self._part, _logs.PartWriter) else None

    def _turn(self) -> float | None:
        if self._last is not None:
            self._write_last(*self._last)
            return None
        try:
            if (capture := self._live.capture) is not None:
                if self._written_at is None:
                    first = self._live.empty_part()
                    self._write(LogEntry(first, lambda: first))
                self._follow(capture)
        except (Closed, DeviceStuck):
            self._next = self._version = None
        return _GAP / 8

    def _follow(self, capture: Capture) -> None:
        """A summary is due at each multiple of enough steps for the gap.

        That number is a power of two. So ranks, whose steps take about equally long, choose the
        same steps without a word to each other, or at worst one chooses every other one.
        """
        owner, (steps_then, then) = capture.owner, self._paced_from
        steps = owner.ask_soon(lambda: owner.steps.steps)
        self._progress.update(reached=steps, stepped=capture.time)
        if steps < steps_then:  # The tracker was reset.
            self._paced_from = steps, monotonic()
        elif steps > steps_then:
            self._pace = (monotonic() - then) / (steps - steps_then)
        every = 1 << max(ceil(log2(self._gap / (self._pace or 1e-9))), 0)
        at_step = -(-max(steps, self._paced_from[0] + 1) // every) * every
        if self._next is None and capture.version != self._version:
            self._version = None
            self._next = self._live.for_log(capture, monotonic() >= self._rows_due, at_step)
        if (job := self._next) is not None and job.at_step != at_step:
            job.at_step, job.countdown = at_step, 0
        version = capture.version
        if job is not None and job.poll():
            self._next, is_at_rest = None, job.was_at_rest
            self._version = version if is_at_rest else self._version
            self._paced_from, self._progress["paused"] = (steps, monotonic()), is_at_rest
            self._write(job.result())
        elif monotonic() > (self._written_at or 0) + _HEARTBEAT:
            self._progress["paused"] = True
            self._write(None)

    def _write(self, entry: LogEntry | None, **more: float) -> None:
        """With no entry, only a sign of life."""
        start = monotonic()
        interval = max(_HEARTBEAT, self._longest_write)
        progress = {**self._progress, "pace": self._pace, "interval": interval, **more}
        try:
            if not isinstance(part := self._part, _logs.PartWriter):
                attempt = self._directory / part(_logs.new_attempt(self._directory))
                self._part = part = _logs.PartWriter(attempt, self._rank, self._ranks)
            has_rows = part.has_rows()
            self._patience = _LONGEST_WRITE if more else self._patience
            if entry is not None and entry.with_rows is not None:
                part.write_rows(entry.with_rows(), progress)
                if not has_rows and isinstance(part.folder, Path):
                    _endings.trace_signals_to(part.folder)
                self._rows_due = (now := monotonic()) + min(_REST * (now - start), _LONGEST_REST)
            elif not has_rows:  # Its folder was deleted, and cannot be read without them.
                self._rows_due, self._version = start, None
            if entry is None:
                part.write_again(progress)
            else:
                part.write_summary(entry.summary, progress)
            self._live.log_failure, self._patience = None, _PATIENCE
        except Exception as error:
            self._failed(error)
        self._written_at = monotonic()
        self._longest_write = max(self._longest_write, self._written_at - start)

    def _failed(self, error: Exception) -> None:
        cause = (error.strerror or str(error)) if isinstance(error, OSError) else repr(error)
        self._version, self._patience = None, _DOUBT
        failure = f"recviz cannot write to {self._directory} ({cause.rstrip('.')})."
        if self._last is not None:
            self._live.log_failure = f"{failure} {_KEEP_IT}"
            return
        self._live.log_failure = (
            f"{failure} Training and tracking go on, and writing resumes once the directory is "
            "writable and has room."
        )
        if not self._has_warned:
            self._has_warned = True
            warn(self._live.log_failure)

    def _write_last(self, part: Summary, ended: float) -> None:
        self._progress.update(reached=part.steps, stepped=part.time or ended, paused=False)
        self._write(LogEntry(part, lambda: part), ended=ended)
        if isinstance(self.folder, Path):
            _endings.stop_tracing_to(self.folder)
        self._thread.stop()
        self._closed.set()

    def close(self, error: BaseException | None, is_exiting: bool) -> bool:
        """Write the detached tracker's last part, with the `error` that ended it.

        Returns whether that is over. If not, it goes on, and this may be called again.
        """
        if os.getpid() != self._process:  # A forked child inherits this writer, but not the log.
            return True
        if self._last is None:
            part = self._live.part()
            if cause := _endings.cause_of(error):
                self._progress["in_collective"] = _endings.is_from_collective(error)
                part = replace(part, ranks=(replace(part.ranks[0], status="failed", cause=cause),))
            self._last = part, time()
        self._thread.wake()
        if not (self._thread.is_alive or self._closed.is_done):
            self._turn()
        start = monotonic()
        while not self._closed.wait(0.05):
            if monotonic() > start + max(self._patience, _PATIENCE * is_exiting):
                rest = "" if is_exiting else " It will be tried until Python exits."
                warn(f"{self._directory} does not answer. {_KEEP_IT}{rest}")
                return False
        if self._live.log_failure:
            warn(self._live.log_failure)
        if isinstance(self.folder, Path):
            _endings.trace_status_to(self.folder, is_exiting)
        return True
