"""recviz's delta tracker and TorchRec's, in turn, on the reference DLRM. Run it on an idle machine.

python benchmarks/trackers.py [ID_ONLY] [EMBEDDING]
"""

from __future__ import annotations

import argparse
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

from common import READ_EVERY, Meter, bytes_held, machine, without_loops
from models import Reference, one_rank
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.distributed.model_tracker.types import TrackingMode

import recviz


def _measure(
    job: Reference, meter: Meter, mode: TrackingMode, reads: int, usual: float, ours: bool
) -> list[float]:
    """Medians over the reads: the cost a step, the bytes held at the read, and its result's."""
    kind = recviz.ModelDeltaTracker if ours else ModelDeltaTrackerTrec
    tracker: Any = kind(job.model, mode=mode)
    if not ours:
        job.sharded.post_lookup_tracker_fn = meter.wrap(job.sharded.post_lookup_tracker_fn)
    results, batches = [], job.batches()
    for _ in range(reads):
        meter.take()
        for batch in islice(batches, READ_EVERY):
            if not ours:
                tracker.step()
            job.step(batch)
        held = bytes_held(tracker)
        delta = meter.wrap(tracker.get_unique)()
        size = sum(
            r.ids.nbytes + (0 if r.states is None else r.states.nbytes) for r in delta.values()
        )
        results.append((meter.take() / READ_EVERY - usual, held, size))
        del delta
    job.sharded.post_lookup_tracker_fn = None
    if ours:
        tracker.detach()
    return [median(column) for column in zip(*results, strict=True)]


def deltas(meter: Meter, mode: TrackingMode, reads: int) -> None:
    job = Reference(pooled=mode is TrackingMode.ID_ONLY)
    measure = partial(_measure, job, meter, mode, reads, meter.usual(job))
    theirs, ours = map(measure, (False, True))
    print(
        f"{mode.name}, cost a step: TorchRec {theirs[0] * 1e3:.1f} ms, recviz {ours[0] * 1e3:.2f} "
        f"ms, {theirs[0] / ours[0]:.1f}x less"
    )
    with without_loops():
        plain = measure(True)[0]
    print(f"  without the compiled loops: {plain * 1e3:.2f} ms, {theirs[0] / plain:.1f}x less")
    for name, (_, held, result) in (("TorchRec", theirs), ("recviz", ours)):
        print(
            f"  {name} holds {held / 1e6:,.0f} MB at the read, {held / result:.2f}x its "
            f"{result / 1e6:,.0f} MB result"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=["ID_ONLY", "EMBEDDING"])
    parser.add_argument("--reads", type=int, default=5, help="reads by each tracker")
    arguments, meter = parser.parse_args(), Meter()
    with one_rank(), meter.on_recviz():
        print(machine())
        for mode in arguments.modes:
            deltas(meter, TrackingMode[mode], arguments.reads)


if __name__ == "__main__":
    main()
