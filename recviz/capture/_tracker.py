"""`track` and the Tracker that it returns."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from torch import nn

from recviz._sizes import parse_bytes
from recviz.capture._guard import Notes
from recviz.capture._recorder import Recorder
from recviz.capture._summary import seen_alone
from recviz.run._record import RunRecord

if TYPE_CHECKING:
    import polars as pl

    from recviz.capture._writer import LogWriter
    from recviz.run._run import Run
    from recviz.widgets._show import Dashboard


def track(
    model: nn.Module,
    labels: Mapping[str, Any] | None = None,
    skip: Iterable[str] = (),
    log_dir: str | os.PathLike[str] | None = None,
    memory: str | int = "1GB",
    *,
    watch: Mapping[str, Iterable[int | str]] | None = None,
    manual_steps: bool = False,
) -> Tracker:
    """Record every embedding lookup of `model` from now on, without changing its training.

    Args:
        model: A PyTorch, TorchRec or FBGEMM model. Attach after sharding or quantizing it.
        labels: For any table, its rows' names: a sequence, a dict of row to name, or a polars or
            pandas frame of `row` and `label`. Any unambiguous dotted suffix names a table.
        skip: Tables or modules to leave out, by any dotted part of their name.
        log_dir: Where each rank writes its part as training goes, for `load` and `show`.
        memory: The most that the tracker keeps, in bytes or as text such as "500MB". Past it,
            drift and then counts are kept for a sample of the rows, and the Run says so.
        watch: For any table, rows or labels whose `history` is kept besides the hottest rows'.
        manual_steps: End steps only on `Tracker.step()`, from the first one on.
    """
    return Tracker(model, labels, skip, log_dir, memory, watch=watch, manual_steps=manual_steps)


class Tracker:
    """A recording in progress; see `track`. As a context manager, it detaches at the end."""

    def __init__(
        self,
        model: nn.Module,
        labels: Mapping[str, Any] | None = None,
        skip: Iterable[str] = (),
        log_dir: str | os.PathLike[str] | None = None,
        memory: str | int = "1GB",
        *,
        watch: Mapping[str, Iterable[int | str]] | None = None,
        manual_steps: bool = False,
    ) -> None:
        if not isinstance(log_dir, (str, os.PathLike, type(None))):
            raise TypeError(f"`log_dir` must be a path, not a {type(log_dir).__name__}.")
        self._listeners: tuple[Callable[[], None], ...] = ()
        self._writer: LogWriter | None = None
        recorder = Recorder(
            model, labels, skip, parse_bytes(memory, "memory"), watch, manual_steps, self._notify
        )
        # Detaching swaps the recorder, which holds the model's tables, for its last record.
        self._source: Recorder | RunRecord = recorder
        self._ranks = recorder.ranks
        if log_dir is not None:
            self._start_log(log_dir)

    def _start_log(self, log_dir: str | os.PathLike[str]) -> None:
        try:
            from recviz.capture._writer import LogWriter

            self._writer = LogWriter(log_dir, lambda: self._part(live=False), lambda: self._version)
        except Exception as error:
            self._fault(error)
        else:
            self._listen(self._writer.between_steps)
            atexit.register(self._at_exit, os.getpid())

    def _at_exit(self, owner: int) -> None:
        if os.getpid() == owner:  # A forked child inherits the handler, but not the log.
            self.detach()

    def snapshot(self) -> Run:
        """An immutable Run, up to date at this call; after `detach`, as it stood then."""
        return self._run(live=False)

    def show(self) -> Dashboard:
        """Show the live dashboard. Outside a notebook, print a summary."""
        from recviz.widgets._show import show

        return show(self)

    def neighbours(self, table: str, row: int | str, k: int = 10) -> pl.DataFrame:
        """The `k` rows looked up so far that are closest to a row or label, by cosine, now.

        The columns are `row`, `label` and `similarity`. Needs the model, so not after `detach`.
        """
        import polars as pl

        if not isinstance(k, Integral) or k < 0:
            raise ValueError(f"k is {k!r}. Give a whole number of rows, 0 or more.")
        schema = {"row": pl.Int64, "label": pl.String, "similarity": pl.Float64}
        return pl.DataFrame(self._recorder().neighbours(table, row, k), schema=schema)

    def step(self) -> None:
        """End the current step. After the first call, nothing else ends one."""
        if isinstance(self._source, Recorder):
            self._source.step()

    def reset(self) -> None:
        """Forget everything: steps count from 0, and drift from the weights as they are now."""
        self._recorder().reset()
        self._notify()

    def detach(self) -> None:
        """Remove every hook and let go of the model. What was recorded stays readable."""
        recorder = self._source
        if not isinstance(recorder, Recorder):
            return
        recorder.unhook()
        try:
            self._source = recorder.record(live=False, status="finished")
        except Exception as error:  # This often ends a `with` block, and the script must go on.
            self._fault(error)
            return
        if self._writer is not None:
            atexit.unregister(self._at_exit)
            self._unlisten(self._writer.between_steps)
            self._writer.close(self._source)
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

    def _recorder(self) -> Recorder:
        if not isinstance(self._source, Recorder):
            raise RuntimeError("This tracker is detached. Call recviz.track(model) to start again.")
        return self._source

    def _part(self, live: bool) -> RunRecord:
        source = self._source
        return source.record(live) if isinstance(source, Recorder) else source

    def _record(self, live: bool) -> RunRecord:
        record = seen_alone(self._part(live), self._ranks)
        failure = self._writer and self._writer.failure
        return replace(record, notes=(failure, *record.notes)) if failure else record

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
