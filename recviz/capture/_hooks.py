"""Hooks that report a model's calls, and stay out of its copies, traces and errors."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.fx import _symbolic_trace
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from recviz.capture._adapters._base import Call, Source
from recviz.capture._adapters._torch import SubclassSource

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SEPARATOR = "\x1f"
_serials = itertools.count()
_hooks: WeakValueDictionary[int, Hook] = WeakValueDictionary()


class Receiver(Protocol):
    def lookup(self, source: Source, call: Call) -> None: ...

    def lost(self, source: Source | None, error: Exception) -> None:
        """A call of `source` went unrecorded. Must not raise."""


class Unseen(Exception):
    """A call whose ids cannot be known. The text says why."""


def _is_real() -> bool:
    """False while a checkpoint replays the forward pass, and while the model is being traced."""
    return not (
        torch._C._current_graph_task_id() != -1
        or _symbolic_trace._is_fx_tracing_flag
        or torch._C._is_tracing()
        or torch.compiler.is_exporting()
    )


@torch.library.custom_op("recviz::observe", mutates_args=())
def _observe(
    serial: int,
    keys: str,
    ids: Tensor | None,
    lengths: Tensor | None,
    strides: Sequence[int],
    training: bool,
    weights: Tensor | None,
    examples: int,
) -> None:
    """Carries a Call out of a compiled graph, which cannot hold Python's side effects."""
    hook = _hooks.get(serial)
    if hook is not None:
        names = tuple(keys.split(_SEPARATOR))
        call = (
            None if ids is None else Call(names, ids, lengths, strides, training, weights, examples)
        )
        hook.run(lambda: call)


_observe.register_fake(lambda *args: None)
if hasattr(_observe, "register_effect"):
    # Without a declared effect, the compiler drops an operator that returns nothing.
    _observe.register_effect(torch._library.effects.EffectType.ORDERED)
    _send: Callable[..., None] = _observe
else:
    _send = torch.compiler.disable(_observe)


def _never_compiled_alone(function: _Function) -> _Function:
    """Dynamo may inline `function` in a model's graph, but otherwise leaves it to Python.

    Compiled as a frame of its own, a hook would use up one of the few recompilations that torch
    allows for each module that it is on.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class Hook:
    """Calls `action` when a module runs. It never raises, and copies of it do nothing."""

    def __init__(self, action: Callable[..., None], fail: Callable[[Exception], None]) -> None:
        self._action = action
        self._fail = fail
        self._serial = next(_serials)
        _hooks[self._serial] = self

    @_never_compiled_alone
    def __call__(self, module: nn.Module, args: Any, extra: Any = None) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.run(self._read, args, extra)
        elif not torch.compiler.is_exporting():
            _send(self._serial, "", None, None, [], False, None, 0)

    def _read(self, args: Any, extra: Any) -> Call | None:
        return None

    def _deliver(self, call: Call | None) -> None:
        self._action()

    def run(self, read: Callable[..., Call | None], *inputs: Any) -> None:
        try:
            if _is_real():
                self._deliver(read(*inputs))
        except Exception as error:
            self._fail(error)

    def __reduce__(self) -> tuple[Any, ...]:
        # A do-nothing function of the standard library, so a saved model loads without recviz.
        return getattr, (contextlib.nullcontext, "__exit__")


class _LookupHook(Hook):
    """Hands a source's calls to `action`, unless a source that covers it is the caller."""

    def __init__(self, source: Source, receiver: Receiver, covering: set[int]) -> None:
        super().__init__(partial(receiver.lookup, source), partial(receiver.lost, source))
        self._source = source
        self._covering = covering

    @_never_compiled_alone
    def __call__(self, module: nn.Module, args: Any, extra: Any = None) -> None:
        if torch.compiler.is_dynamo_compiling():
            self.send(self._read(args, extra))
        elif not self._covering or get_ident() not in self._covering:
            self.run(self._read, args, extra)

    def send(self, call: Call | None) -> None:
        if call is not None and not torch.compiler.is_exporting():
            keys, strides = _SEPARATOR.join(call.keys), list(call.strides)
            weights = None if call.weights is None else call.weights.detach()
            _send(
                self._serial,
                keys,
                call.ids,
                call.lengths,
                strides,
                call.training,
                weights,
                call.examples,
            )

    def _read(self, args: Any, extra: Any) -> Call | None:
        source = self._source
        return source.read((extra,), {}) if source.reads_output else source.read(args, extra)

    def _deliver(self, call: Call | None) -> None:
        if call is None or (self._covering and get_ident() in self._covering):
            return
        if type(call.ids) is not Tensor and isinstance(call.ids, FakeTensor):
            return
        if torch._C._functorch.is_batchedtensor(call.ids):
            raise Unseen("its ids were batched by torch.vmap")
        self._action(call)


