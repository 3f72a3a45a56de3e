"""Log directories of any number of ranks, written by one process."""

from dataclasses import replace

import torch
from torch import nn

import recviz
from recviz.run._record import RankRecord
from recviz.run._store import _logs


def record(steps, stride=2, name="item"):
    """Each step looks up rows 0 to `stride` - 1."""
    model = nn.ModuleDict({name: nn.Embedding(16, 2)})
    with recviz.track(model) as tracker:
        for _ in range(steps):
            model[name](torch.arange(stride))
            tracker.step()
    return tracker.snapshot()._record


def as_rank(whole, rank, status="running"):
    """A record of one process as that of a data-parallel rank."""
    tables = [
        replace(table, replicated=True, shards=(replace(table.shards[0], rank=rank),))
        for table in whole.tables
    ]
    return replace(
        whole,
        tables=tuple(tables),
        features=tuple(replace(feature, rank=rank) for feature in whole.features),
        ranks=(RankRecord(rank, whole.steps, status),),
    )


def write(directory, whole, rank=0, ranks=1, status="running", attempt=1):
    folder = directory / f"attempt-{attempt:04}-0" / f"rank-{rank:05}"
    _logs.write_part(folder, as_rank(whole, rank, status), ranks, 3600)
    return folder
