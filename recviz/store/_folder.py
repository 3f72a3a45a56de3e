"""One folder of the format: `run.json` and the Parquet files that it lists.

Data files are named by their content and `run.json` is replaced last, in one step. So whenever
writing stops, the folder holds either the old run or the new one, whole.
"""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple
from uuid import uuid4

import polars as pl

from recviz import _storage
from recviz._errors import Note
from recviz._storage import Place, names_in, write_whole
from recviz.count._estimates import with_estimates
from recviz.count._records import Heat, Labels
from recviz.count._schema import AS_RATE, Json, from_json, to_json
from recviz.count._summary import Calendar, FeatureSummary, RankState, Summary, TableSummary
from recviz.store import _tables
from recviz.store._migrations import VERSION, migrate_manifest, migrated_table
from recviz.store._tables import GROUPS

FORMAT, MANIFEST = "recviz-run", "run.json"
_NAMES = "|".join(kind.NAME for kind in GROUPS.values())
# A save's files end with when it began and a random part, so that no two saves share one.
_SAVE = r"(?:_(?P<began>[0-9]{10})[0-9a-f]{6})?"
_DATA = re.compile(rf"(?:{_NAMES})-[0-9a-f]{{16}}{_SAVE}\.parquet")
_OURS = re.compile(
    rf"\.?(?:(?:{_NAMES})-[0-9a-f]{{16}}|run\.json){_SAVE}(?:\.parquet)?(?:\.partial)?"
)
# Seconds after which a save that never finished is taken to have been killed.
_LONGEST_SAVE = 3600
# How often to start again when a writer replaces the files that are being read.
TRIES = 8


class Folder(NamedTuple):
    path: Place
    manifest: Json
    # The bytes of each group's file.
    data: dict[str, bytes]

    def features(self) -> list[Json]:
        return list(self.manifest["features"])


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def manifest_of(summary: Summary, part: Json | None) -> Json:
    """`part` describes one rank's part of a job."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "part": part,
        "steps": summary.steps,
        "ranks": to_json(summary.ranks),
        "notes": [note.text for note in summary.notes],
        "note_kinds": [note.kind for note in summary.notes],
        "muted": summary.muted,
        "time": summary.time,
        "calendar": to_json(summary.calendar),
    }


def notes_of(manifest: Json) -> list[Note]:
    """One that a user has added by hand has no kind."""
    kinds: list[Any] = [*manifest["note_kinds"], *["other"] * len(manifest["notes"])]
    return list(map(Note, kinds, manifest["notes"]))


def _listed(folder: Place) -> Collection[str]:
    try:
        return list(read_manifest(folder)["files"].values())
    except FileNotFoundError:
        return ()


def _sweep(folder: Place, replaced: Collection[str]) -> None:
    """Delete recviz's files that the manifest does not list, unless another save may yet."""
    listed = [MANIFEST, *_listed(folder)]
    for name in names_in(folder):
        ours = None if name in listed else _OURS.fullmatch(name)
        if ours and (name in replaced or int(ours["began"] or 0) < time.time() - _LONGEST_SAVE):
            (folder / name).unlink(missing_ok=True)


def _on_grid(table: TableSummary) -> TableSummary:
    """With one record for each cell of its heatmap, where merged ranks have several."""
    shape = table.steps, table.rows
    return replace(table, heat=Heat.of_grid(table.heat.grid(*shape), *shape, table.heat.is_sampled))


def write(folder: Place, summary: Summary, part: Json | None = None) -> int:
    """Returns the size of the data. The files of a rank's `part` also get the column `rank`."""
    tables = list(map(_on_grid, summary.tables))
    # A rank's folder has one writer, which can keep the files that have not changed.
    save, kept = ("", names_in(folder)) if part else (f"_{time.time():.0f}{uuid4().hex[:6]}", [])
    files, size = {}, 0
    replaced: list[str] = []
    try:
        for group, kind in GROUPS.items():
            # Labels are the same on every rank. Without `rank`, a reader can tell and read one.
            rank = None if part is None or kind is Labels else part["rank"]
            data = _tables.encode({table.name: getattr(table, group) for table in tables}, rank)
            if data is not None:
                files[kind.NAME] = name = f"{kind.NAME}-{_digest(data)}{save}.parquet"
                size += len(data)
                if name not in kept:
                    write_whole(folder / name, data, f".{name}.partial")
        manifest = manifest_of(summary, part) | {
            "tables": [_tables.stored_facts(table, derived=False) for table in tables],
            "features": to_json(summary.features),
            "files": files,
        }
        manifest["checksum"] = _digest(json.dumps(manifest, allow_nan=False).encode())
        write_whole(
            *(folder / MANIFEST, json.dumps(manifest).encode(), f".{MANIFEST}{save}.partial"),
            just_before=lambda: replaced.extend(() if part else _listed(folder)),
        )
    finally:
        with suppress(OSError):
            _sweep(folder, [*files.values(), *replaced])
    return size


