"""Answers for what a model's calls came to: for a Run, a dashboard or a log, from any thread."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from threading import get_ident
from typing import Any

import numpy as np

from recviz._names import listing, resolve
from recviz.capture._neighbours import nearest
from recviz.capture._one_rank import lines_alone, summary_alone, table_alone
from recviz.capture._recorder import Recorder
from recviz.capture._state import Readings, State
from recviz.capture._tracked import TrackedTable
from recviz.count._notes import sampling_notes
from recviz.count._summary import RankState, RowLines, Summary, TableSummary, find_row
from recviz.run._record import Record, with_all_rows

# Seconds between looks at whether training has paused, for a question that waits for a step.
_LOOK_AGAIN = 0.5


class Recording(Recorder):
    """What a live dashboard asks for takes no lock that a hook needs in every call."""

    # Why the log could not be written, if it could not.
    log_failure: str | None = None
    _final: Record | None = None

    @property
    def status(self) -> str:
        return "live" if self._final is None else "stopped"

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        """With the summaries of `tables`, or of all, whose weights this thread reads now."""
        state = self._state
        if state is None:
            return self._for_users(self.part().summary)
        chosen = state.tables if tables is None else [state.tables[at] for at in tables]
        self._take_stock(state) if chosen else self._check_model(state)
        with state.counted():
            summary = self._summary(state, self._read_now(state, chosen), self._clock.steps)
        return self._for_users(summary)

    def _take_stock(self, state: State) -> None:
        with self._lock:
            self._clock.take_stock()
            if get_ident() == self._trainer:  # Another thread might be in the middle of a load.
                self._loaded()
            self._check_model(state)
            self._reads.collect(wait=True)
            for remapping in filter(None, (tracked.table.remapping for tracked in state.tables)):
                remapping.collect(wait=True)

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
        found: Readings = []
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

        def finish(state: State, steps: int, found: Readings) -> None:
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
                rows = _with_known_drift(*answers.get(timeout=_LOOK_AGAIN))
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
            self._take_stock(state)
            with state.counted():
                pairs = zip(state.tables, self._read_now(state, state.tables), strict=True)
                tables = [tracked.read_all(summary) for tracked, summary in pairs]
                part = Record.of(self._summary(state, (), self._clock.steps), tables)
                lines = map(TrackedTable.for_other_ranks, state.tables, part.lines)
                return replace(part, lines=tuple(lines))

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
            table = tracked.table
            with state.counted():
                lines = tracked.named(tracked.counts.all_lines())
                labels = tracked.labels_for(lines.row, lines.raw_id)
                number = find_row(row, table.name, table.rows, labels)
                rows, cosines = nearest(table, lines.row - table.first_row, number, k)
        names = [None] * len(rows) if labels is None else labels.of(rows)
        return {"row": rows, "label": names, "similarity": cosines}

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
    for name in ("drift", "drift_from", "measured", "typical", "raw_id"):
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
