"""Findings about rows' values: how they move, their size, and the directions that they use."""

from __future__ import annotations

from collections.abc import Iterator
from math import isfinite

import numpy as np

from recviz.analysis._findings._base import ERROR, INFO, WARNING, Finding, Subject, count
from recviz.count._health import idle_movement, norms
from recviz.count._records import ALL, FOLLOWED, HOT
from recviz.count._summary import TableSummary, Traits

_LEAST_STEPS = 20
# Of a job whose ranks keep every checkpoint's sample, this many of the first are searched.
_EARLY_CHECKPOINTS = 12


def _onset(table: TableSummary) -> tuple[int | None, int]:
    """The first step in which a row may have stopped being finite, if known, and the last."""
    broken = table.row_stats[~np.isfinite(table.row_stats.drift)]
    latest = next((point.step for point in table.drift if not isfinite(point.max)), table.steps - 1)
    if table.traits.read_directly or not len(broken):
        return None, latest
    # Training breaks a row by looking it up. A checkpoint that read every row is proof too.
    starts = [point.step + 1 for point in table.drift if point.exact and point.step < latest]
    if table.drift and table.drift[-1].exact:
        starts.append(int(broken.first_step.min()))
    earliest = max(starts, default=None)
    if (last_lookup := int(broken.last_step.min())) >= (earliest or 0):
        latest = min(latest, last_lookup)
    return earliest, latest


def non_finite(subject: Subject) -> Iterator[Finding]:
    table = subject.table
    if not table.non_finite_rows:
        return
    rows = table.row_stats.row[~np.isfinite(table.row_stats.drift)][:3].tolist()
    examples = f", such as {', '.join(map(subject.row, rows))}" if rows else ""
    sampled = "" if table.drift and table.drift[-1].exact else "at least "
    (first, last), mend = (
        _onset(table),
        "check the inputs, lower the learning rate or clip gradients",
    )
    if table.weight_checks.began_broken:
        first, when = None, "Some were so before they were trained here."
        advice = "Mend the initial weights, or load an earlier checkpoint."
    elif first is None:
        when = "When that began cannot be told, as not every row is read."
        advice = f"Restore a checkpoint whose weights are all finite, then {mend}."
    else:
        span = (
            f"step {first:,}"
            if first >= last
            else f"step {first:,} at the earliest, and by step {last:,}"
        )
        when = f"That began in {span}."
        advice = f"Restore a checkpoint from before then, and {mend}."
    found = count(table.non_finite_rows, "row")
    fact = f"{subject.name} has {sampled}{found} with NaN or infinite values{examples}. {when}"
    finding = subject.finding("non_finite", ERROR, table.non_finite_rows, fact, advice)
    yield finding._replace(step=first, row=rows[0] if rows else None)


def not_learning(subject: Subject) -> Iterator[Finding]:
    table, steps = subject.table, subject.table.weight_checks.still_steps
    if not table.trainable or steps < _LEAST_STEPS or table.non_finite_rows:
        return
    whole = bool(table.drift) and table.drift[-1].exact and not table.traits.read_directly
    if table.traits.optimizer:
        advice = "Check that its learning rate is above 0, and that the loss depends on it."
    else:
        advice = "Give it to an optimizer that steps, or freeze it if it is not meant to learn."
    fact = "did not move" if whole else "none of the rows that were read moved"
    fact = f"{subject.name} was used in training for {steps:,} steps, and {fact}."
    yield subject.finding("not_learning", ERROR, steps, fact, advice)


def _cause_and_mend(traits: Traits, untouched: bool) -> str:
    decay = "put the table in a parameter group with `weight_decay=0`"
    plain = "use Adagrad or SGD without momentum for it"
    if traits.momentum and traits.weight_decay:
        cause, mend = f"{traits.optimizer}'s momentum and weight decay do", f"{plain}, and no decay"
    elif traits.weight_decay:
        cause, mend = "Weight decay does", decay
    elif traits.momentum and not untouched:
        cause, mend = f"{traits.optimizer}'s momentum does", plain
    else:
        likely = "Weight decay does" if untouched else "Momentum or weight decay does"
        cause = "Something besides its optimizer does" if traits.optimizer else likely
        return f"{cause} that. A delta tracker misses such rows; a `Publisher` does not."
    return f"{cause} that. A delta tracker misses such rows. If that matters, {mend}."


def moved_without_lookup(subject: Subject) -> Iterator[Finding]:
    table, history = subject.table, subject.table.row_history
    sampled = history.step[history.kind != FOLLOWED]
    steps = sampled[np.diff(sampled, prepend=-1) > 0].tolist()
    if not table.shares_hold or table.traits.read_directly or len(steps) < 3:
        return
    last = len(steps) - 3
    for start in (last, *range(min(last, _EARLY_CHECKPOINTS))):
        if found := idle_movement(history, steps[start : start + 3]):
            yield subject.finding(
                "moved_without_lookup",
                INFO,
                found.moved / found.idle,
                f"Rows of {subject.name} move with no lookup: {found.moved} of {found.idle} "
                f"sampled ones did between steps {steps[start]:,} and {steps[start + 2]:,}.",
                _cause_and_mend(table.traits, found.untouched),
            )
            return


