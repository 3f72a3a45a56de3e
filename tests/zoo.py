"""One small real model per kind of embedding module, with plain-loop oracles for each.

A batch is `{feature: [bag, ...]}` of Python ints. Oracles never go through recviz.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardedTensor, ShardingPlan
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

DIM = 8
ROWS = {"user": 40, "item": 60, "tag": 70}
# `item` has two features, and `seen` feeds two tables.
FEATURES = {"user": ["uid"], "item": ["iid", "seen"], "tag": ["seen"]}
OWN_FEATURES = {"user": ["uid"], "item": ["iid", "seen"]}
LIMITS = {"uid": 40, "iid": 60, "seen": 60}
CPU = torch.device("cpu")


def batches(steps, seed=0, size=None, limits=LIMITS):
    """Skewed ids, with empty and repeated bags, in batches of changing size."""
    rng = random.Random(seed)

    def bag(rows):
        return [int(rows * rng.random() ** 2) for _ in range(rng.choice([0, 1, 1, 2, 4]))]

    sizes = [size or rng.randint(2, 6) for _ in range(steps)]
    return [{f: [bag(rows) for _ in range(n)] for f, rows in limits.items()} for n in sizes]


def flat(bags):
    return list(chain.from_iterable(bags))


def kjt(batch, dtype=torch.int64, weighted=False):
    bags = flat(batch.values())
    values = torch.tensor(flat(bags), dtype=dtype)
    return torchrec.KeyedJaggedTensor(
        keys=list(batch),
        values=values,
        lengths=torch.tensor([len(bag) for bag in bags], dtype=torch.int32),
        weights=1 + values / 100 if weighted else None,
    )


def ids_and_offsets(bags, dtype=torch.int64):
    return torch.tensor(flat(bags), dtype=dtype), torch.tensor(
        [0, *accumulate(map(len, bags))], dtype=dtype
    )


def total(output):
    """A loss with a gradient for every looked-up row, from any module's output."""
    if hasattr(output, "wait"):
        return total(output.wait())
    if isinstance(output, tuple):
        return total(output[0])
    if isinstance(output, dict):
        return sum(total(value) for value in output.values())
    values = output if isinstance(output, torch.Tensor) else output.values()
    return (values.float() - 1).square().sum()


class Net(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, *inputs):
        return total(self.sparse(*inputs)) * self.scale.abs().clamp(0.1, 1)


def gathered(value):
    if not isinstance(value, ShardedTensor):
        return value.detach().clone()
    whole = torch.zeros(value.size(), dtype=value.dtype)
    for shard in value.local_shards():
        (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
        whole[row : row + rows, column : column + columns] = shard.tensor.detach()
    if dist.get_world_size() > 1:
        dist.all_reduce(whole)
    return whole


@dataclass
class Case:
    model: nn.Module
    # Full table name -> the features that feed it.
    tables: dict
    inputs: Callable = lambda batch: (kjt(batch),)
    # Full table name -> a copy of its weights; by default, from the state_dict.
    read: Callable | None = None
    trains: bool = True
    # The batch of the rows really looked up, for modules that remap ids.
    looked_up: list = field(default_factory=list)
    optimizer: torch.optim.Optimizer | None = None

    def __post_init__(self):
        # Fused tables and sharded ones never get a gradient, so this leaves them to their kernel.
        self.optimizer = self.optimizer or torch.optim.SGD(self.model.parameters(), lr=0.02)

    def weights(self):
        if self.read is not None:
            return self.read()
        state = self.model.state_dict()
        return {name: gathered(state[f"{name}.weight"]) for name in self.tables}

    def forward(self, batch):
        return self.model(*self.inputs(batch))

    def update(self, loss):
        if self.trains:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def step(self, batch):
        loss = self.forward(batch)
        self.update(loss)
        return loss.item()

    def steps_of_rows(self, fed):
        """{table: {row: [the step of each lookup]}}."""
        found = {table: defaultdict(list) for table in self.tables}
        for step, batch in enumerate(self.looked_up[-len(fed) :] or fed):
            for table, features in self.tables.items():
                for row in flat(flat(batch[feature] for feature in features)):
                    found[table][row].append(step)
        return found

    def counts(self, fed):
        return {
            table: Counter({row: len(steps) for row, steps in rows.items()})
            for table, rows in self.steps_of_rows(fed).items()
        }


def configs(kind=torchrec.EmbeddingBagConfig, features=FEATURES, **extra):
    return [
        kind(
            name=name,
            num_embeddings=ROWS[name],
            embedding_dim=DIM,
            feature_names=list(fed),
            **extra,
        )
        for name, fed in features.items()
    ]


def named(prefix, features=FEATURES):
    return {f"{prefix}.{name}": fed for name, fed in features.items()}


class Bags(nn.ModuleDict):
    def forward(self, batch):
        return {
            f"{table}/{feature}": module(*self.arguments(module, batch[feature]))
            for table, module in self.items()
            for feature in FEATURES[table]
        }

    def arguments(self, module, bags):
        ids, offsets = ids_and_offsets(bags)
        return (ids,) if isinstance(module, nn.Embedding) else (ids, offsets[:-1])


def plain(kind, dtype=torch.float32, **options):
    model = Net(Bags({name: kind(rows, DIM, **options).to(dtype) for name, rows in ROWS.items()}))
    return Case(model, named("sparse"), lambda batch: (batch,))


def ebc(weighted=False, ids=torch.int64, **extra):
    model = Net(torchrec.EmbeddingBagCollection(configs(**extra), is_weighted=weighted))
    return Case(model, named("sparse.embedding_bags"), lambda b: (kjt(b, ids, weighted),))


def ec():
    model = Net(torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig)))
    return Case(model, named("sparse.embeddings"))


