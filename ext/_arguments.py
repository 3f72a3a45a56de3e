"""The magic's command line, whose words may be Python expressions."""

from __future__ import annotations

import re
from argparse import ArgumentParser, Namespace
from keyword import iskeyword
from typing import Any, NoReturn

from IPython.core.error import UsageError

_PIECE = re.compile(r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | . """, re.VERBOSE)


class _Parser(ArgumentParser):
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
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("source", nargs="*")
    parser.add_argument("-o", "--output")
    parser.add_argument("--labels", type=_unquoted)
    parser.add_argument("--skip", type=_unquoted, action="append", default=[])
    parser.add_argument("--memory", type=_size)
    parser.add_argument("--watch", type=_unquoted)
    parser.add_argument("--log-dir")
    for name in ("--optimizer", "--fields", "--padding"):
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
