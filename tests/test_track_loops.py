"""What real training loops do to a model: counts stay exact and training stays the same."""

import copy
import io
import signal
import threading
from collections import Counter
from functools import partial

import pytest
import switches
import torch
import torchrec
import zoo
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")


class Hashed(nn.Embedding):
    def forward(self, raw):
        return super().forward(raw % self.num_embeddings)


class Model(nn.Module):
    def __init__(self, kind=nn.Embedding, around=None):
        super().__init__()
        torch.manual_seed(0)
        self.item = kind(50, 4)
        self.out = nn.Linear(4, 1)
        self.around = around

    def forward(self, ids):
        return (self.around(self.score, ids) if self.around else self.score(ids)).square().mean()

    def score(self, ids, *_):
        return self.out(self.item(ids))


def feed(steps=6):
    return torch.randint(0, 50, (steps, 5, 3), generator=torch.Generator().manual_seed(1))


def train(model, fed, call=None):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for ids in fed:
        loss = (model if call is None else call)(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_counted(tracker, fed, steps=None):
    run = tracker.snapshot()
    assert zoo.counts_of(run, "item") == Counter(fed.flatten().tolist())
    assert (run.steps, run.notes) == (steps or len(fed), ())


@pytest.fixture
def backend():
    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag, Hashed])
@pytest.mark.parametrize("attach_at", [0, 2])
def test_compiled_whole(kind, attach_at, backend):
    fed, model = feed(), Model(kind)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    losses = train(model, fed[:attach_at], compiled)
    before = model.item.weight.detach().clone()
    with recviz.track(compiled) as tracker:
        losses += train(model, fed[attach_at:], compiled)
    assert backend.frame_count == (2 if attach_at else 1)
    assert_counted(tracker, fed[attach_at:])
    zoo.assert_drift(tracker.snapshot(), "item", before, model.item.weight.detach())
    losses += train(model, fed, compiled)
    untracked = Model(kind)
    assert losses == train(untracked, [*fed, *fed], torch.compile(untracked, backend="aot_eager"))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_collection(fullgraph, backend):
    case, fed = zoo.build("ebc"), zoo.batches(5, size=4)
    compiled = torch.compile(case.model, backend=backend, fullgraph=fullgraph)
    with recviz.track(case.model) as tracker:
        for batch in fed:
            features = zoo.kjt(batch).sync()
            case.update(compiled(features))
    run = tracker.snapshot()
    assert (run.steps, run.notes) == (5, ())
    assert {table: zoo.counts_of(run, table) for table in case.tables} == case.counts(fed)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_once(reentrant, compiled, backend):
    def around(function, ids):
        return checkpoint(function, ids, anchor, use_reentrant=reentrant)

    def run(model):
        return train(model, fed, torch.compile(model, backend=backend) if compiled else None)

    anchor, fed, model = torch.ones(1, requires_grad=True), feed(), Model(around=around)
    with recviz.track(model) as tracker:
        assert run(model) == run(Model(around=around))
    assert_counted(tracker, fed)


def test_gradient_accumulation_under_autocast_with_a_reused_buffer():
    def run(model, end_step):
        optimizer, buffer = torch.optim.SGD(model.parameters(), 0.1), torch.empty_like(fed[0])
        for index, ids in enumerate(fed):
            with torch.autocast("cpu"):
                model(buffer.copy_(ids)).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
                end_step()
        return model.item.weight.detach()

    fed, model = feed(), Model()
    before = model.item.weight.detach().clone()
    with recviz.track(model) as tracker:
        after = run(model, tracker.step)
    assert torch.equal(after, run(Model(), lambda: None))
    assert_counted(tracker, fed, steps=4)  # The two calls before the first step() are a step each.
    zoo.assert_drift(tracker.snapshot(), "item", before, after)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_weights_in_mid_run(assign):
    fed, model = feed(), Model()
    before = model.item.weight.detach().clone()
    with recviz.track(model) as tracker:
        train(model, fed[:3])
        model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}, assign=assign)
        train(model, fed[3:])
    run = tracker.snapshot()
    assert zoo.counts_of(run, "item") == Counter(fed.flatten().tolist())
    assert len(run.notes) == 1 and "training had begun, last before step 3" in run.notes[0]
    zoo.assert_drift(run, "item", before, model.item.weight.detach())


