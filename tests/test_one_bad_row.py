"""One row of many goes bad, outside every sample. Whoever watches is told."""

import time

import pytest
import switches
import torch
from hosts import PATIENCE
from shell import eventually, notebook  # noqa: F401 (a fixture)
from torch import nn

import recviz

# ruff: noqa: F811


class Training:
    """Uniform ids, and at step 60 one bad gradient for a row that is never looked up again."""

    def __init__(self, seed, gradient=torch.nan, rows=20_000, dim=8):
        torch.manual_seed(seed)
        self.model, self.gradient, self.steps = nn.Embedding(rows, dim, sparse=True), gradient, 0
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.row = int(torch.randint(rows, ()))

    def run(self, steps):
        for step in range(self.steps, self.steps + steps):
            ids = torch.randint(self.model.num_embeddings, (1024,))
            ids, scale = ids[ids != self.row], torch.ones(1024)
            if step == 60:
                ids[0], scale[0] = self.row, self.gradient
            self.optimizer.zero_grad()
            (self.model(ids).sum(1) * scale[: len(ids)]).sum().backward()
            self.optimizer.step()
        self.steps += steps

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline
            self.run(1)


def said(notebook):
    return [line["message"] for line in notebook.frames[-1]["findings"]["lines"]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("gradient", [torch.nan, 1e6])
def test_at_rest_the_findings_are_a_snapshots(notebook, seed, gradient):
    notebook.shell.user_ns["job"] = job = Training(seed, gradient)
    notebook.run("t = recviz.track(job.model)\nt.show()\njob.run(200)").raise_error()
    tracker = notebook.shell.user_ns["t"]
    (message,) = tracker.snapshot().findings()["message"]
    assert said(notebook) == [message] and str(job.row) in message
    assert message[:50] in " ".join(repr(tracker).split())
    tracker.detach()


@pytest.mark.parametrize(("gradient", "rows", "dim"), [(1e6, 20_000, 8), (torch.nan, 60_000, 64)])
def test_while_it_trains_every_row_has_its_turn(notebook, monkeypatch, gradient, rows, dim):
    job = Training(0, gradient, rows, dim)
    notebook.shell.user_ns.update(job=job, said=lambda: said(notebook))
    notebook.run("t = recviz.track(job.model)\nt.show()")
    switches.never_pause(monkeypatch)
    cell = """
job.until(lambda: str(job.row) in str(said()))
first = len(frames)
job.until(lambda: len(frames) > first + 4)
later = frames[first:]
t.detach()
"""
    notebook.shell.user_ns["frames"] = notebook.frames
    notebook.run(cell).raise_error()
    assert all(str(job.row) in str(each["findings"]) for each in notebook.shell.user_ns["later"])


def test_a_warning_stays_when_a_tab_is_chosen_and_when_training_goes_on(notebook, monkeypatch):
    """The table is so large that the row's turn would be long in coming."""
    job = Training(0, rows=400_000, dim=128)
    notebook.shell.user_ns.update(job=job, frames=notebook.frames)
    notebook.run("t = recviz.track(job.model)\njob.run(200)\nt.show()").raise_error()
    first, wanted = len(notebook.frames), said(notebook)
    notebook.send({"look": 0, "tab": "drift", "view": "a", "serial": 1})
    assert said(notebook) == wanted and notebook.frames[-1]["tables"][0]["driftExact"]
    switches.never_pause(monkeypatch)
    notebook.run(f"job.until(lambda: len(frames) > {first} + 5)\nt.detach()").raise_error()
    assert all(str(job.row) in str(each["findings"]) for each in notebook.frames[first:])


@pytest.mark.parametrize("seed", range(3))
def test_a_running_log_has_it(tmp_path, seed):
    job = Training(seed)
    with recviz.track(job.model, log_dir=tmp_path):
        job.run(200)
        eventually(lambda: any(tmp_path.iterdir()) and recviz.load(tmp_path).steps >= 199)
        assert recviz.load(tmp_path).findings()["kind"].to_list() == ["non_finite"]
