"""`Run.timeline` against a plain loop, and `shift` on the grocery year and on made-up traffic."""

from collections import Counter

import numpy as np
import polars as pl
import pytest
import simulated
import switches
import torch
import zoo
from test_grocery import grocery
from torch import nn

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")


def bags_of(random, rows, longest=4):
    sizes = random.integers(longest + 1, size=random.integers(3, 12))
    return [(random.zipf(1.3, size) % rows).tolist() for size in sizes]


def feed(table, bags):
    ids = torch.tensor([i for bag in bags for i in bag], dtype=torch.long)
    return table(ids, torch.tensor([0, *map(len, bags[:-1])]).cumsum(0))


def tracked(batch, steps=200, evaluates=lambda step: False, **options):
    model = nn.Embedding(options.pop("rows", 20_000), 2, padding_idx=options.pop("padding", None))
    with recviz.track(model, **options) as tracker:
        for step in range(steps):
            model.train(not evaluates(step))(torch.as_tensor(batch(step)))
    return tracker.snapshot()


def shifts(run):
    return run.findings().filter(kind="shift")


@pytest.mark.parametrize(("seed", "steps"), [(0, 1), (1, 64), (2, 65), (3, 300)])
def test_every_window_matches_a_loop(seed, steps, loops):
    random, model = np.random.default_rng(seed), nn.EmbeddingBag(500, 2, padding_idx=3)
    fed = [bags_of(random, 500) for _ in range(steps)]
    with recviz.track(model) as tracker:
        for step, bags in enumerate(fed):
            feed(model.train(step % 7 != 5), bags)
    lines, seen = tracker.snapshot().timeline().to_dicts(), set()
    assert 32 < len(lines) <= 64 or len(lines) == steps
    assert [line["first_step"] for line in lines] == [
        0,
        *(own["last_step"] + 1 for own in lines[:-1]),
    ]
    assert lines[-1]["last_step"] == steps - 1
    for line in lines:
        own = range(line["first_step"], line["last_step"] + 1)
        bags = [[i for i in bag if i != 3] for step in own for bag in fed[step]]
        ids = Counter(i for bag in bags for i in bag)
        total = ids.total() or None
        wanted = {
            "lookups": ids.total(),
            "eval_lookups": sum(i != 3 for s in own if s % 7 == 5 for bag in fed[s] for i in bag),
            "new_row_share": total and sum(n for i, n in ids.items() if i not in seen) / total,
            "top_row_share": total and max(ids.values()) / total,
            "empty_share": bags.count([]) / len(bags),
            "mean_length": ids.total() / len(bags),
            "mean_stride": len(bags) / len(own),
            "exact": True,
        }
        assert {name: line[name] for name in wanted} == pytest.approx(wanted)
        seen |= set(ids)


@pytest.mark.parametrize("kind", ["ebc", "fused", "ec"])
def test_each_feature_of_a_real_module_adds_up(kind):
    case = zoo.build(kind)
    with recviz.track(case.model) as tracker:
        for batch in zoo.batches(70):
            case.step(batch)
    run = tracker.snapshot()
    sums = run.timeline().group_by("feature", "table").agg(pl.col("lookups").sum())
    assert sorted(sums.rows()) == sorted(run.features().select(sums.columns).rows())


def test_a_sample_is_close_and_does_not_depend_on_when_counting_ran():
    random = np.random.default_rng(0)
    # Columns of ids in ranges of their own, which a sample at a fixed stride would not see evenly.
    fed = random.zipf(1.2, (150, 500, 8)) % 100_000 + np.arange(8) * 100_000
    model, runs = nn.Embedding(800_000, 1), []
    for asks in (False, True):
        with recviz.track(model) as tracker:
            for ids in fed:
                model(torch.from_numpy(ids))
                if asks:
                    tracker.metrics()
        runs.append(tracker.snapshot().timeline())
    assert runs[0].equals(runs[1]) and not runs[0]["exact"].any()
    for line in runs[0].to_dicts():
        own, before = fed[line["first_step"] : line["last_step"] + 1], fed[: line["first_step"]]
        assert line["lookups"] == own.size
        assert line["new_row_share"] == pytest.approx(1 - np.isin(own, before).mean(), abs=0.05)
        assert line["top_row_share"] == pytest.approx(
            np.bincount(own.ravel()).max() / own.size, abs=0.015
        )


