"""The kinds of finding, in the order in which they are listed."""

from __future__ import annotations

from collections.abc import Iterable

KINDS = (
    *("non_finite", "not_learning", "out_of_range", "exploding", "shift", "untrained_served"),
    *("moved_without_lookup", "hot_row", "collision_overflow", "collisions", "collapse"),
    *("replicas_differ", "padding_row", "unused_rows", "unused_dims", "empty_feature", "imbalance"),
    "duplication",
)


def kinds_named(mute: str | Iterable[str]) -> tuple[str, ...]:
    named = (mute,) if isinstance(mute, str) else tuple(mute)
    for kind in named:
        if kind not in KINDS:
            raise ValueError(f"{kind!r} is not a kind of finding. Choose from {', '.join(KINDS)}.")
    return named
