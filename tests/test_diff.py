"""`recviz.diff`, against a full difference of the weights."""

import argparse
import copy
import http.server
import io
import json
import pickle
import re
import threading
import tracemalloc
from functools import partial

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
from recviz._cli import main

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


def as_hub_folder(module, path, kind="safetensors"):
    """Its index lists the weights, beside which a trainer keeps other files."""
    path.mkdir()
    stem, write = ("model", save_file) if kind == "safetensors" else ("pytorch_model", torch.save)
    files = {
        key: f"{stem}-0000{1 + ('item' in key)}-of-00002.{kind}" for key in module.state_dict()
    }
    for name in set(files.values()):
        write({k: v for k, v in module.state_dict().items() if files[k] == name}, path / name)
    torch.save(argparse.Namespace(), path / "training_args.bin")
    (index := path / f"{stem}.{kind}.index.json").write_text(json.dumps({"weight_map": files}))
    return index


def as_hub_shards(module, path):
    """As each rank writes its rows, and a copy of what is not sharded."""
    path.mkdir()
    for rank, start in enumerate((0, 150)):
        weights = module.state_dict() | {"item.weight": module["item"].weight.data[start:][:150]}
        corners = {key: {"saved_offsets": [0] * value.dim()} for key, value in weights.items()}
        corners["item.weight"]["saved_offsets"] = [start, 0]
        name = f"shard-0000{rank + 1}-model-00001-of-00001.safetensors"
        save_file(weights, path / name, {"DCP_SHARDING_INFO": json.dumps(corners)})


def distributed(module, path, **options):
    dcp.save({"app": with_optimizer(module, "model")}, checkpoint_id=path, **options)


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
        "step": torch.ones(2),
    },
    "safetensors": saved(lambda module, path: save_file(module.state_dict(), path)),
    "safetensors in two": saved(in_two_files),
    "pt": saved(lambda module, path: torch.save(with_optimizer(module, "model", True), path)),
    "pt of views": saved(as_views),
    "old pt": saved(
        lambda m, path: torch.save(m.state_dict(), path, _use_new_zipfile_serialization=False)
    ),
    "hub": saved(as_hub_folder),
    "hub of pt": saved(lambda m, path: as_hub_folder(m, path, "bin")),
    "hub index": as_hub_folder,
    "hub shards": saved(as_hub_shards),
}
PICKLED = {
    "distributed": saved(distributed),
    "protocol 4": saved(lambda m, path: torch.save(m.state_dict(), path, pickle_protocol=4)),
    "protocol 5": saved(lambda m, path: torch.save(m.state_dict(), path, pickle_protocol=5)),
    "numpy": saved(
        lambda m, path: torch.save({"model": m.state_dict(), "auc": np.float32(1)}, path)
    ),
    "options": saved(
        lambda m, path: torch.save({"model": m.state_dict(), "args": argparse.Namespace()}, path)
    ),
    "whole module": saved(torch.save),
}
if torch.__version__ >= "2.9":
    PICKLED["distributed without collectives"] = saved(
        lambda m, path: distributed(m, path, use_collectives=False)
    )
    PICKLED["distributed safetensors"] = saved(
        lambda m, path: distributed(
            *(m, None),
            storage_writer=dcp.FileSystemWriter(
                path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS
            ),
        )
    )
    FORMS["hub by torch"] = saved(
        lambda m, path: dcp.save(
            m.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(path))
        )
    )
FORMS |= PICKLED


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_full_difference(pair, form, tmp_path):
    before, after = (
        FORMS[form](own, tmp_path / name) for own, name in zip(pair, "ab", strict=True)
    )
    if form in PICKLED:
        with pytest.raises(ValueError, match=r"pickle.*allow_pickle=True"):
            recviz.diff(before, after)
    for sides in ((before, after), (pair[0], after), (before, pair[1].state_dict())):
        changes = recviz.diff(*sides, allow_pickle=form in PICKLED)
        assert changes.tables().height == 2
        assert all(re.search("as layers.*top'|an optimizer's", note) for note in changes.notes)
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


def test_a_web_server_that_serves_only_whole_files(pair, tmp_path):
    index = as_hub_folder(pair[1], tmp_path / "hub")
    torch.save(pair[0].state_dict(), tmp_path / "a.pt")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        changes = recviz.diff(f"{url}/a.pt?token=secret", f"{url}/hub/{index.name}")
        with pytest.raises(FileNotFoundError, match=r"none\.pt does not exist"):
            recviz.diff(pair[0], f"{url}/none.pt")
        server.shutdown()
    assert_matches(changes, "item", *(own["item"].weight for own in pair))
    assert f"from {url}/a.pt to {url}/hub/model" in repr(changes)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_quantized_layer_is_named_and_the_tables_are_compared(pair, tmp_path):
    for own, name in zip(pair, "ab", strict=True):
        small = torch.ao.quantization.quantize_dynamic(own, {nn.Linear})
        torch.save(small.state_dict(), tmp_path / name)
    changes = recviz.diff(tmp_path / "a", tmp_path / "b")
    assert_matches(changes, "item", *(own["item"].weight for own in pair))
    assert re.search("quantized.*'top", *changes.notes)


