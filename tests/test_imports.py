"""A lookup travels one way, from the model to the widget, and so do imports."""

import ast
import graphlib
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import recviz

PACKAGE = Path(recviz.__file__).parent
TORCH = ("torch", "torchrec", "fbgemm_gpu")
DISPLAY = ("plotly", "PIL", "ipywidgets", "anywidget", "IPython")
# The parts that each part may import, and the libraries that it may not.
LAYERS = {
    "count": ((), (*TORCH, *DISPLAY, "polars")),
    "model": (("count",), (*DISPLAY, "polars")),
    "tracker": (("count", "model", "store"), (*DISPLAY, "polars")),
    "deltas": (("count", "model"), (*DISPLAY, "polars")),
    "store": (("count",), (*TORCH, *DISPLAY)),
    "analysis": (("count", "store"), (*TORCH, *DISPLAY)),
    "view": (("count", "store", "analysis"), TORCH),
    "offline": (("count", "model", "tracker", "store", "analysis"), DISPLAY),
    "callbacks": (("model", "tracker"), (*DISPLAY, "polars")),
    "_cli": ((), (*TORCH, *DISPLAY, "polars", "numpy")),
    "sparse": ((), DISPLAY),
    "deploy": (("count", "model", "deltas", "analysis", "view", "sparse"), DISPLAY),
}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", LAYERS)
def test_import_directions(part):
    below, libraries = LAYERS[part]
    others = [f"recviz.{other}" for other in LAYERS if other not in (part, *below)]
    forbidden = tuple(f"{name}." for name in (*others, *libraries))
    imports = [
        (path.name, name)
        for path in (PACKAGE / part).rglob("*.py")
        for name in imported(ast.parse(path.read_text()).body)
    ]
    assert imports
    assert [entry for entry in imports if f"{entry[1]}.".startswith(forbidden)] == []


def test_no_files_import_each_other_in_a_circle_even_inside_functions():
    files = {
        ".".join(("recviz", *path.relative_to(PACKAGE).with_suffix("").parts)): path
        for path in PACKAGE.rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    needs = {}
    for name, path in files.items():
        names = imported(ast.walk(ast.parse(path.read_text())))
        needs[name] = {own if own in files else own.rpartition(".")[0] for own in names} - {name}
    assert "recviz.count._summary" in needs["recviz.view._frame"]
    graphlib.TopologicalSorter(needs).prepare()


def test_counting_loads_no_torch():
    script = "import sys, recviz.count._counter, recviz.count._features; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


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


def test_the_gpu_command_needs_only_torch_and_numpy():
    script = """
import sys, unittest
sys.modules.update(dict.fromkeys(["polars", "pyarrow", "pytest", "plotly", "torchrec", "PIL"]))
import gpu
assert unittest.main("test_gpu", exit=False, argv=["", "-k", "moves"]).result.wasSuccessful()
sys.argv[1:] = "--device cpu --rows 500 --batch 4 --steps 2".split()
gpu.main()
"""
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.check_output([sys.executable, "-c", script], env=os.environ | path, text=True)
    assert [line.split(":")[0] for line in said.splitlines()[1:]] == [
        "track",
        "ID_ONLY",
        "EMBEDDING",
    ]


def test_no_two_classes_share_a_name():
    files = [*PACKAGE.rglob("*.py"), *(PACKAGE.parent / "ext").glob("*.py")]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert names["Tracker"] == 1 and [name for name in names if names[name] > 1] == []
