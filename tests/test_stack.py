"""What a user is told when TorchRec cannot be imported."""

import subprocess
import sys
from importlib import import_module, metadata
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement


def commands(advice):
    return [line.strip() for line in advice.splitlines() if line.startswith("    pip ")]


@pytest.fixture
def advice(monkeypatch):
    """Gives the error of importing `recviz.sparse` with no FBGEMM, on a machine so described."""

    def error(torch_version, installed=(), cuda_build=None, gpu=False):
        def version(name):
            if name not in installed:
                raise metadata.PackageNotFoundError(name)
            return installed[name]

        with monkeypatch.context() as patch, pytest.raises(ImportError) as info:
            patch.delitem(sys.modules, "recviz.sparse", raising=False)
            patch.setitem(sys.modules, "fbgemm_gpu", None)
            patch.setattr(torch, "__version__", torch_version)
            patch.setattr(torch.version, "cuda", cuda_build)
            patch.setattr(torch.cuda, "is_available", lambda: gpu)
            patch.setattr(metadata, "version", version)
            import_module("recviz.sparse")
        return str(info.value)

    return error


def test_a_matched_stack_is_imported():
    import_module("recviz.sparse")
    assert {"fbgemm_gpu", "torchrec"} <= sys.modules.keys()


@pytest.mark.parametrize("broken", ["fbgemm_gpu", "torchrec"])
@pytest.mark.parametrize("kind", [ModuleNotFoundError, OSError, AttributeError, RuntimeError])
def test_any_failure_to_load_becomes_an_import_error(monkeypatch, broken, kind):
    def find_spec(name, *where):
        if name == broken:
            raise kind("the original reason")

    import_module("recviz.sparse")
    for name in ("recviz.sparse", broken):
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=find_spec), *sys.meta_path])
    with pytest.raises(ImportError, match=f"`import {broken}` failed: the original reason") as info:
        import_module("recviz.sparse")
    assert type(info.value.__cause__) is kind


def test_a_library_that_does_not_load_names_the_build_to_install(tmp_path):
    (tmp_path / "fbgemm_gpu.py").write_text("import torch; torch.ops.load_library('absent.so')")
    code = "import recviz.sparse"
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
def test_the_build_follows_torch_and_the_gpu(advice, torch_version, cuda_build, gpu, wanted):
    *_, fbgemm, torchrec = commands(advice(torch_version, cuda_build=cuda_build, gpu=gpu))
    assert fbgemm.startswith(f'pip install "{wanted}"')
    assert torchrec == f'pip install --no-deps "torchrec=={wanted.split("==")[1]}"'


def test_releases_pair_as_fbgemm_itself_says(advice):
    from fbgemm_gpu import _fbgemm_torch_compat_table as table

    pairs = {release: version for release, version in table.items() if release.startswith("1.")}
    assert len(pairs) >= 9
    for release, version in pairs.items():
        assert commands(advice(f"{version}.0"))[0].startswith(
            f'pip install "fbgemm-gpu-cpu=={release}.*"'
        )


def test_both_builds_are_removed_before_one_is_installed(advice):
    installed = {"fbgemm-gpu-cpu": "1.8.0", "fbgemm-gpu": "1.9.0", "torchrec": "1.8.0"}
    text = advice("2.13.0+cpu", installed)
    assert "fbgemm-gpu-cpu 1.8.0, fbgemm-gpu 1.9.0, torchrec 1.8.0" in text
    assert commands(text)[0] == "pip uninstall -y fbgemm-gpu-cpu fbgemm-gpu"


def test_nothing_is_removed_when_nothing_is_installed(advice):
    text = advice("2.13.0+cpu")
    assert "neither FBGEMM nor TorchRec" in text
    assert "uninstall" not in text


@pytest.mark.parametrize(
    "version", ["2.4.1", "2.15.0.dev20260101+cpu", "2.13.0a0+git1234", "3.0.0"]
)
def test_an_unmatched_torch_is_offered_the_tested_set(version, advice):
    text = advice(version)
    assert f"No FBGEMM release is known to match torch {version}" in text
    assert commands(text)[0] == 'pip install "torch==2.13.*"'
    assert '"fbgemm-gpu-cpu==1.8.*"' in text


def test_the_advice_installs_what_no_deps_leaves_out(advice):
    required = {r for r in map(Requirement, metadata.requires("torchrec")) if r.marker is None}
    _pip, _install, _fbgemm, *others = commands(advice("2.13.0+cpu"))[0].split()
    advised = set(map(Requirement, others))
    assert required - advised == {Requirement("fbgemm-gpu")}
