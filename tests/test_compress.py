"""`compress`: real sizes, stock modules on the decoded rows, the loss, files and exporting."""

import copy
import json
import random
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import clicks
import numpy as np
import pytest
import safetensors.torch
import torch
import torchrec
import zoo
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import recviz
from recviz.deploy import compress, export, load_compressed, load_pruned, save_pruned, shrink
from recviz.sparse import dedup, to_kjt

sys.path.insert(0, str(Path(__file__).parents[1] / "notebooks"))
import grocery
import grocery_clicks
from grocery_model import Recommender

SAMPLE = Path(__file__).parent / "samples/compressed-v1.safetensors"


def held(model):
    """The bytes of all memory that its tensors keep."""
    storages = [each.untyped_storage() for each in (*model.parameters(), *model.buffers())]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@cache
def trained():
    task = clicks.Task()
    return task, task.train(1)


def skewed(table, seed=0, lookups=20_000, **options):
    """A Run of a bare table, and a loss: how far some lookups have moved."""
    rng = np.random.default_rng(seed)
    order, rows = torch.tensor(rng.permutation(table.num_embeddings)), table.num_embeddings
    ids, later = (order[clicks.zipf(rng, rows, size, 1.0)][:, None] for size in (lookups, 2000))
    with recviz.track(table, **options) as tracker, torch.no_grad():
        table(ids)
    with torch.no_grad():
        wanted = copy.deepcopy(table)(later).double()
    return tracker.snapshot(), lambda model: (model(later) - wanted).flatten(1).square().sum(1) + 1


