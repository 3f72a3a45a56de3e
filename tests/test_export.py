"""Exported programs, unrestored and restored, against the eager model."""

import copy
import io
import json
import threading

import pytest
import torch
import torchrec
import zoo
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

import recviz
from recviz.deploy import export, restore
from recviz.sparse import dedup, keep_stride

EMPTY = {feature: [[], [], []] for feature in zoo.LIMITS}
BATCHES = [*zoo.batches(1, 1, size=1), *zoo.batches(1, 2, size=40), *zoo.batches(2, 3), EMPTY]
EXAMPLE = zoo.batches(1, size=5)[0]


def bags(weighted=False, **extra):
    return EmbeddingBagCollection(zoo.configs(**extra), is_weighted=weighted)


def processed(by_feature=False):
    processors = PositionWeightedModuleCollection(dict.fromkeys(zoo.LIMITS, 4))
    if by_feature:
        processors = {feature: PositionWeightedModule(4) for feature in zoo.LIMITS}
    inner = bags(True, features=zoo.OWN_FEATURES)
    return FeatureProcessedEmbeddingBagCollection(inner, processors)


def randomized(model):
    """So that a weight that is initialized again, and not restored, shows."""
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


class Scorer(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.head = nn.Linear(zoo.DIM, 2)
        self.sparse = sparse

    def forward(self, batch):
        pooled = self.sparse(batch)
        return self.head(pooled["uid"] * pooled["iid"]) + pooled.values().sum(1, keepdim=True)


class Model(nn.Module):
    """Modules by name, and a function of the model and its arguments as `forward`."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)
        randomized(self)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def operators(program):
    return [node for node in program.graph.nodes if str(node.target).startswith("recviz.")]


def check(model, inputs, example=EXAMPLE, oracle=None):
    """Export with one batch, and compare every way to run the program on the others."""
    program = reloaded(export(model, inputs(example)))
    restored, unrestored = restore(program), program.module()
    for batch in BATCHES:
        expected = model(*(oracle or inputs)(batch))
        assert_close(restored(*inputs(batch)), expected)
        assert_close(unrestored(*inputs(batch)), expected)
    assert list(restored.state_dict()) == list(model.state_dict())
    assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    return program, restored


def one_kjt(batch):
    return (zoo.kjt(batch),)


KINDS = {
    "shared features": (bags, one_kjt),
    "mean": (lambda: bags(pooling=PoolingType.MEAN), one_kjt),
    "fp16": (lambda: bags(data_type=torchrec.DataType.FP16), one_kjt),
    "weighted": (lambda: bags(True), lambda batch: (zoo.kjt(batch, torch.int32, True),)),
    "processor collection": (processed, one_kjt),
    "processor dict": (lambda: processed(by_feature=True), one_kjt),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_collection_is_one_operator_and_comes_back_real(kind):
    make, inputs = KINDS[kind]
    model = randomized(Scorer(make()))
    program, restored = check(model, inputs)
    (node,) = operators(program)
    assert json.loads(node.args[0])["version"] == 1
    assert "aten.embedding_bag" not in str(program.graph)
    assert type(restored.sparse) is type(model.sparse)


@pytest.mark.parametrize("kind", ["mean", "weighted", "processor collection"])
def test_one_program_serves_every_deduplicated_size(kind):
    make, inputs = KINDS[kind]
    repeated = {feature: [[1]] * 6 for feature in zoo.LIMITS}
    check(randomized(Scorer(make())), lambda b: (dedup(*inputs(b)),), repeated, oracle=inputs)


@pytest.mark.parametrize("example", [EXAMPLE, BATCHES[0], EMPTY], ids=["five", "one", "no ids"])
def test_dlrm_whatever_the_example(example):
    model = DLRM(bags(features=zoo.OWN_FEATURES), 3, [4, zoo.DIM], [4, 1])

    def inputs(batch):
        size = len(batch["uid"])
        return torch.arange(size * 3.0).view(size, 3) / 9, zoo.kjt(batch)

    check(model, inputs, example)


@pytest.mark.parametrize("make", [bags, processed])
def test_a_bare_collection(make):
    model, batch = randomized(make()), zoo.kjt(BATCHES[1])
    program = reloaded(export(model, one_kjt(EXAMPLE)))
    assert type(restore(program)) is type(model)
    for module in (restore(program), program.module()):
        assert_close(module(batch).to_dict(), model(batch).to_dict())


def test_nested_shared_and_tied_collections():
    def forward(self, batch):
        with torch.no_grad():
            frozen = self.towers[1](batch)
        inner = self.fp._embedding_bag_collection
        weighted = KeyedJaggedTensor(
            batch.keys(), batch.values(), batch.values() / 9, batch.lengths()
        )
        both = self.fp(batch)["uid"] + inner(weighted)["uid"] + self.plain_list[0](batch)["uid"]
        tied = both @ self.alias.embedding_bags["user"].weight.T
        return {"towers": [self.towers[0](batch), frozen], "tied": tied}

    first, second = bags(), bags()
    second.embedding_bags["item"].weight = first.embedding_bags["item"].weight
    towers = nn.ModuleList([Scorer(first), Scorer(second)])
    model = Model(forward, towers=towers, alias=first, fp=processed())
    model.plain_list = [first]
    program, restored = check(model, one_kjt)
    assert len(operators(program)) == 4  # The fifth is in the `no_grad` block's own graph.
    assert restored.alias is restored.get_submodule("towers.0.sparse")
    assert len(list(restored.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize("build", [KeyedJaggedTensor, KeyedJaggedTensor.from_lengths_sync])
def test_tensor_arguments_and_a_batch_built_inside(build):
    def forward(self, values, lengths):
        return self.scorer(build(keys=list(zoo.LIMITS), values=values, lengths=lengths))

    model = Model(forward, scorer=Scorer(bags()))
    check(model, lambda batch: (zoo.kjt(batch).values(), zoo.kjt(batch).lengths()))


def test_offsets_keywords_and_one_batch_given_twice():
    def offsets_only(batch):
        kjt = zoo.kjt(batch)
        return (KeyedJaggedTensor(kjt.keys(), kjt.values(), offsets=kjt.offsets()),)

    check(randomized(Scorer(bags())), offsets_only)
    model = Model(lambda self, a, *, b: self.s(a) - 2 * self.s(b), s=Scorer(bags()))
    a, b = (zoo.kjt(batch) for batch in zoo.batches(2, size=3))
    assert_close(restore(export(model, (a,), {"b": a}))(a, b=b), model(a, b=b))


def misordered(variable):
    """A plain variable batch whose inverse indices are not in the order of its keys."""
    names, indices = variable.inverse_indices()
    return KeyedJaggedTensor(
        variable.keys(),
        variable.values(),
        lengths=variable.lengths(),
        stride_per_key_per_rank=variable.stride_per_key_per_rank(),
        inverse_indices=(names[::-1], indices.flip(0)),
    )


FORMS = {
    "plain": zoo.kjt,
    "kept": lambda batch: keep_stride(zoo.kjt(batch)),
    "variable": lambda batch: dedup(zoo.kjt(batch)),
    "misordered": lambda batch: misordered(dedup(zoo.kjt(batch))),
}


@pytest.mark.parametrize("exported_with", FORMS)
def test_any_form_of_batch_is_right_or_an_error(exported_with):
    model = randomized(Scorer(bags()))
    program = export(model, (FORMS[exported_with](EXAMPLE),))
    restored, unrestored, batch = restore(program), program.module(), BATCHES[1]
    expected = model(zoo.kjt(batch))
    shuffled = {"extra": batch["uid"], **dict(reversed(batch.items()))}
    for name, form in FORMS.items():
        assert_close(restored(batch=form(batch)), expected)
        assert_close(restored(form(shuffled)), expected)
        with pytest.raises(ValueError, match="tree spec"):
            unrestored(form(shuffled))
        if name == {"misordered": "variable"}.get(exported_with, exported_with):
            assert_close(unrestored(form(batch)), expected)
        else:
            with pytest.raises(ValueError, match=r"tree spec|takes ordinary batches"):
                unrestored(form(batch))
    with pytest.raises(ValueError, match="needs 'iid', 'seen'"):
        restored(zoo.kjt({"uid": [[1]]}))


@pytest.mark.parametrize("decompose", [False, True])
def test_a_variable_batch_that_looks_ordinary_is_refused(decompose):
    """Each has six bags, as an ordinary batch of two examples has."""

    def batch(strides, inverse=None):
        return KeyedJaggedTensor(
            list(zoo.LIMITS),
            torch.arange(6),
            lengths=torch.ones(6, dtype=torch.int32),
            stride_per_key_per_rank=[[stride] for stride in strides],
            inverse_indices=inverse and (list(zoo.LIMITS), torch.tensor(inverse)),
        )

    model = Model(lambda self, inputs: self.s(inputs["batch"]), s=Scorer(bags()))
    program = export(model, ({"batch": zoo.kjt(EXAMPLE)},))
    program = program.run_decompositions({}) if decompose else program
    assert "recviz.deploy.ordinary_batch" in pytree.treespec_dumps(program.call_spec.in_spec)
    even = {"batch": batch([2, 2, 2])}
    swapped = {"batch": batch([2, 2, 2], [[0, 1], [1, 0], [0, 1]])}
    uneven = {"batch": batch([1, 2, 3], [[0, 0, 0], [0, 1, 0], [0, 1, 2]])}
    for version in (program, reloaded(program)):
        assert_close(version.module()(even), model(even))
        for variable in (swapped, uneven, {"batch": batch([1, 2, 3])}):
            with pytest.raises(ValueError, match="takes ordinary batches, and this one is var"):
                version.module()(variable)
        for variable in (swapped, uneven):
            assert_close(restore(version)(variable), model(variable))


def test_a_variable_batch_without_inverse_indices():
    def batch(users, items):
        lengths = torch.ones(users + items, dtype=torch.int32)
        strides = [[users], [items]]
        kjt = KeyedJaggedTensor(
            ["uid", "iid"], lengths.cumsum(0), lengths=lengths, stride_per_key_per_rank=strides
        )
        return keep_stride(kjt)

    model = Model(
        lambda self, batch: self.users(batch).values() @ self.items(batch).values().T,
        users=bags(features={"user": ["uid"]}),
        items=bags(features={"item": ["iid"]}),
    )
    program = reloaded(export(model, (batch(2, 3),)))
    for module in (restore(program), program.module()):
        assert_close(module(batch(1, 7)), model(batch(1, 7)))


def test_attention_and_regrouping_serve_a_batch_of_one():
    def forward(self, batch):
        groups = self.regroup([self.sparse(batch)])
        return self.attend(groups["items"].view(batch.stride(), -1, zoo.DIM)), groups["user"]

    regroup = KTRegroupAsDict([["uid"], ["iid", "seen@tag"]], ["user", "items"])
    attend = nn.TransformerEncoderLayer(zoo.DIM, 2, 16, batch_first=True)
    check(Model(forward, sparse=bags(), regroup=regroup, attend=attend).eval(), one_kjt)


def test_a_restored_model_exports_again():
    check(restore(export(randomized(Scorer(processed())), one_kjt(EXAMPLE))), one_kjt)


@pytest.mark.parametrize(("asks", "size"), [(lambda n: n % 2, 6), (lambda n: n == 1, 1)])
def test_a_branch_on_the_batch_size_is_asserted(asks, size):
    model = Model(
        lambda self, batch: self.s(batch) * (2 if asks(batch.stride()) else 3), s=Scorer(bags())
    )
    program = reloaded(export(model, one_kjt(EXAMPLE)))
    alike, unlike = (zoo.kjt(zoo.batches(1, size=n)[0]) for n in (7, size))
    for module in (restore(program), program.module()):
        assert_close(module(alike), model(alike))
        with pytest.raises(RuntimeError, match="Runtime assertion failed"):
            module(unlike)


def fingerprint(model):
    return [
        (name, {key: (id(value), repr(value)) for key, value in vars(module).items()})
        for name, module in model.named_modules()
    ]


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_its_inputs_are_left_alone(fails):
    def forward(self, batch):
        self.calls.append(1)
        scores = self.norm(self.scorer(batch))
        assert not fails
        return scores

    model = Model(forward, scorer=Scorer(processed()), norm=nn.BatchNorm1d(2))
    model.calls, model.lock, batch = [], threading.Lock(), zoo.kjt(EXAMPLE)
    before = fingerprint(model), repr(vars(batch)), torch.get_rng_state().tolist()
    if fails:
        with pytest.raises(AssertionError):
            export(model, (batch,))
    else:
        program = export(model, (batch,))
        program.module()(zoo.kjt(EXAMPLE))
        for parameter in restore(program).parameters():
            parameter.data.zero_()
    assert (fingerprint(model), repr(vars(batch)), torch.get_rng_state().tolist()) == before


def test_a_tracked_or_compiled_model_exports_the_same():
    model, inputs = randomized(Scorer(processed())), one_kjt(EXAMPLE)

    def summary(program):
        return str(program.graph), str(program.graph_signature)

    expected = summary(export(model, inputs))
    with recviz.track(model) as tracker:
        deltas = recviz.ModelDeltaTracker(model)
        assert summary(export(model, inputs)) == expected
        assert tracker.snapshot().steps == 0
        model(*inputs)
        assert tracker.snapshot().steps == 1
        deltas.detach()
    assert summary(export(torch.compile(model, backend="eager"), inputs)) == expected


@pytest.mark.parametrize("decompose", [False, True])
def test_the_restored_model_trains_as_the_original_does(decompose):
    model = Model(
        lambda self, batch: self.norm(self.a(batch) + self.b(batch)),
        a=Scorer(bags()),
        b=Scorer(processed()),
        norm=nn.BatchNorm1d(2),
    )
    model.a.sparse.embedding_bags["tag"].requires_grad_(False)
    program = export(model, one_kjt(EXAMPLE))
    program = reloaded(program.run_decompositions({}) if decompose else program)
    restored = copy.deepcopy(restore(program))
    for module in (model, restored):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for batch in BATCHES[1:4]:
            optimizer.zero_grad()
            module(zoo.kjt(batch))[0].sum().backward()
            optimizer.step()
    assert_close(restored.state_dict(), model.state_dict())


def test_an_unrestored_program_says_how_to_train_it():
    program = export(Scorer(bags()), one_kjt(EXAMPLE))
    with pytest.raises(RuntimeError, match=r"Train recviz\.deploy\.restore"):
        program.module()(zoo.kjt(EXAMPLE)).sum().backward()


def test_the_restored_model_can_be_tracked():
    restored = restore(reloaded(export(Scorer(bags()).eval(), one_kjt(EXAMPLE))))
    with recviz.track(restored) as tracker:
        restored(zoo.kjt(BATCHES[1]))
    ids = zoo.flat(BATCHES[1]["iid"] + BATCHES[1]["seen"])
    counts = zoo.counts_of(tracker.snapshot(), "sparse.embedding_bags.item")
    assert counts == {row: ids.count(row) for row in ids}


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("make", [bags, processed])
def test_the_restored_model_can_be_sharded(make):
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan

    model = randomized(Scorer(make()))
    restored = restore(reloaded(export(model, one_kjt(EXAMPLE))))
    weights = copy.deepcopy(restored.state_dict())
    how = {"user": "column", "item": "table", "tag": "data"}
    tables = zoo.FEATURES if make is bags else zoo.OWN_FEATURES
    plan = sharding_plan.construct_module_sharding_plan(
        restored.sparse,
        {table: zoo.placement(how[table], 0) for table in tables},
        local_size=1,
        world_size=1,
        device_type="cpu",
    )
    sharded = DistributedModelParallel(restored, plan=ShardingPlan({"sparse": plan}))
    assert type(sharded.module.sparse).__name__.startswith("Sharded")
    sharded.load_state_dict(weights)
    batch = zoo.kjt(BATCHES[1])
    assert_close(sharded(batch), model(batch))
    sharded(batch).sum().backward()
    assert not torch.allclose(sharded(batch), model(batch))
