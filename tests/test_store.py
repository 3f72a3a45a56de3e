"""Saving, loading, and one process's log directory."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import switches
import torch
import zoo
from simulated import edit
from torch import nn, tensor

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")
SAMPLES = Path(__file__).parent / "samples"
ROW_COLUMNS = ("row", "count", "eval_count", "first_step", "last_step", "drift")


def recorded(steps=9, **options):
    case = zoo.build("fused")
    labels = {"item": {1: "</script><b>é", 2: None}}
    with recviz.track(case.model, labels, watch={"item": [59]}, **options) as tracker:
        for step, batch in enumerate(zoo.batches(steps, limits={**zoo.LIMITS, "uid": 45})):
            case.model.train(step != 3)
            case.step(batch)
        case.model.state_dict()["sparse.embedding_bags.tag.weight"][0] = torch.nan
    return tracker.snapshot()


def files(run, folder):
    """Parquet files are named by their content, so equal manifests mean equal runs."""
    run.save(folder)
    manifest = json.loads((folder / "run.json").read_text())
    digests = {group: name.split("_")[0] for group, name in manifest["files"].items()}
    return manifest | {"files": digests, "checksum": None}


def everything(run):
    tables = run.tables()["table"]
    frames = [
        run.tables(),
        run.features(),
        run.strides(),
        run.strides(deduplicated=True),
        run.findings(),
        run.lengths(),
        run.drift(),
        run.shards(),
        run.ranks(),
    ]
    queries = (run.rows, run.history, run.movers, run.cache_curve)
    frames += [query(table) for query in queries for table in tables]
    figures = [run.plot.strides(), run.plot.drift()]
    figures += [
        run.plot.heatmap(table, order=order) for table in tables for order in ("row", "popularity")
    ]
    figures += [plot(table) for plot in (run.plot.cache, run.plot.map) for table in tables]
    return [(f.schema, repr(f.rows())) for f in frames], [f.to_json() for f in figures], repr(run)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def steps_in(directory):
    try:
        return recviz.load(directory).steps
    except FileNotFoundError:
        return None


@pytest.mark.parametrize("steps", [0, 9, 140])
def test_everything_is_the_same_after_loading(steps, tmp_path):
    run = recorded(steps, log_dir=tmp_path / "log")
    run.save(tmp_path / "deep" / "run")
    loaded = recviz.load(str(tmp_path / "deep" / "run"))
    assert files(loaded, tmp_path / "again") == files(run, tmp_path / "deep" / "run")
    assert everything(loaded) == everything(run) == everything(recviz.load(tmp_path / "log"))


def test_a_sampled_run_is_the_same_after_loading(tmp_path):
    model = nn.Embedding(100_000, 8)
    with recviz.track(model, log_dir=tmp_path / "log", memory="500KB") as tracker:
        for ids in torch.randint(0, 100_000, (30, 3000)):
            model(ids)
    run = tracker.snapshot()
    run.save(tmp_path / "run")
    assert not run.tables()["exact"].any()
    loaded = recviz.load(tmp_path / "run")
    assert files(loaded, tmp_path / "again") == files(run, tmp_path / "run")
    assert everything(loaded) == everything(run) == everything(recviz.load(tmp_path / "log"))


def test_polars_reads_the_files_directly(tmp_path):
    run = recorded()
    run.save(tmp_path)
    rows = pl.read_parquet(tmp_path / "rows-*.parquet").filter(table="sparse.embedding_bags.item")
    assert rows.select(ROW_COLUMNS).rows() == run.rows("item").select(ROW_COLUMNS).rows()


def test_loading_and_showing_import_no_torch(tmp_path):
    recorded(log_dir=tmp_path / "log").save(tmp_path / "run")
    script = f"""
import sys, recviz
runs = [recviz.load({str(tmp_path)!r} + "/" + name) for name in ("run", "log")]
for run in runs:
    recviz.show(run), run.plot.heatmap("item"), run.prune_plan(0.5)
from IPython.core.interactiveshell import InteractiveShell
InteractiveShell.instance(ipython_dir={str(tmp_path)!r}).kernel = object()
for run in runs:
    recviz.show(run)
