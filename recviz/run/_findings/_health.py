"""Findings about the size of rows, and the directions that they use."""

from __future__ import annotations

from collections.abc import Iterator
from math import isfinite

import numpy as np

from recviz.count._health import ALL, HOT, norms
from recviz.count._summary import TableSummary
from recviz.run._findings._base import INFO, WARNING, Finding, Subject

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
    largest = table.health.of(ALL)["norm_max"][-1:].max(initial=reach)
    began = f", from at most about {start:.2g}" if len(table.vectors.row) else ""
    fact = (
        f"Rows of {subject.name} have grown to a norm of {largest:.2g}{began}. That was under way "
        f"by step {grown:,}."
    )
    return subject.finding("exploding", WARNING, largest, fact, _CALM)._replace(step=grown)


def _collapse(subject: Subject, last: dict[int, np.void], has_grown: bool) -> Iterator[Finding]:
    table, share = subject.table, subject.table.effective_rank_share
    advice = _CALM if has_grown else "Add negatives or lower the regularisation."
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


def _unused_dims(subject: Subject, last: dict[int, np.void]) -> Iterator[Finding]:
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
    last = {group: own[-1] for group in _WHOSE if len(own := table.health.of(group))}
    # Rows that start equal and have not moved yet have not collapsed.
    start_equal = (ALL in last and not last[ALL]["dims_95"]) or table.effective_rank_share == 0
    if table.dim >= _COLLAPSE_DIM and (not start_equal or any(p.p50 for p in table.drift[-1:])):
        yield from _collapse(subject, last, reach >= _GROWN * _scale(table))
        yield from _unused_dims(subject, last)
