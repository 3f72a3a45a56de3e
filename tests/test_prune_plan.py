"""Plans, against a plain-Python ranking of the lookups that were made."""

import random
import subprocess
import sys
from collections import Counter

import pytest
import simulated
import torch
from torch import nn

import recviz

ROWS = {"a": 30, "b": 12, "idle": 5}
DIMS = {"a": 2, "b": 8, "idle": 2}
pytestmark = pytest.mark.filterwarnings("ignore:Rows of .* were looked up in evaluation too")


def recorded(seed=0):
    """A Run, and for each ranking and table the merit of every row looked up."""
    rng = random.Random(seed)
    model = nn.ModuleDict({name: nn.Embedding(ROWS[name], DIMS[name]) for name in ROWS})
    before = {name: model[name].weight.detach().clone() for name in ROWS}
    counts, last = {name: Counter() for name in ROWS}, {name: {} for name in ROWS}
    with recviz.track(model) as tracker:
        for step in range(6):
            model.train(step != 3)
            for name in "ab":
                ids = [ROWS[name] - 1 - int(ROWS[name] * rng.random() ** 2) for _ in range(4)]
                model[name](torch.tensor(ids))
                model[name].weight.data[ids] += torch.randn(4, DIMS[name])
                counts[name].update(ids * model.training)
                last[name].update(dict.fromkeys(ids, step))
            tracker.step()
    moved = {n: (model[n].weight - before[n]).norm(dim=1).tolist() for n in ROWS}
    drift = {n: {row: moved[n][row] for row in counts[n]} for n in ROWS}
    last = {n: {row: last[n][row] for row in counts[n]} for n in ROWS}
    return tracker.snapshot(), {"count": counts, "recency": last, "drift": drift}


def ranking(merits, by, name):
    merit, counts = merits[by][name], merits["count"][name]
    return sorted(range(ROWS[name]), key=lambda row: (-merit.get(row, -1), -counts[row], row))


@pytest.mark.parametrize("by", ["count", "recency", "drift"])
@pytest.mark.parametrize("seed", range(4))
def test_keeps_the_best_rows_and_accounts_for_them(seed, by):
    run, merits = recorded(seed)
    counts = merits["count"]
    for size in (1, 4, 11, 25, 1000):
        plan = run.prune_plan(size, by=by)
        kept = {name: sorted(ranking(merits, by, name)[:size]) for name in ROWS}
        saved = {name: (ROWS[name] - len(kept[name])) * 4 * DIMS[name] for name in ROWS}
        served = {name: sum(counts[name][row] for row in kept[name]) for name in ROWS}
        assert {name: plan.kept(name).to_list() for name in ROWS} == kept
        assert plan.num_rows_post_pruning == {name: len(rows) for name, rows in kept.items()}
        assert plan.tables()["bytes_saved"].to_list() == list(saved.values())
        shares = plan.tables()["share_served"].to_list()
        assert shares == pytest.approx([served["a"] / 20, served["b"] / 20, None])
        assert plan.bytes_saved == sum(saved.values())
        assert plan.share_served == sum(served.values()) / 40


@pytest.mark.parametrize(
    ("keep", "sizes"),
    [
        (0.4, [12, 5, 2]),
        (1e-9, [1, 1, 1]),
        (1.0, [30, 12, 5]),
        (1, [1, 1, 1]),
        ("1GB", [30, 12, 5]),
        ({"a": 0.1, "b": "100B"}, [3, 3, 5]),
        ({"b": 7}, [30, 7, 5]),
    ],
)
def test_forms_of_keep(keep, sizes):
    assert list(recorded()[0].prune_plan(keep).num_rows_post_pruning.values()) == sizes


@pytest.mark.parametrize("by", ["count", "recency", "drift"])
@pytest.mark.parametrize("seed", range(3))
def test_a_budget_goes_to_the_best_rows_of_any_table(seed, by):
    run, merits = recorded(seed)
    width = {name: 4 * dim for name, dim in DIMS.items()}

    def worth(line):
        name, row = line
        merit = merits[by][name][row] / (width[name] if by == "count" else 1)
        return -merit, -merits["count"][name][row], name, row

    for budget in range(48, 700, 37):
        kept = {name: ranking(merits, by, name)[:1] for name in ROWS}
        left = budget - sum(width.values())
        read = sorted(((name, row) for name in ROWS for row in merits[by][name]), key=worth)
        unread = [(name, row) for name in ("idle", "a", "b") for row in range(ROWS[name])]
        for name, row in read + unread:
            if row not in kept[name] and width[name] <= left:
                kept[name].append(row)
                left -= width[name]
        plan = run.prune_plan(f"{budget}B", by=by)
        assert {n: plan.kept(n).to_list() for n in ROWS} == {n: sorted(kept[n]) for n in ROWS}
        assert plan.tables()["bytes"].sum() - plan.bytes_saved == budget - left


@pytest.mark.parametrize(
    ("keep", "error", "text"),
    [
        (0, ValueError, "at least one"),
        (0.0, ValueError, "above 0"),
        (100.0, ValueError, "a share"),
        (float("nan"), ValueError, "a share"),
        (True, TypeError, "bool"),
        (None, TypeError, "10MB"),
        ("100", ValueError, "without a unit"),
        ("25%", ValueError, "without a unit"),
        ("lotsB", ValueError, "not a size"),
        ("47B", ValueError, "48B or more"),
        ({"idel": 1}, KeyError, "Did you mean 'idle'"),
        ({"a": [1]}, TypeError, "list"),
    ],
)
def test_bad_keep(keep, error, text):
    with pytest.raises(error, match=text):
        recorded()[0].prune_plan(keep)


