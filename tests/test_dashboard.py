"""What the dashboard sends, and when, from a real IPython shell whose messages are recorded."""

import gc
import threading
import time
import weakref
from contextvars import ContextVar

import numpy as np
import pytest
import switches
import torch
from shell import eventually, frame_of, notebook, views  # noqa: F401 (a fixture)
from torch import nn

import recviz

# ruff: noqa: F811
MANY = """
tracker.detach()
model = torch.nn.ModuleList(torch.nn.Embedding(5000, 2) for _ in range(260))
ids = torch.arange(400) ** 2 // 40

def train(steps):
    for _ in range(steps):
        for table in model:
            table(ids)
        model[200].weight.data[0, 0] += 1

tracker = recviz.track(model)
"""


def latest(notebook):
    """Steps and drift, which are equal: each step moves the row by 1."""
    frame = notebook.frames[-1]
    return frame["steps"], (drift := frame["tables"][0]["driftMax"]) and round(drift, 1)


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
    notebook.run("train(3)\ntracker.detach()")
    assert (len(handlers), latest(notebook), notebook.state["status"]) == (
        before,
        (3, 3),
        "stopped",
    )
    eventually(lambda: set(threading.enumerate()) <= threads)


def test_a_dashboard_does_not_keep_a_forgotten_model(notebook):
    notebook.run("m = torch.nn.Embedding(4, 2)\nrecviz.track(m).show()\nm(torch.tensor([1]));")
    model = weakref.ref(notebook.shell.user_ns.pop("m"))
    eventually(
        lambda: gc.collect() >= 0 and model() is None and notebook.state["status"] == "stopped"
    )
    assert notebook.frames[-1]["steps"] == 1


def test_a_fault_in_drawing_spares_training_and_shows(notebook, monkeypatch):
    notebook.run("tracker.show()")
    with monkeypatch.context() as patch, pytest.warns(recviz.RecvizWarning, match="planted"):
        switches.plant_fault(patch, "frame")
        notebook.run("train(3)").raise_error()
    notebook.run("train(1)")
    assert latest(notebook) == (4, 4)
    assert "planted" in " ".join(notebook.frames[-1]["notes"])


def test_outside_jupyter_show_prints_the_summary(capsys):
    tracker = recviz.track(nn.Embedding(3, 2))
    for source in (tracker, tracker.snapshot()):
        recviz.show(source)
        assert capsys.readouterr().out == f"{source!r}\n"
    with pytest.raises(TypeError, match=r"not Embedding.*recviz\.track"):
        recviz.show(nn.Embedding(3, 2))


def test_the_chosen_one_of_260_tables_is_live_at_full_detail_while_the_cell_runs(
    notebook, monkeypatch
):
    switches.never_pause(monkeypatch)  # A pause in mid-step would show lookups yet to move a row.

    def charted():
        details = (frame["tables"][200].get("detail") for frame in notebook.frames)
        return list({detail["steps"]: detail for detail in details if detail}.values())

    notebook.run(MANY + "tracker.show()").raise_error()
    notebook.send({"look": 200, "view": "a", "serial": 1})
    notebook.shell.user_ns["charted"] = charted
    notebook.run("while len(charted()) < 5: train(1)").raise_error()
    for detail in (detail for detail in charted() if detail["steps"]):
        steps = detail["steps"]
        assert sum(detail["row"]["lookups"]) == detail["lookups"] == 400 * steps
        assert len(detail["row"]["rowEdges"]) == 80 and len(detail["hottest"]["row"]) == 50
        # Row 0 is 7 of each step's ids, and moves by 1.
        first = {name: column[0] for name, column in detail["hottest"].items()}
        wanted = dict(row=0, lookups=7 * steps, drift=steps, first=0, last=steps - 1)
        assert first == pytest.approx(wanted)
    assert max(frame["bytes"] for frame in notebook.frames) < 300_000


def test_while_the_cell_runs_only_its_thread_reads_weights(notebook, monkeypatch):
    notebook.run("tracker.show()")
    switches.never_pause(monkeypatch)
    threads = switches.note_calls(monkeypatch, "weights")
    notebook.shell.user_ns["frames"] = notebook.frames
    notebook.run("while len(frames) < 5: train(1)").raise_error()
    assert set(threads) == {threading.current_thread()}
    assert len({frame["tables"][0]["driftMax"] for frame in notebook.frames}) >= 3


