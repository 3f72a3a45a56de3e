"""What an exported file holds, what may be read from it, and what is refused."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import zoo
from test_export import EXAMPLE, Model, Scorer, bags, check, one_kjt, operators, randomized
from torch import nn
from torch.testing import assert_close
from torchrec import EmbeddingBagCollection, JaggedTensor, KeyedJaggedTensor
from torchrec.modules.feature_processor_ import FeatureProcessor, PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from recviz.deploy import export, register_processor, restore
from recviz.sparse import dedup

SAMPLE = Path(__file__).parent / "samples/exported-v1.pt2"


@register_processor
class Decay(FeatureProcessor):
    def __init__(self, rate, sizes=(2, 3)):
        super().__init__()
        self.kwargs = {"rate": rate, "sizes": sizes}
        self.scale = nn.Parameter(torch.randn(*sizes))
        self.shortcut = [self.scale]
        self.register_buffer("shift", torch.randn(()), persistent=False)
        self.dropout = nn.Dropout(0.5)

    def get_init_kwargs(self):
        return self.kwargs

    def forward(self, bags):
        weights = self.kwargs["rate"] ** bags.values() * self.shortcut[0].sum() + self.shift
        return JaggedTensor(bags.values(), self.dropout(weights), bags.lengths())


def with_processor(processor):
    processors = {"uid": PositionWeightedModule(4), "iid": processor, "seen": processor}
    inner = bags(True, features=zoo.OWN_FEATURES)
    return randomized(Scorer(FeatureProcessedEmbeddingBagCollection(inner, processors))).eval()


def test_a_registered_processor():
    model = with_processor(Decay(0.9, (4, 1)))
    program, restored = check(model, one_kjt)
    stored = json.loads(operators(program)[0].args[0])["processors"]["by_feature"]["seen"]
    assert (stored["class"], stored["kwargs"]) == ("Decay", {"rate": 0.9, "sizes": [4, 1]})
    assert type(restored.sparse._feature_processors["seen"]) is Decay
    assert len(list(restored.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"rate": torch.tensor(1.0)}, "JSON cannot hold"),
        ({"rate": {1: 2}}, "JSON cannot hold"),
        ({"speed": 1}, "must match its constructor"),
        ({"rate": 1, "sizes": [5]}, r"shape \(2, 3\) in the model and of shape \(5,\)"),
    ],
)
def test_wrong_constructor_arguments_are_caught_on_export(kwargs, message):
    processor = Decay(0.9)
    processor.kwargs = kwargs
    with pytest.raises(ValueError, match=message):
        export(with_processor(processor), one_kjt(EXAMPLE))


def test_registering():
    class Faster(Decay):
        pass

    model = with_processor(Faster(0.5))
    with pytest.raises(ValueError, match=r"register_processor\(Faster\)"):
        export(model, one_kjt(EXAMPLE))
    with pytest.raises(ValueError, match="belongs to torchrec"):
        register_processor(Faster, "PositionWeightedModule")
    with pytest.raises(TypeError, match="get_init_kwargs"):
        register_processor(nn.Linear)
    with pytest.raises(TypeError, match="class, then a name"):
        register_processor("faster", Faster)
    register_processor(Faster, "faster")

    class Faster(Decay):  # As when a notebook's cell is run again.
        pass

    register_processor(Faster, "faster")
    assert type(restore(export(model, one_kjt(EXAMPLE))).sparse._feature_processors.iid) is Faster


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2.*Upgrade recviz"),
        ('"recviz.collection"', '"other"', "not written by recviz"),
        ('{"format"', "[", "not written by recviz"),
        ('"widths"', '"other"', "damaged"),
        ('"SUM"', '"MAX"', "damaged"),
        ('"name": "user"', '"init_fn": "print", "name": "user"', "damaged.*init_fn"),
        ('["sparse"]', '["gone"]', "has no 'gone"),
        ('"Decay"', '"tabnanny.NannyNag"', r"register_processor\(cls, name='tabnanny.NannyNag'\)"),
    ],
)
def test_metadata_that_cannot_be_read(old, new, message):
    program = export(with_processor(Decay(0.9)), one_kjt(EXAMPLE))
    (node,) = operators(program)
    node.update_arg(0, node.args[0].replace(old, new))
    with pytest.raises(ValueError, match=message):
        restore(program)
    assert "tabnanny" not in sys.modules


def test_wrong_arguments():
    with pytest.raises(ValueError, match="calls no collection"):
        restore(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)))
    with pytest.raises(TypeError, match=r"torch\.export\.load"):
        restore(SAMPLE)
    with pytest.raises(TypeError, match=r"\(batch,\)"):
        export(bags(), zoo.kjt(EXAMPLE))
    with pytest.raises(ValueError, match="weighted, but the batch has no weights"):
        export(bags(True), one_kjt(EXAMPLE))
    with pytest.raises(ValueError, match="needs 'iid', 'seen'"):
        export(bags(), one_kjt({"uid": [[1]]}))
    with pytest.raises(RuntimeError, match="Call it before the model"):
        export(Model(lambda self, batch: self.s(dedup(batch)), s=bags()), one_kjt(EXAMPLE))
    restored = restore(export(Scorer(bags(True)), (zoo.kjt(EXAMPLE, weighted=True),)))
    with pytest.raises(ValueError, match="has no weights"):
        restored(zoo.kjt(EXAMPLE))
    with pytest.raises(TypeError, match="1 positional"):
        restored()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("sharded-ebc-table", "is sharded"),
        ("fused", "inside a kernel"),
        ("quantized-ebc", "is quantized"),
        ("managed-ebc", "remaps ids"),
        ("kernel-fused", "raw FBGEMM kernel"),
    ],
)
def test_modules_that_cannot_be_restored_are_refused(case, reason):
    case = zoo.build(case)
    with pytest.raises(ValueError, match=f"Cannot export .*{reason}"):
        export(case.model, case.inputs(EXAMPLE))


def test_behaviour_that_the_configuration_leaves_out_is_refused_or_traced():
    class Doubled(EmbeddingBagCollection):
        def forward(self, features):
            return super().forward(features).values() * 2

    hooked, clipped, outer = bags(), bags(), bags()
    hooked.embedding_bags["user"].register_forward_hook(lambda module, args, output: output * 2)
    clipped.embedding_bags["user"].max_norm = 1.0
    reasons = {Doubled(zoo.configs()): "of its own", hooked: "forward hook", clipped: "max_norm"}
    for collection, reason in reasons.items():
        with pytest.raises(ValueError, match=f"Cannot export 'sparse.*{reason}"):
            export(Scorer(collection), one_kjt(EXAMPLE))
    outer.register_forward_hook(lambda module, args, output: output.values() * 2)
    check(Model(lambda self, batch: self.outer(batch), outer=outer), one_kjt)


FRESH = """
import sys, torch
from recviz.deploy import restore
from torchrec import KeyedJaggedTensor

