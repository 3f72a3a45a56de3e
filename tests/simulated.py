"""Saved runs and logs of any number of ranks, made by editing real ones."""

import copy
import hashlib
import io
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import polars as pl
import torch
from torch import nn

import recviz


class Folder(NamedTuple):
    """`run.json`, and a frame for each group that has a file."""

    manifest: dict
    frames: dict


def read(folder):
    manifest = json.loads((folder / "run.json").read_text())
    files = manifest["files"]
    return Folder(manifest, {group: pl.read_parquet(folder / files[group]) for group in files})


def put_manifest(folder, manifest):
    text = json.dumps({key: value for key, value in manifest.items() if key != "checksum"})
    checksum = hashlib.sha256(text.encode()).hexdigest()[:16]
    (folder / "next").write_text(json.dumps(manifest | {"checksum": checksum}))
    (folder / "next").replace(folder / "run.json")


def edit(folder, **changes):
    put_manifest(folder, json.loads((folder / "run.json").read_text()) | changes)


def put(folder, manifest, frames):
    """Replaces what is there in one step, since a dashboard may be following it."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for group, frame in frames.items():
        frame.write_parquet(buffer := io.BytesIO())
        files[group] = f"{group}-{hashlib.sha256(buffer.getvalue()).hexdigest()[:16]}.parquet"
        if not (folder / files[group]).exists():
            (folder / files[group]).write_bytes(buffer.getvalue())
    put_manifest(folder, manifest | {"files": files})
    for path in folder.glob("*.parquet"):
        if path.name not in files.values():
            path.unlink()


def saved(run):
    with TemporaryDirectory() as folder:
        run.save(folder)
        return read(Path(folder))


def loaded(manifest, frames):
    with TemporaryDirectory() as folder:
        put(Path(folder), manifest, frames)
        return recviz.load(folder)


def logged(model, train, **options):
    """The folder that one process logs while `train(tracker)` runs."""
    with TemporaryDirectory() as directory:
        with recviz.track(model, log_dir=directory, **options) as tracker:
            train(tracker)
        (folder,) = Path(directory).glob("attempt-*/rank-*")
        return read(folder)


def record(steps, stride=2):
    """The log of a table `item`, of which each step looks up rows 0 to `stride` - 1."""
    model = nn.ModuleDict({"item": nn.Embedding(16, 2)})

    def train(tracker):
        for _ in range(steps):
            model["item"](torch.arange(stride))
            tracker.step()

    return logged(model, train)


def run(steps):
    return loaded(*record(steps))


def write(directory, log, rank=0, ranks=1, status="running", attempt=1):
    """Write one process's log as that of a data-parallel rank."""
    manifest = copy.deepcopy(log.manifest)
    manifest["part"] |= {"rank": rank, "ranks": ranks, "written": time.time(), "interval": 3600}
    manifest["part"]["stepped"] = time.time()
    manifest["ranks"][0] |= {"rank": rank, "status": status}
    for table in manifest["tables"]:
        table["replicated"] = True
        table["shards"][0]["rank"] = rank
    for feature in manifest["features"]:
        feature["rank"] = rank
    frames = {
        group: frame.with_columns(rank=pl.lit(rank, frame.schema["rank"]))
        if "rank" in frame.columns
        else frame
        for group, frame in log.frames.items()
    }
    folder = directory / f"attempt-{attempt:04}-0" / f"rank-{rank:05}"
    put(folder, manifest, frames)
    return folder
