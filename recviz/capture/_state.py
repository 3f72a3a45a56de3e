"""Everything that a Tracker has recorded since it was attached or reset."""

from __future__ import annotations

from collections.abc import Iterable

from recviz._names import listing
from recviz.capture._adapters._base import Call, Found, Source, Table
from recviz.capture._budget import Budget
from recviz.capture._counts import TableCounts
from recviz.capture._drift import TableDrift, stored_bytes
from recviz.capture._features import FeatureStats, describe
from recviz.capture._guard import Notes, bookkeeping
from recviz.capture._hooks import Unseen
from recviz.capture._log import Batches, Entry, Log, Malformed, Pieces

# How many weights, over all tables, one mark of drift compares.
_MARK_VALUES = 1 << 21


class State:
    def __init__(self, found: Found, memory: int) -> None:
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
        self._eager = {source for source in found.sources if self._needs_ids(source)}

    def _needs_ids(self, source: Source) -> bool:
        return source.counts_rows and any(self.drift[table].needs_ids for table in source.tables)

    def record(self, source: Source, call: Call, step: int) -> None:
        """The per-step path: on an accelerator it only queues copies."""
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
        pieces: dict[Table, list[Pieces]] = {}
        for source, entries in self.log.drain():
            self._unpack(source, entries, pieces)
        for drift in self.drift.values():
            drift.settle()
        while pieces:
            table, parts = pieces.popitem()
            try:
                self.counts[table].add(parts)
            except Exception as error:
                self.lose([table], error)

    def _unpack(
        self, source: Source, entries: list[Entry], into: dict[Table, list[Pieces]]
    ) -> None:
        try:
            batches = Batches(entries, source.padding)
        except Malformed as error:
            if len(entries) == 1:
                self.lose(source.tables, error)
            else:  # Keep the good calls.
                self._unpack(source, entries[: len(entries) // 2], into)
                self._unpack(source, entries[len(entries) // 2 :], into)
            return
        routes = source.routes(entries[0].keys)
        if source.describes_features:
            describe(batches, routes, self.features[source])
        if source.counts_rows:
            for position, _, tables in routes:
                for table in tables:
                    self.counts[table].padding += batches.padded
                    into.setdefault(table, []).append(batches.pieces(position))

    def mark(self, step: int) -> None:
        """Add a point to each table's history of drift."""
        with bookkeeping():
            self.fold()
            for table, counts in self.counts.items():
                panel, store = counts.panel(), counts.store
                self.drift[table].mark(step, panel, not store.level and len(panel) == store.size)
