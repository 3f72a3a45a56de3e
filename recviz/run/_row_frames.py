"""Frames with a line for each row."""

from __future__ import annotations

import numpy as np
import polars as pl

from recviz.count._summary import FOLLOWED, NO_ID, RowLines, TableSummary, find_row


def _known(values: np.ndarray, known: np.ndarray, kind: type[pl.DataType]) -> pl.Expr:
    return pl.when(pl.lit(pl.Series(known))).then(pl.lit(pl.Series(values, dtype=kind)))


def raw_ids(table: TableSummary, lines: RowLines) -> pl.Series:
    kind, ids = table.traits.id_type, lines.raw_id
    if kind == "text":
        return pl.Series(table.labels_of(lines.row), dtype=pl.String)
    if kind:
        return pl.Series(ids.view(np.uint64) if kind == "uint" else ids)
    return pl.select(_known(ids, ids != NO_ID, pl.Int64)).to_series()


def given_ids(table: TableSummary, lines: RowLines) -> pl.Series:
    """The ids that the table was given, which are its rows unless it remaps them."""
    return raw_ids(table, lines) if table.traits.remapped else pl.Series(lines.row)


def row_frame(table: TableSummary, lines: RowLines) -> pl.DataFrame:
    """The lines, with the columns of `Run.rows`."""
    names = ("row", "count", "eval_count", "first_step", "last_step")
    frame = pl.DataFrame({name: getattr(lines, name).astype(np.int64) for name in names})
    labels = table.labels and pl.Series(table.labels.of(lines.row), dtype=pl.String)
    return frame.with_columns(
        drift=_known(lines.drift, lines.measured, pl.Float64),
        label=pl.lit(labels, dtype=pl.String),
        count_from=_known(lines.count_from, lines.count_from >= 0, pl.Int64),
        drift_from=_known(lines.drift_from, lines.measured & (lines.drift_from >= 0), pl.Int64),
        **(
            {"raw_id": raw_ids(table, lines)}
            if table.traits.remapped or table.traits.id_type
            else {}
        ),
        norm=_known(lines.norm, lines.norm != -1, pl.Float64),
    )


def history(table: TableSummary, lines: RowLines, row: int | str | None = None) -> pl.DataFrame:
    columns = history_columns(table, lines, row)
    drift = _known(columns.pop("drift"), columns.pop("measured"), pl.Float64)
    return pl.DataFrame(columns).with_columns(drift=drift)


def history_columns(
    table: TableSummary, lines: RowLines, row: int | str | None
) -> dict[str, np.ndarray]:
    """The followed rows, or one of them, at each checkpoint and at the end of the run."""
    kept, last = table.row_history, table.steps - 1
    chosen = kept.kind == FOLLOWED
    if row is None:
        rows = kept.row[chosen]
    else:
        rows = np.array([find_row(row, table.name, table.rows, table.labels)])
        chosen &= kept.row == rows[0]
    now = lines[np.isin(lines.row, rows)]
    # A watched row that was never looked up has no line, and ends with its history.
    chosen &= (kept.step < last) | ~np.isin(kept.row, now.row)
    columns = {
        name: np.concatenate([getattr(kept, name)[chosen], getattr(now, name)])
        for name in ("row", "lookups", "drift", "measured")
    }
    steps = np.append(kept.step[chosen], np.full(len(now), last, np.int64))
    order = np.lexsort((steps, columns["row"]))
    columns = {"row": columns["row"], "step": steps} | columns
    return {name: column[order] for name, column in columns.items()}
