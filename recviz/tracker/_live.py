"""Answers for what a tracker has counted: for a Run, a dashboard or a log, from any thread."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from recviz._errors import Note, Notes
from recviz._threads import Future
from recviz.count._estimates import unseen_notes, with_estimates
from recviz.count._records import RowStats, find
from recviz.count._samplers import least
from recviz.count._summary import Summary, TableSummary, find_row
from recviz.model import Table, Unreadable
from recviz.model._transfer import Transfer
from recviz.model._weights import blocks, read_together, rows_on_device
from recviz.tracker._capture import Capture
from recviz.tracker._counts import ModelCounts
from recviz.tracker._history import Usage
from recviz.tracker._jobs import Job
from recviz.tracker._metrics import metrics
from recviz.tracker._one_rank import summary_alone, table_alone
from recviz.tracker._owner import Closed, DeviceStuck
from recviz.tracker._table import Distances, RowsRead, TrackedTable

_Result = TypeVar("_Result")
# Weights that a summary reads beside its samples, so that every touched row has its turn.
_SEARCHED = 1 << 20
_DETACHED = "This tracker is detached. Call recviz.track(model) to start again."


class LogEntry(NamedTuple):
    summary: Summary
    # Gives this rank's part with all its rows, if they were asked for.
    with_rows: Callable[[], Summary] | None


def _among(counts: ModelCounts, tables: Collection[int] | None) -> Sequence[TrackedTable]:
    return counts.tables if tables is None else [counts.tables[at] for at in tables]


class _Moment:
    """One job's look at the counts and the weights, which are of one moment."""

    def __init__(self, capture: Capture, is_at_rest: bool) -> None:
        self.capture, self.owner, self._is_at_rest = capture, capture.owner, is_at_rest
        self._copy: ModelCounts | None = None
        if is_at_rest:
            capture.look_at_model(wait=True)
            self._copy = self.owner.ask(*self.owner.ask_soon(self.owner.as_things_stand)).result()

    def ask(
        self,
        question: Callable[[ModelCounts], _Result],
        after: Transfer | None = None,
        nbytes: int = 0,
    ) -> Future[_Result]:
        return self.owner.ask(lambda counts: question(self._copy or counts), after, nbytes)

    def summary(
        self,
        tables: Collection[int] | None,
        then: Callable[[Summary, ModelCounts], _Result],
        search: int = _SEARCHED,
    ) -> Future[_Result]:
        """`then` runs on the owner's thread, with the counts as the summary has them."""
        capture = self.capture

        def choose(counts: ModelCounts) -> Any:
            chosen = _among(counts, tables)
            return capture.choose(chosen, search // max(len(chosen), 1))

        def summarise(counts: ModelCounts) -> _Result:
            in_passing = not self._is_at_rest
            summaries = [
                counts.of(t).summary(r, counts.steps, in_passing) for t, r in found.items()
            ]
            troubles = dict.fromkeys(read.trouble for read in found.values() if read.trouble)
            notes = (*capture.notes, *(Note("no_drift", text) for text in troubles))
            return then(counts.summary(summaries, notes, capture.time), counts)

        found, transfer = capture.read(self.ask(choose).result())
        return self.ask(summarise, transfer)

    def measure(self, table: Table, stats: RowStats) -> Generator[None, None, Future[Any]]:
        """The rows with their drift now, and whether any started out not finite."""
        columns = {name: getattr(stats, name).copy() for name in Distances._fields}
        began_broken = [False]

        def measure(span: slice, values: np.ndarray, counts: ModelCounts) -> None:
            found, is_broken = counts.of(table).distances(stats[span], values)
            began_broken[0] |= is_broken
            for name, column in found._asdict().items():
                columns[name][span] = column

        asked = []
        has_drift = self.ask(lambda counts: counts.of(table).has_drift).result()
        for span in blocks(table, len(stats) * has_drift):
            transfer = self.capture.new_transfer()
            (read,) = read_together([(table, stats.row[span] - table.first_row)], transfer)
            if (values := self.capture.or_trouble(table, read)[0]) is not None:
                asked.append(self.ask(partial(measure, span, values), transfer, values.nbytes))
            yield

        def finish(_: ModelCounts) -> tuple[RowStats, bool]:
            for answer in asked:
                answer.result()
            return replace(stats, **columns), began_broken[0]

        return self.ask(finish, Transfer())

    def named(self, table: Table, stats: RowStats) -> RowStats:
        transfer = self.capture.new_transfer()
        raw_ids = self.capture.raw_ids(table, stats.row - table.first_row, transfer)
        if raw_ids is None:
            return stats
        return self.ask(lambda _: replace(stats, raw_id=raw_ids), transfer).result()

    def whole_table(
        self, tracked: TrackedTable, summary: TableSummary, stats: RowStats
    ) -> Generator[None, None, TableSummary]:
        table = tracked.table
        stats, began_broken = (yield from self.measure(table, self.named(table, stats))).result()
        whole = self.ask(lambda _: tracked.with_all_rows(summary, stats, began_broken)).result()
        if not (whole.has_ids or whole.moved_unseen):
            spaced = self.ask(lambda _: tracked.to_check()).result()
            checked, _ = (yield from self.measure(table, spaced)).result()
            whole = replace(whole, moved_unseen=bool((checked.drift > 0).any()))
        if table.stored_rows is None or self.capture.setup.ranks == 1:
            return whole
        others = self.ask(lambda _: tracked.for_other_ranks(stats)).result()
        others, _ = (yield from self.measure(table, others)).result()
        return replace(whole, row_stats=RowStats.merged([whole.row_stats, others]))


def _without_weights(counts: ModelCounts, tracked: TrackedTable) -> TableSummary:
    """With all its rows."""
    unread = RowsRead(tracked.choose(), Usage(tracked.table.traits()))
    return replace(tracked.summary(unread, counts.steps), row_stats=tracked.counts.all_stats())


def _part_in_turns(
    capture: Capture, tables: Collection[int] | None = None
) -> Generator[None, None, Summary]:
    """This rank's part of the run, up to date, with the drift of every row of `tables`, or all."""

    def all_stats(summary: Summary, counts: ModelCounts) -> tuple[Summary, list[Any]]:
        return summary, [(each, each.counts.all_stats()) for each in _among(counts, tables)]

    try:
        moment = _Moment(capture, is_at_rest=True)
        (summary, every), whole = moment.summary(tables, all_stats, search=0).result(), []
        for table, (tracked, stats) in zip(summary.tables, every, strict=True):
            whole.append((yield from moment.whole_table(tracked, table, stats)))
        named = {table.name: table for table in whole}
        totals = tuple(named.get(table.name, table) for table in summary.totals)
        return replace(summary, totals=totals, tables=tuple(whole))
    except DeviceStuck as error:
        note = Note("not_counted", f"{error} The latest lookups and drift are left out.")
        return capture.owner.ask(partial(_counts_alone, capture, note)).result()


def _part(capture: Capture) -> Summary:
    turns = _part_in_turns(capture)
    try:
        while True:
            next(turns)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def _counts_alone(capture: Capture, lacks: Note | None, counts: ModelCounts) -> Summary:
    """A part that needs no weights. A note may say that it `lacks` lookups."""
    tables = (with_estimates(_without_weights(counts, tracked)) for tracked in counts.tables)
    summary = counts.summary((), (*capture.notes, *filter(None, [lacks])), capture.time)
    return summary.with_tables(replace(t, complete=t.complete and not lacks) for t in tables)


def _despite_resets(work: Callable[[], _Result]) -> _Result:
    while True:
        with suppress(Closed):
            return work()


def _with_known_drift(table: TableSummary, stats: RowStats) -> TableSummary:
    """With all its rows, of which only the summary's have a drift."""
    (found, at), columns = find(stats.row, table.row_stats.row), {}
    for name in (*Distances._fields, "raw_id"):
        columns[name] = getattr(stats, name).copy()
        columns[name][at] = getattr(table.row_stats, name)[found]
    level = max(table.drift_level, table.row_stats.level)
    return replace(table, row_stats=replace(stats, **columns), drift_level=level)


def _running_part(summary: Summary, every: Iterable[RowStats]) -> Summary:
    pairs = list(zip(summary.tables, every, strict=True))
    if any(table.drift and len(table.row_stats) < len(stats) for table, stats in pairs):
        text = (
            "Until the job ends, its log has the drift of only the heavy and watched rows and of "
            "a uniform sample of the others."
        )
        summary = summary.with_notes(Note("log", text))
    return summary.with_tables(_with_known_drift(*pair) for pair in pairs)


def _nearest(
    moment: _Moment, table: Table, touched: np.ndarray, row: int, k: int
) -> Generator[None, None, Future[Any]]:
    """The `k` other rows of highest cosine with `row`, and those."""
    best: list[np.ndarray] = [np.zeros(0, np.int64), np.zeros(0, np.float32)]

    def unit_rows(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        try:
            values = rows_on_device(table, rows)
        except Unreadable as error:
            raise ValueError(f"The rows of {table.name!r} cannot be compared: {error}.") from None
        values = values if values.dtype is torch.float64 else values.float()
        return values, torch.linalg.vector_norm(values, dim=1).clamp_min(1e-12)

    def keep(rows: np.ndarray, cosines: np.ndarray, _: ModelCounts) -> None:
        rows, cosines = np.append(best[0], rows), np.append(best[1], cosines)
        kept = least(-np.nan_to_num(cosines, nan=-2.0), k)
        best[:] = rows[kept], cosines[kept]

    if len(table.stored) < table.rows or not table.has_all_columns:
        raise ValueError(
            f"This rank holds only part of {table.name!r}, so its rows cannot be compared. "
            "Load its weights into an unsharded model, and track that."
        )
    target, touched = torch.div(*unit_rows(np.array([row]))), touched[touched != row]
    for span in blocks(table, len(touched)):
        transfer, (values, norms) = moment.capture.new_transfer(), unit_rows(touched[span])
        cosines = transfer.start((values * target).sum(dim=1) / norms)
        moment.ask(partial(keep, touched[span], cosines), transfer)
        yield
    return moment.ask(lambda _: tuple(best), Transfer())


class LiveRun:
    """It does not keep the model alive. Once the tracker is detached, it has the last part."""

    # Why the log could not be written, if it could not.
    log_failure: str | None = None
    # What the user calls the model, if the magic knows.
    expression = ""
    # That of its latest dashboard.
    feed: Any = None

    def __init__(self, capture: Capture, baseline: Summary | None) -> None:
        self._baseline = baseline
        self._capture, self._ranks = weakref.ref(capture), capture.setup.ranks
        self.final: Summary | None = None

    @property
    def capture(self) -> Capture | None:
        """None once it is detached or forgotten, and in a forked child."""
        capture = self._capture()
        return None if capture is None or capture.events.is_child or self.final else capture

    def attached(self) -> Capture:
        if (capture := self.capture) is None:
            raise RuntimeError(_DETACHED)
        return capture

    def empty_part(self, lacks: Note | None = None) -> Summary:
        """As it was when it was attached."""
        if (capture := self._capture()) is None:
            raise RuntimeError(_DETACHED)
        return _counts_alone(capture, lacks, ModelCounts(capture.setup, Notes()))

    def _last_part(self) -> Summary:
        text = (
            "The tracker counts only in the process that attached it, and this one was forked from "
            "that. Attach another here."
        )
        return self.final or self.empty_part(Note("not_counted", text))

    def _for_users(self, part: Summary) -> Summary:
        summary = replace(summary_alone(part, self._ranks), baseline=self._baseline)
        failure = self.log_failure
        if self._ranks == 1:
            summary = summary.with_notes(*unseen_notes(summary.tables))
        return (
            replace(summary, notes=(Note("log", failure), *summary.notes)) if failure else summary
        )

    def _job(
        self, work: Callable[[Capture, bool], Any], otherwise: Callable[[], Any], **options: Any
    ) -> Future[Any]:
        """`otherwise` gives the result if the tracker is detached, or is by the time."""

        def do(is_at_rest: bool) -> Any:
            return work(capture, is_at_rest) if (capture := self.capture) else otherwise()

        return (
            capture.jobs.add(do, **options) if (capture := self.capture) else Future.of(otherwise())
        )

    def part(self) -> Summary:
        job = partial(self._job, lambda capture, _: _part(capture), self._last_part, for_user=True)
        return _despite_resets(lambda: job().result())  # type: ignore[no-any-return]

    def snapshot(self) -> Summary:
        return self._for_users(self.part())

    def summary(self, tables: Collection[int] | None) -> Future[Summary]:
        """With `tables`, or all: at rest as in a snapshot, and otherwise from some rows."""

        def work(capture: Capture, is_at_rest: bool) -> Generator[None, None, Any]:
            turns, version = _part_in_turns(capture, tables), capture.version
            try:
                while is_at_rest and capture.version == version:
                    yield next(turns)
            except StopIteration as end:
                return self._for_users(end.value)
            moment = _Moment(capture, is_at_rest=False)
            return moment.summary(tables, lambda part, _: self._for_users(part))

        return self._job(work, self.snapshot)

    def _ask(
        self, question: Callable[[Capture, ModelCounts], _Result], otherwise: Callable[[], _Result]
    ) -> _Result:
        def ask() -> _Result:
            capture = self.capture
            return (
                capture.owner.ask(partial(question, capture)).result() if capture else otherwise()
            )

        return _despite_resets(ask)

    def totals(self) -> Summary:
        """With no table's or feature's summary. It waits for no step and no device."""
        return self._for_users(
            self._ask(
                lambda capture, counts: counts.summary(
                    (), capture.notes, capture.time, with_features=False
                ),
                self._last_part,
            )
        )

    def metrics(self) -> dict[str, float]:
        return metrics(
            self._ask(
                lambda _, counts: [(t.totals(), *t.history.latest()) for t in counts.tables],
                lambda: [
                    (t, next(iter(t.drift[-1:]), None), t.health) for t in self._last_part().tables
                ],
            )
        )

    def with_rows(self, index: int) -> Future[TableSummary]:
        """One table with all its rows. Until it is detached, their drift needs `with_drift`."""
        if (capture := self.capture) is None:
            return Future.of(self.snapshot().tables[index])
        moment = _Moment(capture, capture.jobs.is_at_rest())
        tracked, table = moment.ask(
            lambda counts: (tracked := counts.tables[index], _without_weights(counts, tracked))
        ).result()

        def named(*_: object) -> TableSummary:
            stats = moment.named(tracked.table, table.row_stats)
            named = replace(table, row_stats=stats, labels=tracked.labels_for(stats))
            return table_alone(named, self._ranks)

        return capture.jobs.add(named) if tracked.table.is_remapped else Future.of(named())

    def _table(self, capture: Capture, index: int) -> Table:
        return capture.owner.ask(lambda counts: counts.tables[index].table).result()

    def with_drift(self, index: int, stats: RowStats) -> Future[RowStats]:
        capture = self.capture
        if (
            capture is None
            or not len(stats)
            or not (table := self._table(capture, index)).has_all_columns
        ):
            return Future.of(stats)
        moment = _Moment(capture, is_at_rest=False)

        def work(_: bool) -> Generator[None, None, Future[RowStats]]:
            measured = yield from moment.measure(table, stats)
            return moment.ask(lambda _: measured.result()[0], Transfer())

        return capture.jobs.add(work)

    def neighbours(self, index: int, table: TableSummary, row: int | str, k: int) -> Future[Any]:
        """Rows and their cosines. `table` is from `with_rows`."""
        capture = self.attached()
        moment, weights = _Moment(capture, is_at_rest=False), self._table(capture, index)
        row = find_row(row, table.name, table.rows, table.labels)
        return capture.jobs.add(lambda _: _nearest(moment, weights, table.row_stats.row, row, k))

    def for_log(self, capture: Capture, with_rows: bool, at_step: int) -> Job[LogEntry]:
        """After so many steps, or once they have paused."""

        def entry(summary: Summary, counts: ModelCounts) -> LogEntry:
            every = [tracked.counts.all_stats() for tracked in counts.tables] if with_rows else None
            return LogEntry(
                summary, None if every is None else lambda: _running_part(summary, every)
            )

        return capture.jobs.add(
            lambda is_at_rest: _Moment(capture, is_at_rest).summary(None, entry), at_step=at_step
        )

    def finish(self) -> None:
        """Take the last part, and let go of the model. If it is interrupted, call it again."""

        def work(capture: Capture, _: bool) -> None:
            capture.events.remove()
            part = _part(capture)
            self.final = replace(part, ranks=(replace(part.ranks[0], status="finished"),))

        capture = self._capture()
        _despite_resets(lambda: self._job(work, lambda: None, for_user=True).result())
        if capture is not None:
            capture.close()
