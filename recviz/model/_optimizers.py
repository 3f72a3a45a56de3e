"""Hears optimizers step, and reads what they do to a table."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from recviz.model._adapters._base import Table
from recviz.model._hooks import EagerHook, Hook, never_compiled_alone
from recviz.model._passes import Passes

_listeners: weakref.WeakSet[Optimizers] = weakref.WeakSet()
_handles: list[Any] = []


@never_compiled_alone
def _after_any_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for listener in list(_listeners):
            listener.hook(None, (), optimizer)


def _inner(optimizer: Any) -> Any:
    """The optimizer inside one of TorchRec's, Lightning's or Accelerate's wrappers, or None."""
    own = vars(optimizer)
    return own.get("optimizer") or own.get("_optimizer") or own.get("_optims")


def after_step(optimizer: Any, hook: Hook) -> Callable[[], None]:
    """Run `hook` after each of its steps. Returns what undoes that."""
    if getattr(type(optimizer).step, "hooked", False):
        return optimizer.register_step_post_hook(hook).remove  # type: ignore[no-any-return]
    if hasattr(_inner(optimizer), "step"):
        return after_step(_inner(optimizer), hook)
    real, was_own = optimizer.step, "step" in vars(optimizer)  # A fused optimizer has no hooks.

    def step(_: Any, *args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        hook(None, ())
        return result

    def undo() -> None:
        if optimizer.step is ours:
            setattr(optimizer, "step", real) if was_own else delattr(optimizer, "step")

    optimizer.step = ours = MethodType(step, optimizer)
    return undo


class Optimizers:
    """Tells the clock when an optimizer with any of the model's parameters has stepped.

    `idle()` is called if it did so with no pass through the model since its last step.
    """

    def __init__(
        self,
        model: nn.Module,
        tables: Sequence[Table],
        clock: Passes,
        idle: Callable[[], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._model, self._tables, self._clock, self._idle = weakref.ref(model), tables, clock, idle
        self.hook = EagerHook(self._stepped, fail)
        # The clock's passes and updates at each one's last step; None for another model's.
        self.last: weakref.WeakKeyDictionary[Any, tuple[int, int] | None]
        self.last = weakref.WeakKeyDictionary()
        _listeners.add(self)
        if not _handles:
            _handles.append(register_optimizer_step_post_hook(_after_any_step))

    def _stepped(self, optimizer: Any) -> None:
        if optimizer not in self.last:
            self.last[optimizer] = (0, 0) if self._meet(optimizer) else None
        if last := self.last[optimizer]:
            clock = self._clock
            if clock.begun == last[0]:
                self._idle()
            clock.optimizer_stepped()
            clock.accumulation = max(clock.accumulation, clock.updates - last[1], 1)
            self.last[optimizer] = clock.begun, clock.updates

    def _meet(self, optimizer: Any) -> bool:
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        for table in () if _inner(optimizer) else self._tables:
            if group := groups.get(id(table.parameter())):
                name = type(optimizer).__name__
                momentum = group.get("momentum") or next(iter(group.get("betas") or ()), 0)
                sparse = name == "SparseAdam"
                table.updater = name, bool(momentum) and not sparse, bool(group.get("weight_decay"))
        model = self._model()
        return model is not None and any(id(p) in groups for p in model.parameters())

    def close(self) -> None:
        _listeners.discard(self)
        if _handles and not _listeners:
            _handles.pop().remove()
