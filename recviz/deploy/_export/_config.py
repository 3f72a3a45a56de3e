"""A collection and its feature processors as versioned JSON, and the collection built from that."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, PoolingType
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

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

    `PositionWeightedModule`, in a dict, and `PositionWeightedModuleCollection` are built in.
    `export` rebuilds each processor once, so arguments that do not fit fail then, and not when
    serving.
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


COLLECTIONS = (EmbeddingBagCollection, FeatureProcessedEmbeddingBagCollection)
_FORMAT = "recviz.collection"
_VERSION = 1
_TABLE_FIELDS = ("name", "num_embeddings", "embedding_dim", "feature_names")
# Stored only where set, so that a TorchRec that lacks one can still read the rest.
_OPTIONAL_FIELDS = (
    "weight_init_min",
    "weight_init_max",
    "num_embeddings_post_pruning",
    "need_pos",
    "input_dim",
    "total_num_buckets",
    "enable_embedding_update",
    "stash_weights",
)


@dataclass(frozen=True)
class Config:
    paths: list[str]
    """Where the collection is in the model; several if it is shared, and "" for the root."""
    tables: list[dict[str, Any]]
    is_weighted: bool
    processors: dict[str, Any] | None
    """`{"collection": processor}` or `{"by_feature": {feature: processor}}`."""
    state: dict[str, list[int]]
    """The name and shape of each parameter and buffer, in the operator's order."""
    outputs: list[str]
    widths: list[int]


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers under every name they have, non-persistent ones included."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(chain(parameters, module.named_buffers(remove_duplicate=False)))


def bags_of(collection: Any) -> Any:
    """The EmbeddingBagCollection that a collection is, or holds."""
    return getattr(collection, "_embedding_bag_collection", collection)


def describe(collection: Any, paths: list[str]) -> str:
    bags, processors = bags_of(collection), None
    if bags is not collection:
        held = collection._feature_processors
        if isinstance(held, nn.ModuleDict):
            processors = {"by_feature": {key: describe_processor(p) for key, p in held.items()}}
        else:
            processors = {"collection": describe_processor(held)}
    config = Config(
        paths=paths,
        tables=[_describe_table(table) for table in bags.embedding_bag_configs()],
        is_weighted=bags.is_weighted(),
        processors=processors,
        state={name: list(tensor.shape) for name, tensor in state_of(collection).items()},
        outputs=bags._embedding_names,
        widths=bags._lengths_per_embedding,
    )
    # `item` turns numpy's and torch's scalars, which sizes often are, into Python's.
    stored = {"format": _FORMAT, "version": _VERSION, **vars(config)}
    return json.dumps(stored, default=lambda scalar: scalar.item())


def _describe_table(table: Any) -> dict[str, Any]:
    optional = {field: getattr(table, field, None) for field in _OPTIONAL_FIELDS}
    return {
        **{field: getattr(table, field) for field in _TABLE_FIELDS},
        **{field: v for field, v in optional.items() if v is not None and v is not False},
        "data_type": table.data_type.name,
        "pooling": table.pooling.name,
    }


@lru_cache(maxsize=256)
def parse(text: str) -> Config:
    """The result is shared between callers, who must not change it."""
    try:
        stored = json.loads(text)
        kind, version = stored.pop("format"), stored.pop("version")
    except (ValueError, KeyError, TypeError, AttributeError):
        kind = version = None
    if kind != _FORMAT or type(version) is not int or version < 1:
        raise _damaged(f"it starts {text[:60]!r}")
    if version > _VERSION:
        raise ValueError(
            f"The program's metadata is version {version}, and this recviz reads up to version "
            f"{_VERSION}. Upgrade recviz."
        )
    try:
        return Config(**stored)
    except TypeError as error:
        raise _damaged(str(error)) from error


def build(config: Config) -> Any:
    """The real collection. Its tables are on the meta device until `fill` gives them weights."""
    try:
        tables = [_build_table(**table) for table in config.tables]
        module = EmbeddingBagCollection(tables, config.is_weighted, torch.device("meta"))
        if config.processors is not None:
            module = FeatureProcessedEmbeddingBagCollection(module, _processors(config.processors))
    except (KeyError, TypeError, AttributeError) as error:
        raise _damaged(repr(error)) from error
    shapes = {name: list(tensor.shape) for name, tensor in state_of(module).items()}
    for name in (*config.state, *shapes):
        if (had := config.state.get(name)) != (has := shapes.get(name)):
            raise ValueError(
                f"The collection {config.paths[0]!r} cannot be rebuilt from its configuration: "
                f"{name!r} is {_shape(had)} in the model and {_shape(has)} once rebuilt. A table "
                "must match its config, and a processor its get_init_kwargs()."
            )
    return module


def _build_table(data_type: str, pooling: str, feature_names: list[str], **fields: Any) -> Any:
    if unknown := fields.keys() - {*_TABLE_FIELDS, *_OPTIONAL_FIELDS}:
        raise KeyError(*unknown)
    return EmbeddingBagConfig(
        data_type=DataType[data_type],
        pooling=PoolingType[pooling],
        feature_names=list(feature_names),
        **fields,
    )


def _processors(stored: dict[str, Any]) -> Any:
    # Random initial weights are about to be replaced, and must not advance the caller's seed.
    with torch.random.fork_rng(devices=[]):
        if "collection" in stored:
            return build_processor(stored["collection"])
        return {key: build_processor(item) for key, item in stored["by_feature"].items()}


def fill(collection: Any, config: Config, tensors: Sequence[Tensor]) -> None:
    """Make `tensors` themselves, not copies, the state of a collection that `build` gave."""
    replacements = {}
    old = state_of(collection)
    for name, tensor in zip(config.state, tensors, strict=True):
        path, _, field = name.rpartition(".")
        if isinstance(old[name], nn.Parameter) and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(collection.get_submodule(path), field, tensor)
        replacements[id(old[name])] = tensor
    # Processors such as TorchRec's read their parameters through a plain dict or list beside them.
    for module in collection.modules():
        for held in (vars(module), *vars(module).values()):
            if type(held) in (dict, list):
                for key in list(held) if isinstance(held, dict) else range(len(held)):
                    held[key] = replacements.get(id(held[key]), held[key])
    bags = bags_of(collection)
    bags._device = next(bags.parameters()).device


def _shape(shape: list[int] | None) -> str:
    return "absent" if shape is None else f"of shape {tuple(shape)}"


def _damaged(detail: str) -> ValueError:
    return ValueError(
        f"The program's metadata is damaged, or was not written by recviz ({detail}). "
        "Export the model again with recviz.deploy.export."
    )
