"""The user's loss, and how much of a change in it is more than noise."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import expm1, inf, isfinite, sqrt
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn

from recviz.analysis._worth import Gain
from recviz.deploy._ranks import Ranks
from recviz.model import Table, trial, writing

LossFunction = Callable[[Any], Any]

# Noise passes this many standard errors once in 2,000 tries.
_ERRORS = 3.5
# The share of the loss below which no gain counts. One number does not show how much it owes to
# the choice of examples, which for a table of random ids is about this much with 2,000 of them.
_LEAST_OF_EXAMPLES, _LEAST_OF_NUMBER = 1e-4, 2.5e-3
# Two calls show that a loss is noisy, and not how noisy. That takes this many, unless their
# difference is so many times less than any gain that counts.
_NOISY_CALLS, _NEGLIGIBLE = 8, 50
# Running statistics and counters are no larger than this many bytes.
_SMALL_BUFFER = 1 << 20


def _errors_of(measurements: int) -> float:
    """`_ERRORS` for an error that was itself estimated: Wallace's form of Student's t."""
    freedom = measurements - 1
    return sqrt(freedom * expm1(_ERRORS**2 / (freedom - 0.5)))


def _is_small(buffer: Any) -> bool:
    is_plain = type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_meta
    return is_plain and buffer.nbytes <= _SMALL_BUFFER


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has the mode and the small buffers that it had."""
    modules = list(nn.Module.modules(model))
    modes = [module.training for module in modules]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None and _is_small(buffer)
    ]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        with writing():
            model.train(modes[0])
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
            for module, name, buffer, copy in buffers:
                module._buffers[name] = buffer
                if buffer.shape == copy.shape and not torch.equal(buffer, copy):
                    buffer.copy_(copy)


def _same_random_numbers() -> Any:
    return torch.random.fork_rng(
        [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    )


def _flat(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return values.detach().to("cpu", torch.float64, copy=True).flatten().numpy()
    if isinstance(values, (list, tuple)):
        return np.concatenate([np.zeros(0), *map(_flat, values)])
    return np.asarray(values).astype(np.float64, casting="same_kind").ravel()


class Loss:
    """Measures a model against the unchanged one. Every rank gets the same figures.

    Each measurement starts from the same state of torch's generator, so a loss that samples
    negatives or shuffles compares like with like, and training draws what it would have drawn.
    """

    def __init__(
        self,
        name: str,
        function: LossFunction,
        model: nn.Module,
        tables: Sequence[Table],
        ranks: Ranks,
        bar: Any,
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"`{name}` is a {type(function).__name__}. Give a function that takes the model, "
                "and returns its loss on some data."
            )
        self._name, self._function, self._model = name, function, model
        self._ranks, self._bar = ranks, bar
        self._rewritten = [table for table in tables if table.rewrites]
        with _same_random_numbers():
            self._before = self._call(model)
            # Ranks that have the very same losses have evaluated the same examples.
            checksums = ranks.each(lambda: crc32(self._before.tobytes()))
            self._distinct = [checksums.index(each) for each in dict.fromkeys(checksums)]
            self.value, _, self._examples = self._pooled(self._before)
            if not isfinite(self.value):
                raise ValueError(
                    f"`{name}` is {self.value} for the model as it is, so nothing can be compared "
                    "with it. See whether `run.findings()` names rows that are not finite."
                )
            self.is_number = not self._examples
            share = _LEAST_OF_NUMBER if self.is_number else _LEAST_OF_EXAMPLES
            self.least = share * abs(self.value)
            # The standard deviation between calls, and how many of those noise may come to.
            self.noise, self._noise_errors = self._measure_noise()

    def _call(self, model: nn.Module) -> np.ndarray:
        results: list[np.ndarray] = []

        def call() -> None:
            with trial(model, self._rewritten), _evaluating(model):
                result = self._function(model)
            try:
                results.append(_flat(result))
            except (TypeError, ValueError):
                raise TypeError(
                    f"`{self._name}` returned a {type(result).__name__}. Return a number, or "
                    "better a tensor with the loss of each example."
                ) from None
            if len(results[0]) != len(vars(self).get("_before", results[0])):
                raise ValueError(
                    f"`{self._name}` returned {len(self._before):,} losses and then "
                    f"{len(results[0]):,}. Give the same examples in each call, in one order."
                )

        self._ranks.each(call)
        self._bar.update(1)
        return results[0]

    def _pooled(self, values: np.ndarray) -> tuple[float, float, int]:
        """The mean over all ranks, its standard error, and the examples; 0 for single numbers."""

        def moments() -> tuple[int, float, float]:
            with np.errstate(all="ignore"):
                return len(values), float(values.sum()), float(np.square(values).sum())

        each = self._ranks.each(moments)
        count, total, squares = map(sum, zip(*(each[rank] for rank in self._distinct), strict=True))
        if not count:
            raise ValueError(f"`{self._name}` returned no losses. Give it some data.")
        if max(size for size, _, _ in each) == 1:
            return total / count, 0.0, 0
        variance = max(squares - total * total / count, 0) / (count - 1)
        return total / count, sqrt(variance / count), int(count)

    def _change(self, model: nn.Module) -> tuple[float, float, int]:
        return self._pooled(self._call(model) - self._before)

    def _measure_noise(self) -> tuple[float, float]:
        change, error, examples = self._change(self._model)
        if error and abs(change) <= _errors_of(examples) * error:
            # Each example's own noise, which the error of each gain has in it too.
            return (error / sqrt(2) if abs(change) > 1e-9 * error else 0.0), 0.0
        if _NEGLIGIBLE * abs(change) <= self.least:
            return abs(change) / sqrt(2), 0.0
        self._bar.total += _NOISY_CALLS - 2
        more = [self._change(self._model)[0] for _ in range(_NOISY_CALLS - 2)]
        return float(np.std([0, change, *more], ddof=1)), _errors_of(_NOISY_CALLS)

    def gain(self, model: nn.Module | None = None) -> Gain:
        """How much higher the loss is now, or is for another model."""
        with _same_random_numbers():
            change, error, examples = self._change(self._model if model is None else model)
        if not isfinite(change):
            return Gain(inf, None, self.least)
        noise = sqrt(2) * self.noise
        of_examples = _errors_of(examples) * error if examples else 0
        margin = max(self.least, of_examples, self._noise_errors * noise)
        return Gain(change, max(error, noise) if examples or self._noise_errors else None, margin)

    def is_near(self, other: Loss) -> bool:
        """Whether the two began from one loss, but for noise."""
        noise = max(self._noise_errors, _ERRORS) * sqrt(2) * max(self.noise, other.noise)
        return abs(self.value - other.value) <= max(noise, _LEAST_OF_EXAMPLES * abs(self.value))

    def notes(self) -> list[str]:
        said = []
        if self.is_number:
            said.append(
                f"`{self._name}` is one number, so how much it owes to the choice of examples is "
                f"not known, and gains under {self.least:.2g} count as none. For an error, return "
                "the loss of each example."
            )
        if self.noise:
            said.append(
                f"`{self._name}` varies by about {self.noise:.2g} between calls on the unchanged "
                "model. Errors and verdicts allow for that. Fix its data and seeds for finer ones."
            )
        return said
