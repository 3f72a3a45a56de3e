"""Shrunk models, against the float model under `masked`."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torchrec
import zoo
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen as Kernel,
)
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType
from torchrec.distributed import global_settings
from torchrec.distributed.quant_embeddingbag import ShardedQuantEmbeddingBagCollection
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import recviz
from recviz.deploy import load_pruned, masked, save_pruned, shrink
from recviz.sparse import dedup

SAMPLE = Path(__file__).parent / "samples/pruned-v1.safetensors"
# Every id of every feature, then bags of several ids and of none.
BATCH = {
    feature: [[i % rows] for i in range(60)] + zoo.batches(1, size=20)[0][feature]
    for feature, rows in zoo.LIMITS.items()
}
both = pytest.mark.parametrize("shard", [False, True], ids=["unsharded", "sharded"])


def collection(device=None):
    """Mean, sum and mean pooling, which quantized collections regroup."""
    configs = zoo.configs(weight_init_min=-1, weight_init_max=1)
    configs[0].pooling = configs[2].pooling = PoolingType.MEAN
    return EmbeddingBagCollection(configs, device=device)


class Towers(nn.Module):
    """One table name in two modules, beside every other kind of state."""

    def __init__(self, device="cpu"):
        super().__init__()
        with torch.device(device):
            self.left = collection(torch.device(device))
            table = EmbeddingBagConfig(64, 4, "item", feature_names=["iid"])
            self.right = EmbeddingBagCollection([table], device=torch.device(device))
            self.plain = nn.Embedding(3, 2)
            self.head = nn.Sequential(nn.Linear(36, 2), nn.BatchNorm1d(2), nn.Dropout())
            self.register_buffer("offset", torch.randn(2), persistent=False)

    def forward(self, batch):
        pooled = torch.cat([self.left(batch).values(), self.right(batch).values()], dim=1)
        return self.head(pooled) + self.offset + self.plain.weight[1]


def planned(model, keep=0.3, weighted=False):
    with recviz.track(model) as tracker, torch.no_grad():
        for batch in zoo.batches(4):
            model(zoo.kjt(batch, weighted=weighted))
    model.eval()
    return tracker.snapshot().prune_plan(keep)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pruned.safetensors"


def serve(model, plan, path, *options):
    save_pruned(model, plan, path)
    served = shrink(model, plan.num_rows_post_pruning, *options)
    load_pruned(served, path)
    return served


def kernels(served):
    return [module for module in served.modules() if isinstance(module, Kernel)]


def assert_close(got, wanted, atol):
    assert got.keys() == wanted.keys()
    torch.testing.assert_close(got.values(), wanted.values(), atol=atol, rtol=0)


# Weights span 2, rounding loses half a step, and a bag sums up to 4 of them.
@pytest.mark.parametrize(
    ("dtype", "atol", "row_bytes"), [("int8", 0.02, 12), ("int4", 0.28, 8), ("fp16", 0.002, 16)]
)
@both
def test_a_root_collection_matches_masked_with_smaller_tables(dtype, atol, row_bytes, shard, path):
    model = collection()
    plan = planned(model, {"user": 9, "item": 0.3})
    served = serve(model, plan, path, dtype, shard)
    whole = model(zoo.kjt(BATCH))
    with masked(model, plan):
        wanted = model(zoo.kjt(BATCH))
    assert (whole.values() - wanted.values()).abs().max() > 0.9
    reordered = {"extra": BATCH["uid"], **dict(reversed(BATCH.items()))}
    for batch in zoo.kjt(BATCH), zoo.kjt(reordered, torch.int32), dedup(zoo.kjt(BATCH)):
        ids = batch.values().clone()
        assert_close(served(batch), wanted, atol)
        assert torch.equal(batch.values(), ids)
    assert not served(zoo.kjt({feature: [[], []] for feature in BATCH})).values().any()
    assert isinstance(served, ShardedQuantEmbeddingBagCollection) == shard
    stored = {
        spec[0]: tuple(rows.shape)
        for kernel in kernels(served)
        for spec, (rows, _) in zip(
            kernel.embedding_specs, kernel.split_embedding_weights(False), strict=True
        )
    }
    assert stored == {"user": (9, row_bytes), "item": (18, row_bytes), "tag": (70, row_bytes)}
    assert sum(b.nbytes for n, b in served.named_buffers() if "remapping_" in n) == 4 * (40 + 60)


def processed_by_dict():
    inner = EmbeddingBagCollection(zoo.configs(features=zoo.OWN_FEATURES), is_weighted=True)
    processors = {feature: PositionWeightedModule(4) for feature in zoo.LIMITS}
    return zoo.Case(zoo.Net(FeatureProcessedEmbeddingBagCollection(inner, processors)), {})


KINDS = {
    **{
        name: (zoo.CASES[name], zoo.CASES[name])
        for name in ("ebc-int32-weighted", "ebc-fp16", "fused", "feature-processed")
    },
    "processor-dict": (processed_by_dict, processed_by_dict),
    "trained-sharded": (zoo.CASES["sharded-feature-processed"], zoo.feature_processed),
}


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("kind", KINDS)
@both
def test_other_collections(kind, shard, path):
    trained, blank = (make() for make in KINDS[kind])
    with recviz.track(trained.model) as tracker:
        for batch in zoo.batches(3):
            trained.step(batch)
    plan = tracker.snapshot().prune_plan(0.3)
    save_pruned(trained.model, plan, path)
    served = shrink(blank.model, plan.num_rows_post_pruning, "fp16", shard)
    load_pruned(served, path)
    (batch,) = trained.inputs(BATCH)
    with masked(trained.model, plan), torch.no_grad():
        wanted = getattr(trained.model, "module", trained.model).sparse(batch)
        assert_close(served.sparse(batch), wanted, 0.01)
    assert served.scale == trained.model.state_dict()["scale"] != 0.5


def test_managed_collision_slots_are_pruned(path):
    case = zoo.build("managed-ebc")
    with recviz.track(case.model) as tracker:
        for batch in zoo.batches(4):
            case.step(batch)
    plan = tracker.snapshot().prune_plan(5)
    served = serve(case.model.eval(), plan, path, "fp16")
    with masked(case.model, plan):
        wanted = case.model.sparse(*case.inputs(BATCH))[0]
    assert_close(served.sparse(*case.inputs(BATCH))[0], wanted, 0.01)


@pytest.mark.parametrize("where", ["~/deep/pruned", "memory://pruned/model"])
def test_a_tilde_and_a_url(where, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path)), monkeypatch.chdir(tmp_path)
    model = Towers()
    plan = planned(model, TOWERS)
    states = [serve(model, plan, path).state_dict() for path in (where, tmp_path / "plain")]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert {path.name for path in tmp_path.iterdir()} <= {"deep", "plain"}


TOWERS = {"left.embedding_bags.item": 0.3, "right.embedding_bags.item": 7, "user": 5}


def test_a_meta_model_is_served_in_a_fresh_process(path):
    model = Towers()
    plan = planned(model, TOWERS)
    save_pruned(model, plan, path)
    script = f"""
