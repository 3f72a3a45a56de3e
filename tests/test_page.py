"""`Run.to_html`, and the file in Chromium."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from importlib.resources import files

import numpy as np
import polars as pl
import pytest
import simulated
import torch
from hosts import HOSTILE, Page, write_notebook
from shell import eventually
from torch import nn

import recviz

TABLE = "</script><i>t<!--"
FEATURE = "<img src=x></script>f"


@contextmanager
def opened(chromium, path, size=(1100, 900)):
    """The file, which must log no error and ask for nothing but itself."""
    file = Page(chromium, path.as_uri(), "", size)
    yield file
    file.page.close()
    assert file.problems == []


@pytest.mark.browser
def test_the_file_is_the_whole_dashboard_and_names_stay_text(chromium, tmp_path):
    model = nn.ModuleDict({TABLE: nn.Embedding(16, 2)})
    for rank in (0, 2):
        ids = torch.zeros(3 + rank, dtype=torch.long)
        part = simulated.logged(
            model, lambda _, ids=ids: model[TABLE](ids), labels={TABLE: [HOSTILE]}
        )
        part.manifest["features"][0]["name"], part.manifest["notes"] = FEATURE, [HOSTILE]
        simulated.write(tmp_path / "log", part, rank, 3, "finished")
    recviz.load(tmp_path / "log").to_html(tmp_path / "run.html")

    with opened(chromium, tmp_path / "run.html") as file:
        page = file.page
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


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """A file of a run in which one of a table's two features is empty, and two rows are NaN."""
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

    config = EmbeddingBagConfig(1000, 2, "product", feature_names=["product", "history"])
    model = nn.ModuleDict({"bags": EmbeddingBagCollection([config]), "ad": nn.Embedding(10**6, 1)})
    weights, broken = model["bags"].embedding_bags["product"].weight.data, model["ad"].weight.data
    lengths = torch.tensor([1] * 1000 + [0] * 1000)
    with recviz.track(model, labels={"product": ["İSTANBUL", "Łódź"]}) as tracker:
        for _ in range(16):
            model["bags"](
                KeyedJaggedTensor(config.feature_names, torch.arange(1000), None, lengths)
            )
            model["ad"](torch.arange(1000, 1300))
            tracker.step()
        weights[0, 0] += 1.26486
        broken[[1024, 1200]] = torch.nan
    path = tmp_path_factory.mktemp("page") / "faulty.html"
    tracker.snapshot().to_html(path)
    return path


@pytest.mark.browser
def test_findings_lead_to_their_evidence_on_a_small_screen(chromium, faulty):
    with opened(chromium, faulty, (1366, 768)) as file:
        page = file.page
        assert page.locator(".rv-overview tbody tr").all_inner_texts()[0].endswith("1.26")
        assert "0.03%" in page.locator(".rv-overview tbody tr").last.text_content()
        page.locator(".rv-finding", has_text="'history'").click()
        assert drawn(page, "rv-emptyShare")[0][0]["y"][0] == 1
        assert page.locator(".rv-lead select").input_value() == "history"
        page.locator(".rv-finding", has_text="NaN").click()
        page.get_by_text("2 rows with NaN or infinite values", exact=True).wait_for()
        assert page.locator(".rv-selected td:first-child").all_text_contents() == ["1024", "1200"]
        eventually(lambda: file.is_in_sight(".rv-selected"))
        page.get_by_placeholder("Find a row").fill("1,024")
        page.get_by_text("1 row matching “1,024”").wait_for()

        page.locator(".recviz select").select_option("product")
        page.locator(".rv-map .point").first.wait_for(state="attached")
        arrows = page.locator(".rv-map .rv-plot").evaluate("plot => plot.data[0].marker.size")
        assert sum(map(bool, arrows)) == 1
        page.get_by_placeholder("Find a row").fill("istanbul")
        page.get_by_text("1 row matching “istanbul”").wait_for()
        page.get_by_placeholder("Find a row").fill("lodz")
        page.get_by_text("1 row matching “lodz”").wait_for()
        page.locator(".rv-tabs").get_by_text("Accessed rows").click()
        page.evaluate("scrollTo(0, 0)")
        page.locator(".rv-hottest tbody tr").first.click()
        eventually(lambda: file.is_in_sight(".rv-row"))


@pytest.mark.browser
def test_a_flat_drag_takes_one_band_and_a_double_click_only_undoes_the_zoom(chromium, faulty):
    with opened(chromium, faulty) as file:
        page = file.page
        page.locator(".rv-heatmap .hm image").wait_for()
        summary, plot = page.locator(".rv-summary").first, page.locator(".rv-heatmap .rv-plot")
        file.drag(".rv-heatmap", (20, 1), (300, 1))
        chosen = summary.filter(has_text="with ids 0–7,").text_content()
        for tool in ("Zoom", "Box Select"):
            plot.locator(".modebar-btn[data-title=Zoom]").click(force=True)
            file.drag(".rv-heatmap", (60, 40), (200, 140))
            eventually(lambda: plot.evaluate("plot => plot._fullLayout.xaxis.range[0] > 0"))
            plot.locator(f".modebar-btn[data-title='{tool}']").click(force=True)
            page.wait_for_timeout(500)  # Any sooner, the first click would pair with the last.
            plot.locator(".nsewdrag").dblclick(force=True, delay=20)
            eventually(lambda: plot.evaluate("plot => plot._fullLayout.xaxis.range[0] <= 0"))
            page.wait_for_timeout(500)
            assert summary.text_content() == chosen
        assert plot.evaluate("plot => plot._fullLayout.yaxis.range[0]") == 1000
        plot.locator(".nsewdrag").click(force=True)
        summary.filter(has_not_text="ids 0–7,").wait_for()


