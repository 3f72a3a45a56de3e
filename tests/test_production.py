"""TorchRec's pipelines, 2D sharding, FSDP2 and tensor parallelism, on real gloo ranks."""

import warnings
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import ranks
import switches
import torch
import torch.distributed as dist
import torchrec
import zoo
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torchrec.distributed import model_parallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.train_pipeline import runtime_forwards, train_pipelines
from torchrec.distributed.types import ShardingPlan

import recviz

STEPS = 10


def fed(rank):
    return zoo.batches(STEPS, seed=rank, size=4)


def everyones():
    return [fed(rank) for rank in range(dist.get_world_size())]


def merged(tracker, folder):
    tracker.detach()
    dist.barrier()
    return recviz.load(folder)


def assert_rows(run, case):
    """Counts, and first and last steps, against all ranks' batches."""
    assert run.steps == STEPS and run.tables()["exact"].all() and not run.notes
    for table in case.tables:
        steps = {}
        for batches in everyones():
            for row, own in case.steps_of_rows(batches)[table].items():
                steps.setdefault(row, []).extend(own)
        wanted = sorted((row, len(own), min(own), max(own)) for row, own in steps.items())
        assert run.rows(table).select("row", "count", "first_step", "last_step").rows() == wanted


def without_streams(patch):
    """The CPU lacks the few calls on streams and events that these pipelines make."""
    nothing, begin = (lambda *args: None), runtime_forwards.BaseForward.__init__

    def begin_on_cpu(self, *args, **options):
        begin(self, *args, **options)
        self._device = zoo.CPU

    patch.setattr(torch.Tensor, "record_stream", nothing)
    patch.setattr(torch.cpu, "Event", lambda: SimpleNamespace(record=nothing, wait=nothing))
    patch.setattr(torch.cpu.Stream, "wait_event", nothing, raising=False)
    patch.setattr(torch.cpu.Stream, "device", zoo.CPU, raising=False)
    patch.setattr(runtime_forwards.BaseForward, "__init__", begin_on_cpu)


def pipeline(kind, options, folder):
    def train(tracked):
        torch.manual_seed(0)
        case = zoo.sharded(zoo.pipelined, "table")
        sharded, before = case.model.module.sparse, case.weights()
        trackers = tracked and (
            recviz.track(case.model, log_dir=folder),
            recviz.ModelDeltaTracker(case.model),
            recviz.track(case.model),
        )
        pipe = getattr(train_pipelines, kind)(case.model, case.optimizer, zoo.CPU, **options)
        # Only a batch whose keys are out of order is freed.
        batches = [zoo.kjt(batch).permute([2, 0, 1]) for batch in fed(dist.get_rank())]
        feed = iter(batches)
        losses = [pipe.progress(feed).item() for _ in batches]
        assert not options or not batches[0].values().untyped_storage().nbytes()
        if tracked:
            run, after = merged(trackers[0], folder), case.weights()
            assert_rows(run, case)
            for table in case.tables:
                zoo.assert_drift(run, table, before[table], after[table])
            bags = Counter(len(bag) for own in everyones() for b in own for bag in b["seen"])
            assert dict(run.lengths().filter(feature="seen")[:, 1:].rows()) == bags
            for table, ids in trackers[1].get_delta_ids().items():
                assert ids.tolist() == run.rows(table)["row"].to_list()
            trackers[2].detach()
            assert "input_dist" not in vars(sharded)
        return losses

    with pytest.MonkeyPatch.context() as patch:
        without_streams(patch)
        assert train(True) == train(False)


def plan_for(sparse, places, size, sharder=None):
    sharder = sharder or zoo.plans.get_module_to_default_sharders()[type(sparse)]
    plan = zoo.plans.construct_module_sharding_plan(
        sparse, places, sharder=sharder, local_size=size, world_size=size, device_type="cpu"
    )
    return {"plan": ShardingPlan({"sparse": plan}), "sharders": [sharder]}


