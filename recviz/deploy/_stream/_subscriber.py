"""`Subscriber`."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress

from torch import Tensor, nn

from recviz._errors import warn
from recviz._names import listing
from recviz._storage import place
from recviz.deploy._stream import _directory
from recviz.deploy._stream._format import (
    ChangedValues,
    Header,
    StreamError,
    TableShape,
    Update,
    read_header,
)
from recviz.deploy._stream._shards import SMALL, Area, Shard, StreamRanks, checksum, survey
from recviz.model import Gate, writing

State = Mapping[str, int | None]


class _OtherWeights(StreamError):
    """Every rank raises this together."""


def _agree(state: State, checksums: State) -> bool:
    """An update may lack a dense tensor, which is then sent whole in a later one."""
    return all(
        value is not None and value == checksums.get(name, value) for name, value in state.items()
    )


def _totals(ranks: Iterable[Mapping[Area, int]]) -> State:
    """Each table's checksum; None if ranks that hold the same area disagree."""
    areas: dict[Area, set[int]] = {}
    for sums in ranks:
        for area, value in sums.items():
            areas.setdefault(area, set()).add(value)
    totals: dict[str, int | None] = {}
    for area, values in areas.items():
        total = totals.get(area.table, 0)
        totals[area.table] = None if total is None or len(values) > 1 else checksum(total, *values)
    return totals


def _part(shard: Shard, update: Update) -> tuple[Tensor, Tensor]:
    """The shard's local rows in the update, and their values."""
    area, rows = shard.area, update.rows[shard.area.table]
    held = shard.within(rows.ids)
    columns = slice(area.first_column, area.first_column + area.columns)
    return rows.ids[held] - area.first_row, rows.values[held, columns]


