"""`%recviz` in a real IPython shell."""

import sys

import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

SETUP = """
%load_ext recviz
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = nn.Embedding(5, 2), nn.Embedding(9, 2)

    def forward(self, ids):
        return self.user(ids) + self.item(ids)

model, ids = Model(), torch.tensor([0, 1, 1])
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    # A shell takes over `__main__`.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    config = Config({"HistoryManager": {"hist_file": ":memory:"}})
    shell = InteractiveShell.instance(config=config, colors="nocolor")
    run(shell, SETUP)
    yield shell
    shell.extension_manager.unload_extension("recviz")
    InteractiveShell.clear_instance()


def run(shell, *cells):
    for cell in cells:
        result = shell.run_cell(cell, store_history=True)
        result.raise_error()
    return result.result


def lookups(shell, name="t"):
    return dict(shell.user_ns[name].snapshot().tables().select("table", "lookups").iter_rows())


def test_line_form_tracks_later_cells_until_off(shell, capsys):
    run(shell, "%recviz model -o t", "model(ids);", "model(ids);", "%recviz off", "model(ids);")
    assert lookups(shell) == {"user": 6, "item": 6}
    assert capsys.readouterr().out.count("recviz Tracker") == 1


def test_cell_form_tracks_its_own_cell_only(shell):
    run(shell, "%%recviz model -o t\nmodel(ids)\nx = 3", "model(ids);")
    assert lookups(shell) == {"user": 3, "item": 3}
    assert shell.user_ns["x"] == 3


@pytest.mark.parametrize("again", ["model", "alias", "nn.Sequential(model)", ""])
def test_running_again_replaces_the_tracker(shell, again):
    run(shell, "alias = model\n%recviz model -o old\nmodel(ids);")
    run(shell, f"%recviz {again} -o t\nmodel(ids);")
    assert list(lookups(shell, "old").values()) == list(lookups(shell).values()) == [3, 3]


def test_a_rebuilt_model_replaces_its_forerunner_and_no_other(shell):
    run(shell, "first, other = model, Model()\n%recviz model -o old\n%recviz other -o t")
    run(shell, "model = Model()\n%recviz model\nfirst(ids), other(ids);")
    assert (lookups(shell, "old")["item"], lookups(shell)["item"]) == (0, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("modle", "could not evaluate `modle`"),
        ("trainer.model", r"write `\./trainer.model`"),
        ("runs/today --skip user", "not a model"),
        ("{nowhere}/today", "could not fill in"),
        ("model --watch {'item': [99]}", "not a row"),
        ("model --log-dir [1]", "must be a path"),
        ("ids", "needs a torch.nn.Module"),
        ("nn.Linear(2, 2)", "embedding"),
        ("model --skip itme", "Did you mean 'item'"),
        ("model --memory lots", "memory"),
        ("model --labels nothing", "`nothing`"),
        ("model --fast", "--fast"),
        ("model -o 2x", "variable name"),
        ("off -o t", "no options"),
    ],
)
def test_a_bad_line_says_why_and_loses_nothing(shell, line, message):
    run(shell, "%recviz model -o t\nmodel(ids);")
    with pytest.raises(UsageError, match=message):
        run(shell, f"%recviz {line}")
    run(shell, "model(ids);")
    assert lookups(shell)["item"] == 6


def test_options_and_expressions(shell):
    run(
        shell,
        "models = {'a b': model}",
        """%recviz models['a b'] -o t --skip user --memory 64MB --labels {"item": {1: "#1"}} # c""",
        "model(ids);",
    )
    assert lookups(shell) == {"item": 3}
    assert shell.user_ns["t"].snapshot().rows("item")["label"].to_list() == [None, "#1"]


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        ("runs/today", "runs/today"),
        ("runs/2024-01-01/job[1]", "runs/2024-01-01/job[1]"),
        ("'my runs/#1'", "my runs/#1"),
        ("my runs/to day", "my runs/to day"),
        ("./later", "later"),
        ("~/later", "home/later"),
        ("where", "a/b"),
        ("$where", "a/b"),
        ("{where}/c", "a/b/c"),
        ("Path(where) / 'c'", "a/b/c"),
    ],
)
def test_paths(shell, line, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    run(shell, "from pathlib import Path\nruns, today, where = 6, 3, 'a/b'")
    run(shell, f"%recviz {line} -o job", "%recviz model -o t\nmodel(ids);")
    shell.user_ns["t"].snapshot().save(tmp_path / folder)
    assert lookups(shell, "job") == {"user": 3, "item": 3}


def test_a_bare_name_is_a_path_only_if_a_run_is_there(shell, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models" / "code").mkdir(parents=True)
    with pytest.raises(UsageError, match="could not evaluate `models`"):
        run(shell, "%recviz models")
    run(shell, "%%recviz model --log-dir week-1\nmodel(ids);", "%recviz week-1 -o t")
    assert lookups(shell) == {"user": 3, "item": 3}
    assert "recviz Run: 1 step" in capsys.readouterr().out


def test_a_run_or_a_tracker_is_shown_as_it_is(shell, capsys):
    run(shell, "import recviz\nt = recviz.track(model)\nr = t.snapshot()")
    run(shell, "%recviz t -o same\n%recviz r\n%recviz off\nmodel(ids);")
    assert lookups(shell, "same")["item"] == 3
    printed = capsys.readouterr().out
    assert "recviz Tracker" in printed and "recviz Run" in printed
    with pytest.raises(UsageError, match="one %"):
        run(shell, "%%recviz r\n1")


def test_watch_and_log_dir(shell, tmp_path):
    shell.user_ns["where"] = tmp_path / "log"
    run(shell, "%%recviz model --log-dir where --watch {'item': [8]}\nmodel(ids), model(ids);")
    assert run(shell, "import recviz\nrecviz.load(where).history('item', 8)").height


def test_bare_form_picks_the_outermost_model(shell):
    run(shell, "Model()", "part, alias, dense = model.item, model, nn.Linear(2, 2)")
    run(shell, "%%recviz -o t\nmodel(ids);")
    assert lookups(shell) == {"user": 3, "item": 3}
    run(shell, "a, b = nn.DataParallel(model), nn.Sequential(model)", "%recviz -o t\na(ids);")
    assert lookups(shell) == {"user": 3, "item": 3}


def test_bare_form_refuses_to_guess(shell):
    with pytest.raises(UsageError, match="'model', 'other'"):
        run(shell, "other = Model()\n%recviz")
    with pytest.raises(UsageError, match="no model"):
        run(shell, "del model, other\n%recviz")


def test_last_expression_semicolon_and_await(shell):
    assert run(shell, "%%recviz\nx = 20\nx + 1") == 21 == shell.user_ns["_"]
    assert run(shell, "%%recviz\nx + 2;") is None
    assert run(shell, "%%recviz\nimport asyncio\nawait asyncio.sleep(0, 'awake')") == "awake"


@pytest.mark.parametrize("error", ["ValueError", "KeyboardInterrupt"])
def test_an_error_fails_the_cell_with_one_clean_traceback(shell, capsys, error):
    result = shell.run_cell(f"%%recviz model -o t\nmodel(ids)\nraise {error}", store_history=True)
    assert type(result.error_in_exec).__name__ == error
    printed = capsys.readouterr().out
    assert printed.count("Traceback") == 1
    assert f"----> 3 raise {error}" in printed and "magic.py" not in printed
    run(shell, "model(ids);")
    assert lookups(shell)["item"] == 3


def test_cell_form_nests(shell):
    run(shell, "%%recviz model -o t\nget_ipython().run_cell('model(ids);')\nmodel(ids);")
    assert lookups(shell)["item"] == 6
    assert run(shell, "%%recviz model -o t\n%%time\nlen(model(ids))") == 3
    run(shell, "model(ids);")
    assert lookups(shell)["item"] == 3
    assert shell.run_cell_magic("recviz", "model -o t", "y = model(ids[:2])\nlen(y)") == 2
    assert lookups(shell)["item"] == 2


def test_help(shell, capsys):
    run(shell, "%recviz?")
    assert "--labels EXPR" in capsys.readouterr().out


def test_reloading_detaches_and_unloading_removes_the_magic(shell):
    run(shell, "%recviz model -o t", "%reload_ext recviz", "model(ids);")
    assert lookups(shell)["item"] == 0
    run(shell, "%unload_ext recviz")
    with pytest.raises(UsageError, match="%%recviz` not found"):
        run(shell, "%%recviz\n1")
