"""All that is particular to CUDA: copies to the host, their events, and the order of streams."""

from __future__ import annotations

import ctypes
import threading
import time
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
            current.wait_stream(stream)


class Transfer:
    """Copies to the host that the training thread starts, and does not wait for."""

    def __init__(self) -> None:
        # The last event of each stream.
        self.events: dict[Any, Any] = {}

    def start(self, tensor: Tensor) -> np.ndarray:
        """The tensor on the host, which may be read after `wait`. On the CPU it is no copy."""
        if not tensor.is_cuda:
            return as_array(tensor.cpu())
        _spare_captures()
        # torch puts the result in pinned memory, and queues the copy behind the stream's work.
        host, stream = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream(tensor.device)
        tensor.record_stream(stream)
        self.events[stream] = stream.record_event()
        return for_numpy(host).numpy()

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
        if self.events:
            _spare_captures()
        return all(event.query() for event in self.events.values())

    def wait(self) -> None:
        while not self.is_done():  # Synchronising would spin on a core.
            time.sleep(0.0005)


# For copies within the host, which need no event.
DONE = Transfer()