def test_a_frame_is_of_one_moment_though_training_resumes_while_it_is_made(notebook, monkeypatch):
    paused, reading = threading.Event(), threading.Event()

    def dawdle():
        if paused.is_set() and not reading.is_set():
            reading.set()
            time.sleep(0.3)

    notebook.run("tracker.show()")
    switches.note_calls(monkeypatch, "weights", then=dawdle)
    notebook.shell.user_ns.update(paused=paused, reading=reading)
    notebook.run("train(17)\npaused.set()\nassert reading.wait(60)\ntrain(2)").raise_error()
    details = filter(None, (frame["tables"][0].get("detail") for frame in notebook.frames))
    seen = [(own["steps"], own["lookups"], *own["hottest"]["drift"]) for own in details]
    # The frame that was begun in the pause is dropped, so as not to hold up training.
    assert {own for own in seen if own[0] >= 17} - {(17, 17, 17)} == {(19, 19, 19)}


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


def test_any_of_two_hundred_tables_comes_in_one_frame_with_every_count(notebook, crowd):
    recviz.show(crowd)
    for serial, index in enumerate((199, 7, 0)):
        notebook.send({"look": index, "view": "a", "serial": serial})
        frame = notebook.frames[-1]
        assert frame["bytes"] < 300_000 and len(frame["tables"]) == len(frame["features"]) == 200
        table = frame["tables"][index]
        assert sum(table["detail"]["row"]["lookups"]) == table["lookups"] == 40 * 500
        assert len(table["detail"]["hottest"]["row"]) == 50
    assert set(table["detail"]["moved"]["drift"][:2]) == {"nan", "inf"}


def test_a_look_that_is_malformed_or_late_changes_nothing(notebook, crowd):
    recviz.show(crowd)
    notebook.send({"look": 150, "view": "a", "serial": 5})
    before = len(notebook.frames)
    for look, serial in ((200, 6), (-1, 7), ("3", 8), (160, None), (160, 4)):
        notebook.send({"look": look, "view": "a", "serial": serial})
    assert len(notebook.frames) == before and "detail" in notebook.frames[-1]["tables"][150]


