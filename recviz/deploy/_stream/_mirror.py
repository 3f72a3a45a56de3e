"""What a publisher knows of the rows that replicas hold."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recviz.deltas import DeltaRows, ModelDeltaTracker, TrackingMode, merge, select
from recviz.deploy._stream._format import StreamError
from recviz.deploy._stream._shards import Area, Shard
from recviz.model import discover, where


class Mirror:
    """A fingerprint for every row of one shard, and for `top_k` the values of all or some."""

    def __init__(self, shard: Shard, copy: bool) -> None:
        self.fingerprints = shard.fingerprints()
        self.copy = shard.live.to("cpu", copy=True) if copy else None
        self._some: DeltaRows | None = None

    def changed(self, shard: Shard, seen: DeltaRows | None) -> Tensor:
        """The rows that differ. `seen` has earlier values of rows, which may be the replica's."""
        differs = shard.fingerprints() != self.fingerprints
        if seen is not None:
            true = shard.fingerprints(*seen) == self.fingerprints[seen.ids]
            self._some = merge(self._some, select(seen, where(true)))
        if self._some is not None:
            self._some = select(self._some, where(differs[self._some.ids]))
        return where(differs)

    def squared_distances(self, shard: Shard, ids: Tensor) -> Tensor:
        """For the `ids` that `changed` has just returned."""
        values = None if self._some is None else self._some.states
        unknown = len(ids) - (0 if values is None else len(values))
        if self.copy is None and unknown:
            raise StreamError(
                f"top_k cannot rank {shard.area.table!r}: {unknown:,} of its rows moved without a "
                "lookup (as with Adam, momentum, weight decay or load_state_dict), and its "
                f"{shard.live.nbytes:,} bytes did not fit in `memory`. Raise `memory`, or publish "
                "without top_k. Nothing was sent or lost."
            )
        result = torch.empty(len(ids), dtype=torch.float64, device="cpu")
        for block in shard.blocks(len(ids)):
            held = values[block] if values is not None else self.copy[ids[block]]  # type: ignore[index]
            result[block] = (shard.read(ids[block]).double() - held).square_().sum(dim=1)
        return result

    def accept(self, ids: Tensor, values: Tensor, fingerprints: Tensor) -> None:
        """Replicas now hold these rows. Repeating the call is harmless."""
        self.fingerprints[ids] = fingerprints
        if self.copy is not None:
            self.copy[ids] = values
        if self._some is not None:
            self._some = select(self._some, where(~torch.isin(self._some.ids, ids)))


class Witness:
    """Sees rows of the tables too large to copy, just before their lookups change them."""

    def __init__(self, model: nn.Module, skip: Sequence[str], tables: set[str]) -> None:
        others = [table.name for table in discover(model, skip).tables if table.name not in tables]
        # Skipping goes by dotted part, so a short name could take a wanted table with it.
        others = [name for name in others if not any(f".{name}." in f".{t}." for t in tables)]
        self._model, self._skip = model, [*skip, *others]
        self._tracker = self._attach()

    def _attach(self) -> ModelDeltaTracker:
        return ModelDeltaTracker(
            self._model, mode=TrackingMode.EMBEDDING, fqns_to_skip=self._skip, local_ids=True
        )

    def take(self, shards: Sequence[Shard]) -> dict[Area, DeltaRows]:
        try:
            delta = self._tracker.get_delta()
        except RuntimeError:
            # Fingerprints still find the rows that it missed; only ranking them is refused.
            self._tracker.detach()
            self._tracker = self._attach()
            return {}
        seen, starts = {}, dict.fromkeys(delta, 0)
        for shard in shards:
            table = shard.area.table
            if table in delta:
                (ids, values), start = delta[table], starts[table]
                assert values is not None
                starts[table] += shard.area.columns
                seen[shard.area] = DeltaRows(ids.cpu(), values[:, start : starts[table]].cpu())
        return seen

    def detach(self) -> None:
        self._tracker.detach()


def copies(shards: Sequence[Shard], memory: int) -> set[Area]:
    """The shards to copy whole: the smallest first, as many as fit."""
    chosen = set()
    for shard in sorted(shards, key=lambda shard: shard.live.nbytes):
        if not shard.remaps and shard.live.nbytes <= memory:
            memory -= shard.live.nbytes
            chosen.add(shard.area)
    return chosen
