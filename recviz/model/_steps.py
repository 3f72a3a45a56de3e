"""What a step is, and which lookups train. That follows from the model's events and nothing else.

A pass is one call of the model, or calls of its parts until one of them repeats. Passes of parts
that wait for the same backward pass are one step. If none comes, each is a step of its own.

A step is, by the kind of loop:

- **Calls the model**: One call, in training or evaluation.
- **Calls only its parts, as through a `calculate_loss` method**: All lookups up to a backward pass,
  however often a table is read. With no backward pass, a step ends when a table's module is called
  again.
- **Makes no lookup, as a graph model**: One step of an optimizer that has any of its parameters.
- `track(model, optimizer=optimizer)`: All up to that optimizer's `step()`, so accumulation is one
  step. Evaluation without gradients belongs to the step before it.
- `tracker.step()`: All up to that call.

In compiled code and for frozen tables, a backward pass cannot be seen to reach a lookup, so the
optimizer's step stands in for it.

## Lookups that could not train

`count` and `eval_count` go by `train()` and `eval()`. Findings go by what could train: a row is
untrained until a lookup of it is made with gradients on in training mode, or is reached by a
backward pass. Once anything has trained, a pass whose graph is dropped with no backward pass did
not train either. Counting waits to see which it was, for at most four more passes, and until the
waiting ids take 1/32 of `memory` or 32 MB. After that, a pass in training mode counts as training.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recviz.count._batches import Outcome

# Passes that may wait for one backward pass.
_MOST_JOINED = 512
# Passes within which a first optimizer step is expected, where no backward pass can be seen.
_FIRST_STEP = 8
# A graph that is still alive this many passes after its step ended is taken to train.
_MOST_OVERDUE = 4


class Begin(NamedTuple):
    """A pass begins. It is `whole` if it is a call of the model itself."""

    serial: int
    whole: bool


class Lookup(NamedTuple):
    """A table's module is called. `payload` comes back with its Outcome."""

    source: object
    training: bool
    has_gradients: bool
    payload: Any = None
    nbytes: int = 0
    # Whether a pipeline makes it one or two calls before the model's call that it is for.
    is_early: bool = False


class Leave(NamedTuple):
    """A call of the model has returned."""


class HasGraph(NamedTuple):
    """The pass has an autograd graph, so its backward pass or its end will be seen."""

    serial: int


class Backward(NamedTuple):
    serial: int


class Freed(NamedTuple):
    """The pass's graph is gone, and no backward pass has reached it."""

    serial: int


class OptimizerStep(NamedTuple):
    """An optimizer has stepped. It `is_idle` if the model read its tables with no lookup."""

    optimizer: int | None
    is_idle: bool = False


class End(NamedTuple):
    """The user ends a step. From then on nothing else does.

    If it is a step `of_training`, the passes with no gradients that follow still belong to it.
    """

    of_training: bool = False


Event = Begin | Lookup | Leave | HasGraph | Backward | Freed | OptimizerStep | End


@dataclass(eq=False)
class _Pass:
    number: int
    whole: bool
    # Until something has trained, a loop with no backward pass may be a dry run of training.
    is_doubted: bool
    has_gradients: bool = False
    has_returned: bool = False
    has_graph: bool = False
    is_freed: bool = False
    is_reached: bool = False
    # The sources that ran in training mode, with gradients on.
    learners: set[object] = field(default_factory=set)
    # Set when its step is over: that step, the first pass in it, and how many had begun by then.
    step: int | None = None
    first: int = 0
    ended_at: int = 0

    @property
    def is_blind(self) -> bool:
        """Whether its backward pass cannot be seen, as in compiled code or with frozen tables."""
        return self.has_gradients and not self.has_graph

    @property
    def is_alive(self) -> bool:
        return self.has_graph and not self.is_freed