import json, test_prune_serve as t
outputs = []
for shard in False, True:
    served = t.shrink(t.Towers("meta"), {plan.num_rows_post_pruning}, "int8", shard)
    t.load_pruned(served, {str(path)!r})
    outputs.append(served(t.zoo.kjt(t.BATCH)).tolist())
print(json.dumps(outputs))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent)
    with masked(model, plan):
        wanted = model(zoo.kjt(BATCH))
    assert not torch.allclose(model(zoo.kjt(BATCH)), wanted, atol=0.2)
    for output in json.loads(printed.splitlines()[-1]):
        torch.testing.assert_close(torch.tensor(output), wanted, atol=0.02, rtol=0)


@both
@pytest.mark.parametrize("setting", [False, True])
def test_shrinking_changes_nothing_else(shard, setting, path, monkeypatch):
    monkeypatch.setattr(global_settings, "PROPOGATE_DEVICE", setting)
    model = Towers()
    plan = planned(model, TOWERS)
    state, text = copy.deepcopy(model.state_dict()), repr(model)
    configs = [dict(vars(config)) for config in model.left.embedding_bag_configs()]
    random = torch.get_rng_state()
    served = serve(model.train(), plan, path, "int8", shard)
    served(zoo.kjt(BATCH))
    served.head[0].weight.zero_()
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert [vars(config) for config in model.left.embedding_bag_configs()] == configs
    assert repr(model) == text and model.training and not served.training
    assert torch.equal(torch.get_rng_state(), random)
    assert global_settings.get_propogate_device() is setting


