"""One table's charts and lists, as a dict of bounded size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from recviz._names import clipped, short_names
from recviz.analysis import _frames, _sizing, _views
from recviz.analysis._collisions import displaced_at_random
from recviz.analysis._findings import Finding
from recviz.analysis._frames import GROUP_NAMES
from recviz.analysis._timeline import timelines
from recviz.count._estimates import field_of
from recviz.count._fields import FIELD_ROWS
from recviz.count._records import FOLLOWED, NO_ID, Health, Labels, RowStats, Spectrum, Vectors
from recviz.count._samplers import SPREAD, least
from recviz.count._summary import FeatureSummary, ShardLoad, Summary, TableSummary
from recviz.view import _bins
from recviz.view._charts import band_data, cache_data, field_layout, health_data, timeline_data
from recviz.view._content import DIGITS, Json, name_text, number

_GRID_SIDE, _BARS, _LISTED_ROWS, _SAMPLED_ROWS, _LABEL_LENGTH = 128, 64, 50, 600, 80
_HISTORIES, _HISTORY_POINTS, _LISTED_FIELDS, _TIMELINES = 40, 24, 256, 40
# Entries of a trace that its cache curve may use, which take about 5 ms.
_CURVE_ENTRIES = 1 << 17
_PERCENTS = (50, 80, 90, 95, 99, 100)


def numbers(
    values: np.ndarray, known: np.ndarray | bool = True, digits: int = DIGITS
) -> list[float | str | None]:
    """`number` of each value that is `known`, several times faster than one by one."""
    with np.errstate(all="ignore"):
        places = digits - 1 - np.floor(np.log10(np.abs(values)))
        plain = (np.abs(places) < 20) & known
        scale = 10.0 ** np.abs(places)
        up, down = (values * scale).round() / scale, (values / scale).round() * scale
    listed = np.where(places > 0, up, down).tolist()
    for at in np.flatnonzero(~plain).tolist():
        listed[at] = number(values[at]) if known is True or known[at] else None  # type: ignore[index]
    return listed  # type: ignore[no-any-return]


def names(table: TableSummary, rows: np.ndarray, length: int) -> Json:
    """What is known of rows even if they have no line."""
    columns = {"row": rows.tolist()}
    if table.fields:
        fields = field_of(table.fields, rows).tolist()
        columns["field"] = [clipped(table.fields[at].name, length) for at in fields]
    if table.labels:
        columns["label"] = [label and clipped(label, length) for label in table.labels.texts(rows)]
    return columns


def rows(table: TableSummary, stats: RowStats, label_length: int = _LABEL_LENGTH) -> Json:
    columns = {
        **names(table, stats.row, label_length),
        "lookups": stats.lookups.tolist(),
        **({"drift": numbers(stats.drift, stats.measured)} if table.dim else {}),
        "first": stats.first_step.tolist(),
        "last": stats.last_step.tolist(),
    }
    if not stats.trained.all():
        columns["trained"] = stats.trained.astype(int).tolist()
    if table.traits.id_type:
        ids = stats.raw_id.view(np.uint64) if table.traits.id_type == "uint" else stats.raw_id
        columns |= {} if table.labels else {"rawId": list(map(str, ids.tolist()))}
    elif table.traits.remapped:  # As text, since JavaScript would round a large one.
        columns["rawId"] = [None if raw == NO_ID else str(raw) for raw in stats.raw_id.tolist()]
    for name, steps in (("countFrom", stats.count_from), ("driftFrom", stats.drift_from)):
        if (steps >= 0).any():
            columns[name] = [None if step < 0 else step for step in steps.tolist()]
    return columns


def _grid(grid: _views.Grid) -> Json:
    grid = _bins.coarsen(grid, _GRID_SIDE, _GRID_SIDE)
    return {
        "lookups": grid.lookups.ravel(),
        "rowEdges": grid.row_edges.tolist(),
        "stepEdges": grid.step_edges.tolist(),
        "colours": _bins.colour_range(_bins.log_rate(grid)),
        "exact": grid.exact,
    }


def _fields(table: TableSummary) -> Json:
    if not table.fields:
        return {}
    grid, listed = _grid(_views.grid_by_field(table)), table.fields[:_LISTED_FIELDS]
    grid["y"] = _bins.field_places(table.fields, grid["rowEdges"]).round(5).tolist()
    grid["layout"] = field_layout(table.fields, range(len(table.fields) + 1))
    columns = {
        "name": [clipped(field.name, _LABEL_LENGTH) for field in listed],
        "first": [field.first_row for field in listed],
        **{
            key: [getattr(field, key) for field in listed] for key in ("rows", "touched", "lookups")
        },
        "cold": [number(_views.cold(table, field)) for field in listed],
    }
    return {"field": grid, "fields": columns, "fieldsExact": table.touched <= FIELD_ROWS}


def _load(table: TableSummary) -> Json:
    """The table on each rank that holds some. Lookups add up as in `Run.ranks`."""
    lookups: Counter[int] = Counter()
    blocks: dict[int, dict[int, ShardLoad]] = {}
    for shard in table.shards:
        lookups[shard.rank] += shard.lookups
        # Column shards of the same rows touch the same rows.
        blocks.setdefault(shard.rank, {})[shard.first_row] = shard
    return {
        "rank": list(blocks),
        "lookups": list(lookups.values()),
        "rows": [sum(shard.rows for shard in shards.values()) for shards in blocks.values()],
        "touched": [sum(shard.touched for shard in shards.values()) for shards in blocks.values()],
    }


def _curve(table: TableSummary) -> Json | None:
    curve = _sizing.curve(table, _CURVE_ENTRIES)
    if curve is None:
        return None
    sizes, rates = cache_data(table, curve, 80)
    return {
        "rows": sizes.tolist(),
        "hitRate": rates.round(4).tolist(),
        "exact": curve.exact,
        "steps": [curve.first_step, table.steps - 1],
        "rowBytes": table.row_bytes,
        "rowsPerStep": round(curve.rows_per_step),
    }


def _sizes(table: TableSummary) -> Json | None:
    """For a profile. Every summary has the groups by popularity that this comes from."""
    if table.dim or not table.touched:
        return None
    hottest, lookups = _sizing.served(table)
    kept = np.unique(np.geomspace(1, max(hottest[-1], 1), 80).round())
    sizes = [first * 10**power for power in range(19) for first in (1, 2, 5)]
    sizes = [size for size in sizes if table.touched / 25 <= size <= table.touched * 50]
    return {
        "kept": kept.tolist(),
        "served": numbers(np.interp(kept, hottest, lookups) / lookups[-1], digits=5),
        "percent": _PERCENTS,
        "needed": [_sizing.rows_for(table, percent) for percent in _PERCENTS],
        "once": _sizing.rows_with(table, 1),
        "hashed": sizes,
        "displaced": [number(displaced_at_random(table, size)) for size in sizes],
    }


def _histories(table: TableSummary) -> Json:
    """By row, for those that are followed now."""
    history = table.row_history
    followed = np.flatnonzero(history.kind == FOLLOWED)
    rows, steps = history.row[followed], history.step[followed]
    shown = {}
    for row in rows[steps == steps.max(initial=0)][:_HISTORIES].tolist():
        at = followed[rows == row]
        if len(at) > _HISTORY_POINTS:
            at = at[np.arange(_HISTORY_POINTS) * (len(at) - 1) // (_HISTORY_POINTS - 1)]
        shown[str(row)] = at
    every = np.concatenate([followed[:0], *shown.values()])
    drifts = iter(numbers(history.drift[every], history.drift[every] != -1))
    return {
        row: {
            "step": history.step[at].tolist(),
            "lookups": history.lookups[at].tolist(),
            "drift": [next(drifts) for _ in range(len(at))],
        }
        for row, at in shown.items()
    }


def row_map(vectors: Vectors, labels: Labels | None) -> Json:
    flat = _views.row_map(vectors)
    texts = labels.texts(flat.row) if labels else [None] * len(flat.row)
    ends = numbers(np.hstack([flat.start, flat.now]).ravel(), digits=4)
    return {
        "map": {
            "row": flat.row.tolist(),
            "label": [t and clipped(t, _LABEL_LENGTH // 2) for t in texts],
            "moved": flat.has_arrow.astype(int).tolist(),
            "path": [ends[at : at + 4] for at in range(0, len(ends), 4)],
        },
        "explained": number(flat.explained),
    }


def _bars(pairs: np.ndarray | None, end: int) -> Json:
    histogram = _bins.histogram(pairs, _BARS, end)
    return {key: np.asarray(value).tolist() for key, value in vars(histogram).items()}


def _rank_strides(features: Sequence[FeatureSummary]) -> Json:
    """One feature's least, mean and greatest stride on each rank."""
    by_rank: dict[int, Counter[int]] = {}
    for feature in _frames.each_once(features):
        by_rank.setdefault(feature.rank, Counter()).update(feature.strides)
    used = {rank: strides for rank, strides in sorted(by_rank.items()) if strides}
    means = (sum(s * n for s, n in strides.items()) / strides.total() for strides in used.values())
    return {
        "rank": list(used),
        "least": list(map(min, used.values())),
        "mean": [round(mean, 1) for mean in means],
        "most": list(map(max, used.values())),
    }


