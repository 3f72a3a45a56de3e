"""Answers for what a model's calls came to: for a Run, a dashboard or a log, from any thread."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from threading import Event, get_ident
from typing import Any, TypeVar

import numpy as np

from recviz._names import listing, resolve
from recviz.capture._metrics import metrics
from recviz.capture._neighbours import cosines, nearest
from recviz.capture._one_rank import lines_alone, summary_alone, table_alone
from recviz.capture._recorder import Recorder
from recviz.capture._state import Readings, State
from recviz.capture._tracked import TrackedTable
from recviz.count._notes import sampling_notes
from recviz.count._summary import RankState, RowLines, Summary, TableSummary, find_row
from recviz.run._record import Record

_Item = TypeVar("_Item")


class Recording(Recorder):
    """What a live dashboard asks for takes no lock that a hook needs in every call."""

    # Why the log could not be written, if it could not.
    log_failure: str | None = None
    # What the user calls the model, if the magic knows.
    expression = ""
    _final: Record | None = None

    @property
    def status(self) -> str:
        return "live" if self._final is None else "stopped"

    @property
    def rows_at_hand(self) -> bool:
        return self._final is not None

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        """With the summaries of `tables`, or of all, whose weights this thread reads now."""
        with ExitStack() as held:
            with self._lock:
                finish = self._read_now(tables, held)
            return self._for_users(finish())

    def summary_at_rest(self, version: int) -> Summary | None:
        """That of all tables, unless training has gone on since `version`."""
        with ExitStack() as held:
            with self._lock:
                if self._state is not None and (self.version != version or not self.may_read):
                    return None
                finish = self._read_now(None, held)
            return self._for_users(finish())

    def _read_now(self, tables: Collection[int] | None, held: ExitStack) -> Callable[[], Summary]:
        """Under `_lock`, so that steps, counts and weights are those of one moment.

        Training may go on while the result is called. The counts stand still until `held` closes.
        """
        state = self._state
        if state is None:
            return lambda: self.part().summary
        chosen = state.tables if tables is None else [state.tables[at] for at in tables]
        self._take_stock(state) if chosen else self._check_model(state)
        held.enter_context(state.counted())
        found: Readings = []
        state.read(chosen, found.extend)
        state.flush(wait=True)
        steps = self._clock.steps
        summaries = (tracked.summary(seen, steps) for tracked, seen in found)
        return lambda: self._summary(state, tuple(summaries), steps)

    def metrics(self) -> dict[str, float]:
        """It reads no weights, and waits for no device."""
        state = self._state
        if state is None:
            tables = self.part().summary.tables
            return metrics([(t, t.drift[-1] if t.drift else None, t.health.points) for t in tables])
        with state.counted(wait=False):
            return metrics([tracked.latest() for tracked in state.tables])

    def _take_stock(self, state: State) -> None:
        self._clock.take_stock()
        if get_ident() == self._trainer:  # Another thread might be in the middle of a load.
            self._loaded()
        self._check_model(state)
        self._reads.collect(wait=True)
        for remapping in filter(None, (tracked.table.remapping for tracked in state.tables)):
            remapping.collect(wait=True)

    def ask(self, who: int, tables: Collection[int], arrived: Callable[[], None]) -> None:
        def keep(state: State, found: tuple[TableSummary, ...]) -> None:
            state.fresh[who] = found
            arrived()

        self._ask(who, tables, keep)

    def totals(self, who: int) -> Summary:
        state = self._state
        if state is None:
            return self.summary()
        with state.counted(wait=False):
            fresh = state.fresh.pop(who, ())
            return self._for_users(self._summary(state, fresh, self._clock.steps))

    def _ask(
        self,
        who: object,
        tables: Collection[int] | None,
        then: Callable[[State, tuple[TableSummary, ...]], None],
    ) -> None:
        """Have the tables read between steps. `then` gets them, with the counts as they were."""

        def finish(state: State, steps: int, found: Readings) -> None:
            then(
                state,
                tuple(tracked.summary(seen, steps, in_passing=True) for tracked, seen in found),
            )

        def read(state: State) -> None:
            chosen = state.tables if tables is None else [state.tables[at] for at in tables]
            state.read(chosen, partial(finish, state, self._clock.steps))

        self._wanted[who] = read

    def _serve_in_pause(self) -> None:
        with self._lock:
            if not (self.may_read and (state := self._state)):
                return
            self._serve(state)
        state.flush(wait=True)

    def _summary(self, state: State, tables: tuple[TableSummary, ...], steps: int) -> Summary:
        totals = [(tracked.totals(), tracked.drift_halvings) for tracked in state.tables]
        return Summary(
            steps,
            tuple(table for table, _ in totals),
            tables,
            state.features(),
            (RankState(self._rank, steps, "running"),),
            (
                *state.notes,
                *self._notes,
                *filter(None, (t.starts.trouble for t in state.tables)),
                *_model_notes(state, self._labels),
                *sampling_notes(totals),
            ),
            self._muted,
            self._time,
        )

    def _for_users(self, part: Summary) -> Summary:
        summary, failure = summary_alone(part, self._ranks), self.log_failure
        return replace(summary, notes=(failure, *summary.notes)) if failure else summary

    def rows(self, index: int) -> tuple[TableSummary, RowLines]:
        """One table with all its rows. Until it is detached, their drift needs `with_drift`."""
        state = self._state
        if state is None:
            return self.record().rows(index)
        tracked = state.tables[index]
        with state.counted(wait=self.may_read), state.busy_with_every_row([tracked]):
            table, lines = tracked.summary_of_counts(self._clock.steps), tracked.counts.all_lines()
        if remapping := tracked.table.remapping:
            remapping.collect(wait=False)
            (lines,) = self._in_turns(state, map(tracked.named, [lines]))
        table = replace(table, labels=tracked.labels_for(lines.row, lines.raw_id))
        return table_alone(table, lines, self._ranks)

    def with_drift(self, index: int, lines: RowLines, dropped: Event | None = None) -> RowLines:
        state = self._state
        if state is None or not len(lines):
            return lines
        tracked = state.tables[index]
        if sum(stop - start for start, stop in tracked.table.columns) < tracked.table.dim:
            return lines
        return tracked.measured(lines, self._in_turns(state, tracked.values(lines), dropped))[0]

    def _in_turns(
        self, state: State, work: Iterator[_Item], dropped: Event | None = None
    ) -> Iterator[_Item]:
        """The items of `work`, which reads weights: between steps, or by this thread in a pause."""

        def meanwhile() -> None:
            if dropped is not None and dropped.is_set():
                raise RuntimeError("A later question has taken this one's place.")
            if self._state is not state:
                raise RuntimeError("The tracker was reset or detached while its rows were read.")
            if self.may_read:
                with self._lock:
                    if self.may_read:  # A step may have begun during the wait for the lock.
                        self._run_errands()

        return self._errands.in_turns(work, meanwhile)

    def between_steps(self, errand: Callable[[], None]) -> None:
        self._errands.waiting.append(errand)

    @property
    def model(self) -> Any:
        return self._root()

    def part(self) -> Record:
        """This rank's part of the run, up to date, with the drift of every row."""
        with self._lock, ExitStack() as held:
            state = self._state
            if state is None:
                assert self._final is not None
                return self._final
            pairs = zip(state.tables, self._read_now(None, held)().tables, strict=True)
            tables = [tracked.read_all(summary) for tracked, summary in pairs]
            part = Record.of(self._summary(state, (), self._clock.steps), tables)
            lines = map(TrackedTable.for_other_ranks, state.tables, part.lines)
            return replace(part, lines=tuple(lines))

    def record(self) -> Record:
        part = self.part()
        return Record(self._for_users(part.summary), lines_alone(part, self._ranks))

    def read_for_log(
        self,
        deliver: Callable[[Summary, Callable[[], Record] | None], None],
        with_rows: bool,
        paused: bool,
    ) -> None:
        """Read every table now: on the training thread, or if steps have `paused`, on another.

        The worker then calls `deliver` with the summary and, `with_rows`, a function that finishes
        this rank's part. Only the summaries' rows have a drift there.
        """

        def copy(state: State, found: tuple[TableSummary, ...]) -> None:
            summary = self._summary(state, found, found[0].steps)
            if not with_rows:
                return deliver(summary, None)
            with state.busy_with_every_row(state.tables):
                lines = [tracked.counts.all_lines() for tracked in state.tables]
            deliver(summary, partial(_running_part, summary, lines))

        self._ask("log", None, copy)
        if paused:
            self._serve_in_pause()
        elif (state := self._state) and (read := self._wanted.pop("log", None)):
            try:
                read(state)
                state.worker.wake()
            except Exception as error:
                state.lose((), error)

    @property
    def progress(self) -> tuple[int, float]:
        """How many steps have begun, and when the last did."""
        return (self._final.summary.steps if self._final else self._clock.steps), self._time

    def neighbours(
        self, name: str, row: int | str, k: int, dropped: Event | None = None
    ) -> dict[str, Any]:
        state = self._live()
        names = {tracked.table.name: tracked.table.aliases for tracked in state.tables}
        index = list(names).index(resolve(name, names))
        (table, lines), own = self.rows(index), state.tables[index].table
        work = cosines(own, lines.row, find_row(row, table.name, table.rows, table.labels))
        rows, best = nearest(self._in_turns(state, work, dropped), k)
        return {"row": rows, "label": table.labels_of(rows), "similarity": best}

    def detach(self) -> None:
        """Swap all that knows the model for the last record."""
        with self._lock:
            if self._state is not None:
                self._wiring.remove()
                record = self.part()
                finished = (replace(record.summary.ranks[0], status="finished"),)
                self._final = replace(record, summary=replace(record.summary, ranks=finished))
                self._let_go()