@both
def test_use_before_loading_and_ids_out_of_range_raise(shard, path):
    model = collection()
    plan = planned(model, {"item": 5})
    served = shrink(model, plan.num_rows_post_pruning, shard=shard)
    for call in served, served.forward:
        with pytest.raises(RuntimeError, match="load_pruned"):
            call(zoo.kjt(BATCH))
    save_pruned(model, plan, path)
    load_pruned(served, path)
    for feature, table, bad in ("iid", "item", 60), ("iid", "item", -1), ("uid", "user", 40):
        with pytest.raises(IndexError, match=rf"Id {bad} .*{table}'"):
            served(zoo.kjt({**dict.fromkeys(BATCH, ([0],)), feature: [[1, bad]]}))
    with pytest.raises(KeyError, match="no feature 'seen'"):
        served(zoo.kjt({"uid": [[0]], "iid": [[0]]}))


@both
def test_dtype_by_table(shard, path):
    model = collection()
    plan = planned(model)
    served = serve(model, plan, path, {"item": "fp16", "tag": "int4"}, shard)
    kinds = {s[0]: s[3].value for kernel in kernels(served) for s in kernel.embedding_specs}
    assert kinds == {"user": "int8", "item": "fp16", "tag": "int4"}
    with masked(model, plan):
        assert_close(served(zoo.kjt(BATCH)), model(zoo.kjt(BATCH)), 0.1)


@both
def test_loading_again_and_through_a_state_dict(shard, path):
    first, second = collection(), collection()
    served = serve(first, planned(first, 8), path, "fp16", shard)
    with recviz.track(second) as tracker:
        second(zoo.kjt({feature: [list(range(30, 38))] for feature in BATCH}))
    plan = tracker.snapshot().prune_plan(8)
    save_pruned(second, plan, path)
    load_pruned(served, path)
    fresh = shrink(first, plan.num_rows_post_pruning, "fp16", shard)
    fresh.load_state_dict(served.state_dict())
    with masked(second, plan):
        for model in served, fresh:
            assert_close(model(zoo.kjt(BATCH)), second(zoo.kjt(BATCH)), 0.002)


@both
@pytest.mark.filterwarnings("ignore:Drift of")
def test_a_served_model_is_tracked_by_its_original_ids(shard, path):
    case = zoo.build("ebc")
    served = serve(case.model, planned(case.model), path, "int8", shard)
    with recviz.track(served) as tracker:
        served(zoo.kjt(BATCH))
    run = tracker.snapshot()
    assert run.tables()["rows"].to_list() == list(zoo.ROWS.values())
    assert {t: zoo.counts_of(run, t, "eval_count") for t in case.tables} == case.counts([BATCH])


def test_tables_that_cannot_shrink_are_refused_or_stay_float(path):
    sequence = torchrec.EmbeddingCollection(
        [torchrec.EmbeddingConfig(60, 4, "sequence", feature_names=["seen"])]
    )
    model = nn.ModuleDict({"bags": collection(), "ec": sequence, "head": nn.Linear(8, 40)})
    model["head"].weight = model["bags"].embedding_bags["user"].weight
    for table in "sequence", "user":
        with pytest.raises(ValueError, match=f"{table}' cannot shrink"):
            shrink(model, {table: 3})
    with recviz.track(model) as tracker:
        model["bags"](zoo.kjt(BATCH))
    with pytest.raises(ValueError, match="sequence' is not in a collection"):
        save_pruned(model, tracker.snapshot().prune_plan(3), path)
    served = serve(model, tracker.snapshot().prune_plan({"item": 3}), path)
    batch = zoo.kjt(BATCH)
    assert torch.equal(served["ec"](batch)["seen"].values(), sequence(batch)["seen"].values())


def unregistered():
    model = Towers("meta")
    model.mask = torch.ones(2, device="meta")
    return model


def odd():
    return EmbeddingBagCollection([EmbeddingBagConfig(4, 3, "item", feature_names=["iid"])])


@both
def test_an_odd_width_shrunk_in_meta_and_inference_modes(shard, path):
    model, batch = odd(), zoo.kjt({"iid": [[1], [3]]})
    with recviz.track(model) as tracker:
        wanted = model(batch)
    save_pruned(model, tracker.snapshot().prune_plan(2), path)
    with torch.inference_mode():
        with torch.device("meta"):
            served = shrink(odd(), {"item": 2}, shard=shard)
        load_pruned(served, path)
        assert_close(served(batch), wanted, 0.003)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    ("make", "arguments", "error", "text"),
    [
        (collection, [{"itme": 3}], KeyError, "Did you mean"),
        (collection, [{}, {"itme": "int4"}], KeyError, "Did you mean"),
        (collection, [{}, "int3"], ValueError, "int3"),
        (collection, [{"item": 0}], ValueError, "from 1 to 60"),
        (collection, [{"item": 61}], ValueError, "from 1 to 60"),
        (collection, [{"item": 0.5}], ValueError, "Give an int"),
        (collection, [{"item": 3, "embedding_bags.item": 4}], ValueError, "twice"),
        (collection, [0.5], TypeError, "num_rows_post_pruning"),
        (collection, [{}, "int8", "row_wise"], TypeError, "table-wise"),
        (Towers, [{"item": 3}], KeyError, "could mean"),
        (odd, [{}, "int4"], ValueError, "has 3"),
        (unregistered, [{}], ValueError, "'mask'.*register_buffer"),
        (lambda: nn.Embedding(4, 2), [{}], ValueError, "no float EmbeddingBagCollection"),
        (lambda: zoo.build("sharded-ebc-table").model, [{}], ValueError, "meta device"),
    ],
)
def test_bad_arguments_to_shrink(make, arguments, error, text):
    with pytest.raises(error, match=text):
        shrink(make(), *arguments)


