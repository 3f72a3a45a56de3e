"""`Publisher`, and what it knows of the rows that replicas hold."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recviz._names import parse_bytes
from recviz._storage import place
from recviz.deltas import DeltaRows, ModelDeltaTracker, TrackingMode, merge, select
from recviz.deploy._ranks import Corner
from recviz.deploy._stream import _directory
from recviz.deploy._stream._format import ChangedValues, Entry, Header, StreamError, Update
from recviz.deploy._stream._shards import Area, Shard, StreamRanks, checksum, survey
from recviz.model import bookkeeping, discover, where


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


class LookupTracker:
    """Sees rows of the tables too large to copy, just before their lookups change them."""

    def __init__(self, model: nn.Module, tables: set[str]) -> None:
        found = discover(model)
        others = [*found.unsupported, *(t.name for t in found.tables if t.name not in tables)]
        # Skipping goes by dotted part, so a short name could take a wanted table with it.
        others = [name for name in others if not any(f".{name}." in f".{t}." for t in tables)]
        self._model, self._skip = model, others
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
        if shard.is_table and shard.live.nbytes <= memory:
            memory -= shard.live.nbytes
            chosen.add(shard.area)
    return chosen


@dataclass(frozen=True)
class Published:
    """What one `publish` wrote. Rows are those of tables, on all ranks."""

    number: int
    path: Path | str
    """Text, if the directory is a URL."""
    rows: int
    bytes: int
    """The size of the file."""
    full_bytes: int
    """The size of all that is streamed, which a checkpoint would take."""
    saving: float
    """`1 - bytes / full_bytes`. Slightly negative if nearly every row was sent."""
    owed: int
    """Changed rows that `top_k` left for later."""


class _ShardChanges(NamedTuple):
    """One shard's changed global rows, with their squared distances if they are to be ranked."""

    ids: Tensor
    distances: Tensor | None


def _choose(changes: Sequence[_ShardChanges], top_k: int | None) -> tuple[Tensor, int]:
    """One table's rows to send, and how many that leaves."""
    ids, inverse = torch.cat([c.ids for c in changes]).unique(return_inverse=True)
    distances = [c.distances for c in changes if c.distances is not None]
    if top_k is None or not distances or len(ids) <= top_k:
        return ids, 0
    totals = distances[0].new_zeros(len(ids)).index_add_(0, inverse, torch.cat(distances))
    furthest = totals.argsort(descending=True, stable=True)[:top_k]
    return ids[furthest.sort().values], len(ids) - int(top_k)


