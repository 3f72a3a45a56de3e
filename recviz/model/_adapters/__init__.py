"""Finds a model's embedding tables. One adapter per kind of module knows its insides."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib import import_module

from torch import nn

from recviz._names import unknown_table
from recviz.model._adapters._base import Adapter, Found, Place, Table, Unsupported

# An adapter is loaded only once the user has imported the library that it is for.
_ADAPTERS = (
    ("torchrec", "_sharded"),
    ("torchrec", "_torchrec"),
    ("fbgemm_gpu", "_fbgemm"),
    ("torch", "_torch"),
)
# The attributes under which wrappers keep the real module. They leave no trace in table names.
_WRAPPED = (
    "_dmp_wrapped_module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
)


def unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrap(module.module)
    for name in _WRAPPED:
        inner = module._modules.get(name) if name in module._modules else None
        if inner is not None:
            return unwrap(inner)
    return module


def _walk(place: Place, adapters: list[Adapter], found: Found, seen: set[nn.Module]) -> None:
    module = place.module
    plain = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
    if module in seen and not plain:  # A plain module's second name becomes an alias.
        return
    seen.add(module)
    known = len(found.sources)
    try:
        taken = any(adapt(place, found) for adapt in adapters)
    except Unsupported as error:
        found.unsupported[place.name] = f"{type(module).__name__}: {error}"
        return
    except AttributeError as error:
        found.unsupported[place.name] = (
            f"{type(module).__name__}: recviz relies on an attribute that this version of TorchRec "
            f"or FBGEMM lacks ({error}). See docs/install.md for the supported versions"
        )
        return
    if taken:
        found.modules[place.path] = module
        added = [source.module for source in found.sources[known:]]
        seen.update(added)
        found.watched.update(added)
    # Not `named_children`: sharded modules override it, and it hides a module's second name.
    for name, child in module._modules.items():
        if child is not None and not (taken and name in ("embedding_bags", "embeddings", "tbes")):
            _walk(Place(unwrap(child), place.below(name), module), adapters, found, seen)


def _survey(model: nn.Module) -> Found:
    adapters = [
        import_module(f"{__name__}.{name}").adapt
        for library, name in _ADAPTERS
        if sys.modules.get(library)
    ]
    found = Found()
    _walk(Place(unwrap(model), "", None), adapters, found, set())
    return found


def has_embeddings(value: object) -> bool:
    if not isinstance(value, nn.Module):
        return False
    found = _survey(value)
    return bool(found.tables or found.unsupported)


def _leave_out(found: Found, skip: Iterable[str]) -> None:
    """Drop the tables and modules that have one of `skip` as a dotted part of their name."""
    names = {name: t for t in found.tables for name in (t.name, *t.aliases)}
    known, kept = [*names, *found.unsupported], set(found.tables)
    for part in [skip] if isinstance(skip, str) else skip:
        matches = [name for name in known if f".{part}." in f".{name}."]
        if not matches:
            raise unknown_table(part, known)
        for name in matches:
            found.unsupported.pop(name, None)
            kept.discard(names.get(name))
    found.tables = [table for table in found.tables if table in kept]
    for source in found.sources:
        source.keep(kept)
    found.sources = [source for source in found.sources if source.tables]


def discover(model: nn.Module, skip: Iterable[str] = ()) -> Found:
    """The model's tables and the sources of their lookups. Raises if there are none."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"recviz attaches to a torch.nn.Module, not to a {type(model).__name__}. "
            "Pass the model that holds the embedding tables."
        )
    found = _survey(model)
    had_any = bool(found.tables or found.unsupported)
    for source in found.sources:
        if source.describes_features and source.covered_by is None:
            for feature, tables in source.features().items():
                fed = found.feeds.setdefault(feature, [])
                fed += [table for table in tables if table not in fed]
    _leave_out(found, skip)
    if found.tables:
        return found
    kind = type(model).__name__
    if found.unsupported:
        reasons = " ".join(f"{name!r} is a {why}." for name, why in found.unsupported.items())
        raise ValueError(f"No table of this {kind} can be tracked. {reasons}")
    if had_any:
        raise ValueError(f"Every table of this {kind} is skipped. Skip fewer.")
    raise ValueError(
        f"This {kind} has no embedding tables. recviz looks for nn.Embedding, nn.EmbeddingBag, "
        "TorchRec collections and FBGEMM table-batched modules among its submodules; a module "
        "kept in a plain list or dict is not one, so use nn.ModuleList or nn.ModuleDict."
    )


def outdated(root: nn.Module | None, found: Found) -> dict[str, list[Table]]:
    """What has changed in the model since `discover`, in words, with the tables that it affects."""
    changes = {f"{t.name!r} was resized": [t] for t in found.tables if t.was_resized()}
    watched = {source.module for source in found.sources}
    for path, module in found.modules.items() if root is not None else ():
        now = root
        for name in path.split(".") if path else ():
            child = now._modules[name] if now is not None and name in now._modules else None
            now = None if child is None else unwrap(child)
        if now is not module and not watched.isdisjoint(nn.Module.modules(module)):
            tables = [t for t in found.tables if f"{t.name}.".startswith(f"{path}.")]
            changes[f"{path!r} was replaced"] = tables
    return changes
