"""`ablate`, against replacing rows of a copy by hand; and what it and `masked` leave behind."""

import copy
import io
import random
import signal
import threading
import time
from contextlib import nullcontext
from functools import cache, partial

import clicks
import numpy as np
import pytest
import ranks
import torch
import torch.distributed as dist
import zoo
from PIL import Image, ImageColor
from shell import notebook  # noqa: F401 (a fixture)
from torch import nn

import recviz
from recviz.deploy import Publisher, masked

EDGES = [(0, 0), (1, 1), (2, 4), (5, 19), (20, 99), (100, None)]
HELD_OUT = zoo.batches(4, seed=9, size=4)


def verdicts(worth):
    return dict(worth.tables().select("table", "verdict").rows())


def bits(model):
    state = model.state_dict().values()
    held = (
        [s.tensor for s in v.local_shards()] if hasattr(v, "local_shards") else [v] for v in state
    )
    return [part.reshape(-1).view(torch.uint8).tolist() for parts in held for part in parts]


def replaced(weights, counts, least=0, most=None, span=None):
    """By a plain loop."""
    span = span or range(len(weights))
    total = sum(counts[row] for row in span)
    mean = sum(weights[row].double() * counts[row] for row in span) / total
    rows = [r for r in span if counts[r] >= least and (most is None or counts[r] <= most)]
    result = weights.clone()
    result[rows] = mean.to(weights.dtype)
    return result, len(rows)


@cache
def trained(epochs, seed=0):
    task = clicks.Task(seed)
    return task, task.train(epochs)


def test_gains_and_errors_are_those_of_a_copy_changed_by_hand():
    task, run = trained(3)
    worth = recviz.ablate(task.model, run, task.held_out, task.training)
    lines = worth.tables().to_dicts() + worth.bands(["ad", "device"]).to_dicts()
    assert {(line["min_count"], line["max_count"]) for line in lines[4:]} <= set(EDGES)
    assert sum(line["rows"] for line in lines[4:]) == 20_200
    for line in lines:
        name, twin = line["table"], copy.deepcopy(task.model)
        counts = (3 * task.ids[name][: task.size].bincount(minlength=clicks.ROWS[name])).tolist()
        band = line.get("min_count", 0), line.get("max_count")
        twin[name].weight.data, rows = replaced(twin[name].weight.data, counts, *band)
        with torch.no_grad():
            rise = task.held_out(twin).double() - task.held_out(task.model)
            train_rise = (task.training(twin).double() - task.training(task.model)).mean()
        wanted = rows, 32 * rows, rise.mean(), rise.std() / 8000**0.5, train_rise
        found = [line[key] for key in ("rows", "bytes", "gain", "gain_error", "train_gain")]
        assert found == pytest.approx(list(map(float, wanted)), rel=1e-3, abs=1e-7)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("per_example", [True, False])
def test_verdicts_after_one_epoch_and_after_three(seed, per_example):
    for epochs in (1, 3):
        task, run = trained(epochs, seed)
        losses = task.held_out, task.training
        losses = losses if per_example else [lambda m, f=f: f(m).mean().item() for f in losses]
        worth = recviz.ablate(task.model, run, *losses)
        found = verdicts(worth)
        assert found["ad"] == "needed" and "needed" not in (found["coin"], found["device"])
        assert found["hour"] in ("needed", "no effect")
        assert worth.tables()["gain_error"].null_count() == (0 if per_example else 4)
        assert any("is one number" in note for note in worth.notes) != per_example
    assert found["device"] == "memorised" and "afresh" in worth.advice[0]
    alone = recviz.ablate(task.model, run, task.held_out, tables="device")
    assert verdicts(alone) == {"device": "harmful"} and "train_loss" in alone.advice[0]


