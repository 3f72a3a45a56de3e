"""Which examples hold equal bags. A hash proposes matches, and a comparison decides them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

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
