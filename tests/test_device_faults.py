"""What GPUs do: a device-side assert, and `nn.DataParallel`."""

import gc
import threading
from collections import Counter
from contextlib import nullcontext

import device
import pytest
import torch
import zoo
from torch import nn

import recviz


@pytest.mark.parametrize("steps_ahead", [0, 3])
@pytest.mark.parametrize("is_bare", [False, True])
def test_an_id_out_of_range_is_named_and_what_reached_the_host_is_kept(
    steps_ahead, is_bare, tmp_path
):
    fed = torch.randint(1000, (21, 64))
    fed[-1, 5] = 4321
    with device.simulated() as gpu, pytest.warns() if steps_ahead else nullcontext():
        table = nn.Embedding(1000, 8)
        model = gpu.put(table if is_bare else nn.Sequential(table))
        with (
            pytest.raises(RuntimeError, match=device.ASSERTED),
            recviz.track(model, log_dir=tmp_path) as tracker,
        ):
            # The host goes on until it next waits for the device.
            for ids in [*fed, *fed[:steps_ahead]]:
                model(gpu.put(ids.clone()))
            torch.cuda.synchronize()
        runs, text = [tracker.snapshot(), recviz.load(tmp_path)], repr(tracker)
        del tracker
        gc.collect()
        assert gpu.aborts == 0
    for run in runs:
        (name,) = run.tables()["table"]
        assert zoo.counts_of(run, name) == Counter(fed[fed < 1000].tolist())
        assert run.tables().select("out_of_range", "exact").row(0) == (1, not steps_ahead)
        assert "4321" in run.findings().filter(kind="out_of_range")["message"][0].replace(",", "")
        assert run.rows(name)["drift"].null_count() == len(run.rows(name)) and run.drift().height
        assert not any("fault" in note for note in run.notes)
    assert "The device has failed" in text
    assert runs[1].ranks()["status"][0] == "failed" and device.ASSERTED in runs[1].notes[0]


def test_a_tracker_can_be_read_after_its_device_has_failed():
    with device.simulated() as gpu:
        model = gpu.put(nn.Embedding(9, 2))
        tracker = recviz.track(model)
        model(gpu.put(torch.tensor([1, 9])))
        with pytest.raises(RuntimeError):
            torch.cuda.synchronize()
        with pytest.warns(recviz.RecvizWarning, match="device failed"), pytest.raises(RuntimeError):
            model(gpu.put(torch.tensor([2])))
        assert tracker.metrics()["embedding/out_of_range"] == 1 and "1 table" in repr(tracker)
        assert zoo.counts_of(tracker.snapshot(), "embedding") == {1: 1}


def replicate(model, copy):
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        for name, child in module._modules.items():
            setattr(replica, name, replicas[child])
        for name, parameter in module._parameters.items():
            vars(replica)[name] = copy(parameter)
    return replicas[model]


def in_parallel(model, ids, at_once):
    """What `nn.DataParallel` does on four GPUs. With no gradients, the first has the weights."""
    has_gradients, outputs = torch.is_grad_enabled(), {}
    copies = [torch.clone if has_gradients else lambda weight: weight, *[torch.clone] * 3]
    replicas = [replicate(model, copy) for copy in copies]

    def work(place):
        with torch.set_grad_enabled(has_gradients):
            outputs[place] = replicas[place](ids.chunk(4)[place])

    threads = [threading.Thread(target=work, args=(place,)) for place in range(4)]
    for thread in threads:
        thread.start()
        at_once or thread.join()
    for thread in threads:
        thread.join()
    return torch.cat([outputs[place] for place in range(4)])


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.top = nn.Embedding(1000, 8), nn.Linear(8, 1)

    def forward(self, ids):
        return self.top(self.item(ids))


@pytest.mark.filterwarnings("error::recviz.RecvizWarning")
@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("is_bare", [False, True])
def test_the_replicas_of_data_parallel_are_one_step(is_bare, at_once):
    model, fed = nn.Embedding(1000, 8) if is_bare else Scorer(), torch.randint(1000, (55, 64))
    weight, optimizer = next(model.parameters()), torch.optim.SGD(model.parameters(), 0.1)
    start, given = weight.detach().clone(), nn.DataParallel(model) if is_bare else model
    with recviz.track(given) as tracker, recviz.ModelDeltaTracker(given) as deltas:
        for ids in fed[:50]:
            optimizer.zero_grad()
            in_parallel(model, ids, at_once).square().mean().backward()
            optimizer.step()
        (rows,) = deltas.get_delta().values()
        with torch.no_grad():
            for ids in fed[50:]:
                in_parallel(model.eval(), ids, at_once)
    run = tracker.snapshot()
    (line,) = run.tables().to_dicts()
    assert (run.steps, line["lookups"], line["eval_lookups"], line["exact"]) == (
        55,
        3520,
        320,
        True,
    )
    assert torch.equal(rows.ids, fed[:50].unique())
    zoo.assert_drift(run, line["table"], start, weight.detach())
    assert run.features(by_call=True).select("lookups", "mean_stride").rows() == [(3520, 16)]
    assert "not_learning" not in run.findings()["kind"]


@pytest.mark.parametrize("mode", ["id_only", "embedding"])
def test_the_delta_tracker_takes_a_replicas_ids_from_another_device(mode):
    with device.simulated() as gpu:
        model = gpu.put(nn.Embedding(1000, 8))
        tracker = recviz.ModelDeltaTracker(model, mode=mode)
        for place, ids in (("cuda:0", [1, 2]), ("cuda:1", [3, 4])):
            replica = replicate(model, lambda weight, place=place: weight.to(place))
            replica(gpu.put(torch.tensor(ids), place))
        assert not gpu.waits
        rows = tracker.get_delta()["embedding"]
        assert rows.ids.tolist() == [1, 2, 3, 4]
        assert mode == "id_only" or rows.states.tolist() == model.weight[1:5].tolist()