def _feature_charts(table: TableSummary, every: Sequence[FeatureSummary]) -> list[Json]:
    """For the table's features, in the order of their lines."""
    names = dict.fromkeys(feature.name for feature in every if table.name in feature.tables)
    charts = []
    for name in names:
        features = [feature for feature in every if feature.name == name]
        strides, distinct, lengths = (each.get(name) for each in _bins.by_feature(features))
        charts.append(
            {
                "strides": _bars(strides, _bins.reach(strides)),
                "distinct": _bars(distinct, _bins.reach(strides)),
                "lengths": _bars(lengths, _bins.reach(lengths)),
                "ranks": _rank_strides(features),
            }
        )
    return charts


def _timelines(
    table: TableSummary, short: Mapping[str, str], found: Sequence[Finding]
) -> list[Json]:
    shifts = [finding for finding in found if finding.kind == "shift"]
    # If not all fit, those that shifted are the ones to see.
    every = sorted(
        timelines(table), key=lambda timeline: all(f.feature != timeline.name for f in shifts)
    )
    steps = {t.name: [f.step or 0 for f in shifts if f.feature == t.name] for t in every}
    return [
        {
            "name": name_text(_frames.short_feature(timeline.name, short)),
            "x": timeline.edges.tolist(),
            "charts": timeline_data(timeline, table.is_exact, steps[timeline.name]),
            "shifts": steps[timeline.name],
            "evaluated": bool(0 < timeline.eval_lookups.sum() < timeline.sums["lookups"].sum()),
        }
        for timeline in every[:_TIMELINES]
    ]


