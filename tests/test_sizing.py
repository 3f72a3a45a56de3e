"""`Run.collisions` and `Run.sizing`, against plain loops."""

from collections import Counter, defaultdict
from hashlib import blake2b, md5

import numpy as np
import polars as pl
import pytest
import simulated
import torch
import zoo
from torch import nn

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")


def by_loop(ids, rows, hashed=lambda i: i):
    counts, by_row = Counter(ids), defaultdict(list)
    for i, count in counts.items():
        by_row[hashed(i) % rows].append(count)
    shared = sum(len(own) for own in by_row.values() if own[1:])
    return rows, len(counts), shared, 1 - sum(map(max, by_row.values())) / counts.total()


def blake(text):
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")


def wide(i):
    return int(md5(str(i).encode()).hexdigest(), 16)


def drawn(size=20_000, vocabulary=3000, seed=0):
    random = np.random.default_rng(seed)
    return random.permutation(vocabulary)[(vocabulary * random.random(size) ** 3).astype(int)]


class Hashed(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids % self.num_embeddings)


def tracked(model, ids, **options):
    with recviz.track(model, **options) as tracker:
        for batch in torch.from_numpy(ids).split(500):
            model(batch)
    return tracker.snapshot()


@pytest.mark.parametrize(
    ("spelled", "dtype", "own", "given"),
    [
        (lambda i: i - 1000, pl.Int64, lambda i: i, None),
        (lambda i: 2**64 - 1 - 7 * i, pl.UInt64, lambda i: i, None),
        (lambda i: f"{i:05}", pl.String, blake, None),
        (lambda i: f"{i:05}", pl.String, wide, wide),
        (lambda i: i, pl.Int32, wide, wide),
    ],
)
def test_planned_sizes_match_a_loop(spelled, dtype, own, given):
    ids, sizes = list(map(spelled, drawn().tolist())), [1, 97, 1000, 3000, 10**12]
    run = recviz.profile(pl.DataFrame({"id": pl.Series(ids, dtype=dtype)}), "id")
    lines = run.collisions("id", sizes, hash=given)
    assert lines["exact"].all()
    assert lines.drop("exact").rows() == [pytest.approx(by_loop(ids, size, own)) for size in sizes]
    counts, pairs = Counter(ids), run.colliding_pairs("id", 97, hash=given, most=10**6)
    assert pairs["lookups_other"].sum() == round(lines["displaced_share"][1] * len(ids))
    assert pairs["lookups_other"].is_sorted(descending=True)
    for row, first, most, other, fewer, _ in pairs.rows():
        assert own(first) % 97 == own(other) % 97 == row
        assert counts[first] == most >= fewer == counts[other]


@pytest.mark.parametrize("spelled", [lambda i: i, str])
def test_past_memory_it_is_an_estimate(spelled):
    ids = list(map(spelled, drawn(400_000, 150_000).tolist()))
    run, sizes = (
        recviz.profile(pl.DataFrame({"id": ids}), "id", memory="4MB"),
        [5000, 100_000, 10**6],
    )
    for *line, exact in run.collisions("id", sizes).rows():
        wanted = by_loop(ids, line[0], blake if spelled is str else spelled)
        assert not exact and line[:3] == pytest.approx(wanted[:3], rel=0.1)
        assert line[3] == pytest.approx(wanted[3], abs=0.03)


def test_a_table_that_hashes_says_what_really_happens(tmp_path):
    ids = drawn()
    run = tracked(Hashed(200, 4), ids, log_dir=tmp_path / "log")
    run.save(tmp_path / "run")
    for rank in range(2):
        simulated.write(
            tmp_path / "job", simulated.read(next(tmp_path.glob("log/*/rank-*"))), rank, 2
        )
    for own in (run, *(recviz.load(tmp_path / name) for name in ("run", "log", "job"))):
        assert own.collisions("embedding").row(0) == pytest.approx(
            (*by_loop(ids.tolist(), 200), True)
        )
        assert own.collisions("embedding", [999]).row(0)[:4] == pytest.approx(
            by_loop(ids.tolist(), 999)
        )
        (found,) = own.findings().filter(kind="collisions").to_dicts()
        assert (found["severity"], found["value"]) == (
            "warning",
            pytest.approx(by_loop(ids.tolist(), 200)[3]),
        )
    assert run.colliding_pairs("embedding").equals(run.colliding_pairs("embedding", 200))
    assert tracked(Hashed(2950, 4), ids).findings().is_empty()


