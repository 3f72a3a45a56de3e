"""Names, sizes and kinds of finding, as users type them and as they are shown."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache

from recviz._errors import UnknownName

_MOST_LISTED = 8
# Control characters, those that turn the direction of text, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def suffixes(name: str) -> list[str]:
    """`a.b` gives `b`, then `a.b`."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


# Letters that Unicode does not take apart into a plain one and an accent, as people type them.
VARIANT_LETTERS = {
    **dict(zip("ςıłøđðħŧ", "σiloddht", strict=True)),
    **{"ß": "ss", "æ": "ae", "œ": "oe", "þ": "th"},
}


def listing(names: Iterable[str]) -> str:
    """The names, quoted, for an error message; a long list is cut."""
    quoted = [repr(name) for name in names]
    more = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def printable(text: str) -> str:
    """With escapes for what a terminal would act on or cannot encode, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def unknown_table(name: object, known: Iterable[str]) -> UnknownName:
    """The error for a name that matches nothing, with the nearest one that would."""
    known = list(known)
    owners = {suffix: full for full in known for suffix in suffixes(full)}
    nearest = get_close_matches(str(name), owners, n=1, cutoff=0.5)
    hint = f" Did you mean {owners[nearest[0]]!r}?" if nearest else ""
    return UnknownName(f"No table is named {name!r}.{hint} The tables are {listing(known)}.")


def resolve(name: str, tables: Mapping[str, Iterable[str]]) -> str:
    """The full name of the one table that `name` is a dotted suffix of.

    `tables` maps each full name to its other names, which tied weights have.
    """
    if name in tables:
        return name
    spellings = {full: [full, *aliases] for full, aliases in tables.items()}
    matches = [full for full, names in spellings.items() if name in names] or [
        full for full, names in spellings.items() if any(n.endswith(f".{name}") for n in names)
    ]
    if not matches:
        raise unknown_table(name, tables)
    if len(matches) > 1:
        raise UnknownName(f"{name!r} could mean {listing(matches)}. Give more of the name.")
    return matches[0]


def short_names(names: Iterable[str]) -> Mapping[str, str]:
    """Each full name's shortest suffix that names it alone and is more than an index."""
    return _short_names(tuple(names))


@lru_cache(maxsize=4)  # Each frame of a dashboard asks several times.
def _short_names(names: tuple[str, ...]) -> Mapping[str, str]:
    users: dict[str, int] = {}
    for name in names:
        for suffix in suffixes(name):
            users[suffix] = users.get(suffix, 0) + 1
    return {
        name: next((s for s in suffixes(name) if users[s] == 1 and not s.isdigit()), name)
        for name in names
    }


def moment(when: float | None = None) -> str:
    """A Unix time, or the present, in this machine's zone."""
    return time.strftime("%Y-%m-%d at %H:%M:%S %Z", time.localtime(when))


_MOST_BYTES = 1e15
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_bytes(size: str | int | float, argument: str) -> int:
    """Bytes from a number, or from text such as "500MB" (10^6) or "2GiB" (2^30)."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match is None:
        raise ValueError(f'{argument}={size!r} is not a size. Give bytes, or text such as "500MB".')
    number, unit, binary = match.groups("")
    if (nbytes := float(number) * (1024 if binary else 1000) ** _UNITS[unit]) > _MOST_BYTES:
        raise ValueError(
            f'{argument}={clipped(repr(size), 40)} is too large. Give "1000TB" or less.'
        )
    return int(nbytes)


def format_bytes(size: float) -> str:
    """Such as `1.5 MB`, in powers of 1000."""
    for unit in ("B", "KB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


KINDS = (
    *("non_finite", "not_learning", "out_of_range", "exploding", "vanishing", "precision"),
    *("overwritten", "ids_differ", "feature_differs", "learning_differs", "lost_bits"),
    *("fields_overlap", "same_batches", "shift", "untrained_served"),
    *("moved_without_lookup", "hot_row", "collision_overflow", "collisions", "collapse"),
    *("replicas_differ", "padding_row", "unused_rows", "unused_dims", "empty_feature", "imbalance"),
    *("duplication", "second_epoch"),
)


def kinds_named(mute: str | Iterable[str]) -> tuple[str, ...]:
    named = (mute,) if isinstance(mute, str) else tuple(mute)
    for kind in named:
        if kind not in KINDS:
            raise ValueError(f"{kind!r} is not a kind of finding. Choose from {', '.join(KINDS)}.")
    return named
