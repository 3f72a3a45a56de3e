"""Feature processors, stored as a registered name and constructor arguments."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)

from recviz._names import listing

_Class = TypeVar("_Class", bound=type[nn.Module])
_BUILT_IN: dict[type[nn.Module], Callable[[Any], dict[str, Any]]] = {
    PositionWeightedModule: lambda module: {"max_feature_length": len(module.position_weight)},
    PositionWeightedModuleCollection: lambda module: {
        "max_feature_lengths": dict(module.max_feature_lengths)
    },
}
# All that a stored name can ever lead to.
_classes = {cls.__name__: cls for cls in _BUILT_IN}
_names = {cls: cls.__name__ for cls in _BUILT_IN}


def register_processor(cls: _Class, name: str | None = None) -> _Class:
    """Let `export` store, and `restore` rebuild, a feature processor class. Also a decorator.

    `cls` needs a method `get_init_kwargs()` that returns its constructor's arguments as JSON
    values; tuples come back as lists. Its parameters and buffers travel with the program. It is
    stored as `name`, by default the class's own, and the process that restores it must register
    it under the same one. A class that is defined again, as in a notebook, replaces the old one.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register_processor takes a module's class, then a name, not {cls!r}.")
    if not callable(getattr(cls, "get_init_kwargs", None)):
        raise TypeError(
            f"{cls.__name__} needs a method get_init_kwargs() that returns a dict of its "
            "constructor's arguments."
        )
    name = name or cls.__name__
    holder = _classes.get(name, cls)
    if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(
            f"The name {name!r} belongs to {holder.__module__}.{holder.__qualname__}. "
            f"Choose another: register_processor({cls.__name__}, name=...)."
        )
    _classes[name], _names[cls] = cls, name
    return cls


def describe_processor(module: Any) -> dict[str, Any]:
    cls = type(module)
    if cls not in _names:
        raise ValueError(
            f"The feature processor {cls.__name__} is not registered. Give it a method "
            "get_init_kwargs() that returns its constructor's arguments, and call "
            f"recviz.deploy.register_processor({cls.__name__})."
        )
    kwargs = _BUILT_IN[cls](module) if cls in _BUILT_IN else module.get_init_kwargs()
    if not (isinstance(kwargs, dict) and _is_json(kwargs)):
        raise ValueError(
            f"{cls.__name__}.get_init_kwargs() returned {kwargs!r}, which JSON cannot hold. Return "
            "a dict of numbers, strings, booleans, None, lists, and dicts with string keys. Keep "
            "tensors as parameters or buffers."
        )
    return {"class": _names[cls], "kwargs": kwargs, "training": module.training}


def build_processor(stored: dict[str, Any]) -> nn.Module:
    name = stored["class"]
    if name not in _classes:
        raise ValueError(
            f"The program uses the feature processor {name!r}, which is not registered. Import its "
            f"class and call recviz.deploy.register_processor(cls, name={name!r}) first. "
            f"Registered: {listing(_classes)}."
        )
    try:
        # A copy, since the constructor may keep or change what it is given.
        return _classes[name](**json.loads(json.dumps(stored["kwargs"]))).train(stored["training"])
    except TypeError as error:
        raise ValueError(
            f"{name} cannot be built from the arguments {stored['kwargs']!r}: {error}. "
            "Its get_init_kwargs() must match its constructor."
        ) from error


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    # Exact types, because an enum member would come back as a bare number or string.
    return value is None or type(value) in (str, int, float, bool)
