"""Judging a run by a good one: planted faults are named, and healthy days are quiet."""

from functools import cache

import daily
import numpy as np
import polars as pl
import pytest
import torch
import zoo
from torch import nn

import recviz
from recviz._cli import main


@cache
def good():
    model, tracker = daily.train()
    return model, tracker.snapshot()


def grave(run, baseline=None):
    found = run.findings(baseline=baseline or good()[1]).filter(pl.col("severity") != "info")
    return found.select("kind", "table").rows(), " ".join(found["message"])


def rehashed(name):
    return lambda ids: (ids * 2_654_435_761 + 12_345) % 1_000_003 % daily.ROWS[name]


def frozen(name):
    model = daily.Model()
    model[name].requires_grad_(False)
    return model


FAULTS = {
    **{
        f"{name} rehashed": ({"changes": {name: rehashed(name)}}, "ids_differ", name, "hash")
        for name in daily.ROWS
    },
    "off by one": (
        {"changes": {"item": lambda i: (i + 1) % 5000}},
        "ids_differ",
        "item",
        "encoder",
    ),
    "constant": ({"changes": {"country": lambda i: 0 * i}}, "feature_differs", "country", "100%"),
    "half default": (
        {"changes": {"user": lambda i: i * (torch.rand(i.shape) < 0.5)}},
        *("feature_differs", "user", "default"),
    ),
    "empty": ({"changes": {"tags": lambda i: i[:, :0]}}, "feature_differs", "tags", "are empty"),
    "cut short": ({"changes": {"tags": lambda i: i[:, :1]}}, "feature_differs", "tags", "1 ids"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_live_and_afterwards(fault):
    options, kind, table, word = FAULTS[fault]
    _, tracker = daily.train(seed=1, day=1, baseline=good()[1], **options)
    found, messages = grave(tracker.snapshot())
    assert (kind, table) in found and {name for _, name in found} == {table} and word in messages
    assert tracker.snapshot().findings().equals(tracker.snapshot().findings(baseline=good()[1]))


def test_an_attached_tracker_judges_by_its_baseline(tmp_path):
    good()[1].save(tmp_path / "good")
    model, random = daily.Model(), np.random.default_rng(0)
    with recviz.track(model, baseline=tmp_path / "good") as tracker:
        for _ in range(20):
            model(daily.batch(random, 256, changes={"item": rehashed("item")})[0]).sum().backward()
        assert "Warning: The ids of 'item' seem to be numbered" in repr(tracker)


def test_a_table_that_stopped_learning():
    found, messages = grave(daily.train(frozen("item"), seed=1)[1].snapshot())
    assert ("learning_differs", "item") in found and "'item' is frozen" in messages
    assert {name for _, name in found} == {"item"}


@pytest.mark.parametrize("lr", [0.002, 0.2])
def test_a_learning_rate_ten_times_off(lr):
    found, messages = grave(daily.train(seed=1, lr=lr, steps=30)[1].snapshot())
    assert {("learning_differs", name) for name in daily.ROWS} <= set(found)
    assert f"reaches {lr}, and 0.02 in the baseline" in messages


def test_a_fused_optimizers_rate_and_one_that_no_optimizer_shows():
    def fused(lr):
        case = zoo.build("fused")
        case.model.sparse._emb_modules[0]._emb_module.set_learning_rate(lr)
        with recviz.track(case.model) as tracker:
            for batch in zoo.batches(12):
                case.step(batch)
        return tracker.snapshot()

    def by_hand(lr):
        model = nn.Embedding(100, 4)
        with recviz.track(model) as tracker:
            for _ in range(30):
                model(torch.randint(100, (64,))).sum().backward()
                model.weight.data -= lr * model.weight.grad
                model.zero_grad()
        return tracker.snapshot()

    for make in (fused, by_hand):
        kinds = [make(lr).findings(baseline=make(0.01))["kind"] for lr in (0.02, 0.1)]
        assert ["learning_differs" in each for each in kinds] == [False, True]


HEALTHY = {
    "another seed": lambda seed: daily.train(seed=seed),
    "the next day": lambda seed: daily.train(seed=seed, day=1),
    "two days on": lambda seed: daily.train(seed=seed, day=2),
    "shorter": lambda seed: daily.train(seed=seed, day=1, steps=12),
    "longer": lambda seed: daily.train(seed=seed, day=1, steps=300),
    "half the rate": lambda seed: daily.train(seed=seed, lr=0.01),
    "warm start": lambda seed: daily.train(daily.resumed(good()[0]), seed, day=1),
}


@pytest.mark.parametrize("day", HEALTHY)
@pytest.mark.parametrize("seed", [1, 2])
def test_a_healthy_day_is_quiet(day, seed):
    assert grave(HEALTHY[day](seed)[1].snapshot()) == ([], "")


@pytest.mark.parametrize("how", ["loaded before attaching", "loaded after", "trained on"])
def test_a_warm_start_passes_the_gate_with_no_baseline(how, tmp_path):
    earlier = daily.train()[0]
    model = {"loaded before attaching": daily.resumed(earlier), "trained on": earlier}.get(how)
    with recviz.track(model := model or daily.Model(), log_dir=tmp_path):
        if how == "loaded after":
            model.load_state_dict(earlier.state_dict())
        daily.train(model, seed=1, day=1)
    (cold, *_) = recviz.load(tmp_path).findings().filter(kind="untrained_served")["message"]
    assert "started from trained weights" in cold
    assert main(["report", str(tmp_path), "--fail-on", "warning"]) == 0


@pytest.mark.parametrize(("std", "severity"), [(0.01, "info"), (1.0, "warning")])
def test_untrained_rows_are_a_fault_if_they_are_noise(std, severity):
    found = daily.train(daily.Model(std), steps=150)[1].snapshot().findings()
    (line,) = found.filter(kind="untrained_served", table="user").to_dicts()
    assert line["severity"] == severity and "trained weights" not in line["message"]


def test_a_cold_start_where_the_baseline_was_warm():
    warm = daily.train(daily.resumed(good()[0]), seed=1)[1].snapshot()
    found, messages = grave(daily.train(seed=2)[1].snapshot(), warm)
    assert ("learning_differs", "item") in found and "start from random rows" in messages


@pytest.mark.parametrize("seed", range(3))
def test_serving_is_told_from_training(seed):
    model = good()[0]
    assert grave(daily.serve(model, seed)) == ([], "")
    for name in daily.ROWS:
        found, _ = grave(daily.serve(model, seed, changes={name: rehashed(name)}))
        assert found == [("ids_differ", name)]


def looked_up(ids, rows, trains):
    model = nn.Embedding(rows, 2).train(trains)
    with recviz.track(model) as tracker:
        for some in ids.chunk(50):
            model(some).sum().backward() if trains else model(some)
    return tracker.snapshot()


@pytest.mark.parametrize("power", [0.5, 0.8, 1.1])
def test_so_it_is_in_a_full_table_where_every_row_is_trained(power):
    random, rows = np.random.default_rng(0), 3000
    odds, order = (np.arange(1, rows + 1) ** -power).cumsum(), torch.randperm(rows)
    draw = lambda size: order[np.searchsorted(odds / odds[-1], random.random(size))]  # noqa: E731
    training = looked_up(torch.cat([draw(200_000), order])[torch.randperm(203_000)], rows, True)
    assert training.tables()["touched"][0] == rows
    for _ in range(5):
        assert grave(looked_up(draw(2000), rows, False), training)[0] == []
        wrong = looked_up(torch.randperm(rows)[draw(2000)], rows, False)
        assert grave(wrong, training)[0] == [("ids_differ", "embedding")]
    # Scoring every item is not numbering them another way.
    assert grave(looked_up(torch.arange(rows).repeat(50), rows, False), training)[0] == []


def test_with_no_skew_it_says_that_it_cannot_tell():
    training = looked_up(torch.randint(500, (50_000,)), 500, True)
    (found,) = (
        looked_up(torch.randint(500, (2000,)), 500, False).findings(baseline=training).to_dicts()
    )
    assert found["severity"] == "info" and "cannot be told" in found["message"]


def test_ids_that_never_come_again_are_not_made_lasting_by_a_second_epoch():
    days = torch.randint(10**6, (2, 5000))
    yesterday, today = (looked_up(ids.repeat(2), 10**6, True) for ids in days)
    assert "ids_differ" not in today.findings(baseline=yesterday)["kind"]


@pytest.mark.parametrize("text", [False, True])
def test_a_profile_may_be_either_side(text):
    def profile(seed, changes=None):
        ids = daily.batch(np.random.default_rng(seed), 20_000, 1, changes)[0]
        frame = pl.DataFrame({name: ids[name][:, 0].numpy() for name in ("user", "item")})
        frame = (
            frame.select(pl.format("id {}", n).alias(n) for n in frame.columns) if text else frame
        )
        return recviz.profile(frame, ["user", "item"], progress=False)

    healthy, wrong = profile(1), profile(2, {"item": rehashed("item")})
    assert grave(healthy, profile(3))[0] == grave(healthy)[0] == []
    assert "ids_differ" not in good()[1].findings(baseline=healthy)["kind"]
    assert grave(wrong, healthy)[0] == [("ids_differ", "item")]
    assert grave(wrong)[0] == [("ids_differ", "item")] * (not text)
    served = daily.serve(good()[0], changes={"item": rehashed("item")})
    assert grave(served, healthy)[0] == [("ids_differ", "item")] * (not text)


def test_one_field_of_a_shared_table():
    def run(change):
        model, random = nn.Embedding(7000, 2), np.random.default_rng()
        with recviz.track(model) as tracker:
            for _ in range(40):
                ids = daily.batch(random, 256, changes={"tags": change})[0]
                model(
                    torch.stack([ids["item"][:, 0], 5000 + ids["tags"][:, 0]], 1)
                ).sum().backward()
        return tracker.snapshot()

    found = run(rehashed("tags")).findings(baseline=run(torch.clone)).filter(kind="ids_differ")
    assert found["field"].to_list() == ["column 1"]


def test_the_command(tmp_path, capsys):
    good()[1].save(tmp_path / "good")
    for name, changes in (("fine", None), ("wrong", {"user": rehashed("user")})):
        daily.train(seed=1, day=1, changes=changes)[1].snapshot().save(tmp_path / name)
    gate = ["--baseline", str(tmp_path / "good"), "--fail-on", "warning"]
    assert [main(["report", str(tmp_path / name), *gate]) for name in ("fine", "wrong")] == [0, 1]
    assert "Warning: The ids of 'user'" in capsys.readouterr().out


def test_a_baseline_that_can_say_nothing_does_not_pass_for_a_good_verdict():
    other = looked_up(torch.arange(100), 100, True)
    assert "no table like" in grave(good()[1], other)[1]
    with pytest.raises(TypeError, match="Give a Run"):
        other.findings(baseline=3)
    with pytest.raises(ValueError, match="no lookups"):
        other.findings(baseline=recviz.track(nn.Embedding(2, 2)).snapshot())


@pytest.mark.parametrize(
    "other",
    [
        lambda changes: daily.serve(good()[0], day=0, changes=changes),
        lambda changes: daily.train(frozen("user"), 1, changes=changes)[1].snapshot(),
        lambda changes: daily.train(seed=1, steps=15, changes=changes)[1].snapshot(),
        lambda changes: daily.train(seed=1, lr=0.2, changes=changes)[1].snapshot(),
    ],
)
def test_compare_puts_the_table_first_whose_traffic_changed(other):
    comparison = other({"item": rehashed("item")}).compare(good()[1])
    first, *rest = comparison.tables().select("table", "change").rows()
    assert first[0] == "item" and first[1] > 0.3 and all(change < 0.1 for _, change in rest)
    assert "Traffic moved in 'item'." in repr(comparison)


def test_compare_keeps_learning_apart():
    comparison = daily.train(frozen("tags"), 1, steps=30)[1].snapshot().compare(good()[1])
    assert comparison.tables().select("table", "learning_ratio").row(0) == ("tags", 0)
    assert comparison.tables()["learning_ratio"][1:].to_list() == pytest.approx([1] * 3, rel=0.5)
    assert "Learning differs in 'tags'." in repr(comparison) and "Traffic" not in repr(comparison)
    served = daily.serve(good()[0], day=0).compare(good()[1])
    assert served.tables()["learning_ratio"].null_count() == 4 and "Nothing changed" in repr(served)
