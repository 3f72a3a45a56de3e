"""Checks torch and imports TorchRec, or says which builds would work."""

from __future__ import annotations

import re
from importlib import import_module, metadata

_OLDEST_TORCH = (2, 7)
_CPU_BUILD = "fbgemm-gpu-cpu"
_CUDA_BUILD = "fbgemm-gpu"
# FBGEMM's libraries link against one minor release of torch: 1.0 against 2.5, 1.8 against 2.13.
_FIRST_TORCH_MINOR = 5
# What TorchRec requires besides the CUDA FBGEMM, which must stay out of a CPU environment.
# iopath is optional from 1.8 on, but the advice also covers earlier releases.
TORCHREC_REQUIRES = "iopath pyre-extensions tensordict torchmetrics==1.0.3 tqdm"


def require_torch() -> None:
    """Raises ImportError if the installed torch is too old."""
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        raise ImportError(
            "recviz needs torch {}.{} or newer to attach to a model, and this is torch {}. Upgrade "
            "torch; saved runs and logs open without it.".format(*_OLDEST_TORCH, torch.__version__)
        )


def require_torchrec() -> None:
    """Import `fbgemm_gpu` and `torchrec`.

    Raises ImportError, with the commands that repair the environment, if either is absent or
    does not match the installed torch.
    """
    import torch

    for name in ("fbgemm_gpu", "torchrec"):
        try:
            import_module(name)
        # A wrong FBGEMM build raises OSError. A TorchRec newer than its FBGEMM asks for
        # operators that do not exist, which torch reports as either of the last two.
        except (ImportError, OSError, AttributeError, RuntimeError) as error:
            cuda = torch.version.cuda is not None and torch.cuda.is_available()
            raise ImportError(
                f"This part of recviz needs TorchRec, but `import {name}` failed: {error}\n"
                + _advice(str(torch.__version__), cuda, _installed()),
                name=name,
            ) from error


def _installed() -> dict[str, str]:
    versions = {}
    for name in (_CPU_BUILD, _CUDA_BUILD, "torchrec"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def matching_release(torch_version: str) -> str | None:
    """The FBGEMM and TorchRec release, such as "1.8", made for this torch; None if unknown."""
    match = re.fullmatch(r"2\.(\d+)\.\d+(\+.*)?", torch_version)
    if match is None or int(match[1]) < _FIRST_TORCH_MINOR:
        return None
    return f"1.{int(match[1]) - _FIRST_TORCH_MINOR}"


def _advice(torch_version: str, cuda: bool, installed: dict[str, str]) -> str:
    build = _CUDA_BUILD if cuda else _CPU_BUILD
    device = "with a CUDA GPU" if cuda else "without a usable CUDA GPU"
    found = ", ".join(f"{name} {version}" for name, version in installed.items())
    lines = [f"Installed: {found or 'neither FBGEMM nor TorchRec'}."]

    release = matching_release(torch_version)
    if release is None:
        release = "1.8"
        lines.append(
            f"No FBGEMM release is known to match torch {torch_version}. "
            f"torch 2.13 {device} needs {build} {release}:"
        )
        commands = ['pip install "torch==2.13.*"']
    else:
        lines.append(f"torch {torch_version} {device} needs {build} {release}:")
        commands = []

    # The two builds own the same files, so removing only the wrong one breaks the other.
    if builds := [name for name in (_CPU_BUILD, _CUDA_BUILD) if name in installed]:
        commands.append(f"pip uninstall -y {' '.join(builds)}")
    commands.append(f'pip install "{build}=={release}.*" {TORCHREC_REQUIRES}')
    commands.append(f'pip install --no-deps "torchrec=={release}.*"')
    lines += [f"    {command}" for command in commands]
    lines.append("Then restart Python. FBGEMM has wheels for Linux only.")
    return "\n".join(lines)
