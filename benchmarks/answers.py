"""How soon the dashboard's questions are answered while the DLRM trains, and what that stalls.

python benchmarks/answers.py [--steps 200] [--rounds 5]

A thread asks as JupyterLab's subshell would, of a table with a label for each of its rows. The
same questions are then put to the idle kernel.
"""

from __future__ import annotations

import argparse
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from statistics import median
from typing import Any

from common import ROWS, TABLES, Meter, machine
from live import View, dashboard, headers
from models import Reference, one_rank

QUESTIONS: dict[str, dict[str, Any]] = {
    "search": {"choice": {"table": 0, "text": "thing 12"}},
    "drag by id": {"choice": {"table": 0, "row": [0, ROWS // 2], "step": [10, 100]}},
    "drag by popularity": {"choice": {"table": 0, "rank": [1, 10_000]}},
    "drag on the drift plot": {"choice": {"table": 0, "lookups": [1, 1e9], "drift": [0, 1e9]}},
    "a row, with neighbours": {"row": 7},
}
_numbers = count(1)


def wait_for(found: Callable[[], float | None]) -> float:
    while (at := found()) is None:
        time.sleep(0.02)
    return at


def answered(view: View, question: dict[str, Any]) -> tuple[float, float]:
    """When the first rows came, and when the last part did."""
    view.answers.clear()
    view.say(table=0, ask=str(next(_numbers)), **question)
    end = wait_for(lambda: next((at for at, part in list(view.answers) if "done" in part), None))
    assert "failure" not in view.answers[-1][1], view.answers[-1]
    return next(at for at, part in view.answers if part.keys() & {"rows", "line"}), end


def switched(view: View) -> tuple[float, float]:
    """When a frame came with the charts of a table that no view showed."""
    table, seen = next(_numbers) % (TABLES - 1) + 1, len(view.frames)
    view.say(look=table)

    def arrival() -> float | None:
        nonlocal seen
        for at, frame in view.frames[seen:]:
            seen += 1
            if any(part.get("table") == table for part in headers(frame)):
                return at
        return None

    return (at := wait_for(arrival)), at


def ask_all(view: View, rounds: int) -> dict[str, list[tuple[float, float]]]:
    waits: dict[str, list[tuple[float, float]]] = {}
    for name in [*QUESTIONS, "another table"] * rounds:
        time.sleep(random.uniform(0.5, 1))  # At any point of a step.
        start = time.perf_counter()
        first, last = answered(view, QUESTIONS[name]) if name in QUESTIONS else switched(view)
        waits.setdefault(name, []).append((first - start, last - start))
    return waits


def measure(steps: int, rounds: int) -> None:
    job, meter = Reference(), Meter(time.perf_counter)
    batches, labels = job.batches(), {"t0": [f"Thing {row}" for row in range(ROWS)]}

    def step(batch: Any) -> tuple[float, float]:
        start = time.perf_counter()
        job.step(batch)
        return time.perf_counter() - start, meter.take_apart()[0]

    with meter.on_recviz(), dashboard(job.model, labels=labels) as view:
        unasked, asked = [step(batch) for batch in islice(batches, steps)][steps // 2 :], []
        with ThreadPoolExecutor(1) as subshell:
            asking = subshell.submit(ask_all, view, rounds)
            while not asking.done():
                asked.append(step(next(batches)))
        time.sleep(15)  # For the frames that follow a pause.
        idle = ask_all(view, rounds)
    for name, waits in asking.result().items():
        first, last = zip(*waits, strict=True)
        resting = median(whole for _, whole in idle[name])
        print(
            f"{name}: first rows {median(first):.2f} s, whole {median(last):.2f} s and at most "
            f"{max(last):.2f} s; {median(last) / resting:.1f}× the idle kernel's {resting:.2f} s"
        )
    for name, timings in (("unasked", unasked), ("asked", asked)):
        seconds, stalls = zip(*timings, strict=True)
        print(
            f"{name}: a step takes {sum(seconds) / len(seconds) * 1e3:.0f} ms, at most "
            f"{max(seconds) * 1e3:.0f}; the longest stall {max(stalls) * 1e3:.0f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="before the first question")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with one_rank():
        print(machine())
        measure(arguments.steps, arguments.rounds)


if __name__ == "__main__":
    main()