def an_empty_shard(folder):
    sizes, ranks = {"one": 1, "many": 40}, dist.get_world_size()
    tables = [torchrec.EmbeddingBagConfig(n, 4, t, feature_names=["f"]) for t, n in sizes.items()]
    model = zoo.Net(torchrec.EmbeddingBagCollection(tables))
    plan = plan_for(model.sparse, dict.fromkeys(sizes, zoo.placement("row", 0)), ranks)
    model = model_parallel.DistributedModelParallel(model, device=zoo.CPU, **plan)
    tracker = recviz.track(model, log_dir=folder)
    deltas = [recviz.ModelDeltaTracker(model, mode=mode) for mode in ("id_only", "embedding")]
    batch = torchrec.KeyedJaggedTensor(["f"], torch.tensor([0]), lengths=torch.tensor([1]))
    model(batch).backward()
    for delta in deltas:
        found = [ids.tolist() for ids in delta.get_delta_ids().values()]
        assert found == ([] if dist.get_rank() else [[0], [0]])
    assert merged(tracker, folder).tables().select("lookups", "exact").rows() == [(ranks, True)] * 2


class OnCpu(model_parallel.DistributedModelParallel):
    def __init__(self, module, env, device, *rest):
        super().__init__(module, env, zoo.CPU, *rest)


class Groups(model_parallel.DMPCollection, OnCpu):
    """2D sharding asserts that its device is a GPU, but needs none."""

    def __init__(self, model, **options):
        super().__init__(model, torch.device("cuda"), **options)

    def _create_process_groups(self, **options):
        self._device = zoo.CPU
        return super()._create_process_groups(**options)

    def _remap_sharding_plan(self, plan, **options):
        super()._remap_sharding_plan(plan=plan, **options)
        for table in plan.plan["sparse"].values():
            for shard in table.sharding_spec.shards:  # It writes "cpu:0", which no tensor is on.
                shard.placement = dist._remote_device(f"rank:{shard.placement.rank()}/cpu")


def average(tensors, group):
    for tensor in tensors:
        dist.all_reduce(tensor.data, group=group())
        tensor.data /= 2


def two_groups(how, folder):
    torch.manual_seed(0)
    case, size = zoo.ebc(), dist.get_world_size() // 2
    tables = case.model.sparse.parameters()
    zoo._apply_optimizer_in_backward(zoo.RowWiseAdagrad, tables, {"lr": 0.1})
    places = {
        "table": lambda index: zoo.plans.table_wise(index % size, compute_kernel="fused"),
        "row": lambda index: zoo.plans.row_wise(compute_kernel="fused"),
        "column": lambda index: zoo.plans.column_wise([0, size - 1], compute_kernel="fused"),
    }
    plan = plan_for(
        case.model.sparse, {n: places[how](i) for i, n in enumerate(zoo.FEATURES)}, size
    )
    model = Groups(
        case.model,
        world_size=2 * size,
        sharding_group_size=size,
        global_pg=dist.group.WORLD,
        custom_all_reduce=partial(average, group=lambda: sharded._env.replica_pg),
        **plan,
    )
    sharded, case = model.module.sparse, zoo.Case(model, case.tables)

    def weights():
        """This rank's blocks, and each whole table."""
        own = {name: torch.zeros(zoo.ROWS[name], zoo.DIM) for name in zoo.FEATURES}
        for op in (op for lookup in sharded._lookups for op in lookup._emb_modules):
            for shard, block in zip(
                op.config.embedding_tables, op.split_embedding_weights(), strict=True
            ):
                row, column = shard.local_metadata.shard_offsets
                own[shard.name][row : row + len(block), column : column + block.shape[1]] = block
        whole = {name: block.clone() for name, block in own.items()}
        for table in whole.values():
            dist.all_reduce(table, group=sharded._env.sharding_pg)
        return own, whole

    model.sync()
    before = weights()
    tracker = recviz.track(model, log_dir=folder)
    deltas = recviz.ModelDeltaTracker(model, mode="embedding")
    for batch in fed(dist.get_rank()):
        case.step(batch)
        model.sync()
    assert not tracker.snapshot().tables()["exact"].any()
    run, after, delta = merged(tracker, folder), weights(), deltas.get_delta_ids()
    assert_rows(run, case)
    for table, name in zip(case.tables, zoo.FEATURES, strict=True):
        zoo.assert_drift(run, table, before[1][name], after[1][name])
        changed = (before[0][name] != after[0][name]).any(dim=1).nonzero().flatten().tolist()
        assert set(changed) <= set(delta.get(table, torch.zeros(0)).tolist())


