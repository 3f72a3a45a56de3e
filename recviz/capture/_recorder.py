"""Receives a model's calls and keeps a tracker's state, from attaching to detaching."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import nn

from recviz._names import resolve
from recviz.capture._adapters import discover, outdated, unwrap
from recviz.capture._adapters._base import Call, Source
from recviz.capture._adapters._torch import PlainSource
from recviz.capture._clock import Clock
from recviz.capture._guard import Notes, bookkeeping, world
from recviz.capture._hooks import Hook
from recviz.capture._labels import read_labels, read_watched
from recviz.capture._neighbours import nearest
from recviz.capture._state import State
from recviz.capture._summary import summarise
from recviz.capture._wiring import Wiring
from recviz.run._record import RankRecord, RunRecord, find_row


class Recorder:
    def __init__(
        self,
        model: nn.Module,
        labels: Mapping[str, Any] | None,
        skip: Iterable[str],
        memory: int,
        watch: Mapping[str, Any] | None,
        manual_steps: bool,
        tick: Callable[[], None],
    ) -> None:
        """`tick` is called between steps, with no lock held."""
        self.version = 0
        self._found = found = discover(model, skip)
        self._labels = read_labels(labels, found.tables)
        self._memory = memory
        self._watched = read_watched(watch, found.tables, self._labels)
        self.rank, self.ranks = world()
        self._tick = tick
        self._lock = threading.RLock()
        self._clock = Clock(one_of_several=self.ranks > 1)
        self._clock.manual = manual_steps
        # As a hook, the user's `step()` also works inside compiled code.
        self.step = partial(Hook(self._step, partial(self.lost, None)), None, ())
        self._state = State(found, memory, self._watched)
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

    def _enter(self) -> None:
        self._tick()
        with self._lock:
            if self._clock.repeats(None) and not self._clock.manual:
                self._advance()
            self._clock.ran(None)
            self._clock.callers.enter()
            self._wiring.stay_last()
            self.version += 1

    def lookup(self, source: Source, call: Call) -> None:
        clock = self._clock
        if clock.repeats(source):
            self._tick()
        with self._lock:
            if clock.repeats(source) and not clock.manual:
                self._advance()
            clock.ran(source)
            self._state.record(source, call, clock.step)
            self.version += 1

    def lost(self, source: Source | None, error: Exception) -> None:
        with self._lock:
            self._state.lose(source.tables if source else (), error)
            self.version += 1

    def _step(self) -> None:
        with self._lock:
            self._clock.manual = True
            self._advance()
            self.version += 1
        self._tick()

    def _advance(self) -> None:
        clock, state = self._clock, self._state
        clock.advance()
        if clock.take_mark(state.log.ids_seen, state.on_cpu):
            try:
                self._check_model()
                state.mark(clock.step - 1)
            except Exception as error:
                state.lose((), error)

    def _check_model(self) -> None:
        self._wiring.stay_last()
        for change, tables in outdated(self._root(), self._found).items():
            self._notes.add(
                f"{change} after recviz attached, so its counts are incomplete. "
                "Attach after sharding, quantizing or resizing the model."
            )
            for table in tables:
                self._state.counts[table].whole = False

    def reset(self) -> None:
        with self._lock:
            self._state = State(self._found, self._memory, self._watched)
            self._clock.restart()
            self.version += 1

    def record(self, live: bool, status: str = "running") -> RunRecord:
        """This rank's part of the run."""
        with self._lock, bookkeeping():
            self._check_model()
            self._state.fold()
            rank = RankRecord(self.rank, self._clock.steps, status)
            return summarise(self._state, rank, self._labels, self._notes, live)

    def neighbours(self, name: str, row: int | str, k: int) -> dict[str, Any]:
        tables = {table.name: table for table in self._found.tables}
        table = tables[resolve(name, {table.name: table.aliases for table in tables.values()})]
        labels = self._labels.get(table.name)
        number = find_row(row, table.name, table.rows, labels)
        with self._lock, bookkeeping():
            self._state.fold()
            rows, cosines = nearest(table, self._state.counts[table].store["row"], number, k)
        names = [None] * len(rows) if labels is None else labels.of(rows)
        return {"row": rows, "label": names, "similarity": cosines}

    def unhook(self) -> None:
        self._wiring.remove()