class Steps:
    """`take` each event in turn. `settled` then gives the lookups whose outcome is known."""

    def __init__(self, manual: bool, has_parameters: bool, most_waiting: float) -> None:
        """Past `most_waiting` bytes, the oldest lookup gets the outcome that is likeliest then."""
        self._manual, self._has_parameters, self._most_waiting = (
            manual,
            has_parameters,
            most_waiting,
        )
        # How many steps have ended, and whether another has begun.
        self.step, self._has_begun = 0, False
        # Whether a step of training has ended, and no lookup since has had gradients.
        self._is_between = False
        # The passes of this step. Any but the last still waited for a backward pass when it ended.
        self._joined: list[_Pass] = []
        self._now: _Pass | None = None
        self._serial, self._begun, self._usually_joined = -1, 0, 0
        self._graphs: dict[int, _Pass] = {}
        self._early: dict[object, int] = {}
        self._waiting: deque[tuple[Lookup, _Pass | Outcome]] = deque()
        self.waiting_bytes = 0
        # How many steps have trained, in all and by source, and the last that did.
        self.updates, self.learned = 0, Counter[object]()
        self._credited: tuple[int, set[object]] = (-1, set())
        # The most of them that an optimizer has gathered gradients over; 0 until one has stepped.
        self.accumulation = 0
        self._updates_at: dict[int, int] = {}

    @property
    def steps(self) -> int:
        """Those that have begun."""
        has_begun = self._has_begun and not self._is_between
        return max(self.step + has_begun, max(self._early.values(), default=-1) + 1)

    @property
    def most_ended(self) -> int:
        """How many would have ended, were each pass that waits a step of its own."""
        return self.step + len(self._joined) * (not self._manual)

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def take(self, event: Event) -> None:
        match event:
            case Lookup():
                self._look_up(event)
            case Begin(serial, whole):
                self.close(whole)
                self._open(whole)
                self._serial = serial
            case Leave() if self._now:
                self._now.has_returned = True
            case HasGraph(serial) if self._now and serial == self._serial:
                self._now.has_graph, self._now.is_freed = True, False
                self._graphs[serial] = self._now
            case Backward(serial) if serial in self._graphs:
                self._reach(self._graphs.pop(serial))
            case Freed(serial) if serial in self._graphs:
                self._graphs.pop(serial).is_freed = True
            case OptimizerStep(optimizer, is_idle):
                self._update(optimizer, is_idle)
            case End(of_training):
                self._end_step()
                self._manual, self._is_between = True, of_training

    def close(self, whole: bool) -> None:
        """What the next Begin does first. Doing it early changes nothing."""
        self._settle(for_good=whole and any(each.whole for each in self._joined))
        if self._has_begun and not (self._joined or self._manual):
            self.step, self._has_begun = self.step + 1, False

    def after_lookups(self, payload: Any) -> None:
        """Have `settled` give this too, once it has given the lookups so far."""
        self._waiting.append((Lookup(None, False, False, payload), Outcome(self.step, False, -1)))

    def _open(self, whole: bool) -> _Pass:
        if self._now:
            self._now.has_returned = True
        self._begun += 1
        self._now = _Pass(self._begun, whole, is_doubted=self.updates > 0)
        self._joined.append(self._now)
        self._has_begun = True
        return self._now

    def _look_up(self, lookup: Lookup) -> None:
        self.waiting_bytes += lookup.nbytes
        if lookup.is_early:
            coming, last = self.step + self._has_begun, self._early.get(lookup.source, -1)
            step = self._early[lookup.source] = min(max(last + 1, coming), coming + 1)
            self._waiting.append((lookup, Outcome(step, lookup.training, -1 - step)))
            return
        now = self._now or self._open(whole=False)
        if self._is_between and not lookup.has_gradients:
            self._waiting.append((lookup, Outcome(self.step - 1, False, now.number)))
            return
        if lookup.has_gradients:
            now.has_gradients, self._is_between = True, False
            if lookup.training:
                now.learners.add(lookup.source)
        self._waiting.append((lookup, now))

    def _update(self, optimizer: int | None, is_idle: bool) -> None:
        if is_idle:
            self.updates += 1
            if not self._manual:
                self.close(whole=True)
                self._open(whole=True)
                self._end_step()
        # That shows training where no backward pass can be seen to reach a lookup.
        for each in self._joined:
            if each.is_blind or (each is self._now and each.has_gradients):
                self._reach(each)
        if optimizer is not None:
            gathered = self.updates - self._updates_at.get(optimizer, 0)
            self.accumulation = max(self.accumulation, gathered, 1)
            self._updates_at[optimizer] = self.updates

    def _end_step(self) -> None:
        self._settle(for_good=True)
        if self._now and not self.updates:  # The user calls it a step, though none has trained yet.
            self.learned.update(self._now.learners)
        self.step, self._has_begun, self._now = self.step + 1, False, None

    def _reach(self, trained: _Pass) -> None:
        if not trained.is_reached:
            trained.is_reached, step = True, self.step if trained.step is None else trained.step
            if self._credited[0] != step:
                self._credited = step, set()
                self.updates += 1
            self.learned.update(trained.learners - self._credited[1])
            self._credited[1].update(trained.learners)

    def _may_be_reached(self, earlier: _Pass) -> bool:
        optimizes = self.accumulation > 0 or (self._has_parameters and self._begun <= _FIRST_STEP)
        return earlier.is_alive or (earlier.is_blind and optimizes)

    def _settle(self, for_good: bool) -> None:
        """Passes before the first that was reached are steps of their own. The rest are one."""
        joined = self._joined
        is_reached = any(each.is_reached for each in joined)
        while joined and not joined[0].is_reached:
            may_wait = not (is_reached or for_good or len(joined) >= _MOST_JOINED)
            if may_wait and self._may_be_reached(joined[0]):
                return
            self._leave_step([joined.pop(0)])
            self.step += bool(joined) and not self._manual
        if joined:
            self._usually_joined = len(joined)
            self._leave_step(joined)
            for each in joined:
                self._reach(each)
            joined.clear()

    def _leave_step(self, passes: list[_Pass]) -> None:
        for each in passes:
            each.step, each.first, each.ended_at = self.step, passes[0].number, self._begun

    def _is_settled(self, lookup: Lookup, owner: _Pass) -> bool:
        if owner.step is not None:
            may_change = owner.is_alive and not owner.is_reached
            if not may_change or self._begun > owner.ended_at + _MOST_OVERDUE:
                return True
        elif self._joined[0].is_reached:
            return True
        elif owner is not self._joined[0]:
            return False
        if not owner.has_gradients:
            return owner.has_returned
        return lookup.training and (not owner.is_doubted or (owner.is_blind and owner.has_returned))

    def _outcome(self, lookup: Lookup, owner: _Pass, apart: int = 0) -> Outcome:
        """The first passes of this step are taken to be steps of their own, so many of them."""
        step, first, is_reached = owner.step, owner.first, owner.is_reached
        if step is None:
            place = min(self._joined.index(owner), apart) if apart else 0
            step, first = self.step + place * (not self._manual), self._joined[place].number
            is_reached |= self._joined[place].is_reached
        may_train = owner.has_gradients and not (owner.is_doubted and owner.is_freed)
        return Outcome(step, is_reached or (may_train and lookup.training), first)

    def settled(self) -> Iterator[tuple[Any, Outcome]]:
        """Each lookup's payload and outcome, once and in order."""
        while self._waiting:
            lookup, owner = self._waiting[0]
            if isinstance(owner, _Pass):
                if self.waiting_bytes <= self._most_waiting and not self._is_settled(lookup, owner):
                    return
                owner = self._outcome(lookup, owner)
            self._waiting.popleft()
            self.waiting_bytes -= lookup.nbytes
            yield lookup.payload, owner

    def as_things_stand(self) -> tuple[int, list[tuple[Any, Outcome]]]:
        """The steps, and what still waits, were nothing more to happen. This changes nothing.

        Passes that wait in greater number than a step's usually do are then steps of their own.
        """
        joined, apart = self._joined, 0
        splits_all = any(each.is_reached for each in joined) or len(joined) > self._usually_joined
        while apart < len(joined) - 1 and not joined[apart].is_reached:
            if not splits_all and self._may_be_reached(joined[apart]):
                break
            apart += 1
        waiting = [
            (lookup.payload, self._outcome(lookup, by, apart) if isinstance(by, _Pass) else by)
            for lookup, by in self._waiting
        ]
        return max(self.steps, (self.step + apart + 1) * (apart > 0 and not self._manual)), waiting
