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
    return state == "Z"


def _killed_by(folder: Place) -> str | None:
    for name in SIGNALS if isinstance(folder, Path) else ():
        with suppress(OSError):
            if os.stat(f"{folder}/{name}.txt").st_size:
                return name
    return None


def rank_states(latest: Mapping[Place, Json]) -> tuple[RankState, ...]:
    """From the last manifest in each rank's folder."""
    ranks, here = max(manifest["part"]["ranks"] for manifest in latest.values()), machine()
    states = [RankState(rank, 0, "missing") for rank in range(ranks)]
    for folder, manifest in latest.items():
        state, part = manifest["ranks"][0], manifest["part"]
        status, cause = state["status"], state.get("cause")
        if status == "running" and (cause := _killed_by(folder)):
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


def quiet_ranks(ranks: Sequence[RankState], parts: Mapping[int, Json]) -> dict[int, Json]:
    """The parts of those that still write, and no longer step."""
    return {
        rank: part
        for rank, part in parts.items()
        if ranks[rank].status == "running" and "stepped" in part
        if part["written"] - part["stepped"] > max(_QUIET_SECONDS, _QUIET_STEPS * part["pace"])
    }


def _failures(ranks: Sequence[RankState], parts: Mapping[int, Json]) -> Iterator[str]:
    """The first to fail come first, as they tend to bring down the others."""
    failed = (rank for rank in ranks if rank.status == "failed")
    causes: dict[str | None, list[RankState]] = {}
    for rank in sorted(failed, key=lambda r: parts[r.rank].get("ended") or float("inf")):
        causes.setdefault(rank.cause, []).append(rank)
    for cause, some in list(causes.items())[:_MOST_CAUSES]:
        who, steps = spans(rank.rank for rank in some), min(rank.steps for rank in some)
        if cause in SIGNALS:
            yield f"{who}: failed, killed by {cause}. Lookups after {steps:,} steps are left out."
        else:
            yield f"{who}: failed after {steps:,} steps, with {cause}"
    if rest := [rank.rank for some in list(causes.values())[_MOST_CAUSES:] for rank in some]:
        yield f"{spans(rest)}: failed later, with other errors."


def _standstill(ranks: Sequence[RankState], parts: Mapping[int, Json]) -> Iterator[str]:
    if not (quiet := quiet_ranks(ranks, parts)):
        return
    since = moment(max(part["stepped"] for part in quiet.values()))
    reached = {rank: part["reached"] for rank, part in quiet.items()}
    least, most = min(reached.values()), max(reached.values())
    if len(quiet) < sum(rank.status == "running" for rank in ranks):
        yield f"{spans(quiet)}: no step since {since}, after {least:,} steps."
    elif least == most:
        yield f"No step has run since {since}, though the job is alive. It is at {most:,} steps."
    else:
        behind = spans(rank for rank, steps in reached.items() if steps == least)
        yield (
            f"No step has run since {since}, though the job is alive. {behind}: behind, at "
            f"{least:,} steps, where others have begun {most:,}."
        )


def rank_notes(ranks: Sequence[RankState], parts: Mapping[int, Json], alone: bool) -> list[Note]:
    """`alone` says that only one rank's folder was opened."""
    notes = [*_failures(ranks, parts), *_standstill(ranks, parts)]
    missing = [r.rank for r in ranks if r.status == "missing"]
    if missing and alone:
        notes.append(
            f"This is rank {next(iter(parts))} of {len(ranks)} alone: its own batches, and the "
            "shards that it holds. To see the whole job, open the folder above."
        )
    elif missing:
        notes.append(
            f"{spans(missing)}: missing. Nothing was written, so those lookups are left out."
        )
    if stale := [r for r in ranks if r.status == "stale"]:
        notes.append(
            f"{spans(r.rank for r in stale)}: stale. Writing stopped without finishing, after "
            f"{min(r.steps for r in stale):,} steps; later lookups are left out."
        )
    return [Note("ranks", text) for text in notes]
