"""`compress`: measures each band of rows, divides the bytes, and checks that against the loss."""

from __future__ import annotations

from collections.abc import Sequence
from math import isfinite, sqrt
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from recviz._names import format_bytes, parse_bytes, short_names
from recviz._progress import progress_bar
from recviz.analysis._run import Run
from recviz.analysis._worth import Effect, Gain
from recviz.deploy._ablate import measure
from recviz.deploy._compress._coding import Cell, Coder, Plan, cells_of
from recviz.deploy._compress._modules import CompressedTable, PackedRows
from recviz.deploy._compress._result import Compressed
from recviz.deploy._compress._twin import served, unfused
from recviz.deploy._losses import Loss, LossFunction
from recviz.deploy._segments import Segment, Survey
from recviz.model import Table, overrides_forward, walk
from recviz.view._bytes import StoredTable, Tier

# A band's own gain is exact for it and noisy; its share of the table's, by lookups and spread, is
# steady and may be wrong. The loss chooses among these weights of the first against the second.
_TRUSTS = (1.0, 0.5, 0.0)
# No band is taken to matter less than this much of that share.
_LEAST_SHARE = 0.01
# With neither a size nor a tolerance, the loss may rise by this share.
_TOLERANCE = 0.001
# A tolerance is met by halving the range of sizes this often, on a log scale.
_HALVINGS = 8


def _weights(cells: Sequence[Cell], effects: Sequence[Effect], trust: float) -> list[np.ndarray]:
    """Such that a band's squared distances from the table's mean add up to what it is worth."""
    values, lookups = (np.concatenate(each) for each in list(zip(*cells, strict=True))[2:])
    mean = np.average(values, axis=0, weights=lookups)
    squares = [np.square(cell.values - mean).sum(axis=1) for cell in cells]
    # Rows that lie at the mean would otherwise get any weight at all.
    least = 1e-3 * np.average(np.concatenate(squares), weights=lookups) or 1.0
    edges = [effect.min_count for effect in effects]
    bands = np.searchsorted(edges, [cell.band.min_count for cell in cells], side="right") - 1
    each = [cell.lookups @ (square + least) for cell, square in zip(cells, squares, strict=True)]
    spread = np.bincount(bands, each)
    # Up to one error more may be hidden in a gain.
    gains = np.array([min(e.gain.value, 1e9) + (e.gain.error or 0) for e in effects]).clip(min=0)
    share = (gains.sum() + 0.01 * effects[0].gain.margin + 1e-30) * spread / spread.sum()
    worth = np.maximum(gains, _LEAST_SHARE * share) ** trust * share ** (1 - trust)
    return [cell.lookups * (worth / spread)[band] for cell, band in zip(cells, bands, strict=True)]


def _divide(options: Sequence[Sequence[Plan]], budget: int) -> list[Plan]:
    """From each table's smallest plan, take the step that fits and saves most harm for a byte."""
    width = max(map(len, options))
    sizes, harms = (
        np.array([[each[min(at, len(each) - 1)][part] for at in range(width)] for each in options])
        for part in (2, 3)
    )
    chosen, tables = sizes.argmin(axis=1), np.arange(len(options))
    while True:
        more, less = sizes - sizes[tables, chosen, None], harms[tables, chosen, None] - harms
        fits = (more >= 0) & (more <= budget - sizes[tables, chosen].sum())
        rates = np.where(fits, less / np.maximum(more, 1), 0)
        if rates.max() <= 0:
            return [each[at] for each, at in zip(options, chosen.tolist(), strict=True)]
        table, chosen[table] = np.unravel_index(rates.argmax(), rates.shape)


class _Candidate(NamedTuple):
    model: nn.Module
    # Of the tables that are not whole.
    plans: dict[Table, tuple[Coder, Plan, PackedRows]]
    rise: Gain


