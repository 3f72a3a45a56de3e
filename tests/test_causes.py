"""Faults that people meet get their true cause, and the healthy twin of each stays quiet."""

from contextlib import suppress

import daily
import numpy as np
import polars as pl
import pytest
import simulated
import torch
from test_timeline import zipf
from torch import nn

import recviz


def grave(run):
    found = run.findings().filter(pl.col("severity") != "info")
    return dict(found.select("kind", "message").rows())


def fit(table, ids, optimizer=None, steps=60, before=lambda: None, **options):
    """Each row is pulled to a target of its own."""
    targets = torch.randn(1009, table.embedding_dim)
    optimizer = optimizer or torch.optim.SGD(table.parameters(), 0.01)
    with recviz.track(table, **options) as tracker:
        before()
        for _ in range(steps):
            some = ids()
            optimizer.zero_grad()
            (table(some).float() - targets[some % 1009]).square().sum().backward()
            optimizer.step()
    return tracker.snapshot()


def uniform(rows, size=128):
    return lambda: torch.randint(rows, (size,))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
def test_an_eps_that_is_zero_in_float16(kind):
    def run(**options):
        table = nn.Embedding(5000, 8).half()
        return grave(fit(table, uniform(5000), kind(table.parameters(), 1e-2, **options), 10))

    assert "`eps` is 0 in float16" in run()["non_finite"] and not run(eps=1e-3)


@pytest.mark.parametrize(("dtype", "lr"), [(torch.bfloat16, 3e-4), (torch.float16, 2e-5)])
def test_updates_that_round_away(dtype, lr):
    def run(dtype, lr):
        table = nn.Embedding(200, 16).to(dtype)
        return grave(fit(table, uniform(200), torch.optim.SGD(table.parameters(), lr), 100))

    assert str(dtype).removeprefix("torch.") in run(dtype, lr)["precision"]
    assert not run(torch.float32, lr) and not run(dtype, 0.02)


@pytest.mark.parametrize("holder", [dict, lambda pairs: [table for _, table in pairs]])
def test_tables_that_the_optimizer_never_got(holder):
    model = nn.Sequential(nn.Embedding(5, 2))
    model.register_module("own", own := type("Own", (nn.Module,), {})())
    own.tables = holder([("first", model[0])])
    assert not recviz.track(model).snapshot().notes
    own.tables = holder([("first", model[0]), ("shop", nn.Embedding(5, 2))])
    with pytest.warns(recviz.RecvizWarning, match=r"own.tables\[('shop'|1)\].*nn.ModuleDict"):
        recviz.track(model)


@pytest.mark.parametrize(
    ("first_item", "label", "severity"),
    [(0, "Toy Story", "warning"), (0, None, "info"), (0, "<pad>", "info"), (1, "Toy Story", None)],
)
def test_a_real_item_that_is_the_padding_id(first_item, label, severity):
    table, random = nn.Embedding(1001, 4, padding_idx=0), np.random.default_rng(0)
    with recviz.track(
        table, labels={"embedding": {0: label}} if label else None, manual_steps=True
    ) as tracker:
        for _ in range(20):
            history, target = (
                torch.tensor(first_item + zipf(random, size, 1000)) for size in ((64, 9), 64)
            )
            (table(history * (torch.rand(64, 9) < 0.7)).sum(1) * table(target)).sum().backward()
            tracker.step()
    found = tracker.snapshot().findings().filter(kind="padding_row")
    assert found["severity"].to_list() == [severity] * bool(severity)


