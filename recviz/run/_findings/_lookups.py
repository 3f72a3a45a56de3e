"""Findings about which rows are looked up."""

from __future__ import annotations

from recviz._sizes import format_bytes
from recviz.run._findings._base import ERROR, INFO, WARNING, Finding, Subject, count

# Fewer lookups than this prove nothing about shares.
_LEAST_LOOKUPS = 100
_UNTRAINED_SHARE, _LEAST_EVAL_LOOKUPS = 0.05, 20
_HOT_SHARE, _HOT_TABLE_ROWS = 0.5, 1000
_OVERFLOW_SHARE = 0.25
_USED_SHARE, _UNUSED_BYTES = 0.1, 1_000_000


def out_of_range(subject: Subject) -> Finding | None:
    table = subject.table
    strays = [(f.name, s) for f in subject.features for s in f.strays if s.table == table.name]
    total = max(table.out_of_range, sum(stray.count for _, stray in strays))
    if not total:
        return None
    features = list(dict.fromkeys(name for name, _ in strays))
    examples = list(dict.fromkeys(row for _, stray in strays for row in stray.examples))[:5]
    source = f" from {', '.join(map(repr, features))}, such as {', '.join(map(str, examples))}"
    return subject.finding(
        "out_of_range",
        ERROR,
        total,
        f"{subject.name} has rows 0 to {table.rows - 1:,} but got {count(total, 'id')} outside them"
        f"{source if strays else ''}. Fused kernels read and train row 0 instead. "
        "Hash the ids into range, or enlarge the table.",
    )._replace(feature=features[0] if features else None)


def untrained_served(subject: Subject) -> Finding | None:
    table = subject.table
    trained = table.trainable and table.lookups > table.eval_lookups
    if not trained or not table.complete or table.eval_lookups < _LEAST_EVAL_LOOKUPS:
        return None
    share = min(table.untrained_lookups / table.eval_lookups, 1)
    if share < _UNTRAINED_SHARE:
        return None
    return subject.finding(
        "untrained_served",
        WARNING,
        share,
        f"In evaluation, {subject.about}{share:.0%} of {count(table.eval_lookups, 'lookup')} of "
        f"{subject.name} hit rows not trained since tracking began. Map unseen ids to a shared "
        "row, or train on newer data.",
    )


def hot_row(subject: Subject) -> Finding | None:
    table = subject.table
    if table.rows < _HOT_TABLE_ROWS or table.lookups < _LEAST_LOOKUPS or not table.complete:
        return None
    lookups = table.lines.lookups
    share = int(lookups.max(initial=0)) / table.lookups
    if share <= _HOT_SHARE or (table.overflow_lookups or 0) >= lookups.max():
        return None
    return subject.finding(
        "hot_row",
        WARNING,
        share,
        f"Row {subject.row(int(table.lines.row[lookups.argmax()]))} takes {share:.0%} of the "
        f"lookups of {subject.name}. If it stands for a null or a default, send an empty bag "
        "instead, or set `padding_idx`.",
    )


def collision_overflow(subject: Subject) -> Finding | None:
    table = subject.table
    share = (table.overflow_lookups or 0) / max(table.lookups, 1)
    if share < _OVERFLOW_SHARE or table.lookups < _LEAST_LOOKUPS:
        return None
    return subject.finding(
        "collision_overflow",
        WARNING,
        share,
        f"{share:.0%} of the lookups of {subject.name} went to its overflow slot, where ids "
        "without a slot share one row. Raise `zch_size`, or lower `eviction_interval` to admit "
        "ids sooner.",
    )


def unused_rows(subject: Subject) -> Finding | None:
    table = subject.table
    if table.lookups < _LEAST_LOOKUPS or not table.complete:
        return None
    touched = table.touched
    # Many rows seen once and few twice mean that more are coming (Chao's estimator).
    groups, scale = table.popularity, 1 << table.halvings
    once, twice = (int(groups.rows[groups.least == n].sum()) / scale for n in (1, 2))
    eventually = touched + once * (once - 1) / (2 * (twice + 1)) * scale
    unused = (table.rows - touched) * table.row_bytes
    if eventually > _USED_SHARE * table.rows or unused < _UNUSED_BYTES:
        return None
    return subject.finding(
        "unused_rows",
        INFO,
        unused,
        f"{subject.name} holds {subject.about}{format_bytes(unused)} in rows that were never "
        f"looked up: only {touched:,} of its {table.rows:,} were. Make it smaller, or see "
        "`run.prune_plan`.",
    )
