"""Times a training step on the grocery data with and without `dedup`, its own cost included.

    python benchmarks/dedup.py

A step runs from a KeyedJaggedTensor to updated weights. Each batch is run both ways, in alternating
order, on one thread. A ratio below 1 means that `dedup` pays. Run it on an idle
machine.
"""

from __future__ import annotations

import argparse
import gc
import sys
import tempfile
import warnings
from collections.abc import Callable
from itertools import islice, product
from pathlib import Path
from statistics import median
from time import perf_counter

import polars as pl
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.functional import binary_cross_entropy_with_logits
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan

from recviz.sparse import dedup, to_kjt

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "notebooks"))
import grocery
from grocery_model import Recommender

Batch = tuple[KeyedJaggedTensor, Tensor]
Step = Callable[[KeyedJaggedTensor, Tensor], None]

EXAMPLES = 2048
WARM_UP = 2
# The most ids in a history, and the days that it looks back. The first is the notebooks' setting.
HISTORIES = ((32, 28), (256, 365))
DIMS = (32, 128)


def load(length: int, days: int, count: int) -> tuple[dict[str, int], list[Batch]]:
    grocery.HISTORY_LENGTH, grocery.HISTORY_DAYS = length, days
    data = grocery.load(households=800)
    # December's, because histories are empty in January and fill during the year.
    frames = islice(data.held_out.batches(EXAMPLES), count)
    return data.rows, [(to_kjt(f, grocery.FEATURES), f["label"].to_torch()) for f in frames]


def training_step(rows: dict[str, int], dim: int, sharded: bool) -> Step:
    model = Recommender(rows, dim)
    optimizer = None if sharded else torch.optim.SGD(model.parameters(), lr=0.1)
    if sharded:
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
        placements = {table: sharding_plan.table_wise(0, compute_kernel="fused") for table in rows}
        plan = sharding_plan.construct_module_sharding_plan(
            model.ebc, placements, local_size=1, world_size=1, device_type="cpu"
        )
        model = DistributedModelParallel(model, plan=ShardingPlan({"ebc": plan}))

    def step(kjt: KeyedJaggedTensor, labels: Tensor) -> None:
        binary_cross_entropy_with_logits(model(kjt), labels).backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()

    return step


def measure(steps: list[Step], batches: list[Batch]) -> dict[str, float]:
    """Median milliseconds of `steps[0]` on ordinary batches and `steps[1]` on variable ones."""
    plain, whole, alone = [], [], []
    for index, (kjt, labels) in enumerate(batches):
        for deduplicate in (index % 2, 1 - index % 2):
            # A new batch each time, because a KeyedJaggedTensor caches what a step computes.
            batch = KeyedJaggedTensor(kjt.keys(), kjt.values(), lengths=kjt.lengths())
            start = perf_counter()
            if deduplicate:
                batch = dedup(batch)
                alone.append(perf_counter() - start)
            steps[deduplicate](batch, labels)
            (whole if deduplicate else plain).append(perf_counter() - start)
    before, after, cost = (1000 * median(times[WARM_UP:]) for times in (plain, whole, alone))
    return {"plain ms": before, "dedup ms": after, "in dedup()": cost, "ratio": after / before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=15, help="batches timed per configuration")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)

    lines = []
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        dist.init_process_group("gloo", init_method=store, rank=0, world_size=1)
        for length, days in HISTORIES:
            rows, batches = load(length, days, WARM_UP + steps)
            history = sum(len(kjt["history"].values()) for kjt, _ in batches)
            ids = sum(len(kjt.values()) for kjt, _ in batches)
            kept = sum(len(dedup(kjt).values()) for kjt, _ in batches)
            for sharded, dim in product((False, True), DIMS):
                line = {
                    "tables": "fused, table-wise" if sharded else "unsharded",
                    "history": round(history / sum(len(labels) for _, labels in batches)),
                    "dim": dim,
                    "ids kept": kept / ids,
                }
                # Two equal models, since a sharded one takes only the kind of batch it first saw.
                twins = [training_step(rows, dim, sharded) for _ in range(2)]
                lines.append(line | measure(twins, batches))
        del twins
        gc.collect()  # A group that models still refer to keeps threads, which can abort the exit.
        dist.destroy_process_group()

    timed = len(batches) - WARM_UP
    print(f"torch {torch.__version__}, one thread, medians of {timed} batches of {EXAMPLES}")
    print("history: mean ids per example. ratio: dedup ÷ plain, so below 1 it pays.")
    with pl.Config(
        tbl_formatting="MARKDOWN",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
        tbl_width_chars=120,
        float_precision=2,
    ):
        print(pl.DataFrame(lines).sort("tables", descending=True, maintain_order=True))


if __name__ == "__main__":
    main()
