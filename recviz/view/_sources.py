"""What a dashboard shows: a Run, a tracker, or whatever is written at a path."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from recviz._storage import Place
from recviz._threads import Future
from recviz.count._records import RowStats
from recviz.count._summary import Summary, TableSummary
from recviz.store._logs import NothingWritten
from recviz.store._reader import PathState, Reader, Stored
from recviz.view._host import ModelNames

if TYPE_CHECKING:
    from recviz.tracker._live import LiveRun

# Seconds from one look at a tracker to the next. Its totals are to move each second.
_TICK = 0.5
# An optimizer step moves weights without telling the tracker. So once training has paused, the
# weights are read again after this many seconds, which outlast a slow backward pass.
_SECOND_LOOK = 8.0
# Seconds between looks at a path: while a job is expected to write, and when only a restart would.
_SOON, _LATER = 0.5, 3.0
# A look at a path is followed by a rest of at least this many times its length.
_REST = 9
# Seconds between summaries of all of a running job's tables, at the least.
_WHOLE_EVERY = 15.0
# A summary of all tables that takes fewer seconds than this is made whenever it might differ.
_CHEAP = 0.25


class SourceState(NamedTuple):
    """How a source stands. A frame is due whenever the `version` differs."""

    version: object
    status: str
    # Why there is no frame, or no newer one.
    message: str = ""
    # Whether all tables are to be drawn, with the picture, as this frame may stay for long.
    is_at_rest: bool = True
    # Whether it will never change again.
    is_final: bool = True
    # What must be kept alive until all tables have been drawn.
    keeps: object = None


class RunSource:
    """A run that does not change. The other sources are like it but for what they override."""

    # Whether frames come from a job's log, and so say nothing of the steps since.
    is_log = False
    # While it changes, each table's figures and findings are renewed within this many seconds.
    round_seconds = float("inf")
    stopped_message = ""

    def __init__(self, stored: Stored | None) -> None:
        self._stored = stored
        # Seconds that the last frame of all tables took.
        self.cost_of_all = 0.0

    @property
    def _run(self) -> Stored:
        if self._stored is None:
            raise IndexError("Nothing has been written yet.")
        return self._stored

    def state(self) -> SourceState:
        return SourceState(0, "snapshot")

    def rest(self, cost: float) -> float:
        """Seconds until the next look, after one that took `cost`."""
        return _LATER

    def summary(self, tables: Collection[int] | None, for_user: bool = False) -> Future[Summary]:
        """With the summaries of `tables`, or of all. Unless it is `for_user`, it may take long."""
        summary = self._run.summary(tables)
        if tables is not None and self._run.has_all_rows:
            summary = replace(summary, tables=tuple(summary.tables[at] for at in tables))
        return Future.of(summary)

    def totals(self) -> Summary:
        return self.summary(()).result()

    def with_rows(self, index: int) -> Future[TableSummary]:
        """One table with all its rows. Their drift may need `with_drift`."""
        return Future.of(self._run.with_rows(index))

    def with_drift(self, index: int, stats: RowStats) -> Future[RowStats]:
        return Future.of(stats)

    def neighbours(self, index: int, table: TableSummary, row: int, k: int) -> Future[Any] | None:
        """Rows and their cosines. None without a model to compare rows in."""
        return None

    def on_trainer(self, work: Callable[[], None]) -> Future[Any] | None:
        """Have the thread that trains do this, if there is one."""
        return None

    def has_moved_on(self, cell: str | None) -> bool:
        """This cell is about to run. Returns whether it is of no more interest then."""
        return False

    def after_cell(self) -> bool:
        """Returns whether a frame is due."""
        return False

    def failed(self, error: Exception) -> str:
        """A frame could not be drawn. Returns the message for that."""
        raise error


class TrackerSource(RunSource):
    round_seconds = 20.0

    def __init__(self, live: LiveRun) -> None:
        super().__init__(None)
        self._live, capture = live, live.capture
        self.names = ModelNames(capture.events.root() if capture else None, live.expression)
        # The tracker's version and when it was first seen, how often the weights have been read
        # again at that, and whether the second look is still to come.
        self._version, self._since, self._rereads, self._is_owed = -1, 0.0, 0, False
        self._replaced = ""

    def state(self) -> SourceState:
        if (capture := self._live.capture) is None:
            return SourceState(self._live.final and "final", "stopped")
        has_paused = capture.version == self._version
        if not has_paused:
            if self._replaced:  # The model is still being called, so that was not meant.
                self.names.look()
            self._version, self._since, self._is_owed = capture.version, monotonic(), True
        elif self._is_owed and monotonic() > self._since + _SECOND_LOOK:
            self._rereads, self._is_owed = self._rereads + 1, False
        if self._replaced or capture.jobs.is_at_rest():
            self._replaced = self.names.replaced()
        status = "replaced" if self._replaced else "live"
        version = self._version, self._rereads
        return SourceState(
            version, status, self._replaced, capture.jobs.is_at_rest(), False, capture
        )

    def rest(self, cost: float) -> float:
        return max(_TICK - cost, min(cost, _TICK / 2))

    def summary(self, tables: Collection[int] | None, for_user: bool = False) -> Future[Summary]:
        return Future.of(self._live.snapshot()) if for_user else self._live.summary(tables)

    def totals(self) -> Summary:
        return self._live.totals()

    def with_rows(self, index: int) -> Future[TableSummary]:
        return self._live.with_rows(index)

    def with_drift(self, index: int, stats: RowStats) -> Future[RowStats]:
        return self._live.with_drift(index, stats)

    def neighbours(self, index: int, table: TableSummary, row: int, k: int) -> Future[Any] | None:
        return self._live.neighbours(index, table, row, k) if self._live.capture else None

    def on_trainer(self, work: Callable[[], None]) -> Future[Any] | None:
        capture = self._live.capture
        return capture.jobs.add(lambda _: work()) if capture else None

    def after_cell(self) -> bool:
        self._rereads += self.cost_of_all < _CHEAP  # The cell may have moved weights.
        return True

    def failed(self, error: Exception) -> str:
        if (capture := self._live.capture) is not None:
            capture.notes.fault(error, "")
        return f"The run could not be drawn. {error!r}"


class PathSource(RunSource):
    """What it shows stays while the path cannot be read."""

    is_log = True

    def __init__(self, path: Place) -> None:
        super().__init__(None)
        self.path, self._reader = path, Reader(path)
        self.stopped_message = f"No longer following {path}"
        # Those that show it. None stands for a cell that the front end did not name.
        self.cells: set[str | None] = set()
        self._look: PathState | None = None
        self._status, self._whole_at = "waiting", -float("inf")

    def state(self) -> SourceState:
        before, self._status, message = self._status, "waiting", ""
        try:
            if (look := self._reader.look()) is not self._look:
                # A running job is shown by its summaries, and others by their rows if they can be.
                self._stored = look.quick if look.status == "live" else look.loaded()
            self._look, self._status = look, look.status
        except NothingWritten as nothing:
            message = f"Waiting for a job to write to {self.path}"
            message += f". {nothing.advice}" if nothing.advice else ""
        except Exception as error:
            message = f"The run could not be read, and will be tried again. {error}"
        is_due = monotonic() > self._whole_at + max(_WHOLE_EVERY, _REST * self.cost_of_all)
        is_due |= self._status != before or (self._status != "live" and self.cost_of_all <= _CHEAP)
        return SourceState(self._look, self._status, message, is_due, False)

    def rest(self, cost: float) -> float:
        pause = _SOON if self._status in ("waiting", "live") else _LATER
        # A look at every table is rare, and must not hold up the totals for long.
        return max(pause, (1 if monotonic() - self._whole_at <= cost else _REST) * cost)

    def summary(self, tables: Collection[int] | None, for_user: bool = False) -> Future[Summary]:
        if tables is None:
            self._whole_at = monotonic()
        return super().summary(None if self.cost_of_all <= _CHEAP else tables)

    def totals(self) -> Summary:
        return self._run.summary(())

    def has_moved_on(self, cell: str | None) -> bool:
        self.cells -= {cell} - {None}
        return not self.cells

    def failed(self, error: Exception) -> str:
        self._look = None
        return f"The run could not be drawn, and will be tried again. {error!r}"
