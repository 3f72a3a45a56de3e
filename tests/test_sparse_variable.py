"""dedup and expand, against plain loops and through a real EmbeddingBagCollection."""

import random
from itertools import accumulate, permutations, product

import numpy as np
import pytest
import switches
import torch
from torch.overrides import TorchFunctionMode
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

from recviz.sparse import dedup, expand

KEYS = ["a", "b", "c", "d"]
GROUPS = [None, [["a", "c"]], [["d", "a"], ["b", "c"]], [KEYS], [[], ["b"]]]


def build(bags, weighted=False, dtype=torch.int64, weight_dtype=torch.float32, **layout):
    """A batch from `{key: [bag, ...]}`, where a bag is a tuple of (id, weight)."""
    flat = [bag for feature in bags.values() for bag in feature]
    weights = torch.tensor([w for bag in flat for _, w in bag], dtype=weight_dtype)
    return KeyedJaggedTensor(
        keys=list(bags),
        values=torch.tensor([i for bag in flat for i, _ in bag], dtype=dtype),
        weights=weights if weighted else None,
        lengths=torch.tensor([len(bag) for bag in flat], dtype=dtype),
        **layout,
    )


def of_ids(layout=None, **features):
    bags = {key: [tuple((i, 1) for i in bag) for bag in bags] for key, bags in features.items()}
    return build(bags, **(layout or {}))


def read(kjt):
    """The inverse of `build`."""
    ids = kjt.values().tolist()
    weights = [1] * len(ids) if kjt.weights_or_none() is None else kjt.weights().tolist()
    pairs, lengths = iter(zip(ids, weights, strict=True)), iter(kjt.lengths().tolist())
    bags = {
        key: [tuple(next(pairs) for _ in range(next(lengths))) for _ in range(stride)]
        for key, stride in zip(kjt.keys(), kjt.stride_per_key(), strict=True)
    }
    assert next(pairs, None) is None
    assert next(lengths, None) is None
    return bags


def random_bags(rng, examples, weighted):
    """So few ids and weights that bags often match, and often miss by one detail."""
    weights = [0.5, 2] if weighted else [1]

    def bag(longest):
        size = rng.randint(0, longest)
        return tuple((rng.randrange(3), rng.choice(weights)) for _ in range(size))

    longest = {key: rng.randrange(4) for key in KEYS}
    return {key: [bag(longest[key]) for _ in range(examples)] for key in KEYS}


def check_against_a_loop(kjt, bags, groups):
    result = dedup(kjt, groups)
    names, inverse = result.inverse_indices()
    kept = read(result)
    assert names == result.keys() == list(bags)
    assert result.stride() == kjt.stride()
    assert result.stride_per_key_per_rank() == [[len(kept[key])] for key in bags]
    for key, indices in zip(names, inverse.tolist(), strict=True):
        group = next((group for group in groups or [] if key in group), [key])
        examples = list(zip(*(bags[member] for member in group), strict=True))
        distinct = list(dict.fromkeys(examples))
        assert kept[key] == [example[group.index(key)] for example in distinct]
        assert indices == [distinct.index(example) for example in examples]
    restored = expand(result)
    assert read(restored) == bags
    assert restored.stride() == kjt.stride()
    assert not restored.variable_stride_per_key()
    assert restored.inverse_indices_or_none() is None


@pytest.fixture(params=["real", "constant", "two bits"])
def any_hash(request, monkeypatch):
    if request.param != "real":
        switches.weaken_bag_hash(monkeypatch, 0 if request.param == "constant" else 3)


@pytest.fixture
def rounds(monkeypatch):
    return switches.note_calls(monkeypatch, "round of dedup")


@pytest.mark.usefixtures("any_hash")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("groups", GROUPS, ids=str)
def test_random_batches_match_a_loop(groups, weighted):
    rng = random.Random(f"{groups} {weighted}")
    for examples in (0, 1, 2, 3, 5, 8, 13, 21, 60):
        bags = random_bags(rng, examples, weighted)
        dtype = rng.choice([torch.int32, torch.int64])
        check_against_a_loop(build(bags, weighted, dtype), bags, groups)


@pytest.mark.usefixtures("any_hash")
def test_near_misses_stay_apart():
    bags = [[1, 2], [2, 1], [3], [1, 2, 0], [0], [], [0, 0], [-1], [2**63 - 1], [2**32 + 3]]
    result = dedup(of_ids(a=bags + bags))
    assert result.inverse_indices()[1].tolist() == [list(range(len(bags))) * 2]


