"""`recviz run`: runs a script in this process, so that signals and its exit status are its own.

The script runs in the command's own process, so its arguments, `__file__`, signals and exit status
are its own. recviz prints to standard error. On several ranks, the first prints for all:

```sh
torchrun --nproc-per-node 8 -m recviz run train.py --epochs 3
```

A model is a module with embedding tables that is called, or the largest that contains it among the
calling code's variables. Tables with no module around them are taken together. `--model` chooses by
class. By what the script has:

- **One model**: It is tracked until the script ends.
- **More that train, as after a smoke test, in k folds or as two towers**: Up to 100 are, as the
  log's next attempt and with a `memory` of its own. `report` opens the last, and `run` prints every
  one's folder.
- **An earlier model that no variable holds any more, or that a later one contains**: It is detached
  then, and so can be freed.
- **A later model that is only evaluated**: It is not tracked, and `run` names it.

It says so if it found none. That happens when the script trains in processes that it spawns, or
first calls the model inside a compiled function. Call `recviz.track` there.
"""

from __future__ import annotations

import builtins
import gc
import os
import runpy
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import recviz
from recviz._errors import UnknownName
from recviz._names import kinds_named, parse_bytes, printable
from recviz._storage import Place, place

# Seconds for which the first rank waits for the others' last writes, to report on the whole job.
_PATIENCE = 15.0


def _say(text: str) -> None:
    if int(os.environ.get("RANK", 0)) == 0:
        print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr, flush=True)


