"""One folder of the format: `run.json` and the Parquet files that it lists.

Data files are named by their content and `run.json` is replaced last, in one step. So whenever
writing stops, the folder holds either the old run or the new one, whole.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import polars as pl

from recviz._atomic import write_whole
from recviz.run._record import Record
from recviz.run._store import _frames, _parquet
from recviz.run._store._frames import SCHEMAS, Frames, Json

FORMAT, VERSION = "recviz-run", 3
MANIFEST = "run.json"
_DATA = rf"(?:{'|'.join(SCHEMAS)})-([0-9a-f]{{16}})\.parquet"
_OURS = re.compile(rf"{_DATA}|\.(?:{_DATA}|run\.json)\.partial")
# How often to start again when a writer replaces the files that are being read.
_TRIES = 5


class Folder(NamedTuple):
    path: Path
    manifest: Json
    # The bytes of each group's file.
    data: dict[str, bytes]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _put(path: Path, data: bytes) -> None:
    write_whole(path, data, f".{path.name}.partial")


def _sweep(folder: Path) -> None:
    """Delete recviz's own files that the manifest does not list."""
    listed = read_manifest(folder)["files"].values() if (folder / MANIFEST).exists() else ()
    for path in folder.iterdir():
        if _OURS.fullmatch(path.name) and path.name not in listed:
            path.unlink(missing_ok=True)


def write(folder: Path, record: Record, part: Json | None = None) -> None:
    """`part` describes one rank's part of a job, whose frames also get the column `rank`."""
    summary, pairs = record.summary, zip(record.summary.tables, record.lines, strict=True)
    by_table = {table.name: _parquet.groups_of(table, lines) for table, lines in pairs}
    files = {}
    try:
        for group in SCHEMAS:
            # Labels are the same on every rank. Without `rank`, a reader can tell and read one.
            rank = None if part is None or group == "labels" else part["rank"]
            data = _parquet.encode(
                group, {name: own[group] for name, own in by_table.items()}, rank
            )
            if data is not None:
                files[group] = f"{group}-{_digest(data)}.parquet"
                path = folder / files[group]
                if not path.exists() or path.read_bytes() != data:
                    _put(path, data)
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "part": part,
            "steps": summary.steps,
            "ranks": list(map(asdict, summary.ranks)),
            "notes": summary.notes,
            "muted": summary.muted,
            "time": summary.time,
            "files": files,
            "tables": list(map(_frames.table_facts, summary.tables)),
            "features": list(map(_frames.feature_facts, summary.features)),
        }
        _put(folder / MANIFEST, json.dumps(manifest, allow_nan=False).encode())
    finally:
        _sweep(folder)


def prepare(folder: Path) -> None:
    """Make sure that saving a run in `folder` can replace nothing but an earlier saved run."""
    mend = "Nothing was written. Give a new or empty folder."
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and a run is saved as a folder. {mend}")
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / MANIFEST).exists():
        try:
            part = read_manifest(folder)["part"]
        except ValueError as error:
            raise FileExistsError(f"{error} {mend}") from None
        if part is not None:
            raise FileExistsError(f"{folder} is one rank's part of a job's log. {mend}")
    elif any(not _OURS.fullmatch(path.name) for path in folder.iterdir()):
        raise FileExistsError(f"{folder} holds files that are not a saved run. {mend}")


def damaged(path: Path, cause: object) -> ValueError:
    return ValueError(f"{path} is damaged ({cause}). Copy the run's folder again, whole.")


def read_manifest(folder: Path) -> Json:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path, f"truncated, or not JSON: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by recviz. Give a saved run or a `log_dir`.")
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this recviz reads up to {VERSION}. "
            "Upgrade recviz."
        )
    files = manifest.get("files")
    named = isinstance(files, dict) and all(re.fullmatch(_DATA, str(n)) for n in files.values())
    if version not in range(1, VERSION + 1) or not named or "part" not in manifest:
        raise damaged(path, "its version or its list of files is not valid")
    return manifest


def read(folder: Path) -> Folder:
    """The manifest and its files as they were at one moment, also while they are being replaced."""
    for _ in range(_TRIES):
        manifest = read_manifest(folder)
        try:
            data = {
                group: (folder / name).read_bytes() for group, name in manifest["files"].items()
            }
        except FileNotFoundError as error:
            missing = Path(error.filename)
            continue
        for group, name in manifest["files"].items():
            if _digest(data[group]) not in name:
                raise damaged(folder / name, "truncated or altered: its checksum does not match")
        return Folder(folder, manifest, data)
    raise damaged(folder / MANIFEST, f"it lists {missing.name}, which is missing")


def _by_table(frame: pl.DataFrame) -> Frames:
    """Each file has a table's lines together, so slices are several times quicker than grouping."""
    slices: dict[str, list[pl.DataFrame]] = {}
    runs, lines, start = frame["table"].rle().struct.unnest(), frame.drop("table"), 0
    for length, name in runs.iter_rows():
        slices.setdefault(name, []).append(lines.slice(start, length))
        start += length
    return {name: pl.concat(own, rechunk=True) for name, own in slices.items()}


def frames_by_table(folders: Sequence[Folder]) -> dict[str, Frames]:
    """Each table's frames from all the folders together. A group with no line is left out."""
    tables: dict[str, Frames] = {}
    for group in SCHEMAS:
        sources = {f.manifest["files"][group]: f.data[group] for f in folders if group in f.data}
        if sources:
            frame = pl.read_parquet(list(sources.values()))
            frame = _frames.upgraded_rows(frame) if group == "rows" else frame
            for name, own in _by_table(frame).items():
                tables.setdefault(name, {})[group] = own
    return tables
