"""The summary that a Run or a Tracker prints as."""

from __future__ import annotations

from collections.abc import Sequence

from recviz._names import short_names
from recviz.run import _views
from recviz.run._findings import findings
from recviz.run._findings._base import count
from recviz.run._record import RunRecord, TableRecord

_HEADER = ("table", "rows", "touched", "lookups", "out of range", "skew", "median drift")
_MOST_FINDINGS = 5


def _cells(table: TableRecord, name: str) -> tuple[str, ...]:
    about = "" if _views.is_exact(table) else "~"
    skew = _views.skew(table)
    last = table.drift[-1] if table.drift else None
    return (
        name,
        f"{table.rows:,}",
        f"{about}{_views.touched(table):,}",
        f"{'' if table.whole else '~'}{table.lookups:,}",
        f"{table.out_of_range:,}",
        "-" if skew is None else f"{about}{skew:.0%}",
        "-" if last is None else f"{'' if last.exact else '~'}{last.p50:.3g}",
    )


def aligned(grid: Sequence[Sequence[str]]) -> list[str]:
    """The grid's lines, with the first column to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in grid]


def summary(kind: str, record: RunRecord) -> str:
    names = short_names(t.name for t in record.tables)
    grid = [_HEADER, *(_cells(t, names[t.name]) for t in record.tables)]
    lines = [f"recviz {kind}: {count(record.steps, 'step')}, {count(len(names), 'table')}"]
    lines += aligned(grid)
    if any(cell.startswith("~") for line in grid for cell in line[1:]):
        lines.append("~ marks an estimate.")
    grave = [finding for finding in findings(record) if finding.severity != "info"]
    lines += [f"{f.severity.capitalize()}: {f.message}" for f in grave[:_MOST_FINDINGS]]
    if len(grave) > _MOST_FINDINGS:
        lines.append(f"{len(grave) - _MOST_FINDINGS:,} more are in run.findings().")
    return "\n".join([*lines, *(f"Note: {note}" for note in record.notes)])
