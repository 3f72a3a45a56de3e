"""What the site takes from outside `docs/`: the README, notebooks, docstrings and `--help`."""

from __future__ import annotations

import ast
import re
import subprocess
import sys
from inspect import getdoc
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
COMMANDS = ("run", "report", "profile", "diff")


def on_files(files: Files, config: Any) -> Files:
    for name, page in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    for path in (ROOT / "LICENSE", *ROOT.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, str(path.relative_to(ROOT)), abs_src_path=str(path)))
    return files


def _docstring(found: re.Match[str]) -> str:
    """A module's, less its first paragraph, which is for those who read the code."""
    text = ast.get_docstring(ast.parse((ROOT / found[1]).read_text("utf-8"))) or ""
    return text.split("\n\n", 1)[1]


def _magic(_: re.Match[str]) -> str:
    from recviz._ext.magic import RecvizMagics

    return f"```text\n{getdoc(RecvizMagics.recviz)}\n```".replace("::\n", ":\n")


def _commands(_: re.Match[str]) -> str:
    def text(name: str) -> str:
        return subprocess.check_output([sys.executable, "-m", "recviz", name, "--help"], text=True)

    return "\n".join(f"## `recviz {name}`\n\n```text\n{text(name)}```\n" for name in COMMANDS)


def on_page_markdown(markdown: str, **_: Any) -> str:
    for name, fill in (("docstring (.+?)", _docstring), ("magic", _magic), ("commands", _commands)):
        markdown = re.sub(f"<!-- {name} -->", fill, markdown)
    # In the site, those files lie among the pages, one level further down than in the repository.
    return re.sub(r"\]\(((?:\.\./)*)\.\./(notebooks/|CHANGELOG)", r"](\1\2", markdown)
