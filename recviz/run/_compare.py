"""`Run.compare`: two runs side by side."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from recviz._hashing import in_sample
from recviz._names import suffixes
from recviz.run import _views
from recviz.run._record import TableRecord

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from recviz.run._run import Run

Line = dict[str, Any]

_TABLE_MEASURES = {
    **dict.fromkeys(("rows", "lookups"), pl.Int64),
    **dict.fromkeys(("lookups_per_step", "coverage", "skew", "drift_p50", "drift_p99"), pl.Float64),
}
_OVERLAPS = ("hot_overlap", "traffic_overlap", "unseen_share", "unseen_share_other")
_FEATURE_MEASURES = {
    "lookups": pl.Int64,
    **dict.fromkeys(("mean_length", "empty_share", "mean_stride", "duplication"), pl.Float64),
}


class Comparison:
    """Two runs side by side; see `Run.compare`.

    A measure `x` has three columns: `x` for this run, `x_other`, and `x_diff`, which is
    `x - x_other`. `found_in` is "both", "this" or "other", and the side that is absent is null.
    """

    def __init__(self, this: Run, other: Run, hot: int, tables: Mapping[str, str]) -> None:
        pairs = _pair_tables(this, other, tables)
        self._tables = _table_frame(this, other, pairs, hot)
        self._features = _feature_frame(this, other, pairs)
        self._hot = hot

    def tables(self) -> pl.DataFrame:
        """A line per table. Lookups are those of training and evaluation together.

        `hot_overlap` is the share of the hottest rows that both runs have among theirs, and
        `traffic_overlap` the share of lookups that go to the same rows (1 - total variation).
        `unseen_share` is this run's share of lookups on rows that the other never looked up.
        `coverage` is the share of rows touched. These and `skew` are estimates unless `exact`,
        and the drifts unless `drift_exact`.
        """
        return self._tables.clone()

    def features(self) -> pl.DataFrame:
        """A line per feature and table that it feeds, with the measures of `Run.features`.

        `length_distance` is the total variation between the two distributions of bag length,
        from 0 for equal to 1 for disjoint. `exact` is false if either run lacks some batches, and
        `duplication_exact` if either measured duplication on a sample.
        """
        return self._features.clone()

    def plot(self, names: tuple[str, str] = ("this run", "other run")) -> go.Figure:
        """Overlap, coverage and drift per table, and bag lengths per feature."""
        from recviz.plots._comparison import figure

        return figure(self._tables, self._features, self._hot, names)

    def __repr__(self) -> str:
        shared = [
            f"{frame.filter(found_in='both').height:,} of {frame.height:,} {noun}"
            for frame, noun in ((self._tables, "tables"), (self._features, "features"))
        ]
        return f"<recviz comparison, {' and '.join(shared)} in both: tables(), features(), plot()>"


def _owners(tables: Iterable[TableRecord]) -> dict[str, str]:
    """The table of each dotted suffix that names only one."""
    users: dict[str, set[str]] = {}
    for table in tables:
        for name in (table.name, *table.aliases):
            for suffix in suffixes(name):
                users.setdefault(suffix, set()).add(table.name)
    return {s: names.pop() for s, names in users.items() if len(names) == 1 and not s.isdigit()}


def _pair_tables(this: Run, other: Run, given: Mapping[str, str]) -> dict[str, str]:
    """This run's tables to the other's: as given, by name, then by the longest shared suffix."""
    pairs = {this._table(a).name: other._table(b).name for a, b in given.items()}
    if len(set(pairs.values())) < len(given):
        raise ValueError("`tables` names a table twice. Pair each table with one other.")
    ours, theirs = _owners(this._record.tables), _owners(other._record.tables)
    names = {table.name for table in other._record.tables}
    candidates = [(t.name, t.name) for t in this._record.tables if t.name in names]
    shared = sorted(ours.keys() & theirs.keys(), key=lambda suffix: (-suffix.count("."), suffix))
    taken = set(pairs.values())
    for a, b in candidates + [(ours[suffix], theirs[suffix]) for suffix in shared]:
        if a not in pairs and b not in taken:
            pairs[a] = b
            taken.add(b)
    return pairs


def _kept(table: TableRecord, rows: np.ndarray) -> np.ndarray:
    """Which of `rows` the table would have counted. Samples are drawn from each shard's start."""
    starts = np.unique([0, *(shard.first_row for shard in table.shards)])
    local = rows - starts[np.searchsorted(starts, rows, side="right") - 1]
    return in_sample(local, round(-np.log2(table.row_sample)))


