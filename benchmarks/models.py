"""The models that the benchmarks train. Each has `model`, `batches()` and `step(batch)`."""

from __future__ import annotations

import gc
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from common import BATCH, DIM, ROWS, TABLES, Zipf
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

KEYS = [f"f{index}" for index in range(TABLES)]


class Sequences(nn.Module):
    """The tables as an EmbeddingCollection, the only kind TorchRec tracks in EMBEDDING mode."""

    def __init__(self, collection: nn.Module) -> None:
        super().__init__()
        self.collection = collection
        self.out = nn.Linear(DIM, 1)

    def forward(self, dense: Tensor, sparse: Any) -> Tensor:
        looked_up = self.collection(sparse)
        return self.out(sum(looked_up[key].values().mean(dim=0) for key in KEYS)).expand(BATCH, 1)


class Reference:
    """The reference DLRM; unless `pooled`, its tables as sequences."""

    def __init__(self, pooled: bool = True) -> None:
        config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
        tables = [config(ROWS, DIM, f"t{i}", feature_names=[key]) for i, key in enumerate(KEYS)]
        kind = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
        sparse = kind(tables, device=torch.device("meta"))
        _apply_optimizer_in_backward(RowWiseAdagrad, sparse.parameters(), {"lr": 0.05})
        model = (
            DLRM(sparse, 13, [512, 256, DIM], [512, 512, 256, 1]) if pooled else Sequences(sparse)
        )
        places = {table.name: sharding_plan.table_wise(rank=0) for table in tables}
        plan = sharding_plan.construct_module_sharding_plan(
            sparse, places, local_size=1, world_size=1, device_type="cpu"
        )
        path = next(name for name, module in model.named_modules() if module is sparse)
        self.model = DistributedModelParallel(
            model, device=torch.device("cpu"), plan=ShardingPlan({path: plan})
        )
        self.sharded = self.model.module.get_submodule(path)
        self._optimizer = torch.optim.SGD(
            [p for n, p in self.model.named_parameters() if path not in n], 0.01
        )

    def batches(self) -> Iterator[Any]:
        source = Zipf()
        while True:
            ids, lengths = source.batch()
            yield torch.randn(BATCH, 13), torch.cat(ids), lengths.flatten()

    def step(self, batch: Any) -> None:
        dense, ids, lengths = batch
        scores = self.model(dense, torchrec.KeyedJaggedTensor(KEYS, ids, lengths=lengths))
        nn.functional.binary_cross_entropy_with_logits(
            scores, (dense[:, :1] > 0).float()
        ).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


class Fields(nn.Module):
    def __init__(self, tables: int, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 16, sparse=True) for _ in range(tables))
        self.top = nn.Sequential(nn.Linear(16 * tables, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids: list[Tensor]) -> Tensor:
        return self.top(
            torch.cat([t(table_ids) for t, table_ids in zip(self.tables, ids, strict=True)], 1)
        )


class Plain:
    """Tables of `nn.Embedding(rows, 16)`, each with one id an example, under a small network."""

    def __init__(self, tables: int, rows: int) -> None:
        self.model, self._shape = Fields(tables, rows), (tables, rows)
        self._optimizer = torch.optim.SGD(self.model.parameters(), 0.05)

    def batches(self) -> Iterator[Any]:
        source = Zipf(*self._shape)
        while True:
            yield [table_ids[:BATCH] for table_ids in source.batch()[0]]

    def step(self, batch: Any) -> None:
        (self.model(batch) - 1).square().mean().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


@contextmanager
def one_rank() -> Iterator[None]:
    """A quiet process group of this process alone, with one torch thread."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=0, world_size=1)
        yield
        gc.collect()  # A group that models still refer to keeps threads, which can abort the exit.
        dist.destroy_process_group()
