"""Finds a model's embedding tables. One adapter per kind of module knows its insides.

- **PyTorch**: `nn.Embedding` and `nn.EmbeddingBag`. A subclass with its own `forward` is counted by
  the rows that it really reads, after any hashing or shifting.
- **TorchRec**: `EmbeddingBagCollection` and `EmbeddingCollection`; their feature-processed, fused,
  quantized and managed-collision forms; and all of those that train under
  `DistributedModelParallel`, also in 2D (`DMPCollection`) and under the sparse-dist, fused and
  semi-sync pipelines.
- **FBGEMM**: The split, dense and IntNBit table-batched modules.

Weights may be in any float type, FP8 included, behind FBGEMM's GPU cache, or a `DTensor`, as under
FSDP2 and tensor parallelism.

These cases get a warning and a note:

- **Weights that are parametrized or flattened by FSDP1; quantized tables sharded for inference**:
  Counted, with no drift.
- **TorchScript modules, `torch.ao` quantized tables, FBGEMM's SSD and key-value tables, a sharded
  bare `nn.EmbeddingBag`**: Not tracked. The other tables of the same collection are.
- **Calls under `torch.vmap`, in a forked process or in a CUDA graph; a subclass that reads a slice
  of its weight**: Those are not counted, and `exact` is false.
- `use_index_dedup=True`: A row counts once for each rank's batch, and `exact` is false.
- **Ids after an `nn.EmbeddingBag`'s last offset, which torch reads on some paths**: Those are not
  counted, and `exact` is false.

A weight that is read without calling its module is noticed, and `functional=True` can count it.
Lookups in a spawned process are not seen, as its copy of the model is not tracked.

A table whose rows move though it has had no lookup is not `exact`, and a note says so. Its first
gradient shows that, and so does a snapshot, which compares up to 65,536 of the rows that have a
starting value.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib import import_module
from itertools import islice

from torch import nn
from torch.nn.parameter import is_lazy

from recviz._names import unknown_table
from recviz.model._adapters._base import Adapter, LooseMatrix, ModelTables, Table, Unsupported
from recviz.model._adapters._torch import add_functions
from recviz.model._walk import Place, unwrap, walk

# An adapter is loaded only once the user has imported the library that it is for.
_ADAPTERS = (
    ("torchrec", "_sharded"),
    ("torchrec", "_torchrec"),
    ("fbgemm_gpu", "_fbgemm"),
    ("torch", "_torch"),
)
# Their modules read no table but by calling its module.
_LIBRARIES = (
    "torch.",
    "torchrec.modules.",
    "torchrec.distributed.",
    "torchrec.quant.",
    "fbgemm_gpu.",
)
# Their modules keep tables inside kernels, and not each in a parameter.
KERNEL_PACKAGES = (
    "fbgemm_gpu",
    "torchrec.distributed",
    "torchrec.quant",
    "torchrec.modules.fused_",
)
# Where a collection keeps the modules that its adapter has dealt with.
_HOLDERS = ("embedding_bags", "embeddings", "tbes")


def _adapt(place: Place, adapters: list[Adapter], found: ModelTables) -> bool:
    """Whether the module's children are worth a look."""
    module, known = place.module, len(found.sources)
    try:
        if any(adapt(place, found) for adapt in adapters):
            found.modules[place.path] = module
            found.watched.update(source.module for source in found.sources[known:])
        return True
    except Unsupported as error:
        found.unsupported[place.name] = f"{type(module).__name__}: {error}"
    except AttributeError as error:
        found.unsupported[place.name] = (
            f"{type(module).__name__}: recviz relies on an attribute that this version of TorchRec "
            f"or FBGEMM lacks ({error}). See docs/install.md for the supported versions"
        )
    return False


