"""A place in an object store or another of fsspec's file systems, which acts like a Path."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO


class _Inline(ThreadPoolExecutor):
    """Python takes no more work for threads once it exits, and asyncio resolves names on one."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        done: Future[Any] = Future()
        try:
            done.set_result(work(*args, **options))
        except Exception as error:
            done.set_exception(error)
        return done


@dataclass(frozen=True)
class Url:
    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> Url:
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return self.name.rsplit(".", 1)[0]

    @property
    def parent(self) -> Url:
        return Url(self.text.rpartition("/")[0])

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def system(self) -> tuple[Any, str]:
        """The file system, and this place's path in it."""
        import fsspec

        try:
            system, path = fsspec.url_to_fs(self.text, use_listings_cache=False)
        except ImportError as error:
            raise ImportError(f"{self} needs a driver that is not installed. {error}") from None
        except ValueError as error:
            raise ValueError(f"{self} is not a URL that fsspec can open. {error}") from None
        if system.async_impl and not threading.main_thread().is_alive():
            system.loop.set_default_executor(_Inline())
        return system, path

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
        """fsspec's `exists` and `isdir` answer "no" when they are refused, and so are not used."""
        system, path = self.system()
        try:
            return getattr(system, method)(path, *args, **options)
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, str(error) or "No such file", self.text) from None
        except FileExistsError:
            raise
        except Exception as error:
            raise OSError(
                f"{self} cannot be reached ({type(error).__name__}: {error}). Check the address, "
                f"and the credentials that {type(system).__module__.split('.')[0]} finds."
            ) from error

    def versions(self) -> dict[str, object]:
        found, prefix = self._call("ls", detail=True), self.system()[1]
        if [(each["name"], each["type"]) for each in found] == [(prefix, "file")]:
            raise NotADirectoryError(errno.ENOTDIR, "Not a directory", self.text)
        named = {each["name"].rstrip("/"): each for each in found}
        # A console makes a folder as an empty object of the folder's own name.
        return {name.rpartition("/")[2]: each for name, each in named.items() if name != prefix}

    def below(self) -> list[list[str]]:
        """The names on the way to every file under it, from few requests."""
        start = len(self.system()[1]) + 1
        return [name[start:].split("/") for name in self._call("find")]

    def read_bytes(self) -> bytes:
        return bytes(self._call("cat_file"))

    def download(self, path: str) -> None:
        self._call("get_file", path)

    def open(self, mode: str) -> BinaryIO:
        file: BinaryIO = self._call("open", mode, cache_type="none")
        return file

    def unlink(self, missing_ok: bool) -> None:
        with suppress(*[FileNotFoundError] * missing_ok):
            self._call("rm_file")

    def mkdir(self, parents: bool, exist_ok: bool = False) -> None:
        """An object store has no folders, and would make a bucket of a mistyped name."""
        if not self.system()[0].async_impl:
            self._call("makedirs", exist_ok=True)

    def put(self, data: bytes, temporary: str, exclusive: bool) -> None:
        """An object appears whole. In a store that has real files, one is renamed into place."""
        if self.system()[0].async_impl:
            self._call("pipe_file", data, mode="create" if exclusive else "overwrite")
            return
        source = self.with_name(temporary)
        try:
            source._call("pipe_file", data)
            if exclusive and self._call("exists"):
                raise FileExistsError(self.text)
            source._call("mv", self.system()[1])
        finally:
            with suppress(OSError):
                source.unlink(missing_ok=True)
