"""Findings about which rows are looked up."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from recviz._names import format_bytes
from recviz.analysis._collisions import observed
from recviz.analysis._findings._base import ERROR, INFO, WARNING, Finding, Subject, count
from recviz.analysis._findings._geometry import started_trained
from recviz.analysis._sizing import expected_touched
from recviz.count._estimates import field_of
from recviz.count._health import norms
from recviz.count._records import NO_ID, RowStats
from recviz.count._summary import TableSummary

# Fewer lookups than this prove nothing about shares.
_LEAST_LOOKUPS = 100
_UNTRAINED_SHARE, _LEAST_SCORED_LOOKUPS, _FIRST_STEPS = 0.05, 20, 20
# Among at least this many ids in use, a row with over this share of the lookups stands out.
_HOT = ((500, 0.5), (100, 0.8))
_SHORTER = 0.8
_OVERFLOW_SHARE, _DISPLACED_SHARE = 0.25, 0.1
_USED_SHARE, _UNUSED_BYTES = 0.1, 1_000_000
# A rare row has up to this many lookups in an epoch. It takes so many rows to tell where one ends.
_RARE, _LEAST_ROWS = 4, 200


def _what_becomes_of_them(table: TableSummary) -> str:
    if table.traits.on_out_of_range == "raises":
        return " The module raises an error for those."
    if table.traits.on_out_of_range != "redirects":
        return ""
    if len({shard.first_row for shard in table.shards}) > 1 or table.shards[0].rows < table.rows:
        return " Sharded by rows, it uses another id's row instead, often a shard's first."
    return " The kernel uses row 0 instead."


def out_of_range(subject: Subject) -> Iterator[Finding]:
    table = subject.table
    by_feature = [
        (f.name, s) for f in subject.features for s in f.out_of_range if s.table == table.name
    ]
    total = max(table.out_of_range, sum(outside.count for _, outside in by_feature))
    if not total:
        return
    features = list(dict.fromkeys(name for name, _ in by_feature))
    examples = list(dict.fromkeys(row for _, outside in by_feature for row in outside.examples))[:5]
    source = f" from {', '.join(map(repr, features))}, such as {', '.join(map(str, examples))}"
    yield subject.finding(
        "out_of_range",
        ERROR,
        total,
        f"{subject.name} has rows 0 to {table.rows - 1:,} but got {count(total, 'id')} outside them"
        f"{source if by_feature else ''}.{_what_becomes_of_them(table)}",
        "Hash the ids into range, or enlarge the table.",
    )._replace(feature=features[0] if features else None)


def _training_lookups(table: TableSummary) -> int:
    return table.lookups - table.scored_lookups


def _why_harmless(subject: Subject, share: float) -> str | None:
    table, stats, good = subject.table, subject.table.row_stats, subject.baseline
    if started_trained(table):
        return "It started from trained weights, so they may have been trained earlier."
    if good and _training_lookups(table) < _SHORTER * _training_lookups(good):
        return "It has trained on less than the baseline, so look again when it has caught up."
    cold, hot = stats.norm[~stats.trained & (stats.norm >= 0)], norms(table.vectors.now)
    if share < 0.5 and len(cold) and len(hot) and np.median(cold) < np.median(hot) / 2:
        return "They are still near zero, so they add little noise."
    return None


def untrained_served(subject: Subject) -> Iterator[Finding]:
    table = subject.table
    learns = table.lookups > table.eval_lookups or any(point.max > 0 for point in table.drift[-1:])
    trained = table.trainable and learns and table.lookups > table.scored_lookups
    if not trained or not table.shares_hold or table.traits.read_directly:
        return
    # A step that broke off has lookups that no backward pass reached, and those are no serving.
    a_step = _training_lookups(table) / max(table.steps - 1, 1)
    is_cut_short = (
        not table.eval_lookups
        and table.scored_lookups <= (2 if subject.has_failed else 1.15) * a_step
    )
    if is_cut_short or (subject.has_failed and table.steps < _FIRST_STEPS):
        return
    where = "In evaluation" if table.scored_lookups <= table.eval_lookups else "Outside training"
    for name, field in subject.parts():
        if field.scored < _LEAST_SCORED_LOOKUPS:
            continue
        if (share := min(field.untrained / field.scored, 1)) >= _UNTRAINED_SHARE:
            excuse = _why_harmless(subject, share)
            yield subject.finding(
                "untrained_served",
                INFO if excuse else WARNING,
                share,
                f"{where}, {subject.about}{share:.0%} of {count(field.scored, 'lookup')} of "
                f"{name} hit rows not trained since tracking began.",
                excuse
                or "Map rare and unseen ids to one shared row, in training too, or use newer data.",
            )._replace(field=field.name or None)


def _instead_of_default(table: TableSummary) -> str:
    if table.traits.takes != "tensor":
        return "If it stands for a null or a default, leave it out of the bags."
    if table.traits.padding_row is not None:
        return "If it stands for a null or a default, send the padding row in its place."
    if table.fields:
        return "Check the job that produces that field, if the row stands for a null or a default."
    return (
        "If it stands for a null or a default, make it the `padding_idx`. If the model masks it "
        "already, name it in `track`'s `padding`."
    )


def hot_row(subject: Subject) -> Iterator[Finding]:
    table, stats = subject.table, subject.table.row_stats
    if not table.shares_hold or not len(stats):
        return
    parts = subject.parts()
    which, lookups = field_of(tuple(field for _, field in parts), stats.row), stats.lookups
    totals = np.array([field.lookups for _, field in parts])[which]
    for at in np.flatnonzero((2 * lookups > totals) & (totals >= _LEAST_LOOKUPS)).tolist():
        (name, field), row, share = parts[which[at]], int(stats.row[at]), lookups[at] / totals[at]
        if (table.overflow_lookups or 0) >= lookups[at] or not any(
            field.touched >= in_use and share > most for in_use, most in _HOT
        ):
            continue
        which_row = subject.row_or_id(row)
        fact = f"{which_row[0].upper()}{which_row[1:]} takes {share:.0%} of the lookups of {name}."
        severity, advice = WARNING, _instead_of_default(table)
        others_learn = any(point.p50 > 0 for point in table.drift[-1:])
        is_still = others_learn and stats.measured[at] and stats.drift[at] == 0
        if (is_still or row == table.traits.ungraded_row) and table.traits.padding_row is None:
            severity = INFO
            advice = (
                "It gets no gradient, so the model seems to mask it. Tell `track` by `padding`."
            )
        finding = subject.finding("hot_row", severity, share, fact, advice)
        yield finding._replace(row=row, field=field.name or None)


def collision_overflow(subject: Subject) -> Iterator[Finding]:
    table = subject.table
    share = (table.overflow_lookups or 0) / max(table.lookups, 1)
    if share >= _OVERFLOW_SHARE and table.lookups >= _LEAST_LOOKUPS:
        yield subject.finding(
            "collision_overflow",
            WARNING,
            share,
            f"{share:.0%} of the lookups of {subject.name} went to its overflow slot, where ids "
            "without a slot share one row.",
            "Raise `zch_size`, or lower `eviction_interval` to admit ids sooner.",
        )


def collisions(subject: Subject) -> Iterator[Finding]:
    table = subject.table
    if table.lookups < _LEAST_LOOKUPS or not len(table.pairs.row):
        return
    found, about = observed(table), "about " if table.pairs.level else ""
    if found.displaced_share >= _DISPLACED_SHARE:
        ids = f"{'at least ' if (table.pairs.raw_id == NO_ID).any() else about}{found.ids:,} ids"
        yield subject.finding(
            "collisions",
            WARNING,
            found.displaced_share,
            f"{subject.name} puts {ids} in {table.rows:,} rows, and {about}"
            f"{found.displaced_share:.0%} of its lookups share a row with a more frequent id.",
            "Enlarge the table. `run.collisions(table, rows=[...])` compares sizes.",
        )


def unused_rows(subject: Subject) -> Iterator[Finding]:
    table, touched = subject.table, subject.table.touched
    if table.lookups < _LEAST_LOOKUPS or not table.shares_hold or table.traits.read_directly:
        return
    unused = (table.rows - touched) * table.row_bytes
    if expected_touched(table) <= _USED_SHARE * table.rows and unused >= _UNUSED_BYTES:
        smaller = "renumber its ids" if table.overflow_lookups is None else "lower `zch_size` too"
        yield subject.finding(
            "unused_rows",
            INFO,
            unused,
            f"{subject.name} holds {subject.about}{format_bytes(unused)} in rows that were never "
            f"looked up: only {touched:,} of its {table.rows:,} were.",
            f"Unless other code scores against all its rows, make it smaller and {smaller}, or see "
            "`run.prune_plan`.",
        )


def _trained_sample(table: TableSummary) -> RowStats:
    stats = table.row_stats
    return stats[stats.trained & table.in_sample(stats.row, max(stats.level, table.sample_level))]


def first_epoch(table: TableSummary) -> int | None:
    """Its steps, if the run goes on with the same rows. In one pass, new rows come to the end."""
    if len(stats := _trained_sample(table)) < _LEAST_ROWS or not table.shares_hold:
        return None
    epoch = int(np.quantile(stats.first_step, 0.99)) + 1
    # Where ids run out by degrees, next to none are new in the quarter before.
    ends_at_once = np.mean(stats.first_step >= 0.75 * epoch) >= 0.08
    come_again = np.mean(stats.last_step >= epoch) >= 0.15
    return epoch if epoch >= 4 and ends_at_once and come_again else None


def second_epoch(subject: Subject) -> Iterator[Finding]:
    if not subject.table.trainable or not (epoch := first_epoch(subject.table)):
        return
    epochs = (max((each.last_training_step for each in subject.features), default=-1) + 1) / epoch
    rare = float(np.mean(_trained_sample(subject.table).count <= _RARE * epochs))
    if epochs >= 1.25 and rare > 0.5:
        yield subject.finding(
            "second_epoch",
            INFO,
            rare,
            f"Since about step {epoch:,}, training has gone over the same rows of {subject.name} "
            f"again, and {rare:.0%} of them have at most {_RARE} lookups an epoch.",
            "Such rows can memorise their labels. `recviz.ablate` tells whether they have.",
        )._replace(step=epoch)
