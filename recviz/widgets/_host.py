"""The notebook that recviz runs in, if any: Jupyter's kernel, or marimo's."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import cache
from typing import Any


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
