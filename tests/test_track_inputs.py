"""The shapes that ids come in, and the ways that models are put together."""

from collections import Counter

import pytest
import torch
import torchrec
import zoo
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from tensordict import TensorDict
from torch import nn, tensor
from torch.nn import functional
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.inference.modules import quantize_inference_model

import recviz
from recviz.sparse import dedup

pytestmark = [
    pytest.mark.usefixtures("loops"),
    pytest.mark.filterwarnings("error::recviz.RecvizWarning"),
]
NESTED = torch.nested.nested_tensor([tensor([1, 2]), tensor([2])], layout=torch.jagged)


def lengths_of(run):
    return dict(run.lengths().select("length", "bags").rows())


@pytest.mark.parametrize(
    ("module", "args", "counts", "lengths"),
    [
        (nn.Embedding(9, 2), [tensor(4)], {4: 1}, {1: 1}),
        (nn.Embedding(9, 2), [tensor([4, 4, 1], dtype=torch.int32)], {4: 2, 1: 1}, {1: 3}),
        (
            nn.Embedding(9, 2),
            [tensor([[4, 4], [1, 2], [0, 0]]).T],
            {0: 2, 1: 1, 2: 1, 4: 2},
            {3: 2},
        ),
        (nn.Embedding(9, 2), [torch.ones(2, 3, 2, dtype=torch.int64)], {1: 12}, {6: 2}),
        (nn.Embedding(9, 2), [torch.zeros(0, 3, dtype=torch.int64)], {}, {}),
        (nn.Embedding(9, 2), [NESTED], {1: 1, 2: 2}, {1: 1, 2: 1}),
        (nn.Embedding(9, 2, padding_idx=-1), [tensor([[4, 8], [8, 8]])], {4: 1}, {1: 1, 0: 1}),
        (nn.EmbeddingBag(9, 2), [tensor([[4, 4], [1, 2]])], {4: 2, 1: 1, 2: 1}, {2: 2}),
        (
            nn.EmbeddingBag(9, 2),
            [tensor([4, 4, 1]), tensor([0, 2, 2])],
            {4: 2, 1: 1},
            {2: 1, 0: 1, 1: 1},
        ),
        (nn.EmbeddingBag(9, 2), [NESTED], {1: 1, 2: 2}, {1: 1, 2: 1}),
        (
            nn.EmbeddingBag(9, 2, include_last_offset=True),
            [tensor([4, 1]), tensor([0, 2])],
            {4: 1, 1: 1},
            {2: 1},
        ),
        (
            nn.EmbeddingBag(9, 2, padding_idx=0, mode="sum"),
            [tensor([0, 3, 0]), tensor([0, 2]), tensor([1.0, 2.0, 3.0])],
            {3: 1},
            {1: 1, 0: 1},
        ),
    ],
)
def test_plain_inputs(module, args, counts, lengths):
    with recviz.track(module) as tracker:
        module(*args)
        module(**dict(zip(("input", "offsets", "per_sample_weights"), args, strict=False)))
    run = tracker.snapshot()
    assert run.steps == 2
    assert zoo.counts_of(run, "embedding") == {row: 2 * n for row, n in counts.items()}
    assert lengths_of(run) == {length: 2 * n for length, n in lengths.items()}
    assert run.tables()["padding"][0] == 2 * (args[0].numel() - sum(counts.values()))
    assert run.features().select("feature", "table").rows() == [("embedding", "embedding")]


def test_bags_differ_by_order_and_weight():
    module = nn.EmbeddingBag(9, 2, mode="sum")
    ids, offsets = tensor([1, 2, 2, 1, 1, 2, 1, 2]), tensor([0, 2, 4, 6])
    with recviz.track(module) as tracker:
        module(ids, offsets)
        module(ids, offsets, tensor([1.0, 1, 1, 1, 1, 1, 1, 0.5]))
    assert tracker.snapshot().strides(deduplicated=True)["stride"].to_list() == [2, 3]


def test_a_bag_of_100_000_ids():
    case = zoo.build("ebc")
    with recviz.track(case.model) as tracker:
        case.step({"uid": [[1], []], "iid": [[2], [2]], "seen": [[5, 6] * 50_000, []]})
    run = tracker.snapshot()
    assert zoo.counts_of(run, "tag") == {5: 50_000, 6: 50_000}
    assert run.lengths().filter(feature="seen").select("length", "bags").rows() == [
        (0, 1),
        (100_000, 1),
    ]


