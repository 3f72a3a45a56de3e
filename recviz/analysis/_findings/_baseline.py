"""Findings about a table beside its twin in a good run, or about serving beside training.

A baseline adds `ids_differ`, `feature_differs` and `learning_differs`. A warning about the model's
design, such as `hot_row` or `untrained_served`, becomes `info` if the baseline has it too. Tables
pair as in `Run.compare`, and either side may be a profile.

`ids_differ` asks whether the ids that were common in the baseline are still the common ones. Each
id scores log(1 + its count in the later half of the baseline's sample). The mean score of this
run's lookups, less that of a random row, is divided by the same figure for the baseline's earlier
half. Below 0.3 it warns. It checks all ids, and then only those that the baseline has seen, so that
new ids do not count. Within one run, it compares serving with training in the second way alone.

- It needs some ids that are far more common than others. For a serving run, an `info` says when
  there are none.
- Ids that only move between rows of about equal popularity go unseen.
- Managed-collision tables are not judged, nor are text ids against a model, nor sampled profiles.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from recviz._names import listing, short_names
from recviz.analysis._familiarity import familiarity
from recviz.analysis._findings._base import INFO, WARNING, Finding, Subject, as_given
from recviz.analysis._findings._geometry import started_trained
from recviz.analysis._findings._lookups import first_epoch
from recviz.analysis._frames import short_feature
from recviz.analysis._pairs import has_trained, learning_ratio, pair_tables
from recviz.count._health import norms
from recviz.count._records import FeatureWindows
from recviz.count._summary import Field, Summary, TableSummary

# Below this familiarity, ids are numbered another way. Healthy runs have 0.6 or more.
_STRANGE = 0.3
# So much more of a feature's lookups on one id, or of its bags empty, is a fault.
_MORE = 0.3
_LEAST_BAGS, _LEAST_STEPS = 100, 10
# A tenfold learning rate is to be told, and a threefold one is a matter of tuning.
_RATE, _LENGTH = 5, 2
_RENUMBERED = "Check the hash, its seed and the vocabulary, and that no encoder was fitted again."


class _Stream(NamedTuple):
    """One feature's lookups: a sample of its ids in order, and its sums."""

    ids: np.ndarray
    sums: FeatureWindows

    def mean(self, name: str) -> float:
        return float(getattr(self.sums, name).sum() / max(self.sums.bags.sum(), 1))


def _streams(table: TableSummary, scored: bool, until: float = np.inf) -> dict[str | None, _Stream]:
    """By feature, or None for one that is named after the table. Ids are as the model got them."""
    sample, sums, found = table.feature_sample, table.feature_windows, {}
    for at, name in enumerate(table.feature_names):
        ids = sample.id[(sample.feature == at) & (sample.scored == scored) & (sample.step < until)]
        is_own = table.name == name or table.name.endswith(f".{name}")
        key = None if is_own or len(table.feature_names) == 1 else name
        found[key] = _Stream(
            as_given(table, ids), sums[(sums.feature == at) & (sums.scored == scored)]
        )
    return found


def _text_as_numbers(table: TableSummary, ids: Mapping[str, int]) -> TableSummary:
    numbers = [ids.get(text or "", -2 - at) for at, text in enumerate(table.labels.label)]
    return replace(table, row_stats=replace(table.row_stats, raw_id=np.array(numbers, np.int64)))


def _comparable(
    table: TableSummary, good: TableSummary
) -> tuple[TableSummary, TableSummary] | None:
    """Such that equal ids are the same thing, if they can be."""
    sides = table, good
    # Managed collisions give out slots afresh in each run.
    if any(
        t.overflow_lookups is not None or (t.traits.is_numbered and t.sample_level) for t in sides
    ):
        return None
    if "text" in (kinds := {t.traits.id_type for t in sides}):
        ids = {text: at for at, text in enumerate(good.labels.label)}
        return (
            None if len(kinds) > 1 else (_text_as_numbers(table, ids), _text_as_numbers(good, ids))
        )
    for log, model in (sides, sides[::-1]):
        if log.traits.is_numbered and not model.traits.is_numbered:
            raw = log.row_stats.raw_id
            if model.traits.remapped or np.mean((raw >= 0) & (raw < model.rows)) < 0.9:
                return None  # The model hashes or numbers them on the way.
    return sides


def _called(subject: Subject, feature: str | None, field: Field) -> str:
    if field.name:
        return f"the field {field.name[:60]!r} of {subject.name}"
    return subject.name if feature is None else repr(short_feature(feature, subject.short))


