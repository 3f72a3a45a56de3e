"""Sizes in bytes, as users type them."""

from __future__ import annotations

import re

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_bytes(size: str | int | float, argument: str) -> int:
    """Bytes from a number, or from text such as "500MB" (10^6) or "2GiB" (2^30)."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match is None:
        raise ValueError(f'{argument}={size!r} is not a size. Give bytes, or text such as "500MB".')
    number, unit, binary = match.groups("")
    return int(float(number) * (1024 if binary else 1000) ** _UNITS[unit])


def format_bytes(size: float) -> str:
    """Such as `1.5 MB`, in powers of 1000."""
    for unit in ("B", "KB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
