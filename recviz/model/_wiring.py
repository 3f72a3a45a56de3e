"""Puts one tracker's hooks on a model, and takes them off."""

from __future__ import annotations

import itertools
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from recviz.model._adapters._base import Call, Source, Unseen
from recviz.model._adapters._torch import OTHER_READ, SubclassSource
from recviz.model._hooks import (
    Callers,
    Hook,
    LookupHook,
    OutputHook,
    Receiver,
    Switch,
    never_compiled_alone,
)

# Modules hold recviz's hooks under negative keys. torch numbers hooks from 0 in each process, so
# its next number may be that of a hook in a model that was loaded whole.
_keys = itertools.count(-1, -1)
_Hooks = OrderedDict[int, Any]


def _reduce_without_ours(hooks: _Hooks, protocol: int) -> tuple[Any, ...]:
    """Makes a copy or a pickle of a module's hooks leave out recviz's."""
    return OrderedDict, (), None, None, iter([item for item in hooks.items() if item[0] >= 0])


class _Interceptor(TorchFunctionMode):
    """Sees the torch functions that a subclass's `forward` calls, and passes them on."""

    def __init__(self, source: SubclassSource, hook: LookupHook) -> None:
        super().__init__()
        self._source = source
        self._hook = hook
        self._ever_seen = False
        self._callers = Callers()

    @never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            self._hook.send(self._source.read_function(func, args, kwargs))
        elif not self._callers.was_interrupted():
            self._hook.run(self._read, func, args, kwargs)
        return func(*args, **kwargs)

    def _read(self, func: Any, args: Any, kwargs: Any) -> Call | None:
        call = self._source.read_function(func, args, kwargs)
        self._ever_seen |= call is not None
        return call

    def start(self) -> None:
        self.stop()  # An interrupt skips the hook that would have.
        torch._C._push_on_torch_function_stack(self)
        if not torch.compiler.is_dynamo_compiling():
            self._callers.enter()

    def stop(self) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._callers.leave()
        # After an interrupt, other modes may lie above this one.
        depth = torch._C._len_torch_function_stack()
        modes = [torch._C._get_function_stack_at(at) for at in range(depth)]
        for at, mode in enumerate(modes):
            if mode is self:
                for _ in modes[at:]:
                    torch._C._pop_torch_function_stack()
                for above in modes[at + 1 :]:
                    torch._C._push_on_torch_function_stack(above)

    def finish(self, output: Any) -> None:
        self.stop()
        if output is not None and not torch.compiler.is_dynamo_compiling():
            self._hook.run(self._check)

    def _check(self) -> None:
        if not self._ever_seen:
            raise Unseen(OTHER_READ)


class Wiring:
    """All the hooks that one tracker has on a model."""

    def __init__(self, sources: Sequence[Source], receiver: Receiver) -> None:
        self._entries: list[tuple[_Hooks, int]] = []
        self._undo: list[Callable[[], None]] = []
        self._fail = partial(receiver.lost, None)
        self._readers: list[tuple[_Hooks, int]] = []
        callers: dict[Source | None, Callers | None] = {None: None}
        for source in sources:
            cover = source.covered_by
            if cover is not None and cover not in callers:
                inside = callers[cover] = Callers()
                self.bracket(cover.module, inside.enter, inside.leave)
            self._watch(source, LookupHook(source, receiver, callers[cover]))
        _forget_compiled_code()

    def _watch(self, source: Source, hook: LookupHook) -> None:
        module: Any = source.module
        self._undo += source.prepare()
        if isinstance(source, SubclassSource):
            mode = _Interceptor(source, hook)
            self._undo.append(mode.stop)
            self._around(module, Switch(mode.start, self._fail), Switch(mode.finish, self._fail))
        elif source.reads_output:
            self._add(hook, module._forward_hooks)
        else:
            key = self._add(hook, module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs)
            self._readers.append((module._forward_pre_hooks, key))

    def _add(self, hook: Hook, hooks: Any, *flags: Any, first: bool = False) -> int:
        """`flags` are the module's other dicts, which say how the hook is called."""
        key = next(_keys)
        for each in (*flags, hooks):
            each[key] = hook if each is hooks else True
            each.__reduce_ex__ = partial(_reduce_without_ours, each)
            self._entries.append((each, key))
        hooks.move_to_end(key, last=not first)
        return key

    def stay_last(self) -> None:
        """Get behind any pre-hook that was added since, as it may change the ids."""
        for hooks, key in self._readers:
            if len(hooks) > 1 and max(hooks) >= 0 and key in hooks:
                hooks.move_to_end(key)

    def bracket(
        self, module: nn.Module, enter: Callable[[], None], leave: Callable[[], None]
    ) -> None:
        """Call `enter` before the module's other hooks, and `leave` after it, even if it raises."""
        self._around(module, Hook(enter, self._fail), Hook(leave, self._fail), first=True)

    def after(self, module: nn.Module, action: Callable[[Any], None]) -> None:
        """Call `action` with the module's output, in eager code."""
        self._add(OutputHook(action, self._fail), module._forward_hooks, first=True)

    def _around(self, module: nn.Module, before: Hook, after: Hook, first: bool = False) -> None:
        self._add(before, module._forward_pre_hooks, first=first)
        always = module._forward_hooks_always_called
        self._add(after, module._forward_hooks, always, first=not first)

    def remove(self) -> None:
        entries, self._entries, self._readers = self._entries, [], []
        for hooks, key in reversed(entries):
            hooks.pop(key, None)
            if min(hooks, default=0) >= 0:
                vars(hooks).pop("__reduce_ex__", None)
        while self._undo:
            self._undo.pop()()


def _forget_compiled_code() -> None:
    """Code that was compiled before a hook was added would go on ignoring it."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames is not None and frames.output_codes.seen:
        torch._dynamo.reset_code_caches()
