"""Writing a file so that readers see all of it or none."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def write_whole(
    path: Path, data: bytes, temporary: str, place: Callable[[Path, Path], object] | None = None
) -> None:
    """Write and sync `data` under the name `temporary` beside `path`, then give it its own name.

    `place(source, path)` does that last step; by default it is a rename, which overwrites. Only a
    killed process leaves the temporary file behind.
    """
    source = path.with_name(temporary)
    try:
        with source.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (place or os.replace)(source, path)
    finally:
        with suppress(OSError):
            source.unlink()
