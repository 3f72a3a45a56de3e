"""`Run.health` against a plain SVD, and the findings that come from it."""

import numpy as np
import polars as pl
import pytest
import simulated
import torch
import zoo
from torch import nn

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")


def by_svd(values):
    values = np.asarray(values, np.float64)
    norms = np.linalg.norm(values, axis=1)
    shares = (singular := np.linalg.svd(values, compute_uv=False)) / singular.sum()
    variance = np.linalg.svd(values - values.mean(axis=0), compute_uv=False) ** 2
    cosines = (unit := values / norms[:, None]) @ unit.T
    return {
        "norm_p50": np.median(norms),
        "norm_max": norms.max(),
        "effective_rank": np.exp(-(shares * np.log(shares)).sum()),
        "dims_95": 1 + int((variance.cumsum() < 0.95 * variance.sum()).sum()),
        "mean_cosine": cosines[~np.eye(len(values), dtype=bool)].mean(),
    }


def assert_has(line, wanted, **margin):
    assert {name: line[name] for name in wanted} == pytest.approx(wanted, **margin or {"abs": 1e-4})


def trained(weights, steps=40, loss=lambda out: out.pow(2).mean(), lr=0.1, power=3, **options):
    model, fed = nn.Embedding.from_pretrained(weights.clone(), freeze=False), []
    optimizer, after = torch.optim.SGD(model.parameters(), lr), []
    with recviz.track(model, **options) as tracker:
        for _ in range(steps):
            fed.append((torch.rand(512) ** power * len(weights)).long())
            optimizer.zero_grad()
            loss(model(fed[-1])).backward()
            optimizer.step()
            after.append(model.weight.detach().clone())
    return tracker.snapshot(), fed, after


def kinds(run):
    return dict(run.findings().select("kind", "severity").rows())