@pytest.mark.parametrize("kind", ["number", "shared by all examples", "of each example"])
def test_no_verdict_rests_on_a_noisy_loss(kind):
    task, run = trained(1)
    for seed in range(12):
        noise = np.random.default_rng(seed)

        def loss(model, noise=noise):
            losses = task.held_out(model).numpy()
            if kind == "of each example":
                return losses + noise.normal(0, 0.2, len(losses))
            return (losses.mean() if kind == "number" else losses) + noise.normal(0, 0.002)

        worth = recviz.ablate(task.model, run, loss, tables=["ad", "coin"])
        assert verdicts(worth) == {"ad": "needed", "coin": "no effect"}
        assert 0.0008 < worth.tables()["gain_error"][1] < 0.006
        assert any("between calls on the unchanged model" in note for note in worth.notes)


def test_a_loss_that_shuffles_is_paired_and_training_draws_as_it_would_have():
    task, run = trained(1)
    plain = recviz.ablate(task.model, run, task.held_out).tables()
    state = torch.get_rng_state()
    worth = recviz.ablate(task.model, run, lambda m: task.held_out(m)[torch.randperm(8000)])
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_allclose(worth.tables()["gain_error"], plain["gain_error"], rtol=1e-6)


def test_evaluations_are_one_a_table_and_two_and_bands_wait_until_asked_for():
    task, run = trained(1)
    calls = []
    worth = recviz.ablate(task.model, run, lambda m: calls.append(1) or task.held_out(m))
    assert worth.tables().height == 4 and "ad" in repr(worth) and len(calls) == 6
    bands = worth.bands()
    assert "coin" not in bands["table"] and len(calls) == 6 + 2 + bands.height
    assert worth.bands().equals(bands) and len(calls) == 6 + 2 + bands.height


def test_bands_of_a_model_that_has_trained_on_are_refused():
    task = clicks.Task()
    worth = recviz.ablate(task.model, task.train(0.5), task.held_out)
    task.train(0.5)
    with pytest.raises(RuntimeError, match="model or the data has changed"):
        worth.bands()


def check_case(case, fed, run):
    """The loss reads the weights whole, so the oracle needs no second model."""
    before, counts = case.weights(), case.counts(fed)
    probes = {
        name: torch.rand(len(w), zoo.DIM, generator=torch.manual_seed(1))
        for name, w in before.items()
    }

    def reading(weights):
        return sum((weights[name].double() * probes[name]).sum().item() for name in weights)

    def loss(model):
        case.forward(HELD_OUT[0])
        return reading(case.weights())

    state = bits(case.model)
    worth = recviz.ablate(case.model, run, loss)
    lines = worth.tables().to_dicts() + worth.bands(list(before)).to_dicts()
    assert bits(case.model) == state and case.model.training and len(lines) > 3 * len(before)
    for line in lines:
        name, band = line["table"], (line.get("min_count", 0), line.get("max_count"))
        after, rows = replaced(before[name], counts[name], *band)
        assert (line["rows"], line["bytes"]) == (rows, rows * after[0].nbytes)
        wanted = reading(before | {name: after}) - reading(before)
        assert line["gain"] == pytest.approx(wanted, abs=1e-4)
    return worth.tables().to_dicts()


def tracked(case, fed, **options):
    with recviz.track(case.model, **options) as tracker:
        for batch in fed:
            case.step(batch)
    return tracker.snapshot()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("name", zoo.TRAINED)
def test_every_kind_of_table(name):
    case, fed = zoo.build(name), zoo.batches(6)
    run = tracked(case, fed)
    counts = case.counts(fed)
    case.counts = lambda _: counts
    check_case(case, fed, run)


def on_two_ranks(how, folder):
    case, rank = zoo.sharded(zoo.ebc, how), dist.get_rank()
    each = [zoo.batches(4, seed=seed, size=4) for seed in range(2)]
    own = tracked(case, each[rank], log_dir=folder / how)
    dist.barrier()
    found = [check_case(case, each[0] + each[1], run) for run in (own, recviz.load(folder / how))]
    losses = lambda m: [case.forward(batch) for batch in zoo.batches(5, seed=rank, size=4)]  # noqa: E731
    return found[0] == found[1], recviz.ablate(case.model, own, losses).bands().to_dicts()