def _overlaps(a: TableRecord, b: TableRecord, hot: int) -> Line:
    sample = min(a.row_sample, b.row_sample)
    sides = []
    for lines in (a.lines, b.lines):
        rows = lines.row.astype(np.int64)
        # A row that only one run would have counted says nothing about overlap.
        kept = _kept(a, rows) & _kept(b, rows) if sample < 1 else slice(None)
        sides.append((rows[kept], lines.lookups[kept]))
    most = min(ceil(hot * sample), *(len(rows) for rows, _ in sides))
    if not most:
        return {}
    tops = [rows[np.argsort(-counts, kind="stable")[:most]] for rows, counts in sides]
    (rows_a, _), (rows_b, _) = sides
    _, *places = np.intersect1d(rows_a, rows_b, assume_unique=True, return_indices=True)
    shared = [(counts[at], counts.sum()) for (_, counts), at in zip(sides, places, strict=True)]
    traffic = np.minimum(*(counts / total for counts, total in shared)).sum()
    unseen = [1 - counts.sum() / total for counts, total in shared]
    values = len(np.intersect1d(tops[0], tops[1])) / most, min(1.0, traffic), *unseen
    return dict(zip(_OVERLAPS, map(float, values), strict=True))


def _table_line(table: TableRecord, steps: int) -> Line:
    last = table.drift[-1] if table.drift else None
    return {
        "table": table.name,
        "rows": table.rows,
        "lookups": table.lookups,
        "lookups_per_step": table.lookups / steps if steps else None,
        "coverage": _views.touched(table) / max(table.rows, 1),
        "skew": _views.skew(table),
        "drift_p50": last and last.p50,
        "drift_p99": last and last.p99,
        "exact": _views.is_exact(table),
        "drift_exact": last is None or last.exact,
    }


def _side_by_side(
    pairs: Iterable[tuple[Line, Line, Line]], first: Line, measures: Line, flags: tuple[str, ...]
) -> pl.DataFrame:
    """From (this run's line, the other's, figures of both), of which any may be empty."""
    lines = [
        {
            **b,
            **{name: a.get(name) for name in measures},
            **{name: value for name, value in a.items() if name in first},
            **{f"{name}_other": value for name, value in b.items()},
            **{name: a.get(name, True) and b.get(name, True) for name in flags},
            **both,
            "found_in": "both" if a and b else "this" if a else "other",
        }
        for a, b, both in pairs
    ]
    sides = {name + end: kind for name, kind in measures.items() for end in ("", "_other", "_diff")}
    frame = pl.DataFrame(lines, schema={**first, **sides, **dict.fromkeys(flags, pl.Boolean)})
    return frame.with_columns(
        (pl.col(name) - pl.col(f"{name}_other")).alias(f"{name}_diff") for name in measures
    )


def _table_frame(this: Run, other: Run, pairs: Mapping[str, str], hot: int) -> pl.DataFrame:
    theirs = {table.name: table for table in other._record.tables}
    lines = []
    for a in this._record.tables:
        b = theirs.pop(pairs[a.name]) if a.name in pairs else None
        both = (_table_line(b, other.steps), _overlaps(a, b, hot)) if b else ({}, {})
        lines.append((_table_line(a, this.steps), *both))
    lines += [({}, _table_line(b, other.steps), {}) for b in theirs.values()]
    first = {
        **dict.fromkeys(("table", "table_other", "found_in"), pl.String),
        **dict.fromkeys(_OVERLAPS, pl.Float64),
    }
    return _side_by_side(lines, first, _TABLE_MEASURES, ("exact", "drift_exact"))


def _feature_lines(run: Run, names: Mapping[str, str]) -> dict[tuple[str, str | None], Line]:
    """Keyed by feature and by the name that `names` gives its table, if any."""
    lengths: dict[str, dict[int, int]] = {}
    for feature, length, bags in run.lengths().iter_rows():
        lengths.setdefault(feature, {})[length] = bags
    whole = {table.name: table.whole for table in run._record.tables}
    # A missing rank's batches are lost to a feature even if its table lies on other ranks.
    present = all(rank.status in ("running", "finished") for rank in run._record.ranks)
    lines = {}
    for line in run.features().to_dicts():
        feature, table = line["feature"], names.get(line["table"], line["table"])
        line.update(lengths=lengths.get(feature, {}), exact=present and whole[line["table"]])
        # A plain embedding's feature is named after its table, and so has its prefix.
        lines[table, None if feature == line["table"] else feature] = line
    return lines


def _length_distance(a: Mapping[int, int], b: Mapping[int, int]) -> float | None:
    bags_a, bags_b = sum(a.values()), sum(b.values())
    if not bags_a or not bags_b:
        return None
    return sum(abs(a.get(n, 0) / bags_a - b.get(n, 0) / bags_b) for n in sorted({*a, *b})) / 2


def _feature_frame(this: Run, other: Run, pairs: Mapping[str, str]) -> pl.DataFrame:
    theirs, lines = _feature_lines(other, {}), []
    for key, a in _feature_lines(this, pairs).items():
        b = theirs.pop(key, {}) if a["table"] in pairs else {}
        distance = _length_distance(a["lengths"], b.get("lengths", {}))
        lines.append((a, b, {"length_distance": distance}))
    lines += [({}, b, {}) for b in theirs.values()]
    first = {
        **dict.fromkeys(("feature", "table", "found_in"), pl.String),
        "length_distance": pl.Float64,
    }
    return _side_by_side(lines, first, _FEATURE_MEASURES, ("exact", "duplication_exact"))
