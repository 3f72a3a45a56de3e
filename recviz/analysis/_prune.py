"""Which rows to keep, chosen from what a Run recorded."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from recviz._errors import RecvizWarning
from recviz._names import clipped, listing, parse_bytes, resolve, short_names
from recviz.analysis._text import aligned
from recviz.count._estimates import weights_of
from recviz.count._summary import Summary, TableSummary

Keep = float | int | str
# The name of a ranking, or by table a score for each row.
_By = str | dict[str, np.ndarray]
_RANKINGS = ("count", "recency", "drift")
_FORMS = 'Give a share such as 0.25, a number of rows such as 1000, or bytes such as "10MB".'
_COLUMNS = {
    "table": pl.String,
    **dict.fromkeys(("rows", "kept", "bytes", "bytes_saved", "lookups", "served"), pl.Int64),
}


class _KeptOfTable(NamedTuple):
    aliases: tuple[str, ...]
    rows: int
    # Sorted. None keeps every row, and spares a large table the array.
    kept: np.ndarray | None
    row_bytes: int
    lookups: int
    served: int

    @property
    def size(self) -> int:
        return self.rows if self.kept is None else len(self.kept)


class PrunePlan:
    """The rows to keep of each table. Get one from `Run.prune_plan`.

    Bytes are those of rows as the tracked model stores them: before quantization, and without
    optimizer state or the remapping.
    """

    __slots__ = ("_by", "_choices")

    def __init__(self, by: str, choices: Mapping[str, _KeptOfTable]) -> None:
        self._by = by
        self._choices = choices

    @property
    def num_rows_post_pruning(self) -> dict[str, int]:
        """How many rows each table keeps, by full name. Tables kept whole are listed too."""
        return {name: choice.size for name, choice in self._choices.items()}

    @property
    def bytes_saved(self) -> int:
        """The bytes of the pruned rows, over all tables."""
        return int(self.tables()["bytes_saved"].sum())

    @property
    def share_served(self) -> float:
        """The share of the lookups that rows are ranked by which were of kept rows."""
        choices = self._choices.values()
        return sum(c.served for c in choices) / max(sum(c.lookups for c in choices), 1)

    def kept(self, table: str) -> pl.Series:
        """The rows that `table` keeps, sorted."""
        choice = self._choices[resolve(table, {n: c.aliases for n, c in self._choices.items()})]
        rows = np.arange(choice.rows) if choice.kept is None else choice.kept.copy()
        return pl.Series("row", rows, pl.Int64)

    def tables(self) -> pl.DataFrame:
        """A line per table: `rows`, `kept`, `bytes` before pruning, `bytes_saved`, `lookups`, and
        `share_served`, which is null for a table that was never looked up.
        """
        records = [
            (name, c.rows, c.size, *(n * c.row_bytes for n in (c.rows, c.rows - c.size)), *c[-2:])
            for name, c in self._choices.items()
        ]
        share = (pl.col("served") / pl.col("lookups")).fill_nan(None)
        frame = pl.DataFrame(records, schema=_COLUMNS, orient="row")
        return frame.with_columns(share_served=share).drop("served")

    def __repr__(self) -> str:
        frame = self.tables()
        sums = (frame[column].sum() for column in frame.columns[1:-1])
        names = short_names(self._choices)
        grid = [("table", "rows", "kept", "bytes saved", "lookups served")]
        for name, rows, kept, _, saved, _, share in [*frame.rows(), ("", *sums, self.share_served)]:
            served = "-" if share is None else f"{share:.1%}"
            grid.append((names.get(name, "total"), f"{rows:,}", f"{kept:,}", f"{saved:,}", served))
        return "\n".join([f"recviz PrunePlan by {self._by}", *aligned(grid)])


def _in_training(table: TableSummary) -> TableSummary:
    """As if it had had only its training lookups, so that held-out data has no say in a plan."""
    stats = table.row_stats
    counts = stats.training_lookups
    others = int(stats.lookups.sum() - counts.sum())
    stats = replace(stats, count=counts, eval_count=np.zeros_like(counts))[counts > 0]
    return replace(table, row_stats=stats, lookups=table.lookups - others)


def _merit(table: TableSummary, by: str) -> np.ndarray:
    """A number for each row looked up, comparable between tables. Higher is kept first."""
    refusal = f"{table.name!r} cannot be pruned"
    if table.sample_level:
        raise ValueError(
            f"{refusal}: its counts are not exact, since they were kept for only a sample of the "
            "rows. Track again with a larger `memory`, or leave it out of a `keep` dict."
        )
    stats = table.row_stats
    if not table.complete or stats.lookups.sum() != table.lookups:
        raise ValueError(
            f"{refusal}: its counts are not exact, since this Run lacks some of its lookups (see "
            "`run.notes`). Use a snapshot that has them all, or leave it out of a `keep` dict."
        )
    if by == "count":
        return stats.lookups / table.row_bytes
    if by == "recency":
        return stats.last_step
    if unknown := int((~stats.measured | (stats.drift_from >= 0)).sum()):
        raise ValueError(
            f"{refusal} by drift: that was not measured for {unknown:,} of "
            'its rows, and `run.notes` says why. Use by="count" or by="recency".'
        )
    if not np.isfinite(stats.drift).all():
        row = stats.row[~np.isfinite(stats.drift)][0]
        raise ValueError(f"{refusal} by drift: row {row} holds NaN or infinity. Repair it first.")
    return stats.drift


def _scores(by: Any, summary: Summary) -> dict[str, np.ndarray]:
    if not isinstance(by, Mapping) and len(summary.tables) > 1:
        raise ValueError("`by` does not say which table it scores. Give a dict: {table: scores}.")
    found = {}
    for name, given in by.items() if isinstance(by, Mapping) else [(summary.tables[0].name, by)]:
        table = summary.named(name)
        scores = np.asarray(given.detach().cpu().double() if hasattr(given, "detach") else given)
        if scores.shape != (table.rows,) or scores.dtype.kind not in "biuf":
            raise ValueError(
                f"The scores for {table.name!r} are {scores.dtype} of shape {scores.shape}. Give "
                f"one number for each of its {table.rows:,} rows."
            )
        if np.isnan(scores := scores.astype(np.float64)).any():
            row = np.isnan(scores).argmax()
            raise ValueError(f"Row {row} of {table.name!r} has no score. Give -inf to prune it.")
        found[table.name] = scores
    return found


def _ranked(table: TableSummary, by: _By) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that have a merit, rising; their lookups; and that merit."""
    stats = table.row_stats
    if isinstance(by, str):
        return stats.row, stats.lookups, _merit(table, by)
    if table.name not in by:
        raise ValueError(f"`keep` prunes {table.name!r}, and `by` has no scores for it. Give some.")
    lookups = np.zeros(table.rows, np.int64)
    lookups[stats.row] = stats.lookups * weights_of(table, stats, table.popularity.heavy)
    return np.arange(table.rows), lookups, by[table.name]