def fails_on_one():
    case = zoo.sharded(zoo.ebc, "row")
    run, before, calls = tracked(case, zoo.batches(2)), bits(case.model), []

    def loss(model):
        calls.append(case.forward(HELD_OUT[0]))
        return 1 / (len(calls) != 3 or dist.get_rank())

    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        recviz.ablate(case.model, run, loss)
    return bits(case.model) == before


SHARDINGS = ("table", "column", "row", "data")


def on_each_rank(folder):
    checks = {how: partial(on_two_ranks, how, folder) for how in SHARDINGS}
    return ranks.each({**checks, "fails": fails_on_one})


def test_sharded_over_two_ranks_from_each_ones_snapshot_or_from_the_log(tmp_path):
    results = ranks.run(on_each_rank, tmp_path)
    for how in SHARDINGS:
        first, second = ranks.outcome(results, how)
        assert first == second and first[0]
    assert ranks.outcome(results, "fails") == [True, True]


def test_fields_have_a_line_and_a_mean_each_and_padding_stays():
    model = nn.Embedding(30, 4, padding_idx=0)
    ids = torch.stack([torch.randint(0, 8, (200,)), torch.randint(10, 25, (200,))], 1)
    with recviz.track(model, fields={"embedding": {"user": 10, "item": 20}}) as tracker:
        model(ids).sum().backward()
    before, seen = model.weight.detach().clone(), []
    loss = lambda m: seen.append(m.weight.clone()) or 1.0  # noqa: E731
    frame = recviz.ablate(model, tracker.snapshot(), loss).tables()
    assert frame.select("field", "rows").rows() == [("user", 9), ("item", 20)]
    counts = ids.flatten().bincount(minlength=30).tolist()
    for found, span in zip(seen[2:], (range(1, 10), range(10, 30)), strict=True):
        torch.testing.assert_close(found, replaced(before, counts, span=span)[0])
    chosen = recviz.ablate(model, tracker.snapshot(), loss, tables="item")
    assert chosen.tables()["field"].to_list() == ["item"] and "No table changes" in chosen.advice[0]


def test_sampled_counts_give_the_table_and_its_heavy_rows():
    model, rng = nn.Embedding(400_000, 2), np.random.default_rng(0)
    ids = clicks.zipf(rng, 400_000, 400_000, 0.9)
    model.weight.data[:, 0] = torch.arange(400_000).log1p()
    with recviz.track(model, memory="2MB") as tracker:
        for some in ids.split(20_000):
            model(some).sum().backward()
    run = tracker.snapshot()
    assert run.tables()["row_sample"][0] < 1
    worth = recviz.ablate(model, run, lambda m: m.weight[0, 0] + 1)
    assert worth.tables()["gain"][0] == pytest.approx(ids.log1p().mean().item(), rel=0.03)
    rest, heavy = worth.bands().to_dicts()
    assert heavy["rows"] == pytest.approx(
        (ids.bincount() >= heavy["min_count"]).sum().item(), rel=0.05
    )
    assert (rest["gain"], heavy["gain"]) == (0, worth.tables()["gain"][0])
    assert any("are sampled" in note for note in worth.notes)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.capped, self.free = nn.Embedding(30, 4, max_norm=1.0), nn.Embedding(30, 4)
        self.norm, self.frozen = nn.BatchNorm1d(4), nn.Dropout().eval()

    def forward(self, ids):
        return self.norm(self.capped(ids) * self.free(ids)).square()


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("call", range(4))
def test_the_model_is_left_as_it_was(error, call):
    model, modes = Stateful(), []
    with recviz.track(model) as tracker:
        model(torch.arange(5)).sum().backward()
    model.free.weight.data[-2:] = torch.tensor([[torch.nan], [-0.0]])
    before = bits(model), [module.training for module in model.modules()]

    def loss(model):
        modes.append((model.training, torch.is_grad_enabled()))
        result = model.train()(torch.arange(20))
        if error and len(modes) > call:
            raise error
        return result

    with pytest.raises(error) if error else nullcontext():
        recviz.ablate(model, tracker.snapshot(), loss)
    assert (bits(model), [module.training for module in model.modules()]) == before
    assert set(modes) == {(False, False)}


