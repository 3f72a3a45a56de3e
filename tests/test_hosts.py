"""The heatmap moves in hosts other than JupyterLab, while one cell runs."""

import textwrap

import hosts
import pytest

pytestmark = pytest.mark.browser

SHOW = """
import pathlib, time, torch, recviz
model = torch.nn.Embedding(2000, 4)
tracker = recviz.track(model, labels={"embedding": [f"Thing {row}" for row in range(2000)]})
tracker.show()
"""
TRAIN = """
for gate, ids in (("first", torch.arange(1500)), ("second", torch.arange(400)), ("end", None)):
    while not pathlib.Path(gate).exists():
        time.sleep(0.05)
    if ids is not None:
        model(ids)
"""
MARIMO = f"""
import marimo
app = marimo.App()

@app.cell
def _():
{textwrap.indent(SHOW + TRAIN, "    ")}
    tracker
    return (tracker,)

@app.cell
def _(tracker):
    tracker.snapshot()
    return
"""


def moves_and_answers(host, folder, while_busy):
    page = host.page
    page.get_by_text("Waiting for the first step").wait_for()
    (folder / "first").touch()
    before = host.until_heatmap(1500)
    (folder / "second").touch()
    assert host.until_heatmap(1900) != before
    page.get_by_placeholder("Find a row").fill("thing 1")
    whole = page.get_by_text("1,111 rows matching")
    (whole if while_busy else page.get_by_text("only when no cell is running")).wait_for()
    (folder / "end").touch()
    return whole


def test_notebook_7(open_notebook):
    host = open_notebook("seven", SHOW + TRAIN, at="notebooks")
    host.command("notebook:run-all-cells")
    moves_and_answers(host, host.folder, while_busy=True)
    assert not host.page.locator(".jp-RenderedImage img").is_visible()
    assert host.own_problems() == []
    host.page.close()


def test_voila_with_progressive_rendering(chromium, tmp_path):
    # Voila shows a cell's output when that cell ends.
    hosts.write_notebook(tmp_path / "app.ipynb", [SHOW, TRAIN])
    options = "--no-browser", "--Voila.ip=127.0.0.1", "--progressive_rendering=True"
    with hosts.server(tmp_path, "voila", "app.ipynb", "--port={port}", *options) as url:
        host = hosts.Page(chromium, url, "")
        moves_and_answers(host, tmp_path, while_busy=False).wait_for()
        assert not host.page.locator(".jp-RenderedImage img").is_visible()
        assert host.own_problems() == []
        host.page.close()


def test_marimo(chromium, tmp_path):
    (tmp_path / "app.py").write_text(MARIMO)
    options = "--headless", "--host=127.0.0.1", "--port={port}"
    with hosts.server(tmp_path, "marimo", "run", "app.py", *options) as url:
        host = hosts.Page(chromium, url, "")
        page = host.page
        moves_and_answers(host, tmp_path, while_busy=False)
        page.locator(".rv-status", has_text="snapshot").wait_for()
        live = page.locator(".recviz").first
        live.get_by_placeholder("Find a row").fill("1,999")
        live.locator(".rv-selected tbody tr").click()
        live.locator(".rv-neighbours tbody tr").first.wait_for()
        # plotly's own style stacks its layers, and must reach into marimo's shadow root.
        layer = live.locator(".rv-heatmap .main-svg").first
        assert layer.evaluate("svg => getComputedStyle(svg).position") == "absolute"
        assert page.locator(".recviz").count() == 2
        assert host.own_problems() == []
        page.close()


def test_marimos_editor_keeps_the_style_after_a_reload(chromium, tmp_path):
    (tmp_path / "app.py").write_text(MARIMO)
    for gate in ("first", "second", "end"):
        (tmp_path / gate).touch()
    (tmp_path / ".marimo.toml").write_text("[runtime]\nauto_instantiate = true\n")
    options = "--headless", "--host=127.0.0.1", "--port={port}", "--no-token"
    with hosts.server(tmp_path, "marimo", "edit", "app.py", *options) as url:
        host = hosts.Page(chromium, url, "")
        host.page.locator(".rv-status", has_text="snapshot").wait_for()
        host.page.reload()
        cell = host.page.locator(".rv-overview td").nth(1)
        assert cell.evaluate("cell => getComputedStyle(cell).paddingLeft") == "8px"
        host.page.close()
