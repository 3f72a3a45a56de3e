"""To and from TorchRec's variable batch per feature."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from recviz._names import listing
from recviz.sparse._equal import first_equal
from recviz.sparse._stride import flat_lengths, inverse_by_key, keep_stride, require_kjt


def dedup(
    kjt: KeyedJaggedTensor, groups: Sequence[Sequence[str]] | None = None
) -> KeyedJaggedTensor:
    """The same batch with each feature's repeated bags stored, and so looked up, only once.

    The result has `stride_per_key_per_rank` and `inverse_indices`, and its `stride()` is still the
    number of examples. Bags keep the order in which they first appear. Two merge only if their
    ids, order and weights are equal bit for bit, so `expand` gives the batch back exactly.

    Each of `groups` names features that share one inverse: two examples merge there only if all
    those features are equal. Other features are deduplicated alone. A batch that is variable
    already is expanded first. Dtypes and device are kept, and `kjt` is left as it was. The result
    has been through `keep_stride`.
    """
    if torch.compiler.is_exporting():
        raise RuntimeError(
            "dedup cannot be exported, because what it does depends on the ids. Call it before "
            "the model, and export with a deduplicated batch."
        )
    kjt = expand(kjt)
    keys, examples, weights = list(kjt.keys()), kjt.stride(), kjt.weights_or_none()
    group_of = _number_groups(keys, groups or ())
    if weights is not None and weights.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "The batch's weights require gradients, and merged bags would send all of theirs to "
            "one example. Call dedup before computing learned weights, or detach them."
        )
    lengths = _lengths(kjt)
    first = lengths.long().view(len(keys), examples)
    if first.numel():
        columns = [kjt.values()] if weights is None else [kjt.values(), weights]
        first = first_equal(first, columns, group_of)
    kept = first == torch.arange(examples, device=first.device)
    variable = _take(
        kjt,
        lengths,
        kept.view(-1).nonzero().view(-1),
        stride=examples,
        stride_per_key_per_rank=kept.sum(1, keepdim=True).to("cpu", torch.int32),
        inverse_indices=(keys, (kept.cumsum(1) - 1).gather(1, first)),
    )
    return keep_stride(variable)


def expand(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """The ordinary batch, with a bag per feature and example, that a variable one stands for.

    Inverse indices are matched to features by name. An ordinary batch is returned as it is.
    Dtypes and device are kept, and `kjt` is left as it was.
    """
    require_kjt(kjt)
    inverse = inverse_by_key(kjt)
    if inverse is None and not kjt.variable_stride_per_key():
        return kjt
    keys, strides, lengths = list(kjt.keys()), kjt.stride_per_key(), _lengths(kjt)
    device = lengths.device
    if inverse is None:
        if len(set(strides)) > 1:
            raise ValueError(
                "The features have different strides but no inverse_indices, so their bags cannot "
                "be matched to examples. KeyedJaggedTensor.split and permute drop inverse_indices: "
                "call them before dedup, or after expand."
            )
        every_bag = torch.arange(len(lengths), device=device)
        return _take(kjt, lengths, every_bag, stride=strides[0] if keys else kjt.stride())

    bounds = torch.tensor([0, *accumulate(strides)], device=device).unsqueeze(1)
    bags = inverse.to(device) + bounds[:-1]
    outside = ((bags < bounds[:-1]) | (bags >= bounds[1:])).any(1).tolist()
    if any(outside):
        feature = outside.index(True)
        raise ValueError(
            f"inverse_indices for {keys[feature]!r} must be at least 0 and less than its stride, "
            f"{strides[feature]}. Check that its rows are in the order of the names beside them."
        )
    return _take(kjt, lengths, bags.reshape(-1), stride=bags.shape[1])


def _number_groups(keys: list[str], groups: Sequence[Sequence[str]]) -> list[int]:
    """Each key's group, numbered from 0; a key that `groups` leaves out gets its own."""
    named: dict[str, int] = {}
    for index, group in enumerate(groups):
        if isinstance(group, str):
            raise TypeError("groups is a list of lists of features, such as [['user', 'history']].")
        for key in group:
            if key not in keys:
                raise ValueError(f"groups names {key!r}, but the features are {listing(keys)}.")
            if named.setdefault(key, index) != index:
                raise ValueError(f"{key!r} is in two groups. Join them, or keep it in one.")
    numbers: dict[int | str, int] = {}
    return [numbers.setdefault(named.get(key, key), len(numbers)) for key in keys]


def _lengths(kjt: KeyedJaggedTensor) -> Tensor:
    """The batch's lengths, flat, once they are known to describe its values."""
    lengths = flat_lengths(kjt)
    bags, ids = sum(kjt.stride_per_key()), int(lengths.sum())
    if len(lengths) != bags:
        raise ValueError(
            f"The batch's strides add up to {bags} bags, but it has {len(lengths)} lengths. "
            "Give it one length for each bag of each feature."
        )
    for name, column in (("values", kjt.values()), ("weights", kjt.weights_or_none())):
        if column is not None and column.shape != (ids,):
            raise ValueError(
                f"The batch's lengths add up to {ids}, so its {name} must have shape ({ids},), "
                f"not {tuple(column.shape)}."
            )
    return lengths


def _take(
    kjt: KeyedJaggedTensor, lengths: Tensor, bags: Tensor, **layout: Any
) -> KeyedJaggedTensor:
    """A batch of copies of the given bags, which are numbered across all features."""
    taken = lengths.index_select(0, bags)
    shift = lengths.cumsum(0).index_select(0, bags) - taken.cumsum(0)
    ids = shift.repeat_interleave(taken.long())
    ids += torch.arange(len(ids), device=ids.device)
    weights = kjt.weights_or_none()
    return KeyedJaggedTensor(
        keys=list(kjt.keys()),
        values=kjt.values().index_select(0, ids),
        weights=None if weights is None else weights.index_select(0, ids),
        lengths=taken,
        **layout,
    )