class _Planner:
    def __init__(self, model: nn.Module, run: Run) -> None:
        self.model, self.survey = model, Survey(model, run)
        self._modules: dict[int, list[nn.Module]] = {}
        for module in dict.fromkeys(place.module for place in walk(model)):
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                self._modules.setdefault(id(tensor), []).append(module)
        reasons = {table: self._why_whole(table, run) for table in self.survey.tables}
        # The tables that stay as they are, each with the reason.
        self.whole = {table: why for table, why in reasons.items() if why}
        if not (names := [table.name for table in reasons if table not in self.whole]):
            table, why = next(iter(self.whole.items()))
            raise ValueError(f"No table can be compressed. {table.name!r} cannot, as {why}.")
        self.segments = self.survey.segments(names, by_field=False)
        self.bytes_before = sum(map(_bytes, reasons))
        self.fixed_bytes = sum(map(_bytes, self.whole))
        self._options: list[list[tuple[Coder, list[Plan]]]] = [[] for _ in _TRUSTS]

    def _why_whole(self, table: Table, run: Run) -> str | None:
        modules = self._modules.get(id(table.parameter()), [])
        plain = (nn.Embedding, nn.EmbeddingBag)
        if table.name in self.survey.left_out:
            return self.survey.left_out[table.name]
        if not modules or not all(isinstance(module, plain) for module in modules):
            return "its weight belongs to another kind of layer too"
        if any(overrides_forward(each, *plain) or "forward" in vars(each) for each in modules):
            return "its module has a `forward` of its own"
        if len({(each.padding_idx, each.max_norm) for each in modules}) > 1:
            return "the modules that share it differ in `padding_idx` or `max_norm`"
        if run._summary.named(table.name).traits.read_directly:
            return "the model also reads it without a lookup, as a tied output layer does"
        if not all(block.isfinite().all() for block in table.storage()[0].split(1 << 16)):
            return "it has NaN or infinite values"
        return None if table.rows > 1 else "it has only one row"

    def least_bytes(self) -> int:
        """With only the mean of each table, and its padding row."""
        sizes = (
            min(4 * s.table.dim + (s.padding_row is not None) * s.row_bytes, _bytes(s.table))
            for s in self.segments
        )
        return self.fixed_bytes + sum(sizes)

    def measure(self, segment: Segment, loss: Loss) -> None:
        effects = list(measure(self.model, self.survey, segment, segment.bands(), [loss]))
        cells, whole = cells_of(segment), Plan((), 0, _bytes(segment.table), 0.0)
        for trust, options in zip(_TRUSTS, self._options, strict=True):
            coder = Coder(segment, cells, _weights(cells, effects, trust))
            options.append((coder, [whole, *(p for p in coder.plans() if p.bytes < whole.bytes)]))

    def _build(self, chosen: Sequence[tuple[Coder, Plan]], loss: Loss) -> _Candidate:
        plans = {c.segment.table: (c, plan, c.pack(plan)) for c, plan in chosen if plan.tiers}
        packed = {m: p for t, (*_, p) in plans.items() for m in self._modules[id(t.parameter())]}
        model = served(self.model, packed)
        return _Candidate(model, plans, loss.gain(model))

    def best(self, budget: int, loss: Loss) -> _Candidate:
        def candidate(options: list[tuple[Coder, list[Plan]]]) -> _Candidate:
            coders, plans = zip(*options, strict=True)
            chosen = _divide(plans, budget - self.fixed_bytes)
            return self._build(list(zip(coders, chosen, strict=True)), loss)

        return min(map(candidate, self._options), key=lambda each: each.rise.value)

    def smallest(self, tolerance: float, loss: Loss) -> _Candidate:
        low, high, found = self.least_bytes(), self.bytes_before, None
        for _ in range(_HALVINGS):
            tried = self.best(middle := round(sqrt(low * high)), loss)
            if tried.rise.value <= tolerance:
                high, found = middle, tried
            else:
                low = middle
        return found or self._build([], loss)

    def describe(self, found: _Candidate) -> list[StoredTable]:
        short, tables = short_names(table.name for table in self.survey.tables), []
        for table in self.survey.tables:
            tiers, size = [], _bytes(table)
            if table in found.plans:
                coder, plan, packed = found.plans[table]
                for (*cells, width), bits in zip(plan.tiers, coder.bits(plan), strict=True):
                    band = coder.band(*cells)
                    tiers.append(
                        Tier(*band, coder.segment.size(band), width, bits[bits > 0].tolist())
                    )
                size = packed.nbytes
            why = self.whole.get(table)
            tables.append(
                StoredTable(
                    table.name, short[table.name], table.dim, _bytes(table), size, tiers, why
                )
            )
        return tables


def _bytes(table: Table) -> int:
    return table.rows * table.row_bytes


