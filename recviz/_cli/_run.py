"""`recviz run`: runs a script in this process, so that signals and its exit status are its own."""

from __future__ import annotations

import gc
import os
import runpy
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import recviz
from recviz._names import kinds_named, parse_bytes
from recviz._storage import place

# Seconds for which the first rank waits for the others' last writes, to report on the whole job.
_PATIENCE = 15.0


def _say(text: str) -> None:
    if int(os.environ.get("RANK", 0)) == 0:
        print(text, file=sys.stderr, flush=True)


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
        self._tracker: recviz.Tracker | None = None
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
        from recviz.model._first_call import on_first_call

        on_first_call(self._options.model, self._options.functional, self._attach)

    def _attach(self, model: Any, others: list[str]) -> None:
        from recviz.model import unwrap

        given = {
            name: getattr(self._options, name) for name in ("skip", "memory", "functional", "mute")
        }
        try:
            self._tracker = recviz.track(model, log_dir=str(self._log), **given)
        except Exception as error:
            _say(f"recviz: the script goes on untracked. {error}")
            return
        _say(f"recviz: tracking {type(unwrap(model)).__name__}. The log is in {self._log}")
        if others:
            _say(f"recviz: not tracking {', '.join(others)}. To choose, give --model CLASS.")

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
                runpy.run_path(self._words[0], run_name="__main__")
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
            if self._tracker is not None:
                self._tracker._end(error)
                gc.collect()  # A model that outlives its process group can abort Python's exit.
                self._report(wait=not getattr(error, "code", error))
            elif not getattr(error, "code", error):
                wanted = self._options.model or "model with embedding tables"
                _say(
                    f"recviz: nothing was tracked, as no {wanted} was called in this process "
                    "outside compiled code. Where the script spawns processes or compiles its "
                    "whole step, call recviz.track in it."
                )

    def _report(self, wait: bool) -> None:
        if int(os.environ.get("RANK", 0)):
            return
        deadline = time.monotonic() + _PATIENCE * wait
        run = recviz.load(str(self._log))
        while time.monotonic() < deadline and {"running", "missing"} & set(run.ranks()["status"]):
            time.sleep(0.5)
            run = recviz.load(str(self._log))
        command = shlex.join(["recviz", "report", str(self._log), "--html", "run.html"])
        _say(f"{run!r}\nFor the dashboard: {command}")


def _hide_own_frames() -> None:
    """Have Python print the exception that is ending it as it would have without recviz."""
    usual = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        frame = trace
        while frame:  # `python -m recviz` is itself started by runpy.
            if frame.tb_frame.f_globals.get("__name__") in ("runpy", __name__):
                trace = frame.tb_next
            frame = frame.tb_next
        usual(kind, error.with_traceback(trace), trace)

    sys.excepthook = hook
