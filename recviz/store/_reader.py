"""Reads a saved run or a job's log, a table at a time, and then only as much as has changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

from recviz._errors import Note
from recviz._storage import Place, from_each
from recviz._threads import cached_property
from recviz.count._estimates import sampling_notes, unseen_notes, with_estimates
from recviz.count._schema import Json, from_json
from recviz.count._summary import FeatureSummary, RankState, Summary, TableSummary, TableTotals
from recviz.store import _folder, _logs, _states, _summary_file
from recviz.store._folder import Folder, following_format, notes_of, read_tables
from recviz.store._logs import Location, NothingWritten, locate
from recviz.store._merge import Sharding, Timing, merged_table
from recviz.store._summary_file import SummaryFile

# Ranks are close enough for shares of lookups to hold if the last has had this share of the steps.
_CLOSE = 0.9


@dataclass
class LastMerge:
    """What merging everything last came to. It stands in while only some tables are merged."""

    # The touched rows and sample level of tables with replicas, whose totals do not add up.
    touched: dict[str, tuple[int, int]] = field(default_factory=dict)
    features: tuple[FeatureSummary, ...] | None = None


class RankParts:
    """From the ranks' summaries, or from their folders, which have every row."""

    def __init__(
        self,
        where: Place,
        parts: Sequence[Folder] | Sequence[SummaryFile],
        ranks: Sequence[RankState],
        notes: Sequence[Note],
        last: LastMerge | None = None,
    ) -> None:
        """`ranks` give the statuses, and the parts the steps."""
        self._parts = {part.manifest["part"]["rank"]: part for part in parts}
        self._folders = [part for part in parts if isinstance(part, Folder)]
        self._notes, self._last = notes, last or LastMerge()
        steps = {rank: part.manifest["steps"] for rank, part in self._parts.items()}
        self.steps_by_rank = steps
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
        for rank, part in self._parts.items():
            for facts in part.manifest["tables"]:
                self._facts.setdefault(facts["name"], {})[rank] = facts
        for name, by_rank in self._facts.items():
            if len({(facts["rows"], facts["dim"]) for facts in by_rank.values()}) > 1:
                raise ValueError(
                    f"The ranks in {where} give {name!r} different shapes, so they cannot be "
                    "merged. Open one rank's folder instead."
                )
        self.names = list(self._facts)
        self._tables: dict[str, TableSummary] = {}

    def _merge(self, names: Sequence[str]) -> None:
        stored = (
            read_tables(self._folders, None if names[1:] else names[0]) if self._folders else {}
        )
        for name in names:
            parts = stored.pop(name, None) or {
                rank: self._parts[rank].table(facts)  # type: ignore[union-attr]
                for rank, facts in self._facts[name].items()
            }
            table = merged_table(parts, self._timing, has_all_rows=bool(self._folders))
            self._tables[name] = table = replace(table, steps=self.steps)
            if Sharding(list(parts.values()), self._timing).replicas > 1:
                self._last.touched[name] = table.touched, table.sample_level

    def table(self, name: str) -> TableSummary:
        if name not in self._tables:
            self._merge([name])
        return self._tables[name]

    def _totals(self, name: str) -> TableTotals:
        if name in self._tables:
            return self._tables[name]
        parts = [from_json(TableTotals, facts) for facts in self._facts[name].values()]
        sharding = Sharding(parts, self._timing)
        if sharding.replicas == 1:
            return sharding.totals()
        touched, level = self._last.touched.get(name, (0, 1))
        touched = max(touched, *(part.touched for part in parts))
        return replace(sharding.totals(), touched=touched, sample_level=level)

    @cached_property
    def _features(self) -> tuple[FeatureSummary, ...]:
        every = (facts for part in self._parts.values() for facts in part.features())
        return tuple(from_json(FeatureSummary, facts) for facts in every)

    def _timing_notes(self) -> list[Note]:
        statuses = {rank.status for rank in self._present}
        # That is only to be expected while all are running.
        if not self._timing.in_step and statuses != {"running"}:
            text = "The ranks last wrote at different steps, so figures that combine them are not "
            return [Note("ranks", f"{text}exact.")]
        if not self._timing.level and statuses == {"finished"}:
            first = min(self._present, key=lambda rank: rank.steps)
            text = f"The ranks finished at different steps, from rank {first.rank}'s "
            return [Note("ranks", f"{text}{first.steps:,} to {self.steps:,}.")]
        return []

    def _as_kept(self, table: TableTotals) -> TableTotals:
        """With the samples that `memory` left it, where a log has only smaller ones."""
        parts = [from_json(TableTotals, facts) for facts in self._facts[table.name].values()]
        has_ended = all(rank.status in ("finished", "failed") for rank in self._present)
        return replace(
            table,
            sample_level=max(part.sample_level for part in parts),
            drift_level=max(part.drift_level for part in parts) * has_ended,
        )

    def _rank_notes(self, totals: Sequence[TableTotals]) -> list[Note]:
        """Each rank has described its own samples, and those are now described together."""
        said = dict.fromkeys(n for part in self._parts.values() for n in notes_of(part.manifest))
        others = [note for note in said if note.kind not in ("sampled_counts", "sampled_drift")]
        return others + sampling_notes(
            map(self._as_kept, totals if len(others) < len(said) else ())
        )

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        """With the summaries of `tables`, or of all."""
        names = self.names
        wanted = names if tables is None else [names[at] for at in tables if at < len(names)]
        if missing := [name for name in wanted if name not in self._tables]:
            self._merge(missing)
        if tables is None or self._last.features is None:
            self._last.features = self._features
        totals = tuple(map(self._totals, names))
        manifests = [part.manifest for part in self._parts.values()]
        return Summary(
            *(self.steps, totals, tuple(self._tables[name] for name in wanted)),
            *(self._last.features, self._ranks),
            (*self._notes, *self._timing_notes(), *self._rank_notes(totals), *unseen_notes(totals)),
            tuple(dict.fromkeys(kind for m in manifests for kind in m.get("muted", ()))),
            max(filter(None, (manifest.get("time") for manifest in manifests)), default=None),
        )