@pytest.mark.browser
def test_the_keyboard_sorts_and_never_loses_its_place(chromium, faulty):
    with opened(chromium, faulty) as file:
        page = file.page

        def press(*keys):
            for key in keys:
                page.keyboard.press(key)

        page.locator(".rv-hottest tbody tr").first.focus()
        press("ArrowUp", "Enter", "ArrowDown")
        assert page.locator(".rv-hottest tr:focus td").first.text_content() == "49"
        press("End", "Enter")
        page.get_by_text("Row 0: İSTANBUL").wait_for()
        page.get_by_placeholder("Find a row").fill("3")
        page.locator(".rv-selected tbody tr").first.press("Enter")
        for name in ("Close", "Clear", "Mute", "Mute", "Unmute"):
            button = page.get_by_role("button", name=name, exact=True).last
            button.press("Enter")
            page.evaluate("new Promise(done => setTimeout(done, 200))")
            file.until("document.activeElement.matches('.recviz *')")
            assert page.locator(".recviz :focus").is_visible()


@pytest.mark.browser
@pytest.mark.parametrize("width", [400, 720, 900])
def test_labels_and_every_column_can_be_read_in_a_narrow_pane(chromium, tmp_path, width):
    model = nn.ModuleDict({f"a_long_table_name_{at}": nn.Embedding(20_000, 8) for at in range(8)})
    labels = [f"fluid milk white only 1 ga #{1_029_743 + row}" for row in range(20)]
    with recviz.track(model, labels={"a_long_table_name_0": labels}) as tracker:
        model["a_long_table_name_0"](torch.arange(20_000))
        model["a_long_table_name_0"].weight.data[7] *= 1000
    tracker.snapshot().to_html(tmp_path / "run.html")
    with opened(chromium, tmp_path / "run.html", (width, 2000)) as file:
        page, is_whole = file.page, "cell => cell.scrollWidth <= cell.clientWidth"
        assert page.locator(".rv-hottest td.rv-words").first.evaluate(is_whole)
        page.locator(".rv-finding", has_text="Row 7 (fluid").click()
        page.locator(".rv-row .rv-title", has_text="Row 7: fluid").wait_for()
        assert page.locator(".rv-moved td.rv-words").first.evaluate(is_whole)
        page.locator(".rv-row").get_by_text("--watch after %recviz, or watch= in track").wait_for()
        page.locator(".rv-overview .rv-chosen").focus()
        for _ in range(8):
            page.keyboard.press("ArrowRight")
        assert file.is_in_sight(".rv-overview .rv-chosen td:last-child")
        page.get_by_placeholder("Filter tables").fill("zebra")
        page.get_by_text("No table has “zebra” in its name.").wait_for()


def drawn(page, chart):
    page.locator(f".{chart} .trace").first.wait_for(state="attached")
    return page.locator(f".{chart} .rv-plot").evaluate("plot => [plot.data, plot.layout]")


def shown_tabs(page):
    page.locator(".rv-overview tbody tr").first.wait_for()
    return page.locator(".rv-tabs button:visible").all_text_contents()


@pytest.mark.browser
def test_a_shift_leads_to_its_timeline_and_a_profile_shows_times(chromium, tmp_path):
    ids = np.random.default_rng(0).integers(500, size=(2, 200 * 64))
    ids[1, 120 * 64 :] = 7
    days = pl.Series(np.arange(200).repeat(64)).cast(pl.Date)
    frame = pl.DataFrame({"steady": ids[0], HOSTILE: ids[1], "day": days})
    run = recviz.profile(frame, {"item": ["steady", HOSTILE]}, "day", 64)
    run.to_html(tmp_path / "run.html")
    with opened(chromium, tmp_path / "run.html") as file:
        page = file.page
        assert shown_tabs(page) == ["Accessed rows", "Strides", "Timeline", "Sizing", "Cache"]
        page.locator(".rv-finding", has_text="step 120 (1970-05-01)").click()
        traces, layout = drawn(page, "rv-shares")
        wanted = run.timeline().filter(feature=HOSTILE)["top_row_share"].to_list()
        assert traces[1]["y"][:-1] == pytest.approx(wanted, rel=1e-3)
        assert [shape["x0"] for shape in layout["shapes"]] == [120]
        assert page.locator(".rv-shares .xtick").first.text_content() == "1970-02-03"
        assert page.locator(".rv-lead select").input_value() == HOSTILE
        page.locator(".rv-lead select").select_option("steady")
        file.until("!document.querySelector('.rv-shares .rv-plot').layout.shapes?.length")
        assert page.locator("main :is(b, script, a[href*=example])").count() == 0