@pytest.mark.parametrize("seed", range(8))
def test_a_size_is_real_and_never_exceeded_and_the_least_is_named(seed, tmp_path):
    rng = random.Random(seed)
    rows, dim = rng.choice([2, 65, 1000, 5003]), rng.choice([1, 3, 8, 20])
    table = nn.Embedding(rows, dim, padding_idx=rng.choice([None, 0, rows - 1]))
    table.to(rng.choice([torch.float32, torch.float16, torch.bfloat16, torch.float64]))
    run, loss = skewed(table, seed)
    with pytest.raises(ValueError, match=r"Give size=\d+ or more") as caught:
        compress(table, run, loss, size=1)
    least = int(str(caught.value).split("size=")[-1].split()[0])
    with pytest.raises(ValueError, match="at least"):
        compress(table, run, loss, size=least - 1)
    losses = []
    for size in (least, rng.randint(least, max(least, held(table) // 3)), held(table)):
        small = compress(table, run, loss, size=size)
        small.save(tmp_path / "small")
        stored = safetensors.torch.load_file(tmp_path / "small").values()
        served = load_compressed(copy.deepcopy(table).to("meta"), tmp_path / "small")
        sizes = held(small.model), held(served), sum(each.nbytes for each in stored)
        assert set(sizes) == {small.bytes, small.tables()["bytes"].sum()} and small.bytes <= size
        assert small.loss == pytest.approx(loss(small.model).mean().item())
        assert torch.equal(served(torch.arange(rows)), small.model(torch.arange(rows)))
        losses.append(small.loss)
    assert losses[0] >= losses[1] >= losses[2] == pytest.approx(1, abs=2e-3)


def test_with_room_every_row_comes_back_and_with_less_hot_rows_keep_more():
    table = nn.Embedding(5003, 16)
    run, loss = skewed(table)
    counts = torch.zeros(5003)
    counts[run.rows("embedding")["row"].to_torch()] = (
        run.rows("embedding")["count"].to_torch().float()
    )
    for size, least, most in ((0.3, 1, 0.05), (0.04, 100, 0.25)):
        small = compress(table, run, loss, size=size)
        errors = (small.model(torch.arange(5003)) - table.weight).square().mean(dim=1).sqrt()
        assert errors[counts >= least].max() < most
    bands = small.bands()
    assert bands["rows"].sum() == 5003 and bands["bits"][0] < bands["bits"][-1]
    for low, high, rows in bands.select("min_count", "max_count", "rows").rows():
        assert ((counts >= low) & (counts <= (np.inf if high is None else high))).sum() == rows


def test_the_bytes_go_to_the_table_that_matters_and_the_model_is_untouched():
    task, run = trained()
    before = copy.deepcopy(task.model.state_dict())
    small = compress(task.model, run, task.held_out, size="12KB")
    assert small.loss < small.loss_before + 0.001 and small.bytes <= 12_000
    sizes = dict(small.tables().select("table", "bytes").rows())
    assert sizes["ad"] / 200 > 10 * sizes["device"] / 20_000
    assert all(map(torch.equal, before.values(), task.model.state_dict().values()))
    assert task.model.training and not small.model.training
    assert small.model["top"][0].weight.data_ptr() != task.model["top"][0].weight.data_ptr()


def test_a_tolerance_is_kept_and_a_looser_one_gives_a_smaller_model():
    table = nn.Embedding(3000, 8)
    run, loss = skewed(table)
    sizes = []
    for tolerance in (0, 1.0, 4.0):
        small = compress(table, run, loss, tolerance=tolerance)
        assert loss(small.model).mean() <= 1 + tolerance
        sizes.append(small.bytes)
    assert held(table) == sizes[0] > 5 * sizes[1] > 5 * sizes[2]
    assert compress(table, run, loss, size=int(0.85 * sizes[1])).loss > 2


@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("mode", ["single", "sum", "mean", "max"])
def test_lookups_are_those_of_torchs_module_on_the_decoded_rows(mode, padding):
    kind = nn.Embedding if mode == "single" else partial(nn.EmbeddingBag, mode=mode)
    ids = torch.tensor([3, 0, 999, 3, 7, 7, 3, 500])
    for last in (False, True) if mode != "single" else (None,):
        table = kind(
            1000, 6, padding_idx=padding, **({} if last is None else {"include_last_offset": last})
        )
        table.weight.data[3] = 5
        small = compress(table, *skewed(table), size=0.15).model
        table.weight.data = small.weight
        assert padding is None or (small.weight[3] == 5).all()
        calls = [(ids.view(2, 4),), (ids.int().view(8, 1),)]
        if last is None:
            calls += [(ids[0],), (ids[:0],), (ids.view(2, 2, 2).permute(2, 0, 1),)]
        else:
            offsets = torch.tensor([0, 1, 1, 4] + [8] * last)
            calls += [(ids, offsets), (ids.int(), offsets.int()), (ids[:0], offsets * 0)]
            calls += [(ids, offsets, torch.rand(8))] * (mode == "sum")
        for call in calls:
            torch.testing.assert_close(small(*call), table(*call))
        for wrong in (-1, 1000):
            with pytest.raises(RuntimeError, match="out of range for a table of 1000 rows"):
                small(torch.tensor([[wrong]]))


KINDS = {
    name: make for name, make in zoo.TRAINED.items() if not name.startswith(("kernel", "sharded"))
} | {"ebc-mean": partial(zoo.ebc, pooling=torchrec.PoolingType.MEAN)}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_model_and_its_file(name, tmp_path, monkeypatch):
    monkeypatch.setattr(zoo, "ROWS", {name: 10 * rows for name, rows in zoo.ROWS.items()})
    case, fed = KINDS[name](), zoo.batches(4, seed=1)
    with recviz.track(case.model) as tracker:
        for batch in zoo.batches(20):
            case.step(batch)
    outputs = lambda model: torch.stack([model(*case.inputs(batch)) for batch in fed])  # noqa: E731
    small = compress(case.model, tracker.snapshot(), outputs, size=0.2)
    assert small.bands()["table"].n_unique() == len(case.tables)
    small.save(tmp_path / "small")
    with torch.no_grad():
        for table in case.tables:
            case.model.state_dict()[f"{table}.weight"].copy_(
                small.model.get_submodule(table).weight
            )
        wanted = outputs(case.model.eval())
    torch.testing.assert_close(outputs(small.model), wanted, rtol=2e-3, atol=0)
    blank = KINDS[name]().model
    served = load_compressed(
        blank if name.startswith(("fused", "managed")) else blank.to("meta"), tmp_path / "small"
    )
    assert torch.equal(outputs(served), outputs(small.model))


class Hashed(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids % self.num_embeddings)


class Mixed(nn.Module):
    """Every way to share a table."""

    def __init__(self):
        super().__init__()
        self.item, self.bag = nn.Embedding(2000, 8), nn.EmbeddingBag(2000, 8)
        self.again, self.bag.weight = self.item, self.item.weight
        self.word, self.out = nn.Embedding(50, 8), nn.Linear(8, 50)
        self.out.weight = self.word.weight
        self.scored, self.hashed = nn.Embedding(40, 8), Hashed(30, 8)
        self.capped = nn.Embedding(2000, 8, max_norm=1.0)
        self.register_buffer("scale", torch.rand(8), persistent=False)

    def forward(self, ids):
        mixed = self.item(ids) + self.again(ids) + self.bag(ids[:, None]) + self.word(ids % 50)
        mixed = (mixed + self.hashed(ids) + self.capped(ids)) * self.scale
        return self.out(mixed).mean(1) + (mixed @ self.scored.weight.T).mean(1)


def mixed():
    model, ids = Mixed(), clicks.zipf(np.random.default_rng(0), 2000, 4000, 1.0)
    with recviz.track(model) as tracker:
        model(ids).sum().backward()
    wanted = model(ids).detach()
    return model, tracker.snapshot(), lambda m: (m(ids) - wanted).square() + 1, ids


def test_shared_tables_are_stored_once_and_tied_ones_stay_whole(tmp_path):
    model, run, loss, ids = mixed()
    small = compress(model, run, loss, size=0.25)
    kept = dict(small.tables().select("table", "kept").rows())
    assert list(kept) == ["item", "word", "scored", "hashed", "capped"]
    assert "another kind of layer" in kept["word"] and "without a lookup" in kept["scored"]
    assert "`forward` of its own" in kept["hashed"] and len(small.notes) == 3
    assert small.loss < 1.01 and small.model.capped.weight.norm(dim=1).max() < 1.5
    small.save(tmp_path / "small")
    with torch.device("meta"):
        served = load_compressed(Mixed(), tmp_path / "small")
    assert torch.equal(served(ids), small.model(ids)) and served.out.weight is served.word.weight
    assert held(served) == held(small.model) == small.bytes + 4 * (50 + 8)
    with pytest.raises(ValueError, match="'word' stays whole"):
        compress(model, run, loss, size="1KB")


def test_hooks_go_along_but_not_a_trackers_and_reading_all_rows_is_noted():
    table = nn.Embedding(1000, 4)
    table.register_forward_pre_hook(lambda _, ids: ids[0] % 1000)
    run, _ = skewed(table)
    with recviz.track(table) as tracker:
        small = compress(table, run, lambda m: (m.weight - table.weight.data).abs(), size=0.3)
        assert torch.equal(small.model(torch.tensor([1007])), small.model.weight[[7]])
    assert tracker.snapshot().steps == 0 and "decodes all of it" in small.notes[0]


def test_a_compressed_model_can_be_tracked_in_serving():
    table = nn.EmbeddingBag(1000, 4)
    small = compress(table, *skewed(table), size=0.2).model
    with recviz.track(small) as tracker:
        small(torch.tensor([[5, 5], [999, 5]]))
    run = tracker.snapshot()
    assert (
        zoo.counts_of(run, "embedding", "eval_count") == {5: 3, 999: 1} and run.tables()["exact"][0]
    )
    with pytest.raises(ValueError, match="it is compressed"):
        compress(small, run, len)


def test_sampled_counts_do():
    table = nn.Embedding(300_000, 4)
    run, loss = skewed(table, lookups=600_000, memory="1MB")
    small = compress(table, run, loss, size=0.03)
    assert run.tables()["row_sample"][0] < 1 and small.loss < 3.5 and "sampled" in small.notes[0]


@pytest.mark.usefixtures("one_rank")
def test_refusals_name_the_cause():
    task, run = trained()
    for options, text in [
        ({"size": 0.1, "tolerance": 0.1}, "not both"),
        ({"size": 2.5}, "a share"),
        ({"size": "tiny"}, "not a size"),
        ({"size": True}, "is a bool"),
        ({"tolerance": -1}, "0 or more"),
    ]:
        with pytest.raises((ValueError, TypeError), match=text):
            compress(task.model, run, task.held_out, **options)
    for name in ("sharded-ebc-row", "kernel-fused", "quantized-ebc"):
        with pytest.raises(ValueError, match="plain float collections"):
            compress(zoo.build(name).model, run, len)
    table = nn.Embedding(100, 4)
    run, loss = skewed(table)
    table.weight.data[5] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        compress(table, run, loss)


def test_loading_refuses_other_models_and_other_files(tmp_path):
    task, run = trained()
    compress(task.model, run, task.held_out, size="12KB").save(path := tmp_path / "small")
    for change, text in [
        ({"device": nn.Embedding(20_001, 8)}, r"'device' is \(20000, 8\) in the file"),
        ({"device": nn.Embedding(20_000, 8, padding_idx=0)}, "with padding row 0"),
        ({"top": nn.Linear(32, 1)}, "only the model has 'top.weight'"),
    ]:
        (other := clicks.Net()).update(change)
        with pytest.raises(ValueError, match=text):
            load_compressed(other, path)
    data = path.read_bytes()
    for damaged, text in [
        (data[:-9], "truncated"),
        (data[:-1] + bytes([data[-1] ^ 1]), "SHA-256"),
        (data.replace(b'version\\": 1', b'version\\": 9'), "Upgrade recviz"),
        ((SAMPLE.parent / "pruned-v1.safetensors").read_bytes(), "no compressed model"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=text):
            load_compressed(clicks.Net(), path)


def sample_model():
    return nn.Sequential(nn.Embedding(1500, 6, padding_idx=1), nn.Linear(6, 1))


def test_the_frozen_file_opens_as_its_format_is_described():
    with safetensors.safe_open(SAMPLE, "np") as file:
        facts = json.loads(file.metadata()["recviz.compressed"])["tables"]["0"]
        own = {key.split("/")[-1]: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    bits, wanted = facts["tier_bits"], []
    for row in range(1500):
        block, place = divmod(row, 64 // bits)
        word = int(own["tiers"][block]) % 2**64
        tier, before = word >> place * bits & 2**bits - 1, word % 2 ** (place * bits)
        start = own["starts"][block] + place * facts["first_width"]
        start += sum(int(own["extra_bytes"][octet]) for octet in before.to_bytes(8, "little"))
        codes = own["codes"][start + own["byte_at"][tier]] & own["masks"][tier]
        wanted.append(own["means"][tier] + codes * own["steps"][tier] @ own["basis"])
    wanted[1] = own["padding"][0]
    scores = np.array(wanted) @ own["1.weight"].T + own["1.bias"]
    found = load_compressed(sample_model().to("meta"), SAMPLE)(torch.arange(1500))
    assert len(np.unique(scores)) > 300
    np.testing.assert_allclose(found, scores, atol=1e-5)


RUN_ALONE = """
import sys, torch
sys.modules["recviz"] = None
program, (ids, wanted) = torch.export.load(sys.argv[1]), torch.load(sys.argv[2])
torch.testing.assert_close(program.module()(ids), wanted)
"""


def test_it_is_exported_with_stock_operators_and_compiled_whole(tmp_path):
    model, run, loss, ids = mixed()
    small = compress(model, run, loss, size=0.1).model
    program = torch.export.export(small, (ids[:9],), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    torch.export.save(program, tmp_path / "small.pt2")
    torch.save((ids, small(ids)), tmp_path / "wanted")
    subprocess.run(
        [sys.executable, "-c", RUN_ALONE, tmp_path / "small.pt2", tmp_path / "wanted"], check=True
    )
    compiled = torch.compile(small, fullgraph=True, backend="aot_eager")
    for size in (9, 500):
        torch.testing.assert_close(compiled(ids[:size]), small(ids[:size]))


def test_a_torchrec_model_is_exported_and_compiled(monkeypatch):
    monkeypatch.setattr(zoo, "ROWS", {name: 10 * rows for name, rows in zoo.ROWS.items()})
    case, (first, second) = zoo.build("ebc"), zoo.batches(2, seed=3)
    with recviz.track(case.model) as tracker:
        case.step(first)
    small = compress(case.model, tracker.snapshot(), lambda m: m(zoo.kjt(first)), size=0.2).model
    program = export(small, (zoo.kjt(first),))
    assert "recviz" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    for other in (program.module(), torch.compile(small, backend="aot_eager")):
        torch.testing.assert_close(other(zoo.kjt(second)), small(zoo.kjt(second)))


def test_the_picture_adds_up_to_the_sizes(tmp_path):
    model, run, loss, _ = mixed()
    small = compress(model, run, loss, size=0.1)
    drawn = [sum(sum(bar.x) for bar in small.plot().data if bar.xaxis == x) for x in ("x", "x2")]
    assert drawn == pytest.approx([small.bytes_before, small.bytes])
    small.to_html(tmp_path / "small.html")
    assert "kept whole" in (tmp_path / "small.html").read_text() and "capped" in repr(small)


class TorchRecClicks(grocery_clicks.ClickModel):
    def __init__(self, rows):
        super().__init__(dict.fromkeys(rows, 1))
        near_zero = partial(nn.init.normal_, std=0.01)
        self.tables = torchrec.EmbeddingBagCollection(
            [
                torchrec.EmbeddingBagConfig(n, 16, name, init_fn=near_zero)
                for name, n in rows.items()
            ]
        )
        for table in self.tables.embedding_bags.values():
            table.sparse = True

    def forward(self, ids):
        values = torch.cat(list(ids.values()))
        batch = torchrec.KeyedJaggedTensor(list(ids), values, lengths=torch.ones_like(values))
        return self.top(self.tables(batch).values())[:, 0]


@pytest.fixture(scope="module")
def grocery_data():
    return grocery_clicks.load(households=800)


@pytest.mark.parametrize("kind", [grocery_clicks.ClickModel, TorchRecClicks])
def test_the_grocery_click_model_keeps_its_auc(kind, grocery_data):
    rows, training, validation, test = grocery_data
    model = kind(rows)
    with recviz.track(model) as tracker:
        grocery_clicks.train(model, grocery_clicks.adagrad(model), training, seed=0)
    whole = test.auc(model)
    for share, most in ((1 / 10, 0.001), (1 / 30, 0.003)):
        small = compress(model, tracker.snapshot(), validation.losses, size=share)
        print(kind.__name__, small.bytes_before, small.bytes, whole, test.auc(small.model))
        assert held(small.model.tables) <= share * held(model.tables)
        assert whole > 0.75 and test.auc(small.model) >= whole - most


def test_a_dot_product_model_does_better_than_pruned_to_int4(tmp_path):
    data = grocery.load(households=300)
    model = Recommender(data.rows)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=0.1, fused=True)

    def losses(model, frame):
        logits = model(dedup(to_kjt(frame, grocery.FEATURES)))
        return binary_cross_entropy_with_logits(logits, frame["label"].to_torch(), reduction="none")

    with recviz.track(model) as tracker:
        for frame in data.train.batches(4096):
            optimizer.zero_grad()
            losses(model, frame).sum().backward()
            optimizer.step()
    run, december = tracker.snapshot(), next(data.held_out.batches(10**6))
    first, second = december[: december.height // 2], december[december.height // 2 :]
    for share in (0.01, 0.05, 0.2):
        plan = run.prune_plan({"product": share})
        save_pruned(model, plan, tmp_path / "pruned")
        pruned = shrink(model, plan.num_rows_post_pruning, "int4")
        load_pruned(pruned, tmp_path / "pruned")
        size = 20 * sum(plan.num_rows_post_pruning.values()) + 4 * data.rows["product"]
        small = compress(model, run, partial(losses, frame=first), size=size)
        assert losses(small.model, second).mean() <= losses(pruned, second).mean()
