"""A KeyedJaggedTensor with a pytree node of its own, which loses nothing."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _pytree as pytree
from torchrec import KeyedJaggedTensor

from recviz._names import listing

# The keys, and the names of the leaves. Saved programs hold it, so it is a stored format.
_Context = tuple[list[str], list[str]]


class KeepStrideKJT(KeyedJaggedTensor):
    """What `keep_stride` returns. It has lengths, and its inverse indices are in key order."""

    # Shape (stride, 0), and only where no other leaf's shape gives the stride. As a shape, the
    # stride outlives maps over the leaves, is known to fake tensors, and can be made dynamic.
    _examples: Tensor | None = None

    @property
    def _inverse(self) -> Tensor | None:
        return None if self._inverse_indices is None else self._inverse_indices[1]

    def stride(self) -> int:
        if self._examples is not None:
            return self._examples.shape[0]
        if self._inverse is not None:
            return self._inverse.shape[1]
        return self._lengths.numel() // len(self._keys)

    def to(self, *args: Any, **kwargs: Any) -> KeyedJaggedTensor:
        return self._carry(super().to(*args, **kwargs))

    def pin_memory(self) -> KeyedJaggedTensor:
        return self._carry(super().pin_memory())

    def _carry(self, moved: KeyedJaggedTensor) -> KeyedJaggedTensor:
        moved.__class__, moved._examples = KeepStrideKJT, self._examples
        return moved


def keep_stride(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """The same batch, as a KeyedJaggedTensor that pytree operations and `torch.export` keep whole.

    TorchRec's own pytree node drops an explicit `stride`, and relabels inverse indices that are
    not in key order. The result keeps its stride through flattening, `tree_map`, `to`, fake
    tensors and export, and has its inverse indices put in key order. It shares the other tensors
    with `kjt`, which is left as it was. Every leaf is a tensor, never None.

    The stride is read from a leaf's shape, so it can be dynamic. `to` and `pin_memory` keep the
    subclass; `split` and `permute` give plain KJTs. A program exported with such a batch expects
    one, and loading it needs `recviz.sparse` imported. `recviz.deploy.export` sets the dynamic
    sizes for you.
    """
    require_kjt(kjt)
    if isinstance(kjt, KeepStrideKJT):
        return kjt
    keys, lengths, inverse = list(kjt.keys()), flat_lengths(kjt), inverse_by_key(kjt)
    strides = kjt._stride_per_key_per_rank if kjt.variable_stride_per_key() else None
    stride = kjt._stride
    if inverse is not None:
        implied = stride is None or stride == inverse.shape[1]
    else:
        even = strides is None and bool(keys)
        implied = even and (stride is None or stride * len(keys) == lengths.numel())
    if not implied and stride is None:
        stride = int(strides.sum(1).max()) if strides is not None and keys else 0
    kept = KeepStrideKJT(
        keys=keys,
        values=kjt.values(),
        weights=kjt.weights_or_none(),
        lengths=lengths,
        stride=stride,
        stride_per_key_per_rank=strides,
        length_per_key=kjt.length_per_key_or_none(),
        inverse_indices=None if inverse is None else (keys, inverse),
    )
    if not implied:
        kept._examples = torch.empty(stride, 0, dtype=lengths.dtype, device=lengths.device)
    return kept


def require_kjt(kjt: object) -> None:
    if not isinstance(kjt, KeyedJaggedTensor):
        raise TypeError(
            f"Expected a KeyedJaggedTensor, not {type(kjt).__name__}. "
            "recviz.sparse.to_kjt makes one from a polars frame."
        )


def flat_lengths(kjt: KeyedJaggedTensor) -> Tensor:
    """As `kjt.lengths()`, which would store a new tensor on the caller's batch."""
    lengths, offsets = kjt.lengths_or_none(), kjt.offsets_or_none()
    if lengths is not None:
        return lengths if lengths.dim() == 1 else lengths.reshape(-1)
    if offsets is not None:
        return offsets[1:] - offsets[:-1]
    if kjt.keys():
        raise ValueError("The batch has neither lengths nor offsets. Give it one of them.")
    return torch.empty(0, dtype=torch.int32, device=kjt.values().device)


def inverse_by_key(kjt: KeyedJaggedTensor) -> Tensor | None:
    """The inverse indices, if any, as a row for each of the batch's keys in turn."""
    if kjt.inverse_indices_or_none() is None:
        return None
    names, indices = kjt.inverse_indices()
    keys = list(kjt.keys())
    if list(names) == keys:
        return indices
    if missing := [key for key in keys if key not in names]:
        raise ValueError(f"inverse_indices needs a row for {listing(missing)}, and has none.")
    return indices[[names.index(key) for key in keys]]


# Offsets are left out: TorchRec caches them on first use, which would change a batch's structure.
_LEAVES = ("_values", "_weights", "_lengths", "_stride_per_key_per_rank", "_inverse", "_examples")


def _flatten(kjt: KeepStrideKJT) -> tuple[list[Any], _Context]:
    names = [name for name in _LEAVES if getattr(kjt, name) is not None]
    return [getattr(kjt, name) for name in names], (list(kjt.keys()), names)


def _flatten_with_keys(kjt: KeepStrideKJT) -> tuple[list[Any], _Context]:
    leaves, context = _flatten(kjt)
    return list(zip(map(pytree.GetAttrKey, context[1]), leaves, strict=True)), context


def _unflatten(leaves: Iterable[Any], context: _Context) -> KeepStrideKJT:
    keys, names = context
    given = dict(zip(names, leaves, strict=True))
    kjt = KeepStrideKJT(list(keys), given["_values"], given.get("_weights"))
    # Set afterwards, because the constructor refuses leaves that were mapped to non-tensors.
    kjt._lengths = given["_lengths"]
    kjt._stride_per_key_per_rank = given.get("_stride_per_key_per_rank")
    kjt._examples = given.get("_examples")
    if "_inverse" in given:
        kjt._inverse_indices = (kjt.keys(), given["_inverse"])
    if isinstance(kjt._examples, Tensor):
        kjt._stride = kjt.stride()  # TorchRec's `split` and `permute` pass on the attribute.
    return kjt


pytree.register_pytree_node(
    KeepStrideKJT,
    _flatten,
    _unflatten,
    serialized_type_name="recviz.sparse.keep_stride",
    to_dumpable_context=json.dumps,
    from_dumpable_context=lambda text: tuple(json.loads(text)),
    flatten_with_keys_fn=_flatten_with_keys,
)
register_pytree_flatten_spec(KeepStrideKJT, lambda kjt, spec: _flatten(kjt)[0])
