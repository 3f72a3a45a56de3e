"""What the browser is sent: an overview of all tables, and some tables' charts.

A frame is a series of parts, each after its length (4 bytes, little-endian): the overview, and
then the details of one table after another. The browser keeps the details that it has had.

A part is a zlib stream of: the length of a JSON header, the header, and the arrays of counts that
it refers to as `{"$counts": [offset, length, bytes per count]}`. An array is stored as planes, all
the lowest bytes first, which compresses far better. `ext/js/frame.js` reads all this.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from recviz.analysis import _findings
from recviz.analysis._frames import by_call, feature_records
from recviz.count._records import timeline_shift
from recviz.count._summary import FeatureSummary, Summary
from recviz.view import _content, _detail
from recviz.view._content import Json, field_ranges

# Leaves room under 300 KB for the message that carries the frame.
MOST_BYTES = 290_000


def _with_length(data: bytes) -> bytes:
    return len(data).to_bytes(4, "little") + data


def pack(content: Json) -> bytes:
    arrays = bytearray()

    def store(counts: np.ndarray) -> Json:
        size = max(1, -(-int(counts.max(initial=0)).bit_length() // 8))
        reference = {"$counts": [len(arrays), len(counts), size]}
        arrays.extend(counts.astype("<u8").view(np.uint8).reshape(-1, 8).T[:size].tobytes())
        return reference

    header = json.dumps(content, default=store, separators=(",", ":"), allow_nan=False).encode()
    return _with_length(zlib.compress(_with_length(header) + arrays, 1))


def busiest_first(summary: Summary) -> list[int]:
    return sorted(range(len(summary.totals)), key=lambda index: -summary.totals[index].lookups)


class Frames:
    """Makes one source's frames. A table's line keeps what its last summary said."""

    def __init__(self) -> None:
        self._steps = 0
        self._figures: dict[str, Json] = {}
        self.found: dict[str, list[_findings.Finding]] = {}
        self._traffic: dict[str, object] = {}
        self._fields: dict[str, Json] = {}
        # The parts of the last frame's chosen tables, which are sent again until there are newer.
        self._chosen: dict[int, bytes] = {}
        # The last summary's features that had any, and their lines, which take time.
        self._features: tuple[tuple[FeatureSummary, ...], list[Json]] = (), []

    def make(
        self,
        summary: Summary,
        chosen: Mapping[int, str | None],
        others: Iterable[int],
        most_bytes: int = MOST_BYTES,
        is_running: bool = False,
    ) -> bytes:
        """With the details of the `chosen` tables, and of as many `others` as fit.

        Those of a chosen table are for the one tab that is named, or else for all. Only tables
        that the summary has get new details. Equal runs give equal bytes.
        """
        if summary.steps < self._steps:  # It is another run now.
            self._figures, self.found, self._traffic, self._chosen = {}, {}, {}, {}
        self._steps = summary.steps
        summary = replace(summary, features=summary.features or self._features[0])
        self._figures.update({t.name: _content.table_figures(t) for t in summary.tables})
        # While it runs, traffic is the same until a quarter of a timeline's window has been added.
        coarse = max(timeline_shift(summary.steps) - 2, 0) * is_running
        traffic = {
            t.name: (t.steps >> coarse << coarse, coarse or t.lookups) for t in summary.tables
        }
        same = {name: self.found[name] for name, _ in traffic.items() & self._traffic.items()}
        self.found.update(_findings.of_tables(summary, same))
        self._traffic.update(traffic)
        self._fields.update({table.name: field_ranges(table) for table in summary.tables})
        fresh = {table.name: table for table in summary.tables}

        def part(index: int) -> bytes:
            table = fresh.get(summary.totals[index].name)
            if table is None:
                return self._chosen.get(index, b"")
            detail = _detail.detail(table, summary, self.found[table.name], chosen.get(index))
            return pack({"table": index, **detail})

        kept = {index: part(index) for index in chosen if index < len(summary.totals)}
        if summary.features is not self._features[0]:
            self._features = summary.features, feature_records(by_call(summary.features))
        about = self._figures, self.found, self._fields, self._features[1]
        frame = pack(_content.overview(summary, *about))
        frame += b"".join(kept.values())
        for more in (part(index) for index in others if index not in kept):
            if len(frame) + len(more) > most_bytes:
                break
            frame += more
        self._chosen = kept
        return frame
