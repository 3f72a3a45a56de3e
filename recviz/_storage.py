"""Listing, reading and writing whole files, on a disk, on a network mount or at a URL.

`log_dir`, `save`, `load`, `show`, `to_html`, `diff`, streams, and pruned and compressed models take
a path, in which `~` is expanded, or any URL that fsspec has a driver for. Install the driver
yourself: `s3fs` for `s3://`, `gcsfs` for `gs://`, `adlfs` for `az://`. It takes credentials and
endpoints from its usual places, such as `AWS_PROFILE` and `AWS_ENDPOINT_URL`. A missing driver
raises at once, and a refusal names its cause. While tracking, a store that cannot be reached is a
warning, as a full disk is.

On a disk or a mount, a file appears whole by being renamed into place, and a stream's update gets
its number by a hard link. An object store does those by writing one object, and by a conditional
create. A run appears whole because its manifest comes last. This is tested on Linux disks, on
stand-ins for the faults of mounts, on moto's S3 server and on `memory://`.

An upload takes one more copy of the file in memory. A store that ignores `If-None-Match` cannot
tell two publishers apart that write at the same instant; nor can a file system without hard links.

## Mounts

- **Answers `ESTALE`**: Tries again, four times over 1.3 s.
- **Sends a `link` twice**: Knows its own file by its contents.
- **Caches listings and attributes**: Never writes a summary under a name twice, and waits longer
  than a minute's cache before it calls a rank stale.
- **Cannot rename, as some mounted buckets**: Says so. Give the bucket's URL instead.
"""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from recviz._url import Url

Place = Path | Url
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV)
# Seconds before each further try, when NFS says that a file was replaced under it.
_STALE_PAUSES = (0.0, 0.05, 0.25, 1.0)
_REQUESTS_AT_ONCE = 32


def place(given: str | os.PathLike[str]) -> Place:
    """What a user means by a path or a URL. Raises if the URL's driver is missing."""
    text = os.fspath(given)
    if isinstance(given, Path) and not given.exists():  # It has made one slash of a URL's two.
        text = re.sub(r"^([A-Za-z][\w+.-]+):/", r"\1://", text)
    if not _URL.match(text := text.removeprefix("file://")):
        return Path(text).expanduser().absolute()
    url = Url(text.rstrip("/"))
    url.system()
    return url


def despite_stale_handles(work: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @wraps(work)
    def patient(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        for pause in _STALE_PAUSES:
            try:
                return work(*args, **options)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
            time.sleep(pause)
        return work(*args, **options)

    return patient


@despite_stale_handles
def versions(folder: Place) -> dict[str, object]:
    """Each name in a folder, with something that changes when its file is replaced."""
    if isinstance(folder, Url):
        return folder.versions()
    with os.scandir(folder) as entries:
        return {entry.name: entry.inode() for entry in entries}


def names_in(folder: Place) -> list[str]:
    """None, if there is no such folder."""
    try:
        return list(versions(folder))
    except FileNotFoundError:
        return []


def names_below(folder: Place, inner: re.Pattern[str]) -> dict[str, list[str]]:
    """The names in each of its folders whose own name matches."""
    if isinstance(folder, Path):
        return {name: names_in(folder / name) for name in names_in(folder) if inner.fullmatch(name)}
    found: dict[str, list[str]] = {}
    for first, *rest in folder.below():
        if len(rest) == 1 and inner.fullmatch(first):
            found.setdefault(first, []).extend(rest)
    return found


@despite_stale_handles
def read(path: Place) -> bytes:
    return path.read_bytes()


def from_each(work: Callable[[Place], _Result], places: Sequence[Place]) -> list[_Result]:
    """Requests to a store go out side by side."""
    if len(places) < 2 or isinstance(places[0], Path):
        return list(map(work, places))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "recviz reader") as pool:
        return list(pool.map(work, places))


def _rename(source: Path, path: Path) -> None:
    try:
        os.replace(source, path)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise OSError(
            error.errno,
            f"{path.parent} does not allow renaming a file, which is how recviz keeps readers from "
            "seeing half of one. If it is a mounted bucket, give the bucket's URL",
        ) from error


def _link(source: Path, path: Path) -> None:
    """Unlike a rename, a link never overwrites."""
    try:
        os.link(source, path)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if path.exists():
            raise FileExistsError(path) from None
        _rename(source, path)


def _holds(path: Place, pieces: Sequence[Any]) -> bool:
    with path.open("rb") as file:
        return all(file.read(len(piece)) == piece for piece in pieces) and not file.read(1)


@despite_stale_handles
def write_whole(
    path: Place,
    data: bytes | Sequence[bytes | memoryview],
    temporary: str,
    *,
    exclusive: bool = False,
    just_before: Callable[[], object] = lambda: None,
) -> None:
    """Write `data`, or its pieces, durably and so that readers see all of it or none.

    A file goes by the name `temporary` until it is whole; only a killed process leaves that
    behind. If `exclusive`, it raises FileExistsError rather than replace another's file.
    """
    pieces = [data] if isinstance(data, bytes) else data
    try:
        if isinstance(path, Url):
            just_before()
            path.put(b"".join(pieces), temporary, exclusive)
            return
        source = path.with_name(temporary)
        try:
            with source.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            just_before()
            (_link if exclusive else _rename)(source, path)
        finally:
            with suppress(OSError):
                source.unlink()
    except FileExistsError:
        # A request whose reply was lost is sent again, and then finds its own file.
        if not _holds(path, pieces):
            raise
