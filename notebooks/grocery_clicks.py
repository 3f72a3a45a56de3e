"""A click model for the task in `grocery`: ids and crosses of ids, into a small network."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import grocery
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

# Adagrad's sparse update says this once, though nothing is wrong.
warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly disabled")

CROSSES = [("household", "category"), ("household", "product"), ("store", "product")]


@dataclass(frozen=True)
class Clicks:
    """An id of each feature for each example, and its label."""

    ids: dict[str, Tensor]
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: Tensor | slice) -> Clicks:
        return Clicks({name: ids[which] for name, ids in self.ids.items()}, self.labels[which])

    def losses(self, model: nn.Module) -> Tensor:
        """The loss of each example."""
        return binary_cross_entropy_with_logits(model(self.ids), self.labels, reduction="none")

    @torch.no_grad()
    def auc(self, model: nn.Module) -> float:
        return grocery.auc(self.labels, model.eval()(self.ids))


def load(households: int | None = None) -> tuple[dict[str, int], Clicks, Clicks, Clicks]:
    """Each table's rows; the examples up to November; and those of each half of December.

    A cross has a row for each pair that training has, and row 0 for any other.
    """
    data = grocery.load(households)
    frames = [next(each.batches(len(each.examples))) for each in (data.train, data.held_out)]
    end, frame = frames[0].height, frames[0].vstack(frames[1])
    ids = {name: frame[name].to_numpy().astype(np.int64) for name in data.rows}
    ids["category"] = data.categories[ids["product"]].astype(np.int64)
    rows = data.rows | {"category": int(data.categories.max()) + 1}
    for first, second in CROSSES:
        pairs = ids[first] * rows[second] + ids[second]
        known = np.unique(pairs[:end])
        places = np.searchsorted(known, pairs).clip(max=len(known) - 1)
        ids[f"{first}_{second}"] = np.where(known[places] == pairs, places + 1, 0)
        rows[f"{first}_{second}"] = len(known) + 1
    clicks = Clicks(
        {name: torch.tensor(each) for name, each in ids.items()}, frame["label"].to_torch()
    )
    middle = (end + len(clicks)) // 2
    return rows, clicks[:end], clicks[end:middle], clicks[middle:]


class ClickModel(nn.Module):
    """The weights depend on `seed` alone."""

    def __init__(self, rows: Mapping[str, int], dim: int = 16, seed: int = 0) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.tables = nn.ModuleDict(
                {name: nn.Embedding(size, dim, sparse=True) for name, size in rows.items()}
            )
            self.top = nn.Sequential(nn.Linear(len(rows) * dim, 64), nn.ReLU(), nn.Linear(64, 1))
            for table in self.tables.values():
                nn.init.normal_(table.weight, std=0.01)

    def forward(self, ids: Mapping[str, Tensor]) -> Tensor:
        """A logit per example."""
        return self.top(torch.cat([table(ids[name]) for name, table in self.tables.items()], 1))[
            :, 0
        ]


def adagrad(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-4)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, clicks: Clicks, seed: int) -> None:
    """One epoch, in an order that depends on `seed`."""
    model.train()
    order = torch.randperm(len(clicks), generator=torch.Generator().manual_seed(seed))
    for some in order.split(2048):
        optimizer.zero_grad()
        clicks[some].losses(model).mean().backward()
        optimizer.step()
