"""Everything that a Tracker has recorded since it was attached or reset."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from recviz._names import listing
from recviz.capture._adapters._base import Call, Found, Source, Table, Unseen
from recviz.capture._budget import Budget
from recviz.capture._counts import TableCounts
from recviz.capture._drift import TableDrift, stored_bytes
from recviz.capture._features import FeatureStats, describe
from recviz.capture._guard import Notes, bookkeeping, world
from recviz.capture._log import Batches, Entry, Log, Malformed, Pieces
from recviz.capture._marks import Marks

# How many weights, over all tables, one mark of drift compares.
_MARK_VALUES = 1 << 21


class State:
    def __init__(self, found: Found, memory: int, watched: Mapping[str, np.ndarray]) -> None:
        self.notes = Notes()
        self.log = Log()
        self.on_cpu = True
        tables = found.tables
        self._budget = budget = Budget(memory, tables)
        self.features: dict[Source, dict[str, FeatureStats]] = {
            source: {
                feature: FeatureStats(tuple(table.name for table in fed))
                for feature, fed in source.features().items()
                if source.covered_by is None  # A covered source is listed once it is called.
            }
            for source in found.sources
            if source.describes_features
        }
        with bookkeeping():
            copied = budget.plan_copies({table: stored_bytes(table) for table in tables})
            self.drift = {t: TableDrift(t, t in copied, budget, self.notes) for t in tables}
            panel_values = _MARK_VALUES // len(tables)
            self.counts = {
                t: TableCounts(t, budget, min(max(panel_values // max(t.dim, 1), 512), 4096))
                for t in tables
            }
            self.marks = {
                t: Marks(t, self.counts[t], self.drift[t], watched.get(t.name)) for t in tables
            }
        self._eager = {source for source in found.sources if self._needs_ids(source)}

    def _needs_ids(self, source: Source) -> bool:
        return source.counts_rows and any(self.drift[table].needs_ids for table in source.tables)

    def record(self, source: Source, call: Call, step: int) -> None:
        """The per-step path: on an accelerator it only queues copies."""
        if call.examples and source.variable_batch_trap:
            self.notes.add(
                f"The {type(source.module).__name__} of {listing(t.name for t in source.tables)} "
                f"got a variable batch. TorchRec {source.variable_batch_trap}. "
                "Give it recviz.sparse.expand(batch) instead."
            )
        if not (source.counts_rows or source.describes_features):
            return
        if source in self._eager:
            self._before_lookup(source, call)
        self.log.append(source, call, step)
        self.on_cpu = call.ids.is_cpu
        if self.log.nbytes > self._budget.log_bytes:
            self.fold()

    def _before_lookup(self, source: Source, call: Call) -> None:
        with bookkeeping():
            ids = call.ids_by_key()
            for position, _, tables in source.routes(call.keys):
                for table in tables:
                    self.log.nbytes += self.drift[table].before_lookup(ids[position])
        if not self._needs_ids(source):
            self._eager.discard(source)

    def lose(self, tables: Iterable[Table], error: BaseException) -> None:
        """Some lookups of these tables went uncounted."""
        tables = list(tables)
        for table in tables:
            self.counts[table].whole = False
        names = listing(table.name for table in tables)
        if isinstance(error, Unseen):
            self.notes.add(f"Lookups of {names} are not counted: {error}.")
        elif isinstance(error, Malformed):
            self.notes.add(f"A batch for {names} is not counted: its offsets do not fit its ids.")
        else:
            self.notes.fault(error, f"Counts of {names} are incomplete." if tables else "")

    def fold(self) -> None:
        """Count everything in the log."""
        with bookkeeping():
            try:
                self._fold()
            except BaseException as error:
                self.lose(self.counts, error)
                if not isinstance(error, Exception):
                    raise

    def _fold(self) -> None:
        unpacked = [pair for group in self.log.drain() for pair in self._unpack(*group)]
        pieces: dict[Table, list[Pieces]] = {}
        for source, batches in unpacked:
            routes = source.routes(batches.entries[0].keys)
            if source.describes_features:
                describe(batches, routes, self.features[source])
            for position, _, tables in routes if source.counts_rows else ():
                for table in tables:
                    self.counts[table].padding += batches.padded
                    pieces.setdefault(table, []).append(batches.pieces(position))
        for drift in self.drift.values():
            drift.settle()
        # On several ranks, one rank's bad id is noticed by the counts of another.
        suspects = {table for table in self.counts if not table.is_replica and world()[1] > 1}
        for table, parts in pieces.items():
            counts, before = self.counts[table], self.counts[table].out_of_range
            try:
                counts.add(parts)
            except Exception as error:
                self.lose([table], error)
            if counts.out_of_range > before:
                suspects.add(table)
        for source, batches in unpacked if suspects else ():
            self._find_strays(source, batches, suspects)

    def _find_strays(self, source: Source, batches: Batches, suspects: set[Table]) -> None:
        if source.describes_features and not source.raw_ids:
            for position, feature, tables in source.routes(batches.entries[0].keys):
                for table in suspects.intersection(tables):
                    self.features[source][feature].find_strays(table, batches.pieces(position).ids)

    def _unpack(self, source: Source, entries: list[Entry]) -> list[tuple[Source, Batches]]:
        try:
            return [(source, Batches(entries, source.padding))]
        except Malformed as error:
            if len(entries) == 1:
                self.lose(source.tables, error)
                return []
        half = len(entries) // 2  # The good calls are kept.
        return self._unpack(source, entries[:half]) + self._unpack(source, entries[half:])

    def mark(self, step: int) -> None:
        """Add a point to each table's history of drift."""
        with bookkeeping():
            self.fold()
            for marks in self.marks.values():
                marks.add(step)
