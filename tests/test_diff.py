"""`recviz.diff`, against a full difference of the weights."""

import argparse
import copy
import pickle
import re

import numpy as np
import pytest
import switches
import torch
import torch.distributed.checkpoint as dcp
import zoo
from safetensors.torch import save_file
from test_health import by_svd
from torch import nn

import recviz

pytestmark = [
    pytest.mark.filterwarnings("error::recviz.RecvizWarning"),
    pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning"),
]


def model(rows=300, dim=8):
    return nn.ModuleDict(
        {"item": nn.Embedding(rows, dim), "user": nn.EmbeddingBag(40, 4), "top": nn.Linear(8, 3)}
    )


@pytest.fixture
def pair(monkeypatch):
    switches.compare_in_small_chunks(monkeypatch)
    before = model()
    after = copy.deepcopy(before)
    rows = torch.cat([torch.arange(64), torch.randperm(300)[:50]])
    after["item"].weight.data[rows] += torch.randn(len(rows), 8) * torch.rand(len(rows), 1)
    after["top"].weight.data += 1
    return before, after


def assert_matches(changes, table, old, new):
    old, new = old.detach().double(), new.detach().double()
    rows = (old != new).any(1).nonzero().squeeze(1)
    drift, lines = (new - old)[rows].norm(dim=1), changes.rows(table)
    assert lines["row"].to_list() == rows.tolist()
    wanted = {
        "drift": drift,
        "cosine": torch.cosine_similarity(old[rows], new[rows]),
        "norm_before": old[rows].norm(dim=1),
        "norm_after": new[rows].norm(dim=1),
    }
    for name, values in wanted.items():
        assert lines[name].to_list() == pytest.approx(values.tolist(), rel=1e-4, abs=1e-5), name
    (line,) = (own for own in changes.tables().to_dicts() if own["table"].endswith(table))
    assert (line["rows"], line["dim"], line["changed"]) == (*old.shape, len(rows))
    if line["exact"]:
        quantiles = np.quantile(drift, [0.5, 0.99, 1]) if len(rows) else [0] * 3
        assert [line[f"drift_{q}"] for q in ("p50", "p99", "max")] == pytest.approx(
            quantiles, rel=1e-4
        )


def prefixed(module, prefix):
    return {prefix + key: value for key, value in module.state_dict().items()}


def with_optimizer(module, nest, sparse=False):
    optimizer = torch.optim.Adagrad(module.parameters())
    weights = module.state_dict() | ({"graph": torch.eye(3).to_sparse()} if sparse else {})
    return {"epoch": 3, nest: weights, "optimizer": optimizer.state_dict()}


def saved(write):
    return lambda module, path: (write(module, path), path)[1]


def in_two_files(module, path):
    path.mkdir()
    for at, keys in enumerate((["item.weight"], ["user.weight", "top.weight", "top.bias"])):
        save_file({key: module.state_dict()[key] for key in keys}, path / f"model-{at}.safetensors")


def as_views(module, path):
    weights = module.state_dict()
    weights["item.weight"] = torch.cat([torch.zeros(5, 8), weights["item.weight"]])[5:]
    weights["user.weight"] = weights["user.weight"].T.contiguous().T
    torch.save(weights, path)


