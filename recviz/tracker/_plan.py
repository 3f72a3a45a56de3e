"""Gives each table its share of the user's `memory`, once, when the tracker is attached.

All state is on the host, and does not grow with the number of steps: the heatmap's columns merge as
the run lengthens. Each table gets its share of `memory` when you attach. Shares are equal, except
that what a table cannot fill, even with every row touched, goes to the others. So among many vast
tables, a busy one can be sampled while the rest have room: raise `memory`, or `skip` tables.

- **Ids and rows waiting to be counted**: Up to 1/16 of `memory`, at most 64 MB.
- **Counts**: Up to 60 bytes a touched row. A table of up to 4 million rows may add an index of 4
  bytes a row.
- **Starting values**: A copy of each table that fits, smallest first; for the others, the touched
  rows.
- **Samples of lookups**: Up to 256 bytes a touched row and 1/16 of `memory`.
- **The timeline's samples, and two checkpoints' rows for health**: Up to 1/20 and 1/16 of `memory`.
- **Heatmap, history and heavy rows**: About 400 KB a table. Where that is over 3/8 of `memory`, the
  excess comes on top.

Labels are not charged to `memory`. Counting and taking a snapshot need temporary memory besides:
several times the buffer, and about 60 bytes a touched row. `detach()` and `reset()` free the
starting values at once.

## Past `memory`

When a table fills its share, it keeps starting values for half as many rows, as often as needed.
After that it does the same with counts. A note gives each sample's share and size. **Heavy and
watched rows are never dropped**, and skew, the hottest rows, maximum drift and findings combine
them with the sample.

A row outside the sample that turns heavy later is noticed once it takes about one lookup in 4,096.
`rows()` then says what is known of it; both columns are null for a row that was known all along.

- `count_from`: Its lookups before this step, and some in it, are not counted.
- `drift_from`: Its drift is from its value before this step: the next checkpoint, at most 128 steps
  on.

The dashboard's lists mark such figures with `*`.

Reading new rows as they come costs a step time, and on a GPU a wait. So a table that is not copied
gives its sample when you attach if it is on a GPU, or if it is large and the sample has at least
one row in 16. On a GPU, its heavy rows outside that sample always have a `drift_from`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recviz.count._counter import CountPlan
from recviz.count._features import sample_size
from recviz.count._records import UNTOUCHED_ROWS
from recviz.count._samplers import HEAVY
from recviz.model import Table

_LEAST = 64_000
# A counted row's record and its entry in a direct map.
_COUNT_BYTES = 36
# What a table may hold whatever its size: its heatmap, histogram, history and heavy rows.
_FIXED_BYTES = 400_000
# A watched row's history, and how many rows may be watched however little `memory` is.
_WATCH_BYTES, _LEAST_WATCHED = 5000, 1000
# How many weights, over all tables, one checkpoint compares; and how many rows of a sample.
_CHECKPOINT_VALUES, _LEAST_SAMPLED, _MOST_SAMPLED = 1 << 20, 512, 4096
# However wide a table is, a checkpoint reads this share of the usual rows.
_LEAST_SCALE = 1 / 16


def most_watched(memory: int) -> int:
    return max(memory // 8 // _WATCH_BYTES, _LEAST_WATCHED)


class TablePlan(NamedTuple):
    counts: CountPlan
    # The local rows that the user watches.
    watched: np.ndarray
    # Its initial values are a copy of all of it, or else some rows in `initial_bytes`.
    is_copied: bool
    initial_bytes: int
    # How many of its hottest rows a checkpoint reads, and how many evenly spaced ones.
    heavy_rows: int
    spaced_rows: int
    # Of an id and its row, if it remaps ids.
    most_pairs: int


class MemoryPlan(NamedTuple):
    tables: dict[Table, TablePlan]
    memory: int
    # For what waits to be counted. A longer queue would only hide for longer that it cannot be.
    queue_bytes: int


def _shares(needs: Mapping[Table, int], room: int) -> dict[Table, int]:
    """Equal shares, except that what one table does not need goes to the others."""
    shares = {}
    for left, table in zip(
        range(len(needs), 0, -1), sorted(needs, key=needs.__getitem__), strict=True
    ):
        shares[table] = min(needs[table], room // left)
        room -= shares[table]
    return shares


def tables_to_copy(sizes: Mapping[Table, int], room: int) -> set[Table]:
    """The smallest first. Unless all fit, half of the room is for rows of the others."""
    room, chosen = room if sum(sizes.values()) <= room else room // 2, set()
    for table in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[table]) >= 0:
            chosen.add(table)
    return chosen


def _rows_read(table: Table, memory: int, tables: int) -> tuple[int, int, int]:
    """At a checkpoint: sampled, heavy and spaced. Health holds three checkpoints' at a time."""
    width, values = max(table.dim, 1), min(_CHECKPOINT_VALUES, memory // 128) // tables
    sampled = min(max(values // width, _LEAST_SAMPLED), _MOST_SAMPLED)
    affordable = max(memory // 8 // tables, _FIXED_BYTES) // (12 * width)
    scale = min(max(affordable / min(sampled + HEAVY, max(table.held, 1)), _LEAST_SCALE), 1)
    return int(sampled * scale), int(HEAVY * scale), int(UNTOUCHED_ROWS * scale)


def plan_memory(
    memory: int, sizes: Mapping[Table, int], watched: Mapping[str, np.ndarray], ranks: int
) -> MemoryPlan:
    """`sizes` are those of a copy of each table."""
    if memory < _LEAST:
        raise ValueError(f'memory={memory:,} bytes is too little. Give at least "64KB".')
    tables: Sequence[Table] = list(sizes)
    read = {table: _rows_read(table, memory, len(tables)) for table in tables}
    fixed = (_FIXED_BYTES + 16 * sample_size(memory, len(tables))) * len(tables)
    fixed += sum((12 * t.dim + 24) * min(sum(read[t]), t.held) for t in tables)
    fixed += _WATCH_BYTES * sum(map(len, watched.values()))
    # For counts and initial values. The eighth left out is for the queue and the samples.
    room = max(memory - memory // 8 - fixed, memory // 2)
    needs = {table: table.held * _COUNT_BYTES for table in tables}
    copied = tables_to_copy(sizes, room - min(sum(needs.values()), room // 2))
    room -= sum(sizes[table] for table in copied)
    by_row = {table: 2 * sizes[table] + needs[table] for table in tables if table not in copied}
    # Counts have first claim, unless even all of the room would not be sure to keep them exact.
    is_enough = sum(needs.values()) <= room - room // 8
    for_counts = room - (0 if not by_row else room // 8 if is_enough else room // 4)
    counts = _shares(needs, for_counts)
    initial = _shares(by_row, room - sum(counts.values()))
    plans = {}
    for table in tables:
        local = watched.get(table.name, np.zeros(0, np.int64)) - table.first_row
        local = local[(local >= 0) & (local < table.held)]
        always = np.union1d(local, table.held - 1) if table.overflows and table.held else local
        # An entry of the trace takes 16 bytes, and there are half as many sampled lookups.
        trace = memory // 16 // 24 // len(tables)
        # The ranks that share a table's lookups share its sample, which bounds the merged run.
        if table.held < table.rows or table.is_replica:
            trace = min(trace, max(trace // ranks, 8192))
        sampled, heavy, spaced = read[table]
        plans[table] = TablePlan(
            CountPlan(
                table.rows,
                table.first_row,
                table.held,
                always,
                counts[table],
                sampled,
                max(trace, 256),
            ),
            *(local, table in copied, initial.get(table, 0), heavy, spaced),
            most_pairs=min(max(memory // 64 // 50 // len(tables), 1024), 1 << 17),  # 50 bytes each.
        )
    return MemoryPlan(plans, memory, min(memory // 16, 64 << 20))
