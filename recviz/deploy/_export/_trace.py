"""From a model and example inputs to an ExportedProgram. The model is not changed."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from inspect import Parameter, signature
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import OptimizedModule
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx._pytree import register_pytree_flatten_spec
from torch.fx.experimental import _config as shapes_config
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torchrec import KeyedJaggedTensor

from recviz.deploy._compress._modules import CompressedTable
from recviz.deploy._export._config import COLLECTIONS, bags_of, build, describe, parse
from recviz.deploy._export._operator import as_example, call_operator, configs_in, is_batch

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
        # One with compressed tables is made of torch's own operators, and is traced as it is.
        if isinstance(module, COLLECTIONS) and not any(map(_is_compressed, module.modules())):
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


def _is_compressed(module: nn.Module) -> bool:
    return isinstance(module, CompressedTable)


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


_PLAIN = pytree.SUPPORTED_NODES[KeyedJaggedTensor]


class _PrintsAsPlain(type):
    def __repr__(cls) -> str:
        # torch compares an argument's type with the signature's by how the two print.
        return repr(KeyedJaggedTensor)


class _Ordinary(metaclass=_PrintsAsPlain):
    """The stand-in. It has no instances, and unflattens to a KeyedJaggedTensor."""


def _leaves(batch: KeyedJaggedTensor, spec: pytree.TreeSpec) -> list[Any]:
    uneven = batch.variable_stride_per_key() and len(set(batch.stride_per_key())) > 1
    if uneven or batch.inverse_indices_or_none() is not None:
        raise ValueError(
            "The program takes ordinary batches, and this one is variable. Give it "
            "recviz.sparse.expand(batch), or restore it."
        )
    return _PLAIN.flatten_fn(batch)[0]


pytree.register_pytree_node(
    _Ordinary,
    _PLAIN.flatten_fn,
    _PLAIN.unflatten_fn,
    # Saved programs hold this name.
    serialized_type_name="recviz.deploy.ordinary_batch",
    flatten_with_keys_fn=_PLAIN.flatten_with_keys_fn,
)
register_pytree_flatten_spec(_Ordinary, _leaves)


def _marked(spec: pytree.TreeSpec) -> pytree.TreeSpec:
    if spec.is_leaf():
        return spec
    kind = _Ordinary if spec.type is KeyedJaggedTensor else spec.type
    return pytree.TreeSpec(kind, spec.context, [_marked(child) for child in spec.children()])


def refuse_variable_batches(program: ExportedProgram) -> None:
    """Make a program that was traced with a plain, ordinary batch refuse a variable one.

    Such a program has inputs for the strides and the inverse indices, but they were None, so torch
    neither checks them nor lets a saved graph read them. The rest of a variable batch can look just
    like a smaller ordinary one. Only the function that flattens an argument sees all of it, and
    torch picks that by the type that the program's signature names. So that names a stand-in.
    """
    """Every plain batch among its arguments must have been ordinary, as `as_example` leaves it."""
    signature: Any = program.module_call_graph[0].signature
    signature.in_spec = _marked(signature.in_spec)


def export(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> ExportedProgram:
    """Trace `model(*args, **kwargs)` with non-strict `torch.export`, a collection as one operator.

    Each call of an EmbeddingBagCollection or FeatureProcessedEmbeddingBagCollection becomes one
    `torch.ops.recviz.embedding_bag_collection`, which holds its configuration. Id counts, batch
    size and deduplicated sizes are dynamic, as is every other size that the model leaves free.

    The program shares the model's parameters, as any exported program does, and does not keep the
    example inputs. Neither the model nor the inputs are changed. Raises ValueError, with the
    reason, for a module that could not be restored: sharded, fused, quantized and the like.

    - Collections may be nested, shared, tied or the model itself, with any pooling, weights and
      dtype.
    - Arguments may be KJTs or tensors, and a KJT may be built inside `forward`.
    - A size that the model fixes or branches on is checked at each call.
    - A tracked or compiled model exports as a plain one does.

    These are refused, each with what to do instead:

    - **Sharded or fused collection, raw FBGEMM kernel**: Load its weights into plain collections.
    - **Quantized collection**: Export the float model, and quantize after `restore`.
    - **Managed-collision (ZCH) module**: Remap ids outside the model.
    - **Collection subclass with its own `forward`; forward hook inside a collection**: Move that
      code to a module around it.
    - **Table that differs from its config (`max_norm`, say); virtual table**: Use a table that the
      config describes.
    - **Feature processor that is not registered**: Use `register_processor`.

    Everything else, `EmbeddingCollection` included, is traced as `torch.export` traces it, and is
    not restored as its own class.

    Its limits:

    - torch asserts that a size is not 1 in operators such as `reshape`, and `export` lifts those
      assertions. An `if size == 1` in the model *after* such an operator is then not checked.
    - `program.run_decompositions()` traces again, and may bring back the assertion that the batch
      size is not 1.
    - `dedup` cannot be traced. Call it before the model.
    - `KeyedJaggedTensor.permute` inside `forward` asserts, once exported, that its result has ids.
    """
    if (
        "prefer_deferred_runtime_asserts_over_guards"
        not in signature(torch.export.export).parameters
    ):
        raise RuntimeError(
            f"torch {torch.__version__} is too old for export. Install torch 2.13 and TorchRec 1.8."
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError("args is a tuple of the model's arguments. For one, write (batch,).")
    traced = shadow(model)
    if kwargs:
        _name_keywords(traced, list(kwargs))
    inputs = pytree.tree_map(as_example, (tuple(args), dict(kwargs or {})), is_leaf=is_batch)
    not_one = _NotOne()
    # Otherwise torch assumes that no dynamic size is 0 or 1, and freezes those that are.
    with shapes_config.patch(backed_size_oblivious=True), not_one:  # type: ignore[attr-defined]
        program = torch.export.export(
            traced,
            *inputs,
            dynamic_shapes=_free_sizes(inputs).dynamic_shapes(traced, *inputs),
            strict=False,
            # Guards would be checked only while the program has its example inputs.
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    not_one.lift(program)
    if any(configs_in(program.graph_module)):  # Other programs load without recviz.
        refuse_variable_batches(program)
    # torch saves these by pickling, and loading a pickled KJT takes weights_only=False.
    program.example_inputs = None
    return program


def _name_keywords(module: nn.Module, names: list[str]) -> None:
    """Spell out a `**kwargs` of `forward`, in which torch cannot match sizes to arguments."""
    declared = signature(module.forward)
    known = {n: p for n, p in declared.parameters.items() if p.kind != Parameter.VAR_KEYWORD}
    if extra := [Parameter(name, Parameter.KEYWORD_ONLY) for name in names if name not in known]:
        forward: Any = partial(module.forward)
        forward.__signature__ = declared.replace(parameters=[*known.values(), *extra])
        module.forward = forward


class _NotOne(TorchFunctionMode):
    """Notes where torch's own operators assume that a size is not 1, and lifts that afterwards.

    `reshape` or attention asks only to learn whether it could skip a copy, and what is traced is
    right for 1 too. Where the model's code asks, it may branch, so that assertion must stay.
    """

    def __init__(self) -> None:
        super().__init__()
        self._needless: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fake: Any = torch._guards.active_fake_mode()
        shapes = fake and fake.shape_env
        # Under None are the assertions about the sizes of inputs.
        known = len(shapes.deferred_runtime_asserts.get(None, ())) if shapes else 0
        result = func(*args, **(kwargs or {}))
        for check in shapes.deferred_runtime_asserts.get(None, ())[known:] if shapes else ():
            if getattr(check.expr, "rel_op", None) == "!=" and check.expr.rhs == 1:
                self._needless.append(f"expression {check.expr} on node")
        return result

    def lift(self, program: ExportedProgram) -> None:
        assertion = torch.ops.aten._assert_scalar.default
        for module in program.graph_module.modules():
            if isinstance(module, fx.GraphModule):
                for node in module.graph.find_nodes(op="call_function", target=assertion):
                    if any(text in str(node.args[1]) for text in self._needless):
                        module.graph.erase_node(node)
                module.recompile()


def _free_sizes(inputs: Any) -> ShapesCollection:
    sizes = ShapesCollection()
    for item in pytree.tree_leaves(inputs, is_leaf=is_batch):
        if isinstance(item, KeyedJaggedTensor):
            inverse = item.inverse_indices_or_none()
            for leaf in pytree.tree_leaves(item):
                if leaf is not None and leaf is not item._stride_per_key_per_rank:
                    sizes[leaf] = {1 if inverse and leaf is inverse[1] else 0: Dim.AUTO}
        elif isinstance(item, Tensor):
            # A later size of 1 is there to broadcast.
            free = [dim for dim, size in enumerate(item.shape) if dim == 0 or size != 1]
            sizes[item] = dict.fromkeys(free, Dim.AUTO)
    return sizes
