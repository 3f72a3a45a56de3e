"""Each kind of finding: planted in a real model, and absent from a healthy one."""

from pathlib import Path

import pytest
import switches
import torch
import zoo
from torch import nn, tensor

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")
STEPS = 48


def adagrad(parameters):
    return torch.optim.Adagrad(parameters, 0.05)


def train(ids=None, optimizer=adagrad, rows=1200, every=1, loss=None, after=None, memory="1GB"):
    """By default healthy: skewed ids, each row pulled to a target of its own."""
    torch.manual_seed(0)
    model, targets = nn.ModuleDict({"item": nn.Embedding(rows, 16)}), torch.randn(rows, 16)
    optimizer = optimizer(model.parameters())
    tracker = recviz.track(model, {"item": {0: "<none>"}}, memory=memory)
    for step in range(STEPS):
        batch = (torch.rand(64) ** 2 * 1200).long() if ids is None else ids(step)
        vectors = model["item"](batch)
        ((vectors - targets[batch]).square().sum() if loss is None else loss(vectors)).backward()
        if step % every == every - 1:
            optimizer.step()
            optimizer.zero_grad()
        if after is not None:
            after(step, model["item"])
    return model["item"], tracker


def found(tracker):
    """The findings by kind, of which the live view prints the same errors and warnings."""
    frame = tracker.snapshot().findings()
    assert frame.columns[:4] == ["kind", "table", "severity", "message"]
    grave = [
        f"{severity.capitalize()}: {message}"
        for severity, message in frame.select("severity", "message").rows()
        if severity != "info"
    ]
    live = repr(tracker).splitlines()
    if len(grave) < 3:  # More may be shown as one.
        assert [line for line in live if line.startswith(("Error: ", "Warning: "))] == grave
    return {line["kind"]: line for line in frame.iter_rows(named=True)}


def only(tracker, kind):
    findings = found(tracker)
    assert list(findings) == [kind]
    return findings[kind]


def load_checkpoint(step, table):
    if step == 41:
        table.weight.data.normal_()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.05)},
        {"every": 16},
        {"after": load_checkpoint},
        {"rows": 100_000, "ids": lambda step: torch.randint(0, 100_000, (64,))},
    ],
    ids=["adagrad", "sgd", "accumulating", "checkpoint-loaded", "short-run-of-a-large-table"],
)
def test_a_healthy_model_is_quiet(options):
    table, tracker = train(**options)
    table.eval()(tensor(tracker.snapshot().rows("item")["row"].to_list()[:100]))
    assert found(tracker) == {}


@pytest.mark.parametrize("name", [n for n in zoo.CASES if "managed" not in n])
def test_every_kind_of_healthy_module_is_quiet(name, one_rank):
    case = zoo.build(name)
    with recviz.track(case.model) as tracker:
        for batch in zoo.batches(24):
            case.step(batch)
    # These models pull every row to one point, so they may truly collapse.
    assert set(found(tracker)) <= {"collapse"}


@pytest.mark.parametrize("name", ["fused", "sharded-ebc-table"])
def test_out_of_range(name, one_rank):
    case = zoo.build(name)
    tracker = recviz.track(case.model)
    for _ in range(2):
        case.step({"uid": [[1], [2]], "iid": [[3], [4]], "seen": [[65], [5]]})
    finding = only(tracker, "out_of_range")
    assert (finding["table"], finding["feature"], finding["value"]) == (
        "sparse.embedding_bags.item",
        "seen",
        2,
    )
    assert "rows 0 to 59 but got 2 ids outside them from 'seen', such as 65." in finding["message"]


def test_non_finite():
    def poison(step, table):
        if step == 22:
            table.weight.data[0, 3], table.weight.data[1, 0] = torch.nan, torch.inf

    finding = only(train(after=poison)[1], "non_finite")
    assert (finding["severity"], finding["value"]) == ("error", 2)
    assert (
        "(<none>), 1. That began in step 20 at the earliest, and by step 23" in finding["message"]
    )
    assert (finding["step"], finding["row"]) == (20, 0)


