"""Receives a model's calls, and answers for what they came to, before and after detaching."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from threading import get_ident
from time import monotonic
from typing import Any

import numpy as np
from torch import nn

from recviz._names import resolve
from recviz.capture._history import next_checkpoint
from recviz.capture._labels import read_labels, read_watched
from recviz.capture._neighbours import nearest
from recviz.capture._one_rank import lines_alone, summary_alone, table_alone
from recviz.capture._state import State
from recviz.capture._tracked import Seen, TrackedTable
from recviz.count._summary import RankState, RowLines, Summary, TableSummary, find_row
from recviz.model import Call, Notes, Source, discover, outdated, unwrap
from recviz.model._adapters._torch import PlainSource
from recviz.model._clock import Clock
from recviz.model._hooks import Hook
from recviz.model._wiring import Wiring
from recviz.run._record import Record, with_all_rows

Found = list[tuple[TrackedTable, Seen]]

# Where drift is sampled, rows that have turned heavy get a start at least every this many steps.
_ADOPT_EVERY = 128
# Training has paused after this many of its steps' lengths with none, and these seconds at least.
_PAUSE_STEPS, _PAUSE, _PAUSE_IN_CALL = 3, 0.5, 60.0

_attached: weakref.WeakSet[Recorder] = weakref.WeakSet()
_held_for_fork: list[Any] = []


def _before_fork() -> None:
    """A lock that another thread holds now would never be released in the child."""
    for recorder in list(_attached):
        recorder._lock.acquire()
        _held_for_fork.append(recorder._lock)
        if recorder._state is not None:
            for lock in recorder._state.locks():
                lock.acquire()
                _held_for_fork.append(lock)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


class Recorder:
    """Hooks hold `_lock`. What a live dashboard asks for does not take that."""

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
        # Why the log could not be written, if it could not.
        self.log_failure: str | None = None
        self._found = found = discover(model, skip)
        self._labels = read_labels(labels, found.tables, memory)
        watched = read_watched(watch, found.tables, self._labels, memory)
        self._new_state = partial(State, found, memory, self._labels, watched)
        self._state: State | None = self._new_state()
        self._final: Record | None = None
        self._rank, self._ranks = self._state.rank
        self._lock = threading.RLock()
        self._clock = Clock(manual_steps)
        self._checkpoint_at = self._stop_at = 1
        # When the last three steps began, and on which thread the latest did.
        self._step_times, self._trainer = (monotonic(),) * 3, get_ident()
        # What other threads want read between steps, by who wants it.
        self._wanted: dict[str, Callable[[State], None]] = {}
        # As a hook, the user's `step()` also works inside compiled code.
        self.step = partial(Hook(self._step, partial(self.lost, None)), None, ())
        # What resetting does not mend.
        self._notes = Notes()
        for name, reason in found.unsupported.items():
            self._notes.add(
                f"{name!r} is not tracked. It is a {reason}. List it in `skip` to silence this."
            )
        root = unwrap(model)
        self._root = weakref.ref(root)
        self._wiring = Wiring(found.sources, self)
        # A bare table needs no hooks to tell its steps apart, and its calls are the cheapest.
        if [(type(s), s.module) for s in found.sources] != [(PlainSource, root)]:
            self._wiring.bracket(root, self._enter, self._clock.callers.leave)
        _attached.add(self)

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
            if source in clock.ran and clock.repeats(source):
                self._between_calls(not clock.manual)
            clock.ran.add(source)
            if self._state is not None:
                self._state.record(source, call, clock.step)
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
                elif state.counting.acquire(blocking=False):  # Others' wishes can wait a step.
                    try:
                        self._serve(state)
                    finally:
                        state.counting.release()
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

    # For dashboards and the log, from any thread.

    @property
    def status(self) -> str:
        return "live" if self._final is None else "stopped"

    @property
    def may_read(self) -> bool:
        """Whether this thread may read weights: it is the trainer, or steps have paused."""
        if get_ident() == self._trainer:
            return True
        first, second, third = self._step_times
        usual = min(second - first, third - second)
        least = _PAUSE_IN_CALL if self._clock.callers.has_any() else _PAUSE
        return monotonic() - third > max(_PAUSE_STEPS * usual, least)

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        """With the summaries of `tables`, or of all, whose weights this thread reads now."""
        state = self._state
        if state is None:
            return self._for_users(self.part().summary)
        chosen = state.tables if tables is None else [state.tables[at] for at in tables]
        self._check_model(state)
        with state.counted():
            summary = self._summary(state, self._read_now(state, chosen), self._clock.steps)
        return self._for_users(summary)

    def ask(self, tables: Collection[int]) -> None:
        self._ask("summary", tables, lambda state, found: setattr(state, "fresh", found))

    def totals(self) -> Summary:
        state = self._state
        if state is None:
            return self.summary()
        with state.counted(wait=False):
            fresh, state.fresh = state.fresh, ()
            return self._for_users(self._summary(state, fresh, self._clock.steps))

    def _read_now(self, state: State, tables: Sequence[TrackedTable]) -> tuple[TableSummary, ...]:
        found: Found = []
        state.read(tables, found.extend)
        state.flush(wait=True)
        return tuple(tracked.summary(seen, self._clock.steps) for tracked, seen in found)

    def _ask(
        self,
        who: str,
        tables: Collection[int] | None,
        then: Callable[[State, tuple[TableSummary, ...]], None],
    ) -> None:
        """Have the tables read between steps. `then` gets them, with the counts as they were."""

        def finish(state: State, steps: int, found: Found) -> None:
            then(state, tuple(tracked.summary(seen, steps) for tracked, seen in found))

        def read(state: State) -> None:
            chosen = state.tables if tables is None else [state.tables[at] for at in tables]
            state.read(chosen, partial(finish, state, self._clock.steps))

        self._wanted[who] = read

    def _serve_in_pause(self) -> None:
        if self.may_read and (state := self._state):
            self._serve(state)
            state.flush(wait=True)

    def _summary(self, state: State, tables: tuple[TableSummary, ...], steps: int) -> Summary:
        return Summary(
            steps,
            tuple(tracked.totals() for tracked in state.tables),
            tables,
            state.features(),
            (RankState(self._rank, steps, "running"),),
            (*state.notes, *self._notes, *state.sampling_notes()),
        )

    def _for_users(self, part: Summary) -> Summary:
        summary, failure = summary_alone(part, self._ranks), self.log_failure
        return replace(summary, notes=(failure, *summary.notes)) if failure else summary

    def rows(self, index: int) -> tuple[TableSummary, RowLines]:
        """One table with all its rows. While training runs, only its summary's have a drift."""
        answers: SimpleQueue[tuple[TableSummary, RowLines]] = SimpleQueue()

        def answer(state: State, found: tuple[TableSummary, ...]) -> None:
            answers.put((found[0], state.tables[index].counts.all_lines()))

        while (state := self._state) and not self.may_read:
            self._ask(f"rows {id(answers)}", [index], answer)
            with suppress(Empty):
                rows = _with_known_drift(*answers.get(timeout=_PAUSE))
                return table_alone(*with_all_rows(*rows), self._ranks)
        if state is None:
            return self.record().rows(index)
        with self._lock, state.counted():
            (summary,) = self._read_now(state, state.tables[index : index + 1])
            rows = state.tables[index].read_all(summary)
        return table_alone(*with_all_rows(*rows), self._ranks)

    def part(self) -> Record:
        """This rank's part of the run, up to date, with the drift of every row."""
        with self._lock:
            state = self._state
            if state is None:
                assert self._final is not None
                return self._final
            self._check_model(state)
            with state.counted():
                pairs = zip(state.tables, self._read_now(state, state.tables), strict=True)
                tables = [tracked.read_all(summary) for tracked, summary in pairs]
                return Record.of(self._summary(state, (), self._clock.steps), tables)

    def record(self) -> Record:
        part = self.part()
        return Record(self._for_users(part.summary), lines_alone(part, self._ranks))

    def ask_for_part(self, deliver: Callable[[Callable[[], Record]], None]) -> None:
        """Have this rank's part copied after the next step, by the worker, or now in a pause.

        Only the summaries' rows have a drift. `deliver` gets a function that finishes the work.
        """

        def copy(state: State, found: tuple[TableSummary, ...]) -> None:
            with state.busy_with_every_row():
                lines = [tracked.counts.all_lines() for tracked in state.tables]
            deliver(partial(_running_part, self._summary(state, found, found[0].steps), lines))

        self._ask("log", None, copy)
        self._serve_in_pause()

    def neighbours(self, name: str, row: int | str, k: int) -> dict[str, Any]:
        with self._lock:
            state = self._live()
            tables = {tracked.table.name: tracked for tracked in state.tables}
            tracked = tables[resolve(name, {n: t.table.aliases for n, t in tables.items()})]
            table, labels = tracked.table, self._labels.get(tracked.table.name)
            number = find_row(row, table.name, table.rows, labels)
            with state.counted():
                touched = tracked.counts.all_lines().row - table.first_row
                rows, cosines = nearest(table, touched, number, k)
        names = [None] * len(rows) if labels is None else labels.of(rows)
        return {"row": rows, "label": names, "similarity": cosines}

    # The tracker's life.

    def _live(self) -> State:
        if self._state is None:
            raise RuntimeError("This tracker is detached. Call recviz.track(model) to start again.")
        return self._state

    def reset(self) -> None:
        with self._lock:
            self._live().close()
            self._state = self._new_state()
            self._clock.restart()
            self._checkpoint_at = self._stop_at = 1
            self.version += 1

    def detach(self) -> None:
        """Swap all that knows the model for the last record."""
        with self._lock:
            if (state := self._state) is None:
                return
            self._wiring.remove()
            record = self.part()
            finished = (replace(record.summary.ranks[0], status="finished"),)
            self._final = replace(record, summary=replace(record.summary, ranks=finished))
            self._state = None
            state.close()
            self._wanted.clear()
            self._clock = Clock()
            del self._found, self._new_state
            self.version += 1
            _attached.discard(self)


def _each(method: Callable[[TrackedTable, Seen, int], None], steps: int, found: Found) -> None:
    for tracked, seen in found:
        try:
            method(tracked, seen, steps)
        except Exception as error:
            tracked.starts.give_up(error)


def _with_known_drift(table: TableSummary, lines: RowLines) -> tuple[TableSummary, RowLines]:
    """All of a table's rows, with the drift of those that its summary has."""
    at, columns = np.searchsorted(lines.row, table.lines.row), {}
    for name in ("drift", "drift_from", "measured", "typical"):
        columns[name] = getattr(lines, name).copy()
        columns[name][at] = getattr(table.lines, name)
    return table, replace(lines, **columns)


def _running_part(summary: Summary, lines: list[RowLines]) -> Record:
    pairs = list(zip(summary.tables, lines, strict=True))
    if any(table.drift and len(table.lines) < len(own) for table, own in pairs):
        note = (
            "Until the job ends, its log has the drift of only the heavy and watched rows and of "
            "a uniform sample of the others."
        )
        summary = replace(summary, notes=(*summary.notes, note))
    return Record.of(summary, (_with_known_drift(*pair) for pair in pairs))
