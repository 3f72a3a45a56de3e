"""Finds a script's model when it is first called, for `recviz run`."""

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

from recviz.model._adapters import has_embeddings
from recviz.model._walk import unwrap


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


def _whole(called: nn.Module, wanted: str | None) -> tuple[nn.Module | None, list[str]]:
    """The model that `called` is a part of, and the classes of the other models in reach."""
    known = {module: name for name, module in _in_reach()}
    owners = [called, *(module for module in known if called in _parts(module))]
    if wanted is not None:
        named = (
            each for each in owners if wanted in (type(each).__name__, type(unwrap(each)).__name__)
        )
        return next(named, None), []
    model = max(owners, key=lambda module: len(_parts(module)))
    others = [
        each for each in known if _parts(each).isdisjoint(_parts(model)) and has_embeddings(each)
    ]
    bare = (nn.Embedding, nn.EmbeddingBag)
    if isinstance(model, bare) and (loose := [each for each in others if isinstance(each, bare)]):
        # Tables with no module around them are one model, under their variables' names.
        tables = {known.get(each, "embedding"): each for each in (model, *loose)}
        model, others = nn.Module(), [each for each in others if each not in loose]
        model._modules.update(tables)
    return model, list(dict.fromkeys(type(each).__name__ for each in others))


def _is_dry(module: nn.Module, given: tuple[Any, ...]) -> bool:
    """Whether the call only traces the model, or works out its shapes."""
    if torch.jit.is_tracing() or any(isinstance(value, Proxy) for value in given):
        return True
    return {parameter.is_meta for parameter in module.parameters()} == {True}


def on_first_call(
    wanted: str | None, any_matrix: bool, attach: Callable[[nn.Module, list[str]], None]
) -> None:
    """Call `attach` with the model, just before its first lookup or call. `wanted` is its class.

    A global hook would come too late for the hooks of that call. So this stands in for
    `Module.__call__` until then, and is gone afterwards.
    """
    usual, process = nn.Module.__call__, os.getpid()
    passed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
    is_over = False

    def look(module: nn.Module, given: tuple[Any, ...]) -> None:
        nonlocal is_over
        if is_over or os.getpid() != process or id(module) in passed or _is_dry(module, given):
            return
        if has_embeddings(module) or (
            any_matrix and any(p.dim() == 2 for p in module.parameters())
        ):
            model, others = _whole(module, wanted)
            if model is not None:
                is_over = True
                if nn.Module.__call__ is call:
                    nn.Module.__call__ = usual  # type: ignore[method-assign]
                attach(model, others)
        passed[id(module)] = module

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            with suppress(Exception):  # The script must go on, and is told at its end.
                look(self, (*args, *kwargs.values()))
        return usual(self, *args, **kwargs)

    nn.Module.__call__ = call  # type: ignore[method-assign]
