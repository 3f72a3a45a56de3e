"""How a field of the Summary is declared, and what follows from that: merging, and JSON.

A `fact` is one value. A `column` is an array in a group of `Records`. Each says how the ranks'
values come together, and under which name it is stored.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from functools import cache
from types import UnionType
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

Json = dict[str, Any]
_Declared = TypeVar("_Declared")
_Records = TypeVar("_Records", bound="Records")


@dataclass(frozen=True)
class Rule:
    """How several ranks' values of one field become one."""

    of_facts: Callable[[list[Any]], Any]
    # It gets a column in the order of its keys, where each key starts, and the records' weights.
    of_column: Callable[[np.ndarray, np.ndarray, Any], np.ndarray] = lambda v, starts, _: v[starts]


def _reducing(function: np.ufunc) -> Callable[[np.ndarray, np.ndarray, Any], np.ndarray]:
    return lambda values, starts, _: function.reduceat(values, starts)


def _mean(values: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    known = ~np.isnan(values)
    total = np.add.reduceat(np.where(known, values * weights, 0), starts)
    with np.errstate(invalid="ignore"):
        return np.asarray(total / np.add.reduceat(known * weights, starts))


def _hypotenuse(values: np.ndarray, starts: np.ndarray, _: object) -> np.ndarray:
    lengths = np.sqrt(np.add.reduceat(np.square(values), starts))
    return np.where(np.logical_or.reduceat(values == -1, starts), -1, lengths)


def _first(values: list[Any]) -> Any:
    return next(filter(None, values), values[0])


# Records with equal keys are about the same thing, and merge into one.
KEY = Rule(_first)
# The first that is set.
FIRST = Rule(_first)
# Column shards of the same rows see the same lookups, so only one of them adds to a sum.
SUM = Rule(sum, _reducing(np.add))
MAX = Rule(max, _reducing(np.maximum))
MIN = Rule(min, _reducing(np.minimum))
# By the records' weights, and without NaN.
MEAN = Rule(np.mean, _mean)
# A norm or a distance. Replicas give their longest, and column shards their `HYPOTENUSE`.
LENGTH = Rule(max, _reducing(np.maximum))
HYPOTENUSE = Rule(np.linalg.norm, _hypotenuse)
# Tuples, one after another.
JOIN = Rule(lambda values: tuple(item for value in values for item in value))
# A dataclass, by the rules of its own fields.
NESTED = Rule(lambda values: replace(values[0], **merged_facts(values)))

# A sample's level is stored as the share that it keeps, or as how many each entry stands for.
Codec = tuple[Callable[[Any], Any], Callable[[Any], Any]]
AS_RATE: Codec = (lambda level: 0.5**level, lambda rate: round(-np.log2(rate)))
AS_WEIGHT: Codec = (lambda level: 1 << level, lambda weight: int(weight).bit_length() - 1)


class Spec(NamedTuple):
    rule: Rule = FIRST
    # The name in files, if it is another.
    stored: str = ""
    # Whether it follows from a table's rows. Only files that lack some rows have it.
    derived: bool = False
    codec: Codec | None = None
    # For a column: its type, and the value that stands for null.
    dtype: str = ""
    null: int | None = None


def fact(rule: Rule, default: Any = MISSING, **options: Any) -> Any:
    return field(default=default, metadata={Spec: Spec(rule, **options)})


def column(dtype: str, rule: Rule = FIRST, **options: Any) -> Any:
    return field(metadata={Spec: Spec(rule, dtype=dtype, **options)})


def group(kind: type[Records]) -> Any:
    """A table's field that holds records, of which it may have none."""
    return field(default_factory=kind.empty, metadata={Records: kind})


def _for_each_class(function: Callable[[Any], _Declared]) -> Callable[[Any], _Declared]:
    """`cache`, which type checkers do not let take a class."""
    return cache(function)


@_for_each_class
def _specs(kind: Any) -> dict[str, Spec]:
    declared = (each for each in fields(kind) if Records not in each.metadata)
    specs = {each.name: each.metadata.get(Spec, Spec()) for each in declared}
    return {name: spec._replace(stored=spec.stored or name) for name, spec in specs.items()}


@_for_each_class
def facts_of(kind: Any) -> dict[str, Spec]:
    return {name: spec for name, spec in _specs(kind).items() if not spec.dtype}


@_for_each_class
def columns_of(kind: Any) -> dict[str, Spec]:
    return {name: spec for name, spec in _specs(kind).items() if spec.dtype}


@_for_each_class
def groups_of(kind: Any) -> dict[str, type[Records]]:
    return {each.name: each.metadata[Records] for each in fields(kind) if Records in each.metadata}


def merged_facts(parts: Sequence[Any], counted: Sequence[Any] | None = None) -> dict[str, Any]:
    """Sums are over the `counted` parts, if those are given. None is not known."""
    merged = {}
    for name, spec in facts_of(type(parts[0])).items():
        sources = counted if spec.rule is SUM and counted else parts
        values = [value for part in sources if (value := getattr(part, name)) is not None]
        merged[name] = spec.rule.of_facts(values) if values else None
    return merged


@dataclass(frozen=True, eq=False)
class Records:
    """Columns of equal length, which never change, and some facts about them."""

    # Its name in files.
    NAME: ClassVar[str]
    # What a record is about, which says whose records merge. A "row" is on the ranks that hold it.
    # A "lookup" is counted by one column shard. Every rank has a "batch". A "shard" is measured
    # as a whole, so that the figures of several can only give an estimate.
    AXIS: ClassVar[Literal["row", "lookup", "batch", "shard"]]

    @classmethod
    def of(cls: type[_Records], **given: Any) -> _Records:
        """The first column gives the length. Others may be one value, or left out for null."""
        specs = columns_of(cls)
        size = len(given[next(iter(specs))])
        for name, spec in specs.items():
            values = np.asarray(given.get(name, spec.null or 0), spec.dtype)
            # One value for all takes no memory. `np.broadcast_to` would take far longer.
            given[name] = (
                values if values.ndim else np.ndarray(size, values.dtype, values, strides=(0,))
            )
        return cls(**given)

    @classmethod
    @cache
    def empty(cls: type[_Records]) -> _Records:
        return cls.of(**dict.fromkeys(columns_of(cls), ()))

    @classmethod
    def joined(cls: type[_Records], parts: Sequence[_Records]) -> _Records:
        """One after another."""
        if len(parts) < 2:
            return parts[0] if parts else cls.empty()
        columns = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in columns_of(cls)
        }
        return cls(**columns, **merged_facts(parts))

    @classmethod
    def merged(cls: type[_Records], parts: Sequence[_Records]) -> _Records:
        return parts[0] if len(parts) == 1 else cls.joined(parts).combined().records

    def thinned(self: _Records, share: RankShare) -> _Records:
        """What one rank of a job gives to its summary."""
        return self

    def columns(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in columns_of(type(self))}

    def __deepcopy__(self: _Records, memo: object) -> _Records:
        return self

    def __len__(self) -> int:
        return len(getattr(self, next(iter(columns_of(type(self))))))

    def __getitem__(self: _Records, chosen: np.ndarray | slice) -> _Records:
        if isinstance(chosen, np.ndarray) and chosen.dtype == bool:
            chosen = np.flatnonzero(chosen)
        facts = {name: getattr(self, name) for name in facts_of(type(self))}
        return type(self)(**{name: v[chosen] for name, v in self.columns().items()}, **facts)

    def combined(self, weights: Any = None, **rules: Rule) -> Combined:
        """One record for each key, in their order. `rules` replace those of some columns."""
        specs, columns = columns_of(type(self)), self.columns()
        keys = [columns[name] for name, spec in specs.items() if spec.rule is KEY]
        if not keys or not len(self):
            return Combined(self, np.arange(len(self)), np.ones(len(self), np.int64))
        order = np.lexsort(keys[::-1])
        differs = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
        starts = np.flatnonzero(np.append(True, differs))
        weights = None if weights is None else weights[order]
        for name, spec in specs.items():
            rule, values = rules.get(name, spec.rule), columns[name][order]
            if spec.null is None or rule not in (MIN, MAX):
                columns[name] = rule.of_column(values, starts, weights).astype(spec.dtype)
                continue
            last = np.iinfo(spec.dtype).max if rule is MIN else np.iinfo(spec.dtype).min
            values = rule.of_column(np.where(values == spec.null, last, values), starts, None)
            columns[name] = np.where(values == last, spec.null, values).astype(spec.dtype)
        return Combined(replace(self, **columns), order[starts], np.diff(starts, append=len(self)))


