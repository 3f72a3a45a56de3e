"""A log directory: a folder for each attempt at the job, and in that a folder for each rank."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import MappingProxyType
from typing import NamedTuple
from uuid import uuid4

from recviz._errors import Note
from recviz._names import listing
from recviz._storage import Place, names_below, names_in, versions, write_whole
from recviz.count._schema import Json
from recviz.count._summary import Summary
from recviz.store import _folder, _states
from recviz.store._folder import MANIFEST
from recviz.store._summary_file import SummaryFile, summary_file

_ATTEMPT = re.compile(r"attempt-(\d+)-[0-9a-f]+")
_RANK = re.compile(r"rank-\d+")
_SUMMARY = re.compile(r"summary-(\d+)-(\d+)\.bin")
# A rank keeps its summaries of this many steps, so that a reader finds one that all ranks have.
_KEPT_SUMMARIES = 4
# How many of a folder's entries are searched for runs, when it is not one itself.
_MOST_SEARCHED = 200


class SummaryName(NamedTuple):
    """No name is used twice, so nothing that caches a file can hand out an old one."""

    serial: int
    steps: int

    def __str__(self) -> str:
        return f"summary-{self.serial:08}-{self.steps}.bin"


def summaries(names: Iterable[str]) -> list[SummaryName]:
    """Oldest first."""
    return sorted(SummaryName(int(m[1]), int(m[2])) for m in map(_SUMMARY.fullmatch, names) if m)


def attempts(names: Iterable[str]) -> list[str]:
    """Oldest first."""
    named = filter(None, map(_ATTEMPT.fullmatch, names))
    return [match[0] for match in sorted(named, key=lambda match: (int(match[1]), match[0]))]


def new_attempt(directory: Place) -> str:
    """A name that sorts after every attempt there, and that no other job will choose."""
    last = max((int(name.split("-")[1]) for name in attempts(names_in(directory))), default=0)
    return f"attempt-{last + 1:04}-{uuid4().hex[:8]}"


def holds_ranks(names: Iterable[str]) -> bool:
    return any(map(_RANK.fullmatch, names))


def part_folders(attempt: Place) -> dict[Place, list[str]]:
    """Those of the ranks that have written something, with the names in each."""
    found = sorted(names_below(attempt, _RANK).items())
    return {attempt / rank: names for rank, names in found if MANIFEST in names}


class NothingWritten(FileNotFoundError):
    """There is no run at a path, though a job may yet write one there."""

    # What to open instead, if anything.
    advice = ""


class Location(NamedTuple):
    # Each with the names in it.
    folders: dict[Place, list[str]]
    # On what else is there.
    notes: list[Note]
    # Whether the user gave the one folder itself, and not a log or an attempt.
    alone: bool
    name: str
    # The folders of the attempt before this one.
    earlier: Mapping[Place, list[str]] = MappingProxyType({})


def _runs_among(path: Place, names: list[str]) -> Iterator[str]:
    for name in sorted(names)[:_MOST_SEARCHED]:
        with suppress(OSError):
            if MANIFEST in (inner := names_in(path / name)) or attempts(inner):
                yield name


def _nothing(path: Place, names: list[str]) -> NothingWritten:
    advice = ""
    if runs := list(_runs_among(path, names)):
        advice = f"It holds the runs {listing(runs)}. Open one, such as {path / runs[-1]}."
    error = NothingWritten(
        f"{path} holds no {MANIFEST} and no job's log. {advice or 'Has the job started?'}"
    )
    error.advice = advice
    return error


def _last_step(folders: dict[Place, list[str]]) -> float:
    return max(_folder.read_manifest(folder).get("time") or 0 for folder in folders)


def locate(path: Place) -> Location:
    folder = path.parent if path.name == MANIFEST else path
    mend = "Give a saved run's folder or a `log_dir`."
    try:
        names = list(versions(folder))
    except FileNotFoundError:
        raise NothingWritten(f"{path} does not exist. {mend}") from None
    except NotADirectoryError:
        raise ValueError(f"{path} is a file, not a run. {mend}") from None
    tries, saved = attempts(names), Location({folder: names}, [], True, folder.name)
    if MANIFEST in names and (folder != path or not tries):
        return saved
    places = [folder / name for name in reversed(tries)] or [folder] * holds_ranks(names)
    written = list(islice(filter(None, map(part_folders, places)), 2))
    if not written:
        if MANIFEST in names:
            return saved
        raise _nothing(path, names)
    notes, (latest, *earlier) = [], (next(iter(parts)).parent.name for parts in written)
    if earlier:
        notes.append(
            f"This is the latest of {tries.index(latest) + 1} attempts in this directory, and "
            f"none of the others is counted. To see the one before, open its folder {earlier[0]}."
        )
    if MANIFEST in names:  # Whichever has the later step is taken to be the one that is meant.
        if 0 < _last_step(saved.folders) >= _last_step(written[0]):
            note = f"This is the run that was saved here. For the job's log, open {latest} in it."
            return saved._replace(notes=[Note("attempt", note)])
        notes.append(
            f"This is a job's log. For the run that was saved here, open {MANIFEST} in it."
        )
    said = [Note("attempt", text) for text in notes]
    return Location(written[0], said, False, folder.name, *written[1:])


class PartWriter:
    """Writes one rank's folder."""

    def __init__(self, attempt: Place, rank: int, ranks: int) -> None:
        """If an earlier job's rank has the folder, a new attempt keeps the two apart."""
        self.folder = attempt / f"rank-{rank:05}"
        if names_in(self.folder):
            self.folder = attempt.with_name(new_attempt(attempt.parent)) / self.folder.name
        self._part: Json = {
            "rank": rank,
            "ranks": ranks,
            "machine": _states.machine(),
            "pid": os.getpid(),
        }
        self._kept: list[SummaryName] = []
        self._last: SummaryFile | None = None
        self._serial = 0

    def _now(self, progress: Json) -> Json:
        self.folder.mkdir(parents=True, exist_ok=True)
        return {**self._part, **progress, "written": time.time()}

    def has_rows(self) -> bool:
        return MANIFEST in names_in(self.folder)

    def write_rows(self, summary: Summary, progress: Json) -> None:
        """`progress` has those keys of the format's `part` that only the job can know."""
        size = _folder.write(self.folder, summary, self._now(progress))
        self._part.update(rows_steps=summary.steps, rows_bytes=size, rows_written=time.time())

    def write_summary(self, summary: Summary, progress: Json) -> None:
        self._last = summary_file(summary, self._part["ranks"])
        self.write_again(progress)

    def write_again(self, progress: Json) -> None:
        """The last summary, as a sign of life."""
        if self._last is None:
            return
        manifest, self._serial = (
            {**self._last.manifest, "part": self._now(progress)},
            self._serial + 1,
        )
        name = SummaryName(self._serial, manifest["steps"])
        data = self._last._replace(manifest=manifest).encode()
        write_whole(self.folder / str(name), data, ".summary.partial")
        running = manifest["ranks"][0]["status"] == "running"
        earlier = [old for old in self._kept if old.steps < name.steps and running]
        before, self._kept = self._kept, [*earlier, name][-_KEPT_SUMMARIES:]
        for old in set(before) - set(self._kept):
            (self.folder / str(old)).unlink(missing_ok=True)
