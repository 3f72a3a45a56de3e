"""The `%recviz` and `%%recviz` magics."""

from __future__ import annotations

import ast
import re
import sys
from dataclasses import dataclass
from importlib import import_module
from textwrap import dedent
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from IPython.core import magic
from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from recviz._ext import _arguments

import recviz
from recviz.view._dashboard import followed
from recviz.view._show import Following, is_showable

if TYPE_CHECKING:
    from torch import nn

    from recviz.tracker._tracker import Tracker

_EXPRESSIONS = ("labels", "watch", "optimizer", "fields", "padding", "baseline")
_LITERALS = ("skip", "functional", "mute")
_CELL_FORM = re.compile(r"%%recviz(?:\s+(.*?))?\s*")
# Colab has IPython 7, which lacks this.
_can_be_silenced = getattr(magic, "output_can_be_silenced", lambda function: function)


def _inline_cell_form(lines: list[str]) -> list[str]:
    """Turn `%%recviz` into a line magic that lasts until the cell ends.

    IPython then runs the rest as the ordinary cell that it is, on the same line numbers, so
    tracebacks, `await` and the last expression need no imitation.
    """
    match = _CELL_FORM.fullmatch(lines[0]) if lines else None
    body = dedent("".join(lines[1:]))
    if not match or not body.strip() or body.lstrip().startswith("%%"):
        return lines
    return [f"%recviz --this-cell {match[1] or ''}\n", *body.splitlines(keepends=True)]


def _models() -> Any:
    """Imported late because it needs torch, which showing a path does not."""
    try:
        return import_module("recviz._ext._models")
    except ImportError as error:
        raise UsageError(str(error)) from error


@dataclass
class _Watched:
    expression: str
    modules: WeakSet[nn.Module]
    tracker: Tracker


