"""Reads a saved run or a job's log, and then again only as much as has changed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import polars as pl

from recviz._errors import RecvizWarning
from recviz._storage import Place, from_each
from recviz.count._summary import Calendar, RankState, RowLines, Summary, TableSummary
from recviz.run._record import Record
from recviz.run._store import _files, _frames, _logs, _states, _summary_file
from recviz.run._store._frames import Json
from recviz.run._store._locate import Found, NothingWritten, locate
from recviz.run._store._parts import Known, RowParts, SummaryParts

# A log's rows are read with it if they take no more bytes than this, with so many added for each
# rank: that is a few seconds' work.
_SMALL_BYTES, _BYTES_A_RANK = 48_000_000, 500_000


@contextmanager
def _checked(where: Place) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, IndexError, AttributeError, pl.exceptions.PolarsError) as error:
        raise _files.damaged(where, f"it does not follow the format: {error!r}") from error


def _saved(folder: _files.Folder, notes: list[str]) -> Record:
    manifest, frames = folder.manifest, _files.frames_by_table([folder])
    nothing = {group: _frames.empty(group) for group in _frames.SCHEMAS}
    steps, every = manifest["steps"], map(_frames.upgraded, manifest["tables"])
    merged = (_frames.table_of(f, nothing | frames.get(f["name"], {}), steps) for f in every)
    tables, lines = zip(*merged, strict=True)
    ranks = (RankState(**rank) for rank in manifest["ranks"])
    summary = Summary(
        *(steps, tables, tables, tuple(map(_frames.feature_summary, manifest["features"]))),
        tuple(replace(r, status="saved") if r.status == "running" else r for r in ranks),
        (*manifest["notes"], *notes),
        tuple(manifest.get("muted", ())),
        manifest.get("time"),
        Calendar(**manifest["calendar"]) if manifest.get("calendar") else None,
    )
    return Record(summary, lines)


@dataclass(frozen=True)
class Summaries:
    """A job as its ranks' summaries give it. Its rows are read when they are first asked for."""

    parts: SummaryParts
    row_parts: Callable[[], RowParts]

    def summary(self, tables: Collection[int] | None = None) -> Summary:
        return self.parts.summary(tables)

    def rows(self, index: int) -> tuple[TableSummary, RowLines]:
        parts, name = self.row_parts(), self.parts.names[index]
        if name in parts.names:
            return parts.table(name)
        (table,) = self.summary([index]).tables  # It came into use after rows were last written.
        return table, table.lines


@dataclass(frozen=True, kw_only=True)
class _RowsOnRequest(Record):
    job: Summaries
    rows_at_hand = False

    def rows(self, index: int) -> tuple[TableSummary, RowLines]:
        return self.job.rows(index)

    def _warn(self, steps: int) -> None:
        if steps != self.summary.steps:
            warnings.warn(
                f"These rows are as the job wrote them after {steps:,} steps, and the Run's other "
                f"figures are after {self.summary.steps:,}. A job writes all its rows only now and "
                "then, and when it ends.",
                RecvizWarning,
                stacklevel=4,
            )

    def named(self, name: str) -> tuple[TableSummary, RowLines]:
        table, lines = super().named(name)
        self._warn(table.steps)
        return table, lines

    def whole(self) -> Record:
        record = self.job.row_parts().record
        self._warn(record.summary.steps)
        return replace(record, name=self.name)


@dataclass(frozen=True)
class Look:
    """What is at a path. `status` is for a dashboard's badge."""

    status: str
    name: str
    # Either is None if the other says all that it would, and as quickly.
    summaries: Summaries | None
    whole: Callable[[], Record] | None
    is_small: bool = False

    def record(self) -> Record:
        if self.whole is not None:
            return replace(self.whole(), name=self.name)
        assert self.summaries is not None
        if self.is_small:  # So that the Run no longer needs the files.
            self.summaries.row_parts()
        summary = self.summaries.summary()
        lines = tuple(table.lines for table in summary.tables)
        return _RowsOnRequest(summary, lines, self.name, job=self.summaries)


