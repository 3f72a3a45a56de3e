"""A stream's directory: adding an update, following the chain back, and merging updates."""

from __future__ import annotations

import errno
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import TypeVar

import torch

from recviz._storage import Place, names_in, place, versions, write_whole
from recviz.deploy._stream._format import (
    MEND,
    ChangedValues,
    Header,
    NewerFormat,
    StreamError,
    TableShape,
    Update,
    encode,
    read_header,
    read_update,
)

_NAME = re.compile(r"[0-9]{12}\.safetensors")
T = TypeVar("T")


def path_of(directory: Place, number: int) -> Place:
    return directory / f"{number:012d}.safetensors"


def _files(directory: Place) -> dict[int, object]:
    """Each update's version, by number."""
    try:
        found = versions(directory)
    except FileNotFoundError:
        return {}
    return {int(name[:12]): version for name, version in found.items() if _NAME.fullmatch(name)}


def is_absent(directory: Place) -> bool:
    try:
        versions(directory)
    except (FileNotFoundError, NotADirectoryError):
        return True
    return False


def numbers_in(directory: Place) -> list[int]:
    return sorted(_files(directory))


def first_readable(
    directory: Place, numbers: Iterable[int], expected: Callable[[Header], bool] = lambda _: True
) -> Header | None:
    """A header that is not as `expected` is believed only if its whole file is sound."""
    for number in numbers:
        try:
            header = read_header(path := path_of(directory, number))
            return header if expected(header) else read_update(path).header
        except NewerFormat:
            raise
        except StreamError:
            continue
    return None


def origin(directory: Place, numbers: Iterable[int], newest: Header) -> Header:
    """The oldest readable update's header, which says what stream this is."""
    return first_readable(directory, numbers, lambda old: old.stream == newest.stream) or newest


def steadily(directory: Place, read: Callable[[list[int]], T]) -> T:
    """`read(numbers)`, again if it failed because a compaction moved files meanwhile."""
    while True:
        files = _files(directory)
        try:
            return read(sorted(files))
        except (StreamError, OSError):
            now = _files(directory)
            if all(now.get(number) == version for number, version in files.items()):
                raise


def second_publisher(path: Place) -> StreamError:
    return StreamError(
        f"{path} was not written by this Publisher, and a stream has only one. Stop the other and "
        "create this one again, or give each its own directory."
    )


def require_stream(directory: Place, header: Header, stream: str) -> None:
    if header.stream != stream:
        read_update(path_of(directory, header.number))  # It says so if the file is only damaged.
        raise StreamError(
            f"{path_of(directory, header.number)} is foreign: it belongs to stream "
            f"{header.stream}, not {stream}. Take it away, or if the whole stream was started "
            "afresh, create a new Subscriber."
        )


def sweep(directory: Place, writer: str) -> None:
    """Delete what a killed writer of this kind left half written."""
    for name in names_in(directory):
        if name.startswith(f".{writer}-") and name.endswith(".tmp"):
            (directory / name).unlink(missing_ok=True)


def write(directory: Place, update: Update, *, replace: bool = False) -> int:
    """Make the update appear whole or not at all, durably. Returns its size."""
    data, target = encode(update), path_of(directory, update.header.number)
    temporary = f".{'compact' if replace else 'publish'}-{uuid.uuid4().hex}.tmp"
    try:
        write_whole(target, data, temporary, exclusive=not replace)
    except FileExistsError:
        raise second_publisher(target) from None
    if os.name == "posix" and isinstance(directory, Path):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot.
                raise
        finally:
            os.close(descriptor)
    return sum(map(len, data))


def walk_back(directory: Place, number: int, since: int, stream: str) -> Iterator[Header]:
    """The headers that cover the updates after `since`, up to `number`, newest first."""
    while number > since:
        header = read_header(path_of(directory, number))
        require_stream(directory, header, stream)
        yield header
        number = header.first - 1


def _newest_of_each(pieces: Sequence[ChangedValues]) -> ChangedValues:
    if len(pieces) == 1:
        return pieces[0]
    ids, order = torch.cat([piece.ids for piece in pieces]).sort(stable=True)
    last = torch.cat([ids[1:] != ids[:-1], ids.new_ones(1, dtype=torch.bool)])
    return ChangedValues(ids[last], torch.cat([piece.values for piece in pieces])[order[last]])


def misfits(ours: Mapping[str, TableShape], theirs: Mapping[str, TableShape]) -> list[str]:
    """What keeps two updates from being of one model."""
    either = {**ours, **theirs}
    differing = (name for name in either if ours.get(name) != theirs.get(name))
    return sorted(n for n in differing if not either[n].dense or (n in ours and n in theirs))


def merge(directory: Place, chain: Sequence[Header]) -> Update:
    """One update with the effect of a chain from `walk_back`. Every file is verified."""
    newest, oldest, before = chain[0], chain[-1], chain[-1].before
    pieces: dict[str, list[ChangedValues]] = {}
    waiting = dict.fromkeys(newest.tables, 0)
    for expected in reversed(chain):
        path = path_of(directory, expected.number)
        header, rows = read_update(path)
        if header != expected or misfits(header.shapes, newest.shapes):
            raise StreamError(f"{path} does not fit the updates around it. {MEND}")
        for name, some in ((name, rows[name]) for name in newest.tables if name in rows):
            held = pieces.setdefault(name, [])
            held.append(some)
            waiting[name] += len(some.ids)
            # Merging only once the rows have doubled bounds both the memory and the total cost.
            if waiting[name] > 2 * len(held[0].ids):
                pieces[name] = [_newest_of_each(held)]
                waiting[name] = len(pieces[name][0].ids)
    rows = {name: _newest_of_each(held) for name, held in pieces.items()}
    tables = {
        name: entry._replace(
            sent=len(rows[name].ids) if name in rows else 0, before=before.get(name)
        )
        for name, entry in newest.tables.items()
    }
    return Update(newest._replace(first=oldest.first, tables=tables), rows)


def compact(directory: str | os.PathLike[str], keep: int = 0) -> int:
    """Merge all but the newest `keep` updates into one. Returns how many files were deleted.

    Safe beside a running publisher and subscribers at any position, and if killed midway. A
    subscriber that is further behind than `keep` then reads the whole merged update.
    """
    if not isinstance(keep, Integral) or keep < 0:
        raise ValueError(f"keep is {keep!r}. Give a whole number of updates, 0 or more.")
    folder = place(directory)
    if is_absent(folder):
        raise FileNotFoundError(f"There is no directory {folder}. Give the Publisher's.")

    def attempt(numbers: list[int]) -> int:
        old = numbers[: max(len(numbers) - keep, 0)]
        if len(old) < 2:
            return 0
        stream, chain = origin(folder, old, read_header(path_of(folder, old[-1]))).stream, []
        for header in walk_back(folder, old[-1], 0, stream):
            chain.append(header)
            if header.full:
                break
        header, rows = merge(folder, chain)
        if header.first > 1:  # It is full, and the state before the updates that it hides is lost.
            tables = {name: entry._replace(before=None) for name, entry in header.tables.items()}
            header = header._replace(first=1, tables=tables)
        write(folder, Update(header, rows), replace=True)
        for number in old[:-1]:
            path_of(folder, number).unlink(missing_ok=True)
        return len(old) - 1

    sweep(folder, "compact")
    return steadily(folder, attempt)
