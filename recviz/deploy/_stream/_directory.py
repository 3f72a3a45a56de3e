"""A stream's directory: adding an update, following the chain back, and merging updates."""

from __future__ import annotations

import errno
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import TypeVar

import torch

from recviz._atomic import write_whole
from recviz.deploy._stream._format import (
    MEND,
    Header,
    NewerFormat,
    Rows,
    StreamError,
    Update,
    encode,
    read_header,
    read_update,
)

_NAME = re.compile(r"[0-9]{12}\.safetensors")
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
T = TypeVar("T")


def path_of(directory: Path, number: int) -> Path:
    return directory / f"{number:012d}.safetensors"


def _files(directory: Path) -> dict[int, int]:
    """Each update's inode, by number."""
    try:
        with os.scandir(directory) as entries:
            return {int(e.name[:12]): e.inode() for e in entries if _NAME.fullmatch(e.name)}
    except FileNotFoundError:
        return {}


def numbers_in(directory: Path) -> list[int]:
    return sorted(_files(directory))


def first_readable(directory: Path, numbers: Iterable[int]) -> Header | None:
    for number in numbers:
        try:
            return read_header(path_of(directory, number))
        except NewerFormat:
            raise
        except StreamError:
            continue
    return None


def steadily(directory: Path, read: Callable[[list[int]], T]) -> T:
    """`read(numbers)`, again if it failed because a compaction moved files meanwhile."""
    while True:
        files = _files(directory)
        try:
            return read(sorted(files))
        except StreamError:
            if files.items() <= _files(directory).items():
                raise


def second_publisher(path: Path) -> StreamError:
    return StreamError(
        f"{path} was not written by this Publisher, and a stream has only one. Stop the other and "
        "create this one again, or give each its own directory."
    )


def require_stream(directory: Path, header: Header, stream: str) -> None:
    if header.stream != stream:
        raise StreamError(
            f"{path_of(directory, header.number)} is foreign: it belongs to stream "
            f"{header.stream}, not {stream}. Take it away, or if the whole stream was started "
            "afresh, create a new Subscriber."
        )


def sweep(directory: Path, writer: str) -> None:
    """Delete what a killed writer of this kind left half written."""
    for path in directory.glob(f".{writer}-*.tmp"):
        path.unlink(missing_ok=True)


def _link(source: Path, target: Path) -> None:
    """Unlike a rename, a link never overwrites."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise second_publisher(target) from None
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if target.exists():
            raise second_publisher(target) from None
        os.replace(source, target)


def write(directory: Path, update: Update, *, replace: bool = False) -> int:
    """Make the update appear whole or not at all, durably. Returns its size."""
    data, target = encode(update), path_of(directory, update.header.number)
    writer, place = ("compact", None) if replace else ("publish", _link)
    write_whole(target, data, f".{writer}-{uuid.uuid4().hex}.tmp", place)
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot.
                raise
        finally:
            os.close(descriptor)
    return len(data)


def walk_back(directory: Path, number: int, since: int, stream: str) -> Iterator[Header]:
    """The headers that cover the updates after `since`, up to `number`, newest first."""
    while number > since:
        header = read_header(path_of(directory, number))
        require_stream(directory, header, stream)
        yield header
        number = header.first - 1


def _newest_of_each(pieces: Sequence[Rows]) -> Rows:
    if len(pieces) == 1:
        return pieces[0]
    ids, order = torch.cat([piece.ids for piece in pieces]).sort(stable=True)
    last = torch.cat([ids[1:] != ids[:-1], ids.new_ones(1, dtype=torch.bool)])
    return Rows(ids[last], torch.cat([piece.values for piece in pieces])[order[last]])


def merge(directory: Path, chain: Sequence[Header]) -> Update:
    """One update with the effect of a chain from `walk_back`. Every file is verified."""
    newest, oldest = chain[0], chain[-1]
    pieces: dict[str, list[Rows]] = {}
    waiting = dict.fromkeys(newest.tables, 0)
    for expected in reversed(chain):
        path = path_of(directory, expected.number)
        header, rows = read_update(path)
        if header != expected or header.shapes != newest.shapes:
            raise StreamError(f"{path} does not fit the updates around it. {MEND}")
        for name, some in rows.items():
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
            sent=len(rows[name].ids) if name in rows else 0, before=oldest.tables[name].before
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
    folder = Path(directory)
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no directory {folder}. Give the Publisher's.")

    def attempt(numbers: list[int]) -> int:
        old = numbers[: max(len(numbers) - keep, 0)]
        if len(old) < 2:
            return 0
        origin = first_readable(folder, old) or read_header(path_of(folder, old[-1]))
        chain = []
        for header in walk_back(folder, old[-1], 0, origin.stream):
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
