"""All that is particular to CUDA: copies to the host, their events, and the order of streams.

Nothing has been run on a GPU yet. All this is tested on a stand-in for CUDA, which computes real
values on the CPU, delays copies to the host until their event is done, refuses to mix devices,
fails as a device does, and counts operations and waits.

- **A call**: Its ids and lengths are copied to pinned memory on the lookup's stream: two
  operations, whatever its tables. A sharded collection makes two more for its input, and a plain
  `nn.EmbeddingBag` two for its offsets.
- **A checkpoint**: Three operations for all the tables of one kernel and width, or for each table
  that has its own storage. They follow the lookups' streams.
- **Direct reads**: A plain table's first gradient is examined once, in about a dozen operations,
  against a copy of that step's ids.
- **Waiting**: Only if counting is more than four steps behind, and then for the oldest. A
  checkpoint may wait for the counting, but not for the device.
- **A device that hangs**: After 15 s with nothing delivered, `snapshot()` and `detach()` give the
  counts that reached the host, with a note and no drift.
- **Device memory**: None is kept. Starting values and counts are on the host.
- **Host memory**: Up to four steps' ids may wait, even if that is more than `memory` allows. Pinned
  buffers are used again and never freed.
- **Counting**: A step of half a million ids or more is counted table by table on several threads:
  the rank's share of the cores, less one.
- **Drift**: A table too large to copy keeps a sample and its heavy rows.

## When the device fails

An id out of range is a device-side assert, after which every CUDA call raises. A call's ids are
copied before its lookup, so the bad one has reached the host.

- **Counts**: Every call whose copy arrived is kept. If the host had run further ahead, a note says
  so and `exact` is false.
- **The bad id**: The `out_of_range` finding names it, with its table and feature.
- **Drift**: The checkpoints so far stay. `rows()` has none, since weights can no longer be read.
- **The log**: It says "failed", with the error.

## `nn.DataParallel`

The replicas' calls for one batch are one step, whether you attach to the wrapper or to the model
inside it. Each replica's share is described as a batch of its own, as a rank's is. A bare
`nn.Embedding` must be given in its wrapper. A subclass with its own `forward` is not counted in
replicas, and a note says so.

## `ModelDeltaTracker`

Reads wait for the device. Between reads:

- **`ID_ONLY`**. Operations: About a dozen for a module's call, whatever its tables. Device memory:
  A byte a row. Waits: None.
- **The others**. Operations: About 20 for each feature of each table. Device memory: 4 bytes a row,
  and the touched rows' states with room for the ids on their way. Waits: One a call, with a
  warning, if the host does not know each feature's number of ids, as in a raw FBGEMM call.

## CUDA graphs

While a graph is being captured, hooks do nothing on the device, and recviz's threads are set not to
disturb the capture. Replays run no hooks, so a note says that they are not counted, `exact` is
false, and a delta tracker refuses to be read. A graph that was captured before attaching is not
noticed.

## Drift of weights that are not at rest

- **`FULLY_SHARDED`, stashed weights**: Not read while they are freed or swapped out. A snapshot
  taken then has no drift, and a note.
- `MANAGED_CACHING`: Read from the cache where a row is there, with no flush. Not measured with
  `prefetch_pipeline`, whose stream moves rows at any time. A delta tracker has `ID_ONLY` alone.
"""

from __future__ import annotations

import ctypes
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recviz._threads import is_repeater
from recviz.model._tensors import as_array, beside, for_numpy

_CAPTURE_MODE_RELAXED = 2
_ID_TYPES: dict[torch.dtype, Any] = {
    torch.int64: np.dtype(np.int64),
    torch.int32: np.dtype(np.int32),
}
_thread = threading.local()
# What a buffer ends with until its copy has arrived. It is no likely id, length or weight.
_NOT_YET = np.frombuffer(bytes.fromhex("a3c5f1b7e9d3a7c9"), np.uint8)
# For each stream and size, the pinned buffers that are not in use. None is ever freed: torch would
# record an event for that, which aborts the process if the device has failed.
_unused: dict[tuple[Any, int], list[Tensor]] = defaultdict(list)
# Those that a failed device has had are not used again.
_spoiled: list[list[np.ndarray]] = []