class Subscriber:
    """Applies a `Publisher`'s updates to a replica, however either is sharded.

    It keeps no state on disk: the replica's own weights tell it where in the stream to go on.
    Other threads may call the replica meanwhile; each call sees one update, whole. For a sharded
    or DDP replica, every rank must call `poll` together.

    After a publish and a poll, the replica has the trainer's `state_dict` bit for bit. A dense
    tensor that the stream lacks gets a warning. Updates before the newest full one are not read.

    A poll reads only its update's rows, tensors of up to 1 MB, and any table that torch knows to
    have been written to, as by `load_state_dict`.

    Args:
        replica: A model whose tensors have the names, shapes and dtypes of the trainer's. It may
            have only some of them. It is read whole once, now.
        directory: The stream's path or URL, which is only read, and only by rank 0.
        skip: Tables, modules or tensors to leave alone, by any dotted part of their name.
    """

    def __init__(
        self, replica: nn.Module, directory: str | os.PathLike[str], *, skip: Iterable[str] = ()
    ) -> None:
        self._replica = replica
        self._directory = place(directory)
        self._skip = [skip] if isinstance(skip, str) else list(skip)
        self._ranks = StreamRanks(replica)
        self._last: Header | None = None
        self._said: set[str] = set()
        # Each shard's checksum, with the stamp that it had then.
        self._sums: dict[Area, tuple[object, int]] = {}
        # With `max_norm`, serving rewrites rows, so the stream is followed in a copy.
        self._copies: dict[Area, Tensor] = {}
        self._ranks.each(self._meet)
        self._gate = Gate(replica)
        weakref.finalize(self, self._gate.wiring.remove)

    @property
    def number(self) -> int:
        """The update that the last `poll` left the replica at; 0 before it has found any."""
        return 0 if self._last is None else self._last.number

    def poll(self, *, verify: bool = False) -> int:
        """Bring the replica up to the newest update. Returns how many updates it advanced by.

        The files and the result are checked first: on a `StreamError` the replica is unchanged.
        Calls of the replica wait only while rows are written.

        Args:
            verify: Read all of the replica again, to find what else has written to it. Otherwise
                a write through `.data` to a table of over 1 MB is found once an update has its row.
        """
        has_news = self._ranks.first(lambda: _directory.steadily(self._directory, self._has_news))
        if not (has_news or (verify and self._last)):
            return 0
        if not verify:
            with suppress(_OtherWeights):  # A checksum that was kept may no longer hold.
                return self._advance(is_trusted=True)
        self._sums = {}
        return self._advance(is_trusted=False)

    def reading(self) -> AbstractContextManager[None]:
        """No update is applied inside `with subscriber.reading():`.

        It is for other uses of the replica than calling it, such as a method of its own or one of
        its parts, and for several calls that must see the same update.

        This holds within one process. The ranks of a sharded replica do not wait for each other's
        calls, and work that a call leaves running on another CUDA stream is not waited for.
        """
        return self._gate.held(sys._getframe(1))

    def _checksums(self, shards: Sequence[Shard]) -> dict[Area, int]:
        for shard in shards:
            stamp, _ = self._sums.get(shard.area, (object(), 0))
            if stamp != shard.stamp or shard.live.nbytes <= SMALL:
                self._sums[shard.area] = shard.stamp, checksum(shard.fingerprints())
        return {shard.area: self._sums[shard.area][1] for shard in shards}

    def _followed(self, shards: Iterable[Shard]) -> list[Shard]:
        copies = self._copies
        return [s._replace(live=copies[s.area], stamp=0) if s.area in copies else s for s in shards]

    def _advance(self, is_trusted: bool) -> int:
        ranks, directory = self._ranks, self._directory
        found: list[Shard] = []

        def find() -> list[Shard]:
            found.extend(survey(self._replica, self._skip))
            return found

        shapes, shards = ranks.divide(find)[0], self._followed(found)
        sums = ranks.each(lambda: self._checksums(shards))
        state = _totals(sums)
        if is_trusted and self._last:  # Serving may change a buffer, and the update may have it.
            state = {name: value for name, value in state.items() if not shapes[name].dense}
        rows: dict[str, ChangedValues] = {}

        def load(numbers: list[int]) -> tuple[int, Header]:
            start, (header, loaded) = self._load(numbers, shapes, state)
            rows.update({name: loaded[name] for name in shapes if name in loaded})
            return start, header

        start, header = ranks.first(lambda: _directory.steadily(directory, load))
        update = Update(header, self._hand_out(rows, shards))
        predicted = ranks.each(lambda: self._predict(shards, sums[ranks.rank], update))
        reached, wanted = _totals(predicted), header.after
        wrong = [name for name in shapes if name in wanted and reached[name] != wanted[name]]
        if lacking := listing(name for name in shapes if name not in wanted):
            self._say(
                f"The stream in {directory} lacks {lacking}, so the replica may answer otherwise "
                "than the trainer. Publish those too, or list them in the Subscriber's `skip`."
            )
        if wrong:
            raise _OtherWeights(
                f"The replica does not hold the weights that the updates up to "
                f"{_directory.path_of(directory, update.header.number)} build on, in "
                f"{listing(wrong)}: it began from other weights, or was changed since. Have the "
                "trainer call publish(full=True), and poll again."
            )
        ranks.each(lambda: self._apply(found, update, predicted[ranks.rank]))
        self._last = update.header
        return update.header.number - start

    def _hand_out(
        self, rows: Mapping[str, ChangedValues], shards: Sequence[Shard]
    ) -> dict[str, ChangedValues]:
        """Of the `rows` that rank 0 has, those that this rank's shards span."""
        ids = self._ranks.share(lambda: {name: changed.ids for name, changed in rows.items()})
        spans: dict[str, slice] = {}
        for shard in shards:
            if (name := shard.area.table) in ids:
                held = shard.within(ids[name])
                before = spans.get(name, held)
                spans[name] = slice(min(held.start, before.start), max(held.stop, before.stop))
        values = self._ranks.share(
            lambda: {name: changed.values for name, changed in rows.items()}, spans
        )
        return {name: ChangedValues(ids[name][span], values[name]) for name, span in spans.items()}

    def _meet(self) -> None:
        shards = survey(self._replica, self._skip, warns=True)
        self._copies = {shard.area: shard.live.clone() for shard in shards if shard.rewrites}
        self._checksums(self._followed(shards))

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warn(text)

    def _has_news(self, numbers: list[int]) -> bool:
        if not numbers:
            if _directory.is_absent(self._directory):
                self._say(
                    f"There is no directory {self._directory}. Waiting for a Publisher to make it."
                )
            return False
        if self._last is None or numbers[-1] > self._last.number:
            return True
        path = _directory.path_of(self._directory, numbers[-1])
        newest = read_header(path)
        _directory.require_stream(self._directory, newest, self._last.stream)
        if (newest.number, newest.after) != (self._last.number, self._last.after):
            raise StreamError(
                f"The stream has gone back: it ends with {path}, which is not the update "
                f"{self._last.number} that this replica applied. Have the trainer call "
                "publish(full=True), and create a new Subscriber."
            )
        return False

    def _load(
        self, numbers: list[int], shapes: Mapping[str, TableShape], state: State
    ) -> tuple[int, Update]:
        """The number that the replica is at, and one update that takes it to the newest."""
        directory, start = self._directory, self.number
        if not numbers or numbers[-1] < start:
            raise StreamError(f"Updates were deleted from {directory} as it was read. Poll again.")
        newest = read_header(_directory.path_of(directory, numbers[-1]))
        origin = self._last or _directory.origin(directory, numbers, newest)
        _directory.require_stream(directory, newest, origin.stream)
        self._require_tables(shapes, newest)
        at_origin = origin.first == 1 and _agree(state, origin.before)
        # A replica that is new to this Subscriber, or was reloaded, is found by its checksums.
        located = _agree(state, self._last.after) if self._last else at_origin
        since, chain = start if located else 0, []
        for header in _directory.walk_back(directory, newest.number, since, origin.stream):
            if not located and _agree(state, header.after):
                start = header.number
                break
            chain.append(header)
            if not located and _agree(state, header.before):
                start = header.first - 1
                break
            if header.full:
                break
        return start, _directory.merge(directory, chain) if chain else Update(newest, {})

    def _require_tables(self, shapes: Mapping[str, TableShape], header: Header) -> None:
        path, streamed = _directory.path_of(self._directory, header.number), header.shapes
        for name, shape in shapes.items():
            if name not in streamed and not shape.dense:
                raise StreamError(
                    f"The replica's {name!r} is not in {path}, which has {listing(streamed)}. "
                    f"Check the directory, or pass skip=[{name!r}] to leave that table as it is."
                )
            if shape != streamed.get(name, shape):
                raise StreamError(
                    f"{name!r} is {shape} in the replica and {streamed[name]} in {path}. "
                    f"Build the replica as the trainer was built, or pass skip=[{name!r}]."
                )

    def _predict(
        self, shards: Sequence[Shard], sums: Mapping[Area, int], update: Update
    ) -> dict[Area, int]:
        """The checksums that applying the update would give."""
        result = dict(sums)
        for shard in shards:
            if shard.area.table in update.rows:
                ids, values = _part(shard, update)
                new, old = shard.fingerprints(ids, values), shard.fingerprints(ids)
                result[shard.area] = checksum(sums[shard.area], new, -old)
        return result

    def _apply(self, shards: Sequence[Shard], update: Update, sums: Mapping[Area, int]) -> None:
        self._sums = {}
        with self._gate.closed(), writing():
            for shard, target in zip(shards, self._followed(shards), strict=True):
                if shard.area.table in update.rows:
                    target.write(*_part(shard, update))
                if target is not shard:
                    shard.live.copy_(target.live)
        self._sums = {
            shard.area: (shard.stamp, sums[shard.area]) for shard in self._followed(shards)
        }
