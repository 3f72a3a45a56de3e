"""One table's charts and lists, as a dict of bounded size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from recviz._names import clipped, short_names
from recviz.count._estimates import most_moved, some_typical
from recviz.count._fields import FIELD_ROWS, field_of
from recviz.count._health import Health
from recviz.count._summary import (
    FOLLOWED,
    NO_ID,
    FeatureSummary,
    Labels,
    RowLines,
    ShardLoad,
    Summary,
    TableSummary,
    Vectors,
)
from recviz.plots import _bins
from recviz.plots._charts import band_data, cache_data, field_layout
from recviz.plots._over_time import health_data, timeline_data
from recviz.run import _cache, _features, _movement, _views
from recviz.run._findings import Finding
from recviz.run._health import GROUP_NAMES
from recviz.run._timeline import timelines
from recviz.widgets._content import DIGITS, Json, name_text, number

_GRID_SIDE, _BARS, _LISTED_ROWS, _SAMPLED_ROWS, _LABEL_LENGTH = 128, 64, 50, 600, 80
_HISTORIES, _HISTORY_POINTS, _LISTED_FIELDS, _TIMELINES = 40, 24, 256, 40
# Entries of a trace that its cache curve may use, which take about 5 ms.
_CURVE_ENTRIES = 1 << 17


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
        own = field_of(table.fields, rows).tolist()
        columns["field"] = [clipped(table.fields[at].name, length) for at in own]
    if table.labels:
        columns["label"] = [label and clipped(label, length) for label in table.labels.of(rows)]
    return columns


def rows(table: TableSummary, lines: RowLines, label_length: int = _LABEL_LENGTH) -> Json:
    columns = {
        **names(table, lines.row, label_length),
        "lookups": lines.lookups.tolist(),
        **({"drift": numbers(lines.drift, lines.measured)} if table.dim else {}),
        "first": lines.first_step.tolist(),
        "last": lines.last_step.tolist(),
    }
    if not lines.trained.all():
        columns["trained"] = lines.trained.astype(int).tolist()
    if table.traits.id_type:
        ids = lines.raw_id.view(np.uint64) if table.traits.id_type == "uint" else lines.raw_id
        columns |= {} if table.labels else {"rawId": list(map(str, ids.tolist()))}
    elif table.traits.remapped:  # As text, since JavaScript would round a large one.
        columns["rawId"] = [None if raw == NO_ID else str(raw) for raw in lines.raw_id.tolist()]
    for name, steps in (("countFrom", lines.count_from), ("driftFrom", lines.drift_from)):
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
        "rows": [sum(shard.rows for shard in own.values()) for own in blocks.values()],
        "touched": [sum(shard.touched for shard in own.values()) for own in blocks.values()],
    }


def _curve(table: TableSummary) -> Json | None:
    curve = _cache.curve(table, _CURVE_ENTRIES)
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
    drifts = iter(numbers(history.drift[every], history.measured[every]))
    return {
        row: {
            "step": history.step[at].tolist(),
            "lookups": history.lookups[at].tolist(),
            "drift": [next(drifts) for _ in range(len(at))],
        }
        for row, at in shown.items()
    }


def row_map(vectors: Vectors, labels: Labels | None) -> Json:
    flat = _movement.row_map(vectors)
    texts = labels.of(flat.row) if labels else [None] * len(flat.row)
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
    for feature in _features.each_once(features):
        by_rank.setdefault(feature.rank, Counter()).update(feature.strides)
    own = {rank: strides for rank, strides in sorted(by_rank.items()) if strides}
    means = (sum(s * n for s, n in strides.items()) / strides.total() for strides in own.values())
    return {
        "rank": list(own),
        "least": list(map(min, own.values())),
        "mean": [round(mean, 1) for mean in means],
        "most": list(map(max, own.values())),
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
    every = sorted(timelines(table), key=lambda own: all(f.feature != own.name for f in shifts))
    return [
        {
            "name": name_text(_features.short_feature(own.name, short)),
            "x": own.edges.tolist(),
            "charts": timeline_data(own, table.is_exact),
            "shifts": [finding.step for finding in shifts if finding.feature == own.name],
            "evaluated": bool(0 < own.eval_lookups.sum() < own.sums["lookups"].sum()),
        }
        for own in every[:_TIMELINES]
    ]


def health(own: Health, names: Sequence[str]) -> Json | None:
    if not len(own.points):
        return None
    last = own.points[own.points["step"] == own.points["step"][-1]]
    return {
        "charts": health_data(own, names),
        "groups": {
            names[group]: [rows, read]
            for group, rows, read in last[["group", "rows", "read"]].tolist()
        },
    }


def detail(
    table: TableSummary, lines: RowLines, summary: Summary, found: Sequence[Finding]
) -> Json:
    """The lists are drawn from `lines`: the summary's own, or all the table's."""
    short = short_names(own.name for own in summary.totals)
    movers, usual = _movement.movers(lines, _LISTED_ROWS)
    hottest = _views.hottest(lines, _LISTED_ROWS)
    return {
        "steps": table.steps,
        "lookups": table.lookups,
        "allRows": len(lines) >= table.touched,
        # Whether no row that was left out of the counts could belong among the hottest.
        "trulyHottest": not table.halvings
        or bool((hottest.lookups >= table.popularity.heavy).all()),
        "row": _grid(_views.grid_by_row(table)),
        "popularity": _grid(_views.grid_by_popularity(table)),
        "hottest": rows(table, hottest),
        "moved": rows(table, lines[most_moved(lines, _LISTED_ROWS)]),
        "movers": {**rows(table, movers), "ratio": numbers(movers.drift / usual)},
        "sample": rows(table, lines[some_typical(lines, _SAMPLED_ROWS)], _LABEL_LENGTH // 2),
        "bands": [
            {**trace, "y": list(map(number, trace["y"]))} for trace in band_data(table.drift)
        ],
        "load": _load(table),
        "cache": _curve(table),
        "histories": _histories(table),
        "features": _feature_charts(table, _features.by_call(summary.features)),
        "timelines": _timelines(table, short, found),
        "health": health(table.health, GROUP_NAMES),
        **_fields(table),
        **row_map(table.vectors, table.labels),
    }
