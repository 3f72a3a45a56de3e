"""Batches in the form that a program is traced with, and in the form that it then expects."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torchrec import KeyedJaggedTensor

from recviz._names import listing
from recviz.sparse._stride import KeepStrideKJT, flat_lengths, inverse_by_key, keep_stride
from recviz.sparse._variable import expand


def is_batch(value: Any) -> bool:
    return isinstance(value, KeyedJaggedTensor)


def as_example(value: Any) -> Any:
    """A copy of an input, since torch would take two uses of one tensor to be one input."""
    if is_batch(value):
        kept: Any = keep_stride(value)
        if kept is value or kept._examples is not None or _is_variable(kept):
            value = kept
        else:
            # Only one of the two: a batch gains the other when it is first used.
            lengths = value.lengths_or_none()
            offsets = value.offsets() if lengths is None else None
            weights = value.weights_or_none()
            value = KeyedJaggedTensor(kept.keys(), value.values(), weights, lengths, offsets)
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)


def conform(example: Any, value: Any) -> Any:
    """`value`, and if it is a batch then with the keys, class and layout that `example` has."""
    if not is_batch(example):
        return value
    if not is_batch(value):
        raise TypeError(f"The program takes a KeyedJaggedTensor, not a {type(value).__name__}.")
    keys = list(example.keys())
    if missing := [key for key in keys if key not in value.keys()]:  # noqa: SIM118
        raise ValueError(
            f"The program needs {listing(missing)}, but the batch has {listing(value.keys())}."
        )
    weighted = example.weights_or_none() is not None
    if weighted and value.weights_or_none() is None:
        raise ValueError("The program was exported with a weighted batch, and this has no weights.")

    if not _is_variable(example) or not value.variable_stride_per_key():
        value = expand(value)
    batch: Any = keep_stride(value)
    stride, inverse = batch.stride(), inverse_by_key(batch)
    values, weights, lengths = batch.values(), batch.weights_or_none(), flat_lengths(batch)
    strides = batch.stride_per_key()
    if batch.keys() != keys:
        order = [batch.keys().index(key) for key in keys]
        ids = [int(part.sum()) for part in lengths.split(strides)]
        values, lengths = _reorder(values, ids, order), _reorder(lengths, strides, order)
        weights = None if weights is None else _reorder(weights, ids, order)
        strides = [strides[index] for index in order]
        inverse = None if inverse is None else inverse[order]

    if example.inverse_indices_or_none() is None:
        if inverse is not None:
            return conform(example, expand(value))
    elif inverse is None:
        expand(value)  # Raises if the strides differ, since no inverse then fits.
        inverse = torch.arange(stride, device=values.device).repeat(len(keys), 1)
    batch = KeyedJaggedTensor(
        keys,
        values,
        weights if weighted else None,
        lengths,
        stride=stride,
        stride_per_key_per_rank=(
            torch.tensor(strides, dtype=torch.int32).unsqueeze(1)
            if example.variable_stride_per_key()
            else None
        ),
        inverse_indices=None if inverse is None else (keys, inverse),
    )
    if isinstance(example, KeepStrideKJT):
        batch = keep_stride(batch)
        if example._examples is not None:
            batch._examples = lengths.new_empty(stride, 0)
    elif example.offsets_or_none() is not None:
        batch.offsets()
    elif example.lengths().dim() == 2:
        batch._lengths = lengths.view(len(keys), stride)
    return batch


def _is_variable(batch: KeyedJaggedTensor) -> bool:
    return batch.variable_stride_per_key() or batch.inverse_indices_or_none() is not None


def _reorder(tensor: Tensor, sizes: list[int], order: list[int]) -> Tensor:
    parts = tensor.split(sizes)
    return torch.cat([tensor[:0], *(parts[index] for index in order)])