def test_ctrl_c_while_restoring_loses_nothing(monkeypatch):
    case = zoo.build("bag")
    run, real = tracked(case, zoo.batches(3)), torch.Tensor.copy_
    before = bits(case.model)
    interrupted = lambda *given: (signal.raise_signal(signal.SIGINT), real(*given))[1]  # noqa: E731
    monkeypatch.setattr(torch.Tensor, "copy_", interrupted)
    with pytest.raises(KeyboardInterrupt):
        recviz.ablate(case.model, run, lambda _: case.forward(HELD_OUT[0]))
    monkeypatch.undo()
    assert bits(case.model) == before


@pytest.mark.parametrize("how", ["ablate", "masked"])
@pytest.mark.parametrize("name", ["embedding", "ebc", "fused"])
def test_trackers_and_publishers_see_nothing_even_if_asked_meanwhile(name, how, tmp_path):
    case = zoo.build(name)
    tracker, publisher = recviz.track(case.model), Publisher(case.model, tmp_path)
    deltas = recviz.ModelDeltaTracker(
        case.model, mode=recviz.TrackingMode.EMBEDDING, include_eval=True
    )
    for batch in zoo.batches(3):
        case.step(batch)
    run, _, _ = tracker.snapshot(), publisher.publish(), deltas.get_delta()

    def check():
        now = tracker.snapshot()
        assert now.steps == 3 and now.tables().equals(run.tables()) and not now.notes
        assert all(now.rows(table).equals(run.rows(table)) for table in case.tables)

    def loss(model):
        result = case.forward(HELD_OUT[0])
        tracker.step()
        check()
        assert publisher.publish().rows == 0 and not deltas.get_delta()
        return result

    if how == "ablate":
        assert recviz.ablate(case.model, run, loss).tables()["gain"].abs().min() > 0
    else:
        with masked(case.model, run.prune_plan(2)):
            zeroed = case.weights()
            recviz.ablate(case.model, run, loss)
            assert all(map(torch.equal, zeroed.values(), case.weights().values()))
    check()
    case.step(HELD_OUT[0])
    assert tracker.snapshot().steps == 4 and publisher.publish().rows and deltas.get_delta()


def test_another_thread_that_reads_drift_meanwhile_gets_the_true_one():
    task = clicks.Task(size=4000)
    with recviz.track(task.model) as tracker:
        run, wanted, seen = task.train(1), tracker.snapshot().rows("device"), []
        done = threading.Event()

        def watch():
            while not done.is_set():
                seen.append(tracker.snapshot().rows("device").equals(wanted))

        (watcher := threading.Thread(target=watch)).start()
        try:
            while len(seen) < 20:
                recviz.ablate(task.model, run, lambda _: time.sleep(random.random() / 100) or 1)
        finally:
            done.set()
            watcher.join()
    assert all(seen)


def test_refusals_name_the_cause():
    task, run = trained(1)
    ablate = partial(recviz.ablate, task.model, run)
    sizes = iter(range(5, 50))
    for call, error, text in [
        (lambda: ablate(0.5), TypeError, "Give a function"),
        (lambda: ablate(lambda _: None), TypeError, "returned a NoneType"),
        (lambda: ablate(lambda _: {"auc": 1}), TypeError, "returned a dict"),
        (lambda: ablate(lambda _: []), ValueError, "no losses"),
        (lambda: ablate(lambda _: torch.nan), ValueError, "nan for the model as it is"),
        (lambda: ablate(lambda _: np.ones(next(sizes))), ValueError, "5 losses and then 6"),
        (lambda: ablate(task.held_out, tables=["add"]), KeyError, "Did you mean 'ad'"),
        (lambda: ablate(task.held_out, tables=[]), ValueError, "No table is chosen"),
        (lambda: recviz.ablate(task.model, None, task.held_out), TypeError, "snapshot"),
        (lambda: recviz.ablate(nn.Embedding(3, 2), run, len), ValueError, "no table of that name"),
    ]:
        with pytest.raises(error, match=text):
            call()
    other = clicks.Net()
    other["ad"] = nn.Embedding(201, 8)
    with pytest.raises(ValueError, match="200 × 8 in the Run and 201 × 8"):
        recviz.ablate(other, run, task.held_out)
    case = zoo.build("quantized-ebc")
    with pytest.raises(ValueError, match="it is quantized"):
        recviz.ablate(case.model, tracked(case, zoo.batches(2)), len)


