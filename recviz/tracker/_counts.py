"""All that has been counted of a model since its tracker was attached or reset."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from recviz._errors import Note, Notes
from recviz._names import listing
from recviz.count._batches import Batches, KeyLayout, Lookups, Outcome
from recviz.count._counter import count
from recviz.count._estimates import sampling_notes
from recviz.count._features import Feature, Features, sample_size
from recviz.count._records import Labels
from recviz.count._summary import RankState, Summary, TableSummary
from recviz.model import ModelTables, Source, Table, Unseen
from recviz.model._adapters._torch import PlainSource
from recviz.tracker._plan import MemoryPlan
from recviz.tracker._table import TrackedTable


class Setup:
    """What is fixed when a tracker is attached. Any thread may read it."""

    def __init__(
        self,
        found: ModelTables,
        plan: MemoryPlan,
        labels: Mapping[str, Labels],
        fields: Mapping[Table, Mapping[str, int]],
        muted: tuple[str, ...],
        rank: tuple[int, int],
    ) -> None:
        self.found, self.plan, self.labels, self.fields, self.muted = (
            found,
            plan,
            labels,
            fields,
            muted,
        )
        self.rank, self.ranks = rank
        self.index = {table: index for index, table in enumerate(found.tables)}
        self.sources: dict[Table, list[Source]] = {table: [] for table in found.tables}
        for source in found.sources:
            for table in source.tables:
                self.sources[table].append(source)
        # One batch often goes to several modules, so all must take a variable one.
        all_take = not any(
            source.takes_variable_batch is False
            for source in found.sources
            if source.describes_features or source.variable_batch_trap
        )
        self.features = {
            (source, name): Feature(
                name,
                {table.name: None if source.raw_ids else table.rows for table in tables},
                all_take and bool(source.takes_variable_batch),
            )
            for source in found.sources
            if source.describes_features
            for name, tables in source.features().items()
        }
        self._feature_index = {key: index for index, key in enumerate(self.features)}

    def layout(self, source: Source, keys: tuple[str, ...]) -> KeyLayout:
        routes = source.routes(keys)
        counted = [
            (position, self.index[table], _padding(source, table, table.first_row))
            for position, _, tables in (routes if source.counts_rows else ())
            for table in tables
        ]
        described = [
            (at, self._feature_index[source, name], max(_padding(source, t, 0) for t in tables))
            for at, name, tables in (routes if source.describes_features else ())
        ]
        arrays = (np.array(each, np.int64).reshape(-1, 3) for each in (counted, described))
        axes = keys if isinstance(source, PlainSource) else None
        return KeyLayout(len(keys), axes, next(arrays), next(arrays), source)

    def __deepcopy__(self, memo: object) -> Setup:
        return self


def _padding(source: Source, table: Table, first_row: int) -> int:
    row = table.masked_row if source.padding is None else source.padding
    return -1 if row is None or source.raw_ids or row < first_row else row - first_row


def note_loss(notes: Notes, tables: Collection[Table], error: BaseException) -> None:
    names = listing(table.name for table in tables)
    if isinstance(error, Unseen):
        notes.add("not_counted", f"Lookups of {names} are not counted: {error}.")
    else:
        notes.fault(error, f"Counts of {names} are incomplete." if tables else "")


class ModelCounts:
    """It belongs to the Owner."""

    def __init__(self, setup: Setup, notes: Notes) -> None:
        self._setup, self.notes = setup, notes
        self.steps = self._counted_steps = 0
        features = list(setup.features.values())
        self._features = Features(
            features, sample_size(setup.plan.memory, len(features), setup.ranks)
        )
        self.by_index = [
            TrackedTable(
                *(table, plan, self._features, setup.labels.get(table.name, Labels.empty())),
                *(setup.fields.get(table), setup.rank, setup.ranks),
            )
            for table, plan in setup.plan.tables.items()
        ]
        # Hidden tables join at their first lookup. If all are, the largest stands in until then.
        self._shown = [tracked for tracked in self.by_index if not tracked.table.hidden]
        self._with_fields = np.array([not tracked.fields.is_over for tracked in self.by_index])
        # After how many steps each table last had a state dict loaded, if training had begun.
        self.loaded_late: dict[str, int] = {}

    @property
    def tables(self) -> list[TrackedTable]:
        return self._shown or [max(self.by_index, key=lambda tracked: tracked.table.rows)]

    def catch_up(self) -> bool:
        """Do a little of the work that can wait. Returns whether there may be more."""
        return any(each.history.catch_up() for each in self.tables) or self._features.catch_up()

    def of(self, table: Table) -> TrackedTable:
        return self.by_index[self._setup.index[table]]

    def show(self, table: Table) -> None:
        if self.of(table) not in self._shown:
            self._shown.append(self.of(table))

    def at(self, steps: int) -> ModelCounts:
        """The model has had this many steps, or else as many as it has lookups of."""
        self.steps = max(steps, self._counted_steps)
        return self

    def lose(self, tables: Collection[Table], error: BaseException) -> None:
        """Some lookups of these tables went uncounted."""
        self.mark_incomplete(tables)
        note_loss(self.notes, tables, error)

    def mark_incomplete(self, tables: Collection[Table]) -> None:
        for table in tables:
            self.of(table).complete = False

    def count(self, calls: Sequence[Lookups], outcomes: Sequence[Outcome]) -> None:
        self._counted_steps = max(self._counted_steps, 1 + max(each.step for each in outcomes))
        try:
            self._count(Batches(calls, outcomes))
        except Exception as error:
            self.lose(self._setup.index, error)

    def _count(self, batches: Batches) -> None:
        for source in set(batches.malformed()):
            self.lose(source.tables, Unseen("a batch's offsets do not fit its ids"))
        for source in set(batches.with_ids_left_over()):
            if source.may_read_past_offsets:
                self.lose(source.tables, Unseen("torch may look up the ids after the last offset"))
        pieces, columns = batches.pieces()
        for at in np.flatnonzero(self._with_fields[pieces[:, 0]]).tolist():
            index, start, stop, _, _, padding, scored = pieces[at].tolist()
            if self._with_fields[index] and stop > start:
                fields = self.by_index[index].fields
                fields.add(batches.ids[start:stop], int(columns[at]), padding, bool(scored))
                self._with_fields[index] = not fields.is_over
        count([tracked.counts for tracked in self.by_index], batches.ids, pieces)
        self._features.describe(batches)

    def summary(
        self,
        tables: Iterable[TableSummary],
        notes: Iterable[Note],
        time: float,
        with_features: bool = True,
    ) -> Summary:
        setup, totals = self._setup, tuple(tracked.totals() for tracked in self.tables)
        features = self._features.summaries(setup.rank) if with_features else ()
        pairs = zip(setup.features, features, strict=False)
        about_model = (Note("model", text) for text in self._about_model())
        return Summary(
            *(self.steps, totals, tuple(tables)),
            tuple(each for (source, _), each in pairs if each.strides or not source.is_rare),
            (RankState(setup.rank, self.steps, "running"),),
            (*self.notes, *notes, *about_model, *sampling_notes(totals)),
            *(setup.muted, time),
        )

    def _about_model(self) -> Iterator[str]:
        tables = [tracked.table for tracked in self.tables]
        if direct := [table.name for table in tables if table.read_directly]:
            yield (
                f"The model reads {listing(direct)} without a lookup too, as a tied output layer "
                "or a graph model does. Only lookups are counted, so rows with none may be used "
                "and trained."
            )
        if self.loaded_late:
            yield (
                f"A state dict was loaded into {listing(self.loaded_late)} after training had "
                f"begun, last before step {max(self.loaded_late.values()):,}. Drift includes that "
                "change; `tracker.reset()` starts it anew."
            )
        remapped = {t.name: t.remapping for t in tables if t.remapping and t.is_remapped}
        if shared := [name for name, remapping in remapped.items() if remapping.is_shared]:
            names = listing(shared)
            yield f"Ids share rows of {names}. A row has its latest id's `raw_id` and label."
        labelled = (name for name in remapped if name in self._setup.labels)
        if unknown := [name for name in labelled if not remapped[name].is_readable]:
            names = listing(unknown)
            yield f"{names} has no labels, as its module does not say which id has a slot."
