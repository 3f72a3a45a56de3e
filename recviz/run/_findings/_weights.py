"""Findings about how rows move."""

from __future__ import annotations

from math import isfinite

import numpy as np

from recviz.count._summary import FOLLOWED, TYPICAL, TableSummary
from recviz.run._findings._base import ERROR, WARNING, Finding, Subject, count

_LEAST_STEPS = 20
_MOVED_SHARE, _MOVED_ROWS = 0.5, 3
_COLLAPSED_SHARE, _COLLAPSE_DIM = 0.3, 8


def non_finite(subject: Subject) -> Finding | None:
    table = subject.table
    if not table.non_finite_rows:
        return None
    rows = table.lines.row[~np.isfinite(table.lines.drift)][:3]
    examples = f", such as {', '.join(subject.row(int(row)) for row in rows)}" if len(rows) else ""
    first = next((point.step for point in table.drift if not isfinite(point.max)), None)
    when = "" if first is None else f", first seen after step {first:,}"
    sampled = "" if table.drift and table.drift[-1].exact else "at least "
    return subject.finding(
        "non_finite",
        ERROR,
        table.non_finite_rows,
        f"{subject.name} has {sampled}{count(table.non_finite_rows, 'row')} with NaN or infinite "
        f"values{examples}{when}. Restore an earlier checkpoint, then check the inputs, lower the "
        "learning rate or clip gradients.",
    )


def _still_since(table: TableSummary, latest: int) -> int | None:
    """A step, no later than `latest`, since when the rows looked up have not moved."""
    lines, history = table.lines, table.row_history
    trained = lines.measured & (lines.count > 0)
    if trained.any() and all(point.max == 0 for point in table.drift):
        return int(np.maximum(lines.first_step, lines.drift_from)[trained].min())
    # They may have moved once, when a checkpoint was loaded or `max_norm` first met them.
    checkpoint = int(history.step.max(initial=-1, where=history.step < latest))
    then = (history.step == checkpoint) & (history.kind == FOLLOWED) & history.measured
    _, before, now = np.intersect1d(history.row[then], lines.row, return_indices=True)
    trained_since = trained[now] & (lines.count[now] > history.lookups[then][before])
    same = history.drift[then][before] == lines.drift[now]
    still = trained_since.sum() >= _MOVED_ROWS and same.all()
    return checkpoint + 1 if still else None


def not_learning(subject: Subject) -> Finding | None:
    last = max((feature.last_training_step for feature in subject.features), default=-1)
    last = min(last, subject.table.steps - 1)  # A live table's summary can be older than that.
    since = (
        _still_since(subject.table, last + 1 - _LEAST_STEPS) if subject.table.trainable else None
    )
    steps = 0 if since is None else last + 1 - since
    if steps < _LEAST_STEPS:
        return None
    return subject.finding(
        "not_learning",
        ERROR,
        steps,
        f"{subject.name} was looked up in training for {steps:,} steps, and did not move. "
        "Check that its optimizer has it, that the learning rate is above 0, and that the loss "
        "depends on it.",
    )


def moved_without_lookup(subject: Subject) -> Finding | None:
    """A late update or a loaded checkpoint moves a row once, so rows must move twice running."""
    table, history = subject.table, subject.table.row_history
    sampled = history.step[history.kind != FOLLOWED]
    checkpoints = sampled[np.diff(sampled, prepend=-1) > 0][-3:]
    if len(checkpoints) < 3 or not table.complete:
        return None
    usable = (history.kind != FOLLOWED) & history.measured & np.isfinite(history.drift)
    keys = history.row * 2 + (history.kind == TYPICAL)
    first, second, third = (np.flatnonzero(usable & (history.step == step)) for step in checkpoints)
    common, a, b = np.intersect1d(keys[first], keys[second], True, return_indices=True)
    _, both, c = np.intersect1d(common, keys[third], True, return_indices=True)
    first, second, third = first[a[both]], second[b[both]], third[c]
    idle = history.last_step[third] <= checkpoints[0]
    drift = history.drift
    moved = idle & (drift[first] != drift[second]) & (drift[second] != drift[third])
    # Momentum moves only rows that have had a gradient, and weight decay moves all.
    touched = history.kind[third] == TYPICAL
    for among, cause in (
        (~touched, "weight decay or a tied output layer"),
        (touched, "dense momentum, as in Adam, or weight decay"),
    ):
        some, out_of = int((moved & among).sum()), int((idle & among).sum())
        if some >= _MOVED_ROWS and some >= _MOVED_SHARE * out_of:
            return subject.finding(
                "moved_without_lookup",
                WARNING,
                some / out_of,
                f"{some} of {out_of} sampled rows of {subject.name} kept moving with no lookup "
                f"between steps {checkpoints[0]:,} and {checkpoints[2]:,}, as {cause} makes "
                "them. A delta tracker does not report such rows. Use Adagrad, SparseAdam or a "
                "fused optimizer, without weight decay.",
            )
    return None


def collapse(subject: Subject) -> Finding | None:
    table, share = subject.table, subject.table.effective_rank_share
    # Rows that start equal and have not moved yet have not collapsed.
    moved = any(point.p50 > 0 for point in table.drift[-1:])
    if (
        share is None
        or share > _COLLAPSED_SHARE
        or table.dim < _COLLAPSE_DIM
        or not (moved or share)
    ):
        return None
    return subject.finding(
        "collapse",
        WARNING,
        share * table.dim,
        f"The touched rows of {subject.name} have an effective rank of about "
        f"{share * table.dim:.1f} in {table.dim} dimensions. Add negatives or lower the "
        "regularisation, or make the table narrower.",
    )