def test_tied_weights_are_one_table():
    model = nn.ModuleDict({"query": nn.Embedding(9, 2), "bag": nn.EmbeddingBag(9, 2)})
    model["bag"].weight = model["query"].weight
    model["again"] = model["query"]
    with recviz.track(model) as tracker:
        model["again"](tensor([1, 2]))
        model["bag"](tensor([[2, 3]]))
    run = tracker.snapshot()
    assert run.tables()["table"].to_list() == ["query"]
    assert all(zoo.counts_of(run, name) == {1: 1, 2: 2, 3: 1} for name in model)
    assert run.features()["lookups"].to_list() == [4]


class Hashed(nn.Embedding):
    def forward(self, raw, salt=1):
        return super().forward((raw + salt) % self.num_embeddings)


class Scaled(nn.EmbeddingBag):
    def forward(self, raw):
        return functional.embedding_bag((raw + 1) % 10, 2 * self.weight, tensor([0]))


class Indexed(nn.Embedding):
    def forward(self, raw):
        return self.weight[(raw + 1) % 10 - 10]


class Selected(nn.Embedding):
    def forward(self, raw):
        return self.weight.index_select(0, (raw + 1) % 10)


class Nesting(Hashed):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.other = nn.Embedding(*shape)

    def forward(self, raw):
        return super().forward(raw) + self.other(raw * 0)


@pytest.mark.parametrize("kind", [Hashed, Scaled, Indexed, Selected, Nesting])
def test_a_subclass_is_counted_by_the_rows_it_really_reads(kind):
    module = kind(10, 2)
    with recviz.track(module) as first, recviz.track(module) as second:
        module(tensor([1002, 12, 5])).sum().backward()
    changed = module.weight.grad.abs().sum(1).nonzero().flatten().tolist()
    for tracker in (first, second):
        assert zoo.counts_of(tracker.snapshot(), "embedding") == {3: 2, 6: 1}
        assert tracker.snapshot().rows("embedding")["row"].to_list() == changed
    assert torch._C._len_torch_function_stack() == 0


def test_a_subclass_that_hides_its_lookups_says_so():
    class Positions(nn.Embedding):
        def forward(self, length):
            return self.weight[:length]

    module = Positions(10, 2)
    with recviz.track(module) as tracker, pytest.warns(recviz.RecvizWarning, match="not counted"):
        module(3)
    assert tracker.snapshot().tables()["exact"].to_list() == [False]


def test_one_table_name_in_two_modules():
    towers = nn.ModuleDict({side: torchrec.EmbeddingBagCollection(zoo.configs()) for side in "ab"})
    first, second = zoo.batches(2, size=4)
    with recviz.track(towers) as tracker:
        towers["a"](zoo.kjt(first))
        towers["b"](features=zoo.kjt(second))
    run = tracker.snapshot()
    assert zoo.counts_of(run, "a.embedding_bags.user") == Counter(zoo.flat(first["uid"]))
    assert zoo.counts_of(run, "b.embedding_bags.user") == Counter(zoo.flat(second["uid"]))
    with pytest.raises(
        KeyError, match=r"could mean 'a.embedding_bags.user', 'b.embedding_bags.user'"
    ):
        run.rows("user")


def test_one_batch_for_two_modules_is_one_batch():
    towers = nn.ModuleDict({side: torchrec.EmbeddingBagCollection(zoo.configs()) for side in "ab"})
    with recviz.track(towers) as tracker:
        for batch in zoo.batches(3, size=4):
            for tower in towers.values():
                tower(zoo.kjt(batch))
    run = tracker.snapshot()
    assert run.steps == 3
    assert run.strides().filter(feature="uid").rows() == [("uid", 0, 4, 3)]


