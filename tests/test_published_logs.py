"""`recviz.profile` on logs in the shapes in which public ones come, against plain loops."""

import gzip
import json
import random
import tempfile
from collections import Counter
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import recviz
from recviz._cli import main

LINES = [(n * n % 13, 100 + n % 7, n % 5, 900_000_000 + 60 * n) for n in range(90)]
NAMES = ["user", "item", "rating", "when"]


def counts(run, table):
    return dict(run.rows(table).select("raw_id", "count").rows())


def written(tmp_path, lines, name="log.csv"):
    (tmp_path / name).write_text("\n".join(lines) + "\n")
    return tmp_path / name


@pytest.mark.parametrize("separator", ["\t", ",", "::", " ", ";", "<>"])
@pytest.mark.parametrize("top", [[], ["\ufeff"], [NAMES], [list("abcd")], [["Ratings"], []]])
def test_columns_are_named_or_taken_by_position(separator, top, tmp_path):
    lines = [separator.join(map(str, line)) for line in LINES]
    lines = (
        [top[0] + lines[0], *lines[1:]]
        if top == ["\ufeff"]
        else [*map(separator.join, top), *lines]
    )
    path, given = written(tmp_path, lines, "u.data"), "<>" if separator == "<>" else None
    named = recviz.profile(path, ["user", "item"], "when", columns=NAMES, separator=given)
    placed = recviz.profile(path, ["column_1", "column_2"], separator=given)
    for at, name in enumerate(NAMES[:2]):
        wanted = Counter(line[at] for line in LINES)
        assert counts(named, name) == counts(placed, f"column_{at + 1}") == wanted
    assert any("title or a header" in note for note in named.notes) == (
        len(top) > 1 or top == [list("abcd")]
    )


@pytest.mark.parametrize(
    ("lines", "features", "options", "words"),
    [
        (["1,a,7", "2,b,8", "3,c,9"], "2", {}, "Line 2 .* looks like data.*`columns`"),
        (["1,a,7", "2,b,8"], "user", {}, "no column 'user'.* If it has no header"),
        (["1,a,7", "2,b,8"], "a", {"columns": ["a", "b"]}, "2 names, and .* has 3 columns"),
        (["1,a", "2,b"], "a", {"columns": ["a", "a"]}, "a name of its own"),
        (["1,a", "2,b"], "column_3", {}, "no column 'column_3'"),
        (["t,id,a,b,c,d,e", *["x,1,,,,,"] * 50, "x, y,1,,,,,"], "id", {}, "line 52 has 8 cells"),
        (["id,t,u", '1,12" x,a', '2,"two', 'lines",b'], "id", {}, 'Line 2 .* has a "'),
        (['[{"id": 1},', '{"id": 2}]'], "id", {"name": "log.json"}, "one JSON array"),
        (['{"id": 1}', '{"id": '], "id", {}, "cannot be read"),
        (['{"id": 1}'], "id", {"columns": ["id"]}, "names its columns"),
        (["id", "1"], "id", {"list_separator": {"di": "|"}}, "names 'di'"),
    ],
)
def test_what_would_be_misread_is_refused(lines, features, options, words, tmp_path):
    path = written(tmp_path, lines, options.pop("name", "log.csv"))
    with pytest.raises(ValueError, match=words):
        recviz.profile(path, features, **options)


def test_columns_that_pandas_numbered_are_a_header(tmp_path):
    run = recviz.profile(written(tmp_path, [",0,1", "0,5,6", "1,5,7"]), "0")
    assert counts(run, "0") == {5: 2}


@pytest.mark.parametrize("odd", ['12" pizza', '"Heroes', 'a 12"', '"a, ""b""\nc, d, e, f, g, h"'])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_no_line_is_lost_to_quotes(odd, place, tmp_path):
    def line(item, title, other):
        cells = [item, other]
        cells.insert(place, title)
        return ",".join(cells)

    lines = [line(str(n % 7), odd if n in (10, 1990) else "x", '"a,b"') for n in range(2000)]
    run = recviz.profile(written(tmp_path, [line("item", "title", "other"), *lines]), "item")
    assert counts(run, "item") == Counter(n % 7 for n in range(2000))


