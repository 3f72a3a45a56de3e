"""Set-ups in which a hook could change training, or call a wrong count exact."""

import io
import warnings
from collections import Counter

import pytest
import torch
import zoo
from torch import nn, tensor
from torch.nn.utils import prune, spectral_norm
from torch.utils.hooks import RemovableHandle

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")


@pytest.mark.filterwarnings("ignore:Drift of")
@pytest.mark.parametrize("attach", [recviz.track, recviz.ModelDeltaTracker])
@pytest.mark.parametrize("hook", [spectral_norm, lambda m: prune.l1_unstructured(m, "weight", 0.3)])
def test_a_model_loaded_whole_keeps_its_own_hooks(hook, attach, monkeypatch):
    first = RemovableHandle.next_id
    model = nn.Sequential(nn.Embedding(20, 4))
    hook(model[0])
    model.register_forward_hook(double)
    torch.save(model, saved := io.BytesIO())

    def losses(tracked):
        model = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        monkeypatch.setattr(RemovableHandle, "next_id", first)  # As in a new process.
        tracker, optimizer = tracked and attach(model), torch.optim.SGD(model.parameters(), 0.1)
        for step in range(6):
            optimizer.zero_grad()
            (loss := model(torch.arange(10)).square().mean()).backward()
            optimizer.step()
            if tracker and step == 3:
                tracker.detach()
            yield loss.item()

    assert list(losses(True)) == list(losses(False))


def double(module, inputs, output):
    return 2 * output


class Scaled(nn.Embedding):
    interrupts = 0

    def forward(self, ids):
        if self.interrupts:
            self.interrupts -= 1
            raise KeyboardInterrupt
        return super().forward(ids) * 2


@pytest.mark.parametrize("calls", [0, 10])
def test_interrupts_in_a_subclass_under_several_trackers(calls):
    model = nn.Sequential(Scaled(10, 2))
    trackers = recviz.track(model), recviz.ModelDeltaTracker(model), recviz.track(model)
    model[0].interrupts = 2
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            model(tensor([1]))
    for _ in range(calls):
        model(tensor([3]))
        assert not torch._C._len_torch_function_stack()
    for tracker in trackers:
        tracker.detach()
    assert not torch._C._len_torch_function_stack()
    for tracker in trackers[::2]:
        assert zoo.counts_of(tracker.snapshot(), "0") == Counter([3] * calls)


class Twice(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) + self.weight[ids + 3, :]


def nested(layout, *bags):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nested.nested_tensor(list(map(tensor, bags)), layout=layout)


ODD_CALLS = {
    "int16 ids": (nn.EmbeddingBag, tensor([1, 2, 2]).short(), tensor([0, 1])),
    "uint8 ids": (nn.EmbeddingBag, tensor([1, 2, 2]).byte(), tensor([0, 1])),
    "int16 offsets": (nn.EmbeddingBag, tensor([1, 2, 2]), tensor([0, 1]).short()),
    "uint8 offsets": (nn.EmbeddingBag, torch.arange(300) % 7, tensor([0, 200]).byte()),
    "jagged": (nn.Embedding, nested(torch.jagged, [[1, 2], [3, 1]], [[5, 6]])),
    "two reads": (Twice, tensor([1, 2])),
}


@pytest.mark.parametrize("name", ODD_CALLS)
def test_odd_calls_are_counted_as_their_gradient_says(name):
    kind, *inputs = ODD_CALLS[name]
    model = kind(10, 1, **({"mode": "sum"} if kind is nn.EmbeddingBag else {}))
    tracker, deltas = recviz.track(model), recviz.ModelDeltaTracker(model)
    output = model(*inputs)
    sum(part.sum() for part in (output.unbind() if output.is_nested else [output])).backward()
    truth = {row: int(n) for row, n in enumerate(model.weight.grad[:, 0].tolist()) if n}
    run = tracker.snapshot()
    assert zoo.counts_of(run, "embedding") == truth and run.tables()["exact"][0]
    assert run.features()["lookups"][0] == sum(truth.values())
    assert deltas.get_delta_ids()["embedding"].tolist() == list(truth)


def test_nested_ids_of_the_strided_layout():
    model = nn.Embedding(10, 2)
    with recviz.track(model) as tracker, torch.no_grad():
        model(nested(torch.strided, [1, 2, 1], [5]))
    assert zoo.counts_of(tracker.snapshot(), "embedding") == {1: 2, 2: 1, 5: 1}
    assert tracker.snapshot().lengths()["length"].to_list() == [1, 3]


def test_ids_past_the_last_offset_are_not_called_exact():
    model = nn.EmbeddingBag(10, 2, mode="sum", include_last_offset=True, padding_idx=0)
    tracker, deltas = recviz.track(model), recviz.ModelDeltaTracker(model)
    with pytest.warns(recviz.RecvizWarning, match="after the last offset"):
        model(tensor([1, 2, 3, 4, 5]), tensor([0, 2, 3])).sum().backward()
        run = tracker.snapshot()
    assert run.tables().select("lookups", "exact").row(0) == (3, False)
    trained = model.weight.grad[:, 0].nonzero().flatten().tolist()
    assert set(trained) <= set(deltas.get_delta_ids()["embedding"].tolist())


def test_a_subclass_that_also_reads_a_slice_is_not_called_exact():
    class Sliced(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) + self.weight[:2]

    model = Sliced(10, 2)
    with recviz.track(model) as tracker, pytest.warns(recviz.RecvizWarning, match="other than"):
        model(tensor([5, 6]))
    assert not tracker.snapshot().tables()["exact"][0]