def padding_row(subject: Subject) -> Iterator[Finding]:
    table, traits, signs = subject.table, subject.table.traits, subject.table.weight_checks
    name = f"The padding row of {subject.name}, {traits.padding_row},"
    if not table.padding:
        return
    if signs.padding_drift and traits.returns_padding and traits.read_directly:
        value, advice = signs.padding_drift, "Zero it after each step, unless the model masks it."
        fact = f"{name} has moved by {value:.3g}, as `padding_idx` does not cover other reads."
    elif signs.padding_norm and traits.returns_padding:
        value = signs.padding_norm
        fact = f"{name} has norm {value:.3g}, so padding adds a vector unless the model masks it."
        advice = "Zero it after the weights are initialised or loaded."
    elif signs.padding_drift and not (traits.weight_decay or traits.read_directly):
        value, advice = signs.padding_drift, "Mask it wherever the table is read."
        fact = f"{name} has moved by {value:.3g}, so a gradient reaches it."
    else:
        return
    yield subject.finding("padding_row", INFO, value, fact, advice)._replace(row=traits.padding_row)


# In multiples of a table's `_scale`: a row has exploded, and it had begun to.
_EXPLODED, _GROWN = 30, 3
_COLLAPSED_SHARE, _COLLAPSE_DIM = 0.3, 8
# Hot rows share more of a direction than others in any model.
_COSINES, _LEAST_ROWS = {ALL: 0.9, HOT: 0.95}, 20
_USED_SHARE, _WIDE = 0.25, 16
_WHOSE = {ALL: "touched rows", HOT: "hottest rows"}
_CALM = "Lower the learning rate or clip gradients, and check that the loss has a lower bound."


def _start(table: TableSummary) -> float:
    """About the largest norm that its rows had at first."""
    sizes = norms(table.vectors.start)
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def _scale(table: TableSummary) -> float:
    """Rows that start near zero grow many times over, so this is at least a row of ones' norm."""
    return float(max(_start(table), table.dim**0.5, 1))


def _exploding(subject: Subject, reach: float) -> Finding:
    table, start = subject.table, _start(subject.table)
    grown = next(point.step for point in table.drift if point.max >= _GROWN * _scale(table))
    largest = max(table.health.last(ALL).get("norm_max", 0), reach)
    began = f", from at most about {start:.2g}" if len(table.vectors.row) else ""
    fact = (
        f"Rows of {subject.name} have grown to a norm of {largest:.2g}{began}. That was under way "
        f"by step {grown:,}."
    )
    return subject.finding("exploding", WARNING, largest, fact, _CALM)._replace(step=grown)


def _collapse(
    subject: Subject, last: dict[int, dict[str, float]], has_grown: bool
) -> Iterator[Finding]:
    table, share = subject.table, subject.table.effective_rank_share
    decay = ", or lower its weight decay" * table.traits.weight_decay
    advice = _CALM if has_grown else f"If the model ranks by dot products, add negatives{decay}."
    if share is not None and share <= _COLLAPSED_SHARE:
        fact = (
            f"The touched rows of {subject.name} have an effective rank of about "
            f"{share * table.dim:.1f} in {table.dim} dimensions."
        )
        yield subject.finding("collapse", WARNING, share * table.dim, fact, advice)
        return
    for group, point in last.items():
        if point["mean_cosine"] >= _COSINES[group] and point["read"] >= _LEAST_ROWS:
            fact = (
                f"The {_WHOSE[group]} of {subject.name} point one way: the mean cosine between "
                f"two of them is {point['mean_cosine']:.2f}."
            )
            advice = _CALM if has_grown else "Add negatives or a bias term, or centre the rows."
            yield subject.finding("collapse", WARNING, point["mean_cosine"], fact, advice)
            return


def after_second_epoch(found: list[Finding]) -> list[Finding]:
    """Rows that memorise labels collapse too, and less regularisation would make that worse."""
    if not any(finding.kind == "second_epoch" for finding in found):
        return found
    advice = "This model may be overfitting, so measure it with `recviz.ablate` first."
    return [
        f._replace(advice=advice) if f.kind == "collapse" and f.advice != _CALM else f
        for f in found
    ]


def _unused_dims(subject: Subject, last: dict[int, dict[str, float]]) -> Iterator[Finding]:
    dim = subject.table.dim
    for group, point in last.items():
        if dim >= _WIDE and point["read"] >= 2 * dim and 0 < point["dims_95"] <= _USED_SHARE * dim:
            fact = (
                f"{point['dims_95']:.0f} of the {dim} dimensions of {subject.name} hold 95% of the "
                f"variance of its {_WHOSE[group]}."
            )
            advice = "A narrower table may do as well."
            yield subject.finding("unused_dims", INFO, point["dims_95"], fact, advice)
            return


def soundness(subject: Subject) -> Iterator[Finding]:
    """A few vast rows take over the spectrum, so rows that explode are not said to collapse."""
    table = subject.table
    reach = table.drift[-1].max if table.drift else 0.0
    if not isfinite(reach):
        return
    if reach >= _EXPLODED * _scale(table):
        yield _exploding(subject, reach)
        return
    last = {group: point for group in _WHOSE if (point := table.health.last(group))}
    # Rows that start equal and have not moved yet have not collapsed.
    start_equal = (ALL in last and not last[ALL]["dims_95"]) or table.effective_rank_share == 0
    if table.dim >= _COLLAPSE_DIM and (not start_equal or any(p.p50 for p in table.drift[-1:])):
        yield from _collapse(subject, last, reach >= _GROWN * _scale(table))
        yield from _unused_dims(subject, last)
