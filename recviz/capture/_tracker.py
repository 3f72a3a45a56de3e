"""`track` and the Tracker that it returns."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from torch import nn

from recviz._kinds import kinds_named
from recviz._sizes import parse_bytes
from recviz._storage import Place, place
from recviz.capture._options import Options
from recviz.capture._recording import Recording

if TYPE_CHECKING:
    import polars as pl

    from recviz.capture._writer import LogWriter
    from recviz.run._run import Run
    from recviz.widgets._dashboard import Dashboard


def track(
    model: nn.Module,
    labels: Mapping[str, Any] | None = None,
    skip: Iterable[str] = (),
    log_dir: str | os.PathLike[str] | None = None,
    memory: str | int = "1GB",
    *,
    watch: Mapping[str, Iterable[int | str]] | None = None,
    manual_steps: bool = False,
    optimizer: Any = None,
    fields: Mapping[str, Mapping[str, int] | Sequence[int]] | None = None,
    padding: Mapping[str, int] | None = None,
    functional: bool = False,
    mute: str | Iterable[str] = (),
) -> Tracker:
    """Record every embedding lookup of `model` from now on, without changing its training.

    Args:
        model: A PyTorch, TorchRec or FBGEMM model. Attach after sharding or quantizing it.
        labels: For any table, names by the ids that the model is given: a sequence, a dict, or a
            frame of `row` and `label`. Any unambiguous dotted suffix names a table.
        skip: Tables or modules to leave out, by any dotted part of their name.
        log_dir: The path or URL where each rank writes as training goes, for `load` and `show`.
        memory: The most that the tracker keeps, in bytes or as text such as "500MB". Past it,
            drift and then counts are kept for the heavy and watched rows and a sample of the
            others, and the Run says so.
        watch: For any table, rows or labels whose `history` is kept besides the hottest rows'.
        manual_steps: End steps only on `Tracker.step()`, from the first one on.
        optimizer: End steps at this optimizer's `step()`.
        fields: For a table that serves several fields by offsets, each one's name and number of
            rows, in row order. Without it, columns of ids that read separate rows are found.
        padding: For any table, a row that the model masks itself. It counts as `padding_idx` does.
        functional: Also count `F.embedding`, `F.embedding_bag` and `weight[ids]`, on tables and on
            the model's other matrices.
        mute: Kinds of finding to leave out, wherever this run is shown.
    """
    return Tracker(
        model,
        labels,
        skip,
        log_dir,
        memory,
        watch=watch,
        manual_steps=manual_steps,
        optimizer=optimizer,
        fields=fields,
        padding=padding,
        functional=functional,
        mute=mute,
    )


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
        optimizer: Any = None,
        fields: Mapping[str, Mapping[str, int] | Sequence[int]] | None = None,
        padding: Mapping[str, int] | None = None,
        functional: bool = False,
        mute: str | Iterable[str] = (),
    ) -> None:
        if not isinstance(log_dir, (str, os.PathLike, type(None))):
            raise TypeError(f"`log_dir` must be a path or a URL, not a {type(log_dir).__name__}.")
        self._writer: LogWriter | None = None
        log = None if log_dir is None else place(log_dir)
        room, muted = parse_bytes(memory, "memory"), kinds_named(mute)
        about = optimizer, fields, padding, functional
        self._recording = Recording(
            model, Options(labels, skip, room, watch, manual_steps, *about, muted)
        )
        if log is not None:
            self._start_log(log)

    def _start_log(self, log_dir: Place) -> None:
        try:
            from recviz.capture._writer import LogWriter

            self._writer = LogWriter(log_dir, self._recording)
        except Exception as error:
            self._recording.lost(None, error)
        else:
            atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        from recviz.capture._endings import uncaught

        self._end(uncaught())

    def snapshot(self) -> Run:
        """An immutable Run, up to date at this call; after `detach`, as it stood then."""
        from recviz.run._run import Run

        return Run(self._recording.record())

    def show(self, *, display: bool = True) -> Dashboard:
        """Show the live dashboard. Outside a notebook, print a summary.

        With `display=False` nothing appears until you place the result's `widget`.
        """
        from recviz.widgets._dashboard import show_tracker

        return show_tracker(self._recording, self, display)

    def neighbours(self, table: str, row: int | str, k: int = 10) -> pl.DataFrame:
        """The `k` rows looked up so far that are closest to a row or label, by cosine, now.

        The columns are `row`, `label` and `similarity`. Needs the model, so not after `detach`.
        """
        import polars as pl

        if not isinstance(k, Integral) or k < 0:
            raise ValueError(f"k is {k!r}. Give a whole number of rows, 0 or more.")
        schema = {"row": pl.Int64, "label": pl.String, "similarity": pl.Float64}
        return pl.DataFrame(self._recording.neighbours(table, row, k), schema=schema)

    def metrics(self) -> dict[str, float]:
        """A flat dict for TensorBoard, W&B or MLflow, cheap enough for every step.

        Its names are `<table>/<measure>`. `lookups`, `touched`, `touched_share` and `out_of_range`
        are so far. Drift and health are from the last checkpoint, and absent before the first.
        With several ranks, they are this rank's.
        """
        return self._recording.metrics()

    def step(self) -> None:
        """End the current step. After the first call, nothing else ends one."""
        self._recording.step()

    def reset(self) -> None:
        """Forget everything: steps count from 0, and drift from the weights as they are now."""
        self._recording.reset()

    def detach(self) -> None:
        """Remove every hook and let go of the model. What was recorded stays readable.

        If an exception is under way, as at the end of a `with` block, the log says "failed".
        """
        self._end(sys.exc_info()[1])

    def _end(self, error: BaseException | None) -> None:
        try:
            self._recording.detach()
        except Exception as fault:  # This often ends a `with` block, and the script must go on.
            self._recording.lost(None, fault)
            return
        writer, self._writer = self._writer, None
        if writer is not None:
            atexit.unregister(self._at_exit)
            writer.close(error)

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        from recviz.run._text import as_text

        kind = "Tracker" if self._attached else "Tracker (detached)"
        return as_text(kind, self._recording.summary())

    def _ipython_display_(self) -> None:
        self.show()

    def _display_(self) -> object:
        """What marimo shows."""
        return self.show(display=False).widget

    def __reduce__(self) -> tuple[Any, ...]:
        # A tracker kept on the model, as in a LightningModule, must not stop it being copied.
        return type(None), ()

    @property
    def _attached(self) -> bool:
        return self._recording.status == "live"
