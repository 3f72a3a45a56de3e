"""The warning and the error that recviz's parts share."""


class RecvizWarning(UserWarning):
    """Something was not tracked, or not tracked exactly. Training is unaffected."""


class UnknownName(KeyError, ValueError):
    """A name that matches no table, or several. Callers may catch either base."""

    def __str__(self) -> str:
        return str(self.args[0])
