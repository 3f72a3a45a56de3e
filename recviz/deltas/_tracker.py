"""`ModelDeltaTracker`, with what code that was written for TorchRec's tracker asks of one.

Replace `dmp.init_torchrec_delta_tracker(config)` by `recviz.ModelDeltaTracker(dmp, config)`, or
`from_config`. TorchRec's `TrackingMode` members are accepted, and so are `curr_batch_idx`,
`per_consumer_batch_idx`, `table_to_fqn`, `feature_to_fqn` and `tracked_modules`. `compact` and
`trigger_compaction` have nothing to do. Where TorchRec 1.8's tracker is right, the results are
equal.

Where they differ:

- **Models**. TorchRec 1.8: Sharded, with a dense part. recviz: Any.
- **`EMBEDDING` on pooled tables**. TorchRec 1.8: Refused. recviz: Works.
- **`EMBEDDING` states**. TorchRec 1.8: Attached to autograd; one column shard. recviz: Detached;
  all columns that the rank holds.
- **Row-wise tables**. TorchRec 1.8: Local ids. recviz: Global rows, unless `local_ids=True`.
- **Data-parallel tables**. TorchRec 1.8: This rank's ids. recviz: Rows changed by any rank.
- **A feature in two tables; a table name in two modules**. TorchRec 1.8: Rows missed, or
  `KeyError`. recviz: Works.
- **Momentum modes**. TorchRec 1.8: Wrong with two tables in a kernel; `MOMENTUM_LAST` fails on the
  CPU. recviz: Work.
- **A read in mid-step**. TorchRec 1.8: Loses the update. recviz: Reports it next time.
- **A second read with nothing new**. TorchRec 1.8: `ValueError`. recviz: Empty.
- **Evaluation**. TorchRec 1.8: Recorded. recviz: Left out, unless `include_eval=True`.
- **`top_percentage`, `clear(consumer)`**. TorchRec 1.8: Ignored. recviz: Work.
- **`fqns_to_skip` naming a table**. TorchRec 1.8: `KeyError`. recviz: Works.
- **Memory**. TorchRec 1.8: Grows with steps, unless `auto_compact`. recviz: Follows the distinct
  rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import ceil
from numbers import Integral, Real
from typing import Any, cast

import torch
from torch import Tensor, nn

from recviz._errors import UnknownName, warn
from recviz._names import listing, resolve
from recviz.deltas import _by_hand
from recviz.deltas._ledger import Ledger
from recviz.deltas._modes import TrackingMode, as_mode
from recviz.deltas._router import Router
from recviz.deltas._windows import DeltaRows, select
from recviz.model import ModelTables, bookkeeping, discover
from recviz.model._remapping import LearnedRemapping


class TorchRecNames:
    per_consumer_batch_idx: dict[str, int]
    """For each consumer, the `curr_batch_idx` that follows its last read, or -1."""

    def __init__(self, found: ModelTables, consumers: list[str]) -> None:
        self._names: Mapping[str, list[str]] = {table.name: table.aliases for table in found.tables}
        self._features = {
            table.name: [feature for feature, fed in found.feeds.items() if table in fed]
            for table in found.tables
        }
        self.per_consumer_batch_idx = dict.fromkeys(consumers, -1)

    def _parts(self) -> Any:
        raise NotImplementedError

    @property
    def curr_batch_idx(self) -> int:
        """How often `step()` was called, or until it has been, the model."""
        return int(self._parts()[2].batches)

    @property
    def table_to_fqn(self) -> dict[str, str]:
        """Each tracked table's full name, by its last part. Of two with the same, the later."""
        return {name.rpartition(".")[2]: name for name in self._names}

    @property
    def feature_to_fqn(self) -> dict[str, str]:
        """The first tracked table that each feature feeds."""
        tables = reversed(self._features.items())
        return {feature: table for table, features in tables for feature in features}

    def fqn_to_feature_names(self) -> dict[str, list[str]]:
        """The features that feed each tracked table."""
        return {table: list(features) for table, features in self._features.items()}

    def get_tracked_modules(self) -> dict[str, nn.Module]:
        """The modules that hold tracked tables, by name."""
        found = self._parts()[0]
        holders = found.holders()
        return {
            path or "embedding": module
            for path, module in found.modules.items()
            if module in holders
        }

    tracked_modules = property(get_tracked_modules)

    def compact(self, start_idx: int = 0, end_idx: int = 0) -> None:
        """Changes nothing, as each row is always stored once."""

    def trigger_compaction(self) -> None:
        """Changes nothing, as each row is always stored once."""


