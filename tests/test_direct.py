"""Tables that are read without a lookup, and matrices that are looked up without a module."""

import copy
import gc
import warnings
import weakref
from collections import Counter
from contextlib import suppress

import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional

import recviz
from recviz.deploy import masked

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")
ROWS = 20_000
# How each scores a user's vector against items. Those that say True read the item table directly.
READS = {
    "lookup": (False, lambda m, user, ids: user @ m.item(ids).T),
    "metadata": (
        False,
        lambda m, user, ids: (
            user.to(m.item.weight) @ m.item(ids.to(m.item.weight.device)).T
            + m.item.weight.new_zeros(1) * m.item.weight.size(0) * m.item.weight.data.shape[1]
        ),
    ),
    "all items": (True, lambda m, user, ids: user @ m.item.weight.T),
    "linear": (True, lambda m, user, ids: functional.linear(user, weight=m.item.weight)),
    "slice": (True, lambda m, user, ids: user @ m.item.weight[1:500].T),
    "indexed": (True, lambda m, user, ids: user @ m.item.weight[ids].T),
    "function": (True, lambda m, user, ids: user @ functional.embedding(ids, m.item.weight).T),
    "listed": (True, lambda m, user, ids: user @ torch.cat([m.item.weight, user]).T),
}


class Scorer(nn.Module):
    def __init__(self, read):
        super().__init__()
        torch.manual_seed(0)
        self.user, self.item, self.read = nn.Embedding(50, 16), nn.Embedding(ROWS, 16), read

    def loss(self, ids):
        return (self.read(self, self.user(ids % 50), ids) / 16).sigmoid().square().mean()

    def forward(self, ids):
        return self.loss(ids)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.item, self.head = nn.Embedding(ROWS, 16), nn.Linear(16, ROWS, bias=False)
        self.head.weight = self.item.weight

    def forward(self, ids):  # No target is ever an input.
        return functional.cross_entropy(self.head(self.item(ids) * 0.2), ids + 10_000)