@pytest.mark.parametrize(
    ("dtype", "ids", "rows", "word"),
    [
        (torch.float32, 2**31, 100_000, "a float"),
        (torch.float16, 30_000, 30_100, "float16"),
        (torch.bfloat16, 5000, 5100, "bfloat16"),
    ],
)
def test_ids_that_lost_their_low_bits(dtype, ids, rows, word):
    def run(through):
        return grave(fit(nn.Embedding(rows, 2), lambda: through(uniform(ids)()) % rows, steps=20))

    assert f"through {word}" in run(lambda some: some.to(dtype).long())["lost_bits"]
    assert not run(lambda some: some.double().long()) and not run(lambda some: some // 10 * 10)


def test_an_encoder_that_was_fitted_again():
    def run(encode):
        model, random = daily.Model(), np.random.default_rng(0)
        with recviz.track(model, mute="untrained_served") as tracker:
            daily.train(model, steps=100)
            with torch.no_grad():
                for _ in range(10):
                    ids = daily.batch(random, 2000)[0]
                    model(ids | {"item": encode(ids["item"])})
        return grave(tracker.snapshot())

    def refitted(ids, known=torch.arange(5000)[torch.rand(5000) < 0.8]):  # noqa: B008
        return torch.searchsorted(known, ids)

    assert "the ids of 'item'" in run(refitted)["ids_differ"]
    assert not run(torch.clone) and not run(lambda ids: torch.randint_like(ids, 5000))


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("sizes", [[50, 200, 7], [2, 30], [10, 10, 10, 10]])
def test_neighbouring_fields_that_overlap(sizes, given):
    def run(short_by):
        starts = torch.tensor([0, *sizes[:-1]]).cumsum(0) - short_by * torch.arange(len(sizes))
        ids = lambda: torch.stack([torch.randint(n, (64,)) for n in sizes], 1) + starts  # noqa: E731
        fields = {"embedding": sizes} if given else None
        return grave(fit(nn.Embedding(sum(sizes), 2), ids, fields=fields))

    assert f"both reach row {sizes[0] - 1}" in run(1)["fields_overlap"] and not run(0)


@pytest.mark.parametrize("width", [2, 5, 30])
def test_the_columns_of_a_sorted_basket_are_no_fields(width):
    assert not grave(
        fit(nn.Embedding(500, 2), lambda: torch.randint(500, (64, width)).sort().values)
    )


@pytest.mark.parametrize("seeds", [(0, 0, 0), (0, 1, 2)])
def test_every_rank_reading_the_same_batches(seeds, tmp_path):
    model = nn.ModuleDict({"item": nn.Embedding(900, 2), "position": nn.Embedding(64, 2)})

    def work(seed):
        for ids in torch.randint(900, (20, 64), generator=torch.manual_seed(seed)):
            (model["item"](ids) + model["position"](torch.arange(64))).sum().backward()

    for rank, seed in enumerate(seeds):
        simulated.write(
            tmp_path, simulated.logged(model, lambda _, s=seed: work(s)), rank, 3, "finished"
        )
    assert ("same_batches" in grave(recviz.load(tmp_path))) == (len(set(seeds)) == 1)


@pytest.mark.parametrize("init", [nn.init.xavier_uniform_, nn.init.normal_, nn.init.zeros_])
def test_loaded_weights_that_are_overwritten(init):
    def run(*order):
        table = nn.Embedding(3000, 8)
        steps = {"load": lambda: table.load_state_dict({"weight": torch.randn(3000, 8)})}
        steps["init"] = lambda: init(table.weight)
        return grave(fit(table, uniform(3000), steps=5, before=lambda: [steps[s]() for s in order]))

    assert "Load the checkpoint after" in run("load", "init")["overwritten"]
    assert not run("init", "load") and not run("init")


def test_weight_decay_that_shrinks_a_table_to_zero():
    def run(decay):
        model = nn.Embedding(500, 8)
        optimizer = torch.optim.SGD(model.parameters(), 1e-6, weight_decay=decay)
        return grave(fit(model, uniform(500), optimizer, 200))

    assert "weight decay" in run(5e4)["vanishing"] and not run(5e3)


def test_rows_that_explode_to_nan_do_not_look_normal_again():
    table = nn.Embedding(3000, 8)
    run = fit(table, lambda: torch.cat([torch.zeros(300).long(), uniform(3000)()]), steps=90)
    last = run.health().row(-1, named=True)
    assert "non_finite" in grave(run) and last["norm_max"] == np.inf and not last["exact"]
    assert run.health()["norm_max"][-30:].is_sorted()


@pytest.mark.parametrize("seed", range(6))
def test_a_model_that_converges_is_no_error(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(500, 8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recviz.track(model) as tracker:
        for _ in range(150):
            optimizer.zero_grad()
            model(torch.randint(500, (64,))).square().mean().backward()
            optimizer.step()
    assert not grave(tracker.snapshot())


@pytest.mark.parametrize("steps", [1, 2, 5, 30])
def test_a_job_that_crashes_has_not_served(steps, tmp_path):
    model = nn.Embedding(100_000, 2)
    with suppress(RuntimeError), recviz.track(model, log_dir=tmp_path) as tracker:
        for step in range(steps + 1):
            loss = model(uniform(100_000)()).sum()
            if step == steps:
                raise RuntimeError
            loss.backward()
    for run in (recviz.load(tmp_path), tracker.snapshot()):
        assert "untrained_served" not in run.findings()["kind"]


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam])
@pytest.mark.parametrize("std", [1e-4, 0.01])
def test_a_click_model_whose_rows_learn_one_direction_is_healthy(kind, std):
    for seed in range(3):
        tracker = daily.train(daily.Model(std), seed, steps=150, lr=0.005, kind=kind)[1]
        assert set(grave(tracker.snapshot())) <= {"untrained_served"}
