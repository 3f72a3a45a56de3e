"""`Run.compare`: two runs side by side."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from recviz._errors import RecvizWarning
from recviz._names import suffixes
from recviz.count._summary import Summary, TableSummary
from recviz.run import _features, _views
from recviz.run._overlap import OVERLAPS, aligned, beyond_chance, overlaps
from recviz.run._record import Record

if TYPE_CHECKING:
    import plotly.graph_objects as go

Line = dict[str, Any]

_TABLE_MEASURES = {
    **dict.fromkeys(("rows", "lookups"), pl.Int64),
    **dict.fromkeys(("lookups_per_step", "coverage", "skew", "drift_p50", "drift_p99"), pl.Float64),
}
_FEATURE_MEASURES = {
    "lookups": pl.Int64,
    **dict.fromkeys(("mean_length", "empty_share", "mean_stride", "duplication"), pl.Float64),
}


class Comparison:
    """Two runs side by side; see `Run.compare`.

    A measure `x` has three columns: `x` for this run, `x_other`, and `x_diff`, which is
    `x - x_other`. `found_in` is "both", "this" or "other", and the side that is absent is null.
    """

    def __init__(
        self, this: Record, other: Record, hot: int, tables: Mapping[str, str], same_ids: bool
    ) -> None:
        pairs = _pair_tables(this.summary, other.summary, tables)
        self._tables = _table_frame(this, other, pairs, hot, same_ids)
        self._features = _feature_frame(this.summary, other.summary, pairs)
        self._hot = hot

    def tables(self) -> pl.DataFrame:
        """A line per table. Lookups are those of training and evaluation together.

        `hot_overlap` is the share of the hottest rows that both runs have among theirs, and
        `traffic_overlap` the share of lookups that go to the same rows (1 - total variation).
        `unseen_share` is this run's share of lookups on rows that the other never looked up.
        `coverage` is the share of rows touched. These and `skew` are estimates unless `exact`,
        and the drifts unless `drift_exact`. The overlaps are null unless `rows_match`.

        `traffic_change` is the share of lookups that moved to other rows, less what chance would
        give. `change`, from 0 to 1, ranks the tables by that and by their drift.
        """
        return self._tables.clone()

    def features(self) -> pl.DataFrame:
        """A line per feature and table that it feeds, with the measures of `Run.features`.

        `length_distance` is the total variation between the two distributions of bag length,
        from 0 for equal to 1 for disjoint, and `change` is that less what chance would give.
        `exact` is false if either run lacks some batches, and `duplication_exact`
        if either measured duplication on a sample.
        """
        return self._features.clone()

    def plot(self, names: tuple[str, str] = ("this run", "other run")) -> go.Figure:
        """Traffic and drift per table, and bag lengths per feature, by falling `change`."""
        from recviz.plots._comparison import figure

        return figure(self._tables, self._features, self._hot, names)

    def __repr__(self) -> str:
        shared = [
            f"{frame.filter(found_in='both').height:,} of {frame.height:,} {noun}"
            for frame, noun in ((self._tables, "tables"), (self._features, "features"))
        ]
        return f"<recviz comparison, {' and '.join(shared)} in both: tables(), features(), plot()>"


def _owners(tables: Iterable[TableSummary]) -> dict[str, str]:
    """The table of each dotted suffix that names only one."""
    users: dict[str, set[str]] = {}
    for table in tables:
        for name in (table.name, *table.aliases):
            for suffix in suffixes(name):
                users.setdefault(suffix, set()).add(table.name)
    return {s: names.pop() for s, names in users.items() if len(names) == 1 and not s.isdigit()}


def _pair_tables(this: Summary, other: Summary, given: Mapping[str, str]) -> dict[str, str]:
    """This run's tables to the other's: as given, by name, then by the longest shared suffix."""
    pairs = {this.named(a).name: other.named(b).name for a, b in given.items()}
    if len(set(pairs.values())) < len(given):
        raise ValueError("`tables` names a table twice. Pair each table with one other.")
    ours, theirs = _owners(this.tables), _owners(other.tables)
    names = {table.name for table in other.tables}
    candidates = [(t.name, t.name) for t in this.tables if t.name in names]
    shared = sorted(ours.keys() & theirs.keys(), key=lambda suffix: (-suffix.count("."), suffix))
    taken = set(pairs.values())
    for a, b in candidates + [(ours[suffix], theirs[suffix]) for suffix in shared]:
        if a not in pairs and b not in taken:
            pairs[a] = b
            taken.add(b)
    return pairs


def _table_line(table: TableSummary) -> Line:
    last = table.drift[-1] if table.drift else None
    return {
        "table": table.name,
        "rows": table.rows,
        "lookups": table.lookups,
        "lookups_per_step": table.lookups / table.steps if table.steps else None,
        "coverage": table.touched / max(table.rows, 1),
        "skew": _views.skew(table),
        "drift_p50": last and last.p50,
        "drift_p99": last and last.p99,
        "exact": table.is_exact,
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


def _change(frame: pl.DataFrame) -> pl.Expr:
    """Drift counts by its ratio against the other tables', since a longer run has more in all."""
    broken = [~pl.col(f"drift_p99{end}").is_finite().fill_null(True) for end in ("", "_other")]
    unread = [pl.col(f"lookups{end}") == 0 for end in ("", "_other")]
    parts = [pl.col("traffic_change"), pl.col("found_in") != "both", ~pl.col("rows_match")]
    for name in ("drift_p50", "drift_p99"):
        ours, theirs = (pl.col(name + end).clip(1e-12).log() for end in ("", "_other"))
        ratio = (ours - theirs).fill_nan(None)
        ratio = ratio - ratio.median() if frame.height > 2 else ratio
        parts.append(1 - (-ratio.abs() / 2).exp().fill_nan(0))
    parts += [broken[0] | broken[1], unread[0] != unread[1]]
    return pl.max_horizontal(part.cast(pl.Float64) for part in parts).fill_null(0)


