"""A model's tables and their fields, each with the training counts that a Run has of its rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from recviz._names import listing, resolve, short_names
from recviz.analysis._run import Run
from recviz.count._estimates import weights_of
from recviz.count._summary import TableSummary
from recviz.deploy._ranks import ModelRanks
from recviz.model import Table, Unreadable, discover, writable_parts, writing

# The fewest training lookups of a row in each band.
BANDS = (0, 1, 2, 5, 20, 100)
# Rows are gathered in blocks of this many values, which bounds the temporary memory.
_BLOCK = 1 << 20


class Band(NamedTuple):
    min_count: int = 0
    max_count: int | None = None

    def has(self, counts: np.ndarray) -> np.ndarray:
        most = np.inf if self.max_count is None else self.max_count
        return np.asarray((counts >= self.min_count) & (counts <= most))


@dataclass(frozen=True, eq=False)
class Segment:
    """A table, or one of its fields: the global rows in `span`, less any padding row."""

    table: Table
    field: str | None
    # As it is shown.
    name: str
    span: range
    padding_row: int | None
    row_bytes: int
    # The rows that are known to have training lookups, rising; those lookups; and with sampled
    # counts, all the lookups that each row stands for.
    rows: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    # The fewest lookups in each band. A row that is not in `rows` is in the first.
    edges: tuple[int, ...]

    def size(self, band: Band) -> int:
        inside = band.has(self.counts)
        every = len(self.span) - (self.padding_row is not None)
        return int(inside.sum() if band.min_count else every - (~inside).sum())

    def bands(self, edges: Sequence[int] = ()) -> list[Band]:
        """Those that have any rows."""
        edges = edges or self.edges
        ends = [*(edge - 1 for edge in edges[1:]), None]
        return [band for band in map(Band, edges, ends) if self.size(band)]

    def mask(self, band: Band) -> np.ndarray:
        """Which of the rows that this process holds are in the band."""
        first, mask = self.table.first_row, np.zeros(self.table.held, bool)
        mask[max(self.span.start - first, 0) : max(self.span.stop - first, 0)] = not band.min_count
        held = self._is_held(self.rows)
        mask[self.rows[held] - first] = band.has(self.counts[held])
        if self.padding_row is not None and 0 <= self.padding_row - first < len(mask):
            mask[self.padding_row - first] = False
        return mask

    def _is_held(self, rows: np.ndarray) -> np.ndarray:
        return (rows >= self.table.first_row) & (rows < self.table.first_row + self.table.held)

    def _sums(self) -> dict[tuple[int, int], np.ndarray]:
        """By the corner of each part held here: its weighted rows' sum, and then their weight."""
        table, sums = self.table, {}
        if len(self.rows):
            held = self._is_held(self.rows)
            rows, weights = self.rows[held] - table.first_row, self.weights[held]
        else:
            weights = np.ones(len(rows := np.flatnonzero(self.mask(Band()))))
        for (column, stop), part in zip(table.columns, writable_parts(table), strict=False):
            total = sums[table.first_row, column] = np.zeros(stop - column + 1)
            for some, values in in_blocks(part, rows):
                finite = values.isfinite().all(dim=1).numpy()
                total[:-1] += weights[some][finite] @ values.numpy()[finite]
                total[-1] += weights[some][finite].sum()
        return sums

    def mean(self, ranks: ModelRanks) -> Tensor:
        """The row that training saw on average. Zeros would be a value that it never saw."""
        totals, weights = np.zeros((2, self.table.dim))
        every = {corner: sums for some in ranks.each(self._sums) for corner, sums in some.items()}
        for (_, column), sums in every.items():
            totals[column : column + len(sums) - 1] += sums[:-1]
            weights[column : column + len(sums) - 1] += sums[-1]
        return torch.from_numpy(totals / np.where(weights, weights, 1))

    def fill(self, band: Band, row: Tensor) -> None:
        """For use in a trial."""
        mask = torch.from_numpy(self.mask(band))[:, None]
        with writing():
            for columns, part in zip(self.table.columns, writable_parts(self.table), strict=False):
                torch.where(mask.to(part.device), row[slice(*columns)].to(part), part, out=part)