def feature_processed():
    inner = torchrec.EmbeddingBagCollection(configs(features=OWN_FEATURES), is_weighted=True)
    processors = PositionWeightedModuleCollection(dict.fromkeys(LIMITS, 4))
    model = Net(FeatureProcessedEmbeddingBagCollection(inner, processors))
    return Case(model, named("sparse._embedding_bag_collection.embedding_bags", OWN_FEATURES))


def fused(optimizer=RowWiseAdagrad):
    model = Net(FusedEmbeddingBagCollection(configs(), optimizer, {"lr": 0.1}))
    return Case(model, named("sparse.embedding_bags"))


def managed(pooled=True):
    tables = configs(
        torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig, OWN_FEATURES
    )
    remappers = {
        table.name: mc_modules.MCHManagedCollisionModule(
            table.num_embeddings, CPU, mc_modules.LFU_EvictionPolicy(), eviction_interval=2
        )
        for table in tables
    }
    remap = mc_modules.ManagedCollisionCollection(remappers, tables)
    if pooled:
        kind, inner = (
            mc_embedding_modules.ManagedCollisionEmbeddingBagCollection,
            torchrec.EmbeddingBagCollection,
        )
    else:
        kind, inner = (
            mc_embedding_modules.ManagedCollisionEmbeddingCollection,
            torchrec.EmbeddingCollection,
        )
    model = Net(kind(inner(tables), remap, return_remapped_features=True))
    prefix = f"sparse._embedding_module.{'embedding_bags' if pooled else 'embeddings'}"

    def raw(batch):
        return (
            kjt({f: [[10**9 + 7 * i for i in bag] for bag in bags] for f, bags in batch.items()}),
        )

    return note_slots(Case(model, named(prefix, OWN_FEATURES), raw), model.sparse)


def note_slots(case, wrapper):
    """Take the oracle's rows from the remapped features that the wrapper returns."""

    def note(module, args, output):
        slots = output[1].wait() if hasattr(output[1], "wait") else output[1]
        case.looked_up.append({f: [slots[f].values().tolist()] for f in LIMITS})
        return output[0], None

    wrapper.register_forward_hook(note)
    return case


def quantized(make, dtype=torch.int8):
    case = make()
    inner = {name.rsplit(".", 1)[1]: dtype for name in case.tables}
    model = quantize_inference_model(case.model, per_table_weight_dtype=inner)
    tables = {
        name.replace("._embedding_bag_collection", ""): fed for name, fed in case.tables.items()
    }
    zeros = {name: torch.zeros(ROWS[name.rsplit(".", 1)[1]], DIM) for name in tables}
    return Case(model, tables, case.inputs, lambda: zeros, trains=False)


def kernel(kind, **options):
    owners = [index for index, fed in enumerate(FEATURES.values()) for _ in fed]
    host = EmbeddingLocation.HOST
    if kind == "fused":
        specs = [(rows, DIM, host, training.ComputeDevice.CPU) for rows in ROWS.values()]
        options = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1, **options}
        module = training.SplitTableBatchedEmbeddingBagsCodegen(
            specs, owners, table_names=list(ROWS), **options
        )
    elif kind == "dense":
        specs = [(rows, DIM) for rows in ROWS.values()]
        module = training.DenseTableBatchedEmbeddingBagsCodegen(specs, owners, use_cpu=True)
    else:
        specs = [(name, rows, DIM, SparseType.INT8, host) for name, rows in ROWS.items()]
        module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(specs, owners, device="cpu")
        module.fill_random_weights()
    names = [f"sparse.{name}" for name in (range(3) if kind == "dense" else ROWS)]

    def read():
        if kind == "int8":
            return {
                name: torch.zeros(rows, DIM)
                for name, rows in zip(names, ROWS.values(), strict=True)
            }
        return {n: w.clone() for n, w in zip(names, module.split_embedding_weights(), strict=True)}

    def inputs(batch):
        bags = flat(batch[feature] for feature in flat(FEATURES.values()))
        return ids_and_offsets(bags, torch.int32 if kind == "int8" else torch.int64)

    return Case(
        Net(module), dict(zip(names, FEATURES.values(), strict=True)), inputs, read, kind != "int8"
    )


