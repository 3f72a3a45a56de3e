"""What every adapter produces: tables that can be read, and sources of lookups."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from recviz.count._summary import Traits
from recviz.model._remapping import LearnedRemapping, Remapping
from recviz.model._tensors import Unreadable, at_least_float32, take_rows
from recviz.model._walk import Place

ID_TYPES = (torch.int64, torch.int32)
_NARROW_TYPES = (torch.int16, torch.int8, torch.uint8)
# By the address of each storage that a trial writes to: what it held before, in host memory.
true_weights: dict[int, Tensor] = {}


class Unsupported(Exception):
    """An adapter knows this module holds tables, and cannot follow them. The text says why."""


class Unseen(Exception):
    """A call whose ids cannot be known. The text says why."""


class Table:
    """What this process holds of one table: `held` rows, from global row `first_row`.

    Methods take local rows, counted from `first_row`.
    """

    # Whether a lookup can lead to an update at all.
    trains = True
    # Whether a lookup itself rewrites rows, as `max_norm` does.
    rewrites = False
    # Whether an out-of-range id reads and trains local row 0, where other modules raise.
    redirects = False
    # Whether other ranks of a sharded model hold the same rows, and train them on other batches.
    replicated = False
    sharded = False
    # Whether its last local row takes the ids that a managed-collision module has no slot for.
    overflows = False
    # Why its counts are not those of the model's ids, if they are not.
    miscounted: str | None = None
    # The local rows whose weights this process has, if it looks up others too.
    stored_rows: range | None = None
    # Whether its replicas are brought together only now and then, as in 2D sharding.
    syncs_rarely = False
    # Whether the model reads its weight other than by a lookup that can be counted.
    read_directly = False
    # Whether it is a matrix that no function has looked up yet, and so may be no table at all.
    hidden = False
    # Set if its module maps ids to rows, or may.
    remapping: Remapping | None = None
    # The global row that the user says the model masks.
    masked_row: int | None = None
    # A row that was looked up and got no gradient, when others did.
    ungraded_row: int | None = None
    # The class of the optimizer that has stepped on it, and whether with momentum and weight decay.
    updater = ("", False, False)
    # That optimizer's settings for it, and the first and the highest learning rate seen in those.
    group: Mapping[str, Any] = {}
    rates: tuple[float, float] | None = None
    # Whether it is known to have been loaded or trained before its drift began.
    was_loaded = False

    def __init__(self, name: str, rows: int, dim: int) -> None:
        self.name = name
        self.aliases: list[str] = []
        self.rows = rows = int(rows)
        self.dim = dim = int(dim)
        self.first_row = 0
        self.held = rows
        # The [start, stop) of each of the `parts`' columns.
        self.columns = [(0, dim)]

    @property
    def is_replica(self) -> bool:
        """Whether other ranks have these rows too, and each looks up only its own batches."""
        return self.replicated or not self.sharded

    @property
    def is_trainable(self) -> bool:
        parameter = self.parameter()
        if parameter is not None:
            return parameter.requires_grad
        return self.optimizer() not in (None, "none")

    @property
    def is_remapped(self) -> bool:
        return self.remapping is not None and self.remapping.is_active

    @property
    def row_bytes(self) -> int:
        """Of a whole row, whichever of its columns this rank holds."""
        columns = sum(stop - start for start, stop in self.columns)
        try:
            held = sum(part.shape[1] * part.element_size() for part in self.storage())
        except Unreadable:
            return 4 * self.dim
        return held * self.dim // max(columns, 1)

    def traits(self) -> Traits:
        name, momentum, decay = (
            (fused, False, False) if (fused := self.optimizer()) else self.updater
        )
        dtype, (first, highest) = "", self.note_rate()
        with suppress(Unreadable):
            dtype = str(self.storage()[0].dtype).removeprefix("torch.")
        eps = self.group.get("eps")
        return Traits(
            first_rate=first,
            highest_rate=highest,
            eps_vanishes=dtype == "float16" and isinstance(eps, float) and not np.float16(eps),
            dtype=dtype,
            was_loaded=self.was_loaded,
            takes="batch",
            read_directly=self.read_directly,
            remapped=self.is_remapped,
            padding_row=self.masked_row,
            ungraded_row=self.ungraded_row,
            optimizer=name,
            momentum=momentum,
            weight_decay=decay,
        )

    def learning_rate(self) -> Any:
        return self.group.get("lr")

    def note_rate(self) -> tuple[float | None, float | None]:
        """Returns the `rates` so far. One that is on a device is not waited for."""
        rate = self.learning_rate()
        if isinstance(rate, (int, float)) or (isinstance(rate, Tensor) and rate.is_cpu):
            first, highest = self.rates or (float(rate), 0.0)
            self.rates = (first, max(highest, float(rate))) if 0 < rate < np.inf else self.rates
        return self.rates or (None, None)

    def was_resized(self) -> bool:
        return False

    def storage(self) -> list[Tensor]:
        """The live memory, one [held, columns] view per column shard. May raise Unreadable."""
        raise NotImplementedError

    def parts(self) -> list[Tensor]:
        """The weights: that `storage`, or while a trial writes to it, what it will get back."""
        live = self.storage()
        return [true_weights.get(part.data_ptr(), part) for part in live] if true_weights else live

    def read(self, rows: Tensor) -> Tensor:
        """A copy of those rows as they are stored, on the table's device."""
        pieces = [take_rows(part, rows) for part in self.parts()]
        found = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)
        return found.to(self.storage()[0].device) if true_weights else found

    @property
    def stored(self) -> range:
        """The local rows for which `read` gives the weights."""
        return range(self.held) if self.stored_rows is None else self.stored_rows

    @property
    def has_all_columns(self) -> bool:
        return sum(stop - start for start, stop in self.columns) == self.dim

    def __deepcopy__(self, memo: object) -> Table:
        return self

    def stores(self, rows: np.ndarray) -> np.ndarray:
        span = self.stored
        return (rows >= span.start) & (rows < span.stop)

    def in_one_piece(self) -> Tensor | None:
        """The weights, if `read` does no more than pick its rows."""
        parts = self.parts()
        return parts[0] if len(parts) == 1 else None

    def decode(self, stored: Tensor) -> Tensor:
        """The values of rows from `read`, in float32 or wider."""
        return at_least_float32(stored)

    def parameter(self) -> Tensor | None:
        """What gets the gradient, if an optimizer applies it later and not during backward."""
        return None

    def gradient_rows(self, gradient: Tensor) -> Tensor:
        """The rows for which the `parameter`'s gradient is not zero."""
        if gradient.is_sparse:
            return gradient._indices()[0]
        return gradient.ne(0).any(dim=1).nonzero().squeeze(1)

    def optimizer(self) -> str | None:
        """FBGEMM's name for the fused optimizer, if there is one."""
        return None

    def momenta(self) -> list[Tensor]:
        """The fused optimizer's first state for each of the `parts`: [held] or [held, columns]."""
        raise NotImplementedError


