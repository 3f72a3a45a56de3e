"""What a log says of a job that raises, is killed or hangs. The jobs are real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import simulated
import switches
import torch
from shell import eventually, notebook  # noqa: F401 (a fixture)
from torch import nn

import recviz

# Each ending is a forked child of one interpreter, which runs on to Python's own exit.
ENDINGS = """
import ctypes, multiprocessing, os, signal, sys, time, torch, recviz, recviz.tracker._log
def train():
    model = torch.nn.Embedding(10, 2)
    tracker = recviz.track(model, log_dir=name)
    for _ in range(3):
        model(torch.tensor([1]))
    while not any(file.startswith("summary") for _, _, files in os.walk(name) for file in files):
        time.sleep(0.01)
    return tracker
def error():
    train()
    raise ValueError("bad\\n<b>batch")
def interrupt():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    train()
    signal.raise_signal(signal.SIGINT)
def exit_code():
    with train():
        sys.exit(3)
def clean_exit():
    with train():
        sys.exit(0)
def bare_exit():
    train()
    sys.exit("no data")
def bare_clean_exit():
    train()
    try:
        sys.exit(1)
    except SystemExit:
        pass
    sys.exit(0)
def raised_exit():
    train()
    raise SystemExit(4)
def later_error():
    train().detach()
    raise ValueError
def retry():
    model = torch.nn.Embedding(10, 2)
    tracker = recviz.track(model, log_dir=name)
    try:
        raise MemoryError
    except MemoryError:
        model(torch.tensor([1])).sum().backward()
        tracker.detach()
def retry_anew():
    try:
        raise MemoryError
    except MemoryError:
        with train():
            pass
def last_look():
    model = torch.nn.Embedding(10, 2)
    tracker = recviz.track(model, log_dir=name)
    try:
        raise MemoryError
    finally:
        model.eval()(torch.tensor([1]))
        tracker.detach()
def killed_in_c():
    train()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    ctypes.PyDLL(None).system(f"kill {os.getpid()}; sleep 1".encode())
def handled():
    signal.signal(signal.SIGTERM, lambda *_: None)
    train()
    signal.raise_signal(signal.SIGTERM)
def pool():
    train()
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    worker.start(), time.sleep(0.2), worker.terminate(), worker.join()
    os.kill(os.getpid(), signal.SIGKILL)
for name in sys.argv[1:]:
    if not (child := os.fork()):
        globals()[name]()
        break
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
EXPECTED = {
    "error": (1, "failed", "Rank 0: failed after 3 steps, with ValueError: bad <b>batch"),
    "interrupt": (-2, "failed", "Rank 0: failed after 3 steps, with KeyboardInterrupt"),
    "exit_code": (3, "failed", "Rank 0: failed after 3 steps, with SystemExit: 3"),
    "clean_exit": (0, "finished", ""),
    "bare_exit": (1, "failed", "Rank 0: failed after 3 steps, with SystemExit: no data"),
    "bare_clean_exit": (0, "finished", ""),
    "raised_exit": (4, "failed", "Rank 0: failed after 3 steps, with exit status 4"),
    "later_error": (1, "failed", "Rank 0: failed after 3 steps, with exit status 1"),
    "retry": (0, "finished", ""),
    "retry_anew": (0, "finished", ""),
    "last_look": (1, "failed", "Rank 0: failed after 1 steps, with MemoryError"),
    "killed_in_c": (-15, "failed", "Rank 0: failed, killed by SIGTERM."),
    "handled": (0, "finished", ""),
    "pool": (-9, "stale", "Rank 0: stale."),
}
JOB = """
import os, time, pytest, switches, torch, recviz, torch.distributed as dist
switches.write_summaries_often(pytest.MonkeyPatch())
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(1000, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
recviz.track(model, log_dir="log")
for step in range(10**9):
    while rank == 2 and os.path.exists("hang"):
        assert not os.path.exists("raise"), "no data"
        time.sleep(0.02)
    optimizer.zero_grad()
    model(torch.cat([torch.arange(600), torch.full((900,), 7)])).sum().backward()
    optimizer.step()
    time.sleep(0.02)
"""


