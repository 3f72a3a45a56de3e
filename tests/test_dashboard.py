"""What the dashboard sends, and when, from a real IPython shell whose messages are recorded."""

import gc
import json
import sys
import threading
import time
import weakref
import zlib
from types import SimpleNamespace

import comm
import numpy as np
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from traitlets.config import Config

import recviz
from recviz import _pace
from recviz.widgets import _feed, _frame

SETUP = """
import recviz, torch
model = torch.nn.Embedding(10, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.tensor([3])).sum().backward()
        optimizer.step()

tracker = recviz.track(model)
"""


def decode(data):
    raw = zlib.decompress(data)
    end = 4 + int.from_bytes(raw[:4], "little")

    def counts(value):
        if "$counts" not in value:
            return value
        offset, length, depth = value["$counts"]
        planes = raw[end + offset : end + offset + length * depth]
        return [int.from_bytes(planes[i::length], "little") for i in range(length)]

    return json.loads(raw[4:end], object_hook=counts, parse_constant=pytest.fail)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """`frames` and `outputs` are what a browser would have received."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"hist_file": ":memory:"}}))
    shell.kernel = object()
    shell.display_formatter.active_types = shell.display_formatter.format_types
    shell.display_formatter.ipython_display_formatter.enabled = True
    seen = SimpleNamespace(shell=shell, frames=[], times=[], outputs=[], status=None)

    class Recorder(comm.DummyComm):
        def publish_msg(self, msg_type, data=None, metadata=None, buffers=None, **keys):
            seen.status = data.get("state", {}).get("status", seen.status)
            if msg_type == "comm_msg" and data.get("buffer_paths") == [["frame"]]:
                seen.times.append(time.monotonic())
                seen.frames.append(decode(buffers[0]))

    monkeypatch.setattr(comm, "create_comm", Recorder)
    monkeypatch.setattr(shell.display_pub, "publish", lambda **output: seen.outputs.append(output))
    seen.run = lambda cell: shell.run_cell(cell, store_history=True)
    seen.run(SETUP).raise_error()
    yield seen
    seen.run("tracker.detach()")
    InteractiveShell.clear_instance()


def views(notebook):
    return sum("application/vnd.jupyter.widget-view+json" in o["data"] for o in notebook.outputs)


def latest(notebook):
    """Steps and drift, which are equal: each step moves the row by 1."""
    frame = notebook.frames[-1]
    return frame["steps"], frame["tables"][0]["driftMax"]


@pytest.mark.parametrize(
    "cell", ["tracker", "tracker.show()", "d = recviz.show(tracker)\nd", "tracker.snapshot()"]
)
def test_shown_exactly_once(notebook, cell):
    notebook.run(cell).raise_error()
    assert views(notebook) == 1 and len(notebook.outputs) == 2


def test_the_handle_shows_again_in_a_later_cell(notebook):
    notebook.run("d = tracker.show()")
    notebook.run("d")
    assert views(notebook) == 2


@pytest.mark.parametrize("ending", ["", "raise ValueError", "raise KeyboardInterrupt"])
def test_the_last_frame_has_the_last_optimizer_step(notebook, ending):
    notebook.run(f"tracker.show()\ntrain(30)\n{ending}")
    assert latest(notebook) == (30, 30)
    first, *_, last = (o for o in notebook.outputs if "image/png" in o["data"])
    assert last["update"] and last["data"]["image/png"] != first["data"]["image/png"]
    assert last["data"]["text/plain"] == first["data"]["text/plain"]


def test_the_last_frame_arrives_from_a_background_thread(notebook):
    notebook.run("tracker.show()")
    threading.Thread(target=notebook.shell.user_ns["train"], args=(30,)).start()
    eventually(lambda: latest(notebook) == (30, 30))


def test_frames_come_during_the_cell_and_at_most_four_a_second(notebook):
    notebook.shell.user_ns["frames"] = notebook.frames
    notebook.run("tracker.show()\nwhile len(frames) < 4: train(1)").raise_error()
    assert np.diff(notebook.times).min() >= 0.25


def test_nothing_is_sent_while_nothing_changes(notebook):
    notebook.run("tracker.show()\ntrain(2)")
    before = len(notebook.frames), len(notebook.outputs)
    for _ in range(3):
        notebook.run("x = 1")
    assert (len(notebook.frames), len(notebook.outputs)) == before


def test_reset_shows(notebook):
    notebook.run("tracker.show()\ntrain(2)")
    notebook.run("tracker.reset()")
    assert latest(notebook) == (0, None)


def test_showing_again_adds_no_work_and_detaching_leaves_nothing(notebook):
    handlers = notebook.shell.events.callbacks["post_run_cell"]
    before, threads = len(handlers), set(threading.enumerate())
    for _ in range(5):
        notebook.run("tracker.show()")
    assert (len(handlers), len(notebook.frames)) == (before + 1, 1)
    feed = weakref.ref(_feed._feeds[notebook.shell.user_ns["tracker"]])
    notebook.run("train(3)\ntracker.detach()")
    assert (len(handlers), latest(notebook), notebook.status) == (before, (3, 3), "stopped")
    eventually(lambda: set(threading.enumerate()) <= threads)
    gc.collect()
    assert feed() is None


def test_a_dashboard_does_not_keep_a_forgotten_model(notebook):
    notebook.run("m = torch.nn.Embedding(4, 2)\nrecviz.track(m).show()\nm(torch.tensor([1]));")
    model = weakref.ref(notebook.shell.user_ns.pop("m"))
    eventually(lambda: gc.collect() >= 0 and model() is None and notebook.status == "stopped")
    assert notebook.frames[-1]["steps"] == 1


def test_a_fault_in_drawing_spares_training_and_shows(notebook, monkeypatch):
    notebook.run("tracker.show()")
    with monkeypatch.context() as patch, pytest.warns(recviz.RecvizWarning, match="no ink"):
        patch.setattr(_frame, "_pack", lambda content: (_ for _ in ()).throw(OSError("no ink")))
        notebook.run("train(3)").raise_error()
    notebook.run("train(1)")
    assert latest(notebook) == (4, 4)
    assert "no ink" in " ".join(notebook.frames[-1]["notes"])


def test_outside_jupyter_show_prints_the_summary(capsys):
    tracker = recviz.track(nn.Embedding(3, 2))
    for source in (tracker, tracker.snapshot()):
        recviz.show(source)
        assert capsys.readouterr().out == f"{source!r}\n"
    with pytest.raises(TypeError, match=r"not Embedding.*recviz\.track"):
        recviz.show(nn.Embedding(3, 2))


@pytest.mark.parametrize("cost", [0.001, 0.05, 0.5, 5.0])
def test_pace_spends_one_percent_of_a_long_run(cost):
    pace, starts, hours = _pace.Pace(0.0), [], 8 * 3600
    while (start := pace.due()) < hours:
        starts.append(start)
        pace.spend(start, start + cost)
    assert np.diff(starts).min() >= 0.25
    assert len(starts) * cost / hours == pytest.approx(min(0.01, cost / (cost + 0.25)), rel=0.05)
    # The opening credit makes the first seconds as live as they can be.
    assert cost > 1 or starts[4] == pytest.approx(0.25 + 4 * (cost + 0.25))


@pytest.fixture(scope="module")
def crowd():
    """200 tables with noisy traffic and long labels that do not compress."""
    random = np.random.default_rng(0)
    model = nn.ModuleDict({f"t{i}": nn.Embedding(300, 2) for i in range(200)})
    labels = {name: [random.bytes(100).hex() for _ in range(300)] for name in model}
    with recviz.track(model, labels=labels) as tracker:
        for _ in range(40):
            for table in model.values():
                table(torch.from_numpy(random.integers(0, 300, 500)))
            tracker.step()
        model["t0"].weight.data[:2, 0] = torch.tensor([float("nan"), float("inf")])
    return tracker.snapshot()


def test_two_hundred_tables_fit_one_frame_with_every_count(crowd):
    data, reduced = _frame.encode(crowd, focus=7)
    assert reduced and len(data) < 300_000
    frame = decode(data)
    assert len(frame["tables"]) == len(frame["features"]) == 200
    for table in frame["tables"]:
        assert sum(table["detail"]["row"]["lookups"]) == table["lookups"] == 40 * 500
        assert len(table["detail"]["hottest"]["row"]) >= (50 if table["name"] == "t7" else 5)
    assert set(frame["tables"][0]["detail"]["moved"]["drift"][:2]) == {"nan", "inf"}


def test_when_details_cannot_fit_the_lines_and_the_focus_remain(crowd):
    data, _ = _frame.encode(crowd, focus=199, most_bytes=60_000)
    tables = decode(data)["tables"]
    assert len(data) <= 60_000 and len(tables) == 200
    assert tables[199]["full"] and tables[198]["detail"] is None


def test_large_counts_and_long_bags_stay_exact_and_small():
    bag = nn.EmbeddingBag(4, 1)
    lengths = torch.arange(1500)
    with recviz.track(bag) as tracker:
        bag(torch.zeros(int(lengths.sum()), dtype=torch.long), lengths.cumsum(0) - lengths)
    frame = decode(_frame.encode(tracker.snapshot()).data)
    assert frame["tables"][0]["detail"]["row"]["lookups"] == [1500 * 1499 // 2, 0, 0, 0]
    bars = frame["features"][0]["detail"]["lengths"]
    assert len(bars["count"]) <= 64
    assert sum(bars["count"]) == 1500 and bars["high"][-1] == 1499
