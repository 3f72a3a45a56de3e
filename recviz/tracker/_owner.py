"""The one thread that touches a tracker's counts, and the queue by which all others reach it.

What is counted depends on the order of the queue alone: not on when the owner gets to it, nor on
the questions in between. On a GPU, a checkpoint chooses its rows by the ids that have arrived.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from recviz._threads import Future, Repeater
from recviz.count._batches import Lookups, Outcome
from recviz.model import Unseen
from recviz.model._steps import Event, Steps
from recviz.model._transfer import Transfer
from recviz.tracker._counts import ModelCounts

_Result = TypeVar("_Result")

# What Python spends on holding one call or some rows, in bytes.
EVENT_BYTES = 600
# Waking the owner for fewer bytes of ids than this would cost more than counting them.
_WORTH_WAKING = 1 << 20
# Seconds between looks at a device's copies, and at a queue that is full.
_POLL, _LONGEST_POLL = 0.0005, 0.05
# Seconds for which a reader waits for a device that delivers nothing.
_DEVICE_PATIENCE = 15.0
# Seconds that closing waits for the task under way, which holds on to the counts.
_LAST_TASK = 2.0

DEVICE_FAILED = Unseen("the device failed before the last of them reached the host")


class Closed(RuntimeError):
    def __init__(self) -> None:
        super().__init__("The tracker was reset or detached while its rows were read. Ask again.")


class DeviceStuck(RuntimeError):
    def __init__(self) -> None:
        super().__init__("A device has stopped answering.")


class CopiedCall(NamedTuple):
    """A call's ids, which may be read once `transfer` is done."""

    lookups: Lookups
    transfer: Transfer
    nbytes: int


class Task(NamedTuple):
    """`work` is done once `transfer` is. It gets the counts with all that came before."""

    work: Callable[[ModelCounts], None]
    transfer: Transfer
    nbytes: int = 0
    # What is done instead if the transfer is lost.
    give_up: Callable[[], None] = lambda: None


class Answer(Future[_Result]):
    def __init__(self, owner: Owner, needs_device: bool) -> None:
        super().__init__()
        self._owner, self._needs_device = owner, needs_device

    def compute(self, question: Callable[..., _Result], *arguments: Any) -> None:
        try:
            self.set(question(*arguments))
        except Exception as error:
            self.set(error=error)

    def poll(self) -> bool:
        if not self.is_done:
            self._owner.attend(gives_up=self._needs_device)
        return True


