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
from collections.abc import Iterable

import numpy as np

from recviz.count._summary import Summary, TableSummary
from recviz.run import _findings
from recviz.run._features import by_call, feature_lines
from recviz.widgets import _content, _detail
from recviz.widgets._content import Json
from recviz.widgets._evidence import field_ranges
from recviz.widgets._source import Source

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
        self._figures: dict[str, Json] = {}
        self._found: dict[str, list[_findings.Finding]] = {}
        self._fields: dict[str, Json] = {}
        # The parts of the last frame's chosen tables, which are sent again until there are newer.
        self._chosen: dict[int, bytes] = {}
        # A job's features stay the same object for a few frames, and many ranks' take time.
        self._features: tuple[object, list[Json]] = None, []

    def make(
        self,
        source: Source,
        summary: Summary,
        chosen: Iterable[int],
        others: Iterable[int],
        most_bytes: int = MOST_BYTES,
    ) -> bytes:
        """With the details of the `chosen` tables, and of as many `others` as fit.

        Only tables that the summary has get new details. Equal runs give equal bytes.
        """
        self._figures.update({t.name: _content.table_figures(t) for t in summary.tables})
        self._found.update(_findings.of_tables(summary))
        self._fields.update({table.name: field_ranges(table) for table in summary.tables})
        fresh = {table.name: table for table in summary.tables}

        def part(index: int) -> bytes:
            table = fresh.get(summary.totals[index].name)
            if table is None:
                return self._chosen.get(index, b"")
            return self._part(source, summary, index, table)

        kept = {index: part(index) for index in chosen if index < len(summary.totals)}
        if summary.features is not self._features[0]:
            self._features = summary.features, feature_lines(by_call(summary.features))
        about = self._figures, self._found, self._fields, self._features[1]
        frame = pack(_content.overview(summary, *about))
        frame += b"".join(kept.values())
        for more in (part(index) for index in others if index not in kept):
            if len(frame) + len(more) > most_bytes:
                break
            frame += more
        self._chosen = kept
        return frame

    def _part(self, source: Source, summary: Summary, index: int, table: TableSummary) -> bytes:
        # A record has all its rows at hand, which makes the lists exact.
        lines = source.rows(index)[1] if source.rows_at_hand else table.lines
        detail = _detail.detail(table, lines, summary, self._found[table.name])
        return pack({"table": index, **detail})
