"""Getting ids and rows out of tensors, and onto the host."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from recviz import _native

# From this many bytes numpy asks for huge pages, which are far cheaper to touch for the first time.
_HUGE = 1 << 22
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_BITS = {1: torch.uint8, 2: torch.int16}


class Unreadable(Exception):
    """A table's weights cannot be read safely. Its lookups can still be counted."""


def is_freed(tensor: Tensor) -> bool:
    """Whether its memory has been given back, so that reading it would crash the process."""
    return type(tensor) is Tensor and not tensor.untyped_storage().nbytes() and tensor.numel() > 0


def at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype is torch.float64 else values.float()


def for_numpy(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    tensor = tensor.detach()
    return tensor if tensor.dtype in _NUMPY_FLOATS else tensor.view(_BITS[tensor.itemsize])


def as_array(tensor: Tensor) -> np.ndarray:
    """A view of a CPU tensor. A float type that numpy lacks comes as its bits, in integers."""
    # Not by way of `Tensor.numpy`, after which the user could never resize that tensor again.
    return np.from_dlpack(for_numpy(tensor))


def beside(other: Tensor, values: Tensor) -> Tensor:
    """`values` on the device of `other`. A copy from pinned memory does not wait for a GPU."""
    if other.is_cuda and values.is_cpu:
        return values.pin_memory().to(other.device, non_blocking=True)
    return values.to(other.device)


def row_source(values: Tensor) -> tuple[int, int, int] | None:
    """The address, stride and width of the rows, in bytes, if the compiled loops can read them."""
    if not (_native.built and type(values) is Tensor and values.is_cpu):
        return None
    strides, size, start = values.stride(), values.itemsize, values.data_ptr()
    packed = len(strides) == 2 and strides[1] == 1
    if not (packed and start) or is_freed(values):
        return None
    return start, size * strides[0], size * values.shape[1]


def where(mask: Tensor) -> Tensor:
    """For recviz's own tensors. On the CPU, numpy is several times faster."""
    if mask.is_cpu:
        return torch.from_numpy(np.flatnonzero(mask.numpy()))
    return mask.nonzero().squeeze(1)


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, for any tensor, the user's too."""
    if is_freed(values):
        raise Unreadable("its weights are freed in mid-step")
    rows, source = beside(values, rows), row_source(values)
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
