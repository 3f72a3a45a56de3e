"""Following a path: what the dashboard is sent as a log directory changes."""

import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import simulated
from simulated import record, write
from test_dashboard import decode, eventually, notebook, views  # noqa: F401 (a fixture)

import recviz
from recviz.run._record import RankRecord, Shard
from recviz.run._store import _logs
from recviz.widgets import _follow, _frame


@pytest.fixture
def lab(notebook, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_follow, "_SOON", 0.02)
    monkeypatch.setattr(_follow, "_LATER", 0.02)
    notebook.run("%load_ext recviz").raise_error()
    notebook.log = tmp_path / "runs" / "today"
    yield notebook
    notebook.run("%unload_ext recviz")


def start(lab):
    lab.run("%recviz runs/today -o job").raise_error()
    return lab.shell.user_ns["job"]._outputs.widget


def shows(widget, steps, status):
    eventually(
        lambda: (widget.frame and decode(widget.frame)["steps"], widget.status) == (steps, status)
    )
    return decode(widget.frame)


def followers():
    return sum(thread.name == "recviz follower" for thread in threading.enumerate())


def test_from_before_the_directory_exists_to_a_restart(lab):
    widget = start(lab)
    assert widget.status == "waiting" and str(lab.log) in widget.message
    assert views(lab) == 1 and not lab.log.exists()

    write(lab.log, record(3), rank=0, ranks=2)
    frame = shows(widget, 3, "live")
    assert frame["ranks"]["status"] == ["running", "missing"] and "Rank 1" in frame["notes"][0]
    eventually(lambda: widget.message == "")

    for rank in range(2):
        write(lab.log, record(5, stride=2 + rank), rank, 2, "finished")
    frame = shows(widget, 5, "finished")
    assert frame["ranks"]["lookups"] == frame["tables"][0]["detail"]["load"]["lookups"] == [10, 15]
    assert frame["features"][0]["detail"]["ranks"]["mean"] == [2, 3]
    eventually(lambda: lab.outputs[-1].get("update"))
    assert lab.shell.user_ns["job"].snapshot().steps == 5

    write(lab.log, record(1), attempt=2)
    frame = shows(widget, 1, "live")
    assert frame["ranks"] is None and "attempts" in frame["notes"][0]


def test_a_rank_turns_stale_with_no_file_changing(lab, monkeypatch):
    write(lab.log, record(3), 0, 2, "finished")
    write(lab.log, record(3), 1, 2)
    widget = start(lab)
    assert widget.status == "live"
    monkeypatch.setattr(_logs, "_STALE_SECONDS", -1e6)
    assert shows(widget, 3, "stalled")["notes"][0].startswith("Rank 1: stale")


def test_it_reloads_only_when_something_changed(tmp_path):
    reader = _follow.Reader(tmp_path)
    write(tmp_path, record(3))
    first, _ = reader.read()
    assert reader.read()[0] is reader.read()[0] is first
    write(tmp_path, record(4))
    assert reader.read()[0].steps == 4


def test_a_slow_look_earns_a_long_rest(lab, monkeypatch):
    start(lab)
    follower, pauses = _follow._followers[lab.log], []
    follower.stop()
    eventually(lambda: not followers())
    monkeypatch.setattr(_follow, "monotonic", iter([0, 2]).__next__)
    follower._stopped = SimpleNamespace(
        wait=lambda pause: pauses.append(pause) or len(pauses) == 2, is_set=lambda: True
    )
    follower._watch()
    assert pauses[1] == 18


def test_damage_is_reported_and_outlived(lab):
    folder = write(lab.log, record(3))
    (rows,) = folder.glob("rows-*")
    whole = rows.read_bytes()
    rows.write_bytes(whole[:20])
    widget = start(lab)
    assert rows.name in widget.message and "tried again" in widget.message
    rows.write_bytes(whole)
    shows(widget, 3, "live")
    (folder / "run.json").write_text("{")
    eventually(lambda: "run.json" in widget.message)
    assert decode(widget.frame)["steps"] == 3


def test_off_and_detach_stop_it(lab):
    widget = start(lab)
    lab.run("%recviz off")
    assert widget.status == "stopped"
    widget = start(lab)
    write(lab.log, record(3))
    lab.run("job.detach()")
    assert (decode(widget.frame)["steps"], widget.status) == (3, "stopped")
    eventually(lambda: not followers())


def test_running_its_cell_again_replaces_it(lab):
    def run(cell, cell_id):
        lab.shell.parent_header = {"metadata": {"cellId": cell_id}}
        lab.shell.run_cell(cell, cell_id=cell_id).raise_error()
        return sorted(path.name for path in _follow._followers)

    assert run("%recviz ./a", "one") == run("%recviz ./a", "one") == ["a"]
    assert run("%recviz ./b", "one") == run("recviz.show('b')", "two") == ["b"]
    assert run("1", "one") == ["b"]
    eventually(lambda: followers() == 1)
    assert run("1", "two") == []


def test_a_saved_run_is_a_snapshot_and_a_file_is_refused(lab):
    lab.run("train(2)\ntracker.snapshot().save('runs/today')").raise_error()
    assert start(lab).status == "snapshot"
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


@pytest.mark.parametrize("tables", [3, 60])
def test_256_ranks_fit_one_frame(tables):
    random, one = np.random.default_rng(0), simulated.run(2)._record
    counts = random.integers(1, 10**9, (tables, 256, 3)).tolist()
    merged = replace(
        one,
        ranks=tuple(RankRecord(rank, 2, "running") for rank in range(256)),
        tables=tuple(
            replace(
                one.tables[0],
                name=f"t{t}",
                shards=tuple(Shard(r, r, 1, 0, 2, *own[r][:2]) for r in range(256)),
            )
            for t, own in enumerate(counts)
        ),
        features=tuple(
            replace(one.features[0], name=f"f{t}", tables=(f"t{t}",), rank=r, strides={n: 3, 0: 1})
            for t, own in enumerate(counts)
            for r, (*_, n) in enumerate(own)
        ),
    )
    data, _ = _frame.encode(recviz.Run(merged), focus=2)
    frame, loads = decode(data), Counter()
    for own in counts:
        loads.update({rank: line[0] for rank, line in enumerate(own)})
    assert len(data) < 300_000 and len(frame["tables"]) == len(frame["features"]) == tables
    assert frame["ranks"]["lookups"] == list(loads.values())
    assert frame["tables"][2]["detail"]["load"]["touched"] == [line[1] for line in counts[2]]
    spread = frame["features"][2]["detail"]["ranks"]
    assert spread["most"] == [line[2] for line in counts[2]] and set(spread["least"]) == {0}
    assert spread["mean"] == pytest.approx([line[2] * 0.75 for line in counts[2]], abs=0.1)
