"""What tests need and the public interface does not offer. Private names belong here alone.

Nothing of recviz is imported until it is asked for, so that test_gpu.py needs no polars.
"""

import signal
import threading
from dataclasses import replace
from pkgutil import resolve_name

_FAULTS = {
    "hook": "recviz.tracker._capture.Capture._copy",
    "counting": "recviz.tracker._counts.count",
    "drift": "recviz.model._weights.read_rows",
    "delta": "recviz.deltas._router.Router._add",
    "frame": "recviz.view._frame.pack",
}
_CALLS = {
    "look": "recviz.store._reader.locate",
    "load": "recviz.store._folder.read",
    "summary": "recviz.store._summary_file.read",
    "round of dedup": "recviz.sparse._variable._first_alike",
    "weights": "recviz.model._weights.read_rows",
}


def has_compiled_loops():
    return resolve_name("recviz._native.built")


def without_compiled_loops(monkeypatch):
    monkeypatch.setattr("recviz._native.built", False)


def never_copy_tables(monkeypatch):
    """Trackers attached from now on read each row at its first lookup, as in a vast table."""
    monkeypatch.setattr("recviz.tracker._plan.tables_to_copy", lambda sizes, room: set())


def plant_fault(monkeypatch, place):
    """Fail in `track`'s "hook", "counting", "drift" or "frame", or in a "delta" tracker."""

    def broken(*args, **options):
        raise ZeroDivisionError("planted")

    monkeypatch.setattr(_FAULTS[place], broken)


def interrupt_next_recording(monkeypatch):
    """Send one SIGINT from inside the recording of a call."""
    unsent = [signal.SIGINT]

    def interrupting(real):
        def call(*args):
            if unsent:
                signal.raise_signal(unsent.pop())
            return real(*args)

        return call

    # That lies between counting the call and reading its new rows, where a table is not copied.
    for name in (
        "recviz.tracker._initial_reader.InitialReader.send_rows",
        "recviz.model._events._GraphWatch.__init__",
    ):
        monkeypatch.setattr(name, interrupting(resolve_name(name)))


def hurry_log_writer(monkeypatch):
    """Write a log soon after each step, and soon after the last."""
    monkeypatch.setattr("recviz.tracker._log._GAP", 0.01)
    monkeypatch.setattr("recviz.tracker._log._REST", 0)
    monkeypatch.setattr("recviz.tracker._jobs._PAUSE", 0.05)


def write_log_nonstop(monkeypatch):
    """Write a log as often as possible, whatever that costs training."""
    monkeypatch.setattr("recviz.tracker._log._GAP", 0.001)
    monkeypatch.setattr("recviz.tracker._log._REST", 0)


def write_summaries_often(monkeypatch):
    """And rows only at the start and the end, and say soon that steps have stopped."""
    for name, value in {"_GAP": 0.2, "_REST": 1e6, "_LONGEST_REST": 1e6, "_HEARTBEAT": 1}.items():
        monkeypatch.setattr(f"recviz.tracker._log.{name}", value)


def notice_standstills_soon(monkeypatch):
    monkeypatch.setattr("recviz.store._states._QUIET_SECONDS", 0.5)


def take_every_log_for_large(monkeypatch):
    """It is opened by its summaries."""
    monkeypatch.setattr("recviz.store._reader._SMALL_BYTES", 0)


def summary_of(run):
    return run._summary


def with_status(summary, status):
    return replace(summary, ranks=tuple(replace(rank, status=status) for rank in summary.ranks))


def merge_only_chosen_tables(monkeypatch):
    monkeypatch.setattr("recviz.view._sources._CHEAP", -1)
    monkeypatch.setattr("recviz.view._sources._WHOLE_EVERY", 1e6)


def pass_small_blocks(monkeypatch):
    """Ranks hand each other a few rows at a time."""
    monkeypatch.setattr("recviz.deploy._ranks._BLOCK_BYTES", 128)


def give_cores(monkeypatch, spare):
    monkeypatch.setattr("recviz.count._counter.spare_cores", lambda: spare)


def never_pause(monkeypatch):
    """No gap between steps counts as a pause in training, however busy the machine."""
    monkeypatch.setattr("recviz.tracker._jobs._PAUSE", float("inf"))


def take_small_turns(monkeypatch):
    """Reading a small table for a dashboard's question takes several steps."""
    monkeypatch.setattr("recviz.tracker._jobs._TURN", 0)
    monkeypatch.setattr("recviz.model._weights._BLOCK", 512)


def hurry_followers(monkeypatch):
    monkeypatch.setattr("recviz.view._sources._SOON", 0.02)
    monkeypatch.setattr("recviz.view._sources._LATER", 0.02)


def followed_folders():
    followed = resolve_name("recviz.view._dashboard.followed")
    return sorted(path.name for path, feed in followed.items() if feed.is_following)


def lose_patience_with_ranks(monkeypatch):
    """Every rank that is still running counts as stale."""
    monkeypatch.setattr("recviz.store._states._STALE_SECONDS", -1e6)


def before_counting(monkeypatch, action):
    """Call `action(ids)` with the number of ids, whenever some are about to be counted."""
    real = resolve_name(_FAULTS["counting"])

    def count(tables, ids, pieces):
        action(int((pieces[:, 2] - pieces[:, 1]).sum()))
        real(tables, ids, pieces)

    monkeypatch.setattr(_FAULTS["counting"], count)


def shorten_delta_queue(monkeypatch):
    """A delta tracker merges the ids that wait after every few hundred."""
    monkeypatch.setattr("recviz.deltas._windows._QUEUE_BYTES", 5000)


def rows_without_polars(tracker):
    """The first table's lines in a snapshot, as arrays."""
    return tracker._live.snapshot().tables[0].row_stats


def in_row_sample(rows, share):
    """Which of these rows are in the uniform sample of a table whose `row_sample` is `share`."""
    return resolve_name("recviz.count._samplers.in_sample")(rows, round(1 / share).bit_length() - 1)


def kinds_of_finding():
    return resolve_name("recviz._names.KINDS")


def weaken_bag_hash(monkeypatch, mask):
    """`dedup` hashes bags to the bits of `mask` alone, so that they collide."""
    monkeypatch.setattr("recviz.sparse._variable._mix", lambda x: x.bitwise_and_(mask))


def note_calls(monkeypatch, what, then=lambda: None):
    """A list that gains the calling thread at each of `_CALLS[what]`, after which `then` runs."""
    real, threads = resolve_name(_CALLS[what]), []

    def noting(*args):
        threads.append(threading.current_thread())
        result = real(*args)
        then()
        return result

    monkeypatch.setattr(_CALLS[what], noting)
    return threads


def compare_in_small_chunks(monkeypatch):
    monkeypatch.setattr("recviz.offline._table_diff._CHUNK", 256)


def overtaken():
    """What a question about rows raises if the tracker is reset meanwhile."""
    return resolve_name("recviz.tracker._owner.Closed")


def lose_patience(monkeypatch):
    """With a device that delivers nothing, and a log directory that does not answer."""
    monkeypatch.setattr("recviz.tracker._owner._DEVICE_PATIENCE", 0.2)
    monkeypatch.setattr("recviz.tracker._log._DOUBT", 0.2)