@pytest.mark.parametrize(("rows", "dim"), [(900, 16), (40, 64), (300, 3), (200, 150)])
def test_every_line_matches_a_plain_svd(rows, dim):
    weights = torch.randn(rows, dim) * torch.linspace(0.1, 2, dim) + 0.3
    run, fed, after = trained(weights, lr=20)
    assert run.health()["step"].to_list() == run.drift()["step"].to_list()
    assert run.health(by_group=True).filter(group="all").drop("group").equals(run.health())
    steps = run.health()["step"].to_list()
    for line in run.health(by_group=True).to_dicts():
        counts = torch.cat(fed[: line["step"] + 1]).bincount(minlength=rows)
        touched = counts.argsort(descending=True, stable=True)[: counts.count_nonzero()]
        hot = min(-(-len(touched) // 4), 256)
        own = {"all": touched, "hot": touched[:hot], "rare": touched[hot:]}[line["group"]]
        assert_has(line, {**by_svd(after[line["step"]][own]), "rows": len(own), "exact": True})
        if not line["step"]:
            assert line["update_ratio"] is None
            continue
        since = steps[steps.index(line["step"]) - 1]
        own = own[torch.isin(own, torch.cat(fed[: since + 1]))]
        now, then = after[line["step"]][own], after[since][own]
        ratio = (now - then).norm() / now.norm() / (line["step"] - since)
        assert line["update_ratio"] == pytest.approx(ratio.item(), rel=1e-3)
    lines = run.rows("embedding")
    assert lines["norm"].to_list() == pytest.approx(
        after[-1][lines["row"].to_list()].norm(dim=1).tolist(), rel=1e-5
    )
    spectrum = np.linalg.svd((used := after[-1][touched]) - used.mean(0), compute_uv=False) ** 2
    drawn = run.plot.health().data[-1].y
    assert drawn == pytest.approx((spectrum / spectrum.sum())[: len(drawn)], rel=1e-3)


@pytest.mark.parametrize("memory", ["1GB", "1MB"])
def test_a_large_table_is_estimated_and_says_so(memory):
    weights = torch.randn(60_000, 12) * torch.linspace(0.1, 2, 12) + 0.5
    run, fed, after = trained(weights, power=2, memory=memory)
    line, used = run.health().row(-1, named=True), after[-1][torch.cat(fed).unique()]
    wanted = by_svd(used[torch.randperm(len(used))[:3000]])
    assert not line["exact"] and abs(line["dims_95"] - wanted.pop("dims_95")) <= 1
    assert_has(line, wanted, rel=0.25 if memory == "1MB" else 0.2)
    assert line["effective_rank"] == pytest.approx(wanted["effective_rank"], rel=0.03)
    if memory == "1GB":
        assert line["norm_max"] == pytest.approx(used.norm(dim=1).max().item())


def test_a_fused_optimizer_has_updates_and_a_frozen_table_has_none():
    case = zoo.build("fused")
    with recviz.track(case.model) as tracker:
        for batch in zoo.batches(12):
            case.step(batch)
    run, weights = tracker.snapshot(), case.model.state_dict()
    for line in run.health().group_by("table").last().to_dicts():
        assert_has(
            line,
            by_svd(weights[f"{line['table']}.weight"][run.rows(line["table"])["row"].to_list()]),
        )
        assert line["update_ratio"] > 0
    assert trained(torch.randn(50, 4), lr=0)[0].health()["update_ratio"].drop_nulls().max() == 0


def test_weights_that_diverge_explode_and_do_not_collapse():
    run, _, after = trained(torch.randn(2000, 16), 60, lambda out: -out.pow(2).sum(), 0.5, 1)
    (found,) = run.findings().to_dicts()
    assert (found["kind"], found["severity"]) == ("exploding", "warning")
    assert found["value"] == pytest.approx(after[-1].norm(dim=1).max().item(), rel=1e-4)
    assert "Lower the learning rate" in found["message"] and 0 < found["step"] < 20


def test_one_row_that_explodes_is_named():
    with recviz.track(
        model := nn.Embedding(20_000, 8), labels={"embedding": {77: "odd"}}
    ) as tracker:
        model(torch.arange(20_000))
        model.weight.data[77] *= 1000
    (found,) = tracker.snapshot().findings().to_dicts()
    assert found["kind"] == "exploding" and found["message"].startswith("Row 77 (odd) of")


def test_rows_that_start_tiny_and_grow_to_a_usual_size_are_sound():
    targets = torch.randn(500, 32)
    model = nn.Embedding.from_pretrained(1e-5 * torch.randn(500, 32), freeze=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recviz.track(model) as tracker:
        for ids in torch.randint(500, (40, 512)):
            optimizer.zero_grad()
            (model(ids) - targets[ids]).pow(2).sum().backward()
            optimizer.step()
    assert kinds(tracker.snapshot()) == {}


def test_one_direction_is_a_collapse_and_few_dimensions_are_worth_knowing():
    run, _, after = trained(torch.randn(1, 64) + 0.2 * torch.randn(2000, 64), power=1)
    (found,) = run.findings().to_dicts()
    assert (found["kind"], found["severity"]) == ("collapse", "warning")
    assert found["value"] == pytest.approx(by_svd(after[-1])["mean_cosine"], abs=1e-3)
    narrow = torch.randn(2000, 6) @ torch.randn(6, 64) + 0.4 * torch.randn(2000, 64)
    (found,) = trained(narrow)[0].findings().to_dicts()
    assert (found["kind"], found["severity"], found["value"]) == ("unused_dims", "info", 6)


def test_hot_rows_are_judged_apart_from_the_random_start_of_the_others():
    weights = torch.randn(5000, 32)
    weights[:600] = torch.randn(1, 32) + 0.1 * weights[:600]
    run = trained(weights, 100)[0]
    last = run.health(by_group=True).group_by("group").last()
    cosines = dict(last.select("group", "mean_cosine").rows())
    assert cosines["hot"] > 0.95 and cosines["rare"] < 0.05
    assert "hottest rows" in run.findings().filter(kind="collapse")["message"].item()


@pytest.mark.parametrize("dim", [256, 512])
def test_a_wide_table_is_judged_on_a_sample(dim):
    run = trained(torch.randn(5000, 10) @ torch.randn(10, dim), 16, power=1)[0]
    assert run.health()["dims_95"][-1] == 10 and "collapse" in kinds(run)


def test_rows_that_are_not_finite_are_left_out_and_few_rows_give_no_verdict():
    weights = torch.randn(100, 8)
    weights[1, 2] = torch.nan
    run, _, after = trained(weights, 20, lambda out: out.nan_to_num().sum() * 1e-3, power=1)
    assert_has(
        run.health().row(-1, named=True),
        by_svd(after[-1][torch.arange(100) != 1]) | {"norm_max": torch.inf},
    )
    assert list(kinds(run)) == ["non_finite"]
    assert kinds(trained(torch.randn(5, 256))[0]) == {}


def test_it_is_saved_and_merged_over_replicas(tmp_path):
    run = trained(torch.randn(300, 8), 20, log_dir=tmp_path / "log")[0]
    run.save(tmp_path / "run")
    for name in ("run", "log"):
        assert recviz.load(tmp_path / name).health(by_group=True).equals(run.health(by_group=True))
    for rank in range(2):
        simulated.write(
            tmp_path / "job", simulated.read(next(tmp_path.glob("log/*/rank-*"))), rank, 2
        )
    merged = recviz.load(tmp_path / "job")
    assert not merged.health()["exact"].any()
    assert_has(merged.health().row(-1, named=True), run.health().drop("exact").row(-1, named=True))
    assert merged.rows("embedding").select(pl.col("norm")).equals(run.rows("embedding")[["norm"]])