def test_a_collection_reached_in_other_ways():
    ebc = torchrec.EmbeddingBagCollection(zoo.configs())
    fed = zoo.batches(3, size=3)
    with recviz.track(ebc) as tracker:
        ebc.forward(zoo.kjt(fed[0]))
        ebc.embedding_bags["user"](*zoo.ids_and_offsets(fed[1]["uid"]))
        ebc(TensorDict(dict.fromkeys(zoo.LIMITS, NESTED), batch_size=[2]))
        unknown_first = zoo.kjt({"other": [[500]] * 3, **dict(reversed(fed[2].items()))})
        ebc(
            torchrec.KeyedJaggedTensor(
                unknown_first.keys(), unknown_first.values(), offsets=unknown_first.offsets()
            )
        )
    wanted = Counter([1, 2, 2, *zoo.flat(zoo.flat(batch["uid"] for batch in fed))])
    assert zoo.counts_of(tracker.snapshot(), "embedding_bags.user") == wanted


def test_a_collection_subclass_that_remaps():
    class Shifted(torchrec.EmbeddingBagCollection):
        def forward(self, batch):
            return super().forward(
                zoo.kjt({f: [[i + 1 for i in b] for b in bags] for f, bags in batch.items()})
            )

    module = Shifted(zoo.configs())
    with recviz.track(module) as tracker:
        module({"uid": [[1]], "iid": [[2]], "seen": [[3, 3]]})
    run = tracker.snapshot()
    assert [zoo.counts_of(run, table) for table in zoo.ROWS] == [{2: 1}, {3: 1, 4: 2}, {4: 2}]
    assert run.steps == 1


@pytest.mark.parametrize("name", ["ebc", "sharded-ebc-table", "sharded-ebc-column"])
def test_variable_batches(name, one_rank):
    case = zoo.build(name)
    batch = {"uid": [[1]] * 4, "iid": [[1], [2], [3], [4]], "seen": [[5, 6], [], [5, 6], []]}
    before = case.weights()
    with recviz.track(case.model) as tracker:
        case.update(case.model(dedup(zoo.kjt(batch))))
    run = tracker.snapshot()
    assert run.strides().select("feature", "stride").rows() == [("iid", 4), ("seen", 2), ("uid", 1)]
    assert set(run.features()["mean_batch_size"]) == {4}
    assert [zoo.counts_of(run, table) for table in ("user", "tag")] == [{1: 1}, {5: 1, 6: 1}]
    for table in case.tables:
        zoo.assert_drift(run, table, before[table], case.weights()[table])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("sharded-ec-table", "silently stop learning"),
        ("ec", "ignores `inverse_indices`"),
        ("fused", "error about shapes"),
        ("quantized-ebc", "error about shapes"),
        ("feature-processed", "error about shapes"),
        ("sharded-ebc-data", "dense-kernel tables"),
        ("sharded-ebc-table", "first batch was variable"),
    ],
)
def test_a_variable_batch_that_torchrec_mishandles_warns_with_the_cause(name, cause, one_rank):
    """Each case also shows that TorchRec still has the fault."""
    case, twin = zoo.build(name), zoo.build(name)
    batch = {"uid": [[1]] * 4, "iid": [[1], [2], [3], [4]], "seen": [[5, 6], [], [5, 6], []]}
    if name == "sharded-ebc-table":
        case.step(batch), twin.step(batch)
    twin.step(batch)
    with recviz.track(case.model) as tracker, pytest.warns(recviz.RecvizWarning, match=cause):
        try:
            case.update(case.model(dedup(zoo.kjt(batch))))
            right = all(map(torch.allclose, case.weights().values(), twin.weights().values()))
        except (RuntimeError, AssertionError, TypeError):
            right = False
    assert not right
    assert "recviz.sparse.expand" in tracker.snapshot().notes[0]


def test_a_variable_batch_into_a_kernel():
    case = zoo.kernel("fused", optimizer=EmbOptimType.EXACT_SGD)
    ids, offsets = zoo.ids_and_offsets([[1], [2], [3, 3], [4], [5], [], [6]])
    with recviz.track(case.model) as tracker:
        case.model.sparse(ids, offsets, batch_size_per_feature_per_rank=[[1], [2], [1], [3]])
    run = tracker.snapshot()
    assert [zoo.counts_of(run, table) for table in zoo.ROWS] == [
        {1: 1},
        {2: 1, 3: 2, 4: 1},
        {5: 1, 6: 1},
    ]
    assert run.strides()["stride"].to_list() == [2, 1, 3, 1]
    assert run.strides()["feature"].to_list() == [
        "sparse.item[0]",
        "sparse.item[1]",
        "sparse.tag",
        "sparse.user",
    ]


