"""Counts the warnings that the healthy models of the tests and notebooks get."""

import logging
from collections import Counter
from functools import cache, partial
from itertools import cycle, islice, product

import clicks
import daily
import grocery
import grocery_clicks
import polars as pl
import test_public_models
import torch
from grocery_model import Recommender
from torch.nn.functional import binary_cross_entropy_with_logits

import recviz
from recviz.sparse import to_kjt

SEEDS, LENGTHS, BASELINE_STEPS = (1, 2, 3), (10, 50, 250), 100


def tracked(model, optimizer, loss, batches, held_out):
    with recviz.track(model) as tracker:
        for batch in batches:
            optimizer.zero_grad()
            loss(model.train(), batch).backward()
            optimizer.step()
        with torch.no_grad():
            loss(model.eval(), held_out)
    return tracker.snapshot()


def public(name, seed, steps):
    model, batch, loss = test_public_models.MODELS[name][0]()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    return tracked(model, optimizer, loss, (batch() for _ in range(steps)), batch())


def each_day(kind, lr, std, seed, steps):
    return daily.train(daily.Model(std), seed, seed % 3, steps, lr, kind=kind)[1].snapshot()


def warm(seed, steps):
    return daily.train(daily.resumed(daily.train()[0]), seed, 1, steps)[1].snapshot()


def made_up_clicks(seed, steps):
    return clicks.Task(seed, 500 * steps).train(1)


groceries, clicked = cache(partial(grocery.load, 800)), cache(partial(grocery_clicks.load, 300))


def quickstart(seed, steps):
    """In time order. Each seed begins a week or so later."""

    def loss(model, frame):
        logits, labels = model(to_kjt(frame, grocery.FEATURES)), frame["label"].to_torch()
        return binary_cross_entropy_with_logits(logits, labels, reduction="sum")

    model = Recommender(groceries().rows, seed=seed)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=0.1, fused=True)
    *batches, last = islice(groceries().train.batches(2048), 8 * seed, 8 * seed + steps + 1)
    return tracked(model, optimizer, loss, batches, last)


def grocery_click_model(seed, steps):
    rows, training, validation, _ = clicked()
    model = grocery_clicks.ClickModel(rows, seed=seed)
    batches = (
        training[some] for some in islice(cycle(torch.randperm(len(training)).split(1024)), steps)
    )
    optimizer = grocery_clicks.adagrad(model)
    return tracked(model, optimizer, lambda m, batch: batch.losses(m).mean(), batches, validation)


MODELS = {
    **{name: partial(public, name) for name in test_public_models.MODELS},
    "daily, Adagrad": partial(each_day, torch.optim.Adagrad, 0.02, 0.01),
    "daily, Adam": partial(each_day, torch.optim.Adam, 0.005, 1e-4),
    "daily, SGD": partial(each_day, torch.optim.SGD, 0.5, 1.0),
    "daily, warm": warm,
    "made-up clicks": made_up_clicks,
    "quickstart": quickstart,
    "grocery clicks": grocery_click_model,
}


def main():
    logging.disable(logging.WARNING)
    alarms, runs = Counter(), 0
    for name, make in MODELS.items():
        torch.manual_seed(0)
        good = make(0, BASELINE_STEPS)
        for seed, steps in product(SEEDS, LENGTHS):
            torch.manual_seed(seed)
            run, runs = make(seed, steps), runs + 1
            for how, baseline in (("alone", None), ("with a baseline", good)):
                found = run.findings(baseline=baseline).filter(pl.col("severity") != "info")
                kinds = set(found["kind"])
                alarms.update((how, kind) for kind in kinds)
                alarms[how, "any but untrained_served"] += bool(kinds - {"untrained_served"})
                for line in found.filter(pl.col("kind") != "untrained_served")["message"]:
                    print(f"{name}, seed {seed}, {steps} steps, {how}: {line}", flush=True)
    for (how, kind), number in sorted(alarms.items()):
        print(f"{how}: {kind} in {number} of {runs} runs")


if __name__ == "__main__":
    main()