def _spend(keep: str, tables: Sequence[TableSummary], by: _By) -> list[int]:
    """How many rows each table gets of a budget in bytes."""
    if not keep.strip().lower().endswith("b"):
        raise ValueError(f"keep={keep!r} is text without a unit. {_FORMS}")
    widths = np.array([table.row_bytes for table in tables])
    left = parse_bytes(keep, "keep") - int(widths.sum())
    if left < 0:
        raise ValueError(
            f"keep={keep!r} is too little: a table needs one row, so give {widths.sum()}B or more."
        )
    rows, lookups, merit = zip(*(_ranked(table, by) for table in tables), strict=True)
    owners = np.repeat(np.arange(len(tables)), list(map(len, rows)))
    owners = owners[np.lexsort((-np.concatenate(lookups), -np.concatenate(merit)))]
    # Each table's best row is paid for already.
    owners = np.delete(owners, np.unique(owners, return_index=True)[1])
    sizes = np.ones(len(tables), np.int64)
    while len(owners := owners[widths[owners] <= left]):
        fit = np.searchsorted(np.cumsum(widths[owners]), left, side="right")
        sizes += np.bincount(owners[:fit], minlength=len(tables))
        left -= int(widths[owners[:fit]].sum())
        owners = owners[fit:]
    # Nothing ranks unread rows. Small tables get them first, since a whole one needs no remapping.
    for index in np.argsort([table.rows * table.row_bytes for table in tables], kind="stable"):
        more = min(tables[index].rows - int(sizes[index]), left // int(widths[index]))
        sizes[index] += more
        left -= more * int(widths[index])
    return sizes.tolist()


def _sizes(keep: object, tables: Sequence[TableSummary], by: _By) -> list[int]:
    if isinstance(keep, str):
        return _spend(keep, tables, by)
    if isinstance(keep, bool) or not isinstance(keep, Real):
        raise TypeError(f"keep={keep!r} is a {type(keep).__name__}. {_FORMS}")
    if isinstance(keep, Integral):
        if int(keep) < 1:
            raise ValueError(f"keep={keep!r} is too few rows: a table needs at least one.")
        return [min(int(keep), table.rows) for table in tables]
    if not 0 < float(keep) <= 1:
        raise ValueError(f"keep={keep!r} is a float, so a share: above 0 and at most 1. {_FORMS}")
    return [max(1, round(float(keep) * table.rows)) for table in tables]


def _choose(table: TableSummary, size: int, by: _By) -> _KeptOfTable:
    kept, served = None, table.lookups
    if size < table.rows:
        rows, lookups, merit = _ranked(table, by)
        # The sort is stable and the lines are in row order, so the lower row wins a full tie.
        best = np.lexsort((-lookups, -merit))[:size]
        unread = np.setdiff1d(np.arange(size), rows, assume_unique=True)[: size - len(best)]
        kept = np.sort(np.concatenate([rows[best], unread]))
        served = round(table.lookups * int(lookups[best].sum()) / max(int(lookups.sum()), 1))
    return _KeptOfTable(table.aliases, table.rows, kept, table.row_bytes, table.lookups, served)


def _spare_direct(sizes: dict[str, int], tables: Mapping[str, TableSummary], asked: bool) -> None:
    """Lookups do not say which rows of such a table matter. `asked` refuses to prune it."""
    direct = [
        n for n, t in tables.items() if t.traits.read_directly and sizes.get(n, t.rows) < t.rows
    ]
    why = (
        f"The model reads {listing(direct)} without a lookup too, so rows with no lookup may be in "
        "use, and pruning by lookups can ruin it."
    )
    anyway = "pass `despite_direct_reads=True` if those reads need only the kept rows."
    if direct and asked:
        raise ValueError(f"{why} Give `keep` as a dict that leaves it out, or {anyway}")
    if direct:
        warnings.warn(f"{why} It is kept whole; {anyway}", RecvizWarning, stacklevel=4)
    sizes.update({name: tables[name].rows for name in direct})


def plan(
    summary: Summary, keep: Keep | Mapping[str, Keep], by: Any, despite_direct_reads: bool
) -> PrunePlan:
    if isinstance(by, str) and by not in _RANKINGS:
        raise ValueError(
            f'by={clipped(by, 40)!r} is not a ranking. Use "count", "recency" or "drift", or a '
            "score for each row."
        )
    by, is_scored = (by, False) if isinstance(by, str) else (_scores(by, summary), True)
    if not all(table.dim for table in summary.tables):
        raise ValueError("A profile has no weights to prune. See `run.sizing()` for its sizes.")
    if missing := [rank.rank for rank in summary.ranks if rank.status == "missing"]:
        raise ValueError(
            f"This Run's counts are not exact: it lacks rank {missing[0]} of its "
            "job. Pass `log_dir` to track on every rank, and plan from `recviz.load(log_dir)`."
        )
    tables = {table.name: _in_training(table) for table in summary.tables}
    if not is_scored and not any(table.lookups for table in summary.tables):
        direct = any(table.traits.read_directly for table in summary.tables)
        mend = "The model reads its tables directly." if direct else "Run the tracked model first."
        raise ValueError(f"This Run has no lookups to rank rows by. {mend}")
    if isinstance(keep, Mapping):
        sizes: dict[str, int] = {}
        for given, value in keep.items():
            name = summary.named(given).name
            if name in sizes:
                raise ValueError(f"`keep` names {name!r} twice. Name it once.")
            (sizes[name],) = _sizes(value, [tables[name]], by)
    else:
        pruned = [name for name in tables if not is_scored or name in by]
        sizes = dict(zip(pruned, _sizes(keep, [tables[n] for n in pruned], by), strict=True))
    if not (despite_direct_reads or is_scored):
        _spare_direct(sizes, tables, asked=isinstance(keep, (Mapping, str)))
    mixed = [
        table.name
        for table in summary.tables
        if tables[table.name].lookups < table.lookups
        and sizes.get(table.name, table.rows) < table.rows
    ]
    if by == "recency" and mixed:
        warnings.warn(
            f"Rows of {listing(mixed)} were looked up in evaluation too, and a row's last step "
            "may be of that. To judge the plan on the same data, take the snapshot before "
            'evaluating, or use by="count".',
            RecvizWarning,
            stacklevel=3,
        )
    choices = {name: _choose(t, sizes.get(name, t.rows), by) for name, t in tables.items()}
    return PrunePlan("your scores" if is_scored else by, choices)
