"""`Run.compare`: two runs side by side, and how much of their difference is chance."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import ceil, lgamma, log
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from recviz._errors import RecvizWarning
from recviz._names import suffixes
from recviz.analysis import _frames, _views
from recviz.analysis._frames import given_ids
from recviz.count._samplers import least
from recviz.count._summary import Summary, TableSummary

if TYPE_CHECKING:
    import plotly.graph_objects as go

OVERLAPS = ("hot_overlap", "traffic_overlap", "unseen_share", "unseen_share_other")


def _mean_deviation(trials: int, odds: float) -> float:
    """Of a binomial from its mean, by de Moivre's formula."""
    above = int(trials * odds) + 1
    if above > trials:
        return 0.0
    ways = lgamma(trials + 1) - lgamma(above + 1) - lgamma(trials - above + 1)
    return float(
        2 * above * np.exp(ways + above * log(odds) + (trials - above + 1) * log(1 - odds))
    )


def beyond_chance(a: np.ndarray, b: np.ndarray, weights: np.ndarray | int = 1) -> float:
    """The total variation between two lists of counts that sampling alone does not explain.

    It is 0 if both could be draws from one distribution, and near 1 if they have nothing in common.
    """
    sizes, totals = [float((side * weights).sum()) for side in (a, b)], a + b
    odds, unit = sizes[0] / sum(sizes), (1 / sizes[0] + 1 / sizes[1]) / 2
    distinct, which = np.unique(totals, return_inverse=True)
    usual = np.array([_mean_deviation(total, odds) for total in distinct.tolist()])[which]
    variance = (weights * weights * (totals * odds * (1 - odds) - usual**2)).sum()
    chance = unit * ((weights * usual).sum() + 3 * max(variance, 0) ** 0.5)
    distance = unit * (weights * np.abs(a - totals * odds)).sum()
    return float(np.clip((distance - chance) / max(1 - chance, 0.1), 0, 1))


def aligned(
    a: TableSummary, b: TableSummary, same_ids: bool
) -> tuple[TableSummary, TableSummary] | str:
    """The two such that equal rows mean equal ids, or why they cannot be."""
    if not (a.traits.is_numbered or b.traits.is_numbered):
        if a.rows == b.rows or same_ids:
            return a, b
        return (
            f"it has {a.rows:,} rows in this run and {b.rows:,} in the other, so a row may "
            "hold other ids. If it only grew, pass same_ids=True"
        )
    if a.sample_level or b.sample_level:
        return "a profile numbers only the ids that it kept. Raise `memory` to keep them all"
    ids = given_ids(a), given_ids(b)
    kind = ids[0].dtype if ids[0].dtype == ids[1].dtype else pl.String
    rows = pl.concat([column.cast(kind) for column in ids]).rank("dense").fill_null(0).to_numpy()
    first, second = (
        replace(table, row_stats=replace(table.row_stats, row=ranks)[ranks.argsort()])
        for table, ranks in zip(
            (a, b), np.split(rows.astype(np.int64), [len(a.row_stats)]), strict=True
        )
    )
    return first, second


def overlaps(*tables: TableSummary, hot: int) -> dict[str, Any]:
    """Over the rows that are heavy in either run, and those that both would have sampled."""
    rows = np.union1d(*(table.row_stats.row for table in tables))
    counts = [table.row_stats.lookups_of(rows) for table in tables]
    scale = 1 << max(table.sample_level for table in tables)
    covered = [table.in_sample(rows, table.sample_level) for table in tables]
    is_heavy = [side >= t.popularity.heavy for side, t in zip(counts, tables, strict=True)]
    heavy, sampled = np.logical_or(*is_heavy), np.logical_and(*covered)
    weights = np.where(heavy, 1, scale * sampled)
    if not all((side * weights).any() for side in counts):
        return {}
    if hot <= min(side.sum() for side in is_heavy):
        pool, most = counts, hot
    else:
        pool = [side * sampled for side in counts]
        most = min(ceil(hot / scale), *(int(np.count_nonzero(side)) for side in pool))
    tops = [least(-side, most) for side in pool]
    shares = [side * weights / (side * weights).sum() for side in counts]
    # That a run has no line for a row outside its sample does not mean that it never looked it up.
    unseen = [shares[at][(counts[1 - at] == 0) & covered[1 - at]].sum() for at in (0, 1)]
    shared = len(np.intersect1d(tops[0], tops[1])) / most if most else None
    values = min(1.0, np.minimum(*shares).sum()), *unseen
    found = dict(zip(OVERLAPS, (shared, *map(float, values)), strict=True))
    return found | {"traffic_change": beyond_chance(counts[0], counts[1], weights)}


