"""Which ids share a row: in a table that remaps them, or in one of a size that is only planned."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from hashlib import blake2b
from numbers import Integral
from operator import index
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from recviz.analysis._frames import given_ids
from recviz.analysis._views import lookups_by_group
from recviz.count._estimates import weights_of
from recviz.count._records import NO_ID
from recviz.count._samplers import least
from recviz.count._summary import TableSummary

Hash = Callable[[Any], int]
_COLUMNS = {
    **dict.fromkeys(("rows", "ids", "shared_ids"), pl.Int64),
    "displaced_share": pl.Float64,
    "exact": pl.Boolean,
}


class Collisions(NamedTuple):
    rows: int
    ids: int | None
    shared_ids: int | None
    displaced_share: float
    exact: bool


class _Ids(NamedTuple):
    """A table's ids as its user knows them. Each stands for `weights` ids."""

    id: pl.Series
    lookups: np.ndarray
    weights: np.ndarray
    are_all: bool


def _keepers(rows: np.ndarray, lookups: np.ndarray) -> np.ndarray:
    """For each id, the position of the most frequent id of its row; of equals, the first."""
    order = rows.argsort()
    starts = np.flatnonzero(np.diff(rows[order], prepend=-1))
    bits = len(rows).bit_length()
    best = np.maximum.reduceat((lookups << bits | np.arange(len(rows))[::-1])[order], starts)
    keepers = np.empty(len(rows), np.int64)
    keepers[order] = (len(rows) - 1 - (best & (1 << bits) - 1)).repeat(
        np.diff(starts, append=len(rows))
    )
    return keepers


def _counted(rows: np.ndarray, lookups: np.ndarray) -> tuple[int, int]:
    """The ids that share a row, and the lookups of those that are displaced."""
    if not len(rows):
        return 0, 0
    keepers = _keepers(rows, lookups)
    displaced = keepers != np.arange(len(rows))
    return int(np.count_nonzero(np.bincount(keepers)[keepers] > 1)), int(lookups[displaced].sum())


def observed(table: TableSummary) -> Collisions:
    pairs, scale = table.pairs, 1 << table.pairs.level
    named = pairs.raw_id != NO_ID
    shared, displaced = _counted(pairs.row[named], pairs.lookups[named])
    displaced += int(pairs.lookups[~named].sum())
    # The hottest rows are as a rule left out of a sample, and have few of the displaced lookups.
    total = max(table.lookups, int(pairs.lookups.sum()), 1)
    share = min(displaced * scale / total, 1 - table.touched / total)
    exact = scale == 1 and bool(named.all()) and table.complete
    return Collisions(table.rows, int(named.sum()) * scale, shared * scale, share, exact)


def _is_hashed(table: TableSummary) -> bool:
    return table.traits.remapped and not table.traits.id_type


def _really(table: TableSummary) -> Collisions:
    if len(table.pairs.row):
        return observed(table)
    if table.overflow_lookups is not None:  # Every other slot has one id at a time.
        share = table.overflow_lookups / max(table.lookups, 1)
        ids, shared = (None, None) if share else (table.touched, 0)
        return Collisions(table.rows, ids, shared, share, False)
    if _is_hashed(table):
        raise _unseen(table)
    raise ValueError(
        f"{table.name!r} has a row for each id that it is given. To see what hashing them would "
        f"do, give sizes, such as rows=[{max(table.touched // 2, 1)}, {max(table.touched, 1) * 4}]."
    )


def _unseen(table: TableSummary) -> ValueError:
    return ValueError(
        f"This run does not say which ids came to the rows of {table.name!r}. Give the log of its "
        "ids to `recviz.profile`, and ask that run."
    )


def _ids(table: TableSummary) -> _Ids:
    if not _is_hashed(table):
        weights = weights_of(table, table.row_stats, table.popularity.heavy)
        return _Ids(given_ids(table), table.row_stats.lookups, weights, not table.sample_level)
    pairs = table.pairs
    if not len(pairs.row) or (pairs.raw_id == NO_ID).any():
        raise _unseen(table)
    weights = np.full(len(pairs.row), 1 << pairs.level)
    return _Ids(pl.Series(pairs.raw_id), pairs.lookups, weights, not pairs.level)


def text_hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")


def _hashes(ids: pl.Series, given: Hash | None) -> np.ndarray:
    if given is None and ids.dtype != pl.String:
        return ids.to_numpy()
    try:
        hashes = list(map(index, map(given or text_hash, ids.to_list())))
    except TypeError as error:
        raise TypeError(f"`hash` must take one id and return an integer: {error}.") from error
    # Python's integers have no limit, and neither have hashes such as MD5.
    return np.array(hashes, np.uint64 if given is None else object)