def test_each_way_of_ending_is_named_and_ends_as_it_would_have(tmp_path, compiled):
    done = subprocess.run(
        [sys.executable, "-c", ENDINGS, *EXPECTED], cwd=tmp_path, capture_output=True, text=True
    )
    for (name, (code, status, note)), ended in zip(
        EXPECTED.items(), done.stdout.split(), strict=True
    ):
        run = recviz.load(tmp_path / name)
        assert (int(ended), run.ranks()["status"][0]) == (code, status), name + done.stderr
        assert run.notes[0].startswith(note) if note else run.notes == ()
    assert not list((tmp_path / "clean_exit").rglob("*.txt"))


def test_four_ranks_agree_on_steps_and_then_one_hangs_and_fails(notebook, tmp_path, monkeypatch):  # noqa: F811
    switches.notice_standstills_soon(monkeypatch), switches.hurry_followers(monkeypatch)
    (tmp_path / "job.py").write_text(JOB)
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=4"
    here = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parent)}
    with (tmp_path / "output").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *launch.split(), "job.py"],
            **dict(cwd=tmp_path, env=os.environ | here, stdout=output, stderr=output),
        )
    job, seen = recviz.show(tmp_path / "log"), set()

    def is_level():
        frame = notebook.frames[-1] if notebook.frames else {"steps": 0}
        if frame["steps"] and frame["ranks"]["steps"] == [frame["steps"]] * 4:
            (table,) = frame["tables"]
            assert (table["lookups"], table["complete"]) == (4 * 1500 * frame["steps"], True)
            assert [line["kind"] for line in frame["findings"]["lines"]].count("hot_row") == 1
            assert "imbalance" not in [line["kind"] for line in frame["findings"]["lines"]]
            seen.add(frame["steps"])
        return len(seen) > 3

    try:
        eventually(is_level, 180)
        manifest = next(tmp_path.glob("log/*/rank-00001/run.json"))
        os.kill(stopped := json.loads(manifest.read_text())["part"]["pid"], signal.SIGSTOP)
        try:
            eventually(lambda: notebook.state["status"] == "stalled")
            first, *others = job.snapshot().notes
        finally:
            os.kill(stopped, signal.SIGCONT)
        assert first.startswith("Rank 1: stale") and not any("Rank" in note for note in others)
        eventually(lambda: notebook.state["status"] == "live")
        (tmp_path / "hang").touch()
        eventually(lambda: notebook.state["status"] == "stalled")
        eventually(lambda: "Rank 2: behind" in job.snapshot().notes[0])
        assert job.snapshot().notes[0].startswith("No step has run since")
        (tmp_path / "raise").touch()
        assert process.wait(120) == 1
        eventually(lambda: notebook.state["status"] == "failed")
    finally:
        process.send_signal(signal.SIGTERM), process.wait(60), job.detach()
    run = recviz.load(tmp_path / "log")
    assert run.ranks()["status"].to_list() == ["failed"] * 4
    assert run.notes[0].startswith("Rank 2: failed") and "AssertionError: no data" in run.notes[0]
    assert notebook.frames[-1]["troubled"]


KILLED = """
import glob, os, signal, time, torch, recviz
torch.distributed.init_process_group("gloo")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(10, 2))
with recviz.track(model, log_dir="log"):
    while True:
        model(torch.tensor([1])).sum().backward()
        if torch.distributed.get_rank() == 1 and glob.glob("log/*/rank-00001/summary*"):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01)
"""


def test_a_killed_rank_is_named_and_not_its_survivor_and_a_restart_still_says_so(tmp_path):
    (tmp_path / "job.py").write_text(KILLED)
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    options = dict(cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=200)
    subprocess.run([sys.executable, *launch.split(), "job.py"], capture_output=True, **options)
    first, second, *_ = recviz.load(log := tmp_path / "log").notes
    assert first.startswith("Rank 1: stale") and second.startswith("Rank 0: failed in a collective")
    with recviz.track(model := nn.Embedding(4, 2), log_dir=log):
        model(torch.tensor([1]))
    assert recviz.load(log).notes[1].startswith("The attempt before this one broke off. Rank 1: ")


