"""The notebooks' data and model."""

import random
import subprocess
import sys
from datetime import datetime, timedelta
from importlib import import_module
from pathlib import Path

import polars as pl
import pytest
import torch

from recviz.sparse import dedup, to_kjt

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(NOTEBOOKS)
    grocery, grocery_model = import_module("grocery"), import_module("grocery_model")

PRODUCTS = pl.DataFrame(
    {
        "product_id": [100 + row for row in range(60)],
        "product_type": ["MILK", None] * 30,
        "product_category": ["DAIRY", "BREAD", None] * 20,
        "package_size": ["1 GA", None, None] * 20,
    }
).reverse()


@pytest.fixture(scope="module")
def purchases():
    """(time, basket, household, store, product id). Times are coarse, so that baskets tie."""
    rng, lines = random.Random(0), []
    for basket in range(150):
        time = datetime(2017, 9, 2) + timedelta(days=2 * rng.randrange(60))
        shared = (time, basket, rng.choice([10, 20, 20, 30]), rng.choice([5, 6]))
        lines += [(*shared, product) for product in rng.sample(range(99, 160), rng.randint(1, 6))]
    rng.shuffle(lines)
    return lines


def prepare(purchases, seed=0):
    names = ["transaction_timestamp", "basket_id", "household_id", "store_id", "product_id"]
    return grocery.prepare(pl.DataFrame(purchases, names, orient="row"), PRODUCTS, seed)


def test_examples_match_a_loop_that_sees_only_the_past(purchases):
    data = prepare(purchases)
    known = [(*line[:4], line[4] - 100) for line in sorted(purchases) if line[4] >= 100]
    expected = list(dict.fromkeys(line[:4] for line in known))
    assert len({(time, who) for time, _, who, _ in expected}) < len(expected)
    found = [
        basket
        for period in (data.train, data.held_out)
        for basket in pl.concat(period.batches(50)).partition_by("basket")
    ]
    for (now, basket, household, store), examples in zip(expected, found, strict=True):
        since = now - timedelta(days=grocery.HISTORY_DAYS)
        past = [p for time, _, who, _, p in known if who == household and since <= time < now]
        bought = [p for _, other, _, _, p in known if other == basket]
        that_day = {p for time, *_, p in known if time.date() == now.date()}
        assert examples.filter(label=1)["product"].to_list() == bought
        assert set(examples.filter(label=0)["product"]) <= that_day - set(bought)
        for example in examples.iter_rows(named=True):
            assert example["history"] == past[-grocery.HISTORY_LENGTH :]
            assert example["time"] == now
            assert data.labels["household"][example["household"]] == f"household {household}"
            assert data.labels["store"][example["store"]] == f"store {store}"
    assert {0, grocery.HISTORY_LENGTH} < set(data.train.baskets["history"].list.len())
    assert data.train.baskets["time"].max() < grocery.HELD_OUT_FROM
    assert data.held_out.baskets["time"].min() == grocery.HELD_OUT_FROM
    assert data.labels["product"][:3] == ["milk 1 ga #100", "#101", "milk #102"]
    assert data.rows == {"household": 3, "store": 2, "product": 60}


def test_the_seed_alone_decides_the_negatives(purchases):
    examples = prepare(purchases).train.examples
    assert examples.equals(prepare(purchases[::-1]).train.examples)
    assert not examples.equals(prepare(purchases, seed=1).train.examples)


def test_auc_matches_a_count_of_pairs():
    rng = random.Random(0)
    for _ in range(20):
        labels = [0, 1, *(rng.random() < 0.3 for _ in range(40))]
        scores = [rng.randrange(6) + label for label in labels]
        positives = [score for score, label in zip(scores, labels, strict=True) if label]
        negatives = [score for score, label in zip(scores, labels, strict=True) if not label]
        wins = [(p > n) + (p == n) / 2 for p in positives for n in negatives]
        assert grocery.auc(labels, scores) == pytest.approx(sum(wins) / len(wins))
    for labels, scores in (([1, 1], [0, 1]), ([0, 0], [0, 1]), ([0, 1], [0, float("nan")])):
        with pytest.raises(ValueError, match="AUC needs"):
            grocery.auc(labels, scores)


def test_a_period_scores_its_batches_in_order(purchases):
    assert prepare(purchases).held_out.auc(lambda batch: batch["label"]) == 1


def test_the_model_is_seeded_and_takes_either_kind_of_batch(purchases):
    data, before = prepare(purchases), torch.get_rng_state()
    first, second, other = (grocery_model.Recommender(data.rows, seed=s) for s in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), before)
    kjt = to_kjt(next(data.train.batches(64)), grocery.FEATURES)
    assert first(kjt).shape == (64,)
    assert torch.equal(first(kjt), second(dedup(kjt)))
    assert not torch.equal(first(kjt), other(kjt))


def test_the_real_data_loads_without_pandas_or_torchrec():
    script = """
import sys, grocery
data = grocery.load(households=20)
assert (data.rows["household"], data.rows["product"]) == (20, 92_331)
assert data.train.baskets["time"].is_sorted() and data.held_out.examples.height > 0
assert not {"pandas", "torchrec"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=NOTEBOOKS, check=True)