Record = dict[str, Any]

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
        self, this: Summary, other: Summary, hot: int, tables: Mapping[str, str], same_ids: bool
    ) -> None:
        pairs = _pair_tables(this, other, tables)
        self._tables = _table_frame(this, other, pairs, hot, same_ids)
        self._features = _feature_frame(this, other, pairs)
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
        from recviz.view._comparison import figure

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


def _table_record(table: TableSummary) -> Record:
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
    pairs: Iterable[tuple[Record, Record, Record]],
    first: Record,
    measures: Record,
    flags: tuple[str, ...],
) -> pl.DataFrame:
    """From (this run's line, the other's, figures of both), of which any may be empty."""
    records = [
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
    frame = pl.DataFrame(records, schema={**first, **sides, **dict.fromkeys(flags, pl.Boolean)})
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
    this: Summary, other: Summary, pairs: Mapping[str, str], hot: int, same_ids: bool
) -> pl.DataFrame:
    theirs = {table.name: table for table in other.tables}
    records: list[tuple[Record, Record, Record]] = []
    for a in this.tables:
        if a.name not in pairs:
            records.append((_table_record(a), {}, {}))
            continue
        b = theirs.pop(pairs[a.name])
        if isinstance(sides := aligned(a, b, same_ids), str):
            warnings.warn(f"The rows of {a.name!r} are not compared: {sides}.", RecvizWarning, 4)
            both: Record = {"rows_match": False, "exact": False}
        else:
            both = {"rows_match": True, **overlaps(*sides, hot=hot)}
        records.append((_table_record(a), _table_record(b), both))
    records += [({}, _table_record(b), {}) for b in theirs.values()]
    first = {
        **dict.fromkeys(("table", "table_other", "found_in"), pl.String),
        **dict.fromkeys(OVERLAPS, pl.Float64),
    }
    frame = _side_by_side(records, first, _TABLE_MEASURES, ("exact", "drift_exact"))
    later = {"rows_match": pl.Boolean, "traffic_change": pl.Float64}
    frame = frame.hstack(
        pl.DataFrame(
            [{name: figures.get(name) for name in later} for *_, figures in records], schema=later
        )
    )
    return frame.with_columns(change=_change(frame))


def _feature_records(
    run: Summary, names: Mapping[str, str]
) -> dict[tuple[str, str | None], Record]:
    """Keyed by feature and by the name that `names` gives its table, if any."""
    lengths: dict[str, dict[int, int]] = {}
    for feature, length, bags in _frames.length_frame(run.features).iter_rows():
        lengths.setdefault(feature, {})[length] = bags
    complete = {table.name: table.complete for table in run.tables}
    # A missing rank's batches are lost to a feature even if its table lies on other ranks.
    present = not any(rank.is_absent for rank in run.ranks)
    records = {}
    for line in _frames.feature_records(run.features):
        feature, table = line["feature"], names.get(line["table"], line["table"])
        line.update(lengths=lengths.get(feature, {}), exact=present and complete[line["table"]])
        # A plain embedding's feature is named after its table, and so has its prefix.
        records[table, None if feature == line["table"] else feature] = line
    return records


def _length_distance(a: Mapping[int, int], b: Mapping[int, int]) -> float | None:
    bags_a, bags_b = sum(a.values()), sum(b.values())
    if not bags_a or not bags_b:
        return None
    return sum(abs(a.get(n, 0) / bags_a - b.get(n, 0) / bags_b) for n in sorted({*a, *b})) / 2


def _length_change(a: Mapping[int, int], b: Mapping[int, int]) -> float:
    counts = np.array([[side.get(length, 0) for length in {*a, *b}] for side in (a, b)], np.int64)
    return beyond_chance(counts[0], counts[1]) if a and b else float(bool(a or b))


def _feature_frame(this: Summary, other: Summary, pairs: Mapping[str, str]) -> pl.DataFrame:
    theirs, records = _feature_records(other, {}), []
    for key, a in _feature_records(this, pairs).items():
        b = theirs.pop(key, {}) if a["table"] in pairs else {}
        distance = _length_distance(a["lengths"], b.get("lengths", {}))
        change = _length_change(a["lengths"], b.get("lengths", {}))
        records.append((a, b, {"length_distance": distance, "change": change}))
    records += [({}, b, {}) for b in theirs.values()]
    first = {
        **dict.fromkeys(("feature", "table", "found_in"), pl.String),
        "length_distance": pl.Float64,
    }
    frame = _side_by_side(records, first, _FEATURE_MEASURES, ("exact", "duplication_exact"))
    return frame.with_columns(
        change=pl.Series([figures.get("change", 1.0) for *_, figures in records], dtype=pl.Float64)
    )