def test_large_counts_and_long_bags_stay_exact_and_small():
    bag = nn.EmbeddingBag(4, 1)
    lengths = torch.arange(1500)
    with recviz.track(bag) as tracker:
        bag(torch.zeros(int(lengths.sum()), dtype=torch.long), lengths.cumsum(0) - lengths)
    frame = frame_of(tracker.snapshot())
    assert frame["tables"][0]["detail"]["row"]["lookups"] == [1500 * 1499 // 2, 0, 0, 0]
    bars = frame["tables"][0]["detail"]["features"][0]["lengths"]
    assert len(bars["count"]) <= 64
    assert sum(bars["count"]) == 1500 and bars["high"][-1] == 1499


def test_with_no_subshell_frames_go_out_from_the_cells_own_thread(notebook, monkeypatch):
    """Colab shows nothing that another thread sends."""
    notebook.run("tracker.show()")
    with monkeypatch.context() as patch:
        switches.never_pause(patch)
        notebook.shell.user_ns["frames"] = notebook.frames
        notebook.run("while len(frames) < 5: train(1)").raise_error()
    assert set(notebook.senders) == {threading.current_thread()}
    assert len({frame["steps"] for frame in notebook.frames}) >= 4

    # The frame of a pause comes from a thread, and so once more when the cell ends.
    steps = latest(notebook)[0] + 2
    notebook.shell.user_ns["wait"] = lambda: eventually(lambda: latest(notebook) == (steps, steps))
    notebook.run("train(2)\nwait()").raise_error()
    assert notebook.senders[-1] is threading.current_thread()
    assert latest(notebook) == (steps, steps)


def test_threads_send_in_the_context_of_the_latest_cell(notebook, monkeypatch, tmp_path):
    """ipykernel 7.0 looks a message's request up in a context variable that has no default."""
    request, seen = ContextVar("request"), []
    monkeypatch.setattr(
        notebook.shell.display_pub, "publish", lambda **_: seen.append(request.get())
    )
    switches.hurry_followers(monkeypatch)
    request.set("first")
    notebook.run(f"job = recviz.show({str(tmp_path / 'run')!r})").raise_error()
    request.set("second")
    notebook.run(f"train(3)\ntracker.snapshot().save({str(tmp_path / 'run')!r})").raise_error()
    eventually(lambda: len(seen) == 3)
    assert seen == ["first", "first", "second"] and notebook.state["status"] == "snapshot"
    notebook.run("job.detach()")


@pytest.mark.parametrize(
    ("name", "start"),
    [("model", "tracker.show()"), ("model", "%recviz"), ("job.model", "%recviz job.model")],
)
def test_a_model_that_was_built_again_is_named(notebook, name, start):
    setup = "%load_ext recviz\nimport types\njob = types.SimpleNamespace(model=model)"
    notebook.run(f"{setup}\n{start}\ntrain(1)\nkept = [model]").raise_error()
    notebook.run(f"{name} = torch.nn.Sequential({name})").raise_error()
    assert (notebook.state["status"], notebook.state["message"]) == ("live", "")
    notebook.run(f"{name} = torch.nn.Embedding(10, 4)")
    assert notebook.state["status"] == "replaced"
    assert notebook.state["message"].startswith(f"`{name}` is now another object")
    notebook.run("kept[0](torch.tensor([1]));")
    assert (notebook.state["status"], notebook.state["message"]) == ("live", "")
    notebook.run("%recviz off")


def test_the_widget_can_be_placed_by_the_user(notebook):
    notebook.run("import ipywidgets\nd = tracker.show(display=False)").raise_error()
    assert notebook.outputs == []
    notebook.run("display(ipywidgets.VBox([d.widget]))\ntrain(2)").raise_error()
    assert views(notebook) == len(notebook.outputs) == 1 and latest(notebook) == (2, 2)


def test_a_frame_has_the_time_of_the_last_step_and_enough_digits(tmp_path):
    model = nn.Embedding(4, 1)
    with recviz.track(model) as tracker:
        before = time.time()
        model(torch.zeros(16_385, dtype=torch.long))
        after = time.time()
        model.weight.data[0] += 1.26486
    tracker.snapshot().save(tmp_path / "run")
    frame = frame_of(recviz.load(tmp_path / "run"))
    assert before <= frame["time"] <= after and frame["features"][0]["stride"] == 16_385
    drifts = frame["tables"][0]["driftMax"], frame["tables"][0]["detail"]["moved"]["drift"][0]
    assert drifts == pytest.approx((1.26486, 1.26486), abs=2e-6)


def test_charts_go_on_after_a_reset_in_mid_cell(notebook, monkeypatch):
    def charted():
        details = (frame["tables"][0].get("detail") for frame in notebook.frames)
        return {detail["steps"] for detail in details if detail and detail["lookups"]}

    switches.never_pause(monkeypatch)
    notebook.run("tracker.show()")
    notebook.shell.user_ns.update(charted=charted, frames=notebook.frames)
    loop = "while len(charted()) < 2: train(1)\n"
    notebook.run(f"{loop}tracker.reset()\nframes.clear()\n{loop}").raise_error()
    assert len(charted()) >= 2 and latest(notebook)[0] == max(charted())


def test_while_training_runs_only_the_tab_that_shows_is_made(notebook, monkeypatch):
    def details():
        return [frame["tables"][0].get("detail", {}) for frame in notebook.frames]

    switches.never_pause(monkeypatch)
    notebook.run("tracker.show().widget.has_subshell = True")
    notebook.send({"look": 0, "tab": "health", "view": "a", "serial": 1})
    notebook.shell.user_ns["details"] = details
    notebook.run("while 'tab' not in details()[-1]: train(1)").raise_error()
    live = next(detail for detail in details() if "tab" in detail)
    assert live.keys() == {"table", "steps", "lookups", "tab", "health"} and live["health"]
    assert {"row", "hottest", "health", "cache", "timelines"} <= details()[-1].keys()