print("torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.count("recviz Run: 9 steps") == output.count("static picture") == 2
    assert output.endswith("False\n")


def test_saving_again_replaces_the_run_and_keeps_other_files(tmp_path):
    recorded(3).save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    recorded(5).save(tmp_path)
    assert recviz.load(tmp_path).steps == 5 and (tmp_path / "notes.txt").read_text() == "mine"
    assert len(list(tmp_path.glob("rows-*"))) == 1


@pytest.mark.parametrize("what", ["file", "folder", "foreign", "log", "part"])
def test_saving_destroys_nothing_else(what, tmp_path):
    target = tmp_path / "target"
    if what == "file":
        target.write_text("mine")
    elif what in ("log", "part"):
        recorded(2, log_dir=target)
        target = target if what == "log" else next(target.glob("*/rank-*"))
    else:
        target.mkdir()
        (target / ("run.json" if what == "foreign" else "rows.parquet")).write_text("{}")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(FileExistsError, match="Nothing was written"):
        recorded(2).save(target)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_save_that_stops_at_any_file_leaves_the_earlier_run(tmp_path, monkeypatch):
    old, new, sync = recorded(3), recorded(5), os.fsync
    old.save(tmp_path)
    names, allowed = sorted(os.listdir(tmp_path)), 0

    def failing(file):
        calls.append(file)
        if len(calls) > allowed:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(file)

    monkeypatch.setattr(os, "fsync", failing)
    while True:
        calls = []
        try:
            new.save(tmp_path)
            break
        except OSError:
            assert recviz.load(tmp_path).steps == 3 and sorted(os.listdir(tmp_path)) == names
            allowed += 1
    assert allowed > 5 and recviz.load(tmp_path).steps == 5


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda f: halve(f / "run.json"), r"run\.json is damaged \(truncated"),
        (lambda f: halve(next(f.glob("rows-*"))), r"rows-\w+\.parquet is damaged \(truncated"),
        (lambda f: next(f.glob("heat-*")).unlink(), r"heat-\w+\.parquet, which is missing"),
        (lambda f: (f / "run.json").write_text("[1]"), r"run\.json was not written by recviz"),
        (lambda f: edit(f, version=999), r"run\.json has format version 999.*Upgrade recviz"),
        (lambda f: edit(f, tables=[{}]), r"run\.json is damaged.*does not follow the format"),
        (lambda f: edit(f, files={"rows": "../elsewhere.parquet"}), r"run\.json is damaged"),
    ],
)
def test_a_bad_run_names_the_file_and_the_cause(harm, message, tmp_path):
    recorded(3).save(tmp_path)
    harm(tmp_path)
    with pytest.raises(ValueError, match=message):
        recviz.load(tmp_path)


def test_what_is_no_run(tmp_path):
    for path, message in [(tmp_path, "Has the job started"), (tmp_path / "typo", "does not exist")]:
        with pytest.raises(FileNotFoundError, match=message):
            recviz.load(path)
    with pytest.raises(ValueError, match="is a file, not a run"):
        recviz.load(__file__)


@pytest.mark.parametrize("name", [f"{kind}-v{n}" for n in range(1, 7) for kind in ("run", "log")])
@pytest.mark.parametrize("large", [False, True])
def test_the_frozen_samples_open(name, large, monkeypatch):
    """Rows 1 and 2 of a 6 × 2 table, looked up over two steps, moved by (3, 4) a lookup."""
    if large:
        switches.take_every_log_for_large(monkeypatch)
    run = recviz.load(SAMPLES / name)
    assert run.rows("item").select(*ROW_COLUMNS, "label").rows() == [
        (1, 2, 0, 0, 1, 10.0, "tea"),
        (2, 1, 0, 1, 1, 5.0, None),
    ]
    assert run.drift().select("step", "p50", "max", "exact").rows() == [
        (0, 5, 5, True),
        (1, 7.5, 10, True),
    ]
    assert run.strides().rows() == [("item", 0, 1, 1), ("item", 0, 2, 1)]
    assert run.history("item", "tea").rows() == [(1, 0, 1, 5), (1, 1, 2, 10)]
    assert run.ranks().rows() == [(0, 2, "finished", 3)]
    assert np.nansum(run.plot.heatmap("item").data[0].customdata[..., 0]) == 3
    is_new = name[-1] >= "5"
    assert run.rows("item")["norm"].to_list() == ([10, 5] if is_new else [None, None])
    assert run.timeline().select("lookups", "new_row_share").rows() == [(1, 1), (2, 0.5)] * is_new
    assert run.health().select("step", "norm_max").rows() == [(0, 5), (1, 10)] * is_new


def test_the_frozen_samples_of_sampled_runs_open():
    """Rows 0 to 2,999 once each, and from step 3 to 5, row 999,999 a hundred times a step."""
    old, new = (recviz.load(SAMPLES / f"run-v{version}-sampled") for version in (1, 2))
    columns = "lookups", "touched", "row_sample", "exact"
    assert old.tables().select(columns).row(0) == (3300, 3092, 0.25, False)
    assert new.tables().select(columns).row(0) == (3300, 3144, 0.125, False)
    assert old.rows("item").select("count", "count_from", "drift_from").unique().rows() == [
        (1, None, None)
    ]
    assert (old.rows("item").height, new.rows("item").height) == (773, 623)
    assert new.rows("item").row(-1) == (999_999, 300, 0, 3, 5, 2.0, None, 3, 4, None)
    assert [run.drift()["max"][-1] for run in (old, new)] == [1, 2]