# A log's rows are read with it if they take no more bytes than this, with so many added for each
# rank: that is a few seconds' work.
_SMALL_BYTES, _BYTES_A_RANK = 48_000_000, 500_000


class Stored:
    """A run that no longer changes. This one is in memory, with all its rows."""

    # Whether `summary` has every row that was kept.
    has_all_rows = True

    def __init__(self, summary: Summary, name: str = "") -> None:
        """`name` is that of the folder that it was loaded from."""
        self._summary, self.name = summary, name

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        """With the summaries of at least `tables`, or of all."""
        return self._summary

    def with_rows(self, index: int) -> TableSummary:
        return self._summary.tables[index]

    def whole(self) -> Summary:
        """With every table's rows."""
        return self._summary

    def to_save(self) -> Summary:
        """With as many rows as there are of the summary's step."""
        return self._summary


class _BySummaries(Stored):
    """A job as its ranks' summaries give it. Its rows are read when they are first asked for."""

    has_all_rows = False

    def __init__(self, summaries: RankParts, rows: Callable[[], RankParts], name: str) -> None:
        self._summaries, self._rows, self.name = summaries, rows, name

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        return self._summaries.summary(tables)

    def with_rows(self, index: int) -> TableSummary:
        rows, name = self._rows(), self._summaries.names[index]
        # A table may have come into use after rows were last written.
        return (rows if name in rows.names else self._summaries).table(name)

    def whole(self) -> Summary:
        return self._rows().summary()

    def to_save(self) -> Summary:
        if self._rows().steps_by_rank == self._summaries.steps_by_rank:
            return self.whole()
        summary = self._summaries.summary()
        tables = [
            with_estimates(replace(t, sample_level=t.row_stats.level)) for t in summary.tables
        ]
        text = (
            "This was saved from a log that lacked the rows of its last steps. It has the hottest "
            "rows and a sample of the others; the log has all, from an earlier step."
        )
        is_sampled = any(table.sample_level for table in tables)
        return summary.with_tables(tables).with_notes(*[Note("log", text)] * is_sampled)


@dataclass(frozen=True)
class PathState:
    """What is at a path. `status` is for a dashboard's badge."""

    status: str
    # The quickest to have, and what `load` gives: the same with its rows, if those are few.
    quick: Stored
    loaded: Callable[[], Stored]


def _status(ranks: Sequence[RankState], parts: Mapping[int, Json], alone: bool) -> str:
    statuses = [rank.status for rank in ranks if rank.rank in parts or not alone]
    if "failed" in statuses:
        return "failed"
    if _states.stepping_ranks(ranks, parts):
        return "live"
    return "finished" if set(statuses) == {"finished"} else "stalled"


def _job_with_rows(
    folders: list[Place], ranks: Sequence[RankState], notes: list[Note]
) -> RankParts:
    try:
        parts = from_each(_folder.read, folders)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error.filename} is gone. A large log's rows are read only when they are asked for, "
            "so load it again from where it is now."
        ) from None
    with following_format(folders[0].parent):
        return RankParts(folders[0].parent, parts, ranks, notes)


def _last_manifest(listed: Mapping[Place, list[str]], folder: Place) -> Json:
    if not (names := _logs.summaries(listed[folder])):
        return _folder.read_manifest(folder)
    return _summary_file.read(folder / str(names[-1])).manifest


