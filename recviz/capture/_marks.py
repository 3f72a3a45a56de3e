"""One table's history: after chosen steps, drift's quantiles and the state of a few rows."""

from __future__ import annotations

from dataclasses import fields

import numpy as np
import torch

from recviz._hashing import in_sample
from recviz.capture._adapters._base import Table
from recviz.capture._counts import TableCounts
from recviz.capture._drift import TableDrift
from recviz.capture._guard import world
from recviz.run._record import FOLLOWED, TYPICAL, UNTOUCHED, DriftPoint, Probes, drift_point

_MOST_MARKS = 128
_HOTTEST = 20
_TYPICAL_PROBES = 256
_UNTOUCHED_PROBES = 64
# Telling a row that keeps moving from one late update takes two intervals, so three marks.
_RECENT = 3

_DTYPES = (np.int32, np.int8, np.int64, np.int64, np.int32, np.float64, np.bool_, np.int8)
_LINE = np.dtype(
    [(field.name, dtype) for field, dtype in zip(fields(Probes), _DTYPES, strict=True)]
)


class Marks:
    def __init__(
        self, table: Table, counts: TableCounts, drift: TableDrift, watched: np.ndarray | None
    ) -> None:
        self._table = table
        self._counts = counts
        self._drift = drift
        local = np.zeros(0, np.int64) if watched is None else watched - table.first_row
        self.watched = local[(local >= 0) & (local < table.held)]
        spaced = np.linspace(0, table.held - 1, min(table.held, _UNTOUCHED_PROBES), dtype=np.int64)
        self._spaced = np.unique(spaced)
        self._spaced_start: np.ndarray | None = None
        self._marks: list[tuple[DriftPoint | None, np.ndarray]] = []

    def points(self) -> list[DriftPoint]:
        return [point for point, _ in self._marks if point is not None]

    def probes(self) -> Probes:
        lines = np.concatenate([np.zeros(0, _LINE), *(lines for _, lines in self._marks)])
        return Probes(*(np.ascontiguousarray(lines[field.name]) for field in fields(Probes)))

    def add(self, step: int) -> None:
        if not self._table.held:
            return
        counts, store = self._counts, self._counts.store
        totals = counts.totals()
        hottest = store["row"][counts.hottest(totals, _HOTTEST)].cpu().numpy()
        groups = {
            TYPICAL: counts.panel.cpu().numpy(),
            FOLLOWED: np.union1d(hottest, self.watched),
            UNTOUCHED: self._spaced,
        }
        lines = np.zeros(sum(map(len, groups.values())), _LINE)
        lines["step"], lines["row"] = step, np.concatenate(list(groups.values()))
        lines["kind"] = np.repeat(list(groups), [len(rows) for rows in groups.values()])
        rows = torch.as_tensor(lines["row"].copy(), device=store.device)
        lines["lookups"] = counts.column(totals, rows, 0).cpu().numpy()
        lines["last_step"] = counts.column(store["last_step"], rows, -1).cpu().numpy()
        known = len(lines) - len(self._spaced)
        distance, measured = (part.cpu().numpy() for part in self._drift.measure(rows[:known]))
        lines["drift"][:known], lines["measured"][:known] = distance, measured
        self._measure_spaced(lines[known:], rows[known:])

        panel = len(counts.panel)
        exact = not counts.panel_level and bool(measured[:panel].all())
        top = distance[panel:].max(
            initial=0, where=measured[panel:] & (lines["lookups"][panel:known] > 0)
        )
        point = drift_point(step, distance[:panel][measured[:panel]], exact, top)
        self._marks.append((point, self._worth_keeping(lines, panel)))
        self._forget()

    def _measure_spaced(self, lines: np.ndarray, rows: torch.Tensor) -> None:
        values = self._drift.values(rows)
        if values is not None:
            now = values.cpu().numpy()
            self._spaced_start = now if self._spaced_start is None else self._spaced_start
            with np.errstate(all="ignore"):
                lines["drift"] = np.linalg.norm(now - self._spaced_start, axis=1)
            lines["measured"] = True

    def _worth_keeping(self, lines: np.ndarray, panel: int) -> np.ndarray:
        counts = self._counts
        level = counts.panel_level + (max(panel - 1, 0) // _TYPICAL_PROBES).bit_length()
        kept = (lines["kind"] != UNTOUCHED) | (lines["lookups"] == 0)
        if level:
            kept[:panel] = in_sample(lines["row"][:panel], level)
        if counts.store.level:  # Nothing is known of the lookups of other rows.
            kept &= in_sample(lines["row"], counts.store.level)
        lines["level"][:panel] = level
        lines["row"] += self._table.first_row
        return lines[kept]

    def _forget(self) -> None:
        if len(self._marks) > _RECENT:
            point, lines = self._marks[-_RECENT - 1]
            kept = lines["kind"] != UNTOUCHED if world()[1] > 1 else lines["kind"] == FOLLOWED
            self._marks[-_RECENT - 1] = (point, lines[kept])
        if len(self._marks) > _MOST_MARKS:
            # The oldest marks lie closest together, so they are the ones to thin.
            half = _MOST_MARKS // 2
            self._marks[:half] = self._marks[:half:2]