def test_the_frozen_sample_with_fields_and_raw_ids_opens():
    """Ids 101 and 112 hash into 20 rows and train. Then 101 and 113 are evaluated, in two calls."""
    run = recviz.load(SAMPLES / "run-v3-fields")
    assert run.rows("item").select("row", "raw_id", "label").rows() == [
        (1, 101, "tea"),
        (12, 112, None),
        (13, 113, None),
    ]
    assert run.fields().select("field", "first_row", "lookups", "untrained_share").rows() == [
        ("user", 0, 2, 0),
        ("item", 10, 2, 1),
    ]
    assert run.features(by_call=True)["lookups"].to_list() == [3, 1]


def test_the_frozen_samples_of_a_profile_and_of_hashed_ids_open():
    """A line on each of three days; and the ids 1, 1 and 11 in ten rows."""
    run = recviz.load(SAMPLES / "run-v5-profile")
    assert run.rows("name").select("raw_id", "count").rows() == [("007", 2), ("7", 1)]
    assert run.rows("signed").select("raw_id", "count").rows() == [(-1, 1), (2**62, 1)]
    assert run.timeline().filter(feature="name")["time"].dt.day().to_list() == [1, 2, 3]
    hashed = recviz.load(SAMPLES / "run-v5-hashed")
    assert hashed.collisions("embedding").row(0) == pytest.approx((10, 2, 2, 1 / 3, True))


@pytest.fixture
def eager(monkeypatch):
    switches.hurry_log_writer(monkeypatch)


def test_a_log_follows_training_off_its_thread_and_does_not_grow(tmp_path, eager, monkeypatch):
    threads, sync, sizes = set(), os.fsync, []
    monkeypatch.setattr(
        os, "fsync", lambda file: (threads.add(threading.current_thread()), sync(file))
    )
    model = nn.Embedding(50, 4)
    tracker = recviz.track(model, log_dir=tmp_path, memory="200KB")
    for steps in (2000, 4000):
        for ids in torch.randint(0, 50, (2000, 8)):
            model(ids)
        wait_for(lambda steps=steps: steps_in(tmp_path) == steps)
        assert recviz.load(tmp_path).ranks()["status"].to_list() == ["running"]
        time.sleep(0.2)
        sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*.*")))
    assert threads and threading.main_thread() not in threads
    tracker.detach()
    assert recviz.load(tmp_path).ranks().rows() == [(0, 4000, "finished", 32_000)]
    assert sizes[1] < 1.2 * sizes[0]


def test_a_restart_neither_overwrites_nor_mixes(tmp_path):
    recorded(3, log_dir=tmp_path)
    recorded(5, log_dir=tmp_path)
    first, _ = sorted(tmp_path.iterdir())
    run = recviz.load(tmp_path)
    assert run.steps == 5 and "latest of 2 attempts" in run.notes[0] and first.name in run.notes[0]
    assert (recviz.load(first).steps, recviz.load(first).notes) == (3, ())


@pytest.mark.filterwarnings("always::recviz.RecvizWarning")
@pytest.mark.parametrize("trouble", ["full", "unwritable"])
def test_a_bad_disk_warns_once_and_writing_resumes(trouble, tmp_path, eager, monkeypatch, recwarn):
    def full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    model, log = nn.Embedding(9, 2), tmp_path / "blocked" / "log"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full) if trouble == "full" else log.parent.write_text("")
        tracker = recviz.track(model, log_dir=log)
        for _ in range(10):
            model(tensor([1]))
            time.sleep(0.02)
        (note,) = wait_for(lambda: tracker.snapshot().notes)
    assert f"cannot write to {log}" in note and ("No space" in note) == (trouble == "full")
    if trouble == "unwritable":
        log.parent.unlink()
    tracker.detach()
    assert [w.category for w in recwarn] == [recviz.RecvizWarning]
    assert (recviz.load(log).steps, tracker.snapshot().notes) == (10, ())


JOB = """
import os, sys, pytest, torch, recviz, switches
switches.write_log_nonstop(pytest.MonkeyPatch())
model = torch.nn.Embedding(10, 2)
for directory in sys.argv[1:-1]:
    if os.fork() == 0:
        recviz.track(model, log_dir=directory)
        while True:
            model(torch.tensor([1, 2, 2]))
recviz.track(model, log_dir=sys.argv[-1])
for _ in range(7):
    model(torch.tensor([1, 2, 2]))
"""


