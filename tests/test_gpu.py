"""On a CUDA device, with torch and numpy alone: `make gpu`.

Each test also runs on the CPU, so that the tests themselves are known to work.
"""

import subprocess
import sys
import unittest
import warnings
from collections import Counter

import numpy as np
import switches
import torch
from gpu import raising_on_waits
from torch import nn

import recviz

ROWS = 200_000
ASSERTS = """
import contextlib, torch, recviz
model = torch.nn.Embedding(9, 2).cuda()
with contextlib.suppress(RuntimeError), recviz.track(model) as tracker:
    for ids in [[1, 2]] * 20 + [[1, 9]]:
        model(torch.tensor(ids).cuda())
    torch.cuda.synchronize()
print(*(tracker.metrics()[f"embedding/{name}"] for name in ("lookups", "out_of_range")))
"""


class OnCpu(unittest.TestCase):
    device = "cpu"

    def setUp(self):
        # Inside recviz, a wait for the device becomes a warning, and then a note.
        warnings.simplefilter("error", recviz.RecvizWarning)
        self.fed = (torch.rand(140, 4096) ** 5 * ROWS).long().to(self.device)

    def table(self):
        model = nn.Embedding.from_pretrained(torch.zeros(ROWS, 16), freeze=False)
        return model.to(self.device)

    def train(self, model):
        """Each lookup moves its row by 4."""
        with raising_on_waits(self.device):
            for ids in self.fed:
                model(ids)
                model.weight.data.index_add_(0, ids, model.weight.new_ones(len(ids), 16))

    def assert_tracked(self, tracker, every_drift):
        lines, counts = switches.rows_without_polars(tracker), Counter(self.fed.flatten().tolist())
        assert dict(zip(lines.row.tolist(), lines.count.tolist(), strict=True)) == counts
        known = lines.measured & (lines.drift_from < 0)
        assert lines.measured[:20].all() and known.sum() > 500 and known.all() == every_drift
        np.testing.assert_allclose(lines.drift[known], 4 * lines.count[known], rtol=1e-6)

    def test_track_never_waits_and_is_exact(self):
        for memory in ("1GB", "14MB"):
            model = self.table()
            with recviz.track(model, memory=memory) as tracker:
                self.train(model)
            self.assert_tracked(tracker, every_drift=memory == "1GB")

    def test_the_delta_tracker_never_waits_and_is_exact(self):
        for mode in ("id_only", "embedding"):
            model = self.table()
            tracker = recviz.ModelDeltaTracker(model, mode=mode)
            for _ in range(2):
                before = model.weight.detach().clone()
                self.train(model)
                rows = tracker.get_delta()["embedding"]
                assert torch.equal(rows.ids, self.fed.unique())
                assert mode == "id_only" or torch.equal(rows.states, before[rows.ids])

    def learn(self, model, call=None):
        """Both trackers must be right about 20 steps with a backward pass."""
        start, optimizer = model[0].weight.detach().clone(), torch.optim.SGD(model.parameters(), 1)
        with recviz.track(model) as tracker, recviz.ModelDeltaTracker(model) as deltas:
            for ids in self.fed[:20]:
                optimizer.zero_grad()
                (call or model)(ids).float().sum().backward()
                optimizer.step()
            assert torch.equal(deltas.get_delta()["0"].ids, self.fed[:20].unique())
        lines = switches.rows_without_polars(tracker)
        counts = Counter(self.fed[:20].flatten().tolist())
        assert dict(zip(lines.row.tolist(), lines.count.tolist(), strict=True)) == counts
        assert lines.trained.all() and lines.last_step.max() == 19
        moved = (model[0].weight.detach().float() - start.float()).norm(dim=1).cpu().numpy()
        np.testing.assert_allclose(lines.drift, moved[lines.row], rtol=1e-5)

    def test_a_backward_pass_in_float32_and_bfloat16(self):
        for dtype in (torch.float32, torch.bfloat16):
            self.learn(nn.Sequential(self.table()).to(dtype))

    def test_a_compiled_model(self):
        model = nn.Sequential(self.table())
        backend = "inductor" if self.device == "cuda" else "aot_eager"
        self.learn(model, torch.compile(model, backend=backend, fullgraph=True))

    def test_state_follows_a_model_that_moves(self):
        for memory in ("1GB", "16MB"):
            model = nn.Embedding(ROWS, 16)
            tracker = recviz.track(model, memory=memory)
            for place in ("cpu", self.device, "cpu"):
                model.to(place)(torch.tensor([1, 2, 2], device=place))
                model.weight.data[2] += 1
            lines = switches.rows_without_polars(tracker)
            assert lines.count.tolist() == [3, 6]
            np.testing.assert_allclose(lines.drift, [0, 12], rtol=1e-5)


@unittest.skipUnless(torch.cuda.is_available(), "needs a CUDA device")
class OnCuda(OnCpu):
    device = "cuda"

    def test_an_id_out_of_range_loses_nothing_and_does_not_abort(self):
        done = subprocess.run([sys.executable, "-c", ASSERTS], capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (0, "41.0 1.0\n"), done.stderr

    @unittest.skipUnless(torch.cuda.device_count() > 1, "needs two CUDA devices")
    def test_data_parallel(self):
        model = nn.Sequential(self.table())
        self.learn(model, nn.DataParallel(model))

    def test_lookups_on_a_side_stream_that_is_far_behind(self):
        model, side = self.table(), torch.cuda.Stream()
        tracker = recviz.track(model)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**9)
            self.train(model)
        self.assert_tracked(tracker, every_drift=True)

    def test_a_capture_succeeds_while_the_worker_waits_on_events(self):
        model, graph = self.table(), torch.cuda.CUDAGraph()
        tracker = recviz.track(model)
        self.train(model)
        with self.assertWarnsRegex(recviz.RecvizWarning, "CUDA graph"), torch.cuda.graph(graph):
            output = model(self.fed[0])
        graph.replay()
        assert torch.equal(output, model.weight[self.fed[0]])
        self.assert_tracked(tracker, every_drift=True)
