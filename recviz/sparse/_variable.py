"""To and from TorchRec's variable batch per feature."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from recviz._names import listing
from recviz.sparse._stride import flat_lengths, inverse_by_key, keep_stride, require_kjt

# Odd constants with well-mixed bits (SplitMix64's), written as signed 64-bit integers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_SECOND = 0x94D049BB133111EB - 2**64
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def first_equal(lengths: Tensor, columns: Sequence[Tensor], group_of: Sequence[int]) -> Tensor:
    """For each feature and example, the first example with equal bags throughout its group.

    `lengths` and the result are int64 `[features, examples]`. `columns` hold an element per id
    (the ids, the weights) and are compared bit for bit. `group_of` numbers each feature's group,
    from 0 without gaps.
    """
    features, examples = lengths.shape
    device = lengths.device
    words = [column.detach().view(_INTEGER_OF_SIZE[column.element_size()]) for column in columns]
    sizes = lengths.reshape(-1)
    offsets = _running_total(sizes)
    bag = torch.repeat_interleave(sizes, output_size=len(words[0]))
    position = torch.arange(len(bag), device=device).sub_(offsets.index_select(0, bag))
    groups = torch.tensor(group_of, device=device)
    feature = torch.arange(features, device=device).unsqueeze(1)

    def sum_by_group(per_bag: Tensor) -> Tensor:
        totals = lengths.new_zeros(max(group_of) + 1, examples)
        return totals.index_add_(0, groups, per_bag.view(features, examples))

    def sum_by_bag(per_id: Tensor) -> Tensor:
        return _running_total(per_id).index_select(0, offsets).diff()

    per_id = (position + 1).mul_(_STEP)
    for word in words:
        _mix(per_id.add_(word))
    # Salted by feature, so that swapping bags between two features changes the group's hash.
    labels = sum_by_group(_mix(sum_by_bag(per_id).view_as(lengths) + feature * _STEP))

    # Equal bags always share a label. One round is enough unless unequal ones do too.
    while True:
        heads = _first_alike(labels)
        first = heads.index_select(0, groups)
        twin = (first + feature * examples).view(-1)
        same_size = sizes.index_select(0, twin) == sizes
        # A bag of another size has failed already; reading itself keeps it within bounds.
        twin_start = torch.where(same_size, offsets.index_select(0, twin), offsets[:-1])
        twin_id = twin_start.index_select(0, bag).add_(position)
        twin_words = [word.index_select(0, twin_id) for word in words]
        if same_size.all() and all(map(torch.equal, words, twin_words)):
            return first
        unequal_ids = (torch.stack(words) != torch.stack(twin_words)).sum(0)
        collided = sum_by_group(sum_by_bag(unequal_ids) + ~same_size) > 0
        # Those unlike their head leave it together, and try the first of themselves next.
        labels = heads + collided * examples


def _mix(x: Tensor) -> Tensor:
    """Scramble int64s in place. Overflow wraps, as it does in the sums of the results."""
    for multiplier in (_FIRST, _SECOND):
        x.mul_(multiplier)
        x.bitwise_xor_(x >> 31)
    return x


def _running_total(x: Tensor) -> Tensor:
    """`[0, x0, x0 + x1, ...]`"""
    totals = x.new_zeros(len(x) + 1)
    torch.cumsum(x, 0, out=totals[1:])
    return totals


def _first_alike(labels: Tensor) -> Tensor:
    """For each element of a matrix, the first column of its row that has the same label."""
    ordered, order = labels.sort(dim=1, stable=True)
    run = torch.zeros_like(order)
    run[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    run_start = run.mul_(torch.arange(labels.shape[1], device=labels.device)).cummax(1).values
    return torch.empty_like(order).scatter_(1, order, order.gather(1, run_start))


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

    Weights that require gradients are refused, because a merged bag has only one set to send them
    to.

    `KeyedJaggedTensor.split` and `permute` drop `inverse_indices`. Call them before `dedup`, or
    after `expand`.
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
        stride_per_key_per_rank=kept.sum(1, keepdim=True).tolist(),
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
