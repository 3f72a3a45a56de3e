"""The bar that long work shows, in a terminal or a notebook."""

from __future__ import annotations

import sys
import warnings
from typing import Any

# Seconds. Work that is over sooner shows nothing.
_DELAY = 1.0


def progress_bar(shown: bool, what: str, total: int | None, unit: str) -> Any:
    """A context manager with `update(amount)`. A pipe or a file gets no bar."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm

    in_notebook = any(kind.__name__ == "tqdm_notebook" for kind in tqdm.__mro__)
    seen = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
    options = dict(unit=unit, unit_scale=total is None or total >= 1000, delay=_DELAY, leave=False)
    return tqdm(desc=what, total=total, disable=not (shown and seen), **options)
