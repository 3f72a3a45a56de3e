"""`keep_stride` through pytrees, devices, fake tensors and plain `torch.export`."""

import copy
import io
import pickle

import pytest
import torch
import zoo
from torch._subclasses import FakeTensorMode
from torch.export import Dim, ShapesCollection
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

from recviz.deploy import export
from recviz.sparse import dedup, expand, keep_stride

INVERSE = {"a": [0, 1, 1, 0, 0], "b": [2, 2, 0, 1, 2]}


def variable(**layout):
    lengths = torch.tensor([1, 0, 2, 1, 1], dtype=torch.int32)
    return KeyedJaggedTensor(
        ["a", "b"], torch.arange(5), lengths=lengths, stride_per_key_per_rank=[[2], [3]], **layout
    )


def inverse(*names):
    return list(names), torch.tensor([INVERSE[name] for name in names])


def ordinary(**layout):
    return KeyedJaggedTensor(["a", "b"], torch.arange(4), torch.rand(4), **layout)


NOTHING = torch.empty(0, dtype=torch.int64)
CASES = {
    "lengths": (lambda: ordinary(lengths=torch.tensor([1, 0, 2, 1])), 2),
    "offsets": (lambda: ordinary(offsets=torch.tensor([0, 1, 1, 3, 4])), 2),
    "explicit": (lambda: ordinary(lengths=torch.tensor([1, 0, 2, 1]), stride=7), 7),
    "variable": (variable, 3),
    "variable, explicit": (lambda: variable(stride=9), 9),
    "inverse": (lambda: variable(inverse_indices=inverse("a", "b")), 5),
    "inverse, misordered": (lambda: variable(inverse_indices=inverse("b", "a")), 5),
    "inverse, explicit": (lambda: variable(inverse_indices=inverse("b", "a"), stride=9), 9),
    "no keys": (lambda: KeyedJaggedTensor([], NOTHING, lengths=NOTHING, stride=5), 5),
    "no keys or lengths": (lambda: KeyedJaggedTensor([], NOTHING), 0),
}


def through_a_saved_spec(kjt):
    leaves, spec = pytree.tree_flatten(kjt)
    loaded = pytree.treespec_loads(pytree.treespec_dumps(spec))
    assert loaded == spec
    return pytree.tree_unflatten(leaves, loaded)


TRIPS = [
    through_a_saved_spec,
    lambda kjt: pytree.tree_map(torch.clone, kjt),
    lambda kjt: kjt.to(torch.device("cpu"), non_blocking=True),
    lambda kjt: pickle.loads(pickle.dumps(kjt)),
    copy.deepcopy,
    keep_stride,
    through_a_saved_spec,
]


@pytest.mark.parametrize("case", CASES)
def test_stride_and_contents_survive(case):
    make, stride = CASES[case]
    original = make()
    before = repr(vars(original))
    kjt = keep_stride(original)
    assert repr(vars(original)) == before
    for trip in TRIPS:
        kjt = trip(kjt)
        assert (kjt.stride(), kjt.keys()) == (stride, original.keys())
        assert kjt.stride_per_key() == original.stride_per_key()
        assert_close(kjt.values(), original.values())
        assert_close(kjt.weights_or_none(), original.weights_or_none())
        assert not kjt.keys() or kjt.lengths().tolist() == original.lengths().tolist()
        if original.inverse_indices_or_none():
            names, indices = kjt.inverse_indices()
            assert dict(zip(names, indices.tolist(), strict=True)) == INVERSE
    assert through_a_saved_spec(kjt.to(torch.device("meta"))).stride() == stride
    with FakeTensorMode() as mode:
        assert pytree.tree_map(mode.from_tensor, kjt).stride() == stride


class Examples(torch.nn.Module):
    def forward(self, kjt):
        return torch.ones(kjt.stride()), kjt


@pytest.mark.parametrize("case", CASES)
def test_an_exported_program_sees_the_true_stride(case):
    make, stride = CASES[case]
    ones, kjt = torch.export.export(Examples(), (keep_stride(make()),)).module()(
        keep_stride(make())
    )
    assert len(ones) == kjt.stride() == stride


def test_an_explicit_stride_can_be_dynamic():
    file = io.BytesIO()
    torch.export.save(export(Examples(), (variable(stride=9),)), file)
    ones, _ = torch.export.load(file).module()(keep_stride(variable(stride=4)))
    assert len(ones) == 4


def test_plain_export_of_a_collection_serves_other_deduplicated_sizes():
    collection = EmbeddingBagCollection(zoo.configs())
    example, other = (dedup(zoo.kjt(zoo.batches(1, size=size)[0])) for size in (9, 30))
    sizes = ShapesCollection()
    sizes[example.values()] = sizes[example.lengths()] = {0: Dim.DYNAMIC}
    sizes[example.inverse_indices()[1]] = {1: Dim.DYNAMIC}
    program = torch.export.export(collection, (example,), dynamic_shapes=sizes)
    assert_close(program.module()(other).values(), collection(expand(other)).values())


def test_using_a_batch_does_not_change_its_structure():
    kjt = keep_stride(zoo.kjt(zoo.batches(1)[0]))
    before = pytree.tree_structure(kjt)
    kjt.offsets(), kjt.to_dict()
    assert pytree.tree_structure(kjt) == before


def test_torchrec_keeps_its_own_node():
    node = pytree.SUPPORTED_NODES[KeyedJaggedTensor]
    assert node.flatten_fn.__module__ == "torchrec.sparse.jagged_tensor"
    assert pytree.tree_map(lambda leaf: leaf, variable(stride=9)).stride() == 3


def test_errors():
    with pytest.raises(TypeError, match="not Tensor"):
        keep_stride(NOTHING)
    with pytest.raises(ValueError, match="needs a row for 'b'"):
        keep_stride(variable(inverse_indices=inverse("a")))
    with pytest.raises(ValueError, match="neither lengths nor offsets"):
        keep_stride(ordinary())