class Call(NamedTuple):
    """One call of a module. The tensors are the caller's own: copy what must last."""

    # The keys that `ids` and `lengths` run through, in order.
    keys: tuple[str, ...]
    ids: Tensor
    # Ids per bag. None when there is one key, whose bags are equally long.
    lengths: Tensor | None
    # Bags per key.
    strides: Sequence[int]
    training: bool
    weights: Tensor | None = None
    # The full size of a variable batch; 0 for an ordinary one.
    examples: int = 0
    # Ids per key, if the host already knows them.
    sizes: Sequence[int] | None = None
    # What the module was given, if it may have mapped that to `ids`.
    raw: Tensor | None = None

    def ids_per_key(self) -> Sequence[int]:
        """Waits for the device if there are several keys and no `sizes`."""
        if self.sizes is not None:
            return self.sizes
        if len(self.keys) == 1:
            return (self.ids.shape[0],)
        assert self.lengths is not None
        sums = torch.nn.functional.pad(self.lengths.cumsum(0), (1, 0))
        return sums[[0, *accumulate(self.strides)]].diff().tolist()


class Route(NamedTuple):
    """Where the ids of the key at `position` go."""

    position: int
    feature: str
    tables: tuple[Table, ...]


class Source:
    """One place where lookups can be seen: by default, the arguments of `module`."""

    # A sharded collection has two kinds of source: its input, where bags are still whole,
    # describes the features, and its kernels, where rows live, count them.
    counts_rows = True
    describes_features = True
    # Whether `read` gets the module's output in place of its arguments.
    reads_output = False
    # A source that already reports this one's lookups whenever it is the caller.
    covered_by: Source | None = None
    padding: int | None = None
    # Whether its ids are yet to be mapped to rows, so that any value is in range.
    raw_ids = False
    # What goes wrong if it is given a variable batch, as the end of a sentence.
    variable_batch_trap: str | None = None
    # Whether it takes a variable batch and trains as before; None if it takes no batch at all.
    takes_variable_batch: bool | None = None
    # Whether its features are listed only once it has been called.
    is_rare = False
    # Whether a pipeline calls it before the model's call that it is for.
    runs_ahead = False
    # Whether the module may or may not look up the ids that follow its last offset.
    may_read_past_offsets = False

    def __init__(self, module: nn.Module, feeds: Mapping[str, Sequence[Table]]) -> None:
        self.module = module
        self._feeds = feeds
        self._routes: dict[tuple[str, ...], list[Route]] = {}
        self.tables = list(dict.fromkeys(t for tables in feeds.values() for t in tables))

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """The call, or None if the module itself will reject it. Dynamo traces this."""
        raise NotImplementedError

    def prepare(self) -> list[Callable[[], None]]:
        """Arrange whatever `read` needs besides a hook. Returns what undoes that."""
        return []

    def keep(self, tables: Container[Table]) -> None:
        """Stop routing ids to any table but these."""
        self.tables = [table for table in self.tables if table in tables]
        self._routes.clear()

    def outputs(self, output: Any) -> list[Any]:
        """The looked-up values in what the module returned."""
        return [output]

    def routes(self, keys: tuple[str, ...]) -> list[Route]:
        """The routes of the keys that feed a table in `tables`."""
        routes = self._routes.get(keys)
        if routes is None:
            if len(self._routes) > 64:  # Keys that change with every batch must not pile up.
                self._routes.clear()
            kept = set(self.tables)
            found = (
                route._replace(tables=tuple(t for t in route.tables if t in kept))
                for route in self._route(keys)
            )
            routes = self._routes[keys] = [route for route in found if route.tables]
        return routes

    def _route(self, keys: tuple[str, ...]) -> list[Route]:
        positions = {key: position for position, key in enumerate(keys)}
        return [
            Route(positions[key], key, tuple(tables))
            for key, tables in self._feeds.items()
            if key in positions
        ]

    def features(self) -> dict[str, tuple[Table, ...]]:
        """Every feature that this source can see, with the tables that it feeds."""
        return {route.feature: route.tables for route in self.routes(tuple(self._feeds))}