def health(points: Health, spectrum: Spectrum, names: Sequence[str]) -> Json | None:
    if not len(points):
        return None
    last = points[points.step == points.step[-1]]
    sizes = zip(last.group.tolist(), last.rows.tolist(), last.read.tolist(), strict=True)
    return {
        "charts": health_data(points, spectrum, names),
        "groups": {names[group]: [rows, read] for group, rows, read in sizes},
    }


def _some_typical(table: TableSummary) -> RowStats:
    pool = np.flatnonzero(table.typical(table.row_stats))
    # Choosing by a hash of the row keeps the same points on screen from frame to frame.
    return table.row_stats[np.sort(pool[least(table.row_stats.row[pool] * SPREAD, _SAMPLED_ROWS)])]


def _lists(table: TableSummary) -> Json:
    """The rows that a view can list and search before the kernel has answered."""
    stats = table.row_stats
    movers, usual = _views.movers(table, _LISTED_ROWS)
    hottest = stats[stats.hottest(_LISTED_ROWS)]
    return {
        "allRows": len(stats) >= table.touched,
        # Whether no row that was left out of the counts could belong among the hottest.
        "trulyHottest": not table.sample_level
        or bool((hottest.lookups >= table.popularity.heavy).all()),
        "hottest": rows(table, hottest),
        "moved": rows(table, stats[stats.most_moved(_LISTED_ROWS)]),
        "movers": {**rows(table, movers), "ratio": numbers(movers.drift / usual)},
        "sample": rows(table, _some_typical(table), _LABEL_LENGTH // 2),
        "histories": _histories(table),
    }


def _access(table: TableSummary) -> Json:
    grids = {"row": _views.grid_by_row(table), "popularity": _views.grid_by_popularity(table)}
    return {order: _grid(grid) for order, grid in grids.items()} | _fields(table)


def _drift(table: TableSummary) -> Json:
    bands = [{**trace, "y": list(map(number, trace["y"]))} for trace in band_data(table.drift)]
    return {"bands": bands, **row_map(table.vectors, table.labels)}


def detail(
    table: TableSummary, summary: Summary, found: Sequence[Finding], tab: str | None
) -> Json:
    """What one `tab` shows, or what all do."""
    short = partial(short_names, (each.name for each in summary.totals))
    tabs: dict[str, Callable[[], Json]] = {
        "access": lambda: _access(table),
        "strides": lambda: {"features": _feature_charts(table, _frames.by_call(summary.features))},
        "timeline": lambda: {"timelines": _timelines(table, short(), found)},
        "drift": lambda: _drift(table),
        "health": lambda: {"health": health(table.health, table.spectrum, GROUP_NAMES)},
        "sizing": lambda: {"sizes": _sizes(table)},
        "cache": lambda: {"cache": _curve(table)},
        "ranks": lambda: {"load": _load(table)},
    }
    content: Json = {"steps": table.steps, "lookups": table.lookups}
    if tab in tabs:
        content["tab"], tabs = tab, {tab: tabs[tab]}
    for make in tabs.values():
        content |= make()
    return content | _lists(table) if tabs.keys() & {"access", "drift"} else content
