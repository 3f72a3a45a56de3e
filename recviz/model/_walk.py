"""Walks a model's modules by the names that its `state_dict` gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn

# The attributes under which wrappers keep the real module. They leave no trace in table names.
WRAPPED = (
    "_dmp_wrapped_module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
)


class Place(NamedTuple):
    """A module and where it sits. `path` is its prefix in the model's `state_dict`."""

    module: nn.Module
    path: str
    parent: nn.Module | None
    # Around the module, the outermost first.
    wrappers: tuple[nn.Module, ...]

    @property
    def name(self) -> str:
        return self.path or "embedding"

    def below(self, *names: str) -> str:
        return ".".join((self.path, *names) if self.path else names)


def _layers(module: nn.Module) -> list[nn.Module]:
    parallel = isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    for name in ("module",) if parallel else WRAPPED:
        if name in module._modules and (inner := module._modules[name]) is not None:
            return [module, *_layers(inner)]
    return [module]


def unwrap(module: nn.Module) -> nn.Module:
    return _layers(module)[-1]


def walk(
    module: nn.Module,
    enters: Callable[[Place, str], object] = lambda place, child: True,
    path: str = "",
    parent: nn.Module | None = None,
) -> Iterator[Place]:
    """Parents first. `enters` is asked about a child only once its parent has been dealt with."""
    *wrappers, inner = _layers(module)
    yield (place := Place(inner, path, parent, tuple(wrappers)))
    # Not `named_children`: sharded modules override it, and it hides a module's second name.
    for name, child in inner._modules.items():
        if child is not None and enters(place, name):
            yield from walk(child, enters, place.below(name), inner)
