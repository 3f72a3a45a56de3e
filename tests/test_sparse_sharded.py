"""A deduplicated batch trains a sharded collection as the ordinary batch does."""

import polars as pl
import pytest
import torch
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