def _in(ids: np.ndarray, field: Field) -> np.ndarray:
    return (
        ids[(ids >= field.first_row) & (ids < field.first_row + field.rows)] if field.name else ids
    )


def _top(ids: np.ndarray) -> tuple[int, float]:
    distinct, counts = np.unique(ids, return_counts=True)
    return int(distinct[counts.argmax()]), float(counts.max() / len(ids))


def _ids(
    subject: Subject, name: str, ids: np.ndarray, known: np.ndarray, rows: int, is_serving: bool
) -> Iterator[Finding]:
    if min(len(ids), len(known)) < _LEAST_BAGS:
        return
    (top, share), (_, usual) = _top(ids), _top(known)
    if share - usual >= _MORE or (share >= 0.999 and usual < 0.9):
        which = "one id" if subject.table.traits.id_type == "text" else f"the id {top}"
        fact = (
            f"{share:.0%} of the lookups of {name} are of {which}. In the baseline, no id has more "
            f"than {usual:.0%}."
        )
        advice = "A join or a parser may be failing, and filling in a default."
        yield subject.finding("feature_differs", WARNING, share, fact, advice)
        return
    ratios = [familiarity(known, ids, among, is_serving) for among in (rows, None)]
    if (least := min((each for each in ratios if each is not None), default=None)) is None:
        if is_serving:
            fact = f"Whether the ids of {name} are numbered as in the baseline cannot be told."
            advice = "No ids are far more common than others, so compare a few by hand."
            yield subject.finding("ids_differ", INFO, np.nan, fact, advice)
    elif least < _STRANGE:
        fact = (
            f"The ids of {name} seem to be numbered another way than in the baseline. Their common "
            f"ids match by {max(least, 0):.2f}, where 1 is fully and 0 is by chance."
        )
        yield subject.finding("ids_differ", WARNING, max(least, 0), fact, _RENUMBERED)


def _bags(
    subject: Subject, name: str, now: _Stream, good: _Stream, alike: bool
) -> Iterator[Finding]:
    """Training and serving are not `alike`, and may differ in how many candidates a bag has."""
    if min(now.sums.bags.sum(), good.sums.bags.sum()) < _LEAST_BAGS:
        return
    (empty, was_empty), lengths = (
        [each.mean(what) for each in (now, good)] for what in ("empty_bags", "lookups")
    )
    if empty - was_empty >= _MORE or (empty == 1 and (1 - was_empty) * now.sums.bags.sum() > 30):
        fact = f"{empty:.0%} of the bags of {name} are empty, and {was_empty:.0%} in the baseline."
        advice = "Check the job or join that produces it."
        yield subject.finding("feature_differs", WARNING, empty, fact, advice)
    elif alike and max(lengths) >= max(_LENGTH * min(lengths), min(lengths) + 1):
        fact = "The bags of {} have {:.3g} ids on average, and {:.3g} in the baseline."
        advice = "Check where they are cut short, split or joined."
        yield subject.finding(
            "feature_differs", WARNING, lengths[0], fact.format(name, *lengths), advice
        )


def _only_scored(table: TableSummary) -> bool:
    return bool(table.feature_windows.scored.all())


def traffic(subject: Subject) -> Iterator[Finding]:
    if (good := subject.baseline) is None:
        return
    table, is_serving = subject.table, _only_scored(subject.table)
    sides = _comparable(table, good)
    ours, theirs = sides or (table, good)
    # A later epoch would make ids that never come again look lasting.
    known = _streams(theirs, _only_scored(good), first_epoch(good) or np.inf)
    streams, alike = _streams(ours, is_serving), is_serving == _only_scored(good)
    rows = max(t.rows if not t.traits.is_numbered else 1 << 40 for t in (table, good))
    for feature, before in known.items():
        whole = _called(subject, feature, Field("", 0, 0, 0, 0))
        now = streams.get(feature, _Stream(before.ids[:0], before.sums[:0]))
        found = [*_bags(subject, whole, now, before, alike)]
        is_steady = before.sums.batches.sum() >= good.steps / 2 and feature in streams
        if is_steady and not len(now.sums) and subject.trains and table.steps >= _LEAST_STEPS:
            fact = f"There is no batch for {whole}, as there is in the baseline."
            found = [
                subject.finding(
                    "feature_differs", WARNING, 1, fact, "Check that the model gets it."
                )
            ]
        for _, field in subject.parts() if sides and not found else ():
            ids, usual = _in(now.ids, field), _in(before.ids, field)
            name, among = _called(subject, feature, field), field.rows if field.name else rows
            found += [
                finding._replace(field=field.name or None)
                for finding in _ids(subject, name, ids, usual, among, is_serving)
            ]
        yield from (
            f._replace(feature=feature or next(iter(table.feature_names), None)) for f in found
        )


