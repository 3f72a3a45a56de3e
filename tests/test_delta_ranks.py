"""`ModelDeltaTracker` on two ranks, against a plain loop over both ranks' batches."""

from functools import partial

import pytest
import ranks
import torch
import torch.distributed as dist
import zoo
from torch.nn.parallel import DistributedDataParallel

from recviz import ModelDeltaTracker, TrackingMode

SPLIT = [
    *(f"sharded-ebc-{how}" for how in ("table", "column", "row", "table_row")),
    *(f"sharded-ec-{how}" for how in ("table", "column", "row")),
]
REPLICATED = ["sharded-ebc-data", "ddp"]
CASES = SPLIT + REPLICATED


def build(name):
    if name != "ddp":
        return zoo.build(name)
    case = zoo.build("ebc")
    return zoo.Case(DistributedDataParallel(case.model), case.tables, read=case.weights)


def looked_up(features, batches):
    return sorted({row for b in batches for feature in features for row in zoo.flat(b[feature])})


def windows(case):
    """Two reads' worth of batches: this rank's, and both ranks'."""
    for seed in (0, 10):
        both = [zoo.batches(2, seed + rank, size=4) for rank in range(2)]
        yield both[dist.get_rank()], zoo.flat(both)


def local_shard(value):
    """The rows and columns that this rank holds of a ShardedTensor, by its own metadata."""
    for shard in value.local_shards():
        starts, sizes = shard.metadata.shard_offsets, shard.metadata.shard_sizes
        return [range(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    return range(0), range(0)


def momentum(case, table):
    """This rank's row-wise Adagrad state, by local row."""
    state = case.model.fused_optimizer.state_dict()["state"][f"{table}.weight"]
    (value,) = state.values()
    return value.local_shards()[0].tensor.clone()


def split(name):
    case, reported = build(name), 0
    ids = ModelDeltaTracker(case.model)
    local = ModelDeltaTracker(case.model, local_ids=True)
    values = ModelDeltaTracker(case.model, mode=TrackingMode.EMBEDDING)
    sums = ModelDeltaTracker(case.model, mode=TrackingMode.MOMENTUM_DIFF)
    state = case.model.state_dict()
    held = {table: local_shard(state[f"{table}.weight"]) for table in case.tables}
    for mine, everyone in windows(case):
        before = case.weights()
        momenta = {table: momentum(case, table) for table in held if held[table][0]}
        for batch in mine:
            case.step(batch)
        deltas = [tracker.get_delta() for tracker in (ids, local, values, sums)]
        assert all(set(delta) == set(momenta) for delta in deltas)
        for table in momenta:
            rows, columns = held[table]
            wanted = [row for row in looked_up(case.tables[table], everyone) if row in rows]
            shifted = [row - rows.start for row in wanted]
            assert [d[table].ids.tolist() for d in deltas] == [wanted, shifted, wanted, wanted]
            assert torch.equal(deltas[2][table].states, before[table][wanted][:, list(columns)])
            gained = (momentum(case, table) - momenta[table])[shifted]
            assert gained.min() > 0
            torch.testing.assert_close(deltas[3][table].states, gained)
            reported += len(wanted)
        assert not ids.get_delta()
    return reported


def replicated(name):
    """Returns how many reported rows only the other rank looked up."""
    case, elsewhere = build(name), 0
    ids = ModelDeltaTracker(case.model, local_ids=True)
    values = ModelDeltaTracker(case.model, mode=TrackingMode.EMBEDDING)
    with pytest.raises(ValueError, match="no fused optimizer"):
        ModelDeltaTracker(case.model, mode=TrackingMode.MOMENTUM_DIFF)
    for mine, everyone in windows(case):
        before = case.weights()
        for batch in mine:
            case.step(batch)
        deltas, after = [ids.get_delta(), values.get_delta()], case.weights()
        for table, features in case.tables.items():
            changed = (before[table] != after[table]).any(dim=1).nonzero().flatten().tolist()
            assert changed == looked_up(features, everyone)
            assert [delta[table].ids.tolist() for delta in deltas] == [changed, changed]
            assert torch.equal(deltas[1][table].states, before[table][changed])
            elsewhere += len(changed) - len(looked_up(features, mine))
        assert not ids.get_delta()
    return elsewhere


def work():
    return ranks.each({n: partial(split if n in SPLIT else replicated, n) for n in CASES})


@pytest.fixture(scope="module")
def results():
    return ranks.run(work)


@pytest.mark.parametrize("name", SPLIT)
def test_each_rank_reports_all_ranks_lookups_of_the_rows_that_it_holds(results, name):
    assert min(ranks.outcome(results, name)) > 0


@pytest.mark.parametrize("name", REPLICATED)
def test_replicated_tables_include_the_rows_that_the_other_rank_changed(results, name):
    assert min(ranks.outcome(results, name)) > 0