def test_json_lines_and_arrow_give_what_a_frame_does(tmp_path):
    records = [
        {"user": f"u{n % 9}", "past": [n % 4] * (n > 1500), "note": '"'} for n in range(2000)
    ]
    records[-1]["late"] = 5
    frame = pl.DataFrame(records, infer_schema_length=None)
    text = "\n".join(map(json.dumps, records))
    (tmp_path / "a[1].jsonl").write_text(text)
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "c").write_text(text)
    frame.write_ipc(tmp_path / "d.feather")
    frame.write_ipc_stream(tmp_path / "e.arrow")
    for path in tmp_path.iterdir():
        run = recviz.profile(path, ["user", "past", "late"])
        assert counts(run, "user") == Counter(record["user"] for record in records)
        assert counts(run, "past") == Counter(i for record in records for i in record["past"])
        assert counts(run, "late") == {5: 1}


def test_the_events_of_sessions_are_bags_or_lines(tmp_path):
    sessions = [
        {
            "session": s,
            "events": [{"aid": s * e % 11, "ts": 1.7e12 + 1e6 * e + s} for e in range(s % 4)],
        }
        for s in range(60)
    ]
    path = written(tmp_path, map(json.dumps, sessions), "train.jsonl")
    events = sorted((e["ts"], e["aid"]) for s in sessions for e in s["events"])
    as_bags = recviz.profile(path, "events.aid", batch_size=1)
    as_lines = recviz.profile(path, ["session", "events.aid"], "events.ts", batch_size=1)
    assert (as_bags.steps, as_lines.steps) == (60, len(events))
    assert counts(as_bags, "events.aid") == Counter(aid for _, aid in events)
    lasts = dict(as_lines.rows("events.aid").select("raw_id", "last_step").rows())
    assert lasts == {aid: step for step, (_, aid) in enumerate(events)}


@pytest.mark.parametrize("form", ["csv", "parquet", "floats"])
@pytest.mark.parametrize(
    ("spelling", "is_given"), [("%y%m%d%H", True), ("%Y%m%d%H", False), ("%Y%m%d%H%M%S", False)]
)
def test_times_that_are_packed_in_a_number(form, spelling, is_given, tmp_path):
    times = [datetime(2009, 12, 30) + timedelta(hours=n) for n in range(60)]
    frame = pl.DataFrame({"id": range(60), "hour": [int(t.strftime(spelling)) for t in times]})
    frame = frame.cast({"hour": pl.Float64}) if form == "floats" else frame
    frame.write_parquet(path := tmp_path / "log")
    if form == "csv":
        written(tmp_path, ["id,hour", *(f"1,{t.strftime(spelling)}" for t in times)], "log")
    run = recviz.profile(path, "id", "hour", 1, time_format=spelling if is_given else None)
    assert run.timeline()["time"].to_list() == times


def test_hours_with_two_digits_for_the_year_need_no_format():
    times = [datetime(2014, 10, 21) + timedelta(hours=n) for n in range(60)]
    frame = pl.DataFrame({"id": range(60), "hour": [int(f"{t:%y%m%d%H}") for t in times]})
    assert recviz.profile(frame, "id", "hour", 1).timeline()["time"].to_list() == times


def test_numbers_that_only_start_like_dates_stay_numbers():
    frame = pl.DataFrame({"id": range(60), "n": range(20200101, 20200161)})
    assert recviz.profile(frame, "id", "n", 1).timeline()["time"].to_list() == frame["n"].to_list()


