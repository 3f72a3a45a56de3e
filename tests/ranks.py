"""Runs a function or a script on several gloo ranks, over loopback.

Starting ranks costs seconds, so put many checks in one launch. With `each`, one failing check
does not hide the others:

    def work(folder):
        return ranks.each({"table": partial(check, "table"), "row": partial(check, "row")})

    results = ranks.run(work, tmp_path)    # what each rank returned
    ranks.outcome(results, "row")          # that check's value on each rank; fails if it raised
"""

import gc
import inspect
import os
import pickle
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from pathlib import Path

PATIENCE = 600


def run(target, *args, ranks=2):
    """Call a module-level function, or run the script at a path, inside a process group.

    Returns each rank's result. A script gets `args` as its command line.
    """
    script = not callable(target)
    path = Path(target if script else inspect.getfile(target)).resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(
            pickle.dumps((path, None if script else target.__name__, args))
        )
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
            **{"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)},
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            "OMP_NUM_THREADS": "1",
        }
        subprocess.run([sys.executable, __file__, name], env=environment, check=True)
        codes = pickle.loads((folder / "codes").read_bytes())
        assert codes == [0] * ranks, "\n".join(
            f"--- rank {rank}, exit status {code}\n{(folder / f'{rank}.log').read_text()[-6000:]}"
            for rank, code in enumerate(codes)
        )
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(ranks)]


def each(checks):
    """Call every function of a dict, keeping its value or its traceback."""
    results = {}
    for name, check in checks.items():
        try:
            results[name] = (check(), None)
        except BaseException:  # What `pytest.raises` raises is no Exception.
            results[name] = (None, traceback.format_exc())
            print(results[name][1], flush=True)
    return results


def outcome(results, name):
    """Each rank's value for one check of `each`."""
    failures = [f"rank {rank}: {r[name][1]}" for rank, r in enumerate(results) if r[name][1]]
    assert not failures, "\n".join(failures)
    return [result[name][0] for result in results]


def leave():
    """End this rank's process group, and fail if gloo's threads outlive it.

    They stop when the group is freed, which `destroy_process_group` does only if nothing else
    refers to it. A thread that is left may still have a finished collective's tensors to release.
    That takes the GIL, and asking for the GIL while Python exits aborts the process.
    """
    import torch.distributed as dist
    from torchrec.distributed import comm

    dist.barrier()
    comm._INTRA_PG = comm._CROSS_PG = None  # TorchRec keeps the groups of table-row-wise sharding.
    for mesh in [each for each in gc.get_objects() if type(each) is dist.DeviceMesh]:
        vars(mesh).get("_pg_registry", {}).clear()  # DTensor's caches keep every mesh.
    gc.collect()  # Sharded models refer to the group, and lie in reference cycles.
    dist.destroy_process_group()
    deadline = time.monotonic() + 5  # Linux lists a thread for a moment after it is joined.
    while threads := _gloo_threads():
        assert time.monotonic() < deadline, (
            f"{threads} still run, so this rank could abort as it exits. Something refers to the "
            "process group: a model in a global or a cache, or a default argument of a module "
            "imported after init_process_group."
        )
        time.sleep(0.01)


def _gloo_threads():
    """Their names. Finds none where there is no /proc."""
    names = []
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            names.append((thread / "comm").read_text().strip())
    return [name for name in names if "gloo" in name]


def _launch(folder, ranks):
    """Import once for all ranks, and fork them. Each then runs on to Python's own exit."""
    gc.disable()
    # Imported later, torch's would keep the group: they have `group.WORLD` as a default argument.
    for module in ("torch.distributed.nn.functional", "torch.distributed.optim", "torchrec"):
        import_module(module)
    gc.freeze()
    gc.enable()
    running, codes, deadline = {}, [None] * ranks, time.monotonic() + PATIENCE
    for rank in range(ranks):
        if not (child := os.fork()):
            return _be_a_rank(folder, rank, ranks)
        running[child] = rank
    # A rank that fails leaves the others waiting in a collective.
    while running and not any(codes) and time.monotonic() < deadline:
        time.sleep(0.05)
        child, status = os.waitpid(-1, os.WNOHANG)
        if child:
            codes[running.pop(child)] = os.waitstatus_to_exitcode(status)
    for child in running:
        os.kill(child, signal.SIGKILL)
    (folder / "codes").write_bytes(pickle.dumps(codes))


def _be_a_rank(folder, rank, ranks):
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    path, function, args = pickle.loads((folder / "job").read_bytes())
    sys.path.insert(0, str(path.parent))
    work = function and getattr(import_module(path.stem), function)
    store, timeout = (folder / "store").as_uri(), timedelta(seconds=PATIENCE / 4)
    dist.init_process_group("gloo", store, timeout, world_size=ranks, rank=rank)
    result = None
    if work:
        result = work(*args)
    else:
        sys.argv = [str(path), *map(str, args)]
        runpy.run_path(str(path), run_name="__main__")
    (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
    leave()


if __name__ == "__main__":
    _launch(Path(sys.argv[1]), int(os.environ["WORLD_SIZE"]))
