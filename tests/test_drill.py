"""Selections, searches and the frame's insights, against plain Python over the ids given."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import switches
import torch
from shell import frame_of, notebook  # noqa: F401 (a fixture)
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
        self.send({"ask": "a", "table": 0, **question})
        return self.answers.pop()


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
    assert browser.ask(row=ROWS, choice="x").keys() == {"answer", "steps"}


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
    assert strip["counts"] == {"error": 1} and strip["lines"][0]["table"] == 1
    assert "The same is found in 't2', 't3'," in strip["lines"][0]["message"]
    assert repr(tracker).count("Error: ") == 1 and "'t9' and 60 more" in repr(tracker)
    assert tracker.snapshot().findings()["table"].to_list() == list(model)[1:]


def test_a_question_from_another_thread_is_answered_between_steps(browser, monkeypatch):
    switches.never_pause(monkeypatch)
    threads = switches.note_calls(monkeypatch, "weights")
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(browser.ask, choice={"table": 0, "row": [0, ROWS]}, row=5999)
        while not asked.done():
            browser.model(torch.tensor([5999]))
    answer = asked.result()
    assert answer["total"] == len(COUNTS) + (answer["steps"] > 10)
    assert answer["line"]["lookups"] == [answer["steps"] - 10]
    assert set(threads) == {threading.current_thread()}
