"""Work that other threads leave for the training thread, which does it between steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar

_Item = TypeVar("_Item")

# Long work takes this many seconds from a step, and this many blocks of about a megabyte, at most.
_TURN, _BLOCKS = 0.03, 64
# Seconds between looks at whether training has paused, for work that waits for a step.
_LOOK_AGAIN = 0.05
_MORE, _END = object(), object()


class Errands:
    def __init__(self) -> None:
        self.waiting: deque[Callable[[], None]] = deque()

    def run(self) -> None:
        """Those that wait now. For the training thread, or for any while training has paused."""
        for _ in range(len(self.waiting)):
            if self.waiting:
                self.waiting.popleft()()

    def in_turns(self, work: Iterator[_Item], meanwhile: Callable[[], None]) -> Iterator[_Item]:
        """The items of `work`, each made in `run`. `meanwhile` may call that, or raise to give up.

        A turn is asked for only when the last one's items are used up, which bounds their memory.
        """
        made: SimpleQueue[Any] = SimpleQueue()

        def turn() -> None:
            deadline = monotonic() + _TURN
            try:
                for count, item in enumerate(islice(work, _BLOCKS), start=1):
                    made.put(item)
                    if count == _BLOCKS or monotonic() > deadline:
                        return made.put(_MORE)
                made.put(_END)
            except BaseException as error:
                made.put(error if isinstance(error, Exception) else RuntimeError("Interrupted."))
                if not isinstance(error, Exception):
                    raise

        item = _MORE
        try:
            while item is not _END:
                if item is _MORE:
                    self.waiting.append(turn)
                elif isinstance(item, Exception):
                    raise item
                else:
                    yield item  # type: ignore[misc]
                while made.empty():
                    meanwhile()
                    with suppress(Empty):
                        item = made.get(timeout=_LOOK_AGAIN)
                        break
                else:
                    item = made.get()
        finally:
            with suppress(ValueError):
                self.waiting.remove(turn)