class _AfterImport:
    """Calls back once the script has imported torch, which may follow settings that torch reads."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then, self._is_looking = then, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_call(module: Any) -> None:
                load(module)
                sys.meta_path.remove(self)
                self._then()

            spec.loader.exec_module = load_and_call  # type: ignore[method-assign]
        return spec


class Launch:
    def __init__(self, options: Namespace) -> None:
        """Raises if anything is wrong that can be known before the script starts."""
        self._words = words = options.script[options.script[:1] == ["--"] :]
        self._options = options
        self._finder: Any = None
        # The class of every model so far. The attached ones' trackers, and the others' attempts in
        # the log, go by their numbers among those, from 1.
        self._kinds: list[str] = []
        self._trackers: dict[Any, tuple[int, recviz.Tracker]] = {}
        self._attempts: dict[int, Place] = {}
        if not words:
            raise ValueError("Give a script, as in: recviz run train.py --epochs 3")
        if words[0] in ("python", "python3", "torchrun"):
            mend = "torchrun ... -m recviz run" if words[0] == "torchrun" else "recviz run"
            raise ValueError(f"Give the script itself, as in: {mend} train.py")
        sys.path[0] = os.getcwd() if options.is_module else str(Path(words[0]).resolve().parent)
        if not (
            find_spec(words[0].partition(".")[0]) if options.is_module else os.path.isfile(words[0])
        ):
            raise FileNotFoundError(
                f"There is no {'module' if options.is_module else 'script'} {words[0]}."
            )
        name = words[0] if options.is_module else Path(words[0]).stem
        # The script may change directory.
        self._log = place(options.log_dir or f"runs/recviz/{name}")
        if isinstance(self._log, Path) and self._log.is_file():
            raise NotADirectoryError(f"{self._log} is a file. Give `log_dir` a folder.")
        parse_bytes(options.memory, "memory")
        kinds_named(options.mute)

    def _watch(self) -> None:
        try:
            from recviz.model._finder import ModelFinder
        except ImportError as error:
            _say(f"recviz: the script goes on untracked. {error}")
            self._finder = False
            return
        options = self._options
        self._finder = ModelFinder(options.model, options.functional, self._attach, self._detach)

    def _skipped_in(self, model: Any) -> Iterator[str]:
        from recviz.model import discover

        for name in self._options.skip:
            try:
                discover(model, [name], self._options.functional, may_skip_all=True)
                yield name
            except UnknownName as error:
                _say(f"recviz: --skip {name} leaves nothing out. {error}")

    def _attach(self, model: Any) -> None:
        from recviz.model import unwrap

        kind = type(unwrap(model)).__name__
        given = {name: getattr(self._options, name) for name in ("memory", "functional", "mute")}
        try:
            skip = list(self._skipped_in(model))
            tracker = recviz.track(model, skip=skip, log_dir=str(self._log), **given)
        except Exception as error:
            _say(f"recviz: {kind} is not tracked. {error}")
            return
        self._kinds.append(kind)
        if (number := len(self._kinds)) > 1:
            text = f"This {kind} is model {number} of those that the script trained."
            tracker._live.attached().notes.add("model", text, quiet=True)
            _say(f"recviz: tracking another model, {kind}, as the log's next attempt.")
        else:
            _say(f"recviz: tracking {kind}. The log is in {self._log}")
        self._trackers[model] = number, tracker

    def _detach(self, model: Any, error: BaseException | None = None) -> None:
        if model in self._trackers:
            number, tracker = self._trackers.pop(model)
            log = tracker._writer
            tracker._end(error)
            if log is not None and log.folder is not None:
                self._attempts[number] = log.folder.parent

    def run(self) -> None:
        sys.argv, process = list(self._words), os.getpid()
        if "torch" in sys.modules:
            self._watch()
        else:
            sys.meta_path.insert(0, _AfterImport(self._watch))
        try:
            if self._options.is_module:
                runpy.run_module(self._words[0], run_name="__main__", alter_sys=True)
            else:
                _run_as_main(self._words[0])
        except BaseException as error:
            if os.getpid() == process:
                self._end(error)
            _hide_own_frames()
            raise
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        """A fault here must not change the script's exit status."""
        with suppress(Exception):
            sys.stdout.flush()
            finder, ends_well = self._finder, not getattr(error, "code", error)
            while self._trackers:
                self._detach(next(iter(self._trackers)), error)
            if finder and finder.left_out:
                _say(
                    f"recviz: did not track {', '.join(finder.left_out)}. After the first model, "
                    "up to 99 more are tracked, if they train. To choose, give --model CLASS."
                )
            if self._kinds:
                finder.forget()
                gc.collect()  # A model that outlives its process group can abort Python's exit.
                self._report(wait=ends_well)
            elif ends_well and (finder is None or (finder and not finder.found)):
                wanted = self._options.model or "model with embedding tables"
                _say(
                    f"recviz: nothing was tracked, as no {wanted} was called in this process "
                    "outside compiled code. Where the script spawns processes or compiles its "
                    "whole step, call recviz.track in it."
                )

    def _report(self, wait: bool) -> None:
        """On the last model, with where each one's log is if there were several."""
        if int(os.environ.get("RANK", 0)):
            return
        attempts = sorted(self._attempts.items()) if self._kinds[1:] else []
        where = str(attempts[-1][1] if attempts else self._log)
        deadline, run = time.monotonic() + _PATIENCE * wait, recviz.load(where)
        while time.monotonic() < deadline and {"running", "missing"} & set(run.ranks()["status"]):
            time.sleep(0.5)
            run = recviz.load(where)
        for number, attempt in attempts:
            _say(f"recviz: model {number}, {self._kinds[number - 1]}, is in {attempt}")
        command = shlex.join(["recviz", "report", where, "--html", "run.html"])
        _say(f"{run!r}\nFor the dashboard: {command}")


def _run_as_main(script: str) -> None:
    """As Python does. `runpy` would give `__file__` and `sys.argv[0]` the same spelling."""
    loader = SourceFileLoader("__main__", path := os.path.join(os.getcwd(), script))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _hide_own_frames() -> None:
    """Have Python print the exception that is ending it as it would have without recviz."""
    usual = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        kept: list[Any] = []
        while trace:
            module = trace.tb_frame.f_globals.get("__name__")
            if module in ("runpy", __name__):  # `python -m recviz` is itself started by runpy.
                kept.clear()
            elif module != "recviz.model._finder":
                kept.append(trace)
            trace = trace.tb_next
        for each in reversed(kept):
            each.tb_next, trace = trace, each
        usual(kind, error.with_traceback(trace), trace)

    sys.excepthook = hook
