"""Operations on tensors that the CPU does several times faster in numpy or in a compiled loop.

Those that go through numpy are for recviz's own tensors: it stops a tensor from being resized.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from recviz import _native
from recviz._hashing import in_sample

# From this many bytes numpy asks for huge pages, which are far cheaper to touch for the first time.
_HUGE = 1 << 22
_WORTH_NARROWING = 4096


def where(mask: Tensor) -> Tensor:
    return (
        torch.from_numpy(np.flatnonzero(mask.numpy())) if mask.is_cpu else mask.nonzero().squeeze(1)
    )


def where_sampled(rows: Tensor, level: int) -> Tensor:
    """The positions of the int64 rows that are `in_sample`."""
    if not _native.serves(rows):
        return where(in_sample(rows, level))
    positions = np.empty(len(rows), np.int64)
    return torch.from_numpy(positions[: _native.sampled(rows, len(rows), level, positions)])


def take(values: Tensor, positions: Tensor) -> Tensor:
    """`values[positions]`, for one-dimensional integers."""
    if values.is_cpu:
        return torch.from_numpy(values.numpy().take(positions.numpy()))
    return values.index_select(0, positions)


def take_rows(values: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
    """`values[rows]`, for any tensor, the user's too. `out` must be contiguous."""
    rows = rows.to(values.device)
    packed = values.dim() == 1 or (values.dim() == 2 and values.stride(1) == 1)
    if not (packed and _native.serves(values) and _native.serves(rows) and values.data_ptr()):
        return torch.index_select(values, 0, rows, out=out)
    count, size, shape = rows.shape[0], values.itemsize, values.shape
    width = size * shape[1:].numel()
    if out is None and count * width >= _HUGE:
        out = torch.from_numpy(np.empty((count, width), np.uint8)).view(values.dtype)
        out = out.view(count, *shape[1:])
    elif out is None:
        out = values.new_empty((count, *shape[1:]))
    elif (out.dtype, out.nbytes) != (values.dtype, count * width):
        raise ValueError("The rows do not fit the tensor that is to take them.")
    source = values.data_ptr(), shape[0], size * values.stride(0), width
    if _native.gather(*source, rows.long().contiguous(), count, _native.address(out, size)) < count:
        raise IndexError(f"A row is out of range for a table of {shape[0]:,} rows.")
    return out


def narrowed(ids: Tensor) -> Tensor:
    """A copy of the ids, in half the bytes where that is quick to prove exact."""
    count = ids.shape[0]
    if count >= _WORTH_NARROWING and ids.itemsize == 8 and _native.serves(ids):
        narrow = ids.new_empty(count, dtype=torch.int32)
        if _native.narrow(ids.contiguous(), count, narrow):
            return narrow
    return ids.clone()


def sort(values: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


def top(values: Tensor, rows: Tensor, most: int) -> Tensor:
    """The positions of the largest values; among equals, those of the lowest rows."""
    if len(values) <= most:
        return torch.arange(len(values), device=values.device)
    least = values.topk(most).values[-1]
    above, tied = where(values > least), where(values == least)
    return torch.cat([above, tied[rows[tied].topk(most - len(above), largest=False).indices]])


def bounds(values: Tensor) -> tuple[int, int]:
    """The least and the greatest of some integers; zeros if there are none."""
    if not len(values):
        return 0, 0
    low, high = values.aminmax()
    return int(low), int(high)


def spread(values: np.ndarray, times: np.ndarray, device: torch.device) -> Tensor:
    """`np.repeat`, made on `device`."""
    if device.type == "cpu":
        return torch.from_numpy(np.repeat(values, times))
    return torch.as_tensor(values, device=device).repeat_interleave(
        torch.as_tensor(times, device=device), output_size=int(times.sum())
    )


# The rest take consecutive runs of int64 `values`, whose `sizes` add up to their number.


def run_sums(values: Tensor, sizes: Tensor) -> Tensor:
    """Overflow wraps."""
    if _native.serves(values):
        sums = torch.empty_like(sizes)
        _native.run_sums(values, sizes, len(sizes), sums)
        return sums
    running = torch.nn.functional.pad(values.cumsum(0), (1, 0))
    ends = running.index_select(0, sizes.cumsum(0))
    return ends.diff(prepend=ends.new_zeros(1))


def tally(
    cells: np.ndarray, values: Tensor, sizes: np.ndarray, starts: np.ndarray, shift: int = 0
) -> None:
    """Each value adds one to the flat cell `starts[run] + (value >> shift)`."""
    if _native.serves(values):
        _native.histogram(values, sizes, len(sizes), starts, shift, cells, cells.size)
        return
    index = (values >> shift).int()
    if starts.any():
        index += spread(starts.astype(np.int32), sizes, values.device)
    cells += torch.bincount(index, minlength=cells.size).cpu().numpy().reshape(cells.shape)