class Publisher:
    """Writes a model's changed rows, dense layers and buffers, for `Subscriber`s to apply.

    Create it before training, while replicas have the same weights, or begin with
    `publish(full=True)`. On an existing stream it resumes.
    For a sharded or DDP model, every rank must create it and call `publish` together.

    The publisher keeps a 64-bit fingerprint of each row that replicas hold, and every `publish`
    scans the tables for rows that differ. So it does not matter why a row changed: dense Adam,
    momentum, weight decay, `max_norm` and `load_state_dict` are all covered, and it may be called
    between forward and backward. It changes nothing in the model and draws from no global random
    generator. A dense tensor of up to 1 MB goes whole if any of it changed, and a larger one by
    rows.

    `top_k` also needs the replica's values. Tables are copied to host memory, smallest first, while
    they fit in `memory`. For the others, a delta tracker copies rows as they are looked up, and
    they are kept while owed. If rows of such a table moved without a lookup, `top_k` raises and
    says so; a plain `publish()` still works.

    A new `Publisher` on an existing stream goes on from its last number. If a table differs from
    what replicas hold, as after restarting from an older or newer checkpoint or with rows still
    owed, the next update has that whole table, whatever `top_k` says.

    Args:
        model: A PyTorch, TorchRec or FBGEMM model, sharded or not.
        directory: The stream's own path or URL, which is created if need be. Only rank 0 uses it.
        skip: Tables, modules or tensors to leave out, by any dotted part of their name.
        memory: Host memory on each rank for the copies of tables that `top_k` compares with. Of a
            table that does not fit, rows are copied as they are looked up.
    """

    def __init__(
        self,
        model: nn.Module,
        directory: str | os.PathLike[str],
        *,
        skip: Iterable[str] = (),
        memory: str | int = "1GB",
    ) -> None:
        self._model: nn.Module | None = model
        self._directory = place(directory)
        self._skip = [skip] if isinstance(skip, str) else list(skip)
        self._ranks = ranks = StreamRanks(model)
        self._lookups: LookupTracker | None = None
        self._mirrors: dict[Area, Mirror] = {}
        # An update that may or may not have reached the directory, and this rank's rows of it.
        self._attempt: tuple[Header, dict[Area, tuple[Tensor, Tensor, Tensor]]] | None = None
        self._shapes, self._owned = ranks.divide(lambda: survey(model, self._skip, warns=True))
        self._stream, self._number, last = ranks.first(self._open)
        try:
            now = self._totals(ranks.each(lambda: self._reflect(model, memory)))
        except BaseException:
            self.detach()
            raise
        # What replicas hold after the last update; None if that update cannot be read.
        self._state: Mapping[str, int | None] = now if self._number == 0 else last
        # Mirrors of these tables say nothing of replicas until the tables have been sent whole.
        self._unknown = {name for name in now if now[name] != self._state[name]}

    def publish(self, top_k: int | None = None, *, full: bool = False) -> Published:
        """Write the rows that differ from what replicas hold, as the next update.

        If it raises, nothing is lost: a later call sends those rows.

        Args:
            top_k: Send only each table's `top_k` rows that are furthest, by L2 distance, from
                what replicas hold. The rest stay owed. Dense tensors are never held back.
            full: Send every row, so that a replica with any weights can join.
        """
        ranks = self._ranks
        if self._model is None:
            raise RuntimeError("This Publisher is detached. Create another; it will resume.")
        if len(set(ranks.each(lambda: self._arguments(top_k, full)))) > 1:
            raise ValueError("The ranks gave `publish` different arguments. Give all the same.")
        if ranks.first(self._attempt_landed):
            ranks.each(self._commit)
        whole = set(self._shapes) if full else self._unknown
        shards: list[Shard] = []
        changes: dict[str, list[_ShardChanges]] = {}
        found = ranks.share(lambda: self._scan(shards, whole, top_k is not None))
        for area in (area for area, kind in found if kind == "ids"):
            change = _ShardChanges(found[area, "ids"], found.get((area, "distances")))
            changes.setdefault(area.table, []).append(change)

        ids: dict[str, Tensor] = {}
        sending: dict[Area, tuple[Tensor, Tensor, Tensor]] = {}

        def read() -> tuple[int, list[tuple[Area, int]]]:
            owed, sums = 0, []
            for name, shape in self._shapes.items():
                if name in whole:
                    ids[name] = torch.arange(shape.rows, device="cpu")
                else:
                    ids[name], left = _choose(changes[name], top_k)
                    owed += left
            for shard in shards:
                area, held = shard.area, self._mirrors[shard.area].fingerprints
                local = ids[area.table][shard.within(ids[area.table])] - area.first_row
                values = shard.read(local)
                # Hashed again, since another thread may have trained these rows since the scan.
                fingerprints = shard.fingerprints(local, values)
                sending[area] = (local, values, fingerprints)
                sums.append((area, checksum(held, fingerprints, -held[local])))
            return owed, sums

        results = ranks.each(read)
        after = self._totals(sums for _, sums in results)
        tables = {
            name: Entry(shape, len(ids[name]), self._state[name], after[name])
            for name, shape in self._shapes.items()
        }
        header = Header(self._stream, self._number + 1, self._number + 1, tables)
        update = Update(header, self._collect(ids, sending))
        self._attempt = (header, sending)
        size = ranks.first(lambda: _directory.write(self._directory, update))
        ranks.each(self._commit)
        self._attempt = None
        total = sum(
            s.rows * s.dim * getattr(torch, s.dtype).itemsize for s in header.shapes.values()
        )
        path = _directory.path_of(self._directory, header.number)
        rows = sum(entry.sent for entry in tables.values() if not entry.shape.dense)
        where = path if isinstance(path, Path) else str(path)
        return Published(header.number, where, rows, size, total, 1 - size / total, results[0][0])

    def detach(self) -> None:
        """Remove any hooks, free the copies and let go of the model. Publishes nothing."""
        if self._lookups is not None:
            self._lookups.detach()
        self._model = self._lookups = self._attempt = None
        self._mirrors = {}

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        # A publisher kept on the model must not be copied or saved with it.
        return type(None), ()

    def _open(self) -> tuple[str, int, Mapping[str, int | None]]:
        """The stream's id, its last number, and its checksums after that."""
        directory = self._directory
        directory.mkdir(parents=True, exist_ok=True)
        numbers = _directory.numbers_in(directory)
        oldest = _directory.first_readable(directory, numbers)
        newest = self._newest(numbers, oldest.stream) if oldest else None
        stream, last = uuid.uuid4().hex, max(numbers, default=0)
        state: Mapping[str, int | None] = dict.fromkeys(self._shapes)
        if newest is not None:
            stream = _directory.origin(directory, numbers, newest).stream
            _directory.require_stream(directory, newest, stream)
            for name in _directory.misfits(newest.shapes, self._shapes):
                there, here = newest.shapes.get(name, "absent"), self._shapes.get(name, "absent")
                raise StreamError(
                    f"{directory} holds another model's stream: {name!r} is {there} there and "
                    f"{here} here. Give this model a directory of its own."
                )
            if newest.number == last:
                state = {**state, **newest.after}
        _directory.sweep(directory, "publish")
        return stream, last, state

    def _newest(self, numbers: Sequence[int], stream: str) -> Header | None:
        def expected(header: Header) -> bool:
            return (header.stream, header.shapes) == (stream, self._shapes)

        return _directory.first_readable(self._directory, reversed(numbers), expected)

    def _reflect(self, model: nn.Module, memory: str | int) -> list[tuple[Area, int]]:
        with torch.inference_mode(False):
            shards = [shard for shard in survey(model, self._skip) if shard.area in self._owned]
            copied = copies(shards, parse_bytes(memory, "memory"))
            self._mirrors = {s.area: Mirror(s, s.area in copied) for s in shards}
        large = {s.area.table for s in shards if s.area not in copied and s.is_table}
        self._lookups = LookupTracker(model, large) if large else None
        return [(area, checksum(mirror.fingerprints)) for area, mirror in self._mirrors.items()]

    def _totals(self, sums: Iterable[Iterable[tuple[Area, int]]]) -> dict[str, int]:
        totals = dict.fromkeys(self._shapes, 0)
        for area, value in chain(*sums):
            totals[area.table] = checksum(totals[area.table], value)
        return totals

    def _arguments(self, top_k: int | None, full: bool) -> tuple[int | None, bool]:
        if top_k is not None and (not isinstance(top_k, Integral) or top_k < 0):
            raise ValueError(f"top_k is {top_k!r}. Give a whole number of rows, 0 or more.")
        if top_k is not None and full:
            raise ValueError("full=True sends every row. Give it or top_k, not both.")
        return top_k, bool(full)

    def _attempt_landed(self) -> bool:
        """Whether a `publish` that raised had written its update. Raises if another writer has."""
        numbers = _directory.numbers_in(self._directory)
        newest = self._newest(numbers, self._stream)
        mine = None if self._attempt is None else self._attempt[0]
        if newest is not None and newest.stream != self._stream:
            raise _directory.second_publisher(_directory.path_of(self._directory, newest.number))
        if mine and newest and (newest.number, newest.after) == (mine.number, mine.after):
            return True
        if numbers and numbers[-1] > self._number:
            raise _directory.second_publisher(_directory.path_of(self._directory, numbers[-1]))
        return False

    def _scan(
        self, shards: list[Shard], whole: set[str], rank: bool
    ) -> dict[tuple[Area, str], Tensor]:
        """Fills `shards` with this rank's, and returns the fields of their `_Changes`."""
        assert self._model is not None
        self._attempt = None
        found = survey(self._model, self._skip)
        shards += [shard for shard in found if shard.area in self._owned]
        if len(shards) < len(self._owned) or any(
            shard.shape != self._shapes.get(shard.area.table) for shard in found
        ):
            raise StreamError(
                "The model's tensors were added to, resized, cast or sharded after this Publisher "
                "was created. Create another: in a new directory, unless it was only sharded."
            )
        seen = {} if self._lookups is None else self._lookups.take(shards)
        changed = []
        for shard in shards:
            mirror = self._mirrors[shard.area]
            if shard.area.table not in whole or mirror.copy is None:
                ids = mirror.changed(shard, seen.get(shard.area) if mirror.copy is None else None)
                changed.append((shard, mirror, ids))
        # Only now may ranking refuse: every mirror has taken the rows that were looked up.
        fields = {}
        for shard, mirror, ids in changed:
            if shard.area.table not in whole:
                fields[shard.area, "ids"] = ids + shard.area.first_row
                if rank and shard.is_table:
                    fields[shard.area, "distances"] = mirror.squared_distances(shard, ids)
        return fields

    def _collect(
        self, ids: Mapping[str, Tensor], sending: Mapping[Area, tuple[Tensor, Tensor, Tensor]]
    ) -> dict[str, ChangedValues]:
        """On rank 0, the rows of the tables that have any to send."""

        def pieces() -> dict[Corner, Tensor]:
            return {
                Corner(name, int(torch.searchsorted(ids[name], row)), column): values
                for (name, row, _, column, _), (_, values, _) in sending.items()
                if len(values)
            }

        shapes = {name: (len(ids[name]), shape.dim) for name, shape in self._shapes.items()}
        return {
            name: ChangedValues(ids[name], v)
            for name, v in self._ranks.collect(pieces, shapes).items()
        }

    def _commit(self) -> None:
        assert self._attempt is not None
        header, sent = self._attempt
        with bookkeeping():
            for area, rows in sent.items():
                self._mirrors[area].accept(*rows)
            self._number, self._state, self._unknown = header.number, header.after, set()
