"""A log directory: a folder for each attempt at the job, and in that a folder for each rank."""

from __future__ import annotations

import os
import re
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from recviz.count._summary import RankState
from recviz.run._record import Record
from recviz.run._store import _files
from recviz.run._store._frames import Json

_ATTEMPT = re.compile(r"attempt-(\d+)-[0-9a-f]+")
_RANK = re.compile(r"rank-\d+")
# A rank is stale once its next write is overdue by this many of its intervals, and these seconds.
_STALE_INTERVALS, _STALE_SECONDS = 3, 60.0


def attempts(directory: Path) -> list[Path]:
    """Oldest first."""
    named = (_ATTEMPT.fullmatch(path.name) for path in directory.iterdir())
    return [directory / m[0] for m in sorted(filter(None, named), key=lambda m: (int(m[1]), m[0]))]


def new_attempt(directory: Path) -> str:
    """A name that sorts after every attempt there, and that no other job will choose."""
    last = 0
    with suppress(OSError, IndexError):
        last = int(attempts(directory)[-1].name.split("-")[1])
    return f"attempt-{last + 1:04}-{uuid4().hex[:8]}"


def part_folders(attempt: Path) -> list[Path]:
    """Those of the ranks that have written something."""
    named = (path for path in attempt.iterdir() if _RANK.fullmatch(path.name))
    return sorted(path for path in named if (path / _files.MANIFEST).exists())


def claim(attempt: Path, rank: int) -> Path:
    """This rank's folder. If an earlier job's rank has it, a new attempt keeps the two apart."""
    folder = attempt / f"rank-{rank:05}"
    if folder.exists():
        folder = attempt.with_name(new_attempt(attempt.parent)) / folder.name
    folder.mkdir(parents=True)
    return folder


def _machine() -> str:
    """Equal for two processes only if a process id means the same to both."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


def write_part(folder: Path, record: Record, ranks: int, interval: float) -> None:
    """`interval` is how many seconds are expected to pass before the next write."""
    folder.mkdir(parents=True, exist_ok=True)
    part = {"rank": record.summary.ranks[0].rank, "ranks": ranks, "written": time.time()}
    _files.write(
        folder, record, {**part, "interval": interval, "machine": _machine(), "pid": os.getpid()}
    )


def _is_gone(part: Json, machine: str) -> bool:
    if time.time() - part["written"] > _STALE_INTERVALS * part["interval"] + _STALE_SECONDS:
        return True
    if not machine or part["machine"] != machine:
        return False
    try:
        state = Path(f"/proc/{int(part['pid'])}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return True
    return state == "Z"


def rank_states(manifests: Mapping[int, Json], ranks: int) -> tuple[RankState, ...]:
    records, machine = [RankState(rank, 0, "missing") for rank in range(ranks)], _machine()
    for rank, manifest in manifests.items():
        status = manifest["ranks"][0]["status"]
        if status == "running" and _is_gone(manifest["part"], machine):
            status = "stale"
        records[rank] = RankState(rank, manifest["steps"], status)
    return tuple(records)


def spans(ranks: Sequence[int]) -> str:
    """Such as `Ranks 0-2, 7`."""
    starts = [r for r in ranks if r - 1 not in ranks]
    ends = [r for r in ranks if r + 1 not in ranks]
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return f"Rank{'s' * (len(ranks) > 1)} {text}"


def rank_notes(ranks: Sequence[RankState]) -> list[str]:
    missing = [r.rank for r in ranks if r.status == "missing"]
    stale = [r for r in ranks if r.status == "stale"]
    notes = []
    if missing:
        notes.append(
            f"{spans(missing)}: missing. Nothing was written, so those lookups are left out."
        )
    if stale:
        notes.append(
            f"{spans([r.rank for r in stale])}: stale. Writing stopped without finishing, after "
            f"{min(r.steps for r in stale):,} steps; later lookups are left out."
        )
    return notes