class Pipelined(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, batch):
        loss = (self.sparse(batch).values() * self.scale - 1).square().sum()
        return loss, loss.detach()


def pipelined():
    """A model that takes and returns what TorchRec's pipelines expect."""
    case = ebc()
    return Case(Pipelined(case.model.sparse), case.tables)


def placement(how, index):
    ranks = dist.get_world_size()
    fused_kernel = {"compute_kernel": "fused"}
    return {
        "table": partial(plans.table_wise, rank=index % ranks, **fused_kernel),
        "column": partial(plans.column_wise, ranks=[0, ranks - 1], **fused_kernel),
        "row": partial(plans.row_wise, **fused_kernel),
        "table_row": partial(plans.table_row_wise, host_index=0),
        "data": plans.data_parallel,
    }[how]()


def sharded(make, how, optimizer=RowWiseAdagrad):
    """`make()`'s model under DistributedModelParallel. Needs a process group."""
    case = make()
    sparse = case.model.sparse
    remaps = isinstance(sparse, mc_embedding_modules.BaseManagedCollisionEmbeddingCollection)
    names = [name.rsplit(".", 1)[1] for name in case.tables]
    if how != "data":
        tables = [p for name, p in sparse.named_parameters() if name.endswith(".weight")]
        _apply_optimizer_in_backward(optimizer, tables, {"lr": 0.1})
    sharder = plans.get_module_to_default_sharders()[type(sparse)]
    ranks = dist.get_world_size()
    plan = plans.construct_module_sharding_plan(
        sparse,
        {name: placement(how, index) for index, name in enumerate(names)},
        sharder=sharder,
        local_size=ranks,
        world_size=ranks,
        device_type="cpu",
    )
    model = DistributedModelParallel(
        case.model, device=CPU, plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )
    case = Case(model, case.tables, case.inputs)
    if not remaps:
        return case
    for lookup, _ in model.module.sparse._table_to_tbe_and_index.values():
        # Evicting resets optimizer state through an operator that FBGEMM has for CUDA alone.
        lookup.reset_embedding_weight_momentum = lambda **rows: None
    return note_slots(case, model.module.sparse)


TRAINED = {
    "embedding": partial(plain, nn.Embedding),
    "embedding-sparse": partial(plain, nn.Embedding, sparse=True),
    "embedding-bf16": partial(plain, nn.Embedding, torch.bfloat16),
    "bag": partial(plain, nn.EmbeddingBag),
    "bag-fp16": partial(plain, nn.EmbeddingBag, torch.float16, mode="sum"),
    "ebc": ebc,
    "ebc-int32-weighted": partial(ebc, weighted=True, ids=torch.int32),
    "ebc-fp16": partial(ebc, data_type=torchrec.DataType.FP16),
    "ec": ec,
    "feature-processed": feature_processed,
    "fused": fused,
    "managed-ebc": managed,
    "managed-ec": partial(managed, pooled=False),
    "kernel-fused": partial(kernel, "fused"),
    "kernel-fp16": partial(
        kernel, "fused", weights_precision=SparseType.FP16, stochastic_rounding=False
    ),
    "kernel-dense": partial(kernel, "dense"),
    **{
        f"sharded-ebc-{how}": partial(sharded, ebc, how)
        for how in ("table", "column", "row", "table_row", "data")
    },
    **{f"sharded-ec-{how}": partial(sharded, ec, how) for how in ("table", "column", "row")},
    "sharded-feature-processed": partial(sharded, feature_processed, "table"),
    "sharded-managed": partial(sharded, managed, "row"),
}
SERVED = {
    "quantized-ebc": partial(quantized, ebc),
    "quantized-ebc-int4": partial(quantized, ebc, torch.quint4x2),
    "quantized-ec": partial(quantized, ec),
    "kernel-int8": partial(kernel, "int8"),
}
CASES = TRAINED | SERVED


def build(name):
    torch.manual_seed(0)
    return CASES[name]()


def counts_of(run, table, column="count"):
    rows = run.rows(table)
    return Counter({row: n for row, n in rows.select("row", column).iter_rows() if n})


def assert_drift(run, table, before, after):
    """Every listed row's drift, and the last quantiles, equal the full weight diff's."""
    rows = run.rows(table)
    wanted = (after.double() - before.double()).norm(dim=1)[rows["row"].to_list()]
    assert rows["drift"].null_count() == 0
    close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6)
    close(torch.tensor(rows["drift"].to_list(), dtype=torch.float64), wanted)
    last = run.drift().filter(table=table).row(-1, named=True)
    quantiles = wanted.quantile(torch.tensor([0.5, 0.9, 0.99, 1], dtype=torch.float64))
    close(
        torch.tensor([last[q] for q in ("p50", "p90", "p99", "max")], dtype=torch.float64),
        quantiles,
    )
    assert (last["step"], last["exact"]) == (run.steps - 1, True)
