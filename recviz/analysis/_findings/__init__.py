"""What looks wrong in a run, in plain sentences.

A healthy run has no `error` and no `warning`. An `info` is worth knowing. Each kind is listed with
its severity, when it is reported, and what its `value` is.

- `non_finite` (error): A touched row holds NaN or infinity. An `eps` that is 0 in float16 is named
  as the cause. `step` is the earliest in which that can have begun, or null if too few rows were
  read to tell. Value: Rows.
- `not_learning` (error): A trainable table was used in 20 training steps, and none of the rows that
  were read has moved. With gradient accumulation, it waits for at least two updates. It is `info`
  if its updates had shrunk to a millionth of a row by then. Value: Steps.
- `out_of_range` (error): Any id lies outside its table. The message says what the module does with
  it. Value: Ids.
- `exploding` (warning): A row has moved by 30 times the usual size of a row. That size is the
  hottest rows' largest norm at the start, or √dim if that is more. `step` is the checkpoint by
  which it had gone a tenth of the way. `row` is set if under a tenth of the rows have grown. Value:
  Norm.
- `vanishing` (warning): The hottest rows' median norm is under 0.3% of what it has been. Value:
  Share.
- `precision` (warning): In float16 or bfloat16, 30% of the values of hot rows with 20 lookups have
  never changed. Value: Share.
- `overwritten` (warning): After a `load_state_dict` that recviz saw, half of the rows with no
  lookup were replaced by the first step. It needs a copy of the table within `memory`. Value:
  Share.
- `ids_differ` (warning): Ids are numbered another way than in the baseline, or outside training
  than in it. Value: Score.
- `feature_differs` (warning): Against a baseline, one id's share of a feature's lookups is 30
  points higher, or its share of empty bags is. Or its bags are twice or half as long, or it or its
  table is missing. Value: Share, or length.
- `learning_differs` (warning): Against a baseline, a table is frozen or has not moved; its first
  and highest learning rates are both 5 times off; or it starts from random rows where the
  baseline's were trained. If a rate is not known, drift at the same step stands in. Value: Ratio.
- `lost_bits` (warning): Ids seem to have passed through a float: 95% of 50 or more distinct ids are
  even. It looks at all ids, and at those too large for each type of float. Hashing into an odd
  number of rows hides this. Value: Share.
- `fields_overlap` (warning): Two neighbouring columns of a table's ids have ranges of rows that
  overlap, by under 30% of both. Value: Pairs.
- `same_batches` (warning): In a job's log, every rank began with the same 512 ids of each feature.
  Value: Ranks.
- `shift` (warning): A feature's ids, lengths or empty bags broke with its own past around `step`.
  Value: Share.
- `untrained_served` (warning): 5% of a table's or field's lookups outside training hit rows not
  trained since tracking began. It is `info` after a warm start. It is also `info` if that is under
  half of the lookups, and those rows are under half as long as the hottest. One last batch in
  training mode is taken for a step that was cut short. Value: Share.
- `hot_row` (warning): One row takes over half of a table's or field's lookups with 500 ids in use,
  or over 80% with 100. It is `info` if the row gets no gradient, as masked padding. Value: Share.
- `collision_overflow` (warning): A managed-collision table's overflow slot takes 25% of its
  lookups. Value: Share.
- `collisions` (warning): In a table that hashes its ids, 10% of the lookups are displaced. Value:
  Share.
- `collapse` (warning): The rows use few directions: their effective rank is at most 30% of the
  dimension, or their mean cosine is 0.9, or the hot rows' is 0.95. Tables of under 8 dimensions and
  rows that explode are not judged. It is `info` if the rows only added a direction or two to their
  random start, as a click model's do. Value: Cosine, or rank.
- `replicas_differ` (warning): In a job's log, the ranks' copies of a table differ in 64 evenly
  spaced rows or in their hottest. 2D sharding, whose copies differ between syncs, is left out.
  Value: Difference.
- `empty_feature` (warning): 95% of a feature's bags are empty; or it has had no id for 10 steps and
  10 times its usual gap. Value: Share, or steps.
- `imbalance` (warning): One rank does twice the lookups a step of the others' mean. Value: Ratio.
- `moved_without_lookup` (info): Half of the sampled rows with no lookup, and at least 3, moved in
  two intervals in a row between checkpoints. Value: Share.
- `padding_row` (info): An `nn.Embedding`'s padding row is read and is not zero, or a padding row
  moves; or the padding id comes alone in a table that also reads longer bags. That is a warning if
  it has a label like an item's. Value: Norm, drift or share.
- `unused_rows` (info): At most 10% of a table's rows are expected ever to be touched, and the rest
  hold 1 MB. Value: Bytes.
- `unused_dims` (info): A quarter of 16 dimensions or more hold 95% of the variance of the touched
  rows, or of the hot ones. Value: Dimensions.
- `duplication` (info): A feature's non-empty bags appear twice in a batch on average, merging them
  would save 10% of the model's lookups, and all its collections take a variable batch. Value:
  Share.
- `second_epoch` (info): A table of rare ids is in its second epoch, and may memorise. By `step`,
  99% of its trained rows had come, and then new ones stopped at once. Training went on a quarter as
  long again, and most rows have at most 4 lookups an epoch. Value: Share.

## What holds for all kinds

- The frame has a line for each table. The dashboard and the printed summary show three or more with
  the same advice as one: the worst, with the others' names.
- `track(model, mute=["unused_rows"])` leaves kinds out wherever that run is shown, and
  `run.findings(mute=...)` overrides it. The dashboard's Mute button hides a kind in that view.
- Shares of lookups or bags need at least 100 of them, and `untrained_served` 20.
- Verdicts on rank and dimensions need twice as many rows as columns, and on cosine 20 rows.
- Rows expected ever to be touched are Chao's estimate, from the rows seen once and twice, so a
  short run over a large table is not reported.
- Checks that need every lookup stay quiet for a table that lacks some, such as a missing rank's.

A start counts as warm if recviz saw weights loaded, if an optimizer had stepped on them, or if the
hottest rows began longer than others or more alike than chance.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from weakref import WeakKeyDictionary

from recviz._names import KINDS, listing, short_names
from recviz.analysis._findings import (
    _baseline,
    _features,
    _geometry,
    _ids,
    _lookups,
    _ranks,
    _weights,
)
from recviz.analysis._findings._base import INFO, SEVERITIES, WARNING, Finding, Subject
from recviz.analysis._pairs import pair_tables
from recviz.count._records import timeline_shift
from recviz.count._summary import Summary

_TABLE_CHECKS = (
    _weights.non_finite,
    _weights.not_learning,
    _lookups.out_of_range,
    _lookups.untrained_served,
    _weights.moved_without_lookup,
    _lookups.hot_row,
    _lookups.collision_overflow,
    _lookups.collisions,
    _geometry.soundness,
    _ranks.replicas_differ,
    _weights.padding_row,
    _lookups.unused_rows,
    _lookups.second_epoch,
    _geometry.vanishing,
    _weights.rounded_away,
    _weights.overwritten,
    _ids.fields_overlap,
    _ids.padded_item,
    _baseline.learning,
    _baseline.cold_start,
)
# These go through a sample of the lookups, which takes the most time.
_TRAFFIC_CHECKS = (_features.shift, _ids.lost_bits, _baseline.traffic, _baseline.served_as_trained)
_TRAFFIC_KINDS = ("shift", "lost_bits", "ids_differ", "feature_differs")
# A good run may have these too, and then they are how the model is.
_USUAL = (
    "untrained_served",
    "hot_row",
    "collision_overflow",
    "collisions",
    "collapse",
    "empty_feature",
    "lost_bits",
    "vanishing",
)
_RUN_CHECKS = (
    _features.empty_feature,
    _ranks.imbalance,
    _ranks.same_batches,
    _features.duplication,
    _baseline.missing_tables,
)
# This many findings that differ only in their figures are shown as one.
_MANY = 3
# Each frame of a dashboard needs them.
_of_baselines: WeakKeyDictionary[Summary, list[Finding]] = WeakKeyDictionary()


def of_tables(
    summary: Summary, same_traffic: Mapping[str, list[Finding]] = {}
) -> dict[str, list[Finding]]:
    """What is found in each of the summary's `tables` by itself.

    The slow checks are not done again in tables that have the `same_traffic` as when these were
    found.
    """
    found = {}
    for subject in Subject.all_of(summary):
        earlier = same_traffic.get(subject.table.name)
        slow = (
            [f for check in _TRAFFIC_CHECKS for f in check(subject)] if earlier is None else earlier
        )
        others = (finding for check in _TABLE_CHECKS for finding in check(subject))
        found[subject.table.name] = [
            *others,
            *(each for each in slow if each.kind in _TRAFFIC_KINDS),
        ]
    return found


def _unless_usual(found: list[Finding], summary: Summary, good: Summary) -> list[Finding]:
    if good not in _of_baselines:
        _of_baselines[good] = [each for each in findings(good, muted=()) if each.kind in _USUAL]
    pairs = pair_tables(summary, good, {})
    usual = {(each.kind, each.table, each.field): each for each in _of_baselines[good]}

    def judged(finding: Finding) -> Finding:
        twin = usual.get((finding.kind, pairs.get(finding.table or ""), finding.field))
        if (
            twin is None
            or finding.severity != WARNING
            or finding.value > 1.5 * twin.value
            or finding.step != twin.step
        ):
            return finding
        return finding._replace(severity=INFO, fact=f"{finding.fact} The baseline has that too.")

    return list(map(judged, found))


def findings(
    summary: Summary,
    by_table: Mapping[str, list[Finding]] | None = None,
    muted: Collection[str] | None = None,
) -> list[Finding]:
    """The gravest first. `by_table` may stand in for `of_tables`, and `muted` for the summary's."""
    by_table = of_tables(summary) if by_table is None else by_table
    found = [finding for table in summary.totals for finding in by_table.get(table.name, ())]
    found += [finding for check in _RUN_CHECKS for finding in check(summary)]
    found = _geometry.after_second_epoch(found)
    found = found if summary.baseline is None else _unless_usual(found, summary, summary.baseline)
    found = [f for f in found if f.kind not in (summary.muted if muted is None else muted)]
    found = _features.together(summary, found)
    return sorted(found, key=lambda f: (SEVERITIES.index(f.severity), KINDS.index(f.kind)))


def _gravity(finding: Finding) -> float:
    """Fewer dimensions are worse. A collapse with a value below 1 is told by its cosine."""
    counts_dims = finding.kind in ("collapse", "unused_dims") and finding.value >= 1
    return -finding.value if counts_dims else finding.value


def shown(summary: Summary, by_table: Mapping[str, list[Finding]] | None = None) -> list[Finding]:
    """`findings`, with the worst standing for the others where many have the same advice."""
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings(summary, by_table):
        # Shifts are alike only if they came at about one time.
        when = (
            (finding.step or 0) >> timeline_shift(summary.steps) if finding.kind == "shift" else 0
        )
        groups.setdefault((finding.kind, finding.severity, finding.advice, when), []).append(
            finding
        )
    short, merged = short_names(table.name for table in summary.totals), []
    for group in groups.values():
        if len(group) >= _MANY:
            worst = max(group, key=_gravity)
            others = listing(f.subject(short) for f in group if f is not worst)
            group = [worst._replace(fact=f"{worst.fact} The same is found in {others}.")]
        merged += group
    return merged
