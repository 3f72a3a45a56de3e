"""`track` and the Tracker that it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from recviz._sizes import parse_bytes
from recviz.capture._guard import Notes
from recviz.capture._recorder import Recorder
from recviz.run._record import RunRecord

if TYPE_CHECKING:
    from recviz.run._run import Run


def track(
    model: nn.Module,
    labels: Mapping[str, Any] | None = None,
    skip: Iterable[str] = (),
    *,
    memory: str | int = "1GB",
) -> Tracker:
    """Record every embedding lookup of `model` from now on, without changing its training.

    Args:
        model: A PyTorch, TorchRec or FBGEMM model. Attach after sharding or quantizing it.
        labels: For any table, its rows' names: a sequence, a dict of row to name, or a polars or
            pandas frame of `row` and `label`. Any unambiguous dotted suffix names a table.
        skip: Tables or modules to leave out, by any dotted part of their name.
        memory: The most that the tracker keeps, in bytes or as text such as "500MB". Past it,
            drift and then counts are kept for a sample of the rows, and the Run says so.
    """
    return Tracker(model, labels, skip, memory=memory)


class Tracker:
    """A recording in progress; see `track`. As a context manager, it detaches at the end."""

    def __init__(
        self,
        model: nn.Module,
        labels: Mapping[str, Any] | None = None,
        skip: Iterable[str] = (),
        *,
        memory: str | int = "1GB",
    ) -> None:
        self._listeners: tuple[Callable[[], None], ...] = ()
        # Detaching swaps the recorder, which holds the model's tables, for its last record.
        self._source: Recorder | RunRecord = Recorder(
            model, labels, skip, parse_bytes(memory, "memory"), self._notify
        )

    def snapshot(self) -> Run:
        """An immutable Run, up to date at this call; after `detach`, as it stood then."""
        return self._run(live=False)

    def show(self) -> Any:
        """Show the live dashboard. Outside a notebook, print a summary."""
        from recviz.widgets._show import show

        return show(self)

    def step(self) -> None:
        """End the current step. After the first call, nothing else ends one."""
        if isinstance(self._source, Recorder):
            self._source.step()

    def reset(self) -> None:
        """Forget everything: steps count from 0, and drift from the weights as they are now."""
        if not isinstance(self._source, Recorder):
            raise RuntimeError("This tracker is detached. Call recviz.track(model) to start again.")
        self._source.reset()
        self._notify()

    def detach(self) -> None:
        """Remove every hook and let go of the model. What was recorded stays readable."""
        recorder = self._source
        if isinstance(recorder, Recorder):
            recorder.unhook()
            self._source = recorder.record(live=False)
            self._notify()

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        from recviz.run._text import summary

        return summary(
            "Tracker" if self._attached else "Tracker (detached)", self._record(live=True)
        )

    def _ipython_display_(self) -> None:
        self.show()

    def __reduce__(self) -> tuple[Any, ...]:
        # A tracker kept on the model, as in a LightningModule, must not stop it being copied.
        return type(None), ()

    def _record(self, live: bool) -> RunRecord:
        source = self._source
        return source.record(live) if isinstance(source, Recorder) else source

    def _run(self, live: bool) -> Run:
        from recviz.run._run import Run

        return Run(self._record(live))

    # What follows is for dashboards.

    def _frame(self) -> Run:
        """A Run that lists only a bounded choice of rows. Any thread may ask."""
        return self._run(live=True)

    @property
    def _attached(self) -> bool:
        return isinstance(self._source, Recorder)

    @property
    def _version(self) -> int:
        """Changes with every recorded call, and on resetting and detaching."""
        source = self._source
        return source.version if isinstance(source, Recorder) else -1

    def _listen(self, callback: Callable[[], None]) -> None:
        """Call `callback` on the training thread between steps, and after a reset or detach."""
        self._listeners += (callback,)

    def _unlisten(self, callback: Callable[[], None]) -> None:
        self._listeners = tuple(other for other in self._listeners if other != callback)

    def _notify(self) -> None:
        for callback in self._listeners:
            try:
                callback()
            except Exception as error:
                self._fault(error)

    def _fault(self, error: Exception) -> None:
        source = self._source
        if isinstance(source, Recorder):
            source.lost(None, error)
        else:
            Notes().fault(error, "")