@pytest.mark.parametrize("memory", ["1GB", "1MB"])
@pytest.mark.parametrize("row", [0, 19_999], ids=["hot", "rare"])
def test_the_onset_of_nan_is_never_put_too_late(row, memory):
    torch.manual_seed(0)
    model = nn.EmbeddingBag(20_000, 4, mode="sum", sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with recviz.track(model, memory=memory) as tracker:
        for step in range(100):
            ids, weights = (torch.rand(1024, 1) ** 2 * 19_999).long(), torch.ones(1024, 1)
            if step == 30:
                ids[0], weights[0] = row, torch.nan
            optimizer.zero_grad()
            model(ids, per_sample_weights=weights).sum().backward()
            optimizer.step()
    for finding in tracker.snapshot().findings().filter(kind="non_finite").iter_rows(named=True):
        assert (finding["step"] or 0) <= 30
        assert (finding["step"] is None) == ("cannot be told" in finding["message"])
    if memory == "1GB":
        assert ("by step 31" if row == 0 else "That began in step 30.") in finding["message"]


def test_a_row_that_was_broken_from_the_start_is_not_dated():
    table = nn.Embedding(9, 2)
    table.weight.data[5] = torch.nan
    with recviz.track(table) as tracker:
        for row in range(9):
            table(tensor([row]))
    finding = only(tracker, "non_finite")
    assert finding["step"] is None and "already did when tracking began" in finding["message"]


def test_non_finite_rows_are_counted_where_drift_is_only_sampled():
    table, tracker = train(
        lambda step: torch.arange(step * 250, step * 250 + 250), rows=12_000, memory="1MB"
    )
    table.weight.data[100:110] = torch.nan
    run = tracker.snapshot()
    assert run.rows("item")["drift"].null_count() > 0
    assert run.findings().filter(kind="non_finite")["value"].to_list() == [10]


def test_not_learning():
    table, tracker = train(optimizer=lambda parameters: adagrad([nn.Parameter(torch.ones(1))]))
    assert only(tracker, "not_learning")["value"] == STEPS
    table.requires_grad_(False)
    assert found(tracker) == {}


@pytest.mark.parametrize(
    ("rows", "learning"), [(1200, slice(600, None)), (200_000, slice(100_000, 100_400))]
)
def test_a_partly_frozen_table_is_learning(rows, learning):
    torch.manual_seed(0)
    table, mask = nn.Embedding(rows, 8), torch.zeros(rows, 1)
    mask[learning], optimizer = 1, torch.optim.SGD(table.parameters(), 0.1)
    table.weight.register_hook(lambda gradient: gradient * mask)
    with recviz.track(table) as tracker:
        for step in range(60):
            optimizer.zero_grad()
            table((torch.rand(2048) ** 2 * rows).long()).square().sum().backward()
            optimizer.step()
            assert step % 10 or "Error" not in repr(tracker)
    assert "not_learning" not in found(tracker)


def test_long_accumulation_is_no_failure_to_learn():
    table = nn.Embedding(50, 4)
    optimizer = torch.optim.SGD(table.parameters(), 0.01)
    with recviz.track(table) as tracker:
        for step in range(1, 128):
            table(torch.arange(50)).sum().backward()
            if step % 32 == 0:
                optimizer.step()
            assert step < 32 or "Error" not in repr(tracker)


def test_a_table_that_stops_learning():
    def stop(step, table):
        if step == 11:
            table.weight.register_hook(torch.zeros_like)

    assert only(train(after=stop)[1], "not_learning")["value"] == STEPS - 12


def test_untrained_served():
    table, tracker = train(rows=1400)
    trained = tracker.snapshot().rows("item")["row"].to_list()[:85]
    table.eval()(tensor([*trained, *range(1300, 1315)]))
    finding = only(tracker, "untrained_served")
    assert finding["value"] == 0.15 and "15% of 100 lookups" in finding["message"]


@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [
        (torch.optim.Adam, "Adam's momentum does"),
        (lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9), "SGD's momentum does"),
        (torch.optim.AdamW, "momentum and weight decay do"),
        (
            lambda parameters: torch.optim.SGD(parameters, 0.01, weight_decay=0.01),
            "Weight decay does",
        ),
    ],
)
def test_moved_without_lookup(optimizer, cause):
    finding = only(train(optimizer=optimizer)[1], "moved_without_lookup")
    assert cause in finding["message"] and finding["severity"] == "info"


def test_moved_without_lookup_does_not_lapse_as_epochs_pass():
    table = nn.Embedding(1000, 4)
    optimizer = torch.optim.Adam(table.parameters())
    with recviz.track(table) as tracker:
        for epoch in range(1, 41):
            for batch in torch.randperm(1000).split(50):
                optimizer.zero_grad()
                (table(batch) - 1).square().mean().backward()
                optimizer.step()
            assert epoch % 10 or "moved_without_lookup" in found(tracker)


def test_hot_row():
    findings = found(
        train(lambda step: torch.cat([torch.zeros(48).long(), torch.randint(1, 1200, (16,))]))[1]
    )
    assert set(findings) == {"hot_row"} and findings["hot_row"]["value"] == 0.75
    assert findings["hot_row"]["message"].startswith("Row 0 (<none>) takes 75% of the lookups")


@pytest.mark.parametrize(("rows", "in_use", "hot"), [(10**6, 5, False), (900, 900, True)])
def test_hot_row_goes_by_the_ids_in_use(rows, in_use, hot):
    with recviz.track(table := nn.Embedding(rows, 1)) as tracker:
        table(torch.cat([torch.full((8100,), 3), torch.arange(900) % in_use]))
    assert found(tracker).get("hot_row", {}).get("row") == (3 if hot else None)


