"""Watching changes nothing, and nothing hangs or is lost, whoever looks and whenever.

A seeded script of steps and resets runs twice: in peace, and then with readers on other threads and
in signal handlers, with a log, and with forks and Ctrl-C. Both must give the same Run.
"""

import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
import switches
import torch
import zoo
from shell import eventually
from test_store import files
from torch import nn

import recviz

pytestmark = pytest.mark.filterwarnings(
    "error::recviz.RecvizWarning", "error::pytest.PytestUnhandledThreadExceptionWarning"
)
PACKAGE = str(Path(recviz.__file__).parent)
READS = (
    recviz.Tracker.snapshot,
    recviz.Tracker.metrics,
    repr,
    lambda tracker: tracker.neighbours("user", 1),
)


class Shop(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.user = nn.Embedding(300, 4, sparse=True)
        self.item = nn.Embedding(60_000, 4, sparse=True)
        self.optimizer = torch.optim.SGD(self.parameters(), 0.5)

    def forward(self, ids):
        return (self.user(ids % 300) * self.item(ids)).sum(1)

    def step(self, kind, ids):
        """Returns the items that it looked up."""
        if kind == "evaluate":
            with torch.no_grad():
                self(ids)
            return ids
        others = [ids.flip(0) // 2, ids // 3] * (kind == "by parts")
        scores = self(ids) if kind == "whole" else self.user(ids % 300).sum() + self.item(ids)
        sum((self.item(some).mean() for some in others), scores.mean()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.cat([ids, *others])


def script(seed):
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kinds = choose.choices(["whole", "by parts", "evaluate"], [4, 3, 1], k=50)
    kinds[choose.randrange(15)] = "reset"
    return [(kind, (torch.rand(1000, generator=generator) ** 3 * 60_000).long()) for kind in kinds]


@contextmanager
def ctrl_c_after(events):
    """At the nth call or return in recviz on this thread, which is where Python takes signals."""
    left = count(events, -1)

    def interrupt(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name != "__del__"
        if event in ("call", "c_return") and is_ours and not next(left):
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        sys.setprofile(None)


@contextmanager
def reading_on_a_thread(tracker, choose):
    stop = threading.Event()

    def read():
        while not stop.wait(choose.random() / 50):
            # A reset may overtake a question about rows.
            with suppress(switches.overtaken()):
                choose.choice(READS)(tracker)

    (thread := threading.Thread(target=read)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def reading_in_signals(tracker, choose):
    def read(*_):
        # Ctrl-C is for the code that the signal came in the middle of.
        profile = sys.getprofile()
        sys.setprofile(None)
        choose.choice(READS[:2])(tracker)
        sys.setprofile(profile)
        signal.setitimer(signal.ITIMER_REAL, 0.001 + choose.random() / 100)

    before = signal.signal(signal.SIGALRM, read)
    read()
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def in_a_child(tracker):
    if not (child := os.fork()):
        try:
            tracker.metrics()
            os._exit(tracker.snapshot().steps + bool(tracker.detach()))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def play(steps, memory, choose=None, log_dir=None):
    """The Run; and since the reset, the steps, the items' counts and how far they have moved."""
    model = Shop()
    tracker = recviz.track(model, memory=memory, log_dir=log_dir)
    with ExitStack() as readers:
        for reader in (reading_on_a_thread, reading_in_signals) if choose else ():
            readers.enter_context(reader(tracker, random.Random(choose.random())))
        for kind, ids in [("reset", None), *steps]:
            if kind == "reset":
                with ctrl_c_after(choose.randrange(1000) if choose else -1):
                    tracker.reset()
                tracker.reset()
                done, counts, start = 0, Counter(), model.item.weight.detach().clone()
                continue
            counts.update(model.step(kind, ids).tolist())
            done += 1
            if (luck := choose.random() if choose else 1) < 0.3:
                with ctrl_c_after(int(3000 ** choose.random())):
                    choose.choice(READS)(tracker)
            elif luck < 0.34:
                in_a_child(tracker)
            elif luck < 0.4:
                time.sleep(0.1)
    with ctrl_c_after(int(3000 ** choose.random()) if choose else -1):
        tracker.detach()
    tracker.detach()
    assert not (model._forward_hooks or model.item._forward_pre_hooks)
    return tracker.snapshot(), done, counts, (start, model.item.weight.detach())


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 6))))
def test_any_order_of_steps_reads_resets_forks_and_interrupts(seed, tmp_path, monkeypatch, caplog):
    switches.hurry_log_writer(monkeypatch)
    if seed % 3 == 2:
        switches.without_compiled_loops(monkeypatch)
    steps, memory = script(seed), ("1GB", "1MB")[seed % 2]
    unwatched, *_ = play(steps, memory)
    run, done, counts, weights = play(steps, memory, random.Random(seed), tmp_path / "log")
    runs = {"unwatched": unwatched, "run": run, "logged": recviz.load(tmp_path / "log")}
    first, *others = (files(each, tmp_path / name) | {"time": 0} for name, each in runs.items())
    assert others == [first, first] and not caplog.records
    assert (run.steps, run.tables()["lookups"][1]) == (done, counts.total())
    assert run.tables()["exact"][1] == (memory == "1GB")
    if memory == "1GB":
        assert zoo.counts_of(run, "item") == counts
        zoo.assert_drift(run, "item", *weights)


@pytest.mark.parametrize("read", READS, ids=["snapshot", "metrics", "repr", "neighbours"])
def test_a_signal_handler_can_take_a_snapshot_inside_every_function_of_a_read(read):
    model, entered, steps = Shop(), set(), set()

    def handler(frame, event, _):
        is_new = frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code not in entered
        if event == "call" and is_new:
            entered.add(frame.f_code)
            steps.add(tracker.snapshot().steps)

    with recviz.track(model) as tracker:
        for _ in range(3):
            model.step("whole", torch.arange(50))
        read(tracker)  # It may import something.
        sys.setprofile(handler)
        try:
            read(tracker)
        finally:
            sys.setprofile(None)
    assert steps == {3} and len(entered) > 10


def test_a_log_goes_on_after_signals_that_reach_its_thread(tmp_path, monkeypatch):
    switches.hurry_log_writer(monkeypatch)
    model, others = Shop(), set(threading.enumerate())
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    with recviz.track(model, log_dir=tmp_path):
        (thread,) = (each for each in set(threading.enumerate()) - others if "log" in each.name)
        for _ in range(20):
            time.sleep(0.01)
            signal.pthread_kill(thread.ident, signal.SIGUSR1)
            sum(range(300_000))  # It keeps the GIL until the thread's rest is over.
        model.step("whole", torch.arange(50))
        eventually(lambda: any(tmp_path.glob("*/*/run.json")) and recviz.load(tmp_path).steps)
    signal.signal(signal.SIGUSR1, before)
    assert recviz.load(tmp_path).steps == 1


@pytest.mark.parametrize("copied", [True, False], ids=["copied", "first-lookup"])
def test_ctrl_c_anywhere_in_a_reset_leaves_it_done_or_not_begun(copied, monkeypatch):
    if not copied:
        switches.never_copy_tables(monkeypatch)
    model, ids, outcomes = Shop(), torch.arange(50), set()
    for events in range(0, 1000, 13):
        with recviz.track(model) as tracker:
            starts = [model.item.weight.detach().clone()]
            model.step("whole", ids)
            starts.append(model.item.weight.detach().clone())
            with ctrl_c_after(events):
                tracker.reset()
            model.step("whole", ids)
        run = tracker.snapshot()
        outcomes.add(run.steps)
        assert zoo.counts_of(run, "item") == dict.fromkeys(range(50), run.steps) and not run.notes
        zoo.assert_drift(run, "item", starts[2 - run.steps], model.item.weight.detach())
    assert outcomes == {1, 2}


def test_ctrl_c_anywhere_in_training_counts_a_call_whole_or_not_at_all():
    model, ids = Shop(), torch.arange(50)
    start, finished = model.item.weight.detach().clone(), 0
    with recviz.track(model) as tracker:
        for events in range(450):
            with ctrl_c_after(events):
                model.step("whole", ids)
                finished += 1
            model.optimizer.zero_grad()
    run = tracker.snapshot()
    (calls,) = set(zoo.counts_of(run, "item").values())
    assert 0 < finished < calls < 450 and calls <= run.steps <= 450 and not run.notes
    assert run.tables()["lookups"][1] == run.features()["lookups"][1] == 50 * calls
    zoo.assert_drift(run, "item", start, model.item.weight.detach())
    assert not torch.overrides.has_torch_function((ids,))


@pytest.mark.parametrize("functional", [False, True])
def test_detaching_from_another_thread_in_mid_step_leaves_no_mode(functional):
    model, ids = Shop(), torch.arange(5)
    tracker = recviz.track(model, functional=functional)
    other = threading.Thread(target=tracker.detach)
    hook = model.item.register_forward_hook(lambda *_: other.start() or other.join())
    model(ids)
    hook.remove()
    assert not torch.overrides.has_torch_function((ids,)) and not model._forward_hooks
    assert zoo.counts_of(tracker.snapshot(), "item") == dict.fromkeys(range(5), 1)
