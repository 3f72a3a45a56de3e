"""Findings about the size of a table's rows, and the directions that they use."""

from __future__ import annotations

from collections.abc import Iterator
from math import isfinite

import numpy as np

from recviz.analysis._findings._base import INFO, WARNING, Finding, Subject
from recviz.count._health import norms
from recviz.count._records import ALL, HOT
from recviz.count._summary import TableSummary

# In multiples of a table's `_scale`: a row has exploded, and it had begun to.
_EXPLODED, _GROWN = 30, 3
_VANISHED = 0.003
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
    stats = table.row_stats
    worst = int(stats.row[stats.drift.argmax()]) if len(stats) else None
    vast = int(np.count_nonzero(stats.drift >= _EXPLODED * _scale(table)))
    are_few = vast > 0 and table.drift[-1].p90 < _GROWN * _scale(table)
    which = f"Rows of {subject.name} have"
    if worst is not None and are_few and vast == 1:
        which = f"Row {subject.row(worst)} of {subject.name} has"
    elif worst is not None and vast:
        which = f"Rows of {subject.name}, most of all {subject.row(worst)}, have"
    fact = f"{which} grown to a norm of {largest:.2g}{began}. That was under way by step {grown:,}."
    finding = subject.finding("exploding", WARNING, largest, fact, _CALM)
    return finding._replace(step=grown, row=worst if are_few else None)


def _spread(table: TableSummary) -> tuple[float, float]:
    """How many times its start's the hottest rows' spread is: the widest, and the median."""
    _, start, now = table.vectors
    if len(start) < 2 or not np.isfinite(start + now).all():
        return 1.0, 1.0
    before, after = (np.linalg.svd(v - v.mean(axis=0), compute_uv=False) for v in (start, now))
    with np.errstate(all="ignore"):
        return float(after[0] / before[0]), float(np.median(after) / np.median(before))


def _collapse(
    subject: Subject, last: dict[int, dict[str, float]], has_grown: bool
) -> Iterator[Finding]:
    table, share = subject.table, subject.table.effective_rank_share
    alike = [
        g for g, p in last.items() if p["mean_cosine"] >= _COSINES[g] and p["read"] >= _LEAST_ROWS
    ]
    if share is not None and share <= _COLLAPSED_SHARE:
        value, decay = share * table.dim, ", or lower its weight decay" * table.traits.weight_decay
        fact = (
            f"The touched rows of {subject.name} have an effective rank of about {value:.1f} in "
            f"{table.dim} dimensions."
        )
        advice = f"Add negatives, if the model ranks by dot products{decay}."
    elif alike:
        value = last[alike[0]]["mean_cosine"]
        fact = (
            f"The {_WHOSE[alike[0]]} of {subject.name} point one way: the mean cosine between "
            f"two of them is {value:.2f}."
        )
        advice = "Add negatives or a bias term, or centre the rows."
    else:
        return
    # A click model's rows often learn a direction or two, and keep their start in the others.
    widest, median = _spread(table)
    if has_grown or median < 0.5 or (alike and widest < 2 and not started_trained(table)):
        yield subject.finding("collapse", WARNING, value, fact, _CALM if has_grown else advice)
    else:
        advice = (
            "That is usual in a click model. One that ranks by dot products may need negatives."
        )
        yield subject.finding("collapse", INFO, value, fact, advice)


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


def vanishing(subject: Subject) -> Iterator[Finding]:
    table = subject.table
    sizes = table.health.norm_p50[table.health.group == HOT]
    largest = max(
        sizes.max(initial=0),
        float(np.median(norms(table.vectors.start))) if len(table.vectors.row) else 0,
    )
    if len(sizes) and sizes[-1] < _VANISHED * largest and not table.non_finite_rows:
        fact = (
            f"The hottest rows of {subject.name} have shrunk from a norm of {largest:.2g} to "
            f"{sizes[-1]:.2g}, so they hardly tell ids apart."
        )
        advice = "Lower its weight decay or penalty. If the feature is of no use, drop it."
        yield subject.finding("vanishing", WARNING, sizes[-1] / largest, fact, advice)


def started_trained(table: TableSummary) -> bool:
    """Whether that is known, or its hottest rows began unlike random ones.

    Those are as long as any other row, and no two are more alike than chance has it.
    """
    start, stats = table.vectors.start.astype(np.float64), table.row_stats
    if table.traits.was_loaded or len(start) < _LEAST_ROWS or not np.isfinite(start).all():
        return table.traits.was_loaded and table.weight_checks.overwritten < 0.5
    others = stats.norm[~stats.trained & (stats.norm >= 0)]
    if len(others) >= _LEAST_ROWS and np.median(norms(start)) > (1.1 + table.dim**-0.5) * np.median(
        others
    ):
        return True
    directions = (centred := start - start.mean(axis=0)) / norms(centred).clip(1e-30)[:, None]
    cosines = np.einsum("ik,jk->ij", directions, directions)[np.triu_indices(len(start), 1)]
    chance = 1 / table.dim + 1 / len(start) ** 2
    return bool(np.mean(cosines**2) > (1.1 + 10 / len(start)) * chance)
