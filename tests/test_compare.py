"""`Run.compare`, against plain loops over the same ids."""

from collections import Counter

import numpy as np
import pytest
import simulated
import torch
from torch import nn

import recviz

ROWS = 200


def bags(seed, steps, longest):
    random = np.random.default_rng(seed)
    return [
        [(random.zipf(1.4, random.integers(longest + 1)) * seed % ROWS).tolist() for _ in range(8)]
        for _ in range(steps)
    ]


def replay(batches, names=("item",), prefix=None, training=True):
    """Training moves every weight by 1 in all, so each row of 4 columns drifts by 2."""
    tables = nn.ModuleDict({name: nn.EmbeddingBag(ROWS, 4) for name in names})
    model = nn.ModuleDict({prefix: tables}) if prefix else tables
    with recviz.track(model.train(training)) as tracker:
        for batch in batches:
            ids = torch.tensor([i for bag in batch for i in bag], dtype=torch.long)
            for table in tables.values():
                table(ids, torch.tensor([0, *map(len, batch[:-1])]).cumsum(0))
            tracker.step()
        for table in tables.values():
            table.weight.data += training
    return tracker.snapshot()


def overlaps(a, b, hot):
    tops = [set(sorted(c, key=lambda row, c=c: (-c[row], row))[:hot]) for c in (a, b)]
    sizes = a.total(), b.total()
    return {
        "hot_overlap": len(tops[0] & tops[1]) / hot,
        "traffic_overlap": sum(min(a[row] / sizes[0], b[row] / sizes[1]) for row in a),
        "unseen_share": sum(n for row, n in a.items() if row not in b) / a.total(),
        "unseen_share_other": sum(n for row, n in b.items() if row not in a) / b.total(),
    }


