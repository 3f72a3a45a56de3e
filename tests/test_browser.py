"""The dashboard in a real JupyterLab. Cells wait on files, so no test races a timer."""

import re

import pytest
import simulated
from hosts import HOSTILE
from shell import eventually

pytestmark = pytest.mark.browser

SETUP = f"""
import pathlib, time, torch
%load_ext recviz

def train(gate, first_row):
    while not pathlib.Path(gate).exists():
        time.sleep(0.05)
    for _ in range(4):
        ids = torch.arange(first_row, first_row + 4)
        item = model["item"](torch.cat([ids, torch.tensor([0, 0])]))
        optimizer.zero_grad()
        (item.sum() + model["<i>u"](ids % 8).sum()).backward()
        optimizer.step()

model = torch.nn.ModuleDict({{"item": torch.nn.Embedding(16, 4), "<i>u": torch.nn.Embedding(8, 4)}})
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
labels = {{"item": {{0: {HOSTILE!r}}}}}
"""
TRAIN = """%%recviz model --labels labels
train("first", 0)
train("second", 8)
train("third", 12)
train("never", 0)
"""
MANY = """
import torch, recviz
from recviz.view._widget import Library
# As in a front end where one widget cannot reach another: plotly.js must come by message.
Library.shared = lambda: type("Unreachable", (), {"model_id": "none"})
many = torch.nn.ModuleDict({f"t{i}": torch.nn.Embedding(1000, 2) for i in range(200)})
with recviz.track(many) as tracker:
    for table in many.values():
        table(torch.arange(100))
    many["t3"].weight.data[5] = float("nan")
tracker.show()
"""
WIDE = """
import pathlib, time, torch, recviz
model = torch.nn.ModuleDict({f"t{i}": torch.nn.Embedding(1000, 2) for i in range(260)})
recviz.track(model).show()
while not pathlib.Path("looked").exists():
    for index, table in enumerate(model.values()):
        table(torch.arange(index, index + 100))
    time.sleep(0.05)
"""
DRILL = f"""
import pathlib, threading, time, recviz, torch
from torch.nn import Embedding, ModuleDict
model = ModuleDict({{"item": Embedding(2000, 2), "<i>u": Embedding(2, 2)}})
angles = torch.arange(2000) / 2000 * 3
model["item"].weight.data = torch.stack([angles.cos(), angles.sin()], dim=1)
labels = [{HOSTILE!r}, *(f"Thing {{row}}" for row in range(1, 2000))]
tracker = recviz.track(model, labels={{"item": labels}})
for _ in range(24):
    model["item"](torch.cat([torch.arange(2000), torch.zeros(2500, dtype=torch.long)]))
    model["<i>u"](torch.tensor([1]))
    tracker.step()
    model["item"].weight.data *= 1.01
dashboard = tracker.show()
# matplotlib closes a cell's figures on this event, which a question must therefore not fire.
disturbed = []
get_ipython().events.register("post_execute", lambda: disturbed.append(1))
while not pathlib.Path("drilled").exists():
    tracker.step()
    time.sleep(0.05)
threading.Timer(0, print, [f"disturbed {{len(disturbed)}} times"]).start()
time.sleep(0.5)
"""
FIELDS = """
import torch
%load_ext recviz
torch.manual_seed(0)
sizes = {"<b>user": 60_000, "item": 9000, "genre": 20, "gender": 2, "hour": 24}
rows = torch.tensor(list(sizes.values()))
model = torch.nn.Embedding(int(rows.sum()), 8)
optimizer = torch.optim.Adam(model.parameters())
%recviz model --fields {"embedding": sizes} --optimizer optimizer
for step in range(65):
    ids = (torch.rand(512, 5) ** 3 * rows).long() + rows.cumsum(0) - rows
    model.train(step < 64)
    with torch.set_grad_enabled(step < 64):
        loss = model(ids).square().mean()
    if step < 64:
        optimizer.zero_grad(), loss.backward(), optimizer.step()
"""
BUILD = """
import pathlib, time, torch
%load_ext recviz
model = torch.nn.ModuleDict({f"t{i}": torch.nn.Embedding(100, 2) for i in range(40)})

def train(gate):
    while not pathlib.Path(gate).exists():
        for index, table in enumerate(model.values()):
            table(torch.arange(index, index + 60))
        time.sleep(0.05)
"""
KEYS = """
import pathlib, time, torch
%load_ext recviz
names = ["item", "user", *(f"t{i}" for i in range(7))]
model = torch.nn.ModuleDict({name: torch.nn.Embedding(20_000, 2) for name in names})
model["vast"] = torch.nn.Embedding(400_000, 1)
%recviz model --memory 20MB
model["vast"](torch.arange(400_000))
hottest = torch.arange(1, 6).repeat_interleave(torch.arange(5, 0, -1) * 100_000)
model["item"](hottest)
while not pathlib.Path("pressed").exists():
    model["item"](torch.arange(6, 300))
    if (gate := pathlib.Path("overtake")).exists():
        gate.unlink()
        model["item"](torch.full((600_000,), 7))
        model["item"].weight.data[299] = torch.nan
    time.sleep(0.05)
"""
READ = """
rows = dashboard.selection["row"]
print(f"python has {len(rows):,} rows with ids {rows.min():,}–{rows.max():,}")
"""


