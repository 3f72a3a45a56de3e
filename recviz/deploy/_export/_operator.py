"""The operator that stands for a collection. Saved programs hold its name and its schema."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torchrec import KeyedJaggedTensor, KeyedTensor

from recviz._names import listing
from recviz.deploy._export._config import build, fill, parse, state_of
from recviz.sparse._stride import flat_lengths, inverse_by_key
from recviz.sparse._variable import expand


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
        raise ValueError(f"{where} is weighted, but the batch has no weights.")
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
