"""A click model that is trained each day, on data that can be made to go wrong."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import recviz

ROWS = {"user": 30_000, "item": 5000, "country": 40, "tags": 2000}
POWERS = {"user": 0.7, "item": 1.0, "country": 1.2, "tags": 0.9}
WORLD = np.random.default_rng(7)
ORDERS = {name: WORLD.permutation(rows) for name, rows in ROWS.items()}
EFFECTS = {name: torch.tensor(WORLD.normal(0, 0.7, rows)).float() for name, rows in ROWS.items()}


def draw(random, name, size, day):
    """Each day, a sixth of the users and items give way to others."""
    odds = (np.arange(1, ROWS[name] + 1) ** -POWERS[name]).cumsum()
    ranks = np.searchsorted(odds / odds[-1], random.random(size))
    turns = (ranks % 6 + day) // 6 * (name in ("user", "item"))
    return torch.tensor(ORDERS[name][(ranks + turns * (ROWS[name] // 3 + 1)) % ROWS[name]])


class Model(nn.ModuleDict):
    def __init__(self, std=0.01):
        super().__init__({name: nn.EmbeddingBag(rows, 16) for name, rows in ROWS.items()})
        for table in self.values():
            nn.init.normal_(table.weight, std=std)
        self["top"] = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, ids):
        def pooled(table, bags):
            return table(bags.flatten(), torch.arange(len(bags)) * bags.shape[1])

        return self["top"](torch.cat([pooled(self[name], ids[name]) for name in ROWS], 1))[:, 0]


def batch(random, size, day=0, changes=None):
    ids = {name: draw(random, name, (size, 4 if name == "tags" else 1), day) for name in ROWS}
    labels = torch.bernoulli((sum(EFFECTS[name][ids[name][:, 0]] for name in ROWS) - 2).sigmoid())
    return ids | {name: change(ids[name]) for name, change in (changes or {}).items()}, labels


def train(
    model=None, seed=0, day=0, steps=60, lr=0.02, changes=None, kind=torch.optim.Adagrad, **options
):
    """Returns the model and its tracker, after a closing evaluation."""
    torch.manual_seed(seed)
    model, random = model or Model(), np.random.default_rng([seed, day])
    optimizer = kind([each for each in model.parameters() if each.requires_grad], lr)
    with recviz.track(model, **options) as tracker:
        for _ in range(steps):
            ids, labels = batch(random, 256, day, changes)
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(model.train()(ids), labels).backward()
            optimizer.step()
        with torch.no_grad():
            model.eval()(batch(random, 1000, day, changes)[0])
    return model, tracker


def serve(model, seed=0, day=1, changes=None, requests=2000):
    random = np.random.default_rng([seed, 99])
    with recviz.track(model.eval()) as tracker, torch.no_grad():
        for _ in range(requests // 20):
            model(batch(random, 20, day, changes)[0])
    return tracker.snapshot()


def resumed(model, std=0.01):
    """As a new process would have it, with the weights loaded before anything is attached."""
    fresh = Model(std)
    fresh.load_state_dict(model.state_dict())
    return fresh
