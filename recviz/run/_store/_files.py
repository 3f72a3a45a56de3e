"""One folder of the format: `run.json` and the Parquet files that it lists.

Data files are named by their content and `run.json` is replaced last, in one step. So whenever
writing stops, the folder holds either the old run or the new one, whole.
"""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import NamedTuple
from uuid import uuid4

import polars as pl

from recviz import _storage
from recviz._storage import Place, names_in, write_whole
from recviz.count._summary import Summary
from recviz.run._record import Record
from recviz.run._store import _frames, _parquet
from recviz.run._store._frames import SCHEMAS, Frames, Json

FORMAT, VERSION = "recviz-run", 5
MANIFEST = "run.json"
# A save's files end with when it began and a random part, so that no two saves share one.
_SAVE = r"(?:_(?P<began>[0-9]{10})[0-9a-f]{6})?"
_DATA = re.compile(rf"(?:{'|'.join(SCHEMAS)})-[0-9a-f]{{16}}{_SAVE}\.parquet")
_OURS = re.compile(
    rf"\.?(?:(?:{'|'.join(SCHEMAS)})-[0-9a-f]{{16}}|run\.json){_SAVE}(?:\.parquet)?(?:\.partial)?"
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


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def manifest_of(summary: Summary, part: Json | None) -> Json:
    """`part` describes one rank's part of a job."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "part": part,
        "steps": summary.steps,
        "ranks": list(map(asdict, summary.ranks)),
        "notes": summary.notes,
        "muted": summary.muted,
        "time": summary.time,
        "calendar": summary.calendar and asdict(summary.calendar),
        "tables": list(map(_frames.table_facts, summary.tables)),
        "features": list(map(_frames.feature_facts, summary.features)),
    }


def _listed(folder: Place) -> Collection[str]:
    try:
        return list(read_manifest(folder)["files"].values())
    except FileNotFoundError:
        return ()


def _sweep(folder: Place, own: Collection[str]) -> None:
    """Delete recviz's files that the manifest does not list, unless another save may yet."""
    listed = [MANIFEST, *_listed(folder)]
    for name in names_in(folder):
        ours = None if name in listed else _OURS.fullmatch(name)
        if ours and (name in own or int(ours["began"] or 0) < time.time() - _LONGEST_SAVE):
            (folder / name).unlink(missing_ok=True)


def write(folder: Place, record: Record, part: Json | None = None) -> int:
    """Returns the size of the data. The frames of a rank's `part` also get the column `rank`."""
    pairs = zip(record.summary.tables, record.lines, strict=True)
    by_table = {table.name: _parquet.groups_of(table, lines) for table, lines in pairs}
    # A rank's folder has one writer, which can keep the files that have not changed.
    save, kept = ("", names_in(folder)) if part else (f"_{time.time():.0f}{uuid4().hex[:6]}", [])
    files, size = {}, 0
    replaced: list[str] = []
    try:
        for group in SCHEMAS:
            # Labels are the same on every rank. Without `rank`, a reader can tell and read one.
            rank = None if part is None or group == "labels" else part["rank"]
            data = _parquet.encode(
                group, {name: own[group] for name, own in by_table.items()}, rank
            )
            if data is not None:
                files[group] = name = f"{group}-{_digest(data)}{save}.parquet"
                size += len(data)
                if name not in kept:
                    write_whole(folder / name, data, f".{name}.partial")
        manifest = {**manifest_of(record.summary, part), "files": files}
        manifest["checksum"] = _digest(json.dumps(manifest, allow_nan=False).encode())
        write_whole(
            *(folder / MANIFEST, json.dumps(manifest).encode(), f".{MANIFEST}{save}.partial"),
            just_before=lambda: replaced.extend(() if part else _listed(folder)),
        )
    finally:
        with suppress(OSError):
            _sweep(folder, [*files.values(), *replaced])
    return size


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


def _by_table(frame: pl.DataFrame) -> Frames:
    """Each file has a table's lines together, so slices are several times quicker than grouping."""
    slices: dict[str, list[pl.DataFrame]] = {}
    runs, lines, start = frame["table"].rle().struct.unnest(), frame.drop("table"), 0
    for length, name in runs.iter_rows():
        slices.setdefault(name, []).append(lines.slice(start, length))
        start += length
    return {name: pl.concat(own, rechunk=True) for name, own in slices.items()}


def frames_by_table(folders: Sequence[Folder], only: str | None = None) -> dict[str, Frames]:
    """Each table's frames from all the folders together. A group with no line is left out."""
    tables: dict[str, Frames] = {}
    for group in SCHEMAS:
        sources = {f.manifest["files"][group]: f.data[group] for f in folders if group in f.data}
        if sources:
            lines = pl.scan_parquet(list(sources.values()))
            frame = (lines if only is None else lines.filter(table=only)).collect()
            frame = _frames.upgraded_rows(frame) if group == "rows" else frame
            for name, own in _by_table(frame).items():
                tables.setdefault(name, {})[group] = own
    return tables
