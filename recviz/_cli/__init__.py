"""The `recviz` command. It imports only what the chosen subcommand needs."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import recviz
from recviz._cli import _commands
from recviz._names import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message).rstrip('.')}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("recviz", description="See what a model's embedding tables are doing.")
    parser.add_argument("--version", action="version", version=f"recviz {recviz.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    run = command("run", "Track a training script that was not changed.")
    run.epilog = "On several ranks: torchrun ... -m recviz run train.py ARGS"
    run.add_argument("--log-dir", metavar="DIR", help="a path or URL; by default runs/recviz/NAME")
    run.add_argument("--model", metavar="CLASS", help="track only models of this class")
    run.add_argument(
        "--skip", metavar="NAME", action="append", default=[], help="leave a table out"
    )
    run.add_argument(
        "--functional", action="store_true", help="also count F.embedding and weight[ids]"
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    run.add_argument("script", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER)

    report = command("report", "Print a saved run or a job's log, or write it as a page.")
    report.add_argument("path", metavar="PATH", help="a path or a URL")

    profile = command("profile", "Count a log of ids as if a model were trained on it.")
    profile.add_argument(
        "files", metavar="FILES", nargs="+", help="Parquet, Arrow, CSV or JSON lines"
    )
    profile.add_argument(
        "--features", metavar="A,B", required=True, help="columns of ids; B=A puts B in the table A"
    )
    profile.add_argument("--time", metavar="COLUMN", help="take lines in this column's order")
    profile.add_argument("--time-format", metavar="FORMAT", help="as for strptime")
    profile.add_argument("--separator", metavar="S", help="between a CSV's columns")
    profile.add_argument("--columns", metavar="A,B", help="names for a CSV that has no header")
    profile.add_argument(
        "--list-separator", metavar="S", action="append", help="between a cell's ids, or COLUMN=S"
    )
    profile.add_argument(
        "--batch-size", metavar="N", type=int, default=1024, help="lines in a step"
    )
    profile.add_argument("--out", metavar="DIR", help="save the run there")

    diff = command("diff", "Compare the tables of two checkpoints.")
    for name in ("before", "after"):
        diff.add_argument(
            name, metavar=name.upper(), help="a .safetensors or .pt file, or a folder"
        )
    diff.add_argument("--tables", metavar="A,B", help="compare these matrices alone")
    diff.add_argument("--allow-pickle", action="store_true", help="trust the files to run code")
    diff.add_argument("--rows", metavar="N", type=int, help="list the rows that moved most")
    diff.add_argument(
        "--labels", metavar="TABLE=FILE", action="append", default=[], help="names for its rows"
    )
    diff.add_argument(
        "--label-columns", metavar="A,B", default="row,label", help="that file's rows and names"
    )

    for subcommand in (run, profile, diff):
        subcommand.add_argument(
            "--memory", metavar="SIZE", default="1GB", help="the most to hold: 1GB"
        )
    for subcommand in (report, profile, diff):
        subcommand.add_argument("--html", metavar="FILE", help="write the dashboard as one file")
        subcommand.add_argument("--json", action="store_true", help="print JSON in place of text")
    for subcommand in (report, profile):
        subcommand.add_argument(
            "--fail-on", choices=("error", "warning"), help="exit with 1 on a finding this grave"
        )
        subcommand.add_argument("--baseline", metavar="GOOD", help="a good run to judge it by")
    for subcommand in (run, report, profile):
        subcommand.add_argument(
            "--mute",
            metavar="KIND",
            action="append",
            default=[],
            help="leave out a kind of finding",
        )
    return parser


def _in_flags(message: str, options: argparse.Namespace) -> str:
    """On one line, with the flags that stand for the functions' arguments."""
    for name in vars(options).keys() - {"before", "after", "path", "files", "script"}:
        flag = f"--{name.replace('_', '-')}"
        message = re.sub(rf"`{name}`|\b{name}=True", flag, message)
        message = re.sub(rf"\b{name}=", f"{flag} ", message)
    return printable(" ".join(message.split()))


@contextmanager
def _refusals(options: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # As when it is piped to `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"recviz {options.command}: {_in_flags(str(error), options)}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.command == "run":
        from recviz._cli._run import Launch

        with _refusals(options):
            launch = Launch(options)
        launch.run()
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a name's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    with _refusals(options), warnings.catch_warnings():
        warnings.simplefilter("ignore", recviz.RecvizWarning)  # They are printed as notes.
        return int(getattr(_commands, options.command)(options))