def _spare_captures() -> None:
    """By default, a thread that asks about an event ruins another's capture of a CUDA graph."""
    if not hasattr(_thread, "asked") and is_repeater() and torch.cuda.is_initialized():
        _thread.asked, mode = True, ctypes.c_int(_CAPTURE_MODE_RELAXED)
        with suppress(OSError):  # torch does not offer this call of the driver's.
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def follow(streams: Iterable[Any]) -> None:
    """What this thread queues next runs after what these streams have now. The host goes on."""
    for stream in streams:
        if (current := torch.cuda.current_stream(stream.device)) != stream:
            with suppress(RuntimeError):  # The device has failed, and so will what comes next.
                current.wait_stream(stream)


def has_failed(streams: Iterable[Any]) -> bool:
    """After a device-side assert, as for an id out of range, every call to CUDA raises."""
    try:
        for stream in streams:
            stream.record_event()
    except RuntimeError:
        return True
    return False


def _pinned(size: int) -> Tensor:
    with torch.inference_mode(False):
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu").pin_memory()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))  # Nor does Python's exit free it.
    return buffer


def _last_bytes(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1).view(np.uint8)[-len(_NOT_YET) :]


class Transfer:
    """Copies to the host that the training thread starts, and does not wait for."""

    def __init__(self) -> None:
        # The last event of each stream.
        self.events: dict[Any, Any] = {}
        self._copies: list[np.ndarray] = []
        # Whether the device failed before all of it had arrived. `is_done` finds that out.
        self.is_lost = False

    def start(self, tensor: Tensor) -> np.ndarray:
        """The tensor on the host, which may be read after `wait`. On the CPU it is no copy."""
        if not tensor.is_cuda:
            return as_array(tensor.cpu())
        _spare_captures()
        tensor, stream = tensor.detach(), torch.cuda.current_stream(tensor.device)
        size = 1 << max(tensor.nbytes - 1, 255).bit_length()
        unused = _unused[stream, size]
        try:
            buffer = unused.pop()
        except IndexError:
            buffer = _pinned(size)
        host = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        values = for_numpy(host).numpy()
        weakref.finalize(values, unused.append, buffer).atexit = False
        _last_bytes(values)[:] = _NOT_YET[: tensor.nbytes]
        host.copy_(tensor, non_blocking=True)  # It is queued behind the stream's work.
        tensor.record_stream(stream)
        self.events[stream] = stream.record_event()
        self._copies.append(values)
        return values

    def copy(self, tensor: Tensor) -> np.ndarray:
        """`start`, for a flat tensor that its owner may change."""
        kind = _ID_TYPES.get(tensor.dtype) if type(tensor) is Tensor and tensor.is_cpu else None
        if (
            kind is not None
            and tensor.is_contiguous()
            and tensor.data_ptr()
            and tensor.nbytes < 1 << 31
        ):
            # This keeps the GIL, which another thread could hold on to for 5 ms.
            return np.frombuffer(ctypes.string_at(tensor.data_ptr(), tensor.nbytes), kind)
        return self.start(tensor.detach().clone() if tensor.is_cpu else tensor)

    def start_rows(self, tables: Sequence[tuple[Tensor, np.ndarray]]) -> list[np.ndarray]:
        """`start(values[rows])` for tables of one storage, type and width, in a single gather."""
        first = tables[0][0]
        width, elements = first.shape[1], first.untyped_storage().nbytes() // first.itemsize
        from_each_element = first.as_strided((elements - width + 1, width), (1, 1), 0)
        starts = [values.storage_offset() + rows * values.stride(0) for values, rows in tables]
        index = beside(first, torch.from_numpy(np.concatenate(starts)))
        return np.split(
            self.start(from_each_element[index]), list(accumulate(map(len, starts)))[:-1]
        )

    def is_done(self) -> bool:
        """Whether there is no more to wait for."""
        if not self.events:
            return True
        _spare_captures()
        try:
            return all(event.query() for event in self.events.values())
        except RuntimeError:  # The device has failed. What it copied before that is sound.
            _spoiled.append(self._copies)
            ends = (_last_bytes(values) for values in self._copies if values.size)
            self.is_lost = any((end == _NOT_YET[: len(end)]).all() for end in ends)
            return True

    def wait(self) -> bool:
        """Returns whether it has arrived."""
        while not self.is_done():  # Synchronising would spin on a core.
            time.sleep(0.0005)
        return not self.is_lost


# For copies within the host, which need no event.
DONE = Transfer()
