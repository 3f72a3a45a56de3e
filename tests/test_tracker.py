"""Steps, the Tracker's life, bad input and faults."""

import gc
import warnings
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pytest
import switches
import torch
import zoo
from torch import nn, tensor

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(20, 4)
        self.item = nn.Embedding(30, 4)

    def forward(self, row):
        ids = tensor([row])
        return self.user(ids) + self.item(ids) + self.item(ids)


def first_steps(tracker, table="item"):
    return tracker.snapshot().rows(table)["first_step"].to_list()


def test_a_step_is_one_call_until_the_user_steps():
    model = Towers()
    tracker = recviz.track(model)
    assert tracker.snapshot().steps == 0
    model(0), model(1)
    assert (first_steps(tracker), tracker.snapshot().steps) == ([0, 1], 2)
    tracker.step()
    model(2), model(3)
    tracker.step()
    assert (first_steps(tracker), tracker.snapshot().steps) == ([0, 1, 2, 2], 3)


def test_towers_called_without_the_root_get_steps():
    model = Towers()
    tracker = recviz.track(model)
    for row in range(4):
        model.user(tensor([row])), model.item(tensor([row]))
        assert repr(tracker).startswith(f"recviz Tracker: {row + 1} step")
    model(4)
    model.item(tensor([5]))
    assert first_steps(tracker) == [0, 1, 2, 3, 4, 5]


def test_a_failed_call_does_not_stop_the_steps():
    model = Towers()
    tracker = recviz.track(model)
    with pytest.raises(IndexError):
        model(25)
    for row in range(2):
        model.user(tensor([row]))
    assert first_steps(tracker, "user") == [1, 2]
    assert tracker.snapshot().tables()["out_of_range"].to_list() == [1, 0]


def test_a_snapshot_is_frozen_and_reset_starts_over():
    case, fed = zoo.build("ebc"), zoo.batches(8)
    tracker = recviz.track(case.model)
    for batch in fed[:4]:
        case.step(batch)
    early = tracker.snapshot()
    frames = early.rows("item"), early.drift(), early.plot.heatmap("item").to_json()
    case.step(fed[4])
    tracker.snapshot()
    tracker.reset()
    before = case.weights()
    for batch in fed[5:]:
        case.step(batch)
    run = tracker.snapshot()
    assert early.rows("item").equals(frames[0]) and early.drift().equals(frames[1])
    assert early.plot.heatmap("item").to_json() == frames[2]
    assert run.steps == 3
    for table, counts in case.counts(fed[5:]).items():
        assert zoo.counts_of(run, table) == counts
        zoo.assert_drift(run, table, before[table], case.weights()[table])


def test_the_history_of_drift_equals_a_diff_after_each_step():
    case = zoo.build("fused")
    table, fed = "sparse.embedding_bags.item", zoo.batches(40)
    start, wanted = case.weights()[table], []
    with recviz.track(case.model) as tracker:
        for step, batch in enumerate(fed):
            case.step(batch)
            moved = (case.weights()[table] - start).norm(dim=1)[
                list(case.counts(fed[: step + 1])[table])
            ]
            wanted.append(np.quantile(moved.numpy(), [0.5, 0.9, 0.99, 1]))
    history = tracker.snapshot().drift().filter(table=table)
    assert history.height > 10 and history["exact"].all() and history["step"].is_sorted()
    found = history.select("p50", "p90", "p99", "max").to_numpy()
    np.testing.assert_allclose(found, np.array(wanted)[history["step"].to_numpy()], rtol=1e-5)


@pytest.mark.parametrize("name", ["embedding", "ebc", "fused", "sharded-ebc-table"])
def test_detaching_leaves_no_hook_and_frees_the_model(name, one_rank):
    def hooks():
        modules = [
            m
            for m in gc.get_objects()
            if type(m) is not weakref.ProxyType and isinstance(m, nn.Module)
        ]
        return sum(
            len(m._forward_pre_hooks) + len(m._forward_hooks)
            for m in modules
            if hasattr(m, "_forward_hooks")
        )

    case = zoo.build(name)
    gc.collect()
    before = hooks()
    with recviz.track(case.model) as tracker:
        case.step(zoo.batches(1)[0])
        assert hooks() > before
    assert hooks() == before
    run = tracker.snapshot()
    case.step(zoo.batches(1)[0])
    tracker.detach()
    tracker.step()
    assert tracker.snapshot().rows("item").equals(run.rows("item"))
    with pytest.raises(RuntimeError, match="detached"):
        tracker.reset()
    if not name.startswith("sharded"):  # torch.distributed keeps those alive by itself.
        parts = [weakref.ref(module) for module in case.model.modules()]
        del case
        gc.collect()
        assert not any(part() for part in parts)


