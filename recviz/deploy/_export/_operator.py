"""The operator that stands for a collection, and its inputs. Saved programs hold its schema."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree
from torchrec import KeyedJaggedTensor, KeyedTensor

from recviz._names import listing
from recviz.deploy._export._config import build, fill, parse, state_of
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
        raise ValueError(
            "The program was exported with a weighted batch, and this has no weights. Give it "
            "some, or export again with a batch like this one."
        )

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


@torch.library.custom_op("recviz::embedding_bag_collection", mutates_args=())
def _lookup(
    config: str,
    state: Sequence[Tensor],
    keys: str,
    values: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    strides: Tensor | None,
    inverse: Tensor | None,
) -> Tensor:
    """The pooled rows, `[examples, sum of widths]`, as a real collection around `state` gives."""
    parsed = parse(config)
    collection = build(parsed)
    # A processor may update its buffers, and the operator has promised to change nothing.
    buffers = dict(collection.named_buffers(remove_duplicate=False))
    named = zip(parsed.state, state, strict=True)
    fill(collection, parsed, [t.clone() if n in buffers else t for n, t in named])
    with torch.no_grad():
        return pool(collection, config, keys, values, lengths, weights, strides, inverse)


@_lookup.register_fake
def _shape_of_lookup(
    config: str,
    state: Sequence[Tensor],
    keys: str,
    values: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    strides: Tensor | None,
    inverse: Tensor | None,
) -> Tensor:
    examples: Any
    if inverse is not None:
        examples = inverse.shape[1]
    elif strides is not None:
        examples = torch.library.get_ctx().new_dynamic_size()
    else:
        examples = lengths.shape[0] // len(json.loads(keys))
    # TorchRec pools to float32 whatever the tables hold.
    return values.new_empty((examples, sum(parse(config).widths)), dtype=torch.float32)


def _no_backward(context: Any, gradient: Tensor) -> None:
    raise RuntimeError(
        "An exported program's tables cannot be trained. Train recviz.deploy.restore(program)."
    )


_lookup.register_autograd(_no_backward)
OPERATOR = torch.ops.recviz.embedding_bag_collection.default


def configs_in(graph: fx.GraphModule) -> Iterator[str]:
    """The configuration of each call of the operator, in nested graphs too."""
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=OPERATOR):
                yield str(node.args[0])


def call_operator(collection: nn.Module, config: str, features: KeyedJaggedTensor) -> KeyedTensor:
    """What replaces a collection's `forward` while the model is traced."""
    parsed = parse(config)
    where = f"The collection {parsed.paths[0]!r}"
    if not isinstance(features, KeyedJaggedTensor):
        raise TypeError(f"{where} was given a {type(features).__name__}. Give it a KJT.")
    keys, weights = list(features.keys()), features.weights_or_none()
    if missing := [f for table in parsed.tables for f in table["feature_names"] if f not in keys]:
        raise ValueError(f"{where} needs {listing(missing)}, but the batch has {listing(keys)}.")
    if parsed.is_weighted and parsed.processors is None and weights is None:
        raise ValueError(f"{where} is weighted, but the batch has no weights. Give it some.")
    pooled = OPERATOR(
        config,
        list(state_of(collection).values()),
        json.dumps(keys),
        features.values(),
        flat_lengths(features),
        weights,
        features._stride_per_key_per_rank if features.variable_stride_per_key() else None,
        inverse_by_key(features),
    )
    return KeyedTensor(list(parsed.outputs), list(parsed.widths), pooled)


def pool(
    collection: nn.Module,
    config: str,
    keys: str,
    values: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    strides: Tensor | None,
    inverse: Tensor | None,
) -> Tensor:
    """The operator's result, from a real collection, which may since have been sharded."""
    parsed, names = parse(config), json.loads(keys)
    if strides is None and lengths.shape[0] % len(names):
        raise ValueError(
            f"The program takes ordinary batches, but {len(lengths)} bags do not divide among "
            f"{listing(names)}. Give it recviz.sparse.expand(batch), or restore it."
        )
    batch = KeyedJaggedTensor(
        names,
        values,
        weights,
        lengths,
        stride_per_key_per_rank=strides,
        inverse_indices=None if inverse is None else (names, inverse),
    )
    if inverse is not None and parsed.processors is not None:
        batch = expand(batch)  # TorchRec's feature processors drop the inverse indices.
    output = collection(batch)
    # A sharded collection orders its columns by how each table is sharded.
    if list(output.keys()) != parsed.outputs:
        return torch.cat([output[name] for name in parsed.outputs], dim=1)
    return output.values()
