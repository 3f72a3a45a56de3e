"""Real notebook servers on the loopback address, and pages of theirs in Chromium."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

PATIENCE = 120
HOSTILE = '<a href="https://example.invalid">x</a><b>y</b></script>%{x}$z$'
_PLACES = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "HOME")
_HEAT = "plot => plot.data?.[0].customdata.flat().reduce((sum, cell) => sum + cell[0], 0)"


def launch(playwright):
    names = ("chromium", "chromium-browser", playwright.chromium.executable_path)
    chromium = next(filter(None, map(shutil.which, names)), None)
    if chromium is None:
        absent = pytest.fail if os.environ.get("CI") else pytest.skip
        absent("The browser test needs Chromium: run `playwright install chromium`.")
    # A host's own pages may ask for fonts or news elsewhere, and get no further than this.
    only_here = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    return playwright.chromium.launch(executable_path=chromium, args=[only_here])


@contextmanager
def server(folder, *command):
    """Runs `python -m <command>`, with `{port}` filled in. Yields its address once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {**os.environ, **{name: str(folder / name) for name in _PLACES}}
    environment["MARIMO_SKIP_UPDATE_CHECK"] = "1"
    words = [sys.executable, "-m", *(word.format(port=port) for word in command)]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + PATIENCE
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"{command[0]} did not start:\n{(folder / 'log').read_text()}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/"
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def write_notebook(path, cells):
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python"}
    nbformat.write(notebook, path)


class Page:
    """A page that records errors, and requests to other hosts."""

    def __init__(self, browser, url, path, size=(1200, 1500)):
        self.problems = []
        self.page = page = browser.new_page(viewport={"width": size[0], "height": size[1]})
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: self.problems.append(f"{error}\n{error.stack}"))
        page.on("console", self._logged)
        local = (url, url.replace("http", "ws"), "blob:", "data:")
        page.on("request", lambda r: r.url.startswith(local) or self.problems.append(r.url))
        page.goto(url + path)

    def _logged(self, message):
        # A host's own requests for files that may not exist are not our concern.
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.problems.append(message.text)

    def own_problems(self):
        """Those of the dashboard's code, which hosts load from a blob or a file of marimo's."""
        said = self.page.get_by_text("The dashboard could not draw").all_text_contents()
        return said + [p for p in self.problems if "blob:" in p or "/@file/" in p]

    def until(self, condition):
        self.page.wait_for_function(condition, polling=100)

    def drag(self, chart, start, end):
        """Between two points of the chart's area, in pixels."""
        area = self.page.locator(f"{chart} .nsewdrag")
        ends = [dict(zip("xy", point, strict=True)) for point in (start, end)]
        area.drag_to(area, source_position=ends[0], target_position=ends[1], force=True, steps=4)

    def is_in_sight(self, selector, share=1):
        """Whether at least this share of it is on the screen, and not scrolled out of a box."""
        return share - 0.01 <= self.page.locator(selector).first.evaluate(
            """node => new Promise(done =>
                new IntersectionObserver(([seen]) => done(seen.intersectionRatio)).observe(node))"""
        )

    def until_heatmap(self, lookups):
        """Waits for one with so many lookups, and returns its picture."""
        plot, deadline = self.page.locator(".rv-heatmap .js-plotly-plot"), time.time() + PATIENCE
        while (found := plot.first.evaluate(_HEAT)) != lookups:
            assert time.time() < deadline, found
            self.page.wait_for_timeout(100)
        return plot.locator(".hm image").first.get_attribute("href")


class Lab(Page):
    """A notebook that is open in JupyterLab or in Notebook 7, with its kernel ready."""

    def __init__(self, browser, url, path, folder, **options):
        super().__init__(browser, url, path, **options)
        self.folder = folder
        self.until(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
            " === 'idle'"
        )

    def command(self, name, **arguments):
        self.page.evaluate(f"void jupyterapp.commands.execute({name!r}, {json.dumps(arguments)})")

    def run(self, index):
        self.page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {index}")
        self.command("notebook:run-cell")

    def busy(self):
        return "*" in "".join(self.page.locator(".jp-InputPrompt").all_text_contents())


@contextmanager
def jupyter(browser, folder):
    """Starts JupyterLab, which serves Notebook 7 too. Yields a function that opens given cells."""
    token = secrets.token_hex()
    command = [
        *("jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port={port}"),
        *("--expose-app-in-browser", "--JupyterNotebookApp.expose_app_in_browser=True"),
        *(f"--IdentityProvider.token={token}", "--LabApp.extension_manager=readonly"),
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]

    def open_notebook(name, *cells, at="doc/workspaces/{name}/tree", **options):
        if cells:
            write_notebook(folder / f"{name}.ipynb", cells)
        path = f"{at.format(name=name)}/{name}.ipynb?token={token}"
        return Lab(browser, url, path, folder, **options)

    with server(folder, *command) as url:
        yield open_notebook