@pytest.mark.parametrize("kind", [nn.Embedding, Hashed])
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, ids: torch.fx.symbolic_trace(model),
        lambda model, ids: torch.jit.trace(model, ids, check_trace=False),
        lambda model, ids: torch.export.export(model, (ids,)).module(),
        lambda model, ids: torch.export.export(model, (ids,), strict=True).module(),
    ],
    ids=["fx", "jit", "export", "strict-export"],
)
def test_tracing_counts_nothing_and_leaves_no_trace(trace, kind):
    fed, model = feed(), Model(kind)
    with recviz.track(model) as tracker:
        traced = trace(model, fed[0])
        train(model, fed)
    assert_counted(tracker, fed)
    assert "recviz::" not in str(traced.graph) and "recviz.observe" not in str(traced.graph)
    assert traced(fed[0]).shape == ()


def test_an_fx_traced_collection_is_still_counted():
    case, fed = zoo.build("ebc"), zoo.batches(3)
    with recviz.track(case.model.sparse) as tracker:
        traced = torchrec.fx.symbolic_trace(case.model.sparse)
        for batch in fed:
            traced(zoo.kjt(batch))
    assert (
        zoo.counts_of(tracker.snapshot(), "item") == case.counts(fed)["sparse.embedding_bags.item"]
    )


def saved(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"recviz" not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("kind", [nn.Embedding, Hashed])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved])
def test_a_copy_is_not_tracked(duplicate, kind, backend):
    fed, model = feed(), Model(kind)
    model.tracker = recviz.track(model)
    twin = duplicate(model)
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in twin.modules())
    assert train(twin, fed) == train(model, fed)
    assert torch.compile(twin, backend=backend, fullgraph=True)(fed[0]).isfinite()
    assert_counted(model.tracker, fed)


def test_lookups_and_snapshots_from_several_threads():
    fed, model = feed(400), Model()
    tracker, seen = recviz.track(model, memory="1MB"), []

    def work(part):
        for ids in part:
            model(ids)

    def watch():
        for _ in range(20):
            run = tracker.snapshot()
            seen.append((run.tables()["lookups"][0], run.rows("item")["count"].sum()))

    threads = [threading.Thread(target=work, args=(part,)) for part in fed.chunk(4)]
    threads.append(threading.Thread(target=watch))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_counted(tracker, fed)
    assert len(seen) == 20 and all(total == counted for total, counted in seen)


