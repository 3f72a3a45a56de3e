"""The dashboard of two checkpoints: its drift and health views. `ext/js/changes.js` draws it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from recviz._names import clipped, moment, short_names
from recviz._storage import Place
from recviz.analysis._change import GROUP_NAMES, ChangedRows, Diff, TableChange, as_text, grid
from recviz.count._samplers import SPREAD, least
from recviz.view import _detail
from recviz.view._content import Json, name_text, note_texts, number
from recviz.view._dashboard import Dashboard
from recviz.view._frame import pack
from recviz.view._page import write_page

if TYPE_CHECKING:
    from recviz.view._widget import DashboardWidget

# One frame has every table's charts that there will be.
_MOST_BYTES = 2_000_000
_BARS, _LISTED, _SAMPLED, _LABEL_LENGTH = 48, 100, 600, 80


def _rows(table: TableChange, changed: ChangedRows, at: np.ndarray | slice) -> Json:
    rows, keys = changed.row[at], ("drift", "cosine", "before", "after")
    columns = dict(
        zip(keys, map(_detail.numbers, changed.figures[:, at].astype(float)), strict=True)
    )
    if table.labels:
        columns["label"] = [
            text and clipped(text, _LABEL_LENGTH) for text in table.labels.texts(rows)
        ]
    return {"row": rows.tolist(), **columns}


def _histogram(table: TableChange) -> Json:
    """Up to the 99th percentile or a little more. The last bar has all that lie beyond."""
    drift = table.sample.figures[0]
    drift = drift[np.isfinite(drift)]
    end = float(min(np.fmin(1.5 * table.drift.p99, np.inf), drift.max(initial=0))) or 1.0
    bars = (drift / end * _BARS).clip(max=_BARS - 1).astype(np.int64)
    counts = np.bincount(bars, minlength=_BARS) * (table.changed / max(len(table.sample.row), 1))
    largest = number(float(drift.max(initial=0)))
    return {"count": counts.round().astype(int).tolist(), "width": end / _BARS, "largest": largest}


def _charts(index: int, table: TableChange) -> bytes:
    detail = {
        "table": index,
        "distances": _histogram(table),
        "moved": _rows(table, table.moved, slice(_LISTED)),
        "sample": _rows(table, table.sample, least(table.sample.row * SPREAD, _SAMPLED)),
        "health": _detail.health(*table.health, GROUP_NAMES),
        **_detail.row_map(table.vectors, table.labels),
    }
    return pack(detail)


def _frame(diff: Diff, most_bytes: int) -> bytes:
    tables, sides = diff.tables, [name_text(diff.before), name_text(diff.after)]
    short = short_names(table.name for table in tables)
    records = [
        {
            **{"name": name_text(short[t.name]), "fullName": name_text(t.name)},
            **{"rows": t.rows, "dim": t.dim, "changed": t.changed, "broken": t.non_finite},
            **{"drift": number(t.drift.p50), "driftMax": number(t.drift.max)},
            "driftExact": t.drift.exact,
        }
        for t in tables
    ]
    axis = {"tickvals": [0, 1], "ticktext": ["before", "after"], "range": [-0.3, 1.3], "title": {}}
    content = {"isDiff": True, "sides": sides, "tables": records, "timeAxis": axis}
    frame = pack({**content, "notes": note_texts(diff.notes)})
    for index in sorted(
        range(len(tables)), key=lambda at: (not tables[at].non_finite, -tables[at].changed)
    ):
        if len(frame) + len(more := _charts(index, tables[index])) > most_bytes:
            break
        frame += more
    return frame


def write_changes(diff: Diff, path: Place, title: str | None) -> None:
    write_page(path, str(title or path.stem), f"Compared on {moment()}", partial(_frame, diff))


def show_changes(diff: Diff, display: bool) -> Dashboard:
    def start() -> DashboardWidget:
        from recviz.view._picture import grid_picture
        from recviz.view._selection import Selection
        from recviz.view._sources import RunSource
        from recviz.view._widget import DashboardWidget

        widget = DashboardWidget(Selection(RunSource(None)), lambda _: None, from_log=False)
        widget.put(frame=_frame(diff, _MOST_BYTES), status="snapshot")
        title = f"recviz   from {diff.before} to {diff.after}"
        widget.paint(partial(grid_picture, title, grid(diff.tables), diff.notes))
        return widget

    return Dashboard(start, partial(as_text, diff), display)