@pytest.mark.parametrize("memory", ["1GB", "100KB"])
@pytest.mark.parametrize("cast", [torch.float64, torch.bfloat16])
def test_a_model_cast_after_attaching(cast, memory):
    model = nn.Embedding(5000, 8)
    before = model.weight.detach().clone()
    tracker = recviz.track(model, memory=memory)
    model(tensor([1, 2]))
    model.to(cast)
    if memory != "1GB":  # Too large to copy, so row 3 starts from its first lookup.
        before[3] = model.weight[3].detach()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    model(tensor([2, 3])).sum().backward()
    optimizer.step()
    zoo.assert_drift(tracker.snapshot(), "embedding", before, model.weight.detach())


def test_a_model_moved_off_the_meta_device_after_attaching():
    model = nn.Embedding(10, 4, device="meta")
    tracker = recviz.track(model)
    model.to_empty(device="cpu").reset_parameters()
    before = model.weight.detach().clone()
    model(tensor([2, 3]))
    model.weight.data[2:] += 1
    zoo.assert_drift(tracker.snapshot(), "embedding", before, model.weight.detach())


@pytest.mark.parametrize(
    "labels",
    [
        ["a", None, "c"],
        np.array(["a", None, "c"]),
        pl.Series(["a", None, "c"]),
        pd.Series(["c", "a"], index=[2, 0]),
        {2: "c", 0: "a"},
        pl.DataFrame({"row": [2, 0], "label": ["c", "a"]}),
        pd.DataFrame({"row": [2, 1, 0], "label": ["c", None, "a"]}),
    ],
)
def test_labels(labels):
    model = Towers()
    with recviz.track(model, labels={"item": labels}) as tracker:
        for row in range(4):
            model(row)
    assert tracker.snapshot().rows("item")["label"].to_list() == ["a", None, "c", None]
    assert tracker.snapshot().rows("user")["label"].to_list() == [None] * 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"labels": {"itme": []}}, KeyError, "Did you mean 'item'"),
        ({"labels": ["a"]}, TypeError, "Give a dict"),
        ({"labels": {"item": "abc"}}, TypeError, "sequence of names"),
        ({"labels": {"item": {"a": 1}}}, TypeError, "integer row"),
        ({"labels": {"item": {30: "a"}}}, ValueError, "rows are 0 to 29"),
        ({"labels": {"item": pl.DataFrame({"id": [1]})}}, ValueError, "`row` and `label`"),
        (
            {"labels": {"item": pl.DataFrame({"row": [1, 1], "label": ["a", "b"]})}},
            ValueError,
            "twice",
        ),
        ({"skip": ["usr"]}, ValueError, "Did you mean 'user'"),
        ({"skip": ["user", "item"]}, ValueError, "Skip fewer"),
        ({"memory": "lots"}, ValueError, "500MB"),
        ({"memory": -1}, ValueError, "500MB"),
        ({"memory": 100}, ValueError, "at least"),
    ],
)
def test_bad_arguments_name_the_mend_and_attach_nothing(options, error, message):
    model = Towers()
    with pytest.raises(error, match=message):
        recviz.track(model, **options)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_what_is_not_a_model_with_tables():
    with pytest.raises(ValueError, match="Linear has no embedding tables"):
        recviz.track(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="not to a Tensor"):
        recviz.track(torch.ones(3))
    with pytest.raises(KeyError, match="Did you mean 'item'"):
        recviz.track(Towers()).snapshot().rows("items")


@pytest.mark.parametrize("skip", ["tag", ["embedding_bags.tag"], ("sparse.embedding_bags.tag",)])
def test_skip(skip):
    case, fed = zoo.build("ebc"), zoo.batches(2)
    with recviz.track(case.model, skip=skip) as tracker:
        for batch in fed:
            case.step(batch)
    run = tracker.snapshot()
    assert run.tables()["table"].to_list() == list(case.tables)[:2]
    assert set(run.features()["table"]) == set(list(case.tables)[:2])
    assert zoo.counts_of(run, "item") == case.counts(fed)["sparse.embedding_bags.item"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(nn.Embedding(3, 4)),
        lambda: torch.ao.nn.quantized.EmbeddingBag(3, 4),
    ],
)
def test_an_unsupported_module_is_named(make):
    model = nn.ModuleDict({"good": nn.Embedding(3, 4), "odd": make()})
    with pytest.warns(recviz.RecvizWarning, match="'odd' is not tracked"):
        assert "'odd' is not tracked" in repr(recviz.track(model))
    assert recviz.track(model, skip="odd").snapshot().notes == ()
    with pytest.raises(ValueError, match="No table of this"):
        recviz.track(model["odd"])