def assert_has(line, wanted):
    assert {name: line[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)


def test_training_against_shorter_serving_under_another_prefix():
    fed = bags(1, 30, 3), bags(3, 11, 5)
    train = replay(fed[0], ("item", "user"), "fit")
    serve = replay(fed[1], ("ad", "item"), "serve", training=False)
    comparison = train.compare(serve, hot=10)
    tables, features = comparison.tables(), comparison.features()
    assert tables.select("table", "table_other", "found_in").rows() == [
        ("fit.item", "serve.item", "both"),
        ("fit.user", None, "this"),
        ("serve.ad", "serve.ad", "other"),
    ]
    assert features["found_in"].to_list() == ["both", "this", "other"]
    assert tables["exact"].all() and features["exact"].all()

    a, b = (Counter(i for batch in side for bag in batch for i in bag) for side in fed)
    item, user, ad = tables.to_dicts()
    assert_has(item, overlaps(a, b, 10))
    assert 0 < item["hot_overlap"] < 1
    assert_has(item, {"coverage": len(a) / ROWS, "coverage_diff": (len(a) - len(b)) / ROWS})
    assert_has(item, {"lookups_per_step_diff": a.total() / 30 - b.total() / 11})
    assert_has(item, {"drift_p50": 2, "drift_p50_other": 0, "drift_p99_diff": 2})
    assert (user["lookups"], user["lookups_other"], user["hot_overlap"]) == (a.total(), None, None)
    assert (ad["lookups"], ad["lookups_other"], ad["lookups_diff"]) == (None, b.total(), None)

    p, q = (Counter(len(bag) for batch in side for bag in batch) for side in fed)
    wanted = {
        "length_distance": sum(abs(p[n] / 240 - q[n] / 88) for n in range(6)) / 2,
        "mean_length_diff": a.total() / 240 - b.total() / 88,
        "empty_share": p[0] / 240,
        "empty_share_other": q[0] / 88,
    }
    assert_has(features.row(0, named=True), wanted)
    assert "1 of 3 tables" in repr(comparison)

    figure = comparison.plot(("<b>training", "serving"))
    assert figure.layout.yaxis.ticktext[0].startswith("user (&lt;b&gt;training only)")
    assert figure.data[0].x == (None, None, item["hot_overlap"])
    assert figure.data[3].x == (None, ad["coverage_other"], item["coverage_other"])
    assert "<b>" not in figure.layout.title.text and "estimate" not in figure.layout.title.text


def test_a_run_equals_itself_and_an_empty_run_has_no_overlap():
    run = replay(bags(1, 5, 3))
    same = run.compare(run).tables().row(0, named=True)
    assert_has(same, {"hot_overlap": 1, "traffic_overlap": 1, "unseen_share": 0, "skew_diff": 0})
    for comparison in (run.compare(replay([])), replay([]).compare(replay([]))):
        assert comparison.tables()["hot_overlap"].to_list() == [None]
        assert comparison.plot().data[0].x == (None,)


def test_tables_pair_only_when_it_is_clear_or_given():
    def named(*names):
        model = nn.Module()
        for name in names:
            *path, last = name.split(".")
            parent = model
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = getattr(parent, part)
            parent.add_module(last, nn.Embedding(16, 2))
        with recviz.track(model) as tracker:
            for name in names:
                model.get_submodule(name)(torch.arange(2))
        return tracker.snapshot()

    def pairs(a, b, **options):
        tables = a.compare(b, **options).tables().filter(found_in="both")
        return tables.select("table", "table_other").rows()

    ours, theirs = named("u.emb", "i.emb", "x.0"), named("m.i.emb", "m.ad.emb", "y.0")
    assert pairs(ours, theirs) == [("i.emb", "m.i.emb")]
    assert pairs(ours, theirs, tables={"u.emb": "i.emb"}) == [("u.emb", "m.i.emb")]
    with pytest.raises(ValueError, match="twice"):
        pairs(ours, theirs, tables={"u.emb": "0", "i.emb": "y.0"})
    with pytest.raises(KeyError, match="No table is named 'z'"):
        pairs(ours, theirs, tables={"z": "0"})
    with pytest.raises(ValueError, match="hot"):
        ours.compare(theirs, hot=0)
    with pytest.raises(TypeError, match=r"recviz\.load"):
        ours.compare("runs/today")


@pytest.mark.parametrize(("hot", "error"), [(20, 0), (4096, 0.05)])
def test_a_sampled_run_is_compared_on_its_heavy_rows_and_its_sample(hot, error):
    fed = [(torch.rand(30, 3000) ** power * 100_000).long() for power in (8, 4)]
    runs = []
    for batches, memory in zip(fed, ("500KB", "1GB"), strict=True):
        model = nn.Embedding(100_000, 8)
        with recviz.track(model, memory=memory) as tracker:
            for ids in batches:
                model(ids)
        runs.append(tracker.snapshot())
    wanted = overlaps(*(Counter(ids.flatten().tolist()) for ids in fed), hot)
    comparison = runs[0].compare(runs[1], hot=hot)
    line = comparison.tables().row(0, named=True)
    assert runs[0].tables()["row_sample"].item() < 1 and not line["exact"]
    assert line["hot_overlap"] == pytest.approx(wanted["hot_overlap"], abs=error)
    assert {name: line[name] for name in wanted} == pytest.approx(wanted, abs=0.05)
    assert "estimates" in comparison.plot().layout.title.text


def test_a_missing_rank_makes_estimates(tmp_path):
    simulated.write(tmp_path, simulated.record(2), rank=0, ranks=2)
    comparison = recviz.load(tmp_path).compare(simulated.run(2))
    assert not comparison.tables()["exact"].item() and not comparison.features()["exact"].item()


def many_tables(seed, odd):
    """35 large tables, whose hottest rows are a matter of chance, and some that `odd` changes."""
    generator = torch.Generator().manual_seed(seed)
    sizes = {f"t{at}": 5000 for at in range(35)} | dict.fromkeys(
        ("small", "fast", "nan", "idle", "apart"), 40
    )
    model = nn.ModuleDict({name: nn.Embedding(rows, 2) for name, rows in sizes.items()})
    with recviz.track(model) as tracker:
        for name, table in model.items():
            ids = torch.randint(sizes[name], (3000,), generator=generator)
            if odd and name == "small":
                ids = torch.cat([ids, ids[ids < 4].repeat(5)])
            if not (odd and name == "idle"):
                table(ids // 2 + 20 * odd if name == "apart" else ids)
            table.weight.data += {"fast": 5, "nan": torch.nan}.get(name * odd, 0.01 * (1 + odd))
    return tracker.snapshot()


def test_tables_rank_by_what_changed_beyond_chance_and_no_change_looks_missing():
    comparison = many_tables(0, True).compare(many_tables(1, False))
    change = dict(comparison.tables().select("table", "change").rows())
    odd = {"small", "fast", "nan", "idle", "apart"}
    moved = odd - {"fast", "nan"}
    assert min(map(change.get, moved)) > 0.2 > 0.02 > max(map(change.get, change.keys() - moved))
    assert set(list(change)[:3]) == moved and list(change)[3:5] == ["nan", "fast"]
    figure = comparison.plot(("new", "old"))
    ticks = [tick.strip() for tick in figure.layout.yaxis.ticktext]
    assert set(ticks[:5]) == odd
    said = {
        (ticks[note.y], note.text) for note in figure.layout.annotations if note.xref == "x domain"
    }
    assert {("idle", "not read in new"), ("apart", "0&#37;")} <= said
    assert ("nan", "NaN or infinite in new") in {
        (ticks[n.y], n.text) for n in figure.layout.annotations
    }


def test_tables_of_different_sizes_are_not_compared_by_row():
    ids, runs = torch.randint(1000, (20_000,)), []
    for rows in (1000, 50):
        with recviz.track(model := nn.Embedding(rows, 2)) as tracker:
            model(ids % rows)
        runs.append(tracker.snapshot())
    with pytest.warns(recviz.RecvizWarning, match="1,000 rows in this run and 50 in the other"):
        comparison = runs[0].compare(runs[1])
    columns = "unseen_share", "traffic_overlap", "exact", "rows_match", "change"
    assert comparison.tables().select(columns).row(0) == (None, None, False, False, 1)
    assert comparison.plot().layout.annotations[0].text == "rows do not match"
    assert (
        runs[0].compare(runs[1], same_ids=True).tables()["unseen_share"][0]
        == (ids >= 50).double().mean()
    )
