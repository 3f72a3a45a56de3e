"""What a log says of a job that raises, is killed or hangs. The jobs are real processes."""

import os
import signal
import subprocess
import sys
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


def test_each_way_of_ending_is_named_and_ends_as_it_would_have(tmp_path):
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
        (tmp_path / "hang").touch()
        eventually(lambda: notebook.state["status"] == "stalled")
        note = job.snapshot().notes[0]
        assert note.startswith("No step has run since") and "Rank 2: behind" in note
        (tmp_path / "raise").touch()
        assert process.wait(120) == 1
        eventually(lambda: notebook.state["status"] == "failed")
    finally:
        process.send_signal(signal.SIGTERM), process.wait(60), job.detach()
    run = recviz.load(tmp_path / "log")
    assert run.ranks()["status"].to_list() == ["failed"] * 4
    assert run.notes[0].startswith("Rank 2: failed") and "AssertionError: no data" in run.notes[0]
    assert notebook.frames[-1]["troubled"]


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
