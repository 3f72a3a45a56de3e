"""What `track` costs with the dashboard open, and how live that is. Run it on an idle machine.

python benchmarks/live.py [dlrm] [plain] [many] [--no-compiler] [--one-core] [--log]

The dashboard is the real one, in an IPython shell whose messages are timed and not sent. It is
told, as JupyterLab would tell it, that a view shows the first table's first tab.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import comm
from common import Meter, machine, without_loops
from IPython.core.interactiveshell import InteractiveShell
from models import Plain, Reference, one_rank

import recviz

# Each with its steps, which take a minute or more.
JOBS: dict[str, tuple[Callable[[], Any], int]] = {
    "dlrm": (Reference, 400),
    "plain": (partial(Plain, 26, 1_000_000), 2000),
    "many": (partial(Plain, 260, 100_000), 200),
}


def headers(frame: bytes) -> Iterator[dict[str, Any]]:
    while frame:
        end = 4 + int.from_bytes(frame[:4], "little")
        part, frame = zlib.decompress(frame[4:end]), frame[end:]
        yield json.loads(part[4 : 4 + int.from_bytes(part[:4], "little")])


@dataclass
class View:
    """What a browser would get, with the times at which it was sent."""

    widget: Any = None
    frames: list[tuple[float, bytes]] = field(default_factory=list)
    answers: list[tuple[float, dict[str, Any]]] = field(default_factory=list)

    def say(self, **content: object) -> None:
        message = {**content, "view": "benchmark", "serial": time.monotonic_ns()}
        self.widget.hear(self.widget, message, None)


@contextmanager
def dashboard(model: Any, **options: Any) -> Iterator[View]:
    """Tracks the model and shows it."""
    view = View()

    class Timed(comm.DummyComm):
        def publish_msg(
            self, msg_type: str, data: Any = None, buffers: Any = None, **_: Any
        ) -> None:
            if msg_type == "comm_msg" and data.get("buffer_paths") == [["frame"]]:
                view.frames.append((time.perf_counter(), bytes(buffers[0])))
            elif msg_type == "comm_msg" and data["method"] == "custom":
                view.answers.append((time.perf_counter(), data["content"]))

    comm.create_comm, shell = Timed, InteractiveShell.instance()
    shell.kernel = object()
    with redirect_stdout(io.StringIO()):
        with recviz.track(model, **options) as tracker:
            view.widget = tracker.show().widget
            view.widget.has_subshell = True
            view.say(look=0, tab="access")
            yield view
        shell.events.trigger("post_run_cell", None)


def timed(job: Any, batch: Any) -> float:
    start = time.perf_counter()
    job.step(batch)
    return time.perf_counter() - start


def longest_gap(changes: list[tuple[float, object]], start: float, end: float) -> float:
    moved = [at for (_, old), (at, new) in pairwise(changes) if new != old and at < end]
    return max(later - earlier for earlier, later in pairwise([start, *moved, end]))


def alone(job: Any, steps: int, log_dir: str | None) -> None:
    """By itself, as a user would run it, so that frames come as often per step as they would."""
    meter, batches = Meter(time.perf_counter), job.batches()
    seconds, inside, elsewhere = [], [], 0.0
    job.step(next(batches))
    usual = meter.usual(job)
    with meter.on_recviz(), dashboard(job.model, log_dir=log_dir) as view:
        start, _ = time.perf_counter(), meter.take()
        for batch in islice(batches, steps):
            seconds.append(timed(job, batch))
            sent, others = meter.take_apart()
            inside.append(sent)
            elsewhere += others - usual
        end = time.perf_counter()
    parts = [(at, list(headers(frame))) for at, frame in view.frames]
    totals = [(at, sum(table["lookups"] for table in sent[0]["tables"])) for at, sent in parts]
    charts = [(at, sent[1]["lookups"] if sent[1:] else 0) for at, sent in parts]
    print(
        f"  alone, for {end - start:.0f} s: a step takes {median(seconds) * 1e3:.0f} ms, at most "
        f"{max(seconds) * 1e3:.0f}; hooks "
        f"{sum(inside) / sum(seconds):.1%} of the steps, other threads' CPU "
        f"{elsewhere / sum(seconds):.1%}; the longest stall {max(inside) * 1e3:.0f} ms, at step "
        f"{inside.index(max(inside))}\n"
        f"  the longest gap: {longest_gap(totals, start, end):.2f} s in the totals, "
        f"{longest_gap(charts, start, end):.2f} s in the chosen table's charts; the largest frame "
        f"{max(len(frame) for at, frame in view.frames if at < end) / 1e3:.0f} KB"
    )


def with_twin(job: Any, twin: Any, steps: int) -> None:
    """The two take turns at going first. Their own difference is measured before and after."""
    batches = job.batches()

    def ratio(count: int) -> float:
        seconds = {job: 0.0, twin: 0.0}
        for step, batch in enumerate(islice(batches, count)):
            for each in (job, twin) if step % 2 else (twin, job):
                seconds[each] += timed(each, batch)
        return seconds[job] / seconds[twin]

    ratio(4)
    before = ratio(steps // 8)
    with dashboard(job.model):
        tracked = ratio(steps)
    print(
        f"  against an untracked twin: {tracked - 1:+.1%} by the clock; with neither tracked, "
        f"{before - 1:+.1%} before and {ratio(steps // 8) - 1:+.1%} after"
    )


def measure(name: str, twin: bool, log: bool) -> None:
    make, steps = JOBS[name]
    print(f"{name}, steps 0 to {steps}:")
    job = make()
    with TemporaryDirectory() as folder:
        alone(job, steps, folder if log else None)
    if twin:
        with_twin(job, make(), steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--no-compiler", action="store_true", help="count in numpy")
    parser.add_argument("--one-core", action="store_true", help="leave no core for counting")
    parser.add_argument("--no-twin", action="store_true", help="skip the untracked twin")
    parser.add_argument("--log", action="store_true", help="write a log too, when alone")
    arguments = parser.parse_args()
    if arguments.one_core:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with one_rank(), without_loops() if arguments.no_compiler else nullcontext():
        print(machine())
        for name in arguments.jobs:
            measure(name, not arguments.no_twin, arguments.log)


if __name__ == "__main__":
    main()
