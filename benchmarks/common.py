"""What the benchmarks share: the reference ids, and a meter for a tracker's CPU time."""

from __future__ import annotations

import gc
import platform
import threading
import time
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from recviz import _native
from recviz.deltas import _router
from recviz.model import _hooks

TABLES, ROWS, DIM, BATCH, READ_EVERY = 26, 500_000, 32, 2048, 50


class Zipf:
    """Bags of 1 to 9 ids, with Zipf 1.05 popularity in shuffled row order."""

    def __init__(self, tables: int = TABLES, rows: int = ROWS, batch: int = BATCH) -> None:
        self._random = np.random.default_rng(0)
        self._shape = (tables, batch)
        odds = np.arange(1, rows + 1) ** -1.05
        # Drawing from a pool of ranks is far quicker than inverting the distribution every step.
        self._ranks = np.searchsorted(odds.cumsum() / odds.sum(), self._random.random(1 << 25))
        self._rows = [
            self._random.permutation(rows).astype(np.int32) for _ in range(min(tables, 26))
        ]

    def batch(self) -> tuple[list[Tensor], Tensor]:
        """Each table's ids, and the [tables, batch] lengths."""
        lengths = self._random.integers(1, 10, self._shape, dtype=np.int32)
        ids = []
        for table, size in enumerate(lengths.sum(axis=1)):
            start = self._random.integers(len(self._ranks) - size)
            rows = self._rows[table % len(self._rows)][self._ranks[start : start + size]]
            ids.append(torch.from_numpy(rows).long())
        return ids, torch.from_numpy(lengths)


class Meter:
    """Seconds in the functions that it wraps, by `clock`, plus the CPU's in every other thread."""

    def __init__(self, clock: Callable[[], float] = time.thread_time) -> None:
        self._clock = clock
        self._seconds = 0.0
        self._inside = False
        self._elsewhere = self._other_threads()

    @staticmethod
    def _other_threads() -> float:
        return time.process_time() - time.thread_time()

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return function(*args, **kwargs)
            self._inside, start = True, self._clock()
            try:
                return function(*args, **kwargs)
            finally:
                self._inside = False
                self._seconds += self._clock() - start

        return timed

    def take(self) -> float:
        """The seconds since the last call."""
        return sum(self.take_apart())

    def take_apart(self) -> tuple[float, float]:
        """Those of this thread, and of the others."""
        before, self._elsewhere = self._elsewhere, self._other_threads()
        seconds, self._seconds = self._seconds, 0.0
        return seconds, max(self._elsewhere - before, 0)

    def usual(self, job: Any) -> float:
        """What other threads, such as gloo's, spend on a step with no tracker. It warms up too."""
        batches = job.batches()
        job.step(next(batches))
        self.take()
        for batch in islice(batches, 10):
            job.step(batch)
        return self.take() / 10

    @contextmanager
    def on_recviz(self) -> Iterator[None]:
        """Time every way in which a training step enters recviz."""
        entrances = [(kind, "__call__") for kind in (_hooks.Hook, *_hooks.Hook.__subclasses__())]
        entrances += [(_router, "_on_backward"), (_router.Router, "_finish")]
        originals = [(owner, name, getattr(owner, name)) for owner, name in entrances]
        for owner, name, original in originals:
            setattr(owner, name, self.wrap(original))
        try:
            yield
        finally:
            for owner, name, original in originals:
                setattr(owner, name, original)


def without_loops() -> AbstractContextManager[object]:
    """recviz as it is where installing found no C compiler."""
    return mock.patch.object(_native, "built", False)


def bytes_held(root: object) -> int:
    """The bytes of the tensors and arrays that `root` reaches, other than through a model."""
    arrays, seen, queue = {}, set(), [root]
    while queue:
        item = queue.pop()
        opaque = (type, types.ModuleType, types.FunctionType, nn.Module, nn.Parameter)
        if (
            id(item) in seen
            or isinstance(item, (*opaque, threading.Thread))
            or type(item).__name__ == "Kernel"
        ):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            arrays[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif isinstance(item, np.ndarray):
            while isinstance(item.base, np.ndarray):
                item = item.base
            arrays[item.ctypes.data] = item.nbytes
        else:
            queue += gc.get_referents(item)
    return sum(arrays.values())


def machine(device: str = "cpu") -> str:
    name = platform.processor()
    if device.startswith("cuda"):
        name = torch.cuda.get_device_name(device)
    elif (info := Path("/proc/cpuinfo")).exists():
        lines = (line for line in info.read_text().splitlines() if line.startswith("model name"))
        name = next(lines, f": {name}").partition(": ")[2]
    loops = "compiled loops" if _native.built else "no compiled loops"
    return f"{name}, torch {torch.__version__}, {torch.get_num_threads()} thread, {loops}"
