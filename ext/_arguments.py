"""What the words on the magic's line mean: options, Python expressions, or a path."""

from __future__ import annotations

import os
import re
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from keyword import iskeyword
from pathlib import Path
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.utils.text import DollarFormatter

from recviz.store._logs import locate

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


_PIECE = re.compile(r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | . """, re.VERBOSE)


class _LineParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%recviz: {message}. Run `%recviz?` for help.")


def _words(line: str) -> list[str]:
    """Split at spaces outside quotes and brackets, up to any comment."""
    words, depth = [""], 0
    for piece in _PIECE.findall(line):
        if piece == "#":
            break
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece.isspace() and not depth:
            words.append("")
        else:
            words[-1] += piece
    return [word for word in words if word]


def _unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] in "\"'" else word


def _size(word: str) -> int | str:
    return int(word) if word.isdecimal() else _unquoted(word)


def parse(line: str) -> Namespace:
    parser = _LineParser(add_help=False, allow_abbrev=False)
    parser.add_argument("source", nargs="*")
    parser.add_argument("-o", "--output")
    parser.add_argument("--labels", type=_unquoted)
    parser.add_argument("--skip", type=_unquoted, action="append", default=[])
    parser.add_argument("--memory", type=_size)
    parser.add_argument("--watch", type=_unquoted)
    parser.add_argument("--log-dir")
    for name in ("--optimizer", "--fields", "--padding", "--baseline"):
        parser.add_argument(name, type=_unquoted)
    parser.add_argument("--functional", action="store_true")
    parser.add_argument("--mute", type=_unquoted, action="append", default=[])
    # Not for users: what `%%recviz` is rewritten to.
    parser.add_argument("--this-cell", action="store_true")
    arguments = parser.parse_args(_words(line))
    arguments.source = " ".join(arguments.source)
    name = arguments.output
    if name is not None and (not name.isidentifier() or iskeyword(name)):
        parser.error(f"-o needs a variable name, not {name!r}")
    return arguments


def evaluate(expression: str, namespace: dict[str, Any], hint: str = "") -> Any:
    try:
        return eval(expression, namespace)
    except Exception as error:
        raise UsageError(
            f"%recviz could not evaluate `{expression}` ({type(error).__name__}: {error}). "
            f"Give a Python expression, and define its variables first.{hint}"
        ) from error
