"""The bar of `profile` and `diff`, in fresh interpreters, since tqdm picks its kind on import."""

import subprocess
import sys

import nbformat
import pytest
from nbconvert.preprocessors import ExecutePreprocessor

WORK = """
import polars as pl, recviz, torch
from recviz import _progress
_progress._DELAY = 0

def work(**options):
    recviz.profile(pl.DataFrame({"item": range(500)}), "item", **options)
    recviz.diff(torch.nn.Embedding(100, 4), torch.nn.Embedding(100, 4), **options)
"""
STREAMS = """
import contextlib, io

for terminal, progress in (True, True), (True, False), (False, True):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})()
    with contextlib.redirect_stderr(stream):
        work(progress=progress)
    print(ascii(stream.getvalue()))
"""


@pytest.fixture(autouse=True)
def every_update_is_drawn(monkeypatch):
    monkeypatch.setenv("TQDM_MININTERVAL", "0")


def test_a_terminal_gets_bars_that_reach_their_end_and_a_pipe_gets_none():
    printed = subprocess.check_output([sys.executable, "-c", WORK + STREAMS], text=True)
    terminal, turned_off, pipe = printed.splitlines()
    assert "Counting: 100%" in terminal and "500/500" in terminal
    assert "Comparing: 100%" in terminal and "400/400" in terminal
    assert turned_off == pipe == "''"


def test_a_notebook_gets_a_widget_for_each():
    cells = [nbformat.v4.new_code_cell(code) for code in (WORK, "work()", "work(progress=False)")]
    notebook, _ = ExecutePreprocessor().preprocess(nbformat.v4.new_notebook(cells=cells))
    _, shown, turned_off = (cell.outputs for cell in notebook.cells)
    assert [bar.data["text/plain"].split(":")[0] for bar in shown] == ["Counting", "Comparing"]
    assert all("application/vnd.jupyter.widget-view+json" in bar.data for bar in shown)
    assert turned_off == []
