"""One table for many fields, or for several uses; and padding that the model masks itself."""

from collections import Counter

import pytest
import torch
import zoo
from torch import nn

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")
SIZES = {"user": 3000, "item": 1000, "gender": 2, "day": 7}


def examples(sizes, count, power=2):
    sizes = torch.tensor(sizes)
    return (torch.rand(count, len(sizes)) ** power * sizes).long() + sizes.cumsum(0) - sizes


def fit(table, fed):
    optimizer = torch.optim.Adagrad(table.parameters())
    for ids in fed:
        optimizer.zero_grad()
        table(ids).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_fields_equal_a_plain_loop(seed, given, tmp_path):
    torch.manual_seed(seed)
    sizes = torch.randint(2, 400, (3 + 7 * seed,)).tolist()
    table = (nn.EmbeddingBag if seed % 2 else nn.Embedding)(sum(sizes), 4)
    fed, held_out = [examples(sizes, 64) for _ in range(8)], examples(sizes, 200, power=1)
    order = torch.randperm(len(sizes))  # Columns need not come in row order.
    with recviz.track(table, fields={"embedding": sizes} if given else None) as tracker:
        fit(table, [ids[:, order] for ids in fed])
        table.eval()(held_out[:, order])
        live = repr(tracker)
    tracker.snapshot().save(tmp_path)
    run, trained = recviz.load(tmp_path), torch.cat(fed)
    assert live.partition("Warning")[2] == repr(run).partition("Warning")[2]
    every = torch.cat([trained, held_out])
    for column, line in enumerate(run.fields().iter_rows(named=True)):
        cold = ~torch.isin(held_out[:, column], trained[:, column])
        assert line["first_row"] == (
            sum(sizes[:column]) if given or not column else every[:, column].min()
        )
        assert (line["lookups"], line["touched"]) == (len(every), len(every[:, column].unique()))
        assert line["untrained_share"] == cold.sum().item() / len(cold)
        assert given or line["field"] == f"column {order.tolist().index(column)}"
    assert (column + 1, run.fields()["rows"].sum()) == (len(sizes), sum(sizes))


@pytest.mark.parametrize("memory", ["1GB", "200KB"])
def test_cold_users_are_reported_as_such(memory):
    torch.manual_seed(0)
    sizes = [40_000, *[20] * 25]
    table = nn.Embedding(sum(sizes), 2)
    fed, held_out = examples([20_000, *sizes[1:]], 60_000, 1), examples(sizes, 4000, 1)
    fed[:, 1:] += 20_000
    with recviz.track(table, memory=memory) as tracker:
        fit(table, fed.split(2000))
        table.eval()(held_out)
        assert "lookups of the field 'column 0' of 'embedding' hit" in repr(tracker)
    run = tracker.snapshot()
    (line,) = run.findings().filter(severity="warning").iter_rows(named=True)
    wanted = (~torch.isin(held_out[:, 0], fed[:, 0])).float().mean().item()
    assert (line["kind"], line["field"]) == ("untrained_served", "column 0")
    assert line["value"] == pytest.approx(wanted, abs=1e-6 if memory == "1GB" else 0.15)
    assert run.fields()["exact"].all() == (memory == "1GB")


def test_a_hot_row_is_judged_within_its_field():
    table, ids = nn.Embedding(sum(SIZES.values()), 2), examples(list(SIZES.values()), 9000, 1)
    ids[1000:, 1], ids[100:, 2] = 3005, 4000
    with recviz.track(table, fields={"embedding": SIZES}) as tracker:
        table(ids)
    assert tracker.snapshot().findings().select("kind", "field", "row").rows() == [
        ("hot_row", "item", 3005)
    ]


