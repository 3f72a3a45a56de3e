"""Drift of weights that are no plain tensor at rest: freed, cached, in 8 bits, or unsupported."""

import pytest
import torch
import zoo
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen as Served,
)
from torch import nn, tensor

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")


@pytest.mark.parametrize("how", ["freed", "swapped"])
def test_weights_that_are_away_in_mid_step_are_not_read_and_drift_goes_on(how):
    case = zoo.build("kernel-fused")
    kernel, before = case.model.sparse, case.weights()
    tracker, (first, second) = recviz.track(case.model), zoo.batches(2)
    case.step(first)
    loss, whole = case.forward(second), kernel.weights_host
    kept = whole.detach().clone()
    if how == "freed":
        whole.untyped_storage().resize_(0)
    else:
        kernel.weights_host = nn.Parameter(kept[:8].clone())
    away = tracker.snapshot()
    assert away.rows("tag")["drift"].null_count() == away.rows("tag").height > 0
    assert all("in mid-step" in note for note in away.notes) and away.notes
    whole.untyped_storage().resize_(kept.nbytes)
    kernel.weights_host = whole
    whole.data.copy_(kept)
    case.update(loss)
    run = tracker.snapshot()
    assert not run.notes
    for table in case.tables:
        zoo.assert_drift(run, table, before[table], case.weights()[table])


def cache_the_second_table(kernel, monkeypatch):
    """The cache needs a GPU. This lays out its buffers as FBGEMM does, with rows 2 and 5 in it."""
    specs, cached = kernel.embedding_specs, zoo.EmbeddingLocation.MANAGED_CACHING
    specs[1] = (*specs[1][:2], cached, specs[1][3])
    starts = [0 if table == 1 else -1 for table in kernel.feature_table_map]
    kernel.cache_hash_size_cumsum = tensor([*starts, specs[1][0]])
    kernel.lxu_cache_state = tensor([[-1, 5, 2]])
    kernel.lxu_cache_weights = torch.zeros(3, specs[1][1] + 4)
    kernel.lxu_cache_weights[1:, :-4] = kernel.split_embedding_weights()[1][[5, 2]]

    def look_up(keys, state, invalid):
        slots = state.flatten().tolist()
        return tensor([slots.index(key) if key in slots else -1 for key in keys.tolist()]).int()

    monkeypatch.setattr(torch.ops.fbgemm, "lxu_cache_lookup", look_up)


def test_a_cached_row_is_read_from_the_cache_and_nothing_is_flushed(monkeypatch):
    case = zoo.build("kernel-fused")
    kernel = case.model.sparse
    cache_the_second_table(kernel, monkeypatch)
    monkeypatch.setattr(kernel, "flush", pytest.fail)
    tracker = recviz.track(case.model)
    with monkeypatch.context() as patch:
        patch.setattr(kernel, "_prefetch", lambda *args, **options: None)
        kernel.lxu_cache_weights, cache = torch.zeros(0, 0), kernel.lxu_cache_weights
        case.forward({"uid": [[1]], "iid": [[2, 3, 5]], "seen": [[]]})
    kernel.lxu_cache_weights = cache
    cache[2, 0] += 4
    kernel.split_embedding_weights()[1][3, 0] += 1
    assert tracker.snapshot().rows("item")["drift"].to_list() == pytest.approx([4, 1, 0])
    with pytest.raises(ValueError, match="GPU cache"):
        recviz.ModelDeltaTracker(case.model, mode=recviz.TrackingMode.EMBEDDING)


def test_a_cache_that_another_stream_fills_is_not_read(monkeypatch):
    case = zoo.build("kernel-fused")
    cache_the_second_table(case.model.sparse, monkeypatch)
    case.model.sparse.prefetch_pipeline = True
    with pytest.warns(recviz.RecvizWarning, match="'sparse.item' is not measured.*GPU cache"):
        recviz.track(case.model)


@pytest.mark.parametrize("memory", ["1GB", "1MB"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_table_in_fp8(dtype, memory):
    model = nn.Embedding.from_pretrained(torch.ones(100_000, 4).to(dtype))
    tracker = recviz.track(model, memory=memory)
    deltas = recviz.ModelDeltaTracker(model, mode="embedding")
    model(tensor([1, 2]))
    model.weight.data[2] = torch.full((4,), 2.0).to(dtype)
    assert tracker.snapshot().rows("embedding")["drift"].to_list() == [0, 2]
    assert deltas.top_k(2)["embedding"].states.tolist() == [2, 0]
    assert deltas.get_delta()["embedding"].states.float().tolist() == [[1] * 4] * 2


def test_a_served_table_in_fp8_drifts_as_its_output_does():
    model = Served([("t", 6, 16, SparseType.FP8, zoo.EmbeddingLocation.HOST)], device="cpu")
    model.initialize_weights()
    ((codes, _),) = model.split_embedding_weights()
    codes.copy_(torch.randint(0, 120, codes.shape))
    tracker, inputs = recviz.track(model), (torch.arange(6).int(), torch.arange(7).int())
    before = model(*inputs).float()
    codes[:3] += 131
    moved = (model(*inputs).float() - before).norm(dim=1)
    assert tracker.snapshot().rows("t")["drift"].to_list() == pytest.approx(moved.tolist(), 1e-3)


@pytest.mark.parametrize("sharded", [False, True])
def test_one_unsupported_table_leaves_the_others_of_its_collection(sharded, one_rank):
    tables = zoo.configs()
    tables[0].data_type = zoo.torchrec.DataType.FP16  # So that it has a kernel of its own.
    plain = zoo.Case(zoo.Net(zoo.torchrec.EmbeddingBagCollection(tables)), zoo.ebc().tables)
    if sharded:
        case = zoo.sharded(lambda: plain, "table")
        kernels = [op._emb_module for op in case.model.module.sparse._lookups[0]._emb_modules]
    else:
        fused = zoo.FusedEmbeddingBagCollection(
            tables, torch.optim.SGD, {"lr": 0.1}, device=zoo.CPU
        )
        case = zoo.Case(zoo.Net(fused), plain.tables)
        kernels = [op._emb_module for op in fused._emb_modules]
    (odd,) = (kernel for kernel in kernels if len(kernel.embedding_specs) == 1)
    usual = type(odd)
    odd.__class__ = type("OnDisk", (usual,), {"forward": lambda *a, **k: usual.forward(*a, **k)})
    with pytest.warns(recviz.RecvizWarning, match="user' is not tracked.*OnDisk"):
        tracker = recviz.track(case.model)
    for batch in (fed := zoo.batches(3)):
        case.step(batch)
    run, (_, *others) = tracker.snapshot(), case.tables
    assert run.tables()["table"].to_list() == others and run.tables()["exact"].all()
    assert [zoo.counts_of(run, table) for table in others] == [case.counts(fed)[t] for t in others]
