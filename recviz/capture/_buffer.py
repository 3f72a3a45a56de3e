"""The ids that hooks have copied, waiting in order to be counted."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz.count import _batches
from recviz.count._batches import Batches, Layout, Pass
from recviz.model import Call, bookkeeping
from recviz.model._transfer import Transfer

# What Python spends on holding one call, in ids.
_CALL_IDS = 32
# Waking the worker for fewer ids than this would cost more than counting them.
_WORTH_WAKING = 1 << 17
# How far the host may run ahead of an accelerator.
_STEPS_AHEAD = 4
_LEAST_IDS, _MOST_SPARES = 2048, 2
# Unlike `ctypes.memmove`, this keeps the GIL, which another thread could hold on to for 5 ms.
_memmove = ctypes.PYFUNCTYPE(*[ctypes.c_void_p] * 3, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


class Block(NamedTuple):
    """Consecutive calls, with the arrays that their ids and lengths lie in."""

    calls: list[_batches.Call]
    ids: np.ndarray
    lengths: np.ndarray
    transfer: Transfer
    # What comes from an accelerator: its place in those arrays, and where it arrives.
    arriving: list[tuple[np.ndarray, np.ndarray]]
    # The buffer's `appended` at its end.
    until: int = 0

    def settled(self) -> int:
        """How many of its first calls need not wait to learn what becomes of their pass."""
        waiting = (at for at, call in enumerate(self.calls) if call[1].is_open())
        return next(waiting, len(self.calls))

    def take(self, count: int) -> Batches:
        while self.arriving:
            place, values = self.arriving.pop()
            place[:] = values
        calls, self.calls[:count] = self.calls[:count], []
        return Batches(calls, self.ids, self.lengths[: max(0, *(call[-1] for call in calls))])


class IdBuffer:
    """One thread at a time appends, and one at a time takes from `queue`.

    The queue holds Blocks, and whatever else has to be done in their order.
    """

    def __init__(self, nbytes: int) -> None:
        self.queue: deque[Any] = deque()
        self._nbytes = nbytes
        self.expect(0)
        # The CUDA streams that lookups have run on.
        self.streams: set[Any] = set()
        # Ids ever appended.
        self.appended = 0
        self.lock = threading.Lock()
        self._spares: list[Block] = []
        self._begin(np.empty(_LEAST_IDS, np.int64), np.empty(0, np.int64))

    def expect(self, ids: int) -> None:
        """An accelerator sends this many ids a step. They must be able to wait for a few steps."""
        usual = self._nbytes // 8 // 2
        # In ids: the most that may wait, and how many the worker should be woken for.
        self.limit = max(usual, _STEPS_AHEAD * ids)
        self.hand_over = max(min(usual // 2, _WORTH_WAKING), ids)

    def _begin(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        self._block = Block([], ids, lengths, Transfer(), [])
        self._ids_at, self._ids_used, self._lengths_used = ids.ctypes.data, 0, 0
        # The last place stays free, as `Features` needs.
        self._ids_room, self._lengths_room = len(ids) - 1, len(lengths)

    def append(self, layout: Layout, call: Call, now: Pass, flags: int) -> None:
        """The per-call path. A call that is cut short leaves no trace."""
        _, ids, lengths, strides, _, weights, examples, sizes, _ = call
        count, bags = ids.numel(), 0
        if lengths is not None:
            if sizes is not None and not len(layout.described):
                # Its bags are of no interest, so each key's ids can be one.
                lengths, strides = torch.tensor(sizes, device="cpu"), (1,) * layout.keys
            bags = lengths.numel()
        with self.lock:
            if self._ids_used + count > self._ids_room or (
                bags and self._lengths_used + bags > self._lengths_room
            ):
                self._renew(count, bags)
            block, start = self._block, self._ids_used
            stop, first_bag, end_bag = start + count, -1, -1
            plain = type(ids) is Tensor and ids.is_cpu and ids.dtype is torch.int64
            if plain and ids.is_contiguous() and (source := ids.data_ptr()):
                _memmove(self._ids_at + 8 * start, source, 8 * count)
            else:
                self._copy(ids, block.ids[start:stop])
            if lengths is not None:
                first_bag, end_bag = self._lengths_used, self._lengths_used + bags
                self._copy(lengths, block.lengths[first_bag:end_bag])
                self._lengths_used = end_bag
            kept = None
            if weights is not None and flags & _batches.SEARCHED:
                flat = weights.detach().flatten()
                kept = block.transfer.start(flat.clone() if flat.is_cpu else flat)
            self._ids_used = stop
            self.appended += count + bags + _CALL_IDS
            block.calls.append(
                (layout, now, strides, kept, flags, examples, start, stop, first_bag, end_bag)
            )

    def _copy(self, values: Tensor, place: np.ndarray) -> None:
        if values.is_cpu:
            torch.from_numpy(place).copy_(values)
        else:
            self._block.arriving.append((place, self._block.transfer.start(values)))
            self.streams.update(self._block.transfer.events)

    def _renew(self, ids: int = 0, lengths: int = 0) -> None:
        """Queue the block, and begin one with room for at least this much."""
        old = self._block
        spare = self._spares.pop() if self._spares else None
        arrays = []
        for index, needed, used in ((1, ids + 1, self._ids_used), (2, lengths, self._lengths_used)):
            size = len(old[index])  # type: ignore[arg-type]
            if used + needed > size:
                size = max(needed + needed // 8, min(2 * (used + needed), 2 * self.hand_over), size)
            fits = spare is not None and len(spare[index]) >= size  # type: ignore[arg-type]
            arrays.append(spare[index] if spare and fits else np.empty(size, np.int64))
        with bookkeeping():
            if old.calls:
                self.queue.append(old._replace(until=self.appended))
            self._begin(*arrays)  # type: ignore[arg-type]

    def seal(self, then: object = None) -> None:
        """Queue all that was appended, and `then` after it."""
        with self.lock:
            if self._block.calls:
                self._renew()
            if then is not None:
                self.queue.append(then)

    def recycle(self, block: Block) -> None:
        """Memory that was used before is far cheaper than new."""
        if len(self._spares) < _MOST_SPARES and len(block.ids) <= self.limit // 2:
            self._spares.append(block._replace(calls=[], arriving=[]))
