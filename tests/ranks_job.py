"""A job for torchrun: trains each kind of sharded model, logging it beside an oracle."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import switches
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import zoo
from torch import nn
from torchrec.distributed import TrainPipelineSparseDist

import recviz

STEPS = 34


def size(name, rank):
    """Row-wise tables need equal batches on gloo."""
    return 3 + rank * (name == "sharded-ebc-table")


def fed(name, rank):
    return zoo.batches(STEPS, seed=rank, size=size(name, rank))


def ddp():
    case = zoo.plain(nn.EmbeddingBag)
    return zoo.Case(
        nn.parallel.DistributedDataParallel(case.model), case.tables, case.inputs, case.weights
    )


CASES = {
    **{name: make for name, make in zoo.TRAINED.items() if name.startswith("sharded")},
    "ddp": ddp,
    "ddp-first-lookup": ddp,
    "pipeline": partial(zoo.sharded, zoo.pipelined, "row"),
}


CHECKPOINTED = ("sharded-ebc-row", "sharded-ebc-column", "ddp")


def save(model, name, folder):
    if name in CHECKPOINTED:
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder / name)


def train(name, folder):
    rank = dist.get_rank()
    torch.manual_seed(0)
    case = CASES[name]()
    weights = [case.weights()]
    save(case.model, name, folder / "before")
    with pytest.MonkeyPatch.context() as patch:
        if name.endswith("first-lookup"):
            switches.never_copy_tables(patch)
        tracker = recviz.track(case.model, {"item": ["zero"]}, log_dir=folder / name)
    with tracker:
        step = case.step
        if name == "pipeline":
            pipeline = TrainPipelineSparseDist(case.model, case.optimizer, zoo.CPU)
            feed = iter(map(zoo.kjt, fed(name, rank)))
            step = lambda batch: pipeline.progress(feed)  # noqa: E731
        for batch in fed(name, rank):
            step(batch)
            weights.append(case.weights())
    alone = tracker.snapshot()
    save(case.model, name, folder / "after")
    oracle = {
        "weights": [{table: w.tolist() for table, w in each.items()} for each in weights],
        "steps_of_rows": case.steps_of_rows(fed(name, rank)),
        "alone": {
            "exact": alone.tables()["exact"].to_list(),
            "notes": alone.notes,
            "drifts": alone.drift().height,
        },
    }
    (folder / f"{name}.{rank}.json").write_text(json.dumps(oracle))


def strays(how, folder):
    case = zoo.sharded(zoo.ebc, how)
    with recviz.track(case.model, log_dir=folder / f"strays-{how}"):
        bad = [999_999, 41] if dist.get_rank() else []
        case.step({"uid": [[3], bad], "iid": [[1], [2]], "seen": [[], [5]]})


def skewed(folder):
    case = zoo.sharded(zoo.ebc, "table")
    with recviz.track(case.model, log_dir=folder / "skewed"):
        case.step({"uid": [[1], [2]], "iid": [list(range(50))] * 2, "seen": [[3], [4]]})


if __name__ == "__main__":
    import ranks

    dist.init_process_group("gloo")
    folder = Path(sys.argv[1])
    for name in CASES:
        train(name, folder)
    for how in ("table", "row", "column"):
        strays(how, folder)
    strays("table", folder)
    skewed(folder)
    ranks.leave()
