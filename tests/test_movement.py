"""The drift ranking adjusted for frequency, the map, and the cache figure."""

import numpy as np
import pytest
import torch
from torch import nn

import recviz


def moved(counts, moves):
    torch.manual_seed(0)
    model = nn.Embedding(*moves.shape)
    start = model.weight.detach().clone().numpy()
    with recviz.track(model, labels={"embedding": {0: "<b>"}}) as tracker:
        model(torch.arange(len(counts)).repeat_interleave(torch.as_tensor(counts)))
        model.weight.data += torch.as_tensor(moves)
    return tracker.snapshot(), start


def test_a_cold_row_that_moved_far_outranks_every_hot_row():
    counts = 5000 // np.arange(1, 1001)
    moves = np.sqrt(counts)[:, None] * [1.0, 0.0]
    moves[900] *= 3
    moves[[5, 6]] = [[np.nan], [0]]
    run, _ = moved(counts, moves)
    movers = run.movers("embedding")
    assert movers["row"][0] == 900 and movers["ratio"][0] == pytest.approx(3, rel=0.01)
    assert movers["ratio"][1:].to_numpy() == pytest.approx(1, rel=0.02)
    assert set(movers["row"]) == set(range(1000)) - {5, 6}


def test_the_map_of_a_plane_keeps_every_distance():
    moves = np.random.default_rng(0).normal(size=(30, 2))
    moves[29] = np.inf
    run, start = moved([1] * 30, moves)
    figure = run.plot.map()
    arrows, heads = figure.data
    drawn = np.stack([arrows.x, arrows.y], axis=1).reshape(-1, 3, 2)[:, :2].reshape(-1, 2)
    true = np.stack([start, start + moves], axis=1)[:29].reshape(-1, 2)
    apart = [np.linalg.norm(points[:, None] - points, axis=2) for points in (drawn, true)]
    np.testing.assert_allclose(*apart, atol=1e-5)
    assert heads.text[0] == "&lt;b&gt;<br>Row 0" and "100%" in figure.layout.title.text


def test_the_map_shows_the_widest_direction_and_does_not_flip():
    along = np.linspace(-100, 100, 40)
    for seed in range(5):
        noise = np.random.default_rng(seed).normal(size=(40, 8))
        run, _ = moved([1] * 40, along[:, None] + noise * 5)
        assert np.corrcoef(run.plot.map().data[1].x, along)[0, 1] > 0.99


def test_the_cache_figure_of_a_cycle():
    model = nn.Embedding(10, 1)
    with recviz.track(model) as tracker:
        untouched = tracker.snapshot()
        for _ in range(4):
            model(torch.arange(3))
    run = tracker.snapshot()
    (curve,) = run.plot.cache().data
    assert dict(zip(curve.x, curve.y, strict=True)) == {0: 0, 1: 0, 2: 0, 3: 0.75}
    assert run.movers("embedding").is_empty() and untouched.movers("embedding").is_empty()
    assert "No lookups" in untouched.plot.cache().layout.title.text
    assert "No row" in untouched.plot.map().layout.title.text
    assert len(run.plot.map().data[1].x) == 3