def test_dashboard_is_live_and_usable_while_the_cell_runs(open_notebook):
    lab = open_notebook("live", SETUP, TRAIN)
    page = lab.page
    lab.command("notebook:run-all-cells")
    page.get_by_text("Waiting for the first step").wait_for()

    (lab.folder / "first").touch()
    before = lab.until_heatmap(4 * 6)
    page.locator(".rv-heatmap .modebar-btn[data-title=Zoom]").click(force=True)
    lab.drag(".rv-heatmap", (60, 40), (200, 140))
    lab.until("!document.querySelector('.rv-heatmap .rv-plot').layout.xaxis.autorange")
    (lab.folder / "second").touch()
    assert lab.until_heatmap(8 * 6) != before
    zoomed = page.locator(".rv-heatmap .rv-plot").evaluate("plot => plot.layout.xaxis.range")
    assert 0 < zoomed[0] < zoomed[1] < 4
    assert page.locator(".rv-hottest td.rv-words").first.text_content() == HOSTILE

    page.locator(".recviz select").select_option("<i>u")
    lab.until_heatmap(8 * 4)
    page.locator(".rv-overview td", has_text="item").click()
    lab.until_heatmap(8 * 6)
    page.get_by_role("button", name="By popularity").click()
    page.get_by_text("Rank by lookups").wait_for()
    page.locator(".rv-heatmap .nsewdrag").hover(position={"x": 4, "y": 4}, force=True)
    assert page.locator(".hovertext").text_content() == "Ranks 1–1Steps 0–0Lookups: 3"

    page.get_by_role("button", name="Strides").click()
    page.locator(".rv-lengths .bars path").first.wait_for()
    page.locator(".rv-tabs").get_by_role("button", name="Drift").click()
    page.locator(".rv-scatter .trace:last-child .point").first.hover(force=True)
    assert page.locator(".hovertext").text_content().startswith(HOSTILE)
    assert page.locator(".recviz :is(i, b, script, a[href*=example])").count() == 0
    assert lab.busy()

    (lab.folder / "third").touch()
    page.get_by_text("12 steps").wait_for()
    lab.command("notebook:interrupt-kernel")
    page.locator(".rv-status", has_text="stopped").wait_for()
    # Row 0 has a gradient of 3 for four steps and of 2 for eight, in each of 4 dimensions.
    assert page.locator(".rv-moved td:not([hidden])").nth(3).text_content() == "28.0"
    assert page.locator(".recviz").count() == 1
    picture = page.locator(".jp-RenderedImage img")
    assert picture.count() == 1 and not picture.is_visible()

    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    page.locator(".recviz.rv-dark").wait_for()
    lab.until("document.querySelector('.rv-bands .main-svg').style.background.includes('(21, 24')")
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    lab.until_heatmap(12 * 6)
    assert lab.problems == []
    page.close()


def test_two_hundred_tables_survive_a_reload(open_notebook):
    lab = open_notebook("many", MANY)
    page = lab.page
    lab.command("notebook:run-all-cells")
    lab.until_heatmap(100)
    assert page.locator(".recviz").count() == 1
    page.get_by_role("button", name="Max drift").click()
    worst = page.locator(".rv-overview tbody tr").first
    assert worst.text_content().startswith("t3") and worst.text_content().endswith("NaN")
    page.get_by_placeholder("Filter tables").fill("t199")
    page.locator(".rv-overview td", has_text="t199").click()
    lab.until("document.querySelectorAll('.rv-hottest tbody tr').length === 50")

    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    lab.until_heatmap(100)
    assert page.locator(".rv-overview tbody tr").count() == 200
    assert lab.problems == []
    page.close()


