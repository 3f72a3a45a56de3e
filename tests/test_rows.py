"""The store of per-row state and the log in front of it, against dicts and lists."""

import numpy as np
import pytest
import torch
from torch import nn

import recviz
from recviz._hashing import in_sample
from recviz.capture._arrays import narrowed
from recviz.capture._column import Column
from recviz.capture._rows import RowStore
from recviz.run._views import least


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
@pytest.mark.parametrize("viewed", [False, True])
def test_a_column_keeps_its_values_and_its_views_as_it_grows(dtype, viewed):
    column, wanted, views = Column(torch.empty(0, 3, dtype=dtype)), torch.empty(0, 3), []
    for length in (10, 20_000, 50_000, 50_001, 400_000):
        filled = len(wanted)
        column.grow(length, filled)
        assert column.values.shape == (length, 3) and not column.values[filled:].any()
        wanted = torch.cat([wanted, torch.randint(1, 100, (length - filled, 3))]).to(dtype)
        column.values[filled:] = wanted[filled:]
        assert torch.equal(column.values, wanted)
        views += [column.values[:10]] * viewed
    assert all(torch.equal(view, wanted[:10]) for view in views)
    column.keep(torch.arange(0, len(wanted), 3))
    assert torch.equal(column.values, wanted[::3])


@pytest.mark.parametrize("rows", [40, 5000, 10**6, 10**12])
def test_a_store_equals_a_set(rows, loops):
    rng, held = np.random.default_rng(rows), set()
    store = RowStore(rows, {"value": torch.empty(0)}, direct_rows=5000)
    for turn in range(12):
        ids = rng.integers(-3, rows + 3, rng.integers(1, 2000))
        for added in store.claim(torch.from_numpy(ids)):
            store["value"][added] = store["row"][added] % 1000
        held |= {row for row in ids.tolist() if 0 <= row < rows}
        if turn == 4:
            store.clear()
            held.clear()
        if turn == 8:
            store.thin()
        wanted = np.array(sorted(held), np.int64)
        listed, slots = store.in_order()
        assert listed.tolist() == wanted[in_sample(wanted, store.level)].tolist()
        assert store["value"][slots].tolist() == (listed % 1000).tolist()


@pytest.mark.parametrize("odd", [0, 2**31 - 1, 2**31, 2**32 + 5, -1, -(2**63)])
def test_logged_ids_are_exact_copies(odd, loops):
    ids = torch.randint(0, 100, (20_000,))[::2]
    ids[-1] = odd
    copy = narrowed(ids)
    assert copy.tolist() == ids.tolist() and copy.data_ptr() != ids.data_ptr()


def test_narrow_and_wide_ids_are_counted_together(loops):
    far = 2**32 + 5
    model = nn.Embedding.from_pretrained(torch.ones(1, 2).expand(far + 1, 2))
    with recviz.track(model, manual_steps=True) as tracker:
        for row in (5, far, 5):
            model(torch.full((5000,), row))
    counted = tracker.snapshot().rows("embedding").select("row", "count")
    assert counted.rows() == [(5, 10_000), (far, 5000)]


@pytest.mark.parametrize("most", [None, 0, 1, 17, 300, 301])
def test_the_least_values_are_those_of_a_stable_sort(most):
    values = np.random.default_rng(0).choice([-np.inf, 1, 2, 3, np.inf], 300)
    assert least(values, most).tolist() == sorted(range(300), key=values.__getitem__)[:most]