def in_blocks(part: Tensor, rows: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
    """Some of the `rows` at a time: which, and their values on the host in float64."""
    size = max(_BLOCK // part.shape[1], 1)
    for some in (slice(start, start + size) for start in range(0, len(rows), size)):
        yield some, part[torch.from_numpy(rows[some]).to(part.device)].to("cpu", torch.float64)


def _obstacle(table: Table) -> str | None:
    try:
        parts = writable_parts(table)
    except Unreadable as error:
        return str(error)
    return None if all(part.is_floating_point() for part in parts) else "it is quantized"


class Survey:
    """Pairs a model's tables with a Run's. On several ranks, each may give its own snapshot."""

    def __init__(self, model: nn.Module, run: Run) -> None:
        if not isinstance(run, Run):
            raise TypeError(
                f"`run` is a {type(run).__name__}. Give a Run of this model's training, from "
                "tracker.snapshot() or recviz.load(path)."
            )
        self._run, summary = run, run._summary
        if not all(table.dim for table in summary.tables):
            raise ValueError("This Run is a profile. Give a Run of the model's training.")
        found = discover(model, functional=True)
        self._names = names = {table.name: table.aliases for table in summary.tables}
        self.tables = [t for t in found.tables if not t.hidden or t.name in names]
        self.ranks = ModelRanks(model)
        self.notes: dict[str, None] = {}
        self._short = short_names(table.name for table in self.tables)
        lacks_ranks = any(rank.status == "missing" for rank in summary.ranks)
        self._gathers = self.ranks.size > 1 and any(self.ranks.each(lambda: lacks_ranks))
        reasons = self.ranks.each(lambda: [_obstacle(table) for table in self.tables])
        # The tables whose rows cannot be replaced, by name, each with the reason.
        self.left_out = {name: f"it is a {why}" for name, why in found.unsupported.items()}
        for table, whys in zip(self.tables, zip(*reasons, strict=True), strict=True):
            absent = None if table.name in names else "the Run has no table of that name"
            if why := next(filter(None, (*whys, absent)), None):
                self.left_out[table.name] = why

    def segments(self, wanted: str | Iterable[str] | None, by_field: bool = True) -> list[Segment]:
        """Those of the `wanted` tables and fields; by default of all that are not left out."""
        names = {table.name: table.aliases for table in self.tables}
        fields = {f.name: t.name for t in self._run._summary.tables for f in t.fields}
        chosen: list[tuple[str, str | None]] = []
        for name in names if wanted is None else [wanted] if isinstance(wanted, str) else wanted:
            is_field = name in fields and name not in self._short.values()
            chosen.append((fields[name], name) if is_field else (resolve(name, names), None))
        usable = [t for t in self.tables if t.name in dict(chosen) and t.name not in self.left_out]
        for name, why in self.left_out.items():
            if wanted is None and usable:
                self.notes[f"{name!r} is left out: {why}."] = None
            elif name in dict(chosen):
                raise ValueError(f"The rows of {name!r} cannot be replaced: {why}.")
        if not usable:
            raise ValueError(f"No table is chosen. Name some of {listing(names)}.")
        return [
            segment
            for table in usable
            for segment in self._divide(table, by_field)
            if (table.name, None) in chosen or (table.name, segment.field) in chosen
        ]

    def _counts(self, table: Table, summary: TableSummary) -> np.ndarray:
        """Rows, their counts and their weights."""
        stats = summary.row_stats
        counts = stats.training_lookups
        weights = counts * weights_of(summary, stats, summary.popularity.heavy)
        known = np.stack([stats.row, counts, weights], axis=1)[counts > 0]
        if not self._gathers:
            return known.T
        shared = self.ranks.share(lambda: {self.ranks.rank: torch.from_numpy(known)})
        known = torch.cat(list(shared.values())).numpy()
        rows, places = np.unique(known[:, 0], return_inverse=True)
        merged = np.zeros((len(rows), 3), np.int64)
        # Column shards of a row have each counted all of its lookups.
        (np.add if table.is_replica else np.maximum).at(merged, places, known)
        return np.stack([rows, *merged.T[1:]])

    def _divide(self, table: Table, by_field: bool) -> Iterator[Segment]:
        summary, name = self._run._with_rows(table.name), self._short[table.name]
        if (summary.rows, summary.dim) != (table.rows, table.dim):
            raise ValueError(
                f"{table.name!r} is {summary.rows:,} × {summary.dim} in the Run and {table.rows:,} "
                f"× {table.dim} in the model. Give a Run of this model."
            )
        least = min(summary.popularity.heavy, summary.lookups + 1) if summary.sample_level else 0
        heavy = max(self.ranks.each(lambda: int(least)))
        row_bytes = max(self.ranks.each(lambda: table.row_bytes if table.held else 0))
        fields = max(self.ranks.each(lambda: summary.fields), key=len) if by_field else ()
        if heavy:
            self.notes[
                f"Counts of {name!r} are sampled, so its only bands are the rows with {heavy:,} "
                "lookups or more, and the rest. Track with a larger `memory` for all of them."
            ] = None
        if not (summary.complete or self._gathers):
            text = f"The Run lacks some lookups of {name!r}, so its counts are low."
            self.notes[f"{text} `run.notes` says why."] = None
        known = self._counts(table, summary)
        padding = getattr(table, "padding_idx", None)
        padding = summary.traits.padding_row if padding is None else padding
        spans = {f.name: range(f.first_row, f.first_row + f.rows) for f in fields}
        for field, span in spans.items() or [(None, range(table.rows))]:
            inside = (known[0] >= span.start) & (known[0] < span.stop) & (known[0] != padding)
            rows, counts, weights = known[:, inside]
            label = name if field is None else f"{name}: {field}"
            skipped = padding if padding is not None and padding in span else None
            edges = (0, heavy) if heavy else BANDS
            yield Segment(
                table, field, label, span, skipped, row_bytes, rows, counts, weights, edges
            )