def _look_around(place: Place, found: ModelTables, readers: dict[nn.Module | None, None]) -> None:
    """Note the matrices of a module that is no table's, and whose code may read those or tables."""
    module, known = place.module, len(found.matrices)
    compiled = getattr(module, "_compiled_call_impl", None) is not None
    found.is_compiled |= compiled or any("_orig_mod" in w._modules for w in place.wrappers)
    found.attends |= isinstance(module, nn.MultiheadAttention)
    for name, held in (
        vars(module).items() if not type(module).__module__.startswith(_LIBRARIES) else ()
    ):
        if type(held) in (dict, list, tuple) and name != "_modules":
            items = held.items() if isinstance(held, dict) else enumerate(held)
            for key, value in islice(items, 1000):
                if issubclass(type(value), (nn.Embedding, nn.EmbeddingBag)):
                    found.unregistered[value] = f"{place.below(name)}[{key!r}]"
    if place.path not in found.modules:
        for name, values in (*module._parameters.items(), *module._buffers.items()):
            if (
                values is not None
                and not is_lazy(values)
                and values.dim() == 2
                and values.is_floating_point()
            ):
                full_name = place.name if name == "weight" else place.below(name)
                found.matrices.append(LooseMatrix(full_name, module, name))
    if place.path in found.modules or len(found.matrices) > known:
        readers.update(dict.fromkeys([place.parent, module]))


def _survey(model: nn.Module) -> ModelTables:
    adapters = [
        import_module(f"{__name__}.{name}").adapt
        for library, name in _ADAPTERS
        if sys.modules.get(library)
    ]
    found, seen, opened = ModelTables(), set(), set()
    readers: dict[nn.Module | None, None] = {unwrap(model): None}

    def enters(place: Place, child: str) -> bool:
        return place.path in opened and not (place.path in found.modules and child in _HOLDERS)

    for place in walk(model, enters):
        module = place.module
        # A plain module's second name becomes an alias.
        is_new = module not in seen and module not in found.watched
        if is_new or isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            seen.add(module)
            if _adapt(place, adapters, found):
                opened.add(place.path)
                _look_around(place, found, readers)
    theirs = (m for m in readers if m is not None and m not in found.watched)
    found.readers = [m for m in theirs if not type(m).__module__.startswith(_LIBRARIES)]
    return found


def has_embeddings(value: object) -> bool:
    if not isinstance(value, nn.Module):
        return False
    found = _survey(value)
    return bool(found.tables or found.unsupported)


def trainable_modules(model: nn.Module) -> set[nn.Module]:
    """Those that hold its tables, if any of the tables can learn."""
    found = _survey(model)
    return set(found.modules.values()) if any(t.is_trainable for t in found.tables) else set()


def _leave_out(found: ModelTables, skip: Iterable[str]) -> None:
    """Drop the tables and modules that have one of `skip` as a dotted part of their name."""
    names = {name: t for t in found.tables for name in (t.name, *t.aliases)}
    known, kept = [*names, *found.unsupported], set(found.tables)
    for part in [skip] if isinstance(skip, str) else skip:
        matches = [name for name in known if f".{part}." in f".{name}."]
        others = [m for m in found.matrices if f".{part}." not in f".{m.name}."]
        if not matches and len(others) == len(found.matrices):
            raise unknown_table(part, known)
        # One that is tied to a table still says that the table is read directly.
        found.matrices = [m for m in found.matrices if id(m.values) in found.owners] + [
            m for m in others if id(m.values) not in found.owners
        ]
        for name in matches:
            found.unsupported.pop(name, None)
            kept.discard(names.get(name))
    found.tables = [table for table in found.tables if table in kept]
    for source in found.sources:
        source.keep(kept)
    found.sources = [source for source in found.sources if source.tables]


def discover(
    model: nn.Module, skip: Iterable[str] = (), functional: bool = False, may_skip_all: bool = False
) -> ModelTables:
    """The model's tables and the sources of their lookups. Raises if there are none."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"recviz attaches to a torch.nn.Module, not to a {type(model).__name__}. "
            "Pass the model that holds the embedding tables."
        )
    found = _survey(model)
    if functional:
        add_functions(found)
    had_any = bool(found.tables or found.unsupported)
    for source in found.sources:
        if source.describes_features and source.covered_by is None:
            for feature, tables in source.features().items():
                fed = found.feeds.setdefault(feature, [])
                fed += [table for table in tables if table not in fed]
    _leave_out(found, skip)
    if found.tables or (may_skip_all and had_any and not found.unsupported):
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
        "kept in a plain list or dict is not one, so use nn.ModuleList or nn.ModuleDict. "
        "For a matrix that F.embedding reads, pass `functional=True` to track."
    )


def outdated(root: nn.Module | None, found: ModelTables) -> dict[str, list[Table]]:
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