def test_a_table_that_the_run_skipped_is_named():
    task = clicks.Task(size=2000)
    worth = recviz.ablate(task.model, task.train(1, skip="coin"), task.held_out)
    assert "coin" not in verdicts(worth) and "'coin' is left out" in worth.notes[0]


def test_the_picture_has_the_frames_figures_and_names_stay_text(tmp_path):
    task, run = trained(3)
    worth = recviz.ablate(task.model, run, task.held_out, task.training)
    figure, frames = worth.plot(), (worth.tables(), worth.bands("device"))
    for axis, column in (("x", "bytes"), ("x2", "gain"), ("x3", "train_gain")):
        drawn = {x for bar in figure.data if bar.xaxis == axis for x in bar.x}
        assert drawn == {value for frame in frames for value in frame[column]}
    name = "<script>alert(1)</script>"
    model = nn.ModuleDict({name: nn.Embedding(4, 2)})
    with recviz.track(model) as tracker:
        model[name](torch.tensor([1]))
    worth = recviz.ablate(model, tracker.snapshot(), lambda m: m[name].weight.var())
    worth.to_html(tmp_path / "worth.html", title=name)
    page = (tmp_path / "worth.html").read_text()
    assert name not in page and "&lt;script&gt;alert(1)" in page


def test_the_static_picture_has_a_bar_in_each_verdicts_colour(notebook):  # noqa: F811
    task, run = trained(3)
    notebook.shell.user_ns["worth"] = worth = recviz.ablate(
        task.model, run, task.held_out, task.training
    )
    notebook.run("worth").raise_error()
    (png,) = (out["data"]["image/png"] for out in notebook.outputs if "image/png" in out["data"])
    assert [*notebook.outputs[-2]["data"]] == ["image/png"]
    pixels = np.array(Image.open(io.BytesIO(png)))[:-72]  # The legend is below.
    for bars in (bars for bars in worth.plot().data if any(bars.x)):
        assert (pixels == ImageColor.getrgb(bars.marker.color)).all(axis=-1).sum() > 20


@pytest.mark.parametrize(("epochs", "said"), [(0.5, False), (1, False), (1.5, True), (3, True)])
def test_a_second_epoch_over_rare_rows_points_to_ablate(epochs, said):
    found = trained(epochs)[1].findings()
    lines = found.filter(kind="second_epoch")
    assert lines.select("table", "severity").rows() == [("device", "info")] * said
    assert all(
        "recviz.ablate" in line["message"] and 44 <= line["step"] <= 48 for line in lines.to_dicts()
    )
    for message in found.filter(kind="collapse")["message"]:
        assert "regularis" not in message and "decay" not in message


@pytest.mark.parametrize("power", [0.0, 0.7, 1.1])
@pytest.mark.parametrize("lookups", [3000, 10_000, 30_000, 100_000])
def test_fresh_data_is_no_second_epoch_though_ids_come_again(power, lookups):
    model = nn.Embedding(3000, 2)
    with recviz.track(model) as tracker:
        for ids in clicks.zipf(np.random.default_rng(0), 3000, lookups, power).chunk(100):
            model(ids).sum().backward()
    assert "second_epoch" not in tracker.snapshot().findings()["kind"]