@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("kind", ["INT8", "INT4", "INT2", "FP16", "FP32"])
def test_drift_of_packed_rows_equals_the_kernels_own_output(kind, pruned):
    specs = [("t", 6, 16, SparseType[kind], EmbeddingLocation.HOST)]
    remapping = [tensor([5, -1, 4, 3, -1, 2, 1, 0], dtype=torch.int32)] if pruned else None
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", output_dtype=SparseType.FP32, index_remapping=remapping
    )
    module.initialize_weights()
    ((codes, scales),) = module.split_embedding_weights()

    def refill():
        if scales is None:
            codes.copy_(
                torch.randn(6, 16)
                .to(torch.float16 if kind == "FP16" else torch.float32)
                .view(torch.uint8)
            )
        else:
            codes.random_(0, 256)
            scales.copy_(torch.rand(6, 2).half().view(torch.uint8))
        every = torch.arange(9 if pruned else 7, dtype=torch.int32)
        return module(every[:-1], every)

    before = refill()
    with recviz.track(module) as tracker:
        after = refill()
    zoo.assert_drift(tracker.snapshot(), "embedding.t", before, after)


def test_a_quantized_managed_collision_collection():
    from torchrec.quant.embedding_modules import QuantManagedCollisionEmbeddingCollection as Served

    case = zoo.build("managed-ec")
    for batch in zoo.batches(4):
        case.step(batch)
    trained = case.model.sparse.eval()
    observer = torch.quantization.PlaceholderObserver.with_args
    trained.qconfig = torch.quantization.QConfig(
        observer(dtype=torch.float), observer(dtype=torch.qint8)
    )
    served = Served.from_float(trained, return_remapped_features=True).eval()
    with recviz.track(served) as tracker:
        _, slots = served(*case.inputs(zoo.batches(1)[0]))
    wanted = Counter(slots["uid"].values().tolist())
    assert zoo.counts_of(tracker.snapshot(), "user", "eval_count") == wanted
    assert len(wanted) > 1


def test_a_quantized_feature_processed_collection():
    case, fed = zoo.build("feature-processed"), zoo.batches(3)
    served = quantize_inference_model(nn.Sequential(case.model))
    with recviz.track(served) as tracker:
        for batch in fed:
            served(zoo.kjt(batch))
    run = tracker.snapshot()
    assert all(f"{table}.weight" in served.state_dict() for table in run.tables()["table"])
    found = zoo.counts_of(run, "item") + zoo.counts_of(run, "item", "eval_count")
    assert found == list(case.counts(fed).values())[1]


@pytest.mark.parametrize("attach_at", [0, 2])
def test_a_pipeline_counts_each_batch_in_its_own_step(attach_at, one_rank):
    def train(tracked):
        torch.manual_seed(0)
        case = zoo.sharded(zoo.pipelined, "table")
        pipeline = TrainPipelineSparseDist(case.model, case.optimizer, zoo.CPU)
        feed = iter(map(zoo.kjt, fed))
        losses = [pipeline.progress(feed).item() for _ in range(attach_at)]
        before, tracker = case.weights(), recviz.track(case.model) if tracked else None
        losses += [pipeline.progress(feed).item() for _ in range(attach_at, 6)]
        assert pipeline._pipelined_modules
        return case, before, tracker, losses

    fed = zoo.batches(9, size=4)
    case, before, tracker, losses = train(tracked=True)
    assert losses == train(tracked=False)[3]
    run = tracker.snapshot()
    assert (
        run.strides().filter(feature="uid")["batches"].to_list() == [run.steps] == [6 - attach_at]
    )
    for table, rows in case.steps_of_rows(fed[attach_at:6]).items():
        wanted = [(row, len(steps), steps[0], steps[-1]) for row, steps in sorted(rows.items())]
        assert run.rows(table).select("row", "count", "first_step", "last_step").rows() == wanted
        zoo.assert_drift(run, table, before[table], case.weights()[table])
