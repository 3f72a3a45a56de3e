"""Trains the grocery model on two CPU ranks. Give torchrun this file and a log directory."""

import gc
import sys

import grocery
import torch
import torch.distributed as dist
from grocery_model import Recommender
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.functional import binary_cross_entropy_with_logits
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad

import recviz
from recviz.sparse import to_kjt

BATCH_SIZE = 1024


def sharded(model: Recommender) -> DistributedModelParallel:
    _apply_optimizer_in_backward(RowWiseAdagrad, model.ebc.parameters(), {"lr": 0.1, "eps": 0.1})
    placements = {"household": table_wise(0), "store": table_wise(1), "product": row_wise()}
    plan = construct_module_sharding_plan(model.ebc, placements, local_size=2, device_type="cpu")
    return DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"ebc": plan})
    )


def train(log_dir: str) -> None:
    data = grocery.load(households=600)
    model = sharded(Recommender(data.rows))

    # Every rank makes this one call, after sharding.
    with recviz.track(model, labels=data.labels, log_dir=log_dir):
        for both in data.train.batches(2 * BATCH_SIZE):
            if both.height < 2 * BATCH_SIZE:
                break
            batch = both.slice(dist.get_rank() * BATCH_SIZE, BATCH_SIZE)
            logits = model(to_kjt(batch, grocery.FEATURES))
            labels = batch["label"].to_torch()
            binary_cross_entropy_with_logits(logits, labels, reduction="sum").backward()


def main(log_dir: str) -> None:
    dist.init_process_group("gloo")
    train(log_dir)
    dist.barrier()
    # The model lies in reference cycles and keeps gloo's threads running. One that is still at
    # work when Python exits aborts the process, so free the model first.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
