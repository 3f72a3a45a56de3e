"""How a job's ranks are doing, by what they last wrote, and what to tell the user of that."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from recviz._errors import Note
from recviz._names import moment
from recviz._storage import Place
from recviz.count._schema import Json
from recviz.count._summary import RankState

# A process that one of these kills writes its stack to the file of that name, with `.txt`.
SIGNALS = ("SIGTERM", "SIGHUP")
# One that exits with a status other than 0 after its last write leaves that in this file.
EXIT_FILE = "exit.txt"
# A rank is stale once its next write is overdue by this many of its intervals, and these seconds.
# Together they outlast the minute for which NFS and mounted buckets cache a folder's listing.
_STALE_INTERVALS, _STALE_SECONDS = 3, 60.0
# A rank has stopped stepping after this many of its usual steps' lengths, and these seconds.
_QUIET_STEPS, _QUIET_SECONDS = 10, 25.0
_MOST_CAUSES = 3


def machine() -> str:
    """Equal for two processes only if a process id means the same to both."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


def _is_gone(part: Json, here: str) -> bool:
    if time.time() - part["written"] > _STALE_INTERVALS * part["interval"] + _STALE_SECONDS:
        return True
    if not here or part["machine"] != here:
        return False
    try:
        state = Path(f"/proc/{int(part['pid'])}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return True
    return state in ("Z", "T")  # Dead, or stopped by a signal.


def _killed_by(folder: Place) -> str | None:
    for name in SIGNALS if isinstance(folder, Path) else ():
        with suppress(OSError):
            if os.stat(f"{folder}/{name}.txt").st_size:
                return name
    return None


def _exit_status(folder: Place) -> str | None:
    with suppress(OSError, ValueError):
        if isinstance(folder, Path):
            return f"exit status {int((folder / EXIT_FILE).read_text())}"
    return None


def rank_states(latest: Mapping[Place, Json]) -> tuple[RankState, ...]:
    """From the last manifest in each rank's folder."""
    ranks, here = max(manifest["part"]["ranks"] for manifest in latest.values()), machine()
    states = [RankState(rank, 0, "missing") for rank in range(ranks)]
    for folder, manifest in latest.items():
        state, part = manifest["ranks"][0], manifest["part"]
        status, cause = state["status"], state.get("cause")
        if status != "failed":
            cause = _killed_by(folder) if status == "running" else _exit_status(folder)
        if cause:
            status = "failed"
        elif status == "running" and _is_gone(part, here):
            status = "stale"
        states[part["rank"]] = RankState(part["rank"], manifest["steps"], status, cause)
    return tuple(states)


def spans(ranks: Iterable[int]) -> str:
    """Such as `Ranks 0-2, 7`."""
    some = set(ranks)
    starts, ends = (sorted(rank for rank in some if rank + by not in some) for by in (-1, 1))
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return f"Rank{'s' * (len(some) > 1)} {text}"


def _is_quiet(part: Json) -> bool:
    """Whether it still writes, and no longer steps."""
    quiet_for = part["written"] - part.get("stepped", part["written"])
    return bool(quiet_for > max(_QUIET_SECONDS, _QUIET_STEPS * part.get("pace", 0)))


def _running(ranks: Sequence[RankState], parts: Mapping[int, Json]) -> dict[int, Json]:
    return {rank: part for rank, part in parts.items() if ranks[rank].status == "running"}


def stepping_ranks(ranks: Sequence[RankState], parts: Mapping[int, Json]) -> list[int]:
    """Where some are quiet, those that have clearly stepped since."""
    running = _running(ranks, parts)
    quiet = [part for part in running.values() if _is_quiet(part)]
    # A rank's last step before it hangs with the others can be a little later than theirs.
    since = max(((part["stepped"] + part["written"]) / 2 for part in quiet), default=0)
    return [
        rank
        for rank, part in running.items()
        if not _is_quiet(part) and (part.get("stepped") or part["written"]) > since
    ]


def _failure(cause: str | None, some: Sequence[RankState]) -> str:
    who, steps = spans(rank.rank for rank in some), min(rank.steps for rank in some)
    if cause in SIGNALS:
        return f"{who}: failed, killed by {cause}. Lookups after {steps:,} steps are left out."
    return f"{who}: failed after {steps:,} steps, with {cause}"


def _failures(ranks: Sequence[RankState], parts: Mapping[int, Json]) -> Iterator[str]:
    """Likely causes come first: errors of a rank's own, the earliest first, and then silence.

    An error in a collective, like a launcher's SIGTERM, is what the other ranks then get.
    """
    failed = [rank for rank in ranks if rank.status == "failed"]
    waiting = {r.rank: r for r in failed if parts[r.rank].get("in_collective") and len(ranks) > 1}
    causes: dict[str | None, list[RankState]] = {}
    for rank in sorted(failed, key=lambda r: parts[r.rank].get("ended") or 0):
        if rank.rank not in waiting:
            causes.setdefault(rank.cause, []).append(rank)
    killed = {name: causes.pop(name) for name in SIGNALS if name in causes}
    stale = [rank for rank in ranks if rank.status == "stale"]
    yield from (_failure(*each) for each in list(causes.items())[:_MOST_CAUSES])
    if rest := [rank.rank for some in list(causes.values())[_MOST_CAUSES:] for rank in some]:
        yield f"{spans(rest)}: failed later, with other errors."
    if stale:
        yield (
            f"{spans(rank.rank for rank in stale)}: stale. Writing stopped with no word after "
            f"{min(rank.steps for rank in stale):,} steps, as when a process is killed, stopped "
            "or out of memory. Later lookups are left out."
        )
    if waiting and not (causes or stale):
        yield "A collective failed, and the log does not show which rank caused it. See stderr."
    yield from (_failure(*each) for each in killed.items())
    if waiting:
        yield (
            f"{spans(waiting)}: failed in a collective, as ranks do that "
            f"wait for another, with {waiting[min(waiting)].cause}"
        )


def _standstill(ranks: Sequence[RankState], parts: Mapping[int, Json]) -> Iterator[str]:
    running = _running(ranks, parts)
    if not (quiet := {rank: part for rank, part in running.items() if _is_quiet(part)}):
        return
    since, now = (max(part[key] for part in quiet.values()) for key in ("stepped", "written"))
    reached = {rank: part["reached"] for rank, part in quiet.items()}
    least, most = min(reached.values()), max(reached.values())
    silent = [r for r, part in running.items() if now - part["written"] > 1.5 * part["interval"]]
    opening = f"No step has run since {moment(since)}, though the job is alive."
    if stepping_ranks(ranks, parts):
        yield f"{spans(quiet)}: no step since {moment(since)}, after {least:,} steps."
    elif silent:
        yield f"{opening} {spans(silent)}: silent too, as when a process is stopped or cut off."
    elif least == most or len(quiet) < len(ranks):
        yield f"{opening} It is at {most:,} steps."
    else:
        behind = spans(rank for rank, steps in reached.items() if steps == least)
        yield f"{opening} {behind}: behind, at {least:,} steps, where others have begun {most:,}."


def rank_notes(ranks: Sequence[RankState], parts: Mapping[int, Json], alone: bool) -> list[Note]:
    """`alone` says that only one rank's folder was opened."""
    notes = [Note("ranks", text) for text in _failures(ranks, parts)]
    notes += (Note("standstill", text) for text in _standstill(ranks, parts))
    missing = [r.rank for r in ranks if r.status == "missing"]
    if missing and alone:
        text = (
            f"This is rank {next(iter(parts))} of {len(ranks)} alone: its own batches, and the "
            "shards that it holds. To see the whole job, open the folder above."
        )
        notes.append(Note("ranks", text))
    elif missing:
        text = (
            f"{spans(missing)}: missing. Nothing was written, so those lookups are left out. "
            "Check that every rank calls `track` with this `log_dir`, and can write there."
        )
        notes.append(Note("ranks", text))
    return notes


def earlier_failure(latest: Mapping[Place, Json]) -> list[Note]:
    """From the last manifests of the attempt before, if that did not end well."""
    parts = {manifest["part"]["rank"]: manifest["part"] for manifest in latest.values()}
    first = next(_failures(rank_states(latest), parts), None)
    return [Note("attempt", f"The attempt before this one broke off. {first}")] if first else []
