"""Which table of one run is which of another, and how their learning compares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from recviz._names import suffixes
from recviz.count._summary import Summary, TableSummary, TableTotals


def _owners(tables: Iterable[TableTotals]) -> dict[str, str]:
    """The table of each dotted suffix that names only one."""
    users: dict[str, set[str]] = {}
    for table in tables:
        for name in (table.name, *table.aliases):
            for suffix in suffixes(name):
                users.setdefault(suffix, set()).add(table.name)
    return {s: names.pop() for s, names in users.items() if len(names) == 1 and not s.isdigit()}


def pair_tables(this: Summary, other: Summary, given: Mapping[str, str]) -> dict[str, str]:
    """This run's tables to the other's: as given, by name, then by the longest shared suffix."""
    pairs = {this.named(a).name: other.named(b).name for a, b in given.items()}
    if len(set(pairs.values())) < len(given):
        raise ValueError("`tables` names a table twice. Pair each table with one other.")
    ours, theirs = _owners(this.totals), _owners(other.totals)
    names = {table.name for table in other.totals}
    candidates = [(t.name, t.name) for t in this.totals if t.name in names]
    shared = sorted(ours.keys() & theirs.keys(), key=lambda suffix: (-suffix.count("."), suffix))
    taken = set(pairs.values())
    for a, b in candidates + [(ours[suffix], theirs[suffix]) for suffix in shared]:
        if a not in pairs and b not in taken:
            pairs[a] = b
            taken.add(b)
    return pairs


def has_trained(table: TableSummary) -> bool:
    return any(point.max != 0 for point in table.drift[-1:])


def learning_ratio(table: TableSummary, other: TableSummary) -> float | None:
    """How many times as far its rows had moved as the other's, at the shorter run's last step."""
    curves = table.drift_curve, other.drift_curve
    if not all(map(len, curves)):
        return None
    step = min(curve.step[-1] for curve in curves)
    for quantile in ("p50", "max"):
        ours, theirs = (np.interp(step, each.step, getattr(each, quantile)) for each in curves)
        if ours and theirs:
            break
    with np.errstate(all="ignore"):
        return float(ours / theirs) if ours or theirs else 1.0