def test_ids_that_come_before_any_is_hashed_count_and_padding_does_not():
    ids = np.sort(drawn())
    run = tracked(Hashed(1000, 4, padding_idx=0), ids)
    wanted = by_loop(ids[ids % 1000 > 0].tolist(), 1000)
    assert run.collisions("embedding").row(0) == pytest.approx((*wanted, True))


def test_a_managed_collision_table_gives_the_share_of_its_overflow_slot():
    case = zoo.build("managed-ebc")
    with recviz.track(case.model) as tracker:
        for batch in zoo.batches(10):
            case.step(batch)
    run = tracker.snapshot()
    line, counts = run.collisions("item").row(0, named=True), zoo.counts_of(run, "item")
    assert line["displaced_share"] == counts[line["rows"] - 1] / counts.total() > 0
    assert (line["ids"], line["exact"]) == (None, False)
    with pytest.raises(ValueError, match=r"recviz\.profile"):
        run.collisions("item", 100)


@pytest.mark.parametrize("rows", [20, 5000])
def test_more_ids_than_fit_in_memory_are_estimated(rows):
    ids = drawn(100_000, 60_000)
    run = tracked(Hashed(rows, 4), ids, memory="2MB")
    line, wanted = run.collisions("embedding").row(0), by_loop(ids.tolist(), rows)
    assert not line[4] and line[3] == pytest.approx(wanted[3], abs=0.06)
    assert (
        line[1] == pytest.approx(wanted[1], rel=0.15) or "at least" in run.findings()["message"][0]
    )


def test_a_plain_table_takes_its_rows_for_ids_and_bad_input_is_named():
    ids = drawn()
    run = tracked(nn.Embedding(3000, 4), ids, labels={"embedding": [f"n{i}" for i in range(3000)]})
    assert run.collisions("embedding", 50).row(0)[:4] == pytest.approx(by_loop(ids.tolist(), 50))
    worst = run.colliding_pairs("embedding", 50).row(0, named=True)
    assert (worst["label"], worst["label_other"]) == (f"n{worst['id']}", f"n{worst['id_other']}")
    for options, error, words in [
        ({}, ValueError, "give sizes"),
        ({"rows": [0]}, ValueError, "not a number of rows"),
        ({"rows": "1000"}, ValueError, "not a number of rows"),
        ({"rows": 5, "hash": str}, TypeError, "return an integer"),
        ({"hash": abs}, ValueError, "Give those too"),
    ]:
        with pytest.raises(error, match=words):
            run.collisions("embedding", **options)


@pytest.mark.parametrize("seed", range(4))
def test_sizing_matches_a_loop(seed):
    ids = drawn(3000 * 3**seed, seed=seed)
    counts = np.sort(np.unique(ids, return_counts=True)[1])[::-1]
    wanted = [1 + int((counts.cumsum() * 100 < percent * len(ids)).sum()) for percent in (90, 99)]
    for run in (
        tracked(nn.Embedding(3000, 1), ids),
        recviz.profile(pl.DataFrame({"a": ids}), "a", None, 500),
    ):
        line = run.sizing().row(0, named=True)
        assert [line[name] for name in ("touched", "rows_90", "rows_99")] == [len(counts), *wanted]
        assert line["touched"] <= line["expected_touched"] == pytest.approx(3000, rel=0.2)
        if run.steps >= 8:
            earlier = len(set(ids[: len(ids) * 3 // 4]))
            assert line["recent_share"] == pytest.approx(1 - earlier / len(counts), abs=0.005)
        served, growth = run.plot.sizing().data
        assert served.y == pytest.approx(counts.cumsum()[served.x.astype(int) - 1] / len(ids))
        assert growth.y.tolist() == [len(set(ids[: steps * 500])) for steps in growth.x]


def test_ids_that_always_come_several_times_are_still_seen_to_grow():
    ids = np.random.default_rng(0).integers(5000, size=5000).repeat(20)
    line = recviz.profile(pl.DataFrame({"a": ids}), "a").sizing().row(0, named=True)
    assert line["touched"] < 3300 and line["expected_touched"] == pytest.approx(5000, rel=0.15)
