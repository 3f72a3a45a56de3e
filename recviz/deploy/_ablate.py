"""`ablate`: replaces rows by their table's mean, and measures the user's loss.

- The mean weighs each row by its training lookups. Zeros would be a value that the model never saw.
  A padding row is left alone, and each field of a shared table has its own line and mean.
- Bands are rows with 0, 1, 2 to 4, 5 to 19, 20 to 99, and 100 or more training lookups. With
  sampled counts there are two: the heavy rows, and the rest.
- Bands are measured when you ask for them or display the result, and only for tables with an effect
  on either loss; `bands(["item"])` names others. If the model has trained on since, they are
  refused.
- Quantized tables, DTensors and tables in FBGEMM's GPU cache are left out, with a note.

For a sharded or DDP model, call `ablate` and `bands` on every rank. Each may give its own snapshot
and its own held-out batches, and all get the same result.

## Noise

- If `loss` gives each example's loss, `gain_error` is the standard error of the paired differences.
  A gain counts if it is over 3.5 errors, or more with few examples, and over 0.01% of the loss.
- If it gives one number, `gain_error` is null, and a gain counts if it is over 0.25% of the loss. A
  table of random ids stays under that with some thousands of examples.
- If the mean loss differs between two calls, that noise is measured in six more. `gain_error` is
  then at least that, and a gain must also be over 6.3 times it.

Errors take the examples as independent. If a few users make most of them, return a loss for each
user. Every measurement starts from one state of torch's generator, so shuffling and sampled
negatives cancel out.

## What is left as it was

However `ablate` ends, by an exception or Ctrl-C too, the model has its weights' very bits, each
module's mode, and its buffers of up to 1 MB, such as running statistics. torch's generator has not
moved. Meanwhile one table at a time has a copy in host memory, and so have any with `max_norm`,
whose lookups rewrite them.

Trackers and publishers record no step or lookup during `ablate` or `masked`, and if they are read
meanwhile, they give the true weights. A `publish` that another thread has already begun may send
replaced rows, which the next one mends.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from recviz._progress import progress_bar
from recviz.analysis._findings._base import Subject
from recviz.analysis._findings._lookups import second_epoch
from recviz.analysis._run import Run
from recviz.analysis._worth import Effect
from recviz.deploy._losses import Loss, LossFunction
from recviz.deploy._segments import Band, Segment, Survey
from recviz.model import trial
from recviz.view._worth import Worth


def measure(
    model: nn.Module,
    survey: Survey,
    segment: Segment,
    bands: Iterable[Band],
    losses: Sequence[Loss],
) -> Iterator[Effect]:
    mean = segment.mean(survey.ranks)
    for band in bands:
        with trial(model, [segment.table]):
            segment.fill(band, mean)
            gains = [loss.gain() for loss in losses]
        rows = segment.size(band)
        names = segment.table.name, segment.field, segment.name
        yield Effect(*names, *band, rows, rows * segment.row_bytes, *gains)


class _Ablation:
    def __init__(
        self, model: nn.Module, run: Run, functions: dict[str, LossFunction], progress: bool
    ) -> None:
        self._model, self._functions, self.survey = model, functions, Survey(model, run)
        self._shows_progress = progress and self.survey.ranks.rank == 0
        self.first: list[Loss] = []

    @contextmanager
    def _losses(self, what: str, measurements: int) -> Iterator[list[Loss]]:
        survey, total = self.survey, (measurements + 2) * len(self._functions)
        with progress_bar(self._shows_progress, what, total, " evaluations") as bar:
            losses = [
                Loss(name, function, self._model, survey.tables, survey.ranks, bar)
                for name, function in self._functions.items()
            ]
            self.first = self.first or losses
            if not all(map(Loss.is_near, self.first, losses)):
                raise RuntimeError(
                    f"The loss was {self.first[0].value:.6g} and is now {losses[0].value:.6g}, so "
                    "the model or the data has changed. Call `ablate` again, and then `bands()`."
                )
            yield losses

    def tables(self, wanted: str | Iterable[str] | None) -> list[Effect]:
        self._segments = {segment.name: segment for segment in self.survey.segments(wanted)}
        with self._losses("Ablating tables", len(self._segments)) as losses:
            return [
                effect
                for segment in self._segments.values()
                for effect in measure(self._model, self.survey, segment, [Band()], losses)
            ]

    def bands(self, names: Sequence[str]) -> dict[str, list[Effect]]:
        bands = {self._segments[name]: self._segments[name].bands() for name in names}
        with self._losses("Ablating bands", sum(map(len, bands.values()))) as losses:
            return {
                segment.name: list(measure(self._model, self.survey, segment, some, losses))
                for segment, some in bands.items()
            }


def ablate(
    model: nn.Module,
    run: Run,
    loss: LossFunction,
    train_loss: LossFunction | None = None,
    tables: str | Iterable[str] | None = None,
    *,
    progress: bool = True,
) -> Worth:
    """Measure what each table is worth: how much the loss rises when its rows are their mean.

    Each loss is called once for each table or field, and twice on the unchanged model; if it is
    too noisy to judge by those two, six times more. It runs in eval mode without gradients.
    However this ends, the model is as it was, and trackers have seen nothing. For a sharded or
    DDP model, call it on every rank.

    The model is not trained again, so a gain is what this model gets from the table. Two tables
    that stand in for each other can both show none, and gains do not add up.

    Args:
        model: The trained model. A copy of one table at a time is kept in host memory.
        run: A Run of its training, whose counts weigh the mean and divide rows into bands.
        loss: Takes the model, and returns its loss on held-out data; lower is better. That is a
            number, or better the loss of each example, always in one order, which gives errors.
        train_loss: The same on some training data, to tell `memorised` from `harmful`.
        tables: The tables or fields to measure, if not all.
        progress: Show a bar if it takes more than a second.
    """
    functions = {"loss": loss} | ({} if train_loss is None else {"train_loss": train_loss})
    ablation = _Ablation(model, run, functions, progress)
    effects, survey = ablation.tables(tables), ablation.survey
    notes = [*(note for each in ablation.first for note in each.notes()), *survey.notes]
    repeated = {each.table.name for each in Subject.all_of(run._summary) if any(second_epoch(each))}
    value, is_alone = ablation.first[0].value, survey.ranks.size == 1
    return Worth(effects, ablation.bands, value, notes, repeated, is_alone)
