"""The costlier parts of a frame: findings, cache curves, row histories and the map."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from recviz._names import clipped
from recviz.plots._charts import cache_data
from recviz.run import _cache, _movement
from recviz.run._findings import findings
from recviz.run._record import FOLLOWED, RunRecord, TableRecord
from recviz.widgets import _content
from recviz.widgets._content import Detail, Json, number

_MOST_FINDINGS, _FINDING_LENGTH = 60, 600
# Entries of all tables' traces that one frame's curves may use: about 50 ms, and 0.4 s.
_LIVE_ENTRIES, _FINAL_ENTRIES = 1 << 17, 1 << 20
# While lookups go on, a curve is kept until they have grown by this factor.
_REUSE = 1.5
_MOST_HISTORIES = 40


def strip(record: RunRecord) -> Json:
    """The gravest findings, and how many there are of each severity."""
    found = findings(record)
    index_of = {table.name: index for index, table in enumerate(record.tables)}
    lines = [
        {
            "severity": finding.severity,
            "table": index_of.get(finding.table or ""),
            "message": clipped(finding.message, _FINDING_LENGTH),
        }
        for finding in found[:_MOST_FINDINGS]
    ]
    return {"lines": lines, "counts": Counter(finding.severity for finding in found)}


class Curves:
    """One dashboard's cache curves, kept from frame to frame."""

    def __init__(self) -> None:
        # A live run may change at any moment. A moving one is about to.
        self.live = self.moving = False
        self._kept: dict[str, tuple[tuple[int, int, bool], Json | None]] = {}

    def of(self, tables: Sequence[TableRecord], steps: int) -> dict[str, Json | None]:
        left = _LIVE_ENTRIES if self.live else _FINAL_ENTRIES
        # Short traces go first, and leave what they do not need to the long ones.
        for done, table in enumerate(sorted(tables, key=lambda table: len(table.trace.row))):
            most = left // (len(tables) - done)
            left -= min(most, len(table.trace.row))
            stamp = table.lookups, steps, self.live
            then, _ = self._kept.get(table.name, ((0, -1, False), None))
            if then != stamp and not (self.moving and then[0] <= stamp[0] < then[0] * _REUSE):
                self._kept[table.name] = stamp, _curve(table, steps, most)
        return {table.name: self._kept[table.name][1] for table in tables}


def _curve(table: TableRecord, steps: int, most: int) -> Json | None:
    curve = _cache.curve(table, steps, most)
    if curve is None:
        return None
    sizes, rates = cache_data(table, curve, 80)
    return {
        "rows": sizes.tolist(),
        "hitRate": rates.round(4).tolist(),
        "exact": curve.exact,
        "steps": [curve.first_step, steps - 1],
        "rowBytes": table.row_bytes,
        "rowsPerStep": round(curve.rows_per_step),
    }


def _histories(table: TableRecord, marks: int) -> Json:
    """By row, for those followed at the last mark: at most `marks` of their own."""
    probes = table.probes
    followed = np.flatnonzero(probes.kind == FOLLOWED)
    rows, steps = probes.row[followed], probes.step[followed]
    histories = {}
    for row in rows[steps == steps.max(initial=0)][:_MOST_HISTORIES]:
        at = followed[rows == row]
        at = at[np.linspace(len(at) - 1, 0, min(len(at), marks)).round().astype(int)[::-1]]
        drifts = zip(probes.drift[at].tolist(), probes.measured[at].tolist(), strict=True)
        histories[str(row)] = {
            "step": probes.step[at].tolist(),
            "lookups": probes.lookups[at].tolist(),
            "drift": [number(drift) if measured else None for drift, measured in drifts],
        }
    return histories


def table_insights(table: TableRecord, detail: Detail) -> Json:
    movers, flat = _movement.movers(table, detail.listed_rows), _movement.row_map(table)
    labels = table.labels.of(flat.row) if table.labels else [None] * len(flat.row)
    return {
        "movers": {
            **_content.rows(movers, detail.label_length),
            "ratio": list(map(number, movers["ratio"])),
        },
        "histories": _histories(table, detail.marks),
        "map": {
            "row": flat.row.tolist(),
            "label": [text and clipped(text, detail.label_length // 2) for text in labels],
            "path": [
                list(map(number, ends)) for ends in np.hstack([flat.start, flat.now]).tolist()
            ],
        },
        "explained": number(flat.explained),
    }
