"""A real IPython shell whose messages are recorded, and decoded as a browser would decode them."""

import json
import re
import sys
import threading
import time
import zlib
from base64 import b64decode
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import comm
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

SETUP = """
import recviz, torch
model = torch.nn.Embedding(10, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.tensor([3])).sum().backward()
        optimizer.step()

tracker = recviz.track(model)
"""


def _part(raw):
    end = 4 + int.from_bytes(raw[:4], "little")

    def counts(value):
        if "$counts" not in value:
            return value
        offset, length, depth = value["$counts"]
        planes = raw[end + offset : end + offset + length * depth]
        return [int.from_bytes(planes[i::length], "little") for i in range(length)]

    return json.loads(raw[4:end], object_hook=counts, parse_constant=pytest.fail)


def decode(data):
    """The overview, with its size as `bytes`, and `detail` on the tables that come with one."""
    parts, size = [], len(data)
    while data:
        end = 4 + int.from_bytes(data[:4], "little")
        parts.append(_part(zlib.decompress(data[4:end])))
        data = data[end:]
    for detail in parts[1:]:
        parts[0]["tables"][detail["table"]]["detail"] = detail
    return parts[0] | {"bytes": size}


def frame_of(run):
    """The frame in the run's HTML file."""
    with TemporaryDirectory() as folder:
        run.to_html(page := Path(folder, "run.html"))
        return decode(b64decode(re.search('id="frame">([^<]*)', page.read_text())[1]))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def views(notebook):
    return sum("application/vnd.jupyter.widget-view+json" in o["data"] for o in notebook.outputs)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """`frames`, `answers` and `outputs` are what a browser would have received.

    `senders` are the frames' threads. `send` is the browser's message to the dashboard that was
    opened last.
    """
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"hist_file": ":memory:"}}))
    shell.kernel = object()
    shell.display_formatter.active_types = shell.display_formatter.format_types
    shell.display_formatter.ipython_display_formatter.enabled = True
    seen = SimpleNamespace(shell=shell, frames=[], times=[], answers=[], outputs=[], state={})
    seen.senders = []

    class Recorder(comm.DummyComm):
        def publish_msg(self, msg_type, data=None, metadata=None, buffers=None, **keys):
            if msg_type == "comm_open" and "status" in data["state"]:
                seen.send = lambda content: self.handle_msg(
                    {"content": {"data": {"method": "custom", "content": content}}, "buffers": []}
                )
            if msg_type == "comm_msg" and data.get("buffer_paths") == [["frame"]]:
                seen.times.append(time.monotonic())
                seen.senders.append(threading.current_thread())
                seen.frames.append(decode(bytes(buffers[0])))
            if data.get("method") == "custom":
                seen.answers.append(json.loads(json.dumps(data["content"], allow_nan=False)))
            seen.state |= data.get("state", {})

    monkeypatch.setattr(comm, "create_comm", Recorder)
    monkeypatch.setattr(shell.display_pub, "publish", lambda **output: seen.outputs.append(output))
    seen.run = lambda cell: shell.run_cell(cell, store_history=True)
    seen.run(SETUP).raise_error()
    yield seen
    seen.run("tracker.detach()")
    InteractiveShell.clear_instance()