def test_exiting_completes_the_log_and_a_kill_leaves_what_was_flushed(tmp_path):
    *killed, exited = (tmp_path / str(index) for index in range(4))
    job = subprocess.Popen(
        [sys.executable, "-c", JOB, *killed, exited],
        cwd=Path(__file__).parent,
        start_new_session=True,
    )
    try:
        for turn, directory in enumerate(killed):
            seen = wait_for(lambda directory=directory: steps_in(directory))
            pid = json.loads(next(directory.rglob("run.json")).read_text())["part"]["pid"]
            time.sleep(0.013 * turn)
            os.kill(pid, signal.SIGKILL)
            wait_for(
                lambda directory=directory: recviz.load(directory).ranks()["status"][0] == "stale"
            )
            run = recviz.load(directory)
            assert run.steps >= seen and "Rank 0: stale" in run.notes[0]
            assert zoo.counts_of(run, "embedding") == {1: run.steps, 2: 2 * run.steps}
        assert job.wait(120) == 0
    finally:
        subprocess.run(["kill", "-9", "--", f"-{job.pid}"], capture_output=True, check=False)
    assert recviz.load(exited).ranks().rows() == [(0, 7, "finished", 21)]


def test_a_log_can_be_moved(tmp_path):
    run = recorded(log_dir=tmp_path / "here")
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert everything(recviz.load(tmp_path / "there")) == everything(run)


def fail_writes(patch):
    def full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(os, "fsync", full)


def test_a_failed_first_write_makes_no_second_attempt_and_a_failed_last_one_warns(
    tmp_path, eager, monkeypatch
):
    model = nn.Embedding(9, 2)
    with monkeypatch.context() as patch, pytest.warns(recviz.RecvizWarning) as caught:
        fail_writes(patch)
        tracker = recviz.track(model, log_dir=tmp_path)
        model(tensor([1]))
        wait_for(lambda: len(caught))
    wait_for(lambda: steps_in(tmp_path) == 1)
    assert len(list(tmp_path.iterdir())) == 1 and recviz.load(tmp_path).notes == ()
    fail_writes(monkeypatch)
    model(tensor([1]))
    with pytest.warns(recviz.RecvizWarning, match="lacks the end of the run"):
        tracker.detach()
    assert (steps_in(tmp_path), tracker.snapshot().steps) == (1, 2)


def test_a_log_whose_folder_is_deleted_comes_back_while_the_job_runs(tmp_path, monkeypatch):
    switches.write_summaries_often(monkeypatch)
    model, log = nn.Embedding(9, 2), tmp_path / "log"
    with recviz.track(model, log_dir=log):
        model(tensor([1]))
        wait_for(lambda: steps_in(log) == 1)
        log.rename(tmp_path / "deleted")
        model(tensor([2]))
        wait_for(lambda: steps_in(log) == 2)
        assert recviz.load(log).rows("embedding")["row"].to_list() == [1, 2]


def test_a_store_that_does_not_answer_holds_up_neither_track_nor_detach(tmp_path, monkeypatch):
    answers, listing = threading.Event(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda *path: answers.wait(60) and listing(*path))
    switches.lose_patience(monkeypatch)
    model = nn.Embedding(9, 2)
    tracker = recviz.track(model, log_dir=tmp_path)
    model(tensor([1]))
    with pytest.warns(recviz.RecvizWarning, match="does not answer"):
        tracker.detach()
    assert tracker.snapshot().steps == 1 and not os.listdir(tmp_path)
    answers.set()
    wait_for(lambda: steps_in(tmp_path) == 1)


def test_in_a_running_log_of_a_sampled_table_each_drift_is_its_own_rows(tmp_path, eager):
    model = nn.Embedding.from_pretrained(torch.zeros(200_000, 2))
    random = torch.Generator().manual_seed(0)
    with recviz.track(model, log_dir=tmp_path, memory="2MB"):
        for ids in (torch.rand(40, 5000, generator=random) ** 4 * 200_000).long():
            model(ids)
            model.weight.data[ids, 0] = ids.float()
        wait_for(lambda: steps_in(tmp_path) == 40)
        wait_for(lambda: recviz.load(tmp_path).rows("embedding")["last_step"].max() == 39)
        run = recviz.load(tmp_path)
    rows = run.rows("embedding").filter(pl.col("drift_from").is_null()).drop_nulls("drift")
    assert not run.tables()["exact"][0] and len(rows) > 200
    np.testing.assert_allclose(rows["drift"], rows["row"], rtol=1e-4)
