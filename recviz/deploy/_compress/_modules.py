"""The modules that serve compressed rows, with torch's own operators alone."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_OPTIONS = {*nn.Embedding.__constants__, *nn.EmbeddingBag.__constants__}


class PackedRows(nn.Module):
    """A table whose rows are in tiers, each with its own number of bytes a row.

    A row is its tier's mean, plus a multiple of each row of `basis`. That multiple is one of the
    row's bytes under a mask, times a step. `_file.py` lists the buffers.
    """

    codes: Tensor
    tiers: Tensor
    starts: Tensor
    extra_bytes: Tensor
    byte_at: Tensor
    masks: Tensor
    steps: Tensor
    means: Tensor
    basis: Tensor
    padding: Tensor

    def __init__(self, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.facts = dict(facts)
        self.rows, self.padding_row = facts["rows"], facts["padding_row"]
        # The bits that name a row's tier, and the bytes of a row in the first.
        self._tier_bits, self._first_width = facts["tier_bits"], facts["first_width"]
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.contiguous())

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def _locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's tier, and its first byte. One word has the tiers of a block of rows."""
        bits = self._tier_bits
        if not bits:
            return torch.zeros_like(ids), ids * self._first_width
        block, place = ids >> (64 // bits).bit_length() - 1, ids & 64 // bits - 1
        word, shift = self.tiers.index_select(0, block), place * bits
        from_here = word >> shift
        before = word ^ from_here << shift
        octets = before.view(torch.uint8).int()
        extra = self.extra_bytes.index_select(0, octets).view(-1, 8).sum(dim=1)
        start = self.starts.index_select(0, block) + place * self._first_width + extra
        return from_here & (1 << bits) - 1, start

    def forward(self, ids: Tensor) -> Tensor:
        """The rows of flat ids."""
        ids = ids.long()
        in_range = (ids.clamp(0, self.rows - 1) == ids).all()
        torch._assert_async(in_range, f"An id is out of range for a table of {self.rows} rows.")
        tier, start = self._locate(ids)

        byte_at, masks, steps, means = (
            each.index_select(0, tier)
            for each in (self.byte_at, self.masks, self.steps, self.means)
        )
        # A row has no more bytes than the basis has rows, and copying so many at once is quickest.
        window = self.codes.unfold(0, len(self.basis), 1).index_select(0, start)
        codes = window.gather(1, byte_at).bitwise_and_(masks)
        rows = means.addmm_(steps.mul_(codes.to(steps.dtype)), self.basis).to(self.padding.dtype)
        if self.padding_row is None:
            return rows
        return torch.where((ids == self.padding_row)[:, None], self.padding, rows)


class CompressedTable(nn.Module):
    """Stands in for a table's module: it has its options and hooks, and is of its class."""

    # By this, recviz's adapters know that its arguments are the ids that it looks up.
    is_compressed_by_recviz = True

    def __init__(self, original: nn.Module, packed: PackedRows) -> None:
        nn.Module.__init__(self)
        vars(self).update(
            {name: value for name, value in vars(original).items() if name in _OPTIONS}
        )
        vars(self)["max_norm"] = None  # The rows were shortened before they were stored.
        self.packed = packed
        self.num_embeddings, self.embedding_dim = packed.rows, packed.means.shape[1]
        self.was_decoded_whole = False
        for name, hooks in vars(original).items():
            if name.startswith(("_forward_hooks", "_forward_pre_hooks")):
                vars(self)[name] = copy.copy(hooks)

    @property
    def weight(self) -> Tensor:
        """All rows, decoded anew each time. Writing to them changes nothing."""
        if not torch.compiler.is_compiling():
            self.was_decoded_whole = True
        ids = torch.arange(self.num_embeddings, device=self.packed.codes.device)
        return torch.cat([self.packed(some) for some in ids.split(1 << 18)])

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bytes={self.packed.nbytes}"


class CompressedEmbedding(CompressedTable, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        rows: Tensor = self.packed(input.reshape(-1))
        return rows.view(*input.shape, self.embedding_dim)


class CompressedEmbeddingBag(CompressedTable, nn.EmbeddingBag):  # type: ignore[override]
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Decodes each id's row, and has torch pool those by their places."""
        rows, padding = self.packed(input.reshape(-1)), None
        places = torch.arange(input.numel(), device=input.device).view_as(input)
        if self.padding_idx is not None:
            rows, padding = functional.pad(rows, (0, 0, 1, 0)), 0
            places = (places + 1) * (input != self.padding_idx)
        return functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


def stand_in(original: nn.Module, packed: PackedRows) -> CompressedTable:
    is_bag = isinstance(original, nn.EmbeddingBag)
    return (CompressedEmbeddingBag if is_bag else CompressedEmbedding)(original, packed)
