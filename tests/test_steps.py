"""What a step is in loops that recviz is told nothing about, what trains, and resuming."""

import copy
import time
from functools import partial

import pytest
import switches
import torch
import zoo
from torch import nn
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")


class Pairwise(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.user, self.item = nn.Embedding(999, 8), nn.Embedding(999, 8)

    def forward(self, ids):
        return (self.user(ids) * self.item(ids)).sum(1)

    def loss(self, ids, negatives=1):
        user, liked = self.user(ids), self.item(ids)
        others = (self.item(ids + 100 * (n + 1)) for n in range(negatives))
        return sum(nn.functional.softplus((user * (o - liked)).sum(1)).mean() for o in others)

    def mixed_loss(self, ids):
        return self(ids).mean() - self.item(ids + 100).mean()


def fit(optimizer, loss, steps, every=1):
    for step in range(steps):
        loss(torch.tensor([step])).backward()
        if step % every == every - 1:
            optimizer.step()
            optimizer.zero_grad()


def steps_of(run, table="item"):
    return {row: step for row, step in run.rows(table).select("row", "first_step").rows()}


def grave(run):
    return run.findings().filter(run.findings()["severity"] != "info")["kind"].to_list()


@pytest.mark.parametrize("how", ["one", "four", "mixed", "frozen"])
def test_positives_and_negatives_are_one_step(how):
    model = Pairwise()
    loss = {"one": model.loss, "four": partial(model.loss, negatives=4), "mixed": model.mixed_loss}
    loss["frozen"] = lambda ids: ((model.item(ids) - model.item(ids + 100)) * model.user(ids)).sum()
    model.item.requires_grad_(how != "frozen")
    with recviz.track(model) as tracker:
        fit(torch.optim.Adagrad(model.parameters()), loss[how], 30)
    run = tracker.snapshot()
    assert run.steps == 30 and grave(run) == []
    assert all(step == row % 100 for row, step in steps_of(run).items())


def test_a_pairwise_model_whose_items_do_not_learn():
    model = Pairwise()
    with recviz.track(model) as tracker:
        fit(torch.optim.Adagrad(model.user.parameters()), model.loss, 30)
    assert tracker.snapshot().findings().select("kind", "table", "value").rows() == [
        ("not_learning", "item", 30)
    ]


@pytest.mark.parametrize("name", ["fused", "sharded-ebc-table"])
def test_a_fused_collection_that_is_called_twice_a_step(name, one_rank):
    case = zoo.build(name)
    sparse = getattr(case.model, "module", case.model).sparse
    with recviz.track(case.model) as tracker:
        for pair in zip(zoo.batches(7), zoo.batches(7, seed=1), strict=True):
            sum(zoo.total(sparse(zoo.kjt(batch))) for batch in pair).backward()
    assert tracker.snapshot().steps == 7


@pytest.mark.parametrize("kept", ["none", "last", "all"])
def test_calls_with_no_backward_pass_stay_steps_of_their_own(kept):
    model, outputs = Pairwise(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recviz.track(model) as tracker:
        for first in (500, 510):
            for row in range(first, first + 10):
                outputs.append(model.item(torch.tensor([row])))
                del outputs[: {"none": None, "last": -1, "all": 0}[kept]]
            if first == 500:
                fit(optimizer, lambda ids: model.item(ids).sum() - model.item(ids + 100).sum(), 1)
    run = tracker.snapshot()
    assert run.steps == 21
    assert steps_of(run) == {0: 10, 100: 10, **{500 + n: n + (n > 9) for n in range(20)}}


def wrapped(model):
    keyed = KeyedOptimizerWrapper(dict(model.named_parameters()), partial(torch.optim.SGD, lr=0.1))
    return CombinedOptimizer([keyed])


@pytest.mark.parametrize("make", [lambda model: torch.optim.Adam(model.parameters()), wrapped])
def test_steps_end_with_the_optimizer(make):
    optimizer = make(model := Pairwise())
    with recviz.track(model, optimizer=optimizer) as tracker:
        fit(optimizer, lambda ids: model(ids).sum() - model(ids + 100).sum(), 24, every=4)
    fit(optimizer, model, 2)
    run = tracker.snapshot()
    assert run.steps == 6 and all(step == row % 100 // 4 for row, step in steps_of(run).items())


def test_steps_end_with_a_fused_optimizer(one_rank):
    case = zoo.build("sharded-ebc-table")
    optimizer = case.model.fused_optimizer
    with recviz.track(case.model, optimizer=optimizer) as tracker:
        for index, batch in enumerate(zoo.batches(6)):
            case.forward(batch).backward()
            if index % 2:
                optimizer.step()
    assert tracker.snapshot().steps == 3 and "step" not in vars(optimizer)


@pytest.mark.parametrize("guard", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("bare", [True, False])
def test_evaluation_without_eval_mode(bare, guard):
    model = nn.Embedding(999, 8) if bare else Pairwise()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recviz.track(model) as tracker:
        fit(optimizer, lambda ids: model(ids).sum(), 30)
        with guard():
            for row in range(40):
                scores = model(torch.tensor([row]))
        del scores
        assert "Error" not in repr(tracker) and "25% of 40 lookups" in repr(tracker)
    run = tracker.snapshot()
    assert set(run.findings().select("kind", "value").rows()) == {("untrained_served", 0.25)}
    assert run.tables().select("lookups", "eval_lookups").row(0) == (70, 0)


@pytest.mark.parametrize("declared", [False, True])
def test_a_loop_with_no_backward_pass_is_training_only_if_the_user_ends_its_steps(declared):
    with recviz.track(model := Pairwise()) as tracker:
        for step in range(30):
            model(torch.tensor([step]))
            if declared:
                tracker.step()
    assert grave(tracker.snapshot()) == ["not_learning"] * 2 * declared


def test_training_in_eval_mode_trains():
    model = Pairwise().eval()
    with recviz.track(model) as tracker:
        fit(torch.optim.SGD(model.parameters(), 0.1), model, 30)
        with torch.no_grad():
            model(torch.arange(40))
    assert set(tracker.snapshot().findings()["value"]) == {0.25}


def test_a_graph_that_is_kept_does_not_hold_up_counting(monkeypatch):
    counted, model = [], Pairwise()
    switches.before_counting(monkeypatch, counted.append)
    with recviz.track(model):
        kept = model.item(torch.zeros(200_000).long())
        deadline = time.monotonic() + 30
        while not counted and time.monotonic() < deadline:
            time.sleep(0.01)
        assert counted == [len(kept)]


@pytest.mark.parametrize("copied", [True, False])
@pytest.mark.parametrize(
    "name", ["embedding", "ebc", "fused", "sharded-ebc-table", "sharded-ebc-data"]
)
def test_drift_starts_at_a_state_dict_that_is_loaded_before_training(
    name, copied, one_rank, monkeypatch
):
    if not copied:
        switches.never_copy_tables(monkeypatch)
    case, other = zoo.build(name), zoo.build(name)
    for batch in zoo.batches(5, seed=3):
        other.step(batch)
    with recviz.track(case.model) as tracker:
        with torch.no_grad():
            case.forward(zoo.batches(1, seed=2)[0])  # As a trainer's check before it starts.
        case.model.load_state_dict(other.model.state_dict())
        before = case.weights()
        for batch in zoo.batches(6):
            case.step(batch)
    run, after = tracker.snapshot(), case.weights()
    assert run.notes == ()
    for table in case.tables:
        assert torch.equal(before[table], other.weights()[table])
        zoo.assert_drift(run, table, before[table], after[table])


def test_a_later_load_is_noted_only_for_the_tables_that_it_has():
    model = Pairwise()
    with recviz.track(model) as tracker:
        fit(torch.optim.SGD(model.parameters(), 0.1), model, 3)
        model.load_state_dict({"item.weight": torch.ones(999, 8)}, strict=False)
        assert not copy.deepcopy(model).item._load_state_dict_pre_hooks
    (note,) = tracker.snapshot().notes
    assert "loaded into 'item' after training had begun" in note
