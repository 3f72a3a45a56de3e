"""Finds where the model reads a table without a lookup: by ties, operations or gradients.

A tied output layer, a graph model and scoring against all items use a table's weight with no
lookup. `tables()` then has `read_directly` true and `exact` false, and a note says so.

- Findings call no row unused or untrained.
- `prune_plan` keeps the table whole with a warning, and refuses it in a `keep` dict or a budget.
  `despite_direct_reads=True` prunes it.
- `ModelDeltaTracker` reports every row that has a gradient.

Three things show it:

- Another module holds the same weight.
- An operation reads the weight while recviz is watching. It watches the 1st, 16th, 256th… call of
  the model, and of each of your modules that holds a table or a matrix. In their other methods, it
  watches from the first lookup on. Training and evaluation are counted apart. Compiled models are
  not watched, nor is torch's attention in eval mode, whose results watching would change.
- The first gradient reaches a row that was not looked up.

So a read outside the model's code is seen only by that gradient. `unused_rows` allows for that in
its advice.

## Lookups by function

A note names any parameter of 1,000 rows or more that is read by id and belongs to no embedding
module. `track(model, functional=True)` counts `F.embedding`, `F.embedding_bag`, `index_select` and
`weight[ids]`, on such matrices and on the tables' own weights. A matrix becomes a table at its
first lookup, named by its `state_dict` key.

Every torch function then passes through recviz, which costs it a few microseconds and bars
attention's quick path in evaluation. Lookups in compiled code, and of a computed copy or a slice of
a matrix, are not counted; nor are those of the weight of one of torch's own layers.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from recviz.model._adapters._base import Call, LooseMatrix, ModelTables, Source, Table
from recviz.model._adapters._torch import FunctionSource, ModuleTable
from recviz.model._guard import bookkeeping, has_gradients
from recviz.model._hooks import Callers, EagerHook, Mode, never_compiled_alone
from recviz.model._transfer import Transfer
from recviz.model._wiring import Wiring

# How many ids and calls of a source are kept while its tables' first gradients are awaited.
_MOST_IDS, _MOST_CALLS = 1 << 20, 256


def plain_weights(tables: Iterable[Table]) -> dict[Table, Tensor]:
    weights = ((t, t.parameter()) for t in tables if isinstance(t, ModuleTable) and t.held)
    return {t: w for t, w in weights if w is not None and type(w) in (Tensor, nn.Parameter)}


def _on_gradient(reads: weakref.ref[DirectReads], table: weakref.ref[Table], grad: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and (live := reads()) and (found := table()):
        live.gradient(found, grad)


class DirectReads:
    """Sets tables' `read_directly`.

    A gradient on a row that was not looked up is proof, wherever the weight was read. The first
    one is examined. If it says so, the second is too: the first may be of a pass before attaching.

    `on_rows(table, mask)` gets the rows with a gradient, in each backward pass of such a table.
    """

    def __init__(
        self,
        found: ModelTables,
        wiring: Wiring,
        on_rows: Callable[[Table, Tensor], None] | None = None,
    ) -> None:
        self._fail, self._pauses, self._on_rows = wiring.fail, wiring.pauses, on_rows
        weights = plain_weights(found.tables)
        self._handles: dict[Table, Any] = {}
        # How many more gradients to examine, and the verdicts on their way from a device.
        self._left: dict[Table, int] = {}
        self._coming: list[tuple[Table, Tensor, np.ndarray, Transfer]] = []
        self._sure: set[Table] = set()
        for table, weight in weights.items():
            if weight.requires_grad and not weight.is_meta and not table.hidden:
                self._left[table] = 2
                self._hook(table)
        self.ids: dict[Source, list[Tensor]] = {
            s: [] for s in found.sources if s.counts_rows and any(t in self._left for t in s.tables)
        }
        owners = {_place(weight): table for table, weight in weights.items()}
        for matrix in found.matrices:
            if (tied := owners.get(_place(matrix.values))) and not tied.hidden:
                self.found(tied)

    def _hook(self, table: Table) -> None:
        weight = table.parameter()
        if table not in self._handles and weight is not None and weight.requires_grad:
            hook = partial(_on_gradient, weakref.ref(self), weakref.ref(table))
            self._handles[table] = weight.register_hook(torch.utils.hooks.unserializable_hook(hook))

    def found(self, table: Table) -> None:
        table.read_directly = True
        self._sure.add(table)
        self._close([table])
        if self._on_rows:
            self._hook(table)

    def note(self, source: Source, call: Call) -> None:
        """For a source that is in `ids`."""
        kept = self.ids.get(source)
        if kept is None or not has_gradients():
            return
        if len(kept) < _MOST_CALLS and sum(map(len, kept)) <= _MOST_IDS:
            kept.append(call.ids.clone())
        else:
            self._close(source.tables)

    def _close(self, tables: Sequence[Table]) -> None:
        for table in tables:
            self._left.pop(table, None)
            if table in self._handles and not (self._on_rows and table.read_directly):
                self._handles.pop(table).remove()
        if not self._left:
            self.ids = {}

    def gradient(self, table: Table, gradient: Tensor | None) -> None:
        try:
            capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            if gradient is not None and not (capturing or self._pauses):
                with bookkeeping():
                    self._examine(table, gradient)
        except Exception as error:
            self._close([table])
            if self._on_rows and table.read_directly:
                self._fail(error)

    def _examine(self, table: Table, gradient: Tensor) -> None:
        self.collect(wait=False)
        noted = [some for source, ids in self.ids.items() if table in source.tables for some in ids]
        if gradient.is_sparse and noted and not table.read_directly:  # Only lookups give these.
            return self._close([table])
        if gradient.is_sparse:
            rows = torch.zeros(len(gradient), dtype=torch.bool, device=gradient.device)
            rows.index_fill_(0, gradient._indices()[0], True)
        else:
            rows = gradient.any(dim=1)
        if self._left.get(table):
            self._left[table] -= 1
            ids = [some.to(rows.device, torch.int64) for some in noted]
            transfer = Transfer()
            self._coming.append((table, rows, transfer.start(_verdict(rows, ids)), transfer))
            self.collect(wait=False)
        elif self._on_rows:
            self._on_rows(table, rows)

    def last_transfer(self) -> Transfer:
        """Once this is done, `collect` takes every verdict."""
        return next((each[-1] for each in self._coming[-1:]), Transfer())

    def collect(self, wait: bool) -> None:
        """Take the verdicts that have arrived."""
        while self._coming and (wait or self._coming[0][-1].is_done()):
            table, rows, verdict, transfer = self._coming.pop(0)
            if not transfer.wait():
                continue
            unexplained, ungraded = verdict.tolist()
            table.ungraded_row = None if ungraded < 0 else ungraded
            table.read_directly = bool(unexplained) or table in self._sure
            if table.read_directly and self._on_rows:
                self._on_rows(table, rows)
            if not (unexplained and self._left.get(table)):
                self._close([table])

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()


def _verdict(rows: Tensor, ids: list[Tensor]) -> Tensor:
    """Whether any of the `rows` with a gradient is not among the ids; and a row with none, or -1.

    That row is the ids' median, as any row that takes over half of them is.
    """
    if not sum(map(len, ids)):
        return torch.stack([some := rows.any().long(), some * 0 - 1])
    looked_up = torch.cat(ids).clamp_(0, len(rows) - 1)
    middle = looked_up.median().view(1)
    ungraded = middle.masked_fill(rows[middle] | ~rows.any(), -1)
    return torch.cat([rows.index_fill(0, looked_up, False).any().long().view(1), ungraded])


def _place(values: Any) -> int:
    """Equal for tensors that are tied, by identity or by memory."""
    return (type(values) in (Tensor, nn.Parameter) and values.data_ptr()) or id(values)


_OURS = str(Path(__file__).parents[1] / "_").removesuffix("_")
# The frame that `torch.compile` puts around what it runs.
_COMPILED = "compile_wrapper" if torch.__version__ >= "2.8" else "_fn"
_LOOKUPS = (functional.embedding, functional.embedding_bag)
_INDEXING = (Tensor.__getitem__, Tensor.index_select, torch.index_select)
_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "einsum", "t")
# These take no values from a tensor, or take them from their first argument alone.
_FROM_FIRST = ("to", "type_as", "expand_as", "view_as", "reshape_as")
# A matrix with fewer rows is not worth a note.
_LARGE = 1000
# How many frames up from a lookup the model's method may be.
_DEPTH = 32


class _FunctionWatch(Mode):
    def __init__(self, operations: Operations) -> None:
        super().__init__()
        # A thread's stack of modes must not keep a model alive.
        self._operations = weakref.ref(operations)

    @never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_dynamo_compiling() and (operations := self._operations()):
            operations.saw(func, args, kwargs or {}, result)
        return result


class _AtReturn:
    """As a frame's trace function it is never called, and is freed when the frame returns."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self, *event: object) -> None:
        """In case a debugger starts."""

    def __del__(self) -> None:
        if hasattr(self, "_action"):  # Ctrl-C can come before `__init__`.
            self._action()


