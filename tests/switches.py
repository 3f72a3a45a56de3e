"""What tests need and the public interface does not offer. Private names belong here alone.

Nothing of recviz is imported until it is asked for, so that test_gpu.py needs no polars.
"""

import signal
from pkgutil import resolve_name

_FAULTS = {
    "hook": "recviz.capture._buffer.IdBuffer.append",
    "counting": "recviz.count._counter.Counter.count",
    "drift": "recviz.capture._starts._read",
    "delta": "recviz.deltas._windows.IdWindow.add",
}


def has_compiled_loops():
    return resolve_name("recviz._native.built")


def without_compiled_loops(monkeypatch):
    monkeypatch.setattr("recviz._native.built", False)


def never_copy_tables(monkeypatch):
    """Trackers attached from now on read each row at its first lookup, as in a vast table."""
    monkeypatch.setattr("recviz.capture._budget.Budget.plan_copies", lambda self, sizes: set())


def plant_fault(monkeypatch, place):
    """Fail in `track`'s "hook", "counting" or "drift", or in a "delta" tracker's recording."""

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

    # The first lies between giving new rows their slots and filling those.
    for name in ("recviz.model._first_values.as_array", _FAULTS["hook"]):
        monkeypatch.setattr(name, interrupting(resolve_name(name)))


def hurry_log_writer(monkeypatch):
    """Write a log soon after each step, and soon after the last."""
    monkeypatch.setattr("recviz.capture._writer._GAP", 0.01)
    monkeypatch.setattr("recviz.capture._writer._REST", 0)
    monkeypatch.setattr("recviz.capture._recorder._PAUSE", 0.05)


def write_log_nonstop(monkeypatch):
    """Write a log as often as possible, whatever that costs training."""
    monkeypatch.setattr("recviz.capture._writer._GAP", 0.001)
    monkeypatch.setattr("recviz.capture._writer._REST", 0)


def shorten_delta_queue(monkeypatch):
    """A delta tracker merges the ids that wait after every few hundred."""
    monkeypatch.setattr("recviz.deltas._windows._QUEUE_BYTES", 5000)


def rows_without_polars(tracker):
    """The first table's lines in a snapshot, as arrays."""
    return tracker._recording.record().lines[0]


def in_row_sample(rows, share):
    """Which of these rows are in the uniform sample of a table whose `row_sample` is `share`."""
    return resolve_name("recviz.count._hashing.in_sample")(rows, round(1 / share).bit_length() - 1)


def kinds_of_finding():
    findings = resolve_name("recviz.run._findings")
    return [check.__name__ for check in (*findings._TABLE_CHECKS, *findings._RUN_CHECKS)]


def weaken_bag_hash(monkeypatch, mask):
    """`dedup` hashes bags to the bits of `mask` alone, so that they collide."""
    monkeypatch.setattr("recviz.sparse._equal._mix", lambda x: x.bitwise_and_(mask))


def count_dedup_rounds(monkeypatch):
    """A list that gains an entry for each round of comparing bags."""
    name, rounds = "recviz.sparse._equal._first_alike", []
    real = resolve_name(name)
    monkeypatch.setattr(name, lambda labels: rounds.append(1) or real(labels))
    return rounds