def deduplicated(folder):
    def unique(sizes, starts, offsets, ids):
        """For one feature, what FBGEMM has for CUDA alone."""
        rows, inverse = ids.unique(return_inverse=True)
        lengths = torch.zeros(len(offsets) - 1, dtype=torch.long).index_fill(
            0, torch.tensor(0), len(rows)
        )
        return lengths, nn.functional.pad(lengths.cumsum(0), (1, 0)), rows, inverse

    model = zoo.Net(
        torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(20, 4, "t", feature_names=["f"])])
    )
    sharder = EmbeddingCollectionSharder(use_index_dedup=True)
    plan = plan_for(model.sparse, {"t": zoo.placement("table", 0)}, dist.get_world_size(), sharder)
    model = model_parallel.DistributedModelParallel(model, device=zoo.CPU, **plan)
    with pytest.warns(recviz.RecvizWarning, match="too low.*use_index_dedup"):
        tracker = recviz.track(model, log_dir=folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.ops.fbgemm, "jagged_unique_indices", unique)
        model(
            torchrec.KeyedJaggedTensor(
                ["f"], torch.tensor([7] * 9 + [8]), lengths=torch.tensor([10])
            )
        )
    run = merged(tracker, folder)
    assert not run.tables()["exact"][0] and "use_index_dedup" in run.notes[0]
    assert run.features()["lookups"][0] == 10 * dist.get_world_size()


def spread(how, folder):
    torch.manual_seed(0)
    size, rank = dist.get_world_size(), dist.get_rank()
    model, mesh = (
        nn.Sequential(nn.Embedding(101, 8), nn.Linear(8, 1)),
        init_device_mesh("cpu", (size,)),
    )
    ids = (torch.rand(size, STEPS, 12) ** 2 * 101).long()
    if how.startswith("fsdp"):
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    else:
        same = {"input_layouts": torch.distributed.tensor.Replicate()}
        style = parallel.RowwiseParallel if how == "rows" else parallel.ColwiseParallel
        parallel.parallelize_module(
            model[0], mesh, style(**same, output_layouts=same["input_layouts"])
        )
        ids, rank = ids[:1], 0
    before, optimizer = (
        model[0].weight.full_tensor().detach().clone(),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    with pytest.MonkeyPatch.context() as patch:
        if how == "fsdp, not copied":
            switches.never_copy_tables(patch)
        tracker = recviz.track(model, log_dir=folder)
    for own in ids[rank]:
        model(own).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert tracker.snapshot().rows("0")["count"].min() != 0
    run = merged(tracker, folder)
    assert zoo.counts_of(run, "0") == Counter(ids.flatten().tolist())
    assert run.steps == STEPS and run.tables()["exact"][0] and not run.notes
    assert run.rows("0")["first_step"].min() == 0 and run.drift()["exact"][-1]
    zoo.assert_drift(run, "0", before, model[0].weight.full_tensor().detach())


CHECKS = {
    "freed early": partial(
        pipeline, "TrainPipelineSparseDist", {"free_features_storage_early": True}
    ),
    "fused": partial(pipeline, "TrainPipelineFusedSparseDist", {}),
    "semi-sync": partial(pipeline, "TrainPipelineSemiSync", {}),
    "empty shard": an_empty_shard,
    "index dedup": deduplicated,
    **{f"2D by {how}": partial(two_groups, how) for how in ("table", "row", "column")},
    **{how: partial(spread, how) for how in ("fsdp", "fsdp, not copied", "rows", "columns")},
}


def work(folder):
    warnings.simplefilter("error", recviz.RecvizWarning)
    return ranks.each({name: partial(check, folder / name) for name, check in CHECKS.items()})


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return ranks.run(work, tmp_path_factory.mktemp("production"), ranks=4)


@pytest.mark.parametrize("name", CHECKS)
def test_on_four_ranks(name, results):
    assert ranks.outcome(results, name) == [None] * 4