@pytest.mark.parametrize("copied", [True, False], ids=["copied", "first-lookup"])
def test_an_interrupt_inside_a_hook_arrives_and_nothing_is_half_counted(copied, monkeypatch):
    if not copied:
        switches.never_copy_tables(monkeypatch)
    fed, model = feed(), Model()
    before = model.item.weight.detach().clone()
    tracker = recviz.track(model)
    train(model, fed[:3])
    switches.interrupt_next_recording(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        model(fed[3])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    train(model, fed[3:])
    run, trained = tracker.snapshot(), Counter(fed.flatten().tolist())
    counts = zoo.counts_of(run, "item")
    # The call that was cut short counts in whole or not at all.
    assert counts in (trained, trained + Counter(fed[3].flatten().tolist()))
    assert run.steps in (len(fed), len(fed) + 1) and run.notes == ()
    assert run.tables().select("lookups", "exact").rows() == [(counts.total(), True)]
    assert run.features()["lookups"].item() == counts.total()
    assert run.plot.heatmap().data[0].customdata[..., 0].sum() == counts.total()
    zoo.assert_drift(run, "item", before, model.item.weight.detach())


def test_vmap_is_not_counted_and_says_so():
    model, fed = Model(), feed()
    with recviz.track(model) as tracker, pytest.warns(recviz.RecvizWarning, match="vmap"):
        losses = torch.vmap(model)(fed)
    assert torch.equal(losses, torch.vmap(Model())(fed))
    assert not tracker.snapshot().tables()["exact"].any()


@pytest.mark.parametrize(
    "attach", [recviz.track, partial(recviz.ModelDeltaTracker, mode="embedding")]
)
def test_selective_checkpointing_never_replays_recvizs_tensors(attach):
    def around(function, ids):
        aten = torch.ops.aten
        saved = [aten.sub.Tensor, aten.clone.default, aten.index_select.default]
        contexts = partial(create_selective_checkpoint_contexts, saved)
        return checkpoint(
            lambda: (function(ids) - 1).clone().exp(), use_reentrant=False, context_fn=contexts
        )

    fed, model = feed(), Model(around=around)
    with attach(model):
        assert train(model, fed) == train(Model(around=around), fed)


def test_blocks_compiled_one_by_one_share_a_graph(backend):
    fed, blocks = feed(2), nn.ModuleList(Model() for _ in range(12))
    for block in blocks:
        block.compile(backend=backend, fullgraph=True)
    with recviz.track(blocks) as tracker:
        for ids in fed:
            sum(block(ids) for block in blocks).backward()
    assert backend.frame_count == 1
    assert tracker.snapshot().tables()["lookups"].to_list() == [fed.numel()] * 12


def test_manual_steps_inside_compiled_code_with_a_pooled_subclass(backend):
    class Pooled(nn.EmbeddingBag):
        def forward(self, raw):
            return super().forward(raw.flatten() % 50, torch.tensor([0, 4]))

    def two_calls(ids):
        loss = model(ids) + model(ids)
        tracker.step()
        return loss

    fed, model = feed(), Model(Pooled)
    tracker = recviz.track(model, manual_steps=True)
    train(model, fed, torch.compile(two_calls, backend=backend, fullgraph=True))
    assert_counted(tracker, fed.repeat(2, 1, 1), steps=6)
    assert tracker.snapshot().lengths().select("length", "bags").rows() == [(4, 12), (11, 12)]


def test_torch_func_counts_lookups_and_swapped_weights_are_no_drift():
    fed, model = feed(), Model()
    shifted = {name: value.detach() + 1 for name, value in model.named_parameters()}
    with recviz.track(model.item) as tracker:
        for ids in fed:
            torch.func.grad(lambda values, ids: torch.func.functional_call(model, values, ids + 0))(
                shifted, ids
            )
    run = tracker.snapshot()
    assert zoo.counts_of(run, "embedding") == Counter(fed.flatten().tolist())
    assert set(run.drift()["max"]) == {0}


def test_an_interrupt_inside_forward_leaves_nothing_behind():
    class Stopping(Hashed):
        def forward(self, raw):
            if raw.sum() < 0:
                raise KeyboardInterrupt
            return super().forward(raw)

    fed, model = feed(3), Model(Stopping)
    with recviz.track(model) as tracker:
        with pytest.raises(KeyboardInterrupt):
            model(-fed[0])
        model.item.weight[fed[0]]
        for ids in fed:
            model.item(ids)
    assert_counted(tracker, fed)
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize("how", ["later-hook", "instance-forward"])
def test_ids_changed_on_their_way_in(how):
    fed, model = feed(), Model()
    if how == "instance-forward":
        model.item.forward = lambda raw, inner=model.item.forward: inner(raw % 50)
    with recviz.track(model) as tracker:
        if how == "later-hook":
            model.item.register_forward_pre_hook(lambda module, args: args[0] % 50)
        train(model, fed + 1000)
    assert_counted(tracker, fed)


def test_a_resized_table_is_not_passed_off_as_exact():
    model = Model()
    tracker, deltas = recviz.track(model), recviz.ModelDeltaTracker(model)
    model.item.weight = nn.Parameter(torch.ones(100, 4))
    model(torch.tensor([70]))
    with pytest.warns(recviz.RecvizWarning, match="resized"):
        assert not tracker.snapshot().tables()["exact"].any()
    with pytest.raises(RuntimeError, match="'item' was resized"):
        deltas.get_delta()


def test_a_subclass_that_reads_a_slice_says_so():
    class Halves(nn.Embedding):
        def forward(self, raw):
            return super().forward(raw) + nn.functional.embedding(raw % 25, self.weight[:25])

    model = Model(Halves)
    with recviz.track(model) as tracker, pytest.warns(recviz.RecvizWarning, match="a slice"):
        model(feed()[0])
    assert not tracker.snapshot().tables()["exact"].any()
