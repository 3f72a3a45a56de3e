"""Selections, searches and the frame's insights, against plain Python over the ids given."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import switches
import torch
from shell import eventually, frame_of, notebook  # noqa: F401 (a fixture)
from torch import nn

import recviz

ROWS = 6000
STEPS = [np.random.default_rng(step).integers(0, 500 * step + 500, 800) for step in range(10)]
COUNTS = Counter(np.concatenate(STEPS).tolist())


class Browser:
    """Sends what a view would, to a dashboard with more rows than a frame lists."""

    def __init__(self, shell):
        self.model = model = nn.Embedding(ROWS, 4)
        self.tracker = recviz.track(model, labels={"embedding": [f"Nº.{i}" for i in range(ROWS)]})
        for ids in STEPS:
            model(torch.from_numpy(ids))
        model.weight.data[:, 0] += torch.arange(ROWS)
        self.dashboard = self.tracker.show()
        self.send, self.answers, self.serial = shell.send, shell.answers, 0

    def select(self, **choice):
        self.serial += 1
        self.send({"select": {"table": 0, **choice}, "view": "a", "serial": self.serial})
        return self.dashboard.selection["row"].to_list()

    def ask(self, **question):
        """The parts of the answer, together."""
        self.answers.clear()
        self.send({"ask": "a", "table": 0, **question})
        eventually(lambda: any("done" in part for part in self.answers))
        return {key: value for part in self.answers for key, value in part.items()}


@pytest.fixture
def browser(notebook):  # noqa: F811
    browser = Browser(notebook)
    yield browser
    browser.tracker.detach()


def test_a_selection_has_every_row_with_the_columns_of_rows(browser):
    rows, empty = browser.tracker.snapshot().rows("embedding"), browser.dashboard.selection
    assert empty.is_empty() and empty.schema == {"table": pl.String, **rows.schema}
    assert browser.select(row=[0, ROWS]) == sorted(COUNTS) and len(COUNTS) > 2000
    assert browser.dashboard.selection.equals(rows.select(pl.lit("embedding").alias("table"), "*"))
    assert browser.select(row=[ROWS, ROWS]) == []
    assert browser.dashboard.selection.schema == empty.schema


def test_ranges_of_steps_ranks_and_drift(browser):
    before, after = (set(np.concatenate(part).tolist()) for part in (STEPS[:5], STEPS[3:]))
    assert browser.select(row=[10, 2999], step=[3, 4]) == sorted((before & after) - set(range(10)))
    ranked = sorted(COUNTS, key=lambda row: (-COUNTS[row], row))
    assert browser.select(rank=[3, 700]) == sorted(ranked[2:700])
    boxed = [row for row in sorted(COUNTS) if COUNTS[row] in (2, 3) and 100 <= row <= 900]
    assert browser.select(lookups=[1.5, 3.2], drift=[99.5, 900.5]) == boxed


def test_search_is_literal_and_finds_rows_never_looked_up(browser):
    assert browser.select(text="nº.599") == [599, *range(5990, 6000)]
    assert browser.dashboard.selection["count"].to_list() == [COUNTS[599]] + [0] * 10
    assert browser.select(text=".*") == browser.select(text="9" * 99) == []
    answer = browser.ask(choice={"table": 0, "text": "59"})
    assert answer["total"] == sum("59" in str(row) for row in range(ROWS))
    assert len(answer["rows"]["row"]) == 200 and answer["rows"]["row"][0] == 59
    assert answer["rows"]["lookups"][1:] == sorted(answer["rows"]["lookups"][1:], reverse=True)


def test_malformed_and_late_messages_change_nothing(browser):
    chosen = browser.select(row=[0, 9])
    for choice in ({"row": [1]}, {"row": ["a", 2]}, {"text": 3}, {"x": [0, 1]}, {}, {"table": -1}):
        assert browser.select(**choice) == chosen
    for message in (None, [], {"select": None}, {"select": None, "view": "a", "serial": 0}):
        browser.send(message)
    assert browser.dashboard.selection["row"].to_list() == chosen
    assert "failure" in browser.ask(table=7)
    assert browser.ask(row=ROWS, choice="x").keys() == {"answer", "steps", "done"}


def test_a_selection_follows_training_and_outlasts_the_tracker(browser):
    assert browser.select(row=[5999, 5999]) == []
    browser.model(torch.tensor([5999]))
    assert len(browser.ask(row=5999)["neighbours"]["row"]) == 8
    assert browser.dashboard.selection["count"].to_list() == [1]
    browser.tracker.detach()
    assert browser.tracker.show().selection["row"].to_list() == [5999]
    assert "need the model" in browser.ask(row=5999)["neighbours"]


def test_findings_reach_the_frame_and_the_summary():
    model = nn.ModuleDict({f"t{i}": nn.Embedding(4, 2) for i in range(70)})
    with recviz.track(model) as tracker:
        for table in model.values():
            table(torch.tensor([1]))
        assert frame_of(tracker.snapshot())["findings"]["lines"] == []
        for table in list(model.values())[1:]:
            table.weight.data[1] = torch.nan
    strip = frame_of(tracker.snapshot())["findings"]
    assert strip["counts"] == {"error": 1} and strip["lines"][0]["evidence"]["table"] == 1
    assert "The same is found in 't2', 't3'," in strip["lines"][0]["message"]
    assert repr(tracker).count("Error: ") == 1 and "'t9' and 60 more" in repr(tracker)
    assert tracker.snapshot().findings()["table"].to_list() == list(model)[1:]


def while_training(browser, **question):
    """The answer to a question that comes on another thread, as a subshell's does."""
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(browser.ask, **question)
        while not asked.done():
            browser.model(torch.tensor([0]))
    return asked.result()


