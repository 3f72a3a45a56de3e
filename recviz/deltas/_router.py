"""Routes a model's lookups to the ledgers, and follows each to the update that it causes.

A read can fall between a lookup and its update. Three things then bring the row back:

- A backward pass that reaches a lookup made before the last read notes its rows again.
- Rows with a gradient that the optimizer has not applied are watched for change (see Ledger).
- So are this step's rows whose backward pass cannot be hooked, as in compiled code.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recviz.deltas._ledger import Ledger
from recviz.model import Call, Found, Notes, Source, Table, bookkeeping, outdated, unwrap
from recviz.model._clock import Clock
from recviz.model._hooks import Hook
from recviz.model._wiring import Wiring


class _Lookup:
    """One call's ids, by ledger."""

    def __init__(self, ids: list[tuple[Ledger, Tensor]], seal: int | None) -> None:
        self.ids = ids
        # How many seals there had been when the ids were noted; None if they were not.
        self.seal = seal


class Router:
    def __init__(
        self, model: nn.Module, found: Found, ledgers: Mapping[Table, Ledger], include_eval: bool
    ) -> None:
        self.lock = threading.RLock()
        # Why some rows went unrecorded, if any did.
        self.failure: BaseException | None = None
        self._found = found
        self._ledgers = ledgers
        self._include_eval = include_eval
        self._notes = Notes()
        self._clock = Clock()
        self._seals = 0
        self._unfinished: set[_Lookup] = set()
        self._latest: dict[tuple[Source, int], _Lookup] = {}
        self.step = partial(Hook(self._step, partial(self.lost, None)), None, ())
        root = unwrap(model)
        self._root = weakref.ref(root)
        sources = [
            s for s in found.sources if s.counts_rows and any(t in ledgers for t in s.tables)
        ]
        self._wiring = Wiring(sources, self)
        self._wiring.bracket(root, self._enter, self._clock.callers.leave)
        for source in sources:
            if any(table.trains for table in source.tables):
                self._wiring.after(source.module, partial(self._hook_backward, source))

    def _step(self) -> None:
        with self.lock:
            self._clock.advance()
            self._unfinished.clear()
            self._latest.clear()

    def _enter(self) -> None:
        with self.lock:
            if self._clock.repeats(None):
                self._step()
            self._clock.ran.add(None)
            self._clock.callers.enter()
            self._wiring.stay_last()

    def lookup(self, source: Source, call: Call) -> None:
        with self.lock, bookkeeping():
            if self._clock.repeats(source):
                self._step()
            self._clock.ran.add(source)
            lookup = _Lookup(self._route(source, call), None)
            self._latest[source, threading.get_ident()] = lookup
            if call.training or self._include_eval:
                self._note(lookup)
                self._unfinished.add(lookup)
                return
            for ledger, ids in lookup.ids:
                if ledger.table.rewrites or not ledger.table.trains:
                    ledger.add(ids)

    def _route(self, source: Source, call: Call) -> list[tuple[Ledger, Tensor]]:
        """Each ledger's ids, with -1 for padding.

        They are not copied: until its backward pass, the model itself needs them unchanged.
        """
        sizes, routed = list(call.ids_per_key()), []
        by_key = call.ids[: sum(sizes)].split_with_sizes(sizes) if sizes[1:] else (call.ids,)
        for position, _, tables in source.routes(call.keys):
            ids = by_key[position]
            if source.padding is not None:
                ids = ids.masked_fill(ids == source.padding, -1)
            routed += [(self._ledgers[table], ids) for table in tables]
        return routed

    def _note(self, lookup: _Lookup) -> None:
        for ledger, ids in lookup.ids:
            if lookup.seal != self._seals:
                ledger.add(ids)
            ledger.expect_update()
        lookup.seal = self._seals

    def _hook_backward(self, source: Source, output: Any) -> None:
        with self.lock:
            lookup = self._latest.pop((source, threading.get_ident()), None)
            if lookup is None:
                return
            nodes = {getattr(values, "grad_fn", None) for values in source.outputs(output)} - {None}
            for node in nodes:
                # The graph owns the lookup from here, so an abandoned graph frees it.
                node.register_prehook(partial(_on_backward, weakref.ref(self), lookup))  # type: ignore[union-attr]
                self._unfinished.discard(lookup)

    def backward(self, lookup: _Lookup) -> None:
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

    def _finish(self, lookup: _Lookup, graph_is_kept: bool) -> None:
        with self.lock:
            self._unfinished.discard(lookup)
            if not graph_is_kept:  # Users often keep the loss, and with it the graph's hooks.
                lookup.ids = []

    def lost(self, source: Source | None, error: BaseException) -> None:
        self.failure = self.failure or error
        self._notes.fault(error, "The delta tracker has missed rows, and will refuse to be read.")

    def seal(self) -> None:
        """Bring every ledger's accounts up to date."""
        for change in outdated(self._root(), self._found):
            raise RuntimeError(
                f"{change} after the delta tracker attached, so rows were missed. "
                "Create the tracker after sharding, quantizing or resizing the model."
            )
        unfinished: dict[Ledger, list[Tensor]] = {ledger: [] for ledger in self._ledgers.values()}
        for lookup in self._unfinished:
            for ledger, ids in lookup.ids:
                if ledger.table.trains:
                    unfinished[ledger].append(ids)
        self._seals += 1
        for ledger, waiting in unfinished.items():
            try:
                ledger.seal(waiting)
            except BaseException as error:
                self.failure = self.failure or error
                raise

    def unhook(self) -> None:
        self._wiring.remove()


def _on_backward(router: weakref.ref[Router], lookup: _Lookup, gradients: Any) -> None:
    live = router()
    if live is not None:
        try:
            live.backward(lookup)
        except Exception as error:
            live.lost(None, error)