class LooseMatrix(NamedTuple):
    """A parameter or buffer with two axes, of a module that is no table's."""

    name: str
    module: nn.Module
    attribute: str

    @property
    def values(self) -> Any:
        """Not kept, since the module may replace it."""
        current = self.module._parameters.get(self.attribute)
        return self.module._buffers.get(self.attribute) if current is None else current


@dataclass
class ModelTables:
    """What the adapters found in a model."""

    tables: list[Table] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    # Modules that an adapter took, by name; their children need no second look.
    modules: dict[str, nn.Module] = field(default_factory=dict)
    # The tables that each feature feeds, skipped ones too.
    feeds: dict[str, list[Table]] = field(default_factory=dict)
    # Modules with tables that cannot be followed, by name, with the reason.
    unsupported: dict[str, str] = field(default_factory=dict)
    # The modules that have a source, and the table of each plain module and weight, by `id`.
    watched: set[nn.Module] = field(default_factory=set)
    owners: dict[int, Table] = field(default_factory=dict)
    matrices: list[LooseMatrix] = field(default_factory=list)
    # The modules whose own code may read a table or a matrix.
    readers: list[nn.Module] = field(default_factory=list)
    # Tables that modules keep in plain containers, with their names. Some may be its own too.
    unregistered: dict[nn.Module, str] = field(default_factory=dict)
    # Whether the model has a compiled part, and whether it has torch's attention.
    is_compiled = attends = False

    def holders(self) -> dict[nn.Module, list[Table]]:
        """The modules that adapters took, and those of matrices, each with its tables."""
        held: dict[nn.Module, list[Table]] = {}
        for table in self.tables:
            paths = [name.split(".") for name in (table.name, *table.aliases)]
            prefixes = {".".join(path[:end]) for path in paths for end in range(len(path) + 1)}
            modules = [self.modules[prefix] for prefix in prefixes if prefix in self.modules]
            for module in modules or [table.module]:  # type: ignore[attr-defined]
                held.setdefault(module, []).append(table)
        return held

    def leave_out(self, table: str, holder: nn.Module, reason: object) -> None:
        """One table cannot be followed, though the others of its collection can."""
        self.unsupported[table] = f"table of a {type(holder).__name__}: {reason}"


# Adds what the module holds to Found and returns True, or returns False if it is not its kind.
Adapter = Callable[[Place, ModelTables], bool]


def observed_by(source: Source, call: Call) -> LearnedRemapping | None:
    """The remapping that can learn from the call's `raw` ids, if there is one."""
    remapping = None if call.raw is None or call.ids.is_meta else source.tables[0].remapping
    return (
        remapping if isinstance(remapping, LearnedRemapping) and not remapping.is_refuted else None
    )


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def is_ids(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in ID_TYPES


def widened(value: Any) -> Any:
    """Narrow integers as int64, which is how pooling modules take them. Anything else as it is."""
    return value.long() if isinstance(value, Tensor) and value.dtype in _NARROW_TYPES else value


def overrides_forward(module: nn.Module, *bases: type[nn.Module]) -> bool:
    """Whether the module's class has a `forward` other than those of `bases`."""
    return all(type(module).forward is not base.forward for base in bases)