@pytest.mark.parametrize("moved", [0, 0.3, 0.6, 1])
def test_divergence_is_the_share_of_lookups_that_moved(moved):
    random = np.random.default_rng(0)

    def batch(step):
        ids = random.zipf(1.2, 1024) % 5000
        return ids + 10_000 * (random.random(1024) < moved * (step == 40))

    divergence = tracked(batch, 41).timeline()["divergence"]
    assert divergence[0] is None and divergence[1:40].max() < 0.06
    assert moved - 0.12 <= divergence[40] <= moved + 0.05


@pytest.mark.parametrize("at", [4, 9, 23, 121, 192])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda ids: ids + 10_000, "went to other rows"),
        (lambda ids: ids * 0, "row 0 went from 0% of its lookups to 100%"),
        (lambda ids: ids % 500, "went to other rows"),
        (lambda ids: ids[:, :1], "mean bag length went from 4 to 1"),
        (lambda ids: ids.where(torch.arange(64)[:, None] < 16, 19_999), "from 0% to 75%"),
    ],
)
def test_a_fault_is_named_and_dated(fault, words, at):
    def batch(step):
        ids = torch.randint(5000, (64, 4))
        return fault(ids) if step >= at else ids

    run = tracked(batch, padding=19_999)
    (found,) = shifts(run).to_dicts()
    assert (found["feature"], found["severity"]) == ("embedding", "warning")
    assert abs(found["step"] - at) <= 1 and words in found["message"]
    assert f"step {found['step']}" in found["message"]
    assert [shape.x0 for shape in run.plot.timeline().layout.shapes] == [found["step"]] * 6
    if "other rows" in words and at > 20:
        (since,) = run.plot.timeline().select_traces({"name": "than before the shift"})
        assert max(filter(None, since.y)) == pytest.approx(found["value"], abs=0.04)


def test_a_warning_stays_while_the_run_grows_forty_times_as_long():
    model, random, found = nn.Embedding(20_000, 2), np.random.default_rng(0), []
    with recviz.track(model) as tracker:
        for step in range(1, 2001):
            model(torch.from_numpy(skewed(random, 256) + 10_000 * (step > 50)))
            if step in (60, 125, 250, 500, 1000, 2000):
                found += shifts(tracker.snapshot())["step"].to_list()
    assert found == pytest.approx([50] * 6, abs=1)


def test_a_feature_that_stops_is_warned_of_once():
    run = tracked(lambda step: torch.randint(1, 5000, (64,)) * (step < 120), padding=0)
    assert run.findings().select("kind", "step").rows() == [("empty_feature", 120)]
    assert run.findings(mute="empty_feature").select("kind", "step").rows() == [("shift", 120)]


def test_a_fault_that_ends_and_a_second_one_are_both_told():
    def batch(step):
        return torch.randint(5000, (256,)) * (not 60 <= step < 80) + 10_000 * (step >= 150)

    first, second = shifts(tracked(batch)).sort("step").to_dicts()
    assert (first["step"], first["row"], second["step"]) == (60, 0, pytest.approx(150, abs=1))
    assert "as before again by step 80" in first["message"] and "again" not in second["message"]


def skewed(random, size, rows=5000):
    return (rows * random.random(size) ** 3).astype(np.int64)