class _Interceptor(TorchFunctionMode):
    """Sees the torch functions that a subclass's `forward` calls, and passes them on."""

    def __init__(self, source: SubclassSource, hook: _LookupHook) -> None:
        super().__init__()
        self._source = source
        self._hook = hook
        self._ever_seen = False

    @_never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            self._hook.send(self._source.read_function(func, args, kwargs))
        else:
            self._hook.run(self._read, func, args, kwargs)
        return func(*args, **kwargs)

    def _read(self, func: Any, args: Any, kwargs: Any) -> Call | None:
        call = self._source.read_function(func, args, kwargs)
        self._ever_seen |= call is not None
        return call

    def _is_on(self) -> bool:
        depth = torch._C._len_torch_function_stack()
        return depth > 0 and torch._C._get_function_stack_at(depth - 1) is self

    def start(self) -> None:
        self.stop()  # An interrupt skips the hook that would have.
        torch._C._push_on_torch_function_stack(self)

    def stop(self) -> None:
        if self._is_on():
            torch._C._pop_torch_function_stack()

    def finish(self, output: Any) -> None:
        self.stop()
        if output is not None and not torch.compiler.is_dynamo_compiling():
            self._hook.run(self._check)

    def _check(self) -> None:
        if not self._ever_seen:
            raise Unseen("its `forward` reads the weight other than by a tensor of ids")


class _Switch(Hook):
    """Runs `action` in line, in compiled code too. After the module, it passes the output."""

    @_never_compiled_alone
    def __call__(self, module: nn.Module, args: Any, *output: Any) -> None:  # type: ignore[override]
        self._action(*output)


class _OutputHook(Hook):
    """Hands a module's output to `action`. Compiled code has no output to hand over."""

    @_never_compiled_alone
    def __call__(self, module: nn.Module, args: Any, extra: Any = None) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.run(self._action, extra)

    def _deliver(self, call: Call | None) -> None:
        pass


class Wiring:
    """All the hooks that one tracker has on a model."""

    def __init__(self, sources: Sequence[Source], receiver: Receiver) -> None:
        self._handles: list[RemovableHandle] = []
        self._interceptors: list[_Interceptor] = []
        self._fail = partial(receiver.lost, None)
        callers: dict[Source | None, set[int]] = {None: set()}
        for source in sources:
            cover = source.covered_by
            if cover is not None and cover not in callers:
                threads = callers[cover] = set()
                self.bracket(cover.module, partial(_enter, threads), partial(_leave, threads))
            self._watch(source, _LookupHook(source, receiver, callers[cover]))
        _forget_compiled_code()

    def _watch(self, source: Source, hook: _LookupHook) -> None:
        module = source.module
        if isinstance(source, SubclassSource):
            mode = _Interceptor(source, hook)
            self._interceptors.append(mode)
            self._around(module, _Switch(mode.start, self._fail), _Switch(mode.finish, self._fail))
        elif source.reads_output:
            self._handles.append(module.register_forward_hook(hook))
        else:
            self._handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    def bracket(
        self, module: nn.Module, enter: Callable[[], None], leave: Callable[[], None]
    ) -> None:
        """Call `enter` before the module's other hooks, and `leave` after it, even if it raises."""
        self._around(module, Hook(enter, self._fail), Hook(leave, self._fail), first=True)

    def after(self, module: nn.Module, action: Callable[[Any], None]) -> None:
        """Call `action` with the module's output, in eager code."""
        hook = _OutputHook(action, self._fail)
        self._handles.append(module.register_forward_hook(hook, prepend=True))

    def _around(self, module: nn.Module, before: Hook, after: Hook, first: bool = False) -> None:
        self._handles += [
            module.register_forward_pre_hook(before, prepend=first),
            module.register_forward_hook(after, prepend=not first, always_call=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for mode in self._interceptors:
            mode.stop()
        self._handles, self._interceptors = [], []


def _enter(threads: set[int]) -> None:
    threads.add(get_ident())


def _leave(threads: set[int]) -> None:
    threads.discard(get_ident())


def _forget_compiled_code() -> None:
    """Code that was compiled before a hook was added would go on ignoring it."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames is not None and frames.output_codes.seen:
        torch._dynamo.reset_code_caches()
