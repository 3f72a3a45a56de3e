"""One stream of events from a model, for either tracker. `_steps.py` says what each event is."""

from __future__ import annotations

import itertools
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from threading import Lock, get_ident
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.optim.optimizer import register_optimizer_step_post_hook

from recviz.model._adapters import outdated
from recviz.model._adapters._base import Call, ModelTables, Source, Table
from recviz.model._adapters._torch import FunctionSource, PlainSource
from recviz.model._direct import DirectReads, Operations
from recviz.model._guard import has_gradients
from recviz.model._hooks import Callers, EagerHook, Hook, never_compiled_alone
from recviz.model._steps import Backward, Begin, End, Event, Freed, HasGraph, Leave, OptimizerStep
from recviz.model._walk import unwrap
from recviz.model._wiring import Wiring

_LEAVE = Leave()
_streams: weakref.WeakSet[ModelEvents] = weakref.WeakSet()
_optimizer_hooks: list[Any] = []


class Listener(Protocol):
    def hear(self, event: Event) -> None:
        """Any event but a lookup."""

    def lookup(self, source: Source, call: Call, has_gradients: bool, is_early: bool) -> None: ...

    def lost(self, source: Source | None, error: Exception) -> None:
        """A call of `source` went unrecorded. Must not raise."""

    def forked(self) -> None:
        """This is a child process."""

    def wait_for_readers(self) -> None:
        """Return once the reads of weights that other threads have begun are over."""


class _GraphWatch:
    """Autograd's nodes own this, so it lives as long as a backward pass can reach them."""

    __slots__ = ("__weakref__", "_events", "_serial")

    def __init__(self, events: ModelEvents, serial: int) -> None:
        # A model may hold its graph in a cycle that Python cannot collect.
        self._events: Callable[[], ModelEvents | None] = weakref.ref(events)
        self._serial = serial

    def _tell(self, kind: type[Backward | Freed]) -> None:
        if (events := self._events()) is not None:
            self._events = type(None)
            events.graph_ended(kind(self._serial))

    def __call__(self, gradients: Any) -> None:
        self._tell(Backward)

    def __del__(self) -> None:
        if hasattr(self, "_serial"):  # Ctrl-C can come before `__init__`.
            self._tell(Freed)