def _rows_of(hashes: np.ndarray, rows: int) -> np.ndarray:
    return np.asarray(hashes % (np.uint64(rows) if hashes.dtype == np.uint64 else rows), np.int64)


def _expected(
    lookups: np.ndarray, weights: np.ndarray, rows: int, span: float
) -> tuple[int, float]:
    """What `_counted` would give, if the ids lay at random among `span` consecutive integers."""
    counts, group = np.unique(-lookups, return_inverse=True)
    sizes = np.bincount(group, weights)
    # So many integers go to a row, or one more.
    fewer, extra = divmod(max(span / rows, 1), 1)
    odds = np.array([fewer * (1 - extra), (fewer + 1) * extra]) / (fewer + extra)

    def alone(rivals: np.ndarray) -> np.ndarray:
        free = np.log1p(-(rivals / span).clip(0, 1 - 1e-12))
        return np.asarray(odds[0] * np.exp(free * (fewer - 1)) + odds[1] * np.exp(free * fewer))

    places = (np.arange(16) + 0.5) / 16
    keeps = alone((sizes.cumsum() - sizes)[:, None] + (sizes - 1)[:, None] * places).mean(axis=1)
    shared = sizes.sum() * (1 - alone(sizes.sum() - 1))
    return round(float(shared)), float((-counts * sizes * (1 - keeps)).sum())


def displaced_at_random(table: TableSummary, rows: int) -> float:
    """The share of lookups, if the table's ids were hashed at random into so many rows."""
    ids, lookups = table.popularity.rows, lookups_by_group(table)
    displaced = _expected(lookups / np.maximum(ids, 1), ids, rows, 2.0**64)[1]
    return min(displaced / max(float(lookups.sum()), 1), 1)


def _sizes(rows: int | Iterable[int]) -> list[int]:
    sizes = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, str) else [rows]
    for size in sizes:
        if not isinstance(size, Integral) or not 0 < int(size) < 1 << 63:
            raise ValueError(f"{size!r} is not a number of rows. Give whole numbers above 0.")
    return [int(size) for size in sizes]  # type: ignore[call-overload]


def collision_frame(
    table: TableSummary, rows: int | Iterable[int] | None, hash: Hash | None
) -> pl.DataFrame:
    if rows is None:
        if hash is not None:
            raise ValueError("`hash` is for sizes that are planned. Give those too, as `rows`.")
        return pl.DataFrame([_really(table)], schema=_COLUMNS, orient="row")
    sizes, ids, found = _sizes(rows), _ids(table), []
    total = max(table.lookups, 1)
    if ids.are_all:
        hashes, exact = _hashes(ids.id, hash), table.complete
        for size in sizes:
            shared, displaced = _counted(_rows_of(hashes, size), ids.lookups)
            found.append(Collisions(size, len(hashes), shared, displaced / total, exact))
    else:
        count, span = int(ids.weights.sum()), 2.0**64
        if hash is None and ids.id.dtype != pl.String and count:
            span = max(float(np.ptp(ids.id.to_numpy().astype(float))) + 1, count)
        for size in sizes:
            shared, share = _expected(ids.lookups, ids.weights, size, span)
            found.append(Collisions(size, count, shared, min(share / total, 1), False))
    return pl.DataFrame(found, schema=_COLUMNS, orient="row")


def pair_frame(table: TableSummary, rows: int | None, hash: Hash | None, most: int) -> pl.DataFrame:
    if not isinstance(most, Integral) or most < 0:
        raise ValueError(f"most is {most!r}. Give a whole number of pairs, 0 or more.")
    if rows is None:
        exact = _really(table).exact
        named, pairs = table.pairs.raw_id != NO_ID, table.pairs
        if not len(pairs.row):
            raise _unseen(table)
        ids, lookups, to = pl.Series(pairs.raw_id[named]), pairs.lookups[named], pairs.row[named]
    else:
        (size,), (ids, lookups, _, exact) = _sizes([rows]), _ids(table)
        to = _rows_of(_hashes(ids, hash), size)
    keepers = _keepers(to, lookups) if len(to) else to
    worst = np.flatnonzero(keepers != np.arange(len(to)))
    worst = worst[least(-lookups[worst], most)]
    columns: dict[str, Any] = {"row": to[worst]}
    for end, at in (("", keepers[worst]), ("_other", worst)):
        columns |= {f"id{end}": ids.gather(at), f"lookups{end}": lookups[at]}
        if table.labels and not _is_hashed(table) and table.traits.id_type != "text":
            columns[f"label{end}"] = pl.Series(
                table.labels.texts(table.row_stats.row[at]), dtype=pl.String
            )
    return pl.DataFrame(columns).with_columns(exact=exact and table.complete)
