"""Following a path: what the dashboard is sent as a log directory changes."""

import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import simulated
import switches
from shell import eventually, notebook, views  # noqa: F401 (a fixture)
from simulated import record, write

import recviz


@pytest.fixture
def lab(notebook, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    switches.hurry_followers(monkeypatch)
    notebook.run("%load_ext recviz").raise_error()
    notebook.threads = set(threading.enumerate())
    notebook.log = tmp_path / "runs" / "today"
    yield notebook
    notebook.run("%unload_ext recviz")


def start(lab):
    """The widget's traits, as they change."""
    lab.run("%recviz runs/today -o job").raise_error()
    return lab.state


def shows(lab, steps, status):
    def shown():
        return lab.frames and lab.frames[-1]["steps"], lab.state["status"]

    eventually(lambda: shown() == (steps, status))
    return lab.frames[-1]


def followers(lab):
    return sum(each.name == "recviz dashboard" for each in {*threading.enumerate()} - lab.threads)


def test_from_before_the_directory_exists_to_a_restart(lab):
    widget = start(lab)
    assert widget["status"] == "waiting" and str(lab.log) in widget["message"]
    assert views(lab) == 1 and not lab.log.exists()

    write(lab.log, record(3), rank=0, ranks=2)
    frame = shows(lab, 3, "live")
    assert frame["ranks"]["status"] == ["running", "missing"] and "Rank 1" in frame["notes"][0]
    eventually(lambda: widget["message"] == "")

    for rank in range(2):
        write(lab.log, record(5, stride=2 + rank), rank, 2, "finished")
    frame = shows(lab, 5, "finished")
    assert frame["ranks"]["lookups"] == frame["tables"][0]["detail"]["load"]["lookups"] == [10, 15]
    assert frame["tables"][0]["detail"]["features"][0]["ranks"]["mean"] == [2, 3]
    eventually(lambda: lab.outputs[-1].get("update"))
    assert lab.shell.user_ns["job"].snapshot().steps == 5

    write(lab.log, record(1), attempt=2)
    frame = shows(lab, 1, "live")
    assert frame["ranks"] is None and "attempts" in frame["notes"][0]


def test_a_rank_turns_stale_with_no_file_changing(lab, monkeypatch):
    write(lab.log, record(3), 0, 2, "finished")
    write(lab.log, record(3), 1, 2)
    widget = start(lab)
    assert widget["status"] == "live"
    switches.lose_patience_with_ranks(monkeypatch)
    assert shows(lab, 3, "stalled")["notes"][0].startswith("Rank 1: stale")


def test_it_reloads_only_when_something_changed(lab, monkeypatch):
    write(lab.log, record(3))
    start(lab)
    looks, loads = (switches.note_calls(monkeypatch, name) for name in ("look", "load"))
    eventually(lambda: len(looks) > 5)
    assert not loads
    write(lab.log, record(4))
    shows(lab, 4, "live")


def test_damage_is_reported_and_outlived(lab):
    folder = write(lab.log, record(3))
    (rows,) = folder.glob("rows-*")
    whole = rows.read_bytes()
    rows.write_bytes(whole[:20])
    widget = start(lab)
    assert rows.name in widget["message"] and "tried again" in widget["message"]
    rows.write_bytes(whole)
    shows(lab, 3, "live")
    (folder / "run.json").write_text("{")
    eventually(lambda: "run.json" in widget["message"])
    assert lab.frames[-1]["steps"] == 3


def test_off_and_detach_stop_it(lab):
    widget = start(lab)
    lab.run("%recviz off")
    assert widget["status"] == "stopped"
    widget = start(lab)
    write(lab.log, record(3))
    lab.run("job.detach()")
    assert (lab.frames[-1]["steps"], widget["status"]) == (3, "stopped")
    eventually(lambda: not followers(lab))


def test_running_its_cell_again_replaces_it(lab):
    def run(cell, cell_id):
        lab.shell.parent_header = {"metadata": {"cellId": cell_id}}
        lab.shell.run_cell(cell, cell_id=cell_id).raise_error()
        return switches.followed_folders()

    assert run("%recviz ./a", "one") == run("%recviz ./a", "one") == ["a"]
    assert run("%recviz ./b", "one") == run("recviz.show('b')", "two") == ["b"]
    assert run("1", "one") == ["b"]
    eventually(lambda: followers(lab) == 1)
    assert run("1", "two") == []


def test_a_saved_run_is_a_snapshot_and_a_file_is_refused(lab):
    lab.run("train(2)\ntracker.snapshot().save('runs/today')").raise_error()
    assert start(lab)["status"] == "snapshot"
    Path("notes.txt").touch()
    with pytest.raises(ValueError, match="is a file"):
        recviz.show("notes.txt")


def test_outside_jupyter_a_path_prints_its_summary(tmp_path, capsys):
    job = recviz.show(tmp_path)
    assert "nothing has been written" in capsys.readouterr().out
    write(tmp_path, record(3))
    recviz.show(str(tmp_path))
    assert capsys.readouterr().out == f"{job.snapshot()!r}\n"


def test_the_magic_follows_without_torch(tmp_path):
    write(tmp_path / "a", record(3))
    script = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(ipython_dir=".")
shell.kernel = object()
cell = "%load_ext recviz\\n%recviz a -o job\\njob.snapshot().to_html('a.html')\\n%recviz off"
shell.run_cell(cell).raise_error()
print("torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "<recviz dashboard>" in output and output.endswith("False\n")


def test_256_ranks_fit_one_frame(notebook):  # noqa: F811
    manifest, frames = simulated.saved(simulated.run(2))
    (table,), (feature,) = manifest["tables"], manifest["features"]
    counts = np.random.default_rng(0).integers(1, 10**9, (60, 256, 3)).tolist()
    manifest["ranks"] = [{"rank": r, "steps": 2, "status": "finished"} for r in range(256)]
    manifest["tables"], manifest["features"], loads = [], [], Counter()
    for t, own in enumerate(counts):
        shards = [
            table["shards"][0] | {"rank": rank, "lookups": lookups, "touched": touched}
            for rank, (lookups, touched, _) in enumerate(own)
        ]
        manifest["tables"].append(table | {"name": f"t{t}", "shards": shards})
        manifest["features"] += [
            feature | {"name": f"f{t}", "tables": [f"t{t}"], "rank": r, "strides": [[0, n], [1, 3]]}
            for r, (*_, n) in enumerate(own)
        ]
        loads.update({rank: line[0] for rank, line in enumerate(own)})
    names = pl.DataFrame({"table": [f"t{t}" for t in range(60)]})
    frames = {
        group: names.join(frame.drop("table"), how="cross", maintain_order="left_right")
        for group, frame in frames.items()
    }
    recviz.show(simulated.loaded(manifest, frames))
    frame = notebook.frames[-1]
    assert frame["bytes"] < 300_000 and len(frame["tables"]) == len(frame["features"]) == 60
    assert frame["ranks"]["lookups"] == list(loads.values())
    detail = frame["tables"][2]["detail"]
    assert detail["load"]["touched"] == [line[1] for line in counts[2]]
    spread = detail["features"][0]["ranks"]
    assert spread["most"] == [line[2] for line in counts[2]] and set(spread["least"]) == {0}
    assert spread["mean"] == pytest.approx([line[2] * 0.75 for line in counts[2]], abs=0.1)
