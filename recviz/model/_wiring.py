"""Puts one tracker's hooks on a model, and takes them off."""

from __future__ import annotations

import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from recviz.model._adapters._base import Call, Source, Unseen, is_ids
from recviz.model._adapters._torch import OTHER_READ, FunctionSource, SubclassSource
from recviz.model._hooks import (
    Callers,
    DueHook,
    EagerHook,
    EntryHook,
    Hook,
    LookupHook,
    Mode,
    Switch,
    never_compiled_alone,
)

# Modules hold recviz's hooks under negative keys. torch numbers hooks from 0 in each process, so
# its next number may be that of a hook in a model that was loaded whole. Modules that are alike get
# the same keys, or Dynamo might not share a graph between them.
_Hooks = OrderedDict[int, Any]


def _reduce_without_ours(hooks: _Hooks, protocol: int) -> tuple[Any, ...]:
    """Makes a copy or a pickle of a module's hooks leave out recviz's."""
    return OrderedDict, (), None, None, iter([item for item in hooks.items() if item[0] >= 0])


def _values_without_ours(hooks: _Hooks) -> list[Any]:
    """Keeps recviz's hooks from TorchScript, which would try to compile them."""
    is_scripting = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.jit")
    return [hook for key, hook in hooks.items() if key >= 0 or not is_scripting]


def _move_to_end(hooks: _Hooks, keys: list[int]) -> None:
    """Not by the method of that name, whose order Dynamo's guards miss in torch 2.10 and before.

    It is one call into C, so that no interrupt or other thread finds a hook missing.
    """
    deque(map(hooks.__setitem__, keys, map(hooks.pop, keys)), maxlen=0)


class _Interceptor(Mode):
    """Sees the torch functions that a subclass's `forward` calls, and passes them on."""

    def __init__(self, source: SubclassSource, hook: LookupHook) -> None:
        super().__init__()
        self._source = source
        self._hook = hook
        self._ever_seen = False
        self._callers = Callers()
        # The first argument of the call that is running.
        self._given: Any = None

    @never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            self._hook.send(self._with_raw(self._source.read_function(func, args, kwargs)))
        elif not self._callers.was_interrupted():
            self._hook.run(self._read, func, args, kwargs)
        return func(*args, **kwargs)

    def _read(self, func: Any, args: Any, kwargs: Any) -> Call | None:
        call = self._source.read_function(func, args, kwargs)
        self._ever_seen |= call is not None
        return self._with_raw(call)

    def _with_raw(self, call: Call | None) -> Call | None:
        given = self._given
        if call is None or not is_ids(given) or type(given) is not torch.Tensor or given.is_nested:
            return call
        *others, _ = call  # Dynamo can neither `_replace` nor, in torch 2.7, slice it.
        return Call(*others, given.flatten()) if given.numel() == call.ids.numel() else call  # type: ignore[arg-type,call-arg]

    def start(self, args: Any, kwargs: dict[str, Any]) -> None:
        self.push()
        self._given = args[0] if args else next(iter(kwargs.values()), None)
        if not torch.compiler.is_dynamo_compiling():
            self._callers.enter()

    def stop(self) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._callers.leave()
        self._given = None
        self.remove()

    def finish(self, args: Any, output: Any) -> None:
        self.stop()
        if output is not None and not torch.compiler.is_dynamo_compiling():
            self._hook.run(self._check)

    def _check(self) -> None:
        if not self._ever_seen:
            raise Unseen(OTHER_READ)