class ModelEvents:
    """Hooks a model, and tells the listener what it does."""

    def __init__(
        self, model: nn.Module, found: ModelTables, sources: Sequence[Source], listener: Listener
    ) -> None:
        self._found, self._sources, self.listener = found, list(sources), listener
        self.root = weakref.ref(root := unwrap(model))
        self.manual = self.is_child = False
        # The threads that are inside a call of the model.
        self.callers = Callers()
        # This pass's serial number and graph, and the sources that have run in it, with None for
        # the whole model. It is over once it has trained.
        self._serials, self._serial = itertools.count(), -1
        self._graph: Callable[[], _GraphWatch | None] = type(None)
        self._ran: set[Source | None] = set()
        self._is_over, self._has_gradients = True, False
        # `nn.DataParallel` calls a replica of the model on each device, from a thread of its own.
        # The replica that began this pass, and the one that each thread is in.
        self._first_replica: Callable[[], nn.Module | None] = type(None)
        self.replicas: dict[int, int] = {}
        self._joining = Lock()
        # The sources and threads whose output is yet to come, of a lookup with gradients.
        self._due: set[tuple[Source, int]] = set()
        # The pass at each optimizer's last step; None for another model's optimizer.
        self._optimizers: weakref.WeakKeyDictionary[Any, int | None] | None = None
        # A byte for each source, which a forked process sets when it calls that.
        self._called_in_child = mmap.mmap(-1, len(sources) + 1)
        self.wiring = Wiring(sources, self._lookup, listener.lost)
        self._optimizer_hook = EagerHook(self._updated, self.wiring)
        # As a hook, the user's `step()` also works inside compiled code.
        self.end_step = partial(Hook(self._end_step, self.wiring), None, ())
        self.end_training_step = partial(Hook(partial(self._end_step, True), self.wiring), None, ())
        hooked = [source for source in sources if not isinstance(source, FunctionSource)]
        # A bare table needs no hooks to tell its passes apart, and its calls are the cheapest.
        self._is_bare = [(type(s), s.module) for s in hooked] == [(PlainSource, root)]
        self._is_bare &= not isinstance(model, nn.DataParallel)
        if not self._is_bare:
            self.wiring.bracket(root, self._enter, self._leave)
        _streams.add(self)

    def follow_outputs(self, action: Callable[[Source, list[Any]], None] | None = None) -> None:
        """Give `action` the autograd nodes of each lookup. By default, tell of their graph."""
        self._on_nodes = action or self._watch_graph
        for source in self._sources:
            trains = source.counts_rows and any(table.trains for table in source.tables)
            if trains and not isinstance(source, FunctionSource):
                self.wiring.after_lookup(source, self._due, self._output)

    def find_direct_reads(
        self,
        on_gradient: Callable[[Table, Tensor], None] | None = None,
        say: Callable[[str], None] | None = None,
        functional: bool = False,
    ) -> None:
        """See DirectReads and Operations."""
        self.reads = DirectReads(self._found, self.wiring, on_gradient)
        self.wiring.undo.append(self.reads.remove)
        counted = self._output if functional else None
        self._operations = Operations(self._found, self.reads, self.wiring, say, counted)

    def hear_optimizers(self, ends_steps: Any) -> None:
        """Any with the model's parameters. The one that `ends_steps` may be None."""
        self._optimizers = weakref.WeakKeyDictionary()
        if not _optimizer_hooks:
            _optimizer_hooks.append(register_optimizer_step_post_hook(_after_any_step))
        if ends_steps is not None:
            self.wiring.undo.append(_after_step(ends_steps, Hook(self._optimized, self.wiring)))

    def _begin(self, whole: bool) -> None:
        serial = next(self._serials)
        self.listener.hear(Begin(serial, whole))
        self._serial, self._graph, self._is_over, self._has_gradients = (
            serial,
            type(None),
            False,
            False,
        )
        self._ran.clear()

    def start_over(self) -> None:
        """The next lookup begins a pass."""
        self._is_over = True
        self._ran.clear()

    def _enter(self, module: nn.Module | None) -> None:
        if getattr(module, "_is_replica", False):
            self._join(module)
        else:
            self._begin(whole=True)
        self._ran.add(None)
        self.callers.enter()
        self.wiring.stay_last()

    def _join(self, replica: Any) -> None:
        """The replicas of one batch are one pass. They are made together, and freed together."""
        with self._joining:
            if self._is_over or self._first_replica() is None:
                self._first_replica = weakref.ref(replica)
                self._begin(whole=True)
            self.replicas[get_ident()] = id(replica)

    def _leave(self) -> None:
        self.callers.leave()
        if self.replicas:
            self.replicas.pop(get_ident(), None)
        self.listener.hear(_LEAVE)

    def _lookup(self, source: Source, call: Call) -> None:
        is_early, with_gradients = source.runs_ahead and not self.manual, has_gradients()
        if self.is_child:
            self._called_in_child[self._sources.index(source)] |= 1 + 2 * with_gradients
        if not is_early:
            may_begin = self._is_over or source in self._ran
            if may_begin and not (self._ran and self.callers.frames and self.callers.has_any()):
                self._begin(whole=self._is_bare)
                if not self._is_bare:
                    self._operations.part_called(call.training)
            self._ran.add(source)
            self._has_gradients |= with_gradients
        if with_gradients:
            self._due.add((source, get_ident()))
        if source in self.reads.ids:
            self.reads.note(source, call)
        self.listener.lookup(source, call, with_gradients, is_early)
        if self._is_bare and not with_gradients:
            self.listener.hear(_LEAVE)

    def _output(self, source: Source, output: Any) -> None:
        self._due.discard((source, get_ident()))
        # A compiled lookup leaves its source there, and a tracer may be the next to call it.
        if not isinstance(output, Proxy):
            values = (each for each in source.outputs(output) if isinstance(each, Tensor))
            if nodes := [each.grad_fn for each in values if each.grad_fn is not None]:
                self._on_nodes(source, nodes)

    def _watch_graph(self, source: Source, nodes: list[Any]) -> None:
        if not self._has_gradients:
            return
        if (graph := self._graph()) is None:
            self._graph = weakref.ref(graph := _GraphWatch(self, self._serial))
            self.listener.hear(HasGraph(self._serial))
        for node in nodes:
            node.register_prehook(graph)

    def graph_ended(self, event: Backward | Freed) -> None:
        self._is_over |= type(event) is Backward and event.serial == self._serial
        self.listener.hear(event)

    def _end_step(self, of_training: bool = False) -> None:
        self.manual = True
        self.start_over()
        self.listener.hear(End(of_training))

    def _reads_directly(self) -> bool:
        return any(table.read_directly for table in self._found.tables)

    def _optimized(self) -> None:
        self.listener.hear(OptimizerStep(None))
        if self._ran or self._reads_directly():  # A subclass's step may run the hooks twice.
            self._end_step(of_training=True)

    def _updated(self, optimizer: Any) -> None:
        known = self._optimizers
        if known is None:
            return
        if optimizer not in known:
            known[optimizer] = -1 if self._meet(optimizer) else None
        if known[optimizer] is not None:
            is_idle = known[optimizer] == self._serial and self._reads_directly()
            if is_idle and not self.manual:  # That is a step, which another optimizer is part of.
                self._serial = next(self._serials)
                self.start_over()
            known[optimizer] = self._serial
            self._is_over |= self._has_gradients
            self.listener.hear(OptimizerStep(id(optimizer), is_idle))

    def _meet(self, optimizer: Any) -> bool:
        """Note what it does to the tables. Returns whether it has any of the model's parameters."""
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        for table in () if _inner(optimizer) else self._found.tables:
            if group := groups.get(id(table.parameter())):
                name = type(optimizer).__name__
                momentum = group.get("momentum") or next(iter(group.get("betas") or ()), 0)
                sparse = name == "SparseAdam"
                table.updater = name, bool(momentum) and not sparse, bool(group.get("weight_decay"))
                table.group = group
                table.note_rate()
        model = self.root()
        return model is not None and any(id(p) in groups for p in model.parameters())

    def called_in_children(self, with_gradients: bool = False) -> list[Source]:
        """The sources that forked processes have called since the last time."""
        called, shared = [], self._called_in_child
        for place, flags in enumerate(shared[:] if not self.is_child else b""):
            if flags:
                shared[place] = 0
                called += [self._sources[place]] * (flags > with_gradients)
        return called

    def changes(self) -> dict[str, list[Table]]:
        """What has been replaced or resized since attaching, in words, with its tables."""
        return outdated(self.root(), self._found)

    def remove(self) -> None:
        self._optimizers = None
        _streams.discard(self)
        if _optimizer_hooks and all(events._optimizers is None for events in _streams):
            _optimizer_hooks.pop().remove()
        modules: Iterable[Any] = (self.root(), *(source.module for source in self._sources))
        self.wiring.remove([module for module in modules if module is not None])