def test_any_of_260_tables_can_be_chosen_and_stays_live_while_the_cell_runs(open_notebook):
    from playwright.sync_api import expect

    lab = open_notebook("wide", "print('A cell that is over.')", WIDE, "1")
    page = lab.page
    first = page.locator(".rv-hottest tbody tr").first.locator("td:not([hidden])")
    lab.command("notebook:run-all-cells")
    for index in (250, 140):
        page.locator(".recviz select").select_option(f"t{index}")
        first.first.filter(has_text=str(index)).wait_for()
        assert page.locator(".rv-hottest tbody tr").count() == 50
        for _ in range(2):
            expect(first.nth(1)).not_to_have_text(first.nth(1).text_content(), timeout=20_000)
    assert lab.busy() and page.locator(".rv-status").text_content() == "live"
    status = "jupyterapp.shell.currentWidget.sessionContext.session.kernel.status"
    assert page.evaluate(status) == "busy"
    (lab.folder / "looked").touch()
    lab.until(f"{status} === 'idle'")
    assert lab.problems == []
    page.close()


def test_a_log_directory_is_followed_until_its_cell_is_run_again(open_notebook):
    cells = (
        "%load_ext recviz\npaths = iter(['runs/today', 'runs/other'])",
        "%recviz next(paths) -o job",
        "from recviz.view._dashboard import followed\n"
        "[p.name for p in followed if followed[p].is_following]",
    )
    lab = open_notebook("follow", *cells)
    page, log = lab.page, lab.folder / "runs" / "today"
    lab.command("notebook:run-all-cells")
    page.get_by_text("Waiting for a job to write to").wait_for()
    simulated.write(log, simulated.record(3), 0, 2)
    lab.until_heatmap(6)
    assert page.locator(".rv-notes").text_content().startswith("Rank 1: missing")
    for rank in range(2):
        simulated.write(log, simulated.record(5), rank, 2, "finished")
    lab.until_heatmap(20)
    page.locator(".rv-status", has_text="finished").wait_for()
    assert not page.locator(".rv-notes").is_visible()

    failed = simulated.record(5)
    failed.manifest["ranks"][0]["cause"] = HOSTILE
    failed.manifest["tables"][0]["lookups"] = 0
    simulated.write(log, failed, 0, 2, "failed", attempt=2)
    page.locator(".rv-status", has_text="failed").wait_for()
    page.get_by_text("This table's lookups are not here").wait_for()
    assert HOSTILE in page.locator(".rv-notes").text_content()
    assert not page.get_by_text("No warnings").count()

    page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 1")
    lab.command("notebook:run-all-below")
    page.get_by_text("['other']").wait_for()
    assert lab.problems == []
    page.close()


def test_questions_are_answered_while_the_cell_trains(open_notebook):
    lab = open_notebook("drill", DRILL, READ)
    page = lab.page
    lab.command("notebook:run-cell-and-select-next")
    lab.until_heatmap(24 * 4500)
    findings = page.locator(".rv-finding")
    assert findings.locator("strong").all_text_contents() == ["✖ Error", "▲ Warning"]
    assert HOSTILE[:60] in findings.last.text_content()
    findings.filter(has_text="<i>u").click()
    page.locator(".rv-tabs [aria-pressed=true]", has_text="Drift").wait_for()
    assert page.locator(".recviz select").input_value() == "<i>u"
    findings.last.click()
    lab.until_heatmap(24 * 4500)

    summary, waiting = page.locator(".rv-summary").first, page.locator(".rv-waits")
    listed = page.locator(".rv-selected tbody tr")
    page.get_by_placeholder("Find a row").press_sequentially("thing 1")
    page.get_by_text("1,111 rows matching “thing 1”").wait_for()
    assert listed.count() == 200
    page.locator(".rv-hottest tbody tr").first.click()
    page.locator(".rv-neighbours td.rv-words").get_by_text("Thing 1", exact=True).wait_for()
    page.locator(".rv-history .point").first.wait_for()
    counts = page.locator(".rv-history .rv-plot").first.evaluate("plot => plot.data[0]")
    assert counts["y"] == [2501 * min(step + 1, 24) for step in counts["x"]]
    assert page.locator(".recviz :is(i, b, script, a[href*=example])").count() == 0
    assert lab.busy() and not waiting.is_visible()

    (lab.folder / "drilled").touch()
    page.locator(".jp-OutputArea-output").get_by_text("disturbed 0 times").wait_for()
    lab.drag(".rv-heatmap", (1, 40), (400, 140))
    summary.filter(has_text=re.compile(r"^\d+ rows with ids")).wait_for()
    lab.run(1)
    read = page.locator(".jp-OutputArea-output", has_text="python has").text_content()
    assert summary.text_content().startswith(read.removeprefix("python has ").strip())

    page.locator(".rv-tabs").get_by_text("Drift").click()
    page.locator(".rv-map .point").first.wait_for(state="attached")
    size = page.locator(".rv-scatter .nsewdrag").bounding_box()
    lab.drag(".rv-scatter", (size["width"] / 2, 2), (size["width"] - 2, size["height"] - 2))
    page.get_by_text("all the rows in the box").wait_for()
    assert listed.locator("td.rv-words").all_text_contents() == [HOSTILE]

    page.locator(".rv-tabs").get_by_text("Cache").click()
    page.locator(".rv-cache .js-line").wait_for()
    # Rows come round in a cycle, so only a cache of all of them hits, after the first step.
    assert page.locator(".rv-sizes td").all_text_contents()[:2] == ["95.8%", "2,000"]
    assert lab.problems == []
    page.close()


