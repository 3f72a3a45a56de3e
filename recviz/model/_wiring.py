"""Puts one tracker's hooks on a model, and takes them off."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from recviz.model._adapters._base import Call, Source, Unseen
from recviz.model._adapters._torch import SubclassSource
from recviz.model._hooks import (
    Callers,
    Hook,
    LookupHook,
    OutputHook,
    Receiver,
    Switch,
    never_compiled_alone,
)

# The keys under which modules hold recviz's hooks.
_ours: set[int] = set()


def _reduce_without_ours(hooks: OrderedDict[int, Any], protocol: int) -> tuple[Any, ...]:
    """Makes a copy or a pickle of a module's hooks leave out recviz's."""
    others = [(key, hook) for key, hook in hooks.items() if key not in _ours]
    return OrderedDict, (), None, None, iter(others)


def _dicts(handle: RemovableHandle) -> list[Any]:
    found = (ref() for ref in (handle.hooks_dict_ref, *handle.extra_dict_ref))
    return [hooks for hooks in found if hooks is not None]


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

    def _is_on(self) -> bool:
        depth = torch._C._len_torch_function_stack()
        return depth > 0 and torch._C._get_function_stack_at(depth - 1) is self

    def start(self) -> None:
        self.stop()  # An interrupt skips the hook that would have.
        torch._C._push_on_torch_function_stack(self)
        if not torch.compiler.is_dynamo_compiling():
            self._callers.enter()

    def stop(self) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._callers.leave()
        if self._is_on():
            torch._C._pop_torch_function_stack()

    def finish(self, output: Any) -> None:
        self.stop()
        if output is not None and not torch.compiler.is_dynamo_compiling():
            self._hook.run(self._check)

    def _check(self) -> None:
        if not self._ever_seen:
            raise Unseen("its `forward` reads the weight other than by a tensor of ids")


class Wiring:
    """All the hooks that one tracker has on a model."""

    def __init__(self, sources: Sequence[Source], receiver: Receiver) -> None:
        self._handles: list[RemovableHandle] = []
        self._interceptors: list[_Interceptor] = []
        self._fail = partial(receiver.lost, None)
        self._readers: list[RemovableHandle] = []
        callers: dict[Source | None, Callers | None] = {None: None}
        for source in sources:
            cover = source.covered_by
            if cover is not None and cover not in callers:
                inside = callers[cover] = Callers()
                self.bracket(cover.module, inside.enter, inside.leave)
            self._watch(source, LookupHook(source, receiver, callers[cover]))
        _forget_compiled_code()

    def _watch(self, source: Source, hook: LookupHook) -> None:
        module = source.module
        if isinstance(source, SubclassSource):
            mode = _Interceptor(source, hook)
            self._interceptors.append(mode)
            self._around(module, Switch(mode.start, self._fail), Switch(mode.finish, self._fail))
        elif source.reads_output:
            self._keep(module.register_forward_hook(hook))
        else:
            self._readers.append(module.register_forward_pre_hook(hook, with_kwargs=True))
            self._keep(self._readers[-1])

    def _keep(self, handle: RemovableHandle) -> None:
        self._handles.append(handle)
        _ours.add(handle.id)
        for hooks in _dicts(handle):
            hooks.__reduce_ex__ = partial(_reduce_without_ours, hooks)

    def stay_last(self) -> None:
        """Get behind any pre-hook that was added since, as it may change the ids."""
        for handle in self._readers:
            hooks = handle.hooks_dict_ref()
            if hooks is not None and len(hooks) > 1 and not _ours.issuperset(hooks):
                hooks.move_to_end(handle.id)

    def bracket(
        self, module: nn.Module, enter: Callable[[], None], leave: Callable[[], None]
    ) -> None:
        """Call `enter` before the module's other hooks, and `leave` after it, even if it raises."""
        self._around(module, Hook(enter, self._fail), Hook(leave, self._fail), first=True)

    def after(self, module: nn.Module, action: Callable[[Any], None]) -> None:
        """Call `action` with the module's output, in eager code."""
        hook = OutputHook(action, self._fail)
        self._keep(module.register_forward_hook(hook, prepend=True))

    def _around(self, module: nn.Module, before: Hook, after: Hook, first: bool = False) -> None:
        self._keep(module.register_forward_pre_hook(before, prepend=first))
        self._keep(module.register_forward_hook(after, prepend=not first, always_call=True))

    def remove(self) -> None:
        handles, self._handles, self._readers = self._handles, [], []
        for handle in handles:
            handle.remove()
            _ours.discard(handle.id)
        for hooks in (hooks for handle in handles for hooks in _dicts(handle)):
            if _ours.isdisjoint(hooks):
                vars(hooks).pop("__reduce_ex__", None)
        while self._interceptors:
            self._interceptors.pop().stop()


def _forget_compiled_code() -> None:
    """Code that was compiled before a hook was added would go on ignoring it."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames is not None and frames.output_codes.seen:
        torch._dynamo.reset_code_caches()
