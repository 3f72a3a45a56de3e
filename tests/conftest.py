import gc
import os
import signal

import hosts
import pytest
import switches
import torch
import torch.distributed as dist


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """test_gpu.py cannot mark its own tests, since it must run without pytest."""
    for item in items:
        if getattr(getattr(item, "cls", None), "device", None) == "cuda":
            item.add_marker(pytest.mark.gpu)


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    """Each full collection would otherwise go through all that importing has made."""
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def threads(request):
    """Two test processes fill two cores. Only a stream's own work goes by torch's threads."""
    torch.set_num_threads(2 if "stream" in request.module.__name__ else 1)


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A background job inherits an ignored Ctrl-C, which the tests of interrupts need."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    """A process group of this process alone, which sharded modules need."""
    rendezvous = tmp_path_factory.mktemp("group") / "store"
    dist.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=0, world_size=1)
    yield
    gc.collect()  # A group that models still refer to keeps threads, which can abort the exit.
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def chromium():
    from playwright import sync_api

    with sync_api.sync_playwright() as playwright, hosts.launch(playwright) as browser:
        yield browser


@pytest.fixture(scope="module")
def open_notebook(chromium, tmp_path_factory):
    with hosts.jupyter(chromium, tmp_path_factory.mktemp("lab")) as opener:
        yield opener


@pytest.fixture
def compiled():
    if not switches.has_compiled_loops():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("The compiled loops are not built. Install a C compiler, and then recviz again.")


@pytest.fixture(params=["compiled", "numpy"])
def loops(request, monkeypatch):
    """Both ways of counting. The second is that of an install with no compiler."""
    if request.param == "compiled":
        request.getfixturevalue("compiled")
    else:
        switches.without_compiled_loops(monkeypatch)