def newer(path):
    metadata = {"recviz.pruned": json.dumps({"version": 2})}
    safetensors.torch.save_file({"x": torch.ones(1)}, path, metadata)


def resaved(change, keep=TOWERS):
    def damage(path):
        model = Towers()
        plan = planned(model, keep)
        change(model)
        save_pruned(model, plan, path)

    return damage


def longer(path):
    model = Towers()
    model.right = EmbeddingBagCollection([EmbeddingBagConfig(65, 4, "item", feature_names=["iid"])])
    save_pruned(model, planned(model, TOWERS), path)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "SHA-256": lambda path: path.write_bytes(path.read_bytes()[:-4] + b"flip"),
    "corrupted or foreign": lambda path: torch.save({"x": 1}, path),
    "no pruned model": lambda path: safetensors.torch.save_file({"x": torch.ones(1)}, path),
    "version 2.*Upgrade": newer,
    r"user.weight' is \(6, 8\)": resaved(lambda model: None, {**TOWERS, "user": 6}),
    "pruned from 65 rows in the file": longer,
    "only the file has 'extra.bias'": resaved(lambda m: m.add_module("extra", nn.Linear(1, 1))),
    "only the model has 'offset'": resaved(lambda model: delattr(model, "offset")),
    "NaN": resaved(lambda model: model.right.embedding_bags["item"].weight.data.fill_(torch.nan)),
}


@pytest.mark.parametrize("text", DAMAGE)
def test_a_bad_file_raises_and_changes_nothing(text, path):
    model = Towers()
    plan = planned(model, TOWERS)
    save_pruned(model, plan, path)
    served = shrink(Towers("meta"), plan.num_rows_post_pruning)
    load_pruned(served, path)
    before = served(zoo.kjt(BATCH))
    DAMAGE[text](path)
    with pytest.raises(ValueError, match=text):
        load_pruned(served, path)
    assert torch.equal(served(zoo.kjt(BATCH)), before)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    model = collection()
    plan = planned(model)
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match="meta"):
        save_pruned(collection(torch.device("meta")), plan, path)

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_pruned(model, plan, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_wrong_targets_and_extra_state(path):
    class Stateful(zoo.Net):
        def get_extra_state(self):
            return {"threshold": 1}

    model = Stateful(collection())
    with pytest.raises(FileNotFoundError):
        load_pruned(shrink(model, {}), path)
    with pytest.warns(recviz.RecvizWarning, match="extra state"):
        save_pruned(model, planned(model), path)
    with pytest.raises(TypeError, match="from `shrink`"):
        load_pruned(model, path)


def test_the_first_format_still_loads():
    """In the sample, row r of `item` is [r, -r], rows 1 and 4 are kept, and `scale` is 3."""
    table = EmbeddingBagConfig(6, 2, "item", feature_names=["iid"])
    model = zoo.Net(EmbeddingBagCollection([table], device=torch.device("meta")))
    served = shrink(model, {"item": 2}, "fp16")
    load_pruned(served, SAMPLE)
    pooled = served.sparse(zoo.kjt({"iid": [[1], [2], [4, 1, 5]]}))
    assert (pooled.values().tolist(), served.scale.item()) == ([[1, -1], [0, 0], [5, -5]], 3)


@pytest.mark.filterwarnings("error::recviz.RecvizWarning")
def test_a_served_model_is_tracked_by_its_original_rows(path):
    model = zoo.build("ebc").model
    served = serve(model, planned(model), path)
    with recviz.track(served) as tracker:
        served(zoo.kjt({"uid": [[0, 39]], "iid": [[]], "seen": [[]]}))
    assert tracker.snapshot().rows("user").select("row", "drift").rows() == [(0, 0), (39, 0)]
