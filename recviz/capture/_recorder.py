"""Receives a model's calls, and decides when its weights are read."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from threading import get_ident
from time import monotonic, time
from typing import Any

from torch import nn

from recviz.capture._errands import Errands
from recviz.capture._history import next_checkpoint
from recviz.capture._labels import read_labels, read_watched
from recviz.capture._options import Options, apply_padding, check_optimizer, read_fields
from recviz.capture._state import Readings, State
from recviz.capture._tracked import Seen, TrackedTable
from recviz.count._batches import Pass
from recviz.model import Call, Notes, Source, Table, Unseen, _fork, discover, outdated, unwrap
from recviz.model._adapters._functions import FunctionSource
from recviz.model._adapters._torch import PlainSource
from recviz.model._direct import DirectReads
from recviz.model._hooks import Hook
from recviz.model._operations import Operations
from recviz.model._optimizers import Optimizers, after_step
from recviz.model._passes import Passes
from recviz.model._wiring import Wiring

# Where drift is sampled, rows that have turned heavy get a start at least every this many steps.
_ADOPT_EVERY = 128
# Training has paused after this many of its steps' lengths with none, and these seconds at least.
_PAUSE_STEPS, _PAUSE, _PAUSE_IN_CALL = 3, 0.5, 60.0


class Recorder:
    """Hooks hold `_lock`."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        # Changes with every recorded call, and on resetting and detaching.
        self.version = 0
        self._found = found = discover(model, options.skip, options.functional)
        self._muted, tables, memory = options.mute, found.tables, options.memory
        check_optimizer(options.optimizer)
        apply_padding(options.padding, tables)
        labels, fields = (
            read_labels(options.labels, tables, memory),
            read_fields(options.fields, tables),
        )
        watched = read_watched(options.watch, tables, labels, memory)
        self._labels = labels
        self._clock = Passes(options.manual_steps or options.optimizer is not None)
        self._clock.may_learn = any(each.requires_grad for each in model.parameters())
        self._new_state = partial(State, found, memory, labels, watched, fields, self._clock)
        self._state: State | None = self._new_state()
        self._rank, self._ranks = self._state.rank
        self._lock = threading.RLock()
        self._checkpoint_at = self._stop_at = 1
        # When the last three steps began, and on which thread the latest did. Until steps have been
        # timed, they are taken to last a second: the first are often the slowest.
        now = monotonic()
        self._step_times, self._trainer = (now - 3, now - 2, now - 1), get_ident()
        # When the latest did, by the calendar.
        self._time = time()
        # What other threads want read between steps together with the counts, by who wants it.
        self._wanted: dict[object, Callable[[State], None]] = {}
        self._errands = Errands()
        # The log's: called with how many steps have ended, when weights may be read.
        self.between_any_steps: Callable[[int], None] | None = None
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
        # The tables that a state dict is being loaded into.
        self._loading: dict[Table, None] = {}
        self._root = weakref.ref(root := unwrap(model))
        self._attach(root, options)
        _fork.guarded.add(self)

    def _attach(self, root: nn.Module, options: Options) -> None:
        found, clock = self._found, self._clock
        wiring = self._wiring = Wiring(found.sources, self)
        hooked = [source for source in found.sources if not isinstance(source, FunctionSource)]
        # A bare table needs no hooks to tell its steps apart, and its calls are the cheapest.
        self._is_bare = [(type(s), s.module) for s in hooked] == [(PlainSource, root)]
        if not self._is_bare:
            wiring.bracket(root, self._enter, clock.callers.leave)
        for source in hooked:
            if source.counts_rows and any(table.trains for table in source.tables):
                wiring.after_lookup(source, clock.unfollowed, clock.follow)
        for module, tables in found.holders().items():
            wiring.on_load(
                module, partial(self._loading.update, dict.fromkeys(tables)), self._loaded
            )
        self._reads = DirectReads(found, wiring.fail)
        self._operations = Operations(
            found,
            self._reads,
            wiring,
            self._notes.add,
            clock.follow if options.functional else None,
        )
        self._optimizers = Optimizers(root, found.tables, clock, self._idle_step, wiring.fail)
        wiring.undo += [self._reads.remove, self._optimizers.close]
        if options.optimizer is not None:
            wiring.undo.append(
                after_step(options.optimizer, Hook(self._optimizer_step, wiring.fail))
            )

    # Hooks.

    def _enter(self) -> None:
        clock = self._clock
        with self._lock:
            clock.begin(whole=True)
            self._between_calls()
            clock.ran.add(None)
            clock.callers.enter()
            self._wiring.stay_last()
            self.version += 1

    def lookup(self, source: Source, call: Call) -> None:
        clock = self._clock
        with self._lock:
            if self._state is None:
                return
            if self._children.is_child:
                self._children.note(source)
            if source.runs_ahead and not clock.manual:
                now = Pass(clock.step_ahead(source))
            else:
                if clock.is_over_for(source):
                    clock.begin(whole=self._is_bare)
                    self._between_calls()
                    if not self._is_bare:
                        self._operations.part_called(call.training)
                now = clock.add(source, call.training)
            if source in self._reads.ids:
                self._reads.note(source, call)
            self._state.record(source, call, now)
            self.version += 1

    def _loaded(self) -> None:
        with self._lock:
            if self._loading and self._state is not None:
                tables = list(self._loading)
                self._loading.clear()
                self._state.after_load(tables)
                self.version += 1

    def _reads_directly(self) -> bool:
        return any(table.read_directly for table in self._found.tables)

    def _optimizer_step(self) -> None:
        self._clock.optimizer_stepped()
        if self._clock.ran or self._reads_directly():  # A subclass's step may run the hooks twice.
            self._step()

    def _idle_step(self) -> None:
        """An optimizer has stepped with no lookup, as for a graph model that reads whole tables."""
        clock = self._clock
        with self._lock:
            if self._reads_directly():
                clock.updates += 1
                if not clock.manual:
                    clock.begin(whole=True)
                    clock.end_step()
                    self._between_calls()
                self.version += 1

    def note(self, text: str) -> None:
        self._notes.add(text, quiet=True)

    def lost(self, source: Source | None, error: Exception) -> None:
        if (state := self._state) is not None:
            state.lose(source.tables if source else (), error)
        else:
            self._notes.fault(error, "")
        self.version += 1

    def _step(self) -> None:
        with self._lock:
            self._clock.end_step()
            self._clock.manual = True
            self._between_calls()
            self.version += 1

    def _between_calls(self) -> None:
        """The only moments at which weights are read while training runs."""
        _, second, third = self._step_times
        self._step_times, self._trainer = (second, third, monotonic()), get_ident()
        self._time = time()
        if self._loading:  # TorchRec loads some modules in a way that runs no hook afterwards.
            self._loaded()
        if (self._wanted or self._clock.step >= self._stop_at) and (state := self._state):
            try:
                if self._clock.step >= self._stop_at:
                    self._checkpoint(state, self._clock.step)
                waits = self._put_off and not state.is_busy_with_every_row
                if self._wanted and state.counting.acquire(blocking=waits):
                    try:
                        self._serve(state)
                    finally:
                        state.counting.release()
                self._put_off = bool(self._wanted)
                state.worker.wake()
            except Exception as error:
                state.lose((), error)
        if self.between_any_steps and self._state:
            self.between_any_steps(self._clock.step)
        if self._errands.waiting:
            self._run_errands()

    def _run_errands(self) -> None:
        if state := self._state:
            try:
                with state.reading():
                    self._errands.run()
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
        self._reads.collect(wait=False)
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
            self._optimizers.last.clear()
            self._checkpoint_at = self._stop_at = 1
            self.version += 1

    def _let_go(self) -> None:
        state, self._state = self._live(), None
        state.close()
        self._wanted.clear()
        self._errands.waiting.clear()
        self._clock = Passes()
        del self._found, self._new_state, self._children
        del self._reads, self._operations, self._optimizers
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
