"""The summary that a Run or a Tracker prints as."""

from __future__ import annotations

from collections.abc import Sequence

from recviz._names import printable, short_names
from recviz.analysis import _views
from recviz.analysis._findings import shown
from recviz.analysis._findings._base import count
from recviz.count._summary import Summary, TableSummary

_HEADER = ("table", "rows", "touched", "lookups", "out of range", "skew", "median drift")
_MOST_FINDINGS = 5


def _cells(table: TableSummary, name: str) -> tuple[str, ...]:
    about = "" if table.is_exact else "~"
    skew = _views.skew(table)
    last = table.drift[-1] if table.drift else None
    return (
        name,
        f"{table.rows:,}",
        f"{about}{table.touched:,}",
        f"{'' if table.complete else '~'}{table.lookups:,}",
        f"{table.out_of_range:,}",
        "-" if skew is None else f"{about}{skew:.0%}",
        "-" if last is None else f"{'' if last.exact else '~'}{last.p50:.3g}",
    )


def aligned(grid: Sequence[Sequence[str]]) -> list[str]:
    """The grid's lines, with the first column to the left and the others to the right."""
    grid = [list(map(printable, line)) for line in grid]
    first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in grid]


def as_text(kind: str, summary: Summary, every_finding: bool = False) -> str:
    names = short_names(t.name for t in summary.tables)
    grid = [_HEADER, *(_cells(t, names[t.name]) for t in summary.tables)]
    lines = [f"recviz {kind}: {count(summary.steps, 'step')}, {count(len(names), 'table')}"]
    has_weights = any(table.dim for table in summary.tables)
    lines += aligned(grid if has_weights else [line[:-1] for line in grid])
    if any(cell.startswith("~") for line in grid for cell in line[1:]):
        lines.append("~ marks an estimate.")
    found = [finding for finding in shown(summary) if every_finding or finding.severity != "info"]
    listed = found if every_finding else found[:_MOST_FINDINGS]
    lines += [f"{f.severity.capitalize()}: {f.message}" for f in listed]
    if len(found) > len(listed):
        lines.append(f"{len(found) - len(listed):,} more are in run.findings().")
    lines += [f"Note: {note.text}" for note in summary.notes]
    return "\n".join(map(printable, lines))
