"""Findings about how rows move."""

from __future__ import annotations

from math import isfinite

import numpy as np

from recviz.run._findings._base import ERROR, WARNING, Finding, Subject, count
from recviz.run._record import FOLLOWED, TYPICAL, TableRecord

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


def _still_since(table: TableRecord, latest: int) -> int | None:
    """A step, no later than `latest`, since when the rows looked up have not moved."""
    lines, probes = table.lines, table.probes
    trained = lines.measured & (lines.count > 0)
    if trained.any() and all(point.max == 0 for point in table.drift):
        return int(lines.first_step[trained].min())
    # They may have moved once, when a checkpoint was loaded or `max_norm` first met them.
    mark = int(probes.step.max(initial=-1, where=probes.step < latest))
    then = (probes.step == mark) & (probes.kind == FOLLOWED) & probes.measured
    _, before, now = np.intersect1d(probes.row[then], lines.row, return_indices=True)
    trained_since = trained[now] & (lines.count[now] > probes.lookups[then][before])
    same = probes.drift[then][before] == lines.drift[now]
    still = trained_since.sum() >= _MOVED_ROWS and same.all()
    return mark + 1 if still else None


def not_learning(subject: Subject) -> Finding | None:
    last = max((feature.last_training_step for feature in subject.features), default=-1)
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
    table, probes = subject.table, subject.table.probes
    marks = probes.step[np.diff(probes.step, prepend=-1) > 0][-3:]
    if len(marks) < 3 or not table.whole:
        return None
    usable = (probes.kind != FOLLOWED) & probes.measured & np.isfinite(probes.drift)
    keys = probes.row * 2 + (probes.kind == TYPICAL)
    first, second, third = (np.flatnonzero(usable & (probes.step == step)) for step in marks)
    common, a, b = np.intersect1d(keys[first], keys[second], True, return_indices=True)
    _, both, c = np.intersect1d(common, keys[third], True, return_indices=True)
    first, second, third = first[a[both]], second[b[both]], third[c]
    idle = probes.last_step[third] <= marks[0]
    drift = probes.drift
    moved = idle & (drift[first] != drift[second]) & (drift[second] != drift[third])
    # Momentum moves only rows that have had a gradient, and weight decay moves all.
    touched = probes.kind[third] == TYPICAL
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
                f"between steps {marks[0]:,} and {marks[2]:,}, as {cause} makes them. A delta "
                "tracker does not report such rows. Use Adagrad, SparseAdam or a fused "
                "optimizer, without weight decay.",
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