HABITS = {
    "steady": lambda r, step: skewed(r, 256),
    "tiny batches": lambda r, step: skewed(r, 3),
    "drift": lambda r, step: skewed(r, 256) + 20 * step,
    "sorted by user": lambda r, step: np.arange(256) // 16 + 16 * step,
    "epochs of that": lambda r, step: np.arange(256) // 16 + 16 * (step % 130),
    "epochs in time order": lambda r, step: skewed(r, 256) + 30 * (step % 170),
    "weekends": lambda r, step: (
        skewed(r, (256, 3)) + 6000 if step % 42 >= 30 else skewed(r, (256, 2))
    ),
    "bursts of new users": lambda r, step: np.where(
        r.random(256) < 0.5 * (step % 90 >= 75),
        6000 + step // 90 * 900 + skewed(r, 256, 900),
        skewed(r, 256),
    ),
    "one burst": lambda r, step: np.where(
        r.random(256) < 0.4 * (200 <= step < 212), 6000 + skewed(r, 256), skewed(r, 256)
    ),
    "growing batches": lambda r, step: skewed(r, 64 << step // 100),
    "histories that fill": lambda r, step: skewed(r, (64, min(1 + step, 20))),
    "padding that gives way": lambda r, step: skewed(r, 256) * (r.random(256) < step / 24),
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("seed", range(2))
def test_what_real_logs_do_is_no_fault(habit, seed):
    random = np.random.default_rng(seed)
    assert shifts(tracked(lambda step: HABITS[habit](random, step), 400)).is_empty()


def test_a_made_up_first_batch_is_no_fault():
    assert shifts(tracked(lambda step: torch.randint(5000, (256,)) * (step > 0), 40)).is_empty()


def test_evaluation_is_no_fault_unless_it_is_all_that_runs():
    def batch(step):
        return torch.arange(20_000).view(-1, 50) if step >= 150 else torch.randint(5000, (256, 1))

    run = tracked(batch, evaluates=lambda step: step >= 150)
    assert shifts(run).is_empty() and run.timeline()["mean_length"][-1] == 50
    assert shifts(tracked(batch, evaluates=lambda step: True))["step"].to_list() == [150]


@pytest.mark.parametrize("memory", ["1GB", "2MB"])
@pytest.mark.parametrize("large", [False, True])
def test_it_is_saved_and_merged_over_ranks(tmp_path, monkeypatch, large, memory):
    model = nn.Embedding(40_000, 2)
    with recviz.track(model, log_dir=tmp_path / "log", memory=memory) as tracker:
        for step in range(100):
            model(
                torch.from_numpy(
                    skewed(np.random.default_rng(step), 512, 20_000) + 20_000 * (step >= 60)
                )
            )
    run, log = tracker.snapshot(), tmp_path / "log"
    run.save(tmp_path / "run")
    assert recviz.load(tmp_path / "run").timeline().equals(run.timeline())
    if large:
        switches.take_every_log_for_large(monkeypatch)
    else:
        part, log = simulated.read(next(log.glob("*/rank-*"))), tmp_path / "job"
        for rank in range(3):
            simulated.write(log, part, rank, 3, "finished")
    merged = recviz.load(log)
    assert merged.timeline()["lookups"].to_list() == [1024 * (1 if large else 3)] * 50
    assert merged.timeline()["mean_stride"].to_list() == [512] * 50
    assert [abs(step - 60) <= 2 for own in (run, merged) for step in shifts(own)["step"]] == [
        True
    ] * 2


def test_a_rank_that_ends_early_takes_its_users_along_and_that_is_no_shift(tmp_path):
    model = nn.Embedding(200, 2)
    for rank, steps in enumerate((60, 40)):
        fed = torch.randint(100, (steps, 200)) + 100 * rank
        log = simulated.logged(model, lambda _, fed=fed: list(map(model, fed)))
        simulated.write(tmp_path, log, rank, 2, "finished")
    run = recviz.load(tmp_path)
    assert run.timeline()["divergence"][40] > 0.4 and shifts(run).is_empty()


@pytest.fixture(scope="module")
def year():
    data = grocery.load()
    return pl.concat(data.train.batches(1 << 20)).select(grocery.FEATURES), data.rows


def profiled(lines, batch_size=4096, **options):
    tables = {name: "product" if name == "history" else name for name in lines.columns}
    return recviz.profile(lines, tables, batch_size=batch_size, progress=False, **options)


def test_the_grocery_year_has_no_shift_at_any_time_in_order_shuffled_or_repeated(year):
    lines = year[0]
    logs = [lines, lines.sample(fraction=1, shuffle=True, seed=0), pl.concat([lines[::4]] * 3)]
    logs += [pl.concat([lines[: 4096 * 12]] * 3)]
    logs += [lines[: 4096 * steps] for steps in (5, 9, 14, 22, 40, 70, 150)]
    runs = list(map(profiled, logs))
    # Negatives are drawn from the day's products, and in a run of a few days each midnight shows.
    runs += [profiled(lines[:33_000], 256), profiled(lines[759_000:800_000], 1024)]
    assert [shifts(run)["message"].to_list() for run in runs] == [[]] * len(runs)


def rekeyed(name, rows):
    return (
        pl.lit(pl.Series(np.random.default_rng(0).permutation(rows), dtype=pl.Int32))
        .gather(name)
        .alias(name)
    )


@pytest.mark.parametrize("shuffled", [False, True])
def test_faults_in_the_grocery_year_are_found_in_their_feature(year, shuffled):
    lines, rows = year[0][::2], year[1]
    lines = lines.sample(fraction=1, shuffle=True, seed=0) if shuffled else lines
    faults = [
        {
            "store": (13, rekeyed("store", rows["store"])),
            "household": (170, rekeyed("household", rows["household"])),
            "history": (99, pl.col("history").list.tail(16)),
            "product": (250, rekeyed("product", rows["product"])),
        },
        {
            "household": (141, pl.col("store")),
            "store": (141, pl.col("household")),
            "product": (61, pl.lit(0, pl.Int32)),
        },
    ]
    for planted in faults:
        changed = (
            pl.when(pl.int_range(pl.len()) >= 4096 * step).then(fault).otherwise(name).alias(name)
            for name, (step, fault) in planted.items()
        )
        # This leaves each feature the sample that it would have among dozens.
        found = shifts(profiled(lines.with_columns(changed), memory="32MB")).to_dicts()
        assert sorted(line["feature"] for line in found) == sorted(planted)
        for line in found:
            assert abs(line["step"] - planted[line["feature"]][0]) <= 4
            assert ("swapped" in line["message"]) == (
                "history" not in planted and line["feature"] != "product"
            )


def zipf(random, size, rows=5000):
    odds = (1 / np.arange(1, rows + 1)).cumsum()
    return np.searchsorted(odds / odds[-1], random.random(size))


@pytest.mark.parametrize("stuck_at", [4321, 19_999], ids=["constant", "empty"])
@pytest.mark.parametrize("starts", [[100, 350], [60, 160, 260, 370], [40, 110, 180, 250, 370]])
def test_no_outage_erases_another(starts, stuck_at):
    random = np.random.default_rng(0)

    def batch(step):
        is_out = any(start <= step < start + 30 for start in starts) or step >= starts[-1]
        return np.full(256, stuck_at) if is_out else zipf(random, 256)

    found = tracked(batch, 400, padding=19_999).findings().filter(severity="warning")["step"]
    for start in (starts[0], starts[-1]):
        assert any(abs(step - start) <= 8 for step in found)


@pytest.mark.parametrize("ramp", [100, 250, 400])
@pytest.mark.parametrize("moved", [lambda ids: 0 * ids + 4321, lambda ids: ids + 5000])
def test_a_break_by_degrees(moved, ramp):
    random = np.random.default_rng(0)

    def batch(step):
        ids = zipf(random, 256)
        return np.where(random.random(256) < (step - 200) / ramp, moved(ids), ids)

    (found,) = shifts(tracked(batch, 700)).to_dicts()
    assert 190 <= found["step"] <= 200 + ramp / 2


def ratings(seed, lines=100_000):
    """In time order. A user rates a few to hundreds of films at once, and films come and fade."""
    random, films = np.random.default_rng(seed), 6000
    released = np.sort(random.uniform(-1, 1, films))
    fame, taste = random.lognormal(0, 1.6, films), random.normal(size=(films, 3))
    items = []
    while len(items) < lines:
        age = len(items) / lines - released
        odds = (
            fame
            * (age > 0)
            * (1 + 6 * np.exp(-15 * abs(age)))
            * np.exp(taste @ random.normal(0, 0.5, 3))
        )
        size = int(min(20 + random.lognormal(4, 1.3), 2000))
        items += random.choice(films, size, replace=False, p=odds / odds.sum()).tolist()
    return np.array(items[:lines]), random.permutation(films)


@pytest.mark.parametrize("seed", range(6))
def test_renumbering_shows_amid_the_bursts_of_ratings(seed):
    items, others = ratings(seed)
    assert shifts(profiled(pl.DataFrame({"film": items}), 512)).is_empty()
    items[66_560:] = others[items[66_560:]]
    (found,) = shifts(profiled(pl.DataFrame({"film": items}), 512)).to_dicts()
    assert abs(found["step"] - 130) <= 4


@pytest.mark.parametrize("until", [45, None])
@pytest.mark.parametrize(
    "fault", [lambda ids: ids + 10_000, lambda ids: 0 * ids + 77, lambda ids: ids[:, :1]]
)
def test_a_warning_stays_however_long_the_run_goes_on(fault, until, tmp_path):
    model, random, found = nn.Embedding(20_000, 2), np.random.default_rng(0), []
    with recviz.track(model) as tracker:
        for step in range(6000):
            ids = skewed(random, (64, 4))
            model(torch.from_numpy(fault(ids) if 25 <= step < (until or np.inf) else ids))
            if step in (60, 500, 2000):
                found.append(shifts(tracker.snapshot())["step"].to_list())
    tracker.snapshot().save(tmp_path / "run")
    found.append(shifts(recviz.load(tmp_path / "run"))["step"].to_list())
    assert found == [[pytest.approx(25, abs=1)]] * 4