def served_as_trained(subject: Subject) -> Iterator[Finding]:
    """Within one run. Held-out data may have new ids, so only those that training had count."""
    table = subject.table
    if (
        _only_scored(table)
        or not table.feature_windows.scored.any()
        or table.overflow_lookups is not None
    ):
        return
    trained = _streams(table, False, first_epoch(table) or np.inf)
    for feature, served in _streams(table, True).items():
        for _, field in subject.parts():
            ratio = familiarity(
                _in(trained[feature].ids, field), _in(served.ids, field), None, True
            )
            if ratio is not None and ratio < _STRANGE:
                fact = (
                    f"Outside training, the ids of {_called(subject, feature, field)} seem to be "
                    "numbered another way than in it. Their common ids match by "
                    f"{max(ratio, 0):.2f}, where 1 is fully and 0 is by chance."
                )
                finding = subject.finding("ids_differ", WARNING, max(ratio, 0), fact, _RENUMBERED)
                yield finding._replace(feature=feature, field=field.name or None)


def _factor(ours: float | None, theirs: float | None) -> float | None:
    return ours / theirs if ours and theirs else None


def learning(subject: Subject) -> Iterator[Finding]:
    table, good = subject.table, subject.baseline
    if good is None or not (subject.trains and has_trained(good) and table.dim and table.has_ids):
        return
    ours, theirs, ratio = table.traits, good.traits, learning_ratio(table, good)
    # A run that ends within its warm-up has the same first rate, and one that resumes the highest.
    rates = (
        _factor(ours.first_rate, theirs.first_rate),
        _factor(ours.highest_rate, theirs.highest_rate),
    )
    advice = "Check the optimizer's settings and schedule."
    if table.steps >= _LEAST_STEPS and (ratio == 0 or not table.trainable):
        value, state = 0.0, "has not moved" if table.trainable else "is frozen"
        fact = f"{subject.name} {state}, and it learns in the baseline."
        advice = (
            "Check its `requires_grad`, that an optimizer has it, and that nothing detaches it."
        )
    elif rates[0] and rates[1]:
        if not (min(rates) >= _RATE or max(rates) <= 1 / _RATE):  # type: ignore[type-var,operator]
            return
        value = rates[1]
        fact = (
            f"The learning rate of {subject.name} reaches {ours.highest_rate:.3g}, and "
            f"{theirs.highest_rate:.3g} in the baseline."
        )
    elif ratio and not 1 / _RATE < ratio < _RATE and not any(map(started_trained, (table, good))):
        value = ratio
        fact = f"Rows of {subject.name} moved {ratio:.2g} times as far as the baseline's by now."
        advice = "Check the learning rate, and whether the loss is a sum or a mean."
    else:
        return
    yield subject.finding("learning_differs", WARNING, value, fact, advice)


def cold_start(subject: Subject) -> Iterator[Finding]:
    table, good = subject.table, subject.baseline
    if good is None or not (subject.trains and len(table.vectors.row) and started_trained(good)):
        return
    size, usual = (float(np.median(norms(t.vectors.start))) for t in (table, good))
    if not started_trained(table) and size < usual / 2:
        fact = (
            f"{subject.name} seems to start from random rows, of norm {size:.2g}. The baseline's "
            f"were trained, and of norm {usual:.2g}."
        )
        advice = (
            "Check that a checkpoint is loaded, and that nothing initialises the table after that."
        )
        yield subject.finding("learning_differs", WARNING, size / usual, fact, advice)


def missing_tables(summary: Summary) -> Iterator[Finding]:
    """A table with no twin is not judged, which must not pass for a good verdict."""
    if summary.baseline is None:
        return
    pairs, short = (
        pair_tables(summary, summary.baseline, {}),
        short_names(t.name for t in summary.totals),
    )
    if new := [short[table.name] for table in summary.totals if table.name not in pairs]:
        fact = f"The baseline has no table like {listing(new)}, so nothing is compared there."
        advice = "Tables pair by name, or by the end of it."
        yield Finding("feature_differs", None, INFO if pairs else WARNING, len(new), fact, advice)
    trains = any(table.dim and table.lookups > table.scored_lookups for table in summary.totals)
    gone = [
        t.name for t in summary.baseline.tables if t.name not in pairs.values() and has_trained(t)
    ]
    if gone and trains and pairs:
        fact = f"The baseline trains {listing(gone)}, and this run has no such table."
        yield Finding(
            "feature_differs", None, WARNING, len(gone), fact, "Check the model's features."
        )
