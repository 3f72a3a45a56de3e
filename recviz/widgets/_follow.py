"""Keeps the dashboard of a path up to date with what is written there."""

from __future__ import annotations

import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from recviz._repeat import Repeater
from recviz.run._record import Record
from recviz.run._store import _files, _logs
from recviz.run._store._frames import Json
from recviz.run._store._load import NothingWritten, locate, read_record
from recviz.widgets import _host
from recviz.widgets._outputs import Outputs
from recviz.widgets._source import Fixed

# Seconds between looks: while a job is expected to write, and when only a restart would.
_SOON, _LATER = 0.5, 3.0
# A look is followed by a rest of at least this many times its length: a tenth of the time.
_REST = 9
# Seconds between static pictures of a running job.
_REPAINT = 15.0

_followers: dict[Path, Follower] = {}


def follow(path: Path) -> Follower:
    """The path's one follower, up to date. It lasts until each cell that showed it is run again."""
    follower = _followers.get(path)
    if follower is None or not follower.outputs.widget.is_open or _host.in_marimo():
        follower = _followers[path] = Follower(path)
    else:
        follower.look()
    follower.cells.add(_host.cell_id())
    return follower


def stop_all() -> None:
    for follower in list(_followers.values()):
        follower.stop()


class Reader:
    """Loads a path's run again only when it would differ."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp: object = None
        self._parts: dict[int, Json] = {}
        self._saved = False
        self._run: Record | None = None

    def read(self) -> tuple[Record, str]:
        """The run, as the same object while nothing changes, and a status for the dashboard."""
        folders, notes = locate(self._path)
        stats = ((folder / _files.MANIFEST).stat() for folder in folders)
        stamp = folders, notes, [(s.st_ino, s.st_mtime_ns, s.st_size) for s in stats]
        if self._run is None or stamp != self._stamp or self._rank_lost(self._run, folders):
            self._saved = _files.read_manifest(folders[0])["part"] is None
            self._run, self._stamp, self._parts = read_record(self._path), stamp, {}
        if self._saved:
            return self._run, "snapshot"
        statuses = {rank.status for rank in self._run.summary.ranks}
        ended = "finished" if statuses == {"finished"} else "stalled"
        return self._run, "live" if "running" in statuses else ended

    def _rank_lost(self, run: Record, folders: list[Path]) -> bool:
        """A rank turns stale with no file changing."""
        ranks = run.summary.ranks
        if self._saved or all(rank.status != "running" for rank in ranks):
            return False
        if not self._parts:
            for manifest in map(_files.read_manifest, folders):
                light = {key: manifest[key] for key in ("part", "steps", "ranks")}
                self._parts[manifest["part"]["rank"]] = light
        return _logs.rank_states(self._parts, len(ranks)) != ranks


class Follower:
    """The caller takes the first look, so that its cell gets a picture; a thread, the rest."""

    def __init__(self, path: Path) -> None:
        self._path, self._reader = path, Reader(path)
        self._shell = _host.shell() if _host.in_jupyter() else None
        # None stands for a cell that the front end did not name.
        self.cells: set[str | None] = set()
        self._lock = threading.RLock()
        self._thread = Repeater("follower", self._watch)
        self._shown, status, message = self._read()
        self.outputs = Outputs(None if self._shown is None else Fixed(self._shown), status)
        self.outputs.widget.put(message=message, from_log=True)
        self.outputs.widget.on_choice = self._choice_changed
        self._draws_again = False
        self._painted = monotonic()
        if self._shell:
            self._shell.events.register("pre_run_cell", self._before_cell)
        self._thread.wake(_SOON)

    def _read(self) -> tuple[Record | None, str, str]:
        try:
            return *self._reader.read(), ""
        except NothingWritten:
            return None, "waiting", f"Waiting for a job to write to {self._path}"
        except Exception as error:
            return None, "waiting", f"The run could not be read, and will be tried again. {error}"

    def look(self) -> None:
        """Bring the dashboard up to date. What it shows stays while the path cannot be read."""
        with self._lock:
            if self._thread.stopped:
                return
            widget = self.outputs.widget
            run, status, message = self._read()
            try:
                if run is not None and run is not self._shown:
                    widget.draw_all(Fixed(run), status)
                    self._shown = run
                if status != "live" or monotonic() > self._painted + _REPAINT:
                    self._repaint()
            except Exception as error:
                message = f"The run could not be drawn, and will be tried again. {error!r}"
            widget.put(status=status, message=message)

    def _repaint(self) -> None:
        if self._shown is not None:
            self.outputs.repaint(self._shown.summary)
            self._painted = monotonic()

    def _choice_changed(self) -> None:
        self._draws_again = True
        self._thread.wake()

    def _watch(self) -> float:
        widget = self.outputs.widget
        if not widget.is_open:
            self.stop()
        elif self._draws_again:
            self._draws_again = False
            widget.draw_again()
        start = monotonic()
        self.look()
        pause = _SOON if widget.status in ("waiting", "live") else _LATER
        return max(pause, _REST * (monotonic() - start))

    def _before_cell(self, info: Any) -> None:
        self.outputs.widget.confirm()
        if (cell := getattr(info, "cell_id", None)) is not None:
            self.cells.discard(cell)
            if not self.cells:
                self.stop()

    def stop(self) -> None:
        with self._lock:
            if self._thread.stopped:
                return
            self._thread.stop()
            if self._shell:
                self._shell.events.unregister("pre_run_cell", self._before_cell)
            if _followers.get(self._path) is self:
                del _followers[self._path]
            widget = self.outputs.widget
            widget.on_choice = widget.draw_again
            if widget.is_open and widget.status in ("waiting", "live"):
                message = widget.message and f"No longer following {self._path}"
                widget.put(status="stopped", message=message)
            # `look` has already said why, if the run cannot be drawn.
            with suppress(Exception):
                self._repaint()