def test_the_heatmap_names_fields_and_can_give_each_the_same_height():
    table, sizes = nn.Embedding(4009, 2), {"<b>user": 3000, "item": 1000, "gender": 2, "day": 7}
    with recviz.track(table, fields={"embedding": sizes}) as tracker:
        table(examples(list(sizes.values()), 100))
    plot = tracker.snapshot().plot
    figure = plot.heatmap(order="field")
    assert figure.layout.yaxis.ticktext == ("&lt;b&gt;user", "item", "gender", "day")
    assert plot.heatmap().layout.yaxis.ticktext[:2] == ("&lt;b&gt;user", "item")
    by_field = Counter()
    for place, band in zip(figure.data[0].y, figure.data[0].customdata, strict=False):
        by_field[int(place)] += band[:, 0].sum()
    assert by_field == dict.fromkeys(range(4), 100)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randint(1000, (64, 20)),
        lambda: torch.arange(50).expand(64, 50),
        lambda: torch.randint(1000, (64, 20)).sort().values,
        lambda: torch.cat([torch.zeros(64, 1).long(), torch.randint(1, 1000, (64, 9))], dim=1),
        lambda: torch.randint(1000, (1, 3)),
        lambda: torch.randint(1000, (64,)),
    ],
    ids=["sequence", "positions", "sorted", "start-token", "one-example", "flat"],
)
def test_other_inputs_have_no_fields(make):
    with recviz.track(table := nn.Embedding(1000, 2)) as tracker:
        for _ in range(5):
            table(make())
    assert tracker.snapshot().fields().is_empty()


def test_columns_that_share_rows_are_one_field():
    ids = torch.cat([torch.randint(100, (200, 1)), torch.randint(100, 200, (200, 5))], dim=1)
    with recviz.track(table := nn.Embedding(200, 2)) as tracker:
        table(ids)
    assert tracker.snapshot().fields().select("field", "lookups").rows() == [
        ("column 0", 200),
        ("columns 1–5", 1000),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {"user": 5}}, "No table is named 'user'"),
        ({"fields": {"embedding": {"a": 6, "b": 6}}}, "12 rows, but it has 10"),
        ({"fields": {"embedding": {"a": 0}}}, "whole number of rows above 0"),
        ({"fields": [5, 5]}, "Give a dict with a table's name"),
        ({"padding": {"embedding": 10}}, "Give one row, from 0 to 9"),
        ({"padding": {"embedding": 2}}, "has padding_idx=1"),
        ({"optimizer": "adam"}, "Give one optimizer"),
    ],
)
def test_bad_options_are_refused_and_leave_no_hook(options, message):
    table = nn.Embedding(10, 2, padding_idx=1)
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        recviz.track(table, **options)
    assert not table._forward_pre_hooks


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(999, 4)

    def loss(self, candidate, history):
        vectors = self.item(history) * (history > 0)[..., None]
        return (self.item(candidate) - vectors.mean(1)).square().mean()

    forward = loss


@pytest.mark.parametrize("through", ["__call__", "loss"])
def test_uses_are_kept_apart_and_padding_is_no_lookup(through):
    model, real = Attention(), 0
    with recviz.track(model, padding={"item": 0}) as tracker:
        for step in range(6):
            history = torch.randint(1, 999, (32, 50)) * (torch.arange(50) < 10 + step)
            getattr(model, through)(torch.randint(1, 999, (32,)), history).backward()
            real += 32 * (10 + step)
    run = tracker.snapshot()
    assert run.features(by_call=True).select("feature", "mean_length").rows() == [
        ("item (call 1)", 12.5),
        ("item (call 2)", 1),
    ]
    assert run.features().select("feature", "lookups").rows() == [("item", real + 192)]
    assert run.tables().select("lookups", "padding").row(0) == (real + 192, 9600 - real)
    assert run.strides().rows() == [("item", 0, 32, 12)] and run.steps == 6


@pytest.mark.parametrize("name", ["ebc", "kernel-fused", "sharded-ebc-row"])
def test_padding_of_a_collection(name, one_rank):
    case, fed = zoo.build(name), zoo.batches(10)
    with recviz.track(case.model, padding={"user": 0}) as tracker:
        for batch in fed:
            case.step(batch)
    run = tracker.snapshot()
    for table, counts in case.counts(fed).items():
        padding = counts.pop(0) if table.endswith("user") else 0
        assert zoo.counts_of(run, table) == counts
        assert run.tables().filter(table=table)["padding"].item() == padding
        assert run.features().filter(table=table)["lookups"].sum() == counts.total()