def test_muting(tmp_path):
    with recviz.track(table := nn.Embedding(10**5, 8), mute="hot_row") as tracker:
        table(torch.cat([torch.zeros(9000).long(), torch.arange(900).repeat(2)]))
    tracker.snapshot().save(tmp_path)
    run = recviz.load(tmp_path)
    assert run.findings()["kind"].to_list() == ["unused_rows"] and "Warning" not in repr(run)
    assert run.findings(mute=["unused_rows"])["kind"].to_list() == ["hot_row"]
    with pytest.raises(ValueError, match="'hot_rows' is not a kind of finding"):
        run.findings(mute="hot_rows")


def test_unused_rows():
    _, tracker = train(rows=100_000)
    finding = only(tracker, "unused_rows")
    assert finding["value"] == (100_000 - tracker.snapshot().rows("item").height) * 64
    assert finding["severity"] == "info" and "6.34 MB" in finding["message"]


def test_collapse():
    direction = torch.ones(16)
    _, tracker = train(
        lambda step: torch.randperm(200)[:64],
        lambda parameters: torch.optim.SGD(parameters, 0.25),
        loss=lambda vectors: (vectors - direction).square().sum(),
    )
    assert 1 <= only(tracker, "collapse")["value"] < 1.5


def batched(change):
    case = zoo.build("ebc")
    case.optimizer.param_groups[0]["lr"] = 1e-4
    tracker = recviz.track(case.model)
    for step, batch in enumerate(zoo.batches(40, size=12)):
        case.step(batch | change(step, batch))
    return case, tracker


def test_a_feature_that_is_almost_always_empty():
    _, tracker = batched(lambda step, batch: {"uid": [[1] * (step % 4 == 0), *[[]] * 11]})
    finding = only(tracker, "empty_feature")
    assert (finding["feature"], finding["value"]) == ("uid", 470 / 480)


def test_a_feature_that_has_stopped_arriving():
    _, tracker = batched(lambda step, batch: {"iid": [[]] * 12} if step > 24 else {})
    assert (
        "'iid' has had no id for 15 steps, since step 24"
        in only(tracker, "empty_feature")["message"]
    )


def test_evaluating_one_tower_silences_no_feature():
    model = nn.ModuleDict(
        {"user": nn.Embedding(99, 4), "item": nn.Embedding(99, 4)}
    ).requires_grad_(False)
    tracker = recviz.track(model)
    for step in range(60):
        for name in model if step < 20 else ["item"]:
            model.train(step < 20)[name](torch.randperm(99)[:8])
    assert found(tracker) == {}


def test_duplication():
    _, tracker = batched(
        lambda step, batch: {"seen": [[step, 1, 2, 3]] * 6 + [[step, 5, 6, 7]] * 6}
    )
    finding, lookups = (
        only(tracker, "duplication"),
        tracker.snapshot().features().unique("feature")["lookups"].sum(),
    )
    assert finding["value"] == pytest.approx(40 * 40 / lookups)
    assert "'seen' appears about 6.0 times" in finding["message"]


def test_duplication_is_right_where_batches_are_sampled_and_bags_turn_empty():
    case = zoo.build("ebc")
    with recviz.track(case.model) as tracker:
        for step in range(60):
            bags = [[bag, *[1] * 199] for bag in range(20)] * 18 if step < 25 else [[]] * 360
            case.forward({"uid": [[1]] * 360, "iid": [[1]] * 360, "seen": bags})
    assert not tracker.snapshot().features()["duplication_exact"].any()
    assert "'seen' appears about 18.0 times" in found(tracker)["duplication"]["message"]


@pytest.mark.parametrize("distinct_ids", [10, 5000])
def test_collision_overflow(distinct_ids):
    case = zoo.build("managed-ebc")
    case.optimizer.param_groups[0]["lr"] = 1e-4
    tracker = recviz.track(case.model)
    for batch in zoo.batches(
        40, size=6, limits={**zoo.LIMITS, "uid": distinct_ids, "iid": 20, "seen": 20}
    ):
        case.step(batch)
    slots = zoo.flat(zoo.flat(batch["uid"] for batch in case.looked_up))
    if distinct_ids == 10:
        assert found(tracker) == {}
    else:
        assert only(tracker, "collision_overflow")["value"] == slots.count(39) / len(slots)


def test_the_docs_list_every_kind():
    page = Path(__file__).parents[1].joinpath("recviz/analysis/_findings/__init__.py").read_text()
    kinds = switches.kinds_of_finding()
    assert len(kinds) == 28 and all(f"- `{kind}` (" in page for kind in kinds)


def test_not_learning_after_a_checkpoint_was_loaded():
    def load(step, table):
        if step == 3:
            table.weight.data.normal_()

    _, tracker = train(
        optimizer=lambda parameters: adagrad([nn.Parameter(torch.ones(1))]), after=load
    )
    assert only(tracker, "not_learning")["value"] == STEPS - 4


def test_scoring_without_eval_mode_is_not_a_failure_to_learn():
    with torch.no_grad(), recviz.track(table := nn.Embedding(99, 4)) as tracker:
        for _ in range(30):
            table(torch.randperm(99)[:8])
    assert found(tracker) == {}
