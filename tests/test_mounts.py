"""Network mounts, as stand-ins that fail as they do, and several processes in one folder."""

import errno
import multiprocessing
import os
import time
from contextlib import suppress
from pathlib import Path

import pytest
import simulated
import torch
from test_stream_faults import advance, build, same, stream
from torch import nn

import recviz
from recviz.deploy import Publisher, Subscriber, compact


def tracked(steps, **options):
    with recviz.track(model := nn.Embedding(1000, 4), **options) as tracker:
        for _ in range(steps):
            model(torch.randint(1000, (64,)))
    return tracker.snapshot()


def refuse(code):
    def refusing(*args, **options):
        raise OSError(code, os.strerror(code))

    return refusing


def test_a_stale_handle_at_any_file_is_tried_again(tmp_path, monkeypatch):
    tracked(3, log_dir=tmp_path / "log")
    model, publisher, _ = stream(tmp_path / "stream", 2)
    failed = set()

    def once_each(real):
        def call(path, *args, **options):
            if Path(path).is_relative_to(tmp_path) and path not in failed:
                failed.add(path), refuse(errno.ESTALE)()
            return real(path, *args, **options)

        return call

    monkeypatch.setattr(Path, "open", once_each(Path.open))
    monkeypatch.setattr(os, "scandir", once_each(os.scandir))
    recviz.load(tmp_path / "log").save(tmp_path / "run")
    advance(model), publisher.publish()
    assert Subscriber(replica := build(), tmp_path / "stream").poll() == 3 and same(replica, model)
    assert recviz.load(tmp_path / "run").steps == 3 and len(failed) > 20


def test_a_link_that_is_sent_twice_is_no_second_publisher(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    model, _, paths = stream(tmp_path, 2)
    assert Subscriber(replica := build(), tmp_path).poll() == 2 and same(replica, model)
    assert sorted(tmp_path.iterdir()) == paths


def test_a_mount_with_no_rename_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", refuse(errno.ENOSYS))
    monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    with pytest.warns(recviz.RecvizWarning, match="does not allow renaming"):
        run = tracked(1, log_dir=tmp_path / "log")
    for write in (lambda: run.save(tmp_path / "run"), lambda: stream(tmp_path / "stream", 1)):
        with pytest.raises(OSError, match=r"does not allow renaming.*bucket's URL"):
            write()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_listing_that_is_a_minute_old_does_not_stall_a_job(tmp_path, monkeypatch):
    with recviz.track(nn.Embedding(4, 2), log_dir=tmp_path):
        while not list(tmp_path.rglob("summary-*")):
            time.sleep(0.01)
        # The last heartbeat that the cache has was half a minute old when it was cached.
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time(): now + 30 + 60)  # noqa: B008
            assert recviz.load(tmp_path).ranks()["status"].to_list() == ["running"]


def _save_each(run, folder, gate):
    for index in range(20):
        gate.wait()
        run.save(folder / str(index))


def test_processes_that_save_to_one_folder_leave_one_of_their_runs(tmp_path):
    runs, context = [tracked(5), tracked(9), tracked(9)], multiprocessing.get_context("fork")
    for index in range(10):
        runs[1].save(tmp_path / str(index))
    gate = context.Barrier(3, timeout=60)
    savers = [context.Process(target=_save_each, args=(run, tmp_path, gate)) for run in runs]
    [saver.start() for saver in savers], [saver.join() for saver in savers]
    assert [saver.exitcode for saver in savers] == [0, 0, 0]
    for folder in tmp_path.iterdir():
        assert any(recviz.load(folder).rows("embedding").equals(r.rows("embedding")) for r in runs)


def test_a_killed_saves_files_go_once_they_are_old(tmp_path):
    for began in (time.time() - 7200, time.time()):
        (tmp_path / f"rows-{'0' * 16}_{began:.0f}abcdef.parquet").touch()
    tracked(1).save(tmp_path)
    assert len(list(tmp_path.glob(f"rows-{'0' * 16}*"))) == 1


def test_a_log_and_a_saved_run_in_one_folder_name_each_other(tmp_path):
    tracked(1).save(tmp_path)
    tracked(2, log_dir=tmp_path)
    assert (run := recviz.load(tmp_path)).steps == 2 and "open run.json" in run.notes[0]
    assert recviz.load(tmp_path / "run.json").steps == 1
    tracked(50).save(tmp_path)
    assert (run := recviz.load(tmp_path)).steps == 50 and "open attempt-0001" in run.notes[0]


def test_no_flipped_bit_of_a_manifest_changes_a_run(tmp_path):
    (run := simulated.run(2)).save(tmp_path)
    original = (tmp_path / "run.json").read_bytes()
    for at, byte in enumerate(original):
        (tmp_path / "run.json").write_bytes(original[:at] + bytes([byte ^ 4]) + original[at + 1 :])
        with suppress(ValueError):
            assert repr(recviz.load(tmp_path)) == repr(run)
            assert b'"checksum' in original[at - 9 : at + 9] or byte in b"0123456789"


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize("field", [b'stream\\":\\"', b'rows\\":', b'after\\":\\"'])
def test_a_full_update_mends_a_flipped_bit_in_a_header(field, index, restart, tmp_path):
    model, publisher, paths = stream(tmp_path, 3)
    data = bytearray(paths[index].read_bytes())
    data[data.index(field) + len(field) + 1] ^= 1
    paths[index].write_bytes(data)
    (Publisher(model, tmp_path) if restart else publisher).publish(full=True)
    assert Subscriber(replica := build(), tmp_path).poll() == 4 and same(replica, model)
    assert compact(tmp_path) == 3


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path)), monkeypatch.chdir(tmp_path)
    model, _, paths = stream("~/updates", 2)
    assert Subscriber(replica := build(), "~/updates").poll() == 2 and same(replica, model)
    assert compact("~/updates") == 1 and list(tmp_path.rglob("*.safetensors")) == paths[1:]
    assert paths[1].parent == tmp_path / "updates"
