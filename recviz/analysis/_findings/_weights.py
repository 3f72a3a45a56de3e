"""Findings about rows' values: whether they are finite, and how they move."""

from __future__ import annotations

from collections.abc import Iterator
from math import isfinite

import numpy as np

from recviz.analysis._findings._base import ERROR, INFO, WARNING, Finding, Subject, count
from recviz.count._health import idle_movement
from recviz.count._records import ALL, FOLLOWED
from recviz.count._summary import TableSummary, Traits

_LEAST_STEPS = 20
# Of a job whose ranks keep every checkpoint's sample, this many of the first are searched.
_EARLY_CHECKPOINTS = 12
_HALVES, _STUCK_SHARE = ("float16", "bfloat16"), 0.3
# A step that moves rows by less than this share of their norm is near float32's rounding.
_ROUNDING = 1e-6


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
    if table.traits.eps_vanishes and not table.weight_checks.began_broken:
        when = (
            f"{table.traits.optimizer}'s `eps` is 0 in float16, so its first step divides 0 by 0."
        )
        first, advice = 0, "Keep the table in float32, or set `eps` to 1e-4 or more."
    elif table.weight_checks.began_broken:
        first, when = None, "Some already did when tracking began."
        advice = "Mend the initial weights, or load an earlier checkpoint."
    elif first is None:
        when = "Too few rows were read to tell when that began."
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
    if table.traits.dtype in _HALVES:
        advice += f" Small updates also round away in {table.traits.dtype}."
    updates = table.health.update_ratio[
        (table.health.group == ALL) & (table.health.update_ratio > 0)
    ]
    if len(updates) and updates[-1] < _ROUNDING < updates.max() / 10:
        fact = f"The updates of {subject.name} shrank, and have been 0 for {steps:,} steps."
        yield subject.finding("not_learning", INFO, steps, fact, "It may have converged.")
        return
    fact = "did not move" if whole else "none of the rows that were read moved"
    which = "the last " if any(point.max > 0 for point in table.drift[-1:]) else ""
    fact = f"{subject.name} was used in training for {which}{steps:,} steps, and {fact}"
    fact += " in those." if which else "."
    yield subject.finding("not_learning", ERROR, steps, fact, advice)


def rounded_away(subject: Subject) -> Iterator[Finding]:
    table, (rows, start, now) = subject.table, subject.table.vectors
    stats = table.row_stats[table.row_stats.trained & (table.row_stats.drift_from < 0)]
    busy = np.isin(rows, stats.row[stats.count >= _LEAST_STEPS])
    if table.traits.dtype not in _HALVES or table.steps < _LEAST_STEPS or not busy.any():
        return
    if _STUCK_SHARE <= (share := float((start == now)[busy].mean())) < 1:
        fact = (
            f"{share:.0%} of the values in the hottest rows of {subject.name} have never changed: "
            f"their updates round away in {table.traits.dtype}."
        )
        advice = "Keep the table in float32, or use an optimizer that rounds stochastically."
        yield subject.finding("precision", WARNING, share, fact, advice)


def overwritten(subject: Subject) -> Iterator[Finding]:
    if (share := subject.table.weight_checks.overwritten) >= 0.5:
        fact = (
            f"Weights were loaded into {subject.name} and then overwritten: by its first step, "
            f"{share:.0%} of the sampled rows had changed with no lookup."
        )
        advice = "Load the checkpoint after the code that initialises the weights."
        yield subject.finding("overwritten", WARNING, share, fact, advice)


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
