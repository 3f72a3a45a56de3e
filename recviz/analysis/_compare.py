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
from recviz._names import listing, printable, short_names
from recviz.analysis import _frames, _views
from recviz.analysis._frames import given_ids
from recviz.analysis._pairs import learning_ratio, pair_tables
from recviz.count._samplers import least
from recviz.count._summary import Summary, TableSummary

if TYPE_CHECKING:
    import plotly.graph_objects as go

OVERLAPS = ("hot_overlap", "traffic_overlap", "unseen_share", "unseen_share_other")
# Less of a change in traffic is not named, and ranks below a change in learning.
_NOTABLE = 0.1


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

    The measures of a table are `rows`, `lookups`, `lookups_per_step`, `coverage`, `skew`,
    `drift_p50` and `drift_p99`. Those of a feature are `lookups`, `mean_length`, `empty_share`,
    `mean_stride` and `duplication`. Printing a comparison names the tables that changed.

    Lookups, coverage and drift grow with a run's length, and a short run leaves more rows unseen.
    The overlaps and the means do not, but a short run's sampling noise lowers the overlaps;
    `traffic_change` allows for that.

    `exact` is false if either run lacks some lookups or kept counts for a sample of its rows.
    Overlaps then use the heavy rows and the rows in both samples. If `hot` is more than the heavy
    rows, it is taken from the samples and shrinks in proportion. The plot has the first 30 tables,
    and marks estimates with hollow dots and `≈`.
    """

    def __init__(
        self, this: Summary, other: Summary, hot: int, tables: Mapping[str, str], same_ids: bool
    ) -> None:
        pairs = pair_tables(this, other, tables)
        self._tables = _table_frame(this, other, pairs, hot, same_ids)
        self._features = _feature_frame(this, other, pairs)
        self._hot = hot

    def tables(self) -> pl.DataFrame:
        """A line per table, the changed first. Lookups are of training and evaluation together.

        `hot_overlap` is the share of the hottest rows that both runs have among theirs, and
        `traffic_overlap` the share of lookups that go to the same rows (1 - total variation).
        `unseen_share` is this run's share of lookups on rows that the other never looked up.
        `coverage` is the share of rows touched. These and `skew` are estimates unless `exact`,
        and the drifts unless `drift_exact`. The overlaps are null unless `rows_match`.

        `traffic_change` is the share of lookups that moved to other rows, less what chance would
        give. `change` is that, or 1 for a table that only one run has or reads.

        `learning_ratio` is how many times as far this run's rows had moved, at the last step that
        both runs had. It is null unless both trained, and NaN or infinite if either's rows are.

        `unseen_share_other` is the converse of `unseen_share`. If a run touched fewer than `hot`
        rows, that many are compared. Rows do not match if the tables differ in size, which gets a
        warning and a `change` of 1.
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
        """Traffic and drift per table, and bag lengths per feature, the changed first."""
        from recviz.view._comparison import figure

        tables = self._tables.sort(pl.col("found_in") == "both", maintain_order=True)
        return figure(tables, self._features, self._hot, names)

    def __repr__(self) -> str:
        tables, short = self._tables, short_names(set(self._tables["table"]))
        features = self._features.filter(found_in="both")
        lengths = features.filter(pl.col("change") >= _NOTABLE)["feature"].unique(
            maintain_order=True
        )
        both = tables.filter(found_in="both")
        changes = {
            "Traffic moved in": both.filter(pl.col("change") >= _NOTABLE)["table"],
            "Learning differs in": both.filter(_learning_change() > 0)["table"],
            "Bag lengths differ in": lengths,
            "Only one run has": tables.filter(pl.col("found_in") != "both")["table"],
        }
        said = [
            f"{what} {listing(_frames.short_feature(name, short) for name in names)}."
            for what, names in changes.items()
            if len(names)
        ]
        text = " ".join(said) or "Nothing changed much."
        shared = f"{both.height:,} of {tables.height:,} tables are in both"
        return printable(
            f"<recviz comparison: {shared}. {text} See tables(), features() and plot().>"
        )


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


def _change() -> pl.Expr:
    unread = [pl.col(f"lookups{end}") == 0 for end in ("", "_other")]
    parts = [pl.col("traffic_change"), pl.col("found_in") != "both", ~pl.col("rows_match")]
    parts.append(unread[0] != unread[1])
    return pl.max_horizontal(part.cast(pl.Float64) for part in parts).fill_null(0)


def _learning_change() -> pl.Expr:
    """By how many doublings the ratio is beyond two or a half."""
    return (pl.col("learning_ratio").log(2).abs() - 1).fill_nan(np.inf).fill_null(0).clip(0)


def _trains(run: Summary) -> bool:
    return any(table.dim and table.lookups > table.scored_lookups for table in run.tables)


def _table_frame(
    this: Summary, other: Summary, pairs: Mapping[str, str], hot: int, same_ids: bool
) -> pl.DataFrame:
    theirs = {table.name: table for table in other.tables}
    both_train = _trains(this) and _trains(other)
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
        if both_train:
            both["learning_ratio"] = learning_ratio(a, b)
        records.append((_table_record(a), _table_record(b), both))
    records += [({}, _table_record(b), {}) for b in theirs.values()]
    first = {
        **dict.fromkeys(("table", "table_other", "found_in"), pl.String),
        **dict.fromkeys(OVERLAPS, pl.Float64),
    }
    frame = _side_by_side(records, first, _TABLE_MEASURES, ("exact", "drift_exact"))
    later = {"rows_match": pl.Boolean, "traffic_change": pl.Float64, "learning_ratio": pl.Float64}
    frame = frame.hstack(
        pl.DataFrame(
            [{name: figures.get(name) for name in later} for *_, figures in records], schema=later
        )
    )
    change = pl.col("change")
    order = pl.col("found_in") == "both", change * (change >= _NOTABLE), _learning_change(), change
    frame = frame.select(pl.exclude("learning_ratio"), _change().alias("change"), "learning_ratio")
    return frame.sort(order, descending=True, maintain_order=True)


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