def test_while_training_runs_answers_are_whole_and_only_its_thread_reads(browser, monkeypatch):
    switches.never_pause(monkeypatch)
    switches.take_small_turns(monkeypatch)
    threads = switches.note_calls(monkeypatch, "weights")
    boxed = [row for row in COUNTS if COUNTS[row] in (2, 3) and 100 <= row <= 4000]
    box = {"table": 0, "lookups": [1.5, 3.2], "drift": [99.5, 4000.5]}
    assert while_training(browser, choice=box)["total"] == len(boxed) > 600
    found = while_training(browser, choice={"table": 0, "row": [3000, ROWS]})["rows"]
    assert found["drift"] == pytest.approx(found["row"]) and len(found["row"]) == 200

    row, weights = max(COUNTS), browser.model.weight.detach()
    answer = while_training(browser, row=row)
    assert answer["line"]["lookups"] == [COUNTS[row]]
    assert answer["line"]["drift"] == pytest.approx([row])
    cosines = torch.cosine_similarity(weights[sorted(COUNTS)[:-1]], weights[row][None])
    assert answer["neighbours"]["similarity"] == pytest.approx(cosines.topk(8).values.tolist())
    assert set(threads) == {threading.current_thread()}


def test_counts_come_in_the_middle_of_a_slow_step_and_a_later_question_wins(browser, monkeypatch):
    switches.never_pause(monkeypatch)
    with ThreadPoolExecutor(1) as pool:
        for name, row in (("early", 7), ("late", 8)):
            pool.submit(browser.send, {"ask": name, "view": "a", "table": 0, "row": row}).result()
            assert browser.answers[-1]["answer"] in (name, "early")
    late = [part for part in browser.answers if part["answer"] == "late"]
    assert [part["line"]["lookups"] for part in late] == [[COUNTS[8]]]
    while not any(p["answer"] == "late" and "done" in p for p in list(browser.answers)):
        browser.model(torch.tensor([0]))
    assert [part["answer"] for part in browser.answers if "neighbours" in part] == ["late"]


def test_a_drift_box_says_how_many_rows_it_could_not_judge(notebook, monkeypatch):  # noqa: F811
    model = nn.Embedding(100_000, 64)
    tracker = recviz.track(model, memory="8MB")
    model(torch.arange(100_000))
    tracker.show()
    box = {"table": 0, "lookups": [0, 9], "drift": [0, 9]}
    notebook.send({"ask": "a", "table": 0, "choice": box})
    (answer,) = (part for part in notebook.answers if "total" in part)
    drift = tracker.snapshot().rows("embedding")["drift"]
    assert (answer["total"], answer["unmeasured"]) == (drift.count(), drift.null_count())
    assert 0 < answer["total"] < answer["unmeasured"]
    tracker.detach()


