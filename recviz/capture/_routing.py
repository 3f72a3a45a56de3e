"""Which tables and features the keys of each source's calls go to."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from recviz.capture._table_starts import TableStarts
from recviz.count._batches import Layout
from recviz.count._features import Features, Fed, sample_size
from recviz.count._summary import FeatureSummary
from recviz.model import Source, Table, world
from recviz.model._adapters._torch import PlainSource

# With a call's layout, the tables that want to see its ids, each with its key's position.
Routed = tuple[Layout, list[tuple[int, TableStarts]]]


class Entrance:
    """What a hook needs of one source."""

    __slots__ = ("calls", "ids", "on_device", "routed")

    def __init__(self) -> None:
        self.calls = self.ids = 0
        # The most ids and bags of any call on an accelerator.
        self.on_device = 0
        self.routed: dict[tuple[str, ...], Routed] = {}


def _padding(source: Source, table: Table, first_row: int) -> int:
    row = table.masked_row if source.padding is None else source.padding
    return -1 if row is None or source.raw_ids or row < first_row else row - first_row


class Routing:
    def __init__(
        self, sources: Sequence[Source], starts: Sequence[TableStarts], memory: int
    ) -> None:
        self.entrances = {source: Entrance() for source in sources}
        self.index = {own.table: index for index, own in enumerate(starts)}
        self._starts = starts
        # One batch often goes to several modules, so all must take a variable one.
        all_take = not any(
            source.takes_variable_batch is False
            for source in sources
            if source.describes_features or source.variable_batch_trap
        )
        fed = {
            (source, name): Fed(
                name,
                {table.name: None if source.raw_ids else table.rows for table in tables},
                all_take and bool(source.takes_variable_batch),
            )
            for source in sources
            if source.describes_features
            for name, tables in source.features().items()
        }
        self._feature_index = {key: index for index, key in enumerate(fed)}
        self.features = Features(list(fed.values()), sample_size(memory, len(fed), world()[1]))

    def route(self, source: Source, keys: tuple[str, ...]) -> Routed:
        routes, routed = source.routes(keys), self.entrances[source].routed
        counted = [
            (position, self.index[table], _padding(source, table, table.first_row))
            for position, _, tables in (routes if source.counts_rows else ())
            for table in tables
        ]
        described = [
            (at, self._feature_index[source, name], max(_padding(source, t, 0) for t in tables))
            for at, name, tables in (routes if source.describes_features else ())
        ]
        lines = (np.array(own, np.int64).reshape(-1, 3) for own in (counted, described))
        axes = keys if isinstance(source, PlainSource) else None
        layout = Layout(len(keys), axes, next(lines), next(lines), source)
        starts = ((position, self._starts[index]) for position, index, _ in counted)
        if len(routed) > 64:  # Keys that change with every batch must not pile up.
            routed.clear()
        routed[keys] = layout, [(position, own) for position, own in starts if own.needs_ids]
        return routed[keys]

    def summaries(self, rank: int) -> tuple[FeatureSummary, ...]:
        pairs = zip(self._feature_index, self.features.summaries(rank), strict=True)
        return tuple(own for (source, _), own in pairs if own.strides or not source.is_rare)