class Graph(nn.Module):
    """Propagates whole tables over a graph, and is trained through a method of its own."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.user, self.item = nn.Embedding(100, 16), nn.Embedding(200, 16)
        self.edges = (torch.rand(300, 300) < 0.02).float().to_sparse()

    def loss(self, ids):
        nodes = torch.cat([self.user.weight, self.item.weight])
        nodes = nodes + torch.sparse.mm(self.edges, nodes) / 6
        user, liked, other = nodes[ids % 100], nodes[100 + ids], nodes[100 + ids.flip(0)]
        return functional.softplus((user * (other - liked)).sum(1)).mean()


def batches(steps):
    return (torch.rand(steps, 32, generator=torch.Generator().manual_seed(1)) ** 2 * 200).long()


def train(loss, parameters, steps=3):
    optimizer, losses = torch.optim.Adagrad(parameters, 0.1), []
    for ids in batches(steps):
        optimizer.zero_grad()
        losses.append(loss(ids))
        losses[-1].backward()
        optimizer.step()
    return [each.item() for each in losses]


def direct(run):
    return run.tables().filter("read_directly")["table"].to_list()


def said(run):
    return run.findings().select("kind", "table").rows()


@pytest.mark.parametrize("through", ["forward", "method", "compiled"])
@pytest.mark.parametrize("name", READS)
def test_direct_reads_are_found_and_change_nothing(name, through):
    is_direct, read = READS[name]
    model, twin = Scorer(read), Scorer(read)
    torch._dynamo.reset()
    with recviz.track(model) as tracker:
        loss = {"forward": model, "method": model.loss}.get(through)
        loss = loss or torch.compile(model, backend="aot_eager")
        assert train(loss, model.parameters()) == train(twin, twin.parameters())
        assert not torch._C._len_torch_function_stack()
    run = tracker.snapshot()
    assert direct(run) == ["item"] * is_direct and len(run.notes) == is_direct
    assert run.tables()["exact"].to_list() == [True, not is_direct]
    assert (
        torch.equal(model.item.weight, twin.item.weight) and not model.item.weight._backward_hooks
    )


@pytest.mark.parametrize("through", ["__call__", "loss"])
@pytest.mark.parametrize("frozen", [False, True])
def test_scoring_against_all_items_in_evaluation_alone(frozen, through):
    def read(model, user, ids):
        return user @ (model.item(ids) if model.training else model.item.weight.detach()).T

    model = Scorer(read)
    model.item.requires_grad_(not frozen)
    with recviz.track(model) as tracker:
        train(getattr(model, through), model.parameters(), 20)
        assert direct(tracker.snapshot()) == []
        with torch.no_grad():
            getattr(model.eval(), through)(torch.arange(5))
        assert not torch._C._len_torch_function_stack()
    assert direct(tracker.snapshot()) == ["item"]


def test_writing_to_a_weight_is_no_read():
    def read(model, user, ids):
        with torch.no_grad():
            model.item.weight[0].zero_()
            model.item.weight.data.clamp_(-9, 9)[1] = 0
        return user @ model.item(ids).T

    with recviz.track(model := Scorer(read)) as tracker:
        train(model, model.parameters())
    assert direct(tracker.snapshot()) == []


def test_an_optimizer_in_one_of_the_models_methods_is_no_reader():
    class Fitted(Scorer):
        def fit(self):
            optimizer = torch.optim.Adam(self.parameters(), weight_decay=0.1)
            for ids in batches(20):
                self.loss(ids).backward()
                optimizer.step()

    with recviz.track(model := Fitted(READS["lookup"][1])) as tracker:
        model.fit()
        assert not torch._C._len_torch_function_stack()
    assert direct(tracker.snapshot()) == []


def test_a_method_that_raises_leaves_no_mode():
    model = Scorer(lambda model, user, ids: 1 / 0)
    with recviz.track(model), recviz.ModelDeltaTracker(model):
        with suppress(ZeroDivisionError):
            model.loss(torch.arange(5))
        assert not torch._C._len_torch_function_stack()


def test_attaching_between_a_lookup_and_its_backward_pass_is_no_direct_read():
    model = Scorer(READS["lookup"][1])
    loss = model(torch.arange(5))
    with recviz.track(model) as tracker:
        loss.backward()
        train(model, model.parameters())
    assert direct(tracker.snapshot()) == []


def test_attention_keeps_its_quick_path_in_evaluation():
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
    encoder, padding = nn.TransformerEncoder(layer, 1), torch.arange(6) > torch.tensor([[2], [4]])

    class Model(nn.Sequential):
        def forward(self, ids):
            return self[1](self[0](ids), src_key_padding_mask=padding)

    model, ids = Model(nn.Embedding(9, 8), encoder).eval(), torch.randint(9, (2, 6))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        untracked = model(ids)
        with recviz.track(model):
            assert torch.equal(model(ids), untracked)


def test_a_tied_head_is_neither_unused_nor_cold_nor_pruned():
    model = Tied()
    with recviz.track(model) as tracker:
        assert direct(tracker.snapshot()) == ["item"]
        train(model, model.parameters(), 40)
        model.eval()(torch.arange(5000, 5100))
    run, ids = tracker.snapshot(), torch.arange(50)
    assert said(run) == []
    with pytest.warns(recviz.RecvizWarning, match="kept whole"):
        plan = run.prune_plan(0.1)
    before = model(ids)
    with masked(model, plan):
        assert model(ids) == before
    for keep in ({"item": 0.1}, "100KB"):
        with pytest.raises(ValueError, match="pruning by lookups can ruin it"):
            run.prune_plan(keep)
    assert run.prune_plan(0.1, despite_direct_reads=True).num_rows_post_pruning == {"item": 2000}


@pytest.mark.parametrize("fault", [None, "not_learning", "non_finite"])
def test_a_graph_model(fault):
    model = Graph()
    with recviz.track(model) as tracker:
        learning = model.user if fault == "not_learning" else model
        train(model.loss, learning.parameters(), 30)
        if fault == "non_finite":
            model.item.weight.data[:] = torch.nan
    run = tracker.snapshot()
    assert (run.steps, direct(run)) == (30, ["user", "item"])
    assert said(run) == ([(fault, "item")] if fault else [])


@pytest.mark.parametrize("mode", ["ID_ONLY", "EMBEDDING"])
@pytest.mark.parametrize("name", ["tied", "graph", "slice", "indexed"])
def test_deltas_have_every_row_that_changed(name, mode):
    model = {"tied": Tied, "graph": Graph}[name]() if name not in READS else Scorer(READS[name][1])
    loss = model if name in ("tied", "slice") else model.loss
    with recviz.ModelDeltaTracker(model, mode=mode) as tracker:
        for steps in (1, 4):
            before = model.item.weight.detach().clone()
            train(loss, model.parameters(), steps)
            ids, states = tracker.get_delta()["item"]
            changed = (model.item.weight != before).any(1).nonzero().flatten()
            assert len(changed) > 10 and torch.isin(changed, ids).all()
            assert states is None or torch.equal(states, before[ids])
            assert name == "tied" or len(ids) < 500


class Compositional(nn.Module):
    def __init__(self):
        super().__init__()
        self.quotient, self.remainder = (nn.Parameter(torch.randn(n, 4)) for n in (2500, 4))
        self.dense = nn.Parameter(torch.randn(4, 4))

    def forward(self, ids):
        pooled = functional.embedding_bag(ids // 4, self.quotient, padding_idx=0)
        return (pooled * self.remainder[ids % 4].sum(1)) @ self.dense


def test_a_large_matrix_that_is_read_by_id_is_named():
    model = nn.ModuleDict({"big": Compositional(), "small": nn.Embedding(5, 4)})
    with recviz.track(model) as tracker, pytest.warns(recviz.RecvizWarning) as caught:
        model["big"](torch.randint(10_000, (8, 3)))
    assert [str(each.message) for each in caught] == list(tracker.snapshot().notes)
    assert len(caught) == 1 and "'big.quotient', of 2,500 × 4" in str(caught[0].message)
    with recviz.track(model, skip=["quotient"]) as tracker:
        model["big"](torch.randint(10_000, (8, 3)))
    assert tracker.snapshot().notes == ()


@pytest.mark.parametrize("through", ["__call__", "forward"])
def test_functional_counts_matrices(through):
    model, fed = Compositional(), batches(5).view(5, 8, 4) * 50 + torch.arange(4)
    twin, before = copy.deepcopy(model), model.quotient.detach().clone()
    with pytest.raises(ValueError, match="pass `functional=True`"):
        recviz.track(model)

    def fit(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for ids in fed:
            optimizer.zero_grad()
            getattr(model, through)(ids).square().mean().backward()
            optimizer.step()

    with recviz.track(model, functional=True) as tracker:
        fit(model)
    assert not torch._C._len_torch_function_stack()
    fit(twin)
    run, quotients = tracker.snapshot(), (fed // 4).flatten()
    assert torch.equal(model.quotient, twin.quotient) and (run.steps, run.notes) == (5, ())
    assert run.tables().select("table", "exact").rows() == [("quotient", True), ("remainder", True)]
    assert zoo.counts_of(run, "quotient") == Counter(quotients[quotients > 0].tolist())
    assert zoo.counts_of(run, "remainder") == Counter((fed % 4).flatten().tolist())
    zoo.assert_drift(run, "quotient", before, model.quotient.detach())


@pytest.mark.parametrize("name", ["lookup", "indexed", "function", "all items"])
def test_functional_counts_each_lookup_of_a_table_once(name):
    model = Scorer(READS[name][1])
    with recviz.track(model, functional=True) as tracker:
        train(model, model.parameters())
    run, whole = tracker.snapshot(), name == "all items"
    assert zoo.counts_of(run, "item") == Counter([] if whole else batches(3).flatten().tolist())
    assert zoo.counts_of(run, "user") == Counter((batches(3) % 50).flatten().tolist())
    assert direct(run) == ["item"] * whole


def test_a_weight_that_was_replaced_is_not_kept():
    model = Tied()
    model.extra = nn.Linear(4, 4)
    with recviz.track(model):
        old = weakref.ref(model.extra.weight)
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        gc.collect()
        assert old() is None