def test_every_matrix_is_compared_or_named(pair):
    def state(module):
        names = ("user.weight", "opt_in.weight", "optim_level.weight", "item")
        return {
            **with_optimizer(module, "model"),
            **{name: torch.randn(9, 4) for name in names},
            "opt_out": {"weight": torch.randn(9, 4)},
            "ema": {"item.weight": torch.randn(300, 8)},
            "filters": torch.ones(2, 2, 2),
            "pairs": torch.ones(2, 2, dtype=torch.long),
        }

    before, after = map(state, pair)
    changes = recviz.diff(before, after)
    assert set(changes.tables()["table"]) == {
        *("item", "user", "item (other)", "user (other)", "opt_in", "optim_level", "opt_out"),
        "ema.item",
    }
    assert_matches(changes, "user (other)", before["user.weight"], after["user.weight"])
    assert changes.rows("user").is_empty()
    notes = " ".join(changes.notes)
    assert all(name in notes for name in ("'top'", "'filters'", "'pairs'", "optimizer.state.0.sum"))
    by_module = recviz.diff(pair[0], after)
    assert by_module.tables()["table"].to_list() == ["item", "user"]
    assert re.search(r"no table of the module: .*'opt_in'", " ".join(by_module.notes))


def test_a_missing_part_is_not_compared_as_zeros(pair, tmp_path):
    as_hub_shards(pair[1], tmp_path / "hub")
    min((tmp_path / "hub").iterdir()).unlink()
    with pytest.warns(recviz.RecvizWarning, match="'item'.*parts of it are missing"):
        recviz.diff(pair[0], tmp_path / "hub")


def test_many_tables_keep_little_each():
    before = {f"t{at}": torch.randn(4000, 32) for at in range(20)}
    after = {name: value + (torch.rand(4000, 1) < 0.5) for name, value in before.items()}
    recviz.diff(before["t0"], after["t0"])
    tracemalloc.start()
    changes = recviz.diff(before, after, memory="1MB")
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert changes.tables().height == 20 and kept < 20 * 4000 * 32 * 4


@pytest.mark.parametrize("top", [0, 7, 80])
def test_the_rows_that_moved_most(top):
    old = torch.randn(30_000, 4)
    new = old + torch.rand(30_000, 1).pow(-0.5)
    new[[9, 20_000], 0] = torch.nan
    rows = recviz.diff(old, new, memory="1KB").rows("embedding", top)["row"].to_list()
    assert rows == (new - old).norm(dim=1).argsort(descending=True, stable=True)[:top].tolist()


def test_odd_label_files_in_a_terminal_with_only_ascii(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"item.weight": torch.zeros(1001, 2)}, "may.pt")
    torch.save({"item.weight": torch.eye(1001, 2) * torch.tensor([0, 3])}, "june.pt")

    def last_line(*lines):
        (tmp_path / "films.csv").write_text("\n".join(["row,label", *lines]), "utf-8")
        monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
        assert main(["diff", "may.pt", "june.pt", "--rows", "1", "--labels", "item=films.csv"]) == 0
        out.flush()
        return out.buffer.getvalue().decode().splitlines()[-1].split()

    assert last_line() == ["1", "3", "nan", "0", "3"]
    assert last_line("1.0,Łodz", ",no row")[-1] == "\\u0141odz"
    with pytest.raises(SystemExit):
        last_line("1.000,a thousand or one")
    assert "have the key '1.000'" in capsys.readouterr().err


def test_the_command_lists_rows_with_labels_from_a_file(pair, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for own, name in zip(pair, ("may.pt", "june.pt"), strict=True):
        torch.save(own.state_dict(), name)
    lines = (f'{row};"film {row}, a|b\x1b"' for row in range(300))
    (tmp_path / "films.csv").write_text("\n".join(["Films", "MovieId;Title", *lines]))
    command = ["diff", "may.pt", "june.pt", "--rows", "3", "--labels", "item=films.csv"]
    assert main([*command, "--label-columns", "movieId,title"]) == 0
    drift = (pair[1]["item"].weight - pair[0]["item"].weight).norm(dim=1)
    text, most = capsys.readouterr().out, drift.topk(3).indices.tolist()
    assert re.findall(r"^(\d+) .* film (\d+), a\|b\\x1b$", text, re.M) == [
        (f"{n}",) * 2 for n in most
    ]
    assert "from may.pt to june.pt" in text
    main([*command, "--label-columns", "column_1,column_2", "--json"])
    assert [line["row"] for line in json.loads(capsys.readouterr().out)["rows"]["item"]] == most
    with pytest.raises(SystemExit):
        main(command)
    assert "no column 'row', 'label'" in capsys.readouterr().err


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
        for protocol in (2, 4):
            torch.save(thing, tmp_path / "b.pt", pickle_protocol=protocol)
            for name in ("a.pt", "b.pt"):
                with pytest.raises(ValueError, match=r"pickle.*allow_pickle=True"):
                    recviz.diff(tmp_path / name, pair[0])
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
