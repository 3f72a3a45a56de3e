"""Every kind of module, against a plain loop and a full weight diff."""

import random
from collections import Counter

import numpy as np
import pytest
import switches
import torch
import zoo

import recviz

pytestmark = [
    pytest.mark.usefixtures("one_rank", "loops"),
    pytest.mark.filterwarnings("error::recviz.RecvizWarning"),
]


@pytest.fixture(params=["copied", "first-lookup"])
def origin(request, monkeypatch):
    """Both ways of knowing where a row started; the second is for tables too large to copy."""
    if request.param == "first-lookup":
        switches.never_copy_tables(monkeypatch)
    return request.param


@pytest.mark.parametrize("name", zoo.CASES)
def test_counts_steps_and_drift_equal_the_oracles(name, origin):
    case, fed = zoo.build(name), zoo.batches(11)
    before = case.weights()
    with recviz.track(case.model) as tracker:
        for batch in fed:
            case.step(batch)
    run, after = tracker.snapshot(), case.weights()

    assert (run.steps, run.notes) == (11, ())
    assert run.tables()["table"].to_list() == list(case.tables)
    for table, rows in case.steps_of_rows(fed).items():
        wanted = [(row, len(steps), 0, steps[0], steps[-1]) for row, steps in sorted(rows.items())]
        assert (
            run.rows(table).select("row", "count", "eval_count", "first_step", "last_step").rows()
            == wanted
        )
        line = (
            run.tables()
            .filter(table=table)
            .select("rows", "dim", "lookups", "touched", "out_of_range", "exact")
        )
        assert line.row(0) == (
            len(after[table]),
            zoo.DIM,
            sum(w[1] for w in wanted),
            len(rows),
            0,
            True,
        )
        # Evicting a slot refills it, which only a copy of the table sees before its first lookup.
        if (name, origin) != ("sharded-managed", "first-lookup"):
            zoo.assert_drift(run, table, before[table], after[table])
        assert (run.rows(table)["drift"].max() > 0) == case.trains


@pytest.mark.parametrize("name", zoo.TRAINED)
def test_training_is_bit_identical(name, origin):
    def train(tracked):
        case = zoo.build(name)
        random.seed(1)
        np.random.seed(1)
        tracker = recviz.track(case.model) if tracked else None
        losses = []
        for batch in zoo.batches(5):
            losses.append(case.step(batch))
            if tracked:
                repr(tracker)
        draws = (torch.rand(1).item(), random.random(), np.random.rand())
        return losses, draws, list(case.model.state_dict()), case.weights()

    *plain, plain_weights = train(False)
    *tracked, tracked_weights = train(True)
    assert tracked == plain
    assert all(torch.equal(tracked_weights[table], plain_weights[table]) for table in plain_weights)


KEYED = [n for n in zoo.CASES if not n.startswith(("embedding", "bag", "kernel"))]


@pytest.mark.parametrize("name", KEYED)
def test_features_equal_a_plain_loop(name):
    case, fed = zoo.build(name), zoo.batches(9)
    with recviz.track(case.model) as tracker:
        for batch in fed:
            case.step(batch)
    run = tracker.snapshot()

    pairs = {(feature, table) for table, features in case.tables.items() for feature in features}
    assert sorted(run.features().select("feature", "table").rows()) == sorted(pairs)
    for line in run.features().iter_rows(named=True):
        feature = line["feature"]
        seen = [batch[feature] for batch in fed]
        bags = zoo.flat(seen)
        distinct = [len(set(map(tuple, some))) for some in seen]
        assert line["lookups"] == len(zoo.flat(bags))
        assert line["mean_length"] == len(zoo.flat(bags)) / len(bags)
        assert line["empty_share"] == bags.count([]) / len(bags)
        assert line["mean_stride"] == line["mean_batch_size"] == len(bags) / len(fed)
        strides = run.strides().filter(feature=feature, rank=0)
        assert dict(strides.select("stride", "batches").rows()) == Counter(map(len, seen))
        lengths = run.lengths().filter(feature=feature)
        assert dict(lengths.select("length", "bags").rows()) == Counter(map(len, bags))
        if name not in ("managed-ebc", "managed-ec"):  # These see slots, which ids may share.
            assert (line["duplication"], line["duplication_exact"]) == (
                len(bags) / sum(distinct),
                True,
            )
            would_be = run.strides(deduplicated=True).filter(feature=feature)
            assert dict(would_be.select("stride", "batches").rows()) == Counter(distinct)


@pytest.mark.parametrize(
    "name", ["bag", "ebc", "ec", "fused", "kernel-fused", "sharded-ebc-table", "sharded-ec-row"]
)
def test_evaluation_and_empty_batches(name, origin):
    case, fed = zoo.build(name), zoo.batches(6)
    fed[1] = fed[4] = {feature: [[], []] for feature in zoo.LIMITS}
    before = case.weights()
    tracker = recviz.track(case.model)
    case.model.eval()
    # FBGEMM's training kernels themselves fail in inference mode on the CPU.
    with torch.inference_mode() if name in ("bag", "ebc", "ec") else torch.no_grad():
        for batch in fed[:3]:
            case.forward(batch)
        tracker.snapshot()
    case.model.train()
    for batch in fed[3:]:
        case.step(batch)
    run = tracker.snapshot()

    assert run.steps == 6
    for table in case.tables:
        assert zoo.counts_of(run, table, "eval_count") == case.counts(fed[:3])[table]
        assert zoo.counts_of(run, table) == case.counts(fed[3:])[table]
        line = run.tables().filter(table=table).row(0, named=True)
        assert line["eval_lookups"] == case.counts(fed[:3])[table].total()
        assert line["lookups"] == case.counts(fed)[table].total()
        zoo.assert_drift(run, table, before[table], case.weights()[table])


@pytest.mark.parametrize(
    "name", ["fused", "kernel-fused", "sharded-ebc-table", "sharded-ebc-column"]
)
def test_out_of_range_ids_are_not_row_zero(name, origin):
    case = zoo.build(name)
    with recviz.track(case.model) as tracker:
        case.step({"uid": [[3], [999_999, 40]], "iid": [[1], [2]], "seen": [[], [5]]})
    run = tracker.snapshot()
    assert zoo.counts_of(run, "user") == {3: 1}
    assert run.tables().select("lookups", "out_of_range").rows() == [(1, 2), (3, 0), (1, 0)]