def _table_frame(
    this: Record, other: Record, pairs: Mapping[str, str], hot: int, same_ids: bool
) -> pl.DataFrame:
    theirs = {table.name: other.rows(at) for at, table in enumerate(other.summary.tables)}
    lines: list[tuple[Line, Line, Line]] = []
    for a in zip(this.summary.tables, this.lines, strict=True):
        if a[0].name not in pairs:
            lines.append((_table_line(a[0]), {}, {}))
            continue
        b = theirs.pop(pairs[a[0].name])
        if isinstance(sides := aligned(a, b, same_ids), str):
            warnings.warn(f"The rows of {a[0].name!r} are not compared: {sides}.", RecvizWarning, 4)
            both: Line = {"rows_match": False, "exact": False}
        else:
            both = {"rows_match": True, **overlaps(*sides, hot=hot)}
        lines.append((_table_line(a[0]), _table_line(b[0]), both))
    lines += [({}, _table_line(b), {}) for b, _ in theirs.values()]
    first = {
        **dict.fromkeys(("table", "table_other", "found_in"), pl.String),
        **dict.fromkeys(OVERLAPS, pl.Float64),
    }
    frame = _side_by_side(lines, first, _TABLE_MEASURES, ("exact", "drift_exact"))
    later = {"rows_match": pl.Boolean, "traffic_change": pl.Float64}
    frame = frame.hstack(
        pl.DataFrame([{name: own.get(name) for name in later} for *_, own in lines], schema=later)
    )
    return frame.with_columns(change=_change(frame))


def _feature_lines(run: Summary, names: Mapping[str, str]) -> dict[tuple[str, str | None], Line]:
    """Keyed by feature and by the name that `names` gives its table, if any."""
    lengths: dict[str, dict[int, int]] = {}
    for feature, length, bags in _features.length_frame(run.features).iter_rows():
        lengths.setdefault(feature, {})[length] = bags
    complete = {table.name: table.complete for table in run.tables}
    # A missing rank's batches are lost to a feature even if its table lies on other ranks.
    present = not any(rank.is_absent for rank in run.ranks)
    lines = {}
    for line in _features.feature_lines(run.features):
        feature, table = line["feature"], names.get(line["table"], line["table"])
        line.update(lengths=lengths.get(feature, {}), exact=present and complete[line["table"]])
        # A plain embedding's feature is named after its table, and so has its prefix.
        lines[table, None if feature == line["table"] else feature] = line
    return lines


def _length_distance(a: Mapping[int, int], b: Mapping[int, int]) -> float | None:
    bags_a, bags_b = sum(a.values()), sum(b.values())
    if not bags_a or not bags_b:
        return None
    return sum(abs(a.get(n, 0) / bags_a - b.get(n, 0) / bags_b) for n in sorted({*a, *b})) / 2


def _length_change(a: Mapping[int, int], b: Mapping[int, int]) -> float:
    counts = np.array([[own.get(length, 0) for length in {*a, *b}] for own in (a, b)], np.int64)
    return beyond_chance(counts[0], counts[1]) if a and b else float(bool(a or b))


def _feature_frame(this: Summary, other: Summary, pairs: Mapping[str, str]) -> pl.DataFrame:
    theirs, lines = _feature_lines(other, {}), []
    for key, a in _feature_lines(this, pairs).items():
        b = theirs.pop(key, {}) if a["table"] in pairs else {}
        distance = _length_distance(a["lengths"], b.get("lengths", {}))
        change = _length_change(a["lengths"], b.get("lengths", {}))
        lines.append((a, b, {"length_distance": distance, "change": change}))
    lines += [({}, b, {}) for b in theirs.values()]
    first = {
        **dict.fromkeys(("feature", "table", "found_in"), pl.String),
        "length_distance": pl.Float64,
    }
    frame = _side_by_side(lines, first, _FEATURE_MEASURES, ("exact", "duplication_exact"))
    return frame.with_columns(
        change=pl.Series([own.get("change", 1.0) for *_, own in lines], dtype=pl.Float64)
    )
