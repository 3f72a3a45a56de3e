"""The main jobs with plain torch, which `make test-oldest` also runs on the oldest versions."""

import copy
import json
import subprocess
import sys
import zlib
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from jupyter_client.manager import start_new_kernel
from torch import nn

import recviz
from recviz import deploy

FED = (torch.rand(20, 32, generator=torch.Generator().manual_seed(0)) ** 3 * 1000).long()


class Scorer(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.item, self.top = nn.Embedding(1000, 8, sparse=sparse), nn.Linear(8, 1)

    def forward(self, ids):
        return self.top(self.item(ids))


def train(call, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for ids in FED:
        optimizer.zero_grad()
        call(ids).square().mean().backward()
        optimizer.step()
    return model.item.weight.detach()


@pytest.mark.filterwarnings("error::recviz.RecvizWarning")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_is_counted(fullgraph):
    torch.compiler.reset()
    model, twin = Scorer(), Scorer()
    with recviz.track(model) as tracker, recviz.ModelDeltaTracker(model) as deltas:
        trained = train(torch.compile(model, backend="aot_eager", fullgraph=fullgraph), model)
        assert torch.equal(deltas.get_delta()["item"].ids, FED.unique())
    run = tracker.snapshot()
    assert torch.equal(trained, train(twin, twin)) and run.steps == 20 and run.tables()["exact"][0]
    assert dict(run.rows("item").select("row", "count").rows()) == Counter(FED.flatten().tolist())


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_no_trace_of_the_tracker(strict):
    model = Scorer()
    with recviz.track(model) as tracker:
        program = torch.export.export(model, (FED[0],), strict=strict)
    assert "recviz" not in program.graph_module.code and not tracker.metrics()["item/lookups"]
    # Older versions begin a strict export with what looks like a real call of the model.
    assert tracker.snapshot().steps <= (strict and torch.__version__ < "2.10")
    assert torch.equal(program.module()(FED[1]), model(FED[1]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_tracked_model_can_be_scripted_and_stays_tracked():
    model = Scorer()
    with recviz.track(model) as tracker, recviz.ModelDeltaTracker(model):
        scripted = torch.jit.script(model)
        assert scripted.code == torch.jit.script(copy.deepcopy(model)).code
        assert torch.equal(scripted(FED[0]), model(FED[0]))
    assert tracker.snapshot().tables()["lookups"].to_list() == [32]
    assert not any(vars(hooks) for hooks in (model._forward_hooks, model.item._forward_pre_hooks))


@pytest.mark.parametrize("how", ["dense", "sparse", "in place"])
def test_a_table_whose_rows_move_with_no_lookup_seen_is_not_exact(how, tmp_path):
    model = Scorer(sparse=how == "sparse")
    model.idle = nn.Embedding(10, 2)
    with recviz.track(model, log_dir=tmp_path) as tracker:
        if how == "in place":  # As a fused kernel would.
            model.item.weight.data[7] += 1
        else:
            train(lambda ids: model.top(model.item.forward(ids)), model)
    for run in (tracker.snapshot(), recviz.load(tmp_path)):
        assert run.tables().select("lookups", "exact").rows() == [(0, False), (0, True)]
        assert len(run.notes) == 1 and "'item'" in run.notes[0]


def test_a_run_is_saved_drawn_and_compared(tmp_path):
    model = Scorer()
    torch.save(model.state_dict(), tmp_path / "before.pt")
    with recviz.track(model, labels={"item": ["tea"]}) as tracker:
        train(model, model)
    tracker.snapshot().save(tmp_path / "run")
    run = recviz.load(tmp_path / "run")
    assert run.rows("item").equals(tracker.snapshot().rows("item"))
    assert run.compare(run).tables().height == 1 and run.plot.heatmap().to_json()
    run.to_html(tmp_path / "run.html")
    moved = recviz.diff(tmp_path / "before.pt", model).rows("item")
    drift = run.rows("item")["drift"]
    assert moved["drift"].to_list() == pytest.approx(drift.filter(drift > 0).to_list(), abs=1e-6)
    (tmp_path / "ids.csv").write_text("\n".join(["item", *map(str, FED.flatten().tolist())]))
    counts = recviz.profile(tmp_path / "ids.csv", ["item"]).rows("item")["count"]
    assert counts.to_list() == run.rows("item")["count"].to_list()


def test_a_model_is_streamed_measured_compressed_and_loaded_on_the_meta_device(tmp_path):
    model, replica = Scorer(), Scorer()
    publisher = deploy.Publisher(model, tmp_path / "updates")
    publisher.publish()  # With no tensor at all.
    with recviz.track(model) as tracker:
        train(model, model)
    publisher.publish()
    deploy.Subscriber(replica, tmp_path / "updates").poll()
    wanted = model(FED).detach()
    assert torch.equal(replica(FED), wanted)

    def loss(model):
        return (model(FED) - wanted).square().flatten() + 1

    run = tracker.snapshot()
    assert recviz.ablate(model, run, loss).tables()["verdict"].to_list() == ["needed"]
    (small := deploy.compress(model, run, loss, size=0.2)).save(tmp_path / "small")
    with torch.device("meta"):
        served = deploy.load_compressed(Scorer(), tmp_path / "small")
    assert torch.equal(served(FED), small.model(FED)) and small.bytes <= 6400


def test_export_works_or_says_that_torch_is_too_old():
    old = torch.__version__ < "2.8"
    with pytest.raises(RuntimeError, match="too old for export") if old else nullcontext():
        assert torch.equal(deploy.export(Scorer(), (FED[0],)).module()(FED[1]), Scorer()(FED[1]))


def test_a_torch_that_is_too_old_gets_a_sentence():
    script = """
import sys, types, recviz
sys.modules["torch"] = types.SimpleNamespace(__version__="2.6.0+cu124", nn=None)
try:
    recviz.track
except ImportError as error:
    print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert said.startswith("recviz needs torch 2.7 or newer") and "2.6.0+cu124" in said


CELL = """%%recviz model -o tracker
while not os.path.exists("seen"):
    model(torch.tensor([1, 2, 2])).sum().backward()
    time.sleep(0.02)
"""


def steps_of(frame):
    part = zlib.decompress(frame[4 : 4 + int.from_bytes(frame[:4], "little")])
    return json.loads(part[4 : 4 + int.from_bytes(part[:4], "little")])["steps"]


def test_the_magic_is_live_in_a_real_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, client = start_new_kernel(cwd=str(tmp_path))
    steps, outputs = set(), []

    def hear(message):
        outputs.append(message["content"])
        is_frame = message["content"].get("data", {}).get("buffer_paths") == [["frame"]]
        if is_frame and message["msg_type"] == "comm_msg":
            steps.add(steps_of(bytes(message["buffers"][0])))
        if len(steps) > 3:
            (tmp_path / "seen").touch()

    cells = [
        "%load_ext recviz\nimport os, time, torch\nmodel = torch.nn.Embedding(9, 2)",
        CELL,
        "print(tracker.snapshot().steps)",
    ]
    try:
        for cell in cells:
            reply = client.execute_interactive(cell, output_hook=hear, timeout=120)["content"]
            assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    (printed,) = [output["text"] for output in outputs if output.get("name") == "stdout"]
    assert int(printed) == max(steps) and any("image/png" in o.get("data", {}) for o in outputs)
