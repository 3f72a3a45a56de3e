"""The guides' code runs as it stands, and every link in the repository leads somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from guides import BLOCK, GUIDES, outputs

import recviz
import recviz.deploy

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_a_guide_prints_what_it_shows(guide, tmp_path):
    def words(text):
        """Numbers may differ between machines."""
        return re.sub(r"-?\d[\d,.e+-]*", "0", text).split()

    pairs = outputs(guide, tmp_path)
    assert pairs and all(words(shown) == words(printed) != [] for shown, printed in pairs), pairs


def test_links_lead_to_files():
    """`make docs` checks the site. These are the same links as GitHub and Jupyter follow them."""
    texts = {
        path: BLOCK.sub("", path.read_text("utf-8"))
        for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    }
    for path in ROOT.glob("notebooks/*.ipynb"):
        cells = json.loads(path.read_text("utf-8"))["cells"]
        texts[path] = "".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    links = [
        (path, link)
        for path, text in texts.items()
        for link in re.findall(r"\]\(([^)#:]+)[)#]", text)
    ]
    assert (
        links
        and [(path.name, link) for path, link in links if not (path.parent / link).exists()] == []
    )


def test_the_reference_has_every_public_name():
    pages = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/reference/*.md"))
    names = [f"{m.__name__}.{name}" for m in (recviz, recviz.deploy) for name in m.__all__]
    assert [name for name in names if f"::: {name}\n" not in pages] == []


NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def cells_of(path):
    return ["".join(cell["source"]) for cell in json.loads(path.read_text("utf-8"))["cells"]]


def test_notebooks_are_numbered_and_begin_and_end_alike():
    assert [int(path.name[:2]) for path in NOTEBOOKS] == list(range(1, len(NOTEBOOKS) + 1))
    assert len({cells_of(path)[1] for path in NOTEBOOKS}) == 1
    assert all(cells_of(path)[-1].startswith("## On your own model") for path in NOTEBOOKS)


def test_the_first_cell_sets_up_a_machine_that_has_only_the_notebook(tmp_path):
    """As Colab does. pip checks the requirements against this environment, and installs none."""
    shutil.copytree(ROOT / "notebooks", (source := tmp_path / "source") / "notebooks")
    for name in ("recviz", "ext"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.pyc", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    git = "git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm Copy"
    subprocess.run(git, shell=True, cwd=source, check=True)
    script = f"""
import sys, IPython
sys.modules["google.colab"] = sys
sys.path.insert(0, "")
shell = IPython.InteractiveShell.instance()
for cell in [{cells_of(NOTEBOOKS[0])[1]!r}] * 2 + ["import grocery_model; print('ready')"]:
    shell.run_cell(cell).raise_error()
"""
    pip = {"PIP_DRY_RUN": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=f"{source}\n",
        cwd=tmp_path,
        env={**os.environ, **pip, "IPYTHONDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("ready\n") and "Error" not in done.stdout, done.stdout + done.stderr
