"""The notebook that recviz runs in, if any: Jupyter's kernel, or marimo's."""

from __future__ import annotations

import re
import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import cache
from typing import Any

# `_`, `__` and `_12` are IPython's memory of outputs.
_NAME = re.compile(r"(?!(_+|_\d+)$)\w+(\.\w+)*")


def shell() -> Any:
    """The running IPython shell, or None. A script never pays for importing IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_jupyter() -> bool:
    return getattr(shell(), "kernel", None) is not None


def in_marimo() -> bool:
    return "marimo" in sys.modules and bool(sys.modules["marimo"].running_in_notebook())


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def variables() -> dict[str, Any]:
    return shell().user_ns if shell() else vars(sys.modules["__main__"])


def cell_id() -> str | None:
    """Of the running cell, if the front end names its cells."""
    request = getattr(shell(), "parent_header", None) or {}
    return request.get("metadata", {}).get("cellId")


def cell_number() -> int | None:
    return getattr(shell(), "execution_count", None)


@cache
def as_latest_cell(shell: Any) -> Callable[..., Any]:
    """Returns `call(function, *args)`, with which any thread sends as the latest cell would.

    ipykernel keeps the request that a message belongs to in context variables. On a thread that has
    none, 7.0 raises, and later ones take the last request of any subshell.
    """
    context: Context = copy_context()

    def note(_info: object) -> None:
        nonlocal context
        context = copy_context()

    def call(function: Callable[..., Any], *args: Any) -> Any:
        return function(*args) if on_main_thread() else context.copy().run(function, *args)

    if shell is not None:
        shell.events.register("pre_run_cell", note)
    return call


@cache
def listen_while_busy(shell: Any, heard: Callable[[Any], None]) -> None:
    """Have `heard` called, on a subshell's thread, with what pages say while a cell runs.

    A widget's own messages wait for the cell to end. These come on a comm of their own, and
    nothing may be sent on it: ipykernel would route it to whichever shell did.
    """
    manager = getattr(getattr(shell, "kernel", None), "comm_manager", None)

    def mend_output(_message: object = None) -> None:
        # What the user's threads print goes to the last request, which must stay their cell.
        shell.set_parent(as_latest_cell(shell)(shell.get_parent))

    def handle(message: dict[str, Any]) -> None:
        mend_output()
        heard(message["content"]["data"])

    def opened(comm: Any, _message: object) -> None:
        mend_output()
        # `on_msg` would also fire `post_execute`, on which matplotlib closes the cell's figures.
        comm.handle_msg = handle
        comm.on_close(mend_output)

    if manager is not None:
        manager.register_target("recviz", opened)


def _module(name: str) -> Any:
    """The module that a dotted name leads to, or None. It runs none of the user's code."""
    first, *rest = name.split(".")
    value = variables().get(first)
    for attribute in rest:
        attributes = getattr(value, "__dict__", {})
        value = attributes.get(attribute, attributes.get("_modules", {}).get(attribute))
    return value if issubclass(type(value), sys.modules["torch"].nn.Module) else None


class ModelNames:
    """The variables that hold a model or a wrapper of it, or else the magic's `expression`."""

    def __init__(self, model: Any, expression: str) -> None:
        self._model = weakref.ref(model) if model is not None else lambda: None
        self._expression = expression
        self.names: list[str] = []
        self.look()

    def _holds(self, name: str) -> bool:
        module, model = _module(name), self._model()
        return module is not None and any(each is model for each in module.modules())

    def look(self) -> None:
        """Go by the variables as they are now."""
        for names in ([self._expression], list(variables())):
            self.names = [n for n in names if _NAME.fullmatch(str(n)) and self._holds(n)]
            if self.names:
                return

    def replaced(self) -> str:
        """What to tell the user, if one of them has another model."""
        for name in self.names:
            if _module(name) is not None and not self._holds(name):
                mend = f"%recviz {name}" if self._expression else f"recviz.track({name})"
                return (
                    f"`{name}` is now another object, and this shows the one before. "
                    f"To track the new one, run `{mend}`."
                )
        return ""
