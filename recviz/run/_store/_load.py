"""Reads a saved run, or a log directory with its ranks merged."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from recviz.count._notes import OPENINGS, sampling_notes
from recviz.count._summary import RankState, RowLines, Summary, TableSummary
from recviz.run._record import Record
from recviz.run._store import _files, _frames, _logs
from recviz.run._store._files import MANIFEST, Folder
from recviz.run._store._merge import TableMerge


class NothingWritten(FileNotFoundError):
    """There is no run at a path, though a job may yet write one there."""


def read_record(folder: Path) -> Record:
    folders, notes = locate(folder)
    read = [_files.read(each) for each in folders]
    try:
        record = _saved(read[0]) if read[0].manifest["part"] is None else _merged(read, notes)
    except (KeyError, TypeError, IndexError, AttributeError, pl.exceptions.PolarsError) as error:
        where = folders[0] / MANIFEST if len(folders) == 1 else folders[0].parent
        raise _files.damaged(where, f"it does not follow the format: {error!r}") from error
    return replace(record, name=(folder.parent if folder.is_file() else folder).resolve().name)


def locate(path: Path) -> tuple[list[Path], list[str]]:
    """The folders that make up the run at `path`, and notes on what else is there."""
    if path.name == MANIFEST and path.is_file():
        path = path.parent
    if not path.exists():
        raise NothingWritten(f"{path} does not exist. Give a saved run's folder or a `log_dir`.")
    if not path.is_dir():
        raise ValueError(f"{path} is a file, not a run. Give a saved run's folder or a `log_dir`.")
    attempts = _logs.attempts(path)
    if (path / MANIFEST).exists() and not attempts:
        return [path], []
    written = [
        (attempt, parts) for attempt in (path, *attempts) if (parts := _logs.part_folders(attempt))
    ]
    if not written:
        raise NothingWritten(f"{path} holds no {MANIFEST} and no job's log. Has the job started?")
    notes = []
    if len(written) > 1:
        notes.append(
            f"This is the latest of {len(written)} attempts in this directory, and none of the "
            f"others is counted. To see the one before, open its folder {written[-2][0].name}."
        )
    return written[-1][1], notes


def _record(steps: int, tables: list[tuple[TableSummary, RowLines]], *rest: Any) -> Record:
    summaries, lines = zip(*tables, strict=True)
    return Record(Summary(steps, summaries, summaries, *rest), lines)


def _latest(manifests: Iterable[_frames.Json]) -> float | None:
    return max(filter(None, (manifest.get("time") for manifest in manifests)), default=None)


def _saved(folder: Folder) -> Record:
    manifest, frames = folder.manifest, _files.frames_by_table([folder])
    nothing = {group: _frames.empty(group) for group in _frames.SCHEMAS}
    steps, tables = manifest["steps"], map(_frames.upgraded, manifest["tables"])
    return _record(
        steps,
        [
            _frames.table_of(facts, nothing | frames.get(facts["name"], {}), steps)
            for facts in tables
        ],
        tuple(map(_frames.feature_summary, manifest["features"])),
        tuple(RankState(**rank) for rank in manifest["ranks"]),
        tuple(manifest["notes"]),
        tuple(manifest.get("muted", ())),
        _latest([manifest]),
    )


def _merged(folders: list[Folder], notes: list[str]) -> Record:
    manifests = {folder.manifest["part"]["rank"]: folder.manifest for folder in folders}
    ranks = _logs.rank_states(manifests, max(m["part"]["ranks"] for m in manifests.values()))
    present = [ranks[rank] for rank in manifests]
    steps = max(rank.steps for rank in present)
    in_step = all(rank.steps == steps or rank.status == "finished" for rank in present)
    level = all(rank.steps == steps for rank in present)
    parts: dict[str, dict[int, _frames.Json]] = {}
    for rank, manifest in manifests.items():
        for facts in manifest["tables"]:
            parts.setdefault(facts["name"], {})[rank] = _frames.upgraded(facts)
    frames, tables = _files.frames_by_table(folders), []
    for name, own in parts.items():
        if len({(facts["rows"], facts["dim"]) for facts in own.values()}) > 1:
            raise ValueError(
                f"The ranks in {folders[0].path.parent} give {name!r} different shapes, so they "
                "cannot be merged. Open one rank's folder instead."
            )
        merge = TableMerge(own, frames.get(name, {}), len(ranks), in_step, level)
        tables.append(_frames.table_of(*merge.result(steps), steps))
    said = dict.fromkeys(note for manifest in manifests.values() for note in manifest["notes"])
    own_notes = [note for note in said if not note.startswith(OPENINGS)]
    if len(own_notes) < len(said):  # Each rank described its own samples.
        ended = all(rank.status == "finished" for rank in present)
        own_notes += sampling_notes((table, table.drift_halvings * ended) for table, _ in tables)
    # That is only to be expected while all are running.
    if not in_step and any(rank.status != "running" for rank in present):
        notes = [
            *notes,
            "The ranks last wrote at different steps, so figures that combine them are not exact.",
        ]
    features = (facts for manifest in manifests.values() for facts in manifest["features"])
    return _record(
        steps,
        tables,
        tuple(map(_frames.feature_summary, features)),
        ranks,
        (*_logs.rank_notes(ranks), *notes, *own_notes),
        tuple(dict.fromkeys(kind for m in manifests.values() for kind in m.get("muted", ()))),
        _latest(manifests.values()),
    )