class Wiring:
    """All the hooks that one tracker has on a model."""

    def __init__(
        self,
        sources: Sequence[Source],
        lookup: Callable[[Source, Call], None],
        lost: Callable[[Source | None, Exception], None],
    ) -> None:
        self._entries: list[tuple[_Hooks, int]] = []
        self.undo: list[Callable[[], None]] = []
        self.modes: list[Mode] = []
        self._lookup, self.lost, self.fail = lookup, lost, partial(lost, None)
        self.pauses: set[object] = set()
        self._readers: list[tuple[_Hooks, int]] = []
        callers: dict[Source | None, Callers | None] = {None: None}
        for source in (each for each in sources if not isinstance(each, FunctionSource)):
            cover = source.covered_by
            if cover is not None and cover not in callers:
                inside = callers[cover] = Callers()
                self.bracket(cover.module, inside.enter, inside.leave)
            self._watch(source, self.lookup_hook(source, callers[cover]))
        if sources:
            forget_compiled_code()

    def lookup_hook(self, source: Source, covering: Callers | None = None) -> LookupHook:
        return LookupHook(source, self._lookup, self, covering)

    def _watch(self, source: Source, hook: LookupHook) -> None:
        module: Any = source.module
        self.undo += source.prepare()
        if isinstance(source, SubclassSource):
            mode = _Interceptor(source, hook)
            self.modes.append(mode)
            start, finish = Switch(mode.start, self), Switch(mode.finish, self)
            self._add(start, module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs)
            self._add(
                finish, module._forward_hooks, module._forward_hooks_always_called, first=True
            )
        elif source.reads_output:
            self._add(hook, module._forward_hooks)
        else:
            key = self._add(hook, module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs)
            self._readers.append((module._forward_pre_hooks, key))

    def _add(self, hook: Callable[..., None], hooks: Any, *flags: Any, first: bool = False) -> int:
        """`flags` are the module's other dicts, which say how the hook is called."""
        key = min([0, *hooks]) - 1
        for each in (*flags, hooks):
            each[key] = hook if each is hooks else True
            each.__reduce_ex__ = partial(_reduce_without_ours, each)
            each.values = partial(_values_without_ours, each)
            self._entries.append((each, key))
        if first:
            _move_to_end(hooks, [other for other in hooks if other != key])
        return key

    def stay_last(self) -> None:
        """Get behind any pre-hook that was added since, as it may change the ids."""
        for hooks, key in self._readers:
            if len(hooks) > 1 and max(hooks) >= 0 and key in hooks:
                _move_to_end(hooks, [key])

    def bracket(
        self, module: nn.Module, enter: Callable[[Any], object], leave: Callable[[], None]
    ) -> None:
        """Call `enter(module)` before its other hooks, and `leave` after it, even if it raises."""
        self.around(module, EntryHook(enter, self), Hook(leave, self))

    def after_lookup(
        self,
        source: Source,
        due: Container[tuple[Source, int]],
        action: Callable[[Source, Any], None],
    ) -> None:
        """Call `action` with the source's output if it is `due`, which costs far less if not."""
        hook = DueHook(action, self, source, due)
        self._add(hook, source.module._forward_hooks, first=True)

    def around(self, module: nn.Module, before: Hook, after: Hook) -> None:
        self._add(before, module._forward_pre_hooks, first=True)
        self._add(after, module._forward_hooks, module._forward_hooks_always_called)

    def on_load(
        self, module: nn.Module, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        """Call these around the loading of a state dict that has something for the module."""

        def check(state: Any, prefix: str, *_: Any) -> None:
            if any(key.startswith(prefix) for key in state):
                before()

        self._add(check, module._load_state_dict_pre_hooks)
        self._add(EagerHook(lambda _: after(), self), module._load_state_dict_post_hooks)

    def remove(self, modules: Sequence[nn.Module] = ()) -> None:
        """Another thread that has one of the modes loses it when it next calls any of `modules`."""
        while self._entries:
            hooks, key = self._entries[-1]
            hooks.pop(key, None)
            if min(hooks, default=0) >= 0:
                vars(hooks).pop("__reduce_ex__", None)
                vars(hooks).pop("values", None)
            del self._entries[-1:]
        self._readers = []
        while self.undo:
            self.undo[-1]()
            del self.undo[-1:]
        modes, self.modes = [mode for mode in self.modes if _is_left(mode)], []
        if modes:
            rest = Wiring((), lambda *_: None, lambda *_: None)
            hook = Hook(partial(rest._sweep, modes), rest)
            for module in modules:
                rest._add(hook, module._forward_hooks, module._forward_hooks_always_called)

    def _sweep(self, modes: list[Mode]) -> None:
        if not [mode for mode in modes if _is_left(mode)]:
            self.remove()


def _is_left(mode: Mode) -> bool:
    """Remove it from this thread. Returns whether any other still has it."""
    mode.remove()
    return not mode.threads.isdisjoint(sys._current_frames())


def forget_compiled_code() -> None:
    """Code that was compiled before a hook was added would go on ignoring it."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames is not None and frames.output_codes.seen:
        torch._dynamo.reset_code_caches()