def test_a_missing_private_attribute_is_named():
    case = zoo.build("fused")
    del case.model.sparse._key_to_tables
    with pytest.raises(ValueError, match=r"this version of TorchRec.*_key_to_tables"):
        recviz.track(case.model)


def test_a_module_replaced_after_attaching_is_named(one_rank):
    case = zoo.ebc()
    tracker = recviz.track(case.model)
    sharded = zoo.sharded(lambda: case, "table")
    with pytest.warns(recviz.RecvizWarning, match="'sparse' was replaced"):
        for batch in zoo.batches(2):
            sharded.step(batch)
    assert not tracker.snapshot().tables()["exact"].any()


def test_a_computed_weight_is_counted_and_never_evaluated():
    model = nn.utils.parametrizations.spectral_norm(nn.Embedding(9, 4))
    state = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.warns(recviz.RecvizWarning, match="Drift of 'embedding' is not measured"):
        tracker = recviz.track(model)
    tracker.snapshot()
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    model(tensor([1]))
    assert tracker.snapshot().rows("embedding").select("count", "drift").rows() == [(1, None)]


def test_non_finite_rows_are_not_hidden():
    model = nn.Embedding(4, 2)
    tracker = recviz.track(model)
    model(tensor([0, 1, 2]))
    model.weight.data[1:3, 0] = tensor([torch.nan, torch.inf])
    live, run = repr(tracker), tracker.snapshot()
    np.testing.assert_equal(run.rows("embedding")["drift"].to_list(), [0, np.nan, np.inf])
    assert np.isnan(run.drift()["max"][-1])
    assert run.findings().filter(kind="non_finite")["message"].item() in live
    assert live.replace("Tracker", "Run", 1) == repr(run)


def test_a_batch_that_the_module_rejects_costs_no_other_batch():
    model = nn.EmbeddingBag(9, 2)
    tracker = recviz.track(model)
    tracker.step()
    model(tensor([1, 2]), tensor([0]))
    for ids, offsets in [(tensor([0.5]), tensor([0])), (tensor([3]), tensor([0, 5]))]:
        with pytest.raises(RuntimeError):
            model(ids, offsets)
    model(tensor([2]), tensor([0]))
    with pytest.warns(recviz.RecvizWarning, match="offsets do not fit"):
        assert zoo.counts_of(tracker.snapshot(), "embedding") == {1: 1, 2: 2}


@pytest.mark.parametrize(
    ("place", "exact"), [("hook", False), ("counting", False), ("drift", True)]
)
@pytest.mark.parametrize("as_error", [False, True])
def test_a_fault_warns_once_and_training_goes_on(place, exact, as_error, monkeypatch, caplog):
    untracked, case, fed = zoo.build("ebc"), zoo.build("ebc"), zoo.batches(9)
    tracker = recviz.track(case.model)
    switches.plant_fault(monkeypatch, place)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error" if as_error else "always", recviz.RecvizWarning)
        assert [case.step(batch) for batch in fed] == [untracked.step(batch) for batch in fed]
        run = tracker.snapshot()
    assert len(caplog.records if as_error else caught) == 1
    assert len(run.notes) == 1 and "ZeroDivisionError: planted" in run.notes[0]
    assert run.tables()["exact"].to_list() == [exact] * 3
    assert run.rows("item")["drift"].null_count() == run.rows("item").height


def test_the_text_summary():
    model = Towers()
    tracker = recviz.track(model)
    model(1), model(2)
    assert repr(tracker).splitlines() == [
        "recviz Tracker: 2 steps, 2 tables",
        "table  rows  touched  lookups  out of range  skew  median drift",
        "user     20        2        2             0   50%             0",
        "item     30        2        4             0   50%             0",
    ]
    assert repr(tracker.snapshot()) == repr(tracker).replace("Tracker", "Run")