FORMS = {
    "module": lambda module, path: module,
    "compiled": lambda module, path: torch.compile(nn.DataParallel(module)),
    "state dict": lambda module, path: module.state_dict(),
    "prefixes": lambda module, path: prefixed(module, "module._orig_mod."),
    "nested": lambda module, path: {
        "state_dict": prefixed(module, "model."),
        "step": torch.ones(2, 2),
    },
    "safetensors": saved(lambda module, path: save_file(module.state_dict(), path)),
    "safetensors in two": saved(in_two_files),
    "pt": saved(lambda module, path: torch.save(with_optimizer(module, "model", True), path)),
    "pt of views": saved(as_views),
    "old pt": saved(
        lambda m, path: torch.save(m.state_dict(), path, _use_new_zipfile_serialization=False)
    ),
    "distributed": saved(
        lambda m, path: dcp.save({"app": with_optimizer(m, "model")}, checkpoint_id=path)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_full_difference(pair, form, tmp_path):
    before, after = (
        FORMS[form](own, tmp_path / name) for own, name in zip(pair, "ab", strict=True)
    )
    for sides in ((before, after), (pair[0], after), (before, pair[1].state_dict())):
        changes = recviz.diff(*sides, allow_pickle=form == "distributed")
        assert changes.tables().height == 2
        assert all(re.search("as layers.*top'", note) for note in changes.notes)
        for table in ("item", "user"):
            assert_matches(changes, table, *(own[table].weight for own in pair))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types_and_urls(pair, dtype, tmp_path):
    import fsspec

    for own, name in zip(pair, "ab", strict=True):
        save_file(own.to(dtype).state_dict(), tmp_path / name)
    fsspec.filesystem("memory").pipe("/b.safetensors", (tmp_path / "b").read_bytes())
    changes = recviz.diff(str(tmp_path / "a"), "memory://b.safetensors")
    assert_matches(changes, "item", *(own["item"].weight for own in pair))


@pytest.mark.parametrize("kind", ["fused", "ebc"])
def test_a_real_model_against_its_earlier_state(kind):
    case = zoo.build(kind)
    before = copy.deepcopy(case.model.state_dict())
    for batch in zoo.batches(2):
        case.step(batch)
    changes = recviz.diff(before, case.model)
    assert changes.tables()["changed"].min() > 0
    for table in changes.tables()["table"]:
        assert_matches(
            changes, table, *(own[f"{table}.weight"] for own in (before, case.model.state_dict()))
        )


def test_rows_that_are_not_finite_are_counted_and_named(pair):
    old, new = (own["item"].weight.data for own in pair)
    new.copy_(old)
    new[5, 0], new[200, 1], new[7] = torch.nan, torch.inf, 1e30
    old[9, 0] = new[9, 0] = old[11, 0] = torch.nan
    changes = recviz.diff(*pair, labels={"item": {5: "<b>tea"}})
    rows = changes.rows("item")
    assert rows.select("row", "label").rows() == [(5, "<b>tea"), (7, None), (11, None), (200, None)]
    assert rows["drift"].is_finite().to_list() == [False, True, False, False]
    assert rows["cosine"][1] == pytest.approx(
        old[7].sum().item() / 8**0.5 / old[7].norm().item(), abs=1e-5
    )
    assert changes.tables()["non_finite"].to_list() == [3, 0]
    assert "in 3 of its rows, such as 5, 9, 200" in changes.notes[0] and changes.notes[0] in repr(
        changes
    )


def test_rows_that_have_decayed_to_almost_nothing_still_change():
    old = torch.randn(10, 4) * 1e-30
    rows = recviz.diff(old, old / 2).rows("embedding")
    assert rows["drift"].to_list() == pytest.approx(
        (old.double().norm(dim=1) / 2).tolist(), 1e-6, 0
    )
    assert rows["cosine"].to_list() == [1] * 10


def test_a_table_that_grew_is_compared_on_the_rows_in_common(pair):
    grown = pair[1].state_dict()
    grown["item.weight"] = torch.cat([grown["item.weight"], torch.full((20, 8), torch.nan)])
    changes = recviz.diff(pair[0], grown)
    assert_matches(changes, "item", *(own["item"].weight for own in pair))
    assert changes.tables().select("added", "non_finite").row(0) == (20, 20)
    assert "grew from 300 rows to 320" in changes.notes[0]


@pytest.mark.parametrize(
    ("weight", "words"),
    [
        (torch.zeros(300, 9), "'item' is not compared: its rows had 8 columns before and have 9"),
        (torch.zeros(200, 8), "'item' is not compared: it shrank from 300 rows to 200"),
        (
            torch.zeros(300, 8, dtype=torch.uint8),
            "'item' is not compared: it is stored as torch.uint8",
        ),
        (torch.zeros(300, 8, device="meta"), "'item' is not compared: it is on the meta device"),
        (torch.zeros(300), "Only `before` has 'item'"),
    ],
)
def test_what_does_not_match_is_named(pair, weight, words):
    other = pair[1].state_dict() | {"item.weight": weight}
    with pytest.warns(recviz.RecvizWarning, match=words):
        changes = recviz.diff(pair[0].state_dict(), other)
    assert changes.tables()["table"].to_list() == ["user"] and words in changes.notes[0]
    with pytest.raises(ValueError, match=f"nothing to compare. {words}"):
        recviz.diff(pair[0].state_dict(), other, tables="item")


def test_a_layer_is_compared_only_when_it_is_named(pair):
    changes = recviz.diff(*(own.state_dict() for own in pair), tables=["top"])
    assert_matches(changes, "top", *(own["top"].weight for own in pair))
    with pytest.raises(KeyError, match="Did you mean 'item'"):
        recviz.diff(*pair, tables="itme")


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled_without_consent(pair, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/.metadata").write_bytes(pickle.dumps(Planted(tmp_path / "ran")))
    with pytest.raises(ValueError, match=r"pickle.*allow_pickle=True"):
        recviz.diff(pair[0], tmp_path / "folder")
    for thing in (Planted(tmp_path / "ran"), argparse.Namespace(), pair[0]):
        torch.save({"model": pair[0].state_dict(), "extra": thing}, tmp_path / "a.pt")
        with pytest.raises(ValueError, match="unpickles only tensors"):
            recviz.diff(tmp_path / "a.pt", pair[0], allow_pickle=True)
    assert not (tmp_path / "ran").exists()


def test_bad_input_is_named(pair, tmp_path):
    for form in ("pt", "safetensors"):
        path = FORMS[form](pair[1], tmp_path / form)
        path.write_bytes(path.read_bytes()[:2000])
        with pytest.raises(ValueError, match=f"{form} (is damaged|ends too soon)"):
            recviz.diff(pair[0], path)
    for own in FORMS["distributed"](pair[1], tmp_path / "folder").glob("*.distcp"):
        own.write_bytes(b"")
    with pytest.raises(ValueError, match="distcp is damaged"):
        recviz.diff(pair[0], tmp_path / "folder", allow_pickle=True)
    (tmp_path / "empty").touch()
    for given, error, words in [
        (tmp_path / "empty", ValueError, "no checkpoint"),
        (tmp_path / "none.pt", FileNotFoundError, "none.pt does not exist"),
        (tmp_path, ValueError, "not one checkpoint"),
        ({"step": 3}, ValueError, "no matrix"),
        (7, TypeError, "`after` is a int"),
    ]:
        with pytest.raises(error, match=words):
            recviz.diff(pair[0], given)


def test_rows_that_do_not_fit_in_memory_are_read_again():
    old = torch.randn(30_000, 4)
    new = old + torch.rand(30_000, 1) * (torch.rand(30_000, 1) < 0.9)
    changes = recviz.diff(old, new, memory="1KB")
    assert_matches(changes, "embedding", old, new)
    line = changes.tables().row(0, named=True)
    assert not line["exact"] and line["drift_p50"] == pytest.approx(1, abs=0.06)
    assert line["drift_max"] == pytest.approx((new - old).norm(dim=1).max().item())
    new += 1
    with pytest.raises(RuntimeError, match="has changed since"):
        changes.rows("embedding")


def test_health_matches_a_plain_svd_and_the_page_keeps_text_as_text(pair, tmp_path):
    changes = recviz.diff(*pair)
    weights = {
        when: own["item"].weight.data for when, own in zip(("before", "after"), pair, strict=True)
    }
    changed = (weights["before"] != weights["after"]).any(1)
    lines = changes.health(by_group=True).filter(table="item").to_dicts()
    assert len(lines) == 6
    for line in lines:
        rows = {"all": changed | ~changed, "changed": changed, "unchanged": ~changed}[line["group"]]
        wanted = by_svd(weights[line["checkpoint"]][rows])
        assert {name: line[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)
    changes.to_html(tmp_path / "diff.html", title="<b>May")
    assert "&lt;b&gt;May" in (tmp_path / "diff.html").read_text()
