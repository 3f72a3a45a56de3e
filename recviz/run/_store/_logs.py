"""A log directory: a folder for each attempt at the job, and in that a folder for each rank."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from uuid import uuid4

from recviz._storage import Place, names_below, names_in, write_whole
from recviz.count._summary import Summary
from recviz.run._record import Record
from recviz.run._store import _files, _states, _summary_file, _thin
from recviz.run._store._frames import Json

_ATTEMPT = re.compile(r"attempt-(\d+)-[0-9a-f]+")
_RANK = re.compile(r"rank-\d+")
_SUMMARY = re.compile(r"summary-(\d+)-(\d+)\.bin")
# A rank keeps its summaries of this many steps, so that a reader finds one that all ranks have.
_KEPT_SUMMARIES = 4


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
    last = 0
    with suppress(OSError, IndexError):
        last = int(attempts(names_in(directory))[-1].split("-")[1])
    return f"attempt-{last + 1:04}-{uuid4().hex[:8]}"


def holds_ranks(names: Iterable[str]) -> bool:
    return any(map(_RANK.fullmatch, names))


def part_folders(attempt: Place) -> dict[Place, list[str]]:
    """Those of the ranks that have written something, with the names in each."""
    found = sorted(names_below(attempt, _RANK).items())
    return {attempt / rank: names for rank, names in found if _files.MANIFEST in names}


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
        self._last: _summary_file.Contents | None = None
        self._serial = 0

    def _now(self, progress: Json) -> Json:
        self.folder.mkdir(parents=True, exist_ok=True)
        return {**self._part, **progress, "written": time.time()}

    def write_rows(self, record: Record, progress: Json) -> None:
        """`progress` has those keys of `part` in docs/format.md that only the job can know."""
        size = _files.write(self.folder, record, self._now(progress))
        self._part.update(
            rows_steps=record.summary.steps, rows_bytes=size, rows_written=time.time()
        )

    def write_summary(self, whole: Summary | Record, progress: Json) -> None:
        thinned = _thin.thinned(whole, self._part["ranks"])
        self._last = _summary_file.contents_of(*thinned)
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
        data = _summary_file.encode(self._last._replace(manifest=manifest))
        write_whole(self.folder / str(name), data, ".summary.partial")
        running = manifest["ranks"][0]["status"] == "running"
        earlier = [old for old in self._kept if old.steps < name.steps and running]
        before, self._kept = self._kept, [*earlier, name][-_KEPT_SUMMARIES:]
        for old in set(before) - set(self._kept):
            (self.folder / str(old)).unlink(missing_ok=True)