def test_fields_are_drawn_and_chosen_and_findings_are_muted(open_notebook):
    lab = open_notebook("fields", FIELDS)
    page = lab.page
    lab.command("notebook:run-all-cells")
    page.get_by_text("64 steps").wait_for()  # The evaluation belongs to the last of them.
    page.locator(".rv-heatmap .ytick text", has_text="gender").wait_for()
    ticks = page.locator(".rv-heatmap .ytick text").all_text_contents()
    assert ticks == ["<b>user", "item", "genre", "gender", "hour"]
    page.locator(".rv-fields td", has_text="gender").click()
    page.locator(".rv-summary", has_text="2 rows").wait_for()
    outline = page.locator(".rv-heatmap .rv-plot").evaluate("plot => plot.layout.shapes.at(-1)")
    assert (outline["y0"], outline["y1"]) == (3, 4)

    page.locator(".rv-finding", has_text="of the field '<b>user'").wait_for()
    page.get_by_role("button", name="Mute").first.click()
    page.get_by_text("2 muted").wait_for()
    assert page.locator(".rv-finding").count() == 0 and not page.get_by_text("No warnings").count()
    page.get_by_role("button", name="Unmute").click()
    page.locator(".rv-finding").first.wait_for()
    assert lab.problems == []
    page.close()


def test_run_all_shows_it_and_it_says_when_it_is_not_live(open_notebook):
    filler = ["print('\\n' * 20)"] * 6
    watch = "%recviz model -o tracker\ntrain('seen')"
    lab = open_notebook("honest", BUILD, watch, "tracker", *filler, size=(1366, 768))
    page, badge = lab.page, lab.page.locator(".rv-status").first
    lab.command("notebook:run-all-cells")
    page.locator(".rv-heatmap .hm image").wait_for()
    eventually(lambda: lab.is_in_sight(".rv-header") and lab.is_in_sight(".rv-heatmap", 0.6))
    assert badge.text_content() == "live" and not page.locator(".rv-since").is_visible()

    stops = page.locator(".recviz").evaluate(
        """root => [...root.querySelectorAll("input, select, button, tr")]
            .filter(node => node.tabIndex >= 0 && node.checkVisibility()).length"""
    )
    page.get_by_placeholder("Filter tables").focus()
    visited = []
    while where := page.evaluate(
        "document.activeElement.closest('.recviz :is(.rv-list, div)')?.className"
    ):
        visited.append(where)
        page.keyboard.press("Tab")
        assert len(visited) <= stops
    assert len(visited) == stops and sum("rv-list" in where for where in visited) == 2
    page.locator(".rv-overview .rv-chosen").focus()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    page.locator(".rv-overview .rv-chosen:focus", has_text="t2").wait_for()

    (lab.folder / "seen").touch()
    badge.filter(has_text="idle").wait_for(state="attached")
    assert re.match(r"Last step \d+ s ago, at ", page.locator(".rv-since").first.text_content())

    first, second = page.locator(".recviz").all()
    second.get_by_placeholder("Find a row").fill("7")
    first.get_by_text("1 row matching “7”").wait_for(state="attached")
    assert first.get_by_placeholder("Find a row").input_value() == "7"
    hint = first.locator(".rv-hint code").text_content()
    cell = "jupyterapp.shell.currentWidget.content.model.cells.get(3).sharedModel"
    page.evaluate(f"code => {cell}.source = code", hint)
    lab.run(3)
    page.locator(".jp-OutputArea-output", has_text="shape: (1, 11)").wait_for(state="attached")

    lab.run(0)
    badge.filter(has_text="replaced").wait_for(state="attached")
    assert "model is now another object" in first.locator(".rv-notes").text_content()

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    badge.filter(has_text="kernel gone").wait_for(state="attached")
    first.locator("select").select_option("t30")
    first.get_by_text("there is no kernel to ask").first.wait_for()
    assert first.locator(".rv-hottest tbody tr").count() == 0
    first.locator("select").select_option("t1")
    first.locator(".rv-hottest tbody tr").first.click()
    first.get_by_text("Row 1", exact=True).wait_for()
    assert lab.problems == []
    page.close()