class Reader:
    def __init__(self, path: Place) -> None:
        self._path = path
        self._summaries: dict[Place, SummaryFile] = {}
        self._last_merge: tuple[Place, LastMerge] | None = None
        # The last look and the last reading of rows, each with what it depends on.
        self._last: tuple[object, PathState] | None = None
        self._rows: tuple[object, Callable[[], RankParts]] | None = None
        self._earlier: tuple[object, list[Note]] = {}, []

    def look(self) -> PathState:
        """The same object, for as long as nothing changes."""
        for tries_left in reversed(range(_folder.TRIES)):
            found = locate(self._path)
            first = next(iter(found.folders))
            try:
                with following_format(first / _folder.MANIFEST if found.alone else first.parent):
                    return self._look(found)
            except FileNotFoundError:  # A rank has written since its folder was listed.
                if not tries_left:
                    raise
        raise NothingWritten(self._path)

    def _read(self, paths: Mapping[Place, Place]) -> dict[Place, SummaryFile]:
        def keep(path: Place) -> None:
            self._summaries[path] = _summary_file.read(path)

        from_each(keep, [path for path in paths.values() if path not in self._summaries])
        return {folder: self._summaries[path] for folder, path in paths.items()}

    def _about_earlier(self, folders: Mapping[Place, list[str]]) -> list[Note]:
        if self._earlier[0] != folders:
            self._earlier = folders, []
            with suppress(OSError, ValueError, KeyError):  # This one must open all the same.
                manifests = from_each(partial(_last_manifest, folders), list(folders))
                latest = dict(zip(folders, manifests, strict=True))
                self._earlier = folders, _states.earlier_failure(latest) if latest else []
        return self._earlier[1]

    def _look(self, found: Location) -> PathState:
        found = found._replace(notes=[*found.notes, *self._about_earlier(found.earlier)])
        listed = {
            f: listing for f, names in found.folders.items() if (listing := _logs.summaries(names))
        }
        folders = list(listed or found.folders)
        newest = {folder: folder / str(listing[-1]) for folder, listing in listed.items()}
        latest = {folder: file.manifest for folder, file in self._read(newest).items()}
        if not latest:  # A saved run, or a log from before there were summaries.
            latest = dict(zip(folders, from_each(_folder.read_manifest, folders), strict=True))
            if latest[folders[0]]["part"] is None:
                if not self._last or self._last[0] != (found, latest):
                    summary = _folder.read_saved(_folder.read(folders[0]))
                    saved = Stored(summary.with_notes(*found.notes), found.name)
                    self._last = (found, latest), PathState("snapshot", saved, lambda: saved)
                return self._last[1]
        ranks = _states.rank_states(latest)
        depends_on = found.notes, ranks, newest or latest
        if self._last and self._last[0] == depends_on:
            return self._last[1]

        parts = {manifest["part"]["rank"]: manifest["part"] for manifest in latest.values()}
        notes = [*_states.rank_notes(ranks, parts, found.alone), *found.notes]
        status = _status(ranks, parts, found.alone)
        written = [part.get("rows_written") for part in parts.values()]
        rows_depend_on = folders, written, notes, [rank.status for rank in ranks]
        if not (listed and self._rows and self._rows[0] == rows_depend_on):
            self._rows = rows_depend_on, cache(partial(_job_with_rows, folders, ranks, notes))
        rows = self._rows[1]

        def whole() -> Stored:
            with following_format(folders[0].parent):
                return Stored(rows().summary(), found.name)

        if not listed:
            look = PathState(status, whole(), whole)
        else:
            in_step = all(rank.status in ("running", "missing") for rank in ranks)
            in_step &= not all(part["paused"] for part in parts.values())
            chosen = _at_one_step(listed) if in_step else {}
            files = list(self._read(chosen or newest).values())
            wanted = {*newest.values(), *chosen.values()}
            self._summaries = {path: self._summaries[path] for path in wanted}
            if not self._last_merge or self._last_merge[0] != folders[0].parent:
                self._last_merge = folders[0].parent, LastMerge()
            job = RankParts(folders[0].parent, files, ranks, notes, self._last_merge[1])
            quick = _BySummaries(job, rows, found.name)
            is_small = sum(p["rows_bytes"] + _BYTES_A_RANK for p in parts.values()) <= _SMALL_BYTES
            steps = [part["rows_steps"] for part in parts.values()]
            are_current = steps == [file.manifest["steps"] for file in files]

            def loaded() -> Stored:
                if is_small:  # So that the Run no longer needs the files.
                    rows()
                return whole() if is_small and are_current else quick

            look = PathState(status, quick, loaded)
        self._last = depends_on, look
        return look


def _at_one_step(listed: Mapping[Place, list[_logs.SummaryName]]) -> dict[Place, Place]:
    """Each rank's summary of the latest step that all have, if there is one."""
    by_steps = {folder: {name.steps: name for name in names} for folder, names in listed.items()}
    common = set.intersection(*map(set, by_steps.values()))
    return {f: f / str(names[max(common)]) for f, names in by_steps.items()} if common else {}
