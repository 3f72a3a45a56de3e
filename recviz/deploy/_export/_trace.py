"""From a model and example inputs to an ExportedProgram."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental import _config as shapes_config
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torchrec import KeyedJaggedTensor

from recviz.deploy._export._inputs import as_example, is_batch
from recviz.deploy._export._operator import configs_in
from recviz.deploy._export._ordinary import refuse_variable_batches
from recviz.deploy._export._shadow import shadow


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
    """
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
