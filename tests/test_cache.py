"""Cache curves against a simulated LRU cache, and constraints in TorchRec's real planner."""

import sys
from collections import OrderedDict
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
import torchrec
import zoo
from torch import nn
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

import recviz
from recviz.sparse import dedup

sys.path.insert(0, str(Path(__file__).parents[1] / "notebooks"))
import grocery

pytestmark = pytest.mark.usefixtures("loops")


def simulated(steps, size):
    held, hits, lookups = OrderedDict(), 0, 0
    for ids in steps:
        for row in dict.fromkeys(ids):
            lookups += 1
            hits += row in held
            held[row] = held.move_to_end(row) if row in held else None
            if len(held) > size:
                held.popitem(last=False)
    return hits / lookups


def curve_of(steps, rows, look_every=0, **options):
    model = nn.Embedding(rows, 1)
    with recviz.track(model, **options) as tracker:
        for step, ids in enumerate(steps):
            model(torch.tensor(ids, dtype=torch.int64))
            if look_every and step % look_every == 0:
                repr(tracker)
    return tracker.snapshot().cache_curve("embedding")


@pytest.mark.parametrize("seed", range(5))
def test_a_short_run_is_exact_at_every_size(seed):
    rng = np.random.default_rng(seed)
    steps = [
        (rng.random(rng.integers(0, 30)) ** (seed + 1) * 40).astype(int).tolist() for _ in range(60)
    ]
    curve = curve_of(steps, 45, look_every=seed)
    assert curve["cache_rows"].to_list() == list(range(1, 46)) and curve["exact"].all()
    np.testing.assert_allclose(curve["hit_rate"], [simulated(steps, size) for size in range(1, 46)])


def test_two_features_of_a_table_share_its_cache():
    case, fed = zoo.build("ebc"), zoo.batches(30)
    with recviz.track(case.model) as tracker:
        tracker.step()
        for batch in fed:
            case.step(batch)
            repr(tracker)
            case.step(batch)
            tracker.step()
    steps = [zoo.flat(batch["iid"] + batch["seen"]) for batch in fed]
    rates = tracker.snapshot().cache_curve("item")["hit_rate"]
    np.testing.assert_allclose(rates, [simulated(steps, size) for size in range(1, 61)])


def test_a_long_run_is_estimated_over_all_its_steps(tmp_path):
    rng = np.random.default_rng(0)
    # Narrow at first and wide later, so that the latest steps alone would give another curve.
    steps = [rng.integers(0, 150 if step < 700 else 900, 100).tolist() for step in range(1400)]
    curve = curve_of(steps, 1000, log_dir=tmp_path)
    assert not curve["exact"].any() and set(curve["first_step"]) == {0}
    for size in (50, 120, 200, 500, 1000):
        assert curve["hit_rate"][size - 1] == pytest.approx(simulated(steps, size), abs=0.02)
    assert recviz.load(tmp_path).cache_curve("embedding").equals(curve)


@pytest.mark.parametrize("shuffled", [False, True])
def test_within_two_points_on_the_grocery_data(shuffled):
    steps, rates = grocery_steps(shuffled)
    curve = curve_of(steps, 68_509)
    assert not curve["exact"].any()
    for size, rate in rates.items():
        assert curve["hit_rate"][size - 1] == pytest.approx(rate, abs=0.02)


