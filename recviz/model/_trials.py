"""Lets a model run with other values in its tables, and leaves no trace of that.

No tracker hears its calls meanwhile, and whatever reads a table's weights gets the true ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from recviz.model._adapters._base import Table, true_weights
from recviz.model._events import streams_of
from recviz.model._guard import bookkeeping
from recviz.model._tensors import Unreadable


def writable_parts(table: Table) -> list[Tensor]:
    """The storage of the rows that this process holds. Raises Unreadable if it has no values."""
    parts = table.storage() if table.held else []
    if any(part.is_meta for part in parts):
        raise Unreadable("it is on the meta device, so pass the trained model")
    if any(len(part) != table.held for part in parts):
        raise Unreadable("it is pruned already, so pass the trained model")
    return parts


@contextmanager
def trial(model: nn.Module, tables: Iterable[Table]) -> Iterator[None]:
    """The `tables` may be written to inside, and get their bits back however the block ends.

    Until then a copy of each is in host memory. Trials may be nested.
    """
    saved = [(part, part.to("cpu", copy=True)) for t in tables for part in writable_parts(t)]
    outermost = {
        part.data_ptr(): copy for part, copy in saved if part.data_ptr() not in true_weights
    }
    streams, token = streams_of(model), object()
    try:
        true_weights.update(outermost)
        for events in streams:
            events.wiring.pauses.add(token)
            events.listener.wait_for_readers()
        yield
    finally:
        with writing():
            for part, copy in saved:
                part.copy_(copy)
            for address in outermost:
                true_weights.pop(address, None)
            for events in streams:
                events.wiring.pauses.discard(token)


@contextmanager
def writing() -> Iterator[None]:
    """For writes that Ctrl-C must not cut short. Inference mode may write to any tensor."""
    with bookkeeping(), torch.inference_mode():
        yield
