"""Forked processes, DataLoader workers above all, never hang, and what they look up is not hidden.

Each script has a process of its own, in which polars has not run unless the script runs it.
"""

import re
import subprocess
import sys

import polars as pl
import pytest

import recviz

START = """
import os, threading, time, warnings, polars as pl, torch, recviz
from torch.utils.data import DataLoader
torch.set_num_threads(1)
def in_worker(work):
    (result,) = DataLoader(range(1), num_workers=1, collate_fn=lambda _: work(), timeout=60)
    return result
"""


def python(script, folder):
    command = [sys.executable, "-c", START + script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_child_forked_while_other_threads_are_busy_can_use_the_model(tmp_path):
    script = """
model, ids = torch.nn.Embedding(200_000, 8), torch.arange(200_000)
tracker, done = recviz.track(model, log_dir="log"), threading.Event()
def look():
    while not done.wait(0.001):
        tracker.snapshot()
looker = threading.Thread(target=look)
looker.start()
def work():
    lengths = [len(model(ids)) for _ in range(30)]
    tracker.detach()
    return lengths[-1]
for epoch in range(3):
    model(ids)
    print(in_worker(work))
done.set()
looker.join()
print(recviz.load("log").ranks()["status"][0])
"""
    assert python(script, tmp_path) == ["200000"] * 3 + ["running"]
    run = recviz.load(tmp_path / "log")
    assert run.tables().select("lookups", "exact").row(0) == (600_000, False)
    assert "forked process" in run.notes[0]


def test_workers_can_use_polars_though_the_trainer_logs_and_shows(tmp_path):
    pl.DataFrame({"item": range(1000)}).write_parquet(tmp_path / "data.parquet")
    script = """
from IPython.core.interactiveshell import InteractiveShell
InteractiveShell.instance(ipython_dir=".").kernel = object()
model = torch.nn.Embedding(1000, 4)
tracker = recviz.track(model, labels={"embedding": ["first"]}, log_dir="log")
for epoch in range(2):
    ids = in_worker(lambda: pl.read_parquet("data.parquet").sort("item")["item"].to_list())
    for _ in range(30):
        model(torch.tensor(ids))
    widget, _, _ = tracker.show().widget, repr(tracker), tracker.snapshot().save("saved")
    for question in ({"row": 0}, {"choice": {"table": 0, "text": "First"}}):
        *_, last = widget.selection.answers({"table": 0, **question})
        assert last.keys() & {"neighbours", "rows"}
    while not [name for _, _, names in os.walk("log") for name in names if name == "run.json"]:
        time.sleep(0.05)
print([open(f"/proc/self/task/{n}/comm").read() for n in os.listdir("/proc/self/task")])
"""
    assert not re.search(r"polars-\d", python(script, tmp_path)[-1])
    assert recviz.load(tmp_path / "log").tables().select("lookups", "exact").row(0) == (
        60_000,
        True,
    )


def test_to_kjt_works_in_a_worker_on_a_frame_that_the_trainer_read(tmp_path):
    cells = {"id": [3, None], "list": [[1, None, 2], None], "array": [[4, 5], [6, 7]]}
    frame = pl.DataFrame(cells, schema_overrides={"array": pl.Array(pl.UInt8, 2)})
    pl.concat([frame] * 2000).write_parquet(tmp_path / "data.parquet")
    script = """
from recviz.sparse import to_kjt
frame = pl.read_parquet("data.parquet").sort("id", maintain_order=True)
frame = pl.concat([frame, frame], rechunk=False)
batch = in_worker(lambda: to_kjt(frame.slice(3999, 2), frame.columns))
print(batch.values().tolist(), batch.lengths().tolist())
"""
    assert python(script, tmp_path)[-1] == "[3, 1, 2, 4, 5, 6, 7] [1, 0, 2, 0, 2, 2]"


@pytest.mark.parametrize("shared", [False, True])
def test_the_delta_tracker_refuses_if_a_child_trained_the_shared_table(shared, tmp_path):
    script = f"""
model = torch.nn.Embedding(10, 2)
deltas = recviz.ModelDeltaTracker(model.share_memory() if {shared} else model)
def train():
    model(torch.arange(5)).sum().backward()
    model.weight.data -= model.weight.grad
    return 0
in_worker(train)
try:
    print(deltas.get_delta())
except RuntimeError as error:
    print(error)
"""
    (said,) = python(script, tmp_path)
    assert "forked process" in said if shared else said == "{}"


def test_a_child_forked_during_another_threads_first_snapshot_can_take_one(tmp_path):
    script = """
model = torch.nn.Embedding(9, 2)
tracker = recviz.track(model)
model(torch.tensor([1]))
looker = threading.Thread(target=tracker.snapshot)
looker.start()
for _ in range(5):
    time.sleep(0.005)
    print(in_worker(lambda: "forked from" in tracker.snapshot().notes[0]))
looker.join()
"""
    assert python(script, tmp_path) == ["True"] * 5
