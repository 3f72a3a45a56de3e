"""A lookup travels one way, from capture to widget, and so do imports."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import recviz

PACKAGE = Path(recviz.__file__).parent
TORCH = ("torch", "torchrec", "fbgemm_gpu", "recviz.capture", "recviz.sparse", "recviz.deploy")
DISPLAY = ("plotly", "ipywidgets", "anywidget", "IPython", "recviz.plots", "recviz.widgets")
FORBIDDEN = {
    "capture": (*DISPLAY, "polars", "recviz.sparse", "recviz.deploy"),
    "run": (*TORCH, *DISPLAY),
    "plots": (*TORCH, "recviz.widgets"),
    "widgets": TORCH,
    "sparse": (*DISPLAY, "recviz.capture", "recviz.deploy"),
    "deploy": DISPLAY,
}


def imported_on_load(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", FORBIDDEN)
def test_import_directions(part):
    imports = [
        (path.name, name)
        for path in (PACKAGE / part).rglob("*.py")
        for name in imported_on_load(path)
    ]
    assert imports
    assert [
        entry
        for entry in imports
        if f"{entry[1]}.".startswith(tuple(f"{f}." for f in FORBIDDEN[part]))
    ] == []


def test_recording_a_plain_model_loads_only_torch_and_numpy():
    script = """
import sys, torch, recviz
model = torch.nn.Embedding(4, 2)
with recviz.track(model):
    for _ in range(5):
        model(torch.tensor([1]))
print(sorted({"polars", "plotly", "torchrec", "fbgemm_gpu", "IPython"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
