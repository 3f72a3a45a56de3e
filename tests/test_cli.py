"""The `recviz` command: real processes for `run`, and its entry point for the rest."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib.metadata import entry_points
from pathlib import Path

import polars as pl
import pytest
import simulated
import torch
from torch import nn

import recviz

COMMAND = [str(Path(sys.executable).with_name("recviz"))]
SCRIPT = """
import os, sys, time
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from torch import nn
from beside import Model

torch.manual_seed(0)
nn.Linear(2, 2)(torch.ones(2))
model = Model()
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6):
    optimizer.zero_grad()
    ids = torch.tensor([step, 7])
    (model.loss(ids) if "parts" in sys.argv else model(ids)).backward()
    optimizer.step()
weight = next(model.parameters()).sum().item()
print(__name__, __file__, sys.argv, torch.get_num_threads(), weight, flush=True)
if "RANK" in os.environ:
    del model
    torch.distributed.destroy_process_group()
if "script" in sys.argv:
    print(torch.jit.script(model.item)(torch.tensor([1])))
if "wait" in sys.argv:
    time.sleep(100)
if "raise" in sys.argv:
    raise KeyError("planted")
sys.exit(3 if "exit" in sys.argv else 0)
"""
BESIDE = """
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = nn.Embedding(10, 2), nn.Embedding(10, 2)

    def loss(self, ids):
        return (self.user(ids[:1]) * self.item(ids)).sum()

    forward = loss
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(SCRIPT)
    (tmp_path / "code/beside.py").write_text(BESIDE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def process(*words):
    return subprocess.run(words, capture_output=True, text=True, timeout=300)


@pytest.fixture
def command(capsys):
    (entry,) = entry_points(group="console_scripts", name="recviz")

    def call(*words):
        try:
            status = entry.load()(list(map(str, words)))
        except SystemExit as end:
            status = end.code
        return status, *capsys.readouterr()

    return call


def assert_counted(run, ranks=1):
    assert run.steps == 6 and run.tables()["exact"].all()
    assert run.rows("item").select("row", "count").rows() == [
        *((r, ranks) for r in range(6)),
        (7, 6 * ranks),
    ]
    assert run.rows("user")["drift"].min() > 0


def test_a_script_runs_as_it_would_have_and_is_tracked_from_its_first_call(folder):
    words = ["code/train.py", "--help", "--log-dir", "a b", "script", "exit"]
    plain, tracked = process(sys.executable, *words), process(*COMMAND, "run", *words)
    assert (tracked.returncode, tracked.stdout) == (plain.returncode, plain.stdout)
    assert plain.returncode == 3
    assert f"The log is in {folder}/runs/recviz/train" in tracked.stderr
    assert "6 steps, 2 tables" in tracked.stderr
    assert_counted(recviz.load("runs/recviz/train"))


def test_a_model_is_found_by_its_parts_and_a_traceback_is_the_scripts_own(folder):
    done = process(*COMMAND, "run", "--log-dir", "log", "code/train.py", "parts", "raise")
    trace = done.stderr.partition("Traceback")[2]
    assert done.returncode == 1 and trace.count("File ") == 1 and "KeyError: 'planted'" in trace
    assert_counted(run := recviz.load("log"))
    assert run.ranks()["status"].to_list() == ["failed"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_reach_the_script(folder, number):
    words = [*COMMAND, "run", "--log-dir", "log", "code/train.py", "wait"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as running:
        running.stdout.readline()
        while not list(folder.glob("log/*/*/summary*")):
            time.sleep(0.05)
        running.send_signal(number)
        assert running.wait(60) == -number
    assert recviz.load("log").ranks()["status"].to_list() == ["failed"]


def test_under_torchrun_the_first_rank_reports_on_all(folder):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    done = process(
        *torchrun, "--nproc-per-node=2", "-m", "recviz", "run", "--log-dir", "log", "code/train.py"
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("6 steps, 2 tables") == 1 and "alone" not in done.stderr
    assert_counted(recviz.load("log"), ranks=2)


def test_loose_tables_are_one_model_and_no_model_is_said(folder):
    lines = (
        "import torch",
        "a, b = (torch.nn.Embedding(5, 2) for _ in 'ab')",
        "a(torch.tensor(1)), b(torch.tensor(2))",
    )
    (folder / "loose.py").write_text("\n".join(lines))
    assert process(*COMMAND, "run", "--log-dir", "log", "-m", "loose").returncode == 0
    assert recviz.load("log").tables().select("table", "lookups").rows() == [("a", 1), ("b", 1)]
    (folder / "none.py").write_text("import sys; print('torch' in sys.modules)")
    done = process(*COMMAND, "run", "none.py")
    assert (done.returncode, done.stdout) == (0, "False\n") and "nothing was tracked" in done.stderr


MODELS = """
import copy, gc, torch, weakref
class Real(torch.nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.item = torch.nn.Embedding(rows, 2)
    def forward(self, ids):
        return self.item(ids).square().mean()
class Tiny(Real): pass
class Served(Real): pass
def train(steps, *models):
    optimizer = torch.optim.SGD([p for model in models for p in model.parameters()], 0.1)
    for _ in range(steps):
        sum(model(torch.tensor([1])) for model in models).backward()
        optimizer.step()
def backend(graph, inputs):
    print("compiled", "embedding" in graph.code)
    return graph
train(1, Tiny(10))
template, folds = Real(20), []
for steps in (2, 3):
    model = copy.deepcopy(template)
    train(steps, model)
    folds.append(weakref.ref(model.item))
gc.collect()
print("the first fold is freed", folds[0]() is None)
user, item = Real(30), Real(40)
train(4, user, item)
train(5, torch.compile(last := Real(50), backend=backend, fullgraph=True))
Served(60).eval()(torch.tensor([1]))
last(torch.tensor([50]))
"""


def test_each_model_that_trains_is_tracked_and_named(folder):
    (folder / "models.py").write_text(MODELS)
    words = "--log-dir", "log", "--skip", "nope", "models.py"
    plain, done = process(sys.executable, "models.py"), process(*COMMAND, "run", *words)
    assert (done.returncode, done.stdout) == (1, plain.stdout) and "freed True" in plain.stdout
    assert "compiled True" in plain.stdout and "_finder" not in done.stderr
    runs = [recviz.load(attempt) for attempt in (folder / "log").iterdir()]
    found = sorted((run.tables()["rows"][0], run.steps) for run in runs)
    assert found == [(10, 1), (20, 2), (20, 3), (30, 4), (40, 4), (50, 6)]
    assert "This Real is model 6" in str(recviz.load("log").notes)
    for said in ("model 1, Tiny, is in", "did not track Served", "--skip nope leaves nothing out"):
        assert said in done.stderr


def test_names_and_labels_cannot_steer_a_terminal(folder, command):
    model = nn.ModuleDict({"a\x1b[2J\n": nn.Embedding(2000, 2)})
    (name,), ids = model, torch.cat([torch.arange(2000), torch.zeros(9000, dtype=torch.long)])
    with recviz.track(model, labels={name: ["\x1b]0;title\x07\u202e"]}) as tracker:
        for _ in range(20):
            model[name](ids)
    tracker.snapshot().save("run")
    torch.save(model.state_dict(), "a.pt")
    texts = [command(*words.split())[1] for words in ("report run", "diff a.pt a.pt")]
    texts += [repr(tracker), repr(tracker.snapshot().prune_plan(0.5))]
    assert all("a\\x1b[2J\\n" in text and text.replace("\n", "").isprintable() for text in texts)
    assert "title" in texts[0] and command("report", "\x1b[2J")[2][:-1].isprintable()


def test_file_names_need_not_be_utf_8(folder, command):
    odd = os.fsdecode(b"caf\xe9")
    (folder / f"{odd}.py").write_text(SCRIPT.replace("print(", "(").replace(", flush=True", ""))
    (folder / "beside.py").write_text(BESIDE)
    (folder / f"{odd}.csv").write_text("a\n1\n1\n")
    torch.save({"item.weight": torch.zeros(3, 4)}, "a.pt")
    os.rename("a.pt", f"{odd}.pt")
    assert "6 steps, 2 tables" in process(*COMMAND, "run", f"{odd}.py").stderr
    for line in (
        f"report runs/recviz/{odd} --html {odd}.html",
        f"diff {odd}.pt {odd}.pt --html {odd}.html",
    ):
        done = process(*COMMAND, *line.split())
        assert done.returncode == 0 and "1 table" in done.stdout.replace("2 t", "1 t"), done.stderr
    status, _, said = command("profile", f"{odd}.csv", "--features", "a")
    assert status == 2 and "not UTF-8. Rename it" in said


def test_help_imports_nothing_heavy():
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(
        [*COMMAND, "run", "--help"], capture_output=True, text=True, env=environment
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torchrun" in done.stdout and "argparse" in imported
    assert not imported & {"torch", "numpy", "polars"}


def test_report_prints_writes_and_fails_for_ci(folder, command):
    model = nn.Embedding(20_000, 2)
    with recviz.track(model) as tracker:
        for step in range(19):
            model(torch.randint(5000, (256,)) + 10_000 * (step >= 12))
    tracker.snapshot().save("run")
    status, out, err = command("report", "run", "--html", "page.html")
    assert (status, err) == (0, "Wrote page.html\n") and "changed around step 12" in out
    assert (folder / "page.html").stat().st_size > 1e6
    assert command("report", "run", "--fail-on", "error")[0] == 0
    assert command("report", "run", "--fail-on", "warning", "--mute", "shift")[0] == 0
    status, out, _ = command("report", "run", "--fail-on", "warning", "--json")
    assert status == 1 and json.loads(out)["findings"] == tracker.snapshot().findings().to_dicts()
    simulated.write(folder / "job", simulated.record(2), rank=0, ranks=2)
    assert command("report", "job", "--fail-on", "error")[::2] == (
        1,
        "recviz: failing, for ranks that are missing.\n",
    )


def test_profile_and_diff_call_those_functions(folder, command):
    (folder / "log.tsv").write_text("t\ta\tb\n2\t007\tx\n1\ty\t007\n")
    words = (
        "--features",
        "a, b=a",
        "--time",
        "t",
        "--separator",
        "\\t",
        "--batch-size",
        1,
        "--out",
        "run",
    )
    status, out, _ = command("profile", "log.tsv", *words)
    assert status == 0 and "rows for 99%" in out
    lines = recviz.load("run").rows("a").select("raw_id", "count", "first_step")
    assert lines.rows() == [("007", 2, 0), ("x", 1, 1), ("y", 1, 0)]
    torch.save({"item.weight": torch.zeros(3, 4)}, "a.pt")
    torch.save({"item.weight": torch.tensor([[0], [1], [torch.nan]]).expand(3, 4).clone()}, "b.pt")
    status, out, _ = command("diff", "a.pt", "b.pt", "--json", "--html", "diff.html")
    (line,) = json.loads(out)["tables"]
    assert (status, line["changed"], line["non_finite"], line["drift_max"]) == (0, 2, 1, "nan")
    assert command("diff", "a.pt", "b.pt")[1] == f"{recviz.diff('a.pt', 'b.pt')}\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "COMMAND"),
        ("shwo x", "invalid choice"),
        ("report", "PATH"),
        ("report nowhere", "nowhere does not exist"),
        ("report code --fail-on all", "invalid choice"),
        ("report code --bogus", "--bogus"),
        ("run", "Give a script"),
        ("run nothing.py", "There is no script nothing.py"),
        ("run python code/train.py", "Give the script itself"),
        ("run --memory lots code/train.py", "--memory 'lots' is not a size"),
        ("run --memory 1e999 code/train.py", "too large"),
        (f"diff a b --memory {10**400}", "too large"),
        (f"profile log.csv --features a --batch-size {10**30}", "from 1 to"),
        ("run --log-dir log.csv code/train.py", "Give --log-dir a folder"),
        ("profile log.csv --features c", "Its columns are 'a', 'b'"),
        ("profile log.csv --features a --separator ;", "Give --separator ','"),
        ("profile log.csv --features a --out code", "not a saved run"),
        ("diff log.csv log.csv", "no checkpoint"),
        ("diff . .", "pass --allow-pickle"),
    ],
)
def test_a_bad_path_or_flag_gets_one_line_and_status_2(folder, command, line, words, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    pl.DataFrame({"a": [1], "b": [2]}).write_csv("log.csv")
    (folder / ".metadata").touch()
    status, out, err = command(*line.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and words in err