def _budget(size: Any, search: _Planner) -> int:
    if type(size) is bool or not issubclass(type(size), (str, Real)):
        raise TypeError(f'`size` is a {type(size).__name__}. Give a share, 0.1, or bytes, "2MB".')
    is_share = not isinstance(size, (str, Integral))
    if is_share and not 0 < size <= 1:
        raise ValueError(f'size={size!r} is a float, so a share: above 0, and at most 1. Or "2MB".')
    budget = int(size * search.bytes_before) if is_share else parse_bytes(size, "size")
    if budget < (least := search.least_bytes()):
        table = max(search.whole, key=_bytes, default=None)
        whole = f" {table.name!r} stays whole, as {search.whole[table]}." if table else ""
        raise ValueError(
            f"size={size!r} is {format_bytes(budget)}, and these tables need at least "
            f"{format_bytes(least)}.{whole} Give size={least} or more."
        )
    return budget


def compress(
    model: nn.Module,
    run: Run,
    loss: LossFunction,
    size: float | int | str | None = None,
    tolerance: float | None = None,
    *,
    progress: bool = True,
) -> Compressed:
    """Make a copy of the model with far smaller tables, which takes the same ids.

    Rows are in tiers by their training lookups. Each tier keeps some principal components in a
    few bits, or only its mean, by what the loss gains from it. `model` is not changed.

    `loss` must call the model that it is given. A `size` holds in memory and in the file, and one
    that cannot be met is refused with the least that can. The file also has the dense layers, and
    about 1 KB of header for each table. What becomes of each module:

    - `nn.Embedding` and `nn.EmbeddingBag`, in any mode, with weights or `max_norm`: Compressed. A
      padding row is kept exactly.
    - `EmbeddingBagCollection`, fused or not, and `EmbeddingCollection`: Their tables are
      compressed, and a fused one becomes plain.
    - **A weight that several of those share**: Stored once.
    - **A table that is tied to another layer or read directly, has a `forward` of its own, or has
      NaN**: Kept whole, with a note. It counts towards `size`.
    - **Sharded or quantized collections, and FBGEMM's modules**: Refused. Load the `state_dict`
      into plain collections first.

    The new modules use only torch's own operators, so `torch.compile` and `torch.export` work, and
    an exported program runs without recviz. An id out of range raises `RuntimeError`. They can be
    tracked, and not trained. Reading a module's `weight` decodes the whole table each time.

    Args:
        model: The trained model, in one process: plain tables, or TorchRec's collections.
        run: A Run of its training.
        loss: Takes a model and returns its loss on held-out data, as for `recviz.ablate`. It is
            called up to six times for each table, and then on 3 candidates, or 24 for a tolerance.
        size: The most that all tables may take, with their indexes. A float is a share of their
            size now; an int, or text such as "2MB", is bytes.
        tolerance: In place of a size: how much the loss may rise. By default, 0.1% of it.
        progress: Show a bar if it takes more than a second.
    """
    if size is not None and tolerance is not None:
        raise ValueError("Give `size` or `tolerance`, not both. The result states the other.")
    if tolerance is not None and not (
        isinstance(tolerance, Real) and isfinite(tolerance) and tolerance >= 0
    ):
        raise ValueError(f"tolerance={tolerance!r}. Give how much the loss may rise: 0 or more.")
    search = _Planner(unfused(model), run)
    survey, budget = search.survey, None if size is None else _budget(size, search)
    checks = len(_TRUSTS) * (_HALVINGS if budget is None else 1)
    total = 2 + sum(len(segment.bands()) for segment in search.segments) + checks
    with progress_bar(progress, "Compressing", total, " evaluations") as bar:
        meter = Loss("loss", loss, search.model, survey.tables, survey.ranks, bar)
        for segment in search.segments:
            search.measure(segment, meter)
        allowed = _TOLERANCE * abs(meter.value) if tolerance is None else tolerance
        found = search.smallest(allowed, meter) if budget is None else search.best(budget, meter)
    notes = [f"{table.name!r} is kept whole, as {why}." for table, why in search.whole.items()]
    notes += [
        f"The loss or the model reads the `weight` of {place.name!r}, which decodes all of it "
        "each time. In serving, call the module with ids."
        for place in walk(found.model)
        if isinstance(place.module, CompressedTable) and place.module.was_decoded_whole
    ]
    notes += [*meter.notes()[meter.is_number :], *survey.notes]
    return Compressed(found.model, search.describe(found), meter.value, found.rise, notes)
