"""The training thread's part: it queues the model's events, and stops for checkpoints.

On the CPU, the same steps give the same Run, also past `memory` and whoever watches them.

- **A variable batch that TorchRec mishandles**: A warning with the cause.
- **Sharding, quantizing or resizing**: Attach afterwards. A later change gets a warning, and
  `exact` false.
- `torch.compile`: Works, with `fullgraph=True` too. Attaching clears compiled code, which would
  ignore new hooks, so the model compiles once more.
- `torch.export`, `torch.fx`, `torch.jit.trace`, `torch.jit.script`: They count nothing, and leave
  no trace of recviz in their result, whose calls are not counted.
- `nn.DataParallel`: Its replicas' calls are one step.
- `copy.deepcopy`, `torch.save`: The copy is not tracked, and loads without recviz.
- **Moving, casting**: State follows the table. Drift includes the change.
- **Counting falls behind**: The step waits for it. No lookup is lost.
- **A pipeline that looks up a batch early**: Those lookups count in that batch's step, so the last
  step may be one that has yet to train.
- `free_features_storage_early`: The batch is copied before the pipeline frees it.
- **DataLoader workers, and other forks**: They may use the model, and polars: tracking, logging and
  the live dashboard start no thread pool of polars'. A Run's frames do, so use `spawn` for workers
  that need polars after you have read one. A child's `snapshot()` is empty, with a note.
- **Ctrl-C**: A call is counted whole or not at all, and a `reset()` is done or not begun. After an
  interrupted `detach()`, call it again; Python's exit also completes a log.
- **A fault inside recviz**: One `RecvizWarning`, a note in the Run and the dashboard, and `exact`
  false for the tables that lost lookups. Training goes on. The `recviz` logger has the traceback at
  debug level.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from sys import exc_info
from threading import get_ident
from time import time
from typing import Any

import numpy as np
import torch
from torch import nn

from recviz._errors import Notes
from recviz._names import listing
from recviz._threads import is_repeater
from recviz.count._batches import EVALUATING, SEARCHED, KeyLayout, Lookups, search_flags
from recviz.model import Call, Source, Table, Unreadable, Unseen
from recviz.model._adapters._base import observed_by
from recviz.model._events import ModelEvents
from recviz.model._steps import Backward, Begin, End, Event, Lookup, OptimizerStep, Steps
from recviz.model._transfer import DONE, Transfer, follow, has_failed
from recviz.model._weights import read_together
from recviz.tracker._counts import ModelCounts, Setup, note_loss
from recviz.tracker._history import Usage, next_checkpoint
from recviz.tracker._initial_reader import InitialReader
from recviz.tracker._initial_rows import InitialRows, KeptRows
from recviz.tracker._jobs import Job, Jobs
from recviz.tracker._owner import DEVICE_FAILED, EVENT_BYTES, Closed, CopiedCall, Owner, Task
from recviz.tracker._table import RowsRead, RowsToRead

# Where drift is sampled, rows that have turned heavy get a start at least every this many steps.
_ADOPT_EVERY = 128
# How many steps the host may run ahead of an accelerator.
_STEPS_AHEAD = 4


def _identity(error: BaseException | None) -> object:
    """Keeping the exception itself would keep its frames, and all their tensors."""
    trace = error and error.__traceback__
    return trace and (id(error), type(error), trace.tb_lasti)  # type: ignore[union-attr]


class _HookState:
    """What the hooks know of one source."""

    def __init__(self) -> None:
        self.calls = self.ids = 0
        # The most bytes of any call on an accelerator.
        self.on_device = 0
        # For each call's keys: its layout, and the position and table of each key that is counted.
        self.routes: dict[tuple[str, ...], tuple[KeyLayout, list[tuple[int, Table]]]] = {}


class _Attempt:
    """What a reset replaces, in one assignment."""

    def __init__(self, setup: Setup, steps: Steps) -> None:
        self.notes, queue_bytes = Notes(), setup.plan.queue_bytes
        self.owner = Owner(ModelCounts(setup, self.notes), steps, queue_bytes)
        self.entrances = {source: _HookState() for source in setup.found.sources}
        self.initial = InitialReader(setup.plan.tables, self.owner, self.notes)
        # After how many steps the next checkpoint is, and the next stop for it or for heavy rows;
        # and how many steps may end before that must be looked into.
        self.checkpoint_at = self.stop_at = self.countdown = 1


class Capture:
    def __init__(
        self, model: nn.Module, setup: Setup, manual: bool, optimizer: Any, functional: bool
    ) -> None:
        self.setup, found = setup, setup.found
        # Changes with every event that can change a result, and on resetting.
        self.version = 0
        # What resetting does not mend.
        self.notes = Notes()
        for name, reason in found.unsupported.items():
            text = f"{name!r} is not tracked. It is a {reason}. List it in `skip` to silence this."
            self.notes.add("not_tracked", text)
        if loose := listing(n for m, n in found.unregistered.items() if id(m) not in found.owners):
            text = (
                f"The tables {loose} are in a plain list or dict, so they are not tracked, and an "
                "optimizer of `model.parameters()` never trains them. Use nn.ModuleList or "
                "nn.ModuleDict."
            )
            self.notes.add("not_tracked", text)
        for reason in dict.fromkeys(filter(None, (table.miscounted for table in found.tables))):
            alike = listing(table.name for table in found.tables if table.miscounted == reason)
            self.notes.add("not_counted", f"The counts of {alike} are too low: {reason}.")
        self._has_parameters = any(each.requires_grad for each in model.parameters())
        # That of the latest pass.
        self.time = time()
        # The exception that was being handled at attaching, or at the latest lookup of training.
        self._handled = _identity(exc_info()[1])
        # The tables that a state dict is being loaded into, and the CUDA streams of lookups.
        self._loading: dict[Table, None] = {}
        self._streams: set[Any] = set()
        self.is_closed = False
        self._attempt = self._new_attempt(manual)
        self._start_all()
        self.events = events = ModelEvents(model, found, found.sources, self)
        self.jobs = Jobs(len(found.tables), events.callers.has_any)
        events.manual = manual
        events.follow_outputs()
        events.find_direct_reads(None, partial(self.notes.add, "not_tracked"), functional)
        events.hear_optimizers(optimizer)
        for module, tables in found.holders().items():
            before = partial(self._loading.update, dict.fromkeys(tables))
            events.wiring.on_load(module, before, self._loaded)

    def _new_attempt(self, manual: bool) -> _Attempt:
        steps = Steps(manual, self._has_parameters, self.setup.plan.queue_bytes // 2)
        return _Attempt(self.setup, steps)

    @property
    def owner(self) -> Owner:
        return self._attempt.owner

    # What the model does.

    def hear(self, event: Event) -> None:
        if self.is_closed:
            return
        if isinstance(event, Begin):
            self._between_passes(event.whole, ends_step=not self.events.manual)
        self.owner.put(event)
        if isinstance(event, Backward):
            self.owner.hurry()
        elif isinstance(event, End) or (isinstance(event, OptimizerStep) and event.is_idle):
            self._between_passes(None, ends_step=True)
        self.version += 1

    def lookup(self, source: Source, call: Call, has_gradients: bool, is_early: bool) -> None:
        if self.is_closed or call.ids.is_meta:
            return
        attempt = self._attempt
        if has_gradients and call.training:
            self._handled = (error := exc_info()[1]) and _identity(error)
        if call.examples and source.variable_batch_trap:
            attempt.notes.add(
                "model",
                f"The {type(source.module).__name__} of {listing(t.name for t in source.tables)} "
                f"got a variable batch. TorchRec {source.variable_batch_trap}. "
                "Give it recviz.sparse.expand(batch) instead.",
            )
        if not (source.counts_rows or source.describes_features):
            return
        entrance, owner = attempt.entrances[source], attempt.owner
        layout, counted = entrance.routes.get(call.keys) or self._route(entrance, source, call.keys)
        if attempt.initial.unstarted:
            attempt.initial.start(table for _, table in counted)
        copied = self._copy(source, call, layout, entrance)
        nbytes = copied.nbytes
        if copied.transfer.events:
            self._streams.update(copied.transfer.events)
            if nbytes > entrance.on_device:
                entrance.on_device = nbytes
                a_step = sum(each.on_device for each in attempt.entrances.values())
                owner.limit = max(owner.limit, _STEPS_AHEAD * a_step)
        new_rows = attempt.initial.new_rows(counted, call, copied.lookups.ids)
        owner.put(Lookup(source, call.training, has_gradients, copied, nbytes, is_early), nbytes)
        for table, rows in new_rows:
            attempt.initial.send_rows(table, rows)
        if call.raw is not None and observed_by(source, call):
            self._send_pairs(owner, source.tables[0], copied, call.raw)
        self.version += 1

    def _send_pairs(
        self, owner: Owner, table: Table, copied: CopiedCall, raw: torch.Tensor
    ) -> None:
        transfer, rows = Transfer(), copied.lookups.ids
        ids = transfer.copy(raw)
        task = Task(lambda counts: counts.of(table).add_pairs(ids, rows), transfer, ids.nbytes)
        if transfer.events:
            owner.put(partial(owner.when_ready, task), task.nbytes)
        else:
            owner.tell(task.work, task.nbytes)

    def _route(
        self, entrance: _HookState, source: Source, keys: tuple[str, ...]
    ) -> tuple[KeyLayout, list[tuple[int, Table]]]:
        for table in (table for table in source.tables if table.hidden):
            self.owner.tell(partial(ModelCounts.show, table=table))
            table.hidden = False
        if len(entrance.routes) > 64:  # Keys that change with every batch must not pile up.
            entrance.routes.clear()
        layout, tables = self.setup.layout(source, keys), self.setup.found.tables
        counted = [(position, tables[index]) for position, index, _ in layout.counted.tolist()]
        entrance.routes[keys] = layout, counted
        return layout, counted

    def _copy(
        self, source: Source, call: Call, layout: KeyLayout, entrance: _HookState
    ) -> CopiedCall:
        strides, lengths, weights = call.strides, None, None
        parts = call.ids, call.lengths, call.weights
        transfer = Transfer() if any(each is not None and each.is_cuda for each in parts) else DONE
        flags = search_flags(entrance.ids, entrance.calls) | (0 if call.training else EVALUATING)
        ids = transfer.copy(call.ids)
        nbytes = EVENT_BYTES + 8 * len(ids)
        if call.sizes is not None and not len(layout.described):
            # Its bags are of no interest, so each key's ids can be one.
            lengths, strides = np.array(call.sizes, np.int64), (1,) * layout.keys
        elif call.lengths is not None:
            lengths = transfer.copy(call.lengths)
            nbytes += 8 * len(lengths)
        if call.weights is not None and flags & SEARCHED:
            weights = transfer.copy(call.weights.flatten())
        entrance.ids += len(ids)
        entrance.calls += 1
        replica = self.events.replicas.get(get_ident(), 0)
        lookups = Lookups(layout, ids, lengths, strides, flags, weights, call.examples, replica)
        return CopiedCall(lookups, transfer, nbytes)

    def lost(self, source: Source | None, error: Exception) -> None:
        if not (self.is_closed or isinstance(error, Closed)):
            tables = source.tables if source else ()
            if self._is_device_failure(error):
                error, tables = DEVICE_FAILED, tables or self.setup.found.tables
            note_loss(self._attempt.notes, tables, error)  # It warns now, and on this thread.
            self.owner.tell(lambda counts: counts.lose(tables, error))
            self.version += 1

    def has_survived(self, error: BaseException | None) -> bool:
        """Whether training has run in this exception's handler, as a retry does."""
        return _identity(error) == self._handled

    def forked(self) -> None:
        self.is_closed = self.jobs.is_closed = True

    def wait_for_readers(self) -> None:
        self.jobs.wait_for_others()

    # Initial values.

    def _start_all(self) -> None:
        self._attempt.initial.start(table for table in self.setup.found.tables if not table.hidden)

    def _loaded(self) -> None:
        """Before any training, a state dict is where drift starts."""
        if not self._loading or self.is_closed:
            return
        attempt, tables = self._attempt, list(self._loading)

        def restart(counts: ModelCounts) -> None:
            for table, tracked in zip(tables, map(counts.of, tables), strict=True):
                if attempt.owner.steps.updates or tracked.has_moved:
                    counts.loaded_late[table.name] = attempt.owner.steps.steps
                elif table.held:
                    table.was_loaded = True
                    earlier = tracked.restart_drift()
                    attempt.initial.unstarted[table] = (
                        earlier if isinstance(earlier, KeptRows) else InitialRows()
                    )

        attempt.owner.ask(restart, Transfer()).result()
        self._loading.clear()
        attempt.initial.start(table for table in tables if not table.hidden)
        self.version += 1

    # Reading weights.

    def _between_passes(self, next_is_whole: bool | None, ends_step: bool) -> None:
        """The only moments at which weights are read while training runs."""
        try:
            jobs, self.time = self.jobs.between_passes(ends_step), time()
            if self._loading:  # TorchRec loads some modules in a way that runs no hook afterwards.
                self._loaded()
            attempt = self._attempt
            attempt.countdown -= ends_step
            if attempt.owner.is_busy:  # Rather than hold up this step, a job waits if it can.
                jobs = [job for job in jobs if job.at_step]
            if jobs or attempt.countdown <= 0:
                self._stop(attempt, next_is_whole, jobs)
        except Exception as error:
            self.lost(None, error)

    def _stop(self, attempt: _Attempt, next_is_whole: bool | None, jobs: list[Job[Any]]) -> None:
        steps = attempt.owner.steps

        def ended() -> tuple[int, int]:
            if next_is_whole is not None:
                steps.close(next_is_whole)
            return steps.step, steps.most_ended

        done, at_most = attempt.owner.ask_soon(ended)
        checkpoint = self._checkpoint(attempt, done) if done >= attempt.stop_at else None
        for job in jobs:
            job.countdown = max(job.at_step - at_most, 1)
        # What the owner is then given may take it long. So that comes last, and for one job only.
        if due := [job for job in jobs if done >= job.at_step]:
            self.jobs.do(max(due, key=lambda job: job.at_step), is_at_rest=False)
        if checkpoint is not None:
            attempt.owner.put(checkpoint)
            attempt.owner.hurry(always=True)
            if done >= attempt.checkpoint_at:
                tables = sum(not table.hidden for table in self.setup.found.tables)
                attempt.checkpoint_at = next_checkpoint(done, tables, self.setup.ranks)
            attempt.stop_at = min(attempt.checkpoint_at, (done // _ADOPT_EVERY + 1) * _ADOPT_EVERY)
        attempt.countdown = max(attempt.stop_at - at_most, 1)

    def _checkpoint(self, attempt: _Attempt, steps: int) -> Callable[[], None]:
        """Read the rows. Returns what is then to be put in the queue."""
        is_due, owner = steps >= attempt.checkpoint_at, attempt.owner
        if is_due:
            self.events.wiring.stay_last()
            self.look_at_model(wait=False)

        def choose(counts: ModelCounts) -> dict[Table, RowsToRead]:
            return self.choose(each for each in counts.tables if is_due or each.initial.level)

        found, transfer = self.read(owner.ask(choose).result())

        def adopt(counts: ModelCounts) -> None:
            for table, read in found.items():
                counts.of(table).adopt(read, steps)

        def measure(counts: ModelCounts) -> None:
            for table, read in found.items():
                counts.of(table).checkpoint(read, steps)

        def arrive() -> None:
            owner.when_ready(Task(adopt, transfer))
            if is_due:
                owner.steps.after_lookups(Task(measure, transfer))

        return arrive

    def choose(self, tables: Iterable[Any], search: int = 0) -> dict[Table, RowsToRead]:
        """On the owner's thread: which rows to read of these TrackedTables."""
        steps, chosen = self.owner.steps, {}
        for tracked in tables:
            by_source = (steps.learned[source] for source in self.setup.sources[tracked.table])
            trained = steps.updates if tracked.table.read_directly else max(by_source, default=0)
            chosen[tracked.table] = tracked.choose(trained, steps.accumulation, search)
        return chosen

    def read(self, chosen: dict[Table, RowsToRead]) -> tuple[dict[Table, RowsRead], Transfer]:
        """The rows may be looked at once the transfer is done."""
        transfer, found = self.new_transfer(), {}
        readable = [(table, choice.rows) for table, choice in chosen.items() if choice.has_drift]
        values = dict(
            zip((table for table, _ in readable), read_together(readable, transfer), strict=True)
        )
        for table, choice in chosen.items():
            usage = Usage(table.traits(), table.is_trainable, table.row_bytes)
            found[table] = RowsRead(
                choice,
                usage,
                *self.or_trouble(table, values.get(table)),
                self.raw_ids(table, choice.rows, transfer),
            )
        return found, transfer

    def or_trouble(self, table: Table, values: Any) -> tuple[np.ndarray | None, str]:
        """From `read_together`: the values, or why there are none for now."""
        lost = f"Drift of {table.name!r} is not measured"
        if self._is_device_failure(values):
            return None, "The device has failed, so rows have no drift since the last checkpoint."
        if isinstance(values, Unreadable):
            return None, f"{lost} now: {values}."
        if isinstance(values, Exception):
            self._attempt.notes.fault(values, f"{lost} at some steps.")
            return None, ""
        return values, ""

    def raw_ids(self, table: Table, rows: np.ndarray, transfer: Transfer) -> np.ndarray | None:
        if table.remapping is None or not table.is_remapped:
            return None
        try:
            return transfer.start(table.remapping.read(rows))
        except RuntimeError as error:
            if self._is_device_failure(error):
                return None
            raise

    def _is_device_failure(self, error: object) -> bool:
        return isinstance(error, RuntimeError) and has_failed(list(self._streams))

    def new_transfer(self) -> Transfer:
        """For reads that come after the lookups so far, on whichever stream those ran."""
        if self._streams and not is_repeater():  # Those read only at rest, when a capture may run.
            follow(list(self._streams))
        return Transfer()

    def look_at_model(self, wait: bool) -> None:
        """Find what no hook tells of."""
        owner, notes = self.owner, self.notes
        if self.jobs.is_trainer:  # Another thread might be in the middle of a load.
            self._loaded()
        if wait:
            owner.ask(lambda _: None, self.events.reads.last_transfer()).result()
        self.events.reads.collect(wait=False)
        if called := self.events.called_in_children():
            forked = list(dict.fromkeys(table for source in called for table in source.tables))
            why = Unseen("some were made in a forked process, such as a data loader's")
            owner.tell(lambda counts: counts.lose(forked, why))
        for change, tables in self.events.changes().items():
            notes.add(
                "not_counted",
                f"{change} after recviz attached, so its counts are incomplete. "
                "Attach after sharding, quantizing or resizing the model.",
            )
            owner.tell(partial(ModelCounts.mark_incomplete, tables=tables))

    # The tracker's life. Both are for a Job.

    def reset(self) -> None:
        old, self._attempt = self._attempt, self._new_attempt(self.events.manual)
        self.events.start_over()
        self.version += 1
        old.owner.close()
        old.initial.taking_rows.clear()
        self.events.called_in_children()
        self._start_all()

    def close(self) -> None:
        self.is_closed = self.jobs.is_closed = True
        self.events.remove()
        self.owner.close()
        self._attempt.initial.taking_rows.clear()
