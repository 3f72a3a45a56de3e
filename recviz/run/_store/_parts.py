"""The ranks' parts of a job at one moment, merged a table at a time as they are asked for."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from recviz._storage import Place
from recviz.count._notes import OPENINGS, sampling_notes
from recviz.count._summary import (
    FeatureSummary,
    Field,
    Popularity,
    RankState,
    RowLines,
    Summary,
    TableSummary,
    TableTotals,
)
from recviz.run._record import Record
from recviz.run._store import _files, _frames, _summary_file
from recviz.run._store._frames import Json, halvings
from recviz.run._store._merge import TableMerge, Timing

# Ranks are close enough for shares of lookups to hold if the last has had this share of the steps.
_CLOSE = 0.9
# From this many, tables merge on two threads: zstd and polars let go of the GIL for long enough.
_MANY_RANKS = 64


class Parts:
    def __init__(
        self, where: Place, manifests: Sequence[Json], ranks: Sequence[RankState], notes: list[str]
    ) -> None:
        """`ranks` give the statuses, and the manifests the steps."""
        self._manifests, self._notes = manifests, notes
        steps = {manifest["part"]["rank"]: manifest["steps"] for manifest in manifests}
        self._ranks = tuple(replace(rank, steps=steps.get(rank.rank, 0)) for rank in ranks)
        self._present = present = [self._ranks[rank] for rank in steps]
        self.steps = most = max(steps.values())
        self._timing = Timing(
            ranks=len(ranks),
            in_step=all(rank.steps == most or rank.status == "finished" for rank in present),
            level=min(steps.values()) == most,
            close=min(steps.values()) >= _CLOSE * most,
        )
        self._facts: dict[str, dict[int, Json]] = {}
        for rank, manifest in zip(steps, manifests, strict=True):
            for facts in manifest["tables"]:
                own = facts if manifest["version"] >= 3 else _frames.upgraded(facts)
                own = own if manifest["version"] >= 5 else _frames.SINCE_5 | own
                self._facts.setdefault(facts["name"], {})[rank] = own
        for name, parts in self._facts.items():
            if len({(facts["rows"], facts["dim"]) for facts in parts.values()}) > 1:
                raise ValueError(
                    f"The ranks in {where} give {name!r} different shapes, so they cannot be "
                    "merged. Open one rank's folder instead."
                )
        self.names = list(self._facts)
        self._merges = {name: TableMerge(own, self._timing) for name, own in self._facts.items()}

    def _summary(
        self,
        totals: Sequence[TableTotals],
        tables: Sequence[TableSummary],
        features: tuple[FeatureSummary, ...],
        samples: Sequence[tuple[TableTotals, int]],
    ) -> Summary:
        """`samples` are as `sampling_notes` takes them."""
        manifests, notes = self._manifests, list(self._notes)
        statuses = {rank.status for rank in self._present}
        # That is only to be expected while all are running.
        if not self._timing.in_step and statuses != {"running"}:
            notes.append(
                "The ranks last wrote at different steps, so figures that combine them are not "
                "exact."
            )
        elif not self._timing.level and statuses == {"finished"}:
            first = min(self._present, key=lambda rank: rank.steps)
            notes.append(
                f"The ranks finished at different steps, from rank {first.rank}'s {first.steps:,} "
                f"to {self.steps:,}."
            )
        said = dict.fromkeys(note for manifest in manifests for note in manifest["notes"])
        notes += [note for note in said if not note.startswith(OPENINGS)]
        if any(note.startswith(OPENINGS) for note in said):  # Each described its own samples.
            ended = statuses <= {"finished", "failed"}
            notes += sampling_notes((table, drift * ended) for table, drift in samples)
        return Summary(
            *(self.steps, tuple(totals), tuple(tables), features, self._ranks, tuple(notes)),
            tuple(dict.fromkeys(kind for m in manifests for kind in m.get("muted", ()))),
            max(filter(None, (manifest.get("time") for manifest in manifests)), default=None),
        )


class RowParts(Parts):
    """From the files that have every row."""

    def __init__(
        self, folders: Sequence[_files.Folder], ranks: Sequence[RankState], notes: list[str]
    ) -> None:
        super().__init__(folders[0].path.parent, [f.manifest for f in folders], ranks, notes)
        self._folders = folders
        self._tables: dict[str, tuple[TableSummary, RowLines]] = {}

    def _merge(self, only: str | None) -> None:
        frames = _files.frames_by_table(self._folders, only)
        for name in self.names if only is None else [only]:
            merged = self._merges[name].result(frames.pop(name, {}), self.steps)
            self._tables[name] = _frames.table_of(*merged, self.steps)

    def table(self, name: str) -> tuple[TableSummary, RowLines]:
        if name not in self._tables:
            self._merge(name)
        return self._tables[name]

    @cached_property
    def record(self) -> Record:
        self._merge(None)
        tables, lines = zip(*(self._tables[name] for name in self.names), strict=True)
        features = tuple(_frames.feature_summary(f) for m in self._manifests for f in m["features"])
        samples = [(table, table.drift_halvings) for table in tables]
        return Record(self._summary(tables, tables, features, samples), lines)


@dataclass
class Known:
    """What merging everything last came to. It stands in while only some tables are merged."""

    # Of the tables that have replicas, whose ranks' own figures do not add up.
    touched: dict[str, int] = field(default_factory=dict)
    features: tuple[FeatureSummary, ...] | None = None


class SummaryParts(Parts):
    """From the ranks' summaries."""

    def __init__(
        self,
        where: Place,
        files: Sequence[_summary_file.Contents],
        ranks: Sequence[RankState],
        notes: list[str],
        known: Known,
    ) -> None:
        super().__init__(where, [file.manifest for file in files], ranks, notes)
        self._data = {file.manifest["part"]["rank"]: file.data for file in files}
        self._files, self._known = files, known
        self._tables: dict[str, TableSummary] = {}

    def _least_kept(self, name: str, sample: str) -> int:
        return halvings(min(facts[sample] for facts in self._facts[name].values()))

    def _totals(self, name: str) -> TableTotals:
        merge = self._merges[name]
        touched = [facts["shards"][0]["touched"] for facts in merge.counted.values()]
        if not merge.has_replicas:
            totals = _frames.totals_of(merge.totals(), sum(touched))
            return replace(totals, halvings=self._least_kept(name, "kept_rows"))
        return _frames.totals_of(merge.totals(), max(self._known.touched.get(name, 0), *touched))

    def _table(self, name: str) -> TableSummary:
        parts, frames = _summary_file.table_of(self._facts[name], self._data)
        merge = TableMerge(parts, self._timing)
        facts, merged = merge.result(frames, self.steps, with_most_moved=True)
        table = _frames.table_of(facts, merged, self.steps)[0]
        if merge.has_replicas:
            self._known.touched[name] = table.touched
            return table
        # Each row is on one rank, so the ranks' own figures add up, and no sample is needed.
        kept = merge.counted.values()
        groups = frames["popularity"].filter(pl.col("rank").is_in(list(merge.counted)))
        least, group = np.unique(-groups["least"].to_numpy(), return_inverse=True)
        rows, lookups = (np.bincount(group, groups[n], len(least)) for n in ("rows", "lookups"))
        heavy = max((own["heavy"] for own in kept), default=1)
        return replace(
            table,
            **vars(self._totals(name)),
            popularity=Popularity(-least, rows.astype(np.int64), lookups, heavy),
            untrained_lookups=sum(own["untrained_lookups"] for own in kept),
            fields=tuple(Field(**own) for own in facts["fields"]),
            lookup_sample=replace(table.lookup_sample, total=merged["trail"]["total"].to_numpy()),
        )

    @cached_property
    def _features(self) -> tuple[FeatureSummary, ...]:
        every = (facts for file in self._files for facts in _summary_file.features_of(file))
        return tuple(map(_frames.feature_summary, every))

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        """With the summaries of `tables`, or of all."""
        wanted = (
            self.names
            if tables is None
            else [self.names[at] for at in tables if at < len(self.names)]
        )
        missing = [name for name in wanted if name not in self._tables]
        with ThreadPoolExecutor(2, "recviz reader") as pool:
            each = pool.map if len(self._files) >= _MANY_RANKS else map
            self._tables.update(zip(missing, each(self._table, missing), strict=True))
        if tables is None or self._known.features is None:
            self._known.features = self._features
        totals = [self._tables.get(name) or self._totals(name) for name in self.names]
        samples = [
            (
                replace(own, halvings=self._least_kept(own.name, "kept_rows")),
                self._least_kept(own.name, "kept_drift"),
            )
            for own in totals
        ]
        return self._summary(
            totals, [self._tables[name] for name in wanted], self._known.features, samples
        )