def test_ranks_on_other_machines_are_blamed_only_on_evidence(tmp_path):
    def notes(*parts):
        for rank, (status, part) in enumerate(parts):
            folder = simulated.write(tmp_path, log, rank, len(parts), status)
            manifest = simulated.read(folder).manifest
            usual = {"machine": "elsewhere", "interval": 30, "pace": 1, "reached": 3}
            simulated.edit(folder, part=manifest["part"] | usual | part)
        return recviz.load(tmp_path).notes

    log, now = simulated.record(3), time.time()
    waiting = "running", {"stepped": now - 70, "written": now}
    assert "which rank" in notes(("failed", {"in_collective": True}), ("running", {}))[0]
    (note,) = notes(waiting, ("running", {"stepped": now - 69, "written": now - 69}))
    assert "Rank 1: silent" in note and "Rank 0" not in note
    waiting = "running", {"stepped": now - 31, "written": now}
    assert "Rank" not in notes(waiting, ("running", {"stepped": now - 30, "written": now - 29}))[0]
    assert notes(waiting, ("running", {}))[0].startswith("Rank 0: no step since")


@pytest.mark.parametrize("rows", [500, 100_000])
def test_a_copy_of_a_running_jobs_log_has_its_steps_and_is_not_running(rows, tmp_path, monkeypatch):
    switches.write_summaries_often(monkeypatch)
    model, log = nn.Embedding(rows, 2), tmp_path / "log"
    fed = (torch.rand(20, 5000) ** 4 * rows).long()
    recviz.track(model, log_dir=log).detach()
    with recviz.track(model, log_dir=log):
        for step, ids in enumerate(fed):
            model(ids)
            step % 19 or eventually(lambda step=step: recviz.load(log).steps == step + 1)
        (live := recviz.load(log)).save(tmp_path / "copy")
    copy = recviz.load(tmp_path / "copy")
    assert copy.ranks().rows() == [(0, 20, "saved", 100_000)] and copy.steps == live.steps == 20
    assert copy.tables()["exact"][0] == (rows == 500) == (not copy.notes)
    assert copy.tables()["touched"][0] == pytest.approx(len(fed.unique()), rel=0.1)
    found = copy.rows("embedding")
    assert found["count"].to_list() == fed.flatten().bincount()[found["row"].to_list()].tolist()
    assert "running" not in (tmp_path / "copy/run.json").read_text()


def test_a_cell_that_raises_fails_its_log_and_an_earlier_error_does_not(notebook, tmp_path):  # noqa: F811
    notebook.run("%load_ext recviz\nimport torch\nmodel = torch.nn.Embedding(4, 2)")
    for name, ending, status in (("a", "1 / 0", "failed"), ("b", "1", "finished")):
        notebook.run(
            f"%%recviz model --log-dir {tmp_path / name}\nmodel(torch.tensor([1]))\n{ending}"
        )
        assert recviz.load(tmp_path / name).ranks()["status"].to_list() == [status]
    notebook.run("%unload_ext recviz")


def test_tables_are_not_exact_if_ranks_failed_at_different_steps(tmp_path):
    simulated.write(tmp_path, simulated.record(3), 0, 2, "failed")
    simulated.write(tmp_path, simulated.record(5), 1, 2, "failed")
    run = recviz.load(tmp_path)
    assert not run.tables()["exact"].any() and "different steps" in run.notes[-1]


def test_a_saved_run_is_not_running(tmp_path):
    with recviz.track(model := nn.Embedding(4, 2)) as tracker:
        model(torch.tensor([1]))
        tracker.snapshot().save(tmp_path)
    assert recviz.load(tmp_path).ranks().rows() == [(0, 1, "saved", 1)]


def test_a_parent_of_several_runs_lists_them(notebook, tmp_path):  # noqa: F811
    simulated.write(tmp_path / "runs" / "monday", simulated.record(1))
    simulated.run(1).save(tmp_path / "runs" / "tuesday")
    with pytest.raises(FileNotFoundError, match="holds the runs 'monday', 'tuesday'"):
        recviz.load(tmp_path / "runs")
    job = recviz.show(tmp_path / "runs")
    assert "'monday', 'tuesday'" in notebook.state["message"]
    job.detach()
