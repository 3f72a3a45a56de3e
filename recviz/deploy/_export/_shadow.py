"""A copy of the model to trace, whose collections call the operator. The model is only read."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DistributedDataParallel

from recviz.deploy._export._config import COLLECTIONS, bags_of, build, describe, parse
from recviz.deploy._export._operator import call_operator

_UNSHARDED = "Load its state_dict into the model built with plain collections, and export that."
# By the package that defines a class, so that these need not be imported, nor listed one by one.
_REFUSED = {
    "torchrec.distributed": f"is sharded, so each rank holds only part of it. {_UNSHARDED}",
    "torchrec.modules.fused_": f"keeps its weights and optimizer inside a kernel. {_UNSHARDED}",
    "torchrec.quant": "is quantized. Export the float model, and quantize after restore.",
    "torchrec.modules.mc_": "remaps ids by state that changes as it runs. Remap them outside the "
    "model, and export the rest.",
    "fbgemm_gpu": "is a raw FBGEMM kernel. Put its weights in an EmbeddingBagCollection.",
}
_TABLE_OPTIONS = ("mode", "max_norm", "padding_idx", "include_last_offset")


def shadow(model: nn.Module) -> nn.Module:
    """New modules around the model's own parameters, with copies of its buffers."""
    for path, module in model.named_modules():
        for cls in type(module).__mro__:
            for package, reason in _REFUSED.items():
                if cls.__module__.startswith(package):
                    raise _refusal(path, module, reason)
    root = _copy(model, {id(buffer): buffer.clone() for buffer in model.buffers()})
    paths = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        if isinstance(module, COLLECTIONS):
            paths[module].append(path)
    configs = {collection: _checked(collection, names) for collection, names in paths.items()}
    # The operator never calls the collection inside a feature-processed one, so that gets into
    # the program only if the model calls it too.
    for collection, config in configs.items():
        collection.forward = partial(call_operator, collection, config)
    return root


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Unlike deepcopy, this shares whatever is not a module or a way to reach one."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, OptimizedModule):
        return _copy(value._orig_mod, copies)
    if isinstance(value, DistributedDataParallel):
        return _copy(value.module, copies)
    if isinstance(value, nn.Module):
        module = copies[id(value)] = object.__new__(type(value))
        vars(module).update(_copy(vars(value), copies))
        vars(module).pop("_compiled_call_impl", None)
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if _is_ours(hook)]:
                del hooks[key]
        return module
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copy(value.__self__, copies))
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _copy(item, copies)) for key, item in value.items())
    if type(value) in (list, tuple, set):
        return type(value)(_copy(item, copies) for item in value)
    return value


def _is_ours(hook: object) -> bool:
    return type(hook).__module__.startswith("recviz.")


def _checked(collection: nn.Module, paths: list[str]) -> str:
    """The collection's configuration, once it is known to say all that the collection does."""
    path = paths[0]
    forward = getattr(collection.forward, "__func__", None)
    if not any(forward is cls.forward for cls in COLLECTIONS):
        raise _refusal(
            path, collection, "has a `forward` of its own. Move that to a module around it."
        )
    for name, inner in collection.named_modules(prefix=path):
        # A collection's own hooks are traced, except at the root, which is restored bare.
        if (inner._forward_pre_hooks or inner._forward_hooks) and (name != path or not path):
            raise _refusal(
                name, inner, "has a forward hook, which the operator would skip. Remove it."
            )
    bags = bags_of(collection)
    if any(getattr(table, "use_virtual_table", False) for table in bags.embedding_bag_configs()):
        raise _refusal(path, collection, "has a virtual table. Copy its rows to an ordinary one.")
    config = describe(collection, paths)
    for name, expected in bags_of(build(parse(config))).embedding_bags.items():
        table = bags.embedding_bags[name]
        if type(table) is not type(expected) or any(
            getattr(table, option) != getattr(expected, option) for option in _TABLE_OPTIONS
        ):
            raise _refusal(
                path,
                collection,
                f"has {table} as its table {name!r}, where its config gives {expected}. "
                "Only the config is stored, so make the two agree.",
            )
    return config


def _refusal(path: str, module: nn.Module, reason: str) -> ValueError:
    where = repr(path) if path else "the model"
    return ValueError(f"Cannot export {where}: this {type(module).__name__} {reason}")
