"""Notices that the variable which held a tracked model has been given another."""

from __future__ import annotations

import re
import sys
import weakref
from typing import Any

from recviz.widgets._host import variables

# `_`, `__` and `_12` are IPython's memory of outputs.
_NAME = re.compile(r"(?!(_+|_\d+)$)\w+(\.\w+)*")


def _module(name: str) -> Any:
    """The module that a dotted name leads to, or None. It runs none of the user's code."""
    first, *rest = name.split(".")
    value = variables().get(first)
    for attribute in rest:
        own = getattr(value, "__dict__", {})
        value = own.get(attribute, own.get("_modules", {}).get(attribute))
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