@pytest.mark.parametrize("form", ["csv", "parquet", "frame"])
@pytest.mark.parametrize("singles", [0, 1500])
@pytest.mark.parametrize(
    ("mark", "ids"),
    [
        (" ", "abcde"),
        (",", "12345"),
        ("|", ["Action", "Film Noir", "Drama"]),
        ("^", ["T1", "T2", "T3"]),
    ],
)
def test_lists_in_cells_are_asked_about_and_split(form, singles, mark, ids, tmp_path):
    rng = random.Random(0)
    bags = [sorted(rng.sample(ids, 1 if n < singles else rng.randint(1, 3))) for n in range(2000)]
    source = frame = pl.DataFrame({"name": "a name", "tags": map(mark.join, bags)})
    if form != "frame":
        getattr(frame, f"write_{form}")(source := tmp_path / "log")
    with pytest.raises(ValueError, match="'tags' seems to hold lists") as refusal:
        recviz.profile(source, "tags")
    assert f"list_separator={mark!r}" in str(refusal.value)
    run = recviz.profile(source, ["name", "tags"], list_separator={"tags": mark})
    found = {str(i): n for i, n in counts(run, "tags").items()}
    assert found == Counter(i for bag in bags for i in bag) and counts(run, "name") == {
        "a name": 2000
    }
    assert counts(recviz.profile(source, "tags", list_separator=""), "tags") == Counter(
        frame["tags"]
    )


def test_names_and_crossed_ids_are_single_with_a_word():
    names = ["whole milk", "milk chocolate bar", "New York", "York", "7 up", "bananas"] * 20
    frame = pl.DataFrame({"name": names, "cross": [f"{n % 7}|{n % 3}" for n in range(120)]})
    run = recviz.profile(frame, ["name", "cross"])
    assert counts(run, "name") == Counter(names) and len(counts(run, "cross")) == 21
    assert ["counts as one id" in note for note in run.notes] == [True, True]


@pytest.mark.parametrize("text_at", [0, 30_000, None])
def test_a_float_is_an_integer_only_among_numbers(text_at, tmp_path):
    cells = ["12", "12.0", "7"] * 10_000
    if text_at is not None:
        cells.insert(text_at, "abc")
    run = recviz.profile(written(tmp_path, ["id", *cells]), "id", memory="1MB")
    assert counts(run, "id") == ({12: 20_000, 7: 10_000} if text_at is None else Counter(cells))


def test_chunks_stay_small_when_long_lists_come_late(monkeypatch):
    from recviz.offline._profile import _Profile

    sizes, add = [], _Profile.add
    monkeypatch.setattr(_Profile, "add", lambda *a: (sizes.append(a[1].estimated_size()), add(*a)))
    parts = [
        pl.Series("past", np.ones(size, int)).arr.to_list() for size in ((2000, 1), (40_000, 50))
    ]
    run = recviz.profile(pl.concat(parts).to_frame(), "past", memory="40MB")
    assert run.tables()["lookups"].item() == 2_002_000 and max(sizes) < 2e6


def test_sorting_writes_in_step_with_the_log(monkeypatch):
    from recviz.offline import _chunks

    writes = []

    class Counted(tempfile.SpooledTemporaryFile):
        def write(self, data):
            writes[-1] += 1
            return super().write(data)

    monkeypatch.setattr(_chunks, "SpooledTemporaryFile", Counted)
    for lines in (100_000, 400_000):
        writes.append(0)
        times = np.random.default_rng(0).integers(50_000, size=lines)
        frame = pl.DataFrame({"t": times, "id": np.arange(lines) % 50})
        run = recviz.profile(frame, "id", "t", memory="2MB")
        ordered = recviz.profile(frame.sort("t", maintain_order=True), "id", memory="2MB")
        assert run.timeline()["mean_stride"].equals(ordered.timeline()["mean_stride"])
    assert writes[1] < 10 * writes[0]


def test_the_command_takes_columns_and_separators(tmp_path, capsys):
    path = written(tmp_path, ["1::a b::x|y", "2::b::y"], "movies.dat")
    options = ["--columns", "id,tags,kinds", "--list-separator", "|", "--list-separator", "tags= "]
    assert main(["profile", str(path), "--features", "tags,kinds", "--json", *options]) == 0
    assert [table["lookups"] for table in json.loads(capsys.readouterr().out)["tables"]] == [3, 3]
