"""A Run as one bounded, self-contained binary frame. `ext/js/frame.js` reads it.

A frame is a zlib stream of: the length of a JSON header (4 bytes, little-endian), the header,
and the arrays of counts that it refers to as `{"$counts": [offset, length, bytes per count]}`.
An array is stored as planes, all the lowest bytes first, which compresses far better.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from recviz._names import clipped, short_names
from recviz.plots import _bins
from recviz.widgets import _content, _insights
from recviz.widgets._content import Detail, Json

if TYPE_CHECKING:
    from recviz.run._run import Run

# Leaves room under 300 KB for the message that carries the frame.
MOST_BYTES = 290_000
_MOST_NOTES, _NOTE_LENGTH = 30, 600

# Finest first, each with the bytes that a busy table takes at that detail. The sizes only choose
# where to start: a frame that comes out too large is made again with less.
_LEVELS = (
    (Detail(128, 128, 50, 600, 80, 64, 8192, marks=24), 32_000),
    (Detail(64, 64, 25, 250, 64, 64, 256, marks=8), 11_000),
    (Detail(43, 43, 12, 80, 48, 32, 64), 3_200),
    (Detail(26, 22, 8, 24, 40, 16, 16), 1_200),
    (Detail(16, 16, 5, 12, 28, 12, 8), 700),
)
_FULL = _LEVELS[0][0]


class Frame(NamedTuple):
    data: bytes
    # True if some table has less than full detail, which `focus` would give it.
    reduced: bool


def _pack(content: Json) -> bytes:
    arrays = bytearray()

    def store(counts: np.ndarray) -> Json:
        size = max(1, -(-int(counts.max(initial=0)).bit_length() // 8))
        reference = {"$counts": [len(arrays), len(counts), size]}
        arrays.extend(counts.astype("<u8").view(np.uint8).reshape(-1, 8).T[:size].tobytes())
        return reference

    header = json.dumps(content, default=store, separators=(",", ":"), allow_nan=False).encode()
    return zlib.compress(len(header).to_bytes(4, "little") + header + arrays, 4)


def _plans(tables: int, most_bytes: int) -> Iterator[tuple[Detail, int, int]]:
    """Ever smaller frames: (detail, tables that get it, tables and features that get a line)."""
    lines = most_bytes // 30
    for detail, size in _LEVELS[:-1]:
        if tables * size <= most_bytes:
            yield detail, tables, lines
    detail, size = _LEVELS[-1]
    detailed = min(tables, most_bytes // size)
    while detailed:
        yield detail, detailed, lines
        detailed //= 2
    while lines:
        yield detail, 0, lines
        lines //= 2


def encode(
    run: Run,
    focus: int | None = None,
    most_bytes: int = MOST_BYTES,
    curves: _insights.Curves | None = None,
) -> Frame:
    """The frame for `run`, in at most `most_bytes`. Equal runs give equal bytes.

    With many tables each is sent more coarsely, and with very many only the busiest get more
    than a line. The table at index `focus` always gets full detail. Counts are never quantised.
    `curves` may supply cache curves from earlier frames.
    """
    curves = curves or _insights.Curves()
    findings = _insights.strip(run._record)
    tables = run._record.tables
    short = short_names(table.name for table in tables)
    index_of = {table.name: index for index, table in enumerate(tables)}
    busiest = sorted(range(len(tables)), key=lambda index: -tables[index].lookups)
    features = run.features().to_dicts()
    frames = (run.strides(), run.strides(deduplicated=True), run.lengths())
    strides, distinct, lengths = map(_bins.by_feature, frames)
    several = len(run._record.ranks) > 1
    ranks = run.ranks().to_dict(as_series=False) if several else None
    spreads = _content.rank_strides(frames[0]) if several else {}
    notes = [clipped(note, _NOTE_LENGTH) for note in run.notes[:_MOST_NOTES]]
    if len(run.notes) > _MOST_NOTES:
        notes.append(f"{len(run.notes) - _MOST_NOTES:,} more notes are in run.notes.")

    def table_entry(index: int, detail: Detail | None, cached: Json) -> Json:
        table = tables[index]
        entry = {
            **_content.table_line(table, short[table.name]),
            "full": detail is _FULL,
            "detail": detail and _content.table_detail(table, run.steps, detail),
        }
        if detail and detail.marks:
            entry["detail"].update(
                _insights.table_insights(table, detail), cache=cached[table.name]
            )
        return entry

    def feature_entry(line: Json, detail: Detail | None) -> Json:
        name: str = line["feature"]
        pairs = strides.get(name), distinct.get(name), lengths.get(name)
        entry = _content.feature_line(line, short.get(name, name), index_of[line["table"]])
        entry["detail"] = detail and _content.feature_detail(*pairs, detail.bars)
        if detail and name in spreads and len(spreads[name]["rank"]) <= detail.ranks:
            entry["detail"]["ranks"] = spreads[name]
        return entry

    for detail, detailed, lines in _plans(len(tables), most_bytes):
        details = dict.fromkeys(busiest[:detailed], detail)
        if focus is not None:
            details[focus] = _FULL
        rich = [table for i, table in enumerate(tables) if i in details and details[i].marks]
        cached = curves.of(rich, run.steps)
        listed = [line for line in features if index_of[line["table"]] < lines][:lines]
        cut = len(tables) > lines or len(listed) < len(features)
        more = [f"Only the first {lines:,} tables and features are shown."] if cut else []
        content = {
            "steps": run.steps,
            "ranks": ranks,
            "notes": notes + more,
            "findings": findings,
            "tables": [
                table_entry(i, details.get(i), cached) for i in range(min(len(tables), lines))
            ],
            "features": [feature_entry(f, details.get(index_of[f["table"]])) for f in listed],
        }
        data = _pack(content)
        if len(data) <= most_bytes:
            return Frame(data, reduced=detail is not _FULL)
    raise ValueError(f"No frame fits in {most_bytes:,} bytes. Allow more.")