@cache
def grocery_steps(shuffled):
    """With the hit rates of some caches."""
    purchases = grocery._read("transactions").sort("transaction_timestamp", maintain_order=True)
    ids = purchases.select(pl.col("product_id").rank("dense") - 1).to_series().to_numpy()
    ids = np.random.default_rng(0).permutation(ids) if shuffled else ids
    steps = [part.tolist() for part in np.array_split(ids, len(ids) // 512)]
    return steps, {size: simulated(steps, size) for size in (1000, 4000, 13_700, 40_000)}


def test_a_vast_table_and_an_unused_one():
    model = nn.ModuleList(
        [nn.Embedding.from_pretrained(torch.ones(1, 1).expand(10**9, 1)), nn.Embedding(5, 1)]
    )
    with recviz.track(model) as tracker:
        for ids in ([7, 10**8], [10**8, 7]):
            model[0](torch.tensor(ids))
    run = tracker.snapshot()
    assert run.cache_curve("0").select("cache_rows", "hit_rate").rows() == [
        (1, 0.25),
        (2, 0.5),
        (10**9, 0.5),
    ]
    assert run.cache_curve("1").shape == (0, 4)


def test_measured_constraints_balance_a_skewed_model():
    lengths = [60, 1, 60, 1, 1, 1, 1, 1]
    tables = [
        torchrec.EmbeddingBagConfig(
            name=f"t{i}", num_embeddings=5000, embedding_dim=16, feature_names=[f"f{i}"]
        )
        for i in range(len(lengths))
    ]
    model = zoo.Net(torchrec.EmbeddingBagCollection(tables))
    with recviz.track(model) as tracker:
        model(
            zoo.kjt(
                {f"f{i}": torch.randint(0, 5000, (8, n)).tolist() for i, n in enumerate(lengths)}
            )
        )
    measured = tracker.snapshot().planner_constraints()
    assert [c.pooling_factors for c in measured.values()] == [[n] for n in lengths]

    def busiest_share(constraints):
        for own in constraints.values():
            own.sharding_types = ["table_wise"]
        planner = EmbeddingShardingPlanner(
            Topology(2, "cpu"), batch_size=512, constraints=constraints
        )
        plan = planner.plan(model, [EmbeddingBagCollectionSharder()]).plan["sparse"]
        loads = np.bincount([plan[table.name].ranks[0] for table in tables], lengths)
        return loads.max() / loads.sum()

    assert busiest_share(measured) == 0.5
    assert busiest_share({table.name: ParameterConstraints() for table in tables}) > 0.9


def test_offload_stats_give_torchrec_the_simulated_miss_rates():
    case, fed = zoo.build("ebc"), zoo.batches(50)
    with recviz.track(case.model) as tracker:
        for batch in fed:
            case.step(batch)
    constraints = tracker.snapshot().planner_constraints(offload_stats=True)
    steps = [zoo.flat(batch["uid"]) for batch in fed]
    stats = constraints["user"].cache_params.stats
    for size in (4, 10, 20, 39):
        assert stats.expected_miss_rate(size / 40) == pytest.approx(1 - simulated(steps, size))
    assert stats.expected_lookups == round(np.mean([len(set(ids)) for ids in steps]))
    assert stats.cacheability == pytest.approx(
        1 - np.mean([simulated(steps, n) for n in range(1, 41)]), abs=0.02
    )
    assert constraints["item"].feature_names == ["iid", "seen"]

    for own in constraints.values():
        own.compute_kernels, own.sharding_types = ["fused_uvm_caching"], ["table_wise"]
    planner = EmbeddingShardingPlanner(Topology(2, "cuda"), constraints=constraints)
    plan = planner.plan(case.model, [EmbeddingBagCollectionSharder()]).plan["sparse"]
    assert plan["user"].cache_params.stats.cacheability == stats.cacheability


def test_pooling_factors_are_per_example_in_a_variable_batch():
    case = zoo.build("ebc")
    with recviz.track(case.model) as tracker:
        case.model(
            dedup(zoo.kjt({"uid": [[1, 2]] * 4, "iid": [[1], [2], [3], [4]], "seen": [[]] * 4}))
        )
    factors = {
        name: c.pooling_factors for name, c in tracker.snapshot().planner_constraints().items()
    }
    assert factors == {"user": [0.5], "item": [1, 0], "tag": [0]}


def test_one_table_name_in_two_modules_is_refused():
    towers = nn.ModuleList(torchrec.EmbeddingBagCollection(zoo.configs()) for _ in range(2))
    with pytest.raises(ValueError, match="both as 'user'"):
        recviz.track(towers).snapshot().planner_constraints()
