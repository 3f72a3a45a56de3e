"""Whether a word on the magic's line is a path or a Python expression."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.utils.text import DollarFormatter
from recviz._ext._arguments import evaluate

from recviz.run._store._locate import locate

# IPython's $name or {name}, or a slash before any bracket. A word with quotes is Python.
_PATH = re.compile(r"""(?:[$~{]|[^"'(\[]*/)[^"']*|\.\.?""")


def _literal(word: str, namespace: dict[str, Any]) -> str | None:
    """The path that `word` spells, if it can only be one."""
    if not _PATH.fullmatch(word):
        return None
    try:
        return word if os.path.exists(word) else DollarFormatter().vformat(word, [], namespace)
    except Exception as error:
        raise UsageError(
            f"%recviz could not fill in `{word}` ({type(error).__name__}: {error}). "
            "Define its variables first, or put the path in quotes."
        ) from error


def _holds_a_run(word: str) -> bool:
    """Or is empty. Any other folder may be the user's package of the same name as their model."""
    with suppress(OSError, ValueError):
        return not os.listdir(word) or bool(locate(Path(word)))
    return False


def source(word: str, namespace: dict[str, Any]) -> object:
    """What `word` names. A bare name is a path only if a run is there, so that typos fail."""
    if path := _literal(word, namespace):
        return path
    try:
        return evaluate(word, namespace, f" To wait for a job's log there, write `./{word}`.")
    except UsageError:
        if _holds_a_run(word):
            return Path(word)
        raise


def directory(word: str, namespace: dict[str, Any]) -> str | os.PathLike[str]:
    """A path, which `word` spells or evaluates to."""
    if path := _literal(word, namespace):
        return path
    plain = re.fullmatch(r"[\w.-]+", word)
    try:
        value = evaluate(word, namespace)
    except UsageError:
        if not plain:
            raise
        return word
    return word if plain and not isinstance(value, (str, os.PathLike)) else value
