"""`track` and the Tracker that it returns."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from torch import nn

from recviz._errors import warn
from recviz._names import kinds_named, parse_bytes, resolve
from recviz._storage import Place, place
from recviz.model import discover, world
from recviz.model._weights import copy_bytes
from recviz.tracker._capture import Capture
from recviz.tracker._counts import Setup
from recviz.tracker._live import LiveRun
from recviz.tracker._options import (
    apply_padding,
    check_optimizer,
    read_fields,
    read_labels,
    read_watched,
)
from recviz.tracker._plan import plan_memory

if TYPE_CHECKING:
    import polars as pl

    from recviz.analysis._run import Baseline, Run
    from recviz.tracker._log import LogWriter
    from recviz.view._dashboard import Dashboard

# A child that is forked while another thread imports would wait for that import for ever.
_importing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire,
        after_in_parent=_importing.release,
        after_in_child=_importing.release,
    )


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
    baseline: Baseline | None = None,
) -> Tracker:
    """Record every embedding lookup of `model` from now on, without changing its training.

    It returns a `Tracker`. Losses and weights are bit-identical with and without it, and it draws
    no random number. A fault inside recviz gives one `RecvizWarning` and a note, and training goes
    on.

    `load_state_dict` before any training makes the loaded weights the start of drift. After that,
    drift includes the change, and a note says so.

    Args:
        model: A PyTorch, TorchRec or FBGEMM model. Attach after sharding or quantizing it.
        labels: For any table, names by the ids that the model is given: a sequence, a dict, or a
            frame of `row` and `label`. Any unambiguous dotted suffix names a table. Bytes are
            read as UTF-8, keys may be text as from JSON, and a missing value is no label. A table
            may have 15 million, or one for each 64 bytes of a larger `memory`.
        skip: Tables or modules to leave out, by any dotted part of their name.
        log_dir: The path or URL where each rank writes as training goes, for `load` and `show`.
        memory: The most that the tracker keeps, in bytes or as text such as "500MB". Past it,
            drift and then counts are kept for the heavy and watched rows and a sample of the
            others, and the Run says so.
        watch: For any table, rows or labels whose `history` is kept besides the hottest rows'.
            Up to 1,000 in all, or one for each 40 KB of a larger `memory`.
        manual_steps: End steps only on `Tracker.step()`, from the first one on.
        optimizer: End steps at this optimizer's `step()`.
        fields: For a table that serves several fields by offsets, each one's name and number of
            rows, in row order. Without it, columns of ids that read separate rows are found.
        padding: For any table, a row that the model masks itself. It counts as `padding_idx` does.
        functional: Also count `F.embedding`, `F.embedding_bag` and `weight[ids]`, on tables and on
            the model's other matrices.
        mute: Kinds of finding to leave out, wherever this run is shown.
        baseline: A good run, or the path of one, that this tracker's findings judge it by.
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
        baseline=baseline,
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
        baseline: Baseline | None = None,
    ) -> None:
        if not isinstance(log_dir, (str, os.PathLike, type(None))):
            raise TypeError(f"`log_dir` must be a path or a URL, not a {type(log_dir).__name__}.")
        self._writer: LogWriter | None = None
        log = None if log_dir is None else place(log_dir)
        room, muted = parse_bytes(memory, "memory"), kinds_named(mute)
        good = None
        if baseline is not None:
            from recviz.analysis._run import read_baseline

            good = read_baseline(baseline)
        found, rank = discover(model, skip, functional), world()
        check_optimizer(optimizer)
        apply_padding(padding, found.tables)
        names, sizes = read_labels(labels, found.tables, room), read_fields(fields, found.tables)
        watched = read_watched(watch, found.tables, names, room)
        plan = plan_memory(
            room, {table: copy_bytes(table) for table in found.tables}, watched, rank[1]
        )
        setup = Setup(found, plan, names, sizes, muted, rank)
        capture = Capture(
            model, setup, manual_steps or optimizer is not None, optimizer, functional
        )
        self._capture: Capture | None = capture
        self._live = LiveRun(capture, good)
        if log is not None:
            self._start_log(capture, log)

    def _start_log(self, capture: Capture, log_dir: Place) -> None:
        try:
            from recviz.tracker._log import LogWriter

            self._writer = LogWriter(log_dir, self._live)
        except Exception as error:
            capture.lost(None, error)
        else:
            atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        from recviz.tracker._endings import uncaught

        self._end(uncaught(), is_exiting=True)

    def snapshot(self) -> Run:
        """An immutable Run, up to date at this call; after `detach`, as it stood then.

        It works from any thread, and in a signal handler.
        """
        with _importing:
            from recviz.analysis._run import Run
            from recviz.store._reader import Stored
        return Run(Stored(self._live.snapshot()))

    def show(self, *, display: bool = True) -> Dashboard:
        """Show the live dashboard. Outside a notebook, print a summary.

        With `display=False` nothing appears until you place the result's `widget`.
        """
        from recviz.view._dashboard import show_tracker

        return show_tracker(self._live, self.__repr__, display)

    def neighbours(self, table: str, row: int | str, k: int = 10) -> pl.DataFrame:
        """The `k` rows looked up so far that are closest to a row or label, by cosine, now.

        The columns are `row`, `label` and `similarity`. Needs the model, so not after `detach`.
        """
        import polars as pl

        if not isinstance(k, Integral) or k < 0:
            raise ValueError(f"k is {k!r}. Give a whole number of rows, 0 or more.")
        schema = {"row": pl.Int64, "label": pl.String, "similarity": pl.Float64}
        self._live.attached()
        names = {each.name: each.aliases for each in self._live.totals().totals}
        index = list(names).index(resolve(table, names))
        with_rows = self._live.with_rows(index).result()
        rows, cosines = self._live.neighbours(index, with_rows, row, k).result()
        return pl.DataFrame(
            [rows, with_rows.labels.texts(rows), cosines], schema=schema, orient="col"
        )

    def metrics(self) -> dict[str, float]:
        """A flat dict for TensorBoard, W&B or MLflow, cheap enough for every step.

        Its names are `<table>/<measure>`. `lookups`, `touched`, `touched_share` and `out_of_range`
        are so far. Drift and health are from the last checkpoint, and absent before the first.
        With several ranks, they are this rank's.

        It reads no weights and waits for no device. Drift is `drift_p50`, `drift_p99` and
        `drift_max`, and health has the columns of `Run.health`.
        """
        return self._live.metrics()

    def step(self) -> None:
        """End the current step. After the first call, nothing else ends one.

        Use it for gradient accumulation, or to keep evaluation from taking steps.
        """
        if self._capture is not None:
            self._capture.events.end_step()

    def reset(self) -> None:
        """Forget everything: steps count from 0, and drift from the weights as they are now."""
        capture = self._live.attached()
        capture.jobs.add(lambda _: capture.reset(), for_user=True).result()

    def detach(self) -> None:
        """Remove every hook and let go of the model. What was recorded stays readable.

        If an exception is under way, as in a `finally` block, the log says "failed", unless
        training has run since it was caught.
        """
        error, capture = sys.exc_info()[1], self._capture
        self._end(None if capture and capture.has_survived(error) else error)

    def _end(self, error: BaseException | None, is_exiting: bool = False) -> None:
        """If this is interrupted, the next call does the rest."""
        try:
            self._live.finish()
        except Exception as fault:  # This often ends a `with` block, and the script must go on.
            warn(f"recviz could not take the end of the run ({fault!r}).")
            return
        self._capture = None
        if self._writer is not None and self._writer.close(error, is_exiting):
            self._writer = None
            atexit.unregister(self._at_exit)

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._end(error)

    def __repr__(self) -> str:
        with _importing:
            from recviz.analysis._text import as_text
        kind = "Tracker" if self._attached else "Tracker (detached)"
        return as_text(kind, self._live.snapshot())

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
        return self._live.final is None