@pytest.mark.browser
def test_a_profile_shows_the_rows_needed_and_what_hashing_would_cost(chromium, tmp_path):
    ids = np.random.default_rng(0).zipf(1.1, 60_000) % 50_000
    run = recviz.profile(pl.DataFrame({"item": [f"i{id}" for id in ids]}), "item")
    run.save(tmp_path / "run")
    recviz.load(tmp_path / "run").to_html(tmp_path / "run.html")
    served = np.sort(np.bincount(ids))[::-1].cumsum() / len(ids)
    with opened(chromium, tmp_path / "run.html") as file:
        file.page.locator(".rv-tabs").get_by_text("Sizing").click()
        (trace,), _ = drawn(file.page, "rv-served")
        assert trace["y"] == pytest.approx(served[np.array(trace["x"], int) - 1], abs=0.002)
        needed = file.page.locator(".rv-needed tr", has_text="90%").first.locator("td").nth(1)
        assert needed.text_content() == f"{np.searchsorted(served, 0.9) + 1:,}"
        (trace,), _ = drawn(file.page, "rv-displaced")
        hashed = run.collisions("item", trace["x"])["displaced_share"].to_list()
        assert trace["y"] == pytest.approx(hashed, abs=0.02)


@pytest.mark.browser
def test_health_and_two_checkpoints_are_drawn(chromium, tmp_path):
    before = {"item.weight": torch.randn(1, 16) + 0.25 * torch.randn(400, 16)}
    model = nn.ModuleDict({"item": nn.Embedding.from_pretrained(before["item.weight"].clone())})
    with recviz.track(model) as tracker:
        model["item"](torch.arange(400))
    tracker.snapshot().to_html(tmp_path / "run.html")
    with opened(chromium, tmp_path / "run.html") as file:
        file.page.locator(".rv-finding", has_text="point one way").click()
        wanted = tracker.snapshot().health()["mean_cosine"].to_list()
        assert drawn(file.page, "rv-mean_cosine")[0][2]["y"] == pytest.approx(wanted, abs=1e-3)
        assert len(drawn(file.page, "rv-spectrum")[0][0]["x"]) == 16

    model["item"].weight.data[:100] += torch.arange(1, 101)[:, None] / 4
    model["item"].weight.data[200] = torch.nan
    recviz.diff(before, model, {"item": {99: HOSTILE}}).to_html(tmp_path / "diff.html")
    with opened(chromium, tmp_path / "diff.html") as file:
        page = file.page
        assert shown_tabs(page) == ["Drift", "Health"]
        assert (
            page.locator(".rv-totals").text_content()
            == "a state dict → ModuleDict · 1 table · 101 changed rows"
        )
        assert sum(drawn(page, "rv-distances")[0][0]["customdata"]) == 100
        lines = [line.split("\t")[:3] for line in page.locator(".rv-moved tr").all_inner_texts()]
        assert lines[1:3] == [["200", "", "NaN"], ["99", HOSTILE, "100"]]
        page.locator(".rv-tabs").get_by_text("Health").click()
        traces, _ = drawn(page, "rv-norm_p50")
        assert [trace["name"] for trace in traces] == ["changed", "unchanged", "largest"]


@pytest.mark.browser
def test_a_figure_is_drawn_in_an_exported_notebook(chromium, tmp_path):
    simulated.run(3).save(tmp_path / "run")
    write_notebook(tmp_path / "a.ipynb", ["import recviz\nrecviz.load('run').plot.heatmap()"])
    command = [sys.executable, "-m", "nbconvert", "--to=html", "--execute", "a.ipynb"]
    subprocess.run(command, cwd=tmp_path, check=True)
    page, own = chromium.new_page(), files("plotly") / "package_data/plotly.min.js"
    page.route(re.compile("^http"), lambda route: route.abort())
    page.route(re.compile("^http.*/plotly-"), lambda route: route.fulfill(path=own))
    page.goto((tmp_path / "a.html").as_uri())
    page.locator(".js-plotly-plot .hm image").wait_for()
    page.close()


def test_the_file_is_headed_by_the_runs_name_and_date(tmp_path):
    simulated.run(2).save(tmp_path / "tuesday")
    simulated.edit(tmp_path / "tuesday", time=1_702_900_000)
    run, path = recviz.load(tmp_path / "tuesday"), tmp_path / "report.html"
    run.to_html(path)
    assert re.search("<h1>tuesday <small>Last step on 2023-12-1[89] at", path.read_text())
    run.to_html(path, title="<b>{a}")
    assert "<title>&lt;b&gt;{a} · recviz</title>" in path.read_text()
    with recviz.track(model := nn.Embedding(4, 2)) as tracker:
        model(torch.tensor([1]))
    tracker.snapshot().to_html(path)
    assert "<h1>report <small>Last step on" in path.read_text()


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
