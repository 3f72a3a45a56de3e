"""Follows each pass through the model to its backward pass, to learn what a step is and trains."""

from __future__ import annotations

import weakref
from collections import Counter
from time import monotonic
from typing import Any

from torch import Tensor
from torch.fx import Proxy

from recviz.count._batches import Pass
from recviz.model._adapters._base import Source
from recviz.model._clock import Clock
from recviz.model._guard import has_gradients

# Seconds for which counting waits to learn what becomes of a pass.
_PATIENCE = 0.25
# The first steps take longest to count, so they do not wait for as long as they train.
_HURRIED_STEPS = 16
# Passes that may wait for one backward pass.
_MOST_JOINED = 512
# Passes within which a first optimizer step is expected, where no backward pass can be seen.
_FIRST_STEP = 8


class _Graph:
    """Autograd's nodes own this, so it lives as long as a backward pass can reach them."""

    __slots__ = ("__weakref__", "_pass")

    def __init__(self, owner: ModelPass) -> None:
        # A model may hold its graph in a cycle that Python cannot collect.
        self._pass = weakref.ref(owner)

    def __call__(self, gradients: Any) -> None:
        if (owner := self._pass()) is not None:
            owner.reach()


class ModelPass(Pass):
    """One call of the model, or calls of its parts until one of them repeats."""

    __slots__ = (
        "__weakref__",
        "_clock",
        "_doubted",
        "_due",
        "_graph",
        "has_gradients",
        "is_current",
        "learners",
        "whole",
    )

    def __init__(self, clock: Passes, whole: bool, joined: bool) -> None:
        self._clock, self.step, self.whole, self.joined = clock, clock.step, whole, joined
        # Whether any lookup had gradients on, and whether it can still be joined.
        self.has_gradients, self.is_current, self.reached = False, True, False
        self._graph: weakref.ref[_Graph] | None = None
        # Until something has trained, a loop with no backward pass may be a dry run of training.
        self._doubted = clock.updates > 0
        follows = clock.now.reached if clock.now else not clock.begun
        is_hurried = follows and clock.updates < _HURRIED_STEPS
        self._due = 0.0 if is_hurried else monotonic() + _PATIENCE
        # The sources that ran in training mode, with gradients on.
        self.learners: list[Source] = []

    def follow(self, node: Any) -> None:
        graph = self._graph() if self._graph else None
        if graph is None:
            self._graph = weakref.ref(graph := _Graph(self))
        node.register_prehook(graph)

    @property
    def is_blind(self) -> bool:
        """Whether its backward pass cannot be seen, as in compiled code or with frozen tables."""
        return self.has_gradients and self._graph is None

    @property
    def is_alive(self) -> bool:
        return self._graph is not None and self._graph() is not None

    def reach(self) -> None:
        if not self.reached:
            self.reached = True
            self._clock.credit(self)

    def may_train(self) -> bool:
        return self.has_gradients and (not self._doubted or self.is_blind or self.is_alive)

    def is_open(self) -> bool:
        unsettled = self.is_current or (self._doubted and self.is_alive)
        return unsettled and not self.reached and monotonic() < self._due


class Passes(Clock):
    """Parts of the model that are called again before a backward pass stay in the same step.

    If none comes, they were steps of their own after all, and are numbered again.
    """

    # Whether the model has any parameter for an optimizer.
    may_learn = False

    def __init__(self, manual: bool = False) -> None:
        # The sources whose output is yet to come, of a lookup with gradients.
        self.unfollowed: set[Source] = set()
        super().__init__(manual)

    def restart(self) -> None:
        super().restart()
        # The passes of this step. Any but the last still waited for a backward pass when it ended.
        self._joined: list[ModelPass] = []
        self.now: ModelPass | None = None
        self.unfollowed.clear()
        self.begun = self._usually_joined = 0
        # How many steps have trained, in all and by source, and the last that did.
        self.updates, self.learned = 0, Counter[Source]()
        self._credited: tuple[int, set[Source]] = (-1, set())
        # The most of them that an optimizer has gathered gradients over; 0 until one has stepped.
        self.accumulation = 0

    def begin(self, whole: bool) -> None:
        joined = self._joined
        if len(joined) == 1 and (joined[0].reached or (whole and joined[0].whole)):
            joined.pop().is_current = (
                False  # As `_settle` would, but this is on the path of a call.
            )
        elif joined:
            self._settle(whole and any(each.whole for each in joined))
        if self.ran and not (joined or self.manual):
            self.step += 1
        self.ran.clear()
        self.unfollowed.clear()
        self.now = now = ModelPass(self, whole, bool(joined))
        joined.append(now)
        self.begun += 1

    def is_over_for(self, source: Source) -> bool:
        """Whether a call of `source` starts another pass."""
        now, callers = self.now, self.callers
        return now is None or (
            (source in self.ran or now.reached) and not (callers.frames and callers.has_any())
        )

    def add(self, source: Source, training: bool) -> ModelPass:
        now: ModelPass = self.now  # type: ignore[assignment]
        self.ran.add(source)
        if has_gradients():
            now.has_gradients = True
            self.unfollowed.add(source)
            if training:
                now.learners.append(source)
        return now

    def follow(self, source: Source, output: Any) -> None:
        self.unfollowed.discard(source)
        # A compiled lookup leaves its source there, and a tracer may be the next to call it.
        if (now := self.now) and now.has_gradients and not isinstance(output, Proxy):
            for values in source.outputs(output):
                if isinstance(values, Tensor) and (node := values.grad_fn) is not None:
                    now.follow(node)

    def end_step(self) -> None:
        self._settle(True)
        if self.now and not self.updates:  # The user calls it a step, though none has trained yet.
            self.learned.update(set(self.now.learners))
        self.now = None
        self.advance()

    def take_stock(self) -> None:
        """Passes that wait in greater number than a step's usually do are steps of their own."""
        joined = self._joined
        if not any(each.reached for each in joined):
            too_many = len(joined) > self._usually_joined
            while len(joined) > 1 and (too_many or not self._waits(joined[0])):
                self._split()

    def _waits(self, earlier: ModelPass) -> bool:
        optimizes = self.accumulation > 0 or (self.may_learn and self.begun <= _FIRST_STEP)
        return earlier.is_alive or (earlier.is_blind and optimizes)

    def _settle(self, for_good: bool) -> None:
        joined = self._joined
        reached = any(each.reached for each in joined)
        while joined and not joined[0].reached:
            if self._waits(joined[0]) and not (reached or for_good or len(joined) >= _MOST_JOINED):
                return
            self._split()
        if reached:
            self._usually_joined = len(joined)
        for each in joined:
            each.reach()
        joined.clear()

    def _split(self) -> None:
        joined = self._joined
        if len(joined) > 1:
            joined[1].joined = False
            if not self.manual:
                self.step += 1
                for each in joined[1:]:
                    each.step += 1
        joined.pop(0).is_current = False

    def credit(self, trained: ModelPass) -> None:
        if self._credited[0] != trained.step:
            self._credited = trained.step, set()
            self.updates += 1
        counted = self._credited[1]
        self.learned.update(new := set(trained.learners) - counted)
        counted |= new

    def optimizer_stepped(self) -> None:
        """That shows training where no backward pass can be seen to reach a lookup."""
        for each in self._joined:
            if each.is_blind or (each is self.now and each.has_gradients):
                each.reach()
