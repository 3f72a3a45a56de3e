"""From measured gains to verdicts, and from those to advice."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from recviz._names import format_bytes, listing

VERDICTS = NEEDED, NO_EFFECT, HARMFUL, MEMORISED = "needed", "no effect", "harmful", "memorised"
_COLUMNS = {
    "table": pl.String,
    **dict.fromkeys(("rows", "bytes"), pl.Int64),
    **dict.fromkeys(("gain", "gain_error", "train_gain"), pl.Float64),
    "verdict": pl.String,
    **dict.fromkeys(("min_count", "max_count"), pl.Int64),
    "field": pl.String,
}


class Gain(NamedTuple):
    """How much a loss rose. Up to `margin` either way may be noise."""

    value: float
    # The standard error, if it is known.
    error: float | None
    margin: float

    @property
    def sign(self) -> int:
        return (self.value > self.margin) - (self.value < -self.margin)


class Effect(NamedTuple):
    """That of replacing a table's or a field's rows which have so many training lookups."""

    table: str
    field: str | None
    # Of the table or field, as it is shown.
    name: str
    min_count: int
    max_count: int | None
    rows: int
    bytes: int
    gain: Gain
    train_gain: Gain | None = None

    @property
    def helps_training(self) -> bool:
        return self.train_gain is not None and self.train_gain.sign > 0

    @property
    def verdict(self) -> str:
        harm = MEMORISED if self.helps_training else HARMFUL
        return {1: NEEDED, 0: NO_EFFECT, -1: harm}[self.gain.sign]

    @property
    def matters(self) -> bool:
        """One that helps training alone may have rows that help and rows that harm."""
        return self.verdict != NO_EFFECT or self.helps_training

    @property
    def counts(self) -> str:
        return counts_text(self.min_count, self.max_count)


def counts_text(least: int, most: int | None) -> str:
    if most is None:
        return f"{least:,} or more"
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def effect_frame(effects: Sequence[Effect]) -> pl.DataFrame:
    records = [
        (
            *(e.table, e.rows, e.bytes, e.gain.value, e.gain.error),
            *(e.train_gain and e.train_gain.value, e.verdict, e.min_count, e.max_count, e.field),
        )
        for e in effects
    ]
    return pl.DataFrame(records, schema=_COLUMNS, orient="row")


def _names(effects: Sequence[Effect]) -> str:
    return listing(effect.name for effect in effects)


def _harm(effects: Sequence[Effect]) -> str:
    most = f"{-min(effect.gain.value for effect in effects):.2g}"
    if effects[1:]:
        return f"Held-out loss is up to {most} lower without any one of {_names(effects)}"
    return f"Held-out loss is {most} lower without {_names(effects)}"


def _of_harmful_bands(whole: Effect, bands: Sequence[Effect]) -> Iterator[str]:
    if untrained := [band for band in bands if band.gain.sign < 0 and band.max_count == 0]:
        yield (
            f"The untrained rows of {whole.name!r} add {-untrained[0].gain.value:.2g} to held-out "
            "loss. Give their ids the mean row, or one row that training uses too."
        )
    if harmful := [band for band in bands if band.gain.sign < 0 and band.max_count != 0]:
        counts = " and ".join(band.counts for band in harmful)
        mend = "Check whether those ids have changed their meaning since training."
        if harmful[0].train_gain is None or any(band.helps_training for band in harmful):
            mend = "They may overfit: train for fewer epochs, or regularise the table."
        yield f"The rows of {whole.name!r} with {counts} lookups add to held-out loss. {mend}"


def advice(
    tables: Sequence[Effect], bands: Mapping[str, Sequence[Effect]], repeated: Container[str]
) -> Iterator[str]:
    """What to do, the most pressing first. `repeated` tables have had a `second_epoch`."""
    ranked = sorted(tables, key=lambda effect: -abs(effect.gain.value))
    by_verdict = {v: [effect for effect in ranked if effect.verdict == v] for v in VERDICTS}
    if not any(effect.gain.value or effect.gain.error for effect in tables):
        yield "No table changes the loss at all. Check that `loss` calls the model it is given."
        return
    if some := by_verdict[MEMORISED]:
        others = [e for e in ranked if e.field is None and e.table in repeated and e not in some]
        also = f" Do so for {_names(others)} too, whose rare rows would take over." * bool(others)
        yield (
            f"{_harm(some)}, and training loss is higher: those rows have memorised labels. Start "
            f"them and their optimizer state afresh in each epoch.{also} Or train for one epoch."
        )
    if some := by_verdict[HARMFUL]:
        mend = "Check that those ids mean the same in training and after it, or drop the feature."
        if some[0].train_gain is None:
            mend = "Pass `train_loss` to see whether those rows have memorised labels."
        yield f"{_harm(some)}. {mend}"
    for whole in (*by_verdict[NEEDED], *by_verdict[NO_EFFECT]):
        yield from _of_harmful_bands(whole, bands.get(whole.name, ()))
    if some := sorted(by_verdict[NO_EFFECT], key=lambda effect: -effect.bytes):
        yield (
            f"No effect shows for {_names(some)}, with {format_bytes(sum(e.bytes for e in some))}; "
            f"a gain under {max(e.gain.margin for e in some):.2g} could be hidden. Try training "
            "without one such feature at a time, as two that stand in for each other look idle."
        )
    if some := by_verdict[NEEDED]:
        idle = sum(b.bytes for e in some for b in bands.get(e.name, ()) if b.verdict != NEEDED)
        total = format_bytes(sum(effect.bytes for effect in some))
        spare = f" Of those {total}, {format_bytes(idle)} are in bands that show no gain."
        spare += " `recviz.deploy.compress` saves those, and more."
        yield f"Keep {_names(some)}.{spare if idle else ''}"
