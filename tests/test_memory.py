"""`memory` holds, by the process's own measure."""

import gc
import subprocess
import sys
import tracemalloc

import pytest
import torch
from common import bytes_held
from torch import nn

import recviz


@pytest.mark.parametrize("ending", ["detach", "reset"])
def test_tracking_once_an_epoch_keeps_one_copy_without_the_collectors_help(ending):
    model, kept = nn.Embedding(100_000, 32), []
    gc.disable()
    tracemalloc.start()
    try:
        tracker = recviz.track(model)
        for _ in range(10):
            for ids in torch.randint(0, 100_000, (10, 64)):
                model(ids)
            getattr(tracker, ending)()
            kept.append(tracker)
            tracker = recviz.track(model) if ending == "detach" else tracker
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert 1 < held / model.weight.nbytes < 2


def test_the_peak_of_training_follows_memory_and_not_the_table():
    script = """
import re, torch, recviz
def megabytes(key):
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1e3
model = torch.nn.Embedding.from_pretrained(torch.ones(1, 2).expand(50_000_000, 2))
model(torch.randint(50_000_000, (50_000,)))
track, before = recviz.track, megabytes("VmHWM")
with track(model, memory="20MB"):
    for _ in range(170):
        model(torch.randint(50_000_000, (50_000,)))
    print(megabytes("VmHWM") - before)
"""
    # Past the 20 MB come the allocator's own slack, and code that is first run.
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 60


class Endless:
    """Fails the test if it is read to the end."""

    def __iter__(self):
        yield from range(100_000)
        pytest.fail("It was read on, long after the limit.")


@pytest.mark.parametrize(
    "options",
    [
        {"watch": {"embedding": range(10**9)}},
        {"watch": {"embedding": Endless()}},
        {"labels": {"embedding": range(10**9)}},
    ],
)
def test_a_vast_watch_or_labels_is_refused_at_once(options):
    model = nn.Embedding.from_pretrained(torch.ones(1, 2).expand(10**9, 2))
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`.*`memory`"):
        recviz.track(model, memory="20MB", **options)
    assert not model._forward_pre_hooks


def test_a_very_wide_table_stays_within_memory():
    model = nn.Embedding.from_pretrained(torch.ones(1, 8192).expand(4000, 8192))
    tracker = recviz.track(model, memory="20MB")
    for ids in torch.randint(4000, (40, 64)):
        model(ids)
    assert tracker.metrics()["embedding/lookups"] == 40 * 64
    assert bytes_held(tracker) < 22e6
