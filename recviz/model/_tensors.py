"""Getting ids and rows out of tensors, and onto the host."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recviz import _native

# From this many bytes numpy asks for huge pages, which are far cheaper to touch for the first time.
_HUGE = 1 << 22
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_BITS = {1: torch.uint8, 2: torch.int16}


def as_array(tensor: Tensor) -> np.ndarray:
    """A view of a CPU tensor. A float type that numpy lacks comes as its bits, in integers."""
    if tensor.is_floating_point():
        tensor = tensor.detach()
        tensor = tensor if tensor.dtype in _NUMPY_FLOATS else tensor.view(_BITS[tensor.itemsize])
    # Not by way of `Tensor.numpy`, after which the user could never resize that tensor again.
    return np.from_dlpack(tensor)


def row_source(values: Tensor) -> tuple[int, int, int] | None:
    """The address, stride and width of the rows, in bytes, if the compiled loops can read them."""
    if not (_native.built and type(values) is Tensor and values.is_cpu):
        return None
    strides, size, start = values.stride(), values.itemsize, values.data_ptr()
    packed = len(strides) == 2 and strides[1] == 1
    return (start, size * strides[0], size * values.shape[1]) if packed and start else None


def where(mask: Tensor) -> Tensor:
    """For recviz's own tensors. On the CPU, numpy is several times faster."""
    if mask.is_cpu:
        return torch.from_numpy(np.flatnonzero(mask.numpy()))
    return mask.nonzero().squeeze(1)


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, for any tensor, the user's too."""
    rows = rows.to(values.device, non_blocking=values.is_cuda)
    source = row_source(values)
    if source is None:
        return torch.index_select(values, 0, rows)
    (start, stride, width), count, held = source, rows.shape[0], values.shape[0]
    if count * width >= _HUGE:
        out = torch.from_numpy(np.empty((count, width), np.uint8)).view(values.dtype)
    else:
        out = values.new_empty((count, values.shape[1]))
    rows = rows.long().contiguous()
    if _native.gather(start, held, stride, width, rows.data_ptr(), count, out.data_ptr()) < count:
        raise IndexError(f"A row is out of range for a table of {held:,} rows.")
    return out


class Transfer:
    """Copies to the host that the training thread starts, and does not wait for."""

    def __init__(self) -> None:
        self._events: dict[Any, Any] = {}

    def start(self, tensor: Tensor) -> np.ndarray:
        """The tensor on the host, which may be read after `wait`. On the CPU it is no copy."""
        if not tensor.is_cuda:
            return as_array(tensor.cpu())
        # torch puts the result in pinned memory, and queues the copy behind the stream's work.
        host, stream = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream(tensor.device)
        self._events[stream] = stream.record_event()
        return as_array(host)

    def is_done(self) -> bool:
        return all(event.query() for event in self._events.values())

    def wait(self) -> None:
        while not self.is_done():  # Synchronising would spin on a core.
            time.sleep(0.0005)
