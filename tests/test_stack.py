"""What a user is told when TorchRec cannot be imported."""

import subprocess
import sys
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement

from recviz import _stack


def commands(advice):
    return [line.strip() for line in advice.splitlines() if line.startswith("    pip ")]


def test_a_matched_stack_is_imported():
    _stack.require_torchrec()
    assert {"fbgemm_gpu", "torchrec"} <= sys.modules.keys()


@pytest.mark.parametrize("broken", ["fbgemm_gpu", "torchrec"])
@pytest.mark.parametrize("kind", [ModuleNotFoundError, OSError, AttributeError, RuntimeError])
def test_any_failure_to_load_becomes_an_import_error(monkeypatch, broken, kind):
    def import_module(name):
        if name == broken:
            raise kind("the original reason")

    monkeypatch.setattr(_stack, "import_module", import_module)
    with pytest.raises(ImportError, match=f"`import {broken}` failed: the original reason") as info:
        _stack.require_torchrec()
    assert type(info.value.__cause__) is kind


def test_a_library_that_does_not_load_names_the_build_to_install(tmp_path):
    (tmp_path / "fbgemm_gpu.py").write_text("import torch; torch.ops.load_library('absent.so')")
    code = "from recviz._stack import require_torchrec; require_torchrec()"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    build = "fbgemm-gpu" if torch.cuda.is_available() else "fbgemm-gpu-cpu"
    assert "ImportError: This part of recviz needs TorchRec" in done.stderr
    release = {"2.13": "1.8", "2.14": "1.9"}[".".join(torch.__version__.split(".")[:2])]
    assert f'pip install "{build}=={release}.*"' in done.stderr


@pytest.mark.parametrize(
    ("torch_version", "cuda_build", "gpu", "wanted"),
    [
        ("2.13.0+cpu", None, False, "fbgemm-gpu-cpu==1.8.*"),
        ("2.13.0+cu130", "13.0", True, "fbgemm-gpu==1.8.*"),
        # The CUDA FBGEMM needs the driver even to import, so a CUDA torch is not reason enough.
        ("2.14.1+cu130", "13.0", False, "fbgemm-gpu-cpu==1.9.*"),
        ("2.9.1", None, False, "fbgemm-gpu-cpu==1.4.*"),
    ],
)
def test_the_build_follows_torch_and_the_gpu(monkeypatch, torch_version, cuda_build, gpu, wanted):
    monkeypatch.setitem(sys.modules, "fbgemm_gpu", None)
    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(torch.version, "cuda", cuda_build)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    with pytest.raises(ImportError) as info:
        _stack.require_torchrec()
    *_, fbgemm, torchrec = commands(str(info.value))
    assert fbgemm.startswith(f'pip install "{wanted}"')
    assert torchrec == f'pip install --no-deps "torchrec=={wanted.split("==")[1]}"'


def test_releases_pair_as_fbgemm_itself_says():
    from fbgemm_gpu import _fbgemm_torch_compat_table as table

    pairs = {release: version for release, version in table.items() if release.startswith("1.")}
    assert len(pairs) >= 9
    for release, version in pairs.items():
        assert _stack._matching_release(f"{version}.0") == release


def test_both_builds_are_removed_before_one_is_installed():
    installed = {"fbgemm-gpu-cpu": "1.8.0", "fbgemm-gpu": "1.9.0", "torchrec": "1.8.0"}
    advice = _stack._advice("2.13.0+cpu", False, installed)
    assert "fbgemm-gpu-cpu 1.8.0, fbgemm-gpu 1.9.0, torchrec 1.8.0" in advice
    assert commands(advice)[0] == "pip uninstall -y fbgemm-gpu-cpu fbgemm-gpu"


def test_nothing_is_removed_when_nothing_is_installed():
    advice = _stack._advice("2.13.0+cpu", False, {})
    assert "neither FBGEMM nor TorchRec" in advice
    assert "uninstall" not in advice


@pytest.mark.parametrize(
    "version", ["2.4.1", "2.15.0.dev20260101+cpu", "2.13.0a0+git1234", "3.0.0"]
)
def test_an_unmatched_torch_is_offered_the_tested_set(version):
    advice = _stack._advice(version, False, {})
    assert f"No FBGEMM release is known to match torch {version}" in advice
    assert commands(advice)[0] == 'pip install "torch==2.13.*"'
    assert '"fbgemm-gpu-cpu==1.8.*"' in advice


def test_the_advice_installs_what_no_deps_leaves_out():
    required = {r for r in map(Requirement, metadata.requires("torchrec")) if r.marker is None}
    advised = {Requirement(word) for word in _stack._TORCHREC_REQUIRES.split()}
    assert required - advised == {Requirement("fbgemm-gpu")}