def _model_notes(state: State, labels: Collection[str]) -> Iterator[str]:
    tables = [tracked.table for tracked in state.tables]
    if direct := [table.name for table in tables if table.read_directly]:
        yield (
            f"The model reads {listing(direct)} without a lookup too, as a tied output layer or a "
            "graph model does. Only lookups are counted, so rows with none may be used and trained."
        )
    if state.loaded_late:
        yield (
            f"A state dict was loaded into {listing(state.loaded_late)} after training had begun, "
            f"last before step {max(state.loaded_late.values()):,}. Drift includes that change; "
            "`tracker.reset()` starts it anew."
        )
    remapped = {t.name: t.remapping for t in tables if t.remapping and t.is_remapped}
    if shared := [name for name, own in remapped.items() if own.is_shared]:
        yield f"Ids share rows of {listing(shared)}. A row's `raw_id` and label are the latest's."
    if unknown := [
        name for name, own in remapped.items() if name in labels and not own.is_readable
    ]:
        yield f"{listing(unknown)} has no labels, as its module does not say which id has a slot."


def _with_known_drift(table: TableSummary, lines: RowLines) -> tuple[TableSummary, RowLines]:
    """All of a table's rows, with the drift of those that its summary has."""
    at, columns = np.searchsorted(lines.row, table.lines.row), {}
    for name in ("drift", "drift_from", "measured", "typical", "raw_id", "norm"):
        columns[name] = getattr(lines, name).astype(getattr(table.lines, name).dtype)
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