@pytest.mark.usefixtures("any_hash")
def test_a_group_tells_where_one_feature_ends():
    kjt = of_ids(a=[[1, 2], [1], [], [1]], b=[[], [2], [1, 2], [2]])
    assert dedup(kjt, [["a", "b"]]).inverse_indices()[1].tolist() == [[0, 1, 2, 1]] * 2


def test_a_collision_costs_another_round_and_nothing_else(monkeypatch, rounds):
    switches.weaken_bag_hash(monkeypatch, 0)
    assert dedup(of_ids(a=[[1], [2], [1], [2]])).values().tolist() == [1, 2]
    assert len(rounds) == 2


def test_regular_patterns_do_not_collide(rounds):
    bags = [*permutations(range(7)), *product(range(60), repeat=2), *([0] * n for n in range(40))]
    dedup(of_ids(a=bags, b=[[i << 40] for i in range(len(bags))]))
    pairs = list(product(range(50), repeat=2))
    dedup(of_ids(a=[[a] for a, _ in pairs], b=[[b] for _, b in pairs]), [["a", "b"]])
    assert len(rounds) == 2


def test_the_number_of_tensor_operations_is_independent_of_the_batch_size():
    class Count(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    def operations(examples):
        kjt = build(random_bags(random.Random(0), examples, True), True)
        with Count() as count:
            expand(dedup(kjt, [["a", "b"]]))
        return count.calls

    assert operations(10) == operations(2000) > 0


@pytest.mark.usefixtures("any_hash")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_weights_are_compared_bit_for_bit(dtype):
    weights = [0.0, -0.0, float("nan"), 1.0, 1 + torch.finfo(dtype).eps] * 2
    kjt = build({"a": [((5, w),) for w in weights]}, True, torch.int32, dtype)
    result = dedup(kjt)
    assert result.inverse_indices()[1].tolist() == [[0, 1, 2, 3, 4] * 2]
    assert torch.equal(expand(result).weights().view(torch.uint8), kjt.weights().view(torch.uint8))
    for batch in (result, expand(result)):
        assert batch.values().dtype == batch.lengths().dtype == torch.int32
        assert batch.weights().dtype == dtype


def test_offsets_and_strided_tensors():
    bags = random_bags(random.Random(1), 20, True)
    plain = build(bags, True)
    kjt = KeyedJaggedTensor(
        keys=KEYS,
        values=plain.values().repeat_interleave(2)[::2],
        weights=plain.weights().repeat_interleave(2)[::2],
        offsets=torch.tensor([0, *accumulate(plain.lengths().tolist())]),
    )
    check_against_a_loop(kjt, bags, None)
    assert kjt.lengths_or_none() is None


def test_a_batch_without_features_keeps_its_size():
    assert dedup(build({}, stride=5)).stride() == expand(dedup(build({}, stride=5))).stride() == 5
    assert expand(dedup(KeyedJaggedTensor.empty())).keys() == []


@pytest.mark.parametrize("before", GROUPS[:3], ids=str)
@pytest.mark.parametrize("after", GROUPS[:3], ids=str)
def test_a_variable_batch_is_deduplicated_afresh(before, after):
    bags = random_bags(random.Random(2), 30, True)
    check_against_a_loop(dedup(build(bags, True), before), bags, after)


def variable(names, indices):
    inverse = (names, torch.tensor(indices, dtype=torch.int32))
    layout = {"stride_per_key_per_rank": [[2], [1]], "inverse_indices": inverse}
    return of_ids(layout, a=[[1], [2, 3]], b=[[4]])


def test_inverse_indices_are_matched_by_name():
    kjt = variable(["b", "unused", "a"], [[0, 0, 0], [9, 9, 9], [1, 0, 1]])
    assert read(expand(kjt)) == read(of_ids(a=[[2, 3], [1], [2, 3]], b=[[4]] * 3))


def test_equal_strides_need_no_inverse():
    plain = of_ids(a=[[1], [1]], b=[[2], []])
    assert expand(plain) is plain
    kjt = of_ids({"stride_per_key_per_rank": [[2], [2]]}, a=[[1], [1]], b=[[2], []])
    check_against_a_loop(kjt, read(plain), None)


def test_inputs_and_generators_are_left_alone():
    def generators():
        return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()

    bags = {"a": [((1, 2),), ((3, 4),)]}
    kjt, before = build(bags, True), generators()
    result = dedup(kjt)
    for source, batch in ((result, expand(result)), (kjt, result)):
        # Fused kernels rewrite out-of-range ids in place, so a result must be a copy.
        for tensor in (batch.values(), batch.weights(), batch.lengths()):
            tensor.zero_()
        assert read(source) == bags
    assert generators() == before


@pytest.mark.usefixtures("any_hash")
def test_the_default_device_is_never_used():
    bags = random_bags(random.Random(3), 10, True)
    kjt = build(bags, True)
    with torch.device("meta"):
        restored = expand(dedup(kjt, [["a", "b"]]))
    assert read(restored) == bags


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.usefixtures("any_hash")
def test_on_a_gpu():
    bags = random_bags(random.Random(4), 60, True)
    kjt = build(bags, True).to(torch.device("cuda"))
    check_against_a_loop(kjt, bags, [["a", "b"]])
    assert dedup(kjt).values().is_cuda
    assert dedup(kjt).inverse_indices()[1].is_cuda


@pytest.mark.parametrize("examples", [1, 40])
@pytest.mark.parametrize("groups", GROUPS[:2], ids=str)
@pytest.mark.parametrize("pooling", ["sum", "mean", "weighted"])
def test_a_collection_gives_the_same_outputs_and_gradients(pooling, groups, examples):
    weighted = pooling == "weighted"
    mode = PoolingType.MEAN if pooling == "mean" else PoolingType.SUM
    tables = [
        EmbeddingBagConfig(3, dim, name, feature_names=features, pooling=mode)
        for dim, name, features in ((4, "x", ["d", "a"]), (8, "y", ["b"]), (4, "z", ["c", "a"]))
    ]
    torch.manual_seed(0)
    collection = EmbeddingBagCollection(tables, is_weighted=weighted)
    kjt = build(random_bags(random.Random(9), examples, weighted), weighted)
    # Whole numbers, so that summing gradients in another order changes next to nothing.
    upstream = torch.randint(-3, 4, (examples, 24)).float()

    def run(batch):
        pooled = collection(batch).values()
        return pooled, torch.autograd.grad(pooled, list(collection.parameters()), upstream)

    (expected, expected_gradients), (pooled, gradients) = run(kjt), run(dedup(kjt, groups))
    assert torch.equal(pooled, expected)
    torch.testing.assert_close(gradients, expected_gradients)
    assert examples < 40 or all(gradient.any() for gradient in gradients)


def test_a_collection_takes_an_empty_batch_once_it_is_deduplicated():
    collection = EmbeddingBagCollection([EmbeddingBagConfig(3, 4, "x", feature_names=["a", "b"])])
    assert collection(dedup(of_ids(a=[], b=[]))).values().shape == (0, 8)


def test_learned_weights_are_refused_while_they_would_get_wrong_gradients():
    kjt = build({"a": [((1, 2),)] * 2}, True)
    kjt.weights().requires_grad_()
    with pytest.raises(ValueError, match=r"require gradients.*detach"):
        dedup(kjt)
    with torch.inference_mode():
        assert dedup(kjt).stride_per_key() == [1]


@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        (["a", "b"], TypeError, "list of lists"),
        ([["a", "x"]], ValueError, "names 'x', but the features are 'a', 'b'"),
        ([["a", "b"], ["b"]], ValueError, "'b' is in two groups"),
    ],
)
def test_wrong_groups(groups, error, message):
    with pytest.raises(error, match=message):
        dedup(of_ids(a=[[1]], b=[[2]]), groups)


@pytest.mark.parametrize("function", [dedup, expand])
def test_a_variable_batch_that_stands_for_nothing(function):
    with pytest.raises(ValueError, match=r"no inverse_indices.*permute"):
        function(dedup(of_ids(a=[[1], [1]], b=[[2], [3]])).permute([1, 0]))
    with pytest.raises(ValueError, match="needs a row for 'b'"):
        function(variable(["a"], [[0, 1]]))
    with pytest.raises(ValueError, match=r"for 'a'.*stride, 2"):
        function(variable(["a", "b"], [[0, 2], [0, 0]]))
    with pytest.raises(ValueError, match=r"for 'b'.*at least 0"):
        function(variable(["a", "b"], [[0, 1], [0, -1]]))
    with pytest.raises(TypeError, match="not dict"):
        function({"a": [1]})


def test_lengths_that_do_not_fit():
    with pytest.raises(ValueError, match="3 bags, but it has 2 lengths"):
        dedup(of_ids({"stride": 3}, a=[[1], [2]]))
    with pytest.raises(ValueError, match=r"values must have shape \(2,\), not \(3,\)"):
        dedup(KeyedJaggedTensor(["a"], torch.arange(3), lengths=torch.tensor([1, 1])))