class Combined(NamedTuple):
    records: Any
    # For each, the position of the first record that had its key, and how many did.
    firsts: np.ndarray
    sizes: np.ndarray


class RankShare(NamedTuple):
    """One rank's place in a job, which says how much of each group its summary may have."""

    rank: int
    ranks: int
    first_row: int
    has_every_row: bool
    # Its share of the table's rows or of its lookups, whichever is more.
    load: float
    # That, less where so many replicas have the same rows that each need give only a part.
    room: float
    # The groups that have been thinned so far.
    kept: dict[str, Any]


def to_json(value: Any, derived: bool = True) -> Any:
    """A dataclass's facts under their stored names. A dict is a histogram."""
    if is_dataclass(value):
        stored = {}
        for name, spec in facts_of(type(value)).items():
            if derived or not spec.derived:
                encode = spec.codec[0] if spec.codec else to_json
                stored[spec.stored] = encode(getattr(value, name))
        return stored
    if isinstance(value, dict):
        return [list(value), list(value.values())]
    if isinstance(value, (tuple, list)):
        return list(map(to_json, value))
    return value.item() if isinstance(value, np.generic) else value


def _reader(hint: Any) -> Callable[[Any], Any] | None:
    """None if JSON has such a value as it is."""
    origin, arguments = get_origin(hint), get_args(hint)
    if is_dataclass(hint):
        return lambda stored: from_json(hint, stored)  # type: ignore[arg-type]
    if origin is dict:
        return lambda stored: dict(zip(*stored, strict=True))
    if origin is UnionType and (read := _reader(arguments[0])):
        return lambda stored: None if stored is None else read(stored)
    if origin is tuple:
        each = _reader(arguments[0])
        return (lambda stored: tuple(map(each, stored))) if each else tuple
    return None


@_for_each_class
def _readers(kind: Any) -> list[tuple[str, str, Callable[[Any], Any] | None]]:
    hints = get_type_hints(kind)
    return [
        (name, spec.stored, spec.codec[1] if spec.codec else _reader(hints[name]))
        for name, spec in facts_of(kind).items()
    ]


def facts_from_json(kind: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are stored. Any that an earlier version lacked is left to its default."""
    return {
        name: read(stored[key]) if read else stored[key]
        for name, key, read in _readers(kind)
        if key in stored
    }


def from_json(kind: type[_Declared], stored: Mapping[str, Any], **others: Any) -> _Declared:
    return kind(**facts_from_json(kind, stored) | others)
