"""Finds the folders that make up the run at a path or a URL."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from recviz._names import listing
from recviz._storage import Place, names_in, versions
from recviz.run._store import _files, _logs
from recviz.run._store._files import MANIFEST

# How many of a folder's entries are searched for runs, when it is not one itself.
_MOST_SEARCHED = 200


class NothingWritten(FileNotFoundError):
    """There is no run at a path, though a job may yet write one there."""

    # What to open instead, if anything.
    advice = ""


class Found(NamedTuple):
    # Each with the names in it.
    folders: dict[Place, list[str]]
    # On what else is there.
    notes: list[str]
    # Whether the user gave the one folder itself, and not a log or an attempt.
    alone: bool
    name: str


def _runs_among(path: Place, names: list[str]) -> Iterator[str]:
    for name in sorted(names)[:_MOST_SEARCHED]:
        with suppress(OSError):
            if MANIFEST in (inner := names_in(path / name)) or _logs.attempts(inner):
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
    return max(_files.read_manifest(folder).get("time") or 0 for folder in folders)


def locate(path: Place) -> Found:
    folder = path.parent if path.name == MANIFEST else path
    mend = "Give a saved run's folder or a `log_dir`."
    try:
        names = list(versions(folder))
    except FileNotFoundError:
        raise NothingWritten(f"{path} does not exist. {mend}") from None
    except NotADirectoryError:
        raise ValueError(f"{path} is a file, not a run. {mend}") from None
    attempts, saved = _logs.attempts(names), Found({folder: names}, [], True, folder.name)
    if MANIFEST in names and (folder != path or not attempts):
        return saved
    places = [folder / name for name in reversed(attempts)] or [folder] * _logs.holds_ranks(names)
    written = list(islice(filter(None, map(_logs.part_folders, places)), 2))
    if not written:
        if MANIFEST in names:
            return saved
        raise _nothing(path, names)
    notes, (latest, *earlier) = [], (next(iter(parts)).parent.name for parts in written)
    if earlier:
        notes.append(
            f"This is the latest of {attempts.index(latest) + 1} attempts in this directory, and "
            f"none of the others is counted. To see the one before, open its folder {earlier[0]}."
        )
    if MANIFEST in names:  # Whichever has the later step is taken to be the one that is meant.
        if 0 < _last_step(saved.folders) >= _last_step(written[0]):
            note = f"This is the run that was saved here. For the job's log, open {latest} in it."
            return saved._replace(notes=[note])
        notes.append(
            f"This is a job's log. For the run that was saved here, open {MANIFEST} in it."
        )
    return Found(written[0], notes, False, folder.name)
