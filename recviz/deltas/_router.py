"""Routes a model's lookups to the ledgers, and follows each to the update that it causes.

A read can fall between a lookup and its update. Three things then bring the row back:

- A backward pass that reaches a lookup made before the last read notes its rows again.
- Rows with a gradient that the optimizer has not applied are watched for change (see Ledger).
- So are this step's rows whose backward pass cannot be hooked, as in compiled code.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recviz import _native
from recviz._errors import Notes
from recviz.deltas._ledger import Ledger
from recviz.deltas._marks import Marks, marks_for
from recviz.model import (
    Call,
    ModelTables,
    Source,
    Table,
    Unreadable,
    Unseen,
    bookkeeping,
    where,
)
from recviz.model._adapters._base import observed_by
from recviz.model._events import ModelEvents
from recviz.model._remapping import LearnedRemapping
from recviz.model._steps import Begin, End, Event
from recviz.model._tensors import beside, is_freed
from recviz.model._transfer import Transfer, follow


class _OpenLookup:
    """Its ids are not copied: until its backward pass, the model itself needs them unchanged."""

    def __init__(self, source: Source, call: Call) -> None:
        # A graph holds this, and a model may hold its graph in a cycle that Python cannot collect.
        self.source: Callable[[], Any] = weakref.ref(source)
        self.call: Call | None = call
        # How many seals there had been when the ids were noted; None if they were not.
        self.seal: int | None = None


class Router:
    def __init__(
        self,
        model: nn.Module,
        found: ModelTables,
        ledgers: Mapping[Table, Ledger],
        include_eval: bool,
    ) -> None:
        self.lock = threading.RLock()
        # Why some rows went unrecorded, if any did.
        self.failure: BaseException | None = None
        self._ledgers = ledgers
        self._include_eval = include_eval
        self._notes = Notes()
        self._seals = self._calls = self._steps = 0
        self._unfinished: set[_OpenLookup] = set()
        self._latest: dict[tuple[Source, int], _OpenLookup] = {}
        # Ids and the rows that they were mapped to, on their way from a device.
        self._pairs: deque[tuple[LearnedRemapping, np.ndarray, np.ndarray, Transfer]] = deque()
        sources = [
            s for s in found.sources if s.counts_rows and any(t in ledgers for t in s.tables)
        ]
        self._stores_values = any(ledger.stores_values for ledger in ledgers.values())
        self._marks: dict[tuple[Source, Any, Any, bool], Marks] = {}
        # The CUDA stream of the latest lookup. Any other that comes to the accounts follows it.
        self._streams: list[Any] = []
        self._with_parameters = {
            s: [ledgers[t] for t in s.tables if t in ledgers and t.optimizer() is None]
            for s in sources
        }
        self.events = ModelEvents(model, found, sources, self)
        self.events.follow_outputs(self._hook_backward)
        self.events.find_direct_reads(self._on_gradient)

    @property
    def batches(self) -> int:
        return self._steps or self._calls

    def _on_gradient(self, table: Table, rows: Tensor) -> None:
        """A table that is read directly trains wherever it has a gradient."""
        with self.lock:
            every = None if rows.is_cpu else torch.arange(len(rows), device=rows.device)
            self._ledgers[table].add(
                where(rows) if every is None else every.masked_fill_(~rows, -1)
            )
            self._ledgers[table].expect_update()

    def hear(self, event: Event) -> None:
        if isinstance(event, (Begin, End)):
            with self.lock:
                self._steps += isinstance(event, End)
                self._calls += isinstance(event, Begin) and event.whole
                self._unfinished.clear()
                self._latest.clear()

    def forked(self) -> None:
        if self.lock.acquire(blocking=False):
            self.lock.release()
        else:
            self.lock = threading.RLock()
            self.failure = Unseen("the process was forked while another thread used the tracker")

    def wait_for_readers(self) -> None:
        with self.lock:
            pass

    def add_pairs(self, remapping: LearnedRemapping, ids: Tensor, rows: Tensor) -> None:
        transfer = Transfer()
        self._pairs.append((remapping, transfer.copy(ids), transfer.copy(rows), transfer))
        self._learn_pairs(wait=False)

    def _learn_pairs(self, wait: bool) -> None:
        while self._pairs and (wait or self._pairs[0][-1].is_done()):
            remapping, ids, rows, transfer = self._pairs.popleft()
            if transfer.wait():
                remapping.add(ids, rows)

    def lookup(self, source: Source, call: Call, has_gradients: bool, is_early: bool) -> None:
        with self.lock, bookkeeping():
            if call.ids.is_cuda:
                call = _beside_weights(source, call)
            if remapping := observed_by(source, call):
                self.add_pairs(remapping, call.raw, call.ids)  # type: ignore[arg-type]
            lookup = self._latest[source, threading.get_ident()] = _OpenLookup(source, call)
            if call.training or self._include_eval:
                self._note(lookup)
                self._unfinished.add(lookup)
            elif tables := [t for t in source.tables if t.rewrites or not t.trains]:
                self._add(source, call, source.tables if tables == source.tables else tables)

    def _split(self, source: Source, call: Call) -> Iterator[tuple[Table, Tensor]]:
        """Each table's ids, with -1 for padding."""
        sizes = list(call.ids_per_key())
        by_key = call.ids[: sum(sizes)].split_with_sizes(sizes) if sizes[1:] else (call.ids,)
        for position, _, tables in source.routes(call.keys):
            ids = by_key[position]
            if source.padding is not None:
                ids = ids.masked_fill(ids == source.padding, -1)
            yield from ((table, ids) for table in tables if table in self._ledgers)

    def _add(self, source: Source, call: Call, tables: Collection[Table]) -> None:
        ids = call.ids
        if ids.is_meta or is_freed(ids):
            return
        if ids.is_cuda:
            follow(self._streams)
            self._streams = [torch.cuda.current_stream(ids.device)]
        if not self._stores_values and tables is source.tables:
            key = source, ids.is_cuda, ids.device, _native.built
            marks = self._marks.get(key) or self._marks.setdefault(key, marks_for(source, ids))
            marks.add(call)
            if len(marks.tables) == len(tables):
                return
            tables = set(tables) - set(marks.tables)
        elif ids.is_cuda and call.sizes is None and len(call.keys) > 1:
            self._notes.add(
                "model",
                f"The delta tracker waits for the GPU in each call of "
                f"{type(source.module).__name__}, to learn how many ids each feature has. Use "
                "ID_ONLY, or give a KeyedJaggedTensor its `length_per_key`.",
            )
        for table, table_ids in self._split(source, call):
            if tables is source.tables or table in tables:
                self._ledgers[table].add(table_ids)

    def _note(self, lookup: _OpenLookup) -> None:
        source = lookup.source()
        if lookup.seal != self._seals and lookup.call is not None:
            self._add(source, lookup.call, source.tables)
        lookup.seal = self._seals
        for ledger in self._with_parameters[source]:
            ledger.expect_update()

    def _hook_backward(self, source: Source, nodes: list[Any]) -> None:
        with self.lock:
            lookup = self._latest.pop((source, threading.get_ident()), None)
            if lookup is None:
                return
            for node in set(nodes):
                # The graph owns the lookup from here, so an abandoned graph frees it.
                node.register_prehook(partial(_on_backward, weakref.ref(self), lookup))
                self._unfinished.discard(lookup)

    def backward(self, lookup: _OpenLookup) -> None:
        with self.lock, bookkeeping():
            if lookup not in self._unfinished:
                self._note(lookup)
                # Another thread may read before this pass has reached the kernel.
                self._unfinished.add(lookup)
                engine = torch.autograd.Variable._execution_engine
                engine.queue_callback(
                    partial(
                        self._finish,
                        lookup,
                        torch._C._autograd._get_current_graph_task_keep_graph(),
                    )
                )

    def _finish(self, lookup: _OpenLookup, graph_is_kept: bool) -> None:
        with self.lock:
            self._unfinished.discard(lookup)
            if not graph_is_kept:  # Users often keep the loss, and with it the graph's hooks.
                lookup.call = None

    def lost(self, source: Source | None, error: BaseException) -> None:
        self.failure = self.failure or error
        self._notes.fault(
            error, "The delta tracker missed rows, and cannot be read until `clear()`."
        )

    def seal(self) -> None:
        """Bring every ledger's accounts up to date."""
        for change in self.events.changes():
            raise RuntimeError(
                f"{change} after the delta tracker attached, so rows were missed. "
                "Create the tracker after sharding, quantizing or resizing the model."
            )
        marked: dict[Table, list[Tensor]] = defaultdict(list)
        unfinished: dict[Table, list[Tensor]] = defaultdict(list)
        self._seals += 1
        try:
            self._wait_for_device()
            self.events.reads.collect(wait=True)
            self._learn_pairs(wait=True)
            for marks in self._marks.values():
                for table, ids in marks.take().items():
                    marked[table].append(ids)
            for lookup in self._unfinished:
                if lookup.call is not None and not is_freed(lookup.call.ids):
                    for table, ids in self._split(lookup.source(), lookup.call):
                        unfinished[table] += [ids] * table.trains
            for table, ledger in self._ledgers.items():
                ledger.seal(marked[table], unfinished[table])
            self._wait_for_device()
        except BaseException as error:
            self.failure = self.failure or error
            raise

    def _wait_for_device(self) -> None:
        """Lookups and a read may be on different streams, and each frees what the other used."""
        for stream in self._streams:
            torch.cuda.synchronize(stream.device)

    def check_children(self) -> None:
        for source in self.events.called_in_children(with_gradients=True):
            with suppress(Unreadable):
                if any(part.is_shared() for table in source.tables for part in table.parts()):
                    self.failure = Unseen("a forked process trains tables in shared memory")


def _beside_weights(source: Source, call: Call) -> Call:
    """Under `nn.DataParallel`, a replica's ids are on another GPU than the table."""
    weight = source.tables[0].parameter()
    if weight is None or not weight.is_cuda or weight.device == call.ids.device:
        return call
    lengths = None if call.lengths is None else beside(weight, call.lengths)
    return call._replace(ids=beside(weight, call.ids), lengths=lengths)


def _on_backward(router: weakref.ref[Router], lookup: _OpenLookup, gradients: Any) -> None:
    live = router()
    if live is not None:
        try:
            live.backward(lookup)
        except Exception as error:
            live.lost(None, error)
