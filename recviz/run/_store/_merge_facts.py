"""Joins what the ranks found out about one table: its traits, signs and fields."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from recviz.run._store._frames import Json

# Replicas that differ by less than this share of their values' size differ by rounding.
_ROUNDING = 1e-4
# The last two add up only where no rank is another's replica. Otherwise they come from the rows.
_SUMMED = ("lookups", "scored", "untrained", "touched")


def merged(parts: Sequence[Json], counted: Sequence[Json], vector_gap: float) -> Json:
    """`counted` are the parts whose lookups add up."""
    traits = {
        name: next((part["traits"][name] for part in parts if part["traits"][name]), value)
        for name, value in parts[0]["traits"].items()
    }
    return {"traits": traits, "signs": _signs(parts, vector_gap), "fields": _fields(counted)}


def _signs(parts: Sequence[Json], vector_gap: float) -> Json | None:
    if any(part["signs"] is None for part in parts):
        return None
    signs = {name: max(part["signs"][name] for part in parts) for name in parts[0]["signs"]}
    trained = [part for part in parts if part["lookups"] > part["scored_lookups"]] or parts
    signs["still_steps"] = min(part["signs"]["still_steps"] for part in trained)
    by_step: dict[int, list[list[float]]] = {}
    for step, values in (pair for part in parts for pair in part["signs"]["replica_values"]):
        by_step.setdefault(step, []).append(values)
    if shared := [step for step, ranks in by_step.items() if len(ranks) > 1]:
        values = np.array(by_step[max(shared)])
        gap = max(float(np.ptp(values, axis=0).max()), vector_gap)
        signs["replica_gap"] = gap if gap > _ROUNDING * np.abs(values).max() else 0.0
    return {**signs, "replica_values": []}


def _fields(parts: Sequence[Json]) -> list[Json]:
    """Found fields may start at different rows on each rank, but they must be the same fields."""
    lists = [part["fields"] for part in parts if part["lookups"] or part["fields"]]
    if len({tuple(field["name"] for field in own) for own in lists}) != 1 or not lists[0]:
        return []
    fields = [
        {
            "name": alike[0]["name"],
            "first_row": min(field["first_row"] for field in alike),
            **{name: sum(field[name] for field in alike) for name in _SUMMED},
        }
        for alike in zip(*lists, strict=True)
    ]
    sizes = np.diff([*(field["first_row"] for field in fields), parts[0]["rows"]]).tolist()
    return [{**field, "rows": rows} for field, rows in zip(fields, sizes, strict=True)]
