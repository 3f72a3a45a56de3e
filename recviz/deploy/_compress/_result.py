"""What `compress` returns."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import polars as pl
from torch import nn

from recviz._names import format_bytes, printable
from recviz._storage import place
from recviz.analysis._text import aligned
from recviz.analysis._worth import Gain
from recviz.deploy._compress._file import save
from recviz.view._bytes import StoredTable, figure
from recviz.view._report import Report

if TYPE_CHECKING:
    import plotly.graph_objects as go


class Compressed(Report):
    """A smaller model. Display it to see where the bytes went.

    Attributes:
        model: The new model, in eval mode. It takes the original ids.
        bytes, bytes_before: The size of its tables with all their indexes, and of the original's.
        loss, loss_before: What `loss` gave for it, and for the original. That data chose it, so
            judge it on other data.
        notes: Which tables were kept whole and why, and other things worth knowing.
    """

    def __init__(
        self,
        model: nn.Module,
        tables: Sequence[StoredTable],
        loss_before: float,
        rise: Gain,
        notes: Sequence[str],
    ) -> None:
        self.model, self._tables, self._rise, self.notes = model, tables, rise, tuple(notes)
        self.bytes = sum(table.bytes for table in tables)
        self.bytes_before = sum(table.bytes_before for table in tables)
        self.loss, self.loss_before = loss_before + rise.value, loss_before

    def tables(self) -> pl.DataFrame:
        """A line per table: `bytes_before`, `bytes`, and in words what was `kept`."""
        records = [(t.name, t.bytes_before, t.bytes, t.kept) for t in self._tables]
        schema = {
            "table": pl.String,
            "bytes_before": pl.Int64,
            "bytes": pl.Int64,
            "kept": pl.String,
        }
        return pl.DataFrame(records, schema=schema, orient="row")

    def bands(self) -> pl.DataFrame:
        """A line per tier of each compressed table: its `rows` with `min_count` to `max_count`
        training lookups, the `dims` that they keep, and the `bits` that a row has for those.
        """
        records = [
            (table.name, t.min_count, t.max_count, t.rows, len(t.bits), sum(t.bits), t.bytes)
            for table in self._tables
            for t in table.tiers
        ]
        numbers = ("min_count", "max_count", "rows", "dims", "bits", "bytes")
        schema = {"table": pl.String, **dict.fromkeys(numbers, pl.Int64)}
        return pl.DataFrame(records, schema=schema, orient="row")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model as a safetensors file, at a path or URL, for `load_compressed`."""
        save(self.model, place(path))

    def plot(self) -> go.Figure:
        """Each table's bytes before and after, by tier."""
        return figure(self._tables)

    def _sentences(self) -> list[str]:
        error = f" ± {self._rise.error:.1g}" if self._rise.error else ""
        return [
            f"Tables went from {format_bytes(self.bytes_before)} to {format_bytes(self.bytes)}. "
            f"The loss went from {self.loss_before:.5g} to {self.loss:.5g}, a change of "
            f"{self._rise.value:+.2g}{error}, on the data that chose this model.",
            *(f"Note: {note}" for note in self.notes),
        ]

    def __repr__(self) -> str:
        grid = [
            (t.short, format_bytes(t.bytes_before), format_bytes(t.bytes)) for t in self._tables
        ]
        lines = aligned([("table", "before", "after"), *grid])
        kept = ["kept", *(table.kept for table in self._tables)]
        lines = [f"{line}  {text}" for line, text in zip(lines, kept, strict=True)]
        return "\n".join(map(printable, ["recviz Compressed", *lines, *self._sentences()]))