class Owner:
    """Any thread may `put` and `ask`. The other methods are for what runs on the owner's."""

    def __init__(self, counts: ModelCounts, steps: Steps, queue_bytes: int) -> None:
        self._counts: ModelCounts | None = counts
        self.steps = steps
        # Events, and functions to call in their order; each with its size.
        self._queue: deque[tuple[Event | Callable[[], None], int]] = deque()
        # The calls whose outcome is known, and the tasks between them.
        self._ready: deque[tuple[CopiedCall | Task, Outcome | None]] = deque()
        self._stuck_since = float("inf")
        # The most bytes that may wait. Of all that were ever put: how many, how many are dealt
        # with, and at how many the owner is woken next.
        self.limit, self._put, self._done = queue_bytes, 0, 0
        self._hand_over = self._wake_at = min(queue_bytes // 4, _WORTH_WAKING)
        # Whether it is at something that may take longer than a step should wait.
        self.is_busy = False
        self._thread = Repeater("counter", self._work)
        # Where there is no thread, as when Python exits, those who wait take turns at its work.
        self._standing_in = threading.Lock()

    def put(self, event: Event | Callable[[], None], nbytes: int = 0) -> None:
        """It is one append, so Ctrl-C cannot split it. While the queue is full, it then waits."""
        self._queue.append((event, nbytes))
        if nbytes:
            self._put += nbytes
            if self._put >= self._wake_at:
                self._wake_at = self._put + self._hand_over
                self._thread.wake()
            while self._put - self._done > self.limit and self._counts is not None:
                self.attend(gives_up=False)
                time.sleep(_POLL)

    def hurry(self, always: bool = False) -> None:
        """What waits may have become ready to count."""
        if always or self._put - self._done >= self._hand_over:
            self._thread.wake()

    def tell(self, work: Callable[[ModelCounts], None], nbytes: int = 0) -> None:
        """Have `work` done in the queue's order. It sees no more counts than it asks for."""
        self.put(lambda: work(self.counts), nbytes)

    def ask(
        self,
        question: Callable[[ModelCounts], _Result],
        after: Transfer | None = None,
        nbytes: int = 0,
    ) -> Future[_Result]:
        """It sees the lookups so far whose outcome is known.

        With a transfer to wait for, it also waits for those on their way from a device.
        """
        answer: Answer[_Result] = Answer(self, needs_device=after is not None)

        work = partial(answer.compute, question)

        def arrive() -> None:
            steps = self.steps.step if self.steps.is_waiting else self.steps.steps
            if after is None:
                self.catch_up()
                work(self.counts.at(steps))
            else:
                fail = partial(answer.set, error=DeviceStuck())
                self.when_ready(Task(lambda counts: work(counts.at(steps)), after, nbytes, fail))

        self.put(arrive, nbytes)
        self._thread.wake()
        return answer

    def ask_soon(self, question: Callable[[], _Result]) -> _Result:
        """A question about the steps, which needs nothing to be counted first."""
        answer: Answer[_Result] = Answer(self, needs_device=False)
        self.put(lambda: answer.compute(question))
        return answer.result()

    def attend(self, gives_up: bool) -> None:
        """For a thread that waits for the owner."""
        if self._counts is None:
            raise Closed
        if gives_up and time.monotonic() > self._stuck_since + _DEVICE_PATIENCE:
            raise DeviceStuck
        if self._thread.is_alive:
            self._thread.wake()
        elif self._standing_in.acquire(blocking=False):
            try:
                self._work()
            finally:
                self._standing_in.release()

    def close(self) -> None:
        """End the thread, and free the copies of tables without waiting for a collection."""
        self._counts, self._queue = None, deque()
        self._thread.stop()
        self._thread.join(_LAST_TASK)

    # The owner's part.

    @property
    def counts(self) -> ModelCounts:
        if (counts := self._counts) is None:
            raise Closed
        return counts

    def when_ready(self, task: Task) -> None:
        self._ready.append((task, None))
        self.catch_up()

    def as_things_stand(self) -> tuple[Callable[[ModelCounts], ModelCounts | None], Transfer]:
        """What to `ask` for a copy of the counts with the lookups that wait for their outcome.

        If none does, no copy is needed.
        """
        (steps, waiting), after = self.steps.as_things_stand(), Transfer()
        for item, _ in waiting:
            after.events.update(item.transfer.events)

        def counted(counts: ModelCounts) -> ModelCounts | None:
            if not waiting:
                return None
            for item, _ in waiting:
                item.transfer.is_done()  # It is, but it may be lost.
            _do(counts := deepcopy(counts), waiting)
            return counts.at(steps)

        return counted, after

    def _work(self) -> float | None:
        try:
            queue = self._queue
            for _ in range(len(queue)):
                self._take(queue.popleft()[0])
            self.catch_up()
            # From what waits, so that an interrupt between a put and its sum leaves no trace.
            done = (
                self._put - self.steps.waiting_bytes - sum(item.nbytes for item, _ in self._ready)
            )
            self._done = done - sum(nbytes for _, nbytes in list(self._queue))
            if self._ready:
                return min(max((time.monotonic() - self._stuck_since) / 4, _POLL), _LONGEST_POLL)
            # What can wait is done a table at a time, so that a step never waits for all of it.
            return 0.0 if self.counts.catch_up() else None
        except Closed:
            self._ready.clear()
            return None

    def _take(self, event: Event | Callable[[], None]) -> None:
        try:
            event() if callable(event) else self.steps.take(event)
            for item, outcome in self.steps.settled():
                if isinstance(item, Task):
                    self.when_ready(item)
                else:
                    self._ready.append((item, outcome))
        except Exception as error:
            self.counts.lose((), error)

    def catch_up(self) -> None:
        """Count and do all that is ready and has arrived."""
        arrived = []
        while self._ready and self._ready[0][0].transfer.is_done():
            arrived.append(self._ready.popleft())
        since = float("inf") if arrived else self._stuck_since
        self._stuck_since = min(since, time.monotonic()) if self._ready else float("inf")
        self.is_busy = any(isinstance(item, Task) for item, _ in arrived)
        _do(self.counts, arrived)
        self.is_busy = False


def _do(counts: ModelCounts, items: Iterable[tuple[CopiedCall | Task, Any]]) -> None:
    """Consecutive calls are counted together."""
    runs = groupby(items, lambda pair: (isinstance(pair[0], CopiedCall), pair[0].transfer.is_lost))
    for (is_call, is_lost), run in runs:
        some, outcomes = zip(*run, strict=True)
        if is_call and is_lost:
            sources = dict.fromkeys(call.lookups.layout.source for call in some)
            counts.lose([table for source in sources for table in source.tables], DEVICE_FAILED)
        elif is_call:
            counts.count([call.lookups for call in some], outcomes)
        for task in () if is_call else some:
            try:
                task.give_up() if is_lost else task.work(counts)
            except Exception as error:
                counts.lose((), error)