def test_keys_stay_in_the_dashboard(open_notebook):
    lab = open_notebook("keys", "1", KEYS, "2")
    page, content = lab.page, "jupyterapp.shell.currentWidget.content"
    cells = f"[...{content}.model.cells].map(cell => [cell.type, cell.sharedModel.source])"
    before = page.evaluate(cells)
    lab.run(1)
    page.locator(".rv-overview td", has_text="item").click()

    second = page.locator(".rv-hottest tbody tr").nth(1)
    second.locator("td").first.filter(has_text="2").wait_for()
    second.focus()
    (lab.folder / "overtake").touch()
    second.locator("td").first.filter(has_text="1").wait_for()
    page.keyboard.press("Enter")
    page.locator(".rv-row").get_by_text("Row 2", exact=True).wait_for()
    page.get_by_text(re.compile("Among the .*rows that have been looked up")).wait_for()
    page.locator(".rv-finding", has_text="NaN or infinite values, such as 299").wait_for()
    page.get_by_placeholder("Find a row").press_sequentially("100-200")
    page.get_by_text("101 rows with ids 100–200").wait_for()

    keys = [*"ddrmxab", "ArrowDown", "ArrowUp", "ArrowLeft", "ArrowRight"]
    selectors = [
        *(".rv-finding", ".rv-mute", ".rv-tabs button", ".rv-toggle button", ".rv-link:visible"),
        *(".rv-overview th button", ".rv-hottest tbody tr", ".rv-heatmap .modebar-btn"),
        *(".rv-search input", ".recviz", ".rv-header input", ".rv-controls select"),
    ]
    for selector in selectors:
        page.locator(selector).first.focus()
        for key in keys:
            page.keyboard.press(key)
        assert page.evaluate(f"{content}.activeCellIndex") == 1, selector
        assert page.evaluate(cells) == before, selector
    page.locator(".rv-header input").fill("")
    page.locator(".rv-totals").click()
    page.keyboard.type("dd")
    page.locator(".rv-controls select").press_sequentially("user")
    page.locator(".rv-overview .rv-chosen", has_text="user").wait_for()
    assert page.evaluate(cells) == before and lab.busy()

    page.locator(".rv-controls select").select_option("vast")
    page.get_by_placeholder("Find a row").fill("123456")
    page.locator(".rv-selected td", has_text="123456").click()
    page.locator(".rv-unknown", has_text="outside the sample").wait_for()

    for key in ("Escape", "ArrowDown"):
        page.keyboard.press(key)
    assert page.evaluate(f"{content}.activeCellIndex") == 2
    (lab.folder / "pressed").touch()
    assert lab.problems == []
    page.close()


def test_after_a_reload_in_the_middle_of_a_cell_it_comes_back(open_notebook):
    lab = open_notebook("reload", BUILD, "%recviz model\ntrain('reloaded')")
    page = lab.page
    lab.command("notebook:run-all-cells")
    page.locator(".rv-heatmap .hm image").wait_for()
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    page.locator(".jp-RenderedImage img").wait_for()
    (lab.folder / "reloaded").touch()
    page.locator(".rv-status", has_text="idle").wait_for()
    page.locator(".recviz select").select_option("t30")
    page.get_by_placeholder("Find a row").fill("89")
    page.get_by_text("1 row matching “89”", exact=True).wait_for()
    assert not page.locator(".jp-RenderedImage img").is_visible()
    page.close()