def streams_of(model: nn.Module) -> list[ModelEvents]:
    """Those that watch any part of it."""
    modules = set(nn.Module.modules(model))
    return [
        events
        for events in list(_streams)
        if events.root() in modules or not modules.isdisjoint(events._found.holders())
    ]


@never_compiled_alone
def _after_any_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for events in list(_streams):
            events._optimizer_hook(None, (), optimizer)


def _after_fork() -> None:
    for events in _streams:
        events.is_child = True
        events.listener.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _inner(optimizer: Any) -> Any:
    """The optimizer inside one of TorchRec's, Lightning's or Accelerate's wrappers, or None."""
    attributes = vars(optimizer)
    return attributes.get("optimizer") or attributes.get("_optimizer") or attributes.get("_optims")


def _after_step(optimizer: Any, hook: Hook) -> Callable[[], None]:
    """Run `hook` after each of its steps. Returns what undoes that."""
    if getattr(type(optimizer).step, "hooked", False):
        return optimizer.register_step_post_hook(hook).remove  # type: ignore[no-any-return]
    if hasattr(_inner(optimizer), "step"):
        return _after_step(_inner(optimizer), hook)
    real, was_set = optimizer.step, "step" in vars(optimizer)  # A fused optimizer has no hooks.

    def step(_: Any, *args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        hook(None, ())
        return result

    def undo() -> None:
        if optimizer.step is ours:
            setattr(optimizer, "step", real) if was_set else delattr(optimizer, "step")

    optimizer.step = ours = MethodType(step, optimizer)
    return undo