class _ByTable(dict[str, Any]):
    """Holds the tables that have rows. Indexing it by another tracked table gives no rows."""

    _empty: Mapping[str, Any] = {}

    def __missing__(self, table: str) -> Any:
        return self._empty[table]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _by_table(rows: Mapping[str, Any]) -> dict[str, Any]:
    filled = {t for t, r in rows.items() if len(r.ids if isinstance(r, DeltaRows) else r)}
    result = _ByTable({table: r for table, r in rows.items() if table in filled})
    result._empty = {table: r for table, r in rows.items() if table not in filled}
    return result


def _share(value: Any, what: str) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{what} is {value!r}. Give a share from 0 to 1, such as 0.01 for 1%.")
    return float(value)


def _ranked(scores: Tensor) -> Tensor:
    """Positions by falling score, NaN first, and by id where scores are equal."""
    return scores.argsort(descending=True, stable=True)


class ModelDeltaTracker(TorchRecNames):
    """Reports the rows that training has looked up since each consumer last asked. Never samples.

    Of a table that the model also reads directly, it reports every row that had a gradient.

    It works on every module that `track` does, and can be attached beside `track` and beside
    TorchRec's own tracker. It is a context manager. It reports:

    - Rows looked up in training mode, without padding. Lookups in eval mode count if a backward
      pass reaches them, if `max_norm` rewrites them, or if the table is quantized and so never
      trains.
    - A row that is read between its lookup and its update comes again in the next read, with its
      value from before the update. In compiled code and under reentrant checkpointing, this covers
      the current step's lookups and any gradient that waits for the optimizer.
    - Every row with a gradient, if the model reads the table directly. On a GPU, if only a gradient
      shows that, the first step's rows come with their values after it.
    - Row 0, when a fused kernel sends an out-of-range id there.
    - On several ranks, the rows and columns that this rank holds, for all ranks' batches. A
      data-parallel, DDP or 2D-sharded table is compared with a copy at each read, so that it
      includes the rows that other ranks changed; that costs the table's size in host memory.
    - A table sharded by FSDP2 is refused, since other ranks' changes to it cannot be seen.
    - Not rows that change with no lookup, as under weight decay, dense momentum, `load_state_dict`
      or a managed-collision eviction. A `Publisher` does find those.

    A fault inside the tracker warns once and spares training. Reads then raise until `clear()`,
    because their answer would be incomplete. So do they after a forked process has trained a table
    in shared memory.

    `ID_ONLY` holds a bit for each row of a table of up to 16 million rows, or a byte without the
    compiled loops. For larger tables it holds the touched ids. The other modes hold each touched
    row's state once, with an index and up to a quarter more as room to grow, and keep that memory
    for the next read's rows. Consumers that lag hold their own unread rows.

    Args:
        model: A PyTorch, TorchRec or FBGEMM model, sharded or not.
        consumers: Names of independent readers. By default there is one, "default". TorchRec's
            `DeltaTrackerConfig` may stand here for this and the next four.
        delete_on_read: If false, rows that were read are kept until `clear()`, for `rewind`.
        auto_compact: Accepted for TorchRec's callers. Storage is always compact.
        mode: What to report beside each id. TorchRec's own members are accepted.
        fqns_to_skip: Tables or modules to leave out, by any dotted part of their name.
        local_ids: Report rows counted from the start of this rank's shard, not global rows.
        include_eval: Also report lookups in eval mode that change nothing.
    """

    DEFAULT_CONSUMER = "default"

    def __init__(
        self,
        model: nn.Module,
        consumers: Iterable[str] | None = None,
        delete_on_read: bool = True,
        auto_compact: bool = False,
        mode: TrackingMode = TrackingMode.ID_ONLY,
        fqns_to_skip: Iterable[str] = (),
        local_ids: bool = False,
        *,
        include_eval: bool = False,
    ) -> None:
        if hasattr(config := cast(Any, consumers), "tracking_mode"):
            consumers, mode, fqns_to_skip = (
                config.consumers,
                config.tracking_mode,
                config.fqns_to_skip,
            )
            delete_on_read = config.delete_on_read
        self._mode = as_mode(mode)
        self._local_ids = local_ids
        named = [consumers] if isinstance(consumers, str) else list(consumers or ())
        self._consumers = named or [self.DEFAULT_CONSUMER]
        # The account None is never read, so it has everything since the last `clear()`.
        accounts = [*self._consumers, *(() if delete_on_read else (None,))]
        found = discover(model, fqns_to_skip, may_skip_all=True)
        with bookkeeping():
            ledgers = {t: Ledger(t, self._mode, accounts) for t in found.tables if t.held}
        for name, reason in found.unsupported.items():
            warn(
                f"{name!r} is not tracked. It is a {reason}. "
                "List it in `fqns_to_skip` to silence this."
            )
        super().__init__(found, self._consumers)
        self._attached = (found, ledgers, Router(model, found, ledgers, include_eval))

    @classmethod
    def from_config(cls, model: nn.Module, config: Any) -> ModelDeltaTracker:
        """From TorchRec's `DeltaTrackerConfig`."""
        return cls(model, config)

    def get_delta(self, consumer: str | None = None) -> dict[str, DeltaRows]:
        """The rows since this consumer's last read, by table, with ids in rising order.

        Tables with no rows are left out. A row that is read before its update is applied comes
        again in the next read.

        Indexing the result by a table with no rows gives empty tensors. Where ids are remapped,
        `raw_ids` has each row's id, or -1.
        """
        return self.get_unique(consumer)

    def get_delta_ids(self, consumer: str | None = None) -> dict[str, Tensor]:
        """`get_delta`, with the ids alone."""
        return _by_table({t: r.ids for t, r in self._read(consumer, {}, 1.0, True).items()})

    get_unique_ids = get_delta_ids

    def get_unique(
        self,
        consumer: str | None = None,
        top_percentage: float | None = 1.0,
        per_table_percentage: Mapping[str, float | tuple[float, str]] | None = None,
        sorted_by_indices: bool | None = True,
    ) -> dict[str, DeltaRows]:
        """`get_delta`, or only each table's most changed rows. The rest stay for a later read.

        Args:
            top_percentage: The share of each table's rows to return, from 0 to 1, rounded up.
                They rank as in `top_k`, except that MOMENTUM_LAST ranks by the state itself.
            per_table_percentage: Shares for single tables. Of a tuple, the number is used.
            sorted_by_indices: If false, the most changed rows come first.
        """
        default = 1.0 if top_percentage is None else _share(top_percentage, "top_percentage")
        shares = {
            resolve(name, self._names): _share(
                given[0] if isinstance(given, (tuple, list)) else given, f"The share for {name!r}"
            )
            for name, given in (per_table_percentage or {}).items()
        }
        if min([default, *shares.values()]) < 1:
            self._require_values("Choosing a share of the rows")
        by_id = sorted_by_indices is not False or self._mode is TrackingMode.ID_ONLY
        return _by_table(self._read(consumer, shares, default, by_id))

    def top_k(self, k: int, consumer: str | None = None) -> dict[str, DeltaRows]:
        """Each table's `k` unread rows that are furthest from their stored state, furthest first.

        `states` holds the L2 distances. Nothing is consumed.
        """
        if not isinstance(k, Integral) or k < 0:
            raise ValueError(f"k is {k!r}. Give a whole number of rows, 0 or more.")
        self._require_values("top_k")
        account, result = self._account(consumer), {}
        with self._sealed() as ledgers:
            for ledger in ledgers:
                rows = ledger.rows(account)
                distances = ledger.distances(rows)
                top = select(
                    DeltaRows(rows.ids, distances), _ranked(distances)[:k].to(rows.ids.device)
                )
                result[ledger.table.name] = self._global(ledger, top)
        return _by_table(result)

    def clear(self, consumer: str | None = None) -> None:
        """Drop what one consumer has not read, or with None, all that is stored."""
        account = None if consumer is None else self._account(consumer)
        with self._sealed(forgive=consumer is None) as ledgers:
            for ledger in ledgers:
                ledger.owed.update(dict.fromkeys(ledger.owed if consumer is None else [account]))

    def rewind(self, consumer: str | None = None) -> None:
        """Make every row since the last `clear()` unread again. Needs `delete_on_read=False`."""
        account = self._account(consumer)
        with self._sealed() as ledgers:
            for ledger in ledgers:
                if None not in ledger.owed:
                    raise RuntimeError(
                        "Rows are deleted once read. Pass delete_on_read=False to keep them."
                    )
                ledger.owed[account] = ledger.owed[None]

    def record_lookup(
        self,
        kjt: Any,
        states: Tensor | None = None,
        emb_module: nn.Module | None = None,
        raw_ids: Tensor | None = None,
    ) -> None:
        """`record_embeddings` in EMBEDDING mode, and `record_ids` in the others.

        `raw_ids`, one for each of the batch's ids, come back as the rows' `raw_ids`. `emb_module`
        is not needed, since the tracker knows where each table is.
        """
        self._record(
            kjt, *([states] if self._mode is TrackingMode.EMBEDDING else []), raw_ids=raw_ids
        )

    def record_ids(self, kjt: Any) -> None:
        """Record a KeyedJaggedTensor of global ids, as if the model were about to look them up.

        Bad input raises, and records nothing.
        """
        self._record(kjt)

    def record_embeddings(self, kjt: Any, embeddings: Tensor | None) -> None:
        """Record ids with their rows' values: [ids, dim], or the same flattened."""
        self._record(kjt, embeddings)

    def step(self) -> None:
        """End a step. Optional: each call of the model ends the step before it."""
        self._parts()[2].events.end_step()

    def detach(self) -> None:
        """Remove every hook and let go of the model. Read first: unread rows are dropped."""
        if hasattr(self, "_attached"):
            self._attached[2].events.remove()
            del self._attached

    def __enter__(self) -> ModelDeltaTracker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        # A tracker kept on the model must not stop the model being copied.
        return type(None), ()

    def _parts(self) -> Any:
        if not hasattr(self, "_attached"):
            raise RuntimeError("This ModelDeltaTracker is detached. Create another.")
        return self._attached

    def _account(self, consumer: str | None) -> str:
        name = consumer or self.DEFAULT_CONSUMER
        if name not in self._consumers:
            raise UnknownName(
                f"No consumer is named {name!r}. Pass one of {listing(self._consumers)}."
            )
        return name

    def _require_values(self, what: str) -> None:
        if self._mode is TrackingMode.ID_ONLY:
            raise ValueError(
                f"{what} needs a value for each row, and ID_ONLY stores none. "
                "Create the tracker with mode=TrackingMode.EMBEDDING."
            )

    @contextmanager
    def _sealed(self, forgive: bool = False) -> Iterator[list[Ledger]]:
        _, ledgers, router = self._parts()
        with router.lock, bookkeeping():
            router.check_children()
            if forgive:
                router.failure = None
            if router.failure is not None:
                raise RuntimeError(
                    f"The delta tracker missed some rows ({router.failure!r}). Bring every "
                    "consumer up to date from the whole tables, then call clear()."
                ) from router.failure
            router.seal()
            yield list(ledgers.values())

    def _global(self, ledger: Ledger, rows: DeltaRows) -> DeltaRows:
        offset = 0 if self._local_ids else ledger.table.first_row
        shared = len(ledger.owed) > 1  # Otherwise the tracker is about to let go of these ids.
        result = DeltaRows(rows.ids + offset if offset or shared else rows.ids, rows.states)
        if (remapping := ledger.table.remapping) and remapping.is_active:
            result.raw_ids = remapping.read(rows.ids.cpu().numpy()).to(rows.ids.device)
        return result

    def _read(
        self, consumer: str | None, shares: Mapping[str, float], default: float, by_id: bool
    ) -> dict[str, DeltaRows]:
        account, result, left = self._account(consumer), {}, {}
        with self._sealed() as ledgers:
            for ledger in ledgers:
                share = shares.get(ledger.table.name, default)
                rows, left[ledger] = self._choose(ledger, ledger.rows(account), share, by_id)
                if rows.states is not None and len(ledger.owed) > 1:
                    rows = rows._replace(states=rows.states.clone())  # Accounts share tensors.
                result[ledger.table.name] = self._global(ledger, ledger.report(rows))
            for ledger, rest in left.items():
                ledger.owed[account] = rest
            self.per_consumer_batch_idx[account] = self.curr_batch_idx + 1
        return result

    def _choose(
        self, ledger: Ledger, rows: DeltaRows, share: float, by_id: bool
    ) -> tuple[DeltaRows, DeltaRows | None]:
        """The rows to return, and those that stay owed."""
        if rows.states is None or (share == 1 and by_id):
            return rows, None
        last = self._mode is TrackingMode.MOMENTUM_LAST
        order = _ranked(rows.states if last else ledger.distances(rows)).to(rows.ids.device)
        count = ceil(round(share * len(order), 6))
        top, rest = torch.split(order, [count, len(order) - count])
        return select(rows, top.sort().values if by_id else top), select(rows, rest.sort().values)

    def _record(self, kjt: Any, *embeddings: Tensor | None, raw_ids: Any = None) -> None:
        found, ledgers, router = self._parts()
        with router.lock, bookkeeping():
            for table, ids, values, raw in _by_hand.split(kjt, found.feeds, raw_ids, *embeddings):
                if table in ledgers:
                    if raw is not None and not (table.remapping and table.remapping.is_readable):
                        table.remapping = LearnedRemapping(table.held)
                    if raw is not None and isinstance(table.remapping, LearnedRemapping):
                        table.remapping.trust()
                        router.add_pairs(table.remapping, raw, ids)
                    ledgers[table].add(
                        ids, values if self._mode is TrackingMode.EMBEDDING else None
                    )
