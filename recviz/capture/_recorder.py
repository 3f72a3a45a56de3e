"""Receives a model's calls, and decides when its weights are read."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from threading import get_ident
from time import monotonic
from typing import Any

from torch import nn

from recviz.capture._history import next_checkpoint
from recviz.capture._labels import read_labels, read_watched
from recviz.capture._state import Readings, State
from recviz.capture._tracked import Seen, TrackedTable
from recviz.model import Call, Notes, Source, Unseen, _fork, discover, outdated, unwrap
from recviz.model._adapters._torch import PlainSource
from recviz.model._clock import Clock
from recviz.model._hooks import Hook
from recviz.model._wiring import Wiring

# Where drift is sampled, rows that have turned heavy get a start at least every this many steps.
_ADOPT_EVERY = 128
# Training has paused after this many of its steps' lengths with none, and these seconds at least.
_PAUSE_STEPS, _PAUSE, _PAUSE_IN_CALL = 3, 0.5, 60.0


class Recorder:
    """Hooks hold `_lock`."""

    def __init__(
        self,
        model: nn.Module,
        labels: Mapping[str, Any] | None,
        skip: Iterable[str],
        memory: int,
        watch: Mapping[str, Any] | None,
        manual_steps: bool,
    ) -> None:
        # Changes with every recorded call, and on resetting and detaching.
        self.version = 0
        self._found = found = discover(model, skip)
        self._labels = read_labels(labels, found.tables, memory)
        watched = read_watched(watch, found.tables, self._labels, memory)
        self._new_state = partial(State, found, memory, self._labels, watched)
        self._state: State | None = self._new_state()
        self._rank, self._ranks = self._state.rank
        self._lock = threading.RLock()
        self._clock = Clock(manual_steps)
        self._checkpoint_at = self._stop_at = 1
        # When the last three steps began, and on which thread the latest did. Until steps have been
        # timed, they are taken to last a second: the first are often the slowest.
        now = monotonic()
        self._step_times, self._trainer = (now - 3, now - 2, now - 1), get_ident()
        # What other threads want read between steps, by who wants it.
        self._wanted: dict[str, Callable[[State], None]] = {}
        # If the worker is busy, that can wait for one step.
        self._put_off = False
        # As a hook, the user's `step()` also works inside compiled code.
        self.step = partial(Hook(self._step, partial(self.lost, None)), None, ())
        # What resetting does not mend.
        self._notes = Notes()
        for name, reason in found.unsupported.items():
            self._notes.add(
                f"{name!r} is not tracked. It is a {reason}. List it in `skip` to silence this."
            )
        self._children = _fork.Children(found.sources)
        root = unwrap(model)
        self._root = weakref.ref(root)
        self._wiring = Wiring(found.sources, self)
        # A bare table needs no hooks to tell its steps apart, and its calls are the cheapest.
        if [(type(s), s.module) for s in found.sources] != [(PlainSource, root)]:
            self._wiring.bracket(root, self._enter, self._clock.callers.leave)
        _fork.guarded.add(self)

    # Hooks.

    def _enter(self) -> None:
        clock = self._clock
        with self._lock:
            self._between_calls(clock.repeats(None) and not clock.manual)
            clock.ran.add(None)
            clock.callers.enter()
            self._wiring.stay_last()
            self.version += 1

    def lookup(self, source: Source, call: Call) -> None:
        clock = self._clock
        with self._lock:
            if self._children.is_child:
                self._children.note(source)
            if source.runs_ahead and not clock.manual:
                step = clock.step_ahead(source)
            else:
                if source in clock.ran and clock.repeats(source):
                    self._between_calls(not clock.manual)
                clock.ran.add(source)
                step = clock.step
            if self._state is not None:
                self._state.record(source, call, step)
            self.version += 1

    def lost(self, source: Source | None, error: Exception) -> None:
        if (state := self._state) is not None:
            state.lose(source.tables if source else (), error)
        else:
            self._notes.fault(error, "")
        self.version += 1

    def _step(self) -> None:
        with self._lock:
            self._clock.manual = True
            self._between_calls(True)
            self.version += 1

    def _between_calls(self, ends_step: bool) -> None:
        """The only moments at which weights are read while training runs."""
        _, second, third = self._step_times
        self._step_times, self._trainer = (second, third, monotonic()), get_ident()
        if ends_step:
            self._clock.advance()
        if (self._wanted or self._clock.step >= self._stop_at) and (state := self._state):
            try:
                if self._clock.step >= self._stop_at:
                    self._checkpoint(state, self._clock.step)
                if self._wanted and state.counting.acquire(blocking=self._put_off):
                    try:
                        self._serve(state)
                    finally:
                        state.counting.release()
                self._put_off = bool(self._wanted)
                state.worker.wake()
            except Exception as error:
                state.lose((), error)

    def _checkpoint(self, state: State, steps: int) -> None:
        due = steps >= self._checkpoint_at
        if due:
            self._checkpoint_at = next_checkpoint(steps, len(state.tables), self._ranks)
        self._stop_at = min(self._checkpoint_at, (steps // _ADOPT_EVERY + 1) * _ADOPT_EVERY)
        if due:
            self._check_model(state)
            state.read(state.tables, partial(_each, TrackedTable.checkpoint, steps))
        elif sampled := [tracked for tracked in state.tables if tracked.starts.halvings]:
            state.read(sampled, partial(_each, TrackedTable.adopt, steps))

    def _check_model(self, state: State) -> None:
        self._wiring.stay_last()
        if called := self._children.take():
            tables = list(dict.fromkeys(table for source in called for table in source.tables))
            state.lose(
                tables, Unseen("some were made in a forked process, such as a data loader's")
            )
        for change, tables in outdated(self._root(), self._found).items():
            self._notes.add(
                f"{change} after recviz attached, so its counts are incomplete. "
                "Attach after sharding, quantizing or resizing the model."
            )
            for tracked in state.tables:
                tracked.complete &= tracked.table not in tables

    def _serve(self, state: State) -> None:
        for who in list(self._wanted):
            if read := self._wanted.pop(who, None):
                read(state)

    @property
    def may_read(self) -> bool:
        """Whether this thread may read weights: it is the trainer, or steps have paused."""
        if get_ident() == self._trainer:
            return True
        first, second, third = self._step_times
        usual = min(second - first, third - second)
        least = _PAUSE_IN_CALL if self._clock.callers.has_any() else _PAUSE
        return monotonic() - third > max(_PAUSE_STEPS * usual, least)

    # The tracker's life.

    def _live(self) -> State:
        if self._state is None:
            raise RuntimeError("This tracker is detached. Call recviz.track(model) to start again.")
        return self._state

    def reset(self) -> None:
        with self._lock:
            self._live().close()
            self._children.take()
            self._state = self._new_state()
            self._clock.restart()
            self._checkpoint_at = self._stop_at = 1
            self.version += 1

    def _let_go(self) -> None:
        state, self._state = self._live(), None
        state.close()
        self._wanted.clear()
        self._clock = Clock()
        del self._found, self._new_state, self._children
        self.version += 1
        _fork.guarded.discard(self)

    def locks(self) -> Iterator[Any]:
        yield self._lock
        yield from self._state.locks() if self._state else ()


def _each(method: Callable[[TrackedTable, Seen, int], None], steps: int, found: Readings) -> None:
    for tracked, seen in found:
        try:
            method(tracked, seen, steps)
        except Exception as error:
            tracked.starts.give_up(error)
