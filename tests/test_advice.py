"""Each piece of advice is followed: its finding goes, and the model still learns."""

from functools import partial

import pytest
import ranks
import torch
import torchrec
import zoo
from torch import nn
from torchrec.modules import mc_embedding_modules, mc_modules

import recviz
from recviz.sparse import dedup

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")
Adagrad, Adam, SGD = torch.optim.Adagrad, torch.optim.Adam, torch.optim.SGD


HEALTHY = partial(Adagrad, lr=0.3)


def skewed(rows=1500, count=128):
    return (torch.rand(count) ** 2 * rows).long()


def with_default(default=7):
    return torch.cat([torch.full((300,), default), skewed()])


def fit(
    rows=1500,
    ids=skewed,
    optimizer=HEALTHY,
    table=None,
    loss=None,
    masks=None,
    held_out=None,
    after=None,
    **options,
):
    """The findings' messages, and whether the loss fell. Each row has a target of its own."""
    torch.manual_seed(0)
    model = nn.Embedding(rows, 16) if table is None else table()
    targets, losses = torch.randn(model.weight.shape), []
    optimizer = optimizer(model.parameters())
    with recviz.track(model, **options) as tracker:
        for _ in range(50):
            batch = ids()
            vectors, wanted = model(batch), targets[batch]
            errors = (vectors - wanted).square().sum(1) if loss is None else loss(vectors, wanted)
            losses.append(errors[batch != (-1 if masks is None else masks)].mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
            if after is not None:
                after(model)
        if held_out is not None:
            model.eval()(held_out())
    found = tracker.snapshot().findings()
    learns = sum(losses[-10:]) < 0.95 * sum(losses[:10])
    return dict(found.select("kind", "message").rows()), bool(learns)


def initialised(zeroed):
    table = nn.Embedding(1500, 16, padding_idx=7)
    nn.init.normal_(table.weight).data[7] *= not zeroed
    return table


def shared_below(ids):
    return torch.where(ids < 1200, ids, 1200)


DECAYED = partial(Adagrad, lr=0.3, weight_decay=0.001)
PADDED = partial(nn.Embedding, 1500, 16, padding_idx=7)
# The kind, words of the advice, the options that give it, and those that follow it.
PLAIN = {
    "no optimizer": (
        "not_learning",
        "Give it to an optimizer",
        {"optimizer": lambda _: SGD([nn.Parameter(torch.ones(1))], 0.1)},
        {},
    ),
    "no rate": ("not_learning", "learning rate is above 0", {"optimizer": partial(SGD, lr=0)}, {}),
    "diverging": ("non_finite", "lower the learning rate", {"optimizer": partial(SGD, lr=1e6)}, {}),
    "momentum": ("moved_without_lookup", "use Adagrad", {"optimizer": partial(Adam, lr=0.1)}, {}),
    "decay": ("moved_without_lookup", "`weight_decay=0`", {"optimizer": DECAYED}, {}),
    "both": ("moved_without_lookup", "and no decay", {"optimizer": torch.optim.AdamW}, {}),
    "default": (
        "hot_row",
        "make it the `padding_idx`",
        {"ids": with_default},
        {"ids": with_default, "table": PADDED, "masks": 7},
    ),
    "second default": (
        "hot_row",
        "send the padding row",
        {"ids": partial(with_default, 8), "table": PADDED, "masks": 7},
        {"ids": with_default, "table": PADDED, "masks": 7},
    ),
    "masked": (
        "hot_row",
        "seems to mask it",
        {"ids": with_default, "masks": 7},
        {"ids": with_default, "masks": 7, "padding": {"embedding": 7}},
    ),
    "leaking mask": (
        "padding_row",
        "Mask it wherever",
        {"ids": with_default, "padding": {"embedding": 7}},
        {"ids": with_default, "padding": {"embedding": 7}, "masks": 7},
    ),
    "overwritten": (
        "padding_row",
        "Zero it after the weights",
        {"ids": with_default, "masks": 7, "table": partial(initialised, False)},
        {"ids": with_default, "masks": 7, "table": partial(initialised, True)},
    ),
    "cold": (
        "untrained_served",
        "one shared row",
        {"rows": 3000, "held_out": lambda: skewed(3000)},
        {
            "ids": lambda: shared_below(skewed()),
            "held_out": lambda: shared_below(skewed(3000, 2000)),
        },
    ),
    "oversized": (
        "unused_rows",
        "renumber its ids",
        {"rows": 150_000, "ids": lambda: skewed() * 100},
        {},
    ),
    "collapsed": (
        "collapse",
        "Add negatives",
        {
            "ids": lambda: torch.randperm(200)[:128],
            "optimizer": partial(SGD, lr=10),
            "loss": lambda vectors, _: (vectors - 1).square().sum(1),
        },
        {
            "ids": lambda: torch.randperm(200)[:128],
            "optimizer": partial(SGD, lr=1),
            "loss": lambda vectors, _: nn.functional.cross_entropy(
                vectors @ vectors.T / 4, torch.arange(128), reduction="none"
            ),
        },
    ),
}


@pytest.mark.parametrize("name", PLAIN)
def test_advice_for_a_plain_table(name):
    kind, words, faulty, mended = PLAIN[name]
    message = fit(**faulty)[0][kind]
    assert words in message and (name != "decay" or "Adagrad" not in message)
    assert fit(**mended) == ({}, True)


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_padding_row_that_a_tied_head_moves(zeroes):
    model = nn.Sequential(nn.Embedding(30, 8, padding_idx=0), nn.Linear(8, 30, bias=False))
    model[1].weight, losses = model[0].weight, []
    optimizer, ids = Adagrad(model.parameters(), 0.3), torch.arange(30)
    with recviz.track(model) as tracker:
        for _ in range(30):
            optimizer.zero_grad()
            losses.append(nn.functional.cross_entropy(model(ids), ids.roll(1)))
            losses[-1].backward()
            optimizer.step()
            model[0].weight.data[0] *= not zeroes
    messages = tracker.snapshot().findings()["message"].to_list()
    assert ["Zero it after each step" in text for text in messages] == [True] * (not zeroes)
    assert losses[-1] < losses[0] / 2


def run_case(case, fed, prepare=lambda batch: batch):
    """The findings' messages, and whether every table moved."""
    before, inputs = case.weights(), case.inputs
    case.optimizer.param_groups[0]["lr"] = 1e-4
    case.inputs = lambda batch: tuple(map(prepare, inputs(batch)))
    with recviz.track(case.model, mute="collapse") as tracker:
        for batch in fed:
            case.step(batch)
    moved = all(not torch.equal(before[name], now) for name, now in case.weights().items())
    return dict(tracker.snapshot().findings().select("kind", "message").rows()), moved


@pytest.mark.parametrize("name", [name for name in zoo.TRAINED if "fp16" not in name])
def test_dedup_is_recommended_only_where_it_works(name, one_rank):
    fed = [{f: bags[:2] * 6 for f, bags in batch.items()} for batch in zoo.batches(30)]
    if "duplication" in run_case(zoo.build(name), fed)[0]:
        found, moved = run_case(zoo.build(name), fed, dedup)
        assert moved and "duplication" not in found
    else:
        assert name not in ("ebc", "sharded-ebc-table", "sharded-ebc-column")


def collection(rows, slots=None):
    torch.manual_seed(0)
    tables = [torchrec.EmbeddingBagConfig(slots or rows, 8, "item", feature_names=["item"])]
    sparse = torchrec.EmbeddingBagCollection(tables)
    if slots is None:
        return zoo.Case(zoo.Net(sparse), {"sparse.embedding_bags.item": ["item"]})
    policy = mc_modules.LFU_EvictionPolicy()
    module = mc_modules.MCHManagedCollisionModule(slots, zoo.CPU, policy, eviction_interval=1)
    remap = mc_modules.ManagedCollisionCollection({"item": module}, tables)
    sparse = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(sparse, remap)
    return zoo.Case(zoo.Net(sparse), {"sparse._embedding_module.embedding_bags.item": ["item"]})


def bags(change=lambda bag: bag, rows=1500, steps=30):
    torch.manual_seed(1)
    return [{"item": [change(b) for b in skewed(rows).view(-1, 4).tolist()]} for _ in range(steps)]


def test_a_default_in_a_collection_is_left_out_of_the_bags():
    message = run_case(collection(1500), bags(lambda bag: bag + [7] * 9))[0]["hot_row"]
    assert "leave it out of the bags" in message and "padding_idx" not in message
    assert run_case(collection(1500), bags()) == ({}, True)


def test_an_overflowing_table_gets_more_slots():
    assert "Raise `zch_size`" in run_case(collection(0, 50), bags())[0]["collision_overflow"]
    assert run_case(collection(0, 1600), bags()) == ({}, True)


def test_an_empty_feature_is_mended():
    assert "Check the job" in run_case(collection(1500), bags(lambda bag: []))[0]["empty_feature"]
    assert run_case(collection(1500), bags()) == ({}, True)


@pytest.mark.parametrize("name", ["embedding", "ebc", "fused", "kernel-fused", "kernel-dense"])
def test_what_is_said_of_a_stray_id_is_what_happens(name):
    case, stray = zoo.build(name), {"uid": [[45]], "iid": [[3]], "seen": [[5]]}
    table = next(iter(case.tables))
    before = case.weights()[table]
    with recviz.track(case.model) as tracker:
        try:
            case.step(stray)
            assert (case.weights()[table] != before).any(1).nonzero().tolist() == [[0]]
            fate = "uses row 0 instead"
        except (IndexError, RuntimeError):
            fate = "raises an error"
    assert fate in tracker.snapshot().findings().filter(kind="out_of_range")["message"].item()
    found, moved = run_case(zoo.build(name), [{**stray, "uid": [[45 % 40]]}])
    assert moved and found == {}


def spread(bag):
    return [row * 7919 % 1500 for row in bag]


# How the table is sharded, what is done to each bag on a rank, and words of the advice.
JOBS = {
    "table": ("table", lambda bag, rank: spread(bag), "Shard that table by rows, or"),
    "table, ranked ids": ("table", lambda bag, rank: bag, "by rows, and hash or shuffle"),
    "row, ranked ids": ("row", lambda bag, rank: bag, "Hash or shuffle the ids"),
    "row, default": ("row", lambda bag, rank: spread(bag) + [7] * 3, "Row 7 alone"),
    "data, uneven": ("data", lambda bag, rank: bag[: 1 + 3 * rank], "equally many ids"),
    "row, stray": (
        "row",
        lambda bag, rank: spread(bag) + [9999] * (bag[0] == 0),
        "a shard's first",
    ),
    "data, apart": ("data", lambda bag, rank: bag, "Broadcast the weights"),
    "row, mended": ("row", lambda bag, rank: spread(bag), None),
    "data, mended": ("data", lambda bag, rank: bag + [7] * (bag[0] > 750), None),
}


def jobs(folder):
    rank = torch.distributed.get_rank()

    def job(name):
        how, change, _ = JOBS[name]
        case = zoo.sharded(partial(collection, 1500), how)
        if name == "data, apart":
            case.model.state_dict()["sparse.embedding_bags.item.weight"].data += rank
        case.optimizer.param_groups[0]["lr"], before = 1e-3, case.weights()
        fields = {"item": {"low": 500, "high": 1000}} if "mended" in name else None
        with recviz.track(case.model, log_dir=folder / name, fields=fields):
            for batch in bags(partial(change, rank=rank), steps=24)[rank::2]:
                case.step(batch)
        return all(not torch.equal(before[table], now) for table, now in case.weights().items())

    return ranks.each({name: partial(job, name) for name in JOBS})


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    return folder, ranks.run(jobs, folder)


@pytest.mark.parametrize("name", JOBS)
def test_advice_for_two_ranks(name, logs):
    assert all(ranks.outcome(logs[1], name))
    run, (_, change, words) = recviz.load(logs[0] / name), JOBS[name]
    messages = run.findings(mute="collapse")["message"].to_list()
    assert [words in message for message in messages] == [True] * bool(words), messages
    if words is None:
        ids = torch.tensor(
            zoo.flat(zoo.flat(b["item"] for b in bags(partial(change, rank=0), steps=24)))
        )
        assert run.fields().select("lookups", "touched").rows() == [
            (len(own), len(own.unique())) for own in (ids[ids < 500], ids[ids >= 500])
        ]
