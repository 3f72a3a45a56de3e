"""Finds a script's models as they are first called, for `recviz run`."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.fx import Proxy

from recviz.model._adapters import has_embeddings, trainable_modules
from recviz.model._hooks import never_compiled_alone
from recviz.model._walk import unwrap

# A script that makes more is likely to make one at each step.
_MOST_MODELS = 100


def _in_reach() -> Iterator[tuple[str, nn.Module]]:
    """The modules that the calling code has variables for."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("recviz."):
            for name, value in list(frame.f_locals.items()):
                # `isinstance` would ask the value for its class, which wakes lazy proxies.
                if issubclass(type(value), nn.Module):
                    yield name, value
        frame = frame.f_back


def _parts(module: nn.Module) -> set[nn.Module]:
    return set(nn.Module.modules(module))


def _whole(called: nn.Module, known: dict[nn.Module, str], wanted: str | None) -> nn.Module | None:
    """The model that `called` is a part of. `known` are the modules in reach, with their names."""
    owners = [called, *(module for module in known if called in _parts(module))]
    if wanted is not None:
        named = (
            each for each in owners if wanted in (type(each).__name__, type(unwrap(each)).__name__)
        )
        return next(named, None)
    model = max(owners, key=lambda module: len(_parts(module)))
    bare = (nn.Embedding, nn.EmbeddingBag)
    owned = {part for each in known if not isinstance(each, bare) for part in _parts(each)}
    loose = [e for e in known if isinstance(e, bare) and e is not model and e not in owned]
    if isinstance(model, bare) and loose:
        # Tables with no module around them are one model, under their variables' names.
        tables = {known.get(each, "embedding"): each for each in (model, *loose)}
        model = nn.Module()
        model._modules.update(tables)
    return model


def _is_dry(module: nn.Module, given: tuple[Any, ...]) -> bool:
    """Whether the call only traces the model, or works out its shapes."""
    if torch.jit.is_tracing() or any(isinstance(value, Proxy) for value in given):
        return True
    return {parameter.is_meta for parameter in module.parameters()} == {True}


class ModelFinder:
    """Calls `attach` with a model just before its first lookup or call. `wanted` is its class.

    After the first, only models that train are taken. When one is, each earlier one that it
    contains, or that the script has no variable for, goes to `detach`. A global hook would come
    too late for the hooks of that call, so this stands in for `Module.__call__`.
    """

    def __init__(
        self,
        wanted: str | None,
        any_matrix: bool,
        attach: Callable[[nn.Module], None],
        detach: Callable[[nn.Module], None],
    ) -> None:
        self._wanted, self._any_matrix = wanted, any_matrix
        self._attach, self._detach, self._process = attach, detach, os.getpid()
        # How many models have been attached, and those that still are.
        self.found, self._attached = 0, list[nn.Module]()
        # The classes of those that were called and not attached.
        self.left_out: dict[str, None] = {}
        # By their ids: the modules that need no second look, and those that need one if they train.
        self._passed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._idle: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # One that trains again after it was detached stays attached.
        self._were_detached: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        usual, passed = nn.Module.__call__, self._passed.data  # type: ignore[attr-defined]

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and id(module) not in passed:
                self._meet(module, (*args, *kwargs.values()))
            return usual(module, *args, **kwargs)

        nn.Module.__call__ = never_compiled_alone(call, nor_its_calls=False)  # type: ignore[assignment,method-assign]

    @never_compiled_alone
    def _meet(self, module: nn.Module, given: tuple[Any, ...]) -> None:
        with suppress(Exception):  # The script must go on, and is told at its end.
            trains = module.training and torch.is_grad_enabled()
            is_due = (trains or id(module) not in self._idle) and not hasattr(module, "_is_replica")
            if is_due and os.getpid() == self._process and not _is_dry(module, given):
                self._look_at(module, trains)

    def forget(self) -> None:
        """Let go of the models, and attach no more."""
        self._attached, self._process = [], -1

    def _is_new_model(self, module: nn.Module) -> bool:
        if self.found:
            return bool(trainable_modules(module).difference(*map(_parts, self._attached)))
        matrices = (each for each in module.parameters() if each.dim() == 2)
        return has_embeddings(module) or (self._any_matrix and any(True for _ in matrices))

    def _look_at(self, module: nn.Module, trains: bool) -> None:
        model, known = None, {}
        if self._is_new_model(module):
            known = {each: name for name, each in _in_reach()}
            free = {each: name for each, name in known.items() if id(each) not in self._passed}
            model = _whole(module, free, self._wanted)
        if model is None:
            self._passed[id(module)] = module
        elif self.found and not (trains and self.found < _MOST_MODELS):
            self._idle.update({id(each): each for each in _parts(model)})
            self.left_out[type(unwrap(model)).__name__] = None
        else:
            self._take(model, set[nn.Module]().union(*map(_parts, known)))

    def _take(self, model: nn.Module, in_reach: set[nn.Module]) -> None:
        parts = _parts(model)
        for earlier in list(self._attached):
            tables = trainable_modules(earlier) or _parts(earlier)
            is_gone = tables.isdisjoint(in_reach) and self._were_detached.isdisjoint(tables)
            if is_gone or not tables.isdisjoint(parts):
                self._attached.remove(earlier)
                self._were_detached.update(tables)
                for each in _parts(earlier):
                    self._passed.pop(id(each), None)
                self._detach(earlier)
        self._passed.update({id(each): each for each in parts})
        self.found += 1
        self._attached.append(model)
        self.left_out.pop(type(unwrap(model)).__name__, None)
        self._attach(model)
