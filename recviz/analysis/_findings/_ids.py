"""Findings about ids that were damaged on their way to a table."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from recviz._names import clipped
from recviz.analysis._findings._base import INFO, WARNING, Finding, Subject, as_given
from recviz.analysis._frames import short_feature
from recviz.count._samplers import distinct

# From these on, each type of float holds only even numbers. A remainder may have come since.
_FLOATS = {1 << 24: "float32", 1 << 11: "float16", 1 << 8: "bfloat16", 0: "a float"}
_LEAST_IDS, _EVEN = 50, 0.95
_LEAST_BAGS = 100
_PADDING_WORDS = ("pad", "none", "null", "unk", "mask", "missing", "oov", "empty", "n/a", "<", "[")


def lost_bits(subject: Subject) -> Iterator[Finding]:
    table, sample = subject.table, subject.table.feature_sample
    for at, feature in enumerate(table.feature_names if table.traits.id_type != "text" else ()):
        ids = sample.id[slice(*np.searchsorted(sample.feature, [at, at + 1]))][-4096:]
        ids = distinct(as_given(table, ids))
        for least, kind in _FLOATS.items():
            large, smaller = ids[ids >= max(least, 1)], ids[(ids >= least // 2) & (ids < least)]
            if len(large) < _LEAST_IDS or (even := float(np.mean(large % 2 == 0))) < _EVEN:
                continue
            # Ids that go up in tens are meant to. A type is named if ids are whole below its limit.
            step = int(np.gcd.reduce(large))
            if step & step - 1 or (least and (smaller % 2).sum() < max(len(smaller) / 4, 5)):
                continue
            which = f" from {least:,} up" if least else ""
            fact = (
                f"{even:.0%} of the ids of {short_feature(feature, subject.short)!r}{which} are "
                f"even, as if they had been through {kind}. Nearby ids would then share a row."
            )
            advice = "Keep ids as integers all the way. A null makes a column of pandas float."
            yield subject.finding("lost_bits", WARNING, even, fact, advice)._replace(
                feature=feature
            )
            break


def fields_overlap(subject: Subject) -> Iterator[Finding]:
    if not (overlaps := subject.table.overlaps):
        return
    first, more = overlaps[0], len(overlaps) - 1
    rows = f"row {first.first_row:,}"
    if first.last_row > first.first_row:
        rows = f"rows {first.first_row:,} to {first.last_row:,}"
    fact = (
        f"Columns {first.column} and {first.column + 1} of the ids of {subject.name} keep to their "
        f"own rows, but both reach {rows}." + f" So do {more} more pairs." * bool(more)
    )
    advice = (
        "If they are fields, add up their sizes for the offsets: each is its largest id plus 1."
    )
    finding = subject.finding("fields_overlap", WARNING, len(overlaps), fact, advice)
    yield finding._replace(row=first.first_row)


def padded_item(subject: Subject) -> Iterator[Finding]:
    """Histories are padded. A single id, such as the target, has no need to be."""
    table, row = subject.table, subject.table.traits.padding_row
    uses = [use.lengths for feature in subject.features for use in feature.uses or (feature,)]
    single = [lengths for lengths in uses if max(lengths, default=0) == 1]
    if row is None or not table.padding or len(single) in (0, len(uses)):
        return
    bags = [(lengths.get(0, 0), sum(lengths.values())) for lengths in single]
    share = max((empty / every for empty, every in bags if every >= _LEAST_BAGS), default=0)
    if not share:
        return
    (label,) = table.labels.texts(np.array([row]))
    is_real = bool(label and not any(word in label.lower() for word in _PADDING_WORDS))
    named = f", which is labelled {clipped(label or '', 60)!r}" if is_real else ""
    fact = (
        f"The padding id of {subject.name}, {row}{named}, also comes alone, in {share:.1%} of the "
        "bags of one id. If a real item has that id, it never trains."
    )
    advice = "Number the items from 1, or give the table one more row for padding."
    finding = subject.finding("padding_row", WARNING if is_real else INFO, share, fact, advice)
    yield finding._replace(row=row)
