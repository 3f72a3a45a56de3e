"""`Run.to_html`, and the file in Chromium."""

import os
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest
import simulated
import torch
from test_browser import HOSTILE, PATIENCE, launch
from torch import nn

import recviz

TABLE = "</script><i>t<!--"
FEATURE = "<img src=x></script>f"


@contextmanager
def opened(path):
    """The page, which must log no error and ask for nothing but itself."""
    from playwright import sync_api

    problems = []
    with sync_api.sync_playwright() as playwright:
        page = launch(playwright).new_page(viewport={"width": 1100, "height": 900})
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        own = (path.as_uri(), "blob:", "data:")
        page.on("request", lambda r: r.url.startswith(own) or problems.append(r.url))
        page.goto(path.as_uri())
        yield page
    assert problems == []


@pytest.mark.browser
def test_the_file_is_the_whole_dashboard_and_names_stay_text(tmp_path):
    model = nn.ModuleDict({TABLE: nn.Embedding(16, 2)})
    for rank in (0, 2):
        ids = torch.zeros(3 + rank, dtype=torch.long)
        part = simulated.logged(
            model, lambda _, ids=ids: model[TABLE](ids), labels={TABLE: [HOSTILE]}
        )
        part.manifest["features"][0]["name"], part.manifest["notes"] = FEATURE, [HOSTILE]
        simulated.write(tmp_path / "log", part, rank, 3, "finished")
    recviz.load(tmp_path / "log").to_html(tmp_path / "run.html")

    with opened(tmp_path / "run.html") as page:
        page.locator(".rv-heatmap .hm image").wait_for()
        assert page.locator(".rv-overview td").first.text_content() == TABLE
        assert page.locator(".rv-hottest td.rv-words").text_content() == HOSTILE
        notes = page.locator(".rv-notes div").all_text_contents()
        assert notes[0].startswith("Rank 1: missing") and HOSTILE in notes

        def plotted(chart):
            page.locator(f".{chart} .point").first.wait_for()
            return page.locator(f".{chart} .rv-plot").evaluate("p => p.data.map(t => [t.x, t.y])")

        tabs = page.locator(".rv-tabs")
        tabs.get_by_text("Strides").click()
        assert plotted("rv-spread") == [[[0, 2], [3, 5]]]
        assert (
            page.locator(".rv-stage .rv-title").last.text_content()
            == f"Strides of {FEATURE} per rank"
        )
        assert page.locator("main :is(i, b, img, script, a[href*=example])").count() == 0
        tabs.get_by_text("Drift").click()
        page.locator(".rv-scatter .trace:last-child .point").first.hover(force=True)
        assert page.locator(".hovertext").text_content().startswith(HOSTILE)
        tabs.get_by_text("Ranks").click()
        loads = [[[0, 2], [3, 5]], [[], []], [[1], [0]]]
        assert plotted("rv-load") == plotted("rv-table-load") == loads
        assert page.locator(".rv-ranks td").all_text_contents()[:2] == ["1", "missing"]
        assert page.locator(".rv-print").first.text_content() == "Rank 2 has 1.25× the mean."
        assert page.locator("main :is(i, b, img, script, a[href*=example])").count() == 0

        assert page.locator(".rv-dark").count() == 0
        page.emulate_media(color_scheme="dark")
        page.locator(".recviz.rv-dark").wait_for()


def test_it_stays_under_8_mb_with_more_than_would_fit(tmp_path):
    random = np.random.default_rng(0)
    model = nn.Embedding(3000, 1)
    labels = [random.bytes(50).hex() for _ in range(3000)]
    with recviz.track(model, labels={"embedding": labels}) as tracker:
        for _ in range(128):
            model(torch.from_numpy(random.integers(0, 3000, 100)))
    manifest, frames = simulated.saved(tracker.snapshot())
    (table,) = manifest["tables"]
    cells = pl.DataFrame({"step": range(0, 128, table["heat_steps"])}).join(
        pl.DataFrame({"row": range(0, 3000, table["heat_rows"])}), how="cross"
    )
    heat, names = frames["heat"].schema, pl.DataFrame({"table": [f"t{i}" for i in range(150)]})
    frames = {
        group: names.join(
            frame.drop("table", strict=False), how="cross", maintain_order="left_right"
        )
        for group, frame in (frames | {"heat": cells}).items()
    }
    noise = random.integers(0, 2**32, frames["heat"].height)
    frames["heat"] = frames["heat"].with_columns(lookups=noise).cast(heat)
    manifest |= {"tables": [table | {"name": name} for name in names["table"]], "features": []}
    simulated.loaded(manifest, frames).to_html(tmp_path / "run.html")
    assert 4_000_000 < (tmp_path / "run.html").stat().st_size < 8_000_000


def test_a_failed_write_keeps_the_earlier_file(tmp_path, monkeypatch):
    run, path = simulated.run(2), tmp_path / "new" / "run.html"
    run.to_html(str(path))
    before = path.read_bytes()

    def fill_the_disk(descriptor):
        os.ftruncate(descriptor, 4)
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        run.to_html(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    with pytest.raises(IsADirectoryError, match="Give a file"):
        run.to_html(tmp_path)