def _status(ranks: Sequence[RankState], parts: Mapping[int, Json], alone: bool) -> str:
    statuses = [rank.status for rank in ranks if rank.rank in parts or not alone]
    if "failed" in statuses:
        return "failed"
    if statuses.count("running") > len(_states.quiet_ranks(ranks, parts)):
        return "live"
    return "finished" if set(statuses) == {"finished"} else "stalled"


def _row_parts(folders: list[Place], ranks: Sequence[RankState], notes: list[str]) -> RowParts:
    try:
        read = from_each(_files.read, folders)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error.filename} is gone. A large log's rows are read only when they are asked for, "
            "so load it again from where it is now."
        ) from None
    with _checked(folders[0].parent):
        return RowParts(read, ranks, notes)


class Reader:
    def __init__(self, path: Place) -> None:
        self._path = path
        self._summaries: dict[Place, _summary_file.Contents] = {}
        self._known: tuple[Place, Known] | None = None
        # The last look and the last reading of rows, each with what it depends on.
        self._last: tuple[object, Look] | None = None
        self._rows: tuple[object, Callable[[], RowParts]] | None = None

    def look(self) -> Look:
        """The same object, for as long as nothing changes."""
        for tries_left in reversed(range(_files.TRIES)):
            found = locate(self._path)
            first = next(iter(found.folders))
            try:
                with _checked(first / _files.MANIFEST if found.alone else first.parent):
                    return self._look(found)
            except FileNotFoundError:  # A rank has written since its folder was listed.
                if not tries_left:
                    raise
        raise NothingWritten(self._path)

    def _read(self, paths: Mapping[Place, Place]) -> dict[Place, _summary_file.Contents]:
        def keep(path: Place) -> None:
            self._summaries[path] = _summary_file.read(path)

        from_each(keep, [path for path in paths.values() if path not in self._summaries])
        return {folder: self._summaries[path] for folder, path in paths.items()}

    def _look(self, found: Found) -> Look:
        listed = {f: own for f, names in found.folders.items() if (own := _logs.summaries(names))}
        folders = list(listed or found.folders)
        newest = {folder: folder / str(own[-1]) for folder, own in listed.items()}
        latest = {folder: file.manifest for folder, file in self._read(newest).items()}
        if not latest:  # A saved run, or a log from before there were summaries.
            latest = dict(zip(folders, from_each(_files.read_manifest, folders), strict=True))
            if latest[folders[0]]["part"] is None:
                if not self._last or self._last[0] != (found, latest):
                    record = _saved(_files.read(folders[0]), found.notes)
                    self._last = (found, latest), Look("snapshot", found.name, None, lambda: record)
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
            self._rows = rows_depend_on, cache(partial(_row_parts, folders, ranks, notes))
        row_parts = self._rows[1]

        def whole() -> Record:
            with _checked(folders[0].parent):
                return row_parts().record

        if not listed:
            whole()
            look = Look(status, found.name, None, whole)
        else:
            in_step = all(rank.status in ("running", "missing") for rank in ranks)
            in_step &= not all(part["paused"] for part in parts.values())
            chosen = _at_one_step(listed) if in_step else {}
            files = list(self._read(chosen or newest).values())
            wanted = {*newest.values(), *chosen.values()}
            self._summaries = {path: self._summaries[path] for path in wanted}
            if not self._known or self._known[0] != folders[0].parent:
                self._known = folders[0].parent, Known()
            merged = SummaryParts(folders[0].parent, files, ranks, notes, self._known[1])
            is_small = sum(p["rows_bytes"] + _BYTES_A_RANK for p in parts.values()) <= _SMALL_BYTES
            steps = [part["rows_steps"] for part in parts.values()]
            are_current = steps == [file.manifest["steps"] for file in files]
            quickly = whole if is_small and are_current else None
            look = Look(status, found.name, Summaries(merged, row_parts), quickly, is_small)
        self._last = depends_on, look
        return look


def _at_one_step(listed: Mapping[Place, list[_logs.SummaryName]]) -> dict[Place, Place]:
    """Each rank's summary of the latest step that all have, if there is one."""
    by_steps = {folder: {name.steps: name for name in names} for folder, names in listed.items()}
    common = set.intersection(*map(set, by_steps.values()))
    return {f: f / str(names[max(common)]) for f, names in by_steps.items()} if common else {}