load = torch.load
def only_tensors(*args, weights_only, **kwargs):
    assert weights_only
    return load(*args, weights_only=True, **kwargs)
torch.load = only_tensors

folder = sys.argv[1]
keys, values, lengths = load(f"{folder}/batch.pt", weights_only=True)
batch = KeyedJaggedTensor(keys, values, lengths=lengths)
program = torch.export.load(f"{folder}/plain.pt2")
restored = restore(torch.export.load(f"{folder}/variable.pt2"))
outputs = [program.module()(batch), restore(program)(batch), restored(batch)]
torch.save((outputs, type(restored.sparse).__name__), f"{folder}/outputs.pt")
"""


def test_a_fresh_process_loads_without_unpickling(tmp_path):
    model, batch = with_processor(PositionWeightedModule(4)), zoo.kjt(zoo.batches(1, size=9)[0])
    for name, example in {"plain": zoo.kjt(EXAMPLE), "variable": dedup(zoo.kjt(EXAMPLE))}.items():
        torch.export.save(export(model, (example,)), tmp_path / f"{name}.pt2")
        with zipfile.ZipFile(tmp_path / f"{name}.pt2") as archive:
            files = {entry: archive.read(entry) for entry in archive.namelist()}
        assert [data for entry, data in files.items() if entry.endswith(".pt")] == [b""]
        assert not any(b'"use_pickle": true' in data for data in files.values())
    torch.save((batch.keys(), batch.values(), batch.lengths()), tmp_path / "batch.pt")
    subprocess.run([sys.executable, "-c", FRESH, tmp_path], check=True, timeout=300)
    outputs, kind = torch.load(tmp_path / "outputs.pt", weights_only=True)
    assert_close(outputs, [model(batch)] * 3)
    assert kind == "FeatureProcessedEmbeddingBagCollection"


def test_the_frozen_sample_restores():
    """Never write this file again. It adds the outputs of two collections of 4 × 2 tables, whose
    rows are `arange(8)`: a mean over `a`, and a sum over `b` with position weights 1 and 10.
    """
    program = torch.export.load(SAMPLE)
    values, lengths = torch.tensor([0, 1, 0, 1, 2, 3, 1]), torch.tensor([2, 0, 2, 2, 1, 0])
    batch = dedup(KeyedJaggedTensor(["a", "b"], values, lengths=lengths))
    expected = torch.tensor([[1 + 4 + 60, 2 + 5 + 70], [2, 3], [1, 2]], dtype=torch.float32)
    restored = restore(program)
    assert_close(restored(batch), expected)
    assert_close(program.module()(batch), expected)
    assert type(restored.mean) is EmbeddingBagCollection
    assert type(restored.positional) is FeatureProcessedEmbeddingBagCollection


def test_the_frozen_sample_of_an_ordinary_signature_restores():
    """Never write this file again. It sums `a` and `b` in one 4 × 2 table of `arange(8)`."""
    program = torch.export.load(SAMPLE.with_name("exported-v1-ordinary.pt2"))
    values, lengths = torch.tensor([1, 2, 1, 2, 3]), torch.tensor([2, 2, 0, 1])
    batch = KeyedJaggedTensor(["a", "b"], values, lengths=lengths)
    expected = torch.tensor([[2.0 + 4, 3 + 5, 0, 0], [2 + 4, 3 + 5, 6, 7]])
    assert_close(program.module()(batch), expected)
    assert_close(restore(program)(dedup(batch)), expected)
    inverse = (["a", "b"], torch.tensor([[1, 0], [1, 0]]))
    variable = KeyedJaggedTensor(
        ["a", "b"],
        values,
        lengths=lengths,
        stride_per_key_per_rank=[[2], [2]],
        inverse_indices=inverse,
    )
    with pytest.raises(ValueError, match="takes ordinary batches"):
        program.module()(variable)