LABELS = ["İSTANBUL", "Straße", "Cafe\u0301 ＮＯＩＲ", "ΟΔΟΣ", "がぎ", "かき", "1,024 pieces"]
SEARCHES = {
    **dict.fromkeys(("istanbul", "ıstanbul", "İstanbul"), (0,)),
    **{"STRASSE": (1,), "café noir": (2,), "οδοσ": (3,), "か\u3099": (4,), "かき": (5,)},
    **{"1,024": (6, 1024), "1024": (1024,), "1\u202f024": (1024,), "１０２４": (1024,)},
    **{"1,02": (6,), "10,24": (), "\u0301": ()},
}


def test_search_folds_case_and_unicode_forms_and_reads_grouped_digits(notebook):  # noqa: F811
    with recviz.track(nn.Embedding(2000, 2), labels={"embedding": dict(enumerate(LABELS))}) as own:
        dashboard = own.show()
        for serial, (text, rows) in enumerate(SEARCHES.items(), start=1):
            notebook.send({"select": {"table": 0, "text": text}, "view": "a", "serial": serial})
            assert tuple(dashboard.selection["row"]) == rows, text


def select(notebook, first, last):  # noqa: F811
    notebook.send({"select": {"table": 0, "row": [first, last]}, "view": "a", "serial": last + 1})


@pytest.mark.parametrize("start", ["%load_ext recviz\n%recviz model", "track(model).show()"])
def test_the_hint_works_as_typed_with_no_variable_kept(notebook, start):  # noqa: F811
    notebook.run(f"from recviz import track\ndel recviz\n{start}\ntrain(2)").raise_error()
    select(notebook, 0, 5)
    rows = notebook.run(notebook.state["hint"]).result
    assert rows.select("row", "count").rows() == [(3, 2)] and rows.equals(recviz.selection())
    with pytest.raises(ValueError, match="no dashboard 0"):
        recviz.selection(0)


def test_an_old_variable_does_not_pass_off_an_earlier_run(notebook):  # noqa: F811
    notebook.run("%load_ext recviz\n%recviz model -o t\ndashboard = t.show()\ntrain(2)")
    select(notebook, 0, 5)
    old = notebook.shell.user_ns["dashboard"]
    assert old.selection["count"].to_list() == [2] and old.widget.choice["rows"]
    notebook.run("%recviz model\ntrain(7)")
    select(notebook, 0, 6)
    with pytest.warns(recviz.RecvizWarning, match="earlier run") as caught:
        assert old.selection.is_empty() and not old.widget.choice
    assert notebook.state["hint"] in str(caught[0].message)
    assert notebook.run(notebook.state["hint"]).result["count"].to_list() == [7]


def test_a_trackers_widgets_are_told_of_each_others_selection(browser):
    browser.tracker.detach()
    later = browser.tracker.show().widget
    browser.select(row=[1, 2])
    assert later is not browser.dashboard.widget and later.group == browser.dashboard.widget.group
    assert later.choice == {"rows": {"table": 0, "row": [1, 2]}, "by": "a"}


def test_findings_lead_to_their_rows(notebook):  # noqa: F811
    model = nn.Embedding(3000, 2)
    tracker = recviz.track(model, fields={"embedding": {"user": 1000, "item": 2000}})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.arange(2000)).sum().backward()
        optimizer.step()
    with torch.no_grad():
        model(torch.arange(2600))
        model.weight[[5, 1500]] = torch.nan
    dashboard = tracker.show()
    found = {line["kind"]: line["evidence"] for line in notebook.frames[-1]["findings"]["lines"]}
    expected = {"non_finite": [5, 1500], "untrained_served": list(range(2000, 2600))}
    for serial, (kind, rows) in enumerate(expected.items(), start=1):
        notebook.send({"select": found[kind]["choice"], "view": "a", "serial": serial})
        assert dashboard.selection["row"].to_list() == rows
    assert (found["non_finite"]["tab"], found["untrained_served"]["order"]) == ("drift", "field")
    assert found["untrained_served"]["choice"]["row"] == [1000, 2999]
    tracker.detach()
