"""A deduplicated batch trains a sharded collection as the ordinary batch does."""

import random
from functools import partial

import polars as pl
import pytest
import ranks
import torch
import torch.distributed as dist
import zoo
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan

from recviz.sparse import dedup, to_kjt

SHARDINGS = {
    "table-wise": sharding_plan.table_wise(0, compute_kernel="fused"),
    "column-wise": sharding_plan.column_wise([0, 0], compute_kernel="fused"),
}


def sharded(sharding, pooling):
    torch.manual_seed(0)
    table = EmbeddingBagConfig(6, 8, "t", feature_names=["seen", "user"], pooling=pooling)
    collection = EmbeddingBagCollection([table], device=torch.device("meta"))
    plan = sharding_plan.construct_module_sharding_plan(
        collection, {"t": SHARDINGS[sharding]}, local_size=1, world_size=1, device_type="cpu"
    )
    return DistributedModelParallel(torch.nn.Sequential(collection), plan=ShardingPlan({"0": plan}))


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("pooling", [PoolingType.SUM, PoolingType.MEAN])
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_outputs_match_before_and_after_updates(sharding, pooling):
    frame = pl.DataFrame({"user": [0, 1, 0, 0, 1], "seen": [[2, 3], [], [2, 3], [3, 4, 5], []]})
    kjt = to_kjt(frame, frame.columns)

    def train(batch):
        model, outputs = sharded(sharding, pooling), []
        for _ in range(3):
            pooled = model(batch).values()
            (pooled * torch.arange(80.0).view(5, 16)).mean().backward()
            outputs.append(pooled.detach())
        return outputs

    expected = train(kjt)
    assert not torch.allclose(expected[0], expected[-1])
    torch.testing.assert_close(train(dedup(kjt)), expected)


@pytest.mark.usefixtures("one_rank")
def test_a_sharded_collection_cannot_change_to_variable_batches():
    """The limit that `recviz.sparse` warns of, and the order that it advises."""
    kjt = to_kjt(pl.DataFrame({"user": [0, 0], "seen": [[2, 3], []]}), ["user", "seen"])
    model = sharded("table-wise", PoolingType.SUM)
    expected = model(kjt).values()
    with pytest.raises(AssertionError, match="variable batch dist is not initialized"):
        model(dedup(kjt))
    model = sharded("table-wise", PoolingType.SUM)
    torch.testing.assert_close([model(b).values() for b in (dedup(kjt), kjt)], [expected] * 2)


ROWS = {"user": 7, "item": 12}
FEATURES = {"user": ["uid"], "item": ["iid", "seen"]}
KINDS = {
    "sum": (PoolingType.SUM, False),
    "mean": (PoolingType.MEAN, False),
    "weighted": (PoolingType.SUM, True),
}


def batch_of(rank, step, weighted):
    """Ranks differ in batch size and in distinct bags, and list their keys unlike the tables."""
    rng = random.Random(10 * step + rank)
    examples, batch = 11 + 6 * rank + step, {}
    for feature, rows in {"seen": 12, "uid": 7, "iid": 12}.items():
        bags = [[], *(rng.choices(range(rows), k=rng.randint(1, 4)) for _ in range(2 + 4 * rank))]
        batch[feature] = rng.choices(bags, k=examples)
    if step == 2:
        batch["seen"] = [[]] * examples if rank else [[3, 3]] * examples
    return zoo.kjt(batch, weighted=weighted)


def train_on_two_ranks(how, kind, prepare):
    pooling, weighted = KINDS[kind]
    torch.manual_seed(0)
    tables = [
        EmbeddingBagConfig(ROWS[name], 8, name, feature_names=fed, pooling=pooling)
        for name, fed in FEATURES.items()
    ]
    model = torch.nn.Sequential(EmbeddingBagCollection(tables, is_weighted=weighted))
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if how:
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
        placements = {name: zoo.placement(how, index) for index, name in enumerate(ROWS)}
        plan = sharding_plan.construct_module_sharding_plan(
            model[0], placements, local_size=2, world_size=2, device_type="cpu"
        )
        model = DistributedModelParallel(model, plan=ShardingPlan({"0": plan}))
        model.load_state_dict(start)
    outputs, strides = [], []
    for step in range(4):
        batch = prepare(batch_of(dist.get_rank(), step, weighted))
        pooled = model(batch).values()
        (pooled * torch.linspace(-1, 2, pooled.numel()).view_as(pooled)).sin().sum().backward()
        if not how:
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad.div_(2))
            optimizer.step()
            optimizer.zero_grad()
        outputs.append(pooled.detach())
        strides.append(batch.stride_per_key())
    weights = {name: zoo.gathered(weight) for name, weight in model.state_dict().items()}
    assert not any(torch.allclose(weights[name], start[name]) for name in start)
    return (outputs, weights), strides


def compare(how, kind):
    variable, strides = train_on_two_ranks(how, kind, dedup)
    for oracle in (how, None):  # The plain batch, sharded alike and not at all.
        expected, _ = train_on_two_ranks(oracle, kind, lambda batch: batch)
        torch.testing.assert_close(variable, expected)
    return strides


CHECKS = {
    f"{how}-{kind}": partial(compare, how, kind) for how in ("table", "column") for kind in KINDS
}


def work():
    return ranks.each(CHECKS)


@pytest.fixture(scope="module")
def on_two_ranks():
    return ranks.run(work)


@pytest.mark.parametrize("name", CHECKS)
def test_outputs_and_weights_match_on_two_ranks_with_different_strides(on_two_ranks, name):
    first, second = ranks.outcome(on_two_ranks, name)
    assert all(mine != theirs for mine, theirs in zip(first, second, strict=True))
    assert any(len(set(strides)) > 1 for strides in second)
