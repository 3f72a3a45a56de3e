"""Everything that a Tracker has recorded since it was attached or reset, and the worker's job."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from recviz._names import listing
from recviz._repeat import Repeater, is_repeater
from recviz.capture._budget import Budget
from recviz.capture._buffer import Block, IdBuffer
from recviz.capture._routing import Routed, Routing
from recviz.capture._starts import Starts
from recviz.capture._table_starts import TableStarts, read_together, stored_bytes
from recviz.capture._tracked import Choice, Seen, TrackedTable, row_bytes
from recviz.count._batches import EVALUATING, Batches, Pass, search_flags
from recviz.count._counter import Counter
from recviz.count._summary import FeatureSummary, Labels, TableSummary
from recviz.model import Call, Found, Notes, Source, Table, Unseen, bookkeeping, world
from recviz.model._passes import Passes
from recviz.model._tensors import as_array
from recviz.model._transfer import Transfer, follow

# Seconds until the worker looks again at calls that wait for their backward pass. With longer
# rests, a checkpoint often finds them uncounted, and training has to wait.
_RETRY = 0.02
# Copying this many rows takes about as long as a step can be expected to wait.
_MANY_ROWS = 250_000
# Seconds for which the worker does what can wait, before it lets a frame or a step have the counts.
_SLICE = 0.01
_NO_ROWS = np.zeros(0, np.int64)

Readings = list[tuple[TrackedTable, Seen]]


class Reading(NamedTuple):
    """Rows that were read between two steps. `then` gets them when counting has come that far."""

    seen: Readings
    then: Callable[[Readings], None]
    transfer: Transfer


class State:
    """Hooks call `record` and `read`, one at a time. The rest belongs to who holds `counting`."""

    def __init__(
        self,
        found: Found,
        memory: int,
        labels: Mapping[str, Labels],
        watched: Mapping[str, np.ndarray],
        fields: Mapping[Table, Mapping[str, int]],
        clock: Passes,
    ) -> None:
        self.notes, self._clock = Notes(), clock
        self.counting = threading.RLock()
        tables, self.rank = found.tables, world()
        budget = Budget(memory, tables, sum(map(len, watched.values())))
        copied = budget.plan_copies({table: stored_bytes(table) for table in tables})
        by_row = len(tables) - len(copied)
        local = [_local(table, watched.get(table.name, _NO_ROWS)) for table in tables]
        shapes = [
            budget.shape(t, np.union1d(rows, t.held - 1) if t.overflows and t.held else rows)
            for t, rows in zip(tables, local, strict=True)
        ]
        # Starting values give way to counts, down to an eighth.
        counts_room = budget.room - budget.room // 8 * bool(by_row)
        self._counter = Counter(shapes, counts_room, budget.direct_rows)
        starts = [
            TableStarts(table, table in copied, rows, budget.direct_rows, self.notes)
            for table, rows in zip(tables, local, strict=True)
        ]
        self._starts = Starts(
            starts, self._counter, budget.room, budget.left_by_counts() // max(by_row, 1)
        )
        self._routing = Routing(found.sources, starts, memory)
        self._all = [
            TrackedTable(
                *(counts, own, self._routing.features, labels.get(own.table.name)),
                fields=fields.get(own.table),
                rank=self.rank,
                most_pairs=budget.most_pairs,
            )
            for counts, own in zip(self._counter.tables, starts, strict=True)
        ]
        # Hidden tables join at their first lookup. If all are, the largest stands in until then.
        self.tables = [tracked for tracked in self._all if not tracked.table.hidden] or [
            max(self._all, key=lambda tracked: tracked.table.rows)
        ]
        self._with_fields = np.array([not tracked.fields.is_over for tracked in self._all])
        self._sources: dict[Table, list[Source]] = {table: [] for table in tables}
        for source in found.sources:
            for table in source.tables:
                self._sources[table].append(source)
        for tracked in self._all:
            if reason := tracked.table.miscounted:
                tracked.complete = False
                alike = listing(table.name for table in tables if table.miscounted == reason)
                self.notes.add(f"The counts of {alike} are too low: {reason}.")
        self._index, self._entrances = self._routing.index, self._routing.entrances
        self._buffer = IdBuffer(budget.buffer_bytes)
        # In `appended` ids: how far counting has come, and when the worker is next woken.
        self._counted, self._wake_at = 0, self._buffer.hand_over
        self._on_device = 0
        self.worker = Repeater("counter", self._work)
        # While the worker is busy with every row, readings make do with these rows.
        self._stand_in: dict[TrackedTable, Choice] | None = None
        # After how many steps each table last had a state dict loaded, if training had begun.
        self.loaded_late: dict[str, int] = {}
        # The summaries that each dashboard asked for, until it comes for them.
        self.fresh: dict[object, tuple[TableSummary, ...]] = {}

    # The training thread's part.

    def record(self, source: Source, call: Call, now: Pass) -> None:
        """The per-call path. It copies the ids, and waits only if too many are waiting."""
        entrance, buffer, ids = self._entrances[source], self._buffer, call.ids
        if call.examples and source.variable_batch_trap:
            self.notes.add(
                f"The {type(source.module).__name__} of {listing(t.name for t in source.tables)} "
                f"got a variable batch. TorchRec {source.variable_batch_trap}. "
                "Give it recviz.sparse.expand(batch) instead."
            )
        if not (source.counts_rows or source.describes_features) or ids.is_meta:
            return
        layout, starts = entrance.routed.get(call.keys) or self._route(source, call.keys)
        flags = search_flags(entrance.ids, entrance.calls) | (0 if call.training else EVALUATING)
        entrance.ids += ids.numel()
        entrance.calls += 1
        before = buffer.appended
        buffer.append(layout, call, now, flags)
        if not ids.is_cpu and (more := buffer.appended - before - entrance.on_device) > 0:
            entrance.on_device += more
            self._on_device += more
            buffer.expect(self._on_device)
        if starts:
            self._keep_starts(starts, call)
        if buffer.appended >= self._wake_at:
            self._wake_at = buffer.appended + buffer.hand_over
            buffer.seal()
            if buffer.appended - self._counted > buffer.limit:
                with bookkeeping(), self.counting:
                    while buffer.queue and buffer.appended - self._counted > buffer.limit:
                        self._do_next(wait=True)
            self.worker.wake()

    def _route(self, source: Source, keys: tuple[str, ...]) -> Routed:
        for table in (table for table in source.tables if table.hidden):
            shown = [tracked for tracked in self.tables if not tracked.table.hidden]
            self.tables, table.hidden = [*shown, self._all[self._index[table]]], False
        return self._routing.route(source, keys)

    def _keep_starts(self, starts: list[tuple[int, TableStarts]], call: Call) -> None:
        ids, edges = None, [0] * (len(call.keys) + 1)
        if call.ids.is_cpu:
            ids = as_array(call.ids.long().contiguous())
            edges = [0, *accumulate(call.ids_per_key())]
        for position, own in starts:
            if own.needs_ids:
                some = None if ids is None else ids[edges[position] : edges[position + 1]]
                self._starts.before_lookup(own, some, self.counted)
        starts[:] = [(position, own) for position, own in starts if own.needs_ids]

    def read(
        self,
        tables: Sequence[TrackedTable],
        then: Callable[[Readings], None],
    ) -> None:
        """Read a bounded set of each table's rows now, and leave the rest to the worker."""
        choices, transfer = self._stand_in, Transfer()
        if choices is None:
            with self.counted(wait=False):
                choices = {tracked: tracked.choose() for tracked in tables}
        with self.reading():
            wanted = [(tracked.starts, choices[tracked].rows) for tracked in tables]
            seen = [
                (t, self._seen(t.table, choices[t], values, transfer))
                for t, values in zip(tables, read_together(wanted, transfer), strict=True)
            ]
            self._buffer.seal(Reading(seen, then, transfer))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around whatever reads weights."""
        with bookkeeping():
            if not is_repeater():  # Those read only in a pause, and one of these may be capturing.
                follow(list(self._buffer.streams))
            yield

    def _seen(self, table: Table, choice: Choice, values: np.ndarray | None, by: Transfer) -> Seen:
        clock, raw_ids = self._clock, None
        if table.remapping is not None:
            table.remapping.collect(wait=False)
            raw_ids = by.start(table.remapping.read(choice.rows)) if table.is_remapped else None
        learned = max((clock.learned[source] for source in self._sources[table]), default=0)
        learned = clock.updates if table.read_directly else learned
        facts = table.is_trainable, row_bytes(table), table.traits()
        return Seen(choice, values, *facts, raw_ids, learned, clock.accumulation)

    def after_load(self, tables: Iterable[Table]) -> None:
        """Before any training, a state dict is where drift starts."""
        with self.counted():
            loaded = [self._all[self._index[table]] for table in tables]
            late = [t.table.name for t in loaded if self._clock.updates or not t.restart_drift()]
        self.loaded_late.update({name: self._clock.steps for name in late})

    def lose(self, tables: Iterable[Table], error: BaseException) -> None:
        """Some lookups of these tables went uncounted."""
        tables = list(tables)
        for table in tables:
            self._all[self._index[table]].complete = False
        names = listing(table.name for table in tables)
        if isinstance(error, Unseen):
            self.notes.add(f"Lookups of {names} are not counted: {error}.")
        else:
            self.notes.fault(error, f"Counts of {names} are incomplete." if tables else "")

    # The worker's part, which any thread does when it cannot go on without.

    @contextmanager
    def counted(self, wait: bool = True) -> Iterator[None]:
        """Hold `counting`, with all counted. Unless it may `wait`, that is all that has arrived."""
        with bookkeeping(), self.counting:
            self._buffer.seal()
            self._flush(wait)
            yield

    def _work(self) -> float | None:
        with self.counting:
            is_held = self._flush(wait=False)
            deadline = monotonic() + _SLICE
            for tracked in self.tables:
                tracked.settle()
                self._starts.tend(tracked.starts)
                if monotonic() > deadline:
                    return 0.001
            # Waiting for the device here would make a checkpoint wait for it too.
            return _RETRY if is_held else 0.001 if self._buffer.queue else None

    def flush(self, wait: bool) -> None:
        with self.counted(wait):
            pass

    @contextmanager
    def busy_with_every_row(self, tables: Iterable[TrackedTable]) -> Iterator[None]:
        """For whoever is about to hold `counting` for longer than a step should wait."""
        if sum(tracked.counts.store.size for tracked in tables) > _MANY_ROWS:
            self._stand_in = {tracked: tracked.choose() for tracked in self.tables}
        try:
            yield
        finally:
            self._stand_in = None

    @property
    def is_busy_with_every_row(self) -> bool:
        return self._stand_in is not None

    def locks(self) -> list[Any]:
        """In the order in which they may be taken. Each table's own is taken only inside these."""
        return [self.counting, self._buffer.lock]

    def close(self) -> None:
        """End the worker, and free the copies of tables without waiting for a collection."""
        self.worker.stop()
        with self.counting:
            self._buffer.queue.clear()
            for tracked in self._all:
                tracked.close()

    def _flush(self, wait: bool) -> bool:
        """Returns whether it stopped at calls that wait for their backward pass."""
        queue = self._buffer.queue
        for _ in range(len(queue)):
            if queue and (wait or queue[0].transfer.is_done()) and not self._do_next(wait):
                return True
        return False

    def _do_next(self, wait: bool) -> bool:
        """Unless it may `wait`, only a block's settled calls. Returns whether the job is done."""
        queue = self._buffer.queue
        job = queue[0]
        try:
            job.transfer.wait()
            if not isinstance(job, Block):
                queue.popleft().then(job.seen)
                return True
            if count := len(job.calls) if wait else job.settled():
                self._count(job.take(count))
            if job.calls:
                return False
            self._buffer.recycle(job)
        except Exception as error:
            self.lose(self._index if isinstance(job, Block) else (), error)
        if queue and queue[0] is job:
            self._counted = getattr(queue.popleft(), "until", self._counted)
        return True

    def _count(self, batches: Batches) -> None:
        for source in set(batches.malformed()):
            self.lose(source.tables, Unseen("a batch's offsets do not fit its ids"))
        for source in set(batches.with_ids_left_over()):
            if source.may_read_past_offsets:
                self.lose(source.tables, Unseen("torch may look up the ids after the last offset"))
        pieces, columns = batches.pieces()
        for at in np.flatnonzero(self._with_fields[pieces[:, 0]]).tolist():
            index, start, stop, _, _, padding, scored = pieces[at].tolist()
            if self._with_fields[index] and stop > start:
                fields = self._all[index].fields
                fields.add(batches.ids[start:stop], int(columns[at]), padding, bool(scored))
                self._with_fields[index] = not fields.is_over
        self._counter.count(batches.ids, pieces)
        self._routing.features.describe(batches)
        # Even if the counts are no larger: hooks may have taken room while they were thinned.
        self._starts.give_way()

    def features(self) -> tuple[FeatureSummary, ...]:
        return self._routing.summaries(self.rank[0])


def _local(table: Table, rows: np.ndarray) -> np.ndarray:
    local = rows - table.first_row
    return local[(local >= 0) & (local < table.held)]
