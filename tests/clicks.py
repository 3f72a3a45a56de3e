"""A small click model with a table of each worth, and made-up data for it."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import recviz

# `ad` decides the label and `hour` sways it. `coin` is random, and so are the rare ids of `device`.
ROWS = {"ad": 200, "hour": 24, "coin": 50, "device": 20_000}


def zipf(rng, rows, size, power):
    shares = np.arange(1, rows + 1) ** -power
    return torch.tensor(rng.choice(rows, size, p=shares / shares.sum()))


class Net(nn.ModuleDict):
    def __init__(self):
        super().__init__({name: nn.Embedding(rows, 8) for name, rows in ROWS.items()})
        for table in self.values():
            nn.init.normal_(table.weight, std=1e-3)
        self["top"] = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, ids):
        return self["top"](torch.cat([self[name](ids[name]) for name in ROWS], 1))[:, 0]


class Task:
    def __init__(self, seed=0, size=24_000):
        rng = np.random.default_rng(seed)
        torch.manual_seed(seed)
        powers = {"ad": 0.5, "hour": 0.0, "coin": 0.0, "device": 0.6}
        self.ids = {name: zipf(rng, rows, size + 8000, powers[name]) for name, rows in ROWS.items()}
        logits = torch.randn(200)[self.ids["ad"]] + 0.1 * torch.randn(24)[self.ids["hour"]]
        self.labels, self.size, self.model = torch.bernoulli(logits.sigmoid()), size, Net()

    def losses(self, model, which):
        logits = model({name: ids[which] for name, ids in self.ids.items()})
        return binary_cross_entropy_with_logits(logits, self.labels[which], reduction="none")

    def held_out(self, model):
        return self.losses(model, slice(self.size, None))

    def training(self, model):
        return self.losses(model, slice(8000))

    def train(self, epochs, **options):
        """A fraction stops partway through the last."""
        optimizer = torch.optim.Adagrad(self.model.parameters(), 0.05)
        order = torch.cat([torch.randperm(self.size) for _ in range(int(np.ceil(epochs)))])
        with recviz.track(self.model, **options) as tracker:
            for some in order[: int(epochs * self.size)].split(500):
                optimizer.zero_grad()
                self.losses(self.model, some).mean().backward()
                optimizer.step()
        return tracker.snapshot()
