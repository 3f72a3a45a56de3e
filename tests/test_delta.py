"""ModelDeltaTracker against a dict-and-set oracle, on every kind of module."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import switches
import torch
import zoo
from torch import nn, tensor
from torch.utils.checkpoint import checkpoint

import recviz
from recviz import ModelDeltaTracker, TrackingMode

pytestmark = [
    pytest.mark.usefixtures("one_rank", "loops"),
    pytest.mark.filterwarnings("error::recviz.RecvizWarning"),
]
EMBEDDING = TrackingMode.EMBEDDING


def ids_of(delta):
    return {table: rows.ids.tolist() for table, rows in delta.items()}


def changed(before, after):
    return {t: set((after[t] != before[t]).any(dim=1).nonzero().flatten().tolist()) for t in before}


class Oracle:
    """{consumer: {table: {row: its value before the first lookup}}}, kept by a plain loop."""

    def __init__(self, case, consumers):
        self.case = case
        self.owed = {consumer: {table: {} for table in case.tables} for consumer in consumers}

    def note(self, rows, weights):
        for tables in self.owed.values():
            for table, some in rows.items():
                for row in some:
                    tables[table].setdefault(row, weights[table][row])

    def take(self, consumer):
        taken = self.owed[consumer]
        self.owed[consumer] = {table: {} for table in taken}
        return {table: dict(sorted(rows.items())) for table, rows in taken.items() if rows}


def assert_equal(delta, wanted, mode):
    assert ids_of(delta) == {table: list(rows) for table, rows in wanted.items()}
    for table, rows in delta.items():
        assert rows.ids.dtype == torch.int64 and rows.embeddings is rows.states
        if mode is EMBEDDING:
            assert torch.equal(rows.states, torch.stack(list(wanted[table].values())))
            assert not rows.states.requires_grad
        else:
            assert rows.states is None


# Evicting a slot there refills it in the middle of the call, which the oracle cannot time.
INTERLEAVED = [name for name in zoo.TRAINED if name != "sharded-managed"]


@pytest.mark.parametrize("mode", [TrackingMode.ID_ONLY, EMBEDDING])
@pytest.mark.parametrize("name", INTERLEAVED)
def test_random_interleavings(name, mode):
    """Reads and clears fall anywhere, also between a lookup, its backward pass and its update."""
    rng, consumers = random.Random(f"{name}{mode.name}"), ["a", "b", "c"]
    case, untracked = zoo.build(name), zoo.build(name)
    tracker, oracle = ModelDeltaTracker(case.model, consumers, mode=mode), Oracle(case, consumers)
    beside = recviz.track(case.model)

    def interrupt():
        while rng.random() < 0.45:
            consumer, action = rng.choice(consumers), rng.random()
            if action < 0.7:
                assert_equal(tracker.get_delta(consumer), oracle.take(consumer), mode)
            elif action < 0.8:
                tracker.step()
            elif action < 0.95:
                tracker.clear(consumer)
                oracle.take(consumer)
            else:
                tracker.clear()
                for each in consumers:
                    oracle.take(each)

    fed = zoo.batches(14)
    for batch in fed:
        before = case.weights()
        loss = case.forward(batch)
        looked_up = case.counts([batch])
        oracle.note(looked_up, before)
        interrupt()
        loss.backward()
        oracle.note(looked_up, before)
        interrupt()
        before = case.weights()
        case.optimizer.step()
        oracle.note(changed(before, case.weights()), before)
        interrupt()
        case.optimizer.zero_grad()
        assert loss.item() == untracked.step(batch)
    for consumer in consumers:
        assert_equal(tracker.get_delta(consumer), oracle.take(consumer), mode)
        assert tracker.get_delta(consumer) == {}
    assert not any(changed(case.weights(), untracked.weights()).values())
    assert {t: zoo.counts_of(beside.snapshot(), t) for t in case.tables} == case.counts(fed)


@pytest.mark.parametrize("name", [*zoo.SERVED, "sharded-managed"])
def test_ids_of_other_modules(name):
    case, fed = zoo.build(name), zoo.batches(4)
    tracker = ModelDeltaTracker(case.model)
    for batch in fed:
        case.step(batch)
    wanted = {table: sorted(rows) for table, rows in case.counts(fed).items()}
    assert {table: ids.tolist() for table, ids in tracker.get_delta_ids().items()} == wanted


def test_quantized_rows_come_as_floats():
    case = zoo.build("quantized-ec")
    tracker = ModelDeltaTracker(case.model.eval(), mode=EMBEDDING)
    output = case.model.sparse(zoo.kjt({"uid": [[3, 5]], "iid": [[]], "seen": [[]]}))
    torch.testing.assert_close(
        tracker.get_delta()["sparse.embeddings.user"].states, output["uid"].values()
    )


@pytest.mark.parametrize("mode", [TrackingMode.ID_ONLY, EMBEDDING])
def test_a_billion_rows(mode, monkeypatch):
    switches.shorten_delta_queue(monkeypatch)
    model = nn.Embedding.from_pretrained(torch.ones(1, 2).expand(10**9, 2))
    tracker, fed = (
        ModelDeltaTracker(model, mode=mode),
        torch.randint(0, 10**9, (500,))[torch.randint(0, 500, (20, 100))],
    )
    for ids in fed:
        model(ids)
    assert tracker.get_delta_ids()["embedding"].tolist() == sorted(set(fed.flatten().tolist()))


class Awkward(nn.Module):
    def __init__(self, sparse, how):
        super().__init__()
        self.sparse = sparse
        self.how = how
        self.anchor = nn.Parameter(torch.ones(1))

    def forward(self, *inputs):
        def loss(anchor):
            return zoo.total(self.sparse(*inputs)) * anchor

        if self.how == "reentrant":
            return checkpoint(loss, self.anchor, use_reentrant=True)
        return loss(self.anchor.detach())


@pytest.mark.parametrize("how", ["reentrant", "compiled", "two-graphs", "eval", "accumulated"])
@pytest.mark.parametrize("name", ["ebc", "fused"])
def test_every_change_is_reported_after_it_happens(name, how):
    if (name, how) == ("fused", "compiled"):
        how = "reentrant"  # FBGEMM's CPU kernel does not compile.
    torch._dynamo.reset()
    case = zoo.build(name)
    model = Awkward(case.model.sparse, how).train(how != "eval")
    tracker = ModelDeltaTracker(model, mode=EMBEDDING)
    call = torch.compile(model, backend="aot_eager") if how == "compiled" else model
    fed = zoo.batches(2 if how in ("two-graphs", "accumulated") else 1)
    losses = []
    for batch in fed:
        losses.append(call(zoo.kjt(batch).sync()))
        if how == "accumulated":
            losses.pop().backward()
    tracker.get_delta()
    before = case.weights()
    for loss in losses:
        loss.backward()
    case.optimizer.step()
    delta, moved = tracker.get_delta(), changed(before, case.weights())
    assert {table: set(delta[table].ids.tolist()) for table in moved} == moved
    assert all(torch.equal(rows.states, before[table][rows.ids]) for table, rows in delta.items())
    assert bool(delta) == ((name, how) != ("fused", "accumulated"))
    assert tracker.get_delta() == {}


def test_stale_gradients_and_momentum_add_no_rows():
    model = nn.Embedding(10, 2)
    optimizer, tracker = torch.optim.Adam(model.parameters()), ModelDeltaTracker(model)
    for row in range(3):
        optimizer.zero_grad()
        model(tensor([row])).sum().backward()
        optimizer.step()
        assert ids_of(tracker.get_delta()) == {"embedding": [row]}


def test_evaluation_is_left_out_unless_it_changes_rows_or_is_asked_for():
    model = nn.ModuleDict(
        {"plain": nn.Embedding(9, 2), "normed": nn.Embedding(9, 2, max_norm=0.1)}
    ).eval()
    usual, every = ModelDeltaTracker(model), ModelDeltaTracker(model, include_eval=True)
    for module in model.values():
        module(tensor([4]))
    assert ids_of(usual.get_delta()) == {"normed": [4]}
    assert ids_of(every.get_delta()) == {"plain": [4], "normed": [4]}


def test_padding_is_left_out_and_a_redirected_id_reports_row_zero():
    padded = nn.Embedding(9, 2, padding_idx=1)
    tracker = ModelDeltaTracker(padded, mode=EMBEDDING)
    padded(tensor([1, 2]))
    assert ids_of(tracker.get_delta()) == {"embedding": [2]}

    case = zoo.build("fused")
    tracker, before = ModelDeltaTracker(case.model, mode=EMBEDDING), case.weights()
    case.step({"uid": [[999_999, 3]], "iid": [[1]], "seen": [[2]]})
    delta = tracker.get_delta()
    assert {table: set(ids) for table, ids in ids_of(delta).items()} == changed(
        before, case.weights()
    )
    assert delta["sparse.embedding_bags.user"].ids.tolist() == [0, 3]


def moved_by(distances):
    model = nn.ModuleDict({name: nn.Embedding(len(distances), 4) for name in ("a", "b")})
    tracker = ModelDeltaTracker(model, mode=EMBEDDING)
    for module in model.values():
        module(torch.arange(len(distances)))
        module.weight.data += tensor(distances)[:, None] / 2
    return tracker


def test_top_k_ranks_by_distance_and_consumes_nothing():
    tracker = moved_by([1.0, 5.0, torch.nan, 3.0, 0.0])
    for _ in range(2):
        top = tracker.top_k(3)["a"]
        assert top.ids.tolist() == [2, 1, 3]
        torch.testing.assert_close(top.states, tensor([torch.nan, 5, 3]), equal_nan=True)
    assert tracker.top_k(0) == {} and len(tracker.top_k(99)["b"].ids) == 5
    assert ids_of(tracker.get_delta()) == {"a": [0, 1, 2, 3, 4], "b": [0, 1, 2, 3, 4]}
    assert tracker.top_k(3) == {}


def test_percentages_select_rows_and_the_rest_stay_owed():
    distances = [(row * 37) % 100 / 10 for row in range(100)]
    ranked = sorted(range(100), key=lambda row: -distances[row])
    tracker = moved_by(distances)
    top = tracker.get_unique(top_percentage=0.07, per_table_percentage={"b": (0.5, "any")})
    assert ids_of(top) == {"a": sorted(ranked[:7]), "b": sorted(ranked[:50])}
    assert ids_of(tracker.get_unique(sorted_by_indices=False)) == {
        "a": ranked[7:],
        "b": ranked[50:],
    }


def test_delete_on_read_false_keeps_rows_for_rewind():
    model = nn.Embedding(9, 2)
    tracker, first = (
        ModelDeltaTracker(model, delete_on_read=False, mode=EMBEDDING),
        model.weight.detach().clone(),
    )
    for ids in ([1, 2], [2, 3]):
        model(tensor(ids))
        model.weight.data[ids] += 1
        delta = tracker.get_delta()
        assert ids_of(delta) == {"embedding": ids}
        delta["embedding"].states.zero_()
        delta["embedding"].ids.zero_()
    tracker.rewind()
    assert_equal(
        tracker.get_delta(), {"embedding": {row: first[row] for row in (1, 2, 3)}}, EMBEDDING
    )
    tracker.clear()
    tracker.rewind()
    assert tracker.get_delta() == {}
    with pytest.raises(RuntimeError, match="delete_on_read=False"):
        ModelDeltaTracker(model).rewind()


def test_a_table_with_nothing_new_can_still_be_indexed():
    delta = ModelDeltaTracker(nn.Embedding(9, 2), mode=EMBEDDING).get_delta()
    assert delta == {} and delta["embedding"].states.shape == (0, 2)
    assert pickle.dumps(delta).count(b"recviz") == 0
    with pytest.raises(KeyError):
        delta["other"]


@pytest.mark.parametrize("flatten", [False, True])
def test_recording_by_hand(flatten):
    case = zoo.build("ec")
    ids, values = (
        ModelDeltaTracker(case.model, mode=mode) for mode in (TrackingMode.ID_ONLY, EMBEDDING)
    )
    given = torch.arange(4.0, requires_grad=True)[:, None].expand(4, zoo.DIM)
    for tracker in (ids, values):
        tracker.record_lookup(
            zoo.kjt({"iid": [[7, 2, 7]], "uid": [[1]]}), given.flatten() if flatten else given
        )
        tracker.record_ids(zoo.kjt({"seen": [[7]]}))
    tag = case.weights()["sparse.embeddings.tag"][7]
    wanted = {"user": {1: given[3]}, "item": {2: given[1], 7: given[0]}, "tag": {7: tag}}
    wanted = {f"sparse.embeddings.{table}": rows for table, rows in wanted.items()}
    assert_equal(ids.get_delta(), wanted, TrackingMode.ID_ONLY)
    assert_equal(values.get_delta(), wanted, EMBEDDING)


@pytest.mark.parametrize(
    ("batch", "shape", "message"),
    [
        ({"uid": [[1, 2]], "iid": [[3, 4]]}, (3, 8), r"\(4,\) and the embeddings \(3, 8\)"),
        ({"uid": [[1, 2]], "iid": [[3, 4]]}, (8, 4), r"\(4,\) and the embeddings \(8, 4\)"),
        ({"uid": [[1]], "iid": [[60]]}, (2, 8), "rows of .* are 0 to 59"),
        ({"uid": [[1]], "idd": [[1]]}, (2, 8), "No table is fed by 'idd'"),
        ({"uid": [[1]], "seen": [[1]]}, (2, 8), "once for each table"),
    ],
)
def test_bad_input_by_hand_records_nothing(batch, shape, message):
    tracker = ModelDeltaTracker(zoo.build("ec").model, mode=EMBEDDING)
    with pytest.raises(ValueError, match=message):
        tracker.record_embeddings(zoo.kjt(batch), torch.zeros(shape))
    assert tracker.get_delta() == {}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda t: t.get_delta("z"), "Pass one of 'a', 'b'"),
        (lambda t: t.get_delta(), "Pass one of 'a', 'b'"),
        (lambda t: t.clear("z"), "Pass one of"),
        (lambda t: t.top_k(1, "a"), "mode=TrackingMode.EMBEDDING"),
        (lambda t: t.top_k(-1, "a"), "0 or more"),
        (lambda t: t.get_unique("a", 0.5), "mode=TrackingMode.EMBEDDING"),
        (lambda t: t.get_unique("a", 50), "from 0 to 1"),
        (lambda t: t.get_unique("a", per_table_percentage={"embeding": 1}), "Did you mean"),
    ],
)
def test_a_bad_read_consumes_nothing(action, message):
    model = nn.Embedding(9, 2)
    tracker = ModelDeltaTracker(model, ["a", "b"])
    model(tensor([3]))
    with pytest.raises(ValueError, match=message):
        action(tracker)
    assert ids_of(tracker.get_delta("a")) == {"embedding": [3]}


def test_a_fault_spares_training_and_refuses_reads_until_cleared(monkeypatch):
    model = nn.Embedding(9, 2)
    tracker = ModelDeltaTracker(model)
    with monkeypatch.context() as patch, pytest.warns(recviz.RecvizWarning) as caught:
        switches.plant_fault(patch, "delta")
        for _ in range(3):
            model(tensor([3])).sum().backward()
    assert len(caught) == 1 and model.weight.grad[3].tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="missed some rows"):
        tracker.get_delta()
    tracker.clear()
    model(tensor([4]))
    assert ids_of(tracker.get_delta()) == {"embedding": [4]}


def test_copies_are_untracked_and_detaching_frees_the_model():
    case = zoo.build("ebc")
    with ModelDeltaTracker(case.model) as tracker:
        copy.deepcopy(case.model)(zoo.kjt(zoo.batches(1)[0])).backward()
        assert tracker.get_delta() == {}
        loss = case.forward(zoo.batches(1)[0])
    loss.backward()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in case.model.modules())
    parts = [weakref.ref(module) for module in case.model.modules()]
    del case, loss
    gc.collect()
    assert not any(part() for part in parts)
    with pytest.raises(RuntimeError, match="detached"):
        tracker.get_delta()
