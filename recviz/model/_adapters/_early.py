"""Copies a batch that a TorchRec pipeline is about to free, before any hook can see it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from recviz.model._adapters._base import Call, Unseen
from recviz.model._adapters._torchrec import read_batch
from recviz.model._tensors import is_freed


class EarlyCopies:
    """Stands in for a sharded module's `input_dist`, for all the trackers that watch the module."""

    def __init__(self, module: Any, peers: Iterable[nn.Module]) -> None:
        """Any of the `peers` may have the batch freed, since they share it."""
        self._module, self._peers, self._users = module, peers, 0
        self._input_dist, self._was_own = module.input_dist, "input_dist" in vars(module)
        self._copies: WeakKeyDictionary[KeyedJaggedTensor, Call] = WeakKeyDictionary()

    @classmethod
    def on(cls, module: Any, peers: Iterable[nn.Module]) -> EarlyCopies:
        if not isinstance(module.input_dist, cls):
            module.input_dist = cls(module, peers)
        module.input_dist._users += 1
        return module.input_dist  # type: ignore[no-any-return]

    def release(self) -> None:
        self._users -= 1
        if not self._users and self._module.input_dist is self:
            del self._module.input_dist
            if self._was_own:
                self._module.input_dist = self._input_dist

    def __call__(self, context: Any, *args: Any, **kwargs: Any) -> Any:
        if self._users and not torch.compiler.is_dynamo_compiling():
            with suppress(Exception):  # `read` reports a batch that has no copy.
                self._copy(args[0] if args else kwargs["features"])
        return self._input_dist(context, *args, **kwargs)

    def _copy(self, batch: Any) -> None:
        frees = any(getattr(peer, "_free_features_storage_early", False) for peer in self._peers)
        if frees and (call := read_batch(batch, True)):
            parts: Any = (
                part.detach().clone() if isinstance(part, Tensor) else part for part in call
            )
            self._copies[batch] = Call(*parts)

    def read(self, batch: Any) -> Call | None:
        training = self._module.training
        if not (isinstance(batch, KeyedJaggedTensor) and _was_freed(batch)):
            return read_batch(batch, training)
        if batch not in self._copies:
            raise Unseen("a pipeline freed a batch that was on its way when recviz attached")
        return self._copies[batch]._replace(training=training)


def _was_freed(batch: KeyedJaggedTensor) -> bool:
    parts = batch.values(), batch.lengths_or_none(), batch.offsets_or_none()
    return any(map(is_freed, parts))
