"""Hooks that report a model's calls, and stay out of its traces and errors."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Container, Sequence
from functools import partial
from importlib import import_module
from threading import get_ident
from types import FrameType
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import FakeTensor
from torch.fx import _symbolic_trace
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from recviz.model._adapters._base import Call, Source, Unseen

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SEPARATOR = "\x1f"
_is_fx_tracing = getattr(_symbolic_trace, "is_fx_symbolic_tracing", _symbolic_trace.is_fx_tracing)
_functorch = torch._C._functorch
_serials = itertools.count()
_hooks: WeakValueDictionary[int, Hook] = WeakValueDictionary()


def _is_real() -> bool:
    """False while a checkpoint replays the forward pass, and while the model is being traced."""
    return not (
        torch._C._current_graph_task_id() != -1
        or _is_fx_tracing()
        or torch._C._is_tracing()
        or torch.compiler.is_exporting()
    )


def _is_traced_for_export() -> bool:
    """For code that Dynamo traces. Up to torch 2.11, `is_exporting` is always true there."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return bool(torch.compiler.is_exporting() or tracer.export)


# This is `assume_constant_result`, which would import Dynamo: it runs the function as it traces.
_is_traced_for_export._dynamo_marked_constant = True  # type: ignore[attr-defined]

# A replayed CUDA graph would skip the operator.
_TAGS: Any = (
    {"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)


@torch.library.custom_op("recviz::observe", mutates_args=(), **_TAGS)
def _observe(
    serial: Tensor,
    grad_enabled: bool,
    keys: str,
    ids: Tensor | None,
    lengths: Tensor | None,
    strides: Sequence[int],
    training: bool,
    weights: Tensor | None,
    examples: int,
    raw: Tensor | None,
) -> None:
    """Carries a Call out of a compiled graph, which cannot hold Python's side effects."""
    hook = _hooks.get(int(serial))
    if hook is not None:
        # The ids are copied because the graph may reuse their memory.
        names = tuple(keys.split(_SEPARATOR))
        call = (
            None
            if ids is None
            else Call(names, ids.clone(), lengths, strides, training, weights, examples, None, raw)
        )
        with torch.set_grad_enabled(grad_enabled):
            hook.run(lambda: call)


_observe.register_fake(lambda *args: None)
# Without a declared effect, the compiler drops an operator that returns nothing.
if hasattr(_observe, "register_effect"):
    _observe.register_effect(torch._library.effects.EffectType.ORDERED)
else:  # Before torch 2.10.
    _effects = import_module("torch._higher_order_ops.effects")
    _effects._register_effectful_op(_observe._opoverload, _effects._EffectType.ORDERED)


def never_compiled_alone(function: _Function, nor_its_calls: bool = True) -> _Function:
    """Dynamo may inline `function` in a model's graph, but otherwise leaves it to Python.

    Compiled as a frame of its own, a hook would use up one of the few recompilations that torch
    allows for each module that it is on.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if nor_its_calls else usual)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


class HookGroup(Protocol):
    """What one tracker's hooks share. While there are any `pauses`, they report nothing."""

    pauses: set[object]
    lost: Callable[[Source | None, Exception], None]


class Hook:
    """Calls `action` when a module runs. It never raises."""

    def __init__(
        self, action: Callable[..., Any], group: HookGroup, source: Source | None = None
    ) -> None:
        self._action, self._pauses, self._fail = action, group.pauses, partial(group.lost, source)
        serial = next(_serials)
        _hooks[serial] = self
        # A tensor, so that blocks which differ only in their hooks share one compiled graph.
        with torch.inference_mode(False):
            self._serial = torch.tensor(serial, device="cpu")

    @never_compiled_alone
    def __call__(self, module: nn.Module | None, args: Any, extra: Any = None) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.run(self._read, args, extra)
        else:
            self._send_without_ids()

    def _send_without_ids(self) -> None:
        if not _is_traced_for_export():
            _observe(self._serial, False, "", None, None, [], False, None, 0, None)

    def _read(self, args: Any, extra: Any) -> Call | None:
        return None

    def _deliver(self, call: Call | None) -> None:
        self._action()

    def _captured(self) -> None:
        """Called in place of the action, whose operations a CUDA graph would record."""

    def run(self, read: Callable[..., Call | None], *inputs: Any) -> None:
        try:
            if self._pauses or not _is_real():
                return
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self._captured()
                return
            if not torch._C._len_torch_dispatch_stack():
                self._deliver(read(*inputs))
                return
            # Selective checkpointing would save recviz's results, and replay them as the model's.
            with _disable_current_modes():
                self._deliver(read(*inputs))
        except Exception as error:
            self._fail(error)


def _unwrapped(value: Any) -> Any:
    """A tensor without the wrappers that `torch.func` puts around it."""
    while isinstance(value, Tensor) and _functorch.is_functorch_wrapped_tensor(value):
        if _functorch.is_batchedtensor(value):
            raise Unseen("its ids were batched by torch.vmap")
        value = _functorch.get_unwrapped(value)
    return value


class Callers:
    """The threads that are inside one module's call.

    Ctrl-C skips the hook that would `leave`, so a thread is checked against its own stack.
    """

    def __init__(self) -> None:
        self.frames: dict[int, FrameType | None] = {}

    def enter(self, _module: object = None) -> None:
        frame: FrameType | None = sys._getframe(1)
        for _ in range(4):  # Up to the hook, whose caller runs the module. Compiled code has none.
            if frame is None or frame.f_code.co_name == "__call__":
                break
            frame = frame.f_back
        hooked = frame is not None and frame.f_code.co_filename == __file__
        self.frames[get_ident()] = frame.f_back if frame is not None and hooked else None

    def leave(self) -> None:
        self.frames.pop(get_ident(), None)

    def was_interrupted(self) -> bool:
        """Whether this thread entered, and is no longer inside."""
        entered = self.frames.get(get_ident())
        frame: FrameType | None = sys._getframe(1) if entered is not None else None
        while frame is not None and frame is not entered:
            frame = frame.f_back
        return frame is not entered

    def has_this_thread(self) -> bool:
        if self.was_interrupted():
            self.leave()
        return get_ident() in self.frames

    def has_any(self) -> bool:
        return bool(self.frames) and (self.has_this_thread() or bool(self.frames))


class LookupHook(Hook):
    """Hands a source's calls to `action`, unless a source that covers it is the caller."""

    def __init__(
        self,
        source: Source,
        action: Callable[[Source, Call], None],
        group: HookGroup,
        covering: Callers | None,
    ) -> None:
        super().__init__(partial(action, source), group, source)
        self._source = source
        self._covering = covering
        # On the path of every call, where each Python frame costs a microsecond.
        self._read_call = self._read if source.reads_output else source.read

    @never_compiled_alone
    def __call__(self, module: nn.Module | None, args: Any, extra: Any = None) -> None:
        if torch.compiler.is_dynamo_compiling():
            self.send(self._read(args, extra))
        elif self._covering is None or not self._covering.has_this_thread():
            self.run(self._read_call, args, extra)

    def send(self, call: Call | None) -> None:
        if call is not None and not _is_traced_for_export():
            keys, strides = _SEPARATOR.join(call.keys), list(call.strides)
            weights = None if call.weights is None else call.weights.detach()
            _observe(
                self._serial,
                torch.is_grad_enabled(),
                keys,
                call.ids,
                call.lengths,
                strides,
                call.training,
                weights,
                call.examples,
                call.raw,
            )

    def _captured(self) -> None:
        raise Unseen("it was captured in a CUDA graph, whose replays run no hooks")

    def _read(self, args: Any, extra: Any) -> Call | None:
        source = self._source
        return source.read((extra,), {}) if source.reads_output else source.read(args, extra)

    def _deliver(self, call: Call | None) -> None:
        if call is None or (self._covering is not None and self._covering.has_this_thread()):
            return
        if type(call.ids) is not Tensor and isinstance(call.ids, FakeTensor):
            return
        if _functorch.peek_interpreter_stack() is None:
            return self._action(call)
        with temporarily_clear_interpreter_stack():
            self._action(Call(*map(_unwrapped, call)))


class EntryHook(Hook):
    """Tells `action` which module is called, or in compiled code None."""

    @never_compiled_alone
    def __call__(self, module: nn.Module | None, args: Any, extra: Any = None) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.run(lambda: module)  # type: ignore[arg-type,return-value]
        else:
            self._send_without_ids()

    def _deliver(self, call: Call | None) -> None:
        self._action(call)


class Switch(Hook):
    """Runs `action(args, kwargs or output)` in line, in compiled code too."""

    @never_compiled_alone
    def __call__(self, module: nn.Module | None, args: Any, extra: Any = None) -> None:
        self._action(args, extra)


class EagerHook(Hook):
    """Hands a module's output, if it has run, to `action`. It does nothing in compiled code."""

    @never_compiled_alone
    def __call__(self, module: nn.Module | None, args: Any, extra: Any = None) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.run(self._action, extra)

    def _deliver(self, call: Call | None) -> None:
        pass


class DueHook(Hook):
    """Runs after a lookup that another hook has found to be real, and so needs no checks."""

    def __init__(
        self,
        action: Callable[..., None],
        group: HookGroup,
        source: Source,
        due: Container[tuple[Source, int]],
    ) -> None:
        super().__init__(action, group)
        self._source, self._due = source, due

    @never_compiled_alone
    def __call__(self, module: nn.Module | None, args: Any, extra: Any = None) -> None:
        if not torch.compiler.is_dynamo_compiling() and (self._source, get_ident()) in self._due:
            try:
                self._action(self._source, extra)
            except Exception as error:
                self._fail(error)


class Mode(TorchFunctionMode):
    """Sees the torch functions that a thread calls. It need not be the last to be removed."""

    def __init__(self) -> None:
        super().__init__()
        # Those that may have it. Only a thread itself can remove it.
        self.threads: set[int] = set()

    def push(self) -> None:  # type: ignore[override]
        self.remove()  # An interrupt skips the hook that would have.
        if not torch.compiler.is_dynamo_compiling():
            self.threads.add(get_ident())
        torch._C._push_on_torch_function_stack(self)

    def remove(self) -> None:
        depth = torch._C._len_torch_function_stack()
        modes = [torch._C._get_function_stack_at(at) for at in range(depth)]
        for at, mode in enumerate(modes):
            if mode is self:
                for _ in modes[at:]:
                    torch._C._pop_torch_function_stack()
                for above in modes[at + 1 :]:
                    torch._C._push_on_torch_function_stack(above)
        if not torch.compiler.is_dynamo_compiling():
            self.threads.discard(get_ident())
