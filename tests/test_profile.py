"""`recviz.profile`, against plain loops and a tracker, on logs as people save them."""

import gzip
import random
import subprocess
import sys
from collections import Counter
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")
KINDS = {
    "small": (lambda n: n, pl.Int32),
    "signed": (lambda n: (n * 0x9E3779B97F4A7C15) % 2**64 - 2**63 if n > 2 else n - 2, pl.Int64),
    "unsigned": (lambda n: 2**64 - 1 - n * 2**55 % 2**64, pl.UInt64),
    "text": (lambda n: f"{n:03}" if n % 2 else f"an id that is long, é{n}", pl.String),
    "categorical": (lambda n: f"c{n}", pl.Categorical),
}


def bags_of(cells):
    return [[i for i in (c if isinstance(c, list) else [c]) if i is not None] for c in cells]


def counts(run, table):
    return dict(run.rows(table).select("raw_id", "count").rows())


def shape(run):
    frames = [run.tables(), run.features(), run.timeline(), *map(run.rows, run.tables()["table"])]
    return [frame.to_dicts() for frame in frames]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("memory", ["1GB", "1MB"])
def test_ids_of_every_kind_match_a_loop(kind, memory):
    (spelled, dtype), rng = KINDS[kind], random.Random(0)

    def one():
        return None if rng.random() < 0.1 else spelled(int(400 * rng.random() ** 3))

    cells = {"one": [one() for _ in range(3000)]}
    cells["many"] = [
        None if rng.random() < 0.1 else [one() for _ in range(rng.randrange(5))]
        for _ in range(3000)
    ]
    frame = pl.DataFrame(cells, schema={"one": dtype, "many": pl.List(dtype)})
    run = recviz.profile(frame, {"one": "shared", "many": "shared"}, batch_size=128, memory=memory)
    bags, wanted = {name: bags_of(own) for name, own in cells.items()}, {}
    for line, both in enumerate(zip(*bags.values(), strict=True)):
        for i in both[0] + both[1]:
            count, first, _ = wanted.get(i, (0, line // 128, 0))
            wanted[i] = count + 1, first, line // 128
    lines = run.rows("shared").select("raw_id", "count", "first_step", "last_step").rows()
    assert lines == sorted((i, *own) for i, own in wanted.items())
    assert run.tables().select("rows", "touched", "exact").row(0) == (
        len(wanted),
        len(wanted),
        True,
    )
    assert run.steps == 24 and run.findings().is_empty()
    for name, own in bags.items():
        lengths = run.lengths().filter(feature=name).select("length", "bags").rows()
        assert dict(lengths) == Counter(map(len, own))


def test_it_gives_what_a_tracker_would(tmp_path):
    ids = np.random.default_rng(0).zipf(1.3, (5000, 3)) % 700
    model = nn.ModuleDict({"item": nn.Embedding(700, 2)})
    with recviz.track(model) as tracker:
        for batch in torch.from_numpy(ids).split(64):
            model["item"](batch)
    tracked, frame = tracker.snapshot(), pl.DataFrame({"item": ids})
    for rows in (700, None):
        run = recviz.profile(frame, "item", batch_size=64, rows=rows)
        for name in ("features", "timeline", "strides"):
            assert getattr(run, name)().equals(getattr(tracked, name)())
        assert counts(run, "item") == dict(tracked.rows("item").select("row", "count").rows())
        curve = run.cache_curve("item")
        assert curve.equals(tracked.cache_curve("item")[: curve.height])
        assert run.plot.heatmap().data[0].customdata[..., 0].sum() == ids.size
        assert run.compare(tracked).tables()["traffic_overlap"].item() == pytest.approx(1)
        run.save(tmp_path / "run")
        assert shape(recviz.load(tmp_path / "run")) == shape(run)
    (found,) = recviz.profile(frame, "item", rows=600).findings().to_dicts()
    assert (found["kind"], found["value"]) == ("out_of_range", (ids >= 600).sum())


@pytest.mark.parametrize("as_text", [False, True])
def test_past_memory_the_heavy_ids_and_a_sample_are_kept(as_text, tmp_path):
    ids = np.random.default_rng(0).zipf(1.1, 600_000) % 2**40
    column = pl.Series("id", ids).cast(pl.String if as_text else pl.Int64)
    run = recviz.profile(pl.DataFrame(column), "id", memory="4MB")
    wanted, found = Counter(column.to_list()), run.rows("id").filter(pl.col("count_from").is_null())
    line = run.tables().row(0, named=True)
    assert not line["exact"] and line["lookups"] == len(ids) and "Raise `memory`" in run.notes[0]
    assert (
        line["touched"] == pytest.approx(len(wanted), rel=0.05) and found.height < len(wanted) / 8
    )
    assert all(wanted[i] == count for i, count in found.select("raw_id", "count").rows())
    assert {i for i, _ in wanted.most_common(100)} <= set(found["raw_id"])
    assert run.findings().is_empty()
    run.save(tmp_path)
    assert shape(recviz.load(tmp_path)) == shape(run)
    run.to_html(tmp_path / "run.html")


def test_long_ids_count_against_memory():
    ids = pl.select(pl.format("/catalogue/" + "x" * 200 + "/{}", pl.int_range(200_000)).alias("id"))
    run = recviz.profile(ids, "id", memory="20MB")
    assert 0 < run.rows("id")["raw_id"].str.len_bytes().sum() < 20e6 / 4
    assert run.tables()["touched"].item() == pytest.approx(200_000, rel=0.1)


START = datetime(2017, 1, 10)
LOG = pl.DataFrame(
    {
        "when": [START + timedelta(hours=7 * n) for n in range(200)],
        "user": [f"{n * n % 17:03}" for n in range(200)],
        "item": [None if n % 9 == 0 else n * n % 23 for n in range(200)],
        "past": [[n % 5, n % 3][: n % 3] for n in range(200)],
    }
)
FEATURES = ["user", "item", "past"]


def profiled(source, **options):
    return recviz.profile(source, FEATURES, "when", batch_size=16, **options)


def text(separator=",", spelling="%Y-%m-%d %H:%M:%S", lists=None):
    past = pl.col("past").cast(pl.List(pl.String)).list.join(lists or ", ")
    frame = LOG.with_columns(past if lists else pl.format("[{}]", past).alias("past"))
    return frame.write_csv(separator=separator, datetime_format=spelling)


SAVED = {
    "clean": text(),
    "semicolons": text(";"),
    "tabs": text("\t"),
    "bars": text("|"),
    "windows": "\ufeff" + text().replace("\n", "\r\n"),
    "old mac": text().replace("\n", "\r"),
    "letter case": text().replace("when,user,item", "When, USER ,Item"),
    "title": "Clicks by user and item, when they came\n\n" + text(),
    "title in cells": "user;;;\n;;;\n" + text(";"),
    "empty rows": text().replace("\n2017-01-2", "\n\n,,,\n  \n2017-01-2") + "\n\n",
    "pandas": LOG.to_pandas().to_csv(),
    "iso": text(spelling="%Y-%m-%dT%H:%M:%S+00:00"),
    "zulu": text(spelling="%Y-%m-%dT%H:%M:%S%.3fZ"),
    "day first": text(spelling="%d/%m/%Y %H:%M"),
    "month first": text(spelling="%m/%d/%y %I:%M %p"),
    "dots": text(spelling="%d.%m.%Y %H:%M"),
    "words": text(spelling="%d %b %Y %H:%M"),
    "unix": text(spelling="%s"),
    "newest first": "\n".join([text().splitlines()[0], *text().splitlines()[:0:-1]]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_csv_as_people_save_it_gives_the_same_run(name, tmp_path):
    (tmp_path / "log.csv").write_bytes(SAVED[name].encode())
    run = profiled(tmp_path / "log.csv")
    assert shape(run) == shape(profiled(LOG)) and "008" in counts(run, "user")


def test_every_kind_of_source_gives_the_same_run(tmp_path):
    (tmp_path / "parts").mkdir()
    for at, part in enumerate(LOG.iter_slices(70)):
        part.write_parquet(tmp_path / f"parts/{at}.parquet")
    (tmp_path / "parts/_SUCCESS").touch()
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(text().encode()))
    (tmp_path / "bars.csv").write_text(text(lists="|"))
    sources = [
        *(
            LOG.lazy(),
            LOG.to_pandas(),
            LOG.to_pandas().astype({"user": "category"}).set_index("when"),
        ),
        *(
            tmp_path / "parts",
            str(tmp_path / "parts/*.parquet"),
            sorted(tmp_path.glob("parts/*t"))[::-1],
        ),
        tmp_path / "log.csv.gz",
    ]
    runs = [*map(profiled, sources), profiled(tmp_path / "bars.csv", list_separator="|")]
    assert [shape(run) == shape(profiled(LOG)) for run in runs] == [True] * len(runs)


@pytest.mark.parametrize("memory", ["1GB", "1MB"])
def test_batches_follow_time_and_axes_show_it(memory):
    rng = np.random.default_rng(0)
    days = rng.integers(200, size=40_000) * (rng.random(40_000) < 0.7)
    ids = rng.integers(300, size=40_000) + 1000 * (days >= 120)
    frame = pl.DataFrame({"day": days, "id": ids}).with_columns(pl.col("day").cast(pl.Date))
    run = recviz.profile(frame, "id", "day", 256, memory=memory)
    ordered = recviz.profile(frame.sort("day", maintain_order=True), "id", None, 256, memory=memory)
    assert run.rows("id").equals(ordered.rows("id"))
    lines = run.timeline()
    assert (
        lines["time"].dt.epoch("d").to_list()
        == np.sort(days)[lines["first_step"].to_numpy() * 256].tolist()
    )
    (message,) = run.findings()["message"]
    step = (days < 120).sum() // 256
    assert f"step {step} ({frame['day'].sort()[int(step) * 256]})" in message
    for figure in (run.plot.heatmap(), run.plot.timeline()):
        assert all(tick.startswith("1970-0") for tick in figure.layout.xaxis.ticktext)


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("a,b\n1,2\n", {}, "has no column 'id'. Its columns are 'a', 'b'"),
        ("a;b\n1;2\n", {}, "has no column 'id'. Its columns are 'a', 'b'"),
        ("id;b\n1;2\n", {"separator": ","}, "separated by semicolons, not by ','"),
        ("id,b\n1,2\n", {"separator": "tab"}, "cannot part cells"),
        ("", {}, "is empty"),
        ("id,b\n", {}, "has no lines"),
        ("id,b\n1|2,2\n3|4,1\n", {}, r"seems to hold lists.*list_separator='\|'"),
        ("id,b\ncaf\xe9,2\n".encode("latin-1"), {}, "cannot be read.*UTF-8"),
        ("id,b\n1,2\n".encode("utf-16"), {}, "UTF-8"),
        ("id,b\n1,2\n1,2,3,4\n", {}, "cannot be read"),
        ("id,t\n1,01/02/2017\n2,03/02/2017\n", {"time": "t"}, "the day or the month first"),
        ("id,t\n1,soon\n", {"time": "t"}, "starts with 'soon'.* Give `time_format`"),
        ("id,t\n1,2017-01-01\n2,Total\n", {"time": "t"}, "Line 2 of the data has 'Total', unlike"),
        ("id,t\n1,2017-01-01\n2,\n", {"time": "t"}, "no time in the column 't'"),
        ("id,b\n007,2\n", {"rows": 10}, "holds the text '007'"),
        ("id,b\n1,2\n", {"rows": 0}, "not a number of rows"),
        ("id,b\n1,2\n", {"batch_size": 0}, "batch_size is 0"),
        ("id,b\n1,2\n", {"memory": "1KB"}, "too little"),
    ],
)
def test_what_cannot_be_read_is_named(content, options, words, tmp_path):
    (tmp_path / "log.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=words):
        recviz.profile(tmp_path / "log.csv", ["id"], **options)


def test_integers_that_are_taken_as_text_say_why(tmp_path):
    (tmp_path / "log.csv").write_text("id\n7\n8\n007\n")
    run = recviz.profile(tmp_path / "log.csv", "id")
    assert counts(run, "id") == {"007": 1, "7": 1, "8": 1} and "one is '007'" in run.notes[0]


def test_frames_that_hold_no_ids_are_refused(tmp_path):
    for source, features, error, words in [
        (LOG, "when", TypeError, "'when' is of type Datetime"),
        (LOG, {"t": ["user", "item"]}, TypeError, "not all are text"),
        (LOG, [], TypeError, "must name columns"),
        (LOG, "uesr", ValueError, "Its columns are 'when', 'user'"),
        (pl.DataFrame({"a": [1.5]}), "a", ValueError, "holds 1.5"),
        (pl.DataFrame({"a": [2.0**60]}), "a", ValueError, "cannot be an exact id"),
        (pd.DataFrame({"a": [1, "b"]}), "a", ValueError, "mixes kinds"),
        (pl.DataFrame({"^a.*$": [1], "ab": [2]}), "^a.*$", ValueError, "for a pattern"),
        ({"a": [1]}, "a", TypeError, "not a dict"),
        (tmp_path / "none.csv", "a", FileNotFoundError, "none.csv does not exist"),
    ]:
        with pytest.raises(error, match=words):
            recviz.profile(source, features)
    run = recviz.profile(pl.DataFrame({"a": [None] * 200, "b": [[]] * 200}), ["a", "b"])
    assert run.findings()["kind"].to_list() == ["empty_feature"] * 2
    assert run.sizing()["rows_99"].to_list() == [0, 0]
    run.to_html(tmp_path / "run.html")
    with pytest.raises(ValueError, match="no weights"):
        profiled(LOG).prune_plan(0.5)


def test_it_needs_no_torch(tmp_path):
    script = """
import sys
sys.modules["torch"] = None
import polars as pl, recviz
run = recviz.profile(pl.DataFrame({"a": ["x", "y", "x"]}), "a")
run.to_html("run.html"), run.plot.sizing(), run.findings()
print(run.collisions("a", 1).row(0))
"""
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert said == "(1, 2, 2, 0.3333333333333333, True)\n"
