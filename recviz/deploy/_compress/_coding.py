"""The ways to store one table, each with its size and expected harm; and the rows stored so."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recviz.deploy._compress._modules import PackedRows
from recviz.deploy._segments import Band, Segment, in_blocks

# Tiers may begin at these counts, which include those of the measured bands.
_EDGES = (0, 1, 2, 3, 5, 10, 20, 50, 100, 400, 2000)
# Of the rows between two edges, this many stand for all.
_SAMPLED = 512
# The bits that a value may get. None of these straddles two bytes, if the widest come first.
_BITS = np.array([0, 1, 2, 4, 8])
# For each, the outermost level that suits normal values best, in standard deviations.
_REACH = np.array([0, 0.8, 1.5, 2.5, 3.9])
# So many prices of a byte are tried, over this many powers of ten.
_PRICES, _DECADES = 160, 11


class Cell(NamedTuple):
    """The rows between two edges, and a sample of them with the lookups that each stands for."""

    band: Band
    rows: int
    values: np.ndarray
    lookups: np.ndarray


class Plan(NamedTuple):
    # For each tier: its first cell and the one after its last, and the bytes of a row.
    tiers: tuple[tuple[int, int, int], ...]
    # How many principal components any tier may use.
    dims: int
    bytes: int
    harm: float


def _served(table: Any, values: Tensor) -> Tensor:
    """As a lookup returns them."""
    module = table.module
    return values.renorm(module.norm_type, 0, module.max_norm) if table.rewrites else values


def cells_of(segment: Segment) -> list[Cell]:
    known_from = segment.edges[1]
    edges = sorted({0, known_from, *(edge for edge in _EDGES if edge > known_from)})
    (part,), random, cells = segment.table.storage(), np.random.default_rng(0), []
    for band in segment.bands(edges):
        rows = np.flatnonzero(segment.mask(band))
        some = np.sort(random.choice(rows, min(len(rows), _SAMPLED), replace=False))
        values = torch.cat([_served(segment.table, each) for _, each in in_blocks(part, some)])
        # Rows that were never trained are worth little but their mean, however often they are read.
        usual = np.full(len(some), (band.max_count or 0) / 4 + 0.01)
        counts = segment.counts[np.searchsorted(segment.rows, some)] if band.min_count else usual
        cells.append(Cell(band, len(rows), values.numpy(), counts * len(rows) / len(some)))
    return cells


class _Levels:
    """For some rows, the best evenly spaced levels for each component and number of bits."""

    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        self.mean = weights @ values / weights.sum()
        offsets = (values - self.mean).astype(np.float32)
        weights, scale = (weights / weights.max()).astype(np.float32), weights.max()
        spread = np.sqrt(weights @ offsets**2 / weights.sum())
        reaches, errors = [np.zeros_like(spread)], [weights @ offsets**2]
        for bits, usual in zip(_BITS[1:].tolist(), _REACH[1:].tolist(), strict=True):
            # A sample's widest value is not the table's, so the last choice leaves some room.
            tried = [*(spread * usual * k for k in (0.6, 1, 1.6)), 1.3 * abs(offsets).max(axis=0)]
            found = []
            for reach in (tried := tried[-1:] if bits == 8 else tried):
                step = 2 * reach / (2**bits - 1)
                decoded = _quantized(offsets + reach, step, 2**bits - 1) * step - reach
                found.append(weights @ (decoded - offsets) ** 2)
            reaches.append(np.choose(np.argmin(found, axis=0), tried))
            errors.append(np.min(found, axis=0))
        # Both are [components, choices of bits].
        self.reach, self.errors = np.array(reaches, float).T, np.array(errors, float).T * scale

    def least_errors(self) -> np.ndarray:
        """[n, b]: the least error of the first n components in b bits."""
        least = np.full((len(self.errors) + 1, 8 * len(self.errors) + 1), np.inf)
        least[0] = 0
        for before, after, errors in zip(least, least[1:], self.errors, strict=False):
            for bits, error in zip(_BITS, errors, strict=True):
                np.minimum(after[bits:], before[: len(before) - bits] + error, out=after[bits:])
        return least

    def choices(self, dims: int, width: int) -> np.ndarray:
        """For the first `dims` components, the places in `_BITS` that use `width` bytes best."""
        least, left, chosen = self.least_errors(), 8 * width, np.zeros(dims, int)
        for at in reversed(range(dims)):
            bits = _BITS[left >= _BITS]
            chosen[at] = np.argmin(least[at, left - bits] + self.errors[at, : len(bits)])
            left -= _BITS[chosen[at]]
        return chosen


def _quantized(values: np.ndarray, step: np.ndarray, most: Any) -> np.ndarray:
    return np.asarray(np.rint(values / np.where(step, step, 1)).clip(0, most))


def _tier_bits(tiers: int) -> int:
    return next(bits for bits in (0, 1, 2, 4) if tiers <= 1 << bits)


class Coder:
    """`weights` are the harm of a squared error in each sampled row of the `cells`."""

    def __init__(self, segment: Segment, cells: Sequence[Cell], weights: Sequence[np.ndarray]):
        self.segment, self.cells, self._weights = segment, cells, weights
        values, every = np.concatenate([cell.values for cell in cells]), np.concatenate(weights)
        centred = values - every @ values / every.sum()
        # The principal components, the most harmful to lose first.
        self._basis = np.linalg.eigh(centred.T * every @ centred)[1].T[::-1]
        self._levels = {
            (first, stop): _Levels(
                np.concatenate([cell.values for cell in cells[first:stop]]) @ self._basis.T,
                np.concatenate(weights[first:stop]),
            )
            for first, stop in combinations(range(len(cells) + 1), 2)
        }

    def _rows(self, first: int, stop: int) -> int:
        """The padding row takes a place in the first tier."""
        padding = self.segment.padding_row is not None and not first
        return sum(cell.rows for cell in self.cells[first:stop]) + padding

    def _overhead(self, tiers: int, dims: int) -> int:
        """The bytes of all but the codes, as `pack` stores them."""
        table, bits = self.segment.table, _tier_bits(tiers)
        index = bits and -(-table.rows * bits // 64) * (8 + self._start_type().itemsize) + 512
        padding = (self.segment.padding_row is not None) * table.row_bytes
        return index + tiers * (13 * dims + 4 * table.dim) + dims * (1 + 4 * table.dim) + padding

    def _start_type(self) -> np.dtype:
        table = self.segment.table
        return np.dtype("i4" if table.rows * table.dim < 1 << 31 else "i8")

    def plans(self) -> list[Plan]:
        """For each price of a byte, the tiers and widths with the least harm and cost together."""
        dim, count, spans = self.segment.table.dim, len(self.cells), list(self._levels)
        choices = sorted({0, dim, *(k for n in range(12) for k in (1 << n, 3 << n) if k < dim)})
        rows = np.array([self._rows(*span) for span in spans])
        harm = np.zeros((len(spans), len(choices), dim + 1))
        for at, levels in enumerate(self._levels.values()):
            dropped = np.append(levels.errors[::-1, 0].cumsum()[::-1], 0)
            harm[at] = (levels.least_errors()[:, ::8] + dropped[:, None])[choices]
        cuts = [c for n in range(count) for c in combinations(range(1, count), n)]
        divisions = [[spans.index(span) for span in pairwise((0, *c, count))] for c in cuts]
        member = np.zeros((len(divisions), len(spans)))
        for line, division in zip(member, divisions, strict=True):
            line[division] = 1
        by_tiers = [[self._overhead(n + 1, dims) for dims in choices] for n in range(count)]
        overhead = np.array(by_tiers)[[len(each) for each in cuts]]
        sizes, found = rows[:, None, None] * np.arange(dim + 1), set()
        for price in (harm[:, 0, 0].max() or 1) * np.logspace(0, -_DECADES, _PRICES):
            cost = harm + price * sizes
            total = member @ cost.min(axis=2) + price * overhead
            best, choice = np.unravel_index(total.argmin(), total.shape)
            tiers = divisions[best]
            widths = cost[tiers, choice].argmin(axis=1)
            size = int(overhead[best, choice] + rows[tiers] @ widths)
            described = tuple((*spans[t], w) for t, w in zip(tiers, widths.tolist(), strict=True))
            found.add(Plan(described, choices[choice], size, harm[tiers, choice, widths].sum()))
        return sorted(found)

    def band(self, first: int, stop: int) -> Band:
        least = self.cells[first].band.min_count if first else 0
        return Band(least, self.cells[stop].band.min_count - 1 if self.cells[stop:] else None)

    def bits(self, plan: Plan) -> np.ndarray:
        """[tiers, dims]"""
        return _BITS[np.array(list(self._choices(plan)))]

    def _choices(self, plan: Plan) -> Iterator[np.ndarray]:
        return (self._levels[tier[:2]].choices(plan.dims, tier[2]) for tier in plan.tiers)

    def pack(self, plan: Plan) -> PackedRows:
        segment, table, basis = self.segment, self.segment.table, self._basis[: plan.dims]
        (part,), widths = table.storage(), np.array([width for _, _, width in plan.tiers])
        tier_of = np.zeros(table.rows, np.uint8)
        edges = [self.band(*tier[:2]).min_count for tier in plan.tiers]
        tier_of[segment.rows] = np.searchsorted(edges, segment.counts, side="right") - 1
        starts = np.zeros(table.rows + 1, self._start_type())
        np.cumsum(widths.astype(starts.dtype)[tier_of], out=starts[1:])
        # A lookup copies as many bytes as there are dimensions, from the last row too.
        codes, records = np.zeros(starts[-1] + plan.dims, np.uint8), []
        for tier, chosen in enumerate(self._choices(plan)):
            levels, bits = self._levels[plan.tiers[tier][:2]], _BITS[chosen]
            reach, most = levels.reach[np.arange(plan.dims), chosen], 2**bits - 1
            step, lowest = 2 * reach / most.clip(min=1), levels.mean[: plan.dims] - reach
            order, first_bit = np.argsort(-bits, kind="stable"), np.zeros(plan.dims, int)
            first_bit[order] = bits[order].cumsum() - bits[order]
            byte_at, shift = np.divmod(first_bit * (bits > 0), 8)
            into_bytes = (byte_at[:, None] == np.arange(widths[tier])) * 2.0 ** shift[:, None]
            rows = np.flatnonzero(tier_of == tier) if widths[tier] else np.zeros(0, int)
            for some, values in in_blocks(part, rows):
                along = _served(table, values).numpy() @ basis.T - lowest
                places = starts[rows[some], None] + np.arange(widths[tier])
                codes[places] = _quantized(along, step, most) @ into_bytes
            mean = levels.mean @ self._basis - reach @ basis
            records.append((byte_at, most << shift, step / 2**shift, mean))
        types = {"byte_at": "i8", "masks": "u1", "steps": "f4", "means": "f4"}
        columns = zip(types.items(), zip(*records, strict=True), strict=True)
        arrays = {name: np.array(column, kind) for (name, kind), column in columns}
        arrays |= {"codes": codes, "basis": basis.astype("f4"), **_index(tier_of, widths, starts)}
        padding = [] if segment.padding_row is None else [segment.padding_row]
        tensors = {name: torch.tensor(array, device=part.device) for name, array in arrays.items()}
        facts = {"rows": table.rows, "padding_row": segment.padding_row}
        facts |= {"tier_bits": _tier_bits(len(widths)), "first_width": int(widths[0])}
        return PackedRows(facts, tensors | {"padding": _served(table, part[padding])})


def _index(tier_of: np.ndarray, widths: np.ndarray, starts: np.ndarray) -> Mapping[str, np.ndarray]:
    """What finds a row's bytes: see `PackedRows._locate`."""
    if not (bits := _tier_bits(len(widths))):
        return {}
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    padded = np.pad(tier_of, (0, -len(tier_of) % (64 // bits))).reshape(-1, len(shifts))
    words = (padded << shifts).sum(axis=1, dtype=np.uint8).view("<i8")
    in_octet = np.arange(256)[:, None] >> shifts & (1 << bits) - 1
    extra = (widths - widths[0]).take(in_octet, mode="clip").sum(axis=1)
    return {"tiers": words, "starts": starts[:-1][:: 64 // bits], "extra_bytes": extra.astype("i2")}
