"""Who may read a model's weights, and when.

While training runs, only the thread that trains does, between two passes. Any other leaves a Job
for it. If the model is at rest, that thread does the job itself, and a pass that begins meanwhile
waits for it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from inspect import isgenerator
from threading import get_ident
from time import monotonic
from typing import Any, TypeVar

from recviz._threads import Future

_Result = TypeVar("_Result")

# Training has paused after this many of its steps' lengths with none, and these seconds at least.
_PAUSE_STEPS, _PAUSE, _PAUSE_IN_CALL = 3, 0.5, 60.0
# Reading all of many tables would hold up a step that was only slow. So many double the least.
_PAUSE_TABLES = 100
# A user who has asked waits no longer than this for a step to end.
_USERS_PAUSE = 2.0
# Seconds that a long job takes from one step, and that a step waits for another thread's job.
_TURN, _LONGEST_WAIT = 0.03, 600.0


class Job(Future[_Result]):
    """`work(is_at_rest)` reads weights, and changes nothing. So it can always be begun again.

    If it is a generator, it may be spread over several steps.
    """

    def __init__(
        self, jobs: Jobs, work: Callable[[bool], Any], for_user: bool, at_step: int
    ) -> None:
        super().__init__()
        self._jobs, self._work, self.for_user = jobs, work, for_user
        # While training runs, it waits until this many steps have ended. That need not be looked
        # into before `countdown` more may have.
        self.at_step, self.countdown = at_step, 0
        self._turns: Any = None
        self.was_at_rest = False

    def advance(self, is_at_rest: bool) -> None:
        deadline, self.was_at_rest = monotonic() + _TURN, is_at_rest
        turns, self._turns = self._turns, None  # An interrupt ends a generator.
        try:
            result = turns or self._work(is_at_rest or self.for_user)
            while isgenerator(result):
                next(result)
                goes_on = self._jobs.is_at_rest() if is_at_rest else monotonic() < deadline
                if self.is_done or not goes_on:
                    self._turns = result
                    return
            self.set(result)
        except StopIteration as end:
            self.set(end.value)
        except Exception as error:
            self.set(error=error)

    def poll(self) -> bool:
        if not self.is_done:
            self._jobs.do_if_at_rest(self)
        return self.is_done


class Jobs:
    def __init__(self, tables: int, is_in_call: Callable[[], bool]) -> None:
        self._tables, self._is_in_call, self.is_closed = tables, is_in_call, False
        # When the last three passes began, and on which thread the latest did. Until steps have
        # been timed, they are taken to last a second: the first are often the slowest.
        now = monotonic()
        self._pass_times, self._trainer = (now - 3, now - 2, now - 1), get_ident()
        self._waiting: dict[Job[Any], None] = {}
        # Those that a thread is at, each with that thread.
        self._running: dict[Job[Any], list[int]] = {}

    @property
    def is_trainer(self) -> bool:
        return get_ident() == self._trainer

    def add(
        self, work: Callable[[bool], Any], for_user: bool = False, at_step: int = 0
    ) -> Job[Any]:
        job: Job[Any] = Job(self, work, for_user, at_step)
        if not (for_user and self.is_trainer):
            self._waiting[job] = None
        return job

    def is_at_rest(self, for_user: bool = False) -> bool:
        """Whether this thread may read weights: it is the trainer, or steps have paused."""
        if self.is_trainer or self.is_closed:
            return True
        first, second, third = self._pass_times
        least = _PAUSE * (1 + self._tables / _PAUSE_TABLES)
        pause = max(_PAUSE_STEPS * min(second - first, third - second), least)
        if for_user:
            is_gone = self._trainer not in sys._current_frames()
            pause = 0 if is_gone else min(pause, _USERS_PAUSE)
        elif self._is_in_call():
            pause = max(pause, _PAUSE_IN_CALL)
        return monotonic() - third > pause

    def do_if_at_rest(self, job: Job[Any]) -> None:
        if self.is_at_rest(job.for_user):
            self.do(job, is_at_rest=True)

    def do(self, job: Job[Any], is_at_rest: bool) -> None:
        claim = [get_ident()]
        try:
            # A pass may have begun since this thread looked. From now on one would wait.
            is_mine = self._running.setdefault(job, claim) is claim
            if is_mine and not job.is_done and (not is_at_rest or self.is_at_rest(job.for_user)):
                job.advance(is_at_rest)
        finally:
            if job.is_done:
                self._waiting.pop(job, None)
            if self._running.get(job) is claim:
                del self._running[job]

    def wait_for_others(self) -> None:
        deadline = monotonic() + _LONGEST_WAIT
        for job, claim in list(self._running.items()):
            while claim != [get_ident()] and self._running.get(job) is claim:
                if job.wait(0.001) or monotonic() > deadline:
                    break

    def between_passes(self, ends_step: bool) -> list[Job[Any]]:
        """For the thread that trains. It waits for other threads' jobs, and gets those now due."""
        self._pass_times, self._trainer = (*self._pass_times[1:], monotonic()), get_ident()
        if self._running:
            self.wait_for_others()
        for job in (waiting := list(self._waiting)):
            job.countdown -= ends_step
        return [job for job in waiting if job.countdown <= 0]
