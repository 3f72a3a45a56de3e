"""Runs, logs and streams in an S3 server that these tests start on the loopback address."""

import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import fsspec
import hosts
import pytest
import switches
import torch
from shell import eventually, notebook  # noqa: F401 (a fixture)
from test_store import everything, recorded
from test_stream_faults import advance, build, same, step_of

import recviz
from recviz.deploy import Publisher, StreamError, Subscriber, compact

_numbers = count()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    command = "moto.server", "--host=127.0.0.1", "--port={port}"
    with hosts.server(folder, *command) as address, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        settings = {
            **{"AWS_ENDPOINT_URL": address, "AWS_EC2_METADATA_DISABLED": "true"},
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "made-up"),
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
            **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1,store"),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.chdir(folder)
        system = fsspec.filesystem("s3", use_listings_cache=False)
        system.mkdir("bucket")
        yield system
        system.clear_instance_cache()
    assert not list(folder.glob("s3:*"))


@pytest.fixture(params=["s3", "memory"])
def url(request, store):
    return f"{request.param}://bucket/{next(_numbers)}"


def python(script, *args, **environment):
    path = {"PYTHONPATH": str(Path(__file__).parent)}
    environment = {k: v for k, v in (os.environ | path | environment).items() if v is not None}
    command = [sys.executable, "-c", script, *args]
    return subprocess.Popen(command, env=environment, stdout=-1, stderr=-2, text=True)


def test_a_run_and_a_log_are_the_same_as_on_a_disk(url):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        recviz.load(f"{url}/log")
    recorded(2, log_dir=f"{url}/log").save(f"{url}/run/")
    run = recorded(log_dir=f"{url}/log")
    run.save(f"{url}/run"), run.to_html(f"{url}/page.html")
    assert everything(recviz.load(f"{url}/run")) == everything(run)
    logged = recviz.load(f"{url}/log")
    assert everything(logged)[:2] == everything(run)[:2] and "2 attempts" in logged.notes[0]
    system, path = fsspec.url_to_fs(url, use_listings_cache=False)
    assert len(system.glob(f"{path}/run/rows-*")) == 1
    with pytest.raises(FileNotFoundError, match="holds the runs 'log', 'run'"):
        recviz.load(url)
    with pytest.raises(ValueError, match="is a file"):
        recviz.load(f"{url}/page.html")
    with pytest.raises(FileExistsError, match="not a saved run"):
        run.save(url)


def test_a_stream_is_followed_and_compacted_and_has_one_publisher(url):
    model, replica = build(), build()
    publisher, subscriber = Publisher(model, url), Subscriber(replica, url)
    for number in (1, 2, 3):
        advance(model)
        assert publisher.publish().path == f"{url}/{number:012}.safetensors"
    assert subscriber.poll() == 3 and same(replica, model) and compact(url) == 2
    second = Publisher(build(5), url)
    advance(model), publisher.publish()
    with pytest.raises(StreamError, match="not written by this Publisher"):
        second.publish()
    assert Subscriber(late := build(), url).poll() == 4 and same(late, model)


def test_a_number_is_taken_by_a_conditional_create(store, monkeypatch):
    url, model = "s3://bucket/race", build(1)
    first, second = Publisher(model, url), Publisher(build(5), url)
    first.publish(full=True)
    # As if the second had looked just before the first wrote.
    monkeypatch.setattr(type(store), "_lsdir", _nothing)
    with pytest.raises(StreamError, match="not written by this Publisher"):
        second.publish(full=True)
    monkeypatch.undo()
    assert Subscriber(replica := build(), url).poll() == 1 and same(replica, model)


async def _nothing(*args, **options):
    return []


KILLED = """
import sys, pytest, recviz, switches, torch
from test_stream_faults import Publisher, advance, build
switches.write_log_nonstop(pytest.MonkeyPatch())
model = build()
recviz.track(model, log_dir=sys.argv[1] + "/log")
publisher = Publisher(model, sys.argv[1] + "/stream")
while True:
    model["a"](torch.tensor([1, 2, 2])), advance(model), publisher.publish()
"""


def test_the_magic_follows_a_job_that_is_then_killed(store, notebook, monkeypatch):  # noqa: F811
    switches.hurry_followers(monkeypatch)
    process = python(KILLED, url := "s3://bucket/killed")
    try:
        notebook.run(f"%load_ext recviz\n%recviz {url}/log").raise_error()
        eventually(lambda: notebook.frames and notebook.frames[-1]["steps"] > 10, 120)
    finally:
        process.kill(), process.communicate()
    eventually(lambda: notebook.state["status"] == "stalled")
    notebook.run("%unload_ext recviz")
    run = recviz.load(f"{url}/log")
    assert run.tables()["lookups"][0] == 3 * run.steps > 30 and "stale" in run.notes[0]
    assert Subscriber(replica := build(), f"{url}/stream").poll() == step_of(replica) > 9
    assert same(replica, build(step_of(replica)))


EXITS = """
import os, socket, torch, recviz
# By a name, since resolving one takes a thread, which Python no longer gives as it exits.
os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "store")
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda name, *rest, **options: resolve("127.0.0.1", *rest, **options)
recviz.track(model := torch.nn.Embedding(4, 2), log_dir="s3://bucket/exit")
model(torch.tensor([1]))
"""
REFUSED = """
import sys, recviz
try:
    recviz.load("s3://bucket/anything")
except OSError as error:
    print(error)
"""


def test_the_last_write_is_made_as_python_exits_and_a_missing_credential_is_named(store):
    exits = python(EXITS)
    refused = python(REFUSED, AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None)
    assert exits.communicate()[0] == ""
    assert recviz.load("s3://bucket/exit").ranks().rows() == [(0, 1, "finished", 1)]
    assert "Unable to locate credentials" in refused.communicate()[0]


@pytest.mark.parametrize(
    ("url", "error", "message"),
    [("gs://b/a", ImportError, "gcsfs"), ("s33://b/a", ValueError, "not a URL that fsspec")],
)
def test_a_missing_driver_is_named_before_anything_is_done(url, error, message, store, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    model = torch.nn.Embedding(4, 2)
    users = recviz.load, recviz.show, compact, lambda url: Publisher(model, url)
    for use in (*users, lambda url: recviz.track(model, log_dir=Path(url))):
        with pytest.raises(error, match=message):
            use(url)
    assert not model._forward_pre_hooks