def test_bad_ranking_and_empty_run():
    with pytest.raises(ValueError, match="not a ranking"):
        recorded()[0].prune_plan(0.5, by="norm")
    with recviz.track(nn.Embedding(4, 2)) as tracker, pytest.raises(ValueError, match="no lookups"):
        tracker.snapshot().prune_plan(0.5)


@pytest.mark.filterwarnings("ignore::recviz.RecvizWarning")
def test_refuses_sampled_counts_unless_that_table_stays_whole():
    model = nn.ModuleDict({"big": nn.Embedding(50_000, 2), "small": nn.Embedding(8, 2)})
    with recviz.track(model, memory="64KB") as tracker:
        model["big"](torch.arange(50_000))
        model["small"](torch.tensor([5]))
    run = tracker.snapshot()
    for keep in (0.5, "1KB"):
        with pytest.raises(ValueError, match=r"'big'.*not exact.*`memory`"):
            run.prune_plan(keep)
    assert run.prune_plan({"small": 1}).kept("small").to_list() == [5]


def test_refuses_counts_that_lost_lookups():
    manifest, frames = simulated.saved(recorded()[0])
    for table in manifest["tables"]:
        table["whole"] = False
    with pytest.raises(ValueError, match="lacks some of its lookups"):
        simulated.loaded(manifest, frames).prune_plan(0.5)


def test_refuses_drift_that_is_unmeasured_or_not_finite():
    model = nn.ModuleDict({"computed": nn.Embedding(4, 2), "broken": nn.Embedding(4, 2)})
    nn.utils.parametrize.register_parametrization(model["computed"], "weight", nn.Tanh())
    with pytest.warns(recviz.RecvizWarning), recviz.track(model) as tracker:
        for table in model.values():
            table(torch.tensor([2]))
        model["broken"].weight.data[2] = torch.nan
    run = tracker.snapshot()
    with pytest.raises(ValueError, match="not measured"):
        run.prune_plan({"computed": 1}, by="drift")
    with pytest.raises(ValueError, match="row 2 holds NaN"):
        run.prune_plan({"broken": 1}, by="drift")
    assert run.prune_plan(1).kept("computed").to_list() == [2]


def test_a_saved_run_plans_the_same_without_torch(tmp_path):
    run = recorded()[0]
    run.save(tmp_path / "run")
    script = f"""
import sys, recviz
plan = recviz.load({str(tmp_path / "run")!r}).prune_plan("200B", by="drift")
print(plan.kept("a").to_list(), plan.bytes_saved, "torch" in sys.modules)
"""
    plan = run.prune_plan("200B", by="drift")
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == f"{plan.kept('a').to_list()} {plan.bytes_saved} False\n"


def test_repr():
    model = nn.ModuleDict({"item": nn.Embedding(2000, 4), "user": nn.Embedding(3, 4)})
    with recviz.track(model) as tracker:
        model["item"](torch.tensor([7, 7, 7, 9]))
    assert repr(tracker.snapshot().prune_plan(1)).splitlines() == [
        "recviz PrunePlan by count",
        "table   rows  kept  bytes saved  lookups served",
        "item   2,000     1       31,984           75.0%",
        "user       3     1           32               -",
        "total  2,003     2       32,016           75.0%",
    ]


@pytest.mark.parametrize("in_eval_mode", [True, False])
@pytest.mark.parametrize("by", ["count", "drift"])
def test_held_out_lookups_have_no_say(by, in_eval_mode):
    model = nn.Embedding(50, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recviz.track(model) as tracker:
        for ids in ([20, 20, 21], [22, 20, 21]):
            model(torch.tensor(ids)).sum().backward()
            optimizer.step()
        before = tracker.snapshot()
        with torch.no_grad():
            model.train(not in_eval_mode)(torch.tensor([40] * 9 + [22] * 9 * in_eval_mode))
    for size in range(1, 6):
        plans = [run.prune_plan(size, by) for run in (before, tracker.snapshot())]
        assert plans[0].kept("embedding").equals(plans[1].kept("embedding"))
        assert plans[0].tables().equals(plans[1].tables())
    with pytest.warns(recviz.RecvizWarning, match="looked up in evaluation too"):
        assert 40 not in tracker.snapshot().prune_plan(3, "recency").kept("embedding")


def test_a_run_without_training_is_ranked_by_its_other_lookups():
    model = nn.Embedding(50, 4).eval()
    with recviz.track(model) as tracker, torch.no_grad():
        model(torch.tensor([30, 30, 31, 7, 7, 7]))
    assert tracker.snapshot().prune_plan(2).kept("embedding").to_list() == [7, 30]


def test_your_own_scores():
    (run, merits), scores = recorded(), torch.randint(0, 9, (30,)).float().requires_grad_()
    counts = merits["count"]["a"]
    best = sorted(range(30), key=lambda row: (-scores[row], -counts[row], row))
    for given in (scores, scores.tolist(), scores.detach().numpy()):
        for keep in (7, {"a": 7}, "56B"):
            plan = run.prune_plan(keep, by={"a": given})
            assert plan.kept("a").to_list() == sorted(best[:7])
            assert plan.num_rows_post_pruning == {"a": 7, "b": 12, "idle": 5}
            assert plan.tables()["share_served"][0] == sum(counts[row] for row in best[:7]) / 20
    for keep, by, text in [
        (7, {"a": torch.rand(900)}, "shape .900,.. Give one number for each of its 30 rows"),
        (7, {"a": scores / 0 * 0}, "Row 0 of 'a' has no score"),
        (7, scores, "which table"),
        ({"b": 2}, {"a": scores}, "no scores for it"),
    ]:
        with pytest.raises(ValueError, match=text) as caught:
            run.prune_plan(keep, by=by)
        assert len(str(caught.value)) < 200
