"""recviz's trackers and TorchRec's, in turn, on the reference DLRM. Run it on an idle machine.

python benchmarks/trackers.py [ids] [embedding] [track]
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from common import (
    BATCH,
    DIM,
    READ_EVERY,
    ROWS,
    TABLES,
    Meter,
    Zipf,
    bytes_held,
    machine,
    without_loops,
)
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.distributed.model_tracker.types import TrackingMode
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import recviz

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


class Job:
    def __init__(self, pooled: bool) -> None:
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
        self._ids = Zipf()

    def train(self, steps: int, before: Callable[[], None] = lambda: None) -> float:
        """Mean CPU seconds of a step on this thread, without making its batch."""
        seconds = 0.0
        for _ in range(steps):
            ids, lengths = self._ids.batch()
            sparse = torchrec.KeyedJaggedTensor(KEYS, torch.cat(ids), lengths=lengths.flatten())
            dense, labels = torch.randn(BATCH, 13), torch.rand(BATCH, 1).round()
            start = time.thread_time()
            before()
            nn.functional.binary_cross_entropy_with_logits(
                self.model(dense, sparse), labels
            ).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            seconds += time.thread_time() - start
        return seconds / steps


def measure(job: Job, meter: Meter, mode: TrackingMode, ours: bool, reads: int) -> list[float]:
    """Medians over the reads: the cost a step, the bytes held at the read, and its result's."""
    kind = recviz.ModelDeltaTracker if ours else ModelDeltaTrackerTrec
    tracker: Any = kind(job.model, mode=mode)
    if not ours:
        job.sharded.post_lookup_tracker_fn = meter.wrap(job.sharded.post_lookup_tracker_fn)
    results = []
    for _ in range(reads):
        meter.take()
        job.train(READ_EVERY, (lambda: None) if ours else tracker.step)
        held = bytes_held(tracker)
        delta = meter.wrap(tracker.get_unique)()
        size = sum(
            r.ids.nbytes + (0 if r.states is None else r.states.nbytes) for r in delta.values()
        )
        results.append((meter.take() / READ_EVERY, held, size))
        del delta
    job.sharded.post_lookup_tracker_fn = None
    if ours:
        tracker.detach()
    return [median(column) for column in zip(*results, strict=True)]


def deltas(job: Job, meter: Meter, mode: TrackingMode, reads: int) -> None:
    theirs, ours = (measure(job, meter, mode, ours, reads) for ours in (False, True))
    print(
        f"{mode.name}, cost a step: TorchRec {theirs[0] * 1e3:.1f} ms, recviz {ours[0] * 1e3:.2f} "
        f"ms, {theirs[0] / ours[0]:.1f}x less"
    )
    with without_loops():
        plain = measure(job, meter, mode, True, reads)[0]
    print(f"  without the compiled loops: {plain * 1e3:.2f} ms, {theirs[0] / plain:.1f}x less")
    for name, (_, held, result) in (("TorchRec", theirs), ("recviz", ours)):
        print(
            f"  {name} holds {held / 1e6:,.0f} MB at the read, {held / result:.2f}x its "
            f"{result / 1e6:,.0f} MB result"
        )


def track(job: Job, meter: Meter, step: float, windows: int, dashboard: bool) -> None:
    from IPython.core.interactiveshell import InteractiveShell

    from recviz.widgets._feed import _feeds, outputs_of

    shell = InteractiveShell.instance()
    with recviz.track(job.model) as tracker, contextlib.redirect_stdout(io.StringIO()):
        if dashboard:
            outputs_of(tracker, shell)
        costs = []
        for _ in range(windows):
            meter.take()
            job.train(READ_EVERY)
            costs.append(meter.take() / READ_EVERY)
        frame = f"; a frame takes {_feeds[tracker]._pace.last_cost:.2f} s" if dashboard else ""
        tracker.detach()
        shell.events.trigger("post_run_cell", None)  # The last frame, while output is hidden.
    # Means, because the dashboard's frames and the marks of drift fall in few windows.
    early, late = (sum(part) / len(part) for part in (costs[:4], costs[4:]))
    print(
        f"track, dashboard {'open' if dashboard else 'closed'}: {late * 1e3:.1f} ms a step, "
        f"{late / step:.1%}, over steps 200-{windows * READ_EVERY}; {early * 1e3:.1f} ms, "
        f"{early / step:.1%}, over the first 200{frame}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["ids", "embedding", "track"])
    parser.add_argument("--windows", type=int, default=5, help="reads by each delta tracker")
    parser.add_argument("--steps", type=int, default=600, help="steps under track, from 250")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(machine())
    meter = Meter()
    with tempfile.TemporaryDirectory() as folder, meter.on_recviz():
        dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=0, world_size=1)
        if {"ids", "track"} & set(arguments.parts):
            job = Job(pooled=True)
            job.train(5)
            step = job.train(READ_EVERY)
            print(f"An untracked step: {step * 1e3:.0f} ms")
            if "ids" in arguments.parts:
                deltas(job, meter, TrackingMode.ID_ONLY, arguments.windows)
            if "track" in arguments.parts:
                run = partial(track, job, meter, step, arguments.steps // READ_EVERY)
                run(dashboard=False), run(dashboard=True)
                with without_loops():
                    print("Without the compiled loops:")
                    run(dashboard=False)
                del run
            del job
        if "embedding" in arguments.parts:
            job = Job(pooled=False)
            job.train(5)
            deltas(job, meter, TrackingMode.EMBEDDING, arguments.windows)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
