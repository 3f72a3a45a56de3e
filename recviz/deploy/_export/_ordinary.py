"""Makes a program that was traced with a plain, ordinary batch refuse a variable one.

Such a program has inputs for the strides and the inverse indices, but they were None, so torch
neither checks them nor lets a saved graph read them. The rest of a variable batch can look just
like a smaller ordinary one. Only the function that flattens an argument sees all of it, and torch
picks that by the type that the program's signature names. So the signature names a stand-in.
"""

from __future__ import annotations

from typing import Any

from torch.export import ExportedProgram
from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _pytree as pytree
from torchrec import KeyedJaggedTensor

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
    """Every plain batch among its arguments must have been ordinary, as `as_example` leaves it."""
    signature: Any = program.module_call_graph[0].signature
    signature.in_spec = _marked(signature.in_spec)