def _methods(modules: Iterable[nn.Module]) -> set[CodeType]:
    """Those that are not torch's, nor a `forward`, such as `calculate_loss`."""
    kinds = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    namespaces = (vars(kind) for kind in kinds if not kind.__module__.startswith("torch."))
    functions = (f for names in namespaces for name, f in names.items() if name != "forward")
    return {
        inspect.unwrap(f).__code__
        for f in functions
        if inspect.isfunction(f) and inspect.isfunction(inspect.unwrap(f))
    }


def _frames() -> Iterator[FrameType]:
    """Above the caller's own, which would keep itself and all of these alive by naming itself."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_compiled() -> bool:
    return any(frame.f_code.co_name == _COMPILED for frame in _frames())


class Operations:
    """Each of the model's own modules is watched in its 1st, 16th, 256th… call of each kind.

    So is the rest of any other method of theirs that makes a lookup.

    With `counted`, lookups by function are counted as well, and so all operations are watched.
    """

    def __init__(
        self,
        found: ModelTables,
        reads: DirectReads,
        wiring: Wiring,
        say: Callable[[str], None] | None = None,
        counted: Callable[[FunctionSource, Any], None] | None = None,
    ) -> None:
        """`say` takes notes, and `counted(source, result)` what a counted function returned."""
        self._found, self._reads, self._say, self._counted = found, reads, say, counted
        self._mode, self._callers, self._fail = _FunctionWatch(self), Callers(), wiring.fail
        self._pauses = wiring.pauses
        self._find_weights()
        self._hooks = {
            source.tables[0]: (source, wiring.lookup_hook(source))
            for source in found.sources
            if isinstance(source, FunctionSource)
        }
        # Aliases of weights, such as `.data`, for as long as the watched call lasts.
        self._views: dict[int, tuple[Table, Tensor]] = {}
        self._calls: dict[tuple[int, bool, bool], int] = {}
        self._watched: dict[int, object] = {}
        large = (m for m in self._others.values() if len(m.values) >= _LARGE)
        self._is_on = bool(
            self._tables or (say and any(type(m.module) is not nn.Linear for m in large))
        )
        for module in found.readers if self._is_on else ():
            hooks = (EagerHook(partial(act, module), wiring) for act in (self._enter, self._leave))
            wiring.around(module, *hooks)
        self._methods = _methods(found.readers) if self._is_on else set()
        wiring.undo.append(self._close)
        wiring.modes.append(self._mode)
        # Whoever pushed a mode before this one would pop this one in its place.
        self._lasts = bool(counted) and not torch._C._len_torch_function_stack()
        self._thread = get_ident()
        if self._lasts:
            self._mode.push()
            weakref.finalize(self, self._mode.remove)

    def _find_weights(self) -> None:
        """By their ids, which must be checked: a weight may have been replaced and freed."""
        found = self._found
        self._tables = {id(weight): table for table, weight in plain_weights(found.tables).items()}
        others = (m for m in found.matrices if m.values is not None)
        self._others = {id(m.values): m for m in others if id(m.values) not in found.owners}

    def _enter(self, module: nn.Module, _: object) -> None:
        if self._is_on and self._begin(module, module.training):
            self._callers.enter()

    def part_called(self, training: bool) -> None:
        """A table's module was called, and not by a call of the model."""
        if not self._methods:
            return
        inside = list(
            filter(lambda frame: frame.f_code in self._methods, islice(_frames(), _DEPTH))
        )
        depth = torch._C._len_torch_function_stack()
        # Whoever pushed a mode before this one would pop this one in its place.
        is_free = all(isinstance(torch._C._get_function_stack_at(at), Mode) for at in range(depth))
        if not (inside and is_free):
            return
        frame, earlier = inside[-1], inside[-1].f_trace
        if isinstance(earlier, (_AtReturn, type(None))) and self._begin(frame.f_code, training):
            self._callers.frames[get_ident()] = None
            frame.f_trace = _AtReturn(partial(self._leave, frame.f_code, earlier))

    def _begin(self, subject: object, training: bool) -> bool:
        """Start to watch a call of this module or method, if one is due."""
        if self._watched.get(thread := get_ident()) is not None:
            if self._callers.has_this_thread():
                return False
            self._stop()  # It was interrupted.
        kind = id(subject), training, torch.is_grad_enabled()
        calls = self._calls[kind] = self._calls.get(kind, 0) + 1
        is_due = not calls & (calls - 1) and calls.bit_length() % 4 == 1
        # Attention has a quicker path for evaluation, with other results, that any mode bars.
        is_barred = self._found.is_compiled or (self._found.attends and not training)
        if not self._counted and (is_barred or not is_due):
            return False
        if _is_compiled():
            if self._counted and self._say:
                self._say("`functional=True` counts no lookup in compiled code. Run it eagerly.")
            return False
        if is_due:
            self._find_weights()
        self._watched[thread] = subject
        self._mode.push()
        return True

    def _leave(self, subject: object, _: object) -> None:
        if self._watched and self._watched.get(get_ident()) is subject:
            self._stop()

    def _stop(self) -> None:
        self._watched.pop(get_ident(), None)
        self._callers.leave()
        self._views.clear()
        if not (self._lasts and get_ident() == self._thread):
            self._mode.remove()

    def _close(self) -> None:
        self._is_on = self._lasts = False
        self._methods.clear()
        self._stop()

    def saw(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if func is Tensor.backward or func is torch.autograd.backward:
            self._callers.leave()  # A method may hold the whole loop, and optimizers read weights.
        is_values = isinstance(result, (Tensor, tuple)) and type(result) is not torch.Size
        if not self._is_on or not is_values or self._pauses:
            return
        try:
            for place, given in enumerate((*args, *kwargs.values())):
                for value in given[:1024] if type(given) in (list, tuple) else (given,):
                    key = id(value)
                    if (table := self._tables.get(key)) and table.parameter() is value:
                        self._read(table, place, func, args, kwargs, result)
                    elif key in self._views:
                        self._read(self._views[key][0], place, func, args, kwargs, result)
                    elif (matrix := self._others.get(key)) and matrix.values is value:
                        self._mention(matrix, func in _LOOKUPS or _picks_rows(func, args))
        except Exception as error:
            self._is_on = False
            self._fail(error)

    def _read(self, table: Table, place: int, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        is_lookup = func in _LOOKUPS or (
            not place and _picks_rows(func, args) and args[0].dim() == 2
        )
        if (not is_lookup and (table.read_directly or not self._watched)) or not isinstance(
            out[0] if isinstance(out, tuple) and out else out, Tensor
        ):
            return
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        inside, past_ours = False, False
        for frame in _frames():
            code = frame.f_code
            if code.co_name == "_call_impl":
                inside |= self._is_module_of(table, frame.f_locals["self"])
            elif past_ours and code.co_name != "__torch_function__" and _is_not_the_models(code):
                return
            past_ours |= code.co_name == "__torch_function__"
        if inside and name not in _PRODUCTS:  # Its module may scale or mask it before a lookup.
            return
        if is_lookup and table in self._hooks and self._counted:
            source, hook = self._hooks[table]
            hook.run(source.read_function, func, args, kwargs)
            self._counted(source, out)
        elif name in ("data", "detach") or (
            name == "__getitem__" and out.dim() < 2 and out._is_view()
        ):
            self._views[id(out)] = table, out
        elif self._callers.has_this_thread() and _takes_values(name, place):
            if table.hidden:
                table.read_directly = True
            else:
                self._reads.found(table)

    def _is_module_of(self, table: Any, module: nn.Module) -> bool:
        """Or a replica of that, which shares its hooks."""
        is_owner = self._found.owners.get(id(module)) is table
        is_replica = getattr(module, "_is_replica", False)
        return is_owner or (is_replica and module._forward_hooks is table.module._forward_hooks)

    def _mention(self, matrix: LooseMatrix, is_lookup: bool) -> None:
        is_large = len(matrix.values) >= _LARGE and isinstance(matrix.values, nn.Parameter)
        if self._say and is_lookup and is_large:
            rows, dim = matrix.values.shape
            mend = "Hold it in an nn.Embedding" if self._counted else "Pass `functional=True`"
            self._say(
                f"{matrix.name!r}, of {rows:,} × {dim:,}, is read by id but is not an embedding "
                f"module's, so it is not tracked. {mend} to count its lookups."
            )


def _is_not_the_models(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS) or code.co_name == _COMPILED


def _picks_rows(func: Any, args: Any) -> bool:
    if func not in _INDEXING or len(args) < 2:
        return False
    if func is not Tensor.__getitem__:
        return bool(args[1] == 0)
    index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    return isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32)


def _takes_values(name: str, place: int) -> bool:
    writes = name.endswith("_") and not name.endswith("__") and not place
    shapes = name.startswith("new") or name.endswith("_like") or (name in _FROM_FIRST and place)
    return not (writes or shapes or name == "grad")
