"""Which model the magic means."""

from __future__ import annotations

import re
from typing import Any

from IPython.core.error import UsageError
from torch import nn

from recviz._names import listing
from recviz.model import has_embeddings

# `_`, `__` and `_12` are IPython's memory of outputs, which may be long-replaced models.
_OUTPUT_NAME = re.compile(r"_+|_\d+")


def holders(model: nn.Module) -> set[nn.Module]:
    """The model and those of its submodules that have embedding tables in them."""
    found = {model} if has_embeddings(model) else set()
    return found and found.union(*map(holders, model.children()))


def checked(model: object, expression: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"`{expression}` is of type {type(model).__name__}, but %recviz needs a "
            "torch.nn.Module, or else a path, a Run or a Tracker. "
            "Give it the model, as in `%recviz model`."
        )
    return model


def only_model(namespace: dict[str, Any]) -> str:
    """The name of the one model with embedding tables that is not part of another."""
    names: dict[nn.Module, str] = {}
    for name, value in namespace.items():
        # `isinstance` would ask the value for its class, which wakes lazy proxies.
        if issubclass(type(value), nn.Module) and not _OUTPUT_NAME.fullmatch(name):
            names.setdefault(value, name)
    parts = {model: found for model in names if (found := holders(model))}
    inner = {part for model in parts for part in parts[model] if part is not model}
    outermost = [model for model in parts if model not in inner]
    if not outermost:
        raise UsageError(
            "%recviz found no model with embedding tables among your variables. "
            "Create it first, or say where it is, as in `%recviz trainer.model`."
        )
    if len(outermost) == 1:
        return names[outermost[0]]
    # Several wrappers of one model, say a compiled and a parallel one, all call that model.
    for model in sorted(parts, key=lambda model: -len(parts[model])):
        if all(parts[outer] - {outer} == parts[model] for outer in outermost):
            return names[model]
    candidates = [names[model] for model in outermost]
    raise UsageError(
        f"%recviz found several models with embedding tables: {listing(candidates)}. "
        f"Name one, as in `%recviz {candidates[0]}`."
    )
