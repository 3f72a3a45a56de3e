"""ModelDeltaTracker beside TorchRec's: the same where that is right, and right where it is not."""

from functools import partial

import pytest
import torch
import torchrec
import zoo
from common import bytes_held
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_tracker import types as theirs
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from recviz import ModelDeltaTracker, TrackingMode

pytestmark = [
    pytest.mark.usefixtures("one_rank"),
    pytest.mark.filterwarnings("error::recviz.RecvizWarning"),
]
ONE_TABLE = {"item": ["iid", "seen"]}
MOMENTUM_MODES = [
    TrackingMode.MOMENTUM_LAST,
    TrackingMode.MOMENTUM_DIFF,
    TrackingMode.ROWWISE_ADAGRAD,
]


def collection(pooled, features):
    if pooled:
        module = torchrec.EmbeddingBagCollection(zoo.configs(features=features))
    else:
        module = torchrec.EmbeddingCollection(zoo.configs(torchrec.EmbeddingConfig, features))
    return zoo.Case(
        zoo.Net(module),
        zoo.named(f"sparse.{'embedding_bags' if pooled else 'embeddings'}", features),
    )


@pytest.mark.parametrize("delete_on_read", [True, False])
@pytest.mark.parametrize(
    ("mode", "pooled", "features"),
    [
        (theirs.TrackingMode.ID_ONLY, True, zoo.OWN_FEATURES),
        (theirs.TrackingMode.ID_ONLY, False, zoo.OWN_FEATURES),
        (theirs.TrackingMode.EMBEDDING, False, zoo.OWN_FEATURES),
        (theirs.TrackingMode.MOMENTUM_DIFF, True, ONE_TABLE),
        (theirs.TrackingMode.ROWWISE_ADAGRAD, True, ONE_TABLE),
    ],
)
def test_the_same_results_as_torchrec(mode, pooled, features, delete_on_read):
    case = zoo.sharded(partial(collection, pooled, features), "table")
    consumers = ["often", "seldom"]
    peer = case.model.init_torchrec_delta_tracker(
        theirs.DeltaTrackerConfig(mode, consumers, delete_on_read)
    )
    ours = ModelDeltaTracker(case.model, consumers, delete_on_read, False, mode, ())
    assert ours.fqn_to_feature_names() == peer.fqn_to_feature_names()
    assert ours.get_tracked_modules() == peer.get_tracked_modules()
    for step, batch in enumerate(zoo.batches(12, size=5), start=1):
        case.step(batch)
        for consumer in [
            c for c, every in zip(consumers, (2, 6), strict=True) if step % every == 0
        ]:
            wanted, found = peer.get_unique(consumer), ours.get_unique(consumer)
            assert found.keys() == wanted.keys()
            for table, rows in wanted.items():
                assert torch.equal(found[table].ids, rows.ids)
                torch.testing.assert_close(found[table].states, rows.states, rtol=0, atol=0)


def momenta(case):
    """{table: [its state in each column shard]}, through TorchRec's fused optimizer."""
    sharded = isinstance(case.model, DistributedModelParallel)
    state = (
        case.model.fused_optimizer if sharded else case.model.sparse.fused_optimizer()
    ).state_dict()["state"]
    found = {}
    for table in case.tables:
        name = table.rsplit(".", 1)[1]
        (value,) = (
            v for key, own in state.items() if f"{name}.weight" in key for v in own.values()
        )
        found[table] = (
            [s.tensor.clone() for s in value.local_shards()] if sharded else [value.clone()]
        )
    return found


@pytest.mark.parametrize("mode", MOMENTUM_MODES)
@pytest.mark.parametrize("optimizer", [RowWiseAdagrad, torch.optim.Adagrad])
@pytest.mark.parametrize("layout", ["fused", "table", "column", "row", "ec"])
def test_momentum_modes_with_several_tables_in_a_kernel(layout, optimizer, mode):
    if layout == "fused":
        case = zoo.fused(optimizer)
    else:
        case = (
            zoo.sharded(zoo.ec, "table", optimizer)
            if layout == "ec"
            else zoo.sharded(zoo.ebc, layout, optimizer)
        )
    if (mode, optimizer) == (TrackingMode.ROWWISE_ADAGRAD, torch.optim.Adagrad):
        with pytest.raises(
            ValueError, match="needs fused row-wise Adagrad, and its optimizer is exact_adagrad"
        ):
            ModelDeltaTracker(case.model, mode=mode)
        return
    tracker, fed = ModelDeltaTracker(case.model, mode=mode), zoo.batches(8)

    def states():
        whole = {
            t: torch.cat([s.view(len(s), -1) for s in shards], 1)
            for t, shards in momenta(case).items()
        }
        return {
            t: s.norm(dim=1) if mode is TrackingMode.MOMENTUM_LAST else s.mean(1)
            for t, s in whole.items()
        }

    for window in (fed[:4], fed[4:]):
        history = []
        for batch in window:
            history.append(states())
            case.step(batch)
        now, top, delta = states(), tracker.top_k(1000), tracker.get_delta()
        for table, rows in case.steps_of_rows(window).items():
            ids, which = sorted(rows), -1 if mode is TrackingMode.MOMENTUM_LAST else 0
            stored = torch.stack([history[rows[row][which]][table][row] for row in ids])
            growth = now[table][ids] - stored
            assert delta[table].ids.tolist() == ids and growth.min() > 0
            torch.testing.assert_close(delta[table].states, stored if which else growth)
            torch.testing.assert_close(top[table].states, growth.sort(descending=True).values)