def for_good(summary: Summary) -> Summary:
    """Without what holds only of a job under way, or of the folder that it was read from."""
    ranks = (replace(r, status="saved") if r.status == "running" else r for r in summary.ranks)
    notes = (note for note in summary.notes if note.kind not in ("attempt", "standstill"))
    return replace(summary, ranks=tuple(ranks), notes=tuple(notes))


def check_free(folder: Place) -> None:
    """Make sure that saving a run in `folder` can replace nothing but an earlier saved run."""
    mend = "Nothing was written. Give a new or empty folder."
    try:
        names = names_in(folder)
    except NotADirectoryError:
        raise FileExistsError(
            f"{folder} is a file, and a run is saved as a folder. {mend}"
        ) from None
    if MANIFEST in names:
        try:
            part = read_manifest(folder)["part"]
        except ValueError as error:
            raise FileExistsError(f"{error} {mend}") from None
        if part is not None:
            raise FileExistsError(f"{folder} is one rank's part of a job's log. {mend}")
    elif not all(map(_OURS.fullmatch, names)):
        raise FileExistsError(f"{folder} holds files that are not a saved run. {mend}")


def damaged(path: Place, cause: object) -> ValueError:
    return ValueError(f"{path} is damaged ({cause}). Copy the run's folder again, whole.")


@contextmanager
def following_format(where: Place) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, IndexError, AttributeError, pl.exceptions.PolarsError) as error:
        raise damaged(where, f"it does not follow the format: {error!r}") from error


def check_format(path: Place, manifest: object) -> None:
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by recviz. Give a saved run or a `log_dir`.")
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this recviz reads up to {VERSION}. "
            "Upgrade recviz."
        )
    if version not in range(1, VERSION + 1) or "part" not in manifest:
        raise damaged(path, "its version is not valid")


def read_manifest(folder: Place) -> Json:
    path = folder / MANIFEST
    try:
        manifest: Json = json.loads(_storage.read(path))
    except ValueError as error:
        raise damaged(path, f"truncated, or not JSON: {error}") from None
    check_format(path, manifest)
    checksum = manifest.pop("checksum", None)
    if checksum and checksum != _digest(json.dumps(manifest).encode()):
        raise damaged(path, "altered: its checksum does not match")
    files = manifest.get("files")
    if not isinstance(files, dict) or not all(_DATA.fullmatch(str(n)) for n in files.values()):
        raise damaged(path, "its list of files is not valid")
    with following_format(path):
        migrate_manifest(manifest)
    return manifest


def read(folder: Place) -> Folder:
    """The manifest and its files as they were at one moment, also while they are being replaced."""
    for _ in range(TRIES):
        manifest, data = read_manifest(folder), {}
        try:
            for group, name in manifest["files"].items():
                data[group] = _storage.read(folder / name)
                if _digest(data[group]) not in name:
                    raise damaged(
                        folder / name, "truncated or altered: its checksum does not match"
                    )
        except FileNotFoundError:
            continue
        return Folder(folder, manifest, data)
    raise damaged(folder / MANIFEST, f"it lists {name}, which is missing")


def read_tables(
    folders: Sequence[Folder], only: str | None = None
) -> dict[str, dict[int, TableSummary]]:
    """Each table, or `only` one, on each rank. What follows from its rows is not filled in."""
    stored: dict[tuple[str, int | None], dict[str, Any]] = {}
    for kind in GROUPS.values():
        group = kind.NAME
        files = {f.manifest["files"][group]: f.data[group] for f in folders if group in f.data}
        for name, rank, columns in (
            _tables.decode(kind, list(files.values()), only) if files else ()
        ):
            stored.setdefault((name, rank), {}).setdefault(group, []).append(columns)
    tables: dict[str, dict[int, TableSummary]] = {}
    for manifest in (folder.manifest for folder in folders):
        rank = manifest["part"]["rank"] if manifest["part"] else 0
        for facts in (facts for facts in manifest["tables"] if only in (None, facts["name"])):
            # What names no rank goes to the first.
            groups = stored.pop((facts["name"], rank), {}) | stored.pop((facts["name"], None), {})
            facts = facts | {"rows_level": AS_RATE[1](facts["row_sample"])}
            table = _tables.table_from(facts, groups, manifest["steps"])
            tables.setdefault(table.name, {})[rank] = migrated_table(table, manifest["version"])
    return tables


def read_saved(folder: Folder) -> Summary:
    manifest = folder.manifest
    tables = tuple(with_estimates(*parts.values()) for parts in read_tables([folder]).values())
    summary = Summary(
        *(manifest["steps"], tables, tables),
        tuple(from_json(FeatureSummary, facts) for facts in manifest["features"]),
        tuple(from_json(RankState, rank) for rank in manifest["ranks"]),
        tuple(notes_of(manifest)),
        tuple(manifest.get("muted", ())),
        manifest.get("time"),
        from_json(Calendar, manifest["calendar"]) if manifest.get("calendar") else None,
    )
    return for_good(summary)
