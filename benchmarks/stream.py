"""Publishing and polling 0.1% of a table's rows, against saving and loading all of it."""

from __future__ import annotations

import copy
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import safetensors.torch
import torch
from common import machine
from torch import nn

from recviz.deploy import Publisher, Subscriber

ROWS, DIM, CHANGED, ROUNDS = 10**7, 32, 10**4, 15


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    print(machine())
    model = nn.Sequential(nn.Embedding(ROWS, DIM), nn.Linear(DIM, 400), nn.Linear(400, 1))
    replica = copy.deepcopy(model)
    with tempfile.TemporaryDirectory() as folder:
        file, stream = Path(folder, "whole"), Path(folder, "stream")
        save = median(seconds(lambda: safetensors.torch.save_model(model, file)) for _ in range(3))
        os.sync()  # Or writing that back would slow all that follows.
        load = median(
            seconds(lambda: replica.load_state_dict(safetensors.torch.load_file(file)))
            for _ in range(3)
        )
        read = median(seconds(model[0].weight.data.sum) for _ in range(3))
        publisher, subscriber = Publisher(model, stream), Subscriber(replica, stream)
        rounds = []
        for _ in range(ROUNDS):
            model[0].weight.data[torch.randperm(ROWS)[:CHANGED]] += 1
            model[1].weight.data += 1
            rounds.append((seconds(publisher.publish), seconds(subscriber.poll)))
        assert all(map(torch.equal, model.parameters(), replica.parameters()))
    publish, poll = map(median, zip(*rounds, strict=True))
    print(f"poll: {1e3 * poll:.1f} ms, {poll / load:.1%} of a full load ({1e3 * load:,.0f} ms)")
    print(
        f"publish: {1e3 * publish:,.0f} ms, {publish / save:.0%} of a full save "
        f"({1e3 * save:,.0f} ms) and {publish / read:.1f} times one read ({1e3 * read:,.0f} ms)"
    )


if __name__ == "__main__":
    main()