@pytest.mark.parametrize("mode", MOMENTUM_MODES)
@pytest.mark.parametrize("name", ["ebc", "sharded-ebc-data", "quantized-ebc", "sgd"])
def test_a_mode_that_the_optimizer_cannot_serve_is_refused(name, mode):
    case = zoo.fused(torch.optim.SGD) if name == "sgd" else zoo.build(name)
    with pytest.raises(ValueError, match=rf"cannot be tracked in {mode.name} mode.*fqns_to_skip"):
        ModelDeltaTracker(case.model, mode=mode)
    assert not any(module._forward_pre_hooks for module in nn.Module.modules(case.model))


def test_a_read_between_forward_and_backward_reports_the_update_next_time():
    case, table = zoo.build("sharded-ebc-table"), "sparse.embedding_bags.user"
    tracker = ModelDeltaTracker(case.model, mode=TrackingMode.MOMENTUM_DIFF)
    loss = case.forward(zoo.batches(1)[0])
    early = tracker.get_delta()[table]
    loss.backward()
    late = tracker.get_delta()[table]
    assert torch.equal(early.ids, late.ids) and not early.states.any()
    assert torch.equal(late.states, momenta(case)[table][0][late.ids])


@pytest.mark.parametrize("options", [{}, {"init_data_parallel": False}])
def test_a_sharded_bare_collection(options):
    model = DistributedModelParallel(
        torchrec.EmbeddingBagCollection(zoo.configs()), device=zoo.CPU, **options
    )
    tracker = ModelDeltaTracker(model)
    model(zoo.kjt({"uid": [[1]], "iid": [[2]], "seen": [[3]]}))
    found = {table: ids.tolist() for table, ids in tracker.get_unique_ids().items()}
    assert found == {
        "embedding_bags.user": [1],
        "embedding_bags.item": [2, 3],
        "embedding_bags.tag": [3],
    }


@pytest.mark.parametrize("name", ["sharded-ec-table", "sharded-ebc-table", "ec"])
def test_an_empty_batch(name):
    case = zoo.build(name)
    tracker = ModelDeltaTracker(case.model, mode=TrackingMode.EMBEDDING)
    case.step({feature: [[], []] for feature in zoo.LIMITS})
    assert tracker.get_delta() == {}


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (torchrec.EmbeddingBagCollection(zoo.configs()) for _ in range(2))
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, batches, between):
        first = self.first(zoo.kjt(batches[0]))
        between()
        return zoo.total(first) + zoo.total(self.second(zoo.kjt(batches[1])))


def test_one_table_name_in_two_modules_with_a_read_between_them():
    model, reads = DistributedModelParallel(Two(), device=zoo.CPU), []
    tracker = ModelDeltaTracker(model, fqns_to_skip=["item", "tag"])
    fed = [{"uid": [[row]], "iid": [[0]], "seen": [[0]]} for row in (1, 2)]
    model(fed, lambda: reads.append(tracker.get_delta_ids()))
    reads.append(tracker.get_delta_ids())
    assert [{table: ids.tolist() for table, ids in read.items()} for read in reads] == [
        {"first.embedding_bags.user": [1]},
        {"second.embedding_bags.user": [2]},
    ]
    assert list(ModelDeltaTracker(model, fqns_to_skip=["first"]).get_tracked_modules()) == [
        "second"
    ]


@pytest.mark.parametrize("auto_compact", [False, True])
def test_storage_is_compact(auto_compact):
    model = nn.Embedding(1000, 4)
    tracker = ModelDeltaTracker(model, auto_compact=auto_compact, mode=TrackingMode.EMBEDDING)
    held, losses = [], []
    for _ in range(2):
        for ids in torch.randint(0, 40, (100, 100)):
            losses.append(model(ids).sum())
            losses[-1].backward()
        held.append(bytes_held(tracker))
    assert held[0] == held[1] < 20_000
    assert tracker.get_delta_ids()["embedding"].tolist() == list(range(40))


def test_code_for_torchrecs_tracker_runs_on_ours():
    config = theirs.DeltaTrackerConfig(consumers=["a", "b"], auto_compact=True)
    case = zoo.sharded(
        lambda: zoo.Case(
            zoo.Net(torchrec.EmbeddingBagCollection(zoo.configs(features=zoo.OWN_FEATURES))),
            {"a.user": [], "a.item": []},
        ),
        "table",
    )
    other = case.model.init_torchrec_delta_tracker(config)
    ours = ModelDeltaTracker.from_config(case.model, config)

    def state(tracker):
        tracker.trigger_compaction()
        tracker.compact(start_idx=0, end_idx=1)
        names = tracker.table_to_fqn, tracker.feature_to_fqn, tracker.tracked_modules
        return tracker.curr_batch_idx, dict(tracker.per_consumer_batch_idx), *names

    for batch in zoo.batches(3):
        case.step(batch)
    assert state(ours) == state(other)
    read = [
        {t: ids.tolist() for t, ids in each.get_unique_ids("a").items()} for each in (ours, other)
    ]
    assert read[0] == read[1] and state(ours) == state(other)

    batch = zoo.kjt({"uid": [[5, 2]], "iid": [[7]]})
    ours.record_lookup(batch, torch.empty(0), emb_module=None, raw_ids=torch.tensor([50, 20, 70]))
    assert [rows.raw_ids.tolist() for rows in ours.get_unique("a").values()] == [[20, 50], [70]]


def test_skipping_every_table_gives_an_empty_tracker():
    case = zoo.build("ebc")
    with ModelDeltaTracker(case.model, fqns_to_skip=["sparse"]) as tracker:
        case.step(zoo.batches(1)[0])
        tracker.step()
        assert tracker.get_delta() == tracker.table_to_fqn == tracker.tracked_modules == {}
        assert tracker.curr_batch_idx == 1