@magics_class
class RecvizMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._watches: list[_Watched] = []

    @line_cell_magic
    @no_var_expand
    @needs_local_scope
    @_can_be_silenced
    def recviz(self, line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        """Watch a model's embedding tables in a live dashboard.

        Usage::

          %recviz [MODEL] [options]     track in this cell and in later ones
          %%recviz [MODEL] [options]    track in this cell only
          %recviz PATH [-o NAME]        open a saved run, or follow a job's log_dir
          %recviz off                   detach the magic's trackers and stop following paths

        MODEL is a Python expression, such as `model` or `trainer.model`. Without it, the one
        model with embedding tables among your variables is tracked. Running the magic again
        replaces the earlier tracker of that model or that expression.

        PATH has a slash, as in `runs/today` or `s3://b/a`, or is quoted, and need not exist yet.
        A variable that holds a path, a Run or a Tracker works too. For a path, -o stores an
        object whose `snapshot()` is the Run as it stands and whose `detach()` stops following.
        `$name` and `{name}` in a path are filled in. Quote a path that has `#` or a quote in it.
        A bare word that is no variable is a path if that folder is empty or holds a run.

        If the magic fails, an earlier tracker carries on. The body of `%%recviz` runs as an
        ordinary cell, with its variables, tracebacks, `await` and last expression.

        Options::

          -o, --output NAME    store the Tracker in this variable
          --labels EXPR        names for rows, such as {"item": titles}
          --skip NAME          leave a table out; may be repeated
          --memory SIZE        the tracker's memory budget (default 1GB)
          --watch EXPR         rows whose history is kept, such as {"item": [3, "bananas"]}
          --log-dir PATH       also write the run there as training goes
          --optimizer EXPR     end steps at this optimizer's step()
          --fields EXPR        a shared table's fields, such as {"ids": {"user": 944, "item": 1700}}
          --padding EXPR       rows that the model masks itself, such as {"item": 0}
          --functional         also count F.embedding, F.embedding_bag and weight[ids]
          --mute KIND          leave a kind of finding out; may be repeated
          --baseline EXPR      a good run to judge this one by: a Run, or a quoted path

        Example::

          %%recviz model -o tracker --labels {"item": titles}
          for batch in batches:
              train_step(model, batch)
        """
        arguments = _arguments.parse(line)
        if arguments.source == "off":
            if cell is not None or line.split("#")[0].strip() != "off":
                raise UsageError("Write `%recviz off` with one % and no options.")
            self.detach_all()
            return None
        namespace = {**self.shell.user_ns, **(local_ns or {})}
        expression = arguments.source or _models().only_model(namespace)
        source = _arguments.source(expression, namespace)
        if is_showable(source):
            self._show(source, arguments, cell)
            return None
        tracker = self._attach(source, expression, arguments, namespace)
        if arguments.this_cell:
            self._detach_after_cell(tracker)
        if cell is None:
            tracker.show()
            return None
        with tracker:
            tracker.show()
            return self._run(cell)

    def detach_all(self) -> None:
        while self._watches:
            self._watches.pop().tracker.detach()
        while followed:
            followed.popitem()[1].stop()

    def _show(self, source: Any, arguments: Any, cell: str | None) -> None:
        options = (*_EXPRESSIONS, *_LITERALS, "memory", "log_dir", "this_cell")
        if cell is not None or any(getattr(arguments, name) for name in options):
            raise UsageError(
                f"`{arguments.source}` is not a model, so there is nothing to track. "
                f"Write `%recviz {arguments.source}` with one % and no option but -o."
            )
        try:
            shown = recviz.show(source)
        except (ImportError, OSError, ValueError) as error:
            raise UsageError(str(error)) from error
        if arguments.output:
            self.shell.user_ns[arguments.output] = shown if isinstance(shown, Following) else source

    def _attach(
        self, source: object, expression: str, arguments: Any, namespace: dict[str, Any]
    ) -> Tracker:
        model = _models().checked(source, expression)
        options: dict[str, Any] = {name: getattr(arguments, name) for name in _LITERALS}
        for name in _EXPRESSIONS:
            if getattr(arguments, name) is not None:
                options[name] = _arguments.evaluate(getattr(arguments, name), namespace)
        if arguments.log_dir is not None:
            options["log_dir"] = _arguments.directory(arguments.log_dir, namespace)
        if arguments.memory is not None:
            options["memory"] = arguments.memory
        try:
            tracker = recviz.track(model, **options)
        except (ImportError, TypeError, ValueError) as error:
            raise UsageError(str(error)) from error
        tracker._live.expression = expression
        # Earlier trackers go only now, so that a mistyped line costs the user nothing.
        new = _Watched(expression, WeakSet(_models().holders(model)), tracker)
        for old in self._watches:
            if old.expression == expression or old.modules & new.modules:
                old.tracker.detach()
        self._watches = [watch for watch in (*self._watches, new) if watch.tracker._attached]
        if arguments.output:
            self.shell.user_ns[arguments.output] = tracker
        return tracker

    def _detach_after_cell(self, tracker: Tracker) -> None:
        # The cell may run others, as `%run other.ipynb` does.
        depth, earlier = 1, getattr(sys, "last_value", None)

        def enter() -> None:
            nonlocal depth
            depth += 1

        def leave() -> None:
            nonlocal depth
            depth -= 1
            if not depth:
                self.shell.events.unregister("pre_execute", enter)
                self.shell.events.unregister("post_execute", leave)
                self._watches = [watch for watch in self._watches if watch.tracker is not tracker]
                error = getattr(sys, "last_value", None)
                tracker._end(None if error is earlier else error)

        self.shell.events.register("pre_execute", enter)
        self.shell.events.register("post_execute", leave)

    def _run(self, cell: str) -> Any:
        """Run a body that was not inlined: another cell magic, or one from `run_cell_magic`."""
        source = self.shell.transform_cell(cell)
        name = self.shell.compile.cache(source)
        tree = self.shell.transform_ast(self.shell.compile.ast_parse(source, name))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        scopes = self.shell.user_global_ns, self.shell.user_ns
        exec(self.shell.compile(tree, name, "exec"), *scopes)
        return last and eval(self.shell.compile(ast.Expression(last.value), name, "eval"), *scopes)


def load(shell: Any) -> None:
    unload(shell)
    shell.register_magics(RecvizMagics(shell))
    shell.input_transformers_cleanup.append(_inline_cell_form)


def unload(shell: Any) -> None:
    magics = shell.magics_manager.registry.pop(RecvizMagics.__name__, None)
    if magics is not None:
        magics.detach_all()
        shell.input_transformers_cleanup.remove(_inline_cell_form)
        for table in shell.magics_manager.magics.values():
            table.pop("recviz", None)
