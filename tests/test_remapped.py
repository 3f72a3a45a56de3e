"""Tables whose ids are mapped to rows; and labels as people have them."""

import json
import os
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import zoo
from torch import nn

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")


def raw(ids):
    return 10**9 + 7 * ids


@pytest.mark.parametrize("name", ["managed-ebc", "managed-ec", "sharded-managed"])
def test_slots_have_the_ids_that_the_module_maps_to_them(name, one_rank, tmp_path):
    case, labels = zoo.build(name), {raw(n): f"user {n}" for n in range(200)}
    limits = {**zoo.LIMITS, "uid": 200}  # More than there are slots, so some are evicted.
    with recviz.track(case.model, {"user": labels}) as tracker:
        deltas = recviz.ModelDeltaTracker(case.model)
        for batch in zoo.batches(30, size=6, limits=limits):
            case.step(batch)
        (table,) = (name for name in case.tables if name.endswith("user"))
        delta, run = deltas.get_delta()[table], tracker.snapshot()
        named = run.rows("user").drop_nulls("label").row(0, named=True)
        assert tracker.neighbours("user", named["label"]).equals(
            tracker.neighbours("user", named["row"])
        )
    case.model.eval()
    case.forward({"uid": [list(range(200))], "iid": [[0]], "seen": [[0]]})
    owners = {slot: raw(n) for n, slot in enumerate(case.looked_up[-1]["uid"][0]) if slot != 39}
    run.save(tmp_path)
    rows = recviz.load(tmp_path).rows("user")
    assert rows.equals(run.rows("user")) and len(owners) > 20
    assert rows.select("raw_id", "label").rows() == [
        (owners.get(slot), labels.get(owners.get(slot))) for slot in rows["row"]
    ]
    ids, _ = delta
    assert pickle.loads(pickle.dumps(delta)).raw_ids.tolist() == [
        owners.get(slot, -1) for slot in ids.tolist()
    ]


class Hashed(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids * 31 % self.num_embeddings)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class Positions(nn.Embedding):
    def forward(self, tokens):
        return super().forward(torch.arange(tokens.shape[1]).expand_as(tokens))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_that_hashes(compiled):
    model = nn.Sequential(Hashed(100, 2))
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with recviz.track(model, {"0": {5: "figs", 10**12 + 1: "tea"}}) as tracker:
        deltas = recviz.ModelDeltaTracker(model)
        call(torch.tensor([[5, 10**12 + 1], [-7, 5]]))
        rows, delta = tracker.snapshot().rows("0"), deltas.get_delta()["0"]
        assert rows.select("row", "raw_id", "label").rows() == [
            (31, 10**12 + 1, "tea"),
            (55, 5, "figs"),
            (83, -7, None),
        ]
        assert delta.raw_ids.tolist() == rows["raw_id"].to_list() and not tracker.snapshot().notes
        call(torch.tensor([[105, 105], [105, 105]]))
    assert tracker.snapshot().rows("0").filter(row=55)["raw_id"].item() == 105
    assert "Ids share rows of '0'" in tracker.snapshot().notes[0]


@pytest.mark.parametrize("kind", [nn.Embedding, Scaled, Positions])
def test_other_modules_have_no_raw_ids(kind):
    table = kind(9, 2)
    with recviz.track(table, {"embedding": ["a", "b", "c"]}) as tracker:
        deltas = recviz.ModelDeltaTracker(table)
        table(torch.tensor([[2, 0, 1], [1, 1, 2]]))
    rows = tracker.snapshot().rows("embedding")
    assert rows["label"].to_list() == ["a", "b", "c"] and "raw_id" not in rows.columns
    assert deltas.get_delta()["embedding"].raw_ids is None


DAYS = np.array(["2020-01-01", "NaT"], "datetime64[ns]")
LABELS = {
    "surrogate": ([os.fsdecode(b"caf\xe9"), "\ud83d"], ["caf?", "?"]),
    "bytes": (np.array([b"milk", "молоко".encode()]), ["milk", "молоко"]),
    "broken bytes": ([b"caf\xe9", np.bytes_(b"a")], ["caf\ufffd", "a"]),
    "arrow": (pa.chunked_array([["a"], [None]], pa.string()), ["a", None]),
    "arrow scalars": (list(pa.array(["a", None])), ["a", None]),
    "arrow table": (pa.table({"row": [1, 0], "label": [None, "a"]}), ["a", None]),
    "pandas NaT": (pd.Series(DAYS), ["2020-01-01 00:00:00", None]),
    "numpy NaT": (DAYS.astype("datetime64[D]"), ["2020-01-01", None]),
    "pandas NA": (pd.array(["a", None], "string"), ["a", None]),
    "float32 NaN": ([np.float32(1.5), np.float32("nan")], ["1.5", None]),
    "json": (json.loads(json.dumps({0: "a", 1: None})), ["a", None]),
    "headings": (pl.DataFrame({" Row": [0.0, 1.0], "LABEL": [b"a", b"b"]}), ["a", "b"]),
}


@pytest.mark.parametrize("name", LABELS)
def test_labels_as_people_have_them(name, tmp_path):
    given, wanted = LABELS[name]
    with recviz.track(table := nn.Embedding(2, 2), {"embedding": given}) as tracker:
        table(torch.arange(2))
    tracker.snapshot().save(tmp_path)
    assert recviz.load(tmp_path).rows("embedding")["label"].to_list() == wanted


def test_labels_that_are_keyed_the_wrong_way_round():
    with pytest.raises(TypeError, match=r"the key 'milk'\. Key them by integer row"):
        recviz.track(nn.Embedding(2, 2), {"embedding": {"milk": 0}})
