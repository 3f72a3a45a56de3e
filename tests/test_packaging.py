"""What an install contains, what it requires, and what the repository tells people to type."""

import json
import re
import shutil
import subprocess
import sys
import textwrap
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import recviz

ROOT = Path(__file__).parents[1]
# Builds use this environment's setuptools and install nothing else, so no test needs the network.
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def run(*command, cwd):
    done = subprocess.run([str(part) for part in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(code, cwd):
    """Run code in a new interpreter, which looks for packages in `cwd` first."""
    return run(sys.executable, "-c", textwrap.dedent(code), cwd=cwd)


def project_files():
    """The files that are committed or could be, relative to the root."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return [Path(name) for name in listing.split("\0") if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, with a subpackage that no configuration mentions."""
    repo = tmp_path_factory.mktemp("source")
    for name in project_files():
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repo / name)
    (repo / "recviz/tracker/_unlisted").mkdir()
    (repo / "recviz/tracker/_unlisted/__init__.py").touch()
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    run("git", "init", cwd=repo)
    run("git", "add", ".", cwd=repo)
    run("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "-m", "Copy", cwd=repo)
    return repo


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built by way of the sdist, so that a file missing from either is noticed."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, cwd=source)
    (path,) = dist.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def distribution(wheel):
    name = f"recviz_jupyter-{recviz.__version__}.dist-info/"
    return metadata.PathDistribution(zipfile.Path(wheel, name))


@pytest.fixture(scope="module", params=["wheel", "git"])
def site(request, source, wheel, tmp_path_factory):
    """A directory outside the checkout into which pip has installed recviz."""
    target = tmp_path_factory.mktemp("site")
    origin = wheel if request.param == "wheel" else f"git+{source.as_uri()}"
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", target, origin, cwd=target)
    return target


def requirements(distribution, extra):
    """What an extra adds, or with None what every install requires, by canonical name."""
    marker = None if extra is None else f'extra == "{extra}"'
    return {
        canonicalize_name(requirement.name): requirement.specifier
        for requirement in map(Requirement, distribution.requires)
        if (requirement.marker and str(requirement.marker)) == marker
    }


def test_an_install_holds_every_source_file_and_only_under_recviz(source, site):
    homes = {"recviz": Path("recviz"), "ext": Path("recviz/_ext")}
    expected = {
        home / path.relative_to(source / folder)
        for folder, home in homes.items()
        for path in (source / folder).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    installed = {
        path.relative_to(site)
        for path in site.rglob("*")
        if path.is_file() and path.suffix != ".pyc" and ".dist-info/" not in path.as_posix()
    }
    assert installed == expected | {Path("recviz/_native/_loops.abi3.so"), Path("bin/recviz")}
    assert Path("recviz/py.typed") in installed
    assert {".js", ".css"} <= {path.suffix for path in installed}


def test_an_install_has_the_command(site, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site))
    (tmp_path / "log.csv").write_text("a\n007\n")
    words = "profile", "log.csv", "--features", "a", "--html", "run.html"
    assert "1 step, 1 table" in run(site / "bin/recviz", *words, cwd=tmp_path)
    (tmp_path / "where.py").write_text("import sys; print(sys.modules['recviz._cli'].__file__)")
    assert run(site / "bin/recviz", "run", "where.py", cwd=tmp_path).startswith(str(site))


def test_an_install_needs_no_compiler(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    origin = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", ".", origin, cwd=tmp_path)
    output = python(
        """
        import torch, recviz
        from recviz._native import built

        model = torch.nn.Embedding(10, 4)
        tracker = recviz.track(model)
        model(torch.tensor([3, 3, 7]))
        print(built, tracker.snapshot().rows("embedding").select("row", "count").rows())
        """,
        cwd=tmp_path,
    )
    assert output == "False [(3, 2), (7, 1)]\n"


def test_an_install_runs_the_magic_without_the_checkout_or_torchrec(site):
    output = python(
        """
        import sys
        from importlib import resources
        from pathlib import Path

        class WithoutTorchRec:
            def find_spec(self, name, path, target=None):
                if name in ("fbgemm_gpu", "torchrec"):
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)

        sys.meta_path.insert(0, WithoutTorchRec())

        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        for cell in [
            "import torch; model = torch.nn.Embedding(10, 4)",
            "%load_ext recviz",
            "%recviz model -o tracker",
            "_ = model(torch.tensor([3, 3, 7]))",
        ]:
            shell.run_cell(cell).raise_error()
        print(shell.user_ns["tracker"].snapshot().rows("embedding").select("row", "count").rows())

        # The editable install must not have supplied anything that this one lacks.
        homes = [m.__file__ for name, m in sys.modules.items() if name.split(".")[0] == "recviz"]
        for home in [*homes, resources.files("recviz._ext")]:
            assert Path(home).is_relative_to(Path.cwd()), home
        """,
        cwd=site,
    )
    assert "[(3, 2), (7, 1)]" in output


def test_importing_recviz_loads_no_other_package(tmp_path):
    output = python(
        """
        import sys

        before = set(sys.modules)
        import recviz

        print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
        """,
        cwd=tmp_path,
    )
    assert output.strip() == "{'recviz'}"


def test_core_requirements_leave_a_torchrec_environment_alone(distribution):
    core = requirements(distribution, None)
    assert not core["torch"]
    assert not [name for name in core if name.startswith(("fbgemm", "torchrec"))]


def test_the_cuda_extra_is_a_matched_set(distribution):
    cuda = {name: str(spec) for name, spec in requirements(distribution, "cuda").items()}
    assert cuda == {"torch": "==2.13.*", "fbgemm-gpu": "==1.8.0", "torchrec": "==1.8.0"}


def test_the_cpu_extra_gives_torchrec_all_it_needs_but_the_cuda_fbgemm(distribution):
    cpu = requirements(distribution, "cpu")
    needed = requirements(metadata.distribution("torchrec"), None)
    del needed["fbgemm-gpu"]
    assert needed.items() <= cpu.items()
    assert "fbgemm-gpu-cpu" in cpu
    assert not {"fbgemm-gpu", "torchrec"} & cpu.keys()


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13"])
def test_every_requirement_has_a_pin_that_satisfies_it(distribution, version):
    environment = {"python_version": version, "python_full_version": f"{version}.9"}
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {
        pin.name: str(pin.specifier).removeprefix("==")
        for pin in (Requirement(line) for line in lines if not line.startswith("#"))
        if pin.marker is None or pin.marker.evaluate(environment)
    }
    for requirement in map(Requirement, distribution.requires):
        pin = pins.get(canonicalize_name(requirement.name))
        assert pin and pin in requirement.specifier, f"run `make pins` for {requirement}"


def test_nothing_tells_people_to_install_the_unrelated_package():
    command = re.compile(rb"""pip3? install\s+(-\S+\s+)*\\?["']?recviz(?![-\w/])""")
    assert command.search(b"pip install -U " + b"'recviz[cpu]'")
    assert [name for name in project_files() if command.search((ROOT / name).read_bytes())] == []


def test_notebooks_are_committed_executed_and_without_widget_state():
    paths = sorted((ROOT / "notebooks").glob("*.ipynb"))
    assert ROOT / "notebooks/01_quickstart.ipynb" in paths
    for path in paths:
        notebook = json.loads(path.read_text(encoding="utf-8"))
        counts = [c["execution_count"] for c in notebook["cells"] if c["cell_type"] == "code"]
        # nbval passes a cell that was never executed without comparing anything.
        assert counts and None not in counts, f"run `make execute-notebooks` for {path.name}"
        assert "widgets" not in notebook["metadata"], path.name


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_shows_its_pictures_with_no_kernel_and_no_script(path):
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        kinds = [kind for output in cell.get("outputs", ()) for kind in output.get("data", ())]
        scripted = [kind for kind in kinds if kind.startswith("application/")]
        assert kinds.count("image/png") >= len(scripted), "".join(cell["source"])
